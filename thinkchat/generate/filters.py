"""The policies that hold an answer and its tool calls to the request, by editing the events."""

import asyncio
import json
from collections.abc import Iterator
from typing import Any

from thinkchat.backends import events
from thinkchat.backends.protocol import Backend
from thinkchat.core.request import Request, Tools
from thinkchat.generate.events import Event
from thinkchat.generate.reply_builder import ReplyBuilder
from thinkchat.generate.verdicts import Command, Policy, Restart, Stop, Verdict
from thinkchat.support.errors import ThinkchatError, Unsupported
from thinkchat.support.text import held_back, one_line

BAN = -100.0  # As a logit bias, in OpenAI's API.
LONGEST_PREAMBLE = 400  # Characters that an agent says before its call.
_Calling = events.Forming | events.Called | events.Miscalled
_Answering = events.AnswerDelta | _Calling
_AnsweringOrFinished = _Answering | events.Finished
_LONGEST_STRAY = 4  # Characters.
_NOT_JSON = "The answer is not valid JSON, which only the embedded engine can enforce."


class Filter(Policy):
    """A policy that sees each of the backend's events first, and says what passes in its place."""

    _verdict: Command | None = None  # Set while passing an event, and given once.

    def passing(self, event: events.Event) -> list[events.Event]:
        raise NotImplementedError

    def watch(self, event: Event, reply: ReplyBuilder) -> Verdict:
        verdict, self._verdict = self._verdict, None
        return verdict

    def leftover(self) -> list[events.Event]:
        """What it still holds back when the last pass is over."""
        return []


class BindAnswer(Filter):
    """Gives the answer a new pass, since a schema or a forced call binds from a pass's start."""

    _reasoning = False

    def passing(self, event: events.Event) -> list[events.Event]:
        if self._reasoning and isinstance(event, events.Closed | _Answering):
            self._verdict = Restart()
            return [events.Closed()]
        return [event]

    def watch(self, event: Event, reply: ReplyBuilder) -> Verdict:
        if isinstance(event, events.Prompted):
            # On a chat route the server forces the call itself.
            self._reasoning = not reply.closed and event.prompt.exact
        return super().watch(event, reply)


class HoldToSchema(BindAnswer):
    """Holds the answer to a schema, also where a pass cannot be bound from its start.

    A bound model could call no tool, and a server would bind the reasoning too. So that pass is
    free, and its answer is held back: if it strays from the schema, a bound pass writes it again.
    Text beside a call is left out. What a server claims to have enforced is checked.
    """

    def __init__(self, request: Request, schema: dict[str, Any]) -> None:
        self._schema, self._may_call = schema, request.may_call
        limit = request.settings.sampling.max_tokens or LONGEST_PREAMBLE
        self._patience = min(limit, LONGEST_PREAMBLE) if request.may_call else 0
        self._free = self._checked = self._strayed = self._called = False
        self._reply: ReplyBuilder | None = None
        self._held, self._stopped = "", False

    async def prepare(self, backend: Backend, request: Request) -> None:
        from thinkchat.prompt.calls.grammar import answer_matcher

        capabilities = await backend.open()
        self._checked = not capabilities.enforces_schemas
        if self._checked and request.prefill.answer:
            raise Unsupported("A server cannot hold a prefilled answer to a JSON schema.")
        self._free = capabilities.takes_schemas if self._checked else self._may_call
        self._free &= not request.prefill.answer
        if self._free or self._checked:
            self._blank = await asyncio.to_thread(answer_matcher, self._schema)

    def shape(self, request: Request) -> Request:
        answering = self._reply and self._reply.closed
        self._free &= not self._strayed and (self._may_call or not answering)
        if self._free:
            self._matcher, self._held = self._blank.deep_copy(), ""
            self._called = bool(self._reply and self._reply.calls)
            return request.replace(schema=None)
        if request.tools and self._strayed:
            return request.replace(tools=request.tools.replace(forbidden=True))
        return request

    def passing(self, event: events.Event) -> list[events.Event]:
        if isinstance(event, events.Finished):
            self._stopped = event.reason == "stop"
        if not self._free:
            return super().passing(event)
        if self._strayed:
            return [] if isinstance(event, _Answering) else [event]
        self._called |= isinstance(event, _Calling)
        if isinstance(event, events.AnswerDelta):
            return [] if self._called else self._hold(event.text)
        if isinstance(event, events.Rethought):
            held, self._held, self._matcher = self._held, "", self._blank.deep_copy()
            return [events.AnswerDelta(held), event]
        if not isinstance(event, events.Finished) or self._called or event.reason == "cancelled":
            return [event]
        on_course = self._held and not self._matcher.is_error()
        if on_course and (self._matcher.is_accepting() or not self._stopped):
            return [events.AnswerDelta(self._held.rstrip()), event]
        answered = self._held or (self._reply and self._reply.closed)
        return [*self._stray(), event] if self._stopped and answered else [event]

    def _hold(self, text: str) -> list[events.Event]:
        checked = len(self._held.rstrip())
        self._held = (self._held + text).lstrip()
        self._matcher.consume_tokens(list(self._held.rstrip()[checked:].encode()))
        return (
            self._stray() if self._matcher.is_error() and len(self._held) > self._patience else []
        )

    def _stray(self) -> list[events.Event]:
        self._strayed, self._verdict = True, Restart()
        return [events.Closed()]

    def watch(self, event: Event, reply: ReplyBuilder) -> Verdict:
        self._reply = reply
        return super().watch(event, reply)

    async def finish(self) -> None:
        from thinkchat.prompt.calls.grammar import answers_schema

        reply = self._reply
        if self._free or not (self._checked and self._stopped and reply and not reply.calls):
            return
        if not await asyncio.to_thread(answers_schema, reply.message.content, self._schema):
            raise ThinkchatError("The server did not hold its answer to the JSON schema.")


