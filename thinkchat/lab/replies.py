"""The replies of an experiment, as a list to choose from."""

from dataclasses import dataclass

from thinkchat.chat import figures
from thinkchat.judge.checks import CHECK
from thinkchat.lab.experiment import Experiment, Run
from thinkchat.lab.kinds import arm_name
from thinkchat.lab.report import Pick
from thinkchat.text import one_line


@dataclass(frozen=True, eq=False)
class Listed:
    """`label` holds all that a reply can be looked for by."""

    run: Run
    prompt: str
    name: str
    label: str
    detail: str
    verdict: str


def _entry(experiment: Experiment, run: Run) -> Listed:
    plan, found = experiment.plan, experiment.judgement(run)
    prompt, word = plan.cases[run.case].prompt, CHECK[found.passed]
    arm = arm_name(plan, run.arm) + f", seed {plan.seed(run.repeat)}" * (plan.repeats > 1)
    reason = found.reason or (found.concluded and f"concluded {one_line(found.concluded)}")
    if found.passed is None and plan.kind in ("budgets", "tune"):
        reason = f"{reason}, which counts as wrong"
    return Listed(
        run,
        prompt,
        name=f"Case {run.case + 1} · {arm}",
        label=f"{run.case + 1}. {one_line(prompt, 20)} · {arm} · {word}",
        detail=figures.tokens(figures.count(run.reply.usage, "generated")),
        verdict=f"{word.capitalize()}{f': {reason}' if reason else ''}.",
    )


def listed(experiment: Experiment, pick: Pick | None = None) -> list[Listed]:
    """Blocks while they are judged."""
    case, arms = pick or (None, None)
    return [
        _entry(experiment, run)
        for _, run in sorted(experiment.runs.items())
        if case in (None, run.case) and (arms is None or run.arm in arms)
    ]
