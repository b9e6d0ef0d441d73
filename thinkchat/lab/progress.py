"""How far a running experiment is, and how long the rest will take."""

import time
from collections import Counter
from collections.abc import Iterable

from thinkchat.generate.fold import Fold
from thinkchat.lab.agenda import Agenda
from thinkchat.lab.experiment import Experiment, Key, Run

_OVERRUN = 1.5  # A reply that is already long is taken to go on for half as long again.
_LONG = 1000  # Tokens, from which a reply is shown: it may be what the others are waiting for.


def duration(seconds: float) -> str:
    minutes = round(seconds / 60)
    if seconds < 90:
        return f"{max(1, round(seconds))} s"
    return f"{minutes} min" if minutes < 90 else f"{minutes // 60} h {minutes % 60} min"


class Progress:
    """The time left is reckoned in tokens, since one arm can cost a hundred times another."""

    def __init__(self, experiment: Experiment) -> None:
        self.done = 0
        self.writing: set[Fold] = set()
        self._missing, self._later = Counter[int](), 0
        self._runs, self._tokens = Counter[int](), Counter[int]()  # For each arm.
        self._began, self._written = time.monotonic(), 0
        for run in experiment.runs.values():
            self._count(run)

    @property
    def total(self) -> int:
        return self.done + self._missing.total() + self._later

    @property
    def place(self) -> str:
        """A tilde marks a total that depends on results to come."""
        return f"{self.done}/{'~' * bool(self._later)}{self.total}"

    def take_up(self, agenda: Agenda) -> None:
        self._missing, self._later = Counter(arm for _, _, arm in agenda.missing), agenda.later

    def planned(self, keys: Iterable[Key], expected: int) -> None:
        """These runs take the place of so many that were only expected."""
        self._missing.update(arm for _, _, arm in keys)
        self._later -= expected

    def saved(self, run: Run) -> None:
        self._written += self._count(run)
        self._missing[run.arm] -= not run.failed

    def _count(self, run: Run) -> int:
        if run.failed:
            return 0
        tokens = (run.reply.usage.generated or 0) - run.reused
        self.done += 1
        self._runs[run.arm] += 1
        self._tokens[run.arm] += tokens
        return tokens

    @property
    def _under_way(self) -> int:
        return sum(fold.usage.generated or 0 for fold in self.writing)

    @property
    def tokens_per_s(self) -> float:
        return (self._written + self._under_way) / max(time.monotonic() - self._began, 1e-6)

    @property
    def seconds_left(self) -> float | None:
        if not (self.done and self.tokens_per_s):
            return None
        usual = self._tokens.total() / self.done
        tokens = self._later * usual + sum(
            count * (self._tokens[arm] / self._runs[arm] if self._runs[arm] else usual)
            for arm, count in self._missing.items()
        )
        # Short replies end first, so those that have ended make the rest look too short.
        lengths = [max(usual, _OVERRUN * (fold.usage.generated or 0)) for fold in self.writing]
        fairer = (self._tokens.total() + sum(lengths)) / (self.done + len(lengths))
        not_begun = max(0, tokens - usual * len(lengths)) * fairer / (usual or 1)
        left = not_begun + sum(lengths) - self._under_way
        return left / self.tokens_per_s if left > 0 else None

    @property
    def time_left(self) -> str:
        seconds = self.seconds_left
        return "time left unknown" if seconds is None else f"about {duration(seconds)} left"

    def __str__(self) -> str:
        longest = max((fold.usage.generated or 0 for fold in self.writing), default=0)
        long = f", one at {longest:,} tokens" * (longest >= _LONG)
        pace = f"{len(self.writing)} writing{long} · {self.tokens_per_s:.1f} tokens/s"
        return f"{self.place} runs · {pace} · {self.time_left}"
