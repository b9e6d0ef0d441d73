"""The best prefill for a set of cases: chosen on one half of them, and reported on the other."""

import math
from collections.abc import Iterable
from string import ascii_letters
from typing import Literal

from msgspec.structs import asdict

from thinkchat.lab.experiment import Experiment
from thinkchat.lab.kinds.halving import Halving, front, standing, successive_halving
from thinkchat.lab.report.results import Analysis, Figures, Point, Results, Summary, Table, unjudged
from thinkchat.lab.report.scores import COUNTS_AS_WRONG, Score, limit_notes, score, scored_row
from thinkchat.lab.schedule import Schedule, repeats_of, sharing_thoughts
from thinkchat.lab.stats import ENOUGH_CASES, Estimate, gain_in_words, gain_interval, grouped
from thinkchat.prefill import Prefill, Preset
from thinkchat.settings import Sampling

TuneOutcome = Literal["better", "unsure", "refuted", "baseline", "unfinished"]
_SMALL_LOSS = 0.1  # Of accuracy: what the cases should be able to rule out.
_BUDGETS = 8, 16, 32, 64, 128, 256, 384, 512, 768, 1024, 2048, 4096, 8192
_USUAL_BUDGETS = range(64, 2049)  # With no limit to go by.
_EXITS = (
    Preset("sure at 0.8", exit_when_sure=0.8),
    Preset("sure at 0.95", exit_when_sure=0.95),
    Preset("sure at 0.8 twice", exit_when_sure=0.8, agree=2),
)
_WORDINGS = {
    "work in the answer": Prefill("I will do the working in my answer, in a few lines.", True),
    "bare steps": Prefill("Step 1:"),
    "one pass": Prefill("Okay, this is routine. I will work it out once, and not check it again."),
    "short notes": Prefill("Okay, I will think in short notes, a few words for each step.\n-"),
}


class PresetScore(Score, frozen=True):
    """A preset's score on one half of the cases."""

    name: str
    preset: Preset


class CandidateScore(PresetScore, frozen=True):
    """A candidate on the search cases, with the reason why it was `dropped`."""

    front: bool
    dropped: str | None


class Gain(Figures, frozen=True):
    """The winner against the baseline, on the held-out cases."""

    accuracy: Estimate
    token_share: float | None


class TuneSummary(Summary, frozen=True):
    """The search, by arm, and its winner on the held-out cases."""

    search_cases: int
    held_out_cases: int
    candidates: list[CandidateScore]
    best: PresetScore | None
    baseline: PresetScore
    difference: Gain | None
    outcome: TuneOutcome

    def marks(self) -> dict[int, str]:
        """The arms that have run, cheapest first, with their letters in the plot and the table."""
        tokens = [candidate.mean_tokens.value for candidate in self.candidates]
        arms = sorted((count, arm) for arm, count in enumerate(tokens) if count is not None)
        letters = ascii_letters.ljust(len(arms), "+")
        return {arm: letter for (_, arm), letter in zip(arms, letters, strict=False)}

    def plot(self) -> list[Point]:
        marked = ((mark, self.candidates[arm], not arm) for arm, mark in self.marks().items())
        return [
            Point(mark, own.mean_tokens.value or 0, own.accuracy.value or 0, own.front, baseline)
            for mark, own, baseline in marked
        ]


