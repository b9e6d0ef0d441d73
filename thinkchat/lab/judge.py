"""What a text concludes, and whether two values are the same."""

import re

from thinkchat.lab.judge_sandbox import equivalent
from thinkchat.lab.markup import as_latex, last_box, unstyled
from thinkchat.lab.numerals import NUMBER, as_number
from thinkchat.lab.prose import RETRACTION, stated_phrase, stated_value

_TAIL = 6000  # A conclusion is at the end, or at the very start.
_METRIC_UNIT = re.compile(r"\d ?([kcm]?[mg])$")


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
    one, other = (as_number(re.sub(r"^[^\W\d][\w ]*= ?", "", each)) for each in plain)
    if one and other:
        units = {match[1] for each in plain if (match := _METRIC_UNIT.search(each))}
        return one.agrees(other) and len(units) < 2
    if _spelling(plain[0]) == _spelling(plain[1]):
        return bool(plain[0])
    if not all(plain) or any(_is_words(each) or " or " in each for each in plain):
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
