"""What the three APIs share: flat names for tools, a reply's events, and sending those.

An adapter turns its request into a chat request, and spells the reply and the errors. All that
happens in between is the same for each.
"""

import asyncio
import json
import os
import re
import time
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator
from contextlib import suppress
from typing import Any, ClassVar, NamedTuple

import msgspec
from starlette.datastructures import Headers
from starlette.requests import Request
from starlette.responses import JSONResponse, Response, StreamingResponse
from starlette.types import Send

from thinkchat.backends import events
from thinkchat.core.logprobs import Candidate, Side
from thinkchat.core.messages import Reasoning, Text, ToolCall
from thinkchat.core.openai import Json
from thinkchat.generate.events import Ended, Event, PartDelta, PartStarted
from thinkchat.serve.parsing import ApiError, Hints
from thinkchat.serve.service import Completion, Service

KEEP_ALIVE_S = 3.0
CALL_PATIENCE_S = 2.0  # A call that is written sooner comes whole, so it can be retried unseen.
# Headers commit the status to 200, so they wait this long for a refusal, or for a whole reply.
STREAM_PATIENCE_S, WHOLE_PATIENCE_S = 2.0, 30.0
_STREAM_HEADERS = {"cache-control": "no-cache", "x-accel-buffering": "no"}
_ERROR_HEADERS = {401: {"www-authenticate": "Bearer"}, 429: {"retry-after": "1"}}
_ERROR_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
_FREE_TEXT = {"type": "object", "properties": {"input": {"type": "string"}}, "required": ["input"]}
_INPUT = re.compile(r'\{\s*"input"\s*:\s*"((?:[^"\\]++|\\["\\/bfnrt]|\\u[0-9a-fA-F]{4})*+)')
# Some agents know from such words that it is worth trying again.
_BROKE_OFF = "The model began a tool call that it did not finish. You can retry your request."
_CUT_OFF = "The reply met its limit inside a tool call, which is therefore not made."
# thinkchat's own fields, and those of local servers, which every API takes.
_EXTRAS = (
    *("model", "stream", "temperature", "top_p", "top_k", "min_p", "seed", "repeat_penalty"),
    *("repetition_penalty", "presence_penalty", "frequency_penalty", "logit_bias", "grammar"),
    *("chat_template_kwargs", "close_reasoning", "continue_final_message", "cache_salt"),
    *("user", "safety_identifier"),
)


def extras(data: Json) -> Json:
    return {key: data[key] for key in _EXTRAS if key in data}


def given(**fields: Any) -> Json:
    return {key: value for key, value in fields.items() if value is not None}


def new_id(prefix: str) -> str:
    return prefix + os.urandom(12).hex()


def unsupported(what: str, param: str, remedy: str = "") -> ApiError:
    return ApiError(f"{what} is not supported. {remedy}".strip(), param=param, code="unsupported")


def flat_name(name: str, namespace: str | None) -> str:
    return f"{namespace.rstrip('_')}__{name}" if namespace else name


def custom_arguments(text: str) -> str:
    """A custom tool takes free text, which the model gives as the one argument of a function."""
    return json.dumps({"input": text}, ensure_ascii=False)


class ClientCall(NamedTuple):
    """A call as its client knows the tool. `text` is its arguments, or a `custom` tool's input."""

    id: str
    name: str
    text: str
    namespace: str | None = None
    custom: bool = False


class Toolbox:
    """Offers every kind of tool to the model as a function, and knows what each one was."""

    def __init__(self, notices: list[str]) -> None:
        self._notices = notices
        self._origins: dict[str, tuple[str, str | None, bool]] = {}

    def function(self, name: str, namespace: str | None = None, **fields: Any) -> Json:
        flat, origin = flat_name(name, namespace), (name, namespace, fields.pop("custom", False))
        if self._origins.setdefault(flat, origin) != origin:
            raise ApiError(f"Two tools would both be named {flat[:200]}.", param="tools")
        return {"type": "function", "function": given(name=flat, **fields)}

    def custom(self, name: str, namespace: str | None, description: str, grammar: Any) -> Json:
        match grammar:
            case {"syntax": str(syntax), "definition": str(definition)}:
                description += f"\n\n`input` must match this {syntax} grammar:\n{definition}"
                self._notices.append(f"The grammar of {name[:80]} is shown, but not enforced.")
        fields = {"description": description.strip(), "parameters": _FREE_TEXT}
        return self.function(name, namespace, custom=True, **fields)

    def as_offered(self, call: ToolCall, whole: bool) -> ClientCall:
        name, namespace, custom = self._origins.get(call.name, (call.name, None, False))
        text = call.arguments
        if custom and whole:
            value = json.loads(text, parse_int=float).get("input")
            text = value if isinstance(value, str) else text
        elif custom:
            spelled = _INPUT.match(text)
            text = json.loads(f'"{spelled[1]}"', strict=False) if spelled else ""
            text = text.encode(errors="ignore").decode()  # Half of a surrogate pair waits.
        return ClientCall(call.id, name, text, namespace, custom)


