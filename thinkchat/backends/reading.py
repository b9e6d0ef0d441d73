"""Turning what a model writes into events, for every backend."""

from collections import deque
from typing import Literal

from thinkchat.backends.events import (
    AnswerDelta,
    Called,
    Closed,
    Forming,
    Miscalled,
    ReasoningDelta,
    Rethought,
    TextEvent,
    Withheld,
)
from thinkchat.core.prefill import Prefill
from thinkchat.prompt.calls.bodies import UNCLEAR_END
from thinkchat.prompt.calls.reader import Attempt, CallReader, Found, Place
from thinkchat.prompt.dialect import Dialect
from thinkchat.prompt.parser import Parser, Piece
from thinkchat.prompt.quoting import Code

_SLICE = 1024  # Text is handed to and fro, so a long chunk would be copied again and again.
_MOST_REREAD = 100_000  # Past this, no call is looked for within a failed attempt at another.
_Verdict = Literal["calls", "text", "broken"]


class Reading:
    """The text that follows a prefill. `stop` and `unseen_prompt` are as for a Parser."""

    def __init__(
        self,
        dialect: Dialect,
        start: Prefill,
        stop: str = "",
        calls: CallReader | None = None,
        unseen_prompt: bool = False,
    ) -> None:
        forced = calls.forced if calls and (start.closed or not dialect.reasons) else ""
        begun = start.replace(answer=start.answer + forced) if forced else start
        self._parser = Parser(dialect, begun, stop, unseen_prompt, calls.leads if calls else None)
        self._calls = _Calls(calls, self._parser, start, stop, forced) if calls else None
        self._stop = stop
        self._chunks: list[str] = []

    @property
    def thinking(self) -> bool:
        return self._parser.thinking and not (self._calls and self._calls.ended_thought)

    @property
    def stopped(self) -> bool:
        """The text has ended the turn, whether or not the model goes on."""
        return self._calls.stopped if self._calls else self._parser.stopped

    @property
    def rethought(self) -> bool:
        return self._parser.rethought

    def feed(self, text: str) -> list[TextEvent]:
        if self.stopped:
            return []
        self._chunks.append(text)
        return self._calls.feed(text) if self._calls else _events(self._parser.feed(text))

    def finish(self, complete: bool = True) -> list[TextEvent]:
        """Give up the text that was held back. `complete`: the model itself ended the turn."""
        return self._calls.finish(complete) if self._calls else _events(self._parser.finish())

    @property
    def written(self) -> str:
        """As it came, less the marker that ended the turn, which the next prompt supplies."""
        text = "".join(self._chunks)
        unread = self._parser.unread + (self._calls.unread if self._calls else 0)
        if self.stopped and not self._parser.stopped:
            return text[: len(text) - unread]
        if not (self.stopped and self._stop):
            return text
        end = text.find(self._stop, len(text) - unread)
        return text if end < 0 else text[:end]


def _events(pieces: list[Piece]) -> list[TextEvent]:
    events: list[TextEvent] = []
    for kind, text in pieces:
        if kind in ("answer", "reasoning"):
            events.append(AnswerDelta(text) if kind == "answer" else ReasoningDelta(text))
        elif kind in ("closed", "rethought"):
            events.append(Closed() if kind == "closed" else Rethought())
    return events