def candidates(library: Iterable[Preset], limit: int | None, worded: bool) -> tuple[Preset, ...]:
    """Budgets that suit the limit, early exits, the presets, and with `worded` wordings too.

    All get the same sampling, and no two do the same.
    """
    suitable = range(limit // 32, limit) if limit else _USUAL_BUDGETS
    found = [preset.replace(sampling=Sampling()) for preset in library if not preset.blanks]
    found += [Preset(budget=budget) for budget in _BUDGETS if budget in suitable]
    found += _EXITS
    if worded:
        found += [Preset(name, prefill=prefill) for name, prefill in _WORDINGS.items()]
    distinct, names = dict[Preset, Preset](), {"baseline"}
    for preset in found:
        effect = preset.replace(name="", description="")
        if preset.primes and effect not in distinct:
            while preset.label in names:
                preset = preset.replace(name=f"{preset.label}′")
            distinct[effect] = preset
            names.add(preset.label)
    return tuple(distinct.values())


def schedule(experiment: Experiment) -> Schedule:
    plan, state = experiment.plan, successive_halving(experiment)
    arms = {arm: plan.preset(arm) for arm in state.alive}
    due = repeats_of(plan, state.due)
    jobs = [job for case, repeat in due for job in sharing_thoughts(case, repeat, arms)]
    # The longest jobs first, or most lanes would stand idle at the end of a round.
    jobs.sort(key=lambda job: (bool(job.trials[0].key[2]), job.trials[0].preset.prefill.closed))
    return Schedule.of(experiment, jobs, state.later)


def analyse(experiment: Experiment) -> Analysis:
    plan, state, runs = experiment.plan, successive_halving(experiment), experiment.in_order()
    held_out, on_front = set(state.held_out), front(experiment, state)
    groups = grouped(((run.arm, run.case in held_out), run) for run in runs)

    def scored(arm: int, is_held_out: bool) -> PresetScore:
        preset = plan.preset(arm)
        own = score(experiment, groups[arm, is_held_out], preset.budget)
        return PresetScore(**asdict(own), name=preset.label, preset=preset)

    searched = [
        CandidateScore(
            **asdict(scored(arm, False)), front=arm in on_front, dropped=state.dropped.get(arm)
        )
        for arm in range(len(plan.presets) + 1)
    ]
    best = None if state.winner is None else scored(state.winner, True)
    sizes = len(state.search), len(held_out)
    summary = TuneSummary(*sizes, searched, best, scored(0, True), None, "unfinished")
    finding = "There is no result until all runs are done."
    if best and schedule(experiment).finished:
        gain = _gain(experiment, state)
        outcome, finding = _finding(summary, best, gain)
        summary = summary.replace(difference=gain, outcome=outcome)
    rows = [
        scored_row(
            experiment,
            run,
            candidate=plan.label(run.arm),
            budget=plan.preset(run.arm).budget,
            held_out=run.case in held_out,
        )
        for run in runs
    ]
    sections = _sections(experiment, summary, state.winner)
    return Analysis(
        summary, rows, [*sections, *unjudged(experiment, runs, COUNTS_AS_WRONG)], finding
    )


def _gain(experiment: Experiment, state: Halving) -> Gain | None:
    if not state.winner:
        return None
    baseline, best = (standing(experiment, arm, state.held_out) for arm in (0, state.winner))
    gains = [mine - theirs for mine, theirs in zip(best.right, baseline.right, strict=True)]
    known = math.isfinite(best.tokens) and 0 < baseline.tokens < math.inf
    accuracy = Estimate(sum(gains) / len(gains), gain_interval(gains))
    return Gain(accuracy, best.tokens / baseline.tokens if known else None)


def _finding(summary: TuneSummary, best: PresetScore, gain: Gain | None) -> tuple[TuneOutcome, str]:
    """The outcome in a word, and in sentences."""
    count = summary.baseline.cases
    few = f"There are too few cases to tell: {count} {'is' if count == 1 else 'are'} held out"
    if not (gain and gain.accuracy.interval):
        why = "no reply was right"
        if any(candidate.accuracy.value for candidate in summary.candidates):
            why = "no candidate was as accurate on clearly fewer tokens, or clearly more accurate"
        doubt = f" {few}, and it takes {ENOUGH_CASES}." if count < ENOUGH_CASES else ""
        return "baseline", f"Nothing beats the baseline: {why}.{doubt}"
    (low, high), share = gain.accuracy.interval, gain.token_share
    figures = (
        f"On the held-out cases, {best.name} was right in {best.accuracy.value:.0%} of its runs "
        f"and the baseline in {summary.baseline.accuracy.value:.0%} ({gain_in_words((low, high))})."
    )
    if share is not None:
        figures += f" It took {share:.0%} of the baseline's tokens."
    if high < 0 or ((gain.accuracy.value or 0) <= 0 and (share or 0) >= 1):
        return "refuted", f"{figures} Nothing beats the baseline: the winner did not hold up."
    if count < ENOUGH_CASES:
        return "unsure", f"{figures} {few}, and it takes {ENOUGH_CASES}."
    if low < -_SMALL_LOSS:
        loss = f"a loss of {-low * 100:.0f} points"
        return "unsure", f"{figures} {few}, which cannot rule out {loss}."
    return "better", f"{figures} It beats the baseline."


def _sections(
    experiment: Experiment, summary: TuneSummary, winner: int | None
) -> list[Table | str]:
    columns, marks, rows = ["Cases", "Accuracy", "Tokens"], summary.marks(), []
    for arm, mark in marks.items():
        own = summary.candidates[arm]
        notes = ["winner"] if arm and arm == winner else []
        if own.front:
            notes.append("front")
        if own.dropped:
            notes.append(f"dropped: {own.dropped}")
        rows.append([f"{mark} {own.name}", str(own.cases), *own.cells, ", ".join(notes)])
    sections: list[Table | str] = [
        Table(["Search", *columns, ""], rows, [(None, (arm,)) for arm in marks])
    ]
    finalists = (0, summary.baseline), (winner or 0, summary.best)
    if final := {arm: own for arm, own in finalists if own and own.runs}:
        rows = [[own.name, str(own.cases), *own.cells] for own in final.values()]
        sections.append(
            Table(["Held out", *columns], rows, [(None, (arm,)) for arm in final], decisive=True)
        )
    on_limits = limit_notes(experiment, [*summary.candidates, *final.values()])
    return [*sections, f"Tokens include those of probes. {on_limits}"]


def outcome_of(results: Results) -> TuneOutcome | None:
    """None for the results of another kind."""
    summary = results.analysis.summary
    return summary.outcome if isinstance(summary, TuneSummary) else None


def has_winner(results: Results) -> bool:
    return outcome_of(results) in ("better", "unsure")


def winning_preset(results: Results, name: str) -> Preset:
    """The winner under that name, described by its held-out figures."""
    summary = results.analysis.summary
    assert isinstance(summary, TuneSummary) and summary.best and summary.difference
    best, share = summary.best, summary.difference.token_share
    description = (
        f"{best.name}, tuned on {results.plan.title}: {best.accuracy.value:.0%} right against "
        f"{summary.baseline.accuracy.value:.0%}"
    )
    if share is not None:
        description += f", on {share:.0%} of the tokens"
    return best.preset.replace(name=name, description=description)
