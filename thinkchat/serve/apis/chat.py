"""OpenAI's Chat Completions. Its request is the form that the other APIs are turned into."""

import time
from typing import Any

import msgspec
from starlette.datastructures import Headers

from thinkchat.core.logprobs import Side
from thinkchat.core.openai import Json
from thinkchat.serve.apis import Api, ClientCall, custom_arguments, new_id

_FIELDS = {"reasoning": "reasoning_content", "answer": "content"}


class ChatCompletions(Api):
    def __init__(self) -> None:
        super().__init__()
        self._id, self._created = new_id("chatcmpl-"), int(time.time())
        self._calls = 0
        self._usage_apart = False

    def as_chat(self, data: Json, headers: Headers) -> Json:
        """Only custom tools change. Whatever is malformed is left for `read_body` to name."""
        chat, options = dict(data), data.get("stream_options")
        self._usage_apart = isinstance(options, dict) and bool(options.get("include_usage"))
        if isinstance(tools := data.get("tools"), list):
            chat["tools"] = list(map(self._tool, tools))
        if "tool_choice" in data:
            chat["tool_choice"] = _choice(data["tool_choice"])
        if isinstance(messages := data.get("messages"), list):
            chat["messages"] = list(map(_message, messages))
        return chat

    def _tool(self, tool: Any) -> Any:
        match tool:
            case {"type": "custom", "custom": {"name": str(name)} as custom}:
                form = custom.get("format")
                grammar = form.get("grammar") if isinstance(form, dict) else None
                description = str(custom.get("description") or "")
                return self._toolbox.custom(name, None, description, grammar)
            case {"function": {"name": str(name)}}:
                self._toolbox.function(name)  # No custom tool may have its name.
        return tool

    def opening(self) -> list[Json]:
        return [self._chunk({"role": "assistant", "content": ""})]

    def text(self, side: Side, text: str) -> list[Json]:
        chunk = self._chunk({_FIELDS[side]: text})
        if logprobs := self._logprobs():
            chunk["choices"][0]["logprobs"] = logprobs
        return [chunk]

    def call(self, call: ClientCall, added: str, starts: bool, ends: bool) -> list[Json]:
        self._calls += starts
        kind, key = _spelling(call)
        piece = _call(call) if starts else {kind: {key: added}}
        return [self._chunk({"tool_calls": [{"index": self._calls - 1} | piece]})]

    def keep_alive(self) -> list[Json]:
        return [self._chunk({})]

    def closing(self) -> list[Json]:
        last = self._chunk({}, self.completion.finish_reason)
        if self._usage_apart:
            return [last, last | {"choices": []} | self._figures()]
        return [last | self._figures()]

    def whole(self) -> Json:
        message: Json = {"role": "assistant", "content": ""}
        for part in self._unseen():
            if isinstance(part, ClientCall):
                message.setdefault("tool_calls", []).append(_call(part))
            else:
                field = _FIELDS[part[0]]
                message[field] = message.get(field, "") + part[1]
        if "tool_calls" in message:
            message["content"] = message["content"] or None
        choice = {"index": 0, "message": message, "finish_reason": self.completion.finish_reason}
        choice["logprobs"] = self._logprobs()
        return self._envelope("chat.completion", choice) | self._figures()

    def framed(self, chunks: list[Json], last: bool = False) -> bytes:
        framed = b"".join(b"data: %b\n\n" % msgspec.json.encode(chunk) for chunk in chunks)
        return framed + b"data: [DONE]\n\n" if last else framed

    def _envelope(self, kind: str, choice: Json) -> Json:
        return {
            "id": self._id,
            "created": self._created,
            "model": self.completion.model,
            "object": kind,
            "choices": [choice],
        }

    def _chunk(self, delta: Json, finish: str | None = None) -> Json:
        choice = {"index": 0, "delta": delta, "finish_reason": finish}
        return self._envelope("chat.completion.chunk", choice)

    def _logprobs(self) -> Json | None:
        """OpenAI's form has only the answer's. Those of the reasoning stand beside them."""
        lists = self._new_logprobs()
        return {_FIELDS[side]: lists[side] for side in lists} if lists else None

    def _figures(self) -> Json:
        counts, details = self.completion.figures()
        usage = {
            "prompt_tokens": counts["prompt"],
            "completion_tokens": counts["generated"],
            "total_tokens": counts["prompt"] + counts["generated"],
            "prompt_tokens_details": {"cached_tokens": counts["cached"]},
            "completion_tokens_details": {"reasoning_tokens": counts["reasoning"]},
        }
        return {"usage": usage, "thinkchat": details}


def _spelling(call: ClientCall) -> tuple[str, str]:
    return ("custom", "input") if call.custom else ("function", "arguments")


def _call(call: ClientCall) -> Json:
    kind, key = _spelling(call)
    return {"id": call.id, "type": kind, kind: {"name": call.name, key: call.text}}


def _choice(choice: Any) -> Any:
    match choice:
        case {"type": "custom", "custom": custom}:
            return {"type": "function", "function": custom}
        case {"allowed_tools": {"tools": list(tools)} as allowed}:
            return choice | {"allowed_tools": allowed | {"tools": list(map(_choice, tools))}}
    return choice


def _message(message: Any) -> Any:
    match message:
        case {"tool_calls": list(calls)}:
            return message | {"tool_calls": list(map(_past_call, calls))}
    return message


def _past_call(call: Any) -> Any:
    match call:
        case {"custom": {"name": name, "input": str(text)}}:
            function = {"name": name, "arguments": custom_arguments(text)}
            return {"id": call.get("id"), "type": "function", "function": function}
    return call
