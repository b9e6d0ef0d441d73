"""Handing tools, calls and results to a template in the shape that it takes."""

import json
import re
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import count
from typing import Any, Literal

from thinkchat.core.messages import Message, Part, ToolCall, ToolResult
from thinkchat.core.openai import Json, assistant_message
from thinkchat.core.request import Tools
from thinkchat.prompt.calls.format import ID, CallFormat
from thinkchat.support.errors import Unsupported
from thinkchat.support.files import too_deep

NO_REPLY = "…"
FIRST, SECOND = "qzfirst", "qzsecond"
_VALUES: dict[str, tuple[str, object]] = {
    "text": ("string", 'Say "é",\n  {twice} \\ <b>'),
    "digits": ("string", "12"),
    "count": ("integer", -3),
    "share": ("number", 0.5),
    "flag": ("boolean", True),
    "items": ("array", ["a", "b"]),
    "options": ("object", {"deep": [1, False]}),
}
_PARAMETERS = {"properties": {key: {"type": kind} for key, (kind, _) in _VALUES.items()}}


@dataclass(frozen=True)
class Inline:
    """The call that a template describes in its prose, though it renders none."""

    opening: str
    name_key: str
    arguments_key: str
    closing: str

    def spell(self, call: ToolCall) -> str:
        fields = {self.name_key: call.name, self.arguments_key: json.loads(call.arguments)}
        return self.opening + json.dumps(fields, ensure_ascii=False) + self.closing


@dataclass(frozen=True)
class Convention:
    """What one template needs of a conversation with tools, where templates differ."""

    listing: Literal["tools", "functions", "system"] = "tools"  # Where the tools go.
    string_arguments: bool = False
    null_content: bool = False  # Calls show only in a message whose content is None.
    inline: Inline | None = None
    takes_text: bool = True  # Before calls, in the same message.
    parallel: bool = True
    needs_reply: bool = False  # Between tool results and the user's next message.

    def variables(self, tools: Sequence[Json]) -> Json:
        if not tools or self.listing == "system":
            return {}
        if self.listing == "functions":
            return {"functions": json.dumps(tools, ensure_ascii=False, indent=2)}
        return {"tools": list(tools)}

    def write(self, system: str, messages: Iterable[Message], field: str | None) -> list[Json]:
        chat: list[Json] = [{"role": "system", "content": system}] if system else []
        names: dict[str, str] = {}
        for message in messages if self.parallel else one_at_a_time(list(messages)):
            if message.role == "user":
                if self.needs_reply and chat and chat[-1].keys() & {"tool_calls", "tool_call_id"}:
                    chat.append(assistant_message(NO_REPLY, "", field))
                chat.append({"role": "user", "content": message.content})
            elif message.role == "assistant":
                names |= {call.id: call.name for call in message.calls}
                chat.append(self._reply(message, field))
            for result in message.results:
                known = {"tool_call_id": result.call, "name": names.get(result.call, "tool")}
                chat.append({"role": "tool", **known, "content": result.content})
        return chat

    def _reply(self, message: Message, field: str | None) -> Json:
        text, calls = message.content, message.calls
        if calls and self.inline:
            text = "\n".join(filter(None, [text, *map(self.inline.spell, calls)]))
        if self.inline or not calls:
            return assistant_message(text, message.reasoning, field)
        reply = assistant_message(text if self.takes_text else "", message.reasoning, field)
        if self.null_content and not reply["content"]:
            reply["content"] = None
        return reply | {"tool_calls": list(map(self._call, calls))}

    def _call(self, call: ToolCall) -> Json:
        arguments: Any = call.arguments if self.string_arguments else json.loads(call.arguments)
        function = {"name": call.name, "arguments": arguments}
        return {"id": call.id, "type": "function", "function": function}


def answered(calls: Sequence[ToolCall], result: str = "", *said: Part) -> list[Message]:
    """A reply with these calls, and a message with their results."""
    results = tuple(ToolResult(call.id, result) for call in calls)
    return [Message("assistant", (*said, *calls)), Message("tool", results)]


def one_at_a_time(messages: Sequence[Message]) -> Iterator[Message]:
    """Each call in a reply of its own, followed by its result."""
    given: set[str] = set()
    for message, following in zip(messages, [*messages[1:], None], strict=True):
        calls = message.calls
        if len(calls) > 1:
            results = {part.call: part for part in following.results} if following else {}
            said = tuple(part for part in message.parts if not isinstance(part, ToolCall))
            for call in calls:
                yield Message("assistant", (*said, call))
                said = ()
                if call is not calls[-1] and call.id in results:
                    given.add(call.id)
                    yield Message("tool", (results[call.id],))
        elif message.role != "tool":
            yield message
        elif left := tuple(part for part in message.results if part.call not in given):
            yield Message("tool", left)


def call_id(number: int) -> str:
    """Nine letters and digits, which is all that some templates accept."""
    return f"call{number:05}"


def tidy_tool(tool: Json) -> Json:
    function = {
        key: value for key, value in tool.get("function", tool).items() if value is not None
    }
    parameters = function.get("parameters") or {}
    if isinstance(parameters, dict):
        parameters = {"type": "object"} | parameters
        parameters.setdefault("properties", {})
    function |= {"description": function.get("description", ""), "parameters": parameters}
    return {"type": "function", "function": function}


def spelled_out(tool: Json) -> Json:
    """With all that a schema may leave unsaid, for templates that count on it."""
    function = tool["function"]
    return tool | {"function": function | {"parameters": _whole(function["parameters"])}}


