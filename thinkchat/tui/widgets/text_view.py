"""A text of any length as one widget, drawn a row at a time."""

import time
from collections import defaultdict
from collections.abc import Sequence

from rich.cells import cell_len, set_cell_size
from rich.segment import Segment
from rich.style import Style
from textual.geometry import Offset, Region, Size
from textual.selection import Selection
from textual.strip import Strip
from textual.widget import Widget

from thinkchat.core.figures import Mark, Range
from thinkchat.core.reply import Firing
from thinkchat.support.text import one_line, visible
from thinkchat.tui.host import host
from thinkchat.tui.parser import right_of_way_s
from thinkchat.tui.render.painter import Layout, Mode, Tint, restyled, span_tint, span_under

# A long text is laid out in slices, with pauses in which keys are answered.
_FIRST_SLICE_S, _SLICE_S, _PAUSE_S = 0.015, 0.006, 0.004
_DRAW_WHILE_BEHIND_S = 0.2
_WIDE, _NARROW, _WIDE_FROM = 18, 2, 48
_SOUGHT = -1  # The index of a span that is no token. Further ones count down from it.
_CURSOR = Style(reverse=True, bold=True)


class TextView(Widget):
    def __init__(self, mode: Mode, classes: str = "") -> None:
        super().__init__(classes=classes)
        self.text = ""
        self._mode: Mode = mode
        self._tints: tuple[Tint, ...] = ()
        self._laid_out: Layout | None = None
        self._behind = False  # Another slice is scheduled.
        self._drawn_at, self._height = 0.0, 0
        self._painting: tuple[int, Style] | None = None

    @property
    def rows(self) -> list[Strip]:
        return self._laid_out.rows if self._laid_out else []

    def show(self, text: str, tints: tuple[Tint, ...] = ()) -> None:
        if (text, tints) == (self.text, self._tints):
            return
        added = tints[len(self._tints) :]
        grew = tints[: len(self._tints)] == self._tints and text.startswith(self.text)
        grew = grew and all(end > len(self.text) for _, end, _ in added)
        self.text, self._tints = text, tints
        if not (self._laid_out and grew):
            self._start_again()
        else:
            if added:
                self._laid_out.retint(tints)
            if not self._behind:
                self._go_on()

    def draw_as(self, mode: Mode) -> None:
        if mode != self._mode:
            self._mode = mode
            self._start_again()

    def row_of(self, offset: int) -> int:
        """About where this character of the text is drawn."""
        if not self._laid_out:
            return 0
        start = Layout(self._laid_out.painter, self._mode, self._laid_out.width, ())
        start.advance(self.text[:offset])
        self.lay_out_all()
        return max(0, len(start.rows) - 1)

    def lay_out_all(self) -> None:
        if self._laid_out:
            self._laid_out.advance(self.text)
            self._go_on()

    def margin(self, width: int) -> int:
        """The columns at the right that are kept free of text."""
        return 0

    def row(self, y: int) -> Strip:
        return self.rows[y] if y < len(self.rows) else Strip([])

    def notify_style_update(self) -> None:
        super().notify_style_update()
        if self._laid_out and self._laid_out.painter is not host(self).painter:
            self._start_again()

    def get_content_height(self, container: Size, viewport: Size, width: int) -> int:
        width -= self.margin(width)
        if not self._laid_out or self._laid_out.width != width:
            self._start(width)
        return self._height

    def _start(self, width: int) -> None:
        self._laid_out = Layout(host(self).painter, self._mode, width, self._tints)
        self._advance(_FIRST_SLICE_S)
        self._height = len(self.rows)

    def _start_again(self) -> None:
        if self._laid_out:
            self._start(self._laid_out.width)
        self.refresh(layout=True)

    def _advance(self, seconds: float) -> None:
        assert self._laid_out
        if not self._laid_out.advance(self.text, seconds) and not self._behind:
            self._behind = True
            self.set_timer(_PAUSE_S, self._go_on_after_keys)

    def _go_on_after_keys(self) -> None:
        if wait := right_of_way_s():
            self.set_timer(wait, self._go_on)
        else:
            self._go_on()

    def _go_on(self) -> None:
        self._behind = False
        self._advance(_SLICE_S)
        if not self._behind or time.monotonic() - self._drawn_at > _DRAW_WHILE_BEHIND_S:
            self.refresh(layout=len(self.rows) != self._height)
            self._drawn_at, self._height = time.monotonic(), len(self.rows)

    def render_lines(self, crop: Region) -> list[Strip]:
        self._painting = self.size.width, self.rich_style
        try:
            return super().render_lines(crop)
        finally:
            self._painting = None

    def render_line(self, y: int) -> Strip:
        row = self.row(y)
        if not self._painting:
            # Textual is looking for the character under the mouse. In a frame, the offsets
            # that tell it would double the time.
            return row.adjust_cell_length(self.size.width).apply_offsets(0, y)
        width, ground = self._painting
        if span := self.text_selection and self.text_selection.get_span(y):
            style = self.screen.get_component_rich_style("screen--selection", partial=True)
            row = restyled(row, span[0], len(row.text) if span[1] < 0 else span[1], style)
        segments = Segment.adjust_line_length(list(row), width)
        return Strip(Segment.apply_style(segments, ground), width)

    def get_selection(self, selection: Selection) -> tuple[str, str] | None:
        return selection.extract("\n".join(row.text.rstrip() for row in self.rows)), "\n"

    def selection_updated(self, selection: Selection | None) -> None:
        self.refresh()


