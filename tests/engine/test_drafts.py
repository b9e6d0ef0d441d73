"""Drafts change how many steps a reply takes, and nothing else. The rig checks every row."""

import operator
import os
import random
import re
import subprocess
from functools import partial

import httpx
import pytest

from tests.engine.rig import Rig, loaded
from tests.engine.test_scheduler import FIRST, endless
from tests.support.servers import free_port, llama_program
from tests.support.terminal import wait_for
from thinkchat.core.prefill import Prefill
from thinkchat.engine import packets
from thinkchat.engine.drafters import DraftModel, MtpHead
from thinkchat.engine.drafts import SIZES, Drafting, Drafts, Lookup
from thinkchat.support.errors import ThinkchatError

ON_A_GPU = {size: 1 + size / 50 for size in (0, *SIZES)}
ON_A_CPU = {0: 1, 1: 1.8, 2: 2.4, 3: 2.7, 7: 5.6, 15: 8.7, 31: 16}  # An EPYC with only AVX2.


class Clocked(Drafts):
    """Each size of step has a fixed cost, so that every machine takes the same steps."""

    def __init__(self, longest, drafter=None, prices=ON_A_GPU):
        super().__init__(longest, drafter)
        self.prices, self.spent = prices, 0

    def learn(self, reply, size, accepted, seconds):
        self.spent += self.prices[size]
        super().learn(reply, size, accepted, self.prices[size] * 1000)


class Oracle(Drafts):
    """Drafts a reply that is known, with a mistake here and there."""

    def __init__(self, model, dice):
        super().__init__(model.longest_draft)
        self.known, self.dice = [], dice

    def _choose(self, lookup, lane, ids, room, scope):
        if not self.costs.are_current:
            return []
        draft = self.known[len(ids) :][: min(room, self.dice.choice((0, *SIZES)))]
        return [token if self.dice.random() < 0.8 else ord("Q") for token in draft]


@pytest.fixture(params=["dense", "hybrid", "sliding"])
def path(request):
    return request.getfixturevalue(request.param)


def drafting(path, drafts, **options):
    return endless(Rig(path, drafts=drafts, rollback=3, disk=0, **options))


def with_oracle(path, seed=0, **options):
    return drafting(path, partial(Oracle, dice=random.Random(seed)), **options)


def twice(rig, *arguments, **options):
    """Without drafts, and then with them."""
    plain = rig.run(*arguments, drafts=False, **options)
    rig.drafts.known = plain.sequence.ids
    return plain, rig.run(*arguments, **options)


@pytest.mark.parametrize("temperature", [0, 1.0])
def test_a_seed_gives_the_same_reply_in_fewer_steps(path, temperature):
    rig = with_oracle(path)
    plain, drafted = twice(rig, [FIRST], tokens=150, temperature=temperature, logprobs=2)
    same = next(
        (
            at
            for at, pair in enumerate(zip(plain.sequence.ids, drafted.sequence.ids, strict=True))
            if len(set(pair)) > 1
        ),
        None,
    )
    assert same is None or rig.model.on_gpu  # Its batches round differently.
    steps = sum(set(batch) == {drafted.sequence.call} for batch in rig.batches)
    assert 0 < drafted.done.accepted < drafted.done.drafted
    assert steps <= 150 - drafted.done.accepted + 2 and not plain.done.drafted
    if same is None:
        tokens = [rig.heard(reply.sequence, packets.Generated) for reply in (plain, drafted)]
        logprobs = [
            [token.probabilities.logprob for token in own if token.probabilities] for own in tokens
        ]
        assert logprobs[1] == pytest.approx(logprobs[0], abs=0.02)


@pytest.mark.parametrize("seed", range(4))
def test_a_lane_that_has_rolled_back_can_be_forked_continued_and_parked(path, seed):
    rig = with_oracle(path, seed, lanes=3, parked=10**8, history="exact")
    rig.drafts.known = rig.run([FIRST], Prefill("So:"), tokens=200, drafts=False).sequence.ids
    source = rig.submit([FIRST], Prefill("So:"), tokens=200, probed=True)
    for _ in range(6):
        wanted = source.generated + 12
        while source.generated < wanted:
            rig.step(1)
        source.paused, so_far = True, rig.so_far(source)
        rig.run([FIRST], Prefill(so_far.reasoning + " Or:"), resumes=so_far, tokens=4)
        rig.run([f"Another {source.generated} " * 12], chat="b", tokens=2)
        source.paused = False
    first = rig.finish(source)
    for number in range(3):
        rig.run([f"{number} " + "Something else. " * 12], chat=f"c{number}")
    rig.run([FIRST, first.message, "And?"])
    assert first.done.accepted


