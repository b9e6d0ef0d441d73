"""Running one turn for the command line, printing it as it comes."""

import asyncio
import signal
import sys
from collections.abc import Callable
from typing import TextIO

from thinkchat.backends import events
from thinkchat.chat.live import LiveReply
from thinkchat.chat.workspace import Workspace
from thinkchat.cli import console
from thinkchat.core.prefill import Prefill, Preset
from thinkchat.generate.events import Ended, Event, Opened, Spliced
from thinkchat.prompt.dialect import Dialect

_PRINT_EVERY_S = 0.03
_CLOSED_FOR_IT = "The model ended its turn inside the reasoning, so thinkchat closed it."
_WAS_REASONING = "The text so far was reasoning, which only its closing marker showed."


def on_interrupt(action: Callable[[], object]) -> None:
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, action)


class _Printer:
    """Gathers the text of the events, and writes it at each `flush`."""

    def __init__(self, prefill: Prefill, quiet: bool) -> None:
        self._prefill, self._quiet = prefill, quiet
        self._doubtful = False  # What comes as the answer may turn out to be reasoning.
        self._answered = False
        self._status = console.StatusLine()
        self._thought, self._answer = [prefill.reasoning], [prefill.answer]
        self._begun = False  # Until then the prefill is held back, in case it is refused.
        self._open_lines: set[TextIO] = set()
        self._said: set[str] = set()

    def hear(self, event: Event) -> None:
        match event:
            case events.AnswerDelta(text):
                self._answer.append(text)
                self._begun = True
            case events.ReasoningDelta(text):
                self._thought.append(text)
                self._begun, self._doubtful = True, False
            case events.Closed(guessed=True):
                self._doubtful = True
            case Spliced(text, cause):
                self._thought.append(text)
                if cause == "turn" and not self._quiet:
                    self._begun = True
                    self._note(_CLOSED_FOR_IT)
            case events.Rethought():
                self._rethink()
            case events.Progress(done, total) if not self._begun:
                self._status.show(f"Reading the prompt: {done}/{total}")
            case Opened(capabilities):
                self._doubtful = self._may_think_unannounced(capabilities.dialect)
                self._note(*capabilities.notices)
            case events.Notice(text):
                self._note(text)
            case Ended(_, error):
                self._begun, self._doubtful = self._begun or not error, False
                self.flush()
                self._status.show("")
                self._end_lines(sys.stderr, sys.stdout)

    def _may_think_unannounced(self, dialect: Dialect | None) -> bool:
        """Such a model mostly just answers. A terminal gets that at once; a script, when sure."""
        if self._prefill or sys.stdout.isatty():
            return False
        if not dialect:  # The server renders the prompt, which may have opened a block.
            return True
        return not (dialect.opened or dialect.off) and (dialect.reasons or bool(dialect.unproven))

    def _rethink(self) -> None:
        """What seemed to be the answer was reasoning. What is printed cannot be taken back."""
        self._end_lines(sys.stdout)
        self._thought += self._answer
        self._answer, self._doubtful = [], False
        if self._answered:
            self._note(_WAS_REASONING)

    def flush(self) -> None:
        if not self._begun:
            return
        if self._doubtful:
            self._status.show(f"Writing: {sum(map(len, self._answer)):,} characters")
            return
        self._status.show("")
        thought, answer = "".join(self._thought), "".join(self._answer)
        self._thought, self._answer = [], []
        if thought and not self._quiet:
            dim, reset = ("\x1b[2m", "\x1b[0m") if sys.stderr.isatty() else ("", "")
            sys.stderr.write(dim)
            self._write(thought, sys.stderr)
            sys.stderr.write(reset)
        if answer and not self._quiet:
            self._end_lines(sys.stderr)
            self._write(answer, sys.stdout)
            self._answered = True

    def _write(self, text: str, stream: TextIO) -> None:
        console.write(text, stream)
        (self._open_lines.discard if text.endswith("\n") else self._open_lines.add)(stream)

    def _end_lines(self, *streams: TextIO) -> None:
        for stream in streams:
            if stream in self._open_lines:
                self._write("\n", stream)

    def _note(self, *notes: str) -> None:
        for text in (each for each in notes if each not in self._said):
            self._said.add(text)
            self.flush()
            self._status.show("")
            self._end_lines(sys.stderr)
            if sys.stdout.isatty():  # There the note would run on from the answer.
                self._end_lines(sys.stdout)
            console.note(text)


async def run_turn(workspace: Workspace, text: str, preset: Preset, quiet: bool) -> LiveReply:
    """Ctrl+C stops the reply, and keeps what was written."""
    waiting = "Waiting for the reply that another window or command is writing here."
    reply = await workspace.send_in_turn(text, preset, lambda: console.note(waiting))
    printer = _Printer(preset.prefill, quiet)
    failures: list[OSError] = []

    def hear(event: Event) -> None:
        try:
            printer.hear(event)
        except OSError as error:  # Such as a closed pipe. The reply is still to be saved.
            failures.append(error)

    reply.listener = hear
    on_interrupt(reply.stop)
    settled = asyncio.create_task(workspace.current.settle())
    try:
        while (await asyncio.wait([settled], timeout=_PRINT_EVERY_S))[1] and not failures:
            printer.flush()
    finally:
        reply.stop()
        await settled
        await workspace.close()
    if failures:
        raise failures[0]
    return reply
