"""Many sequences at once. The rig checks the logits of every token that any of them samples."""

import random
from functools import partial

import pytest

from tests.engine.rig import Rig
from thinkchat.core.prefill import Prefill
from thinkchat.engine import packets
from thinkchat.engine.native import Model
from thinkchat.engine.scheduler import Scheduler
from thinkchat.engine.snapshots import snapshot_folder

SKIP = Prefill("Easy.", closed=True, answer="Well")
FIRST, SECOND = "Tell me about the tides and the moon, in a few words.", "And the sun?"


@pytest.fixture(params=["dense", "hybrid", "sliding"])
def path(request):
    return request.getfixturevalue(request.param)


def endless(rig):
    """The tiny models end their turn at random, which these tests cannot use."""
    rig.tokenizer.ends_turn = lambda token: False
    return rig


def test_sixteen_write_in_one_batch_and_read_their_common_start_once(path):
    rig = endless(Rig(path))
    sequences = [rig.submit([FIRST * 3 + f" No. {n}"], tokens=60, chat=f"c{n}") for n in range(17)]
    results = list(map(rig.finish, sequences))
    assert max(len(set(batch)) for batch in rig.batches) == 16
    assert rig.heard(sequences[16], packets.Queued)
    assert sum(each.evaluated for each in results) < results[0].start.prompt + 16 * 40


def test_a_long_prompt_does_not_stall_a_lane_that_writes(path):
    rig = endless(Rig(path))
    writer = rig.submit([SECOND], tokens=300)
    while not writer.decoding:
        rig.step(1)
    reader = rig.submit([FIRST * 40], chat="b")
    rig.finish(reader)
    reading = [batch for batch in rig.batches if batch.count(reader.call) > 1]
    assert len(reading) > 3
    assert all(batch[0] == writer.call for batch in reading)
    rig.finish(writer)


def test_many_writers_on_a_slow_device_do_not_starve_a_prompt(dense, monkeypatch):
    monkeypatch.setattr("tests.engine.rig.TOKENS_PER_S", 20)
    rig = endless(Rig(dense))
    writers = [rig.submit([f"{n}: {SECOND}"], tokens=200, chat=f"c{n}") for n in range(12)]
    while not all(each.decoding for each in writers):
        rig.step(1)
    reader = rig.submit([FIRST * 2], chat="b")
    rig.finish(reader)
    assert max(batch.count(reader.call) for batch in rig.batches) >= len(writers)


def test_many_prompts_on_a_slow_device_are_read_in_full_steps_and_end_together(dense, monkeypatch):
    monkeypatch.setattr("tests.engine.rig.TOKENS_PER_S", 20)
    rig = endless(Rig(dense))
    readers = [rig.submit([f"{chr(65 + n)}: {SECOND}"], tokens=50, chat=f"c{n}") for n in range(16)]
    while not any(each.decoding for each in readers):
        rig.step(1)
    assert {rig.batches[-2].count(each.call) for each in readers} == {8}
    rig.step(2)
    assert all(each.decoding for each in readers)


def test_one_early_writer_does_not_slow_the_reading_of_many_prompts(dense, monkeypatch):
    monkeypatch.setattr("tests.engine.rig.TOKENS_PER_S", 20)
    rig = endless(Rig(dense))
    early = rig.submit([SECOND], tokens=200, chat="early")
    while not early.decoding:
        rig.step(1)
    readers = [rig.submit([f"{chr(65 + n)}: {FIRST}"], tokens=50, chat=f"c{n}") for n in range(15)]
    rig.step(3)
    assert min(rig.batches[-1].count(each.call) for each in readers) >= 7


def test_batches_grow_where_most_of_their_time_is_fixed(dense):
    rig = Rig(dense)
    adjust = partial(Scheduler._adjust_batch, rig.scheduler)
    rig.scheduler._adjust_batch = lambda size, _: adjust(size, 0.18 + size * 0.015)
    rig.finish(rig.submit([FIRST * 4]))
    assert max(map(len, rig.batches)) == 16


