"""Anthropic's Messages, which Claude Code speaks."""

import json
import re
from typing import Annotated, Any, ClassVar, Literal

import msgspec
from msgspec import Meta, Struct
from starlette.datastructures import Headers

from thinkchat.core.logprobs import Side
from thinkchat.core.openai import Json
from thinkchat.serve.apis import Api, ClientCall, extras, given, new_id, unsupported
from thinkchat.serve.parsing import ATTRIBUTION, ApiError, Effort, checked, declaration

_ERROR_TYPES = {404: "not_found_error", 413: "request_too_large", 503: "overloaded_error"}
_CHOICES = {"auto": "auto", "any": "required", "none": "none"}
_STOP_REASONS = {"tool_calls": "tool_use", "length": "max_tokens"}
# For each type of block: that of its deltas, and their key.
_DELTAS = {
    "thinking": ("thinking_delta", "thinking"),
    "text": ("text_delta", "text"),
    "tool_use": ("input_json_delta", "partial_json"),
}
_NO_USAGE = {"input_tokens": 0, "output_tokens": 0}
# In Claude Code's `user_id`. It would give each session a cache of its own.
_SESSION = re.compile(r'"session_id": ?"[^"]*"|_session_[0-9a-f-]{36}')
_Blocks = str | list[dict[str, Any]]


class _Message(Struct):
    role: Literal["user", "assistant", "system"]
    content: _Blocks


class _Tool(Struct):
    name: str = ""
    type: str | None = None
    description: str | None = None
    input_schema: dict[str, Any] | None = None
    strict: bool | None = None
    defer_loading: bool | None = None


class _ToolChoice(Struct):
    type: Literal["auto", "any", "tool", "none"]
    name: str | None = None
    disable_parallel_tool_use: bool | None = None


class _Thinking(Struct):
    type: str
    budget_tokens: Annotated[int, Meta(ge=0)] | None = None


class _Format(Struct):
    type: Literal["json_schema"]
    schema: dict[str, Any]


class _Output(Struct):
    effort: Effort | None = None
    format: _Format | None = None


class _Metadata(Struct):
    user_id: str | None = None


class _Body(Struct):
    messages: list[_Message]
    system: _Blocks | None = None
    model: str | None = None
    max_tokens: int | None = None
    stop_sequences: list[str] | None = None
    tools: list[_Tool] | None = None
    tool_choice: _ToolChoice | None = None
    thinking: _Thinking | None = None
    output_config: _Output | None = None
    output_format: _Format | None = None  # The older spelling.
    metadata: _Metadata | None = None


