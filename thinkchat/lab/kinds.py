"""The kinds of experiment, each with what it runs and what its runs add up to."""

from collections.abc import Callable
from dataclasses import dataclass

from thinkchat.lab import budgets, compare, lock_in, sweep, tune
from thinkchat.lab.agenda import Agenda
from thinkchat.lab.experiment import Experiment, Kind, Plan
from thinkchat.lab.scores import Row


@dataclass(frozen=True)
class Method:
    """A kind is either `timed`, so that its arms must find the cache equally warm, or it scores
    accuracy: then a thought that reaches the token limit `must_answer`."""

    agenda: Callable[[Experiment], Agenda]
    results: Callable[[Experiment], Row]
    arm_name: Callable[[Plan, int], str]
    timed: bool = False

    @property
    def must_answer(self) -> bool:
        return not self.timed


def _preset_name(plan: Plan, arm: int) -> str:
    return plan.preset(arm).label


KINDS: dict[Kind, Method] = {
    "compare": Method(compare.agenda, compare.results, _preset_name, timed=True),
    "sweep": Method(sweep.agenda, sweep.results, sweep.arm_name, timed=True),
    "budgets": Method(budgets.agenda, budgets.results, budgets.arm_name),
    "lock-in": Method(lock_in.agenda, lock_in.results, lock_in.arm_name),
    "tune": Method(tune.agenda, tune.results, _preset_name),
}


def agenda_of(experiment: Experiment) -> Agenda:
    """Blocks, since what is left to run can depend on verdicts."""
    return KINDS[experiment.plan.kind].agenda(experiment)


def arm_name(plan: Plan, arm: int) -> str:
    return KINDS[plan.kind].arm_name(plan, arm)
