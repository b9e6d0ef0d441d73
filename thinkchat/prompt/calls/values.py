"""Reading JSON and Python's literals from text that is still arriving, as the model spelled them.

A step is a generator that yields whenever it needs more text. Each decides only once more text
could not change its mind, so a parser made of them does not depend on how the stream is cut.
"""

import re
from collections.abc import Collection, Generator, Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

from thinkchat.core.openai import Json
from thinkchat.prompt.calls.format import ID, KIND, atoms
from thinkchat.support.text import held_back

KINDS = {
    str: "string", bool: "boolean", int: "integer", float: "number", type(None): "null",
    list: "array", dict: "object",
}  # fmt: skip
_Result = TypeVar("_Result")
Step = Generator[None, None, _Result]

SPACE = re.compile(r"\s*")
# Looking ahead starts again with each chunk. These bounds keep that from growing with the text.
GAP = re.compile(r"\s{0,200}")
_ID = re.compile(r'[^\s<>\[\]{}"]{0,128}')
CUT_OFF = "it was cut off"
DEEPEST, TOO_DEEP = 64, "its arguments are nested too deeply"
MOST_CLOSERS = 8
_NOT_JSON = "its arguments are not valid JSON"
_WORD = re.compile(r"[\w.+-]*")
_KEY = re.compile(r"""[^:,{}\[\]<"'\n]*""")
_NUMBER = re.compile(r"-?(?:0|[1-9][0-9]*)(?:\.[0-9]+)?(?:[eE][-+]?[0-9]+)?")
_PYTHON_WORDS = {"True": "true", "False": "false", "None": "null"}
_KINDS = {"true": "boolean", "false": "boolean", "null": "null"}
_IN_STRING = {quote: re.compile(rf"[^{quote}\\]*") for quote in "\"'"}
_LETTERS = {"b": "\b", "f": "\f", "n": "\n", "r": "\r", "t": "\t"}
_JSON_ESCAPE = re.compile(r'\\(["\\/bfnrt]|u[0-9a-fA-F]{4})')
_PYTHON_ESCAPE = re.compile(
    r"""\\(['"\\/bfnrt]|x[0-9a-fA-F]{2}|u[0-9a-fA-F]{4}|U00(?:0[0-9a-fA-F]|10)[0-9a-fA-F]{4})"""
)
# Up to an escape that is unknown or not whole yet. Half of a surrogate pair waits for the other.
_WHOLE_ESCAPES = re.compile(
    r'(?:[^\\]++|\\["\\/bfnrt]|\\u(?i:d[89ab][0-9a-f]{2}(?=\\u[0-9a-f]{4})|(?!d[89ab])[0-9a-f]{4}))*+'
)
_WINDOWS_PATH = re.compile(r"""\b[A-Za-z]:(?:\\[^\s\\"']+)+""")
_MEANT_AS_ESCAPE = re.compile(r"""\\(?:['"\\nrt]|u[0-9a-fA-F]{4})""")


class Malformed(Exception):
    """What began like a call cannot be read. Its text says why, as a clause."""


@dataclass
class Filling:
    """An object that is being read. The value of its `key` starts at that `position`."""

    members: Json
    key: str | None = None
    start: int = 0


class Cursor:
    """A place in text that is still arriving, and the steps that move it."""

    def __init__(self) -> None:
        self.text = ""
        self.at = 0
        self.final = False
        self.complete = True  # False: the text ended at a limit, and not by the model's choice.
        self.objects: list[Filling] = []  # Those that are open here, the outermost first.
        self._dropped = 0  # Characters before `text`.
        self._peeks: list[int] = []  # The places to come back to.
        self._passed: list[str] = []
        self._kept = 0  # Up to here, `text` is in `_passed` or has been drained.

    def add(self, chunk: str) -> None:
        done = self._peeks[0] if self._peeks else self.at
        self._passed.append(self.text[self._kept : done])
        self.text, self.at, self._kept = self.text[done:] + chunk, self.at - done, 0
        self._peeks = [start - done for start in self._peeks]
        self._dropped += done

    @property
    def position(self) -> int:
        """In the whole text, and without looking ahead."""
        return self._dropped + (self._peeks[0] if self._peeks else self.at)

    def since(self, start: int) -> str:
        """What has been passed since that position, which must not have been drained."""
        passed = "".join(self._passed) + self.text[self._kept : self.position - self._dropped]
        return passed[len(passed) - (self.position - start) :]

    def open_object(self) -> Json:
        """The caller fills it, and then takes it off `objects`."""
        self.objects.append(Filling({}))
        return self.objects[-1].members

    def start_value(self, key: str) -> None:
        self.objects[-1].key, self.objects[-1].start = key, self.position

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

    def next_visible(self) -> Step[str]:
        """As `next_character`, after any gap."""
        yield from self.word(GAP)
        return (yield from self.next_character())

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
        return self.peek(self.skip(markup))

    def skip(self, markup: str) -> Step[bool]:
        """Pass the markup if all of it is next."""
        end, certain = self._compare(markup)
        while not (certain or self.final):
            yield
            end, certain = self._compare(markup)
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

    def _compare(self, markup: str) -> tuple[int | None, bool]:
        """Where the markup ends, if it is next, and whether more text would leave that so."""
        text, at = self.text, self.at
        for atom in atoms(markup):
            at = self._end_of(GAP, at)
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


class Untyped(str):
    """A value whose spelling does not say whether it is a string."""


