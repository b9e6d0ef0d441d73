"""A text that may still be growing, as rows of cells in a theme's colours."""

import os
import re
import time
from bisect import bisect_left, bisect_right
from collections.abc import Iterable
from functools import lru_cache
from itertools import accumulate
from typing import TYPE_CHECKING, Any, Literal

from rich.console import Console, RenderableType
from rich.segment import Segment
from rich.style import Style
from rich.text import Text
from rich.theme import Theme
from textual.strip import Strip

from thinkchat.core.logprobs import Logprobs, Side
from thinkchat.core.messages import Written
from thinkchat.support.fences import Fence, dedent_line
from thinkchat.support.text import visible
from thinkchat.tui.render.blocks import (
    Block,
    BlockPosition,
    markdown_blocks,
    plain_blocks,
    thought_blocks,
)
from thinkchat.tui.themes import Colours

if TYPE_CHECKING:
    from thinkchat.tui.render.writer import Writer

_PREFIX = "token:"
BELOW = (0.5, 0.2)  # The probabilities under which a token is doubtful, and very doubtful.
Tint = tuple[int, int, str]
# From, to and the name of a theme colour, "found" for the words of a search, or a token's.
SHOWN_WHITESPACE = str.maketrans(" \t\n", "·→↵")
_MARKER = re.compile(r"<[^<>\s·]{2,60}>|\[/?[A-Z][A-Z_·]{2,40}\]")
_DOLLAR_BUT_NO_PRICE = re.compile(r"\$(?![0-9])")
_WITHOUT_COLOUR = {
    "prefill": "underline",
    "accent": "italic",
    "evaluated": "bold",
    "error": "strike",
    "success": "underline",
}
_AUTHORS = {"user": "prefill", "thinkchat": "accent"}
_TOKEN_COLOURS = {
    "Comment": "muted",
    "Keyword": "primary",
    "Operator.Word": "primary",
    "Name.Tag": "primary",
    "Name.Builtin": "accent",
    "Name.Function": "accent",
    "Name.Class": "accent",
    "Literal.String": "success",
    "Literal.Number": "warning",
    "Generic.Inserted": "success",
    "Generic.Deleted": "error",
}
Mode = Literal["markdown", "thought", "plain", "raw", "tokens"]
_BLOCKS = {"markdown": markdown_blocks, "thought": thought_blocks}


def span_under(style: Style | None) -> int | None:
    """The index of the span that is drawn in this style."""
    index: int | None = style.meta.get("span") if style else None
    return index


def span_tint(start: int, end: int, index: int, level: int = 0) -> Tint:
    """Makes a range known by its index. `level` is how doubtful it is."""
    return start, end, f"{_PREFIX}{level}:{index}"


def author_tints(written: Written) -> tuple[Tint, ...]:
    """For the text that the model did not write."""
    return tuple(
        (low, high, _AUTHORS[who]) for low, high, who in written.ranges() if who != "model"
    )


class TokenTints:
    """Tints tokens by their probability as a reply grows, so that a frame costs only new ones."""

    def __init__(self) -> None:
        self._logprobs: Logprobs | None = None
        self._tints: dict[Side, list[Tint]] = {}

    def of(self, logprobs: Logprobs, side: Side) -> tuple[Tint, ...]:
        done = sum(map(len, self._tints.values()))
        if logprobs is not self._logprobs or done > len(logprobs.spans):
            self._logprobs, self._tints, done = logprobs, {"reasoning": [], "answer": []}, 0
        for index, span in enumerate(logprobs.spans[done:], done):
            probability = logprobs.probability(span)
            level = sum(probability < bound for bound in BELOW)
            self._tints[span.side].append(span_tint(span.start, span.end, index, level))
        return tuple(self._tints[side])


@lru_cache(maxsize=32)
def _lexer(language: str) -> Any:
    from pygments.lexers import get_lexer_by_name
    from pygments.util import ClassNotFound

    try:
        return get_lexer_by_name(language, stripnl=False, ensurenl=True)
    except ClassNotFound:
        return None


@lru_cache(maxsize=256)
def _token_colour(kind: object) -> str | None:
    name = str(kind).removeprefix("Token.")
    fitting = (colour for start, colour in _TOKEN_COLOURS.items() if name.startswith(start))
    return next(fitting, None)


@lru_cache(1024)  # A growing paragraph is painted again for each token.
def _with_span(style: Style, span: int) -> Style:
    return style + Style.from_meta({"span": span})


