"""A text in which a cursor moves from token to token."""

from rich.cells import cell_len
from rich.segment import Segment
from rich.style import Style
from textual.strip import Strip

from thinkchat.tui.render.token_tints import spot_under
from thinkchat.tui.widgets.text_view import TextView

_CURSOR = Style(reverse=True, bold=True)


class TokenText(TextView):
    """Tokens are known by the index of their spot."""

    ALLOW_SELECT = False

    def __init__(self) -> None:
        super().__init__("tokens")
        self.cursor = 0

    def row(self, y: int) -> Strip:
        row = super().row(y)
        segments = [
            Segment(text, style + _CURSOR if style and spot_under(style) == self.cursor else style)
            for text, style, _ in row
        ]
        return Strip(segments, row.cell_length)

    def _spots_in(self, y: int) -> list[tuple[int, int]]:
        """Each with its column."""
        found, column = [], 0
        for text, style, _ in self.rows[y]:
            if (spot := spot_under(style)) is not None:
                found.append((spot, column))
            column += cell_len(text)
        return found

    def place_of(self, spot: int, offset: int) -> tuple[int, int]:
        """The column and row of a spot that starts at this offset."""
        if not self._laid_out:
            return 0, 0
        self.lay_out_all()
        rows = self._laid_out.rows_around(offset)
        places = ((x, y) for y in rows for each, x in self._spots_in(y) if each == spot)
        return next(places, (0, rows.start))

    def spot_near(self, column: int, row: int, step: int) -> int | None:
        """In this row, or in the nearest one in that direction that has any but the cursor's."""
        row = max(0, min(row, len(self.rows) - 1))
        for y in range(row, len(self.rows) if step > 0 else -1, 1 if step > 0 else -1):
            if spots := [each for each in self._spots_in(y) if each[0] != self.cursor]:
                return min(spots, key=lambda each: abs(each[1] - column))[0]
        return None
