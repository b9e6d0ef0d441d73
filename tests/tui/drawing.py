"""Laying a text out, and reading back what was drawn."""

from thinkchat.tui.render.painter import Layout, Painter
from thinkchat.tui.themes import BUILT_IN, read_theme

COLOURS = read_theme(BUILT_IN / "midnight.toml")
PAINTER = Painter(COLOURS)


def rows_of(text, mode="markdown", width=40, tints=()):
    layout = Layout(PAINTER, mode, width, tints)
    layout.advance(text)
    return layout.rows


def drawn(text, mode="markdown", width=40):
    return [row.text.rstrip() for row in rows_of(text, mode, width)]


def shown(text, mode="markdown", width=200):
    return "\n".join(drawn(text, mode, width))


def ink(text):
    return "".join(text.split())


def styled(rows, wanted):
    """The characters whose style passes a test."""
    return "".join(text for row in rows for text, style, _ in row if style and wanted(style))


def tinted(text, mode, *tints, colour="prefill"):
    wanted = getattr(COLOURS, colour).lower()
    rows = rows_of(text, mode, 60, tints)
    return styled(rows, lambda style: style.color and style.color.name == wanted)