class RetryStrayEnding(Filter):
    """Asks again for an answer that is at most a stray sign, straight after the closing marker.

    SmolLM3 sometimes closes a formula there, and ends its turn. The next pass has the template's
    own gap after the marker, which is where a model has learnt to answer.
    """

    def __init__(self) -> None:
        self._closing = self._held = ""
        self._has_thought = self._done = False

    async def prepare(self, backend: Backend, request: Request) -> None:
        dialect = (await backend.open()).dialect
        self._closing = dialect.closing.lstrip() if dialect and not dialect.header_end else ""
        self._done = not self._closing

    def passing(self, event: events.Event) -> list[events.Event]:
        if self._done:
            return [event]
        if isinstance(event, events.ReasoningDelta):
            self._has_thought = True
        elif isinstance(event, events.AnswerDelta) and self._has_thought:
            text = self._held + event.text
            if len(text) <= _LONGEST_STRAY and not any(map(str.isalnum, text)):
                self._held = text
                return []
        if not isinstance(event, _AnsweringOrFinished):
            return [event]
        if isinstance(event, events.Finished) and event.reason == "stop" and event.transcript:
            written = event.transcript.text
            if self._closing.strip() in written and self._closing not in written:
                self._done, self._verdict = True, Restart()
                return [event]
        held, self._held = self._held, ""
        self._done = not isinstance(event, events.Finished)
        self._has_thought = False
        return [events.AnswerDelta(held), event] if held else [event]

    def watch(self, event: Event, reply: ReplyBuilder) -> Verdict:
        verdict = super().watch(event, reply)
        return verdict if reply.closed else None


class _Cut(Filter):
    """Ends an answer early. Its transcript then holds more than was passed on, and is dropped.

    That of a chat route stays, since it holds only what the server wants back.
    """

    _cut = _renders_prompt = False
    _stop_string: str | None = None

    def passing(self, event: events.Event) -> list[events.Event]:
        if isinstance(event, events.Prompted):
            self._renders_prompt = event.prompt.exact
        if not self._cut:
            return self._before_cut(event)
        if isinstance(event, events.Finished):
            transcript = None if self._renders_prompt else event.transcript
            stop = self._stop_string or event.stop_string
            return [event.replace(reason="stop", transcript=transcript, stop_string=stop)]
        return [] if isinstance(event, _Answering) else [event]

    def _before_cut(self, event: events.Event) -> list[events.Event]:
        raise NotImplementedError

    def watch(self, event: Event, reply: ReplyBuilder) -> Verdict:
        return Stop() if self._cut else super().watch(event, reply)


