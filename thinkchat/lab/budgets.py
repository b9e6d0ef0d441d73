"""Accuracy against the thinking budget. Arm n has the nth budget, and the last is the longest."""

from thinkchat.lab.agenda import Agenda, repeats_of, sharing_thoughts
from thinkchat.lab.experiment import Experiment, Plan
from thinkchat.lab.scores import Row, accuracy_and_tokens, grouped, scored
from thinkchat.lab.stats import ENOUGH_CASES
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


def _finding(rows: list[Row]) -> str:
    longest = rows[-1]
    if len({row["runs"] for row in rows}) > 1 or not longest["runs"]:
        return "The budgets have yet to be run on the same cases."
    if not any(row["accuracy"] for row in rows):
        return "No reply was right, so the budgets cannot be told apart."
    name = budget_name(longest["budget"])
    enough = longest
    for row in reversed(rows):
        if row["accuracy"] < longest["accuracy"]:
            break
        enough = row
    if enough is longest:
        finding = f"The next shorter budget was right less often than {name}." * bool(rows[1:])
    else:
        finding = f"Every budget from {enough['budget']} up was right at least as often as {name}."
        if enough["mean_tokens"] and longest["mean_tokens"]:
            share = enough["mean_tokens"] / longest["mean_tokens"]
            finding += f" Budget {enough['budget']} took {share:.0%} as many tokens."
    if longest["cases"] < ENOUGH_CASES:
        finding += f" There are too few cases ({longest['cases']}) to rely on the figures."
    return finding.strip()


def results(experiment: Experiment) -> Row:
    plan = experiment.plan
    runs = [
        scored(experiment, run, budget=plan.budgets[run.arm])
        for _, run in sorted(experiment.runs.items())
    ]
    groups, limit = grouped(runs, "budget"), plan.settings.sampling.max_tokens
    rows = [{"budget": it} | accuracy_and_tokens(groups[it], limit) for it in plan.budgets]
    return {"budgets": rows, "finding": _finding(rows), "runs": runs}
