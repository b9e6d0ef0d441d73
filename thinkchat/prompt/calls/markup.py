"""Markup as a row of atoms, between which whitespace does not count."""

import re
from functools import lru_cache

ID = "\0"  # Stands in markup for a call's id or number.
KIND = "\1"  # And for the name of a value's JSON type.
MARKER = re.compile(r"<[^<>\s]{1,60}(?: \w{1,30})?>|\[/?[A-Z_]{2,40}\]")
_ATOM = re.compile(rf"{MARKER.pattern}|\w+|\S")
_TAG = re.compile(
    rf"(?:{MARKER.pattern})[\w:.-]{{1,30}}(?:{MARKER.pattern})"  # <|close|>call<|sep|>
    rf"|\](?:{MARKER.pattern})\[(?:{MARKER.pattern}|<[^<]*)"  # With a namespace before it.
    rf"|{MARKER.pattern}|<[^<]*|[\w.:]+|`+|\S"
)


@lru_cache(maxsize=512)
def atoms(markup: str) -> tuple[str, ...]:
    return tuple(_ATOM.findall(markup))


@lru_cache(maxsize=512)
def tags(markup: str) -> tuple[str, ...]:
    """The parts of markup that a model leaves out or repeats as a whole."""
    return tuple(tag.strip() for tag in _TAG.findall(markup))


@lru_cache(maxsize=512)
def lead(markup: str) -> str:
    """A start of the markup that is worth searching a text for."""
    markup = markup.strip()
    worded = (atom for atom in _ATOM.finditer(markup) if re.search(r"\w", atom[0]))
    return markup[: next((atom.end() for atom in worded), None)].partition("\n")[0]


def shared_start(text: str, other: str) -> str:
    """The start of `text`, up to the last atom that `other` begins with too."""
    end = 0
    for own, theirs in zip(_ATOM.finditer(text), _ATOM.finditer(other), strict=False):
        if own[0] != theirs[0]:
            break
        end = own.end()
    return text[:end]


def after(text: str, start: str) -> str | None:
    """What follows the atoms of `start`, if the text begins with them."""
    shared = shared_start(text, start)
    return text[len(shared) :] if atoms(shared) == atoms(start) else None
