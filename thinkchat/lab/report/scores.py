"""Accuracy and tokens, as a budget sweep and `tune` both report them.

A reply with no verdict counts as wrong: left out, it would flatter the arm that gave it.
"""

from collections.abc import Iterable, Sequence

from thinkchat.judge.checks import CHECK
from thinkchat.lab.experiment import Experiment, Run
from thinkchat.lab.report.results import (
    INTERVALS,
    Figures,
    Json,
    estimate_text,
    rate_text,
    run_row,
)
from thinkchat.lab.stats import Estimate, estimate
from thinkchat.text import counted

COUNTS_AS_WRONG = "has a reply that was not judged, and counts as wrong"
_FEW_CUT_OFF = 0.1  # Of the runs.


class Score(Figures, frozen=True):
    """One arm's accuracy and cost, over the runs that did not fail.

    `at_limit` counts the thoughts wrapped up at the token limit, at the context's end, in a loop
    or as runaways.
    """

    cases: int
    runs: int
    cut_off: int
    at_limit: int
    tokens_estimated: bool
    accuracy: Estimate
    mean_tokens: Estimate

    @property
    def cells(self) -> list[str]:
        tokens = estimate_text(self.mean_tokens)
        return [rate_text(self.accuracy), f"~{tokens}" if self.tokens_estimated else tokens]


def is_right(experiment: Experiment, run: Run) -> bool:
    return bool(experiment.judgement(run).passed)


def score(experiment: Experiment, runs: Iterable[Run], budget: int | None) -> Score:
    """`budget` is the arm's own, at which a thought does not count as at the limit."""
    runs, limit = [run for run in runs if not run.failed], experiment.plan.token_limit
    own_budget = budget is not None and (limit is None or budget < limit)
    ends = [run.reply.reasoning_end for run in runs]
    return Score(
        cases=len({run.case for run in runs}),
        runs=len(runs),
        cut_off=sum(run.reply.finish == "length" for run in runs),
        at_limit=ends.count("loop") + (0 if own_budget else ends.count("budget")),
        tokens_estimated=any(run.tokens_estimated for run in runs),
        accuracy=estimate((experiment.prompt(run), is_right(experiment, run)) for run in runs),
        mean_tokens=estimate((experiment.prompt(run), run.tokens) for run in runs),
    )


def scored_row(experiment: Experiment, run: Run, **columns: object) -> Json:
    found = experiment.judgement(run)
    return run_row(
        experiment,
        run,
        **columns,
        correct=None if run.failed else bool(found.passed),
        concluded=found.concluded,
        reason=found.reason,
        check=CHECK[found.passed],
    )


def limit_notes(experiment: Experiment, scores: Sequence[Score]) -> str:
    limit = experiment.plan.token_limit
    wrapped_up, cut_off = sum(arm.at_limit for arm in scores), sum(arm.cut_off for arm in scores)
    cause = "The token limit" if limit else "The guard against endless replies"
    if limit and any(run.reply.reasoning_end == "loop" for run in experiment.runs.values()):
        cause += " and the guard against loops"
    notes = [INTERVALS]
    if wrapped_up:
        notes.append(f"{cause} wrapped up {counted(wrapped_up, 'thought')}.")
    if cut_off:
        notes.append(f"{cause} cut off {counted(cut_off, 'answer')}, counted as wrong.")
    if cut_off > _FEW_CUT_OFF * sum(arm.runs for arm in scores):
        remedy = "raise the limit" if limit else "set a token limit of your own"
        notes.append(f"That may have decided the result, so {remedy}.")
    return " ".join(notes)
