"""Adding a generation's events up to a reply, and telling where its parts start and end."""

import time
from collections import deque
from collections.abc import Iterable

from thinkchat.backends import events as backend
from thinkchat.backends.protocol import Capabilities
from thinkchat.core.logprobs import Logprobs, Side, Token, TokenSpan, unpacked
from thinkchat.core.messages import Message, Part, Reasoning, Text, ToolCall
from thinkchat.core.node import Node
from thinkchat.core.reply import Firing, Reply, SentPrompt, Timing, Usage
from thinkchat.core.request import Request
from thinkchat.generate.events import (
    Ended,
    Event,
    Looping,
    Opened,
    PartDelta,
    PartEnded,
    PartEvent,
    PartStarted,
    Probed,
    Spliced,
    Suspended,
)
from thinkchat.prompt.template import fingerprint
from thinkchat.support.text import GrowingText, utf8_decoder, well_formed


class _Placer:
    """Finds where each token stands in the reply.

    Tokens come before their text, which may be held back a while, or dropped as a marker.
    """

    def __init__(self, logprobs: Logprobs) -> None:
        self.logprobs = logprobs
        self.restart()

    def restart(self) -> None:
        """A new pass begins."""
        self.waiting: deque[tuple[str, int, int]] = deque()  # Characters, first token, count.
        self._decoder, self._first = utf8_decoder(), len(self.logprobs.tokens)
        self._side: Side | None = None
        self._placed = 0  # Characters of the first that waits.

    def add(self, tokens: Iterable[Token]) -> None:
        for token in tokens:
            self.logprobs.tokens.append(token)
            if characters := self._decoder.decode(token.raw):
                after = len(self.logprobs.tokens)
                self.waiting.append((characters, self._first, after - self._first))
                self._first = after

    def place(self, side: Side, offset: int, text: str) -> None:
        """`text` has been added to that side of the reply, at `offset`."""
        pending = "".join(characters for characters, _, _ in self.waiting)
        starts = not self._side and text.startswith(self.waiting[0][0])
        goes_on = (starts or side == self._side) and pending.startswith(text, self._placed)
        # After a marker the last match is the right one: the marker may hold the same letters.
        at = self._placed if goes_on else pending.rfind(text, self._placed)
        if at < 0:
            return
        self._side, start, end = side, -at, len(text)  # Counted from the start of `text`.
        while self.waiting and start < end:
            characters, first, count = self.waiting[0]
            stop = start + len(characters)
            if stop > 0 and not self._placed:
                span = TokenSpan(side, max(0, offset + start), offset + stop, first, count)
                self.logprobs.spans.append(span)
            if stop > end:
                self._placed = end - start
                return
            self.waiting.popleft()
            start, self._placed = stop, 0


class PartStream:
    """Settles what is reasoning and what is the answer, and tells it as parts that start and end.

    Text that may still turn out to be reasoning is held back where that is likely. With `patient`,
    it is also held back for a model that can think unannounced, although it mostly just answers.
    """

    def __init__(self, start: Message, prefilled: bool) -> None:
        self.patient = False
        self.held: list[str] | None = None  # None while there is no doubt.
        self._prefilled = prefilled
        self._begun = False  # Until then the prefill is held back, in case it is refused.
        self._events: list[PartEvent] = []
        self._side: Side | None = None  # Of the part that has yet to end.
        for part in start.parts:
            self._start(part)

    def add(self, event: Event) -> list[PartEvent]:
        """What can be told now."""
        match event:
            case backend.AnswerDelta(text):
                self._begun = True
                if self.held is None:
                    self._write("answer", text)
                else:
                    self.held.append(text)
            case backend.ReasoningDelta(text):
                self._begun = True
                self._settle("answer")
                self._write("reasoning", text)
            case Spliced(text, cause):
                self._begun |= cause == "turn"
                self._write("reasoning", text)
                self._write("answer", event.answer)
            case backend.Called(call):
                self._begun = True
                self._settle("answer")
                self._start(call)
            case backend.Forming(call) if call:
                self._begun = True
                self._settle("answer")
            case backend.Closed(guessed=True):
                self.held = self.held or []
            case Opened(capabilities) if self.patient and not self._prefilled:
                self.held = [] if capabilities.may_think_unannounced else None
            case backend.Rethought():
                if self._side == "answer":
                    self._end(was_reasoning=True)
                self._settle("reasoning")
            case Ended(_, error):
                self._begun |= not error
                self._settle("answer")
                self._end()
        if not self._begun:
            return []
        events, self._events = self._events, []
        return events

    def _settle(self, side: Side) -> None:
        held, self.held = self.held, None
        self._write(side, "".join(held or ()))

    def _write(self, side: Side, text: str) -> None:
        if text:
            if side != self._side:
                self._start(Text() if side == "answer" else Reasoning())
            self._events.append(PartDelta(side, text))

    def _start(self, part: Part) -> None:
        self._end()
        self._events.append(PartStarted(part))
        if isinstance(part, Text | Reasoning):
            self._side = "answer" if isinstance(part, Text) else "reasoning"
        else:
            self._events.append(PartEnded())

    def _end(self, was_reasoning: bool = False) -> None:
        if self._side:
            self._side = None
            self._events.append(PartEnded(was_reasoning))


