"""Cutting a template's markup into markers and words."""

import re

BRACKETED = r"<+[^<>\n]{1,60}>+|\[+[^\[\]\n]{1,60}\]+|◁[^▷\n]{1,60}▷"
WORD = re.compile(rf"{BRACKETED}|[^\s<\[◁]+|\S")
# One marker of several tokens, such as <|close|>think<|sep|>.
_COMPOUND = rf"(?:{BRACKETED})[\w:.-]{{1,30}}(?:{BRACKETED})"
_FIRST = re.compile(rf"\s*(?:{_COMPOUND}|{WORD.pattern})")
_LAST_COMPOUND = re.compile(rf"(?:{_COMPOUND})\s*\Z")


def is_marker(word: str) -> bool:
    return len(word) > 2 and not word[0].isalnum() and any(char.isalpha() for char in word)


def first_word(text: str) -> str:
    """With the whitespace before it."""
    return word[0] if (word := _FIRST.match(text)) else ""


def first_marker(text: str) -> str:
    """Where the markup is ordinary words, as in a heading, only their whole line is a marker."""
    word = first_word(text).strip()
    return word if is_marker(word) else text.strip().partition("\n")[0].strip()


def last_word(text: str, elsewhere: str = "") -> str:
    """With the whitespace after it. One that also stands `elsewhere` may end a longer marker."""
    text = text[-200:]
    words = list(WORD.finditer(text))
    if not words:
        return ""
    longer = words[-1][0] in elsewhere and _LAST_COMPOUND.search(text)
    return text[(longer or words[-1]).start() :]


def squashed(text: str) -> str:
    return "".join(text.split())
