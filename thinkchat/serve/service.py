"""Answering a request: its generation, sending that to a client who may hang up, and the log.

Large requests are parsed, rendered and tokenised beside the others. What a dying engine says, and
the text of a miss against what may be another client's prompt, go only to the log.
"""

import asyncio
import json
import math
import os
import stat
import sys
import threading
import time
from collections.abc import AsyncIterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import msgspec
from starlette.requests import Request as HttpRequest
from starlette.responses import JSONResponse, Response, StreamingResponse
from starlette.types import Send

from thinkchat.backends import events
from thinkchat.backends.pool import Pool
from thinkchat.backends.protocol import Capabilities
from thinkchat.core import figures
from thinkchat.core.logprobs import Candidate
from thinkchat.core.messages import Reasoning, Text, ToolCall
from thinkchat.core.openai import Json, write_call
from thinkchat.core.reply import Miss, Reply
from thinkchat.core.request import PRIVATE_BLOCK, Request
from thinkchat.generate.events import Event, PartDelta, PartStarted
from thinkchat.generate.generation import Generation
from thinkchat.serve.clients import Client
from thinkchat.serve.parsing import ApiError, Body, Defaults, ParsedRequest, api_error
from thinkchat.serve.transcripts import Recalled, TranscriptCache
from thinkchat.support import records
from thinkchat.support.errors import Overflow, ThinkchatError
from thinkchat.support.text import estimate_tokens, one_line, visible

_FIELDS = {"reasoning": "reasoning_content", "answer": "content"}
# Only these are recorded, since some clients put keys into the body too.
_RECORDED = set(Body.__struct_fields__)
_MANY_CHARACTERS_A_TOKEN = 8  # A prompt with more seldom fits, so hardly any is counted twice.
KEEP_ALIVE_S = 3.0
# Headers commit the status to 200, so they wait this long for a refusal, or for a whole reply.
STREAM_PATIENCE_S, WHOLE_PATIENCE_S = 2.0, 30.0
_STREAM_HEADERS = {"cache-control": "no-cache", "x-accel-buffering": "no"}


def _candidate(candidate: Candidate) -> Json:
    return {"token": candidate.text, "logprob": candidate.logprob, "bytes": list(candidate.raw)}


