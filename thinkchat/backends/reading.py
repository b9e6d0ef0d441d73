"""Turning what a model writes into events, for every backend."""

from thinkchat.backends.events import Answer, Called, Closed, Reasoning, Rethought, TextEvent
from thinkchat.messages import ToolCall
from thinkchat.prefill import Prefill
from thinkchat.prompt.calls.reader import CallReader
from thinkchat.prompt.dialect import Dialect
from thinkchat.prompt.parser import Parser, Piece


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
        if calls and calls.forced and (start.closed or not dialect.reasons):
            calls.feed(calls.forced)
            start = start.replace(answer=start.answer + calls.forced)
        self._parser = Parser(dialect, start, stop, unseen_prompt, calls.lead if calls else "")
        self._calls, self._stop = calls, stop
        self._chunks: list[str] = []

    @property
    def thinking(self) -> bool:
        return self._parser.thinking

    @property
    def stopped(self) -> bool:
        """The text has ended the turn, whether or not the model goes on."""
        return self._parser.stopped or bool(self._calls and self._calls.last_markup)

    @property
    def rethought(self) -> bool:
        return self._parser.rethought

    def feed(self, text: str) -> list[TextEvent]:
        if self.stopped:
            return []
        self._chunks.append(text)
        return self._events(self._parser.feed(text))

    def finish(self) -> list[TextEvent]:
        """Give up the text that was held back."""
        events = self._events(self._parser.finish())
        return events + _answered(self._calls.finish()) if self._calls else events

    def _events(self, pieces: list[Piece]) -> list[TextEvent]:
        events: list[TextEvent] = []
        for kind, text in pieces:
            if kind == "answer":
                events += _answered(self._calls.feed(text) if self._calls else [text])
            elif kind == "rethought":
                events.append(Rethought())
            else:
                events.append(Closed() if kind == "closed" else Reasoning(text))
        return events

    @property
    def written(self) -> str:
        """As it came, less the marker that ended the turn, which the next prompt supplies."""
        text = "".join(self._chunks)
        if self._calls and (markup := self._calls.last_markup):
            # A forced call began in the prompt.
            markup = markup if markup in text else markup.removeprefix(self._calls.forced)
            return text[: text.find(markup) + len(markup) - len(self._calls.stop)]
        if not (self.stopped and self._stop):
            return text
        end = text.find(self._stop, len(text) - self._parser.unread)
        return text if end < 0 else text[:end]


def _answered(found: list[str | ToolCall]) -> list[TextEvent]:
    return [Answer(each) if isinstance(each, str) else Called(each) for each in found]
