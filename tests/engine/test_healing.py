"""A prefill that ends inside a token goes on as the model would have written it."""

import pytest

from tests.engine.rig import Rig
from thinkchat.core.prefill import Prefill

QUESTION = ["What is the capital of France?"]
SENTENCE = "The capital of France is Paris."


@pytest.fixture
def rig(smollm2):
    return Rig(smollm2)


@pytest.mark.parametrize(
    "ending", ["is", "is ", "is P", "is Par", "is Pari", "of Fra", "of France i"]
)
@pytest.mark.parametrize("part", ["answer", "reasoning"])
def test_wherever_it_is_cut_the_model_writes_its_usual_tokens(rig, ending, part):
    prefill = Prefill(**{part: SENTENCE[: SENTENCE.index(ending) + len(ending)]})
    result = rig.run(QUESTION, prefill, tokens=4, temperature=0)
    assert (result.message.content or result.message.reasoning).startswith(SENTENCE)
    usual = rig.tokenizer.encode(" of France is Paris.")
    assert str(usual)[1:-1] in str(result.sequence.ids[-9:])


@pytest.mark.parametrize(
    "text", ["a ", "a  ", "x\n", "{", "naïv", "日本", "🙂", "unbelie", "<", "a\0"]
)
def test_what_the_user_wrote_is_never_changed(rig, text):
    for seed in range(2):
        result = rig.run(QUESTION, Prefill(answer=text), tokens=2, seed=seed, temperature=5.0)
        spelled = b"".join(map(rig.tokenizer.piece, result.sequence.ids))
        assert spelled.startswith(result.sequence.request.prompt.text.encode())


def test_markers_and_generated_tokens_are_not_taken_back(rig):
    assert rig.run(QUESTION, Prefill("Easy", closed=True), tokens=1).healed == 0
    first = rig.run(QUESTION, Prefill(answer="The capital of "), tokens=2, temperature=0)
    assert (first.healed, first.message.content) == (1, "The capital of France is")
    resumed = rig.run(QUESTION, first.prefill, resumes=first.message, tokens=1)
    assert (resumed.healed, resumed.evaluated) == (0, 1)


def test_a_healed_reply_is_reused_whole_in_exact_history(hybrid):
    rig = Rig(hybrid, "exact")
    results = (rig.run(QUESTION, Prefill(answer="So t"), seed=seed) for seed in range(200))
    first = next(each for each in results if each.healed and each.message.content[4:5] == "h")
    second = rig.run([*QUESTION, first.message, "And Spain?"])
    assert second.start.cached >= len(first.sequence.ids) - 3
