"""An experiment's results as tables and sentences, which each output format then lays out."""

from dataclasses import dataclass, field
from string import ascii_letters
from typing import Any

from thinkchat import records
from thinkchat.chat.figures import UNKNOWN, percent
from thinkchat.lab.experiment import Experiment
from thinkchat.lab.kinds import KINDS, agenda_of
from thinkchat.text import counted, one_line

Results = dict[str, Any]
Pick = tuple[int | None, tuple[int, ...]]  # The runs of these arms, in one case or in all.
_INTERVALS = "In brackets: 95% intervals."
_NOT_JUDGED = "An answer that is cut off or concludes nothing is not judged."
_FEW_CUT_OFF = 0.1  # Of the runs.


@dataclass(frozen=True)
class Table:
    """`picks` has the runs behind each row, where the table leads to them.

    `decisive`: it holds the figures of the finding.
    """

    columns: list[str]
    rows: list[list[str]]
    picks: list[Pick] = field(default_factory=list)
    decisive: bool = False


def results_of(experiment: Experiment) -> Results:
    """Blocks while the replies are judged. While it is unfinished, `total` can be an estimate."""
    plan, agenda, done = experiment.plan, agenda_of(experiment), experiment.done
    about = {
        "kind": plan.kind,
        "title": plan.title,
        "model": plan.model,
        "sampling": records.dump(plan.settings.sampling),
        "done": done,
        "total": done + len(agenda.missing) + agenda.later,
    }
    return about | KINDS[plan.kind].results(experiment)


def heading(results: Results) -> str:
    limit = results["sampling"]["max_tokens"]
    parts = [f"{results['kind']}: {results['title']}", results["model"]]
    limited = "thought limit" if KINDS[results["kind"]].must_answer else "limit"
    parts += [f"{limited} {limit:,} tokens"] if limit else []
    if results["done"] < results["total"]:
        parts.append(f"unfinished ({results['done']} of {results['total']} runs)")
    return " · ".join(parts)


def sections(results: Results) -> list[Table | str]:
    by_kind = {
        "compare": _compare,
        "sweep": _sweep,
        "budgets": _budgets,
        "lock-in": _lock_in,
        "tune": _tune,
    }
    return [section for section in by_kind[results["kind"]](results) if section]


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
    seconds = f"{_number(arm['timing']['wall_s'], 1)} s" + "*" * arm["timing"]["shared"]
    parts = [tokens, seconds, arm["finish"], arm["check"]]
    return ", ".join(parts + ["leak"] * arm["leaked"])


def _compare(results: Results) -> list[Table | str]:
    several = len(results["presets"]) > 1
    arms = {name: arm for arm, name in enumerate(["baseline", *results["presets"]])}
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
        [(pair["case"] - 1, (0, arms[pair["preset"]])) for pair in results["pairs"]],
    )
    legend = "Each side: generated tokens, wall time, finish, check."
    if results["summary"]["times_shared"]:
        legend += " * The run shared the device with others; --parallel 1 gives clean times."
    parts: list[Table | str] = [pairs, legend, *_unchecked(results)]
    for name, summary in results["presets"].items():
        tokens = [_with_interval(summary, f"{kind}_tokens_saved") for kind in ("mean", "median")]
        walls = [_with_interval(summary, f"{kind}_wall_delta_s", 2) for kind in ("mean", "median")]
        label = "Tokens (estimated)" if summary["tokens_estimated"] else "Tokens"
        columns = [f"Saved by {name}", "Mean (95% interval)", "Median (95% interval)"]
        parts.append(
            Table(
                columns,
                [[label, *tokens], ["Seconds" + " (shared)" * summary["times_shared"], *walls]],
            )
        )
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
        picks: list[Pick] = [(None, (arms[row["preset"]],)) for row in results["ranking"]]
        parts.append(Table(["Rank", "Preset", "Passes (of judged)", "Mean tokens"], rows, picks))
    return parts


def _unchecked(results: Results) -> list[str]:
    """The cases whose check could not be applied to a finished reply, with the reason."""
    if results["kind"] == "compare":
        checked = [pair for pair in results["pairs"] if pair["has_check"]]
        replies = [(pair["case"], pair[key]) for pair in checked for key in ("baseline", "primed")]
        what = "was not judged"
    else:
        replies = [(run["case"], run["result"] | run) for run in results["runs"]]
        what = "has a reply that was not judged, and counts as wrong"
    reasons = {
        f"Case {case} {what}: {reply['reason']}."
        for case, reply in replies
        if reply["check"] == "not judged" and reply["finish"] == "stop"
    }
    return sorted(reasons)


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
    picks: list[Pick] = [(None, (row["steps"],)) for row in results["lengths"]]
    return [
        Table(["Steps", "Judged", *rates.values(), "Tokens"], rows, picks),
        "Follows: the consistency rate, judged on the model's own words in the answer and in the "
        f"reasoning. Recovery counts only lengths that hold the flaw. {_INTERVALS} {_NOT_JUDGED}",
        results["finding"],
    ]


