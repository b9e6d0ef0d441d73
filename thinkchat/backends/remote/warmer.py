"""Having llama-server read the history while the user types."""

import asyncio
from collections.abc import Callable
from contextlib import aclosing, suppress
from typing import TYPE_CHECKING

from thinkchat.backends.events import Progress
from thinkchat.backends.remote.connection import Stopped, unless_stopped
from thinkchat.backends.remote.data import Json, records_at
from thinkchat.backends.remote.exchange import read_chunks
from thinkchat.backends.remote.probe import Server
from thinkchat.errors import ThinkchatError
from thinkchat.request import Request

if TYPE_CHECKING:
    from thinkchat.backends.remote.raw_route import RawRoute

# The server looks for closed connections once a second.
_SLOT_CHECKS, _SLOT_CHECK_GAP_S = 15, 0.1


class Warmer:
    def __init__(self) -> None:
        self._stop = asyncio.Event()
        self._read: int | None = None
        self._done: Json | None = None
        self._left_running = False

    async def warm(
        self,
        server: Server,
        route: "RawRoute",
        request: Request,
        report: Callable[[Progress], None],
    ) -> None:
        self._stop.set()
        self._stop = stop = asyncio.Event()
        with suppress(Stopped):
            call = await unless_stopped(route.history_call(request), stop)
            if not call or call[1] == self._done:
                return
            await unless_stopped(self._await_slot(server), stop)
            self._done, self._left_running, before = None, True, self._read or 0
            async with aclosing(read_chunks(server, *call, stop)) as chunks:
                async for chunk in chunks:
                    if chunk.progress:
                        self._read = before + chunk.progress.done
                        report(chunk.progress)
                    elif chunk.prompt and chunk.cached is not None:
                        self._read = before + chunk.prompt - chunk.cached
            self._done, self._left_running = call[1], False

    async def give_way(self, server: Server) -> int | None:
        """End any warm-up, and return the tokens read ahead since the last request."""
        self._stop.set()
        read, self._read, self._done = self._read, None, None
        await self._await_slot(server)
        return read

    async def _await_slot(self, server: Server) -> None:
        """A request that found the warmed slot still busy would start from nothing in another."""
        if not self._left_running:
            return
        with suppress(ThinkchatError):
            for _ in range(_SLOT_CHECKS):
                path = server.path("{root}/slots") + server.query
                slots = await server.connection.fetch(path, retry=False)
                if not any(each.get("is_processing") for each in records_at([slots], "0")):
                    break
                await asyncio.sleep(_SLOT_CHECK_GAP_S)
        self._left_running = False
