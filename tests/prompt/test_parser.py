from dataclasses import replace
from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.prompt.support import split
from thinkchat.core.prefill import Prefill
from thinkchat.prompt.dialect import THINK_TAGS, Dialect
from thinkchat.prompt.parser import Parser

OPENED = replace(THINK_TAGS, opened="<think>\n", stop="<|im_end|>")
DIALECTS = {
    "tags": replace(THINK_TAGS, stop="<|im_end|>"),
    "opened": OPENED,
    "plain": Dialect(stop="\n\nUser:"),
    "wrapped": Dialect("[T]", "[/T][A]", "[/T]", direct="[A]", ending="[/A]", stop="[END]"),
    "channels": Dialect(
        "<|ch|>mind<|m|>",
        "<|end|><|ch|>final<|m|>",
        "<|end|>",
        direct="<|ch|>final<|m|>",
        stop="<|end|>",
    ),
    "messages": Dialect(
        "<|ch|>mind<|m|>",
        "<|end|><|from|>me<|ch|>final<|m|>",
        "<|end|>",
        direct="<|ch|>final<|m|>",
        stop="<|end|>",
    ),
    "no opener": Dialect("", "\n[FINAL]\n", "[FINAL]", ending="\n[DONE]\n", stop="<|end|>"),
    "wide": Dialect("◁思▷", "◁/思▷", "◁/思▷", stop="<｜終｜>"),
}
PREFILLS = [Prefill(), Prefill("So"), Prefill(closed=True), Prefill(answer="It")]


def streams(dialect):
    spellings = [dialect.opening, dialect.open, dialect.closing, dialect.close, dialect.direct]
    spellings += [dialect.answer_opener, dialect.ending, dialect.ending.strip(), dialect.stop]
    halves = [text[: len(text) // 2] for text in spellings]
    words = [*spellings, *halves, "\n", " ", "\n" * 40, "a", "é", "思", "🙂", "<", "[", "`"]
    words += ["<think>", "</think>", "<|from|>me", "<|ch|>other<|m|>", "mind", "mefinal"]
    return st.lists(st.sampled_from(words), max_size=10).map("".join)


def cut(stream, data):
    cuts = data.draw(st.sets(st.integers(0, len(stream)), max_size=6))
    return [stream[start:end] for start, end in pairwise([0, *sorted(cuts), len(stream)])]


@pytest.mark.parametrize("name", DIALECTS)
@settings(max_examples=200)
@given(data=st.data(), prefill=st.sampled_from(PREFILLS), stops=st.booleans())
def test_every_cut_gives_the_same_result(name, data, prefill, stops):
    dialect = DIALECTS[name]
    text, stop = data.draw(streams(dialect)), dialect.stop * stops
    whole = split(dialect, [text], prefill, stop)
    for chunks in (text, cut(text, data)):
        assert split(dialect, chunks, prefill, stop) == whole


@pytest.mark.parametrize("name", [name for name in DIALECTS if DIALECTS[name].reasons])
@given(
    reasoning=st.text("ab é🙂\n<[", min_size=1).filter(lambda text: text == text.strip()),
    answer=st.text("ab é🙂\n<[", min_size=1).filter(lambda text: text == text.strip()),
)
@settings(max_examples=30)
def test_a_spelled_turn_splits_back_into_its_parts(name, reasoning, answer):
    dialect = DIALECTS[name]
    turn = dialect.spell(Prefill(reasoning, True, answer)) + dialect.ending + dialect.stop
    generated = turn.removeprefix(dialect.opened)
    assert split(dialect, generated, stop=dialect.stop) == (reasoning, answer, 1)


def test_a_block_that_the_prompt_opened():
    assert split(OPENED, ["plan</think>ls"]) == ("plan", "ls", 1)


def test_an_answer_may_open_where_the_prompt_opened_a_block():
    assert split(replace(DIALECTS["wrapped"], opened="[T]"), "[A]Hi[/A]") == ("", "Hi", 1)


def test_markers_cut_across_chunks():
    assert split(THINK_TAGS, ["<th", "ink>a", "b</think>c"]) == ("ab", "c", 1)


def test_tags_inside_the_answer_are_text():
    answer = "Write <think> and </think> around it."
    assert split(OPENED, ["a</think>" + answer]) == ("a", answer, 1)
    assert split(THINK_TAGS, [answer]) == ("", answer, 1)
    assert split(OPENED, ["<think>x"], Prefill(answer="Write ")) == ("", "<think>x", 0)


def test_a_continued_thought_goes_on_from_its_last_character():
    assert split(THINK_TAGS, [" then 2\n</think>\n\n4"], Prefill("First")) == (" then 2", "4", 1)


def test_a_limit_inside_the_reasoning_keeps_all_of_it():
    assert split(OPENED, ["so 1 </thi"]) == ("so 1 </thi", "", 0)


def test_text_is_held_back_only_while_it_could_be_a_marker():
    parser = Parser(OPENED, Prefill())
    assert parser.feed("a <") == [("reasoning", "a ")]
    assert parser.feed("b") == [("reasoning", "<b")]


def test_a_new_block_after_a_skip_is_reasoning_and_is_flagged():
    parser = Parser(THINK_TAGS, Prefill(closed=True))
    pieces = parser.feed("<think>\nhm\n</think>\n\nyes")
    assert parser.rethought
    assert pieces[-3:] == [("reasoning", "hm"), ("closed", ""), ("answer", "yes")]


def test_nothing_follows_the_stop_text():
    chunks = ["Hi.\n\nUs", "er: more", " and more"]
    assert split(DIALECTS["plain"], chunks, stop="\n\nUser:") == ("", "Hi.", 1)
