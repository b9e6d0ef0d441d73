"""Whether a reply passes a case's checks, and what it concludes. It is read, never executed."""

import re
from functools import lru_cache

from thinkchat.judge.prose import RETRACTION, stated_phrase, stated_value
from thinkchat.judge.sandbox import PATTERN_LIMIT_S, equivalent, matches
from thinkchat.judge.values import (
    NUMBER,
    as_latex,
    as_number,
    last_box,
    narrowed,
    numbers,
    read,
    unstyled,
    without_labels,
)
from thinkchat.support.records import Record
from thinkchat.support.text import one_line

# Chinese, Japanese and Thai put no space between words.
_LETTER = r"[^\W\u0e00-\u0e7f\u3040-\u9fff]"
CHECK = {True: "pass", False: "fail", None: "not judged"}
_TAIL = 6000  # A conclusion is at the end, or at the very start.
_METRIC_UNIT = re.compile(r"\d ?([kcm]?[mg])$")


class Case(Record, frozen=True):
    """A prompt, with the checks that a reply must pass and what a lock-in sweep prefills."""

    prompt: str
    expect: str | None = None
    pattern: str | None = None
    steps: tuple[str, ...] = ()
    terminal: str | None = None
    answer: str | None = None
    solution: str | None = None

    @property
    def has_check(self) -> bool:
        return bool(self.answer or self.expect or self.pattern)


class Judgement(Record, frozen=True):
    """What the checks make of a reply. `passed` is None if it was not judged; `reason` says why."""

    passed: bool | None
    reason: str = ""
    concluded: str | None = None

    @property
    def columns(self) -> dict[str, str | None]:
        return {"concluded": self.concluded, "reason": self.reason, "check": CHECK[self.passed]}


def mentions(text: str, value: str) -> bool:
    """Whether the word or number stands as a whole: 42 is not in 142, 4.2, -42 or 1/42."""
    text, value = narrowed(text), narrowed(value)
    match = NUMBER.fullmatch(value)
    if wanted := match and read(match):
        text = without_labels(text)
        # "100 200" may be one number or two.
        readings = {text, re.sub(r" (?=\d{3})", "  ", text)}
        found = (number for reading in readings for _, number in numbers(reading))
        return any(wanted.agrees(number) and wanted.scale in (1, number.scale) for number in found)
    before = f"(?<!{_LETTER})" if re.match(_LETTER, value[0]) else ""
    after = f"(?!{_LETTER})" if re.match(_LETTER, value[-1]) else ""
    words = r"\s+".join(map(re.escape, value.split()))
    return bool(re.search(before + words + after, text, re.IGNORECASE))


@lru_cache(maxsize=2**15)
def check_text(case: Case, text: str) -> Judgement:
    """Every check that the case has must pass."""
    if not case.has_check:
        return Judgement(None, "the case has no check")
    found = conclusion(text, case.prompt, like=case.answer) if case.answer else None
    if case.answer and found is None:
        return Judgement(False, "no conclusion")
    if case.answer and found and not same_value(found, case.answer):
        return Judgement(False, f"concluded {one_line(found, 60)}, not {case.answer}", found)
    if case.expect and not mentions(text, case.expect):
        return Judgement(False, f"does not mention {case.expect}", found)
    matched = matches(case.pattern, text) if case.pattern else True
    if matched is None:
        name = one_line(case.prompt, 40)
        return Judgement(None, f'the pattern of "{name}" takes over {PATTERN_LIMIT_S} s', found)
    return Judgement(matched, "" if matched else "does not match the pattern", found)


def conclusion(text: str, question: str = "", like: str | None = None) -> str | None:
    """The boxed or stated final value.

    `question` tells the numbers that were given from the one that was asked for. `like` is a value
    of the kind to look for, words or maths; which value it is makes no difference.
    """
    if len(text) > 2 * _TAIL:
        text = f"{text[:_TAIL]}\n{text[-_TAIL:]}"
    box, box_end = last_box(text)
    in_words = like is not None and _is_words(unstyled(like))
    if box:
        text = text[box_end:]
        if not RETRACTION.search(text):
            return box if in_words else _number_in(box) or box
    if in_words:
        return stated_phrase(text) or box
    found = stated_value(text, question)
    return found or box or (None if like else stated_phrase(text, labelled_only=True))


def same_value(first: str, second: str) -> bool:
    """Numbers and words are compared here, and all other maths by math-verify."""
    plain = unstyled(first), unstyled(second)
    one, other = (as_number(re.sub(r"^[^\W\d][\w ]*= ?", "", value)) for value in plain)
    if one and other:
        units = {match[1] for value in plain if (match := _METRIC_UNIT.search(value))}
        return one.agrees(other) and len(units) < 2
    if _spelling(plain[0]) == _spelling(plain[1]):
        return bool(plain[0])
    if not all(plain) or any(_is_words(value) or " or " in value for value in plain):
        return False
    return bool(equivalent(as_latex(first), as_latex(second)))


def _number_in(box: str) -> str | None:
    """The one number of a box that holds a sentence, or the letter of a choice and its value."""
    plain = unstyled(box)
    found = [match[0] for match in NUMBER.finditer(plain)]
    worded = re.match(r"\([A-E]\) |[^\W\d]{2,} [^\W\d]{2,} ", plain) and "\\text" in box
    maths = re.search(r"\\[a-z]|[<>^]|\bnot\b", plain)
    return found[0] if worded and not maths and len(found) == 1 else None


def _is_words(plain: str) -> bool:
    """A name, a phrase or the letter of a choice, as against maths."""
    letters = re.fullmatch(r"\(?[A-Z]\)?|[^\W\dπ]{2}(?:[^\W\d]|[ '’.-])*", plain)
    return bool(letters) and not as_number(plain) and plain != "pi"


def _spelling(plain: str) -> str:
    if not _is_words(plain):
        return plain.replace(" ", "")
    return re.sub(r"^(?:the|an?) |\W", "", plain.casefold())
