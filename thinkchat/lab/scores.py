"""Runs as rows of the results, and what rows add up to."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

from thinkchat.chat.figures import as_json
from thinkchat.judge.checks import CHECK
from thinkchat.lab.experiment import Experiment, Run
from thinkchat.lab.stats import case_interval, mean

Row = dict[str, Any]


def row_of(experiment: Experiment, run: Run, **figures: object) -> Row:
    return {
        "case": run.case + 1,
        "prompt": experiment.plan.cases[run.case].prompt,
        "seed": experiment.plan.seed(run.repeat),
        **figures,
        "total_tokens": None if run.failed else run.tokens,
        "result": as_json(run.message, None),
    }


def scored(experiment: Experiment, run: Run, **figures: object) -> Row:
    """A reply with no verdict counts as wrong: left out, it would flatter the arm that gave it."""
    found = experiment.judgement(run)
    verdict = {"correct": None if run.failed else bool(found.passed), "concluded": found.concluded}
    return row_of(
        experiment, run, **figures, **verdict, reason=found.reason, check=CHECK[found.passed]
    )


def by_prompt(rows: Iterable[Row], key: str) -> list[list[float]]:
    """The known values, grouped for an interval. Cases with one prompt are not independent."""
    groups = defaultdict[str, list[float]](list)
    for row in rows:
        if row[key] is not None:
            groups[row["prompt"]].append(row[key])
    return list(groups.values())


def means(**groups: list[list[float]]) -> Row:
    """Each figure's mean, and all their intervals under `intervals`."""
    figures: Row = {
        name: mean([value for values in cases for value in values])
        for name, cases in groups.items()
    }
    return figures | {"intervals": {name: case_interval(cases) for name, cases in groups.items()}}


def accuracy_and_tokens(rows: Sequence[Row], limit: int | None) -> Row:
    """`at_limit` counts the thoughts wrapped up at `limit`, at the context's end or as runaways."""
    rows = [row for row in rows if row["correct"] is not None]
    replies = [row["result"] for row in rows]
    return {
        "cases": len({row["case"] for row in rows}),
        "runs": len(rows),
        "cut_off": sum(reply["finish"] == "length" for reply in replies),
        "at_limit": sum(_at_limit(row, limit) for row in rows),
        "tokens_estimated": any("generated" in each["usage"]["estimated"] for each in replies),
    } | means(accuracy=by_prompt(rows, "correct"), mean_tokens=by_prompt(rows, "total_tokens"))


def _at_limit(row: Row, limit: int | None) -> bool:
    own = row["budget"] is not None and (limit is None or row["budget"] < limit)
    return row["result"]["reasoning_end"] == "budget" and not own


def grouped(rows: Iterable[Row], key: str) -> defaultdict[Any, list[Row]]:
    groups = defaultdict[Any, list[Row]](list)
    for row in rows:
        groups[row[key]].append(row)
    return groups