class Api(ABC):
    """One request on one API. The methods that spell a reply return its events.

    A preset's text is sent too, since the client has not seen it. A call that takes long is sent
    as it is written, but its end only once it is certain. If the model does not reach that end,
    the reply fails, even at a token limit: some agents would mend the arguments, and run them.
    """

    params: ClassVar[dict[str, str]] = {}  # This API's names for the fields of a chat request.
    completion: Completion

    def __init__(self) -> None:
        self.hints = Hints()
        self._toolbox = Toolbox(self.hints.notices)
        self._spans_sent = 0
        self._forming: ToolCall | None = None
        self._due = 0.0
        self._open_call: ClientCall | None = None  # As far as it has been sent.
        self._postponed: list[tuple[Side, str]] = []  # Text cannot stand inside a call.

    @abstractmethod
    def as_chat(self, data: Json, headers: Headers) -> Json:
        """The request as a chat request. What has no place there goes into `hints`."""

    @abstractmethod
    def opening(self) -> list[Json]: ...

    @abstractmethod
    def text(self, side: Side, text: str) -> list[Json]: ...

    @abstractmethod
    def call(self, call: ClientCall, added: str, starts: bool, ends: bool) -> list[Json]:
        """The call's text has grown by `added`."""

    @abstractmethod
    def keep_alive(self) -> list[Json]:
        """Agents count only real events as a sign of life, and not comments."""

    @abstractmethod
    def closing(self) -> list[Json]: ...

    @abstractmethod
    def whole(self) -> Json: ...

    def failure(self, error: ApiError) -> list[Json]:
        return [self.error_body(error)]

    def framed(self, chunks: list[Json], last: bool = False) -> bytes:
        return b"".join(
            b"event: %b\ndata: %b\n\n" % (chunk["type"].encode(), msgspec.json.encode(chunk))
            for chunk in chunks
        )

    @classmethod
    def error_body(cls, error: ApiError) -> Json:
        kind = _ERROR_TYPES.get(error.status, "invalid_request_error")
        kind = "server_error" if error.status >= 500 else kind
        message, param = str(error), error.param
        if param in cls.params:
            message = re.sub(rf"(?<=`)(\$\.)?{param}\b", cls.params[param], message)
            param = cls.params[param]
        return {"error": {"message": message, "type": kind, "param": param, "code": error.code}}

    @classmethod
    def refusal(cls, error: ApiError) -> Response:
        return JSONResponse(cls.error_body(error), error.status, _ERROR_HEADERS.get(error.status))

    def encode(self, event: Event) -> list[Json]:
        match event:
            case PartDelta(side, text) if self._open_call:
                self._postponed.append((side, text))
            case PartDelta(side, text):
                return self.text(side, text)
            case PartStarted(Reasoning(text) | Text(text) as part) if text:
                side = "answer" if isinstance(part, Text) else "reasoning"
                return [] if self.completion.asked.own else self.text(side, text)
            case PartStarted(ToolCall() as call):
                return self._send_call(call, whole=True)
            case events.Forming(call):
                if not self._forming:
                    self._due = time.monotonic() + CALL_PATIENCE_S
                self._forming = call
                return self.release()
            case events.Finished():
                self._forming = None
            case Ended("length") if self._open_call:
                self.completion.fail(ApiError(_CUT_OFF, code="tool_call_cut_off"))
            case Ended("stop") if self._open_call:
                self.completion.fail(ApiError(_BROKE_OFF, 500))
        return []

    def release(self) -> list[Json]:
        """What can be sent by now of the call that is being written."""
        if self._forming and (self._open_call or time.monotonic() >= self._due):
            return self._send_call(self._forming, whole=False)
        return []

    def _send_call(self, written: ToolCall, whole: bool) -> list[Json]:
        call, sent = self._toolbox.as_offered(written, whole), self._open_call
        if self.completion.failure:
            return []
        if sent:  # The model's second try goes on from here, if it starts as the first did.
            same_tool = (call.name, call.namespace) == (sent.name, sent.namespace)
            if same_tool and not whole and sent.text.startswith(call.text):
                return []
            if not (same_tool and call.text.startswith(sent.text)):
                self.completion.fail(ApiError(_BROKE_OFF, 500))
                return []
        chunks = self.call(call, call.text[len(sent.text) if sent else 0 :], not sent, whole)
        self._open_call = None if whole else call
        if whole:
            postponed, self._postponed, self._forming = self._postponed, [], None
            chunks += [chunk for piece in postponed for chunk in self.text(*piece)]
        return chunks

    def _unseen(self) -> list[tuple[Side, str] | ClientCall]:
        """The parts of the whole reply, less the client's own prefill."""
        own, parts = self.completion.asked.own, list[tuple[Side, str] | ClientCall]()
        seen: dict[Side, str] = {"reasoning": own.reasoning, "answer": own.answer}
        for part in self.completion.so_far.message.parts:
            if isinstance(part, ToolCall):
                parts.append(self._toolbox.as_offered(part, whole=True))
            elif isinstance(part, Text | Reasoning):
                side: Side = "answer" if isinstance(part, Text) else "reasoning"
                if text := part.text.removeprefix(seen.pop(side, "")):
                    parts.append((side, text))
        return parts

    def _new_logprobs(self) -> dict[Side, list[Json]] | None:
        """Those that have not been sent yet. None unless the reply has any."""
        logprobs = self.completion.so_far.logprobs
        if not logprobs.tokens:
            return None
        lists: dict[Side, list[Json]] = {"answer": [], "reasoning": []}
        for span in logprobs.spans[self._spans_sent :]:
            lists[span.side] += [
                _candidate(token) | {"top_logprobs": list(map(_candidate, token.top))}
                for token in logprobs.at(span)
            ]
        self._spans_sent = len(logprobs.spans)
        return lists


