"""The real worker, told that it has a GPU on which only so many layers fit."""

import os
import signal
import sys

from thinkchat.engine import devices, native, worker
from thinkchat.support.errors import ThinkchatError

RealModel = native.Model


def abort():
    """As a GPU's library does: its reason, where that was, and then ggml's own line."""
    reason = os.environ.get("GPU_ERROR", "out of memory")
    print(f"CUDA error: {reason}\n  device: 0\nggml-cuda.cu:96: fatal", file=sys.stderr, flush=True)
    os._exit(134)


def model(path, context, gpu_layers, threads, lanes, **more):
    if gpu_layers > int(os.environ["LAYERS_THAT_FIT"]):
        if gpu_layers % 2:
            abort()
        raise ThinkchatError(os.environ.get("GPU_ERROR", "out of memory"))
    return RealModel(path, context, 0, threads, lanes)


def main():
    free = os.environ.get("GPU_FREE")
    ram = int(os.environ.get("CPU_FREE", 10**10))
    devices.measure_memory = lambda: devices.Memory(ram, ("Test GPU",), free and int(free))
    native.Model = model
    signal.signal(signal.SIGUSR1, lambda *_: abort())
    worker.main()