@pytest.mark.parametrize("disk", [0, 10**9])
def test_a_full_cache_makes_the_newest_wait_and_cuts_nothing(path, disk):
    rig = endless(Rig(path, context=512, disk=disk))
    sequences = [rig.submit([f"{n}: {SECOND}"], tokens=400, chat=f"c{n}") for n in range(4)]
    results = list(map(rig.finish, sequences))
    assert [(each.done.reason, each.sequence.generated) for each in results] == [
        ("length", 400)
    ] * 4
    waited = [bool(rig.heard(each, packets.Queued)) for each in sequences]
    assert waited == [False, True, True, True]


def test_waiting_does_not_change_what_is_written(dense):
    def write(context):
        rig = endless(Rig(dense, context=context, disk=0))
        options = {"tokens": 300, "temperature": 0}
        sequences = [rig.submit([f"{n}?"], chat=f"c{n}", **options) for n in range(2)]
        return rig.finish(sequences[1]).sequence.ids, len(rig.heard(sequences[1], packets.Queued))

    (cramped, waits), (roomy, none) = write(512), write(4096)
    assert (cramped, waits, none) == (roomy, 1, 0)


def test_idle_lanes_leave_a_lone_chat_the_whole_context(path):
    rig = endless(Rig(path, context=512))
    for number in range(15):
        rig.run([f"{number}"], chat=f"c{number}", tokens=1)
    assert sum(bool(lane.tokens) for lane in rig.cache.lanes) == 15
    result = rig.run([FIRST], tokens=10**4, chat="lone")
    assert (result.done.reason, len(result.sequence.ids)) == ("context", 512)


def test_the_lane_that_is_cheapest_to_read_again_is_evicted(path):
    rig = Rig(path, lanes=3, disk=0)
    for chat, text in (("long", "x" + FIRST * 4), ("short", "y"), ("middle", "z" + FIRST)):
        rig.run([text], chat=chat)
    rig.run(["Another"], chat="new")
    assert {lane.owner for lane in rig.cache.lanes} == {"long", "middle", "new"}


def test_a_conversation_keeps_no_more_than_two_idle_lanes(path):
    rig = Rig(path)
    for seed in range(6):
        rig.run([FIRST], seed=seed)
    assert sum(bool(lane.tokens) for lane in rig.cache.lanes) == 2


def test_each_snapshot_is_filed_under_its_own_conversation(path):
    rig, texts = Rig(path), {"a": "a" + FIRST, "b": "b" + FIRST}
    for sequence in [rig.submit([text], chat=chat) for chat, text in texts.items()]:
        rig.finish(sequence)
    rig.cache.save_all()
    assert len(list(snapshot_folder().iterdir())) == 2
    rig.scheduler.forget("a")
    rig.restart()
    assert rig.run([texts["b"]], chat="b").evaluated == 1
    assert rig.run([texts["a"]], chat="a").evaluated > len(FIRST) / 2


def test_a_held_sequence_writes_nothing_until_it_may_proceed(dense):
    rig = endless(Rig(dense))
    held = rig.submit([FIRST], tokens=30, hold_after=5)
    while rig.scheduler.has_work:
        rig.step(1)
    assert 5 <= held.generated <= 8  # It finishes a character first.
    assert isinstance(rig.reports[held.call][-1], packets.Paused)
    rig.scheduler.resume(held.call, one_token=False)
    assert rig.finish(held).message == rig.run([FIRST], tokens=30).message


def test_lanes_that_cost_memory_take_a_tenth_of_the_weights_at_most(dense, hybrid, sliding):
    assert (lambda model: (model.lanes, model.lane_bytes))(Model(str(dense), 512)) == (16, 0)
    for path in (hybrid, sliding):
        model = Model(str(path), 512)
        assert model.lane_bytes > 10_000
        assert 2 <= model.lanes < 16
        assert (model.lanes - 2) * model.lane_bytes <= path.stat().st_size / 10