class Completion:
    """Encodes one reply. A preset's text is sent too, since the client has not seen it."""

    def __init__(self, asked: ParsedRequest, recalled: Recalled, model: str) -> None:
        self.asked, self.recalled = asked, recalled
        facts = Reply.under(asked.preset).replace(notices=asked.notices)
        self.generation = Generation(recalled.request, facts, earlier=recalled.earlier)
        self.so_far = self.generation.so_far
        self._spans_sent = self._calls_sent = 0
        name = f"{model}@{asked.preset.name}" if asked.preset.name else model
        self._head = {
            "id": f"chatcmpl-{os.urandom(12).hex()}",
            "created": int(time.time()),
            "model": name,
        }

    def opening(self) -> Json:
        return self._chunk({"role": "assistant", "content": ""})

    def encode(self, event: Event) -> Json | None:
        """The chunk that tells the client of the event, if any does."""
        match event:
            case PartDelta(side, text):
                return self._text_chunk(_FIELDS[side], text)
            case PartStarted(Reasoning(text)) if text and not self.asked.own:
                return self._chunk({"reasoning_content": text})
            case PartStarted(Text(text)) if text and not self.asked.own:
                return self._chunk({"content": text})
            case PartStarted(ToolCall() as call):
                index, self._calls_sent = self._calls_sent, self._calls_sent + 1
                return self._chunk({"tool_calls": [{"index": index} | write_call(call)]})
        return None

    def closing(self, usage_apart: bool) -> list[Json]:
        last = self._chunk({}, self.finish_reason)
        if usage_apart:
            return [last, last | {"choices": []} | self._figures()]
        return [last | self._figures()]

    def whole(self) -> Json:
        written, own = self.so_far.message, self.asked.own
        message: Json = {"role": "assistant", "content": written.content.removeprefix(own.answer)}
        if reasoning := written.reasoning.removeprefix(own.reasoning):
            message["reasoning_content"] = reasoning
        if written.calls:
            message["content"] = message["content"] or None
            message["tool_calls"] = list(map(write_call, written.calls))
        choice = {"index": 0, "message": message, "finish_reason": self.finish_reason}
        choice["logprobs"] = self._logprobs(0)
        return self._head | {"object": "chat.completion", "choices": [choice]} | self._figures()

    @property
    def finish_reason(self) -> str:
        finish = self.so_far.reply.finish
        return "tool_calls" if finish == "stop" and self.so_far.calls else finish

    def _chunk(self, delta: Json, finish: str | None = None) -> Json:
        choice = {"index": 0, "delta": delta, "finish_reason": finish}
        return self._head | {"object": "chat.completion.chunk", "choices": [choice]}

    def _text_chunk(self, field: str, text: str) -> Json:
        chunk, logprobs = self._chunk({field: text}), self._logprobs(self._spans_sent)
        self._spans_sent = len(self.so_far.logprobs.spans)
        if logprobs:
            chunk["choices"][0]["logprobs"] = logprobs
        return chunk

    def _logprobs(self, first: int) -> Json | None:
        """OpenAI's form has only the answer's. Those of the reasoning stand beside them."""
        logprobs = self.so_far.logprobs
        if not logprobs.tokens:
            return None
        lists: Json = {"content": [], "reasoning_content": []}
        for span in logprobs.spans[first:]:
            lists[_FIELDS[span.side]] += [
                _candidate(token) | {"top_logprobs": list(map(_candidate, token.top))}
                for token in logprobs.at(span)
            ]
        return lists

    def _counts(self) -> tuple[dict[str, int], list[str]]:
        """Clients need integers, so what a server does not count is estimated, and named."""
        usage, sent, message = self.so_far.reply.usage, self.so_far.prompt, self.so_far.message
        prompt, tools = sent.text if sent else "", self.asked.request.tools
        if usage.prompt is None and tools and not (sent and sent.exact):
            prompt += json.dumps(tools.offered, ensure_ascii=False)
        calls = "".join(call.name + call.arguments for call in message.calls)
        counts = {
            "prompt": max(estimate_tokens(prompt), usage.cached or 0),
            "cached": 0,
            "generated": estimate_tokens(message.reasoning + message.content + calls),
            "reasoning": estimate_tokens(message.reasoning),
        }
        known = {name: count for name in counts if (count := getattr(usage, name)) is not None}
        if usage.cached and (told := self._cached_to_tell(usage.cached)) != usage.cached:
            counts["cached"] = told
            del known["cached"]
        return counts | known, sorted({*usage.estimated, *(counts.keys() - known.keys())})

    def _cached_to_tell(self, cached: int) -> int:
        """A server counts to the token how far a guess at another client's prompt was right."""
        repeated = cached + 1 >= (self.so_far.usage.prompt or math.inf) and not self.asked.own
        if repeated or not self.asked.request.settings.source.remote:
            return cached
        earlier = self.recalled.earlier if self.recalled.continuing else None
        own = (earlier.reply.context_used or 0) if earlier else 0
        return max(min(own, cached), cached - cached % PRIVATE_BLOCK)

    def _figures(self) -> Json:
        reply = self.so_far.reply
        counts, estimated = self._counts()
        usage = {
            "prompt_tokens": counts["prompt"],
            "completion_tokens": counts["generated"],
            "total_tokens": counts["prompt"] + counts["generated"],
            "prompt_tokens_details": {"cached_tokens": counts["cached"]},
            "completion_tokens_details": {"reasoning_tokens": counts["reasoning"]},
        }
        own = {
            "reasoning_end": reply.reasoning_end,
            "prefill_applied": reply.applied,
            "estimated": estimated,
            "timing": reply.timing,
            "miss": reply.miss,
            "probes": figures.probes_json(reply),
            "probed_tokens": reply.usage.probed,
            "notices": reply.notices,
        }
        return {"usage": usage, "thinkchat": records.dump(own)}


def log(text: str) -> None:
    with suppress(OSError):  # A closed pipe or a full disk is no reason to fail a request.
        print(time.strftime("%H:%M:%S"), visible(one_line(text, 1000)), file=sys.stderr, flush=True)


