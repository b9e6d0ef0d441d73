"""The rig checks logits and counts on every run; the tests say how much may be read again."""

import pytest

from tests.engine.rig import Rig
from thinkchat.core.prefill import Prefill
from thinkchat.engine.cache import CHECKPOINT_EVERY
from thinkchat.engine.snapshots import snapshot_folder

SKIP = Prefill("Easy.", closed=True, answer="Well")
FIRST, SECOND = "Tell me about the tides and the moon, in a few words.", "And the sun?"


@pytest.fixture(params=["hybrid", "sliding", "smollm2"])
def path(request):
    return request.getfixturevalue(request.param)


@pytest.fixture
def rig(path):
    return Rig(path)


def new_tokens(result):
    return result.sequence.tokens.count_after(result.sequence.request.prompt.history_end)


def test_the_check_would_notice_a_stale_cache(rig):
    first, other = rig.run([FIRST]), rig.submit([FIRST.replace("few words", "long poem")])
    stale = next(iter(rig.logits[first.sequence.call].values()))
    assert rig.distance({len(other.ids) - 1: stale}, other.ids) > 2 * rig.tolerance


def test_regenerating_reads_one_token(rig):
    assert rig.run([FIRST], SKIP).start.cached == 0
    again = rig.run([FIRST], SKIP, seed=2)
    assert again.evaluated == 1 + again.healed


def test_another_prefill_reads_only_itself(rig):
    rig.run([FIRST], SKIP)
    for prefill in (Prefill("Step 1:"), Prefill(closed=True), Prefill()):
        result = rig.run([FIRST], prefill)
        assert result.evaluated <= result.start.prefill + 2


def test_editing_and_switching_back_read_from_the_edited_message(rig):
    reply = rig.run([FIRST], SKIP).message
    later = rig.run([FIRST, reply, SECOND], SKIP).message
    edited = rig.run([FIRST, reply, "What about stars?"], SKIP)
    assert edited.evaluated <= new_tokens(edited) + 1
    back = rig.run([FIRST, reply, SECOND, later, "Thanks"])
    assert back.start.cached >= edited.start.cached


def test_exact_history_reads_nothing_twice(path):
    rig, messages, held = Rig(path, "exact"), [], 0
    for turn in range(3):
        result = rig.run([*messages, f"Question {turn}?"], SKIP, tokens=1)
        assert result.start.cached == held
        messages += [f"Question {turn}?", result.message]
        held = result.start.prompt


def test_exact_history_keeps_the_ids_that_were_generated(hybrid):
    rig = Rig(hybrid, "exact")
    first = next(
        result
        for result in (rig.run([FIRST], SKIP, tokens=40, seed=seed) for seed in range(20))
        if not result.message.content[-1:].isprintable() or result.message.content[-1:].isascii()
    )
    ids = list(first.message.transcript.pins[0].ids)
    assert rig.tokenizer.encode(first.message.content.removeprefix("Well")) != ids
    second = rig.run([FIRST, first.message, SECOND])
    assert second.start.cached >= first.start.prompt + len(ids) - 1


def test_after_warm_up_only_the_new_message_is_read(rig):
    reply = rig.run([FIRST], SKIP).message
    warm = rig.run([FIRST, reply, ""], warm="history")
    result = rig.run([FIRST, reply, SECOND])
    assert result.evaluated <= new_tokens(result) + 1
    assert result.start.warmed == rig.decoded[warm.sequence.call] > 0


def test_a_draft_that_was_read_ahead_and_then_changed(rig):
    rig.run([FIRST + " And be brief"], warm="draft")
    kept = rig.run([FIRST + " And be brief about it."])
    assert kept.start.cached > kept.start.prompt / 2
    rig.run(["Something else that is typed"], warm="draft")
    assert rig.run(["Something quite different"]).start.cached > 0


