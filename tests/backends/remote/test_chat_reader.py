"""Each case is read whole, cut at every point, and a character at a time."""

import pytest

from tests.backends.remote.support import ANSWER, SKIP, STEER, Turn
from thinkchat.backends.events import AnswerDelta, Closed, ReasoningDelta
from thinkchat.backends.remote.chat_reader import ChatReader
from thinkchat.backends.remote.chunks import Chunk
from thinkchat.backends.remote.kinds import Continuation
from thinkchat.core.prefill import Prefill
from thinkchat.core.reply import SentPrompt

FIELDS, TEXT = Continuation({}, echoes=True), Continuation({}, as_text=True)
NONE = Prefill()


def cuts(text):
    return [list(text), *([text[:cut], text[cut:]] for cut in range(len(text) + 1))]


def read(prefill, sent, thoughts, texts, complete=True):
    echoed = prefill if sent is FIELDS else None
    reader, turn = ChatReader(SentPrompt("", 0), None, prefill, sent, echoed), Turn()
    chunks = [Chunk(reasoning=part) for part in thoughts] + [Chunk(text=part) for part in texts]
    for event in [event for chunk in chunks for event in reader.feed(chunk)]:
        turn.add(event)
    for event in reader.finish(complete):
        turn.add(event)
    return turn, reader.applied


@pytest.mark.parametrize(
    ("prefill", "sent", "field", "content", "expected"),
    [
        (NONE, None, "ab", "\n\nc", ("ab", "c", None)),
        (NONE, None, "", "<think>ab</think>c", ("ab", "c", None)),
        (NONE, None, "", "\n<think>\nab\n</think>\n\nc\n", ("ab", "c\n", None)),
        (NONE, None, "", "<think>\nab", ("ab", "", None)),
        (NONE, None, "", "plan</think>ls", ("plan", "ls", None)),
        (NONE, None, "", "a<b\n\n</think>\n\nls </think>", ("a<b\n", "ls </think>", None)),
        (NONE, None, "", "a < b\n<", ("", "a < b\n<", None)),
        (NONE, None, "", "<th", ("", "<th", None)),
        (NONE, None, "", "End with `</think>`.", ("", "End with `</think>`.", None)),
        (NONE, None, "", "Use <think> and </think>.", ("", "Use <think> and </think>.", None)),
        (NONE, None, "ab", "c</think>d", ("ab", "c</think>d", None)),
        (STEER, FIELDS, "Step 1: add", "3", (" add", "3", True)),
        (STEER, FIELDS, " add", "3", (" add", "3", True)),
        (STEER, FIELDS, " Step 2", "3", (" Step 2", "3", True)),
        (STEER, FIELDS, " Step", "3", (" Step", "3", True)),
        (STEER, FIELDS, "", "<think>\nStep 1: add</think>3", (" add", "3", True)),
        (STEER, FIELDS, "", " add</think>3", (" add", "3", True)),
        (STEER, TEXT, "", " add\n</think>\n\n3", (" add", "3", True)),
        (STEER, TEXT, " add", "3", (" add", "3", True)),
        (Prefill("So\n"), FIELDS, "So\n\nx", "", ("\nx", "", True)),
        (SKIP, FIELDS, SKIP.reasoning + "\n", "3", ("", "3", True)),
        (SKIP, FIELDS, "", f"<think>\n{SKIP.reasoning}\n</think>\n\n3", ("", "3", True)),
        (SKIP, FIELDS, "Hmm", "3", ("\nHmm", "3", False)),
        (SKIP, TEXT, "", "<think>\nHmm</think>3", ("\nHmm", "3", False)),
        (SKIP, TEXT, "3", "", ("", "3", True)),
        (SKIP, TEXT, "Hmm", "3", ("Hmm", "3", False)),
        (ANSWER, FIELDS, "", "It is 3", ("", " 3", True)),
        (ANSWER, FIELDS, "", "\n3", ("", "\n3", True)),
        (ANSWER, FIELDS, "", "\n", ("", "\n", True)),
        (ANSWER, FIELDS, "", " It", ("", " It", True)),
        (ANSWER, TEXT, "", " It is", ("", " It is", True)),
        (ANSWER, FIELDS, "", "<think>Hmm</think>3", ("Hmm", "3", False)),
    ],
)
def test_reads(prefill, sent, field, content, expected):
    for thoughts in cuts(field):
        for texts in cuts(content):
            turn, applied = read(prefill, sent, thoughts, texts)
            assert (*turn.texts, applied) == expected, (thoughts, texts)


def test_closed_comes_between_and_also_without_reasoning():
    assert read(NONE, None, ["a"], ["b"])[0].events == [
        ReasoningDelta("a"),
        Closed(),
        AnswerDelta("b"),
    ]
    assert read(NONE, None, [], ["b"])[0].events == [Closed(), AnswerDelta("b")]


def test_an_echo_that_was_cut_short_is_not_kept():
    assert read(STEER, FIELDS, ["Step"], [], complete=False)[0].texts == ("", "")
