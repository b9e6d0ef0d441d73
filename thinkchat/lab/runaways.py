"""With no token limit, one reply that never ends would hold up a whole experiment."""

from collections.abc import Callable

from thinkchat.backends.events import Notice
from thinkchat.generate.events import Event, Spliced
from thinkchat.generate.fold import Fold
from thinkchat.generate.policies import ANSWER_ROOM, FlagLoops
from thinkchat.generate.verdicts import Policy, Splice, Stop, Verdict

_AT_LEAST = 2048  # Tokens that any thought may have: it can leave a loop, or beat a short baseline.


class EndRunaway(Policy):
    """Wraps up a thought that loops, and limits a reply that far outruns the baseline's.

    `baseline` gives that one's tokens, and None while it is unfinished or if there is none.
    """

    def __init__(self, wrap_up: str, baseline: Callable[[], int | None]) -> None:
        self.cut_off = False
        self._wrap_up, self._baseline, self._loops = wrap_up, baseline, FlagLoops()
        self._why, self._thought = "", 0

    def watch(self, event: Event | None, reply: Fold) -> Verdict:
        if isinstance(event, Spliced) and self._why:
            return Notice(f"The reasoning was wrapped up, since it {self._why}.")
        written, baseline = reply.usage.generated or 0, self._baseline()
        limit = None if baseline is None else max(_AT_LEAST, 2 * baseline)
        if reply.closed:
            self.cut_off = limit is not None and written >= max(limit, self._thought) + ANSWER_ROOM
            return Stop() if self.cut_off else None
        self._thought = written
        if written >= _AT_LEAST and self._loops.watch(event, reply):
            self._why = "went round in circles"
        elif limit and written >= limit:
            self._why = "took over twice the baseline's tokens"
        return Splice(self._wrap_up, "budget") if self._why else None
