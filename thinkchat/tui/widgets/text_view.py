"""A text of any length as one widget, drawn a row at a time."""

from textual.geometry import Size
from textual.selection import Selection
from textual.strip import Strip
from textual.widget import Widget

from thinkchat.tui.host import host
from thinkchat.tui.render.layout import Layout, Mode
from thinkchat.tui.render.painter import Tint, restyled

_SLICE_S = 0.025


class TextView(Widget):
    def __init__(self, mode: Mode, classes: str = "") -> None:
        super().__init__(classes=classes)
        self.text = ""
        self.caught_up = True
        self._mode: Mode = mode
        self._tints: tuple[Tint, ...] = ()
        self._laid_out: Layout | None = None
        self._laid_out_for: object = None

    @property
    def rows(self) -> list[Strip]:
        return self._laid_out.rows if self._laid_out else []

    def show(self, text: str, tints: tuple[Tint, ...] = ()) -> None:
        if (text, tints) == (self.text, self._tints):
            return
        if tints != self._tints or not text.startswith(self.text):
            self._laid_out_for = None
        self.text, self._tints, self.caught_up = text, tints, False
        self.refresh(layout=True)

    def notify_style_update(self) -> None:
        super().notify_style_update()
        if self._laid_out and self._laid_out.painter is not host(self).painter:
            self.refresh(layout=True)

    def get_content_height(self, container: Size, viewport: Size, width: int) -> int:
        self._lay_out(width)
        return len(self.rows)

    def _lay_out(self, width: int) -> None:
        painter = host(self).painter
        if not self._laid_out or self._laid_out_for != (painter, width):
            self._laid_out = Layout(painter, self._mode, width, self._tints)
            self._laid_out_for, self.caught_up = (painter, width), False
        if not self.caught_up:
            self.caught_up = self._laid_out.advance(self.text, _SLICE_S)
            self.refresh()  # If the height is the same, nothing else would draw the new rows.
            if not self.caught_up:
                self.set_timer(0.005, lambda: self.refresh(layout=True))

    def render_line(self, y: int) -> Strip:
        width, rows = self.size.width, self.rows
        row = rows[y] if y < len(rows) else Strip([])
        if span := self.text_selection and self.text_selection.get_span(y):
            style = self.screen.get_component_rich_style("screen--selection", partial=True)
            row = restyled(row, span[0], len(row.text) if span[1] < 0 else span[1], style)
        return row.adjust_cell_length(width).apply_style(self.rich_style).apply_offsets(0, y)

    def get_selection(self, selection: Selection) -> tuple[str, str] | None:
        return selection.extract("\n".join(row.text.rstrip() for row in self.rows)), "\n"

    def selection_updated(self, selection: Selection | None) -> None:
        self.refresh()
