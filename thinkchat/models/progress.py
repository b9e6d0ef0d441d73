"""What a pull tells its caller while it works."""

from collections.abc import Callable
from dataclasses import dataclass


@dataclass(frozen=True)
class PullProgress:
    """`done` and `total` count bytes; `total` is None while nothing can be measured."""

    stage: str
    done: int = 0
    total: int | None = None


Report = Callable[[PullProgress], None]
