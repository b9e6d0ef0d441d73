"""Sending one completion to its client, who may have to be kept waiting, and may hang up."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import suppress

import msgspec
from starlette.requests import Request
from starlette.responses import JSONResponse, Response, StreamingResponse
from starlette.types import Send

from thinkchat.backends import events
from thinkchat.core.openai import Json
from thinkchat.generate.events import Event
from thinkchat.serve.completion import Completion
from thinkchat.serve.errors import ApiError
from thinkchat.serve.parsing import Body
from thinkchat.serve.service import Service

KEEP_ALIVE_S = 3.0
# Headers commit the status to 200, so they wait this long for a refusal, or for a whole reply.
STREAM_PATIENCE_S, WHOLE_PATIENCE_S = 2.0, 30.0
_STREAM_HEADERS = {"cache-control": "no-cache", "x-accel-buffering": "no"}


def error_response(error: ApiError) -> Response:
    headers = {401: {"www-authenticate": "Bearer"}, 429: {"retry-after": "1"}}
    return JSONResponse(error.body, error.status, headers.get(error.status))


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
        self, service: Service, completion: Completion, body: Body, client: Request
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
        with suppress(TimeoutError):
            async with asyncio.timeout(
                STREAM_PATIENCE_S if self._body.stream else WHOLE_PATIENCE_S
            ):
                await self._under_way.wait()
        if self.writing.done() and (failure := self._failure()):
            return error_response(failure)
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

    async def _cancel_on_hang_up(self, client: Request) -> None:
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
