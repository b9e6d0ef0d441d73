"""`auto` on real questions: what each asks for, where it stops, and how the answer begins."""

import json
from pathlib import Path

import pytest

from tests.backends.remote.support import request
from tests.generate.test_leanings import answers, scripted_fold
from tests.lab.support import roomy
from tests.lab.test_budgets import forked
from tests.support.chatting import leaning_model, sampled
from tests.support.scripted_server import HANG
from thinkchat.core.prefill import CUE, WRAP_UP, Preset
from thinkchat.core.settings import Source
from thinkchat.generate.probes import BRIEFLY, KIND_CUE
from thinkchat.generate.questions import Question, read_question

SHARED = Path(__file__).parents[3] / "shared"
AUTO = Preset(exit_when_sure=0.8, settle=3)
IMMUTABLE = "Which is immutable in Python? A) list B) tuple C) dict. Letter only."
APPLES = "Tom has 3 boxes of 4 apples. How many apples has he?"
CHOICES = {
    IMMUTABLE: "A B C",
    "Pick the mammal.\n(a) shark\n(b) whale": "A B",
    "Is a whale a fish?": "yes no",
    "If you turn left four times, are you facing the same way?": "yes no",
    "True or false: the sun is a star.": "True false",
    "Do you return to the start?\nOptions:\n- Yes\n- No": "Yes No",
    "Classify this review as good, bad or mixed: I hated it.": "good bad mixed",
    "Is a tomato a fruit or a vegetable?": "fruit vegetable",
}
NAMES = "Who wrote Emma?", "What is the capital of Peru?", "Which planet is the largest?"
NO_SHORT_ANSWER = [
    "Write a haiku about the first snow.",
    "Explain how a hash table works.",
    "Prove that the square root of 2 is irrational.",
    "Should I learn Rust or Go first? I write web services.",
    "Write a function that: A) sorts a list B) removes repeats. Which library would you use?",
    "Please write a function that returns true or false for a leap year.",
    "Answer both. a) What is TCP? b) What is UDP?",
    "1. Red? A) yes B) no\n2. Blue? A) yes B) no",
    "Classify each of these as spam or ham: hello; win money",
    "Can you tell me about Rome?",
    "Is there a way to undo a commit?",
    "Is this safe?\n```c\ngets(s);\n```",
    "Who was Napoleon?",
    "Who wrote Emma? And why?",
    "What is a monad?",
    "What causes tides?",
    "What happened in 1914?",
    "Which files does this change touch?",
    "Which is better, tabs or spaces?",
    "Does it rain there? If so, explain why.",
]


@pytest.mark.parametrize("text", CHOICES)
def test_a_choice_a_label_and_a_yes_or_no_have_their_options(text):
    question = read_question(text)
    assert (question.kind, question.terse) == ("choice", True)
    assert [label for label, _ in question.options] == CHOICES[text].split()


@pytest.mark.parametrize("text", NAMES)
def test_a_name_is_asked_for(text):
    assert read_question(text).kind == "name"


@pytest.mark.parametrize("text", NO_SHORT_ANSWER)
def test_code_and_prose_are_never_taken_for_a_choice_or_a_name(text):
    assert read_question(text).kind in ("open", "unknown")


@pytest.mark.skipif(not (SHARED / "sets").exists(), reason="Needs the problem sets in ../shared")
def test_published_problems_are_read_for_what_they_are():
    for file in (SHARED / "sets").glob("bbh-*.json"):
        examples = json.loads(file.read_text())["examples"]
        questions = [(read_question(one["input"]), one["target"]) for one in examples]
        assert all(asked.kind == "choice" and asked.value_of(target) for asked, target in questions)
    rows = map(json.loads, (SHARED / "gsm8k" / "test-400.jsonl").read_text().splitlines())
    kinds = [read_question(row["question"]).kind for row in rows]
    assert (kinds.count("unknown"), kinds.count("name")) == (399, 1)  # "What floor is Bill on?"


