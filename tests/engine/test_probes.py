"""Probes, probabilities and picked tokens in the engine, against cold runs."""

import numpy as np
import pytest

from tests.engine.rig import Rig
from tests.engine.test_scheduler import endless
from thinkchat.core.prefill import CUE, Prefill
from thinkchat.engine import packets

QUESTION, START = "Tell me about the tides and the moon.", Prefill("So:")


@pytest.fixture(params=["dense", "hybrid", "sliding"])
def path(request):
    return request.getfixturevalue(request.param)


def in_paragraphs(rig, sequence):
    """The tiny models write noise. This leaves them letters, and a blank line every 30."""
    newline = rig.tokenizer.encode("a\n")[-1:]
    letters = [rig.tokenizer.encode(f"a{each}")[-1] for each in "bcdefg"]
    sequence._healing.allowed = lambda: newline if sequence.generated % 30 >= 28 else letters
    return sequence


def test_probes_leave_the_thought_alone_share_its_batches_and_are_dropped(path):
    rig = endless(Rig(path))
    alone = rig.finish(in_paragraphs(rig, rig.submit([QUESTION], START, tokens=150)))
    rig.restart()
    thought = in_paragraphs(rig, rig.submit([QUESTION], START, tokens=150, probed=True))
    for paragraph in (1, 2, 3):
        while thought.generated < 30 * paragraph + 3:  # The parent hears of it a little late.
            rig.step(1)
        so_far, first = rig.so_far(thought), len(rig.batches)
        cued = Prefill(so_far.reasoning[: so_far.reasoning.rindex("\n\n") + 2] + CUE)
        probe = rig.run([QUESTION], cued, resumes=so_far, temperature=0, tokens=4, is_probe=True)
        assert probe.evaluated <= len(CUE)
        assert all(thought.call in batch for batch in rig.batches[first:])
        assert sum(bool(lane.tokens) for lane in rig.cache.lanes) == 1
    assert rig.finish(thought).message.reasoning == alone.message.reasoning


def test_probing_a_thought_that_is_not_cached_reads_it_once(path):
    rig, thought = endless(Rig(path)), ""
    for paragraph in range(4):
        thought += f"Paragraph {paragraph}. " * 8 + "\n\n"
        probe = rig.run([QUESTION], Prefill(thought + CUE), tokens=2, is_probe=True)
    assert probe.evaluated < len(thought) / 4 + 2 * len(CUE)


@pytest.mark.parametrize("alternatives", [0, 5, 20])
def test_probabilities_are_the_softmax_of_the_cold_logits(path, alternatives):
    rig = endless(Rig(path))
    other = rig.submit(["Another."], tokens=40, chat="b")
    sequence = rig.submit([QUESTION], START, tokens=12, temperature=2, logprobs=alternatives)
    sequence = rig.finish(in_paragraphs(rig, sequence)).sequence
    tokens = rig.heard(sequence, packets.Generated)
    colds = rig.cold_logits(sequence.ids, rig.logits[sequence.call])
    for token, (_, cold) in zip(tokens, colds, strict=True):
        expected = cold - np.logaddexp.reduce(cold)
        assert token.probabilities.logprob == pytest.approx(expected[token.id], abs=0.03)
        best = np.sort(expected)[::-1][:alternatives]
        assert [each.logprob for each in token.probabilities.top] == pytest.approx(best, abs=0.03)
    assert not any(each.probabilities for each in rig.heard(other, packets.Generated))


@pytest.mark.parametrize("picked", [" Par", " Parish", " Lyon"])
def test_a_picked_token_is_the_very_token_and_only_it_is_read(smollm2, picked):
    rig, start = Rig(smollm2), Prefill(answer="The capital of France is")
    first = rig.run(["Capital of France?"], start, temperature=0, tokens=3)
    assert " Paris" in first.message.content
    prefill = Prefill(answer=start.answer + picked)
    second = rig.run(["Capital of France?"], prefill, resumes=first.message, picked=picked)
    wanted = rig.tokenizer.encode(picked)
    assert second.sequence.ids[: second.start.prompt][-len(wanted) :] == wanted
    assert (second.evaluated, second.healed) == (len(wanted), 0)
