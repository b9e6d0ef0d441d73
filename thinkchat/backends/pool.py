"""The backends that are in use, each with a limit on the requests that run at once."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable, Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from thinkchat.backends.protocol import Backend, Capabilities
from thinkchat.core.config import Config
from thinkchat.core.settings import Source

if TYPE_CHECKING:
    from thinkchat.engine.devices import Memory


def backend_class(source: Source) -> Callable[[Source, Config], Backend]:
    if source.remote:
        from thinkchat.backends.remote.backend import RemoteBackend

        return RemoteBackend
    from thinkchat.backends.embedded import EmbeddedBackend

    return EmbeddedBackend


def make_backend(source: Source, config: Config) -> Backend:
    return backend_class(source)(source, config)


@dataclass(eq=False)
class Permit:
    """The right to run one request. `shared` turns true if another runs at the same time."""

    backend: Backend
    capabilities: Capabilities
    shared: bool = False
    issuer: "_Member | None" = None


@dataclass
class _Member:
    backend: Backend
    capabilities: Capabilities | None = None
    opening: asyncio.Task[Capabilities] | None = None
    users: int = 0  # Those that wait for a permit count too.
    permits: list[Permit] = field(default_factory=list)
    freed: asyncio.Event = field(default_factory=asyncio.Event)

    async def admit(self, permit: Permit, on_wait: Callable[[], None], at_once: int = 0) -> None:
        while len(self.permits) >= max(permit.capabilities.lanes, at_once):
            on_wait()
            self.freed.clear()
            await self.freed.wait()
        self.permits.append(permit)
        for held in self.permits:
            held.shared |= len(self.permits) > 1

    def dismiss(self, permit: Permit) -> None:
        if permit in self.permits:
            self.permits.remove(permit)
            self.freed.set()


class Pool:
    """One backend for each source. Loading a model unloads those that nobody is using."""

    def __init__(self, config: Config) -> None:
        self.config = config
        self._members: dict[Source, _Member] = {}
        self._closing: set[asyncio.Task[None]] = set()

    def _member(self, source: Source) -> _Member:
        if source not in self._members:
            self._members[source] = _Member(make_backend(source, self.config))
        return self._members[source]

    def backend(self, source: Source) -> Backend:
        """Raises for a source that must not be stored, such as a URL with a password."""
        return self._member(source).backend

    def capabilities(self, source: Source) -> Capabilities | None:
        """None unless the backend is open."""
        return self._members[source].capabilities if source in self._members else None

    def memory(self) -> "Memory | None":
        """What was free before the loaded model, which would give way to another."""
        opened = (member.capabilities for member in self._members.values())
        return next((known.memory for known in opened if known and known.memory), None)

    def in_use(self, source: Source) -> bool:
        return source in self._members and self._members[source].users > 0

    async def open(self, source: Source) -> Capabilities:
        """Cancelling this leaves the model loading."""
        if source not in self._members:
            await asyncio.to_thread(backend_class, source)  # The import would hold up keys.
        member = self._member(source)
        if not member.opening or member.opening.done():
            if not source.remote:
                self.unload_all_but(source)
            member.opening = asyncio.create_task(self._open(member, source))
            # A failure is no news once nobody waits for it.
            member.opening.add_done_callback(lambda task: task.cancelled() or task.exception())
        return await asyncio.shield(member.opening)

    async def _open(self, member: _Member, source: Source) -> Capabilities:
        if self._closing and not source.remote:
            await asyncio.wait(self._closing)
        member.capabilities = await member.backend.open()
        return member.capabilities

    async def reload(self, source: Source, lanes: int) -> Capabilities:
        """Load the model again with so many lanes, unless it is in use."""
        if not self.in_use(source):
            self._close(self._member(source))
            self._members[source] = _Member(make_backend(source, self.config.replace(lanes=lanes)))
        return await self.open(source)

    @contextlib.contextmanager
    def using(self, source: Source) -> Iterator[_Member]:
        """Keeps the model loaded."""
        member = self._member(source)
        member.users += 1
        try:
            yield member
        finally:
            member.users -= 1

    @contextlib.asynccontextmanager
    async def permit(
        self, source: Source, on_wait: Callable[[], None], at_once: int = 0
    ) -> AsyncIterator[Permit]:
        """Wait for a permit. `at_once` raises the limit, for a server that understates it."""
        with self.using(source) as member:
            permit = Permit(member.backend, await self.open(source), issuer=member)
            await member.admit(permit, on_wait, at_once)
            try:
                yield permit
            finally:
                member.dismiss(permit)

    def unload_all_but(self, kept: Source) -> None:
        for source, member in self._members.items():
            if source != kept and member.opening and not (source.remote or member.users):
                self._close(member)

    def _close(self, member: _Member) -> None:
        async def close(opening: asyncio.Task[Capabilities] | None) -> None:
            if opening and opening.cancel():
                await asyncio.wait([opening])
            member.capabilities = None
            await member.backend.close()

        task = asyncio.create_task(close(member.opening))
        member.opening = member.capabilities = None
        self._closing.add(task)
        task.add_done_callback(self._closing.discard)

    async def models_of(self, server: Source) -> list[str]:
        return await self.backend(server).models()

    async def forget(self, conversation: str) -> None:
        """Drop what the backends hold for a conversation that is not stored, or no longer."""
        for member in list(self._members.values()):
            await member.backend.forget(conversation)

    async def close(self) -> None:
        for member in self._members.values():
            self._close(member)
        await asyncio.gather(*self._closing)
