"""Finding the body of a sample call in rendered text, and which family it belongs to."""

import json
import re
from typing import Any, NamedTuple

from thinkchat.prompt.calls.format import Body, Braces, Elements, Envelope, Keywords, Tags
from thinkchat.prompt.calls.markup import ID, KIND, MARKER, shared_start, tags

# In the order of the alphabet, since some templates sort keys.
ARGUMENTS = {"qzkeya": "Qzone", "qzkeyb": 7351, "qzkeyc": "Qzlast"}
_IN_ORDER = re.compile("(.*?)".join(f"{key}(.*?){each}" for key, each in ARGUMENTS.items()), re.S)
_ID = re.compile(r"\b(call)?\d+\b")
_ID_BEFORE = re.compile(rf"\bcall\d+\s*(?:{MARKER.pattern})\s*\Z")


class Shape(NamedTuple):
    body: Body
    start: int
    end: int
    before_name: str
    after_name: str


def find_shape(text: str, name: str) -> Shape | None:
    """Of the call to `name` with ARGUMENTS."""
    start = text.find(name)
    pairs = _IN_ORDER.search(text, start) if start >= 0 else None
    if not pairs:
        return None
    end = start + len(name)
    shape = _envelope(text, start, end) or _braces(text, start, end, pairs)
    shape = shape or _keywords(text, start, end, pairs) or _elements(text, start, end, pairs)
    shape = shape or _tags(text, start, end, pairs)
    if shape and (own_id := _ID_BEFORE.search(text, max(0, start - 100), shape.start)):
        shape = shape._replace(start=own_id.start(), before_name=own_id[0] + shape.before_name)
    return shape and shape._replace(
        before_name=_ID.sub(ID, shape.before_name), after_name=_ID.sub(ID, shape.after_name)
    )


def _json_at(text: str, start: int) -> tuple[Any, int]:
    try:
        return json.JSONDecoder().raw_decode(text, start)
    except (ValueError, RecursionError):
        return None, start


def _envelope(text: str, start: int, end: int) -> Shape | None:
    brace, name = text.rfind("{", 0, start), text[start:end]
    call, call_end = _json_at(text, brace) if brace >= 0 else (None, 0)
    if not isinstance(call, dict):
        return None
    name_key = next((key for key, value in call.items() if value == name), None)
    arguments_key = next((key for key, value in call.items() if value == ARGUMENTS), None)
    if not (arguments_key == name or (name_key and arguments_key)):
        return None
    body = Envelope(name_key, arguments_key if name_key else None)
    return Shape(body, brace, call_end, text[brace:start], text[end : text.find("{", end)])


def _braces(text: str, start: int, end: int, pairs: re.Match[str]) -> Shape | None:
    brace = text.rfind("{", end, pairs.start())
    if brace < 0:
        return None
    arguments, arguments_end = _json_at(text, brace)
    if arguments == ARGUMENTS:
        return Shape(Braces(), start, arguments_end, "", text[end:brace])
    quote = pairs[1].removeprefix(pairs[3]).strip()
    if MARKER.fullmatch(quote) and text.startswith(quote + "}", pairs.end()):
        return Shape(Braces(quote), start, pairs.end() + len(quote + "}"), "", text[end:brace])
    return None


def _keywords(text: str, start: int, end: int, pairs: re.Match[str]) -> Shape | None:
    quoted = re.fullmatch(r"=(['\"])", pairs[1])
    if not (quoted and text[end : pairs.start()] == "(" and pairs[4].strip() == ","):
        return None
    return Shape(Keywords(), start, pairs.end() + len(quoted[1]), "", "(")


def _elements(text: str, start: int, end: int, pairs: re.Match[str]) -> Shape | None:
    prefix, closed, _ = pairs[2].partition("</qzkeya>")
    to_first_key, last = text[end : pairs.start()], f"{prefix}</qzkeyc>"
    if not (closed and to_first_key.endswith(f"{prefix}<") and text.startswith(last, pairs.end())):
        return None
    after_name = to_first_key.removesuffix(f"{prefix}<")
    return Shape(Elements(prefix), start, pairs.end() + len(last), "", after_name)


def _tags(text: str, start: int, end: int, pairs: re.Match[str]) -> Shape | None:
    key_end, to_next_key, typed_key_end = pairs[1], pairs[2], pairs[3]
    shared = tags(shared_start(to_next_key, text[pairs.end() :]))
    if not (first := next(filter(MARKER.match, shared), "")):
        return None
    padding, _, key_start = to_next_key.partition(first)
    value_end, key_start = padding + first, key_start.lstrip()
    to_first_key = text[end : pairs.start()]
    if not (key_start and key_end.strip() and to_first_key.endswith(key_start)):
        return None
    body = Tags(key_start, key_end, value_end, re.sub("number|integer", KIND, typed_key_end))
    after_name = to_first_key.removesuffix(key_start)
    return Shape(body, start, pairs.end() + len(value_end), "", after_name)
