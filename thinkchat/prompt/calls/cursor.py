"""A place in a text that is still arriving.

A step is a generator that yields whenever it needs more text. Each decides only once more text
could not change its mind, so a parser made of them does not depend on how the stream is cut.
"""

import re
from collections.abc import Collection, Generator, Iterable
from typing import TypeVar

from thinkchat.prompt.calls.markup import ID, KIND, atoms
from thinkchat.text import held_back

_Result = TypeVar("_Result")
Step = Generator[None, None, _Result]

SPACE = re.compile(r"\s*")
# Looking ahead starts again with each chunk. These bounds keep that from growing with the text.
_GAP = re.compile(r"\s{0,200}")
_ID = re.compile(r'[^\s<>\[\]{}"]{0,128}')
CUT_OFF = "it was cut off"


class Malformed(Exception):
    """What began like a call cannot be read. Its text says why, as a clause."""


class Cursor:
    def __init__(self) -> None:
        self.text = ""
        self.at = 0
        self.final = False
        self.complete = True  # False: the text ended at a limit, and not by the model's choice.
        self._peeks: list[int] = []  # The places to come back to.
        self._passed: list[str] = []
        self._kept = 0  # Up to here, `text` is in `_passed` or has been drained.

    def add(self, chunk: str) -> None:
        done = self._peeks[0] if self._peeks else self.at
        self._passed.append(self.text[self._kept : done])
        self.text, self.at, self._kept = self.text[done:] + chunk, self.at - done, 0
        self._peeks = [start - done for start in self._peeks]

    def drain(self) -> str:
        """All that was passed since the last time."""
        passed = "".join(self._passed) + self.text[self._kept : self.at]
        self._passed, self._kept = [], self.at
        return passed

    def has_passed(self, markup: str) -> bool:
        """Whether what has not been drained ends with it."""
        return ("".join(self._passed) + self.text[self._kept : self.at]).endswith(markup)

    def peek(self, step: Step[_Result]) -> Step[_Result]:
        """Take a step of bounded length, and come back."""
        self._peeks.append(self.at)
        try:
            return (yield from step)
        finally:
            self.at = self._peeks.pop()

    def fault(self, problem: str) -> Malformed:
        return Malformed(CUT_OFF if self.final and self.at == len(self.text) else problem)

    def next_character(self) -> Step[str]:
        """Without passing it. Empty at the end of the stream."""
        while self.at == len(self.text) and not self.final:
            yield
        return self.text[self.at : self.at + 1]

    def take(self) -> Step[str]:
        if not (character := (yield from self.next_character())):
            raise Malformed(CUT_OFF)
        self.at += 1
        return character

    def run(self, characters: re.Pattern[str]) -> Step[str]:
        """Pass as much as matches a pattern of the form `[…]*`."""
        parts = []
        while True:
            start, self.at = self.at, self._end_of(characters, self.at)
            parts.append(self.text[start : self.at])
            if self.at < len(self.text) or self.final:
                return "".join(parts)
            yield

    def word(self, pattern: re.Pattern[str]) -> Step[str]:
        """As `run`, for a pattern of the form `[…]{0,n}`."""
        while (end := self._end_of(pattern, self.at)) == len(self.text) and not self.final:
            yield
        start, self.at = self.at, end
        return self.text[start:end]

    def up_to(self, markers: Collection[str]) -> Step[str]:
        """Pass all that stands before the first of the markers, or before the end."""
        parts, pattern = [], re.compile("|".join(map(re.escape, markers)) or "(?!)")
        while not (match := pattern.search(self.text, self.at)) and not self.final:
            settled = max(self.at, len(self.text) - held_back(self.text, markers))
            parts.append(self.text[self.at : settled])
            self.at = settled
            yield
        start, self.at = self.at, match.start() if match else len(self.text)
        return "".join(parts) + self.text[start : self.at]

    def until(self, marker: str) -> Step[str]:
        """Pass the marker too, and return what stands before it."""
        text = yield from self.up_to([marker])
        if not self.text.startswith(marker, self.at):
            raise Malformed(CUT_OFF)
        self.at += len(marker)
        return text

    def ahead(self, marker: str, reach: int) -> Step[str | None]:
        """What stands before a marker that is within reach, without passing it."""
        while (end := self.text.find(marker, self.at, self.at + reach)) < 0:
            if self.final or len(self.text) >= self.at + reach:
                return None
            yield
        return self.text[self.at : end]

    def sees(self, markup: str) -> Step[bool]:
        return (yield from self._match(markup)) is not None

    def skip(self, markup: str) -> Step[bool]:
        """Pass the markup if all of it is next."""
        end = yield from self._match(markup)
        if end is not None:
            self.at = end
        return end is not None

    def skip_any(self, markups: Iterable[str]) -> Step[str]:
        """The first of them that is next, or nothing."""
        for markup in markups:
            if markup.strip() and (yield from self.skip(markup)):
                return markup
        return ""

    def expect(self, markup: str) -> Step[None]:
        if not (yield from self.skip(markup)):
            ran_out = not self._compare(markup)[1]
            raise Malformed(CUT_OFF if ran_out else "its markup is broken")

    def _match(self, markup: str) -> Step[int | None]:
        while True:
            end, certain = self._compare(markup)
            if certain or self.final:
                return end
            yield

    def _compare(self, markup: str) -> tuple[int | None, bool]:
        """Where the markup ends, if it is next, and whether more text would leave that so."""
        text, at = self.text, self.at
        for atom in atoms(markup):
            at = self._end_of(_GAP, at)
            if atom in (ID, KIND):
                at = self._end_of(_ID, at)
                if at == len(text):
                    return None, False
            elif text.startswith(atom, at):
                at += len(atom)
            else:
                return None, not atom.startswith(text[at : at + len(atom)])
        return at, True

    def _end_of(self, pattern: re.Pattern[str], start: int) -> int:
        match = pattern.match(self.text, start)
        return match.end() if match else start
