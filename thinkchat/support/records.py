"""Immutable records, to and from plain data, with errors that name the key."""

import difflib
import re
from collections.abc import Iterable
from typing import Any, Self, TypeVar, get_args, get_origin

import msgspec
from msgspec import inspect, structs

from thinkchat.support.errors import ThinkchatError
from thinkchat.support.text import one_line

T = TypeVar("T")
_KEY = re.compile(r"[\w .-]{0,12}|[a-z_ -]{0,24}")
_WANTED = {
    inspect.StrType: "text",
    inspect.IntType: "a whole number",
    inspect.FloatType: "a number",
    inspect.BoolType: "true or false",
    inspect.DateType: "a date such as 2026-01-31",
    inspect.VarTupleType: "a list",
    inspect.TupleType: "a pair",
}


class Record(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """The base of every value that is stored, or read from a file or another process.

    Events and other small values use it too, since each dataclass adds a millisecond to the start.
    """

    def replace(self, **changes: Any) -> Self:
        return structs.replace(self, **changes)


class RecordError(ThinkchatError):
    """Data that does not fit its record. `keys` leads to the value, which `discreet` omits."""

    def __init__(self, problem: str, *keys: str, discreet: str | None = None) -> None:
        super().__init__(problem)
        self.problem, self.discreet = problem, discreet or problem
        self.keys = list(keys)

    def __str__(self) -> str:
        return f"{'.'.join(self.keys) or 'the content'} {self.problem}"

    def in_file(self, name: object, toml: str) -> ThinkchatError:
        """The same error, with the key as the file spells it and the line where it stands.

        A key unlike any of ours is not repeated: it may be a secret on the wrong side of the sign.
        """
        self.keys = [
            key for key in self.keys[:-1] if re.search(rf"\b{re.escape(key)}[].]", toml)
        ] + (self.keys[-1:])
        position = -1
        for key in self.keys:
            place = re.compile(rf"""(?m)(^|[{{,.[])[ \t]*["']?{re.escape(key)}["']?[ \t]*[]=.]""")
            if match := place.search(toml, max(position - 1, 0)):
                position = match.end()
        line = f", line {toml.count(chr(10), 0, position) + 1}" if position >= 0 else ""
        if self.keys and not _KEY.fullmatch(self.keys[-1]):
            self.keys[-1] = "[hidden]"
        return ThinkchatError(f"{name}{line}: {self}.")


def dump(value: Any) -> Any:
    return msgspec.to_builtins(value)


def load(kind: type[T], data: Any) -> T:
    try:
        return msgspec.convert(data, kind)
    except msgspec.ValidationError:
        raise _fault(kind, data) from None


def load_flat(kind: type[T], data: dict[str, Any], *groups: str) -> T:
    """For files that keep the keys of the inner records named in `groups` at their top level."""
    types = _field_types(kind)
    homes = {key: group for group in groups for key in _field_types(types[group])}
    known = [*(key for key in types if key not in groups), *homes]
    nested: dict[str, Any] = {group: {} for group in groups}
    for key, value in data.items():
        if key not in known:
            raise _unknown(key, known)
        (nested[homes[key]] if key in homes else nested)[key] = value
    return load(kind, nested)


def _field_types(kind: Any) -> dict[str, Any]:
    return {field.name: field.type for field in structs.fields(kind)}


def _unknown(key: str, known: Iterable[str]) -> RecordError:
    close = difflib.get_close_matches(key.lower(), list(known), 1)
    hint = f"did you mean {close[0]}?" if close else f"the keys are {', '.join(known)}"
    return RecordError(f"is not a known key ({hint})", key)


def _fault(kind: Any, data: Any) -> RecordError:
    """Find the value that was refused. msgspec's own message leaves out the keys of tables."""
    if type(None) in get_args(kind):
        kind = get_args(kind)[0]
    info = inspect.type_info(kind)
    inner: dict[str, tuple[Any, Any]] = {}
    if isinstance(info, inspect.StructType) and isinstance(data, dict):
        types = _field_types(kind)
        if unknown := [key for key in data if key not in types]:
            return _unknown(unknown[0], types)
        if missing := [f.name for f in info.fields if f.required and f.name not in data]:
            return RecordError(f"lacks the key {missing[0]}")
        inner = {key: (types[key], value) for key, value in data.items()}
    elif get_origin(kind) is dict and isinstance(data, dict):
        inner = {key: (get_args(kind)[1], value) for key, value in data.items()}
    elif get_origin(kind) is tuple and isinstance(data, list):
        inner = {str(index): (get_args(kind)[0], value) for index, value in enumerate(data)}
    for key, (inner_kind, value) in inner.items():
        try:
            load(inner_kind, value)
        except RecordError as error:
            return RecordError(error.problem, key, *error.keys, discreet=error.discreet)
    shown = "a table or list" if isinstance(data, dict | list) else one_line(repr(data), 40)
    wanted = f"must be {_wanted(info, data)}"
    return RecordError(f"{wanted}, not {shown}", discreet=wanted)


def _wanted(info: inspect.Type, value: Any) -> str:
    if isinstance(info, inspect.LiteralType):
        return " or ".join(map(repr, reversed(info.values)))
    if isinstance(info, inspect.IntType | inspect.FloatType) and info.ge is not None:
        numbers = (int,) if isinstance(info, inspect.IntType) else (int, float)
        if type(value) in numbers:
            return f"at least {info.ge}" if info.le is None else f"from {info.ge} to {info.le}"
    if isinstance(info, inspect.UnionType):
        return "a table of a known type"
    return _WANTED.get(type(info), "a table")
