"""Numbers with their units, and maths: what a reply concludes, and when two values are the same."""

import re
from fractions import Fraction
from itertools import pairwise

from thinkchat.judge.prose import RETRACTION, stated_phrase, stated_value
from thinkchat.judge.sandbox import equivalent
from thinkchat.judge.values import NUMBER, Number, as_latex, as_number, last_box, unstyled

# By dimension: the spellings of each unit, and its size. Pounds may be mass or money, so are none.
_UNITS: dict[str, dict[str, str | int]] = {
    "time": {
        "ms|millisecond": "0.001",
        "s|sec|second": 1,
        "min|minute": 60,
        "h|hr|hour": 3600,
        "day": 86400,
        "week": 604800,
    },
    "months": {"month": 1, "yr|year": 12},
    "length": {
        "mm|millimet(?:er|re)": "0.001",
        "cm|centimet(?:er|re)": "0.01",
        "m|met(?:er|re)": 1,
        "km|kilomet(?:er|re)": 1000,
        "inch|inches": "0.0254",
        "ft|foot|feet": "0.3048",
        "yd|yard": "0.9144",
        "mi|mile": "1609.344",
    },
    "mass": {
        "mg|milligram": "0.001",
        "g|gram": 1,
        "kg|kilo|kilogram": 1000,
        "oz|ounce": "28.349523125",
        "lb": "453.59237",
    },
    "volume": {"ml|millilit(?:er|re)": 1, "l|lit(?:er|re)": 1000},
    "dollars": {r"\$|usd|dollar": 1, "cent": "0.01"},
    # These have no agreed or no fixed ratio to any other.
    **{
        names: {names: 1}
        for names in (
            *("€|eur|euro", "£|gbp", "¥|yen", "°c|celsius", "°f|fahrenheit", "mph", "kph|km/h"),
            *("bit", "byte", "kb|kilobyte", "mb|megabyte", "gb|gigabyte", "tb|terabyte"),
            *("kib", "mib", "gib", "w|watt", "kw|kilowatt", "kwh", "hz", "khz", "mhz", "ghz"),
        )
    },
}
_AMOUNT = re.compile(r"-?[$€£¥]?\d(?:[\d.,/]*\d)?(?: ?(?:degrees )?(?:km/h|€|(?!or\b)°?[^\W\d]+))?")
_UNIT_NAME = re.compile(r"([$€£¥]) ?\d|\d ?(?:degrees )?(km/h|°?[^\W\d]+|[$€£¥])")


def conclusion(text: str, question: str = "", like: str | None = None) -> str | None:
    """The boxed or stated final value.

    `question` tells the numbers that were given from the one that was asked for. If the value is
    `like` one that has a unit, its own unit is read too. With no `like`, it may be words.
    """
    box, box_end = last_box(text)
    if box:
        text = text[box_end:]
        if not RETRACTION.search(text):
            return _number_in(box) or box
    found = stated_value(text, question)
    if found and like and _unit(unstyled(like)):
        return _with_unit(found, text)
    return found or box or (None if like else stated_phrase(text, labelled_only=True))


def _with_unit(number: str, text: str) -> str:
    """The number with the unit that it last has, or both sides of a hedge between two amounts."""
    plain = re.sub(r"[*`]|\\[()]", "", unstyled(text))
    own = [
        found
        for found in _AMOUNT.finditer(plain)
        if _unit(found[0]) and re.match(rf"{re.escape(number)}(?![\d.,/])", found[0])
    ]
    if not own:
        return number
    for first, second in pairwise(_AMOUNT.finditer(plain)):
        joined = re.fullmatch(r",? or(?: maybe| perhaps)? ", plain[first.end() : second.start()])
        is_own = own[-1].start() in (first.start(), second.start())
        if joined and is_own and not same_value(first[0], second[0]):
            return f"{first[0]} or {second[0]}"
    return own[-1][0]


def has_measure(value: str) -> bool:
    """Whether it is a percentage, or has a known unit."""
    return "%" in value or bool(_unit(unstyled(value)))


def _unit(value: str) -> tuple[str, Fraction] | None:
    """The dimension and size of the value's unit, if that is a known one."""
    match = _UNIT_NAME.search(value.lower())
    name = match and (match[1] or match[2])
    for dimension, units in _UNITS.items():
        for names, size in units.items():
            if name and re.fullmatch(f"(?:{names})s?", name):
                return dimension, Fraction(size)
    return None


def same_value(first: str, second: str) -> bool:
    """Numbers and words are compared here, and all other maths by math-verify."""
    plain = unstyled(first), unstyled(second)
    one, other = (as_number(re.sub(r"^[^\W\d][\w ]*= ?", "", value)) for value in plain)
    if one and other:
        mine, theirs = map(_unit, plain)
        if not (mine and theirs) or mine == theirs:
            return one.agrees(other)
        converted = Number(one.value * mine[1] / theirs[1])
        return mine[0] == theirs[0] and converted.agrees(Number(other.value))
    if _spelling(plain[0]) == _spelling(plain[1]):
        return bool(plain[0])
    if not all(plain) or any(is_words(value) or " or " in value for value in plain):
        return False
    return bool(equivalent(as_latex(first), as_latex(second)))


def _number_in(box: str) -> str | None:
    """The one number of a box that holds a sentence, or the letter of a choice and its value."""
    plain = unstyled(box)
    found = [match[0] for match in NUMBER.finditer(plain)]
    worded = re.match(r"\([A-E]\) |[^\W\d]{2,} [^\W\d]{2,} ", plain) and "\\text" in box
    maths = re.search(r"\\[a-z]|[<>^]|\bnot\b", plain)
    return found[0] if worded and not maths and len(found) == 1 else None


def is_words(plain: str) -> bool:
    """A name, a phrase or the letter of a choice, as against maths."""
    letters = re.fullmatch(r"\(?[A-Z]\)?|[^\W\dπ]{2}(?:[^\W\d]|[ '’.-])*", plain)
    return bool(letters) and not as_number(plain) and plain != "pi"


def _spelling(plain: str) -> str:
    if not is_words(plain):
        return plain.replace(" ", "")
    return re.sub(r"^(?:the|an?) |\W", "", plain.casefold())
