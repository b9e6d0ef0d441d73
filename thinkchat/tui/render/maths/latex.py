"""LaTeX as rows of Unicode. pylatexenc parses it; its own text output would change values."""

import re
import unicodedata
from collections import deque
from collections.abc import Iterator
from dataclasses import replace
from functools import lru_cache
from typing import Any, NamedTuple

from pylatexenc import latexwalker, macrospec
from pylatexenc.latex2text import fmt_math_text_style
from rich.cells import cell_len

from thinkchat.tui.render.maths import atoms
from thinkchat.tui.render.maths.atoms import (
    ACCENTS,
    ALPHABETS,
    DELIMITER_SIZES,
    FUNCTIONS,
    LIMITS,
    SPACES,
    STROKES,
    SYMBOLS,
    UNSEEN,
    Atom,
    AtomKind,
    Glyph,
    NoUnicodeForm,
    Row,
    arranged,
    flat,
    glyphs,
    spelled,
)

Node = Any  # pylatexenc has no type annotations.

_FRACTIONS = {"frac", "dfrac", "tfrac", "cfrac"}
_BINOMIALS = {"binom", "dbinom", "tbinom"}
_TEXTS = {"text", "textbf", "textit", "textrm", "texttt", "textsf", "mbox", "operatorname", "tag"}
_FONTS = {"mathrm", "mathbf", "mathit", "mathsf", "mathtt", "boldsymbol", "bm"}
_ONE_ARGUMENT = {"boxed", "pmod", *_TEXTS, *_FONTS}.union(ACCENTS, STROKES, ALPHABETS)
_CONTEXT = macrospec.LatexContextDb()


class Brackets(NamedTuple):
    """A side is its character for one row, then those for the top, the middle and the bottom."""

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
Cell = list[Atom]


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


def _split(atoms: list[Atom]) -> list[list[Cell]]:
    """Rows of cells. A row with no cells is a horizontal rule."""
    rows: list[list[Cell]] = [[[]]]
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


def _stacked(rows: list[list[Cell]], shape: Brackets, origin: int) -> list[Row]:
    cells = [[tall_rows(cell) for cell in row] for row in rows]
    count = max(map(len, cells), default=0)
    widths = [max(width_of(row[at]) for row in cells if at < len(row)) for at in range(count)]
    aligns = shape.columns.replace("|", "") or "l"
    lined = {len(shape.columns[:at].replace("|", "")) for at in _bars(shape.columns)}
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


def _bars(columns: str) -> list[int]:
    return [at for at, char in enumerate(columns) if char == "|"]


def _joined(rows: list[Row], gap: str) -> Row:
    return [glyph for row in rows for glyph in (*glyphs(gap, -1), *row)][len(gap) :]


def grid(atoms: list[Atom], shape: Brackets, start: int, end: int) -> Atom:
    rows = _split(atoms)
    lines = [_joined([flat(cell) for cell in row], shape.flat_cell_gap) for row in rows if row]
    closing = shape.right[:1] or ("}" if shape.left else "")
    line = glyphs(shape.left[:1], start) + _joined(lines, shape.flat_row_gap) + glyphs(closing, end)
    stacked = _stacked(rows, shape, start)
    if len(stacked) < 2:
        return Atom(AtomKind.VALUE if shape.left else AtomKind.COMPOUND, line)
    blocks = [stacked]
    if shape.left:
        blocks = [_side(shape.left, len(stacked), start), [glyphs(" ", -1)], stacked]
    if shape.right:
        blocks += [[glyphs(" ", -1)], _side(shape.right, len(stacked), end)]
    return Atom(AtomKind.VALUE if shape.left else AtomKind.COMPOUND, line, tall=_beside(blocks))


_CONTEXT.add_context_category(
    "maths",
    macros=[
        *(macrospec.MacroSpec(name, "{") for name in _ONE_ARGUMENT),
        *(macrospec.MacroSpec(name, "{{") for name in _FRACTIONS | _BINOMIALS),
        macrospec.MacroSpec("sqrt", "[{"),
    ],
    environments=[macrospec.EnvironmentSpec("array", "{")],
)
_CONTEXT.set_unknown_macro_spec(macrospec.MacroSpec(""))
_CONTEXT.set_unknown_environment_spec(macrospec.EnvironmentSpec(""))
# A model's % is a percentage and its $ a price: the parser must not see a comment or a mode.
_HIDDEN, _REVEALED = str.maketrans("%$", "\x01\x02"), str.maketrans("\x01\x02", "%$")
_ROW_SPACING = re.compile(r"(?<=\\\\)\[[\d.]+(?:pt|em|ex|mm|cm)\]")
_TOKEN = re.compile(r"[0-9]+(?:\.[0-9]+)?|[<>=!:]=|[-=]>|<<|>>|\*\*|\s+|.")


class Converted(NamedTuple):
    flat: Row
    tall: list[Row]


