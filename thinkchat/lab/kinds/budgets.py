"""Accuracy against the thinking budget. Arm n has the nth budget, and the last is the longest."""

from functools import partial
from itertools import takewhile
from statistics import fmean

from msgspec.structs import asdict

from thinkchat.core.prefill import Preset
from thinkchat.lab.experiment import Experiment, Plan, Run
from thinkchat.lab.report.results import (
    Analysis,
    Curve,
    RatePlot,
    Score,
    Summary,
    Table,
    could_overturn,
    is_right,
    limit_notes,
    score,
    scored_row,
    verdict_notes,
)
from thinkchat.lab.schedule import Schedule, repeats_of, sharing_thoughts
from thinkchat.lab.stats import ENOUGH_CASES, gain_in_words, gain_interval, grouped


class BudgetScore(Score, frozen=True):
    """The score at one budget, which is None for no budget."""

    budget: int | None


class BudgetSummary(Summary, frozen=True):
    """The scores of a budget sweep, shortest first."""

    budgets: list[BudgetScore]

    def plot(self) -> RatePlot:
        tokens = [arm.mean_tokens.value or 0 for arm in self.budgets]
        shares = [count / max(tokens) if count else None for count in tokens]
        curves = [
            Curve("accuracy", "▲", "green", [arm.accuracy.value for arm in self.budgets]),
            Curve("share of the tokens", "●", "cyan", shares),
        ]
        ticks = ["none" if arm.budget is None else str(arm.budget) for arm in self.budgets]
        return RatePlot("thinking budget", ticks, curves)


def arm_name(plan: Plan, arm: int) -> str:
    return "no budget" if plan.budgets[arm] is None else f"budget {plan.budgets[arm]}"


def arm_preset(plan: Plan, arm: int) -> Preset:
    return Preset(budget=plan.budgets[arm])


def schedule(experiment: Experiment) -> Schedule:
    plan = experiment.plan
    arms = {arm: Preset(budget=budget) for arm, budget in reversed(list(enumerate(plan.budgets)))}
    jobs = (
        job for case, repeat in repeats_of(plan) for job in sharing_thoughts(case, repeat, arms)
    )
    return Schedule.of(experiment, jobs)


def analyse(experiment: Experiment) -> Analysis:
    plan, runs = experiment.plan, experiment.in_order()
    by_arm = grouped((run.arm, run) for run in runs if not run.failed)
    scores = [
        BudgetScore(**asdict(score(experiment, by_arm[arm], budget)), budget=budget)
        for arm, budget in enumerate(plan.budgets)
    ]
    cells = [
        ["none" if arm.budget is None else f"{arm.budget:,}", str(arm.runs), *arm.cells]
        for arm in scores
    ]
    columns = ["Budget", "Runs", "Accuracy", "Tokens"]
    table = Table(columns, cells, [(None, (arm,)) for arm in range(len(scores))])
    limit, notes = plan.token_limit, limit_notes(experiment, scores)
    if limit and any((budget or 0) > limit for budget in plan.budgets):
        notes += f" A budget above the limit of {limit:,} tokens acts as that limit."
    return Analysis(
        BudgetSummary(scores),
        [scored_row(experiment, run, budget=plan.budgets[run.arm]) for run in runs],
        [table, notes, *verdict_notes(experiment, runs)],
        _finding(experiment, scores, by_arm),
    )


def _gains(
    experiment: Experiment, runs: list[Run], longest: list[Run], luck: bool | None = None
) -> list[float]:
    """In accuracy, case by case.

    Unread runs are left out, or with `luck` count for the shorter budget, and without it against.
    """

    def shares(side: list[Run], unread: bool | None) -> dict[str, float]:
        verdicts = ((experiment.problem(run), is_right(experiment, run, unread)) for run in side)
        read = grouped((prompt, right) for prompt, right in verdicts if right is not None)
        return {prompt: fmean(rights) for prompt, rights in read.items()}

    mine, theirs = shares(runs, luck), shares(longest, None if luck is None else not luck)
    return [mine[prompt] - theirs[prompt] for prompt in mine if prompt in theirs]


def _finding(experiment: Experiment, scores: list[BudgetScore], runs: dict[int, list[Run]]) -> str:
    last, longest = len(scores) - 1, scores[-1]
    if len({arm.runs for arm in scores}) > 1 or not longest.runs:
        return "The budgets have yet to be run on the same cases."
    accuracy, unread = (
        [arm.accuracy.value or 0 for arm in scores],
        sum(arm.unread for arm in scores),
    )
    if not (any(accuracy) or unread):
        return "No reply was right, so the budgets cannot be told apart."
    name, enough, said = arm_name(experiment.plan, last), longest.cases >= ENOUGH_CASES, []

    def beside(arm: int) -> str:
        tokens, most = scores[arm].mean_tokens.value, longest.mean_tokens.value
        gain = gain_interval(_gains(experiment, runs[arm], runs[last]))
        return (
            f"Budget {scores[arm].budget} was right in {accuracy[arm]:.0%} of its runs against "
            f"{accuracy[last]:.0%} ({gain_in_words(gain)})"
        ) + (f", on {tokens / most:.0%} of the tokens." if tokens and most else ".")

    def keeps_up(luck: bool, arm: int) -> bool:
        """On few cases, any loss at all would pass for chance."""
        gains = _gains(experiment, runs[arm], runs[last], luck)
        return round(sum(gains), 6) >= 0 or (enough and gain_interval(gains)[1] >= 0)

    close, at_best = (
        list(takewhile(partial(keeps_up, luck), reversed(range(last)))) for luck in (False, True)
    )
    if close != at_best or not any(accuracy) or any(arm.unread == arm.runs for arm in scores):
        return could_overturn(unread)
    if close:
        shortest = scores[close[-1]].budget
        said += [f"Budgets from {shortest} up were not clearly behind {name}.", beside(close[-1])]
    elif last:
        said += [f"The next shorter budget was behind {name}.", beside(last - 1)]
    if not enough:
        said.append(f"There are too few cases ({longest.cases}) to rely on the figures.")
    return " ".join(said)