class Painter:
    def __init__(self, colours: Colours) -> None:
        self.colours = colours
        self._tint_styles: dict[str, Style] = {}
        doubtful = Style.parse("bold" if os.environ.get("NO_COLOR") else colours.warning)
        self._doubts = [Style(), doubtful, doubtful + Style(underline=True)]
        styles = {
            **{f"markdown.h{level}": f"bold {colours.primary}" for level in range(1, 7)},
            "markdown.code": f"{colours.accent} on {colours.surface}",
            "markdown.code_block": f"on {colours.surface}",
            "markdown.block_quote": f"italic {colours.reasoning}",
            "markdown.item.bullet": colours.primary,
            "markdown.link": colours.primary,
            "markdown.link_url": f"underline {colours.muted}",
            "markdown.hr": colours.muted,
            "markdown.table.border": colours.muted,
            "markdown.table.header": f"bold {colours.primary}",
            "maths.boxed": f"bold reverse {colours.success}",
        }
        self._console = Console(theme=Theme(styles), width=80, height=25, legacy_windows=False)

    def style(self, name: str) -> Style:
        if name == "found":
            return Style.parse(f"bold reverse {self.colours.warning}")
        if name == "picked":
            return Style.parse(f"reverse {self.colours.primary}")
        if name == "dropped":
            return Style(color=self.colours.ground("muted", 0.55), bgcolor=self.colours.background)
        if name.startswith(_PREFIX):
            _, level, span = name.split(":")
            return _with_span(self._doubts[int(level)], int(span))
        if name not in self._tint_styles:
            extra = _WITHOUT_COLOUR.get(name, "") if os.environ.get("NO_COLOR") else ""
            self._tint_styles[name] = Style.parse(f"{extra} {self.colours.tint(name)}")
        return self._tint_styles[name]

    def _tinted(self, text: Text, tints: Iterable[Tint]) -> Text:
        for start, end, name in tints:
            text.stylize(self.style(name), start, end)
        return text

    def _rows(self, drawing: RenderableType, width: int) -> list[Strip]:
        options = self._console.options.update(width=max(width, 4))
        return [Strip(row) for row in self._console.render_lines(drawing, options, pad=False)]

    def prepare(self) -> None:
        """Do the slow imports of a first reply ahead of it. Call it on a thread."""
        self.prose("Ready", 80, ())
        _lexer("python")

    def plain(self, line: str, width: int, tints: tuple[Tint, ...]) -> list[Strip]:
        return self._rows(self._tinted(Text(visible(line), tab_size=4), tints), width)

    def thought(self, source: str, width: int, tints: tuple[Tint, ...]) -> list[Strip]:
        """Plain text, but for its maths."""
        if "\\" in source or _DOLLAR_BUT_NO_PRICE.search(source):
            from thinkchat.tui.render.maths.finder import formulas

            if any(formula.latex for formula in formulas(source, 0, len(source))):
                return self._rows(self._writer(source, tints).with_maths(width), width)
        return self.plain(source, width, tints)

    def raw(self, line: str, width: int, tints: tuple[Tint, ...]) -> list[Strip]:
        """With its whitespace and markers made visible; `line` has its newline."""
        text = Text(visible(line).translate(SHOWN_WHITESPACE))
        self._tinted(text, tints).highlight_regex("[·→↵]+", self.colours.muted)
        text.highlight_regex(_MARKER, "bold")
        return self._rows(text, width)

    def code(self, source: str, fence: Fence, width: int, tints: tuple[Tint, ...]) -> list[Strip]:
        text = Text(visible(source), tab_size=4)
        lexer = _lexer(fence.language) if fence.language else None
        for start, kind, token in lexer.get_tokens_unprocessed(text.plain + "\n") if lexer else ():
            if colour := _token_colour(kind):
                text.stylize(getattr(self.colours, colour), start, start + len(token))
        ground, indent = Style(bgcolor=self.colours.surface), min(fence.indent, 8)
        margin = Strip([Segment(" " * indent), Segment(" ", ground)])
        inner, rows = max(4, width - indent - 1), []
        for line in self._tinted(text, tints).split("\n", allow_blank=True):
            if cut := len(line) - len(dedent_line(line.plain, fence.indent)):
                line = line[cut:]
            line.expand_tabs(4)
            for part in [line] if line.cell_len <= inner else line.wrap(self._console, inner):
                row = Strip(part.render(self._console)).apply_style(ground)
                rows.append(margin + row.extend_cell_length(inner, ground))
        return rows

    def prose(self, source: str, width: int, tints: tuple[Tint, ...]) -> list[Strip]:
        from thinkchat.tui.render.markdown import MarkdownDrawing

        rows = MarkdownDrawing(self._writer(source, tints), self._console).rows(max(width, 4))
        return [Strip(row) for row in rows]

    def _writer(self, source: str, tints: tuple[Tint, ...]) -> "Writer":
        from thinkchat.tui.render.writer import Writer

        styled = [(low, high, self.style(name)) for low, high, name in tints]
        return Writer(visible(source), styled)


