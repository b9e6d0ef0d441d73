"""What an experiment has yet to run, in the form that the runner takes."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass

from thinkchat.lab.experiment import Experiment, Key, Plan
from thinkchat.prefill import CUE, Preset


@dataclass(frozen=True)
class Trial:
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


@dataclass(frozen=True)
class Job:
    """Trials that run in turn in one lane, so that each finds the last one's tokens cached.

    `then` blocks, and gives the trials that depend on these: about `expected` runs.
    """

    trials: list[Trial]
    then: Callable[[], list[Trial]] | None = None
    expected: int = 0


def missing(experiment: Experiment, trials: Iterable[Trial]) -> Iterator[Key]:
    return (key for trial in trials for key in trial.keys if not experiment.has(key))


@dataclass(frozen=True)
class Agenda:
    """`later` estimates the runs that can be planned only once these jobs are done."""

    jobs: list[Job]
    missing: list[Key]
    later: int

    @classmethod
    def of(cls, experiment: Experiment, jobs: Iterable[Job], later: int = 0) -> "Agenda":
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


def sharing_thoughts(case: int, repeat: int, arms: Mapping[int, Preset]) -> list[Job]:
    """The first arm, which thinks the longest, does so for all that have no prefill."""
    first, *others = (Trial((case, repeat, arm), preset) for arm, preset in arms.items())
    forks = [each for each in others if not each.preset.prefill and each.preset.cue == CUE]
    trunk = Trial(first.key, first.preset, forks=tuple(forks))
    return [Job([trunk]), *(Job([each]) for each in others if each not in forks)]
