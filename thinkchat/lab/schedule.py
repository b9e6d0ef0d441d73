"""What an experiment has yet to run, how that is handed out, and how long it will take."""

import asyncio
import time
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager

from thinkchat.core.prefill import BASELINE, Preset
from thinkchat.generate.reply_builder import ReplyBuilder
from thinkchat.lab.experiment import Experiment, Key, Plan, Run
from thinkchat.support.records import Record

_OVERRUN = 1.5  # A reply that is already long is taken to go on for half as long again.
_LONG = 1000  # Tokens, from which a reply is shown: it may be what the others are waiting for.
_FORKS_MAY_SET = (
    *("name", "description", "sampling"),
    *("budget", "wrap_up", "exit_when_sure", "agree", "settle"),
)


class Trial(Record, frozen=True):
    """One reply to write. It is also the run of its `twins`, which would ask for the same.

    Its `forks` are arms that differ only in where they end the thought, and so can share it.
    """

    key: Key
    preset: Preset
    twins: tuple[Key, ...] = ()
    forks: tuple["Trial", ...] = ()

    @property
    def keys(self) -> list[Key]:
        return [self.key, *self.twins, *(fork.key for fork in self.forks)]


class Job(Record, frozen=True):
    """Trials that run in turn in one lane, so that each finds the last one's tokens cached.

    `then` blocks, and gives the trials that depend on these: about `expected` runs.
    """

    trials: list[Trial]
    then: Callable[[], list[Trial]] | None = None
    expected: int = 0


def missing(experiment: Experiment, trials: Iterable[Trial]) -> Iterator[Key]:
    return (key for trial in trials for key in trial.keys if not experiment.has(key))


class Schedule(Record, frozen=True):
    """The jobs to do now. `later` estimates the runs that can be planned only after them."""

    jobs: list[Job]
    missing: list[Key]
    later: int

    @classmethod
    def of(cls, experiment: Experiment, jobs: Iterable[Job], later: int = 0) -> "Schedule":
        """What is done already is left out."""
        left, keys = [], list[Key]()
        for job in jobs:
            wanted = list(missing(experiment, job.trials))
            if wanted or job.then:
                left.append(job)
                keys += wanted
        return cls(left, keys, later + sum(job.expected for job in left))

    @property
    def finished(self) -> bool:
        return not self.jobs


def repeats_of(plan: Plan, cases: Iterable[int] | None = None) -> list[tuple[int, int]]:
    """Each case and repeat. Every case is run once before any is run again."""
    chosen = range(len(plan.cases)) if cases is None else list(cases)
    return [(case, repeat) for repeat in range(plan.repeats) for case in chosen]


def _only_ends(preset: Preset) -> bool:
    return preset.replace(**{name: getattr(BASELINE, name) for name in _FORKS_MAY_SET}) == BASELINE


def sharing_thoughts(case: int, repeat: int, arms: Mapping[int, Preset]) -> list[Job]:
    """The first arm, which thinks the longest, does so for all that only end the thought."""
    first, *others = (Trial((case, repeat, arm), preset) for arm, preset in arms.items())
    forks = [trial for trial in others if _only_ends(trial.preset)]
    trunk = Trial(first.key, first.preset, forks=tuple(forks))
    return [Job([trunk]), *(Job([trial]) for trial in others if trial not in forks)]


def forking_the_baseline(job: Job) -> Job:
    """The job, with the arms that only end the thought as forks of the baseline's."""
    trunk = next((trial for trial in job.trials if trial.preset == BASELINE), None)
    forks = [trial for trial in job.trials if trial.preset != BASELINE and _only_ends(trial.preset)]
    if not (trunk and forks):
        return job
    others = (trial for trial in job.trials if trial is not trunk and trial not in forks)
    return job.replace(trials=[trunk.replace(forks=tuple(forks)), *others])


class JobQueue:
    """Hands the jobs to the lanes.

    With `sharing`, a lane that finds no job takes a trial from the one that has most left, so that
    none stands idle while a long job goes on.
    """

    def __init__(self, jobs: Iterable[Job], sharing: bool) -> None:
        self._jobs, self._sharing = iter(jobs), sharing
        self._rests: list[deque[Trial]] = []
        self._held = 0
        self._news = asyncio.Event()

    async def next_job(self) -> Job | None:
        if job := next(self._jobs, None):
            return job
        while self._sharing and self._held:
            if rest := max(self._rests, key=len, default=None):
                return Job([rest.pop()])
            self._news.clear()
            await self._news.wait()
        return None

    @contextmanager
    def holding(self) -> Iterator[None]:
        """While a lane holds a job, more trials may yet come to be shared."""
        self._held += 1
        try:
            yield
        finally:
            self._held -= 1
            self._news.set()

    def in_turn(self, trials: Iterable[Trial]) -> Iterator[Trial]:
        """Those of the trials that no other lane has taken by the time that their turn comes."""
        rest = deque(trials)
        self._rests = [*filter(None, self._rests), rest]
        self._news.set()
        while rest:
            yield rest.popleft()


def _duration(seconds: float) -> str:
    minutes = round(seconds / 60)
    if seconds < 90:
        return f"{max(1, round(seconds))} s"
    return f"{minutes} min" if minutes < 90 else f"{minutes // 60} h {minutes % 60} min"


class ExperimentProgress:
    """How far a running experiment is, and how long the rest will take.

    The time left is reckoned in tokens, since one arm can cost a hundred times another.
    """

    def __init__(self, experiment: Experiment) -> None:
        self.done = 0
        self.unasked = 0  # Unread replies that the model is now being asked about.
        self.writing: set[ReplyBuilder] = set()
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
        return f"{self.done}/{'~' if self._later else ''}{self.total}"

    def take_up(self, schedule: Schedule) -> None:
        self._missing, self._later = Counter(arm for _, _, arm in schedule.missing), schedule.later

    def planned(self, keys: Iterable[Key], expected: int) -> None:
        """These runs take the place of so many that were only expected."""
        self._missing.update(arm for _, _, arm in keys)
        self._later -= expected

    def saved(self, run: Run) -> None:
        self._written += self._count(run)
        if not run.failed:
            self._missing[run.arm] -= 1

    def _count(self, run: Run) -> int:
        if run.failed:
            return 0
        tokens = (run.reply.usage.generated or 0) - run.reused
        self.done += 1
        self._runs[run.arm] += 1
        self._tokens[run.arm] += tokens
        return tokens

    @property
    def _lengths(self) -> list[int]:
        return [so_far.usage.generated or 0 for so_far in self.writing]

    @property
    def tokens_per_s(self) -> float:
        return (self._written + sum(self._lengths)) / max(time.monotonic() - self._began, 1e-6)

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
        lengths = [max(usual, _OVERRUN * length) for length in self._lengths]
        fairer = (self._tokens.total() + sum(lengths)) / (self.done + len(lengths))
        not_begun = max(0, tokens - usual * len(lengths)) * fairer / (usual or 1)
        left = not_begun + sum(lengths) - sum(self._lengths)
        return left / self.tokens_per_s if left > 0 else None

    @property
    def time_left(self) -> str:
        seconds = self.seconds_left
        return "time left unknown" if seconds is None else f"about {_duration(seconds)} left"

    def __str__(self) -> str:
        if self.unasked:
            return f"{self.place} runs · asking the model about {self.unasked} unread"
        longest = max(self._lengths, default=0)
        long = f", one at {longest:,} tokens" if longest >= _LONG else ""
        pace = f"{len(self.writing)} writing{long} · {self.tokens_per_s:.1f} tokens/s"
        return f"{self.place} runs · {pace} · {self.time_left}"
