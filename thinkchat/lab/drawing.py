"""Results drawn for a terminal, by the command line and the TUI alike."""

from collections.abc import Callable

from rich import box
from rich.console import Group, RenderableType
from rich.style import Style
from rich.table import Table as RichTable
from rich.text import Text

from thinkchat.lab.report import Pick, Results, Table, heading, sections
from thinkchat.text import visible

Link = Callable[[Pick], Style]


def _table(table: Table, link: Link | None) -> RichTable:
    drawn = RichTable(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for column in table.columns:
        drawn.add_column(Text(visible(column)), overflow="fold")
    for index, row in enumerate(table.rows):
        cells = [Text(visible(cell), "bold red" * (cell == "regression")) for cell in row]
        if link and table.picks:
            for cell in cells[:2]:
                cell.stylize(link(table.picks[index]))
        drawn.add_row(*cells)
    return drawn


def draw(results: Results, width: int, link: Link | None = None) -> RenderableType:
    """`link` gives the style that leads from a row to its runs.

    With it the drawing is for a window, which opens at its top, and so starts with the finding.
    """
    parts: list[RenderableType] = [Text(visible(heading(results)), "bold")]
    rest = sections(results)
    if link and (finding := results.get("finding")):
        rest.remove(finding)
        parts.append(Text(visible(finding)))
    for table in [each for each in rest if link and isinstance(each, Table) and each.decisive]:
        rest.remove(table)
        parts += ["", _table(table, link)]
    if results["kind"] != "compare":
        from thinkchat.lab.plots import plot

        parts += ["", plot(results, width)]
    for each in rest:
        parts += ["", _table(each, link) if isinstance(each, Table) else Text(visible(each))]
    return Group(*parts)
