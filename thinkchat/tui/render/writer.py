"""Styled text made from pieces of a source, each tinted by the place that it came from."""

from collections.abc import Sequence
from itertools import groupby
from typing import TYPE_CHECKING

from rich.style import Style
from rich.text import Text

from thinkchat.tui.render.maths.finder import Formula, formulas

if TYPE_CHECKING:
    from thinkchat.tui.render.maths.atoms import Row

_DISPLAY_INDENT = 2


class Writer:
    def __init__(self, source: str, tints: Sequence[tuple[int, int, Style]]) -> None:
        self.source, self._tints = source, tints
        self._position = 0

    def locate(self, piece: str) -> int:
        """The offset of a piece that is being drawn. The parser keeps only line numbers."""
        if not self._tints:
            return 0
        found = self.source.find(piece, self._position)
        if found < 0:
            return self._position
        self._position = found + len(piece)
        return found

    def skip_to(self, offset: int) -> None:
        self._position = max(self._position, offset)

    def write(self, text: Text, piece: str, style: Style | None = None) -> None:
        """Add the next piece of the source, of which the parser may have changed the spacing."""
        if not self._tints or self.source.find(piece, self._position) >= 0:
            self._add(text, piece, self.locate(piece), style)
            return
        for blank, chars in groupby(piece, str.isspace):
            part = "".join(chars)
            self._add(text, part, self._position if blank else self.locate(part), style)

    def _add(self, text: Text, piece: str, origin: int, style: Style | None = None) -> None:
        shift, end = len(text) - origin, origin + len(piece)
        text.append(piece, style)
        for low, high, tint in self._tints:
            if low < end and high > origin:
                text.stylize(tint, max(low, origin) + shift, min(high, end) + shift)

    def with_maths(self, width: int) -> Text:
        """The whole source as it is, but for its formulas."""
        text = Text(tab_size=4)
        for formula in formulas(self.source, 0, len(self.source)):
            self._add(text, self.source[self._position : formula.start], self._position)
            self._position = formula.start
            self.formula(text, self.source, formula, width)
            self._position = formula.end
        self._add(text, self.source[self._position :], self._position)
        return text

    def formula(
        self, text: Text, within: str, formula: Formula, width: int, style: Style | None = None
    ) -> None:
        """Add a formula that was found in `within`: the source, or a paragraph of it."""
        written = within[formula.start : formula.end]
        rows = _rows(formula, width - _DISPLAY_INDENT)
        if not rows:
            self.write(text, written, style)
            return
        origins = self._origins(written)[formula.latex_start - formula.start :]
        line = text.plain.rpartition("\n")[2]
        alone = formula.display and not line.strip()
        if len(rows) > 1 and not alone:
            text.append("\n")
            line = ""
        margin = " " * max(len(line), _DISPLAY_INDENT) if alone or len(rows) > 1 else ""
        for index, row in enumerate(rows):
            text.append("\n" + margin if index else margin[len(line) :])
            self._add_glyphs(text, row, origins, style)
        if len(rows) > 1 and within[formula.end :].partition("\n")[0].strip(" .,"):
            text.append("\n")

    def _origins(self, written: str) -> list[int]:
        """The offset of each character. Lines may have lost their indent or quote marks."""
        origins: list[int] = []
        for line in written.split("\n") if self._tints else ():
            bare = line.lstrip()
            start = self.locate(bare)
            origins += [start] * (len(line) - len(bare)) + list(range(start, start + len(bare) + 1))
        return origins

    def _add_glyphs(self, text: Text, row: "Row", origins: list[int], style: Style | None) -> None:
        start = len(text)
        for boxed, run in groupby(row, lambda glyph: glyph.boxed):
            chars = "".join(glyph.char for glyph in run)
            text.append(chars, style)
            if boxed:
                text.stylize("maths.boxed", len(text) - len(chars))
        for low, high, tint in self._tints:
            if low > origins[-1] or high <= origins[0]:
                continue
            for at, glyph in enumerate(row, start):
                if glyph.origin >= 0 and low <= origins[glyph.origin] < high:
                    text.stylize(tint, at, at + 1)


def _rows(formula: Formula, width: int) -> list["Row"]:
    """A formula's rows, or none if it is to be shown as its source."""
    if formula.latex is None:
        return []
    from thinkchat.tui.render.maths import atoms, latex

    converted = latex.convert(formula.latex)
    if not converted:
        return []
    # Wrapping would shuffle the rows of a matrix.
    if formula.display and atoms.width_of(converted.tall) <= width:
        return converted.tall
    lines = groupby(converted.flat, lambda glyph: glyph.char == "\n")
    return [list(line) for is_break, line in lines if not is_break]
