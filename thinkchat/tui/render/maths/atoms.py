"""The parts of a formula, set on one line or, for a matrix, on several.

Brackets are added wherever a fraction, a root or a power would merge with its neighbours.
"""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from itertools import accumulate
from typing import NamedTuple

from rich.cells import cell_len

_SUPERSCRIPTS = dict(
    zip(
        "0123456789+−=()abcdefghijklmnoprstuvwxyzT⊤",
        "⁰¹²³⁴⁵⁶⁷⁸⁹⁺⁻⁼⁽⁾ᵃᵇᶜᵈᵉᶠᵍʰⁱʲᵏˡᵐⁿᵒᵖʳˢᵗᵘᵛʷˣʸᶻᵀᵀ",
        strict=True,
    )
)
_SUBSCRIPTS = dict(
    zip("0123456789+−=()aehijklmnoprstuvx", "₀₁₂₃₄₅₆₇₈₉₊₋₌₍₎ₐₑₕᵢⱼₖₗₘₙₒₚᵣₛₜᵤᵥₓ", strict=True)
)


class NoUnicodeForm(Exception):
    """The formula has no safe form in Unicode, so its source is shown."""


class Glyph(NamedTuple):
    """A character, and the offset in the LaTeX that it came from."""

    char: str
    origin: int
    boxed: bool = False


Row = list[Glyph]


class AtomKind(Enum):
    VALUE = auto()
    TEXT = auto()
    FRACTION = auto()
    ROOT = auto()  # Of a bare number or letter, so nothing shows where it ends.
    CLOSED_ROOT = auto()
    COMPOUND = auto()  # Held together by its box or its layout alone.
    FUNCTION = auto()
    LARGE = auto()
    OPERATOR = auto()
    SLASH = auto()
    RELATION = auto()
    OPEN = auto()
    CLOSE = auto()
    PUNCTUATION = auto()
    SPACE = auto()
    NEXT_CELL = auto()
    NEXT_ROW = auto()
    RULE = auto()


BREAKS = {AtomKind.NEXT_CELL, AtomKind.NEXT_ROW}
_ROOTS = {AtomKind.ROOT, AtomKind.CLOSED_ROOT}
_LOOSE = _ROOTS | {AtomKind.FRACTION, AtomKind.COMPOUND}  # These can merge with a neighbour.
_FACTORS = _LOOSE | {AtomKind.VALUE, AtomKind.TEXT}
_AWAITS_FACTOR = {AtomKind.OPERATOR, AtomKind.RELATION, AtomKind.SLASH, AtomKind.OPEN}
_STARTS_FACTOR = _FACTORS | {AtomKind.OPEN, AtomKind.FUNCTION, AtomKind.LARGE}
_ENDS_FACTOR = _FACTORS | {AtomKind.CLOSE}
_KINDS = {
    **dict.fromkeys("=<>≤≥⩽⩾≠≈≡∼≃≅∝≪≫∈∉∋⊂⊃⊆⊇→←↔⇒⇐⇔⟶⟵⟹⟺↦⇌∣∤∥⊥∴∵", AtomKind.RELATION),
    **dict.fromkeys("+−±∓×÷·⋅*∗∘∪∩∖∧∨⊕⊗", AtomKind.OPERATOR),
    **dict.fromkeys("∑∏∫∬∭∮⋃⋂", AtomKind.LARGE),
    **dict.fromkeys("([{⟨⌊⌈", AtomKind.OPEN),
    **dict.fromkeys(")]}⟩⌋⌉", AtomKind.CLOSE),
    **dict.fromkeys(",;:.|‖", AtomKind.PUNCTUATION),
    "/": AtomKind.SLASH,
}


@dataclass
class Atom:
    kind: AtomKind
    glyphs: Row
    spaced: bool = False  # The source has a space before it.
    suffixes: str = ""  # Which of ^, _ and ! it carries.
    tall: list[Row] = field(default_factory=list)  # Its form on several rows, if it has one.

    @property
    def text(self) -> str:
        return spelled(self.glyphs)


def spelled(row: Iterable[Glyph]) -> str:
    return "".join(glyph.char for glyph in row)


def glyphs(text: str, origin: int) -> Row:
    return [Glyph(char, origin) for char in text]


def symbol(char: str, origin: int) -> Atom:
    return Atom(_KINDS.get(char, AtomKind.VALUE), glyphs(char, origin))


def with_side(atom: Atom, line: Sequence[Atom]) -> Atom:
    """A bar opens or closes an absolute value, as far as what precedes it tells."""
    if atom.text not in ("|", "‖"):
        return atom
    if not line or line[-1].kind in _AWAITS_FACTOR:
        return replace(atom, kind=AtomKind.OPEN)
    bars = [other.kind for other in line if other.text[:1] == atom.text]
    closes = bars.count(AtomKind.OPEN) > bars.count(AtomKind.CLOSE)
    return replace(atom, kind=AtomKind.CLOSE) if closes else atom


