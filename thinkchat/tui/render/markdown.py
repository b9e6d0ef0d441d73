"""Markdown as rows. Rich's own drawing renumbers lists and loses text when it runs out of width."""

import textwrap
from collections.abc import Iterator
from itertools import accumulate
from typing import Literal

from markdown_it import MarkdownIt
from markdown_it.token import Token
from rich import box
from rich.console import Console
from rich.segment import Segment
from rich.style import Style
from rich.table import Table
from rich.text import Text

from thinkchat.tui.render.rules import block_rules, inline_rules
from thinkchat.tui.render.writer import Writer

Row = list[Segment]
_NARROWEST_TEXT, _NARROWEST_COLUMN, _DEEPEST_MARGIN = 12, 6, 8
_JUSTIFY: dict[object, Literal["center", "right"]] = {
    "text-align:center": "center",
    "text-align:right": "right",
}


class _Parser(MarkdownIt):
    def normalizeLink(self, url: str) -> str:
        """An address is shown, so it is not percent-encoded."""
        return url


# With HTML on, List<String> would show as List; an entity could spell a control character.
_PARSER = _Parser("commonmark", {"html": False}).enable(["table", "strikethrough"])
# A line of = or - under another is part of a sum as often as it marks a heading.
_PARSER.disable(["entity", "image", "reference", "autolink", "lheading", "text_join"])
_PARSER.use(block_rules).use(inline_rules)


class MarkdownDrawing:
    """One block of prose, drawn once."""

    def __init__(self, writer: Writer, console: Console) -> None:
        self._writer, self._console = writer, console
        self._lines = writer.source.split("\n")
        self._offsets = [0, *accumulate(len(line) + 1 for line in self._lines)]

    def rows(self, width: int) -> list[Row]:
        # What follows a fence inside a list is indented, but is not code.
        source = textwrap.dedent(self._writer.source)
        indent = min(len(self._lines[0]) - len(source.partition("\n")[0]), _DEEPEST_MARGIN)
        tokens = iter(_PARSER.parse(source))
        if indent and width - indent >= _NARROWEST_TEXT:
            return [[Segment(" " * indent), *row] for row in self._blocks(tokens, width - indent)]
        return self._blocks(tokens, width)

    def _blocks(self, tokens: Iterator[Token], width: int) -> list[Row]:
        """Draws up to the token that closes the enclosing block."""
        rows: list[Row] = []
        for token in tokens:
            if token.nesting < 0:
                break
            line = token.map[0] if token.map else 0
            set_apart = token.type in ("heading_open", "table_open")
            if rows and (set_apart or not self._lines[line - 1].strip(" \t>")):
                rows.append([])
            self._writer.skip_to(self._offsets[line])
            rows += self._block(token, tokens, width)
        return rows

    def _block(self, token: Token, tokens: Iterator[Token], width: int) -> list[Row]:
        match token.type:
            case "paragraph_open" | "heading_open":
                style = "none" if token.tag == "p" else f"markdown.{token.tag}"
                text = self._inline(next(tokens), width, style)
                next(tokens)
                return self._wrapped(text, width)
            case "list_item_open":
                return self._item(token, tokens, width)
            case "blockquote_open":
                return self._quote(tokens, width)
            case "table_open":
                return self._table(tokens, width)
            case "hr":
                return self._wrapped(Text("─" * width, "markdown.hr"), width)
            case "fence" | "code_block":
                return self._code(token, width)
        return self._blocks(tokens, width)

    def _wrapped(self, text: Text, width: int) -> list[Row]:
        fits = "\n" not in text.plain and "\t" not in text.plain and text.cell_len <= width
        lines = [text] if fits else text.wrap(self._console, width, tab_size=4)
        style = self._console.get_style(text.style)
        return [list(Segment.apply_style(line.render(self._console), style)) for line in lines]

    def _item(self, token: Token, tokens: Iterator[Token], width: int) -> list[Row]:
        """The marker is shown as it was written: it may be a year, or the sign of a term."""
        marker = Text(" " if token.level == 1 else "")
        style = self._console.get_style("markdown.item.bullet")
        self._writer.write(marker, token.info + token.markup, style)
        marker.append(" ")
        if width - len(marker) < _NARROWEST_TEXT:
            return self._wrapped(marker, width) + self._blocks(tokens, width)
        first, *others = self._blocks(tokens, width - len(marker)) or [[]]
        margin = Segment(" " * len(marker))
        return [[*marker.render(self._console), *first], *([margin, *row] for row in others)]

    def _quote(self, tokens: Iterator[Token], width: int) -> list[Row]:
        style = self._console.get_style("markdown.block_quote")
        bar = "▌ " if width - 2 >= _NARROWEST_TEXT else ""
        rows = self._blocks(tokens, width - len(bar)) or [[]]
        return [list(Segment.apply_style([Segment(bar), *row], style)) for row in rows]

    def _code(self, token: Token, width: int) -> list[Row]:
        # More than a language after a fence is a file's name, or code on the wrong line.
        info = token.info.strip()
        code = (info + "\n" if " " in info else "") + token.content
        text = Text(style="markdown.code_block")
        self._writer.write(text, code.rstrip())
        return self._wrapped(text, width) if text else []

    def _table(self, tokens: Iterator[Token], width: int) -> list[Row]:
        rows: list[list[Text]] = []
        for token in tokens:
            if token.type == "table_close":
                break
            if token.type == "tr_open" and token.map:
                rows.append([])
                self._writer.skip_to(self._offsets[token.map[0]])
            elif token.type in ("th_open", "td_open"):
                style = "markdown.table.header" if token.tag == "th" else "none"
                rows[-1].append(self._inline(next(tokens), 0, style))
                rows[-1][-1].justify = _JUSTIFY.get(token.attrs.get("style"))
        if width < _NARROWEST_COLUMN * len(rows[0]):
            bar = Text(" │ ", "markdown.table.border")
            return [line for row in rows for line in self._wrapped(bar.join(row), width)]
        table = Table(
            box=box.SIMPLE_HEAD,
            show_edge=False,
            pad_edge=False,
            collapse_padding=True,
            border_style="markdown.table.border",
        )
        for heading in rows[0]:
            table.add_column(heading, overflow="fold")
        for row in rows[1:]:
            table.add_row(*row)
        options = self._console.options.update(width=width)
        return self._console.render_lines(table, options, pad=False)

    def _inline(self, inline: Token, width: int, base: str) -> Text:
        text, writer, named = Text(style=base), self._writer, self._console.get_style
        styles, addresses = [Style.null()], []
        for token in inline.children or ():
            if token.nesting > 0:
                name = "link" if token.tag == "a" else token.tag
                styles.append(styles[-1] + named(f"markdown.{name}"))
                addresses.append(str(token.attrs.get("href", "")))
            elif token.nesting < 0:
                styles.pop()
                if address := addresses.pop():
                    text.append(" ")
                    writer.write(text, f"({address})", styles[-1] + named("markdown.link_url"))
            elif token.type == "hardbreak":
                text.append("\n")
            elif token.type == "maths":
                writer.formula(text, token.meta["within"], token.meta["formula"], width, styles[-1])
            elif token.type == "code_inline":
                writer.write(text, token.content, styles[-1] + named("markdown.code"))
            else:
                writer.write(text, token.content, styles[-1])
        return text
