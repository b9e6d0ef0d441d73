"""Limiting a reply that far outruns the baseline's, which would hold up a whole search."""

from collections.abc import Callable

from thinkchat.backends.events import Notice
from thinkchat.generate.events import Event, Spliced
from thinkchat.generate.fold import Fold
from thinkchat.generate.policies import ANSWER_ROOM
from thinkchat.generate.verdicts import Policy, Splice, Stop, Verdict

_AT_LEAST = 2048  # Tokens that any thought may have: the baseline may be a short one.


class EndRunaway(Policy):
    """Wraps up such a thought, and cuts off such an answer.

    `baseline` gives that one's tokens, and None while it is unfinished or if there is none.
    """

    def __init__(self, wrap_up: str, baseline: Callable[[], int | None]) -> None:
        self.cut_off = False
        self._wrap_up, self._baseline = wrap_up, baseline
        self._spent, self._thought = False, 0

    def watch(self, event: Event | None, reply: Fold) -> Verdict:
        if isinstance(event, Spliced) and self._spent:
            why = "since it took over twice the baseline's tokens"
            return Notice(f"The reasoning was wrapped up, {why}.")
        written, baseline = reply.usage.generated or 0, self._baseline()
        limit = None if baseline is None else max(_AT_LEAST, 2 * baseline)
        if reply.closed:
            self.cut_off = limit is not None and written >= max(limit, self._thought) + ANSWER_ROOM
            return Stop() if self.cut_off else None
        self._thought = written
        self._spent = bool(limit and written >= limit)
        return Splice(self._wrap_up, "budget") if self._spent else None
