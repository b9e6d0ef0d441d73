"""Reading a server's JSON and its streams, the same however the bytes are cut.

Servers mislabel their content type, so each line shows for itself whether it belongs to
server-sent events, to JSON lines or to one plain JSON reply.
"""

import codecs
import json
import re
from collections.abc import Iterator, Mapping
from typing import Any

import msgspec

from thinkchat.support.errors import ThinkchatError
from thinkchat.support.files import MB, NESTING_LIMIT, TooComplex, parse_json, too_deep
from thinkchat.support.text import size_label

Json = dict[str, Any]
LINE_LIMIT = 8 * MB
_NOT_JSON = object()
_PLAIN_TYPES = b"", b"message"
_ARGUMENTS_OBJECT = re.compile(r'(?<!\\)"arguments"\s*:\s*(?=\{)')


def at(value: Any, path: str) -> Any:
    """Follow a dotted path, in which 0 is the first item of a list."""
    if type(value) is dict and "." not in path:  # Most calls, and several for each token.
        return value.get(path)
    for key in path.split("."):
        if isinstance(value, dict):
            value = value.get(key)
        elif key == "0" and isinstance(value, list) and value:
            value = value[0]
        else:
            return None
    return value


def text_at(value: Any, *paths: str) -> str:
    for path in paths:
        if isinstance(found := at(value, path), str) and found:
            return found
    return ""


def count_at(value: Any, *paths: str) -> int | None:
    for path in paths:
        if type(found := at(value, path)) is int and 0 <= found < 2**53:
            return found
    return None


def records(value: Any) -> list[Json]:
    return [item for item in value if isinstance(item, dict)] if isinstance(value, list) else []


def records_at(value: Any, path: str) -> list[Json]:
    return records(at(value, path))


def nested(path: str, value: Any) -> Json:
    key, _, rest = path.partition(".")
    return {key: nested(rest, value) if rest else value}


def merged(*layers: Mapping[str, Any]) -> Json:
    """Later layers win, and tables within them are merged too."""
    result: Json = {}
    for layer in layers:
        for key, value in layer.items():
            both = isinstance(value, dict) and isinstance(result.get(key), dict)
            result[key] = merged(result[key], value) if both else value
    return result


class Unreadable(Exception):
    """Carries bytes that are no part of any stream format, such as an HTML page."""


def read_json(data: bytes) -> Any:
    """None if it is not JSON."""
    value = _parse(data)
    return None if value is _NOT_JSON else value


def _parse(data: bytes) -> Any:
    value = _decode(data)
    has_calls = isinstance(value, dict) and b'"tool_calls"' in data
    return _decode(_quote_arguments(data)) if has_calls else value


def _quote_arguments(data: bytes) -> bytes:
    """Arguments that come as an object become its text: decoding would respell their numbers."""
    text, done, parts = data.decode(errors="replace"), 0, []
    while match := _ARGUMENTS_OBJECT.search(text, done):
        end = json.JSONDecoder().raw_decode(text, match.end())[1]
        parts += [text[done : match.end()], json.dumps(text[match.end() : end])]
        done = end
    return "".join([*parts, text[done:]]).encode()


def _decode(data: bytes) -> Any:
    shallow = data.count(b"[") + data.count(b"{") <= NESTING_LIMIT
    if shallow:
        try:
            return msgspec.json.decode(data)  # Several times quicker, but strict.
        except ValueError:
            pass
    try:
        value = parse_json(data.decode(errors="replace"), "The reply")
    except TooComplex:
        pass
    except ThinkchatError:
        return _NOT_JSON
    else:
        if shallow or not too_deep(value):
            return value
    raise ThinkchatError(
        f"The server sent JSON that is nested over {NESTING_LIMIT} deep or holds a huge number."
    )


class StreamReader:
    """Turns bytes into JSON objects, until [DONE]. A comment comes out as {"comment": text}."""

    def __init__(self) -> None:
        self.done = False
        self._line = bytearray()
        self._after_return = False
        self._event = bytearray()  # Data lines that are not a whole JSON value yet.
        self._other = bytearray()  # Lines that are not server-sent events.
        self._type = b""  # Of the event that is being read.
        self._yielded = False

    def feed(self, data: bytes) -> Iterator[Json]:
        if not data:
            return
        trimmed = data.removeprefix(b"\n") if self._after_return else data
        self._after_return = data.endswith(b"\r")
        for part in trimmed.splitlines(keepends=True):
            if self.done:
                return
            if part == b"\n" and not (self._line or self._event):  # Every second line.
                self._type = b""
                continue
            self._line += part
            if len(self._line) + len(self._event) + len(self._other) > LINE_LIMIT:
                raise ThinkchatError(
                    f"The server sent a line or event over the limit of {size_label(LINE_LIMIT)}."
                )
            if part[-1] in b"\r\n" and (value := self._end_line()) is not None:
                yield value

    def finish(self) -> Iterator[Json]:
        """An event that was cut short is dropped: the missing finish reason will tell."""
        if self.done:
            return
        if self._line and (value := self._end_line()) is not None:
            yield value
        if isinstance(value := _parse(bytes(self._event or self._other)), dict):
            yield value
        elif self._other and not self._yielded:
            raise Unreadable(bytes(self._other))

    def _end_line(self) -> Json | None:
        line = bytes(self._line).rstrip(b"\r\n").removeprefix(codecs.BOM_UTF8)
        self._line.clear()
        name, colon, rest = line.partition(b":")
        if not line:
            return self._end_event()
        if colon and name in (b"data", b"error"):
            self._type = name if name == b"error" else self._type
            return self._data(rest.strip())
        if not name:
            return {"comment": rest.strip().decode(errors="replace")}
        if name in (b"event", b"id", b"retry", b"data"):
            self._type = rest.strip() if name == b"event" else self._type
        elif not self._other and isinstance(value := _parse(line), dict):
            return self._deliver(value)
        elif line.strip():
            self._other += line + b"\n"
        return None

    def _data(self, data: bytes) -> Json | None:
        if data == b"[DONE]" and not self._event:
            self.done = True
        # Not waiting for the blank line, which some servers leave out.
        elif not self._event and (value := _parse(data)) is not _NOT_JSON:
            return self._deliver(value)
        elif data:
            self._event += data + b"\n"
        return None

    def _end_event(self) -> Json | None:
        event, found = bytes(self._event), None
        self._event.clear()
        if event and (value := _parse(event)) is not _NOT_JSON:
            found = self._deliver(value)
        elif event and self._type == b"error":
            found = self._deliver(event.decode(errors="replace"))
        elif event and self._type in _PLAIN_TYPES:
            raise Unreadable(event)
        self._type = b""
        return found

    def _deliver(self, value: Any) -> Json | None:
        self._yielded = True
        fields = value if isinstance(value, dict) else {}
        if self._type == b"error":
            return fields if "error" in fields else {"error": value}
        # Other types, such as ping, are not for us, unless that is the server's name for a chunk.
        wanted = self._type in _PLAIN_TYPES or "choices" in fields or "usage" in fields
        return value if wanted and isinstance(value, dict) else None