def bracketed(row: Row) -> Row:
    if not row:
        raise NoUnicodeForm
    return [row[0]._replace(char="("), *row, row[-1]._replace(char=")")]


def flat(atoms: Sequence[Atom]) -> Row:
    return [glyph for atom in arranged(atoms) for glyph in atom.glyphs]


def arranged(atoms: Sequence[Atom]) -> list[Atom]:
    """With the spaces between them, and brackets round any that would merge with a neighbour."""
    if any(atom.kind in (AtomKind.NEXT_CELL, AtomKind.NEXT_ROW, AtomKind.RULE) for atom in atoms):
        raise NoUnicodeForm
    solid = [atom for atom in atoms if atom.kind is not AtomKind.SPACE]
    neighbours = zip([None, *solid], [*solid[1:], None], strict=False)
    result: list[Atom] = []
    infix = False
    for atom in atoms:
        before, after = (None, None) if atom.kind is AtomKind.SPACE else next(neighbours)
        if _needs_brackets(before, atom, after):
            atom = replace(atom, kind=AtomKind.VALUE, glyphs=bracketed(atom.glyphs))
        follows_infix, infix = infix, _is_infix(before, atom)
        if result and atom.glyphs and _needs_space(result[-1], atom, infix or follows_infix):
            result.append(Atom(AtomKind.SPACE, glyphs(" ", atom.glyphs[0].origin)))
        result.append(atom)
    return result


def _role(atom: Atom | None) -> AtomKind | None:
    """A bar whose side is not known may belong to a factor on either side of it."""
    if atom and atom.kind is AtomKind.PUNCTUATION and atom.text[0] in "|‖":
        return AtomKind.VALUE
    return atom.kind if atom else None


def _is_infix(before: Atom | None, atom: Atom) -> bool:
    if atom.kind is not AtomKind.OPERATOR:
        return atom.kind is AtomKind.RELATION
    signed = atom.text in "+−±∓"
    return not signed or _role(before) in _ENDS_FACTOR


def _needs_space(before: Atom, atom: Atom, infix: bool) -> bool:
    left, right = before.text, atom.text
    spaced = left[-1:] == " " or right[0] == " "
    if spaced or before.kind is AtomKind.OPEN or atom.kind is AtomKind.CLOSE:
        return False
    if infix or atom.spaced or before.kind is AtomKind.LARGE:
        return True
    if atom.kind in (AtomKind.FUNCTION, AtomKind.LARGE):
        return before.kind in _ENDS_FACTOR or before.kind is AtomKind.FUNCTION
    if before.kind is AtomKind.FUNCTION:
        return right[0] != "("
    return atom.kind in _STARTS_FACTOR and "_" in left[-3:]


def _needs_brackets(before: Atom | None, atom: Atom, after: Atom | None) -> bool:
    if atom.kind not in _LOOSE:
        return False
    # A word that a space sets apart is a unit or a remark.
    left = _role(before) if before and not before.text.endswith(" ") else None
    right = _role(after) if after and not after.text.startswith(" ") else None
    follows_factor = left in _ENDS_FACTOR or left is AtomKind.FUNCTION
    if atom.kind in _ROOTS:
        # The index in 2ⁿ√x would be read as a power.
        indexed = atom.text[0] not in "√∛∜" and follows_factor
        runs_on = right in _STARTS_FACTOR or right is AtomKind.SLASH
        return indexed or (atom.kind is AtomKind.ROOT and runs_on)
    if atom.kind is AtomKind.COMPOUND and AtomKind.OPERATOR in (left, right):
        return True
    divided = any(other and other.text in ("/", "÷", ":", "mod", "**") for other in (before, after))
    return follows_factor or divided or right in _STARTS_FACTOR


def _outermost(atoms: Sequence[Atom]) -> list[Atom]:
    """Each bracketed part is stood for by its closing bracket."""
    found, depth = [], 0
    for atom in atoms:
        depth += (atom.kind is AtomKind.OPEN) - (atom.kind is AtomKind.CLOSE)
        if depth < 0:
            return list(atoms)
        if not depth:
            found.append(atom)
    return list(atoms) if depth else found


def _is_whole(atom: Atom) -> bool:
    if atom.kind is AtomKind.TEXT:
        return bool(re.fullmatch(r"\w+", atom.text))
    return atom.kind in (AtomKind.VALUE, AtomKind.CLOSE, AtomKind.ROOT, AtomKind.CLOSED_ROOT)