class _Calls:
    """Passes the text between the parser and attempts at calls, so no marker leaves an argument."""

    def __init__(
        self, reader: CallReader, parser: Parser, start: Prefill, stop: str, forced: str
    ) -> None:
        self._reader, self._parser, self._stop = reader, parser, stop
        self._queue: deque[str] = deque()
        self._code = Code(start.open_text)
        self._out = _Output()
        self._held: _Held | None = None
        self._attempt: Attempt | None = None
        self._found_any = self._stopped = self._previewed = self.ended_thought = False
        self._reread = 0
        self._in_prompt = len(forced)  # So much of what is found next was written before.
        if forced:
            self._code = Code()
            self._attempt = reader.attempt(Place(at_start=True, forced=True), stop)
            self._queue.append(forced)

    @property
    def stopped(self) -> bool:
        return self._stopped or self._parser.stopped

    @property
    def unread(self) -> int:
        return sum(map(len, self._queue))

    def feed(self, text: str) -> list[TextEvent]:
        self._queue.extend(_slices(text))
        self._read()
        if self.stopped:
            return self.finish(True)
        events = self._out.take() + (self._preview() if self._reader.previews else [])
        return [*events, Withheld(text)] if text and (self._attempt or self._held) else events

    def finish(self, complete: bool) -> list[TextEvent]:
        self._read()
        while not self.stopped:
            if self._attempt:
                self._on_found(self._attempt, self._attempt.finish(complete))
            elif not self._on_pieces(self._parser.finish()):
                break
            self._read()
        if self._held:
            self._release(self._verdict(self._held, complete or self.stopped))
        return self._out.finish()

    def _preview(self) -> list[TextEvent]:
        """Nothing is shown of a call that may be part of the thought, or that follows a doubt."""
        attempt, parser = self._attempt, self._parser
        if not attempt or self._held or parser.thinking or parser.may_rethink:
            return []
        if call := attempt.preview():
            self._previewed = True
            return [Forming(call)]
        if attempt.broken and self._previewed:
            self._previewed = False
            return [Forming(None)]
        return []

    def _verdict(self, held: "_Held", complete: bool) -> _Verdict:
        """At the end of the turn."""
        self._code.add(" ")  # No more backticks will join the last.
        span_closes = not complete if self._code.closed is None else self._code.closed
        if (held.in_span and span_closes) or (held.in_thought and not complete):
            return "text"
        return "broken" if held.runs_on(self._reader.form.value_end, complete) else "calls"

    def _read(self) -> None:
        while self._queue and not self.stopped:
            text = self._queue.popleft()
            if self._attempt:
                self._on_found(self._attempt, self._attempt.feed(text))
            else:
                self._on_pieces(self._parser.feed(text))

    def _on_pieces(self, pieces: list[Piece]) -> bool:
        """Returns whether the parser has handed text back."""
        for event in _events(pieces):
            self._on_text(event)
        kind, text = pieces[-1] if pieces else ("", "")
        if kind not in ("start", "lead"):
            return False
        self._queue.extendleft(reversed(_slices(text)))
        if self._code.quotes():
            self._parser.overlook(1)
        else:
            code = self._code
            place = Place(kind == "start", code.mentions(), code.in_span, self._parser.thinking)
            self._attempt, self._found_any = self._reader.attempt(place, self._stop), False
        return True

    def _on_found(self, attempt: Attempt, stretches: list[Found]) -> None:
        for found in stretches:
            self._found_any = True
            self._in_prompt -= len(found.text)
            if found.call and self._in_prompt >= 0:
                continue
            if found.call:
                self._on_call()
            if self._held:
                self._held.items.append(found)
            else:
                self._out.add(found)
        if attempt.rest is None:
            return
        self._attempt, self._stopped, self._in_prompt = None, attempt.stopped, 0
        self._queue.extendleft(reversed(_slices(attempt.rest)))
        if attempt.looked or not self._found_any:
            self._reread += attempt.looked
            self._parser.overlook(max(1, attempt.looked) if self._reread > _MOST_REREAD else 1)

    def _on_call(self) -> None:
        """Hold it back if what follows can still show that it is none, or that it is not whole."""
        held, parser = self._held, self._parser
        if held and self._reader.single and not (held.in_span or held.in_thought):
            self._release("calls")
        elif not held:
            in_span = self._code.watch()
            if in_span or parser.thinking or parser.may_rethink or self._reader.form.value_end:
                self._held = _Held(parser.thinking, in_span)
        self._code.skip()

    def _on_text(self, event: TextEvent) -> None:
        held = self._held
        if isinstance(event, AnswerDelta | ReasoningDelta):
            self._code.add(event.text)
        else:
            self._code = self._code.after_thought()
        if not held:
            self._out.add(event)
            return
        held.items.append(event)
        has_words = isinstance(event, AnswerDelta | ReasoningDelta) and event.text.strip()
        if (
            isinstance(event, Closed | Rethought)
            or (held.in_thought and has_words)
            or (held.in_span and self._code.closed)
        ):
            self._release("text")

    def _release(self, verdict: _Verdict) -> None:
        held, self._held = self._held, None
        assert held
        if verdict == "broken":
            texts = (item.text for item in held.items if isinstance(item, Found | AnswerDelta))
            self._out.add(Found("".join(texts), problem=UNCLEAR_END))
            return
        if verdict == "calls" and held.in_thought:
            self.ended_thought = True
            self._out.add(Closed())
        for item in held.items:
            if verdict == "text" and isinstance(item, Found):
                self._out.add(
                    ReasoningDelta(item.text) if held.in_thought else AnswerDelta(item.text)
                )
            elif not (verdict == "calls" and isinstance(item, ReasoningDelta)):
                self._out.add(item)


class _Held:
    """Calls that are still in doubt, and all that has followed them."""

    def __init__(self, in_thought: bool, in_span: bool) -> None:
        self.in_thought, self.in_span = in_thought, in_span
        self.items: list[Found | TextEvent] = []

    def runs_on(self, value_end: str, complete: bool) -> bool:
        """Whether what follows the calls reads as the rest of a value that quoted their end."""
        text = "".join(item.text for item in self.items if isinstance(item, AnswerDelta))
        scraps = any(isinstance(item, Found) and item.is_scrap for item in self.items)
        return bool(value_end) and (value_end in text or (scraps and complete))


class _Output:
    """Holds the answer's whitespace back until it is known to lead to text, and not to a call."""

    def __init__(self) -> None:
        self._events: list[TextEvent] = []
        self._space: list[str] = []
        self._has_text = self._after_call = False

    def add(self, item: Found | TextEvent) -> None:
        if isinstance(item, AnswerDelta):
            self._add_text(item.text)
        elif not isinstance(item, Found):
            if isinstance(item, Rethought):
                self._flush()
            self._events.append(item)
        elif item.problem:
            self._events.append(Miscalled("".join(self._space) + item.text, item.problem))
            self._space = []
        elif item.call:
            self._events.append(Called(item.call))
            self._after_call = True

    def take(self) -> list[TextEvent]:
        events, self._events = self._events, []
        return events

    def finish(self) -> list[TextEvent]:
        self._flush()
        return self.take()

    def _add_text(self, text: str) -> None:
        if words := text.rstrip():
            said = "".join(self._space) + words
            is_first = self._after_call and not self._has_text
            self._events.append(AnswerDelta(said.lstrip() if is_first else said))
            self._space, self._has_text, self._after_call = [], True, False
        self._space.append(text[len(words) :])

    def _flush(self) -> None:
        if (space := "".join(self._space)) and not self._after_call:
            self._events.append(AnswerDelta(space))
        self._space = []


def _slices(text: str) -> list[str]:
    return [text[start : start + _SLICE] for start in range(0, len(text), _SLICE)]
