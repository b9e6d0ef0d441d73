"""Handing tools, calls and results to a template in the shape that it takes."""

import json
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from thinkchat.messages import Message, ToolCall, ToolResult
from thinkchat.openai import Json, assistant_message

NO_REPLY = "…"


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
            for result in results_of(message):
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


def results_of(message: Message) -> list[ToolResult]:
    return [part for part in message.parts if isinstance(part, ToolResult)]


def one_at_a_time(messages: Sequence[Message]) -> Iterator[Message]:
    """Each call in a reply of its own, followed by its result."""
    given: set[str] = set()
    for message, following in zip(messages, [*messages[1:], None], strict=True):
        calls = message.calls
        if len(calls) > 1:
            results = {each.call: each for each in results_of(following)} if following else {}
            said = tuple(part for part in message.parts if not isinstance(part, ToolCall))
            for call in calls:
                yield Message("assistant", (*said, call))
                said = ()
                if call is not calls[-1] and call.id in results:
                    given.add(call.id)
                    yield Message("tool", (results[call.id],))
        elif message.role != "tool":
            yield message
        elif left := tuple(each for each in results_of(message) if each.call not in given):
            yield Message("tool", left)