class Messages(Api):
    params: ClassVar = {"stop": "stop_sequences", "response_format": "output_config.format"}

    def __init__(self) -> None:
        super().__init__()
        self._id = new_id("msg_")
        self._deferred: dict[str, Json] = {}
        self._referred: dict[str, Json] = {}
        self._index = -1
        self._block = ""  # The type of the open block, which stays open for keep-alives.

    def as_chat(self, data: Json, headers: Headers) -> Json:
        body = checked(data, _Body)
        for param in ("mcp_servers", "container"):
            if data.get(param):
                raise unsupported(f"`{param}`", param, "The client must run its own tools.")
        tools = self._tools(body.tools or [])
        system = "\n\n".join(_text(block, "system") for block in _blocks(body.system or []))
        messages = [{"role": "system", "content": system}] if system else []
        messages += [entry for message in body.messages for entry in self._entries(message)]
        self.hints.declared = list(self._referred)
        if self._deferred:
            self.hints.repairs.append("deferred tools are declared where they are found")

        output = body.output_config or _Output()
        form = output.format or body.output_format
        user = body.metadata.user_id if body.metadata else None
        claude_code = "x-claude-code-session-id" in headers or ATTRIBUTION.search(system)
        thinks = body.thinking and body.thinking.type != "disabled"
        self.hints.may_think = bool(thinks or (not body.thinking and "@" in (body.model or "")))
        self.hints.side_job = bool(claude_code and not (thinks or body.tools))
        chat = extras(data) | given(
            messages=messages,
            max_tokens=body.max_tokens,
            stop=body.stop_sequences,
            tools=None if body.tools is None else [*tools, *self._referred.values()],
            thinking=data.get("thinking"),
            reasoning_effort=output.effort,
            response_format=form and {"type": "json_schema", "schema": form.schema},
            user=None if claude_code or not user else _SESSION.sub("", user),
        )
        if choice := body.tool_choice:
            named = {"type": "function", "function": {"name": choice.name}}
            chat["tool_choice"] = _CHOICES.get(choice.type, named)
            chat["parallel_tool_calls"] = not choice.disable_parallel_tool_use
        return chat

    def _tools(self, tools: list[_Tool]) -> list[Json]:
        """Those that head the prompt. A deferred one waits for a reference to it."""
        listed = []
        may_defer = not all(tool.defer_loading for tool in tools)
        for tool in tools:
            if tool.type not in (None, "custom"):
                remedy = "Offer a tool with an `input_schema`, and run it in the client."
                raise unsupported(f"The built-in tool {tool.type[:80]}", "tools", remedy)
            function = self._toolbox.function(
                tool.name,
                description=tool.description,
                parameters=tool.input_schema,
                strict=tool.strict,
            )
            if tool.defer_loading and may_defer:
                self._deferred[tool.name] = function
            else:
                listed.append(function)
        return listed

    def _entries(self, message: _Message) -> list[Json]:
        """Its tool results, and then the rest of it."""
        blocks = _blocks(message.content)
        if message.role == "assistant":
            return [self._reply(blocks)]
        entries, parts = [], []
        for block in blocks:
            match block:
                case {"type": "tool_result", "tool_use_id": str(call)}:
                    content = list(map(self._part, _blocks(block.get("content") or [])))
                    if block.get("is_error"):
                        content.insert(0, "The tool failed:")
                    entries.append({"role": "tool", "tool_call_id": call, "content": content})
                case _:
                    parts.append(self._part(block))
        if parts or not entries:
            entries.append({"role": message.role, "content": parts})
        return entries

    def _part(self, block: Any) -> str | Json:
        match block:
            case {"type": "tool_reference", "tool_name": str(name)}:
                if name in self._deferred and name not in self._referred:
                    self._referred[name] = self._deferred[name]
                    return declaration([self._deferred[name]])
                return f"[tool: {name}]"
            case {"type": "document", "source": {"type": "text", "data": str(text)}}:
                return _titled(block, text)
            case {"type": "document", "source": {"type": "content", "content": content}} | {
                "type": "search_result",
                "content": content,
            }:
                texts = (_text(inner, "messages") for inner in _blocks(content))
                return _titled(block, "\n".join(texts))
            case {"type": "image", "source": {"media_type": str(kind), "data": str(data)}}:
                return {"type": "image_url", "image_url": f"data:{kind};base64,{data}"}
            case {"type": "image" | "document" as kind}:
                return {"type": kind}
        return _text(block, "messages")

    def _reply(self, blocks: list[Any]) -> Json:
        thoughts, texts, calls = [], [], []
        for block in blocks:
            match block:
                case {"type": "thinking", "thinking": str(thought)}:
                    thoughts.append(thought)
                    self.hints.signatures.add(str(block.get("signature")))
                case {"type": "redacted_thinking"}:
                    pass
                case {"type": "tool_use", "id": str(call), "name": str(name)}:
                    arguments = json.dumps(block.get("input") or {}, ensure_ascii=False)
                    function = {"name": name, "arguments": arguments}
                    calls.append({"id": call, "type": "function", "function": function})
                case _:
                    texts.append(_text(block, "messages"))
        said = given(reasoning_content="".join(thoughts) or None, tool_calls=calls or None)
        return {"role": "assistant", "content": "".join(texts)} | said

    def opening(self) -> list[Json]:
        return [{"type": "message_start", "message": self._message([]) | {"usage": _NO_USAGE}}]

    def text(self, side: Side, text: str) -> list[Json]:
        if self._block == ("thinking" if side == "reasoning" else "text"):
            return [self._delta(text)]
        empty = {"signature": ""} if side == "reasoning" else {}
        return [*self._start(self._spelled((side, "")) | empty), self._delta(text)]

    def call(self, call: ClientCall, added: str, starts: bool, ends: bool) -> list[Json]:
        started = self._start(self._spelled(call) | {"input": {}}) if starts else []
        return [*started, self._delta(added)]

    def keep_alive(self) -> list[Json]:
        """Claude Code gives up on pings, but not on a block's empty deltas."""
        if self._block:
            return [self._delta("")]
        asked, so_far = self.completion.asked, self.completion.so_far
        has_thought = asked.preset.prefill.reasoning and not asked.own
        thinks = has_thought or (self.hints.may_think and not so_far.closed)
        return self.text("reasoning" if thinks else "answer", "")

    def closing(self) -> list[Json]:
        ending = self._ending()
        delta = {key: ending.pop(key) for key in ("stop_reason", "stop_sequence")}
        last = {"type": "message_delta", "delta": delta} | ending
        return [*self._stop(), last, {"type": "message_stop"}]

    def whole(self) -> Json:
        return self._message(list(map(self._spelled, self._unseen()))) | self._ending()

    @classmethod
    def error_body(cls, error: ApiError) -> Json:
        said = super().error_body(error)["error"]
        kind = "api_error" if error.status >= 500 else said["type"]
        said["type"] = _ERROR_TYPES.get(error.status, kind)
        if error.code == "context_length_exceeded":  # Claude Code reads how much has to go.
            sizes = ": {} tokens > {} maximum".format(*error.sizes) if error.sizes else ""
            said["message"] = f"prompt is too long{sizes}. {said['message']}"
        return {"type": "error", "error": said}

    def _message(self, content: list[Json]) -> Json:
        head = {"id": self._id, "type": "message", "role": "assistant"}
        open_end = {"stop_reason": None, "stop_sequence": None}
        return head | {"model": self.completion.model, "content": content} | open_end

    def _spelled(self, part: tuple[Side, str] | ClientCall) -> Json:
        if isinstance(part, ClientCall):  # Raw, so that its numbers keep their digits.
            arguments = msgspec.Raw(part.text)
            return {"type": "tool_use", "id": part.id, "name": part.name, "input": arguments}
        side, text = part
        if side == "answer":
            return {"type": "text", "text": text}
        return {"type": "thinking", "thinking": text, "signature": self.completion.signature}

    def _start(self, block: Json) -> list[Json]:
        stopped = self._stop()
        self._index, self._block = self._index + 1, block["type"]
        started = {"type": "content_block_start", "index": self._index, "content_block": block}
        return [*stopped, started]

    def _delta(self, text: str, signature: bool = False) -> Json:
        kind, key = ("signature_delta", "signature") if signature else _DELTAS[self._block]
        delta = {"type": kind, key: text}
        return {"type": "content_block_delta", "index": self._index, "delta": delta}

    def _stop(self) -> list[Json]:
        stop = [{"type": "content_block_stop", "index": self._index}] if self._block else []
        if self._block == "thinking":
            return [self._delta(self.completion.signature, signature=True), *stop]
        return stop

    def _ending(self) -> Json:
        counts, details = self.completion.figures()
        reason = _STOP_REASONS.get(self.completion.finish_reason)
        stop = None if reason else self.completion.so_far.stop_string
        usage = {
            "input_tokens": max(0, counts["prompt"] - counts["cached"]),
            "cache_read_input_tokens": counts["cached"],
            "cache_creation_input_tokens": 0,
            "output_tokens": counts["generated"],
            "output_tokens_details": {"thinking_tokens": counts["reasoning"]},
        }
        reason = reason or ("stop_sequence" if stop else "end_turn")
        return {"stop_reason": reason, "stop_sequence": stop, "usage": usage, "thinkchat": details}


def _blocks(content: Any) -> list[Any]:
    if isinstance(content, str):
        return [{"type": "text", "text": content}]
    return content if isinstance(content, list) else [content]


def _text(block: Any, param: str) -> str:
    match block:
        case {"type": "text", "text": str(text)}:
            return text
        case {"type": str(kind)}:
            raise unsupported(f"In `{param}`, this block of the type {kind[:80]}", param)
    raise ApiError(f"In `{param}`, a block has no type.", param=param)


def _titled(block: Json, text: str) -> str:
    labels = (block.get(key) for key in ("title", "source", "context"))
    return "\n".join([*(label for label in labels if isinstance(label, str)), text])
