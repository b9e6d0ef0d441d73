"""What the engine runs on: the GPUs, the free memory and the threads."""

import ctypes
import os
import subprocess
import sys
import time
from typing import NamedTuple

from thinkchat.support import records
from thinkchat.support.child import Child, Parent, first_packet

_DISCRETE, _INTEGRATED = 1, 2  # ggml_backend_dev_type
_FEW_CORES = 4  # The engine takes them all.
_LOOK_EVERY_S = 0.5


class Memory(records.Record, frozen=True):
    """Free bytes. `gpu_free` is the sum over the GPUs, or None if they do not tell.

    Where there are several, `each_free` has their own figures. With `unified`, the GPU's memory
    is the CPU's. `fault` is why a build for GPUs has found none.
    """

    cpu_free: int
    gpus: tuple[str, ...] = ()
    gpu_free: int | None = None
    each_free: tuple[int, ...] = ()
    unified: bool = False
    fault: str = ""


class _Gpu(NamedTuple):
    name: str
    free: int
    total: int
    integrated: bool


def _gpus() -> list[_Gpu]:
    from llama_cpp._ggml import libggml as ggml

    ggml.ggml_backend_dev_count.restype = ctypes.c_size_t
    ggml.ggml_backend_dev_get.restype = ctypes.c_void_p
    ggml.ggml_backend_dev_description.restype = ctypes.c_char_p
    found: dict[int, list[_Gpu]] = {_DISCRETE: [], _INTEGRATED: []}
    for index in range(ggml.ggml_backend_dev_count()):
        device = ctypes.c_void_p(ggml.ggml_backend_dev_get(ctypes.c_size_t(index)))
        if (kind := ggml.ggml_backend_dev_type(device)) in found:
            free, total = ctypes.c_size_t(), ctypes.c_size_t()
            ggml.ggml_backend_dev_memory(device, ctypes.byref(free), ctypes.byref(total))
            name = ggml.ggml_backend_dev_description(device).decode(errors="replace")
            found[kind].append(_Gpu(name, free.value, total.value, kind == _INTEGRATED))
    return found[_DISCRETE] or found[_INTEGRATED]  # As llama.cpp chooses.


def usable_gpus() -> list[str]:
    """Their names. Loads the native library: call it in the engine's process."""
    return [gpu.name for gpu in _gpus()]


def _cpu_free() -> int:
    import psutil

    return int(psutil.virtual_memory().available)


def measure_memory() -> Memory:
    """What is free now. Loads the native library too."""
    gpus = _gpus()
    frees = tuple(gpu.free for gpu in gpus) if all(gpu.total for gpu in gpus) else ()
    # Metal calls Apple's own GPUs discrete.
    unified = any(gpu.integrated or gpu.name.startswith("Apple") for gpu in gpus)
    names = tuple(gpu.name for gpu in gpus)
    return Memory(_cpu_free(), names, sum(frees) if frees else None, frees, unified)


def free_memory() -> Memory:
    """For any process: asks a child. Without a working engine there is no GPU to count on."""
    said = first_packet(__name__)
    return Memory(_cpu_free()) if isinstance(said, Child) else records.load(Memory, said)


def main() -> None:
    Parent().send(records.dump(measure_memory()))


def cores() -> int:
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1


def default_threads() -> int:
    if sys.platform == "darwin":  # A step waits for its slowest thread: use no efficiency core.
        query = ["sysctl", "-n", "hw.perflevel0.physicalcpu", "hw.physicalcpu"]
        if counts := subprocess.run(query, capture_output=True, check=False).stdout.split():
            return int(counts[0])
    count = cores()
    # Beyond a few, half are usually second threads of a core, which only slow decoding down.
    return count if count <= _FEW_CORES else max(_FEW_CORES, count // 2)


class SpareCores:
    """How many of the engine's `most` threads would each have a core, while other programs run.

    A step has hundreds of barriers. If one thread must share its core, all the others spin for
    milliseconds at each, and the engine all but stops.
    """

    def __init__(self, most: int) -> None:
        self._most = self._count = most
        self._since: tuple[float, float] | None = None

    def rest(self) -> None:
        """What happens while the engine is idle, such as a command's start, says nothing."""
        self._since = None

    def count(self) -> int:
        """Call it between steps."""
        now = time.monotonic()
        if not self._since or now - self._since[0] >= _LOOK_EVERY_S:
            others_s = _busy_s() - time.process_time()
            if self._since:
                taken = (others_s - self._since[1]) / (now - self._since[0])
                self._count = max(1, min(self._most, round(cores() - taken)))
            self._since = now, others_s
        return self._count


def _busy_s() -> float:
    """The time for which this process's cores have worked, less that of low priority."""
    import psutil

    times = psutil.cpu_times(percpu=True)
    own = os.sched_getaffinity(0) if sys.platform == "linux" else range(len(times))
    return float(sum(spent.user + spent.system for core, spent in enumerate(times) if core in own))