def _whole(schema: Any) -> Json:
    schema = schema if isinstance(schema, dict) else {}
    choices = schema.get("anyOf") or schema.get("oneOf")
    first = _whole(choices[0]) if choices and isinstance(choices, list) else {}
    whole: Json = {"description": ""} | first | schema
    kind = whole.get("type") or ("object" if whole.keys() & {"properties", "$ref"} else "string")
    kinds = kind if isinstance(kind, list) else [kind]
    whole["type"] = kind = next((name for name in kinds if name != "null"), "string")
    if whole.keys() & {"enum", "oneOf"} and not isinstance(whole.get("default", ""), str):
        whole["default"] = json.dumps(whole["default"])  # A template adds it to a string.
    if kind == "array":
        whole["items"] = _whole(whole.get("items"))
    if kind == "object":
        given = whole.get("properties")
        properties = given if isinstance(given, dict) else {}
        whole["properties"] = {key: _whole(inner) for key, inner in properties.items()}
        whole.setdefault("required", [])
        whole.setdefault("additionalProperties", not properties)
    return whole


def map_strings(value: Any, change: Callable[[str], str]) -> Any:
    if isinstance(value, dict):
        return {change(key): map_strings(inner, change) for key, inner in value.items()}
    if isinstance(value, list | tuple):
        return [map_strings(item, change) for item in value]
    return change(value) if isinstance(value, str) else value


def tidy_messages(messages: Sequence[Message]) -> Iterator[Message]:
    """Ids count the calls, so that a client's own cannot change the prompt."""
    numbers = count(1)
    waiting: dict[str, deque[str]] = {}  # Our ids, by the client's.
    for message in messages:
        if message.role == "tool":
            yield Message("tool", _paired(message.results, waiting, numbers))
            continue
        calls = [
            ToolCall(call_id(next(numbers)), call.name, _as_object(call.arguments))
            for call in message.calls
        ]
        waiting = {}
        for old, new in zip(message.calls, calls, strict=True):
            waiting.setdefault(old.id, deque()).append(new.id)
        said = (part for part in message.parts if not isinstance(part, ToolCall))
        yield message.replace(parts=(*said, *calls))


def _paired(
    results: Sequence[ToolResult], waiting: dict[str, deque[str]], numbers: Iterator[int]
) -> tuple[ToolResult, ...]:
    """In the order of the calls: most templates show no ids."""
    paired, strays = [], []
    for result in results:
        if own_ids := waiting.get(result.call):
            paired.append(result.replace(call=own_ids.popleft()))
        else:
            strays.append(result)
    unanswered = sorted((own, theirs) for theirs, own_ids in waiting.items() for own in own_ids)
    for result in strays:
        own = waiting[unanswered.pop(0)[1]].popleft() if unanswered else call_id(next(numbers))
        paired.append(result.replace(call=own))
    return tuple(sorted(paired, key=lambda result: result.call))


def decoded(arguments: Any) -> Any:
    """The API sends arguments as JSON text. What cannot be read as that stays as it is."""
    with suppress(TypeError, ValueError, RecursionError):
        if not too_deep(value := json.loads(arguments, strict=False)):
            return value
    return arguments


def with_decoded_arguments(call: Json) -> Json:
    function = call["function"]
    return call | {"function": function | {"arguments": decoded(function.get("arguments", {}))}}


def _as_object(arguments: str) -> str:
    """Templates need an object. What is none stays visible, as the model may be told about it."""
    value = decoded(arguments) if arguments.strip() else None
    if not isinstance(value, dict):
        value = {} if value is None else {"arguments": value}
    return json.dumps(value, ensure_ascii=False)


TOOLS = tuple(
    spelled_out(tidy_tool({"name": name, "description": "A", "parameters": _PARAMETERS}))
    for name in (FIRST, SECOND)
)
TRIALS: list[tuple[str, Json]] = [
    (FIRST, {key: value for key, (_, value) in _VALUES.items()}),
    (SECOND, {}),
]


@dataclass(frozen=True)
class Calling:
    """All that is known of a template's tool calls: how it takes them, and how it spells them."""

    convention: Convention
    form: CallFormat
    lead: str  # From a user's text to the opening of calls that have nothing before them.
    example: str = ""  # A call, for a template that has no place for tools.

    def system(self, system: str, tools: Sequence[Json]) -> str:
        if not tools or self.convention.listing != "system":
            return system
        listed = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
        guide = f"You can call these functions:\n{listed}\n\nWrite a call so:\n{self.example}"
        return f"{system}\n\n{guide}" if system else guide

    def cut_calls(self, turn: str) -> str:
        """Only the calls, from what a template writes after the user's text."""
        return turn.removeprefix(self.lead).partition(self.form.stop)[0].rstrip()

    def forced_start(self, tools: Tools, after_text: bool, earlier_calls: int) -> str:
        """The start of a call, after which the model can only go on with it."""
        form = self.form
        name = tools.choices[0] if len(tools.choices) == 1 else ""
        start = form.lead(after_text) + form.before_name.replace(ID, str(earlier_calls)) + name
        if name and any(other != name and other.startswith(name) for other in tools.names):
            start += re.split(ID, form.after_name)[0].rstrip(" ")  # Or it may write the longer one.
        if not start.strip():
            raise Unsupported(
                "This model's calls begin with the function's name, so it cannot be made to call "
                "just any function. Name one in tool_choice."
            )
        return start