def test_a_draft_stops_at_a_budget_and_at_the_contexts_end(path):
    rig = with_oracle(path, context=256)
    plain, drafted = twice(rig, [FIRST], tokens=None)
    assert (drafted.done.reason, len(drafted.sequence.ids)) == (plain.done.reason, 256)
    held = rig.submit([FIRST], tokens=100, hold_after=40)
    while not held.paused:
        rig.step(1)
    assert 40 <= held.generated <= 43 and held.drafting.accepted  # It waits for a whole character.
    assert held.lane.tokens == held.ids[:-1]


def test_a_grammar_holds_at_every_drafted_position(path):
    rig = Rig(path, drafts=partial(Oracle, dice=random.Random(0)), rollback=3)
    schema = {"const": {"name": "A value that is long enough for several drafts"}}
    plain, drafted = twice(rig, [FIRST], Prefill(closed=True), tokens=200, schema=schema)
    assert drafted.done.accepted and drafted.done.reason == "stop"
    assert drafted.message.content.split() == plain.message.content.split()


def test_a_regenerated_reply_is_drafted_from_its_sibling(path):
    rig = drafting(path, lambda model: Clocked(model.longest_draft))
    first, again = (rig.run([FIRST], tokens=200) for _ in range(2))
    if again.sequence.ids == first.sequence.ids:
        assert first.done.accepted < 20 and again.done.accepted > 120
    else:
        assert rig.model.on_gpu
    assert rig.run([FIRST], tokens=200, chat="another").done.accepted < 20


def test_several_replies_at_once_are_not_drafted(dense):
    rig = with_oracle(dense)
    rig.drafts.known = rig.run([FIRST], tokens=60).sequence.ids
    both = [rig.submit([FIRST], tokens=60) for _ in range(2)]
    assert sum(rig.finish(sequence).done.drafted for sequence in both) == 0


def replayed(prompt, reply, prices, drafter=None):
    """How many times as fast as plain steps a known reply is written at those prices."""
    drafts, state, ids = Clocked(31, drafter, prices), Drafting(), list(prompt)
    whole = [*prompt, *reply]
    while len(ids) < len(whole):
        draft = drafts.propose(state, 0, ids, len(whole) - len(ids) - 1, "")
        right = [guess == real for guess, real in zip(draft, whole[len(ids) :], strict=False)]
        drafts.learn(state, len(draft), accepted := [*right, False].index(False), 0)
        ids = whole[: len(ids) + accepted + 1]
    return len(reply) / drafts.spent


def prose(count, seed):
    """Words as frequent as a language's, so that short matches abound and seldom go on."""
    return random.Random(seed).choices(range(5000), [1 / rank for rank in range(1, 5001)], k=count)


@pytest.mark.parametrize("prices, gain", [(ON_A_GPU, 8), (ON_A_CPU, 1.5)])
def test_a_file_that_is_given_back_gains_and_prose_loses_nothing(prices, gain):
    file = prose(1000, 1)
    assert replayed(file, [*file[:500], *prose(10, 2), *file[510:]], prices) > gain
    assert replayed(file, prose(1000, 3), prices) > 0.99


class Guesser:
    def __init__(self, whole, chance):
        self.whole, self.chance, self.dice = whole, chance, random.Random(0)

    def catch_up(self, lane, ids, scope):
        return True

    def draft(self, lane, ids, count):
        real = self.whole[len(ids) :][:count]
        return [token if self.dice.random() < self.chance else 9999 for token in real]


@pytest.mark.parametrize(
    "prices, chance, least", [(ON_A_GPU, 0.8, 3), (ON_A_CPU, 0.5, 0.97), (ON_A_CPU, 0, 0.97)]
)
def test_a_drafter_is_used_where_it_pays_and_dropped_where_it_loses(prices, chance, least):
    whole = prose(2100, 1)
    assert replayed(whole[:100], whole[100:], prices, Guesser(whole, chance)) > least


