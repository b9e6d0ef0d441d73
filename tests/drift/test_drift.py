from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.prompt.support import ask, template
from thinkchat.core.messages import Message
from thinkchat.core.prefill import Prefill
from thinkchat.drift.diagnose import EXPLANATIONS, diagnose
from thinkchat.prompt.builder import PromptBuilder
from thinkchat.prompt.dialect import THINK_TAGS, Dialect

CHATML = replace(THINK_TAGS, stop="<|im_end|>")
THOUGHT, EMPTY = "<think>\nHm.\n</think>\n\n", "<think>\n\n</think>\n\n"


def chat(*turns, system="Be brief."):
    """Ends inside the last turn, as a prompt with what was generated does."""
    roles = ["system", *["user", "assistant"] * len(turns)]
    texts = zip(roles, [system, *turns], strict=False)
    return "<|im_end|>\n".join(f"<|im_start|>{role}\n{text}" for role, text in texts)


def cause(previous, current, dialect=CHATML):
    system_end = current.index("<|im_start|>user\n") + len("<|im_start|>user\n")
    return diagnose(previous, current, dialect, system_end=system_end).cause


def test_an_extension_is_no_miss():
    assert diagnose(chat("Q", "A"), chat("Q", "A", "Next", ""), CHATML) is None
    assert diagnose("", "anything", None) is None


@pytest.mark.parametrize("dialect", [CHATML, None])
@pytest.mark.parametrize(
    ("generated", "rendered", "expected"),
    [
        (THOUGHT + "Yes.", "Yes.", "reasoning stripped"),
        (THOUGHT + "Yes.", EMPTY + "Yes.", "reasoning stripped"),
        (THOUGHT + "Yes.", "</think>Yes.", "reasoning stripped"),
        ("<think>\nStopped in mid", "", "reasoning stripped"),
        (EMPTY + "Yes.", "Yes.", "empty think block removed"),
        (EMPTY + "Yes.", "</think>Yes.", "empty think block removed"),
        ("Yes.", EMPTY + "Yes.", "empty think block added"),
        ("Yes.", THOUGHT + "Yes.", "reasoning added"),
        ("Yes. \n", "Yes.", "whitespace trimmed"),
        ("\n\nYes.", "Yes.", "whitespace trimmed"),
        (EMPTY + "Yes.", "<think></think>Yes.", "whitespace trimmed"),
        ("Yes.", " Yes.", "whitespace added"),
        ("Yes.", "No.", "message edited"),
        (THOUGHT + "Yes.", THOUGHT + "No.", "message edited"),
        (THOUGHT + "Yes.", "<think>\nAh.\n</think>\n\nYes.", "message edited"),
        ("<|text|>Yes.", "<|tool|>Yes.", "prompt changed"),
    ],
)
def test_a_past_reply_written_differently(generated, rendered, expected, dialect):
    assert cause(chat("Q", generated), chat("Q", rendered, "Next", ""), dialect) == expected


@pytest.mark.parametrize(
    ("was", "now"),
    [
        ("Why?", "Why not?"),
        ("Why", "Why though"),
        ("Why though", "Why"),
        ("Meet on 2025-03-14", "Meet on 2025-03-15"),
        ("Is <think> a tag", "Is <think> a word"),
    ],
)
def test_an_edited_question(was, now):
    assert cause(chat(was, THOUGHT + "A"), chat(now, "<think>\n")) == "message edited"


@pytest.mark.parametrize(
    ("was", "now", "expected"),
    [
        ("Date: 2025-03-14", "Date: 2025-03-15", "date changed"),
        ("Date: 31 Dec 2025", "Date: 01 Jan 2026", "date changed"),
        ("It is Friday, March 14, 2025.", "It is Saturday, March 15, 2025.", "date changed"),
        ("Now 09:59:58", "Now 10:00:03", "date changed"),
        ("2025-03-14. Be brief.", "2025-03-14. Be kind.", "system text changed"),
        ("Use 3 words.", "Use 4 words.", "system text changed"),
        ("Be brief.", "", "system text changed"),
    ],
)
def test_a_changed_header(was, now, expected):
    assert cause(chat("Q", "A", system=was), chat("Q", "A", "Next", "", system=now)) == expected


