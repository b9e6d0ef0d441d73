"""Getting ready for the next message: loading the model, and reading the prompt ahead."""

import asyncio
import contextlib
from collections.abc import Callable, Iterator

from thinkchat.backends.events import Progress
from thinkchat.backends.pool import Pool
from thinkchat.chat.session import Session
from thinkchat.chat.window import fit_window, windowed
from thinkchat.core.messages import Message
from thinkchat.core.settings import Source
from thinkchat.support.errors import ThinkchatError
from thinkchat.support.text import CHARS_PER_TOKEN, well_formed

_PAUSE_S = 0.25


async def warm_up(
    pool: Pool, session: Session, draft: str, report: Callable[[Progress], None]
) -> None:
    """Read ahead what the next prompt is known to hold. Cancel to stop."""
    source = session.settings.source
    capabilities, backend = await pool.open(source), pool.backend(source)
    if capabilities.warms:
        request, last = await asyncio.to_thread(session.upcoming, Message.user(well_formed(draft)))
        dropped = (await fit_window(backend, capabilities.context, request, last))[1]
        await backend.warm(await windowed(backend, request, dropped), report)


class Warmup:
    """Loads or warms for one session. Calls `changed` with news, and `loaded` for a model."""

    def __init__(self, pool: Pool, changed: Callable[[], None], loaded: Callable[[], None]) -> None:
        self._failure: str | None = None
        self._hushed = 0
        self.progress: Progress | None = None  # Of the warm-up.
        self._pool, self._changed, self._loaded = pool, changed, loaded
        self._task: asyncio.Task[None] | None = None
        self._aim: object = None  # The source that is being opened, or what is being warmed.

    @property
    def working(self) -> bool:
        return bool(self._task and not self._task.done())

    @property
    def failure(self) -> str | None:
        return None if self._hushed else self._failure

    @contextlib.contextmanager
    def mute_errors(self) -> Iterator[None]:
        """While the user is getting a model, the lack of one is no news."""
        self._hushed += 1
        self._changed()
        try:
            yield
        finally:
            self._hushed -= 1
            self._changed()

    def prepare(self, session: Session, warm: bool) -> None:
        """Load or read ahead. It does nothing twice, so it can be called at every key."""
        source = session.settings.source
        if not (capabilities := self._pool.capabilities(source)):
            if self._turn_to(source):
                self._task = asyncio.create_task(self._load(source))
        elif warm and not self._pool.in_use(source):
            draft = session.draft.typed.text if capabilities.warms_draft else ""
            draft = "" if len(draft) > (capabilities.context or 0) * CHARS_PER_TOKEN else draft
            if self._turn_to((session.conversation, draft, session.tools())):
                self._task = asyncio.create_task(self._warm(session, draft))
        else:
            self.rest()

    def rest(self) -> None:
        self._turn_to(None)

    def give_up(self, source: Source) -> None:
        """A reply has said why this source fails: do not try it again until the next is sent."""
        self._turn_to(source)

    def _turn_to(self, aim: object) -> bool:
        if aim == self._aim:
            return False
        if self._task:
            self._task.cancel()
        self._aim, self._task, self._failure, self.progress = aim, None, None, None
        return True

    async def _load(self, source: Source) -> None:
        self._changed()
        try:
            await self._pool.open(source)
        except ThinkchatError as error:
            self._failure = str(error)
        self._task = None
        self._changed()
        if not self._failure:
            self._loaded()

    async def _warm(self, session: Session, draft: str) -> None:
        def report(progress: Progress) -> None:
            self.progress = progress if progress.done < progress.total else None
            self._changed()

        # Typing restarts this at every key; only at the end of a word is there more to read.
        await asyncio.sleep(0 if draft[-1:].isspace() else _PAUSE_S)
        with contextlib.suppress(ThinkchatError):  # A real request will say what is wrong.
            await warm_up(self._pool, session, draft, report)
        self.progress = None
        self._changed()
