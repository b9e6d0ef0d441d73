"""Judging that may never end, run in a child process that an alarm can stop.

Both an expression such as 9^{9^{9^9}} and a pattern that backtracks stay inside one native call,
which no thread can interrupt.
"""

import atexit
import contextlib
import queue
import re
import resource
import signal
import threading
from functools import lru_cache

from thinkchat.child import Child, Json, Parent
from thinkchat.errors import ThinkchatError

MATHS_LIMIT_S = 5
PATTERN_LIMIT_S = 1


class _Sandbox:
    """One process serves every thread, and is replaced when a job kills it."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._child: Child | None = None
        self._answers: queue.SimpleQueue[Json | None] = queue.SimpleQueue()
        atexit.register(self._close)

    def ask(self, job: Json) -> bool | None:
        with self._lock:
            if not (self._child and self._child.alive):
                self._close()
                self._answers = queue.SimpleQueue()
                self._child = Child(__name__, self._answers.put)
            try:
                self._child.send(job)
                answer = self._answers.get()
            except KeyboardInterrupt:
                self._close()
                raise
            if answer is not None:
                return bool(answer["holds"])
            if self._child.died_of(signal.SIGPROF):
                return None
            raise ThinkchatError(f"The judge crashed ({self._child.cause_of_death()}).")

    def _close(self) -> None:
        if self._child:
            self._child.close()


_sandbox = _Sandbox()


# Reports judge every reply again each time that they are drawn.
@lru_cache(maxsize=2**15)
def equivalent(first: str, second: str) -> bool | None:
    """Whether two LaTeX expressions are mathematically the same; None if time ran out."""
    return _sandbox.ask({"expressions": [first, second], "seconds": MATHS_LIMIT_S})


@lru_cache(maxsize=2**15)
def matches(pattern: str, text: str) -> bool | None:
    """Whether the pattern is found in the text; None if time ran out."""
    return _sandbox.ask({"pattern": pattern, "text": text, "seconds": PATTERN_LIMIT_S})


def _limit(seconds: float) -> None:
    """Processor time, so that a busy machine gives the same verdicts. The signal kills."""
    signal.setitimer(signal.ITIMER_PROF, seconds)


def _compare(expressions: list[str], seconds: float) -> bool:
    from math_verify import LatexExtractionConfig, parse, verify  # type: ignore[import-untyped]

    _limit(seconds)
    first, second = (
        parse(rf"$\boxed{{{each}}}$", [LatexExtractionConfig()], parsing_timeout=None)
        for each in expressions
    )
    # verify is not symmetric: it reads "x = 2" as 2 on one side only.
    return any(verify(*pair, timeout_seconds=None) for pair in ((first, second), (second, first)))


def main() -> None:
    with contextlib.suppress(ValueError, OSError):  # macOS refuses this limit.
        resource.setrlimit(resource.RLIMIT_AS, (2**31, 2**31))
    parent = Parent()
    for job in parent:
        if "pattern" in job:
            _limit(job["seconds"])
            holds = bool(re.search(job["pattern"], job["text"]))
        else:
            holds = _compare(job["expressions"], job["seconds"])
        _limit(0)
        parent.send({"holds": holds})