def _lock_in(results: Results) -> list[Table | str]:
    rates = {"recovery": "Recovery", "control": "Control", "consistency": "Follows the flaw"}
    lengths, workings = results["lengths"], results["workings"]
    rows = [
        [
            *(f"+{row['steps']}", f"{row['flawed_judged']} of {row['flawed_runs']}"),
            *(_rate(row, key) for key in rates),
            _with_interval(row, "mean_tokens"),
        ]
        for row in lengths
    ]
    picks: list[Pick] = [(None, (2 * row["steps"] + 1, 2 * row["steps"] + 2)) for row in lengths]
    kind = "worked solutions" if workings["origin"] == "solution" else "thoughts of the model's"
    wrong = f"{workings['wrong']} were wrong, and " * (workings["origin"] == "thought")
    return [
        Table(["Past the flaw", "Judged", *rates.values(), "Tokens"], rows, picks),
        f"Of {workings['tried']} {kind}, {wrong}{workings['corrupted']} could be corrupted. The "
        f"control is the accuracy with the same steps uncorrupted. {_INTERVALS} {_NOT_JUDGED}",
        results["finding"],
    ]


def _scores(row: Results) -> list[str]:
    tokens = "~" * row["tokens_estimated"] + _with_interval(row, "mean_tokens")
    return [_rate(row, "accuracy"), tokens]


def _limits(rows: list[Results], limit: int | None) -> str:
    made, cut = (sum(row[key] for row in rows) for key in ("at_limit", "cut_off"))
    cause = "The token limit" if limit else "The guard against endless replies"
    notes = [f"{cause} wrapped up {counted(made, 'thought')}."] * bool(made)
    notes += [f"{cause} cut off {counted(cut, 'answer')}, counted as wrong."] * bool(cut)
    if cut > _FEW_CUT_OFF * sum(row["runs"] for row in rows):
        remedy = "raise the limit" if limit else "set a token limit of your own"
        notes.append(f"That may have decided the result, so {remedy}.")
    return " ".join([_INTERVALS, *notes])


def _budgets(results: Results) -> list[Table | str]:
    budgets = results["budgets"]
    rows = [
        ["none" if row["budget"] is None else f"{row['budget']:,}", str(row["runs"]), *_scores(row)]
        for row in budgets
    ]
    picks: list[Pick] = [(None, (arm,)) for arm in range(len(budgets))]
    table = Table(["Budget", "Runs", "Accuracy", "Tokens"], rows, picks)
    limit = results["sampling"]["max_tokens"]
    notes = _limits(budgets, limit)
    if limit and any((row["budget"] or 0) > limit for row in budgets):
        notes += f" A budget above the limit of {limit:,} tokens acts as that limit."
    return [table, notes, *_unchecked(results), results["finding"]]


def letters(results: Results) -> dict[int, str]:
    """The candidates that have run, cheapest first, with their marks in the plot and the table."""
    rows = results["candidates"]
    arms = [arm for arm, row in enumerate(rows) if row["mean_tokens"] is not None]
    arms.sort(key=lambda arm: rows[arm]["mean_tokens"])
    return dict(zip(arms, ascii_letters + "+" * len(arms), strict=False))


def _tune(results: Results) -> list[Table | str]:
    candidates, marks, best = results["candidates"], letters(results), results["best"]
    rows = []
    for arm, mark in marks.items():
        row = candidates[arm]
        notes = ["winner"] * bool(arm and best and best["name"] == row["name"])
        notes += ["front"] * row["front"] + [f"dropped: {row['dropped']}"] * bool(row["dropped"])
        rows.append([f"{mark} {row['name']}", str(row["cases"]), *_scores(row), ", ".join(notes)])
    columns = ["Cases", "Accuracy", "Tokens"]
    arms = {row["name"]: arm for arm, row in enumerate(candidates)}
    final = {row["name"]: row for row in (results["baseline"], best) if row and row["runs"]}
    held_out = Table(
        ["Held out", *columns],
        [[name, str(row["cases"]), *_scores(row)] for name, row in final.items()],
        [(None, (arms[name],)) for name in final],
        decisive=True,
    )
    notes_on_limits = _limits([*candidates, *final.values()], results["sampling"]["max_tokens"])
    return [
        Table(["Search", *columns, ""], rows, [(None, (arm,)) for arm in marks]),
        held_out if final else "",
        f"Tokens include those of probes. {notes_on_limits}",
        *_unchecked(results),
        results["finding"],
    ]