def _candidate(candidate: Candidate) -> Json:
    return {"token": candidate.text, "logprob": candidate.logprob, "bytes": list(candidate.raw)}


class _Broken(Exception):
    """The body so far says why the reply failed."""


class _Breakable(StreamingResponse):
    """Once the status has gone out as 200, only a transfer that breaks off makes a client raise."""

    async def stream_response(self, send: Send) -> None:
        with suppress(_Broken):
            await super().stream_response(send)


class ResponseStream:
    """Sends one completion, written in a task of its own so that a slow reader holds no lane."""

    def __init__(self, service: Service, api: Api, streamed: bool, client: Request) -> None:
        self._api, self._streamed = api, streamed
        self._chunks = api.opening() if streamed else []
        self._news, self._under_way = asyncio.Event(), asyncio.Event()
        if streamed:
            api.completion.generation.listeners.append(self._take)
        self.writing = asyncio.create_task(service.write(api.completion))
        self._watcher = asyncio.create_task(self._cancel_on_hang_up(client))
        self.writing.add_done_callback(self._wake)

    async def response(self) -> Response:
        with suppress(TimeoutError):
            async with asyncio.timeout(STREAM_PATIENCE_S if self._streamed else WHOLE_PATIENCE_S):
                await self._under_way.wait()
        if self.writing.done() and (failure := self._failure()):
            return self._api.refusal(failure)
        if self._streamed:
            return StreamingResponse(self._stream(), 200, _STREAM_HEADERS, "text/event-stream")
        if self.writing.done():
            return Response(msgspec.json.encode(self._api.whole()), media_type="application/json")
        return _Breakable(self._late_whole(), media_type="application/json")

    def _take(self, event: Event) -> None:
        if chunks := self._api.encode(event):
            self._chunks += chunks
            self._news.set()
        if chunks or isinstance(event, events.Waiting | events.Progress):
            self._under_way.set()

    def _wake(self, _: object) -> None:
        self._api.completion.generation.listeners.clear()
        self._watcher.cancel()
        self._under_way.set()
        self._news.set()

    async def _cancel_on_hang_up(self, client: Request) -> None:
        while (await client.receive())["type"] != "http.disconnect":
            pass
        self.writing.cancel()

    def _failure(self) -> ApiError | None:
        if self.writing.cancelled():
            return ApiError("The server is shutting down.", 503)
        return self.writing.result()

    async def _stream(self) -> AsyncIterator[bytes]:
        api = self._api
        while self._chunks or not self.writing.done():
            self._news.clear()
            chunks, self._chunks = self._chunks, []
            yield api.framed(chunks or api.release() or api.keep_alive())
            if not self.writing.done():
                with suppress(TimeoutError):
                    async with asyncio.timeout(KEEP_ALIVE_S):
                        await self._news.wait()
        failure = self._failure()
        yield api.framed(api.failure(failure) if failure else api.closing(), last=not failure)

    async def _late_whole(self) -> AsyncIterator[bytes]:
        """JSON may start with any amount of whitespace."""
        while not self.writing.done():
            yield b"\n"
            await asyncio.wait([self.writing], timeout=KEEP_ALIVE_S)
        failure = self._failure()
        yield msgspec.json.encode(self._api.error_body(failure) if failure else self._api.whole())
        if failure:
            raise _Broken
