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
from thinkchat.core.messages import Reasoning, Text
from thinkchat.core.prefill import Preset
from thinkchat.generate.events import (
    Ended,
    Event,
    Opened,
    PartDelta,
    PartEnded,
    PartStarted,
    Spliced,
)

_PRINT_EVERY_S = 0.03
_CLOSED_FOR_IT = "The model ended its turn inside the reasoning, so thinkchat closed it."
_WAS_REASONING = "The text so far was reasoning, which only its closing marker showed."


def on_interrupt(action: Callable[[], object]) -> None:
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, action)


class _Printer:
    """Gathers the text of a reply's parts, and writes it at each `flush`."""

    def __init__(self, quiet: bool) -> None:
        self._quiet, self._status = quiet, console.StatusLine()
        self._thought: list[str] = []
        self._answer: list[str] = []
        self._begun = False
        self._open_lines: set[TextIO] = set()
        self._said: set[str] = set()

    def hear(self, event: Event) -> None:
        match event:
            case PartStarted(Text(text)) | PartDelta("answer", text):
                self._answer.append(text)
            case PartStarted(Reasoning(text)) | PartDelta("reasoning", text):
                self._thought.append(text)
            case PartEnded(was_reasoning=True) if not self._quiet:
                self.flush()
                self._end_lines(sys.stdout)
                self._note(_WAS_REASONING)
            case Spliced(cause="turn") if not self._quiet:
                self._note(_CLOSED_FOR_IT)
            case events.Progress(done, total) if not (self._begun or self._thought):
                self._status.show(f"Reading the prompt: {done}/{total}")
            case Opened(capabilities):
                self._note(*capabilities.notices)
            case events.Notice(text):
                self._note(text)
            case Ended():
                self.flush()
                self._status.show("")
                self._end_lines(sys.stderr, sys.stdout)

    def flush(self, held: list[str] | None = None) -> None:
        """`held` is the text that is not yet known to be reasoning or the answer."""
        thought, answer = "".join(self._thought), "".join(self._answer)
        self._thought, self._answer = [], []
        if thought or answer:
            self._begun = True
            self._status.show("")
        if thought and not self._quiet:
            dim, reset = ("\x1b[2m", "\x1b[0m") if sys.stderr.isatty() else ("", "")
            sys.stderr.write(dim)
            self._write(thought, sys.stderr)
            sys.stderr.write(reset)
        if answer and not self._quiet:
            self._end_lines(sys.stderr)
            self._write(answer, sys.stdout)
        if held and sys.stderr not in self._open_lines:
            self._status.show(f"Writing: {sum(map(len, held)):,} characters")

    def _write(self, text: str, stream: TextIO) -> None:
        console.write(text, stream)
        (self._open_lines.discard if text.endswith("\n") else self._open_lines.add)(stream)

    def _end_lines(self, *streams: TextIO) -> None:
        for stream in streams:
            if stream in self._open_lines:
                self._write("\n", stream)

    def _note(self, *notes: str) -> None:
        for text in (note for note in notes if note not in self._said):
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
    printer, parts = _Printer(quiet), reply.so_far.stream
    parts.patient = not sys.stdout.isatty()  # A terminal gets text at once; a script, when sure.
    failures: list[OSError] = []

    def hear(event: Event) -> None:
        try:
            printer.hear(event)
        except OSError as error:  # Such as a closed pipe. The reply is still to be saved.
            failures.append(error)

    reply.generation.listeners.append(hear)
    on_interrupt(reply.stop)
    settled = asyncio.create_task(workspace.current.settle())
    try:
        while (await asyncio.wait([settled], timeout=_PRINT_EVERY_S))[1] and not failures:
            printer.flush(parts.held)
    finally:
        reply.stop()
        await settled
        await workspace.close()
    if failures:
        raise failures[0]
    return reply