class ReplyBuilder:
    """A reply so far, which can be read after any event. `facts` is what is known beforehand.

    Its parts are in order. Between two calls there is at most one thought, and then one text.
    """

    def __init__(self, request: Request, facts: Reply) -> None:
        prefill = request.prefill
        start = request.resumes or Message.assistant(
            Text.by("user", prefill.answer), Reasoning.by("user", prefill.reasoning)
        )
        self.stream = PartStream(start, bool(prefill))
        self.closed = prefill.closed
        self.usage = Usage()
        self.context_used: int | None = None
        self.capabilities: Capabilities | None = None
        self.prompt: SentPrompt | None = None
        self.progress: backend.Progress | None = None  # While the prompt is being read.
        self.waiting = self.paused = self.done = False
        self.stop_string: str | None = None
        self.shared = False  # Another reply used the device at the same time.
        end = facts.reasoning_end or ("prefill" if prefill.closed and not request.resumes else None)
        self._facts = facts.replace(settings=request.settings, reasoning_end=end)
        after_calls = start.parts.index(start.calls[-1]) + 1 if start.calls else 0
        self._whole: tuple[Part, ...] = start.parts[:after_calls]  # Up to the last call.
        rest = start.replace(parts=start.parts[after_calls:])
        self._thought, self._answer, self._transcript = rest.thought, rest.body, start.transcript
        self._new_thought, self._new_answer = GrowingText(), GrowingText()
        self._began = self._first_token = self._last_token = self._ended = 0.0
        self._paused_at = self._saved_s = 0.0
        self._speeds: list[float | None] = []
        carried = unpacked(facts.logprobs)
        self.logprobs = Logprobs(carried.tokens[:], carried.spans[:])
        self._placer = _Placer(self.logprobs)
        self._probed, self._probed_exactly = 0, True

    @property
    def message(self) -> Message:
        thought = self._thought + Reasoning.by("model", str(self._new_thought))
        answer = self._answer + Text.by("model", str(self._new_answer))
        parts = *self._whole, *(part for part in (thought, answer) if part.text)
        return Message("assistant", parts, self._facts.transcript or self._transcript)

    @property
    def calls(self) -> list[ToolCall]:
        return [part for part in self._whole if isinstance(part, ToolCall)]

    @property
    def reply(self) -> Reply:
        return self._facts.replace(
            closed=self.closed,
            usage=self.usage.with_probed(self._probed, self._probed_exactly),
            context_used=self.context_used,
            timing=self._timing(),
        )

    @property
    def node(self) -> Node:
        return Node.of(self.message, self.reply)

    @property
    def can_splice(self) -> bool:
        """Whether a line can still be added to the reasoning."""
        return bool(not self.closed and self.capabilities and not self.capabilities.no_prefill)

    @property
    def fired(self) -> tuple[Firing, ...]:
        return self._facts.fired

    @property
    def thought_tokens(self) -> int:
        """With those of a thought that it goes on from."""
        return (self.usage.reasoning or 0) + self.usage.carried

    def note(self, **facts: object) -> None:
        self._facts = self._facts.replace(**facts)

    def add(self, event: Event) -> list[PartEvent]:
        """Returns what the event does to the parts, as far as that is settled."""
        self.waiting = isinstance(event, backend.Waiting)
        match event:
            case backend.Counted(usage):
                self.usage, self.context_used = usage, event.context_used
                if usage.generated and not self._first_token:
                    self._tick()
            case backend.AnswerDelta(text):
                if self._placer.waiting:
                    self._placer.place("answer", len(self.message.content), text)
                self._new_answer.add(text)
                self._close()
                self._tick()
            case backend.ReasoningDelta(text):
                if self._placer.waiting:
                    self._placer.place("reasoning", len(self.message.reasoning), text)
                self._new_thought.add(text)
                if self.closed:
                    self.closed = False
                    self.note(reasoning_end=None)
                self._tick()
            case backend.Sampled(tokens):
                self._placer.add(tokens)
            case backend.Transcribed(transcript):
                self.note(transcript=transcript)
            case backend.Called(call):
                self._close()
                self._whole = *self.message.parts, call
                self._thought, self._answer = Reasoning(), Text()
                self._new_thought, self._new_answer = GrowingText(), GrowingText()
                self._tick()
            case backend.Closed():
                self._close()
            case backend.Rethought():
                self._new_thought.add(str(self._new_answer))
                self._new_answer, self.closed = GrowingText(), False
                spans = self.logprobs.spans
                spans[:] = [span for span in spans if span.side != "answer"]
            case backend.Progress(done, total):
                self.progress = event if done < total else None
            case backend.Notice(text) if text not in self._facts.notices:
                self.note(notices=(*self._facts.notices, text))
            case backend.Prompted(prompt, route):
                self.prompt = prompt
                self.note(route=route, fingerprint=fingerprint(prompt.text))
            case backend.Finished():
                self._finish_pass(event)
            case Opened(capabilities):
                self._open(capabilities)
            case Spliced():
                self._splice(event)
            case Probed(probe, tokens, exact):
                self._probed, self._probed_exactly = self._probed + tokens, exact
                self.note(probes=(*self._facts.probes, *filter(None, [probe])))
            case Suspended(now):
                self._suspend(now)
            case Looping(now):
                self.note(looping=now)
            case Ended(finish, error):
                self.done, self.paused, self.progress = True, False, None
                self._ended = self._ended or time.perf_counter()
                self.note(finish=finish, error=error and well_formed(str(error)))
                self.note(logprobs=self.logprobs.packed())
        return self.stream.add(event)

    def _open(self, capabilities: Capabilities) -> None:
        self.capabilities, self._began = capabilities, time.perf_counter()
        self.note(model=capabilities.model, route=capabilities.route, context=capabilities.context)
        if capabilities.dialect and not capabilities.dialect.reasons:
            self.closed = True
            self.note(reasoning_end=None)

    def _close(self) -> None:
        if not self.closed:
            self.closed = True
            if self._thought.text or str(self._new_thought):
                self.note(reasoning_end="model")

    def _splice(self, spliced: Spliced) -> None:
        self._thought += Reasoning.by("model", str(self._new_thought))
        self._new_thought = GrowingText()
        if spliced.fired:
            place = {"offset": len(self.message.reasoning), "length": len(spliced.text)}
            self.note(fired=(*self.fired, spliced.fired.replace(at=self.thought_tokens, **place)))
        self._thought += Reasoning.by(spliced.author, spliced.text)
        self._answer += Text.by(spliced.author, spliced.answer)
        if spliced.cause:
            self.closed = True
            self.note(reasoning_end=spliced.cause)
        if spliced.cause == "loop":
            self.note(looping=True)

    def _suspend(self, now: bool) -> None:
        """The time of a pause is no part of the reply's."""
        self.paused = now
        if now:
            self._paused_at = self._ended = time.perf_counter()
            return
        lost = time.perf_counter() - self._paused_at
        self._began, self._ended = self._began + lost, 0.0
        if self._first_token:
            self._first_token, self._last_token = self._first_token + lost, self._last_token + lost

    def _finish_pass(self, finished: backend.Finished) -> None:
        self._ended = time.perf_counter()
        self._speeds.append(finished.tokens_per_s)
        self._saved_s += finished.saved_s
        self.shared |= finished.shared
        self.stop_string = finished.stop_string
        self._placer.restart()
        self.note(transcript=finished.transcript, applied=finished.applied)

    def _tick(self) -> None:
        self._last_token, self._ended = time.perf_counter(), 0.0
        self._first_token, self.progress = self._first_token or self._last_token, None

    def _timing(self) -> Timing:
        if not self._began:
            return Timing()
        # The backend's own figure is the better one, but it covers only one pass.
        speed = self._speeds[0] if self.done and len(self._speeds) == 1 else None
        seconds, generated = self._last_token - self._first_token, self.usage.generated or 0
        if speed is None and seconds > 0 and generated > 1:
            speed = (generated - 1) / seconds
        first = self._first_token - self._began if self._first_token else None
        wall_s = (self._ended or time.perf_counter()) - self._began
        gained = speed and self.usage.drafted and self._saved_s
        gain = max(0, 1 + self._saved_s * speed / (generated - 1)) if speed and gained else None
        return Timing(first, wall_s, speed, self.shared, gain)
