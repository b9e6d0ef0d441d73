"""A command's end of its connection to an engine's process."""

import asyncio
import contextlib
import itertools
import os
import signal
import socket
import subprocess
import tempfile
import threading
from collections.abc import Iterator
from typing import IO, Self, TypeVar

from thinkchat.engine import packets
from thinkchat.support import records
from thinkchat.support.child import Line, cause_of_death, command_for
from thinkchat.support.errors import Overflow, ThinkchatError, Unsupported

WORKER = "thinkchat.engine.worker"
_SAVE_PATIENCE_S = 60
_LOG_TAIL = 4000  # Bytes.
# The cells of lanes alternate, so with small pages attention finds each cell on another one.
_HUGE_PAGES = "glibc.malloc.hugetlb=1"
_ERRORS = {"overflow": Overflow, "unsupported": Unsupported, None: ThinkchatError}
_Report = TypeVar("_Report", bound=packets.Packet)


class Call:
    """One command to the engine, and the reports that answer it."""

    def __init__(self, number: int, line: Line) -> None:
        self.number = number
        self.reports: asyncio.Queue[packets.Report] = asyncio.Queue()
        self._line = line

    def send(self, packet: packets.Command) -> None:
        self._line.send(records.dump(packets.ToEngine(self.number, packet)))

    async def next(self) -> packets.Report:
        report = await self.reports.get()
        if isinstance(report, packets.Failed):
            raise _ERRORS[report.kind](report.message)
        return report

    async def expect(self, kind: type[_Report]) -> _Report:
        report = await self.next()
        assert isinstance(report, kind)
        return report


class EngineProcess:
    """Only the command that started an engine has it as its `child`, and learns its exit status.

    The engine's `log` is a file without a name, which goes when the last client does.
    """

    def __init__(
        self, line: Line, log: IO[bytes], pid: int, child: subprocess.Popen[bytes] | None = None
    ) -> None:
        self.pid, self._line, self._log, self._child = pid, line, log, child
        self._loop = asyncio.get_running_loop()
        self._calls: dict[int, Call] = {}
        self._numbers = itertools.count()
        self._death: packets.Failed | None = None
        self._closing = False
        self.cause_of_death = ""
        self._reader = threading.Thread(target=self._read, daemon=True)
        self._reader.start()

    @classmethod
    def start(cls) -> Self:
        tunables = filter(None, [_HUGE_PAGES, os.environ.get("GLIBC_TUNABLES")])  # The last wins.
        variables = {"GLIBC_TUNABLES": ":".join(tunables)}
        variables["GGML_NO_BACKTRACE"] = "1"  # It would follow an abort's reason, and hide that.
        (near, far), log = socket.socketpair(), tempfile.TemporaryFile("a+b")  # noqa: SIM115
        with far:
            child = subprocess.Popen(
                command_for(WORKER),
                stdin=far.fileno(),
                stdout=log,
                stderr=log,
                env=os.environ | variables,
                start_new_session=True,  # It outlives this command, and its terminal.
            )
        threading.Thread(target=child.wait, daemon=True).start()
        return cls(Line(near), log, child.pid, child)

    @property
    def alive(self) -> bool:
        return not self._death and self._reader.is_alive()  # The reader outlasts its news.

    @contextlib.contextmanager
    def call(self, packet: packets.Command) -> Iterator[Call]:
        """Leaving the block cancels whatever is still running."""
        call = Call(next(self._numbers), self._line)
        self._calls[call.number] = call
        if self._death:
            call.reports.put_nowait(self._death)
        call.send(packet)
        try:
            yield call
        finally:
            del self._calls[call.number]
            if isinstance(packet, packets.GenerateRequest):
                call.send(packets.Cancel())

    async def close(self) -> None:
        """Detach. If the engine leaves at once, this waits until it has saved its snapshots."""
        self.abandon()
        await asyncio.to_thread(self._reader.join, _SAVE_PATIENCE_S)

    def abandon(self) -> None:
        """Hang up without waiting. An engine that is still loading ends at that."""
        self._closing = True
        self._line.finish()

    async def ended(self) -> None:
        """Wait until one that was abandoned has given its memory back."""
        if self._child:
            await asyncio.to_thread(self._child.wait)

    def died_of(self, number: signal.Signals) -> bool:
        return bool(self._child and self._child.returncode == -number)

    def _read(self) -> None:
        stopped = False
        for data in self._line:
            if "stopped" in data:
                stopped = True
            else:
                self._hand_over(records.load(packets.ToParent, data))
        self._line.close()
        status = self._child.wait() if self._child and not self._closing else None
        with self._log as log:
            start = max(0, os.fstat(log.fileno()).st_size - _LOG_TAIL)
            lines = os.pread(log.fileno(), _LOG_TAIL, start).splitlines()
        self.cause_of_death = cause_of_death(status, lines)
        what = "was stopped" if stopped else f"process died ({self.cause_of_death})"
        self._hand_over(packets.Failed(f"The engine {what}. Send again to restart it."))

    def _hand_over(self, received: packets.ToParent | packets.Failed) -> None:
        with contextlib.suppress(RuntimeError):  # The loop has closed.
            self._loop.call_soon_threadsafe(self._deliver, received)

    def _deliver(self, received: packets.ToParent | packets.Failed) -> None:
        if isinstance(received, packets.Failed):
            self._death = received
            for waiting in self._calls.values():
                waiting.reports.put_nowait(received)
        elif call := self._calls.get(received.call):
            call.reports.put_nowait(received.packet)
