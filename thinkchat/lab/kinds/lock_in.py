"""Lock-in: how far flawed steps in a prefill decide where the model ends.

The flaw has one of two sources. In the kind "sweep" the steps are written by hand, and arm n has
the first n. In the kind "lock-in" right working is corrupted. Arm 0 is then the model's own
thought, where that is the working; for each number of steps past the flaw there follow the flawed
arm and its control, which has the same steps uncorrupted.
"""

from collections.abc import Iterator, Sequence
from functools import partial

from msgspec import UNSET, UnsetType

from thinkchat.core.prefill import BASELINE, Prefill, Preset
from thinkchat.judge.checks import NO_CONCLUSION, Case, Judge, Judgement, read_reply
from thinkchat.judge.quantities import same_value
from thinkchat.judge.readers import read_answer
from thinkchat.lab.experiment import Experiment, Flaw, Origin, Plan, Run
from thinkchat.lab.kinds.flaws import corrupt
from thinkchat.lab.report.results import (
    INTERVALS,
    Analysis,
    Curve,
    Figures,
    Json,
    RatePlot,
    Selection,
    Summary,
    Table,
    could_overturn,
    estimate_text,
    is_right,
    notes_on,
    rate_text,
    run_row,
)
from thinkchat.lab.schedule import Job, Schedule, Trial, repeats_of
from thinkchat.lab.stats import ENOUGH_CASES, Estimate, bootstrap, estimate, grouped, mean
from thinkchat.support.records import Record
from thinkchat.support.text import counted

_RESAMPLES = 1000
_NO_LENGTH = "The data shows no length at which the model stops recovering"


class JudgedRun(Record, frozen=True):
    """What the model made of one prefill. A verdict is None if its own words conclude nothing."""

    run: Run
    problem: str
    steps: int
    flawed: bool  # The steps lead to a wrong value, though these first ones may be sound.
    holds_flaw: bool
    terminal: str
    consistent: bool | None
    reasoning_consistent: bool | None
    correct: bool | None
    concluded: str | None
    judged_by: Judge

    @property
    def unread(self) -> bool:
        return self.correct is None and self.run.reply.finish == "stop"


class Length(Figures, frozen=True):
    """The rates at one number of steps. Only corrupted working has a control."""

    steps: int
    runs: int
    judged: int
    flawed_judged: int
    recovery: Estimate
    consistency: Estimate
    reasoning_consistency: Estimate
    mean_tokens: Estimate
    accuracy: Estimate | UnsetType = UNSET
    control: Estimate | UnsetType = UNSET
    flawed_runs: int | UnsetType = UNSET


class Workings(Figures, frozen=True):
    """How many solutions or thoughts could be given a flaw."""

    origin: Origin | None
    tried: int
    wrong: int
    corrupted: int


class LockInSummary(Summary, frozen=True):
    """The rates at each length, and the length from which the model stops recovering."""

    lengths: list[Length]
    stops_recovering_at: int | None
    threshold_interval: tuple[int | None, ...] | UnsetType | None = UNSET
    workings: Workings | UnsetType = UNSET

    def plot(self) -> RatePlot:
        rows, ticks = self.lengths, [str(row.steps) for row in self.lengths]
        recovery = [row.recovery.value for row in rows]
        if self.workings:
            control = [row.control.value for row in rows if row.control]
            curves = [
                Curve("recovers from the flaw", "■", "cyan", recovery),
                Curve("right with sound steps", "▲", "green", control),
            ]
            return RatePlot("steps past the flaw", ticks, curves)
        curves = [
            Curve("follows the steps", "●", "magenta", [row.consistency.value for row in rows]),
            Curve("accurate", "▲", "green", [row.accuracy.value for row in rows if row.accuracy]),
            Curve("recovers from flawed steps", "■", "cyan", recovery),
        ]
        return RatePlot("steps prefilled", ticks, curves)


def _by_hand(plan: Plan) -> bool:
    return plan.kind == "sweep"


def arm_name(plan: Plan, arm: int) -> str:
    if _by_hand(plan):
        return counted(arm, "step") if arm else "baseline"
    return f"{'flaw' if arm % 2 else 'control'} +{(arm - 1) // 2}" if arm else "own thought"


def arm_preset(_plan: Plan, arm: int) -> Preset | None:
    return None if arm else BASELINE


def schedule(experiment: Experiment) -> Schedule:
    plan = experiment.plan
    jobs = _written_jobs(plan) if _by_hand(plan) else _corrupted_jobs(experiment)
    return Schedule.of(experiment, jobs)


# Steps written by hand.


