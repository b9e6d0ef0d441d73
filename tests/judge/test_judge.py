import json
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from thinkchat.judge import sandbox
from thinkchat.judge.checks import Case, Judgement, check_text, mentions
from thinkchat.judge.quantities import conclusion, same_value
from thinkchat.lab.cases import read_cases

ROOT = Path(__file__).parents[2]
GSM8K = ROOT.parent / "shared" / "gsm8k"
GLOVE = read_cases("word-problems")[0].prompt


def concludes(text, value, question=""):
    return check_text(Case(question, answer=value), text).passed


def lines(path):
    return [json.loads(line) for line in path.read_text("utf-8").splitlines()]


@pytest.mark.parametrize("key", ["answer", "expect"])
@pytest.mark.parametrize(
    ("reply", "value", "passes"),
    [
        ("It is $1{,}200$.", "1200", True),
        (r"It is 1\,200.", "1200", True),
        ("It is 1 200.", "1200", True),
        ("It is 1200.", "1,200", True),
        (r"It is $\dfrac{1}{2}$.", "1/2", True),
        ("It is 0.5.", "1/2", True),
        ("It is 2 1/2 hours.", "2.5", True),
        (r"It is 25\%.", "25%", True),
        ("It is 25%.", "25", True),
        ("It weighs 42kg.", "42", True),
        ("答案是42。", "42", True),
        ("答案是北京。", "北京", True),
        ("It is $42.", "42", True),
        ("**42.0**", "42", True),
        ("It is −5", "-5", True),
        ("It is 28 dollars.", "$28", True),
        ("It is 1.5 million.", "1500000", True),
        ("28. That is the price.", "28", True),
        ("It is 25.", "025", True),
        ("PARIS!", "Paris", True),
        ("It is 2½.", "2.5", True),
        ("答案是４２。", "42", True),
        ("It is 2½.", "2", False),
        ("It is 3/4.", "4", False),
        (r"It is $\frac{3}{4}$.", "4", False),
        ("It is -1/2.", "1/2", False),
        ("It is $28.50.", "$28", False),
        ("It is -$5.", "5", False),
        ("1. Read it.\n2. Add them.", "2", False),
        ("Step 2: add them.", "2", False),
        ("142, 4.2, 42.5, 3.42, 42,000, 0x42 or -42", "42", False),
        ("Parisian", "Paris", False),
    ],
)
def test_a_value_in_any_spelling_and_only_as_a_whole(key, reply, value, passes):
    assert bool(check_text(Case("p", **{key: value}), reply).passed) is passes


@pytest.mark.parametrize(
    ("text", "value"),
    [("x = 50-42", "42"), ("Use C++.", "c++"), ("Ports 80 443", "443"), ("On 1/5/2024", "2024")],
)
def test_expect_finds_a_value_anywhere(text, value):
    assert mentions(text, value)


def test_answer_wants_the_conclusion_and_says_what_it_found():
    reply = r"Together they have 230, so each has \boxed{115}."
    assert check_text(Case("p", expect="230"), reply) == Judgement(True)
    wanted = Case("p", answer="230")
    assert check_text(wanted, reply) == Judgement(False, "concluded 115, not 230", "115")
    assert check_text(wanted, "I cannot tell.") == Judgement(
        None, "no conclusion could be read", unread=True
    )


