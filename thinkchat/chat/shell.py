"""A command that the user has typed after `!`, and its output as an attachment."""

import asyncio
import contextlib
import os
import re
import signal
import subprocess
import time
from collections.abc import Callable

from thinkchat.core.messages import Attached
from thinkchat.support.errors import ThinkchatError
from thinkchat.support.files import MB
from thinkchat.support.text import size_label, utf8_decoder, well_formed

HEAD, TAIL = 6000, 14_000  # Characters that are kept. Errors and totals stand at the end.
ENDLESS = 100 * MB
_LOOK_EVERY_S, _GRACE_S = 0.05, 1.0
_PIPE_BYTES = 2**20
_PLAIN = {"TERM": "dumb", "NO_COLOR": "1", "PAGER": "cat", "PYTHONUNBUFFERED": "1"}
_ESCAPES = re.compile(r"\x1b(?:\[[0-?]*[ -/]*[@-~]|\][^\x07\x1b\n]*(?:\x07|\x1b\\)|[(=>].?)")


def _as_shown(text: str) -> str:
    """Without colours, and with only the last state of a line that was written over."""
    lines = _ESCAPES.sub("", text).replace("\0", "\ufffd").split("\n")
    return "\n".join(line.rstrip("\r").rpartition("\r")[2] for line in lines)


def heading(line: str) -> str:
    return f"Output of `{line}`"


class ShellCommand:
    """Runs in the user's shell and working folder, with no input and no terminal."""

    def __init__(self, line: str) -> None:
        self.line = well_formed(line)
        self._head = self._tail = ""
        self._size = 0
        self._decoder = utf8_decoder()
        self._stopped_at: float | None = None
        self._why = "stopped by the user"
        self._process: subprocess.Popen[bytes] | None = None

    @property
    def output(self) -> str:
        if left_out := self._size - len(self._head) - len(self._tail):
            gap = f"\n[… {left_out:,} characters left out …]\n"
            return _as_shown(self._head + gap + self._tail)
        return _as_shown(self._head + self._tail)

    def stop(self) -> None:
        """As Ctrl+C would. What has not ended a second later is killed."""
        if self._stopped_at is None:
            self._stopped_at = time.monotonic()
            self._signal(signal.SIGINT)

    async def run(self, report: Callable[[], None]) -> Attached:
        """`report` is called when there is more output. Cancelling kills the command."""
        process = self._process = self._start()
        assert process.stdout
        loop, pipe, seen = asyncio.get_running_loop(), process.stdout.fileno(), 0
        os.set_blocking(pipe, False)
        loop.add_reader(pipe, self._read, pipe)
        try:
            # Not until the pipe closes: a job in the background may keep it open for ever.
            while process.poll() is None:
                await asyncio.sleep(_LOOK_EVERY_S)
                if self._stopped_at and time.monotonic() - self._stopped_at > _GRACE_S:
                    self._signal(signal.SIGKILL)
                if seen != self._size:
                    seen = self._size
                    report()
            self._read(pipe)
        finally:
            if self._stopped_at or process.poll() is None:
                self._signal(signal.SIGKILL)
            loop.remove_reader(pipe)
            process.stdout.close()
            process.wait()
        return Attached.of(
            f"{heading(self.line)} ({self._ending(process.returncode)})", self.output
        )

    def _start(self) -> "subprocess.Popen[bytes]":
        shell = os.environ.get("SHELL") or "/bin/sh"
        try:
            return subprocess.Popen(
                [shell, "-c", self.line],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                env=os.environ | _PLAIN,
                start_new_session=True,  # It must not reach the chat's terminal.
            )
        except (OSError, ValueError) as error:
            raise ThinkchatError(f"Cannot run {shell}: {error}.") from None

    def _read(self, pipe: int) -> None:
        with contextlib.suppress(BlockingIOError):
            if not (data := os.read(pipe, _PIPE_BYTES)):
                asyncio.get_running_loop().remove_reader(pipe)
            text, room = self._decoder.decode(data), HEAD - len(self._head)
            self._head, self._tail = self._head + text[:room], (self._tail + text[room:])[-TAIL:]
            self._size += len(text)
        if self._size > ENDLESS and not self._stopped_at:
            self._why = f"stopped after {size_label(ENDLESS)} of output"
            self.stop()

    def _signal(self, number: signal.Signals) -> None:
        if self._process:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self._process.pid, number)

    def _ending(self, status: int) -> str:
        if self._stopped_at:
            return self._why
        return f"exit status {status}" if status >= 0 else f"ended by signal {-status}"
