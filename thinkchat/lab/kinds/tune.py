"""The best prefill for a set of cases: chosen on one half of them, and reported on the other.

All candidates start on four to seven cases, and the number doubles in each round. After a round, a
candidate is dropped if it is clearly less accurate than the leader, or if it saves under a tenth of
the baseline's tokens and is no more accurate. Then those that another matches on fewer tokens go,
until half are left, or four. Arm 0 is the baseline, which is never dropped.

The state follows from the runs alone, so that the search can be resumed at any point.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field
from itertools import pairwise, permutations
from statistics import fmean
from string import ascii_letters
from typing import Literal

from msgspec.structs import asdict

from thinkchat.core.figures import percent
from thinkchat.core.prefill import Prefill, Preset, Rule
from thinkchat.core.settings import Sampling
from thinkchat.lab.experiment import Experiment, Plan, Run
from thinkchat.lab.report.results import (
    Analysis,
    Figures,
    Point,
    Results,
    Score,
    Summary,
    Table,
    could_overturn,
    is_right,
    limit_notes,
    score,
    scored_row,
    verdict_notes,
)
from thinkchat.lab.schedule import Schedule, repeats_of, sharing_thoughts
from thinkchat.lab.stats import ENOUGH_CASES, Estimate, gain_in_words, gain_interval, grouped, mean
from thinkchat.prompt.template import fingerprint
from thinkchat.support.records import Record

_FIRST_ROUND, _FINALISTS = 4, 4  # The fewest cases, and the candidates that may always go on.
_CLEARLY = 1.5  # Standard errors, in a sign test on the cases where two arms differ.
_WORTHWHILE = 0.9  # Of the baseline's tokens.
TuneOutcome = Literal["better", "unsure", "refuted", "baseline", "unread", "unfinished"]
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
_HEDGES = "Wait", "Hmm", "Alternatively", "double-check"
_DOUBT = r"(?<=^|[.!?] )(?:Wait|But wait|Hmm|Alternatively|Let me (?:double-check|check|verify))\b"
_AT_A_DOUBT = Preset(
    "stop at a doubt", rules=(Rule(_DOUBT, 256, write="That will do.", close=True),)
)
_STEERING = (
    _AT_A_DOUBT,
    Preset("reminders", rules=(Rule(after=128, write="I must keep this short."),)),
    Preset("no doubts", avoid=_HEDGES),
    Preset("fewer doubts", avoid=(*_HEDGES, "But", "However", "Maybe"), avoid_by=2),
    Preset("form", form=("Goal:", "Approach:", "Edge cases:")),
)
_SHORT_ANSWERS = (
    Preset("short answer", answer_after="The answer is **"),
    _AT_A_DOUBT.replace(name="stop at a doubt, short answer", answer_after="The answer is **"),
)


class Standing(Record, frozen=True):
    """How one arm has done on some cases. `right` has the share of right runs in each."""

    arm: int
    right: tuple[float, ...]
    tokens: float

    @property
    def score(self) -> float:
        return round(math.fsum(self.right), 6)

    def clearly_behind(self, other: "Standing") -> bool:
        gaps = [theirs - mine for mine, theirs in zip(self.right, other.right, strict=True)]
        return sum(gaps) > _CLEARLY * math.sqrt(sum(map(abs, gaps)))

    def matches(self, other: "Standing") -> bool:
        """As accurate, on no more tokens."""
        return self.score >= other.score and self.tokens <= other.tokens


def _standing(experiment: Experiment, arm: int, cases: list[int], unread: float = 0.5) -> Standing:
    """An unread run counts as `unread` of a right one. The search takes it to be halfway."""

    def credit(run: Run) -> float:
        right = is_right(experiment, run)
        return unread if right is None else right

    repeats = range(experiment.plan.repeats)
    runs = [[experiment.runs[case, repeat, arm] for repeat in repeats] for case in cases]
    right = (fmean(map(credit, repeated)) for repeated in runs)
    tokens = [run.tokens for repeated in runs for run in repeated if run.tokens is not None]
    return Standing(arm, tuple(right), fmean(tokens) if tokens else math.inf)


@dataclass
class Halving:
    """The state of the search.

    `due` is the cases on which the `alive` arms are to run now, and `later` estimates the rest.
    `winner` is None while the search goes on, and 0 if nothing beat the baseline.
    """

    search: list[int]
    held_out: list[int]
    alive: list[int]
    due: list[int] = field(default_factory=list)
    later: int = 0
    reached: dict[int, int] = field(default_factory=dict)  # The cases that an arm has completed.
    dropped: dict[int, str] = field(default_factory=dict)
    winner: int | None = None


def _split(plan: Plan) -> tuple[list[int], list[int]]:
    """Two halves, mixed but always the same. Cases with one prompt stay together."""
    prompts = sorted({case.problem for case in plan.cases}, key=fingerprint)
    places = {prompt: place for place, prompt in enumerate(prompts)}
    mixed = sorted(range(len(plan.cases)), key=lambda case: places[plan.cases[case].problem])
    count = sum(places[case.problem] < math.ceil(len(prompts) / 2) for case in plan.cases)
    return mixed[:count], sorted(mixed[count:])


def _rounds(cases: int) -> list[int]:
    return [*_rounds(math.ceil(cases / 2)), cases] if cases >= 2 * _FIRST_ROUND else [cases]


def _going_on(candidates: int) -> int:
    return min(candidates, max(_FINALISTS, math.ceil(candidates / 2)))


def _losers(standings: list[Standing]) -> dict[int, str]:
    baseline, *others = standings
    leader, losers = max(standings, key=lambda entrant: entrant.score), {}
    for entrant in others:
        if entrant.clearly_behind(leader):
            losers[entrant.arm] = "less accurate"
        elif entrant.score <= baseline.score and entrant.tokens > _WORTHWHILE * baseline.tokens:
            losers[entrant.arm] = "saves nothing"
    left = [entrant for entrant in others if entrant.arm not in losers]
    while len(left) > _going_on(len(others)):
        # Of equals, the one nearest to a rival goes. That keeps a spread, from bold to safe.
        beaten = {
            (rival.score - own.score, rival.tokens / max(own.tokens, 1), own.arm): own
            for own, rival in permutations(left, 2)
            if rival.matches(own)
        }
        if not beaten:
            break
        left.remove(loser := beaten[max(beaten)])
        losers[loser.arm] = "outdone"
    return losers


def _winner(standings: list[Standing]) -> int:
    """The cheapest that is as accurate as the baseline, and not clearly behind another."""
    baseline, leader = standings[0], max(standings, key=lambda entrant: entrant.score)
    gains = [
        entrant
        for entrant in standings[1:]
        if entrant.score >= baseline.score
        and entrant.score > 0
        and not entrant.clearly_behind(leader)
        and (entrant.tokens <= _WORTHWHILE * baseline.tokens or baseline.clearly_behind(entrant))
    ]
    return min(gains, key=lambda entrant: (entrant.tokens, -entrant.score)).arm if gains else 0


def _successive_halving(experiment: Experiment) -> Halving:
    plan = experiment.plan
    state = Halving(*_split(plan), alive=list(range(len(plan.presets) + 1)))
    sizes = _rounds(len(state.search))
    for number, size in enumerate(sizes):
        cases = state.search[:size]
        keys = ((*repeat, arm) for repeat in repeats_of(plan, cases) for arm in state.alive)
        if not all(map(experiment.has, keys)):
            count, runs = len(state.alive) - 1, 2 * len(state.held_out)
            for before, after in pairwise(sizes[number:]):
                count = _going_on(count)
                runs += (count + 1) * (after - before)
            state.due, state.later = cases, runs * plan.repeats
            return state
        state.reached |= dict.fromkeys(state.alive, size)
        standings = [_standing(experiment, arm, cases) for arm in state.alive]
        if size == sizes[-1]:
            state.winner = _winner(standings)
        else:
            state.dropped |= _losers(standings)
            state.alive = [arm for arm in state.alive if arm not in state.dropped]
        if state.alive == [0]:
            break
    state.winner = state.winner or 0
    state.alive, state.due = sorted({0, state.winner}), state.held_out
    return state


def _front(experiment: Experiment, state: Halving) -> set[int]:
    """The arms that no other beats in both accuracy and tokens, on the cases that they ran."""
    found = set()
    for size in set(state.reached.values()):
        arms = [arm for arm, reached in state.reached.items() if reached >= size]
        standings = [_standing(experiment, arm, state.search[:size]) for arm in arms]
        for entrant in (entrant for entrant in standings if state.reached[entrant.arm] == size):
            if not any(
                rival.matches(entrant) and not entrant.matches(rival) for rival in standings
            ):
                found.add(entrant.arm)
    return found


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
            if own.accuracy.value is not None
        ]


def candidates(
    library: Iterable[Preset], limit: int | None, worded: bool, short: bool = False
) -> tuple[Preset, ...]:
    """Budgets that suit the limit, early exits, the presets, and with `worded` its own ones too.

    `short`: every case has a short answer. All get the same sampling, and no two do the same.
    """
    suitable = range(limit // 32, limit) if limit else _USUAL_BUDGETS
    found = [preset.replace(sampling=Sampling()) for preset in library if not preset.blanks]
    found += [Preset(budget=budget) for budget in _BUDGETS if budget in suitable]
    found += _EXITS
    if worded:
        found += [Preset(name, prefill=prefill) for name, prefill in _WORDINGS.items()]
        found += (*_STEERING, *_SHORT_ANSWERS) if short else _STEERING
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
    plan, state = experiment.plan, _successive_halving(experiment)
    arms = {arm: plan.preset(arm) for arm in state.alive}
    due = repeats_of(plan, state.due)
    jobs = [job for case, repeat in due for job in sharing_thoughts(case, repeat, arms)]
    # The longest jobs first, or most lanes would stand idle at the end of a round.
    jobs.sort(key=lambda job: (bool(job.trials[0].key[2]), job.trials[0].preset.prefill.closed))
    return Schedule.of(experiment, jobs, state.later)


def analyse(experiment: Experiment) -> Analysis:
    plan, state, runs = experiment.plan, _successive_halving(experiment), experiment.in_order()
    held_out, on_front = set(state.held_out), _front(experiment, state)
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
        if possible := _other_outcomes(experiment, state, summary, best) - {outcome}:
            outcome = "unsure" if possible | {outcome} == {"better", "unsure"} else "unread"
            finding = could_overturn(sum(experiment.judgement(run).unread for run in runs))
        summary = summary.replace(difference=gain, outcome=outcome)
    rows = []
    for run in runs:
        own = {"candidate": plan.label(run.arm), "budget": plan.preset(run.arm).budget}
        rows.append(scored_row(experiment, run, **own, held_out=run.case in held_out))
    sections = _sections(experiment, summary, state.winner)
    sections += verdict_notes(experiment, runs)
    return Analysis(summary, rows, sections, finding)


def _gain(experiment: Experiment, state: Halving, luck: float | None = None) -> Gain | None:
    """On the cases that were read, or on all with `luck` as the winner's credit for the rest."""
    if not state.winner:
        return None
    arms, cases = (0, state.winner), state.held_out
    if luck is None:
        unread = {
            run.case
            for run in experiment.runs.values()
            if run.arm in arms and experiment.judgement(run).unread
        }
        cases = [case for case in cases if case not in unread]
    baseline = _standing(experiment, 0, cases, 1 - (luck or 0))
    best = _standing(experiment, state.winner, cases, luck or 0)
    gains = [mine - theirs for mine, theirs in zip(best.right, baseline.right, strict=True)]
    known = math.isfinite(best.tokens) and 0 < baseline.tokens < math.inf
    accuracy = Estimate(mean(gains), gain_interval(gains))
    return Gain(accuracy, best.tokens / baseline.tokens if known else None)


def _other_outcomes(
    experiment: Experiment, state: Halving, summary: TuneSummary, best: PresetScore
) -> set[TuneOutcome]:
    """What the outcome could be if the unread runs all fell one way, or all the other."""
    if state.winner:
        if best.unread == best.runs or summary.baseline.unread == summary.baseline.runs:
            return {"unread"}
        return {_finding(summary, best, _gain(experiment, state, luck))[0] for luck in (0, 1)}
    for arm, size in state.reached.items():
        cases = state.search[:size]
        lucky = [_standing(experiment, 0, cases, 0), _standing(experiment, arm, cases, 1)]
        in_doubt = summary.candidates[0].unread or summary.candidates[arm].unread
        if arm and in_doubt and _winner(lucky):
            return {"unread"}
    return set()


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
        f"On the held-out cases, {best.name} was right in {percent(best.accuracy.value)} of its "
        f"runs and the baseline in {percent(summary.baseline.accuracy.value)} "
        f"({gain_in_words((low, high))})."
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


def has_winner(results: Results, outcomes: Iterable[TuneOutcome] = ("better", "unsure")) -> bool:
    summary = results.analysis.summary
    return isinstance(summary, TuneSummary) and summary.outcome in outcomes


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
