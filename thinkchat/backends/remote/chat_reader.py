"""Reading a chat reply, whose reasoning may come in a field, in tags, or half in tags."""

from dataclasses import replace

from thinkchat.backends.events import Answer, Called, Closed, Reasoning, Rethought, TextEvent
from thinkchat.backends.reading import Reading
from thinkchat.backends.remote.chat_calls import CallPieces
from thinkchat.backends.remote.chunks import Chunk
from thinkchat.backends.remote.continuations import Continuation
from thinkchat.backends.remote.echo import Echo
from thinkchat.prefill import Prefill
from thinkchat.prompt.dialect import THINK_TAGS, Dialect
from thinkchat.reply import SentPrompt

_QUOTES = ("`", '"', "'")


class ChatReader:
    """`sent` is how the prefill travelled; None if there is none."""

    overrun = False

    def __init__(
        self,
        prompt: SentPrompt,
        dialect: Dialect | None,
        prefill: Prefill,
        sent: Continuation | None,
        markers: tuple[str, str] | None = None,
    ) -> None:
        self._prompt, self._prefill, self._sent = prompt, prefill, sent
        # Whether the server's prompt opened the block shows only in what follows.
        self._dialect = replace(dialect if dialect and dialect.open else THINK_TAGS, opened="")
        self._as_text = bool(sent and sent.as_text)
        echoed = prefill if sent and sent.may_echo else Prefill()
        self._thought_echo, self._answer_echo = Echo(echoed.reasoning), Echo(echoed.answer)
        self._reading: Reading | None = None
        self._held = ""
        self._closed = prefill.closed
        self._field_used = False
        self._misfiled = False  # Text labelled as reasoning has been passed on as the answer.
        self._rethought = False
        self._doubt: list[str] | None = None  # The answer so far, while it may yet be reasoning.
        self._events: list[TextEvent] = []
        self._calls = CallPieces()

    @property
    def thinking(self) -> bool:
        return not self._closed

    @property
    def applied(self) -> bool | None:
        if not self._sent:
            return None
        if self._rethought:
            return False
        echoed = self._thought_echo.seen or (self._answer_echo.seen and not self._prefill.reasoning)
        return True if self._sent.certain or echoed else None

    def feed(self, chunk: Chunk) -> list[TextEvent]:
        if chunk.reasoning:
            self._field(chunk.reasoning)
        if chunk.text:
            self._content(chunk.text)
        for piece in chunk.calls or ():
            self._close()
            self._calls.add(piece)
        events, self._events = self._events, []
        return events

    def finish(self, complete: bool) -> list[TextEvent]:
        if (self._held if self._prefill.answer else self._held.strip()) and not self._reading:
            self._content("", final=True)
        if self._reading:
            self._take(self._reading.finish())
        if self._doubt is not None and self._held:
            self._answer(self._held)
        if complete:  # Otherwise what is held is most likely an echo that was cut short.
            self._emit_reasoning(self._thought_echo.release())
            self._emit_answer(self._answer_echo.release())
            self._events += map(Called, self._calls.whole())
        events, self._events = self._events, []
        return events

    def transcript(self) -> None:
        return None

    async def account(self, cached: int | None) -> SentPrompt:
        return self._prompt

    def _field(self, text: str) -> None:
        self._field_used = True
        if self._as_text and self._prefill.closed and not self._reading:
            # The server's parser is waiting for a closing marker that was in the prompt.
            self._misfiled = True
            self._answer(text)
        else:
            self._reasoning(text)

    def _content(self, text: str, final: bool = False) -> None:
        if not self._reading:
            self._held += text
            lead = self._held.lstrip()
            if self._dialect.open.startswith(lead) and not final:
                return
            text, self._held = self._held, ""
            self._reading = Reading(self._dialect, self._start(lead))
        self._take(self._reading.feed(text))

    def _start(self, lead: str) -> Prefill:
        """Where the model stands, judged by the first words of the content."""
        prefill = self._prefill
        if self._misfiled:  # So the model did think again.
            self._rethought = True
            self._events += [Rethought(), Closed()]
        if lead.startswith(self._dialect.open):
            return Prefill()
        if prefill.answer or (self._as_text and not self._field_used):
            return prefill
        if not self._field_used:
            self._doubt = []
        return Prefill(closed=True)

    def _take(self, events: list[TextEvent]) -> None:
        for event in events:
            match event:
                case Reasoning(text):
                    self._reasoning(text)
                case Answer(text) if self._doubt is not None:
                    self._doubtful_answer(text, self._doubt)
                case Answer(text):
                    self._answer(text)
                case Closed():
                    self._close()

    def _doubtful_answer(self, text: str, so_far: list[str]) -> None:
        """A closing marker in it would show that the server's prompt had opened a block."""
        close = self._dialect.close
        text, self._held = self._held + text, ""
        before, marker, after = text.partition(close)
        if not marker:
            keep = _partial_marker(text, "\n" + close) or _partial_marker(text, close)
            text, self._held = text[: len(text) - keep], text[len(text) - keep :]
            so_far.append(text)
            self._answer(text)
            return
        self._doubt = None
        said = "".join(so_far) + before
        if said.endswith(_QUOTES) or said.count("`") % 2 or self._dialect.open in said:
            self._answer(text)  # It is talking about the marker.
            return
        self._answer(before.removesuffix("\n"))
        self._rethought = self._prefill.closed
        self._events += [Rethought(), Closed()]
        assert self._reading
        after += "".join(each.text for each in self._reading.finish() if isinstance(each, Answer))
        self._reading = Reading(self._dialect, Prefill(closed=True))
        self._take(self._reading.feed(after))

    def _reasoning(self, text: str) -> None:
        self._emit_reasoning(self._thought_echo.strip(text))

    def _emit_reasoning(self, text: str) -> None:
        if self._prefill.closed and not self._rethought:
            if not text.strip():
                return
            self._rethought, self._closed = True, False
            text = "\n" + text.lstrip("\n") if self._prefill.reasoning else text
        if text:
            self._events.append(Reasoning(text))

    def _close(self) -> None:
        self._emit_reasoning(self._thought_echo.release())
        if not self._closed:
            self._closed = True
            self._events.append(Closed())

    def _answer(self, text: str) -> None:
        if text:
            self._close()
            self._emit_answer(self._answer_echo.strip(text))

    def _emit_answer(self, text: str) -> None:
        if text:
            self._events.append(Answer(text))


def _partial_marker(text: str, marker: str) -> int:
    """The length of the end of `text` that `marker` starts with."""
    start = text.rfind(marker[0], -len(marker))
    return len(text) - start if start >= 0 and marker.startswith(text[start:]) else 0
