"""OpenAI's Responses, which Codex speaks. Nothing is stored, so a request holds its history."""

import json
import re
import time
from contextlib import suppress
from typing import Any, ClassVar, Literal

from msgspec import Struct
from starlette.datastructures import Headers

from thinkchat.core.logprobs import Side
from thinkchat.core.openai import Json
from thinkchat.serve.apis import (
    Api,
    ClientCall,
    custom_arguments,
    extras,
    flat_name,
    given,
    new_id,
    unsupported,
)
from thinkchat.serve.parsing import ApiError, Effort, checked

_STATELESS = "Nothing is stored here: send the whole conversation in `input`."
_NEEDS_STORAGE = "previous_response_id", "conversation", "prompt", "background"
# Codex offers these unasked, and does without them. Any other hosted tool is refused.
_DISPENSABLE = "web_search", "tool_search"
_SIDE_JOBS = {"request_kind": "compaction", "thread_source": "thread_title"}
_TURN_METADATA = "x-codex-turn-metadata"
_SIGNED_ID = re.compile(r"(?:rs|msg)_([0-9a-f]+)")


class _Tool(Struct):
    type: str
    name: str = ""
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None
    format: dict[str, Any] | None = None
    tools: "list[_Tool]" = []


class _Choice(Struct):
    type: str
    name: str = ""
    namespace: str | None = None
    mode: Literal["auto", "required"] = "auto"
    tools: "list[_Choice]" = []


class _Reasoning(Struct):
    effort: Effort | None = None
    summary: str | None = None


class _Text(Struct):
    format: dict[str, Any] | None = None


class _Body(Struct):
    input: str | list[dict[str, Any]] = []
    instructions: str | None = None
    max_output_tokens: int | None = None
    tools: list[_Tool] | None = None
    tool_choice: Literal["none", "auto", "required"] | _Choice | None = None
    parallel_tool_calls: bool | None = None
    reasoning: _Reasoning | None = None
    text: _Text | None = None
    include: list[str] | None = None
    top_logprobs: int | None = None
    client_metadata: dict[str, Any] | None = None


class _Spelling(Struct):
    """How one kind of item streams its text. `parts` is the key of its list, if it has one."""

    event: str
    key: str
    parts: str = ""
    part_event: str = ""
    part_type: str = ""


_SPELLINGS = {
    "message": _Spelling("output_text", "text", "content", "content_part", "output_text"),
    "reasoning": _Spelling("reasoning_text", "text", "content", "content_part", "reasoning_text"),
    "summary": _Spelling(
        "reasoning_summary_text", "text", "summary", "reasoning_summary_part", "summary_text"
    ),
    "function_call": _Spelling("function_call_arguments", "arguments"),
    "custom_tool_call": _Spelling("custom_tool_call_input", "input"),
}


class _Item:
    """An output item that is being written, and its events."""

    def __init__(self, index: int, kind: str, fields: Json) -> None:
        self.kind, self._fields, self._spelling = kind, fields, _SPELLINGS[kind]
        self._index, self._texts, self._logprobs = index, list[str](), list[Json]()
        self._place = {"item_id": fields["id"], "output_index": index}
        if self._spelling.parts:
            self._place[f"{self._spelling.parts}_index"] = 0

    def spelled(self, status: str) -> Json:
        how, text = self._spelling, "".join(self._texts)
        if not how.parts:
            return self._fields | {"status": status, how.key: text}
        parts = [] if status == "in_progress" else [self._part(text)]
        return self._fields | {"status": status, how.parts: parts}

    def start(self) -> list[Json]:
        return [self._item_event("added", "in_progress"), *self._part_event("added", "")]

    def add(self, text: str, logprobs: list[Json]) -> Json:
        self._texts.append(text)
        event = {"type": f"response.{self._spelling.event}.delta", "delta": text} | self._place
        if self.kind == "message":
            self._logprobs += logprobs
            event["logprobs"] = logprobs
        return event

    def end(self, status: str) -> list[Json]:
        how, text = self._spelling, "".join(self._texts)
        done = {"type": f"response.{how.event}.done", how.key: text} | self._place
        if self.kind == "message":
            done["logprobs"] = self._logprobs
        return [done, *self._part_event("done", text), self._item_event("done", status)]

    def _part(self, text: str) -> Json:
        part: Json = {"type": self._spelling.part_type, "text": text}
        if self.kind == "message":
            part |= {"annotations": [], "logprobs": self._logprobs[:]}
        return part

    def _part_event(self, stage: str, text: str) -> list[Json]:
        event = {"type": f"response.{self._spelling.part_event}.{stage}", "part": self._part(text)}
        return [event | self._place] if self._spelling.parts else []

    def _item_event(self, stage: str, status: str) -> Json:
        event = {"type": f"response.output_item.{stage}", "output_index": self._index}
        return event | {"item": self.spelled(status)}


