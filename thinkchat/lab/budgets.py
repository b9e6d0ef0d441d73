"""Accuracy against the thinking budget. Arm n has the nth budget, and the last is the longest."""

from itertools import takewhile
from statistics import fmean

from thinkchat.lab.agenda import Agenda, repeats_of, sharing_thoughts
from thinkchat.lab.experiment import Experiment, Plan
from thinkchat.lab.scores import Row, accuracy_and_tokens, grouped, scored
from thinkchat.lab.stats import ENOUGH_CASES, Interval, gain_in_words, gain_interval
from thinkchat.prefill import Preset


def budget_name(budget: int | None) -> str:
    return "no budget" if budget is None else f"budget {budget}"


def arm_name(plan: Plan, arm: int) -> str:
    return budget_name(plan.budgets[arm])


def agenda(experiment: Experiment) -> Agenda:
    plan = experiment.plan
    arms = {arm: Preset(budget=budget) for arm, budget in reversed(list(enumerate(plan.budgets)))}
    jobs = (job for each in repeats_of(plan) for job in sharing_thoughts(*each, arms))
    return Agenda.of(experiment, jobs)


def _rates(runs: list[Row]) -> dict[str, float]:
    cases = grouped((run for run in runs if run["correct"] is not None), "prompt")
    return {prompt: fmean(run["correct"] for run in each) for prompt, each in cases.items()}


def _gain(runs: list[Row], longest: list[Row]) -> Interval:
    """In accuracy, case by case."""
    mine, theirs = _rates(runs), _rates(longest)
    return gain_interval([mine[prompt] - theirs[prompt] for prompt in mine if prompt in theirs])


def _finding(rows: list[Row], groups: dict[int | None, list[Row]]) -> str:
    *shorter, longest = rows
    if len({row["runs"] for row in rows}) > 1 or not longest["runs"]:
        return "The budgets have yet to be run on the same cases."
    if not any(row["accuracy"] for row in rows):
        return "No reply was right, so the budgets cannot be told apart."
    name, enough, said = budget_name(longest["budget"]), longest["cases"] >= ENOUGH_CASES, []
    gains = {it["budget"]: _gain(groups[it["budget"]], groups[longest["budget"]]) for it in shorter}

    def beside(row: Row) -> str:
        tokens, most = row["mean_tokens"], longest["mean_tokens"]
        return (
            f"Budget {row['budget']} was right in {row['accuracy']:.0%} of its runs against "
            f"{longest['accuracy']:.0%} ({gain_in_words(gains[row['budget']])})"
        ) + (f", on {tokens / most:.0%} of the tokens." if tokens and most else ".")

    def keeps_up(row: Row) -> bool:
        """On few cases, any loss at all would pass for chance."""
        return row["accuracy"] >= longest["accuracy"] or (enough and gains[row["budget"]][1] >= 0)

    if close := list(takewhile(keeps_up, reversed(shorter))):
        said += [f"Budgets from {close[-1]['budget']} up were not clearly behind {name}."]
        said += [beside(close[-1])]
    elif shorter:
        said += [f"The next shorter budget was behind {name}."]
        said += [beside(shorter[-1])]
    if not enough:
        said += [f"There are too few cases ({longest['cases']}) to rely on the figures."]
    return " ".join(said)


def results(experiment: Experiment) -> Row:
    plan = experiment.plan
    runs = [
        scored(experiment, run, budget=plan.budgets[run.arm])
        for _, run in sorted(experiment.runs.items())
    ]
    groups, limit = grouped(runs, "budget"), plan.settings.sampling.max_tokens
    rows = [{"budget": it} | accuracy_and_tokens(groups[it], limit) for it in plan.budgets]
    return {"budgets": rows, "finding": _finding(rows, groups), "runs": runs}