def fraction(above: list[Atom], below: list[Atom], origin: int) -> Atom:
    top, bottom = flat(above), flat(below)
    if not (top and bottom):
        raise NoUnicodeForm
    if not all(map(_is_whole, _outermost(above))) or above[-1].kind is AtomKind.ROOT:
        top = bracketed(top)
    divisors = _outermost(below)
    derivative = top[0].char in "d∂" and len(below) == 2 and below[0].text == top[0].char
    if not ((len(divisors) == 1 or derivative) and all(map(_is_whole, divisors))):
        bottom = bracketed(bottom)
    return Atom(AtomKind.FRACTION, [*top, Glyph("/", origin), *bottom])


def mixed_number(whole: Atom, part: Atom) -> Atom | None:
    """A whole number before a proper fraction is added to it, where 2(1/2) would multiply."""
    terms = re.fullmatch(r"([0-9]{1,9})/([0-9]{1,9})", part.text)
    if not (terms and whole.text.isdecimal() and int(terms[1]) < int(terms[2])):
        return None
    row = [*whole.glyphs, part.glyphs[0]._replace(char=" "), *part.glyphs]
    return Atom(AtomKind.COMPOUND, row, whole.spaced)


def root(index: list[Atom], radicand: list[Atom], origin: int) -> Atom:
    degree = flat(index)
    sign = {"": "√", "2": "√", "3": "∛", "4": "∜"}.get(spelled(degree))
    raised = [] if sign else _shifted(degree, _SUPERSCRIPTS)
    if raised is None:
        raise NoUnicodeForm
    bare = len(radicand) == 1 and radicand[0].kind is AtomKind.VALUE and not radicand[0].suffixes
    inside = flat(radicand) if bare else bracketed(flat(radicand))
    kind = AtomKind.ROOT if bare else AtomKind.CLOSED_ROOT
    return Atom(kind, [*raised, Glyph(sign or "√", origin), *inside])


def _shifted(row: Row, table: dict[str, str]) -> Row | None:
    solid = [glyph for glyph in row if glyph.char != " "]
    if re.search(r"\w +\w", spelled(row)) or not all(glyph.char in table for glyph in solid):
        return None
    return [glyph._replace(char=table[glyph.char]) for glyph in solid]


def as_base(atoms: list[Atom]) -> Atom:
    """A group as the one thing that a power or an index is attached to."""
    if not atoms:
        return Atom(AtomKind.VALUE, [])
    if len(atoms) == 1 and not atoms[0].suffixes:
        return atoms[0]
    return Atom(AtomKind.VALUE, bracketed(flat(atoms)), atoms[0].spaced)


def with_suffix(base: Atom, mark: str, row: Row) -> Atom:
    if base.kind in _LOOSE:
        base = Atom(AtomKind.VALUE, bracketed(base.glyphs), base.spaced)
    return Atom(base.kind, base.glyphs + row, base.spaced, base.suffixes + mark)


def with_script(base: Atom, mark: Glyph, script: list[Atom]) -> Atom:
    row = flat(script)
    if not row or mark.char in base.suffixes or base.kind in BREAKS:
        raise NoUnicodeForm
    if mark.char == "^" and not spelled(row).strip("∘′†"):
        marks = [glyph._replace(char=glyph.char.replace("∘", "°")) for glyph in row]
        return with_suffix(base, "^", marks)
    shifted = _shifted(row, _SUPERSCRIPTS if mark.char == "^" else _SUBSCRIPTS)
    bare = len(row) == 1 and (mark.char == "_" or base.kind is AtomKind.LARGE)
    return with_suffix(base, mark.char, shifted or [mark, *(row if bare else bracketed(row))])


class Brackets(NamedTuple):
    """How a grid is set. A side has its character for one row, the top, the middle and the end."""

    columns: str  # l, c or r for each, repeated as needed; | is a line between two.
    left: str = ""
    right: str = ""
    gap: str = "  "
    flat_cell_gap: str = ", "
    flat_row_gap: str = "; "


ALIGNED = Brackets("rl", gap=" ", flat_cell_gap=" ", flat_row_gap="\n")
LINES = ALIGNED._replace(columns="l")
SHAPES = {
    **dict.fromkeys(["aligned", "align", "split", "eqnarray"], ALIGNED),
    **dict.fromkeys(["gather", "gathered", "equation", "multline"], LINES),
    **dict.fromkeys(["cases", "dcases"], Brackets("l", "{⎧⎨⎩", flat_cell_gap=" ")),
    **dict.fromkeys(["matrix", "smallmatrix", "array"], Brackets("r")),
    "pmatrix": Brackets("r", "(⎛⎜⎝", ")⎞⎟⎠"),
    "bmatrix": Brackets("r", "[⎡⎢⎣", "]⎤⎥⎦"),
    "vmatrix": Brackets("r", "|│││", "|│││"),
    "Vmatrix": Brackets("r", "‖‖‖‖", "‖‖‖‖"),
}
_SIDES = {
    side[0]: side for shape in SHAPES.values() for side in (shape.left, shape.right) if side
} | {"}": "}⎫⎬⎭"}
_Cell = list[Atom]


