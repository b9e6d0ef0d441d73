"""The parent's end of the engine's process."""

import asyncio
import contextlib
import itertools
import os
from collections.abc import Iterator
from typing import Any, TypeVar

from thinkchat.engine import packets
from thinkchat.engine.devices import waiting_variables
from thinkchat.support import records
from thinkchat.support.child import Child
from thinkchat.support.errors import Overflow, ThinkchatError, Unsupported

WORKER = "thinkchat.engine.worker"
_SAVE_PATIENCE_S = 60
# The cells of lanes alternate, so with small pages attention finds each cell on another one.
_HUGE_PAGES = "glibc.malloc.hugetlb=1"
_ERRORS = {"overflow": Overflow, "unsupported": Unsupported, None: ThinkchatError}
_Report = TypeVar("_Report", bound=packets.Packet)


class Call:
    """One command to the engine, and the reports that answer it."""

    def __init__(self, number: int, child: Child) -> None:
        self.number = number
        self.reports: asyncio.Queue[packets.Report] = asyncio.Queue()
        self._child = child

    def send(self, packet: packets.Command) -> None:
        self._child.send(records.dump(packets.ToEngine(self.number, packet)))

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
    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._calls: dict[int, Call] = {}
        self._numbers = itertools.count()
        self._death: packets.Failed | None = None
        tunables = filter(None, [_HUGE_PAGES, os.environ.get("GLIBC_TUNABLES")])  # The last wins.
        variables = waiting_variables() | {"GLIBC_TUNABLES": ":".join(tunables)}
        variables["GGML_NO_BACKTRACE"] = "1"  # It would follow an abort's reason, and hide that.
        self.child = Child(WORKER, self._receive, **variables)

    @contextlib.contextmanager
    def call(self, packet: packets.Command) -> Iterator[Call]:
        """Leaving the block cancels whatever is still running."""
        call = Call(next(self._numbers), self.child)
        self._calls[call.number] = call
        if self._death:
            call.reports.put_nowait(self._death)
        call.send(packet)
        try:
            yield call
        finally:
            del self._calls[call.number]
            call.send(packets.Cancel())

    async def close(self) -> None:
        """The engine saves its snapshots first."""
        await asyncio.to_thread(self.child.close, _SAVE_PATIENCE_S)

    def _receive(self, data: dict[str, Any] | None) -> None:
        received = None if data is None else records.load(packets.ToParent, data)
        with contextlib.suppress(RuntimeError):  # The loop has closed.
            self._loop.call_soon_threadsafe(self._deliver, received)

    def _deliver(self, received: packets.ToParent | None) -> None:
        if received is None:
            cause = self.child.cause_of_death()
            message = f"The engine process died ({cause}). Send again to restart it."
            self._death = packets.Failed(message)
            for waiting in self._calls.values():
                waiting.reports.put_nowait(self._death)
        elif call := self._calls.get(received.call):
            call.reports.put_nowait(received.packet)
