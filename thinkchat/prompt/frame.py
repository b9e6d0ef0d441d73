"""Rendering messages with their system text, tools and date, while typed markers stay text.

Before rendering, a sentinel goes into the middle of each marker, so the template cannot recognise
it. Afterwards the sentinels become offsets, at which the tokenizer must cut.
"""

import json
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import date
from itertools import pairwise
from typing import Any, NamedTuple

from thinkchat.core.messages import Message, ToolCall, ToolResult
from thinkchat.core.openai import Json, write_messages
from thinkchat.prompt.calls.convention import FIRST, Calling, answered, call_id, spelled_out
from thinkchat.prompt.dialect import ASK, Dialect
from thinkchat.prompt.template import Template
from thinkchat.support.errors import ThinkchatError

_CONTROL_LIKE = r"<[|｜][^<>\s]{1,60}>|<[^<>\s]{1,60}[|｜]>"
_IN_TEMPLATE = re.compile(rf"{_CONTROL_LIKE}|</?[A-Za-z][\w:|]{{0,40}}>|\[/?[A-Z][A-Z_ ]{{2,40}}\]")
_ESCAPED = re.compile(r"\\(?:U00[01]\w{5}|udb\w\w\\ud\w{3})")


def markers_in(source: str) -> set[str]:
    return set(_IN_TEMPLATE.findall(source))


def texts_of(messages: Iterable[Message]) -> Iterator[str]:
    for part in (part for message in messages for part in message.parts):
        if isinstance(part, ToolCall):
            yield from (part.name, part.arguments)
        else:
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
