"""The real worker, told that it has a GPU on which only so many layers fit."""

import os

from thinkchat.engine import devices, native, worker
from thinkchat.support.errors import ThinkchatError

RealModel = native.Model


def model(path, context, gpu_layers, threads, lanes, **more):
    if gpu_layers > int(os.environ["LAYERS_THAT_FIT"]):
        if gpu_layers % 2:
            os._exit(134)  # As when a GPU library aborts.
        raise ThinkchatError("out of memory")
    return RealModel(path, context, 0, threads, lanes)


def main():
    free = os.environ.get("GPU_FREE")
    devices.measure_memory = lambda: devices.Memory(10**10, ("Test GPU",), free and int(free))
    native.Model = model
    worker.main()