def _spans_in(row: Strip) -> list[tuple[int, int]]:
    """The spans in a row, each with its column."""
    found, column = [], 0
    for text, style, _ in row:
        if (span := span_under(style)) is not None:
            found.append((span, column))
        column += cell_len(text)
    return found


class ThoughtView(TextView):
    """A thought, with its probes and fired rules in the margin. `point` is a picked sentence."""

    def __init__(self) -> None:
        super().__init__("thought", "reasoning")
        self.point: Range | None = None
        self._marks: Sequence[Mark] = ()
        self._fired: Sequence[Firing] = ()
        self._has_margin = False
        self._notes: dict[int, Strip] = {}  # By row, as are the next.
        self._pointed: dict[int, Strip] = {}
        self._placed: dict[tuple[range, int], int] = {}  # The rows of the firings in view.

    def show_marks(self, marks: Sequence[Mark], fired: Sequence[Firing], expected: bool) -> None:
        """If any are `expected`, the margin is kept free, so that the first moves no text."""
        shown = marks, fired, bool(marks or fired or expected)
        if shown != (self._marks, self._fired, self._has_margin):
            moves_text = shown[2] != self._has_margin
            self._marks, self._fired, self._has_margin = shown
            self.refresh(layout=moves_text)

    def margin(self, width: int) -> int:
        return (_WIDE if width >= _WIDE_FROM else _NARROW) if self._has_margin else 0

    def point_at(self, place: Range | None) -> None:
        self.point = place
        self.refresh()

    def rows_of_point(self) -> range:
        self.lay_out_all()
        return self._rows_of(*self.point) if self.point else range(0)

    def _rows_of(self, start: int, end: int) -> range:
        """Those that show this range, or else the last of its block."""
        layout, tint = self._laid_out, span_tint(start, end, _SOUGHT)
        rows = layout.repainted(self.text, start, (tint,)) if layout else {}
        found = [y for y, row in rows.items() if _SOUGHT in dict(_spans_in(row))]
        found = found or [max(rows, default=0)]
        return range(found[0], found[-1] + 1)

    def start_under(self, cell: Offset, places: Sequence[Range]) -> int | None:
        """Of the place that is drawn in this cell, or nearest before it in its row."""
        layout = self._laid_out
        if not (layout and (offsets := layout.offsets_in(range(cell.y, cell.y + 1)))):
            return None
        tints = tuple(span_tint(low, high, _SOUGHT - low) for low, high in places)
        row = layout.repainted(self.text, offsets.start, tints)[cell.y]
        spans = [span for span, x in _spans_in(row) if span < 0 and x <= max(0, cell.x)]
        return _SOUGHT - spans[-1] if spans else None

    def _start(self, width: int) -> None:
        self._placed = {}
        super()._start(width)

    def render_lines(self, crop: Region) -> list[Strip]:
        self._notes, self._pointed = {}, {}
        if (layout := self._laid_out) and self._has_margin:
            for index, mark in enumerate(self._marks):
                self._notes[layout.row_before(mark.probe.offset)] = self._probe_note(index, mark)
            for y, fired in self._firings_in(layout, crop.line_range).items():
                self._notes[y] = self._firing_note(fired)
        if layout and self.point:
            start, end = self.point
            tints = (start, len(self.text), "dropped"), (start, end, "picked")
            self._pointed = layout.repainted(self.text, start, tints)
        return super().render_lines(crop)

    def _firings_in(self, layout: Layout, rows: range) -> dict[int, list[Firing]]:
        """Placing one paints its block again, so that is done only in view, and seldom."""
        offsets, by_row = layout.offsets_in(rows), defaultdict(list)
        for firing in self._fired:
            if firing.offset in offsets:
                written = self.text[firing.offset : firing.offset + firing.length]
                start = firing.offset + len(written) - len(written.lstrip())
                key = layout.rows_around(start), start
                if key not in self._placed:
                    self._placed[key] = self._rows_of(start, start + _WIDE).start
                by_row[self._placed[key]].append(firing)
        return by_row

    def _probe_note(self, index: int, mark: Mark) -> Strip:
        colours = host(self).painter.colours
        said = one_line(visible(mark.answer), 9) if mark.probe.answer else ""
        note = f" {'◆' if mark.changed else '·'} {set_cell_size(said, 10)}{mark.confidence:>4}"
        style = Style(color=colours.accent if mark.changed else colours.muted, bold=mark.changed)
        return Strip([Segment(note, style + Style.from_meta({"mark": index}))])

    def _firing_note(self, fired: list[Firing]) -> Strip:
        """Names the first of a row's firings, and what the model had written there."""
        first, colours = fired[0], host(self).painter.colours
        name = f"rule {first.number + 1}" if first.kind == "rule" else first.kind
        note = f" » {name} +{len(fired) - 1} " if fired[1:] else f" » {name} "
        was = one_line(visible(first.replaced), max(2, _WIDE - len(note)))
        struck = Style(color=colours.muted, strike=True)
        return Strip([Segment(note, Style(color=colours.accent)), Segment(was, struck)])

    def row(self, y: int) -> Strip:
        row = super().row(y)
        if y in self._pointed:
            row = self._pointed[y]
        elif self._pointed and y > max(self._pointed):
            row = restyled(row, 0, len(row.text), host(self).painter.style("dropped"))
        if not (note := self._notes.get(y)):
            return row
        margin = self.margin(self.size.width)
        return row.adjust_cell_length(self.size.width - margin) + note.adjust_cell_length(margin)


