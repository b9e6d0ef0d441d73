"""Values as people and models write them: numbers in all their forms, and the markup round them."""

import re
import unicodedata
from collections.abc import Iterator
from fractions import Fraction

from thinkchat.support.records import Record

_SMALL = (
    "zero one two three four five six seven eight nine ten eleven twelve thirteen fourteen "
    "fifteen sixteen seventeen eighteen nineteen"
)
_TENS = "twenty thirty forty fifty sixty seventy eighty ninety"
_WORD_VALUES = {word: value for value, word in enumerate(_SMALL.split())} | {
    word: 10 * value for value, word in enumerate(_TENS.split(), 2)
}
WORD = re.compile(
    rf"(?ai)\b(?:(?:{_TENS.replace(' ', '|')})(?:[- ](?:{'|'.join(_SMALL.split()[1:10])}))?"
    rf"|{_SMALL.replace(' ', '|')})\b"
)
_SCALES: dict[str, Fraction | int] = {
    **dict.fromkeys(("%", "percent", "per cent"), Fraction(1, 100)),
    **{"hundred": 100, "thousand": 10**3, "million": 10**6, "billion": 10**9},
    **{"万": 10**4, "亿": 10**8},
}
_GROUP_MARK = r"(?:,\\![ ]?|\\?,|\{,\}|[\u00a0\u2009\u202f’']|\\?[ ](?=\d{3}(?!-[a-z]|/\d)))"
_DIGITS = (
    rf"(?:(?:[1-9]\d{{0,2}}(?:{_GROUP_MARK}\d{{3}}){{1,9}}(?!\d)|\d{{1,99}})(?:\.\d{{1,99}})?"
    r"|\.\d{1,99})"
)
# Only these may touch their number: in 2x or 3rd, the letters make it something else.
_SHORT_UNIT = (
    r"(?:[kcm]?[mg]|k[gm]s|lbs?|oz|ft|in|mi|yd|[mk]ph|m?[lL]|m?s|h|[kKMGT]B|k?Wh?|USD|EUR"
    r"|(?:sec|min|minute|hr|hour|day|week|year|mile|meter|metre|gram|pound|dollar|cent)s?)"
)
_CURRENCY = r"(?:\\?\$|[€£¥₹])[ ]?"
NUMBER = re.compile(
    rf"""(?<![A-Za-z\d_])(?<![A-Za-z\d]\.)
    (?P<sign>(?<![)\]}}%])[-−–])? (?:{_CURRENCY}(?P<late_sign>[-−])?)?
    (?: (?:(?P<whole>\d{{1,9}})[ ]?)? \\[dt]?frac[ ]?
            (?:\{{(?P<top>-?{_DIGITS})\}}|(?P<top_digit>\d))
            (?:\{{(?P<bottom>{_DIGITS})\}}|(?P<bottom_digit>\d))
      | (?:(?P<mixed>\d{{1,9}})[ ])? (?<!\d/)(?P<over>\d{{1,99}})/(?P<under>\d{{1,99}})
            (?![/.,]?\d)
      | (?P<digits>{_DIGITS}) (?:[eE](?P<exponent>[-+]?\d\d?))?
    )
    (?!\.?\d) (?:(?![A-Za-z_])|(?={_SHORT_UNIT}(?![A-Za-z\d])))
    (?:(?:[ ]|\\,)?\\?(?P<scale>[%万亿]|(?:per[ ]?cent|hundred|thousand|[mb]illion)\b))?""",
    re.VERBOSE,
)
_NO_UNIT = (
    r"(?:sqrt|sin|cos|tan|log|or|and|not|squared|cubed|dozen|halves|thirds?|fourths?|fifths?)"
)
_UNIT = re.compile(
    rf"(?:(?: ?(?:{_SHORT_UNIT}\b|°|[€£$]|[\u3040-\ud7af])| (?=[^\W\dπ]{{3}}|[ap]\.?m\b|sq\b))"
    rf"(?:(?!\b{_NO_UNIT}\b)(?:[^\W\dπ]|[ /.'’-]|\^\{{?[23]\}}?))*)?"
)
_POWER_OF_TEN = re.compile(r"(?<=\d) ?(?:\\times|\\cdot|[×x*]) ?10\^(?:\{(-?\d\d?)\}|(-?\d\d?)\b)")
# Chinese, Japanese and Thai put no space between words.
_LETTER = r"[^\W\u0e00-\u0e7f\u3040-\u9fff]"
_LIST_MARKER = re.compile(r"(?m)^[ \t>#*_-]*\(?(\d{1,2})[.)][*_]*[ \t]+(?=\S)")
_STEP_LABEL = re.compile(r"(?i)\b(?:step|method|equation|part) \(?\d{1,2}\b(?![.,]\d)")
_BOX = re.compile(r"\\(?:boxed|fbox)\s*(?:\{|(?<= )([^\s${]+))")
MATHS = re.compile(
    r"(?s)\\\[(.{1,600}?)\\\]|\\\((.{1,600}?)\\\)|\$\$(.{1,600}?)\$\$"
    r"|(?<![\\\d])\$(?![\s$])([^$\n]{1,300}?)(?<![\s\\(*=])\$(?![\d.]?\d)"
)
_STYLE = re.compile(
    r"\\(?:text(?:bf|rm|it|normal)?|math(?:bf|rm|it)|mbox|operatorname)\s*\{([^{}]*)\}"
)