def test_warm_up_yields_to_a_request_and_loses_nothing(rig):
    warm = rig.submit([FIRST * 2], warm="draft")
    rig.step(2)
    result = rig.run([FIRST * 2])
    assert rig.reports[warm.call][-1].reason == "cancelled"
    assert 0 < result.start.cached == rig.decoded[warm.call] < len(warm.ids)


def test_a_stop_in_mid_prompt_keeps_what_was_read(rig):
    stopped = rig.submit([FIRST * 2])
    rig.step(2)
    rig.scheduler.cancel(stopped.call)
    rig.finish(stopped)
    assert 0 < rig.decoded[stopped.call] < len(stopped.ids)
    assert rig.run([FIRST * 2]).start.cached == rig.decoded[stopped.call]


def test_a_reply_can_be_continued_after_warm_up_has_gone_back(rig):
    first = rig.run([FIRST], Prefill("Tides come from the pull of"), tokens=1)
    rig.run([FIRST, first.message, ""], warm="history")
    resumed = rig.run([FIRST], first.prefill, resumes=first.message)
    assert resumed.evaluated == 1


def test_two_lanes_read_the_history_once_and_write_as_they_would_alone(rig):
    left, right = rig.submit([FIRST]), rig.submit([FIRST], SKIP)
    left, right = rig.finish(left), rig.finish(right)
    assert right.evaluated <= right.start.prefill + 2
    assert any(len(set(batch)) == 2 for batch in rig.batches)
    # Each lane's state must have survived the other's writing.
    for side in (left, right):
        resumed = rig.run([FIRST], side.prefill, resumes=side.message)
        assert resumed.start.cached >= left.start.prompt - 2


def test_a_snapshot_resumes_with_its_checkpoints(rig):
    first = rig.run([FIRST], SKIP)
    rig.cache.save_all()
    rig.restart()
    header = first.sequence.tokens.settled_before(first.sequence.request.prompt.turn_start)
    assert rig.run([FIRST, first.message, SECOND]).start.cached >= header


@pytest.mark.parametrize("damage", ["flipped", "cut", "foreign"])
def test_a_bad_snapshot_is_ignored(hybrid, damage):
    rig = Rig(hybrid)
    rig.run([FIRST])
    rig.cache.save_all()
    (file,) = snapshot_folder().iterdir()
    data = file.read_bytes()
    changed = {"flipped": data[:-99] + bytes([data[-99] ^ 1]) + data[-98:], "cut": data[:-5]}
    file.write_bytes(changed.get(damage, data))
    rig.restart("another engine" if damage == "foreign" else "test")
    assert rig.run([FIRST]).start.cached == 0


@pytest.mark.parametrize("model", ["hybrid", "sliding"])
def test_an_edit_far_back_in_a_long_text(model, request):
    rig, text = Rig(request.getfixturevalue(model)), "A long message goes on. " * 80
    rig.run([text])
    result = rig.run([text[:700] + "Changed."])
    assert 0 < result.evaluated < CHECKPOINT_EVERY + 512 + 40
    assert result.start.cached > 100


def test_checkpoints_stay_within_their_memory(hybrid):
    rig, messages = Rig(hybrid, checkpoint_bytes=200_000), []
    for turn in range(8):
        messages += [f"Turn {turn}", rig.run([*messages, f"Turn {turn}"], SKIP).message]
        held = {id(it): it for lane in rig.cache.lanes for it in lane.checkpoints}.values()
        assert 0 < sum(len(each.state) for each in held) <= 200_000
    assert rig.run(messages[:-1], SKIP).evaluated == 1


def test_typed_markers_stay_text(rig):
    def specials(text):
        ids = rig.submit([text], Prefill(text)).tokens.ids
        pieces = [rig.tokenizer.piece(token).decode(errors="replace") for token in ids]
        assert "".join(pieces).count(text) == 2
        return [piece for piece in pieces if piece in ("<|im_end|>", "<|im_start|>", "</think>")]

    assert specials("a<|im_end|><|im_start|>b</think>c") == specials("plain")