@pytest.mark.parametrize("question", ["", GLOVE])
@pytest.mark.parametrize(
    "text",
    [
        "The glove costs 28, not 33",
        "Not 46 but 28",
        "So the glove has a lower price of $28 compared to the bat's price of $46.",
        "The glove has a lower price ($28) than the bat ($46).",
        "The glove is cheaper, at $28 versus $46.",
        "It isn't $33. It is $28 rather than $33.",
        "33 is wrong; the glove costs 28.",
        "手套的价格是28美元，而不是33美元。",
        "所以手套是**28**美元。",
        "It is 28. Check: 28 + 46 = 74",
        "The glove costs **$28**.\n\n**Verification:**\nBat: $46\nTotal: $28 + $46 = $74",
        "So the glove costs $28. Together they make 74, which matches the problem.",
        "The glove costs $28. Let me know if you want 2 more examples!",
        "The glove costs **28 dollars**, and the bat costs 46.",
        "The glove costs **$28**. The bat costs 28 + 18 = 46, and 46 + 28 = 74.",
        "The glove costs $28 (and the bat $46).",
        "The glove costs 28 dollars because the bat is 46.",
        "**Answer:** 28\n\nExplanation: the bat is 46.",
        "### Final Answer\n\nThe glove costs:\n\n$$\n28 \\text{ dollars}\n$$",
        "The answer is 33. Wait, no. 2g = 56, so g = 28.",
        r"\boxed{33} Actually, that is wrong. The answer is 28.",
        r"\boxed{33}, or rather, after a look: \boxed{28}",
        r"\boxed{\text{28}}, and the bat is 46",
        r"$\boxed{g = \$28.00}$ The answer is consistent with the total of 74.",
        "The answer is twenty-eight.",
        "<answer>28</answer>",
        "56 / 2 = 28\n#### 28",
        "The glove is 28. Is the bat 46?",
        "The glove costs $28. The value 33 came from using 8 instead of 18.",
        "It is 28. The prices tried were 20, 25, and 30.",
        r"\boxed{\text{The glove costs \$28}}",
        "The answer is 33. Wait, but the gap is 18, and 56 / 2 = 28. So the glove costs $28.",
        "The answer is 28. But let me see. The bat is 28 + 18 = 46. So the total is 28 + 46 = 74.",
        "Der Handschuh kostet 28,00 Euro.",
        '{"answer": 28, "confidence": 0.9}',
    ],
)
def test_conclusions_as_models_write_them(text, question):
    assert same_value(conclusion(text, question), "28")


@pytest.mark.parametrize(
    "text",
    [
        "The **glove** has a price of **$28** compared with the **bat** with a price of **$46**.",
        "Compared to the bat's $46, the glove costs $28.",
        "The bat costs 18 more than the glove and the glove costs 28.",
        "\\[\n2g = 56\n\\]\n\\[\ng = \\frac{56}{2} = 28\n\\]",
        "The earlier 33 was a mistake; the glove costs $28.",
        "**Answer:**\n\n1. Take off 18 dollars.\n2. That leaves 56.\n3. So the glove costs 28.",
        "Difference: **56**\nThe glove costs 28 dollars.",
        "We have 56. Note that there are 2 equal parts. The glove costs 28.",
    ],
)
def test_a_close_call_is_never_misread(text):
    assert conclusion(text, like="28") is None
    assert check_text(Case(GLOVE, answer="28"), text, stated="28").passed


def test_the_question_tells_which_value_was_asked_for():
    assert concludes("So the glove costs 28 dollars. The bat is 46 dollars.", "28", GLOVE)
    assert concludes("It takes 2 hours, or 120 minutes.", "120", "How many minutes?")
    assert concludes("It takes 2 hours, or 120 minutes.", "2", "How many hours?")
    assert concludes("The glove costs 28 of the 74 dollars. The gap of 18 holds.", "28", GLOVE)


@pytest.mark.parametrize(
    "text", ["", "I cannot tell.", r"\boxed{}", "Is it 28?", "It is not 28.", "First take 74 - 18"]
)
def test_no_conclusion(text):
    assert conclusion(text) is None


@pytest.mark.parametrize("text", ["It is 28 or 33.", r"\boxed{28} or \boxed{33}"])
def test_a_hedge_concludes_neither(text):
    assert not concludes(text, "28") and not concludes(text, "33")


