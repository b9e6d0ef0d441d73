"""Making what a client sent fit for any template: tools, ids and arguments."""

import json
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from itertools import count
from typing import Any

from thinkchat.files import too_deep
from thinkchat.messages import Message, ToolCall, ToolResult
from thinkchat.openai import Json
from thinkchat.prompt.calls.convention import results_of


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
    whole["type"] = kind = next((each for each in kinds if each != "null"), "string")
    if whole.keys() & {"enum", "oneOf"} and not isinstance(whole.get("default", ""), str):
        whole["default"] = json.dumps(whole["default"])  # A template adds it to a string.
    if kind == "array":
        whole["items"] = _whole(whole.get("items"))
    if kind == "object":
        given = whole.get("properties")
        properties = given if isinstance(given, dict) else {}
        whole["properties"] = {key: _whole(each) for key, each in properties.items()}
        whole.setdefault("required", [])
        whole.setdefault("additionalProperties", not properties)
    return whole


def map_strings(value: Any, change: Callable[[str], str]) -> Any:
    if isinstance(value, dict):
        return {change(key): map_strings(each, change) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [map_strings(each, change) for each in value]
    return change(value) if isinstance(value, str) else value


def tidy_messages(messages: Sequence[Message]) -> Iterator[Message]:
    """Ids count the calls, so that a client's own cannot change the prompt."""
    numbers = count(1)
    waiting: dict[str, deque[str]] = {}  # Our ids, by the client's.
    for message in messages:
        if message.role == "tool":
            yield Message("tool", _paired(results_of(message), waiting, numbers))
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
    results: list[ToolResult], waiting: dict[str, deque[str]], numbers: Iterator[int]
) -> tuple[ToolResult, ...]:
    """In the order of the calls: most templates show no ids."""
    paired, strays = [], []
    for result in results:
        if own_ids := waiting.get(result.call):
            paired.append(result.replace(call=own_ids.popleft()))
        else:
            strays.append(result)
    if strays:
        unanswered = sorted((own, theirs) for theirs, own_ids in waiting.items() for own in own_ids)
        own_ids = deque(waiting[theirs].popleft() for _, theirs in unanswered[: len(strays)])
        for result in strays:
            own = own_ids.popleft() if own_ids else call_id(next(numbers))
            paired.append(result.replace(call=own))
    return tuple(sorted(paired, key=lambda result: result.call))


def decoded(arguments: Any) -> Any:
    """The API sends arguments as JSON text. What cannot be read as that stays as it is."""
    with suppress(TypeError, ValueError, RecursionError):
        if not too_deep(value := json.loads(arguments, strict=False)):
            return value
    return arguments


def _as_object(arguments: str) -> str:
    """Templates need an object. What is none stays visible, as the model may be told about it."""
    value = decoded(arguments) if arguments.strip() else None
    if not isinstance(value, dict):
        value = {} if value is None else {"arguments": value}
    return json.dumps(value, ensure_ascii=False)
