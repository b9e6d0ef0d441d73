"""Consistency against prefill length, on steps written by hand. Arm n has the first n steps."""

from collections import defaultdict
from collections.abc import Sequence

from thinkchat.judge.checks import Case, conclusion, finished, same_value
from thinkchat.lab.agenda import Agenda, Job, Trial
from thinkchat.lab.experiment import Experiment, Key, Plan, Run
from thinkchat.lab.scores import Row, by_prompt, grouped, means, row_of
from thinkchat.prefill import Prefill, Preset
from thinkchat.text import counted


def arm_name(_plan: Plan, arm: int) -> str:
    return counted(arm, "step") if arm else "baseline"


def _problems(plan: Plan) -> list[list[int]]:
    """The cases, by prompt: a problem may stand in a sound and in a flawed form."""
    forms = defaultdict[str, list[int]](list)
    for index, case in enumerate(plan.cases):
        forms[case.prompt].append(index)
    return list(forms.values())


def agenda(experiment: Experiment) -> Agenda:
    """The forms of a problem share a run for as long as their steps are the same."""
    plan, jobs = experiment.plan, []
    for repeat in range(plan.repeats):
        for number, forms in enumerate(_problems(plan)):
            starts = defaultdict[tuple[str, ...], list[Key]](list)
            for case in forms:
                for arm in range(len(plan.cases[case].steps) + 1):
                    starts[plan.cases[case].steps[:arm]].append((case, repeat, arm))
            trials = [
                Trial(first, Preset(prefill=Prefill("\n".join(steps))), tuple(twins))
                for steps, (first, *twins) in starts.items()
            ]
            jobs.append(Job(trials[:: -1 if (number + repeat) % 2 else 1]))
    return Agenda.of(experiment, jobs)


def _truth(case: Case) -> str:
    return case.answer or case.expect or ""


def _flaw_step(case: Case, forms: Sequence[Case]) -> int | None:
    """The first length that is known to hold the flaw. None if the steps are sound."""
    if same_value(case.terminal or "", _truth(case)):
        return None
    sound = [each for each in forms if same_value(each.terminal or "", _truth(each))]
    if sound:
        lengths = range(1, len(case.steps) + 1)
        own = (n for n in lengths if all(each.steps[:n] != case.steps[:n] for each in sound))
        return next(own, len(case.steps))
    for length, step in enumerate(case.steps, 1):
        found = conclusion(step, case.prompt, like=case.terminal)
        if found and same_value(found, case.terminal or ""):
            return length
    return len(case.steps)


def judged(run: Run, case: Case, terminal: str) -> Row:
    """Only the model's own words are read. Where they conclude nothing, nothing is judged."""
    message, truth = run.message.message, _truth(case)
    answer = message.body.text_by("model") if finished(run.message) else ""
    thought = message.thought.text_by("model") if finished(run.message) or run.reply.closed else ""
    said, thinks = (conclusion(text, case.prompt, like=truth) for text in (answer, thought))
    return {
        "consistent": None if said is None else same_value(said, terminal),
        "reasoning_consistent": None if thinks is None else same_value(thinks, terminal),
        "correct": None if said is None else same_value(said, truth),
        "concluded": said,
    }


def _length(steps: int, runs: list[Row]) -> Row:
    flawed = [run for run in runs if run["holds_flaw"]]
    return {
        "steps": steps,
        "runs": len(runs),
        "judged": sum(run["correct"] is not None for run in runs),
        "flawed_judged": sum(run["correct"] is not None for run in flawed),
    } | means(
        consistency=by_prompt(runs, "consistent"),
        reasoning_consistency=by_prompt(runs, "reasoning_consistent"),
        accuracy=by_prompt(runs, "correct"),
        recovery=by_prompt(flawed, "correct"),
        mean_tokens=by_prompt(runs, "total_tokens"),
    )


def threshold(recovery: Sequence[float | None]) -> int | None:
    """The length from which fewer than half of the flawed runs recover."""
    found = None
    for length, rate in reversed(list(enumerate(recovery))):
        if rate is not None and rate >= 0.5:
            break
        found = found if rate is None else length
    return found


NO_LENGTH = "The data shows no length at which the model stops recovering"


def lock_in(lengths: list[Row], unaided: float | None = None) -> tuple[int | None, str]:
    """That length and a sentence on it. `unaided`: the flawed cases' accuracy with no prefill."""
    rows = [row for row in lengths if row["recovery"] is not None]
    if not rows:
        return None, f"{NO_LENGTH}: no run whose steps hold a flaw was judged."
    steps = threshold([row["recovery"] for row in lengths])
    if steps is None:
        last = rows[-1]
        return None, (
            f"{NO_LENGTH}: it still does with the flaw in {counted(last['steps'], 'step')}, with "
            f"{last['flawed_judged']} judged."
        )
    if steps == rows[0]["steps"] and (not steps or (unaided is not None and unaided < 0.5)):
        return None, f"{NO_LENGTH}: it fails most of these problems even with no prefill."
    return steps, (
        f"The model stops recovering at {counted(steps, 'prefilled step')}: from there on, "
        "fewer than half of the runs that hold a flaw reach the true answer "
        f"({lengths[steps]['flawed_judged']} judged at that length)."
    )


def results(experiment: Experiment) -> Row:
    cases, flaws = experiment.plan.cases, dict[int, int | None]()
    for forms in _problems(experiment.plan):
        flaws |= {it: _flaw_step(cases[it], [cases[each] for each in forms]) for it in forms}
    runs = []
    for _, run in sorted(experiment.runs.items()):
        case, flaw = cases[run.case], flaws[run.case]
        where = {"flawed": flaw is not None, "holds_flaw": flaw is not None and run.arm >= flaw}
        verdicts = judged(run, case, case.terminal or "")
        runs.append(row_of(experiment, run, steps=run.arm, **where, **verdicts))
    groups = grouped(runs, "steps")
    lengths = [_length(n, groups[n]) for n in range(max(len(case.steps) for case in cases) + 1)]
    unaided = means(rate=by_prompt((run for run in groups[0] if run["flawed"]), "correct"))
    steps, finding = lock_in(lengths, unaided["rate"])
    return {"lengths": lengths, "stops_recovering_at": steps, "finding": finding, "runs": runs}
