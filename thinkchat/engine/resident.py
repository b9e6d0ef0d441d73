"""Finding the engines that are running, and ending them.

Each listens on a socket in a folder that only the user can enter. Whoever connects is handed the
engine's log, and then its status. That much, and the request to stop, must stay the same in every
version, so that any thinkchat can list and end any engine.
"""

import hashlib
import json
import os
import socket
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from importlib.util import find_spec
from pathlib import Path
from typing import IO, Any

import msgspec

from thinkchat.core.config import folder
from thinkchat.engine.devices import Memory, free_memory
from thinkchat.support.child import Line
from thinkchat.support.errors import ThinkchatError

_ANSWER_PATIENCE_S, _SAVE_PATIENCE_S = 10, 60
_LONGEST_ADDRESS = 100  # Bytes, which is about all that a socket's path may have.
_CHOOSE_GPUS = "CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "GGML_VK_VISIBLE_DEVICES"


class Attached(msgspec.Struct, frozen=True):
    """A client, by its command."""

    name: str
    pid: int

    def __str__(self) -> str:
        return f"{self.name} (pid {self.pid})"


class EngineStatus(msgspec.Struct, frozen=True):
    """What an engine says of itself. One that does not answer has only a `pid`."""

    pid: int
    version: str = ""
    model: str = ""
    options: dict[str, Any] = {}
    place: str = ""
    context: int | None = None
    lanes: int | None = None
    busy_lanes: int | None = None
    gpu_bytes: int = 0
    free_before: dict[str, Any] = {}
    clients: tuple[Attached, ...] = ()
    leaves_in_s: float | None = None
    leaving: bool = False

    @property
    def users(self) -> str:
        names = list(map(str, self.clients))
        return " and ".join(filter(None, [", ".join(names[:-1]), *names[-1:]]))


def _digest(*values: object) -> str:
    return hashlib.sha256(json.dumps(values).encode()).hexdigest()[:8]


def engines_folder() -> Path:
    """Machines may share a home folder. A Mac's name changes with its network."""
    return folder("cache") / "engines" / _digest(sys.platform == "darwin" or socket.gethostname())


def address_of(model: Path) -> Path:
    """The engine's socket, less its pid. Other GPUs get another engine."""
    return engines_folder() / _digest(str(model.resolve()), *map(os.environ.get, _CHOOSE_GPUS))


def version_for(model: Path) -> str:
    """Changes with the code, the native library and the model. A number alone often does not."""
    return _digest(_code_version(), _stamp(model.resolve()))


@cache
def _code_version() -> str:
    package, binding = Path(__file__).parents[1], find_spec("llama_cpp")
    files = [*package.glob("engine/*.py"), *package.glob("core/*.py")]
    files += [*package.glob("prompt/**/*.py"), *package.glob("support/*.py")]
    files += Path(binding.origin).parent.glob("lib/*llama*") if binding and binding.origin else ()
    return _digest(sorted(map(_stamp, files)))


def _stamp(path: Path) -> tuple[str, int, int]:
    status = path.stat()
    return str(path), status.st_size, status.st_mtime_ns


@contextmanager
def short_path(path: Path) -> Iterator[str]:
    """A way to the file that is short enough for a socket."""
    if len(os.fsencode(path)) <= _LONGEST_ADDRESS:
        yield str(path)
        return
    with tempfile.TemporaryDirectory(dir="/tmp") as near:
        Path(near, "to").symlink_to(path.parent)
        yield str(Path(near, "to", path.name))


class Resident:
    """A connection to a running engine, which does not count as a client until it attaches."""

    def __init__(self, path: Path) -> None:
        """Blocks. Raises OSError if the engine has gone."""
        self.status = EngineStatus(int(path.stem.rpartition("-")[2]))
        self.log: IO[bytes] | None = None
        self.line = Line(link := socket.socket(socket.AF_UNIX))
        try:
            link.settimeout(_ANSWER_PATIENCE_S)
            with short_path(path) as address:
                link.connect(address)
            with suppress(TimeoutError):
                for handle in socket.recv_fds(link, 1, 1)[1]:
                    self.log = os.fdopen(handle, "rb")
                if (said := next(self.line, None)) is None:
                    raise ConnectionResetError
                self.status = msgspec.convert(said, EngineStatus)
                link.settimeout(None)
        except OSError:
            self.close()
            raise

    def close(self) -> None:
        self.line.close()
        if self.log:
            self.log.close()

    def stop(self, only_if_idle: bool = False) -> bool:
        """Blocks until its memory is free. False if it has clients, and stays for them."""
        import psutil

        answers = bool(self.status.version)
        self.line.send({"stop": "idle" if only_if_idle else "now"})
        stays = next(self.line, {}).get("stays") if answers else only_if_idle
        self.close()
        if stays:
            return False
        with suppress(psutil.NoSuchProcess):
            process = psutil.Process(self.status.pid)
            deadline = time.monotonic() + (_SAVE_PATIENCE_S if answers else 0)
            # Its parent may be slow to collect it, so it is no use to wait for that.
            while process.status() != psutil.STATUS_ZOMBIE:
                if time.monotonic() > deadline:
                    process.kill()
                time.sleep(0.02)
        return True


def residents(address: Path | None = None) -> list[Resident]:
    """All, or the one at that address. Blocks, and clears away the sockets of killed ones."""
    found = []
    for path in sorted(engines_folder().glob(f"{address.name if address else '*'}-*.socket")):
        try:
            found.append(Resident(path))
        except ConnectionRefusedError:
            with suppress(OSError):
                path.unlink()
        except (FileNotFoundError, ConnectionError):
            pass
        except OSError as error:
            raise ThinkchatError(f"Cannot reach the engine at {path}: {error}.") from None
    return found


def statuses() -> list[EngineStatus]:
    found = residents()
    for resident in found:
        resident.close()
    return [resident.status for resident in found]


def memory_for(model: Path | None = None) -> Memory:
    """What is free, or would be once the idle engines, and the model's own, had given way."""
    known = [free_memory()]
    for status in statuses():
        if not status.clients or (model and status.model == str(model.resolve())):
            with suppress(msgspec.ValidationError):
                known.append(msgspec.convert(status.free_before, Memory))
    return max(known, key=lambda memory: memory.cpu_free + (memory.gpu_free or 0))
