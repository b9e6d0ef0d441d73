"""How many threads the engine runs, and how they wait for each other."""

import os
import subprocess
import sys

_FEW_CORES = 4  # The engine takes them all.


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
