"""What the engine runs on: the GPUs, the free memory and the threads."""

import ctypes
import os
import subprocess
import sys
from typing import NamedTuple

from thinkchat.support import records
from thinkchat.support.child import Child, Parent, first_packet

_DISCRETE, _INTEGRATED = 1, 2  # ggml_backend_dev_type
_FEW_CORES = 4  # The engine takes them all.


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


def waiting_variables() -> dict[str, str]:
    """For the engine's environment, which OpenMP reads as it loads.

    A step has hundreds of barriers. Where another program holds a thread's core, the others spin
    for milliseconds at each by default. If they soon sleep instead, that thread gets their core.
    """
    chosen = {"GOMP_SPINCOUNT", "OMP_WAIT_POLICY"} & os.environ.keys()
    return {} if chosen or cores() > _FEW_CORES else {"GOMP_SPINCOUNT": "1000"}


def favour_batches() -> None:
    """This process's engines will spin as by default, since sleeping slows many lanes down."""
    if waiting_variables():
        os.environ["GOMP_SPINCOUNT"] = "300000"
