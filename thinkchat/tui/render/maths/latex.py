"""LaTeX as rows of Unicode. pylatexenc parses it; its own text output would change values.

It is loaded when the first formula appears.
"""

import re
import unicodedata
from collections import deque
from collections.abc import Iterator
from dataclasses import replace
from functools import lru_cache
from typing import Any, NamedTuple

from pylatexenc import latexwalker, macrospec
from pylatexenc.latex2text import fmt_math_text_style, get_default_latex_context_db

from thinkchat.tui.render.maths import atoms
from thinkchat.tui.render.maths.atoms import Atom, AtomKind, Glyph, NoUnicodeForm, Row, glyphs

Node = Any  # pylatexenc has no type annotations.

# The library also has commands that it drops or abridges; only its single characters are safe.
_SYMBOLS: dict[str, str] = {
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
_SPACES = dict.fromkeys([",", ":", ";", " ", "\n", "enspace"], " ") | {
    "quad": "  ",
    "qquad": "    ",
}
_FUNCTIONS = {
    *("sin", "cos", "tan", "cot", "sec", "csc", "arcsin", "arccos", "arctan"),
    *("sinh", "cosh", "tanh", "coth", "log", "ln", "lg", "exp", "gcd", "lcm"),
    *("det", "dim", "ker", "deg", "arg", "Pr"),
}
_LIMITS = {"lim", "limsup", "liminf", "max", "min", "sup", "inf"}
# These only size or place what follows them.
_DELIMITER_SIZES = {"left", "right", "middle"} | {
    size + side for size in ("big", "Big", "bigg", "Bigg") for side in ("", "l", "r", "m")
}
_UNSEEN = _DELIMITER_SIZES | {
    *("!", "displaystyle", "textstyle", "limits", "nolimits", "nonumber", "notag", "rm", "bf"),
}
_ACCENTS = {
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
_STROKES = {"overline": "\u0305", "underline": "\u0332", "cancel": "\u0336", "not": "\u0338"}
_ALPHABETS = {"mathbb": "doublestruck", "mathcal": "script", "mathfrak": "fraktur"}
_FRACTIONS = {"frac", "dfrac", "tfrac", "cfrac"}
_BINOMIALS = {"binom", "dbinom", "tbinom"}
_TEXTS = {"text", "textbf", "textit", "textrm", "texttt", "textsf", "mbox", "operatorname", "tag"}
_FONTS = {"mathrm", "mathbf", "mathit", "mathsf", "mathtt", "boldsymbol", "bm"}
_ONE_ARGUMENT = {"boxed", "pmod", *_TEXTS, *_FONTS}.union(_ACCENTS, _STROKES, _ALPHABETS)
_CONTEXT = macrospec.LatexContextDb()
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


class _Converted(NamedTuple):
    flat: Row
    tall: list[Row]


@lru_cache(maxsize=1024)  # A growing block is drawn again for each chunk.
def convert(latex: str) -> _Converted | None:
    """A formula on one row and on several; None if any part cannot be shown faithfully."""
    hidden = _ROW_SPACING.sub(lambda found: " " * len(found[0]), latex.translate(_HIDDEN))
    try:
        walker = latexwalker.LatexWalker(hidden, _CONTEXT, tolerant_parsing=False)
        line = _sequence(walker.get_latex_nodes()[0])
        if any(atom.kind in atoms.BREAKS for atom in line):
            aligned = any(atom.kind is AtomKind.NEXT_CELL for atom in line)
            line = [atoms.grid(line, atoms.ALIGNED if aligned else atoms.LINES, 0, len(latex))]
        flat = atoms.flat(line)
        if not atoms.spelled(flat).strip():
            return None
        return _Converted(
            flat, atoms.tall_rows(line) if any(atom.tall for atom in line) else [flat]
        )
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
        elif getattr(item, "macroname", "") in _DELIMITER_SIZES:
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
    if name in _UNSEEN:
        return []
    if name in ("\\", "hline"):
        return [Atom(AtomKind.RULE if name == "hline" else AtomKind.NEXT_ROW, [])]
    if name in _SPACES:
        return [Atom(AtomKind.SPACE, glyphs(_SPACES[name], origin))]
    if name in _FUNCTIONS or name in _LIMITS:
        kind = AtomKind.LARGE if name[:3] == "lim" else AtomKind.FUNCTION
        return [Atom(kind, glyphs(name, origin))]
    if name in ("mod", "bmod"):
        return [Atom(AtomKind.OPERATOR, glyphs("mod", origin))]
    # Commands of one letter make foreign letters in text; here they are more likely a pattern's.
    if name in _SYMBOLS and not (len(name) == 1 and name.isalpha()):
        return [atoms.symbol(_SYMBOLS[name], origin)]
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
        modulus = atoms.bracketed(glyphs("mod ", origin) + row)
        return [Atom(AtomKind.TEXT, glyphs(" ", origin) + modulus)]
    return [_decorated(name, first, row, origin)]


def _decorated(name: str, inside: list[Atom], row: Row, origin: int) -> Atom:
    if name in _ALPHABETS:
        style = _ALPHABETS[name]
        row = [glyph._replace(char=fmt_math_text_style(glyph.char, style)) for glyph in row]
    elif name in _ACCENTS and len(row) != 1:
        arrow = _ACCENTS[name] == _ACCENTS["vec"]
        label = "vec" if arrow else name.removeprefix("wide")
        return Atom(AtomKind.VALUE, glyphs(label, origin) + atoms.bracketed(row))
    else:
        mark = _ACCENTS.get(name) or _STROKES[name]
        row = [
            glyph._replace(char=char)
            for glyph in row
            for char in unicodedata.normalize("NFC", glyph.char + mark)
        ]
    if len(inside) == 1:
        return replace(inside[0], glyphs=row, tall=[])
    plain = all(atom.text.isalnum() for atom in inside)
    return Atom(AtomKind.VALUE if plain else AtomKind.COMPOUND, row)


def _boxed(inside: list[Atom]) -> list[Atom]:
    def marked(row: Row) -> Row:
        return [glyph._replace(boxed=True) for glyph in row]

    if not inside:
        raise NoUnicodeForm
    rows = atoms.tall_rows(inside)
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
    if name not in atoms.SHAPES:
        raise NoUnicodeForm
    shape = atoms.SHAPES[name]
    if name == "array":
        arguments = node.nodeargd.argnlist
        columns = atoms.spelled(_words(arguments[0])).replace(" ", "") if arguments else ""
        if not re.fullmatch("[lcr|]+", columns):
            raise NoUnicodeForm
        shape = shape._replace(columns=columns)
    return atoms.grid(_sequence(node.nodelist), shape, node.pos, node.pos + node.len - 1)
