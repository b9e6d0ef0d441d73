"""Reading another client's JSON, in which any field can be missing, and noting what is left out."""

import contextlib
import re
from collections import Counter
from datetime import datetime
from typing import Any, Literal

Kind = Literal[
    "attachment",
    "citation",
    "date",
    "empty conversation",
    "empty reply",
    "hidden message",
    "other file",
    "repeat",
    "system prompt",
    "tool step",
    "unknown part",
]
_WORDS: dict[Kind, tuple[str, str]] = {
    "attachment": ("image or attached file", "images or attached files"),
    "citation": ("citation", "citations"),
    "date": ("date that could not be read", "dates that could not be read"),
    "empty conversation": ("conversation with no text", "conversations with no text"),
    "empty reply": ("reply with no text", "replies with no text"),
    "hidden message": ("hidden message", "hidden messages"),
    "other file": ("other file of the zip", "other files of the zip"),
    "repeat": ("repeat of an earlier conversation", "repeats of earlier conversations"),
    "system prompt": ("system prompt of another branch", "system prompts of other branches"),
    "tool step": ("tool call or result", "tool calls or results"),
    "unknown part": ("message or part of an unknown kind", "messages or parts of an unknown kind"),
}
_MOST_NAMED = 10
Json = dict[str, Any]
LAST_TIME = 2**35  # Later times cannot be shown as dates.
# SillyTavern's: "June 19, 2023 2:20pm" and "2024-7-12@01h31m37s", here without their spaces.
_DATE_FORMATS = "%B%d,%Y%I:%M%p", "%Y-%m-%d@%Hh%Mm%Ss", "%Y-%m-%d@%Hh%Mm%Ss%fms"


class Omissions:
    def __init__(self) -> None:
        self._counts: Counter[Kind] = Counter()
        self._named: list[str] = []
        self._unnamed = 0

    def count(self, kind: Kind, number: int = 1) -> None:
        self._counts[kind] += number

    def unreadable(self, conversation: str, reason: str) -> None:
        if len(self._named) < _MOST_NAMED:
            self._named.append(f"Left out {conversation}: {reason}.")
        else:
            self._unnamed += 1

    def sentences(self) -> list[str]:
        more = [f"Left out {self._unnamed} more that could not be read."] if self._unnamed else []
        counted = [
            f"Left out {number} {words[number != 1]}."
            for kind, words in _WORDS.items()
            if (number := self._counts[kind])
        ]
        return [*self._named, *more, *counted]


def table(value: Any) -> Json:
    return value if isinstance(value, dict) else {}


def items(value: Any) -> list[Any]:
    return value if isinstance(value, list) else []


def tables(value: Any) -> list[Json]:
    return [table(item) for item in items(value)]


def text(*values: Any) -> str:
    """The first that is text and not empty."""
    return next((value for value in values if value and isinstance(value, str)), "")


def key(value: Any) -> str | None:
    return None if value is None else str(value)


def position(value: Any, count: int) -> int | None:
    """An index into so many items, given as a number or as its digits."""
    return next((at for at in range(count) if value in (at, str(at))), None)


def role_name(*values: Any) -> str:
    return text(*values).strip().lower()


def paragraphs(*texts: str) -> str:
    return "\n\n".join(piece for piece in texts if piece.strip())


def content(value: Any, omissions: Omissions) -> str:
    """A message's text, given as a string or as a list of parts."""
    texts = []
    for part in value if isinstance(value, list) else [value]:
        said = part.get("text") if isinstance(part, dict) else part
        kind = text(table(part).get("type"), table(part).get("content_type")).lower()
        if isinstance(said, str):
            texts.append(said)
        elif kind.startswith("tool"):
            omissions.count("tool step")
        elif re.search("image|audio|video|file", kind):
            omissions.count("attachment")
        elif part is not None:
            omissions.count("unknown part")
    return "\n".join(filter(None, texts))


def moment(value: Any, omissions: Omissions) -> float | None:
    """Seconds since 1970. A date with no zone is in local time, as its client wrote it."""
    if not value:
        return None
    seconds = _parsed(value) if isinstance(value, str) else value
    if isinstance(seconds, int | float):
        for unit in (1, 10**3, 10**6, 10**9):
            if 0 < seconds < LAST_TIME * unit:
                return seconds / unit
    omissions.count("date")
    return None


def _parsed(date: str) -> float | None:
    with contextlib.suppress(ValueError):
        return float(date)
    with contextlib.suppress(ValueError, OverflowError, OSError):
        return datetime.fromisoformat(date).timestamp()
    for pattern in _DATE_FORMATS:
        with contextlib.suppress(ValueError, OverflowError, OSError):
            return datetime.strptime("".join(date.split()), pattern).timestamp()
    return None
