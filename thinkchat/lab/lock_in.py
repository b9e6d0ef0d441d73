"""Lock-in with no steps written by hand: right working is corrupted, and prefilled past the flaw.

Arm 0 is the model's own thought, where that is what gets corrupted. Then, for each number of steps
past the flaw, come the flawed arm and its control, which has the same steps uncorrupted.
"""

from functools import partial

from thinkchat.lab.agenda import Agenda, Job, Trial, repeats_of
from thinkchat.lab.experiment import Experiment, Flaw, Plan
from thinkchat.lab.flaws import corrupt
from thinkchat.lab.scores import Row, by_prompt, grouped, means, row_of
from thinkchat.lab.stats import ENOUGH_CASES, bootstrap, mean
from thinkchat.lab.sweep import NO_LENGTH, judged, threshold
from thinkchat.prefill import BASELINE, Prefill, Preset
from thinkchat.text import counted

_RESAMPLES = 1000


def _steps_and_side(arm: int) -> tuple[int, bool]:
    """The steps past the flaw, and whether they are flawed."""
    return (arm - 1) // 2, bool(arm % 2)


def arm_name(_plan: Plan, arm: int) -> str:
    steps, flawed = _steps_and_side(arm)
    return f"{'flaw' if flawed else 'control'} +{steps}" if arm else "own thought"


def _working(experiment: Experiment, case: int, repeat: int) -> str:
    if experiment.plan.origin == "solution":
        return experiment.plan.cases[case].solution or ""
    run = experiment.runs[case, repeat, 0]
    return run.message.message.thought.text_by("model") if experiment.judgement(run).passed else ""


def _corrupted(experiment: Experiment, index: int, repeat: int) -> list[Trial]:
    plan, working = experiment.plan, _working(experiment, index, repeat).strip()
    case, flaw = plan.cases[index], Flaw(index, repeat, (), ())
    found = corrupt(working, case.prompt, case.answer or "", plan.seed(repeat)) if working else None
    if found:
        ends = range(found.flaw_at + 1, len(found.flawed_steps) + 1)[: plan.depth + 1]
        flawed, sound = (
            tuple("".join(steps[:end]).rstrip() for end in ends)
            for steps in (found.flawed_steps, found.sound_steps)
        )
        flaw = Flaw(index, repeat, flawed, sound, found.wrong_answer)
    experiment.add(flaw)
    return _trials(flaw)


def _trials(flaw: Flaw) -> list[Trial]:
    """The longest of each side first, so that the others find all of their prefill cached."""
    return [
        Trial((flaw.case, flaw.repeat, side + 2 * steps), Preset(prefill=Prefill(start)))
        for side, starts in ((2, flaw.sound), (1, flaw.flawed))
        for steps, start in reversed(list(enumerate(starts)))
    ]


def agenda(experiment: Experiment) -> Agenda:
    plan, jobs = experiment.plan, []
    usual = mean([2 * len(flaw.flawed) for flaw in experiment.flaws.values()]) or plan.depth + 1
    for case, repeat in repeats_of(plan):
        if flaw := experiment.flaws.get((case, repeat)):
            jobs.append(Job(_trials(flaw)))
        else:
            thought = [Trial((case, repeat, 0), BASELINE)] if plan.origin == "thought" else []
            then = partial(_corrupted, experiment, case, repeat)
            jobs.append(Job(thought, then, max(1, round(usual))))
    return Agenda.of(experiment, jobs)


def _length(steps: int, runs: list[Row]) -> Row:
    flawed, sound = ([run for run in runs if run["flawed"] == side] for side in (True, False))
    return {
        "steps": steps,
        "runs": len(runs),
        "judged": sum(run["correct"] is not None for run in runs),
        "flawed_runs": len(flawed),
        "flawed_judged": sum(run["correct"] is not None for run in flawed),
    } | means(
        recovery=by_prompt(flawed, "correct"),
        control=by_prompt(sound, "correct"),
        consistency=by_prompt(flawed, "consistent"),
        reasoning_consistency=by_prompt(flawed, "reasoning_consistent"),
        mean_tokens=by_prompt(flawed, "total_tokens"),
    )


def _threshold_interval(flawed: list[Row], size: int) -> tuple[int | None, ...] | None:
    """From resampling the cases. An end is None if it lies beyond the longest length."""

    def steps(cases: list[list[Row]]) -> int:
        outcomes: list[list[float]] = [[] for _ in range(size)]
        for run in (run for case in cases for run in case):
            outcomes[run["steps"]].append(run["correct"])
        found = threshold(list(map(mean, outcomes)))
        return size if found is None else found

    ends = bootstrap(list(grouped(flawed, "prompt").values()), steps, _RESAMPLES)
    return ends and tuple(None if end == size else int(end) for end in ends)


def _place(steps: int) -> str:
    return f"{counted(steps, 'step')} past the flaw" if steps else "at the flaw itself"


def _finding(lengths: list[Row], flawed: list[Row]) -> Row:
    steps, interval = threshold([row["recovery"] for row in lengths]), None
    row = lengths[steps] if steps is not None else None
    last = max((run["steps"] for run in flawed), default=None)
    if not flawed:
        finding = f"{NO_LENGTH}: no run with a flaw was judged."
    elif not row:
        finding = f"{NO_LENGTH}: it still does {_place(last or 0)}."
    elif (row["control"] or 0) < 0.5:
        steps, finding = None, f"{NO_LENGTH}: it fails most of these problems with sound steps too."
    else:
        interval = _threshold_interval(flawed, len(lengths))
        ends = (f"over {len(lengths) - 1}" if end is None else str(end) for end in interval or ())
        finding = (
            f"The model stops recovering {_place(row['steps'])}"
            + (f" (95% interval: {' to '.join(ends)} steps)" if interval else "")
            + f": from there on, fewer than half of the runs reach the true answer. At that length "
            f"{row['recovery']:.0%} do, against {row['control']:.0%} with sound steps."
        )
    at = row["steps"] if row else last
    cases = len({run["prompt"] for run in flawed if run["steps"] == at})
    if 0 < cases < ENOUGH_CASES:
        finding += f" There are too few cases at that length ({cases}) to rely on this."
    return {"stops_recovering_at": steps, "threshold_interval": interval, "finding": finding}


def results(experiment: Experiment) -> Row:
    plan, runs = experiment.plan, []
    for (case, repeat, arm), run in sorted(experiment.runs.items()):
        if arm and (flaw := experiment.flaws.get((case, repeat))):
            steps, is_flawed = _steps_and_side(arm)
            terminal = flaw.wrong_answer if is_flawed else plan.cases[case].answer or ""
            verdicts = judged(run, plan.cases[case], terminal)
            runs.append(
                row_of(
                    experiment, run, steps=steps, flawed=is_flawed, terminal=terminal, **verdicts
                )
            )
    groups = grouped(runs, "steps")
    lengths = [_length(steps, groups[steps]) for steps in range(max(groups, default=-1) + 1)]
    thoughts = [run for run in experiment.runs.values() if not (run.arm or run.failed)]
    workings = {
        "origin": plan.origin,
        "tried": len(experiment.flaws),
        "wrong": sum(not experiment.judgement(run).passed for run in thoughts),
        "corrupted": sum(bool(flaw.flawed) for flaw in experiment.flaws.values()),
    }
    flawed = [run for run in runs if run["flawed"] and run["correct"] is not None]
    return {"workings": workings, "lengths": lengths, **_finding(lengths, flawed), "runs": runs}
