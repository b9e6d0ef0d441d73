"""A JSON document of any size, one conversation at a time.

The standard decoder does the parsing. The streaming parser ijson refuses or garbles half a
surrogate pair, which a browser writes wherever it has cut a title in the middle of an emoji.
"""

import json
import re
from collections.abc import Callable, Iterator
from typing import Any

from thinkchat.errors import ThinkchatError
from thinkchat.files import ESCAPED_SURROGATE, MB, TooComplex, parse_json
from thinkchat.text import size_label

SIZE_LIMIT = 2000 * MB  # Of one value: what an export of format 1 can come to.
BLOCK = MB
_LONGEST_TOKEN = 12  # An escaped surrogate pair. A fault nearer the end may only be the cut.
_VISIBLE = re.compile("[^ \t\r\n\ufeff]")
_DECODER = json.JSONDecoder()


class Document:
    """`more` gives up to so many further characters. `is_list` is known once a value is read."""

    def __init__(self, name: str, more: Callable[[int], str], zipped: bool) -> None:
        self.name, self.zipped, self.is_list = name, zipped, False
        self._more = more
        self._text, self._at, self._first_line = "", 0, 1

    def values(self) -> Iterator[Any]:
        """The items of a list, or else each value in turn, as in JSON Lines."""
        self.is_list = self._take("[")
        if not self.is_list:
            yield self._value()
            while self._peek():
                yield self._value()
            return
        if not self._take("]"):
            yield self._value()
            while self._take(","):
                yield self._value()
            if not self._take("]"):
                raise self._invalid("Expecting ',' delimiter", self._at)
        if self._peek():
            raise self._invalid("Extra data", self._at)

    def _fill(self) -> bool:
        held = len(self._text) - self._at
        if held > SIZE_LIMIT:
            raise ThinkchatError(
                f"A conversation in {self.name} is over the limit of {size_label(SIZE_LIMIT)}."
            )
        # Doubling keeps the repeated tries at a long value linear in all.
        if not (block := self._more(max(BLOCK, held))):
            return False
        self._first_line += self._text.count("\n", 0, self._at)
        self._text, self._at = self._text[self._at :] + block, 0
        return True

    def _peek(self) -> str:
        while not (found := _VISIBLE.search(self._text, self._at)):
            self._at = len(self._text)
            if not self._fill():
                return ""
        self._at = found.start()
        return found[0]

    def _take(self, mark: str) -> bool:
        found = self._peek() == mark
        self._at += found
        return found

    def _value(self) -> Any:
        self._peek()
        while True:
            try:
                value, end = _DECODER.raw_decode(self._text, self._at)
                break
            except json.JSONDecodeError as error:
                near_end = error.pos >= len(self._text) - _LONGEST_TOKEN
                if not ((near_end or error.msg.startswith("Unterminated")) and self._fill()):
                    raise self._invalid(error.msg, error.pos) from None
            except (RecursionError, ValueError):
                raise TooComplex(self.name) from None
        if ESCAPED_SURROGATE.search(self._text, self._at, end):
            value = parse_json(self._text[self._at : end], self.name)
        self._at = end
        return value

    def _invalid(self, reason: str, position: int) -> ThinkchatError:
        if "\0" in self._text:
            return ThinkchatError(f"{self.name} is a binary file, not text.")
        line = self._first_line + self._text.count("\n", 0, position)
        return ThinkchatError(f"{self.name}, line {line}: not valid JSON ({reason}).")
