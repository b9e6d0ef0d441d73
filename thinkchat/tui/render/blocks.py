"""Cutting a growing text into short blocks, so that only its end is ever drawn again.

The cuts depend on the text alone, so a streamed text ends up exactly as a fresh one is drawn.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass

_FENCE = re.compile(r"( *)(`{3,}(?=[^`]*$)|~{3,})\s*([^\s`]*)")
_CODE_LINES, _SHORT_LINES, _MOST_LINES = 12, 30, 120
_LONGEST_LINE = 4000


@dataclass(frozen=True)
class Fence:
    indent: int
    marker: str
    language: str

    def closes_at(self, line: str) -> bool:
        bare = line.strip()
        near = len(line) - len(line.lstrip()) < self.indent + 4
        return near and bare.startswith(self.marker) and not bare.strip(self.marker[0])


@dataclass(frozen=True)
class Cursor:
    offset: int = 0
    fence: Fence | None = None
    gap: bool = False  # Whether a blank row comes before the next block.


@dataclass(frozen=True)
class Block:
    """`settled`: no text added later can change it."""

    start: int
    end: int
    fence: Fence | None
    gap: bool
    after: Cursor
    settled: bool


def _lines(text: str, start: int) -> Iterator[tuple[int, int, str]]:
    """Start, next start and text of each line. An endless line is cut at a space."""
    while start < len(text):
        end = text.find("\n", start, start + _LONGEST_LINE)
        if end < 0 and len(text) - start > _LONGEST_LINE:
            end = text.rfind(" ", start, start + _LONGEST_LINE) + 1 or start + _LONGEST_LINE
            yield start, end, text[start:end]
            start = end
            continue
        end = len(text) if end < 0 else end
        yield start, end + 1, text[start:end]
        start = end + 1


def plain_blocks(text: str, cursor: Cursor) -> Iterator[Block]:
    for start, following, line in _lines(text, cursor.offset):
        yield Block(
            start, start + len(line), None, False, Cursor(following), following <= len(text)
        )


def markdown_blocks(text: str, cursor: Cursor) -> Iterator[Block]:
    while cursor.offset < len(text):
        block = _code(text, cursor, cursor.fence) if cursor.fence else _prose(text, cursor)
        yield block
        cursor = block.after


def _ends_in_long_literal(code: str) -> bool:
    """Whether a string or comment of several lines seems to be open."""
    quoted = any(code.count(quote) % 2 for quote in ('"""', "'''", "`"))
    return quoted or code.rfind("/*") > code.rfind("*/") or code.rfind("<!--") > code.rfind("-->")


def _code(text: str, cursor: Cursor, fence: Fence) -> Block:
    end = cursor.offset
    for count, (start, following, line) in enumerate(_lines(text, cursor.offset)):
        whole = following <= len(text)
        if fence.closes_at(line):
            after = Cursor(following, None, gap=True)
            return Block(cursor.offset, end, fence, cursor.gap, after, whole)
        # Highlighting starts afresh in each block, so cut between definitions where possible.
        outermost = line[fence.indent : fence.indent + 1].strip()
        wanted = count >= (_CODE_LINES if outermost else _SHORT_LINES)
        too_long = count >= _MOST_LINES or start - cursor.offset > 2 * _LONGEST_LINE
        if too_long or (wanted and not _ends_in_long_literal(text[cursor.offset : start])):
            return Block(cursor.offset, end, fence, cursor.gap, Cursor(start, fence), whole)
        end = start + len(line)
    return Block(cursor.offset, end, fence, cursor.gap, Cursor(len(text), fence), False)


def _prose(text: str, cursor: Cursor) -> Block:
    first = end = cursor.offset
    count, blank = 0, False
    for start, following, line in _lines(text, cursor.offset):
        whole = following <= len(text)
        if opening := _FENCE.match(line):
            fence = Fence(len(opening[1]), opening[2], opening[3])
            after = Cursor(following, fence, gap=cursor.gap or count > 0)
            return Block(first, end, None, cursor.gap, after, whole)
        if not line.strip():
            blank = True
            continue
        outermost = not line[0].isspace()
        bulky = count >= _SHORT_LINES or start - first > _LONGEST_LINE // 2
        long = bulky and outermost and not line.startswith("|")  # A table is kept whole.
        if count and ((blank and outermost) or long or count >= _MOST_LINES):
            return Block(first, end, None, cursor.gap, Cursor(start, None, gap=blank), whole)
        first = first if count else start
        end, count, blank = start + len(line), count + 1, False
    return Block(first, end, None, cursor.gap, Cursor(len(text)), False)


def code_blocks(text: str) -> list[str]:
    """The fenced code in a text, as it was written."""
    found: list[list[str]] = []
    fence = None
    for line in text.split("\n"):
        if fence and fence.closes_at(line):
            fence = None
        elif fence:
            found[-1].append(dedent_line(line, fence.indent))
        elif opening := _FENCE.match(line):
            fence = Fence(len(opening[1]), opening[2], opening[3])
            found.append([])
    return ["\n".join(lines) for lines in found]


def dedent_line(line: str, indent: int) -> str:
    return line[:indent].lstrip(" ") + line[indent:]