def test_a_lookup_prefers_the_longest_match_and_then_the_latest():
    assert Lookup().guess([1, 2, 3, 7, 9, 2, 3, 8, 1, 2, 3])[0][:2] == [7, 9]
    assert Lookup().guess([2, 3, 7, 2, 3, 8, 2, 3])[0][:1] == [8]
    assert Lookup().guess([1, 2, 3])[0] == []


def test_a_draft_model_that_agrees_is_accepted_over_several_turns(path):
    rig = drafting(path, lambda model: Clocked(model.longest_draft, DraftModel(str(path), model)))
    first = rig.run([FIRST * 3], tokens=80, temperature=0)
    second = rig.run([FIRST * 3, first.message, "And?"], tokens=80, temperature=0)
    other = rig.run(["Something else."], tokens=80, temperature=0, chat="b")
    for reply in first, second, other:
        assert reply.done.accepted > 40 and reply.done.accepted >= 0.85 * reply.done.drafted


def test_a_draft_model_with_another_vocabulary_is_refused(dense, sliding):
    with pytest.raises(ThinkchatError, match="another vocabulary"):
        DraftModel(str(sliding), loaded(dense, 256, 1))


class Always(Drafts):
    """Drafts three tokens at each step, as llama-server does."""

    def __init__(self, model):
        super().__init__(3, MtpHead(model))
        self.seen = []

    def _choose(self, lookup, lane, ids, room, scope):
        self.seen.append(self._drafter.draft(lane, ids, 3))
        return self.seen[-1][:room]

    def learn(self, reply, size, accepted, seconds):
        reply.accepted += accepted


def drafts_of_llama_server(model, ids, count, log):
    port, program = free_port(), os.environ.get("SAME_SOURCE_SERVER") or llama_program("9222")
    command = [program, "-m", model, "--port", port, "-c", 1024, "-t", 1, "-np", 1, "--verbose"]
    command += ["--spec-type", "draft-mtp", "--spec-draft-n-max", 3, "--spec-draft-p-min", 0]
    body = {"prompt": ids, "n_predict": count, "temperature": 0, "return_tokens": True}
    with (
        log.open("w") as file,
        subprocess.Popen(list(map(str, command)), stdout=file, stderr=file) as server,
    ):
        try:
            wait_for(
                lambda: server.poll() is not None or "listening on" in log.read_text("latin-1")
            )
            url = f"http://127.0.0.1:{port}"
            wait_for(lambda: httpx.get(f"{url}/health", trust_env=False).is_success)
            tokens = httpx.post(f"{url}/completion", json=body, trust_env=False).json()["tokens"]
        finally:
            server.terminate()
    best = re.findall(r"draft candidate +0, pos +\d: +(\d+)", log.read_text("latin-1"))
    return tokens, [list(map(int, best[at : at + 3])) for at in range(0, len(best), 3)]


def test_the_mtp_head_writes_the_drafts_that_llama_server_gets(headed, tmp_path):
    rig = drafting(headed, Always, mtp=True)
    reply = rig.run([FIRST * 6], Prefill(answer="A"), tokens=60, temperature=0).sequence
    prompt = reply.tokens.ids
    tokens, theirs = drafts_of_llama_server(headed, prompt, 60, tmp_path / "log")
    assert reply.ids[len(prompt) :][:40] == tokens[:40]
    assert len({tuple(draft) for draft in theirs[:30]}) > 10
    assert rig.drafts.seen[:30] == theirs[:30]


def test_the_mtp_head_follows_a_conversation_into_a_fork(headed):
    rig = drafting(headed, Always, mtp=True, history="exact")
    first = rig.run([FIRST * 6], Prefill(answer="A"), tokens=20, temperature=0)
    messages, options = [FIRST * 6, first.message, "And?"], {"tokens": 20, "temperature": 0}
    rig.drafts.seen.clear()
    assert rig.run(messages, Prefill(answer="B"), chat="b", **options).start.cached > 256
    warm = rig.drafts.seen[:]
    rig.drafts.seen.clear()
    rig.restart()
    assert rig.run(messages, Prefill(answer="B"), **options).start.cached == 0
    # At the fork, one token is read without the hidden state before it.
    assert sum(map(operator.eq, rig.drafts.seen, warm)) >= 0.85 * len(warm) > 10