def describe(completion: Completion, outcome: str) -> str:
    reply = completion.so_far.reply
    usage, count = reply.usage, figures.count
    preset = completion.asked.preset
    both = preset.budget is not None and (preset.name or preset.prefill)
    parts = [
        f"{preset.label}, budget {preset.budget}" if both else preset.label,
        f"prompt {count(usage, 'prompt')}, cached {count(usage, 'cached')} "
        f"({figures.percent(usage.reuse)})",
        f"wrote {count(usage, 'generated')}, reasoning {count(usage, 'reasoning')}"
        + figures.probe_cost(usage),
        figures.seconds(reply.timing.wall_s),
        outcome,
    ]
    parts += [figures.miss_summary(reply.miss)] if reply.miss else []
    return " · ".join([*parts, *reply.notices])


class Recording:
    """Appends to a file that only its owner can read, in the form that `drift` takes."""

    def __init__(self, path: Path) -> None:
        self._path, self._lock = path, threading.Lock()
        try:
            self._append(b"")
        except OSError as error:
            raise ThinkchatError(f"Cannot write {path}: {error.strerror}.") from None

    def add(self, data: Json) -> None:
        kept = {key: value for key, value in data.items() if key in _RECORDED}
        try:
            self._append(json.dumps(kept, ensure_ascii=False).encode() + b"\n")
        except OSError as error:
            log(f"The request was not recorded in {self._path}: {error.strerror}.")

    def _append(self, line: bytes) -> None:
        handle = os.open(self._path, os.O_RDWR | os.O_APPEND | os.O_CREAT, 0o600)
        with self._lock, os.fdopen(handle, "ab") as file:
            status = os.fstat(handle)
            if stat.S_ISREG(status.st_mode) and status.st_mode & 0o077:
                os.fchmod(handle, 0o600)
            size = status.st_size
            cut_off = size and os.pread(handle, 1, size - 1) != b"\n"
            file.write(b"\n" + line if cut_off else line)


class Service:
    def __init__(self, pool: Pool, defaults: Defaults, recording: Recording | None = None) -> None:
        self.pool, self.defaults = pool, defaults
        self._source = defaults.settings.source
        self._recording = recording
        self._transcripts = TranscriptCache()
        self.closing = False

    async def capabilities(self) -> Capabilities:
        """Also restarts an engine that has died, or finds a server that has come back."""
        try:
            return await self.pool.open(self._source)
        except ThinkchatError as error:
            raise api_error(error, self._source.remote) from None

    async def accept(self, body: Body, data: Json, client: Client) -> Completion:
        capabilities = await self.capabilities()
        asked = await asyncio.to_thread(self.defaults.read, body, data, capabilities)
        if self._recording:
            await asyncio.to_thread(self._recording.add, data)
        recalled = await asyncio.to_thread(self._transcripts.recall, asked, client.scope)
        if self._source.remote:
            recalled = replace(recalled, request=client.marked(recalled.request))
        return Completion(asked, recalled, capabilities.model)

    async def write(self, completion: Completion) -> ApiError | None:
        """Cancelling this gives the permit back."""
        generation, so_far, recalled = completion.generation, completion.so_far, completion.recalled
        try:
            await self._refuse_oversize(recalled.request)
            await generation.write(self.pool)
            if generation.error:
                raise generation.error
        except ThinkchatError as error:
            failure = api_error(error, self._source.remote)
            log(describe(completion, f"error {failure.status}: {error}"))
            return failure
        except asyncio.CancelledError:
            log(describe(completion, "shut down" if self.closing else "the client hung up"))
            raise
        self._transcripts.keep(recalled, so_far)
        log(describe(completion, completion.finish_reason))
        if (miss := so_far.reply.miss) and not recalled.continuing:
            # The earlier prompt may be another client's. Even where the two part tells of it.
            so_far.note(miss=Miss(miss.cause, miss.explanation, 0, "", "", ""))
        return None

    async def _refuse_oversize(self, request: Request) -> None:
        """Before it takes a permit, for which others would wait while it is tokenised."""
        capabilities = await self.capabilities()
        if not (context := capabilities.context):
            return
        pieces, text = await asyncio.to_thread(_size, request)
        if pieces > context:  # Each takes a token at least.
            raise Overflow(f"It has {pieces:,} messages and calls, for {context:,} tokens.")
        if len(text) > _MANY_CHARACTERS_A_TOKEN * context:
            if builder := capabilities.builder:  # Each marker is tokenised apart, which is slow.
                crowded = await asyncio.to_thread(builder.markers.exceed, text, context)
                if crowded:
                    raise Overflow(f"It quotes more markers than the context's {context:,} tokens.")
            tokens = await self.pool.backend(self._source).measure(request)
            if tokens and tokens > context:
                raise Overflow(f"The prompt has {tokens:,} tokens, for a context of {context:,}.")