@pytest.mark.parametrize(
    ("answer", "value"),
    [("B", "B"), (r"\text{(B) tuple}", "B"), ("Tuple", "B"), ("D", None), ("2", None)],
)
def test_only_an_option_counts_as_a_choice(answer, value):
    assert read_question(IMMUTABLE).value_of(answer) == value


@pytest.mark.parametrize(
    ("thought", "named"),
    [
        ("So the answer is $1,200.", True),
        (r"\boxed{1200}", True),
        ("That makes 1200.", False),
        ("The answer is 1200 + 5.", False),
        ("The answer is 1200.5", False),
        ("The answer is not 1200.", False),
        ("The answer is 1200? No, the answer is 860.", False),
    ],
)
def test_whether_the_thought_has_named_its_result(thought, named):
    assert Question("number").is_named("1200", thought) == named


async def auto(text, words, value, confidence=0.99, preset=AUTO):
    """The reply, how its thought ended, and with what line.

    Each of four paragraphs ends in "so" and these words, and each probe gives that value.
    """
    script = leaning_model([words] * 4, waits=0)

    def model(prompt):
        if prompt.endswith(CUE):
            return [sampled(value, confidence), sampled("}", confidence)]
        parts = [part for part in script(prompt) if isinstance(part, dict)]
        ends = [at for at, part in enumerate(parts) if "\n\n" in part["choices"][0]["text"]]
        # It waits after each paragraph that is probed, or the thought would outrun the pause.
        return [*parts[: ends[0] + 2], HANG] if len(ends) > 2 else parts

    so_far = await scripted_fold(model, preset, request(text=text), slots=1)
    return so_far, so_far.reply.reasoning_end, so_far.message.thought.text_by("thinkchat").strip()


@pytest.mark.parametrize(
    ("text", "words", "value", "found"),
    [
        (IMMUTABLE, "a tuple cannot change", "B", "B"),
        ("Is a whale a fish?", "it is a mammal", r"\text{No}", "no"),
        ("Label it as spam or ham: win money", "it is junk", r"\text{Spam}", "spam"),
        ("Who wrote Emma?", "it was Jane Austen", r"\text{Jane Austen}", "Jane Austen"),
    ],
)
async def test_it_stops_on_each_kind_and_leaves_the_rest_to_the_answer(text, words, value, found):
    so_far, end, line = await auto(text, words, value, 0.98)
    assert (answers(so_far), end, line) == ([found], "sure", WRAP_UP)
    assert not any(body["prompt"].endswith(KIND_CUE) for body in so_far.sent)
    assert (so_far.message.content, so_far.reply.notices) == ("Answer.", ())


@pytest.mark.parametrize(
    ("text", "words", "value"),
    [(IMMUTABLE, "the answer is B", "B"), (APPLES, "the answer is 12", "12")],
)
async def test_a_thought_that_has_named_its_result_gets_a_short_answer(text, words, value):
    assert (await auto(text, words, value, 0.85))[1:] == ("sure", BRIEFLY)
    assert (await auto(f"{text} Explain.", words, value, 0.85))[1:] == ("sure", WRAP_UP)
    so_far, _, line = await auto(text, words, value, preset=AUTO.replace(answer_after="So: "))
    assert (line, so_far.message.content) == (WRAP_UP, "So: Answer.")


async def test_a_settled_yes_or_no_is_named_so_that_the_short_answer_keeps_to_it():
    _, end, line = await auto("Is 91 a prime?", "the answer is no", "No", 0.85)
    assert (end, line) == ("sure", BRIEFLY.replace("I have the answer.", "The answer is no."))


async def test_a_value_on_the_way_gets_a_full_answer_that_does_not_start_with_it():
    so_far, end, line = await auto(
        APPLES, "one box has 4", "4", 0.92, AUTO.replace(answer_after="4")
    )
    assert (end, line, so_far.message.content) == ("sure", WRAP_UP, "Answer.")


