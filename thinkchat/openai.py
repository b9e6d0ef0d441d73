"""OpenAI-style messages: the one place that reads and writes them."""

import json
import os
from collections.abc import Iterable
from typing import Any

from thinkchat.errors import ThinkchatError
from thinkchat.messages import Message, ToolCall, ToolResult

Json = dict[str, Any]
REASONING_KEYS = "reasoning_content", "reasoning", "thinking"
SYSTEM_ROLES = "system", "developer"
_TOOL_ROLES = "tool", "function"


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


def read_messages(entries: list[Any]) -> tuple[str, list[Message]]:
    """The system text and the other messages. Tool calls and results become text."""
    system, messages = [], []
    for number, entry in enumerate(entries, 1):
        role = _role(entry, number)
        if "content" not in entry and "tool_calls" not in entry:
            raise ThinkchatError(f"message {number} has no content")
        if role == "assistant":
            reasoning, answer = _without_tags(*_reply_texts(entry, number))
            if calls := entry.get("tool_calls"):
                answer += f"\n\n```json\n{json.dumps(calls, ensure_ascii=False, indent=2)}\n```"
            messages.append(Message.plain("assistant", answer, reasoning))
            continue
        text = _only_text(entry.get("content"), number)
        if role in SYSTEM_ROLES:
            system.append(text)
        else:
            messages.append(Message.user("Tool result:\n\n" * (role in _TOOL_ROLES) + text))
    return "\n\n".join(system), messages


def read_chat(entries: list[Any]) -> tuple[str, list[Message]]:
    """The system text and the messages of a request, with its tool calls and results as parts.

    A later system message counts as the user's: many templates refuse one, and moving it to the
    start would break the cache.
    """
    system: list[str] = []
    messages: list[Message] = []
    for number, entry in enumerate(entries, 1):
        role = _role(entry, number)
        if role == "assistant":
            reasoning, answer = _without_tags(*_reply_texts(entry, number))
            parts = Message.plain("assistant", answer, reasoning).parts
            messages.append(Message("assistant", (*parts, *_read_calls(entry, number))))
            continue
        text, last = _only_text(entry.get("content"), number), messages[-1].role if messages else ""
        if role in SYSTEM_ROLES and not messages:
            system.append(text)
        elif role in _TOOL_ROLES:
            earlier = messages.pop().parts if last == "tool" else ()
            result = ToolResult(str(entry.get("tool_call_id") or ""), text)
            messages.append(Message("tool", (*earlier, result)))
        else:
            before = messages.pop().content + "\n\n" if last == "user" else ""
            messages.append(Message.user(before + text))
    return "\n\n".join(system), messages


def read_prefill(entries: list[Any]) -> tuple[list[Any], tuple[str, str]]:
    """The entries before a last assistant message, and its reasoning and content as written."""
    last, number = entries[-1], len(entries)
    if _role(last, number) != "assistant":
        return entries, ("", "")
    if last.get("tool_calls"):
        raise ThinkchatError(f"message {number} makes tool calls, whose results must follow it")
    return entries[:-1], _reply_texts(last, number)


def _role(entry: Any, number: int) -> str:
    role = str(entry.get("role")).lower() if isinstance(entry, dict) else ""
    if role not in (*SYSTEM_ROLES, *_TOOL_ROLES, "user", "assistant"):
        raise ThinkchatError(f"message {number} has no known role")
    return role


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
        spelled = arguments if isinstance(arguments, str) else json.dumps(arguments)
        calls.append(ToolCall(str(call.get("id") or ""), name, spelled))
    return calls


def _only_text(content: Any, number: int) -> str:
    if content is None or isinstance(content, str):
        return content or ""
    if isinstance(content, list):
        texts = [part.get("text") if isinstance(part, dict) else part for part in content]
        if all(isinstance(text, str) for text in texts):
            return "\n".join(map(str, texts))
    raise ThinkchatError(f"message {number} holds something other than text, such as an image")


def _reply_texts(entry: Json, number: int) -> tuple[str, str]:
    """The reasoning, from a field or from parts of the content, and the rest of the content."""
    content = entry.get("content")
    thoughts = list(filter(None, map(entry.get, REASONING_KEYS)))[:1]
    if isinstance(content, list):
        thoughts += [part["thinking"] for part in content if _is_thought(part)]
        content = [part for part in content if not _is_thought(part)]
    return "".join(_only_text(each, number) for each in thoughts), _only_text(content, number)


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
