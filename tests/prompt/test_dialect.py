from dataclasses import replace

import pytest

from tests.prompt.support import FACTS, WITH_REASONING, WITHOUT_REASONING, ask, split, template
from tests.support.templates import EXPECTED, REASONING, needs_corpus
from thinkchat.core.prefill import Prefill
from thinkchat.prompt.builder import PromptBuilder
from thinkchat.prompt.dialect import THINKING_ON, read_tags
from thinkchat.prompt.template import Template
from thinkchat.support.errors import ThinkchatError

MARKER_STYLES = [
    ("<reason>", "</reason>"),
    ("<lab:mull>", "</lab:mull>"),
    ("[PLAN]", "[/PLAN]"),
    ("◁ponder▷", "◁/ponder▷"),
    ("<|begin_of_thought|>", "<|end_of_thought|>"),
    ("<｜mind▁on｜>", "<｜mind▁off｜>"),
    ("<<SCRATCH>>", "<</SCRATCH>>"),
]


@needs_corpus
def test_the_corpus_is_whole():
    assert (len(EXPECTED), len(REASONING)) == (49, 27)


def assert_prefills(chat_template, facts):
    builder = PromptBuilder(chat_template)
    baseline = chat_template.render([{"role": "user", "content": "Why?"}], variables=THINKING_ON)
    start, between = baseline + facts["prompt_to_reasoning"], facts["reasoning_to_answer"]
    # A template with no field for reasoning does not show the whitespace around its markers.
    exact = facts["reasoning_field"] != "inline"
    same = (lambda text: text) if exact else (lambda text: "".join(text.split()))

    assert ask(builder).text == baseline
    cases = {
        Prefill("Step 1:"): start + "Step 1:",
        Prefill("Easy.", closed=True): start + "Easy." + between,
        Prefill("Easy.", answer="It is"): start + "Easy." + between + "It is",
    }
    for prefill, expected in cases.items():
        assert same(ask(builder, prefill=prefill).text) == same(expected)
    assert ask(builder, prefill=Prefill("Step 1: ")).text.endswith("Step 1: ")

    for prefill in (*cases, Prefill(closed=True), Prefill(answer="It is")):
        turn = ask(builder, prefill=prefill).text.rpartition("Why?")[2]
        if opener := facts.get("open_marker"):
            assert turn.count(opener) == 1
            turn = turn.partition(opener)[2]
            assert turn.count(facts["close_marker"]) == prefill.closed
        if prefill.closed:
            assert "".join(turn.split()).endswith("".join((between + prefill.answer).split()))

    generated = facts["prompt_to_reasoning"] + "Hm." + between + "So." + facts["answer_to_stop"]
    reasoning, answer, closed = split(builder.dialect, [generated])
    assert (reasoning.strip(), answer.strip(), closed) == ("Hm.", "So.", 1)


@pytest.mark.parametrize("name", WITH_REASONING)
def test_open_closed_and_answer_prefills(name):
    assert_prefills(template(name), FACTS[name])


@pytest.mark.parametrize(("opener", "closer"), MARKER_STYLES)
@pytest.mark.parametrize("name", WITH_REASONING)
def test_a_template_that_differs_only_in_its_markers(name, opener, closer):
    facts, original = FACTS[name], template(name)

    def rename(text):
        if not isinstance(text, str):
            return text
        text = text.replace(facts["close_marker"], closer)
        return text.replace(facts["open_marker"], opener) if facts.get("open_marker") else text

    renamed = replace(original, source=rename(original.source))
    if facts.get("open_marker") and opener not in renamed.source and "/" not in closer:
        # Nothing in the template says what opens the block, and a guess could be wrong.
        with pytest.raises(ThinkchatError, match="does not show what opens it"):
            PromptBuilder(renamed)
    else:
        assert_prefills(renamed, {key: rename(value) for key, value in facts.items()})


@pytest.mark.parametrize("name", WITHOUT_REASONING)
def test_plain_templates_chat_and_take_only_an_answer_prefill(name):
    builder = PromptBuilder(template(name))
    baseline = template(name).render([{"role": "user", "content": "Why?"}])
    assert not builder.dialect.reasons
    assert ask(builder).text == ask(builder, prefill=Prefill(closed=True)).text == baseline
    started = ask(builder, prefill=Prefill(answer="It is"))
    assert started.text == baseline + builder.dialect.direct + "It is"
    assert started.prefill_start == len(baseline)
    with pytest.raises(ThinkchatError, match="has no reasoning block"):
        ask(builder, prefill=Prefill("Step 1:"))


def test_text_that_is_no_chat_template_is_refused():
    with pytest.raises(ThinkchatError, match="not a chat template"):
        PromptBuilder(Template("Just some notes."))


@pytest.mark.parametrize(
    ("typed", "read"),
    [
        (Prefill("<think>\nNothing to do.\n</think>\n\n"), Prefill("Nothing to do.", True)),
        (Prefill("<think>\n\n</think>\n\n"), Prefill(closed=True)),
        (Prefill("<think></think>"), Prefill(closed=True)),
        (Prefill("  <think>\nStep 1: "), Prefill("Step 1: ")),
        (Prefill("<think>a</think>It is "), Prefill("a", answer="It is ")),
        (Prefill("Done.</think>\n"), Prefill("Done.", True)),
        (Prefill("<think>a</think>", answer="b"), Prefill("a", answer="b")),
        (Prefill("<think>a", closed=True), Prefill("a", True)),
        (Prefill(answer="<think>\na\n</think>\n\nb"), Prefill("a", answer="b")),
        (Prefill(answer="<think>a"), Prefill("a")),
        (Prefill("The tag </think> ends it"), Prefill("The tag </think> ends it")),
        (Prefill(answer="Write <think> first"), Prefill(answer="Write <think> first")),
        (Prefill(), Prefill()),
    ],
)
def test_typed_think_tags_are_read_as_fields(typed, read):
    assert read_tags(typed) == read
