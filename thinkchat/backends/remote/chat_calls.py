"""Tool calls on the chat route, where the server renders and parses them."""

import json
from typing import Any

from msgspec import Struct

from thinkchat.backends.events import Called, Miscalled
from thinkchat.backends.remote.kinds import ChatApi
from thinkchat.backends.remote.stream import Json, at, count_at, read_json, records, text_at
from thinkchat.core.messages import Message, ToolCall, Transcript
from thinkchat.core.openai import new_call_id
from thinkchat.core.request import Tools
from thinkchat.prompt.calls.convention import with_decoded_arguments
from thinkchat.prompt.quoting import Code
from thinkchat.support.errors import Unsupported


def tool_fields(tools: Tools | None, how: ChatApi) -> Json:
    """Where `tool_choice` cannot say which functions may be called, only those are sent."""
    if not tools:
        return {}
    if tools.required and not how.tool_choice:
        raise Unsupported('This server cannot be made to call a tool: use tool_choice "auto".')
    fields: Json = {"tools": list(tools.offered)}
    if not (tools.parallel or how.native_calls):
        fields["parallel_tool_calls"] = False
    choices = tools.choices
    listed = [{"type": "function", "function": {"name": name}} for name in choices]
    if tools.named and how.tool_choice in ("named", "listed"):
        return fields | {"tool_choice": listed[0]}
    if tools.allowed and how.tool_choice == "listed":
        allowed = {"mode": "required" if tools.required else "auto", "tools": listed}
        return fields | {"tool_choice": {"type": "allowed_tools", "allowed_tools": allowed}}
    by_name = zip(tools.names, tools.offered, strict=True)
    fields["tools"] = [tool for name, tool in by_name if name in choices]
    return fields | {"tool_choice": "required"} if tools.required else fields


def as_ollama_takes_them(messages: list[Json]) -> list[Json]:
    """With arguments as objects, and each result under the name of its function."""
    names, written = {}, []
    for message in messages:
        if calls := list(map(with_decoded_arguments, message.get("tool_calls", ()))):
            for call in calls:
                function = call["function"]
                names[call.get("id")] = function["name"]
                if not isinstance(function["arguments"], dict):  # Or it refuses the conversation.
                    function["arguments"] = {"arguments": function["arguments"]}
            message = message | {"tool_calls": calls}
        elif message["role"] == "tool" and (name := names.get(message.get("tool_call_id"))):
            message = message | {"tool_name": name}
        written.append(message)
    return written


class _Call(Struct):
    id: str
    quoted: bool
    name: str = ""
    arguments: str = ""


class CallPieces:
    """Joins the pieces of a stream's calls. Not every server numbers them."""

    def __init__(self, tools: Tools | None) -> None:
        self._choices = tools.choices if tools and (tools.named or tools.allowed) else None
        self._calls: list[_Call] = []
        self._by_index: dict[int | None, _Call] = {}

    def __bool__(self) -> bool:
        return bool(self._calls)

    def add(self, piece: Json, answer: list[str]) -> None:
        """Take a piece of a call, which follows the text in `answer`."""
        index, name = count_at(piece, "index"), text_at(piece, "function.name")
        call, given_id = self._by_index.get(index), text_at(piece, "id")
        if not call or (name and call.name and (index is None or given_id not in ("", call.id))):
            call = _Call(given_id or new_call_id(), quoted=_ends_in_code("".join(answer)))
            self._by_index[index] = call
            self._calls.append(call)
        call.name = call.name or name
        if (arguments := at(piece, "function.arguments")) is not None:
            call.arguments += arguments if isinstance(arguments, str) else json.dumps(arguments)

    def whole(self, at_limit: bool) -> list[Called | Miscalled]:
        events: list[Called | Miscalled] = []
        for call in self._calls:
            cut_off = at_limit and call is self._calls[-1]
            arguments = call.arguments if call.arguments.strip() or cut_off else "{}"
            if problem := self._problem(call, arguments):
                events.append(Miscalled(f"{call.name}({call.arguments})", problem))
            else:
                events.append(Called(ToolCall(call.id, call.name, arguments)))
        return events

    def _problem(self, call: _Call, arguments: str) -> str:
        if call.quoted:
            return "the server took it out of a code block, where it is only quoted"
        if not call.name:
            return "it names no function"
        if self._choices and call.name not in self._choices:
            return f"tool_choice does not allow {call.name}"
        try:
            # NaN and Infinity are not JSON, and `int` refuses them.
            value = json.loads(arguments, object_pairs_hook=_unique, parse_constant=int)
        except KeyError as repeated:
            return f"its arguments repeat the key {repeated}"
        except (ValueError, RecursionError):
            return "its arguments are not valid JSON"
        return "" if isinstance(value, dict) else "its arguments are not a JSON object"


def _ends_in_code(answer: str) -> bool:
    """Servers trim the text before a call, so only a fence or an opening backtick is sure."""
    return Code(f"{answer}\n").quotes() or (answer.endswith("`") and Code(answer).quotes())


def _unique(pairs: list[tuple[str, Any]]) -> Json:
    table = {}
    for key, value in pairs:
        if key in table:
            raise KeyError(key)
        table[key] = value
    return table


class Details:
    """A reply's `reasoning_details`: blocks, often signed, that a tool loop must send back whole.

    They travel as the reply's transcript, which only the same model can take.
    """

    def __init__(self, model: str) -> None:
        self._fingerprint = f"reasoning_details:{model}"
        self._blocks: list[Json] = []

    def of(self, reply: Message) -> list[Json]:
        own = reply.transcript and reply.transcript.template == self._fingerprint
        return (
            records(read_json(reply.transcript.text.encode())) if reply.transcript and own else []
        )

    def add(self, piece: Json) -> None:
        """The text of a block streams in pieces, and its signature ends it."""
        key = {"reasoning.text": "text", "reasoning.summary": "summary"}.get(text_at(piece, "type"))
        last = self._blocks[-1] if self._blocks else {}
        same = all(last.get(name) == piece.get(name) for name in ("type", "index"))
        if key and same and not last.get("signature"):
            text = text_at(last, key) + text_at(piece, key)
            last |= {name: value for name, value in piece.items() if value} | {key: text}
        else:
            self._blocks.append(dict(piece))

    def transcript(self) -> Transcript | None:
        text = json.dumps(self._blocks, ensure_ascii=False)
        return Transcript(text, self._fingerprint) if self._blocks else None