def width_of(rows: list[Row]) -> int:
    return max((cell_len(spelled(row)) for row in rows), default=0)


def tall_rows(atoms: list[Atom]) -> list[Row]:
    """A line whose matrices take several rows."""
    if not any(atom.tall for atom in atoms):
        return [flat(atoms)]
    line = arranged(atoms)
    blocks = [atom.tall or [atom.glyphs] for atom in line]
    for at, atom in enumerate(line):
        # A bracket beside a grid grows to its height.
        inward = {AtomKind.OPEN: at + 1, AtomKind.CLOSE: at - 1}.get(atom.kind, -1)
        if atom.text in _SIDES and 0 <= inward < len(line) and line[inward].tall:
            blocks[at] = _side(_SIDES[atom.text], len(line[inward].tall), atom.glyphs[0].origin)
    return _beside(blocks)


def _padded(row: Row, width: int, align: str = "l") -> Row:
    room = width - width_of([row])
    before = {"r": room, "c": room // 2}.get(align, 0)
    # Padding comes from nowhere in the source, so no tint covers it.
    return glyphs(" " * before, -1) + row + glyphs(" " * (room - before), -1)


def _beside(blocks: list[list[Row]]) -> list[Row]:
    rows: list[Row] = [[] for _ in range(max(map(len, blocks)))]
    for block in blocks:
        top, width = (len(rows) - len(block)) // 2, width_of(block)
        for index, row in enumerate(rows):
            row += _padded(block[index - top] if 0 <= index - top < len(block) else [], width)
    return rows


def _split(atoms: list[Atom]) -> list[list[_Cell]]:
    """Rows of cells. A row with no cells is a horizontal rule."""
    rows: list[list[_Cell]] = [[[]]]
    for atom in atoms:
        if atom.kind is AtomKind.NEXT_ROW:
            rows.append([[]])
        elif atom.kind is AtomKind.NEXT_CELL:
            rows[-1].append([])
        elif atom.kind is AtomKind.RULE:
            rows.insert(-1, [])
        else:
            rows[-1][-1].append(atom)
    return [row for row in rows if not row or any(row)]


def _side(pieces: str, height: int, origin: int) -> list[Row]:
    middle = [pieces[2]] * (height - 2)
    if pieces[0] in "{}":
        middle = [pieces[2] if index == (height - 3) // 2 else "⎪" for index in range(height - 2)]
    return [glyphs(char, origin) for char in (pieces[1], *middle, pieces[3])]


def _stacked(rows: list[list[_Cell]], shape: Brackets, origin: int) -> list[Row]:
    cells = [[tall_rows(cell) for cell in row] for row in rows]
    count = max(map(len, cells), default=0)
    widths = [max(width_of(row[at]) for row in cells if at < len(row)) for at in range(count)]
    aligns = shape.columns.replace("|", "") or "l"
    lined = set(accumulate(map(len, shape.columns.split("|")[:-1])))
    gaps = ["", *(" │ " if at in lined else shape.gap for at in range(1, count))]
    stacked: list[Row] = []
    for row in cells:
        blocks: list[list[Row]] = []
        for at, cell in enumerate(row):
            blocks.append([glyphs(gaps[at], -1)])
            blocks.append([_padded(line, widths[at], aligns[at % len(aligns)]) for line in cell])
        rule = "─" * (sum(widths) + len("".join(gaps)))
        stacked += _beside(blocks) if row else [glyphs(rule, origin)]
    return stacked


def _joined(rows: list[Row], gap: str) -> Row:
    return [glyph for row in rows for glyph in (*glyphs(gap, -1), *row)][len(gap) :]


def grid(atoms: list[Atom], shape: Brackets, start: int, end: int) -> Atom:
    rows = _split(atoms)
    lines = [_joined([flat(cell) for cell in row], shape.flat_cell_gap) for row in rows if row]
    closing = shape.right[:1] or ("}" if shape.left else "")
    line = glyphs(shape.left[:1], start) + _joined(lines, shape.flat_row_gap) + glyphs(closing, end)
    stacked = _stacked(rows, shape, start)
    kind = AtomKind.VALUE if shape.left else AtomKind.COMPOUND
    if len(stacked) < 2:
        return Atom(kind, line)
    blocks = [stacked]
    if shape.left:
        blocks = [_side(shape.left, len(stacked), start), [glyphs(" ", -1)], stacked]
    if shape.right:
        blocks += [[glyphs(" ", -1)], _side(shape.right, len(stacked), end)]
    return Atom(kind, line, tall=_beside(blocks))
