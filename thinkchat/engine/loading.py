"""Attaching to a model's engine, or else starting one on the best placement that really loads."""

import asyncio
import os
import re
import signal
import sys
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from typing import Any

from msgspec.structs import asdict

from thinkchat.core.config import Config
from thinkchat.core.settings import Source
from thinkchat.engine import packets, resident
from thinkchat.engine.client import EngineProcess
from thinkchat.engine.fit import Fit, Placement
from thinkchat.engine.install import build
from thinkchat.engine.resident import EngineStatus, Resident
from thinkchat.models.catalogue import resolve
from thinkchat.models.header import Header, read_header
from thinkchat.support.errors import ThinkchatError
from thinkchat.support.files import MB, private_folder

KEEP_ALIVE_VARIABLE = "THINKCHAT_KEEP_ALIVE_S"
_ABOUT_MEMORY = re.compile(r"(?i)alloc|memory")
_NEEDED = "ctx", "kv_cache", "gpu_layers", "draft"  # A command can do without its other options.
_IN_THE_CONFIG = "lanes", "checkpoint_mb", "parked_mb"


def _misbuilt(fault: str) -> str:
    command = build.rebuild_command(build.machine_gpu())
    return f"This build of the engine {fault}. Build it again with: {command}"


def _keep_alive_s(config: Config) -> int:
    given = os.environ.get(KEEP_ALIVE_VARIABLE, "").strip()
    if not re.fullmatch("[0-9]{0,9}", given):
        raise ThinkchatError(f"{KEEP_ALIVE_VARIABLE} must be a whole number of seconds, from 0.")
    return int(given) if given else config.keep_alive_s


def _spelled(options: dict[str, object]) -> str:
    names = (name if name in _IN_THE_CONFIG else f"--{name.replace('_', '-')}" for name in options)
    return ", ".join(f"{name} {value}" for name, value in zip(names, options.values(), strict=True))


@asynccontextmanager
async def _starting() -> AsyncIterator[bool]:
    """Lets one engine start at a time. False if the folder is not writable: none is shared then."""
    from filelock import FileLock, Timeout

    lock = FileLock(resident.engines_folder() / "starting.lock", thread_local=False)
    with suppress(OSError, ThinkchatError):
        private_folder(resident.engines_folder()).chmod(0o700)
        while not lock.is_locked:
            try:
                lock.acquire(blocking=False)
            except Timeout:
                await asyncio.sleep(0.05)
    try:
        yield lock.is_locked
    finally:
        lock.release()