class StopStrings(_Cut):
    """Ends the answer before the first of these strings."""

    def __init__(self, stops: tuple[str, ...]) -> None:
        self._stops = stops
        self._held = ""

    def _before_cut(self, event: events.Event) -> list[events.Event]:
        if isinstance(event, events.AnswerDelta):
            text = self._held + event.text
            hits = [(text.find(stop) + len(stop), stop) for stop in self._stops if stop in text]
            self._cut, self._stop_string = bool(hits), min(hits)[1] if hits else None
            end = text.find(min(hits)[1]) if hits else len(text) - held_back(text, self._stops)
            self._held = text[end:]
            return [events.AnswerDelta(text[:end])] if end else []
        ends_text = events.Forming | events.Called | events.Rethought | events.Finished
        if self._held and isinstance(event, ends_text):
            held, self._held = self._held, ""
            return [events.AnswerDelta(held), event]
        return [event]


class OneCall(_Cut):
    """Ends the reply before its second call."""

    _calls = 0

    def _before_cut(self, event: events.Event) -> list[events.Event]:
        self._calls += isinstance(event, events.Called)
        self._cut = self._calls > 1
        return [] if self._cut or (self._calls and isinstance(event, events.Forming)) else [event]


class NoCalls(_Cut):
    """Keeps the model from calling the tools, which stay in its prompt for the sake of the cache.

    The token that opens a call is banned. If the model gets round that, its text so far is the
    answer. If it has none, it answers again without the tools.
    """

    def __init__(self) -> None:
        self._bias: dict[int, float] = {}
        self._has_text = self._restarting = self._without_tools = False

    async def prepare(self, backend: Backend, request: Request) -> None:
        builder = (await backend.open()).builder
        opener = await asyncio.to_thread(builder.call_opener) if builder else ""
        token = await backend.token_to_bias(opener) if opener else None
        self._bias = {} if token is None else {token: BAN}

    def shape(self, request: Request) -> Request:
        if self._restarting:
            self._restarting, self._without_tools = False, True
        if self._without_tools:
            return request.replace(tools=None)
        return request.replace(logit_bias=request.logit_bias | self._bias)

    def _before_cut(self, event: events.Event) -> list[events.Event]:
        if self._restarting:
            return [] if isinstance(event, _Answering) else [event]
        if not isinstance(event, _Calling):
            self._has_text |= isinstance(event, events.AnswerDelta) and bool(event.text.strip())
            return [event]
        if self._has_text:
            self._cut = True
            return [events.Notice("A call was left out, as the request rules calls out.")]
        self._restarting, self._verdict = True, Restart()
        notice = "The model tried to call a tool, so it answered again without the tools."
        return [events.Closed(), events.Notice(notice)]


class OneJsonValue(_Cut):
    """Keeps the answer one JSON value: by a grammar, or else by cutting remarks after it."""

    def __init__(self, start: str) -> None:
        self._text, self._end = start, _json_end(start)

    async def prepare(self, backend: Backend, request: Request) -> None:
        if (await backend.open()).enforces_schemas:
            self.schema = {"type": ["object", "array"]}

    def _before_cut(self, event: events.Event) -> list[events.Event]:
        if isinstance(event, events.AnswerDelta):
            passed, self._text = len(self._text), self._text + event.text
            if not self._end and ("}" in event.text or "]" in event.text):
                self._end = _json_end(self._text)
            if self._end and self._text[self._end :].strip():
                self._cut = True
                rest = self._text[passed : self._end]
                return [events.AnswerDelta(rest)] if rest else []
        ended = isinstance(event, events.Finished) and event.reason == "stop"
        if ended and self._text and not self._end:
            return [events.Notice(_NOT_JSON), event]
        return [event]


def _json_end(text: str) -> int | None:
    try:
        return json.JSONDecoder().raw_decode(text, len(text) - len(text.lstrip()))[1]
    except (ValueError, RecursionError):
        return None