def restyled(row: Strip, start: int, end: int, style: Style) -> Strip:
    """The row with a style laid over the characters from `start` to `end`."""
    segments, position = [], 0
    for text, own, _ in row:
        low, high = max(0, start - position), max(0, end - position)
        parts = (
            (text[:low], own),
            (text[low:high], own + style if own else style),
            (text[high:], own),
        )
        segments += [Segment(part, part_style) for part, part_style in parts if part]
        position += len(text)
    return Strip(segments, row.cell_length)


class _Tints:
    """Finds the tints of a block without a look at all the others: each token may have one."""

    def __init__(self, tints: tuple[Tint, ...]) -> None:
        self._tints = tints
        self._by_start = sorted(range(len(tints)), key=lambda index: tints[index][0])
        self._starts = [tints[index][0] for index in self._by_start]
        self._reaches = list(accumulate((tints[index][1] for index in self._by_start), max))

    def within(self, start: int, end: int) -> tuple[Tint, ...]:
        """Counted from `start`, and in the order given, so that a later tint lies on top."""
        near = self._by_start[bisect_right(self._reaches, start) : bisect_left(self._starts, end)]
        tints = (self._tints[index] for index in sorted(near))
        return tuple(
            (max(0, low - start), high - start, name) for low, high, name in tints if high > start
        )


class Layout:
    """The rows of a text for one width and theme. Each `advance` must bring an extension of it."""

    def __init__(self, painter: Painter, mode: Mode, width: int, tints: tuple[Tint, ...]) -> None:
        self.rows: list[Strip] = []
        self.painter, self._mode, self.width, self._tints = painter, mode, width, _Tints(tints)
        self._cursor = BlockPosition()
        self._settled_rows = 0
        self._blocks: list[tuple[Block, int, int]] = []  # With the first row and end row of each.

    def retint(self, tints: tuple[Tint, ...]) -> None:
        """For the text to come: the rows that are settled stay as they are."""
        self._tints = _Tints(tints)

    def rows_around(self, offset: int) -> range:
        """Those of the block that holds this character."""
        index = bisect_right(self._blocks, offset, key=lambda placed: placed[0].start)
        return range(*self._blocks[index - 1][1:]) if index else range(0)

    def offsets_in(self, rows: range) -> range:
        """Those of the blocks that these rows show."""
        first = bisect_right(self._blocks, rows.start, key=lambda placed: placed[2])
        blocks = self._blocks[first : bisect_left(self._blocks, rows.stop, key=lambda one: one[1])]
        return range(blocks[0][0].start, blocks[-1][0].after.offset) if blocks else range(0)

    def repainted(self, text: str, offset: int, over: tuple[Tint, ...]) -> dict[int, Strip]:
        """The rows of the block that holds this character, with more tints. The layout stays."""
        index = bisect_right(self._blocks, offset, key=lambda placed: placed[0].start)
        if not index:
            return {}
        block, first, _ = self._blocks[index - 1]
        return dict(enumerate(self._paint(text, block, _Tints(over)), first))

    def row_before(self, paragraph: int) -> int:
        """The last row of text before the blank line that ends at this offset."""
        return self.rows_around(paragraph - len("\n\n")).stop - 1

    def advance(self, text: str, seconds: float = float("inf")) -> bool:
        """Lay out what is new. False if time ran out first, so that keys can be answered."""
        deadline, settled = time.perf_counter() + seconds, True
        del self.rows[self._settled_rows :]
        while self._blocks and self._blocks[-1][2] > self._settled_rows:
            self._blocks.pop()
        blocks = _BLOCKS.get(self._mode, plain_blocks)
        for block in blocks(text, self._cursor):
            if rows := self._paint(text, block):
                self.rows += [Strip([]), *rows] if block.gap else rows
                self._blocks.append((block, len(self.rows) - len(rows), len(self.rows)))
            settled &= block.settled
            if settled:
                self._cursor, self._settled_rows = block.after, len(self.rows)
                if time.perf_counter() > deadline:
                    return False
        return True

    def _paint(self, text: str, block: Block, over: _Tints | None = None) -> list[Strip]:
        with_newline = self._mode in ("raw", "tokens")
        start, end = block.start, block.after.offset if with_newline else block.end
        source, painter = text[start:end], self.painter
        tints = self._tints.within(start, end) + (over.within(start, end) if over else ())
        if self._mode == "thought" and not block.fence:
            return painter.thought(source, self.width, tints)
        if self._mode == "tokens":
            return painter.plain(source.replace("\n", "↵"), self.width, tints)
        if self._mode != "markdown":
            paint = painter.raw if self._mode == "raw" else painter.plain
            return paint(source, self.width, tints)
        if not source:
            return []
        if block.fence:
            return painter.code(source, block.fence, self.width, tints)
        return painter.prose(source, self.width, tints)
