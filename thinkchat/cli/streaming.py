"""Running one turn for the command line, printing it as it comes."""

import asyncio
import json
import signal
import sys
import textwrap
from collections.abc import Callable
from typing import TextIO

from thinkchat.backends import events
from thinkchat.chat.live import LiveReply
from thinkchat.chat.session import WaitingCall
from thinkchat.chat.tool_loop import arguments_of
from thinkchat.chat.workspace import Change, Problem, Workspace
from thinkchat.cli import console
from thinkchat.core.messages import Message, Reasoning, Text
from thinkchat.core.node import Node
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
from thinkchat.support.errors import ThinkchatError
from thinkchat.support.text import one_line
from thinkchat.tools.config import PROJECT_FILE
from thinkchat.tools.toolbox import Toolbox

_PRINT_EVERY_S = 0.03
_CHOICES = "[y] allow once, [a] always allow, [n] refuse, [t] correct the thought: "
_CLOSED_FOR_IT = "The model ended its turn inside the reasoning, so thinkchat closed it."
_WAS_REASONING = "The text so far was reasoning, which only its closing marker showed."


def on_interrupt(action: Callable[[], object]) -> None:
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, action)


class _Printer:
    """Gathers the text of a reply's parts, and writes it at each `flush`."""

    def __init__(self, quiet: bool, hold_answer: bool) -> None:
        self._quiet, self._hold_answer, self._status = quiet, hold_answer, console.StatusLine()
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
            case PartEnded(was_reasoning=True) if not (self._quiet or self._hold_answer):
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
        if answer and not (self._quiet or self._hold_answer):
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


