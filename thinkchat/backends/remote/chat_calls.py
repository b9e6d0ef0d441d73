"""Tool calls on the chat route, where the server renders and parses them."""

import json

from msgspec import Struct

from thinkchat.backends.remote.data import Json, at, count_at, text_at
from thinkchat.errors import Unsupported
from thinkchat.messages import ToolCall
from thinkchat.openai import new_call_id
from thinkchat.prompt.calls.tidy import decoded
from thinkchat.request import Tools


def tool_fields(tools: Tools | None, native: bool) -> Json:
    if not tools:
        return {}
    fields: Json = {"tools": list(tools.offered)}
    if not (tools.parallel or native):
        fields["parallel_tool_calls"] = False
    if not tools.required:
        return fields
    if native:
        raise Unsupported('This server cannot be made to call a tool: use tool_choice "auto".')
    named = {"type": "function", "function": {"name": tools.named}}
    return fields | {"tool_choice": named if tools.named else "required"}


def parse_arguments(messages: list[Json]) -> None:
    """In place, for a server that takes them as objects."""
    for message in messages:
        for call in message.get("tool_calls", ()):
            call["function"]["arguments"] = decoded(call["function"]["arguments"])


class _Call(Struct):
    id: str
    name: str = ""
    arguments: str = ""


class CallPieces:
    """Joins the pieces of a stream's calls. Not every server numbers them."""

    def __init__(self) -> None:
        self._calls: list[_Call] = []
        self._by_index: dict[int | None, _Call] = {}

    def add(self, piece: Json) -> None:
        index, name = count_at(piece, "index"), text_at(piece, "function.name")
        call, given_id = self._by_index.get(index), text_at(piece, "id")
        if not call or (name and call.name and (index is None or given_id not in ("", call.id))):
            self._by_index[index] = call = _Call(given_id or new_call_id())
            self._calls.append(call)
        arguments = at(piece, "function.arguments") or ""
        call.name = call.name or name
        call.arguments += arguments if isinstance(arguments, str) else json.dumps(arguments)

    def whole(self) -> list[ToolCall]:
        return [ToolCall(each.id, each.name, each.arguments or "{}") for each in self._calls]