class TokenText(TextView):
    """A text with a cursor on one of its token spans, which are known by their index."""

    ALLOW_SELECT = False

    def __init__(self) -> None:
        super().__init__("tokens")
        self.cursor = 0

    def row(self, y: int) -> Strip:
        row = super().row(y)
        segments = [
            Segment(text, style + _CURSOR if style and span_under(style) == self.cursor else style)
            for text, style, _ in row
        ]
        return Strip(segments, row.cell_length)

    def place_of_cursor(self, offset: int) -> tuple[int, int]:
        """The column and row of the cursor's span, which starts at this offset."""
        if not self._laid_out:
            return 0, 0
        self.lay_out_all()
        rows = self._laid_out.rows_around(offset)
        places = (
            (x, y) for y in rows for span, x in _spans_in(self.rows[y]) if span == self.cursor
        )
        return next(places, (0, rows.start))

    def span_near(self, column: int, row: int, step: int) -> int | None:
        """In this row, or in the nearest one in that direction that has any but the cursor's."""
        row = max(0, min(row, len(self.rows) - 1))
        for y in range(row, len(self.rows) if step > 0 else -1, 1 if step > 0 else -1):
            if spans := [found for found in _spans_in(self.rows[y]) if found[0] != self.cursor]:
                return min(spans, key=lambda found: abs(found[1] - column))[0]
        return None