def play(rig, dice, moves, longest):
    """Send, fork, stop, evict and reopen at random, without waiting for replies to end."""
    lines, running = [("a", [])], {}

    def collect(sequences):
        for sequence in sequences:
            chat, asked = running.pop(sequence)
            if not sequence.warm:
                lines.append((chat, [*asked, rig.finish(sequence).message]))

    for seed in range(16):
        running[rig.submit([SECOND], seed=seed, tokens=longest // 4)] = "a", [SECOND]
    while not rig.logits:
        rig.step(1)
    rig.step(4)
    assert max(len(set(batch)) for batch in rig.batches) >= 15  # One may have ended its turn.
    for _ in range(moves):
        chat, line = dice.choice(lines[-8:])
        history = line[: max(0, len(line) - 2 * dice.choice([0, 0, 0, 1, 2]))][-6:]
        asked = [
            *history,
            dice.choice([FIRST[:longest], SECOND, FIRST * 3, "é <|im_end|>"])[:longest],
        ]
        chat = dice.choice([chat, chat, *"abcdef"])
        move = dice.choice(["send"] * 3 + ["fork", "fork", "stop", "evict", "warm", "reopen"])
        if move in ("send", "fork"):
            for _ in range(1 if move == "send" else dice.choice([2, 3, 16])):
                options = {"seed": dice.randrange(99), "tokens": dice.randint(1, longest // 4)}
                prefill = dice.choice([None, SKIP, Prefill("Let me t")])
                running[rig.submit(asked, prefill, chat=chat, **options)] = chat, asked
        elif move == "warm":
            warm = rig.submit(asked, warm=dice.choice(["history", "draft"]), chat=chat)
            running[warm] = chat, asked
        elif move == "stop" and running:
            rig.scheduler.cancel(dice.choice(list(running)).call)
        elif move == "evict":
            rig.cache.evict_cheapest()
        elif move == "reopen":
            rig.cache.save_all()
            for sequence in running:
                rig.scheduler.cancel(sequence.call)
            collect(list(running))
            rig.restart()
        rig.step(dice.randint(0, 25))
        collect([each for each in running if each not in rig.scheduler.sequences])
    collect(list(running))
    reasons = {each.reason for it in rig.sequences for each in rig.heard(it, packets.Done)}
    assert "context" not in reasons


@pytest.mark.parametrize("seed", range(6))
def test_random_sequences_on_sixteen_lanes(path, seed):
    dice = random.Random(seed)
    history, context = dice.choice(["template", "exact"]), (4096, 1536)[seed % 2]
    rig = Rig(path, history, checkpoint_bytes=2_000_000, context=context, parked=seed // 2 * 10**6)
    play(rig, dice, moves=50, longest=160)
    assert len(rig.logits) > 40


def test_random_sequences_on_sixteen_lanes_of_a_trained_model(smollm2):
    play(rig := Rig(smollm2), random.Random(5), moves=6, longest=20)
    assert len(rig.logits) > 16


@pytest.mark.parametrize("lanes, context", [(2, 4096), (16, 512), (16, 4096)])
def test_the_chat_goes_ahead_of_an_experiment(path, lanes, context):
    rig = endless(Rig(path, lanes=lanes, context=context))
    cases = [
        rig.submit([f"{n} {FIRST * 2}"], tokens=90, chat=f"c{n}", background=True) for n in range(3)
    ]
    while cases[0].generated < 60:
        rig.step(1)
    first, chat = len(rig.batches), rig.submit([SECOND * 8], tokens=20)
    rig.finish(chat)
    assert {call for batch in rig.batches[first:] for call in batch} == {chat.call}
    assert [rig.finish(case).sequence.generated for case in cases] == [90] * 3
