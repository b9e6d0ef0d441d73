"""A right thought with one computed value made wrong, and the wrong value carried to its end.

The working is split into sentences, and its calculations are found in signs, words or LaTeX.
"""

import contextlib
import random
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from fractions import Fraction
from itertools import pairwise

from thinkchat.judge.values import WORD, as_number, decimal, spelled, without_labels
from thinkchat.support.records import Record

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
_STEP = re.compile(
    r"(?s)(?:\A\s*)?\S.*?(?:(?<!\.\.)(?<!\bM[rs])(?<!\bMrs)[.!?] +(?=[A-Z])|\n\s*|\Z)"
)
# Values that a question gives without writing them.
_IMPLIED = {
    r"twice|half|halves|double|both|pair|couple|round.trip": (2,),
    r"thrice|triple|third": (3,),
    r"quarter|fourth": (4,),
    r"fifth": (5,),
    r"dozen|month|inch": (12,),
    r"week": (7,),
    r"(?s)week.*month|month.*week": (4,),
    r"(?s)day.*month|month.*day": (30,),
    r"year": (52, 365),
    r"(?s)hour.*day|day.*hour": (24,),
    r"(?s)minute.*(?:hour|second)|(?:hour|second).*minute": (60,),
    r"%|cent": (100,),
    r"kilo": (1000,),
}
_MOST_FLAWS = 12
_MOST_DETOURS = 8
_Extent = tuple[int, int]


@dataclass(frozen=True)
class Numeral:
    """A number as a text writes it, and where."""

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


class Calculation(Record, frozen=True):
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


class Flawed(Record, frozen=True):
    """The same steps, sound and flawed. They end where the answer is last stated consistently."""

    sound_steps: list[str]
    flawed_steps: list[str]
    flaw_at: int
    wrong_answer: str


def corrupt(thought_or_solution: str, question: str, answer: str, seed: int) -> Flawed | None:
    """The working with a flaw, or None if every slip would contradict or betray itself."""
    wanted = as_number(answer)
    if not wanted:
        return None
    whole = _Working(thought_or_solution, question, wanted.face)
    draw = random.Random(seed)
    # The earliest flaw leaves the most steps to carry it through.
    for flaw in whole.corruptible()[:_MOST_FLAWS]:
        if working := _without_detours(whole, flaw):
            for wrong in _near(flaw.value, draw):
                if flawed := _Corruption(working, flaw, wrong).result():
                    return flawed
    return None