@lru_cache(maxsize=1024)  # A growing block is drawn again for each chunk.
def convert(latex: str) -> Converted | None:
    """None if any part cannot be shown faithfully."""
    hidden = _ROW_SPACING.sub(lambda found: " " * len(found[0]), latex.translate(_HIDDEN))
    try:
        nodes, _, _ = latexwalker.LatexWalker(
            hidden, _CONTEXT, tolerant_parsing=False
        ).get_latex_nodes()
        line = _sequence(nodes)
        if any(atom.kind in (AtomKind.NEXT_CELL, AtomKind.NEXT_ROW) for atom in line):
            aligned = any(atom.kind is AtomKind.NEXT_CELL for atom in line)
            line = [grid(line, ALIGNED if aligned else LINES, 0, len(latex))]
        flat = atoms.flat(line)
        if not atoms.spelled(flat).strip():
            return None
        return Converted(flat, tall_rows(line) if any(atom.tall for atom in line) else [flat])
    except (latexwalker.LatexWalkerError, NoUnicodeForm, RecursionError):
        return None


class _Token(NamedTuple):
    text: str
    origin: int

    @property
    def glyphs(self) -> Row:
        return [Glyph(char, at) for at, char in enumerate(self.text, self.origin)]


def _items(nodes: list[Node]) -> Iterator[Node]:
    """The parser leaves characters in runs; here they become numbers, signs and letters."""
    for node in nodes:
        if isinstance(node, latexwalker.LatexCharsNode):
            for found in _TOKEN.finditer(node.chars.translate(_REVEALED)):
                yield _Token(found[0], node.pos + found.start())
        else:
            yield node


def _is_blank(item: Node) -> bool:
    return isinstance(item, _Token) and item.text.isspace()


def _next_solid(pending: deque[Node]) -> Node:
    return next((item for item in pending if not _is_blank(item)), None)


def _is_token(item: Node, *texts: str) -> bool:
    return isinstance(item, _Token) and item.text in texts


def _sequence(nodes: list[Node]) -> list[Atom]:
    pending, spaced = deque(_items(nodes)), False
    line: list[Atom] = []
    while pending:
        item = pending.popleft()
        if _is_blank(item):
            spaced = True
            continue
        if _is_token(item, "^", "_"):
            base = line.pop() if line else atoms.as_base([])
            line.append(atoms.with_script(base, item.glyphs[0], _script(pending)))
        elif _is_token(item, "!", "'") and line and not spaced:
            line.append(atoms.with_suffix(line.pop(), "!", item.glyphs))
        elif getattr(item, "macroname", "") in DELIMITER_SIZES:
            if pending and _is_token(pending[0], "."):
                pending.popleft()
        else:
            _extend(line, _atoms(item), spaced, _is_token(_next_solid(pending), "^", "_"))
        spaced = False
    return line


def _extend(line: list[Atom], added: list[Atom], spaced: bool, scripted: bool) -> None:
    if len(added) == 1:
        added = [atoms.with_side(added[0], line)]
    if scripted:
        added = [atoms.as_base(added)]
    if not added:
        return
    mixed = line and not scripted and added[0].kind is AtomKind.FRACTION
    if mixed and (number := atoms.mixed_number(line[-1], added[0])):
        line[-1:] = number, *added[1:]
    else:
        line += replace(added[0], spaced=spaced), *added[1:]


def _script(pending: deque[Node]) -> list[Atom]:
    while pending and _is_blank(pending[0]):
        pending.popleft()
    if not pending:
        raise NoUnicodeForm
    item = pending.popleft()
    # TeX raises one character of 2^10 or x^-1, and the writer probably meant more.
    if isinstance(item, _Token):
        lone_sign = item.text in "+-*" and not (pending and not _is_blank(pending[0]))
        if not (lone_sign or (len(item.text) == 1 and item.text.isalnum())):
            raise NoUnicodeForm
    return _atoms(item)


def _atoms(item: Node) -> list[Atom]:
    if isinstance(item, _Token):
        return [_token(item)]
    if isinstance(item, latexwalker.LatexCharsNode):
        return _sequence([item])
    if isinstance(item, latexwalker.LatexGroupNode):
        return _sequence(item.nodelist)
    if isinstance(item, latexwalker.LatexMacroNode):
        name = item.macroname.translate(_REVEALED)
        arguments = item.nodeargd.argnlist if item.nodeargd else []
        return _command(name, arguments, item.pos) if arguments else _bare_command(name, item.pos)
    if isinstance(item, latexwalker.LatexEnvironmentNode):
        return [_environment(item)]
    raise NoUnicodeForm


def _token(token: _Token) -> Atom:
    if token.text == "&":
        return Atom(AtomKind.NEXT_CELL, [])
    if token.text == "~":
        return Atom(AtomKind.SPACE, glyphs(" ", token.origin))
    if len(token.text) == 1:
        return atoms.symbol(token.text.replace("-", "−"), token.origin)
    return Atom(AtomKind.VALUE if token.text[0].isdigit() else AtomKind.PUNCTUATION, token.glyphs)


