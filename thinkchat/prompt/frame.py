"""Rendering messages, by the template alone or exactly as generated, while typed markers stay text.

Before rendering, a sentinel goes into the middle of each marker, so the template cannot recognise
it. Afterwards the sentinels become offsets, at which the tokenizer must cut.
"""

import hashlib
import json
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import date
from itertools import islice, pairwise
from threading import Lock
from typing import Any, NamedTuple

import msgspec

from thinkchat.core.messages import Image, Message, ToolCall, ToolResult, Transcript
from thinkchat.core.openai import Json, write_messages
from thinkchat.core.prefill import Prefill
from thinkchat.prompt.calls.convention import (
    FIRST,
    TOOLS,
    Calling,
    answered,
    call_id,
    one_at_a_time,
    spelled_out,
)
from thinkchat.prompt.dialect import ANSWER, ASK, LONGEST_HEADER, Dialect
from thinkchat.prompt.template import Template, TemplateRejects
from thinkchat.support.errors import ThinkchatError
from thinkchat.support.files import MB
from thinkchat.support.text import common_prefix

_CONTROL_LIKE = r"<[|｜][^<>\s]{1,60}>|<[^<>\s]{1,60}[|｜]>"
_IN_TEMPLATE = re.compile(rf"{_CONTROL_LIKE}|</?[A-Za-z][\w:|]{{0,40}}>|\[/?[A-Z][A-Z_ ]{{2,40}}\]")
_ESCAPED = re.compile(r"\\(?:U00[01]\w{5}|udb\w\w\\ud\w{3})")
_ALTERNATING = re.compile(r"u(?:(?:a|ct?)u|ct)*")  # User, answer, calls and tool results.


def markers_in(source: str) -> set[str]:
    return set(_IN_TEMPLATE.findall(source))


def texts_of(messages: Iterable[Message]) -> Iterator[str]:
    for part in (part for message in messages for part in message.parts):
        if isinstance(part, ToolCall):
            yield from (part.name, part.arguments)
        elif not isinstance(part, Image):
            yield part.content if isinstance(part, ToolResult) else part.text


def joined_at(text: str, cuts: Iterable[int], joiner: str) -> str:
    return joiner.join(text[start:end] for start, end in pairwise([0, *cuts, len(text)]))


class Markers:
    """Finds a model's markers in text, and breaks them up so that they stay text."""

    def __init__(self, known: Iterable[str]) -> None:
        # Reserved tokens run into thousands, and the general pattern covers nearly all.
        general = re.compile(_CONTROL_LIKE)
        listed = {word for word in known if len(word.strip()) > 1 and not general.fullmatch(word)}
        choices = "|".join([_CONTROL_LIKE, *map(re.escape, sorted(listed))])
        self._pattern = re.compile(f"(?=({choices}))")

    def find(self, text: str) -> list[str]:
        return [match[1] for match in self._pattern.finditer(text)]

    def exceed(self, text: str, count: int) -> bool:
        """Whether the text holds more than so many. It is read only as far as that takes."""
        return any(islice(self._pattern.finditer(text), count, None))

    def mask(self, text: str, sentinel: str) -> str:
        cuts = sorted({match.start() + _cut_at(match[1]) for match in self._pattern.finditer(text)})
        return joined_at(text, cuts, sentinel)


def _cut_at(marker: str) -> int:
    """After the leading punctuation, where ordinary text would be split too."""
    return next((index for index, char in enumerate(marker) if char.isalnum()), 1) or 1


def escapes(sentinel: str) -> tuple[str, str]:
    """As JSON and as Python print it."""
    return json.dumps(sentinel)[1:-1], ascii(sentinel)[1:-1]


def unused_characters(texts: Iterable[str], count: int) -> list[str]:
    """Private-use characters that occur in none of the texts."""
    joined = "".join(texts)
    used = set(re.findall("[\U000f0000-\U0010fffd]", joined)) if not joined.isascii() else set()
    # Escaped ones count too: a sentinel that a template has escaped is turned back.
    escaped = set(_ESCAPED.findall(joined))
    characters = (chr(code) for code in range(0xF0000, 0x10FFFE) if chr(code) not in used)
    free = (char for char in characters if escaped.isdisjoint(escapes(char)))
    return [next(free) for _ in range(count)]


def extract(text: str, sentinels: list[str]) -> tuple[str, dict[str, list[int]]]:
    """The text without the sentinels, and where each of them stood."""
    offsets: dict[str, list[int]] = {sentinel: [] for sentinel in sentinels}
    pattern = re.compile(f"[{''.join(sentinels)}]")
    for removed, match in enumerate(pattern.finditer(text)):
        offsets[match[0]].append(match.start() - removed)
    return pattern.sub("", text), offsets


class Head(NamedTuple):
    """A prompt up to the end of the assistant header, and what the template writes after that."""

    text: str
    tail: str
    closed: bool  # The template rules reasoning out, as it does for /no_think.


@dataclass(frozen=True)
class Frame:
    """All of a prompt but its messages. `calling` is None without tools and calls."""

    template: Template
    dialect: Dialect
    system: str
    day: date | None
    variables: Mapping[str, Any]
    calling: Calling | None = None
    tools: Sequence[Json] = ()
    sentinels: Sequence[str] = ()

    def render(self, messages: Sequence[Message]) -> str:
        calling, field = self.calling, self.dialect.field
        if not calling:
            chat = write_messages(self.system, messages, field)
            return self.template.render(chat, day=self.day, variables=self.variables)

        def with_tools(tools: Sequence[Json]) -> str:
            chat = calling.convention.write(calling.system(self.system, tools), messages, field)
            variables = {**self.variables, **calling.convention.variables(tools)}
            return self.template.render(chat, day=self.day, variables=variables)

        try:
            text = with_tools(self.tools)
        except ThinkchatError:  # Some recurse without end on a type that they do not know.
            if not self.tools:
                raise
            text = with_tools(list(map(spelled_out, self.tools)))
        for sentinel in self.sentinels:  # Templates print tools and arguments as JSON or Python.
            for escaped in escapes(sentinel):
                text = text.replace(escaped, sentinel)
        return text

    def before_calls(self, earlier: int) -> list[Message]:
        """A question. A template that numbers calls must first see as many earlier ones."""
        if not (self.calling and self.calling.form.numbered and earlier):
            return [Message.user(ASK)]
        calls = [ToolCall(call_id(0), FIRST, "{}") for _ in range(earlier)]
        return [Message.user("Hello"), *answered(calls), Message.user(ASK)]

    def spell_calls(self, calls: Sequence[ToolCall], earlier: int = 0) -> str:
        assert self.calling
        turn = self.render([*self.before_calls(earlier), *answered(calls)]).partition(ASK)[2]
        return self.calling.cut_calls(turn)

    def head(self, prompt: str) -> Head:
        """After a tool result, a model that reasons only once has no room for it either."""
        if (tail := self.dialect.ruled_out(prompt)) is not None:
            return Head(prompt.removesuffix(tail), tail, True)
        return Head(prompt.removesuffix(self.dialect.opened), self.dialect.opened, False)


class _Step(NamedTuple):
    """A reply, and the messages up to the next one."""

    reply: Message
    following: list[Message]


class ExactHistory:
    """Renders a history from its replies' transcripts, so that each prompt extends the last."""

    def __init__(self, template: Template, dialect: Dialect) -> None:
        import cachetools  # Late: the chat route needs this module only for its markers.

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
        results = [old.replace(call=written.get(old.call, old.call)) for old in message.results]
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