def _size(request: Request) -> tuple[int, str]:
    """How many messages and calls it has, and roughly its text."""
    pieces = sum(max(1, len(message.calls)) for message in request.messages)
    parts = [message.parts for message in request.messages]
    texts = parts, request.settings.system, request.tools, request.prefill
    return pieces, msgspec.json.encode(texts).decode()


class _Broken(Exception):
    """The body so far says why the reply failed."""


class _Breakable(StreamingResponse):
    """Once the status has gone out as 200, only a transfer that breaks off makes a client raise."""

    async def stream_response(self, send: Send) -> None:
        with suppress(_Broken):
            await super().stream_response(send)


class ResponseStream:
    """Sends one completion, written in a task of its own so that a slow reader holds no lane."""

    def __init__(
        self, service: Service, completion: Completion, body: Body, client: HttpRequest
    ) -> None:
        self._completion, self._body = completion, body
        self._chunks: list[Json] = []
        self._news, self._under_way = asyncio.Event(), asyncio.Event()
        if body.stream:
            completion.generation.listeners.append(self._take)
        self.writing = asyncio.create_task(service.write(completion))
        self._watcher = asyncio.create_task(self._cancel_on_hang_up(client))
        self.writing.add_done_callback(self._wake)

    async def response(self) -> Response:
        patience_s = STREAM_PATIENCE_S if self._body.stream else WHOLE_PATIENCE_S
        with suppress(TimeoutError):
            async with asyncio.timeout(patience_s):
                await self._under_way.wait()
        if self.writing.done() and (failure := self._failure()):
            return failure.response()
        if self._body.stream:
            return StreamingResponse(self._stream(), 200, _STREAM_HEADERS, "text/event-stream")
        if self.writing.done():
            return JSONResponse(self._completion.whole())
        return _Breakable(self._late_whole(), media_type="application/json")

    def _take(self, event: Event) -> None:
        if chunk := self._completion.encode(event):
            self._chunks.append(chunk)
            self._news.set()
        if chunk or isinstance(event, events.Waiting | events.Progress):
            self._under_way.set()

    def _wake(self, _: object) -> None:
        self._completion.generation.listeners.clear()
        self._watcher.cancel()
        self._under_way.set()
        self._news.set()

    async def _cancel_on_hang_up(self, client: HttpRequest) -> None:
        while (await client.receive())["type"] != "http.disconnect":
            pass
        self.writing.cancel()

    def _failure(self) -> ApiError | None:
        if self.writing.cancelled():
            return ApiError("The server is shutting down.", 503)
        return self.writing.result()

    async def _stream(self) -> AsyncIterator[bytes]:
        yield _events([self._completion.opening()])
        while self._chunks or not self.writing.done():
            with suppress(TimeoutError):
                async with asyncio.timeout(KEEP_ALIVE_S):
                    await self._news.wait()
            self._news.clear()
            chunks, self._chunks = self._chunks, []
            if chunks or not self.writing.done():
                yield _events(chunks) or b": keep-alive\n\n"
        if failure := self._failure():
            yield _events([failure.body])
            return
        options = self._body.stream_options
        closing = self._completion.closing(usage_apart=bool(options and options.include_usage))
        yield _events(closing) + b"data: [DONE]\n\n"

    async def _late_whole(self) -> AsyncIterator[bytes]:
        """JSON may start with any amount of whitespace."""
        while not self.writing.done():
            yield b"\n"
            await asyncio.wait([self.writing], timeout=KEEP_ALIVE_S)
        failure = self._failure()
        yield msgspec.json.encode(failure.body if failure else self._completion.whole())
        if failure:
            raise _Broken


def _events(chunks: list[Json]) -> bytes:
    return b"".join(b"data: %b\n\n" % msgspec.json.encode(chunk) for chunk in chunks)