class Loader:
    """Gets one command an engine for its model, as its `process`."""

    def __init__(self, source: Source, config: Config) -> None:
        self._source, self._config = source, config
        self._kernels_crashed = False  # As pip's own build does on AMX: see kernels.cmake.
        self._on_gpu = 0  # Bytes of the placement that ran last.
        self._too_much: int | None = None  # So many have killed an engine.
        self.process: EngineProcess | None = None

    async def load(self, path: Path, header: Header) -> packets.Loaded:
        """After a death in mid-run, less goes on the GPU than did before."""
        if self._on_gpu and self.process and _ABOUT_MEMORY.search(self.process.cause_of_death):
            self._too_much = self._on_gpu
        self._on_gpu, self._path, self._options = 0, path.resolve(), self._options_for(header)
        self._stay_s = _keep_alive_s(self._config)
        self._version = resident.version_for(path)
        if not (loaded := await self._join(may_replace=False)):
            async with _starting() as shared:
                loaded = await self._join(may_replace=True) or await self._start(header, shared)
        self._on_gpu = loaded.load.gpu_bytes
        return loaded

    def _options_for(self, header: Header) -> packets.LoadOptions:
        source, config, draft = self._source, self._config, None
        if source.draft_model:
            try:  # Before a good engine makes way.
                read_header(file := resolve(source.draft_model))
            except ThinkchatError as error:
                raise ThinkchatError(f"--draft takes auto, off or a model. {error}") from None
            draft = str(file.resolve())
        elif source.draft == "off" and (header.has_mtp or header.shape.has_state):
            draft = "off"  # Any other model is loaded the same either way.
        own = source.ctx, source.kv_cache, source.gpu_layers, draft, source.threads
        return packets.LoadOptions(*own, config.lanes, config.checkpoint_mb, config.parked_mb)

    async def _join(self, may_replace: bool) -> packets.Loaded | None:
        """The running engine, if it will do. With `may_replace`, None means that there is none."""
        address = resident.address_of(self._path)
        while engines := await asyncio.to_thread(resident.residents, address):
            engine, status = engines[0], engines[0].status
            try:
                suits = self._suits(status)
            except ThinkchatError:
                engine.close()
                raise
            if suits:
                with suppress(ThinkchatError):  # It has only just left.
                    return await self._attach_to(engine)
            elif may_replace:
                await asyncio.to_thread(engine.stop, only_if_idle=True)
            else:
                engine.close()
                break
        return None

    def _suits(self, status: EngineStatus) -> bool:
        """False if it is to be replaced. Raises if it will not do, and is in use."""
        if not status.version:
            raise ThinkchatError(
                f"The engine (pid {status.pid}) does not answer. `thinkchat stop` ends it."
            )
        current = status.version == self._version
        if status.leaving or not status.clients:
            return current and not status.leaving and status.options == asdict(self._options)
        unmet = self._unmet(status)
        if (unmet.get("ctx") or 0) <= (status.context or 0):
            unmet.pop("ctx", None)
        needed = {name: unmet[name] for name in _NEEDED if name in unmet}
        if current and not needed:
            return True
        why = f"was not loaded with {_spelled(needed)}. Leave that out, end"
        if not current:
            why = "is of another version of thinkchat or of the model. End"
        raise ThinkchatError(
            f"The engine for {self._path.name} is in use by {status.users}, and {why} "
            f"{'those' if len(status.clients) > 1 else 'that'}, or run `thinkchat stop`."
        )

    def _unmet(self, status: EngineStatus) -> dict[str, Any]:
        """The options that were set here, and that the engine does not have."""
        theirs = status.options | {"ctx": status.context, "lanes": status.lanes}
        theirs["kv_cache"] = theirs.get("kv_cache") or "f16"
        own = asdict(self._options).items()
        return {name: value for name, value in own if value not in (None, "off", theirs.get(name))}

    async def _attach_to(self, engine: Resident) -> packets.Loaded:
        assert engine.log
        status, self.process = (
            engine.status,
            EngineProcess(engine.line, engine.log, engine.status.pid),
        )
        loaded, notices = await self._attach(self.process), []
        if unmet := self._unmet(status):
            notices.append(f"This shares the engine of {status.users}, without {_spelled(unmet)}.")
        if loaded.load.options.kv_cache not in (None, "f16", self._options.kv_cache):
            kind = loaded.load.options.kv_cache
            notices.append(f"This shares the engine of {status.users}, whose cache is {kind}.")
        return loaded.replace(load=loaded.load.replace(notices=(*loaded.load.notices, *notices)))

    async def _attach(self, process: EngineProcess) -> packets.Loaded:
        command = "".join(sys.argv[1:2])  # Anything else there may be the user's text.
        name = command if re.fullmatch("[a-z]+", command) else "chat"
        attach = packets.Attach(name, os.getpid(), self._stay_s, self._config.snapshot_mb * MB)
        try:
            with process.call(attach) as call:
                return await call.expect(packets.Loaded)
        except BaseException:
            process.abandon()
            raise

    async def _start(self, header: Header, shared: bool) -> packets.Loaded:
        """Each attempt has a new process, since a GPU that is full can abort one."""
        attempts: Iterator[Placement] | None = None
        mtp, notices = header.has_mtp and not self._options.draft, list[str]()
        while True:
            self.process = process = EngineProcess.start()
            placement = None
            try:
                with process.call(packets.ListDevices()) as call:
                    memory = (await call.expect(packets.Devices)).memory
                    fit = Fit(header, self._source, memory, self._config.lanes)
                    if not attempts and fit.is_cramped:
                        if await asyncio.to_thread(_stop_an_idle_engine):
                            process.abandon()
                            continue
                        notices = await asyncio.to_thread(self._crowded_by_others, fit)
                    placement = next(attempts := attempts or fit.attempts(self._too_much))
                    heads = mtp and bool(placement.rollback or not header.shape.has_state)
                    call.send(self._command(fit, placement, heads, shared, notices))
                    await call.expect(packets.Done)
                return await self._attach(process)
            except BaseException as error:
                process.abandon()
                if not (isinstance(error, ThinkchatError) and placement):
                    raise
                if process.died_of(signal.SIGILL):
                    if self._kernels_crashed:
                        raise ThinkchatError(_misbuilt("cannot run on this processor")) from None
                    self._kernels_crashed, attempts = True, None
                elif placement.gpu_layers and _ABOUT_MEMORY.search(self._without_paths(error)):
                    await process.ended()
                elif heads:
                    mtp, attempts = False, None
                    notices.append("The model's MTP head cannot run here, so it writes no drafts.")
                elif placement.gpu_layers and not self._source.draft_model:
                    raise ThinkchatError(f"{error} --gpu-layers 0 runs without the GPU.") from None
                else:
                    raise

    def _without_paths(self, error: ThinkchatError) -> str:
        return str(error).replace(str(self._path), "").replace(self._options.draft or "\0", "")

    def _crowded_by_others(self, fit: Fit) -> list[str]:
        """A notice of the engines that stay for their clients. Raises if they leave no room."""
        busy = [status for status in resident.statuses() if status.clients]
        held = "; ".join(f"{Path(other.model).name} is in use by {other.users}" for other in busy)
        if busy and fit.lacking_bytes():
            raise ThinkchatError(
                f"{self._path.name} {fit.verdict()}, and {held}. End that, or run `thinkchat stop`."
            )
        return [f"Memory is shared with other models: {held}."] if busy else []

    def _command(
        self, fit: Fit, placement: Placement, mtp: bool, shared: bool, more: list[str]
    ) -> packets.Load:
        notices = [*fit.notices(placement), *more]
        if self._kernels_crashed:
            fault = "crashes in its fastest kernels here, so it runs without them"
            notices.append(_misbuilt(fault))
        return packets.Load(
            str(self._path),
            self._options,
            placement,
            self._kernels_crashed,
            mtp,
            str(resident.address_of(self._path)) if shared else None,
            self._version,
            fit.memory,
            fit.gpu_bytes(placement),
            fit.place(placement),
            tuple(notices),
        )


def _stop_an_idle_engine() -> bool:
    stopped = False
    for engine in resident.residents():
        if stopped or engine.status.clients:
            engine.close()
        else:
            stopped = engine.stop(only_if_idle=True)
    return stopped