async def test_a_likely_option_that_the_thought_has_not_named_must_settle_first():
    so_far, end, line = await auto(IMMUTABLE, "A or B or C", "B", 0.85)
    assert (answers(so_far), end, line) == (["B"] * 3, "sure", BRIEFLY)


async def test_a_number_that_the_thought_has_stayed_with_gets_a_short_answer():
    so_far, end, line = await auto(APPLES, "that makes 12", "12", 0.9, AUTO.replace(agree=2))
    assert (answers(so_far), end, line) == (["12"] * 2, "sure", BRIEFLY)


@pytest.mark.parametrize(
    ("lead", "terse"),
    [
        ("These lines each describe a type.", True),
        ("Describe each.", False),
        ("Pick and discuss.", False),
    ],
)
def test_only_a_request_to_describe_asks_for_more_than_the_answer(lead, terse):
    assert read_question(f"{lead} {IMMUTABLE}").terse == terse


@pytest.mark.parametrize(("text", "value"), [(IMMUTABLE, "B"), (APPLES, "12")])
async def test_a_thought_that_the_model_ends_gets_a_short_answer(text, value):
    so_far, end, line = await auto(text, f"{value} perhaps", value, 0.3)
    assert (end, line, so_far.message.content) == ("model", BRIEFLY, "Answer.")
    assert so_far.message.thought.text_by("model").endswith("Done.")
    assert so_far.reply.notices == (
        "auto did not shorten this thought: no probe was sure enough before it ended.",
    )


@pytest.mark.parametrize(
    ("text", "kind", "requests"),
    [("Write a function that returns 55.", "number", 1), ("What is a monad?", "prose", 3)],
)
async def test_code_and_prose_are_left_alone_and_the_reply_says_why(text, kind, requests):
    script = leaning_model(["the answer is 55"] * 2, kind=kind, waits=0 if requests == 1 else 1)
    so_far = await scripted_fold(script, AUTO, request(text=text), slots=1)
    assert (so_far.reply.reasoning_end, len(so_far.sent)) == ("model", requests)
    assert not so_far.message.thought.text_by("thinkchat")
    assert "the request is for code, prose or tools" in so_far.reply.notices[0]


async def test_the_reason_is_given_also_if_the_thought_never_ends():
    script = leaning_model(["the answer is 55"] * 2, waits=0)
    asked = request(text="Write a function that returns 55.")
    so_far = await scripted_fold(script, AUTO.replace(budget=5), asked, slots=1)
    assert so_far.reply.reasoning_end == "budget"
    assert "the request is for code, prose or tools" in so_far.reply.notices[0]


async def test_an_answer_that_is_no_option_does_not_stop_it():
    script = leaning_model(["7"] * 2, waits=1)
    so_far = await scripted_fold(script, AUTO, request(text=IMMUTABLE), slots=1)
    assert (so_far.reply.reasoning_end, {*answers(so_far)}) == ("model", {None})
    assert "no probe gave an answer of the kind" in so_far.reply.notices[0]


async def test_in_the_lab_a_fork_ends_as_a_run_of_its_own_does():
    presets = [AUTO, Preset(exit_when_sure=1)]
    script = leaning_model(["the answer is 12"] * 3)

    def model(prompt):
        written = script(prompt)
        return [sampled("12", 0.99), sampled("}", 0.99)] if prompt.endswith(CUE) else written

    with roomy(model) as server:
        server.routes["/tokenize"] = lambda got: {"tokens": [1] * len(got.body["content"].split())}
        runs = await forked(Source(url=server.url), APPLES, presets)
    ends = [
        (run.reply.reasoning_end, run.message.thought.text_by("thinkchat").strip()) for run in runs
    ]
    assert ends == [("model", ""), ("sure", BRIEFLY), ("model", BRIEFLY)]
    assert runs[0].reply.notices == ()
