"""OpenAI-style messages: the one place that reads and writes them."""

import json
import os
from collections.abc import Iterable
from typing import Any, Literal, NamedTuple

from thinkchat.core.messages import Message, Part, Role, ToolCall, ToolResult
from thinkchat.support.errors import ThinkchatError

Json = dict[str, Any]
REASONING_KEYS = "reasoning_content", "reasoning", "thinking"
SYSTEM_ROLES = "system", "developer"
_ROLES: dict[str, Role | Literal["system"]] = {
    **{"user": "user", "assistant": "assistant", "tool": "tool", "function": "tool"},
    **dict.fromkeys(SYSTEM_ROLES, "system"),
}
# The types of content parts that are not text, as clients spell them.
_MEDIA = {
    **dict.fromkeys(("image_url", "image", "input_image"), "image"),
    **dict.fromkeys(("input_audio", "audio", "audio_url"), "audio"),
    **dict.fromkeys(("video_url", "video", "input_video"), "video"),
    **dict.fromkeys(("file", "input_file", "document"), "file"),
}


def write_messages(system: str, messages: Iterable[Message], field: str | None) -> list[Json]:
    """The messages of a request. Past reasoning goes into `field`, or is left out."""
    written: list[Json] = [{"role": "system", "content": system}] if system else []
    for message in messages:
        if message.role == "user":
            written.append({"role": "user", "content": message.content})
        elif message.role == "assistant":
            calls = list(map(write_call, message.calls))
            reply = assistant_message(message.content, message.reasoning, field)
            written.append(reply | {"tool_calls": calls} if calls else reply)
        written += [
            {"role": "tool", "tool_call_id": part.call, "content": part.content}
            for part in message.parts
            if isinstance(part, ToolResult)
        ]
    return written


def new_call_id() -> str:
    return f"call_{os.urandom(12).hex()}"


def write_call(call: ToolCall) -> Json:
    function = {"name": call.name, "arguments": call.arguments}
    return {"id": call.id, "type": "function", "function": function}


def assistant_message(answer: str, reasoning: str, field: str | None) -> Json:
    """A past reply as a template takes it, with its reasoning only in the template's own field."""
    message: Json = {"role": "assistant", "content": answer}
    if field == "parts":
        if reasoning:
            thought = {"type": "thinking", "thinking": reasoning}
            message["content"] = [thought, {"type": "text", "text": answer}]
    elif field == "blocks":
        thoughts = [{"type": "thoughts", "text": reasoning}] if reasoning else []
        message["content"] = {"blocks": [*thoughts, {"type": "response", "text": answer}]}
    elif field:
        message[field] = reasoning
    return message


class Chat(NamedTuple):
    """A request's messages. `start` is the reasoning and the content of a last reply, as written.

    `left_out` has the kind of each part that became a placeholder.
    """

    system: str
    messages: list[Message]
    start: tuple[str, str]
    left_out: list[str]


class _Entry(NamedTuple):
    """One message with its texts joined. `fields` is the message as it came."""

    number: int
    role: Role | Literal["system"]
    reasoning: str
    content: str
    left_out: list[str]
    fields: Json


def read_messages(given: list[Any]) -> tuple[str, list[Message]]:
    """The system text and the other messages of an import, each as it came."""
    system, messages = [], []
    for entry in _read_entries(given):
        if not entry.fields.keys() & {"content", "tool_calls"}:
            raise ThinkchatError(f"message {entry.number} has no content")
        if entry.left_out:
            raise _not_text(entry.number)
        if entry.role == "system":
            system.append(entry.content)
        else:
            messages.append(_message(entry.role, [entry]))
    return "\n\n".join(system), messages


def read_chat(given: list[Any]) -> Chat:
    """Messages of one role in a row become one, since many templates need the turns to alternate.

    A later system message counts as the user's: many templates refuse one, and moving it to the
    start would break the cache.
    """
    entries = _read_entries(given)
    system: list[str] = []
    turns: list[tuple[Role, list[_Entry]]] = []
    for entry in entries:
        role: Role = "user" if entry.role == "system" else entry.role
        if entry.role == "system" and not turns:
            system.append(entry.content)
        elif turns and turns[-1][0] == role and not _makes_calls(turns[-1][1][-1]):
            turns[-1][1].append(entry)
        else:
            turns.append((role, [entry]))
    start = "", ""
    if _makes_calls(entries[-1]):
        raise ThinkchatError(
            f"message {len(entries)} makes tool calls, whose results must follow it"
        )
    if entries[-1].role == "assistant":
        last = turns.pop()[1]
        start = _joined(entry.reasoning for entry in last), _joined(entry.content for entry in last)
    messages = [_message(role, turn) for role, turn in turns]
    if system and not messages:  # Then it is all that there is to answer.
        system, messages = [], [Message.user("\n\n".join(system))]
    left_out = [kind for entry in entries for kind in entry.left_out]
    return Chat("\n\n".join(system), messages, start, left_out)


