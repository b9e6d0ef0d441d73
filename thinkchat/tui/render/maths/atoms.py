"""The parts of a formula, and the spaces and brackets that they need when set on one line."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from typing import NamedTuple

from pylatexenc.latex2text import get_default_latex_context_db

# The library also has commands that it drops or abridges; only its single characters are safe.
SYMBOLS: dict[str, str] = {
    spec.macroname: spec.simplify_repl
    for spec in get_default_latex_context_db().iter_macro_specs()
    if isinstance(spec.simplify_repl, str) and len(spec.simplify_repl.strip()) == 1
} | {
    "%": "%",
    "|": "‖",
    "Box": "□",
    "Im": "ℑ",
    "Leftrightarrow": "⇔",
    "Longleftrightarrow": "⇔",
    "Longrightarrow": "⇒",
    "Re": "ℜ",
    "Vert": "‖",
    "blacksquare": "■",
    "bot": "⊥",
    "checkmark": "✓",
    "colon": ":",
    "degree": "°",
    "gets": "←",
    "gt": ">",
    "iff": "⇔",
    "impliedby": "⇐",
    "implies": "⇒",
    "lVert": "‖",
    "land": "∧",
    "lnot": "¬",
    "lor": "∨",
    "lt": "<",
    "mid": "∣",
    "ne": "≠",
    "neg": "¬",
    "prime": "′",
    "rVert": "‖",
    "triangle": "△",
}
SPACES = dict.fromkeys([",", ":", ";", " ", "\n", "enspace"], " ") | {"quad": "  ", "qquad": "    "}
FUNCTIONS = {
    *("sin", "cos", "tan", "cot", "sec", "csc", "arcsin", "arccos", "arctan"),
    *("sinh", "cosh", "tanh", "coth", "log", "ln", "lg", "exp", "gcd", "lcm"),
    *("det", "dim", "ker", "deg", "arg", "Pr"),
}
LIMITS = {"lim", "limsup", "liminf", "max", "min", "sup", "inf"}
# These only size or place what follows them.
DELIMITER_SIZES = {"left", "right", "middle"} | {
    size + side for size in ("big", "Big", "bigg", "Bigg") for side in ("", "l", "r", "m")
}
UNSEEN = DELIMITER_SIZES | {
    *("!", "displaystyle", "textstyle", "limits", "nolimits", "nonumber", "notag", "rm", "bf"),
}
ACCENTS = {
    "hat": "\u0302",
    "widehat": "\u0302",
    "tilde": "\u0303",
    "widetilde": "\u0303",
    "bar": "\u0304",
    "dot": "\u0307",
    "ddot": "\u0308",
    "vec": "\u20d7",
    "overrightarrow": "\u20d7",
}
STROKES = {"overline": "\u0305", "underline": "\u0332", "cancel": "\u0336", "not": "\u0338"}
ALPHABETS = {"mathbb": "doublestruck", "mathcal": "script", "mathfrak": "fraktur"}
SUPERSCRIPTS = dict(
    zip(
        "0123456789+−=()abcdefghijklmnoprstuvwxyzT⊤",
        "⁰¹²³⁴⁵⁶⁷⁸⁹⁺⁻⁼⁽⁾ᵃᵇᶜᵈᵉᶠᵍʰⁱʲᵏˡᵐⁿᵒᵖʳˢᵗᵘᵛʷˣʸᶻᵀᵀ",
        strict=True,
    )
)
SUBSCRIPTS = dict(
    zip("0123456789+−=()aehijklmnoprstuvx", "₀₁₂₃₄₅₆₇₈₉₊₋₌₍₎ₐₑₕᵢⱼₖₗₘₙₒₚᵣₛₜᵤᵥₓ", strict=True)
)
RELATIONS = "=<>≤≥⩽⩾≠≈≡∼≃≅∝≪≫∈∉∋⊂⊃⊆⊇→←↔⇒⇐⇔⟶⟵⟹⟺↦⇌∣∤∥⊥∴∵"
OPERATORS = "+−±∓×÷·⋅*∗∘∪∩∖∧∨⊕⊗"
LARGE_OPERATORS = "∑∏∫∬∭∮⋃⋂"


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


_FACTORS = {
    AtomKind.VALUE,
    AtomKind.TEXT,
    AtomKind.FRACTION,
    AtomKind.ROOT,
    AtomKind.CLOSED_ROOT,
    AtomKind.COMPOUND,
}
_STARTS_FACTOR = _FACTORS | {AtomKind.OPEN, AtomKind.FUNCTION, AtomKind.LARGE}
_ENDS_FACTOR = _FACTORS | {AtomKind.CLOSE}
_KINDS = {
    **dict.fromkeys(RELATIONS, AtomKind.RELATION),
    **dict.fromkeys(OPERATORS, AtomKind.OPERATOR),
    **dict.fromkeys(LARGE_OPERATORS, AtomKind.LARGE),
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
    if not line or line[-1].kind in (
        AtomKind.OPERATOR,
        AtomKind.RELATION,
        AtomKind.SLASH,
        AtomKind.OPEN,
    ):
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
    if (
        left[-1:] == " "
        or right[0] == " "
        or before.kind is AtomKind.OPEN
        or atom.kind is AtomKind.CLOSE
    ):
        return False
    if infix or atom.spaced or before.kind is AtomKind.LARGE:
        return True
    if atom.kind in (AtomKind.FUNCTION, AtomKind.LARGE):
        return before.kind in _ENDS_FACTOR or before.kind is AtomKind.FUNCTION
    if before.kind is AtomKind.FUNCTION:
        return right[0] != "("
    return atom.kind in _STARTS_FACTOR and "_" in left[-3:]


def _needs_brackets(before: Atom | None, atom: Atom, after: Atom | None) -> bool:
    if atom.kind not in (AtomKind.FRACTION, AtomKind.COMPOUND, AtomKind.ROOT, AtomKind.CLOSED_ROOT):
        return False
    # A word that a space sets apart is a unit or a remark.
    left = _role(before) if before and not before.text.endswith(" ") else None
    right = _role(after) if after and not after.text.startswith(" ") else None
    follows_factor = left in _ENDS_FACTOR or left is AtomKind.FUNCTION
    if atom.kind in (AtomKind.ROOT, AtomKind.CLOSED_ROOT):
        # The index in 2ⁿ√x would be read as a power.
        indexed = atom.text[0] not in "√∛∜" and follows_factor
        return indexed or (
            atom.kind is AtomKind.ROOT and (right in _STARTS_FACTOR or right is AtomKind.SLASH)
        )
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
    raised = [] if sign else _shifted(degree, SUPERSCRIPTS)
    if raised is None:
        raise NoUnicodeForm
    bare = len(radicand) == 1 and radicand[0].kind is AtomKind.VALUE and not radicand[0].suffixes
    inside = flat(radicand) if bare else bracketed(flat(radicand))
    return Atom(
        AtomKind.ROOT if bare else AtomKind.CLOSED_ROOT,
        [*raised, Glyph(sign or "√", origin), *inside],
    )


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
    if base.kind in (AtomKind.FRACTION, AtomKind.COMPOUND, AtomKind.ROOT, AtomKind.CLOSED_ROOT):
        base = Atom(AtomKind.VALUE, bracketed(base.glyphs), base.spaced)
    return Atom(base.kind, base.glyphs + row, base.spaced, base.suffixes + mark)


def with_script(base: Atom, mark: Glyph, script: list[Atom]) -> Atom:
    row = flat(script)
    if (
        not row
        or mark.char in base.suffixes
        or base.kind in (AtomKind.NEXT_CELL, AtomKind.NEXT_ROW)
    ):
        raise NoUnicodeForm
    if mark.char == "^" and not spelled(row).strip("∘′†"):
        marks = [glyph._replace(char=glyph.char.replace("∘", "°")) for glyph in row]
        return with_suffix(base, "^", marks)
    shifted = _shifted(row, SUPERSCRIPTS if mark.char == "^" else SUBSCRIPTS)
    bare = len(row) == 1 and (mark.char == "_" or base.kind is AtomKind.LARGE)
    return with_suffix(base, mark.char, shifted or [mark, *(row if bare else bracketed(row))])
