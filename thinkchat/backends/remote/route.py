"""What the raw and the chat route share: one call, from preparing it to its last event.

A marker that is only text is kept so. A server that takes token ids gets them cut inside it, and
one that takes only text gets an invisible joiner there, which is taken out of the reply again.
"""

import asyncio
import time
from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Literal, Protocol

from thinkchat.backends.events import (
    AnswerDelta,
    Called,
    Counted,
    Event,
    Finished,
    Forming,
    Miscalled,
    Notice,
    Prompted,
    ReasoningDelta,
    Sampled,
    TextEvent,
)
from thinkchat.backends.remote.chunks import Chunk, Tally, is_error, read_chunk, read_tokens
from thinkchat.backends.remote.connection import (
    PROMPT_PATIENCE,
    BrokenStream,
    ServerFault,
    Stopped,
    quoted,
    stream_fault,
    unless_stopped,
)
from thinkchat.backends.remote.server import Server
from thinkchat.backends.remote.stream import Json
from thinkchat.core.messages import Transcript
from thinkchat.core.prefill import Prefill
from thinkchat.core.reply import SentPrompt, Usage
from thinkchat.core.request import Request
from thinkchat.prompt.frame import Markers, escapes, texts_of
from thinkchat.support.errors import ThinkchatError, Unsupported
from thinkchat.support.records import Record
from thinkchat.support.text import one_line, visible

_INVISIBLE = "\u2060\u2061\u2062\u2063\u2064\u200b"
_LENGTH = ("length", "model_length", "max_tokens")
_FAILED = ("error", "abort", "aborted", "insufficient_system_resource", "content_filter")
_MARKER_STARTS = frozenset("<[◁")
_COUNT_EVERY_S = 0.005  # In a burst of chunks, a count for each would double the events.
_THOUGHT_BURST = 32  # Chunks. A policy that wraps the thought up is late by at most so many.


class Reader(Protocol):
    """Turns the chunks of one reply into text events, with the prefill left out."""

    @property
    def thinking(self) -> bool: ...

    @property
    def overrun(self) -> bool:
        """The turn is over, though the server goes on."""

    @property
    def applied(self) -> bool | None: ...

    def feed(self, chunk: Chunk) -> list[TextEvent]: ...

    def finish(self, complete: bool, at_limit: bool = False) -> list[TextEvent]:
        """Give up the text that was held back."""

    def transcript(self) -> Transcript | None: ...

    async def account(self, cached: int | None) -> SentPrompt:
        """The prompt, with what is known of it now that the reply is over."""


class HttpCall(Record, frozen=True):
    """A request that is ready to be sent. `joiner` stands inside the markers that it quotes."""

    path: str
    body: Json
    prompt: SentPrompt
    reader: Reader
    usage: Usage
    notices: tuple[str, ...]
    alternatives: int | None = None
    joiner: str = ""


class Route(Protocol):
    name: str

    async def prepare(self, request: Request) -> HttpCall:
        """The call for a request. Unsupported: try another route. CannotPrefill has no remedy."""

    def adapt(self, call: HttpCall, fault: ServerFault) -> bool:
        """Learn from a refusal. True if the same request is now worth preparing again."""


def unused_joiner(text: str) -> str:
    """An invisible character that the text does not hold, so any in the reply is a copy of ours."""
    unused = (char for char in _INVISIBLE if char not in text and escapes(char)[0] not in text)
    return next(unused, "\U000e0001")


def _without_joiner(events: list[TextEvent], joiner: str) -> list[TextEvent]:
    kept: list[TextEvent] = []
    for event in events:
        if isinstance(event, Called | Forming) and event.call:
            arguments = event.call.arguments.replace(joiner, "").replace(escapes(joiner)[0], "")
            kept.append(event.replace(call=event.call.replace(arguments=arguments)))
        elif not isinstance(event, ReasoningDelta | AnswerDelta | Miscalled):
            kept.append(event)
        elif (text := event.text.replace(joiner, "")) or isinstance(event, Miscalled):
            kept.append(event.replace(text=text))
    return kept


def schema_field(field: str | None, request: Request, label: str) -> Json:
    """What asks the server to hold the answer to the request's schema, if it has one."""
    if (schema := request.schema) is None:
        return {}
    if not field:
        raise Unsupported(f"{label} cannot enforce a JSON schema on this route.")
    if field != "response_format":
        return {field: schema}
    if schema == {"type": "object"}:  # Some take only this.
        return {field: {"type": "json_object"}}
    return {field: {"type": "json_schema", "json_schema": {"name": "answer", "schema": schema}}}


def marker_notices(markers: Markers, request: Request) -> list[str]:
    texts = [request.settings.system, request.prefill.reasoning, request.prefill.answer]
    texts += texts_of(request.messages)
    if not (found := markers.find("\n".join(texts))):
        return []
    return [
        f"The text holds {visible(one_line(found[0]))}, which the server may read as a chat "
        "marker: it went with an invisible character inside."
    ]


class HeldSpaces:
    """Keeps a prefill's last spaces back: they would garble the next token, or be refused.

    `prefill` is what to send. The reply keeps the user's spaces, and not the model's copy.
    """

    def __init__(self, prefill: Prefill, newlines: bool = False) -> None:
        text = prefill.open_text
        kept = text.rstrip(None if newlines else " \t") or text
        self._held = text[len(kept) :]
        self._kind = AnswerDelta if prefill.closed else ReasoningDelta
        self.prefill = Prefill(prefill.reasoning, True, kept) if prefill.closed else Prefill(kept)

    def without_copy(self, event: Event) -> Event | None:
        if not (self._held and isinstance(event, ReasoningDelta | AnswerDelta)):
            return event
        text = event.text
        while text and isinstance(event, self._kind) and self._held.startswith(text[0]):
            text, self._held = text[1:], self._held[1:]
        self._held = "" if text else self._held
        return event.replace(text=text) if text else None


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
        # The field of the last chunk, if that went straight into the reply.
        self._flowing: Literal["text", "reasoning"] | None = None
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
                        self._burst.append(chunk.text or chunk.reasoning)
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
        """Plain pieces of one text that arrive together are read as one, which is far cheaper."""
        if chunk.calls or chunk.details or chunk.logprobs or chunk.finish or chunk.progress:
            return False
        if self._flowing == "reasoning":
            return bool(chunk.reasoning and not chunk.text and len(self._burst) < _THOUGHT_BURST)
        plain = self._flowing and chunk.text and not chunk.reasoning
        return bool(plain and _MARKER_STARTS.isdisjoint(chunk.text))

    def _end_burst(self) -> list[Event]:
        if not self._burst:
            return []
        text, self._burst = "".join(self._burst), []
        chunk = Chunk(reasoning=text) if self._flowing == "reasoning" else Chunk(text=text)
        return [*self._read(chunk), Counted(self._tally.usage())]

    def _read(self, chunk: Chunk) -> list[TextEvent]:
        thinking = self._call.reader.thinking
        events = self._note(self._call.reader.feed(chunk), thinking)
        self._flowing = None
        if not self._watched:
            if events == [AnswerDelta(chunk.text)]:
                self._flowing = "text"
            elif events == [ReasoningDelta(chunk.reasoning)]:
                self._flowing = "reasoning"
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
        return _without_joiner(events, self._call.joiner) if self._call.joiner else events
