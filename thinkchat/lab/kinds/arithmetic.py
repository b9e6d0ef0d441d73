"""The calculations that a text spells out, in signs, words or LaTeX, so that they can be redone."""

import contextlib
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from fractions import Fraction
from itertools import pairwise

from thinkchat.judge.values import decimal, without_labels

_NUMERAL = re.compile(
    r"(?<![\d_])(?<!\d\.)(?:(?:\d{1,3}(?:(?:[, ]|\{,\})\d{3}){1,6}(?!\d)|\d{1,20})(?:\.\d{1,20})?"
    r"|(?<![\w.])\.\d{1,20})(?P<percent>(?= ?\\?%| percent))?"
)
_SIGNS = {
    "+": r"\+|\bplus\b",
    "-": r"(?<![^\W\d])[-−–](?![^\W\d])|\bminus\b",
    "*": r"(?<!\*)\*(?!\*)|[×·]|\\times|\\cdot|(?<![^\W\d])[xX](?= ?[$(]*\.?\d)|\btimes\b"
    r"|\bmultiplied by\b|(?<=[\d%)}] )of\b",
    "/": r"/(?! ?[^\W\d])|÷|\\div|\bdivided by\b|(?<=\})(?=\{)",
    "(": r"[({]",
    ")": r"[)}]",
    "half": r"\b[Hh]alf of\b",
    "twice": r"\b[Tt]wice\b",
    ";": r"[=≈\n,;:?!]|\.(?!\d)|\\[\[\]()]|\b(?:is|are|equals?|and|or|so|to|which|gives)\b"
    r"|(?<![^\W\d])(?=(?:[^\W\d]+ ){4})",
}
_TOKEN = re.compile(
    r"(?P<skip>\\text\{[^{}\d]*\}|\\[,;!]|\([^\W\d][^()\d]{2,}\))|"
    + "|".join(f"({pattern})" for pattern in _SIGNS.values())
)
_LONGEST = 60


@dataclass(frozen=True)
class Numeral:
    start: int
    text: str
    percent: bool
    value: Fraction = field(compare=False)

    @property
    def end(self) -> int:
        return self.start + len(self.text)

    def restyled(self, value: Fraction) -> str:
        """Another value, with this one's grouping and at least its decimals."""
        places = len(self.text.partition(".")[2])
        while (value * 10**places).denominator != 1 and places < 6:
            places += 1
        mark = re.search(r"\{,\}|[, ]", self.text)
        return f"{float(value):,.{places}f}".replace(",", mark[0] if mark else "")


_Symbol = str | Numeral


@dataclass(frozen=True)
class Calculation:
    """An expression in a text. `result` is the number after it, if that is its value."""

    tokens: tuple[_Symbol, ...]
    value: Fraction
    result: Numeral | None
    percent_scale: Fraction

    @property
    def operands(self) -> list[Numeral]:
        return [token for token in self.tokens if isinstance(token, Numeral)]

    @property
    def start(self) -> int:
        return self.operands[0].start

    @property
    def end(self) -> int:
        return self.operands[-1].end

    def redone(self, values: Sequence[Fraction]) -> Fraction | None:
        return _evaluate(self.tokens, values, self.percent_scale)

    def repeats(self, other: "Calculation") -> bool:
        return self.value == other.value and self._inputs() == other._inputs()

    def _inputs(self) -> list[Fraction]:
        written = [operand.value / (100 if operand.percent else 1) for operand in self.operands]
        return sorted(
            written + [Fraction(2) for token in self.tokens if token in ("half", "twice")]
        )


def numerals(text: str) -> list[Numeral]:
    found = _NUMERAL.finditer(without_labels(text))
    return [Numeral(m.start(), m[0], m["percent"] is not None, decimal(m[0])) for m in found]


def calculations(text: str) -> list[Calculation]:
    every, found = numerals(text), []
    following = dict(pairwise(every))
    for run in _runs(text, every):
        operands = [token for token in run if isinstance(token, Numeral)]
        values, after = [operand.value for operand in operands], following.get(operands[-1])
        # "20% of 50" is 10, but "100% - 80%" is 20.
        readings = [
            (scale, value)
            for scale in (Fraction(1, 100), Fraction(1))
            if (value := _evaluate(run, values, scale)) is not None
        ]
        stated = [reading for reading in readings if after and reading[1] == after.value]
        for scale, value in (stated or readings)[:1]:
            found.append(Calculation(run, value, after if stated else None, scale))
    return found


def _tokens(text: str, every: list[Numeral]) -> Iterator[_Symbol]:
    """A few other words are taken for units, and left out: "65 books * $20/book"."""
    masked = list(text)
    for numeral in every:
        masked[numeral.start : numeral.end] = "0" * len(numeral.text)
    names = list(_SIGNS)
    signs = [
        (match.start(), names[(match.lastindex or 0) - 2])
        for match in _TOKEN.finditer("".join(masked))
        if not match["skip"]
    ]
    placed: list[tuple[int, _Symbol]] = [*signs, *((numeral.start, numeral) for numeral in every)]
    return (token for _, token in sorted(placed, key=lambda pair: pair[0]))


def _runs(text: str, every: list[Numeral]) -> Iterator[tuple[_Symbol, ...]]:
    """Each longest row of tokens that could be an expression."""
    run: list[_Symbol] = []
    for token in [*_tokens(text, every), ";"]:
        opens = isinstance(token, Numeral) or token in ("half", "twice")
        if token == ";" or (opens and run and (isinstance(run[-1], Numeral) or run[-1] == ")")):
            yield from _trimmed(run) if len(run) <= _LONGEST else ()
            run = []
        if token != ";":
            run.append(token)


def _trimmed(run: list[_Symbol]) -> Iterator[tuple[_Symbol, ...]]:
    while run and (
        run[0] in ("+", "-", "*", "/", ")") or (run[0] == "(" and run.count("(") > run.count(")"))
    ):
        run = run[1:]
    while run and not isinstance(run[-1], Numeral):
        if run[-1] == ")" and run.count(")") <= run.count("("):
            break
        run = run[:-1]
    calculates = any(token in ("+", "-", "*", "/", "half", "twice") for token in run)
    if calculates and any(isinstance(token, Numeral) for token in run):
        yield tuple(run)


def _evaluate(
    tokens: Sequence[_Symbol], values: Sequence[Fraction], percent_scale: Fraction
) -> Fraction | None:
    """The tokens' value with `values` for their numerals, or None if they are no expression."""
    supply = iter(values)
    rest: list[str | Fraction] = [
        token if isinstance(token, str) else next(supply) * (percent_scale if token.percent else 1)
        for token in tokens
    ][::-1]

    def factor() -> Fraction:
        token = rest.pop()
        if isinstance(token, Fraction):
            return token
        if token in ("half", "twice"):
            return factor() * (2 if token == "twice" else Fraction(1, 2))
        if token == "(":
            inner = total()
            if rest.pop() == ")":
                return inner
        raise ValueError(token)

    def product() -> Fraction:
        value = factor()
        while rest and rest[-1] in ("*", "/", "("):
            divides = rest[-1] != "(" and rest.pop() == "/"
            value = value / factor() if divides else value * factor()
        return value

    def total() -> Fraction:
        value = product()
        while rest and rest[-1] in ("+", "-"):
            value = value + product() if rest.pop() == "+" else value - product()
        return value

    with contextlib.suppress(IndexError, ValueError, ZeroDivisionError):
        value = total()
        return None if rest else value
    return None