class Responses(Api):
    params: ClassVar = {
        "messages": "input",
        "max_tokens": "max_output_tokens",
        "response_format": "text.format",
    }

    def __init__(self) -> None:
        super().__init__()
        self._head: Json = {"id": new_id("resp_"), "object": "response"}
        self._head["created_at"] = int(time.time())
        self._thought_as = "reasoning"
        self._tools: dict[str, Json] = {}
        self._output: list[Json] = []
        self._item: _Item | None = None
        self._sent = 0

    def as_chat(self, data: Json, headers: Headers) -> Json:
        body = checked(data, _Body)
        if param := next(filter(data.get, _NEEDS_STORAGE), None):
            raise unsupported(f"`{param}`", param, _STATELESS)
        self._offer(body.tools or [])
        messages = [{"role": "system", "content": body.instructions}] if body.instructions else []
        for item in [{"content": body.input}] if isinstance(body.input, str) else body.input:
            self._add_item(item, messages)

        turn = _turn_metadata(headers, body)
        self.hints.side_job = any(turn.get(key) == value for key, value in _SIDE_JOBS.items())
        self.hints.compacts = turn.get("request_kind") == "compaction"
        reasoning, form = body.reasoning or _Reasoning(), body.text.format if body.text else None
        if reasoning.summary not in (None, "none"):  # Codex shows only that.
            self._thought_as = "summary"
        self._head |= {
            "instructions": body.instructions,
            "tools": data.get("tools") or [],
            "tool_choice": data.get("tool_choice") or "auto",
            "parallel_tool_calls": body.parallel_tool_calls is not False,
            "store": False,
        }
        return extras(data) | given(
            messages=messages,
            max_tokens=body.max_output_tokens,
            tools=list(self._tools.values()) if self._tools or body.tools is not None else None,
            tool_choice=body.tool_choice and _choice(body.tool_choice),
            parallel_tool_calls=body.parallel_tool_calls,
            reasoning_effort=reasoning.effort,
            response_format=form,
            logprobs="message.output_text.logprobs" in (body.include or ()) or None,
            top_logprobs=body.top_logprobs,
            stop=data.get("stop"),
        )

    def _offer(self, tools: list[_Tool], namespace: _Tool | None = None) -> None:
        group = namespace.name if namespace else None
        for tool in tools:
            lead = namespace.description if namespace and tool is tools[0] else None
            description = "\n\n".join(filter(None, [lead, tool.description]))
            if tool.type == "function":
                fields = {"parameters": tool.parameters, "strict": tool.strict}
                function = self._toolbox.function(
                    tool.name, group, description=description or None, **fields
                )
            elif tool.type == "custom":
                function = self._toolbox.custom(tool.name, group, description, tool.format)
            elif tool.type == "namespace" and not namespace:
                self._offer(tool.tools, tool)
                continue
            elif tool.type in _DISPENSABLE and any(other.name for other in tools):
                self.hints.notices.append(f"The hosted tool {tool.type} was left out.")
                continue
            else:
                remedy = "Offer a function, and run it in the client."
                raise unsupported(f"The hosted tool {tool.type[:80]}", "tools", remedy)
            self._tools[flat_name(tool.name, group)] = function

    def _add_item(self, item: Json, messages: list[Json]) -> None:
        if signed := _SIGNED_ID.match(str(item.get("id"))):  # Some clients return only the id.
            self.hints.signatures.add(signed[1])
        match {"type": "message", "role": "user"} | item:
            case {"type": "message", "role": "assistant", "content": content}:
                reply = _last_reply(messages, "content")
                reply["content"] = reply.get("content", "") + _joined(content, "")
            case {"type": "message", "role": "user" | "system" | "developer" as role}:
                messages.append({"role": role, "content": item.get("content")})
            case {"type": "reasoning"}:
                self.hints.signatures.add(str(item.get("encrypted_content")))
                thought = _joined(item.get("content") or item.get("summary") or "", "\n\n")
                reply = _last_reply(messages, "content")
                reply["reasoning_content"] = reply.get("reasoning_content", "") + thought
            case {"type": "function_call", "name": str(), "arguments": str(arguments)}:
                _add_call(messages, item, arguments)
            case {"type": "custom_tool_call", "name": str(), "input": str(text)}:
                _add_call(messages, item, custom_arguments(text))
            case {"type": "function_call_output" | "custom_tool_call_output", "output": output}:
                result = {"role": "tool", "tool_call_id": item.get("call_id"), "content": output}
                messages.append(result)
            case {"type": "additional_tools"}:
                self._offer(checked({"tools": item.get("tools")}, _Body).tools or [])
            case {"type": "item_reference"}:
                raise unsupported("An item_reference", "input", _STATELESS)
            case {"type": kind}:
                raise unsupported(f"In `input`, this item of the type {str(kind)[:80]}", "input")

    def opening(self) -> list[Json]:
        return [self._event("created", "in_progress"), *self.keep_alive()]

    def text(self, side: Side, text: str) -> list[Json]:
        kind, events = "message" if side == "answer" else self._thought_as, []
        if not (self._item and self._item.kind == kind):
            events = self._end()
            signature = self.completion.signature
            name = f"{signature}_{len(self._output)}"
            fields: Json = {"id": f"msg_{name}", "type": "message", "role": "assistant"}
            if side == "reasoning":
                fields = {"id": f"rs_{name}", "type": "reasoning", "summary": []}
                fields["encrypted_content"] = signature
            self._item = _Item(len(self._output), kind, fields)
            events += self._item.start()
        logprobs = self._new_logprobs() if side == "answer" else None
        return [*events, self._item.add(text, logprobs["answer"] if logprobs else [])]

    def call(self, call: ClientCall, added: str, starts: bool, ends: bool) -> list[Json]:
        events = self._end() if starts else []
        if not self._item:
            kind, prefix = ("custom_tool_call", "ctc_") if call.custom else ("function_call", "fc_")
            names = given(call_id=call.id, name=call.name, namespace=call.namespace)
            self._item = _Item(
                len(self._output), kind, {"id": new_id(prefix), "type": kind} | names
            )
            events += self._item.start()
        events.append(self._item.add(added, []))
        return events + self._end() if ends else events

    def keep_alive(self) -> list[Json]:
        return [self._event("in_progress", "in_progress")]

    def closing(self) -> list[Json]:
        cut_off = self.completion.finish_reason == "length"
        status = "incomplete" if cut_off else "completed"
        ended = self._end(status)
        counts, details = self.completion.figures()
        usage = {
            "input_tokens": counts["prompt"],
            "input_tokens_details": {"cached_tokens": counts["cached"], "cache_write_tokens": 0},
            "output_tokens": counts["generated"],
            "output_tokens_details": {"reasoning_tokens": counts["reasoning"]},
            "total_tokens": counts["prompt"] + counts["generated"],
        }
        last = self._event(status, status, output=self._output, usage=usage, thinkchat=details)
        if cut_off:
            last["response"]["incomplete_details"] = {"reason": "max_output_tokens"}
        return [*ended, last]

    def whole(self) -> Json:
        for part in self._unseen():
            if isinstance(part, ClientCall):
                self.call(part, part.text, starts=True, ends=True)
            else:
                self.text(*part)
        response: Json = self.closing()[-1]["response"]
        return response

    def failure(self, error: ApiError) -> list[Json]:
        """Codex reads the first, and OpenAI's SDK raises at the second."""
        said = self.error_body(error)["error"]
        usual = "server_error" if error.status >= 500 else "invalid_prompt"
        said["code"] = error.code if error.code == "context_length_exceeded" else usual
        return [
            self._event("failed", "failed", error=said),
            said | {"type": "error", "error": said},
        ]

    def framed(self, chunks: list[Json], last: bool = False) -> bytes:
        for chunk in chunks:
            chunk["sequence_number"], self._sent = self._sent, self._sent + 1
        return super().framed(chunks)

    def _event(self, name: str, status: str, **fields: Any) -> Json:
        state = {"model": self.completion.model, "status": status, "output": []}
        unknown = dict.fromkeys(("error", "incomplete_details", "usage"))
        return {"type": f"response.{name}", "response": self._head | state | unknown | fields}

    def _end(self, status: str = "completed") -> list[Json]:
        item, self._item = self._item, None
        if item:
            self._output.append(item.spelled(status))
        return item.end(status) if item else []


