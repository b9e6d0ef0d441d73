"""The start of a call's arguments, as JSON, while the model is still writing them.

It holds only what no later text can change: the values that are whole, and the settled start of a
string that is an argument itself. The closing brace is never part of it.
"""

import re

from thinkchat.prompt.calls.bodies import kinds_of, spell
from thinkchat.prompt.calls.format import Body, Braces, Elements, Envelope, Tags
from thinkchat.prompt.calls.values import Cursor, Filling, unescaped_start

_NULL = re.compile(r"\s*\S{0,4}\s*")  # It may yet be null, or None.


def being_called(body: Body, cursor: Cursor, name: str) -> tuple[str, Filling | None]:
    """The function and its arguments so far. `name` is the one that stood before them, if any."""
    if not isinstance(body, Envelope):
        return name, next(iter(cursor.objects), None)
    if len(cursor.objects) < 2:
        return "", None
    call, arguments = cursor.objects[:2]
    if body.name_key is None:
        return call.key or "", arguments
    named = call.members.get(body.name_key)
    in_place = call.key in (body.arguments_key, "arguments", "parameters")
    return named if in_place and type(named) is str else "", arguments


def arguments_so_far(body: Body, cursor: Cursor, arguments: Filling, parameters: object) -> str:
    members, key = arguments.members, arguments.key
    if key is not None and key not in members:
        kinds = kinds_of(key, parameters)
        text = (
            _settled(body, cursor.since(arguments.start)) if kinds - {"null"} == {"string"} else ""
        )
        if text and not ("null" in kinds and _NULL.fullmatch(text)):
            return spell(members | {key: text}, parameters).removesuffix('"}')
    return spell(members, parameters).removesuffix("}")


def _settled(body: Body, written: str) -> str:
    """The start of a string, from what is written of it. Empty if it may be something else."""
    value = written.lstrip()
    match body:
        case Tags(verbatim=(opener, closer)) if value.startswith(opener):
            return value.removeprefix(opener).rstrip(closer)
        case Tags(key_end=key_end):  # The last whitespace may be the template's padding.
            return written.removeprefix(key_end[len(key_end.rstrip()) :]).rstrip()
        case Elements(prefix=prefix):
            return "" if value.startswith(prefix + "<") else written
        case Braces(quote=quote) if quote and value.startswith(quote):
            return value.removeprefix(quote)
    return unescaped_start(value[1:]) if value.startswith('"') else ""
