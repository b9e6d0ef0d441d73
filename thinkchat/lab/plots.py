"""An experiment's plot, in characters. Each line has its own marker, so it reads with no colour."""

import math
from collections.abc import Callable
from typing import Any

import plotext
from rich.text import Text

from thinkchat.lab.report import Results, letters

_HEIGHT = 17  # Thirteen rows inside the frame, so that the ticks are evenly spaced.
Line = tuple[str, str, str, str]  # The key of a rate, its label, marker and colour.
_NOTHING = "Nothing to plot: no run was judged."


def _begin(width: int) -> None:
    plotext.clear_figure()
    plotext.theme("clear")
    plotext.limit_size(False, False)
    plotext.plot_size(max(30, min(width, 90)), _HEIGHT)
    plotext.ylim(0, 100)
    plotext.yticks(range(0, 101, 25), [f"{tick}%" for tick in range(0, 101, 25)])


def _finish(label: str, legend: Text) -> Text:
    plotext.xlabel(label)
    return Text("\n").join([Text.from_ansi(plotext.build().rstrip("\n")), legend])


def _rates(rows: list[Results], ticks: list[str], lines: list[Line], label: str) -> Text:
    last, legend = max(1, len(rows) - 1), Text()
    nudge, marks = last / 40, []  # The lines stand a little apart, or equal rates would hide.
    for side, (key, name, marker, colour) in enumerate(lines, -(len(lines) // 3)):
        if known := [(at, row) for at, row in enumerate(rows) if row[key] is not None]:
            points = [at + side * nudge for at, _ in known], [row[key] * 100 for _, row in known]
            plotext.plot(*points, marker="·", color=colour)
            marks.append((points, marker, colour))
            legend.append(f"   {marker} {name}", colour)
    if not legend:
        return Text(_NOTHING)
    for points, marker, colour in marks:
        plotext.scatter(*points, marker=marker, color=colour)
    plotext.xlim(-2 * nudge, last + 2 * nudge)
    plotext.xticks(range(len(rows)), ticks)
    return _finish(label, legend)


def _sweep(results: Results) -> Text:
    lines = [
        ("consistency", "follows the steps", "●", "magenta"),
        ("accuracy", "accurate", "▲", "green"),
        ("recovery", "recovers from flawed steps", "■", "cyan"),
    ]
    rows = results["lengths"]
    return _rates(rows, [str(row["steps"]) for row in rows], lines, "steps prefilled")


def _lock_in(results: Results) -> Text:
    lines = [
        ("recovery", "recovers from the flaw", "■", "cyan"),
        ("control", "right with sound steps", "▲", "green"),
    ]
    rows = results["lengths"]
    return _rates(rows, [str(row["steps"]) for row in rows], lines, "steps past the flaw")


def _budgets(results: Results) -> Text:
    lines = [("accuracy", "accuracy", "▲", "green"), ("share", "share of the tokens", "●", "cyan")]
    most = max(row["mean_tokens"] or 0 for row in results["budgets"])
    rows = [
        row | {"share": row["mean_tokens"] / most if row["mean_tokens"] else None}
        for row in results["budgets"]
    ]
    ticks = ["none" if row["budget"] is None else str(row["budget"]) for row in rows]
    return _rates(rows, ticks, lines, "thinking budget")


def _tune(results: Results) -> Text:
    rows, marks = results["candidates"], letters(results)
    if not marks:
        return Text(_NOTHING)

    def points(*arms: int) -> tuple[list[Any], list[Any]]:
        return [rows[it]["mean_tokens"] for it in arms], [rows[it]["accuracy"] * 100 for it in arms]

    if front := [arm for arm in marks if rows[arm]["front"]]:
        plotext.plot(*points(*front), marker="·", color="green")
    for arm in sorted(marks, key=lambda arm: (not arm, rows[arm]["front"])):  # The last is on top.
        colour = "magenta" if not arm else "green" if rows[arm]["front"] else "default"
        plotext.scatter(*points(arm), marker=marks[arm], color=colour)
    most = max(5, *points(*marks)[0])
    unit = 10 ** math.floor(math.log10(most / 5))
    step = next(unit * size for size in (1, 2, 5, 10) if most / (unit * size) <= 8)
    ticks = range(0, math.ceil(most) + step, step)
    plotext.xlim(0, ticks[-1])
    plotext.xticks(ticks, [f"{tick:,}" for tick in ticks])
    legend = Text.assemble(("   ··· the front" * (len(front) > 1), "green"))
    legend.append(f"   {marks[0]} the baseline" if 0 in marks else "", "magenta")
    return _finish("accuracy against mean tokens, on the search cases", legend)


_PLOTS: dict[str, Callable[[Results], Text]] = {
    "sweep": _sweep,
    "lock-in": _lock_in,
    "budgets": _budgets,
    "tune": _tune,
}


def plot(results: Results, width: int) -> Text:
    _begin(width)
    return _PLOTS[results["kind"]](results)