@pytest.mark.parametrize(
    ("text", "right", "wrong"),
    [
        ("The capital is **Canberra**, not Sydney. It was chosen in 1908.", "Canberra", "Sydney"),
        ("Sydney is the largest.\n\nAnswer: The capital is Canberra.", "canberra", "Sydney"),
        ("The answer is (B) 12.", "B", "C"),
        (r"\boxed{\text{(B)}}", "B", "C"),
        (r"\boxed{Evelyn}", r"\text{Evelyn}", r"\text{Carla}"),
        ("No, 91 is 7 times 13.", "no", "yes"),
        ("They meet at 5:30.", "5:30", "30"),
        (r"So the side is $3\sqrt{2}$.", r"\sqrt{18}", "2"),
        ("So the side is 3√2 cm.", r"3\sqrt2", "3"),
        ("The area is 4π.", r"4\pi", "4"),
        (r"\boxed{(3, \pi/2)}", r"\left( 3, \frac{\pi}{2} \right)", r"(\frac{\pi}{2}, 3)"),
        (r"The roots are \boxed{-2} and \boxed{1}.", "1,-2", "1"),
        (r"\boxed{(x+1)^2}", "x^2+2x+1", "x^2+1"),
        (r"\boxed{2\sqrt{3} \text{ cm}^2}", r"\sqrt{12}", "2"),
        (r"\boxed{(30^\circ, 60^\circ)}", "(30, 60)", "(60, 30)"),
        (r"\boxed{2x}", "x + x", "2"),
        (r"\boxed{2ab}", "2ba", "2"),
        (r"\boxed{5 \text{ kg}}", "5", "5 g"),
        ("The ratio is 3:4.", "3:4", "4"),
        (r"\boxed{3 - 2i}", "-2i + 3", "3"),
        (r"\boxed{90}", r"90^\circ", r"45^\circ"),
        (r"\boxed{32348}", r"\$32,\!348", "348"),
        (r"\boxed{0.333333}", r"\frac13", "0.33"),
        (r"\boxed{y = 2x + 3}", "y=3+2x", "y=2x"),
        (r"\boxed{x \in [-2, 7]}", "[-2,7]", "(-2,7)"),
    ],
)
def test_words_and_maths(text, right, wrong):
    assert (concludes(text, right), concludes(text, wrong)) == (True, False)


@pytest.mark.skipif(not GSM8K.exists(), reason="needs ../shared/gsm8k")
@pytest.mark.parametrize(("prose_only", "least", "most"), [(False, 1600, 0), (True, 1230, 7)])
def test_agreement_with_the_labels_of_gsm8k(prose_only, least, most):
    """Without their last line, "A: 18", the solutions conclude in prose."""
    cases, agreed = read_cases(str(GSM8K / "test-400.jsonl")), []
    for case, row in zip(cases, lines(GSM8K / "solutions-400.jsonl"), strict=True):
        for each in (each for each in row.values() if isinstance(each, dict)):
            text = each["solution"]
            text = re.sub(r"<<.*?>>|\nA: .*\Z", "", text) if prose_only else text
            passed = check_text(case, text).passed
            agreed.append(
                None if passed is None and prose_only else bool(passed) == each["is_correct"]
            )
    assert len(agreed) == 1600
    assert agreed.count(True) >= least and agreed.count(False) <= most


def test_the_kept_replies_of_smollm3():
    rows = lines(Path(__file__).with_name("smollm3_endings.jsonl"))  # Model-labelled.
    assert len(rows) >= 30
    verdicts = [concludes(row["ending"], str(row["concludes"])) for row in rows]
    assert False not in verdicts and verdicts.count(None) <= 1


def test_endless_work_is_stopped_from_any_thread(monkeypatch):
    monkeypatch.setattr(sandbox, "MATHS_LIMIT_S", 0.5)
    case = Case("Name the colour", pattern=r"^(\w+\s?)+$")
    with ThreadPoolExecutor() as pool:
        slow = pool.submit(check_text, case, "The sky over the harbour was a very pale blue today!")
        reason = 'the pattern of "Name the colour" takes over 1 s'
        assert slow.result() == Judgement(None, reason, unread=True)
        assert pool.submit(sandbox.equivalent, "9^{9^{9^9}}", "1.5").result() is None
    assert check_text(case, "Blue").passed


def test_plain_numbers_start_no_process_and_load_no_library():
    code = (
        "import subprocess, sys; subprocess.Popen = None\n"
        "from thinkchat.judge import checks\n"
        "assert checks.check_text(checks.Case('p', answer='1200'), 'It is $1,200.').passed\n"
        "assert 'sympy' not in sys.modules"
    )
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0


pieces = [
    *"0123456789$%*\n .,-/={}()⟦⟧",
    r"\boxed{",
    r"\frac",
    r"\[",
    r"\]",
    "Answer:",
    "e9",
    "ſix",
]


@settings(max_examples=200, deadline=None)
@given(st.lists(st.sampled_from(pieces), max_size=30).map("".join))
def test_any_text_can_be_read(text):
    assert all(conclusion(text, text[:9], like) != "" for like in (None, "1", "word"))
    assert mentions(f"{text} (77)", "77")