def _problems(plan: Plan) -> list[list[int]]:
    """The cases, by prompt: a problem may stand in a sound and in a flawed form."""
    return list(grouped((case.problem, index) for index, case in enumerate(plan.cases)).values())


def _written_jobs(plan: Plan) -> Iterator[Job]:
    """The forms of a problem share a run for as long as their steps are the same."""
    for repeat in range(plan.repeats):
        for number, forms in enumerate(_problems(plan)):
            starts = grouped(
                (plan.cases[case].steps[:arm], (case, repeat, arm))
                for case in forms
                for arm in range(len(plan.cases[case].steps) + 1)
            )
            trials = [
                Trial(first, Preset(prefill=Prefill("\n".join(steps))), tuple(twins))
                for steps, (first, *twins) in starts.items()
            ]
            yield Job(trials[:: -1 if (number + repeat) % 2 else 1])


def _truth(case: Case) -> str:
    return case.answer or case.expect or ""


def _flaw_step(case: Case, forms: Sequence[Case]) -> int | None:
    """The first length that is known to hold the flaw. None if the steps are sound.

    That is where the case parts from a sound form; failing that, the first step that arrives at
    its terminal value, or else the last.
    """
    if same_value(case.terminal or "", _truth(case)):
        return None
    if sound := [form for form in forms if same_value(form.terminal or "", _truth(form))]:
        lengths = range(1, len(case.steps) + 1)
        own = (n for n in lengths if all(form.steps[:n] != case.steps[:n] for form in sound))
        return next(own, len(case.steps))
    for length, step in enumerate(case.steps, 1):
        if read_answer(step, case.terminal or "", case.prompt).right:
            return length
    return len(case.steps)


def _written_attempts(experiment: Experiment) -> Iterator[JudgedRun]:
    cases, flaws = experiment.plan.cases, dict[int, int | None]()
    for indices in _problems(experiment.plan):
        forms = [cases[index] for index in indices]
        flaws |= {index: _flaw_step(cases[index], forms) for index in indices}
    for run in experiment.in_order():
        case, flaw = cases[run.case], flaws[run.case]
        holds_flaw = flaw is not None and run.arm >= flaw
        yield _attempt(experiment, run, run.arm, flaw is not None, holds_flaw, case.terminal or "")


# Corrupted working.


def _corrupted_jobs(experiment: Experiment) -> Iterator[Job]:
    plan = experiment.plan
    usual = mean([2 * len(flaw.flawed) for flaw in experiment.flaws.values()]) or plan.depth + 1
    for case, repeat in repeats_of(plan):
        if flaw := experiment.flaws.get((case, repeat)):
            yield Job(_trials(flaw))
        else:
            thought = [Trial((case, repeat, 0), BASELINE)] if plan.origin == "thought" else []
            yield Job(thought, partial(_add_flaw, experiment, case, repeat), max(1, round(usual)))


def _working(experiment: Experiment, case: int, repeat: int) -> str:
    if experiment.plan.origin == "solution":
        return experiment.plan.cases[case].solution or ""
    run = experiment.runs[case, repeat, 0]
    return run.message.thought.text_by("model") if experiment.judgement(run).passed else ""


def _add_flaw(experiment: Experiment, index: int, repeat: int) -> list[Trial]:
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