def _turn_metadata(headers: Headers, body: _Body) -> Json:
    """What Codex says of a request's purpose."""
    said = headers.get(_TURN_METADATA) or (body.client_metadata or {}).get(_TURN_METADATA)
    with suppress(TypeError, ValueError, RecursionError):
        if isinstance(turn := json.loads(said or "{}"), dict):
            return turn
    return {}


def _choice(choice: str | _Choice) -> str | Json:
    if isinstance(choice, str):
        return choice
    if choice.type == "allowed_tools":
        allowed = {"mode": choice.mode, "tools": list(map(_choice, choice.tools))}
        return {"type": "allowed_tools", "allowed_tools": allowed}
    if choice.type not in ("function", "custom"):
        raise unsupported(f"The hosted tool {choice.type[:80]}", "tool_choice")
    return {"type": "function", "function": {"name": flat_name(choice.name, choice.namespace)}}


def _last_reply(messages: list[Json], unless_it_has: str = "") -> Json:
    """The reply that an item belongs to. Neighbouring items are one reply, around its calls."""
    last = messages[-1] if messages else {}
    if last.get("role") != "assistant" or (unless_it_has in last and "tool_calls" not in last):
        messages.append({"role": "assistant"})
    return messages[-1]


def _add_call(messages: list[Json], item: Json, arguments: str) -> None:
    name = flat_name(item["name"], str(item.get("namespace") or ""))
    function = {"name": name, "arguments": arguments}
    call = {"id": item.get("call_id"), "type": "function", "function": function}
    _last_reply(messages).setdefault("tool_calls", []).append(call)


def _joined(content: Any, gap: str) -> str:
    texts = []
    for part in content if isinstance(content, list) else [content]:
        match part:
            case str(text) | {"text": str(text)} | {"refusal": str(text)}:
                texts.append(text)
            case _:
                raise ApiError("In `input`, a reply holds something other than text.", 400, "input")
    return gap.join(texts)