def _message(role: Role, turn: list[_Entry]) -> Message:
    if role == "user":
        return Message.user("\n\n".join(entry.content for entry in turn))
    parts: list[Part]
    if role == "tool":
        parts = [
            ToolResult(str(entry.fields.get("tool_call_id") or ""), entry.content) for entry in turn
        ]
    else:
        texts = (_without_tags(entry.reasoning, entry.content) for entry in turn)
        reasoning, answer = map(_joined, zip(*texts, strict=True))
        calls = _read_calls(turn[-1].fields, turn[-1].number)
        parts = [*Message.plain(role, answer, reasoning).parts, *calls]
    return Message(role, tuple(parts))


def _joined(texts: Iterable[str]) -> str:
    return "\n\n".join(filter(None, texts))


def _makes_calls(entry: _Entry) -> bool:
    return entry.role == "assistant" and bool(entry.fields.get("tool_calls"))


def _read_entries(given: list[Any]) -> list[_Entry]:
    entries = []
    for number, fields in enumerate(given, 1):
        role = _ROLES.get(str(fields.get("role")).lower()) if isinstance(fields, dict) else None
        if not role:
            raise ThinkchatError(f"message {number} has no known role")
        content, thoughts, left_out = fields.get("content"), [], list[str]()
        if role == "assistant":  # Its reasoning stands in a field, or in parts of the content.
            content = content or fields.get("refusal")
            thoughts = list(filter(None, map(fields.get, REASONING_KEYS)))[:1]
            if isinstance(content, list):
                thoughts += [part["thinking"] for part in content if _is_thought(part)]
                content = [part for part in content if not _is_thought(part)]
        reasoning = "".join([_read_text(thought, number, left_out) for thought in thoughts])
        text = _read_text(content, number, left_out)
        entries.append(_Entry(number, role, reasoning, text, left_out, fields))
    return entries


def _read_calls(entry: Json, number: int) -> list[ToolCall]:
    try:
        check_message(entry, f"message {number}")
    except ValueError as problem:
        raise ThinkchatError(str(problem)) from None
    calls = []
    for call in entry.get("tool_calls") or ():
        name, arguments = call["function"].get("name"), call["function"].get("arguments") or "{}"
        if not (name and isinstance(name, str)):
            raise ThinkchatError(f"a tool call in message {number} has no name")
        if not isinstance(arguments, str):
            arguments = json.dumps(arguments, ensure_ascii=False)
        calls.append(ToolCall(str(call.get("id") or ""), name, arguments))
    return calls


def _read_text(content: Any, number: int, left_out: list[str]) -> str:
    """An image or the like becomes a placeholder, and its kind is added to `left_out`."""
    if content is None or isinstance(content, str):
        return content or ""
    if not isinstance(content, list):
        raise _not_text(number)
    texts = []
    for part in content:
        match part:
            case str(text) | {"text": str(text)} | {"refusal": str(text)}:
                texts.append(text)
            case {"type": str(kind)} if kind in _MEDIA:
                left_out.append(_MEDIA[kind])
                texts.append(f"[{_MEDIA[kind]} left out: this model is given only text]")
            case _:
                raise _not_text(number)
    return "\n".join(texts)


def _not_text(number: int) -> ThinkchatError:
    return ThinkchatError(f"message {number} holds something other than text")


def _is_thought(part: Any) -> bool:
    return isinstance(part, dict) and "thinking" in part


def _without_tags(reasoning: str, answer: str) -> tuple[str, str]:
    if reasoning or not answer.lstrip().startswith("<think>"):
        return reasoning, answer
    reasoning, _, answer = answer.lstrip().removeprefix("<think>").partition("</think>")
    return reasoning.strip("\n"), answer.lstrip("\n")


def check_message(message: Any, label: str) -> None:
    """Raises ValueError unless a template could be given it as it is."""
    if not isinstance(message, dict) or not isinstance(message.get("role"), str):
        raise ValueError(f'{label} has no "role"')
    if not isinstance(message.get("content"), str | list | None):
        raise ValueError(f'the "content" of {label} is neither text nor a list of parts')
    calls = message.get("tool_calls") or []
    if not isinstance(calls, list) or not all(
        isinstance(call, dict) and isinstance(call.get("function"), dict) for call in calls
    ):
        raise ValueError(f'the "tool_calls" of {label} are not a list of function calls')


def text_of(message: Json) -> str:
    """The content as text. A part that is not text, such as an image, is given as JSON."""
    content = message.get("content") or ""
    if isinstance(content, str):
        return content
    return "".join(
        part["text"]
        if isinstance(part, dict) and isinstance(part.get("text"), str)
        else json.dumps(part, ensure_ascii=False)
        for part in content
    )


def reasoning_of(message: Json) -> str | None:
    fields = (message.get(key) for key in REASONING_KEYS)
    return next((value for value in fields if isinstance(value, str)), None)
