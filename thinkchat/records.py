"""Dataclasses to and from plain data, with errors that name the key.

Validation libraries cost more start-up time than the whole of this package.
"""

import dataclasses
import difflib
import math
import re
from collections.abc import Callable
from datetime import date
from functools import cache
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, TypeVar, Union, get_args, get_origin, get_type_hints

from thinkchat.errors import ThinkchatError
from thinkchat.text import one_line

T = TypeVar("T")
_Reader = Callable[[Any], Any]
_NAMES = {str: "text", int: "a whole number", float: "a number", bool: "true or false"}


class RecordError(ThinkchatError):
    """`keys` leads to the offending value."""

    def __init__(self, problem: str) -> None:
        super().__init__(problem)
        self.problem = problem
        self.keys: list[str] = []

    def __str__(self) -> str:
        return f"{'.'.join(self.keys) or 'the content'} {self.problem}"

    def in_file(self, name: object, toml: str) -> ThinkchatError:
        """The same error, with the key as the file spells it and the line where it stands."""
        self.keys = [
            key for key in self.keys[:-1] if re.search(rf"\b{re.escape(key)}[].]", toml)
        ] + (self.keys[-1:])
        position = -1
        for key in self.keys:
            place = re.compile(rf"""(?m)(^|[{{,.[])[ \t]*["']?{re.escape(key)}["']?[ \t]*[]=.]""")
            if match := place.search(toml, max(position - 1, 0)):
                position = match.end()
        line = f", line {toml.count(chr(10), 0, position) + 1}" if position >= 0 else ""
        return ThinkchatError(f"{name}{line}: {self}.")


def dump(value: Any) -> Any:
    if isinstance(value, tuple | list):
        return [item if type(item) is int else dump(item) for item in value]
    if isinstance(value, dict):
        return {key: dump(item) for key, item in value.items()}
    if dataclasses.is_dataclass(value):
        return {item.name: dump(getattr(value, item.name)) for item in dataclasses.fields(value)}
    return value.isoformat() if isinstance(value, date) else value


def load(kind: type[T], data: Any) -> T:
    value: T = _reader(kind)(data)  # type: ignore[arg-type]
    return value


def load_flat(kind: type[T], data: dict[str, Any], *groups: str) -> T:
    """For files that keep the keys of the inner records named in `groups` at their top level."""
    hints = get_type_hints(kind)
    homes = {key: group for group in groups for key in get_type_hints(hints[group])}
    outer = [key for key in hints if key not in groups]
    nested: dict[str, Any] = {group: {} for group in groups}
    for key, value in data.items():
        if key in homes:
            nested[homes[key]][key] = value
        else:
            nested[key] = (
                value if key in outer else _at(key, _unknown(key, [*outer, *homes]), value)
            )
    return load(kind, nested)


def _unknown(key: str, known: list[str]) -> _Reader:
    def refuse(_: Any) -> Any:
        close = difflib.get_close_matches(key.lower(), known, 1)
        hint = f"did you mean {close[0]}?" if close else f"the keys are {', '.join(known)}"
        raise RecordError(f"is not a known key ({hint})")

    return refuse


def _wrong(value: Any, wanted: str) -> RecordError:
    shown = "a table or list" if isinstance(value, dict | list) else one_line(repr(value), 40)
    return RecordError(f"must be {wanted}, not {shown}")


def _at(key: object, read: _Reader, value: Any) -> Any:
    try:
        return read(value)
    except RecordError as error:
        error.keys.insert(0, str(key))
        raise


@cache
def _reader(kind: Any) -> _Reader:
    origin, arguments = get_origin(kind), get_args(kind)
    if kind is Any:
        return lambda value: value
    if origin in (Union, UnionType):
        read = _reader(next(each for each in arguments if each is not NoneType))
        return lambda value: None if value is None else read(value)
    if origin is Annotated:
        return _bounded(_reader(arguments[0]), arguments[1].low, arguments[1].high)
    if origin is Literal:
        return _one_of(arguments)
    if origin is tuple:
        return _sequence(_reader(arguments[0]), None if ... in arguments else len(arguments))
    if origin is dict:
        return _mapping(_reader(arguments[1]))
    if kind is date:
        return _date
    return _record(kind) if dataclasses.is_dataclass(kind) else _scalar(kind)


def _scalar(kind: Any) -> _Reader:
    def read(value: Any) -> Any:
        if kind is float and type(value) is int and abs(value) < 2**63:
            return float(value)
        if type(value) is not kind or (kind is float and not math.isfinite(value)):
            raise _wrong(value, _NAMES[kind])
        return value

    return read


def _date(value: Any) -> date:
    try:
        return date.fromisoformat(value)
    except (TypeError, ValueError):
        raise _wrong(value, "a date such as 2026-01-31") from None


def _bounded(inner: _Reader, low: float, high: float) -> _Reader:
    def read(value: Any) -> Any:
        number = inner(value)
        if not low <= number <= high:
            raise _wrong(value, f"at least {low}" if math.isinf(high) else f"from {low} to {high}")
        return number

    return read


def _one_of(choices: tuple[Any, ...]) -> _Reader:
    def read(value: Any) -> Any:
        if value not in choices:
            raise _wrong(value, " or ".join(map(repr, choices)))
        return value

    return read


def _sequence(inner: _Reader, length: int | None) -> _Reader:
    def read(value: Any) -> Any:
        if not isinstance(value, list) or length not in (None, len(value)):
            raise _wrong(value, f"a list of {length}" if length else "a list")
        return tuple(_at(index, inner, item) for index, item in enumerate(value))

    return read


def _mapping(inner: _Reader) -> _Reader:
    def read(value: Any) -> Any:
        if not isinstance(value, dict):
            raise _wrong(value, "a table")
        return {key: _at(key, inner, item) for key, item in value.items()}

    return read


def _record(kind: Any) -> _Reader:
    hints = get_type_hints(kind, include_extras=True)
    readers = {item.name: _reader(hints[item.name]) for item in dataclasses.fields(kind)}
    required = [
        item.name
        for item in dataclasses.fields(kind)
        if item.default is item.default_factory is dataclasses.MISSING
    ]

    def read(value: Any) -> Any:
        if not isinstance(value, dict):
            raise _wrong(value, "a table")
        values = {
            k: _at(k, readers.get(k) or _unknown(k, list(readers)), item)
            for k, item in value.items()
        }
        if missing := [name for name in required if name not in values]:
            raise RecordError(f"lacks the key {missing[0]}")
        return kind(**values)

    return read
