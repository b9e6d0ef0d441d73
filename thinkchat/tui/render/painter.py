"""One block of text as rows of cells, in a theme's colours."""

import os
import re
from collections.abc import Iterable
from functools import lru_cache
from typing import TYPE_CHECKING, Any

from rich.console import Console, RenderableType
from rich.segment import Segment
from rich.style import Style
from rich.text import Text
from rich.theme import Theme
from textual.strip import Strip

from thinkchat.text import visible
from thinkchat.tui.render import token_tints
from thinkchat.tui.render.blocks import Fence, dedent_line
from thinkchat.tui.themes import Colours

if TYPE_CHECKING:
    from thinkchat.tui.render.writer import Writer

# From, to and the name of a theme colour, "found" for the words of a search, or a token's.
Tint = tuple[int, int, str]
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
    return next(
        (colour for start, colour in _TOKEN_COLOURS.items() if name.startswith(start)), None
    )


@lru_cache(1024)  # A growing paragraph is painted again for each token.
def _with_spot(style: Style, spot: int) -> Style:
    return style + Style.from_meta({"spot": spot})


class Painter:
    def __init__(self, colours: Colours) -> None:
        self.colours = colours
        self._tint_styles: dict[str, Style] = {}
        # One hue that grows stronger, so that no two levels differ by colour alone.
        doubts = [f"on {colours.ground('warning', share)}" for share in (0.16, 0.32, 0.5)]
        doubts[-1] += f" underline {colours.foreground}"
        doubts = ["italic", "underline", "bold underline"] if os.environ.get("NO_COLOR") else doubts
        self._doubts = [Style(), *map(Style.parse, doubts)]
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

    def _style(self, name: str) -> Style:
        if name == "found":
            return Style.parse(f"bold reverse {self.colours.warning}")
        if name.startswith(token_tints.PREFIX):
            _, level, spot = name.split(":")
            return _with_spot(self._doubts[int(level)], int(spot))
        if name not in self._tint_styles:
            extra = _WITHOUT_COLOUR.get(name, "") if os.environ.get("NO_COLOR") else ""
            self._tint_styles[name] = Style.parse(f"{extra} {self.colours.tint(name)}")
        return self._tint_styles[name]

    def _tinted(self, text: Text, tints: Iterable[Tint]) -> Text:
        for start, end, name in tints:
            text.stylize(self._style(name), start, end)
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

        return Writer(
            visible(source), [(low, high, self._style(name)) for low, high, name in tints]
        )


def restyled(row: Strip, start: int, end: int, style: Style) -> Strip:
    """`start` and `end` count characters."""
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