def _bare_command(name: str, origin: int) -> list[Atom]:
    if name in UNSEEN:
        return []
    if name in ("\\", "hline"):
        return [Atom(AtomKind.RULE if name == "hline" else AtomKind.NEXT_ROW, [])]
    if name in SPACES:
        return [Atom(AtomKind.SPACE, glyphs(SPACES[name], origin))]
    if name in FUNCTIONS or name in LIMITS:
        return [
            Atom(AtomKind.LARGE if name[:3] == "lim" else AtomKind.FUNCTION, glyphs(name, origin))
        ]
    if name in ("mod", "bmod"):
        return [Atom(AtomKind.OPERATOR, glyphs("mod", origin))]
    # Commands of one letter make foreign letters in text; here they are more likely a pattern's.
    if name in SYMBOLS and not (len(name) == 1 and name.isalpha()):
        return [atoms.symbol(SYMBOLS[name], origin)]
    raise NoUnicodeForm


def _command(name: str, arguments: list[Node], origin: int) -> list[Atom]:
    if name in _TEXTS:
        row = _words(arguments[0])
        if not atoms.spelled(row).strip():
            return [Atom(AtomKind.SPACE, row)]
        if name == "tag":
            row = glyphs("    ", -1) + atoms.bracketed(row)
        return [Atom(AtomKind.FUNCTION if name == "operatorname" else AtomKind.TEXT, row)]
    first, *others = (_atoms(node) if node else [] for node in arguments)
    if name in _FRACTIONS:
        return [atoms.fraction(first, others[0], origin)]
    if name == "sqrt":
        return [atoms.root(first, others[0], origin)]
    if name == "boxed":
        return _boxed(first)
    if name in _FONTS:
        word = len(first) > 1 and all(atom.text.isalpha() and not atom.suffixes for atom in first)
        return [Atom(AtomKind.TEXT, atoms.flat(first))] if word and name == "mathrm" else first
    row = atoms.flat(first)
    if name in _BINOMIALS:
        pair = row + glyphs(", ", origin) + atoms.flat(others[0])
        return [Atom(AtomKind.VALUE, glyphs("C", origin) + atoms.bracketed(pair))]
    if name == "pmod":
        return [
            Atom(AtomKind.TEXT, glyphs(" ", origin) + atoms.bracketed(glyphs("mod ", origin) + row))
        ]
    return [_decorated(name, first, row, origin)]


def _decorated(name: str, inside: list[Atom], row: Row, origin: int) -> Atom:
    if name in ALPHABETS:
        style = ALPHABETS[name]
        row = [glyph._replace(char=fmt_math_text_style(glyph.char, style)) for glyph in row]
    elif name in ACCENTS and len(row) != 1:
        arrow = ACCENTS[name] == ACCENTS["vec"]
        label = "vec" if arrow else name.removeprefix("wide")
        return Atom(AtomKind.VALUE, glyphs(label, origin) + atoms.bracketed(row))
    else:
        mark = ACCENTS.get(name) or STROKES[name]
        row = [
            glyph._replace(char=char)
            for glyph in row
            for char in unicodedata.normalize("NFC", glyph.char + mark)
        ]
    if len(inside) == 1:
        return replace(inside[0], glyphs=row, tall=[])
    return Atom(
        AtomKind.VALUE if all(atom.text.isalnum() for atom in inside) else AtomKind.COMPOUND, row
    )


def _boxed(inside: list[Atom]) -> list[Atom]:
    def marked(row: Row) -> Row:
        return [glyph._replace(boxed=True) for glyph in row]

    if not inside:
        raise NoUnicodeForm
    rows = tall_rows(inside)
    tall = [marked(row) for row in rows] if len(rows) > 1 else []
    whole = inside[0] if len(inside) == 1 else Atom(AtomKind.COMPOUND, [])
    return [replace(whole, glyphs=marked(atoms.flat(inside)), tall=tall)]


def _words(node: Node) -> Row:
    if isinstance(node, latexwalker.LatexCharsNode):
        text = re.sub(r"\s", " ", node.chars.translate(_REVEALED))
        return _Token(text, node.pos).glyphs
    if isinstance(node, latexwalker.LatexGroupNode):
        return [glyph for child in node.nodelist for glyph in _words(child)]
    return atoms.flat(_atoms(node))


def _environment(node: Node) -> Atom:
    name = node.environmentname.removesuffix("*")
    if name not in SHAPES:
        raise NoUnicodeForm
    shape = SHAPES[name]
    if name == "array":
        arguments = node.nodeargd.argnlist
        columns = atoms.spelled(_words(arguments[0])).replace(" ", "") if arguments else ""
        if not re.fullmatch("[lcr|]+", columns):
            raise NoUnicodeForm
        shape = shape._replace(columns=columns)
    return grid(_sequence(node.nodelist), shape, node.pos, node.pos + node.len - 1)
