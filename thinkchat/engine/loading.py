"""Starting an engine on the best placement that really loads."""

import re
import signal
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from thinkchat.core.config import Config
from thinkchat.core.settings import Source
from thinkchat.engine import packets
from thinkchat.engine.client import EngineProcess
from thinkchat.engine.fit import Fit, Placement
from thinkchat.engine.install import build
from thinkchat.models.header import Header
from thinkchat.support.errors import ThinkchatError
from thinkchat.support.files import MB

_ABOUT_MEMORY = re.compile(r"(?i)alloc|memory")


class LoadedEngine(NamedTuple):
    """A loaded engine, and what the user should know of how it runs."""

    loaded: packets.Loaded
    fit: Fit
    placement: Placement
    notices: list[str]


def _misbuilt(fault: str) -> str:
    command = build.rebuild_command(build.machine_gpu())
    return f"This build of the engine {fault}. Build it again with: {command}"


def _in_bytes(megabytes: int | None) -> int | None:
    return None if megabytes is None else megabytes * MB


class Loader:
    """Loads one model, each time in a new `process`, since a GPU that is full can abort one."""

    def __init__(self, source: Source, config: Config) -> None:
        self._source, self._config = source, config
        self._kernels_crashed = False  # As pip's own build does on AMX: see kernels.cmake.
        self._on_gpu = 0  # Bytes of the placement that ran last.
        self._too_much: int | None = None  # So many have killed an engine.
        self.process: EngineProcess | None = None

    async def load(self, path: Path, header: Header) -> LoadedEngine:
        """After a death in mid-run, less goes on the GPU than did before."""
        if self._on_gpu and self.process and self._lacked_memory(self.process):
            self._too_much = self._on_gpu
        self._on_gpu = 0
        attempts: Iterator[Placement] | None = None
        while True:
            self.process = process = EngineProcess()
            placement = None
            try:
                with process.call(packets.ListDevices()) as call:
                    memory = (await call.expect(packets.Devices)).memory
                    fit = Fit(header, self._source, memory, self._config.lanes)
                    placement = next(attempts := attempts or fit.attempts(self._too_much))
                    call.send(self._command(path, placement))
                    return self._started(await call.expect(packets.Loaded), fit, placement)
            except BaseException as error:
                process.child.close()
                if not isinstance(error, ThinkchatError):
                    raise
                if process.child.died_of(signal.SIGILL):
                    if self._kernels_crashed:
                        raise ThinkchatError(_misbuilt("cannot run on this processor")) from None
                    self._kernels_crashed, attempts = True, None
                elif not (placement and placement.gpu_layers):
                    raise
                elif not _ABOUT_MEMORY.search(str(error).replace(str(path.resolve()), "")):
                    raise ThinkchatError(f"{error} --gpu-layers 0 runs without the GPU.") from None

    @staticmethod
    def _lacked_memory(process: EngineProcess) -> bool:
        return not process.child.alive and bool(
            _ABOUT_MEMORY.search(process.child.cause_of_death())
        )

    def _command(self, path: Path, placement: Placement) -> packets.Load:
        source, config = self._source, self._config
        return packets.Load(
            str(path.resolve()),
            placement,
            source.kv_cache,
            source.threads,
            lanes=config.lanes or placement.lanes,
            checkpoint_bytes=_in_bytes(config.checkpoint_mb),
            parked_bytes=_in_bytes(config.parked_mb),
            snapshot_bytes=config.snapshot_mb * MB,
            plain_kernels=self._kernels_crashed,
        )

    def _started(self, loaded: packets.Loaded, fit: Fit, placement: Placement) -> LoadedEngine:
        self._on_gpu = fit.gpu_bytes(placement)
        notices = list(fit.notices(placement))
        if self._kernels_crashed:
            notices.append(
                _misbuilt("crashes in its fastest kernels here, so it runs without them")
            )
        return LoadedEngine(loaded, fit, placement, notices)
