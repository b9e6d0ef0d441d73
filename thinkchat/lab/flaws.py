"""A right thought with one computed value made wrong, and the wrong value carried to its end."""

import random
import re
from collections.abc import Iterator
from dataclasses import dataclass
from fractions import Fraction

from thinkchat.lab.arithmetic import Calculation, Numeral, calculations, numerals
from thinkchat.lab.numerals import WORD, as_number, spelled

_STEP = re.compile(r"(?s)\s*\S.*?(?:(?<!\.\.)(?<!\bM[rs])(?<!\bMrs)[.!?] +(?=[A-Z])|\n\s*|\Z)")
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
Changes = dict[Fraction, tuple[int, Fraction]]
"""For each right value, the offset from which it is replaced, and the wrong value."""


@dataclass(frozen=True)
class Flawed:
    """The same steps in two forms. They end where the answer is last stated consistently."""

    sound_steps: list[str]
    flawed_steps: list[str]
    flaw_at: int
    wrong_answer: str | None


def corrupt(thought_or_solution: str, question: str, answer: str, seed: int) -> Flawed | None:
    """None where no value can be carried to a wrong answer without a contradiction or a leak."""
    wanted = as_number(answer)
    if not wanted:
        return None
    working = _Working(thought_or_solution, question, wanted.face)
    draw = random.Random(seed)
    flaws = working.corruptible()
    draw.shuffle(flaws)
    # A flaw in the answer itself leaves no step to carry it through, so it is the last resort.
    for flaw in sorted(flaws, key=lambda each: each.value == wanted.face):
        for wrong in _near(flaw.value, draw):
            if flawed := working.with_flaw(flaw, wrong):
                return flawed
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
    written = {each.value for each in numerals(question)}
    shares = {each.value / 100 for each in numerals(question) if each.percent}
    implied = {n for cue, ns in _IMPLIED.items() if re.search(cue, question.lower()) for n in ns}
    implied |= {1, *(spelled(word) for word in WORD.findall(question))}
    return written | shares | set(map(Fraction, implied))


class _Working:
    """A text's numbers and calculations. A value is taken to mean one thing wherever it stands."""

    def __init__(self, text: str, question: str, answer: Fraction) -> None:
        self._text, self._answer, self._given = text, answer, _given(question)
        self._steps = [match.span() for match in _STEP.finditer(text)]
        self._numerals = numerals(text)
        self._calculations = calculations(text)
        self._operands = {each for c in self._calculations for each in c.operands}

    def corruptible(self) -> list[Calculation]:
        """The first calculation of each value, up to the one that gives the answer."""
        found: dict[Fraction, Calculation] = {}
        for each in self._calculations:
            if each.result and each.value > 0 and not self._has_other_meaning(each):
                found.setdefault(each.value, each)
            if each.result and each.value == self._answer:
                break
        return list(found.values())

    def with_flaw(self, flaw: Calculation, wrong: Fraction) -> Flawed | None:
        changes = self._carry(flaw, wrong)
        if self._answer not in changes:
            return None
        changed = [each for each in self._numerals if _now(each, changes) != each.value]
        limit = min(self._faults(flaw, changes, changed[0].start), default=len(self._text))
        steps = [span for span in self._steps if span[1] <= limit]
        reached = [
            index
            for index, (start, end) in enumerate(steps)
            if any(each.value == self._answer and start <= each.start < end for each in changed)
        ]
        if not reached or steps[reached[-1]][1] < flaw.end:
            return None
        steps = steps[: reached[-1] + 1]
        sound = [self._text[start:end] for start, end in steps]
        flawed = [self._rewritten(span, changed, changes) for span in steps]
        flaw_at = next(index for index, step in enumerate(sound) if step != flawed[index])
        return Flawed(sound, flawed, flaw_at, f"{float(changes[self._answer][1]):.12g}")

    def _has_other_meaning(self, calculation: Calculation) -> bool:
        used = (each.value for each in self._operands if each.start < calculation.end)
        return calculation.value in self._given or calculation.value in used

    def _carry(self, flaw: Calculation, wrong: Fraction) -> Changes:
        changes = {flaw.value: (0, wrong)}
        for each in self._calculations:
            value = each.redone([_now(operand, changes) for operand in each.operands])
            if value is not None and value != each.value:
                start = each.end if self._has_other_meaning(each) else 0
                changes.setdefault(each.value, (start, value))
        return changes

    def _faults(self, flaw: Calculation, changes: Changes, first: int) -> Iterator[int]:
        """The offsets at which the flawed text would contradict itself, or show a right value."""
        for each in self._calculations:
            start, wrong = changes.get(each.value, (0, each.value))
            redone = each.redone([_now(operand, changes) for operand in each.operands])
            if each.end >= start and redone != wrong and not each.repeats(flaw):
                yield each.operands[0].start
        written = {each.value for each in self._numerals}
        known = {each.value for each in self._numerals if each.start < first}
        known |= self._given | {each.value for each in self._calculations}
        for numeral in self._numerals:
            start, wrong = changes.get(numeral.value, (0, numeral.value))
            if numeral.value not in known:
                yield numeral.start  # Worked out in words, perhaps from a value that is now wrong.
            elif numeral.start >= start and wrong != numeral.value:
                ambiguous = start and not any(c.result == numeral for c in self._calculations)
                if ambiguous and (numeral in self._operands or numeral.value != self._answer):
                    yield numeral.start
                if wrong in written or not _plausible(wrong, numeral):
                    yield numeral.start
        for word in WORD.finditer(self._text):
            if changes.get(Fraction(spelled(word[0])), (1,))[0] == 0:
                yield word.start()

    def _rewritten(self, span: tuple[int, int], changed: list[Numeral], changes: Changes) -> str:
        position, end = span
        pieces = []
        for each in changed:
            if position <= each.start < end:
                pieces += [self._text[position : each.start], each.restyled(_now(each, changes))]
                position = each.end
        return "".join(pieces) + self._text[position:end]


def _now(numeral: Numeral, changes: Changes) -> Fraction:
    start, wrong = changes.get(numeral.value, (0, numeral.value))
    return wrong if numeral.start >= start else numeral.value


def _plausible(wrong: Fraction, right: Numeral) -> bool:
    """Half a person or a negative price would give the flaw away."""
    places = 1 if right.value.denominator == 1 else 100
    in_range = not right.percent or (wrong <= 100) == (right.value <= 100)
    return wrong > 0 and (wrong * places).denominator == 1 and in_range