@pytest.mark.parametrize(
    ("start", "expected"),
    [
        ("<think>\n", "reply regenerated"),
        (EMPTY, "prefill changed"),
        (EMPTY + "Sure", "prefill changed"),
        ("<think>\nStep 1:", "prefill changed"),
    ],
)
def test_the_same_question_asked_again(start, expected):
    assert cause(chat("Q", THOUGHT + "A"), chat("Q", start)) == expected


def test_dropping_the_oldest_turns():
    turns = [f"{word} is the text of this message." for word in "ABCDEF"]
    assert cause(chat(*turns), chat(*turns[2:], "Next", "")) == "messages dropped"


def test_system_text_that_follows_the_newest_question():
    builder = PromptBuilder(template("moving_system.jinja"))
    first = ask(builder, "What is the first thing?", system="Be very brief.")
    earlier = [Message.user("What is the first thing?"), Message.plain("assistant", "This.")]
    second = ask(builder, earlier=earlier, system="Be very brief.")
    assert diagnose(first.text + "This.", second.text, builder.dialect).cause == "text moved"


@pytest.mark.parametrize(
    ("prefill", "generated", "expected"),
    [
        (Prefill(), "Hm.\n</think>\n\nYes.", "reasoning stripped"),
        (Prefill(closed=True), "Yes.", "empty think block removed"),
    ],
)
def test_a_follow_up_through_a_real_template(prefill, generated, expected):
    builder = PromptBuilder(template("thinking.jinja"))
    first = ask(builder, prefill=prefill)
    second = ask(builder, earlier=[Message.user("Why?"), Message.plain("assistant", "Yes.")])
    miss = diagnose(first.text + generated, second.text, builder.dialect)
    assert (miss.cause, miss.offset) == (expected, first.turn_start)
    assert miss.before.endswith("assistant\n")
    assert miss.was.startswith("<think>")
    assert miss.now.startswith("Yes.<|im_end|>")
    assert miss.tokens_lost is None


def test_markers_that_share_their_start():
    dialect = Dialect("<|ch|>mind<|m|>", "<|end|><|ch|>final<|m|>", "<|end|>", stop="<|end|>")
    previous = "Q<|end|><|ch|>mind<|m|>Hm.<|end|><|ch|>final<|m|>Yes."
    current = "Q<|end|><|ch|>final<|m|>Yes.<|end|>Next<|end|>"
    assert diagnose(previous, current, dialect).cause == "reasoning stripped"


def test_excerpts_of_megabyte_prompts_are_short():
    long = "word " * 1_000_000
    previous = chat(long, f"<think>\n{long}\n</think>\n\nA")
    miss = diagnose(previous, chat(long, "A", long, ""), CHATML)
    assert (miss.cause, miss.offset) == ("reasoning stripped", previous.index("<think>"))
    assert max(map(len, (miss.before, miss.was, miss.now))) <= 60


_TEXTS = st.lists(
    st.sampled_from(["<think>", "</think>", "<|im_end|>", "\n", " ", "a", "2025-03-14"]), max_size=8
).map("".join)


@given(_TEXTS, _TEXTS, _TEXTS, st.sampled_from([None, CHATML, Dialect(), Dialect(close="a")]))
def test_any_two_texts_get_a_known_cause_at_their_first_difference(start, was, now, dialect):
    previous, current = start + was, start + now
    miss = diagnose(previous, current, dialect)
    assert (miss is None) == current.startswith(previous)
    if miss:
        assert miss.explanation == EXPLANATIONS[miss.cause]
        assert previous[: miss.offset] == current[: miss.offset]
        assert miss.was[:1] != miss.now[:1]