class CheckCalls(Filter):
    """Goes back to the start of a call that cannot be read, and lets the model write it again.

    The second try is not forced to be a call, since the first may never have been meant as one.
    The first try is held back, with all that follows it, in case the second brings no call.
    """

    def __init__(self, tools: Tools) -> None:
        self._tools = tools
        self._held: list[events.Event] = []
        self._delivered = False
        self._renders_prompt = False
        self._retrying = False  # The pass under way began at a broken call, and has made none.
        self._restarting = False
        self._shown_id: str | None = None  # Of a call that was begun. A second try keeps it.
        self._differs = False  # The transcript holds something other than what was passed on.

    def passing(self, event: events.Event) -> list[events.Event]:
        first_try_held = bool(self._held) and not self._retrying
        if isinstance(event, events.Prompted):
            self._renders_prompt = event.prompt.exact
        elif isinstance(event, events.Finished):
            return [self._finished(event, first_try_held)]
        elif isinstance(event, events.Forming):
            return [] if first_try_held else self._shown(event)
        elif isinstance(event, _Answering) and first_try_held:
            self._held.append(event)
            if not self._restarting:
                self._verdict, self._restarting = Restart(), True
            return []
        elif isinstance(event, events.Miscalled):
            return self._broken(event)
        elif isinstance(event, events.Called):
            self._held, self._retrying = [], False
            return self._released(event)
        return [event]

    def _shown(self, event: events.Forming) -> list[events.Event]:
        if not (call := event.call):
            return [event]
        if call.name not in self._tools.choices:
            return []
        self._shown_id = self._shown_id or call.id
        return [events.Forming(call.replace(id=self._shown_id))]

    def _finished(self, event: events.Finished, first_try_held: bool) -> events.Finished:
        if first_try_held and (event.reason == "stop" or self._restarting):
            self._verdict, self._retrying, self._restarting = Restart(), True, False
        elif self._renders_prompt and (self._differs or (self._held and self._retrying)):
            return event.replace(transcript=None)
        return event

    def _broken(self, event: events.Miscalled) -> list[events.Event]:
        # A server that renders the prompt cannot be given the earlier calls of this reply.
        if self._retrying or (self._delivered and not self._renders_prompt):
            self._held = []
            return self._released(event)
        self._held = [event]
        return []

    def _released(self, event: events.Event) -> list[events.Event]:
        if isinstance(event, events.Miscalled):
            notice = f"A tool call could not be read, and is given as text: {event.problem}."
            return [events.AnswerDelta(event.text), events.Notice(notice)]
        if not isinstance(event, events.Called):
            return [event]
        tools, call = self._tools, event.call
        name = one_line(call.name, 80)
        if (tools.named or tools.allowed) and call.name not in tools.choices:
            self._differs = True
            return [events.Notice(f"A call to {name} was left out, as tool_choice rules it out.")]
        event = events.Called(call.replace(id=self._shown_id or call.id))
        self._delivered, self._shown_id = True, None
        if call.name not in tools.names:
            return [event, events.Notice(f"The model called {name}, which was not offered.")]
        return [event]

    def leftover(self) -> list[events.Event]:
        held, self._held = self._held, []
        return [released for event in held for released in self._released(event)]


def filters_for(request: Request) -> Iterator[Filter]:
    """Those that the request itself needs, whatever the preset."""
    if request.tools and request.tools.forbidden:
        yield NoCalls()
    if request.schema is not None:
        yield HoldToSchema(request, request.schema)
    elif request.binds_answer:
        yield BindAnswer()
    elif not request.prefill.closed:
        yield RetryStrayEnding()
    if request.tools and request.may_call:
        yield CheckCalls(request.tools)
    if request.stops:
        yield StopStrings(request.stops)
    if request.tools and not request.tools.parallel:
        yield OneCall()


def json_filters(request: Request) -> list[Filter]:
    """An answer that the user has started as something else is left alone."""
    start = request.prefill.answer
    return [BindAnswer(), OneJsonValue(start)] if start.lstrip()[:1] in ("", "{", "[") else []


def filtered(event: events.Event, filters: list[Filter]) -> list[events.Event]:
    passed = [event]
    for policy in filters:
        passed = [kept for given in passed for kept in policy.passing(given)]
    return passed
