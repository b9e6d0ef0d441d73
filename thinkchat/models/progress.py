"""What a pull, or the engine's installation, tells its caller while it works."""

from collections.abc import Callable
from typing import Literal

from thinkchat.support.records import Record
from thinkchat.support.text import size_label


class PullProgress(Record, frozen=True):
    """How far a stage has come. `total` is None while nothing can be measured.

    Quantising takes the engine's library. A pull says so ahead with `needs_engine` "later", and
    expects the engine to be there once a report with "now" returns.
    """

    stage: str
    done: int = 0
    total: int | None = None
    unit: Literal["bytes", "steps"] = "bytes"
    needs_engine: Literal["later", "now"] | None = None

    @property
    def amount(self) -> str:
        if self.total is None:
            return ""
        if self.unit == "steps":
            return f"{self.done} of {self.total} steps"
        return f"{size_label(self.done)} of {size_label(self.total)}"

    @property
    def line(self) -> str:
        return f"{self.stage}: {self.amount}" if self.amount else self.stage


Report = Callable[[PullProgress], None]
