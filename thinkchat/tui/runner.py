"""What the backend is doing for the interface: loading, warming up or generating."""

import asyncio
import contextlib
import time
from collections.abc import Callable
from functools import partial

from thinkchat.backends.events import Progress
from thinkchat.backends.factory import backend_class
from thinkchat.backends.protocol import Capabilities
from thinkchat.chat.session import Session
from thinkchat.chat.turns import Turn, run_together
from thinkchat.chat.window import CHARS_PER_TOKEN
from thinkchat.errors import ThinkchatError

_DRAW_EVERY_S, _DRAW_CLOCK_S = 0.05, 0.5  # With news; and without, for the time that is shown.
_DRAW_WHEN_BUSY_S, _BUSY_SHARE = 0.2, 0.6  # Fewer frames leave time for keys.
_WARM_PAUSE_S = 0.25


class Runner:
    """Calls `changed` when there is something new to draw; it draws nothing itself."""

    def __init__(self, session: Session, changed: Callable[[], None]) -> None:
        self.capabilities: Capabilities | None = None
        self.failure: str | None = None
        self.connecting = True
        self.warming: Progress | None = None
        self.turns: list[Turn] = []
        self._session, self._changed = session, changed
        self._news = False
        self._connected_to: object = None
        self._warmed_for: object = None
        self._warm_up: asyncio.Task[None] | None = None
        self._running: asyncio.Task[None] | None = None

    @property
    def connected(self) -> bool:
        return bool(self.capabilities) and self._connected_to == self._session.settings.source

    async def connect(self) -> tuple[str, ...]:
        """Open the conversation's backend, and return what the user should be told about it."""
        if self.connected:
            if self._session.settings.source.remote:  # Its first reply can settle the route.
                self.capabilities = await self._session.backend.open()
            return ()
        self._stop_warming()
        self.capabilities, self.failure, self.connecting = None, None, True
        self._connected_to = source = self._session.settings.source
        self._changed()
        capabilities, failure = None, None
        try:
            await asyncio.to_thread(backend_class, source)  # The import would hold up keys.
            capabilities = await self._session.backend.open()
        except ThinkchatError as error:
            failure = str(error)
        if source != self._connected_to:  # The user has chosen another meanwhile.
            return ()
        self.capabilities, self.failure, self.connecting = capabilities, failure, False
        self._changed()
        return capabilities.notices if capabilities else ()

    def warm(self, draft: str) -> None:
        session, capabilities = self._session, self.capabilities
        if self.turns or not (self.connected and capabilities and session.config.warm_up):
            self._stop_warming()
            return
        too_long = len(draft) > (capabilities.context or 0) * CHARS_PER_TOKEN
        draft = draft if capabilities.warms_draft and not too_long else ""
        if self._warmed_for != (session.conversation, draft):
            self._stop_warming()
            self._warmed_for = session.conversation, draft
            self._warm_up = asyncio.create_task(self._warm(draft))

    async def _warm(self, draft: str) -> None:
        def report(progress: Progress) -> None:
            self.warming = progress if progress.done < progress.total else None
            self._changed()

        # Typing restarts this at every key; only at the end of a word is there more to read.
        await asyncio.sleep(0 if draft[-1:].isspace() else _WARM_PAUSE_S)
        with contextlib.suppress(ThinkchatError):  # A real request will say what is wrong.
            await self._session.warm(draft, report)
        self.warming = None
        self._changed()

    def _stop_warming(self) -> None:
        if self._warm_up:
            self._warm_up.cancel()
        self._warm_up = self._warmed_for = self.warming = None

    def require_idle(self) -> None:
        if self.turns:
            raise ThinkchatError("A reply is being written. Wait for it, or stop it first.")

    def start(self, turns: list[Turn]) -> None:
        self._stop_warming()
        self.turns = turns
        for turn in turns:
            turn.generation.interactive = True
            turn.generation.on_change = partial(setattr, self, "_news", True)
        # An engine that is still loading will have its lanes; of a server, nothing is assumed.
        assumed = 1 if self._session.settings.source.remote else len(turns)
        lanes = self.capabilities.lanes if self.capabilities else assumed
        self._running = asyncio.create_task(run_together(turns, lanes))

    async def follow(self, draw: Callable[[], None]) -> None:
        """Draw at a steady pace until the turns end: never once a token, which would slow them."""
        assert self._running
        try:
            pause, worked, drawn = _DRAW_EVERY_S, time.thread_time(), 0.0
            while (await asyncio.wait([self._running], timeout=pause))[1]:
                busy = time.thread_time() - worked > pause * _BUSY_SHARE
                pause, worked = _DRAW_WHEN_BUSY_S if busy else _DRAW_EVERY_S, time.thread_time()
                if self._news or time.monotonic() - drawn > _DRAW_CLOCK_S:
                    self._news, drawn = False, time.monotonic()
                    draw()
            self._running.result()
        finally:
            self.turns = []

    def stop(self) -> None:
        for turn in self.turns:
            turn.generation.stop()

    async def shut_down(self) -> None:
        self._stop_warming()
        if self._running:
            self._running.cancel()
            await asyncio.wait([self._running])
