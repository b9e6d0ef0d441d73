"""One call to the server, from its first byte to the last event."""

import asyncio
import time
from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Literal

from thinkchat.backends.events import (
    AnswerDelta,
    Counted,
    Event,
    Finished,
    Notice,
    Prompted,
    Sampled,
    TextEvent,
)
from thinkchat.backends.remote.chunks import Chunk, Tally, is_error, read_chunk, read_tokens
from thinkchat.backends.remote.connection import (
    PROMPT_PATIENCE,
    BrokenStream,
    Stopped,
    unless_stopped,
)
from thinkchat.backends.remote.faults import quoted, stream_fault
from thinkchat.backends.remote.route import HttpCall, without_joiner
from thinkchat.backends.remote.server import Server
from thinkchat.support.errors import ThinkchatError

_LENGTH = ("length", "model_length", "max_tokens")
_FAILED = ("error", "abort", "aborted", "insufficient_system_resource", "content_filter")
_MARKER_STARTS = frozenset("<[◁")
_COUNT_EVERY_S = 0.005  # In a burst of chunks, a count for each would double the events.


async def read_chunks(
    server: Server, path: str, body: dict[str, object], stop: asyncio.Event
) -> AsyncGenerator[Chunk, None]:
    """A reply's chunks. Raises without a good finish reason: [DONE] alone proves nothing."""
    endpoint, stall_s = server.endpoint, server.profile.stall_s
    finish, hint, patience_s = "", server.kind.empty_stream_hint, stall_s * PROMPT_PATIENCE
    stream = server.connection.stream(path, body, stop, lambda: patience_s)
    try:
        async with aclosing(stream) as values:
            async for value in values:
                if is_error(value):
                    raise stream_fault(endpoint, value)
                chunk = read_chunk(value)
                finish = finish or chunk.finish
                if finish:
                    patience_s = min(stall_s, 3)  # Only the counts are still to come.
                elif chunk.has_output:
                    patience_s, hint = stall_s, ""
                yield chunk
    except BrokenStream as error:
        if not finish:
            raise ThinkchatError(f"{error}{hint}") from None
    except Stopped:
        if not finish:
            raise
    if not finish:
        raise ThinkchatError(
            f"The server at {endpoint.host} ended the stream without a finish reason, so the "
            f"reply is incomplete.{hint}"
        )
    if finish.lower() in _FAILED:
        raise ThinkchatError(
            f"The server at {endpoint.host} cut the reply short ({quoted(endpoint, finish)})."
        )


class Exchange:
    """Sends one call, and turns its chunks into events.

    `started` turns true at the first token, after which nothing may be tried again.
    `watched`: a policy acts on the count, so every chunk gets one.
    """

    def __init__(self, server: Server, call: HttpCall, route: str, watched: bool) -> None:
        self.started = False
        self._watched, self._count_due = watched, 0.0
        self._server, self._call, self._route = server, call, route
        self._tally = Tally(call.usage)
        self._flowing = False  # The last text went straight into the answer.
        self._burst: list[str] = []

    async def run(self, stop: asyncio.Event) -> AsyncGenerator[Event, None]:
        call, reader, tally = self._call, self._call.reader, self._tally
        yield Prompted(call.prompt, self._route)
        reason: Literal["stop", "length", "cancelled"] = "stop"
        failure = None
        try:
            async with aclosing(read_chunks(self._server, call.path, call.body, stop)) as chunks:
                async for chunk in chunks:
                    if self._joins_burst(chunk):
                        tally.add(chunk)
                        self._burst.append(chunk.text)
                        continue
                    for event in self._end_burst():
                        yield event
                    if reader.overrun:
                        break
                    if chunk.finish.lower() in _LENGTH:
                        reason = "length"
                    if not self.started and (chunk.has_output or chunk.finish):
                        self.started = True
                        # Only now: a route that is refused must leave no notices behind.
                        for notice in call.notices:
                            yield Notice(notice)
                    for event in self._events(chunk):
                        yield event
                    if reader.overrun:
                        break
        except Stopped:
            reason = "cancelled"
        except ThinkchatError as error:
            if not self.started:
                raise
            failure = error
        complete = not failure and reason != "cancelled"
        burst = self._end_burst()
        for event in [*burst, *self._note(reader.finish(complete, at_limit=reason == "length"))]:
            yield event
        yield Counted(tally.usage())
        if failure:
            raise failure
        try:
            prompt = await unless_stopped(reader.account(tally.cached), stop)
        except Stopped:
            prompt = await reader.account(None)
        if prompt != call.prompt:
            yield Prompted(prompt, self._route)
        applied = reader.applied if self.started else None
        yield Finished(reason, applied, reader.transcript(), tally.tokens_per_s)

    def _joins_burst(self, chunk: Chunk) -> bool:
        """Plain pieces of the answer that arrive together are read as one, which is far cheaper."""
        more = chunk.reasoning or chunk.calls or chunk.details or chunk.logprobs or chunk.finish
        plain = chunk.text and not (more or chunk.progress or self._watched)
        return bool(plain and self._flowing and _MARKER_STARTS.isdisjoint(chunk.text))

    def _end_burst(self) -> list[Event]:
        if not self._burst:
            return []
        chunk, self._burst = Chunk(text="".join(self._burst)), []
        return [*self._read(chunk), Counted(self._tally.usage())]

    def _read(self, chunk: Chunk) -> list[TextEvent]:
        thinking = self._call.reader.thinking
        events = self._note(self._call.reader.feed(chunk), thinking)
        self._flowing = events == [AnswerDelta(chunk.text)]
        return events

    def _events(self, chunk: Chunk) -> list[Event]:
        self._tally.add(chunk)
        events: list[Event] = [chunk.progress] if chunk.progress else []
        if chunk.logprobs and (alternatives := self._call.alternatives) is not None:
            events.append(Sampled(read_tokens(chunk, alternatives)))
        if chunk.has_output or chunk.details:
            events += self._read(chunk)
        due = self._watched or chunk.generated or time.monotonic() >= self._count_due
        if chunk.prompt or (due and (chunk.text or chunk.reasoning)):
            self._count_due = time.monotonic() + _COUNT_EVERY_S
            events.append(Counted(self._tally.usage()))
        return events

    def _note(self, events: list[TextEvent], thinking: bool = False) -> list[TextEvent]:
        self._tally.note(events, thinking, self._call.reader.thinking)
        return without_joiner(events, self._call.joiner) if self._call.joiner else events
