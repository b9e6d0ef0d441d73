"""Timing long jobs in short turns, so that a shared machine's changing speed hits all alike."""

import os
import signal
import time
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor, wait

TURN_S = 3


def speeds_in_turns(works: Mapping[int, Callable[[], int]]) -> list[float]:
    """Each work returns its tokens. The process that does it is stopped outside its turns."""
    spent = dict.fromkeys(works, 0.0)
    with ThreadPoolExecutor(len(works)) as pool:
        try:
            for process in works:
                os.kill(process, signal.SIGSTOP)
            jobs = {}
            while left := [it for it in works if it not in jobs or not jobs[it].done()]:
                for process in left:
                    began = time.perf_counter()
                    os.kill(process, signal.SIGCONT)
                    if process not in jobs:
                        jobs[process] = pool.submit(works[process])
                    wait([jobs[process]], TURN_S)
                    os.kill(process, signal.SIGSTOP)
                    spent[process] += time.perf_counter() - began
        finally:
            for process in works:
                os.kill(process, signal.SIGCONT)
    print("   ", *(f"[{jobs[it].result():,} tokens in {spent[it]:.1f} s]" for it in works))
    return [jobs[process].result() / spent[process] for process in works]