def _without_detours(working: "_Working", flaw: Calculation) -> "_Working | None":
    """Less the steps that would give the flaw away, such as "2 times 30 is 60" for 2 times 39."""
    # A worked solution of a few steps needs every one of them.
    for _ in range(1 + min(len(working.steps) // 8, _MOST_DETOURS)):
        # Whether a step can be carried does not depend on the slip, so any odd one will do.
        trial = _Corruption(working, flaw, flaw.value * Fraction(1009, 997))
        if trial.steps_before(trial.contradictions()):
            return working
        if not (detour := trial.detour()):
            return None
        before, after = working.text[: detour[0]], working.text[detour[1] :]
        if gap := re.search(r"\n\s*\Z", working.text[slice(*detour)]):
            before = before.rstrip() + gap[0]
        working = _Working(before + after, working.question, working.answer)
    return None


def _near(value: Fraction, draw: random.Random) -> Iterator[Fraction]:
    """Plausible slips: as round as the value, and the nearer ones first."""
    unit = Fraction(1, 100)
    while value % (unit * 10) == 0 and (unit < 1 or unit * 50 <= value):
        unit *= 10
    for sizes in (range(1, 5), range(5, 13), (15, 20, 24, 25, 30)):
        slips = [sign * size * unit for size in sizes for sign in (1, -1)]
        draw.shuffle(slips)
        yield from (value + slip for slip in slips if value / 3 <= value + slip <= value * 2)


def _given(question: str) -> set[Fraction]:
    written = {numeral.value for numeral in numerals(question)}
    shares = {numeral.value / 100 for numeral in numerals(question) if numeral.percent}
    implied = {n for cue, ns in _IMPLIED.items() if re.search(cue, question.lower()) for n in ns}
    implied |= {1, *(spelled(word) for word in WORD.findall(question))}
    return written | shares | set(map(Fraction, implied))


class _Working:
    """A text's steps, numbers and calculations."""

    def __init__(self, text: str, question: str, answer: Fraction) -> None:
        self.text, self.question, self.answer, self.given = text, question, answer, _given(question)
        self.steps: list[_Extent] = [match.span() for match in _STEP.finditer(text)]
        self.numerals = numerals(text)
        self.calculations = calculations(text)
        self.operands = {numeral for c in self.calculations for numeral in c.operands}
        self.answered_at = self._answered_at()

    def _answered_at(self) -> int:
        """Where the answer is worked out. An earlier value that happens to equal it is not it."""
        found = [calc for calc in self.calculations if calc.value == self.answer]
        offset, descendants = found[0].end if found else 0, {self.answer}
        for calc in self.calculations:
            if calc.start > offset and any(used.value in descendants for used in calc.operands):
                descendants.add(calc.value)
                if calc.value == self.answer and calc.result:
                    offset = calc.end
        return offset

    def step_at(self, offset: int) -> _Extent:
        return next((span for span in self.steps if offset < span[1]), self.steps[-1])

    def has_other_meaning(self, calc: Calculation) -> bool:
        used = (operand.value for operand in self.operands if operand.start < calc.end)
        return calc.value in self.given or calc.value in used

    def corruptible(self) -> list[Calculation]:
        """The first calculation of each value that the text writes, up to the answer's."""
        written = {numeral.value for numeral in self.numerals}
        found: dict[Fraction, Calculation] = {}
        for calc in self.calculations:
            stated = calc.value > 0 and calc.value in written
            if stated and calc.end <= self.answered_at and not self.has_other_meaning(calc):
                found.setdefault(calc.value, calc)
        return list(found.values())


class _Corruption:
    """One slip, and what follows from it. A value is taken to mean one thing wherever it stands."""

    def __init__(self, working: _Working, flaw: Calculation, wrong: Fraction) -> None:
        self._working, self._flaw = working, flaw
        self._wrong = {flaw.value: wrong}
        # A value that also means something else is replaced only from its calculation on.
        self._ambiguous_from: dict[Fraction, int] = {}
        for calc in working.calculations:
            redone = self._redone(calc)
            if calc.value not in self._wrong and redone is not None and redone != calc.value:
                self._wrong[calc.value] = redone
                if working.has_other_meaning(calc):
                    self._ambiguous_from[calc.value] = calc.end
        self._changed = list(filter(self._is_changed, working.numerals))

    def result(self) -> Flawed | None:
        written = {numeral.value for numeral in self._working.numerals}
        odd = [
            numeral.start
            for numeral in self._changed
            if self._now(numeral) in written or not _plausible(self._now(numeral), numeral)
        ]
        steps = self.steps_before([*self.contradictions(), *odd])
        if not steps:
            return None
        sound = [self._working.text[start:end] for start, end in steps]
        flawed = [self._rewritten(span) for span in steps]
        flaw_at = next(index for index, step in enumerate(sound) if step != flawed[index])
        return Flawed(sound, flawed, flaw_at, f"{float(self._wrong[self._working.answer]):.12g}")

    def steps_before(self, faults: Iterable[int]) -> list[_Extent]:
        """Up to the last wrong answer before the first fault; none if that is not reached."""
        working = self._working
        first_fault = min(faults, default=None)
        limit = len(working.text) if first_fault is None else working.step_at(first_fault)[0]
        answers = [working.step_at(e.start) for e in self._changed if e.value == working.answer]
        whole = (span for span in answers if not working.text[slice(*span)].rstrip().endswith(":"))
        end = max((end for _, end in whole if end <= limit), default=0)
        return [span for span in working.steps if working.answered_at <= end >= span[1]]

    def contradictions(self) -> Iterator[int]:
        """The offsets at which the flawed text would contradict itself, or show a right value."""
        working = self._working
        for calc in working.calculations:
            carried = calc.end >= self._ambiguous_from.get(calc.value, 0)
            stated = self._wrong.get(calc.value, calc.value) if carried else calc.value
            claims = (calc.result or self._uses_wrong(calc)) and not calc.repeats(self._flaw)
            if claims and self._redone(calc) != stated:
                yield calc.start
        yield from self._unexplained()
        yield from (numeral.start for numeral in working.numerals if self._is_unclear(numeral))
        for word in WORD.finditer(working.text):
            if spelled(word[0]) in self._wrong.keys() - self._ambiguous_from.keys():
                yield word.start()

    def detour(self) -> _Extent | None:
        """The first step with a contradiction, if it only works with scratch numbers."""
        offset = min(self.contradictions(), default=None)
        if offset is None or not self._changed:
            return None
        start, end = self._working.step_at(offset)
        inside = (calc for calc in self._working.calculations if start <= calc.start < end)
        needed = any(calc.result and self._uses_wrong(calc) for calc in inside)
        scratch = any(start <= at < end for at in self._unexplained())
        after_flaw = start > max(self._flaw.end, self._changed[0].start)
        return (start, end) if scratch and after_flaw and not needed else None

    def _unexplained(self) -> list[int]:
        """Numbers that come from no calculation, and so perhaps from a value that is now wrong."""
        working, first = self._working, self._changed[0].start if self._changed else 0
        known = {numeral.value for numeral in working.numerals if numeral.start < first}
        known |= working.given | {calc.value for calc in working.calculations}
        known |= {1 + sign * share for share in working.given if share < 1 for sign in (1, -1)}
        return [numeral.start for numeral in working.numerals if numeral.value not in known]

    def _is_unclear(self, numeral: Numeral) -> bool:
        """Of the values with two meanings, only the answer can change, and only as a result."""
        offset = self._ambiguous_from.get(numeral.value)
        if offset is None:
            return False
        start, end = self._working.step_at(offset - 1)
        is_operand = numeral in self._working.operands
        if numeral.start < offset:  # "The mean is 80, because 240 / 3 = 80."
            return numeral.start >= start and not is_operand
        return is_operand or numeral.start >= end or numeral.value != self._working.answer

    def _now(self, numeral: Numeral) -> Fraction:
        replaced = numeral.start >= self._ambiguous_from.get(numeral.value, 0)
        return self._wrong.get(numeral.value, numeral.value) if replaced else numeral.value

    def _is_changed(self, numeral: Numeral) -> bool:
        return self._now(numeral) != numeral.value

    def _uses_wrong(self, calc: Calculation) -> bool:
        return any(map(self._is_changed, calc.operands))

    def _redone(self, calc: Calculation) -> Fraction | None:
        if not self._uses_wrong(calc):
            return calc.value
        return calc.redone([self._now(operand) for operand in calc.operands])

    def _rewritten(self, span: _Extent) -> str:
        text, (position, end) = self._working.text, span
        pieces = []
        for numeral in self._changed:
            if position <= numeral.start < end:
                pieces += [text[position : numeral.start], numeral.restyled(self._now(numeral))]
                position = numeral.end
        return "".join(pieces) + text[position:end]


def _plausible(wrong: Fraction, right: Numeral) -> bool:
    """Half a person or a negative price would give the flaw away."""
    places = 1 if right.value.denominator == 1 else 100
    in_range = not right.percent or (wrong <= 100) == (right.value <= 100)
    return wrong > 0 and (wrong * places).denominator == 1 and in_range