class Turn:
    """A message's replies, from the first to the `last`, with the tool calls between them.

    `problem` is why the calls ended before an answer.
    """

    last: LiveReply

    def __init__(self, workspace: Workspace, quiet: bool, hold_answer: bool) -> None:
        self.calls: list[dict[str, object]] = []
        self.problem = ""
        self._workspace, self._session = workspace, workspace.current
        self._quiet, self._hold_answer = quiet, hold_answer
        self._printer: _Printer | None = None
        self._failures: list[OSError] = []
        self._results: set[int] = set()
        self.interrupted = asyncio.Event()

    async def run(self, message: Message, preset: Preset) -> None:
        workspace, session, toolbox = self._workspace, self._session, self._workspace.toolbox
        if toolbox.lacks_servers and (problems := toolbox.find_servers() or _unstarted(toolbox)):
            raise ThinkchatError(problems[0])
        if problems := await toolbox.start():
            raise ThinkchatError(problems[0])
        workspace.listener = self._hear_change
        waiting = "Waiting for the reply that another window or command is writing here."
        await workspace.send_in_turn(message, preset, lambda: console.note(waiting))
        on_interrupt(self._interrupt)
        while True:
            await self._settle()
            if self.interrupted.is_set() or self.problem or not (call := session.waiting_call()):
                break
            await self._decide(call)
        if self._failures:
            raise self._failures[0]

    def _interrupt(self) -> None:
        self.interrupted.set()
        self._workspace.stop()

    async def _settle(self) -> None:
        settled = asyncio.create_task(self._session.settle())
        try:
            while (await asyncio.wait([settled], timeout=_PRINT_EVERY_S))[1] and not self._failures:
                assert self._printer
                self._printer.flush(self.last.so_far.stream.held)
        finally:
            if not settled.done():
                self._interrupt()
            await settled

    def _hear_change(self, change: Change) -> None:
        session = self._session
        if isinstance(change, Problem):
            self.problem = change.text
        if self._workspace.toolbox.offered:
            self._note_results()
        if session.live and (not self._printer or session.live[0] is not self.last):
            self._follow(session.live[0])

    def _follow(self, reply: LiveReply) -> None:
        # With tools, only the end of a reply shows whether its text is the answer.
        may_call = bool(reply.request.tools)
        printer = _Printer(self._quiet, hold_answer=self._hold_answer or may_call)
        self.last, self._printer = reply, printer
        # A terminal gets text at once; a script, when sure.
        reply.so_far.stream.patient = not sys.stdout.isatty()

        def hear(event: Event) -> None:
            try:
                printer.hear(event)
                if isinstance(event, Ended) and may_call and not self._quiet:
                    self._print_step(reply.node)
            except OSError as error:  # Such as a closed pipe. The reply is still to be saved.
                self._failures.append(error)

        reply.generation.listeners.append(hear)

    def _print_step(self, node: Node) -> None:
        if node.content.strip() and (node.calls or not self._hold_answer):
            text = node.content.removesuffix("\n") + "\n"
            console.write(text, sys.stderr if node.calls else sys.stdout)

    def _note_results(self) -> None:
        session = self._session
        for shown in session.shown(
            session.page(len(self.last.node.calls) + 2) if self._printer else []
        ):
            node = shown.node
            if node.id <= self.last.id or shown.live or node.id in self._results:
                continue
            for result in node.results:
                self._results.add(node.id)
                call = next(call for call in shown.answers if call.id == result.call)
                self.calls.append(
                    {
                        "name": call.name,
                        "arguments": json.loads(call.arguments),
                        "result": result.content,
                    }
                )
                if not self._quiet:
                    said = one_line(f"{call.name} {call.arguments}", 200)
                    console.note(f"{said} → {one_line(result.content, 200)}")

    async def _decide(self, waiting: WaitingCall) -> None:
        workspace, session, call = self._workspace, self._session, waiting.call
        if not console.is_attended():
            console.note(f"{call.name} was not run. To allow it, add --allow-tool {call.name}.")
            workspace.tool_loop.refuse(session, waiting)
            return
        console.note(f"The model calls {call.name}.")
        for key, value in arguments_of(call.arguments):
            console.note(textwrap.indent(f"{key}: {value}", "  "))
        answer = None
        while answer not in ("y", "a", "n", "t", ""):
            answer = (await self._read_line(_CHOICES)).lower()
        if answer == "t" and (words := await self._read_line("Go on with the thought: ")):
            from thinkchat.chat import resuming

            end = resuming.places(waiting.node)[-1][0]
            workspace.resume(resuming.redirected(waiting.node, end, words))
        elif answer in ("y", "a"):
            workspace.tool_loop.allow(session, waiting, always=answer == "a")
        elif answer != "t" and not self.interrupted.is_set():
            workspace.tool_loop.refuse(session, waiting)

    async def _read_line(self, question: str) -> str:
        """Empty after Ctrl+C. What was typed before the question is no answer to it."""
        import termios

        termios.tcflush(sys.stdin, termios.TCIFLUSH)
        console.write(question, sys.stderr)
        loop, typed = asyncio.get_running_loop(), asyncio.Event()
        loop.add_reader(sys.stdin, typed.set)
        while not (typed.is_set() or self.interrupted.is_set()):
            await asyncio.sleep(_PRINT_EVERY_S)
        loop.remove_reader(sys.stdin)
        return sys.stdin.readline().strip() if typed.is_set() else ""


def _unstarted(toolbox: Toolbox) -> list[str]:
    if toolbox.starting:
        return []
    if toolbox.untrusted:
        return [
            f"{PROJECT_FILE} is not trusted yet. Read it, and name it with --mcp {PROJECT_FILE}."
        ]
    return ["--allow-tool needs MCP servers. Name their file with --mcp FILE."]


async def run_turn(
    workspace: Workspace, message: Message, preset: Preset, quiet: bool, hold_answer: bool
) -> Turn:
    """Ctrl+C stops the reply, and keeps what was written."""
    turn = Turn(workspace, quiet, hold_answer)
    try:
        await turn.run(message, preset)
    finally:
        await workspace.close()
    return turn
