"""Exact history: each reply as it was generated, joined by what the template puts between turns."""

import hashlib
import json
import re
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from threading import Lock
from typing import NamedTuple

import cachetools
import msgspec

from thinkchat.core.messages import Message, Transcript
from thinkchat.core.prefill import Prefill
from thinkchat.prompt.calls.convention import TOOLS, Calling, one_at_a_time, results_of
from thinkchat.prompt.dialect import ANSWER, ASK, LONGEST_HEADER, Dialect
from thinkchat.prompt.frame import Frame, Head
from thinkchat.prompt.template import Template, TemplateRejects
from thinkchat.support.files import MB
from thinkchat.support.text import common_prefix

_ALTERNATING = re.compile(r"u(?:(?:a|ct?)u|ct)*")  # User, answer, calls and tool results.


class _Step(NamedTuple):
    """A reply, and the messages up to the next one."""

    reply: Message
    following: list[Message]


class ExactHistory:
    """Renders a history from its replies' transcripts, so that each prompt extends the last."""

    def __init__(self, template: Template, dialect: Dialect) -> None:
        self._template, self._dialect = template, dialect
        texts = cachetools.LRUCache[bytes, str](32 * MB, lambda text: sys.getsizeof(text) + 200)
        self._remembered: Callable[[object, Callable[[], str]], str]
        self._remembered = cachetools.cached(texts, _digest, Lock())(lambda key, make: make())

    def obstacle(self, frame: Frame, messages: Sequence[Message]) -> str:
        """Why these messages cannot be given exactly, if they cannot."""
        if self._dialect.unproven:
            return "this template's spelling of a reply is not known"
        roles = "".join("c" if message.calls else message.role[0] for message in messages)
        if not _ALTERNATING.fullmatch(roles):
            return "turns do not alternate"
        return self._remembered(
            (bool(frame.system), bool(frame.tools), frame.variables),
            lambda: "" if _is_appendable(_small(frame)) else "this template rewrites earlier turns",
        )

    def render(
        self, frame: Frame, messages: Sequence[Message], cut: str, pinned: str
    ) -> tuple[Head, list[tuple[int, ...]]]:
        """The prompt, with sentinels at its cuts and pins, and the ids of those pins."""
        head = frame.head(frame.render(messages[:1]))
        texts, ids, earlier = [head.text], list[tuple[int, ...]](), 0
        frame = _small(frame)
        for step in self._steps(frame, messages):
            reply, transcript = step.reply, self._own_transcript(step.reply)
            turn, ending = _with_sentinels(transcript, cut, pinned) if transcript else "", ""
            if frame.calling and (calls := reply.calls):
                if transcript:
                    step = _with_ids(step, frame.calling.form.written_ids(transcript.text))
                else:
                    turn = self._spell_with_calls(frame, frame.calling, reply, head, earlier)
                head = self._after_calls(frame, frame.calling, step, earlier)
                stop, earlier = frame.calling.form.stop, earlier + len(calls)
            else:
                if not transcript:
                    turn = self._spell(reply.reasoning, reply.content, head)
                elif turn.strip() and not (reply.content or self._dialect.close in transcript.text):
                    turn += self._dialect.closing
                head = self._after_answer(frame, step.following[0])
                stop, ending = self._dialect.stop, self._missing_ending(turn, head.text)
            texts += [turn, ending, head.text[_overlap(turn, head.text, stop) :]]
            if transcript:
                ids += [pin.ids for pin in sorted(transcript.pins, key=lambda pin: pin.offset)]
        return head._replace(text="".join(texts)), ids

    def _steps(self, frame: Frame, messages: Sequence[Message]) -> Iterator[_Step]:
        single = frame.calling and not frame.calling.convention.parallel
        for step in _split(messages[1:]):
            if single and not self._own_transcript(step.reply):
                yield from _split(list(one_at_a_time([step.reply, *step.following])))
            else:
                yield step

    def _own_transcript(self, reply: Message) -> Transcript | None:
        own = reply.transcript and reply.transcript.template == self._template.fingerprint
        return reply.transcript if own else None

    def _spell(self, reasoning: str, answer: str, head: Head) -> str:
        if head.closed and not head.tail:
            return answer
        return self._dialect.spell(
            Prefill(reasoning if self._dialect.reasons else "", True, answer)
        )

    def _spell_with_calls(
        self, frame: Frame, calling: Calling, reply: Message, head: Head, earlier: int
    ) -> str:
        key, form = (frame.system, frame.variables, reply.calls, earlier), calling.form
        spelled = self._remembered(key, lambda: frame.spell_calls(reply.calls, earlier))
        text = reply.content if calling.convention.takes_text else ""
        start = self._spell(reply.reasoning, text, head)
        if text:
            return start + form.opening_after_text + spelled.removeprefix(form.opening)
        return start.removesuffix(self._dialect.direct) + spelled

    def _after_answer(self, frame: Frame, user: Message) -> Head:
        """From the end of an answer to the end of the next assistant header."""
        chat = [Message.user("Hello"), Message.plain("assistant", ANSWER), user]
        key = frame.system, frame.day, frame.variables, bool(frame.tools), user.content
        return frame.head(self._remembered(key, lambda: frame.render(chat).partition(ANSWER)[2]))

    def _after_calls(self, frame: Frame, calling: Calling, step: _Step, earlier: int) -> Head:
        """From the end of the calls. It starts with their stop, which no transcript holds."""
        calls = [call.replace(arguments="{}") for call in step.reply.calls]
        calls[-1] = calls[-1].replace(arguments=json.dumps({"text": ANSWER}))
        reply = Message("assistant", tuple(calls if calling.convention.parallel else calls[-1:]))
        chat = [*frame.before_calls(earlier), reply, *step.following]

        def separator() -> str:
            text, form = frame.render(chat).partition(ANSWER)[2], calling.form
            if ending := (form.call_end + form.closing).strip():
                return text.partition(ending)[2]
            stops = (text.find(stop) for stop in (form.stop, self._dialect.stop))
            return text[min((at for at in stops if at >= 0), default=0) :]

        key = frame.system, frame.day, frame.variables, bool(frame.tools), chat
        return frame.head(self._remembered(key, separator))

    def _missing_ending(self, turn: str, separator: str) -> str:
        """A stopped reply lacks the marker that ends its answer. Not every separator has it."""
        dialect = self._dialect
        if not dialect.ending:
            return ""
        _, answered, answer = turn.rpartition(dialect.answer_opener or dialect.close)
        own_separator = separator.partition(dialect.stop)[0] if dialect.stop else separator
        missing = answered and dialect.ending.strip() not in answer + own_separator
        return dialect.ending if missing else ""


