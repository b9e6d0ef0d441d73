"""Rich's Markdown, changed so that nothing a model wrote disappears."""

from typing import ClassVar

from markdown_it import MarkdownIt
from markdown_it.rules_inline import StateInline
from rich.console import Console, ConsoleOptions, RenderResult
from rich.markdown import CodeBlock, Heading, Markdown, MarkdownElement, TableElement
from rich.table import Table
from rich.text import Text


def _keep_maths(state: StateInline, silent: bool) -> bool:
    r"""\( and \[ are LaTeX here, not escapes."""
    pair = state.src[state.pos : state.pos + 2]
    if len(pair) < 2 or pair[0] != "\\" or pair[1] not in "()[]{},;!\\":
        return False
    if not silent:
        state.pending += pair
    state.pos += 2
    return True


# With HTML on, List<String> would show as List; an entity could spell a control character.
_PARSER = MarkdownIt("commonmark", {"html": False}).enable(["table", "strikethrough"])
_PARSER.disable(["entity", "image", "reference", "autolink"])
_PARSER.inline.ruler.before("escape", "keep_maths", _keep_maths)


class _Heading(Heading):
    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        yield self.text


class _Code(CodeBlock):
    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        yield Text(self.text.plain.rstrip(), "markdown.code_block")


class _Table(TableElement):
    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        for table in super().__rich_console__(console, options):
            for column in table.columns if isinstance(table, Table) else ():
                column.overflow = "fold"
            yield table


class ChatMarkdown(Markdown):
    elements: ClassVar[dict[str, type[MarkdownElement]]] = Markdown.elements | {
        "heading_open": _Heading,
        "fence": _Code,
        "code_block": _Code,
        "table_open": _Table,
    }

    def __init__(self, source: str) -> None:
        # Not the parent's, which would build a parser for every block.
        self.markup, self.parsed = source, _PARSER.parse(source)
        self.code_theme = self.inline_code_theme = ""
        self.justify, self.style = None, "none"
        self.hyperlinks, self.inline_code_lexer = False, None
        for token in self.parsed:
            for child in token.children or ():
                if child.type == "softbreak":
                    child.type = "hardbreak"
