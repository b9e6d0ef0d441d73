"""What large models cost, counted on tiny ones whose budgets are scaled to match."""

from functools import partial
from unittest.mock import Mock

import pytest

from tests.engine.rig import Rig
from tests.engine.test_scheduler import FIRST, endless
from thinkchat.core.prefill import Prefill
from thinkchat.engine.cache import default_budgets
from thinkchat.support.files import MB


@pytest.fixture(params=["dense", "hybrid", "sliding"])
def path(request):
    return request.getfixturevalue(request.param)


@pytest.mark.parametrize(
    ("kind", "state_mb", "budget_mb"),
    [
        ("hybrid", 53, 1000),
        ("hybrid", 157, 1000),
        ("sliding", 210, 1000),
        ("sliding", 839, 1000),
        ("sliding", 3, 1000),
    ],
    ids=["Qwen3.5-9B", "Qwen3.5-27B", "Gemma 4 26B", "Gemma 4 31B", "gpt-oss-20b"],
)
def test_a_long_reply_seldom_copies_the_state(request, monkeypatch, kind, state_mb, budget_mb):
    path = request.getfixturevalue(kind)
    budget = Rig(path).model.lane_bytes * budget_mb // state_mb
    rig = endless(Rig(path, checkpoint_bytes=budget, disk=0))
    monkeypatch.setattr(rig.model, "save", saves := Mock(wraps=rig.model.save))
    rig.run([FIRST], tokens=2000)
    assert saves.call_count <= (1 if 2 * state_mb > budget_mb else 20)


def test_the_default_budget_holds_a_turns_checkpoints_of_a_large_state():
    assert default_budgets(Mock(lane_bytes=839 * MB), 64_000 * MB)[0] // 2 >= 8 * 839 * MB
    assert default_budgets(Mock(lane_bytes=839 * MB), 12_000 * MB) == (3000 * MB, 3000 * MB)
    assert default_budgets(Mock(lane_bytes=0), 64_000 * MB) == (1000 * MB, 8000 * MB)


@pytest.mark.parametrize("length", [700, 1083])
def test_a_fork_under_a_sliding_window_writes_beside_its_source(sliding, length):
    rig = endless(Rig(sliding, lanes=4, batch=64))
    source = rig.submit([FIRST], Prefill("So:"), tokens=length + 200)
    letters = [rig.tokenizer.encode(f"a{letter}")[-1] for letter in "bcdefg"]
    source._healing.allowed = lambda: letters
    while source.generated < length:
        rig.step(1)
    so_far, first = rig.so_far(source), len(rig.batches)
    fork = rig.run([FIRST], Prefill(so_far.reasoning + " Or:"), resumes=so_far, tokens=100)
    assert fork.evaluated < 10
    assert sum(len(set(batch)) == 2 for batch in rig.batches[first:]) >= 100
    rig.finish(source)


def test_weights_on_the_cpu_get_full_batches_however_slow(dense, monkeypatch):
    monkeypatch.setattr("tests.engine.rig.TOKENS_PER_S", 60)
    rig = Rig(dense)
    monkeypatch.setattr(rig.model, "uploads", True)
    rig.restart()
    rig.run([FIRST * 30])
    assert list(map(len, rig.batches[:2])) == [512, 512]


def test_a_batch_of_several_micro_batches_gives_the_same_logits(path):
    rig = Rig(path, split=(1, 1))
    rig.scheduler._batch_size = rig.model.max_batch
    rig.run([FIRST * 30])
    assert len(rig.batches[0]) > 512 or rig.cache.needs_checkpoints


def test_a_snapshot_serves_another_context_that_holds_it(path):
    rig, text = Rig(path), "Again and again. " * 40
    rig.run([text])
    rig.cache.save_all()
    assert Rig(path, context=1536).run([text]).evaluated == 1
    assert Rig(path, context=512).run([text[:400]]).start.cached == 0


def two_agents(rig):
    """Each takes a little over half of the context. Returns what their later turns evaluate."""
    chats = {name: [name + " plans the day. " * 46] for name in "ab"}
    evaluated = []
    for turn in range(3):
        for name, messages in chats.items():
            result = rig.run(messages, Prefill(answer="Ok"), chat=name, tokens=1)
            messages += [result.message, f"Step {turn}"]
            evaluated.append(result.evaluated)
    return evaluated[2:]


def test_two_agents_that_overflow_the_context_read_nothing_again(path):
    options = {"history": "exact", "context": 1280, "disk": 0}
    assert min(two_agents(Rig(path, **options))) > 600
    assert max(two_agents(Rig(path, parked=10**8, **options))) < 50


def test_parked_lanes_stay_within_their_budget_and_go_with_their_conversation(path):
    rig = Rig(path, lanes=2, disk=0, parked=(budget := 2_000_000))
    for number in range(8):
        rig.run([f"{number} " + FIRST * 6], chat=f"c{number}")
        assert sum(parked.size for parked in rig.cache._parked) <= budget
    owner = rig.cache._parked[-1].lane.owner
    rig.scheduler.forget(owner)
    assert rig.run([f"{owner[1]} " + FIRST * 6], chat=owner).start.cached < 20


def test_a_long_shared_start_outlives_the_lanes_that_held_it(path):
    rig, start = Rig(path, lanes=2, disk=0, parked=10**8), FIRST * 8
    reply = rig.run([start], Prefill(answer="Ok"), tokens=1, chat="first").message
    for number in range(4):
        rig.run([f"{number} " + "Something else. " * 40], chat=f"c{number}")
    for chat in ("second", "third"):
        assert rig.run([start, reply, f"As the {chat}"], chat=chat).evaluated < 80


def test_a_prefix_that_conversations_share_is_kept_when_their_own_states_are_not(path):
    rig = Rig(path, lanes=2, disk=0, parked=10**8)
    rig.builder.build = partial(with_system, rig.builder.build, FIRST * 12)
    for chat in "ab":
        rig.run([f"{chat} asks"], chat=chat)
    (prefix,) = (parked for parked in rig.cache._parked if parked.prefix)
    rig.cache._parked_bytes = 3 * prefix.size
    del rig.builder.build
    for number in range(8):
        rig.run([f"{number} " + "Something else. " * 30], chat=f"c{number}")
    assert "c0" not in [parked.lane.owner for parked in rig.cache._parked]
    rig.builder.build = partial(with_system, rig.builder.build, FIRST * 12)
    for chat in "de":
        assert rig.run([f"{chat} asks"], chat=chat).evaluated < 40
    assert [parked for parked in rig.cache._parked if parked.prefix] == [prefix]


def with_system(build, text, request):
    return build(request.replace(settings=request.settings.replace(system=text)))
