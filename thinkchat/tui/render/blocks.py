"""Cutting a growing text into short blocks, so that only its end is ever drawn again.

The cuts depend on the text alone, so a streamed text ends up exactly as a fresh one is drawn.
"""

from collections.abc import Iterator

from thinkchat.support.fences import Fence
from thinkchat.support.records import Record

_CODE_LINES, _SHORT_LINES, _MOST_LINES = 12, 30, 120
_LONGEST_LINE = 4000


class BlockPosition(Record, frozen=True):
    offset: int = 0
    fence: Fence | None = None
    gap: bool = False  # Whether a blank row comes before the next block.


class Block(Record, frozen=True):
    """A range of the text that is drawn on its own. No later text can change a `settled` one."""

    start: int
    end: int
    fence: Fence | None
    gap: bool
    after: BlockPosition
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


def plain_blocks(text: str, cursor: BlockPosition) -> Iterator[Block]:
    for start, following, line in _lines(text, cursor.offset):
        settled = following <= len(text)
        yield Block(start, start + len(line), None, False, BlockPosition(following), settled)


def _held_until(text: str, start: int, line: str, held: int) -> int:
    """Where a displayed formula that this line opens ends. No cut may come before that."""
    if "$$" not in line and "\\[" not in line and "\\begin" not in line:
        return held
    from thinkchat.tui.render.maths.finder import reach

    return max(held, reach(text, max(start, held), start + len(line)))


def thought_blocks(text: str, cursor: BlockPosition) -> Iterator[Block]:
    """A block for each line, or for all the lines of a formula."""
    first, fence, held = cursor.offset, cursor.fence, 0
    for start, following, line in _lines(text, cursor.offset):
        inside, end = fence, start + len(line)
        if fence:
            fence = fence.after(line)
        elif start > first or not (fence := Fence.opened_by(line)):
            held = _held_until(text, start, line, held)
        if held <= end or following >= len(text) or end - first > 2 * _LONGEST_LINE:
            settled = following <= len(text) and held < len(text)
            yield Block(first, end, inside, False, BlockPosition(following, fence), settled)
            first, held = following, 0


def markdown_blocks(text: str, cursor: BlockPosition) -> Iterator[Block]:
    while cursor.offset < len(text):
        block = _code(text, cursor, cursor.fence) if cursor.fence else _prose(text, cursor)
        yield block
        cursor = block.after


def _ends_in_long_literal(code: str) -> bool:
    """Whether a string or comment of several lines seems to be open."""
    quoted = any(code.count(quote) % 2 for quote in ('"""', "'''", "`"))
    return quoted or code.rfind("/*") > code.rfind("*/") or code.rfind("<!--") > code.rfind("-->")


def _code(text: str, cursor: BlockPosition, fence: Fence) -> Block:
    end = cursor.offset
    for count, (start, following, line) in enumerate(_lines(text, cursor.offset)):
        whole = following <= len(text)
        if not (following_fence := fence.after(line)):
            after = BlockPosition(following, None, gap=True)
            return Block(cursor.offset, end, fence, cursor.gap, after, whole)
        # Highlighting starts afresh in each block, so cut between definitions where possible.
        outermost = line[fence.indent : fence.indent + 1].strip()
        wanted = count >= (_CODE_LINES if outermost else _SHORT_LINES)
        too_long = count >= _MOST_LINES or start - cursor.offset > 2 * _LONGEST_LINE
        if too_long or (wanted and not _ends_in_long_literal(text[cursor.offset : start])):
            return Block(cursor.offset, end, fence, cursor.gap, BlockPosition(start, fence), whole)
        end, fence = start + len(line), following_fence
    return Block(cursor.offset, end, fence, cursor.gap, BlockPosition(len(text), fence), False)


def _prose(text: str, cursor: BlockPosition) -> Block:
    first = end = cursor.offset
    count, blank, held = 0, False, 0
    for start, following, line in _lines(text, cursor.offset):
        whole = following <= len(text)
        if not line.strip():
            blank = True
            continue
        first = first if count else start
        if fence := Fence.opened_by(line):
            # A list's marker before the fence, or words after its language, are still shown.
            shown = line[: fence.indent].strip() or len(line.strip(" `~").split()) > 1
            end = start + len(line) if shown else max(first, end)
            after = BlockPosition(following, fence, gap=cursor.gap or count > 0)
            return Block(first, end, None, cursor.gap, after, whole)
        outermost = not line[0].isspace()
        bulky = count >= _SHORT_LINES or start - first > _LONGEST_LINE // 2
        long = bulky and outermost and not line.startswith("|")  # A table is kept whole.
        parted = outermost and (blank or text[first].isspace())
        in_formula = start < held and start - first < 2 * _LONGEST_LINE
        if count and (parted or long or count >= _MOST_LINES) and not in_formula:
            return Block(first, end, None, cursor.gap, BlockPosition(start, None, gap=blank), whole)
        held = _held_until(text, start, line, held)
        end, count, blank = start + len(line), count + 1, False
    return Block(first, end, None, cursor.gap, BlockPosition(len(text)), False)
