"""The parent's end of the engine's process."""

import asyncio
import contextlib
import itertools
from collections.abc import Iterator

from thinkchat.child import Child, Packet
from thinkchat.errors import ThinkchatError

WORKER = "thinkchat.backends.embedded.worker"
_SAVE_PATIENCE_S = 60


class Call:
    """The packets that answer one request."""

    def __init__(self, number: int, child: Child) -> None:
        self.number = number
        self.packets: asyncio.Queue[Packet] = asyncio.Queue()
        self._child = child

    async def next(self) -> Packet:
        packet = await self.packets.get()
        if "error" in packet:
            raise ThinkchatError(packet["error"])
        return packet

    def cancel(self) -> None:
        self._child.send({"id": self.number})


class EngineProcess:
    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._calls: dict[int, Call] = {}
        self._numbers = itertools.count()
        self._death: Packet | None = None
        self.child = Child(WORKER, self._receive)

    @contextlib.contextmanager
    def call(self, packet: Packet) -> Iterator[Call]:
        """Leaving the block cancels whatever is still running."""
        call = Call(next(self._numbers), self.child)
        self._calls[call.number] = call
        if self._death:
            call.packets.put_nowait(self._death)
        self.child.send({"id": call.number, **packet})
        try:
            yield call
        finally:
            del self._calls[call.number]
            call.cancel()

    async def close(self) -> None:
        """The engine saves its snapshot first."""
        await asyncio.to_thread(self.child.close, _SAVE_PATIENCE_S)

    def _receive(self, packet: Packet | None) -> None:
        with contextlib.suppress(RuntimeError):  # The loop has closed.
            self._loop.call_soon_threadsafe(self._deliver, packet)

    def _deliver(self, packet: Packet | None) -> None:
        if packet is None:
            cause = self.child.cause_of_death()
            self._death = {"error": f"The engine process died ({cause}). Send again to restart it."}
            for each in self._calls.values():
                each.packets.put_nowait(self._death)
        elif call := self._calls.get(packet["id"]):
            call.packets.put_nowait(packet)