class Number(Record, frozen=True):
    face: Fraction
    scale: Fraction | int = 1

    @property
    def value(self) -> Fraction:
        return self.face * self.scale

    def agrees(self, other: "Number") -> bool:
        """A bare 25 agrees with 25%, since a question that asks for a percentage implies it."""
        if self.scale != other.scale and 1 in (self.scale, other.scale) and self.face == other.face:
            return True
        # Six decimals of a fraction that never ends are that fraction.
        first, second = self.value, other.value
        one_ends = bool(10**99 % first.denominator) != bool(10**99 % second.denominator)
        close = round(first, 6) == round(second, 6) and abs(first - second) < abs(first) / 10**4
        return first == second or (one_ends and close)


def decimal(digits: str) -> Fraction:
    return Fraction(re.sub(r"[^-\d.]", "", digits))


def spelled(word: str) -> int:
    return sum(_WORD_VALUES[part] for part in re.split("[- ]", word.casefold()))


def read(match: re.Match[str]) -> Number | None:
    """The value of a match of NUMBER. A fraction over zero has none."""
    if match["digits"]:
        face = decimal(match["digits"]) * Fraction(10) ** int(match["exponent"] or 0)
    elif bottom := decimal(match["bottom"] or match["bottom_digit"] or match["under"]):
        top = decimal(match["top"] or match["top_digit"] or match["over"])
        face = int(match["whole"] or match["mixed"] or 0) + top / bottom
    else:
        return None
    sign = -1 if match["sign"] or match["late_sign"] else 1
    return Number(sign * face, _SCALES.get(match["scale"], 1))


def numbers(text: str) -> Iterator[tuple[re.Match[str], Number]]:
    return ((match, value) for match in NUMBER.finditer(text) if (value := read(match)))


def as_number(text: str) -> Number | None:
    """The value of a text that is one number, with or without a unit."""
    text = re.sub(r"(?i)^(?:about|approximately|≈) ?", "", text)
    text = _POWER_OF_TEN.sub(r"e\1\2", text)
    if word := WORD.match(text):
        text = f"{spelled(word[0])}{text[word.end() :]}"
    match = NUMBER.match(text)
    return read(match) if match and _UNIT.fullmatch(text, match.end()) else None


def whole_word(words: str) -> str:
    """A pattern for these words, where they are no part of a longer one."""
    before = f"(?<!{_LETTER})" if re.match(_LETTER, words[0]) else ""
    after = f"(?!{_LETTER})" if re.match(_LETTER, words[-1]) else ""
    return before + r"\s+".join(map(re.escape, words.split())) + after


def without_labels(text: str) -> str:
    """List markers and step numbers as spaces, so that offsets stay the same."""
    markers = {int(match[1]) for match in _LIST_MARKER.finditer(text)}

    def blank(match: re.Match[str]) -> str:
        value = int(match[1])  # "28. That is all" opens with a value, and is no list.
        listed = value <= 2 or not markers.isdisjoint((value - 1, value + 1))
        return re.sub(r"[\d.()]", " ", match[0]) if listed else match[0]

    text = _STEP_LABEL.sub(lambda match: re.sub(r"\d", " ", match[0]), text)
    return _LIST_MARKER.sub(blank, text)


def boxed(text: str) -> str | None:
    return last_box(text)[0]


def last_box(text: str) -> tuple[str | None, int]:
    """Its content and end. Boxes side by side are one list of values."""
    values: list[str] = []
    end = 0
    for match in _BOX.finditer(text):
        close = match.end() if match[1] else _closing_brace(text, match.end())
        content = match[1] or text[match.end() : close].strip()
        if close < 0 or not content or match.start() < end:
            continue
        if not re.fullmatch(r"(?:[ $,]|\\[()]|\band\b|\bor\b)*", text[end : match.start()]):
            values = []
        values.append(content)
        end = close + 1
    return ", ".join(dict.fromkeys(values)) or None, end


def _closing_brace(text: str, start: int) -> int:
    depth = 1
    for brace in re.finditer(r"\\.|[{}]", text[start : start + 1000]):
        depth += {"{": 1, "}": -1}.get(brace[0], 0)
        if not depth:
            return start + brace.start()
    return -1


def narrowed(text: str) -> str:
    """Full-width letters and digits as plain ones, and 2½ as 2 1/2."""

    def plain(match: re.Match[str]) -> str:
        return unicodedata.normalize("NFKC", match[0]).replace("⁄", "/")

    text = re.sub(r"(?<=\d)(?=[¼-¾⅐-⅞])", " ", unicodedata.normalize("NFC", text))
    return re.sub("[０-９Ａ-Ｚａ-ｚ％－．¼-¾⅐-⅞]", plain, text)


def unstyled(value: str) -> str:
    """Without the markup that only styles a value."""
    value = _STYLE.sub(r"\1", _STYLE.sub(r"\1", _unwrapped(value)))
    value = re.sub(r"\^\{?\\circ\}?|\\degree", "°", value)
    value = re.sub(r"\\(?:left|right|displaystyle)\b|\\[,;: ](?!\d{3})|~", " ", value)
    return " ".join(narrowed(value).split()).strip(" \"'“”‘’").rstrip(".")


def as_latex(value: str) -> str:
    """As math-verify reads it: plain-text maths in LaTeX, and no unit at the end."""
    value = re.sub(r"(?:√|(?<!\\)sqrt)(?:(\d+)|\(([^()]*)\))", r"\\sqrt{\1\2}", _unwrapped(value))
    value = re.sub(r"(?<=[^=\s])\s*\\(?:text|mbox|mathrm) ?\{[^{}\d]{2,}\}(?:\^\d)?$", "", value)
    value = re.sub(r"π|(?<![\\a-z])pi\b", r"\\pi ", value)
    return value.replace("−", "-").replace("×", r"\times ").replace("**", "^")


def _unwrapped(value: str) -> str:
    value = value.strip().rstrip(".。").strip("*` ")
    maths = MATHS.fullmatch(value)
    value = maths[maths.lastindex or 0] if maths else value
    return (boxed(value) or value).strip()