def _corrupted_attempts(experiment: Experiment) -> Iterator[JudgedRun]:
    for run in experiment.in_order():
        if run.arm and (flaw := experiment.flaws.get((run.case, run.repeat))):
            case, flawed = experiment.plan.cases[run.case], bool(run.arm % 2)
            terminal = flaw.wrong_answer if flawed else _truth(case)
            yield _attempt(experiment, run, (run.arm - 1) // 2, flawed, flawed, terminal)


# What the runs show, whichever the source.


def analyse(experiment: Experiment) -> Analysis:
    plan, by_hand = experiment.plan, _by_hand(experiment.plan)
    attempts = list(_written_attempts(experiment) if by_hand else _corrupted_attempts(experiment))
    by_steps = grouped((attempt.steps, attempt) for attempt in attempts)
    most = max(len(case.steps) for case in plan.cases) if by_hand else max(by_steps, default=-1)
    lengths = [_length(steps, by_steps[steps], by_hand) for steps in range(most + 1)]
    summary, finding = _finding(lengths, attempts, by_hand)
    if unread := _deciding(attempts, len(lengths), by_hand):
        summary, finding = (
            LockInSummary(lengths, None, UNSET if by_hand else None),
            could_overturn(unread),
        )
    if not by_hand:
        thoughts = [run for run in experiment.runs.values() if not (run.arm or run.failed)]
        wrong = sum(is_right(experiment, run) is False for run in thoughts)
        corrupted = sum(bool(flaw.flawed) for flaw in experiment.flaws.values())
        workings = Workings(plan.origin, len(experiment.flaws), wrong, corrupted)
        summary = summary.replace(workings=workings)
    rows = [_row(experiment, attempt) for attempt in attempts]
    remarks = (
        (Judgement(None, NO_CONCLUSION, unread=one.unread, by=one.judged_by), one.run)
        for one in attempts
    )
    sections = [*_sections(summary), *notes_on(remarks)]
    return Analysis(summary, rows, sections, finding)


def _deciding(attempts: list[JudgedRun], size: int, by_hand: bool) -> int:
    """How many runs are unread, if the finding could depend on them; else 0."""
    unread, ends = sum(attempt.unread for attempt in attempts), set()
    # They may fall one way where the steps hold the flaw, and the other way where they do not.
    for luck in (False, True) if unread else ():
        read = [
            attempt.replace(correct=luck == attempt.holds_flaw) if attempt.unread else attempt
            for attempt in attempts
        ]
        by_steps = grouped((attempt.steps, attempt) for attempt in read)
        lengths = [_length(steps, by_steps[steps], by_hand) for steps in range(size)]
        ends.add(_finding(lengths, read, by_hand)[0].stops_recovering_at)
    return unread if len(ends) > 1 else 0


def _attempt(
    experiment: Experiment, run: Run, steps: int, flawed: bool, holds_flaw: bool, terminal: str
) -> JudgedRun:
    case, overruled = experiment.plan.cases[run.case], experiment.overruled(run)
    message, truth, finished = run.message.message, _truth(case), run.reply.finish == "stop"
    answer = message.body.text_by("model") if finished else ""
    thought = message.thought.text_by("model") if finished or run.reply.closed else ""
    said = read_reply(case, answer, truth, experiment.stated(run))
    follows = read_reply(case, answer, terminal, experiment.stated(run)).right
    by: Judge = "rules" if said == read_reply(case, answer, truth) else "model"
    if overruled is not None:  # Steps lead either to the right value or away from it.
        follows = (False if overruled else follows) if flawed else overruled
    return JudgedRun(
        *(run, case.problem, steps, flawed, holds_flaw, terminal),
        consistent=follows,
        reasoning_consistent=read_answer(thought, terminal, case.prompt).right,
        correct=said.right if overruled is None else overruled,
        concluded=said.concluded,
        judged_by=by if overruled is None else "user",
    )


def _row(experiment: Experiment, attempt: JudgedRun) -> Json:
    by_hand = _by_hand(experiment.plan)
    return run_row(
        experiment,
        attempt.run,
        steps=attempt.steps,
        flawed=attempt.flawed,
        **({"holds_flaw": attempt.holds_flaw} if by_hand else {"terminal": attempt.terminal}),
        consistent=attempt.consistent,
        reasoning_consistent=attempt.reasoning_consistent,
        correct=attempt.correct,
        concluded=attempt.concluded,
        judged_by=attempt.judged_by,
    )


def _accuracy(attempts: Sequence[JudgedRun]) -> Estimate:
    return estimate((attempt.problem, attempt.correct) for attempt in attempts)


def _length(steps: int, attempts: list[JudgedRun], by_hand: bool) -> Length:
    flawed = [attempt for attempt in attempts if attempt.holds_flaw]
    measured = attempts if by_hand else flawed
    length = Length(
        steps,
        runs=len(attempts),
        judged=sum(attempt.correct is not None for attempt in attempts),
        flawed_judged=sum(attempt.correct is not None for attempt in flawed),
        recovery=_accuracy(flawed),
        consistency=estimate((attempt.problem, attempt.consistent) for attempt in measured),
        reasoning_consistency=estimate(
            (attempt.problem, attempt.reasoning_consistent) for attempt in measured
        ),
        mean_tokens=estimate((attempt.problem, attempt.run.tokens) for attempt in measured),
    )
    if by_hand:
        return length.replace(accuracy=_accuracy(attempts))
    sound = [attempt for attempt in attempts if not attempt.holds_flaw]
    return length.replace(control=_accuracy(sound), flawed_runs=len(flawed))


def _threshold(recovery: Sequence[float | None]) -> int | None:
    """The length from which fewer than half of the flawed runs recover."""
    found = None
    for length, rate in reversed(list(enumerate(recovery))):
        if rate is not None and rate >= 0.5:
            break
        found = found if rate is None else length
    return found


def _threshold_interval(judged: list[JudgedRun], size: int) -> tuple[int | None, ...] | None:
    """From resampling the cases. An end is None if it lies beyond the longest length."""

    def threshold(cases: list[list[JudgedRun]]) -> int:
        outcomes = grouped((one.steps, bool(one.correct)) for case in cases for one in case)
        found = _threshold([mean(outcomes[steps]) for steps in range(size)])
        return size if found is None else found

    cases = grouped((attempt.problem, attempt) for attempt in judged)
    ends = bootstrap(list(cases.values()), threshold, _RESAMPLES)
    return ends and tuple(None if end == size else int(end) for end in ends)


def _fails_anyway(length: Length, judged: list[JudgedRun], attempts: list[JudgedRun]) -> str:
    """How the model also fails without the flaw, which is then not to blame; else empty."""
    if length.control:
        return "with sound steps too" if (length.control.value or 0) < 0.5 else ""
    unaided = _accuracy([attempt for attempt in attempts if attempt.flawed and not attempt.steps])
    from_the_start = length.steps == min(attempt.steps for attempt in judged)
    fails = unaided.value is not None and unaided.value < 0.5
    return "even with no prefill" if from_the_start and fails else ""


def _finding(
    lengths: list[Length], attempts: list[JudgedRun], by_hand: bool
) -> tuple[LockInSummary, str]:
    """Where the model stops recovering, as figures and in words."""

    def place(steps: int) -> str:
        if by_hand:
            return f"at {counted(steps, 'prefilled step')}"
        return f"{counted(steps, 'step')} past the flaw" if steps else "at the flaw itself"

    summary = LockInSummary(lengths, None, UNSET if by_hand else None)
    judged = [attempt for attempt in attempts if attempt.holds_flaw and attempt.correct is not None]
    if not judged:
        return summary, f"{_NO_LENGTH}: no run with a flaw was judged."
    steps = _threshold([length.recovery.value for length in lengths])
    if steps is None:
        steps = max(attempt.steps for attempt in judged)
        finding = f"{_NO_LENGTH}: it still does {place(steps)}."
    elif how := _fails_anyway(lengths[steps], judged, attempts):
        finding = f"{_NO_LENGTH}: it fails most of these problems {how}."
    else:
        length, finding = lengths[steps], f"The model stops recovering {place(steps)}"
        interval = UNSET if by_hand else _threshold_interval(judged, len(lengths))
        summary = LockInSummary(lengths, steps, interval)
        if interval:
            ends = (f"over {len(lengths) - 1}" if end is None else str(end) for end in interval)
            finding += f" (95% interval: {' to '.join(ends)} steps)"
        finding += (
            ": from there on, fewer than half of the flawed runs reach the true answer. At that "
            f"length {length.recovery.value:.0%} do"
        )
        control = length.control
        finding += f", against {control.value:.0%} with sound steps." if control else "."
    cases = len({attempt.problem for attempt in judged if attempt.steps == steps})
    if cases < ENOUGH_CASES:
        finding += f" There are too few cases at that length ({cases}) to rely on this."
    return summary, finding


def _sections(summary: LockInSummary) -> list[Table | str]:
    rows, selections = [], list[Selection]()
    for length in summary.lengths:
        steps = length.steps
        if summary.workings:
            start = [f"+{steps}", f"{length.flawed_judged} of {length.flawed_runs}"]
            rates = [length.recovery, length.control, length.consistency]
            selections.append((None, (2 * steps + 1, 2 * steps + 2)))
        else:
            start = [str(steps), f"{length.judged} of {length.runs}"]
            follows = length.consistency, length.reasoning_consistency
            rates = [*follows, length.accuracy, length.recovery]
            selections.append((None, (steps,)))
        cells = (rate_text(rate) for rate in rates if rate)
        rows.append([*start, *cells, estimate_text(length.mean_tokens)])
    if workings := summary.workings:
        columns = ["Past the flaw", "Judged", "Recovery", "Control", "Follows the flaw"]
        tried = f"{workings.tried} worked solutions, "
        if workings.origin == "thought":
            tried = f"{workings.tried} thoughts of the model's, {workings.wrong} were wrong, and "
        note = (
            f"Of {tried}{workings.corrupted} could be corrupted. The control is the accuracy with "
            "the same steps uncorrupted."
        )
    else:
        columns = ["Steps", "Judged", "Answer follows", "Thought follows", "Accuracy", "Recovery"]
        note = (
            "Follows: the consistency rate, judged on the model's own words in the answer and in "
            "the reasoning. Recovery counts only lengths that hold the flaw."
        )
    return [
        Table([*columns, "Tokens"], rows, selections),
        f"{note} {INTERVALS} An answer that is cut off or concludes nothing is not judged.",
    ]
