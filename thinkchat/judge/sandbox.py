"""Judging that may never end, run in a child process that a timer can stop.

Both an expression such as 9^{9^{9^9}} and a pattern that backtracks stay inside one native call,
which no thread can interrupt.
"""

import contextlib
import re
import resource
import signal
from dataclasses import replace
from functools import lru_cache
from typing import Any

from thinkchat.support.child import Child, Json, Parent, Sandbox
from thinkchat.support.errors import ThinkchatError

MATHS_LIMIT_S = 5
PATTERN_LIMIT_S = 1
_sandbox = Sandbox(__name__)


def _ask(job: Json) -> bool | None:
    result = _sandbox.run(job)
    if not isinstance(result, Child):
        return bool(result["holds"])
    if result.died_of(signal.SIGPROF):
        return None
    raise ThinkchatError(f"The judge crashed ({result.cause_of_death()}).")


# Reports judge every reply again each time that they are drawn.
@lru_cache(maxsize=2**15)
def equivalent(first: str, second: str) -> bool | None:
    """Whether two LaTeX expressions are mathematically the same; None if time ran out."""
    return _ask({"expressions": [first, second], "seconds": MATHS_LIMIT_S})


@lru_cache(maxsize=2**15)
def matches(pattern: str, text: str) -> bool | None:
    """Whether the pattern is found in the text; None if time ran out."""
    return _ask({"pattern": pattern, "text": text, "seconds": PATTERN_LIMIT_S})


def _limit(seconds: float) -> None:
    """Processor time, so that a busy machine gives the same verdicts. The signal kills."""
    signal.setitimer(signal.ITIMER_PROF, seconds)


def _compare(expressions: list[str], seconds: float) -> bool:
    from math_verify import LatexExtractionConfig, parse, verify  # type: ignore[import-untyped]

    _limit(seconds)
    # Its own removal of units would also take variables, as in 2ab.
    cleaning = replace(LatexExtractionConfig().normalization_config, units=False)
    reading = [LatexExtractionConfig(normalization_config=cleaning)]
    first, second = (
        parse(rf"$\boxed{{{latex}}}$", reading, parsing_timeout=None) for latex in expressions
    )
    if first and second and _differ_in_size(first[0], second[0]):
        return False
    # verify is not symmetric: it reads "x = 2" as 2 on one side only.
    return any(verify(*pair, timeout_seconds=None) for pair in ((first, second), (second, first)))


def _differ_in_size(first: Any, second: Any) -> bool:
    """math-verify rounds to some decimals, which would make all very small numbers the same."""
    from sympy import Eq, Tuple  # type: ignore[import-untyped]

    one, other = (value.rhs if isinstance(value, Eq) else value for value in (first, second))
    if isinstance(one, Tuple) and isinstance(other, Tuple):
        return any(map(_differ_in_size, one, other))
    if not all(getattr(value, "is_number", False) for value in (one, other)):
        return False
    with contextlib.suppress(TypeError):  # Such as 0/0, which has no size.
        size = max(abs(one.evalf()), abs(other.evalf()))
        return bool(size < 0.01 and abs((one - other).evalf()) > size / 10**4)
    return False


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
