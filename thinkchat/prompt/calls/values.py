"""Reading JSON and Python's literals, so that every value keeps the model's spelling."""

import re
from typing import Any

from thinkchat.openai import Json
from thinkchat.prompt.calls.cursor import SPACE, Cursor, Malformed, Step

DEEPEST = 64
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
_WINDOWS_PATH = re.compile(r"""\b[A-Za-z]:(?:\\[^\s\\"']+)+""")
_MEANT_AS_ESCAPE = re.compile(r"""\\(?:['"\\nrt]|u[0-9a-fA-F]{4})""")


class Untyped(str):
    """A value whose spelling does not say whether it is a string."""


class Bare(str):
    """A value without quotes: a number, a truth value or null, unless the model has slipped."""

    @property
    def json(self) -> str:
        return _PYTHON_WORDS.get(self, self)

    @property
    def kind(self) -> str:
        """Empty if JSON has no such value."""
        return "number" if _NUMBER.fullmatch(self) else _KINDS.get(self.json, "")


class Items(list[Any]):
    """XML elements that all have the `name` of a list's entries, which an object's key can too."""

    name = ""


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
    """`quote` is a marker around strings that have no escapes. `strict` allows no bare word."""

    def __init__(
        self, cursor: Cursor, quote: str = "", python: bool = False, strict: bool = False
    ) -> None:
        self._cursor, self._quote, self._python, self._strict = cursor, quote, python, strict

    def read(self, depth: int = 0) -> Step[Any]:
        cursor = self._cursor
        if depth > DEEPEST:
            raise Malformed("its arguments are nested too deeply")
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
        cursor, members = self._cursor, Json()
        while not (yield from cursor.sees("}")):
            yield from cursor.run(SPACE)
            key = yield from self._read_string()
            if key is None and (self._strict or not (key := (yield from cursor.run(_KEY)).strip())):
                raise cursor.fault(_NOT_JSON)
            yield from self.close(":")
            put(members, key, (yield from self.read(depth + 1)))
            if not (yield from cursor.skip(",")):
                break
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


def _character(escape: re.Match[str]) -> str:
    letter, digits = escape[1][0], escape[1][1:]
    return chr(int(digits, 16)) if digits else _LETTERS.get(letter, letter)
