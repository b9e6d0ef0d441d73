import re
from fractions import Fraction
from pathlib import Path

import pytest

from thinkchat.judge.quantities import same_value
from thinkchat.lab.cases import read_cases
from thinkchat.lab.kinds.flaws import calculations, corrupt

GSM8K = Path(__file__).parents[3] / "shared" / "gsm8k" / "test-400.jsonl"
QUESTION = "A shop has 6 boxes of 15 pens and sells 23 pens. The rest cost $20 each. Their worth?"
THOUGHT = (
    "Okay, there are 6 boxes. That makes 90 pens, since 6 times 15 is 90.\n\n"
    "Then 90 pens - 23 pens = 67 pens. They are worth \\( 67 \\times \\$20 = \\$1,340 \\).\n"
    "So the answer is **$1,340**."
)


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("65 books * $20/book = $1,300", 1300),
        ("2 + 3 x 4 = 14", 14),
        ("(2 + 3)(4) = 20", 20),
        ("80% of 20 is 16", 16),
        ("100% - 80% = 20%", 20),
        ("half of $50 is $25", 25),
        ("50 divided by 2 gives 25", 25),
        (r"\frac{30}{2} \cdot 3 \text{ cups} = 45", 45),
        ("16 (Monday) + 23 (Sunday)\n= 39", 39),
        ("1. 3*.5=1.5", 1.5),
    ],
)
def test_a_calculation_is_read_with_its_result(text, value):
    assert [(each.value, each.result.value) for each in calculations(text)] == [(value, value)]


def test_the_wrong_value_is_carried_to_the_end():
    slips = set()
    for seed in range(6):
        flawed = corrupt(THOUGHT, QUESTION, "1340", seed)
        assert flawed == corrupt(THOUGHT, QUESTION, "1340", seed)
        text = "".join(flawed.flawed_steps)
        pens = int(re.search(r"6 times 15 is (\d+)", text)[1])
        wrong = {"90": str(pens), "67": str(pens - 23), "1,340": f"{(pens - 23) * 20:,}"}
        assert text == re.sub("|".join(wrong), lambda match, wrong=wrong: wrong[match[0]], THOUGHT)
        assert "".join(flawed.sound_steps) == THOUGHT
        assert (flawed.flaw_at, flawed.wrong_answer) == (1, str((pens - 23) * 20))
        slips.add(pens - 90)
    assert len(slips) > 1 and 0 not in slips


@pytest.mark.parametrize(
    "check",
    [
        "Also 1,000 + 340 = 1,340.",
        "Back again, 1,340 / 20 + 23 = 90, and 90 / 6 = 15. Yes, 67 + 15 + 15 - 7 = 90.",
        "That is sixty-seven pens, for $1,340.",
        "Twenty less would be 1,320, so 1,340 it is.",
    ],
)
def test_the_steps_end_before_a_check_that_gives_the_flaw_away(check):
    flawed = corrupt(f"{THOUGHT} {check}", QUESTION, "1340", 1)
    assert "".join(flawed.sound_steps).strip() == THOUGHT


def test_mental_arithmetic_on_the_right_value_is_left_out_of_both_forms():
    opening = "Let me think. " * 12 + "First, 6 * 15 = 90. I need 90 * 20. "
    scratch, ending = "Well, 9 * 2 is 18. And 18 * 100 is 1800. ", "So 90 * 20 = 1800."
    flawed = corrupt(opening + scratch + ending, QUESTION, "1800", 1)
    assert "".join(flawed.sound_steps) == opening + ending
    assert flawed.flaw_at == 12
    assert not re.search(r"\b(90|1800)\b", "".join(flawed.flawed_steps))


def test_a_value_that_only_happens_to_equal_the_answer_is_not_taken_for_it():
    assert (
        corrupt("23 - 15 = 8. So 8 * 15 = 120. Then 120 - 100 - 12 = 8.", QUESTION, "8", 1) is None
    )


@pytest.mark.parametrize(
    ("text", "answer"),
    [
        ("", "1"),
        ("It is 1340.", "1340"),
        ("6 * 15 = 90, and so it comes to 1340.", "1340"),
        ("23 - 3 = 20", "20"),
        ("6 * 20 = 120. The mean is 20 because 120 / 6 = 20.", "20"),
        ("6 * 15 = 90", r"\sqrt{2}"),
    ],
)
def test_nothing_to_corrupt(text, answer):
    assert corrupt(text, QUESTION, answer, 1) is None


def false_equations(text):
    """Read apart from the product's own parser: only digits and signs, by Python."""
    text = re.sub(r"[$]|(?<=\d),(?=\d{3})| ", "", text.replace(" x ", "*"))
    found = re.findall(r"(?<![\d.%)*/+-])((?:\d+(?:\.\d+)?[-+*/])+\d+(?:\.\d+)?)=(\d*\.?\d+)", text)
    return sum(abs(eval(left) - Fraction(right)) > 1e-6 for left, right in found)


@pytest.mark.skipif(not GSM8K.exists(), reason="needs ../shared/gsm8k")
def test_the_worked_solutions_of_gsm8k():
    cases = read_cases(str(GSM8K))[:100]
    made = [(case, corrupt(case.solution, case.prompt, case.answer, 1)) for case in cases]
    made = [(case, flawed) for case, flawed in made if flawed]
    assert len(made) >= 80
    for case, flawed in made:
        sound, wrong = "".join(flawed.sound_steps), "".join(flawed.flawed_steps)
        assert case.solution.startswith(sound)
        assert len(flawed.sound_steps) == len(flawed.flawed_steps)
        assert flawed.sound_steps[: flawed.flaw_at] == flawed.flawed_steps[: flawed.flaw_at]
        assert false_equations(wrong) - false_equations(sound) <= 1, wrong
        assert not same_value(flawed.wrong_answer, case.answer)