class Bare(str):
    """A value without quotes: a number, a truth value or null, unless the model has slipped."""

    @property
    def json(self) -> str:
        return _PYTHON_WORDS.get(self, self)

    @property
    def kind(self) -> str:
        """Its JSON type. Empty if JSON has no such value."""
        return "number" if _NUMBER.fullmatch(self) else _KINDS.get(self.json, "")


class Items(NamedTuple):
    """XML elements that all have the `name` of a list's entries, which an object's key can too."""

    name: str
    items: list[Any]


def put(members: Json, key: str, value: Any, once: bool = False) -> None:
    """A key may be repeated with the same value, unless `once` says that a value could quote it."""
    if key in members and (once or (members[key], type(members[key])) != (value, type(value))):
        raise Malformed(f"it gives {key[:40]} twice")
    members[key] = value


def literal(text: str) -> Any:
    """The value that the whole text spells, or else the text as a plain string."""
    cursor = Cursor()
    cursor.add(text.strip())
    cursor.final = True
    try:
        next(Literals(cursor, strict=True).read())
    except StopIteration as done:
        if cursor.at == len(cursor.text):
            return done.value
    except Malformed:
        pass
    return str(text)


class Literals:
    """Reads values. `quote` is around strings without escapes; `strict` allows no bare word."""

    def __init__(
        self, cursor: Cursor, quote: str = "", python: bool = False, strict: bool = False
    ) -> None:
        self._cursor, self._quote, self._python, self._strict = cursor, quote, python, strict

    def read(self, depth: int = 0) -> Step[Any]:
        cursor = self._cursor
        if depth > DEEPEST:
            raise Malformed(TOO_DEEP)
        yield from cursor.run(SPACE)
        if (text := (yield from self._read_string())) is not None:
            return text
        if (yield from cursor.skip("{")):
            members = yield from self.read_members(depth)
            yield from self.close("}")
            return members
        if (yield from cursor.skip("[")):
            return (yield from self._read_items(depth))
        word = Bare((yield from cursor.run(_WORD)))
        if not word or (self._strict and not word.kind):
            raise cursor.fault(_NOT_JSON)
        return word

    def read_members(self, depth: int = 0) -> Step[Json]:
        """Between an object's braces."""
        cursor, members = self._cursor, self._cursor.open_object()
        while not (yield from cursor.sees("}")):
            yield from cursor.run(SPACE)
            key = yield from self._read_string()
            if key is None and (self._strict or not (key := (yield from cursor.run(_KEY)).strip())):
                raise cursor.fault(_NOT_JSON)
            yield from self.close(":")
            cursor.start_value(key)
            put(members, key, (yield from self.read(depth + 1)))
            if not (yield from cursor.skip(",")):
                break
        cursor.objects.pop()
        return members

    def close(self, character: str) -> Step[None]:
        yield from self._cursor.run(SPACE)
        if not (yield from self._cursor.skip(character)):
            raise self._cursor.fault(_NOT_JSON)

    def _read_items(self, depth: int) -> Step[list[Any]]:
        items = []
        while not (yield from self._cursor.sees("]")):
            items.append((yield from self.read(depth + 1)))
            if not (yield from self._cursor.skip(",")):
                break
        yield from self.close("]")
        return items

    def _read_string(self) -> Step[str | None]:
        cursor = self._cursor
        if self._quote and (yield from cursor.skip(self._quote)):
            return (yield from cursor.until(self._quote))
        if (yield from cursor.next_character()) not in _IN_STRING:
            return None
        quote = yield from cursor.take()
        return unescaped((yield from read_quoted(cursor, quote)), self._python or quote == "'")


def read_quoted(cursor: Cursor, quote: str) -> Step[str]:
    """With its escapes, up to the next quote that has none, which is passed."""
    parts = []
    while True:
        parts.append((yield from cursor.run(_IN_STRING[quote])))
        if (character := (yield from cursor.take())) == quote:
            return "".join(parts)
        parts.append(character + (yield from cursor.take()))


def unescaped(spelled: str, python: bool) -> str:
    """An escape that does not exist shows that the model wrote its backslashes as they are."""
    escape = _PYTHON_ESCAPE if python else _JSON_ESCAPE
    if "\\" not in escape.sub("", spelled):
        text = escape.sub(_character, spelled)
        return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
    if _MEANT_AS_ESCAPE.search(_WINDOWS_PATH.sub("", spelled)):
        raise Malformed("a string escapes some of its backslashes and not others")
    return spelled


def unescaped_start(spelled: str) -> str:
    """As much of an unfinished JSON string as `unescaped` will give, if it takes the whole."""
    whole = _WHOLE_ESCAPES.match(spelled)
    start = whole[0] if whole else ""
    if _MEANT_AS_ESCAPE.search(_WINDOWS_PATH.sub("", start)):
        return unescaped(start, python=False)
    return start.partition("\\")[0]


def _character(escape: re.Match[str]) -> str:
    letter, digits = escape[1][0], escape[1][1:]
    return chr(int(digits, 16)) if digits else _LETTERS.get(letter, letter)


def referred(reference: Any, root: Any) -> Any:
    """What a `$ref` points to within its own schema, or None."""
    start, *keys = str(reference).split("/")
    schema = root if start == "#" else None
    for key in keys:
        if isinstance(schema, list):
            schema = {str(index): item for index, item in enumerate(schema)}
        key = key.replace("~1", "/").replace("~0", "~")
        schema = schema.get(key) if isinstance(schema, dict) else None
    return schema
