"""The real worker, on a build that has instructions which the processor refuses."""

import os
import signal

from thinkchat.engine import native, worker

RealModel = native.Model


def model(*arguments, **options):
    if os.environ["CRASHING_KERNELS"] == "all" or not options["plain_kernels"]:
        os.kill(os.getpid(), signal.SIGILL)
    return RealModel(*arguments, **options)


def main():
    native.Model = model
    worker.main()
