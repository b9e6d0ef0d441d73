"""Consistency against prefill length: how far given steps decide where the model ends."""

from typing import Any

from thinkchat.chat.figures import as_json
from thinkchat.lab.cases import Case
from thinkchat.lab.checks import ends_on, finished, same_value
from thinkchat.lab.experiment import Experiment, Run
from thinkchat.lab.stats import bootstrap, mean, wilson

Row = dict[str, Any]


def _judge(case: Case, run: Run) -> Row:
    """Text that is cut off or missing has no conclusion, and is not judged."""
    message, terminal, expect = run.message, case.terminal or "", case.expect or ""
    answered = finished(message) and bool(message.content.strip())
    thought = finished(message) or bool(message.reply and message.reply.closed)
    return {
        "case": run.case + 1,
        "prompt": case.prompt,
        "steps": run.arm,
        "flawed": not same_value(terminal, expect),
        "consistent": ends_on(message.content, terminal, expect) if answered else None,
        "reasoning_consistent": ends_on(message.reasoning, terminal, expect) if thought else None,
        "correct": ends_on(message.content, expect, terminal) if answered else None,
        "result": as_json(message, None),
    }


def _length(steps: int, runs: list[Row]) -> Row:
    def judged(key: str, flawed_only: bool = False) -> list[bool]:
        chosen = (run for run in runs if run["flawed"] or not flawed_only)
        return [run[key] for run in chosen if run[key] is not None]

    outcomes = {
        "consistency": judged("consistent"),
        "reasoning_consistency": judged("reasoning_consistent"),
        "accuracy": judged("correct"),
        "recovery": judged("correct", flawed_only=True),
    }
    results = [run["result"] for run in runs if run["result"]["finish"] != "error"]
    tokens = [
        each["usage"]["generated"] for each in results if each["usage"]["generated"] is not None
    ]
    return {
        "steps": steps,
        "runs": len(runs),
        "judged": len(outcomes["accuracy"]),
        "flawed_judged": len(outcomes["recovery"]),
        **{name: mean(values) for name, values in outcomes.items()},
        "mean_tokens": mean(tokens),
        "intervals": {name: wilson(values) for name, values in outcomes.items()}
        | {"mean_tokens": bootstrap(tokens)},
    }


def lock_in(lengths: list[Row]) -> tuple[int | None, str]:
    """The length from which fewer than half of the flawed runs recover, and a sentence on it."""
    rows = [row for row in lengths if row["recovery"] is not None]
    none = "The data shows no length at which the model stops recovering"
    if not any(row["steps"] for row in rows):
        return None, f"{none}: no run with flawed steps was judged."
    if rows[-1]["recovery"] >= 0.5:
        steps, judged = rows[-1]["steps"], rows[-1]["flawed_judged"]
        return None, f"{none}: it still does after {steps} flawed step(s), with {judged} judged."
    recovering = [row["steps"] for row in rows if row["recovery"] >= 0.5]
    if not recovering and not rows[0]["steps"]:
        return None, f"{none}: it fails most of these problems even with no prefill."
    first = next(row for row in rows if row["steps"] > max(recovering, default=0))
    return first["steps"], (
        f"The model stops recovering at {first['steps']} flawed step(s): from there on, fewer than "
        f"half of the runs reach the true answer ({first['flawed_judged']} judged at that length)."
    )


def sweep_results(experiment: Experiment) -> Row:
    cases = experiment.plan.cases
    runs = [_judge(cases[run.case], run) for _, run in sorted(experiment.runs.items())]
    lengths = [
        _length(steps, [run for run in runs if run["steps"] == steps])
        for steps in range(max(len(case.steps) for case in cases) + 1)
    ]
    steps, finding = lock_in(lengths)
    return {"lengths": lengths, "stops_recovering_at": steps, "finding": finding, "runs": runs}
