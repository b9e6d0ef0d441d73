"""An experiment's results as tables and sentences, which each output format then lays out."""

from dataclasses import dataclass
from typing import Any

from thinkchat import records
from thinkchat.chat.figures import UNKNOWN, percent
from thinkchat.lab.compare import compare_results
from thinkchat.lab.experiment import Experiment
from thinkchat.lab.sweep import sweep_results
from thinkchat.text import one_line

Results = dict[str, Any]


@dataclass(frozen=True)
class Table:
    columns: list[str]
    rows: list[list[str]]


def results_of(experiment: Experiment) -> Results:
    plan = experiment.plan
    about = {
        "kind": plan.kind,
        "title": plan.title,
        "model": plan.model,
        "sampling": records.dump(plan.settings.sampling),
        "done": experiment.done,
        "total": plan.total,
    }
    return about | (compare_results if plan.kind == "compare" else sweep_results)(experiment)


def heading(results: Results) -> str:
    limit = results["sampling"]["max_tokens"]
    parts = [f"{results['kind']}: {results['title']}", results["model"]]
    parts += [f"limit {limit:,} tokens"] if limit else []
    if results["done"] < results["total"]:
        parts.append(f"unfinished ({results['done']} of {results['total']} runs)")
    return " · ".join(parts)


def sections(results: Results) -> list[Table | str]:
    return _compare(results) if results["kind"] == "compare" else _sweep(results)


def _number(value: float | None, digits: int = 0) -> str:
    return UNKNOWN if value is None else f"{value:,.{digits}f}"


def _with_interval(row: Results, key: str, digits: int = 0) -> str:
    interval = row["intervals"][key]
    spread = f" ({' to '.join(_number(end, digits) for end in interval)})" if interval else ""
    return _number(row[key], digits) + spread


def _rate(row: Results, key: str) -> str:
    interval = row["intervals"][key]
    return percent(row[key]) + (
        f" ({interval[0] * 100:.0f}–{interval[1] * 100:.0f})" if interval else ""
    )


def _arm(arm: Results) -> str:
    tokens = "~" * ("generated" in arm["usage"]["estimated"]) + _number(arm["usage"]["generated"])
    parts = [tokens, f"{_number(arm['timing']['wall_s'], 1)} s", arm["finish"], arm["check"]]
    return ", ".join(parts + ["leak"] * arm["leaked"])


def _compare(results: Results) -> list[Table | str]:
    several = len(results["presets"]) > 1
    pairs = Table(
        ["#", "Prompt", *["Preset"] * several, "Baseline", "Primed", "Outcome"],
        [
            [
                str(pair["case"]),
                one_line(pair["prompt"], 40),
                *[pair["preset"]] * several,
                *(_arm(pair["baseline"]), _arm(pair["primed"]), pair["outcome"]),
            ]
            for pair in results["pairs"]
        ],
    )
    parts: list[Table | str] = [pairs, "Each side: generated tokens, wall time, finish, check."]
    for name, summary in results["presets"].items():
        tokens = [_with_interval(summary, f"{kind}_tokens_saved") for kind in ("mean", "median")]
        walls = [_with_interval(summary, f"{kind}_wall_delta_s", 2) for kind in ("mean", "median")]
        label = "Tokens (estimated)" if summary["tokens_estimated"] else "Tokens"
        columns = [f"Saved by {name}", "Mean (95% interval)", "Median (95% interval)"]
        parts.append(Table(columns, [[label, *tokens], ["Seconds", *walls]]))
        parts.append(
            "Pairs: {pairs}. Judged: {judged}. Regressions: {regressions}. Improvements: "
            "{improvements}. Leaked think tags: {leaks}. Cut off by the token limit: "
            "{cut_off}.".format(**summary)
        )
    if several:
        rows = [
            [
                str(rank),
                row["preset"],
                f"{row['passes']} of {row['judged']}",
                _number(row["mean_tokens"]),
            ]
            for rank, row in enumerate(results["ranking"], 1)
        ]
        parts.append(Table(["Rank", "Preset", "Passes (of judged)", "Mean tokens"], rows))
    return parts


def _sweep(results: Results) -> list[Table | str]:
    rates = {
        "consistency": "Answer follows",
        "reasoning_consistency": "Thought follows",
        "accuracy": "Accuracy",
        "recovery": "Recovery",
    }
    rows = [
        [
            *(str(row["steps"]), f"{row['judged']} of {row['runs']}"),
            *(_rate(row, key) for key in rates),
            _with_interval(row, "mean_tokens"),
        ]
        for row in results["lengths"]
    ]
    return [
        Table(["Steps", "Judged", *rates.values(), "Tokens"], rows),
        "Follows: the consistency rate, judged on the answer and on the reasoning. In brackets: "
        "95% intervals. An answer that is cut off or missing is not judged.",
        results["finding"],
    ]