def _digest(key: object, make: object) -> bytes:
    """Keys are kept only as digests: they hold whole tool results."""
    return hashlib.sha256(json.dumps(msgspec.to_builtins(key)).encode()).digest()


def _small(frame: Frame) -> Frame:
    """What stands between turns depends on whether there are tools, but not on which."""
    return replace(frame, tools=TOOLS[:1] if frame.tools else ())


def _split(messages: Sequence[Message]) -> list[_Step]:
    steps: list[_Step] = []
    for message in messages:
        if message.role == "assistant":
            steps.append(_Step(message, []))
        else:
            steps[-1].following.append(message)
    return steps


def _with_ids(step: _Step, ids: list[str]) -> _Step:
    """Results must repeat the ids that the model itself wrote."""
    calls = step.reply.calls
    if len(ids) != len(calls):
        return step
    written = {call.id: own for call, own in zip(calls, ids, strict=True)}

    def renamed(message: Message) -> Message:
        results = [old.replace(call=written.get(old.call, old.call)) for old in results_of(message)]
        return message.replace(parts=tuple(results)) if results else message

    reply = Message("assistant", tuple(call.replace(id=written[call.id]) for call in calls))
    return _Step(reply, list(map(renamed, step.following)))


def _with_sentinels(transcript: Transcript, cut: str, pinned: str) -> str:
    text = transcript.text
    marks = [(offset, cut) for offset in transcript.cuts]
    marks += [(pin.offset, pinned) for pin in transcript.pins]
    for offset, mark in sorted(marks, reverse=True):
        text = text[:offset] + mark + text[offset:]
    return text


def _overlap(turn: str, separator: str, stop: str) -> int:
    """How much of the separator the model wrote itself before it stopped."""
    own = separator[: max(0, separator.find(stop))]
    sizes = (len(own), len(own.rstrip()), *range(len(own) - len(own.lstrip()), 0, -1))
    return next((size for size in sizes if turn.endswith(own[:size])), 0)


def _is_appendable(frame: Frame) -> bool:
    """Whether turns can be added. Not if text moves to the newest: separators would repeat it."""
    frame, first = replace(frame, system=frame.system and "Be brief."), Message.user(ASK)
    later = [first, Message.plain("assistant", ANSWER), Message.user("Next")]
    try:
        one, two = frame.render([first]), frame.render(later)
    except TemplateRejects:
        return False
    shared = common_prefix(one, two)
    return ANSWER in two and ASK in one[:shared] and len(one) - shared <= LONGEST_HEADER
