"""OpenAI-style messages: the one place that reads and writes them."""

import json
import os
import re
from collections.abc import Iterable
from typing import Any, Literal, NamedTuple

from thinkchat.core.messages import (
    Image,
    Message,
    Part,
    Role,
    Text,
    ToolCall,
    ToolResult,
    placeholder,
)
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
_DATA_URL = re.compile(r"data:(image/[\w.+-]{1,40});base64,([A-Za-z0-9+/=]+)")
_FROM_TOOLS = "These images came with the results above."


def write_messages(system: str, messages: Iterable[Message], field: str | None) -> list[Json]:
    """The messages of a request. Past reasoning goes into `field`, or is left out."""
    written: list[Json] = [{"role": "system", "content": system}] if system else []
    for message in messages:
        if message.role == "user":
            written.append({"role": "user", "content": _write_content(message)})
        elif message.role == "assistant":
            calls = list(map(write_call, message.calls))
            reply = assistant_message(message.content, message.reasoning, field)
            written.append(reply | {"tool_calls": calls} if calls else reply)
        written += [
            {"role": "tool", "tool_call_id": part.call, "content": part.content}
            for part in message.parts
            if isinstance(part, ToolResult)
        ]
        if message.role == "tool" and message.images:  # The API takes them only from the user.
            shown = Message.user(_FROM_TOOLS, *message.images)
            written.append({"role": "user", "content": _write_content(shown)})
    return written


def _write_content(message: Message) -> str | list[Json]:
    if not message.images:
        return message.content
    content: list[Json] = []
    for part in message.parts:
        if isinstance(part, Image):
            content.append({"type": "image_url", "image_url": {"url": part.url}})
        elif isinstance(part, Text) and part.text:
            content.append({"type": "text", "text": part.text})
    return content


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
    """One message, with its texts and images as `pieces`. `fields` is the message as it came."""

    number: int
    role: Role | Literal["system"]
    reasoning: str
    pieces: list[str | Image]
    left_out: list[str]
    fields: Json

    @property
    def content(self) -> str:
        return "\n".join(piece for piece in self.pieces if isinstance(piece, str))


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


def read_chat(given: list[Any], keep_images: bool = False) -> Chat:
    """Messages of one role in a row become one, since many templates need the turns to alternate.

    A later system message counts as the user's: many templates refuse one, and moving it to the
    start would break the cache.
    """
    entries = _read_entries(given, keep_images)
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
    pieces = [piece for entry in turn for piece in entry.pieces]
    images = [piece for piece in pieces if isinstance(piece, Image)]
    if role == "user" and not images:
        return Message.user("\n\n".join(entry.content for entry in turn))
    parts: list[Part]
    if role == "user":
        parts = [Text.by("user", piece) if isinstance(piece, str) else piece for piece in pieces]
    elif role == "tool":
        parts = [
            ToolResult(str(entry.fields.get("tool_call_id") or ""), entry.content) for entry in turn
        ]
        parts += images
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


def _read_entries(given: list[Any], keep_images: bool = False) -> list[_Entry]:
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
        reasoning = "".join(
            "\n".join(map(str, _read_pieces(thought, number, left_out))) for thought in thoughts
        )
        pieces = _read_pieces(content, number, left_out, keep_images and role in ("user", "tool"))
        entries.append(_Entry(number, role, reasoning, pieces, left_out, fields))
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


def _read_pieces(
    content: Any, number: int, left_out: list[str], keep_images: bool = False
) -> list[str | Image]:
    """What is not kept becomes a placeholder, and its kind is added to `left_out`."""
    if content is None or isinstance(content, str):
        return [content or ""]
    if not isinstance(content, list):
        raise _not_text(number)
    pieces: list[str | Image] = []
    for part in content:
        match part:
            case str(text) | {"text": str(text)} | {"refusal": str(text)}:
                pieces.append(text)
            case _ if keep_images and (image := _read_image(part)):
                pieces.append(image)
            case {"type": str(kind)} if kind in _MEDIA:
                left_out.append(_MEDIA[kind])
                pieces.append(placeholder(_MEDIA[kind]))
            case _:
                raise _not_text(number)
    return pieces


def _read_image(part: Any) -> Image | None:
    """Only one that the request itself holds: an address would have the server fetch anything."""
    match part:
        case {"image_url": {"url": str(url)} | str(url)} if found := _DATA_URL.fullmatch(url):
            return Image(found[1], found[2])
    return None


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
