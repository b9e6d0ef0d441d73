"""Plots are true to their figures."""

import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from thinkchat.lab.report.drawing import draw_plot
from thinkchat.lab.report.results import Curve, Point, RatePlot

DOTS = (0x01 | 0x08), (0x02 | 0x10), (0x04 | 0x20), (0x40 | 0x80)
STYLES = ("▲", "green"), ("●", "cyan"), ("■", "magenta")


def rates(*curves, width=80):
    drawn = [Curve("", *style, list(curve)) for style, curve in zip(STYLES, curves, strict=False)]
    plot = RatePlot("budget", [str(tick) for tick in range(len(curves[0]))], drawn)
    return draw_plot(plot, width).plain.split("\n")


def area(rows):
    return [row[6:] for row in rows if row[5:6] in ("┤", "│")]


def places(rows, marks):
    """The column and the row of each, from left to right."""
    return sorted(
        (x, y) for y, row in enumerate(area(rows)) for x, c in enumerate(row) if c in marks
    )


def line(rows):
    """The percentage that the dots of each column stand for."""
    return sorted(
        (x, 105 - 2.5 * (4 * y + height + 0.5))
        for y, row in enumerate(area(rows))
        for x, cell in enumerate(row)
        for height, dots in enumerate(DOTS)
        if "⠀" <= cell <= "⣿" and ord(cell) & dots
    )


@pytest.mark.parametrize(("first", "last"), [(50, 60), (50, 54), (86, 89), (100, 0), (70, 70)])
def test_a_line_runs_from_one_rate_to_the_next(first, last):
    rows = rates([first / 100, last / 100])
    (left, _), (right, _) = ends = places(rows, "▲")
    assert [100 - 10 * row for _, row in ends] == [round(first, -1), round(last, -1)]
    dots, slope = line(rows), (last - first) / (right - left)
    assert len({column for column, _ in dots}) >= right - left - 3
    for column, percent in dots:
        assert abs(percent - (first + slope * (column - left))) <= 1.25 + abs(slope)
    assert (dots[0][1] == dots[-1][1]) == (first == last)
    assert sorted(map(int, re.findall(r"(\d+)%", "\n".join(area(rows))))) == sorted([first, last])


def test_an_unknown_rate_leaves_a_gap():
    rows = rates([0.2, None, 0.8])
    assert len(places(rows, "▲")) == 2 and not line(rows)
    assert rates([None, None]) == ["Nothing to plot: no run was judged."]


@settings(max_examples=25, deadline=None)
@given(
    st.lists(st.tuples(*[st.sampled_from([0, 0.5, 0.52, 1])] * 3), min_size=1, max_size=40),
    st.integers(30, 120),
)
def test_no_marker_hides_another_however_many_ticks_there_are(ticks, width):
    rows = rates(*zip(*ticks, strict=True), width=width)
    assert max(map(len, rows)) <= width
    for curve, (marker, _) in enumerate(STYLES):
        heights = sorted(100 - 10 * (row % 11) for _, row in places(rows, marker))
        assert heights == sorted(round(tick[curve] * 100, -1) for tick in ticks)


def test_candidates_in_one_place_are_all_named():
    points = [
        Point("a", 100, 0.8, True, False),
        Point("b", 500, 1, True, False),
        Point("c", 500, 1, False, False),
        Point("d", 501, 1, False, True),
        Point("e", 1000, 0.95, False, False),
    ]
    rows = draw_plot(points, 80).plain.split("\n")
    (a, shared, e), rule = places(rows, "abcde1"), next(row[6:] for row in rows if "└" in row)
    assert [100 - 5 * row for _, row in (a, shared, e)] == [80, 100, 95]
    assert e[0] == rule.rindex("┬") == 2 * shared[0] == 10 * a[0]
    assert "1=b,c,d" in rows[-1] and "d: the baseline" in rows[-1]
