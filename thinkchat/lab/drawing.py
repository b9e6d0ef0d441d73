"""Results drawn for a terminal, by the command line and the TUI alike."""

from rich import box
from rich.console import Group, RenderableType
from rich.table import Table as RichTable
from rich.text import Text

from thinkchat.lab.report import Results, Table, heading, sections
from thinkchat.text import visible

_PLOT_HEIGHT = 17  # Thirteen rows inside the frame, so that the ticks are evenly spaced.
# Each line has its own marker, so that the plot also reads with no colour.
_LINES = [
    ("consistency", "follows the steps", "●", "magenta"),
    ("accuracy", "accurate", "▲", "green"),
    ("recovery", "recovers from flawed steps", "■", "cyan"),
]


def sweep_plot(results: Results, width: int) -> Text:
    import plotext

    plotext.clear_figure()
    plotext.theme("clear")
    plotext.limit_size(False, False)
    plotext.plot_size(max(30, min(width, 90)), _PLOT_HEIGHT)
    lengths, legend = results["lengths"], Text()
    last = max(1, len(lengths) - 1)
    nudge, marks = last / 40, []  # The lines stand a little apart, or equal rates would hide.
    for side, (key, label, marker, colour) in enumerate(_LINES, -1):
        if rows := [row for row in lengths if row[key] is not None]:
            points = [row["steps"] + side * nudge for row in rows], [row[key] * 100 for row in rows]
            plotext.plot(*points, marker="·", color=colour)
            marks.append((points, marker, colour))
            legend.append(f"   {marker} {label}", colour)
    if not legend:
        return Text("Nothing to plot: no run was judged.")
    for points, marker, colour in marks:
        plotext.scatter(*points, marker=marker, color=colour)
    plotext.xlim(-2 * nudge, last + 2 * nudge)
    plotext.ylim(0, 100)
    plotext.xticks(range(len(lengths)), [str(row["steps"]) for row in lengths])
    plotext.yticks(range(0, 101, 25), [f"{tick}%" for tick in range(0, 101, 25)])
    plotext.xlabel("steps prefilled")
    return Text("\n").join([Text.from_ansi(plotext.build().rstrip("\n")), legend])


def _table(table: Table) -> RichTable:
    drawn = RichTable(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for column in table.columns:
        drawn.add_column(Text(visible(column)), overflow="fold")
    for row in table.rows:
        drawn.add_row(*(Text(visible(cell), "bold red" * (cell == "regression")) for cell in row))
    return drawn


def draw(results: Results, width: int) -> RenderableType:
    parts: list[RenderableType] = [Text(visible(heading(results)), "bold")]
    if results["kind"] == "sweep":
        parts += ["", sweep_plot(results, width)]
    for section in sections(results):
        parts += ["", _table(section) if isinstance(section, Table) else Text(visible(section))]
    return Group(*parts)
