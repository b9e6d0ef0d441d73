"""Running one turn for the command line, printing it as it comes."""

import asyncio
import signal
import sys
from collections.abc import Callable

from thinkchat.chat import figures
from thinkchat.chat.generation import Generation
from thinkchat.chat.preset import Preset
from thinkchat.chat.session import Session
from thinkchat.chat.turns import Turn
from thinkchat.cli import console

_PRINT_EVERY_S = 0.03


def on_interrupt(action: Callable[[], object]) -> None:
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, action)


class StatusLine:
    """One line on a terminal's standard error that is written over; nothing in a pipe."""

    def __init__(self) -> None:
        self._text = ""

    def show(self, text: str) -> None:
        if text != self._text and sys.stderr.isatty():
            sys.stderr.write(f"\r\x1b[K{text}")
            sys.stderr.flush()
        self._text = text


class _Printer:
    def __init__(self, generation: Generation, quiet: bool) -> None:
        self._generation, self._quiet = generation, quiet
        self._status = StatusLine()
        self._reasoning = self._answer = ""
        self._notices = 0
        self._line_open = self._flagged = False

    def flush(self) -> None:
        generation, reply = self._generation, self._generation.reply
        prefill = reply.prefill
        # The prefill is held back until the model goes on from it, in case it is refused.
        wrote = (generation.reasoning, generation.answer) != (prefill.reasoning, prefill.answer)
        started = wrote or (generation.done and not reply.error)
        reading = None if started or generation.done else generation.progress
        self._status.show(f"Reading the prompt: {reading.done}/{reading.total}" if reading else "")
        notices = (
            generation.capabilities.notices if generation.capabilities else ()
        ) + reply.notices
        for notice in notices[self._notices :]:
            self._note(notice)
        self._notices = len(notices)
        if started and not self._quiet:
            self._print_text()
        if reply.looping and not self._flagged:
            self._flagged = True
            self._note("The reasoning is repeating itself; --budget N would end it.")
        if generation.done:
            self._end_line()
            if self._answer and not self._answer.endswith("\n"):
                console.write("\n")
            if reply.miss and not self._quiet and sys.stderr.isatty():
                self._note(figures.miss_summary(reply.miss))

    def _print_text(self) -> None:
        reasoning, answer = self._generation.reasoning, self._generation.answer
        if reasoning != self._reasoning:
            dim, reset = ("\x1b[2m", "\x1b[0m") if sys.stderr.isatty() else ("", "")
            sys.stderr.write(dim)
            console.write(reasoning[len(self._reasoning) :], sys.stderr)
            sys.stderr.write(reset)
            self._line_open = True
        if not answer.startswith(self._answer):  # What was printed turned out to be reasoning.
            console.write("\n")
            self._answer = ""
        if answer != self._answer:
            self._end_line()
            console.write(answer[len(self._answer) :])
        self._reasoning, self._answer = reasoning, answer

    def _end_line(self) -> None:
        if self._line_open:
            console.write("\n", sys.stderr)
        self._line_open = False

    def _note(self, text: str) -> None:
        self._status.show("")
        self._end_line()
        console.note(text)


async def run_turn(session: Session, text: str, preset: Preset, quiet: bool) -> Turn:
    """Ctrl+C stops the reply, and keeps what was written."""
    turn = session.send(text, [preset])[0]
    on_interrupt(turn.generation.stop)
    printer, running = _Printer(turn.generation, quiet), asyncio.create_task(turn.run())
    try:
        while (await asyncio.wait([running], timeout=_PRINT_EVERY_S))[1]:
            if not turn.generation.done:
                printer.flush()
        await running
        printer.flush()
    finally:
        turn.generation.stop()
        await running
        await session.close()
    return turn
