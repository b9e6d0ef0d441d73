"""Results drawn for a terminal, by the command line and the TUI alike.

Each curve of a plot has its own marker, so that it reads with no colour.
"""

import math
from collections.abc import Callable
from typing import Any

from rich import box
from rich.console import Group, RenderableType
from rich.style import Style
from rich.table import Table as RichTable
from rich.text import Text

from thinkchat.lab.report.results import Plot, Point, RatePlot, Results, Selection, Table
from thinkchat.support.text import visible

_Link = Callable[[Selection], Style]
_PLOT_HEIGHT = 17  # Thirteen rows inside the frame, so that the ticks are evenly spaced.


def draw(results: Results, width: int, link: _Link | None = None) -> RenderableType:
    """`link` gives the style that leads from a row to its runs.

    With it the drawing is for a window, which opens at its top, and so starts with the finding.
    """
    analysis, top = results.analysis, list[RenderableType]()
    rest = list(analysis.sections)
    if analysis.finding and link:
        top.append(Text(visible(analysis.finding)))
    elif analysis.finding:
        rest.append(analysis.finding)
    for section in analysis.sections:
        if link and isinstance(section, Table) and section.decisive:
            rest.remove(section)
            top += ["", _section(section, link)]
    if (plot := analysis.summary.plot()) is not None:
        top += ["", draw_plot(plot, width)]
    below = (part for section in rest for part in ("", _section(section, link)))
    return Group(Text(visible(results.heading), "bold"), *top, *below)


def _section(section: Table | str, link: _Link | None) -> RenderableType:
    if isinstance(section, str):
        return Text(visible(section))
    table = RichTable(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for column in section.columns:
        table.add_column(Text(visible(column)), overflow="fold")
    for index, row in enumerate(section.rows):
        cells = [Text(visible(cell), "bold red" if cell == "regression" else "") for cell in row]
        if link and section.selections:
            for cell in cells[:2]:
                cell.stylize(link(section.selections[index]))
        table.add_row(*cells)
    return table


def draw_plot(plot: Plot, width: int) -> Text:
    import plotext

    plotext.clear_figure()
    plotext.theme("clear")
    plotext.limit_size(False, False)
    plotext.plot_size(max(30, min(width, 90)), _PLOT_HEIGHT)
    plotext.ylim(0, 100)
    plotext.yticks(range(0, 101, 25), [f"{tick}%" for tick in range(0, 101, 25)])
    legend = _rates(plotext, plot) if isinstance(plot, RatePlot) else _front(plotext, plot)
    if legend is None:
        return Text("Nothing to plot: no run was judged.")
    return Text("\n").join([Text.from_ansi(plotext.build().rstrip("\n")), legend])


def _rates(figure: Any, plot: RatePlot) -> Text | None:
    """Returns the legend, or None if there was nothing to draw."""
    last, legend = max(1, len(plot.ticks) - 1), Text()
    nudge, marks = last / 40, []  # The curves stand a little apart, or equal rates would hide.
    for side, curve in enumerate(plot.curves, -(len(plot.curves) // 3)):
        if known := [(at, rate) for at, rate in enumerate(curve.rates) if rate is not None]:
            points = [at + side * nudge for at, _ in known], [rate * 100 for _, rate in known]
            figure.plot(*points, marker="·", color=curve.colour)
            marks.append((points, curve))
            legend.append(f"   {curve.marker} {curve.label}", curve.colour)
    for points, curve in marks:
        figure.scatter(*points, marker=curve.marker, color=curve.colour)
    figure.xlim(-2 * nudge, last + 2 * nudge)
    figure.xticks(range(len(plot.ticks)), plot.ticks)
    figure.xlabel(plot.label)
    return legend or None


def _front(figure: Any, points: list[Point]) -> Text | None:
    """Returns the legend, or None if there was nothing to draw."""
    if not points:
        return None
    front, legend = [point for point in points if point.front], Text()
    if front:
        tokens, rates = [point.tokens for point in front], [point.accuracy * 100 for point in front]
        figure.plot(tokens, rates, marker="·", color="green")
    if len(front) > 1:
        legend.append("   ··· the front", "green")
    for point in sorted(points, key=lambda point: (point.baseline, point.front)):  # Last on top.
        colour = "magenta" if point.baseline else "green" if point.front else "default"
        figure.scatter([point.tokens], [point.accuracy * 100], marker=point.mark, color=colour)
        if point.baseline:
            legend.append(f"   {point.mark} the baseline", colour)
    most = max(5, *(point.tokens for point in points))
    unit = 10 ** math.floor(math.log10(most / 5))
    step = next(unit * size for size in (1, 2, 5, 10) if most / (unit * size) <= 8)
    ticks = range(0, math.ceil(most) + step, step)
    figure.xlim(0, ticks[-1])
    figure.xticks(ticks, [f"{tick:,}" for tick in ticks])
    figure.xlabel("accuracy against mean tokens, on the search cases")
    return legend
