"""Successive halving, the search behind `tune`.

All candidates start on four to seven cases, and the number doubles in each round. After a round, a
candidate is dropped if it is clearly less accurate than the leader, or if it saves under a tenth of
the baseline's tokens and is no more accurate. Then those that another matches on fewer tokens go,
until half are left, or four. Arm 0 is the baseline, which is never dropped.

The state follows from the runs alone, so that the search can be resumed at any point.
"""

import math
from dataclasses import dataclass, field
from statistics import fmean

from thinkchat.lab.experiment import Experiment, Plan
from thinkchat.lab.schedule import repeats_of
from thinkchat.prompt.template import fingerprint

_FIRST_ROUND, _FINALISTS = 4, 4  # The fewest cases, and the candidates that may always go on.
_CLEARLY = 1.5  # Standard errors, in a sign test on the cases where two arms differ.
_WORTHWHILE = 0.9  # Of the baseline's tokens.


@dataclass(frozen=True)
class Standing:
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


def standing(experiment: Experiment, arm: int, cases: list[int]) -> Standing:
    repeats = range(experiment.plan.repeats)
    runs = [[experiment.runs[case, repeat, arm] for repeat in repeats] for case in cases]
    right = (fmean(bool(experiment.judgement(run).passed) for run in repeated) for repeated in runs)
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
    prompts = sorted({case.prompt for case in plan.cases}, key=fingerprint)
    places = {prompt: place for place, prompt in enumerate(prompts)}
    mixed = sorted(range(len(plan.cases)), key=lambda case: places[plan.cases[case].prompt])
    count = sum(places[case.prompt] < math.ceil(len(prompts) / 2) for case in plan.cases)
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
        beaten = [
            (
                rival.score - entrant.score,
                rival.tokens / max(entrant.tokens, 1),
                entrant.arm,
                entrant,
            )
            for entrant in left
            for rival in left
            if rival is not entrant and rival.matches(entrant)
        ]
        if not beaten:
            break
        left.remove(loser := max(beaten, key=lambda entry: entry[:3])[-1])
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


def successive_halving(experiment: Experiment) -> Halving:
    plan = experiment.plan
    state = Halving(*_split(plan), alive=list(range(len(plan.presets) + 1)))
    sizes = _rounds(len(state.search))
    for number, size in enumerate(sizes):
        cases = state.search[:size]
        keys = ((*repeat, arm) for repeat in repeats_of(plan, cases) for arm in state.alive)
        if not all(map(experiment.has, keys)):
            count, runs = len(state.alive) - 1, 2 * len(state.held_out)
            for before, after in zip(sizes[number:], sizes[number + 1 :], strict=False):
                count = _going_on(count)
                runs += (count + 1) * (after - before)
            state.due, state.later = cases, runs * plan.repeats
            return state
        state.reached |= dict.fromkeys(state.alive, size)
        standings = [standing(experiment, arm, cases) for arm in state.alive]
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


def front(experiment: Experiment, state: Halving) -> set[int]:
    """The arms that no other beats in both accuracy and tokens, on the cases that they ran."""
    found = set()
    for size in set(state.reached.values()):
        arms = [arm for arm, reached in state.reached.items() if reached >= size]
        standings = [standing(experiment, arm, state.search[:size]) for arm in arms]
        for entrant in (entrant for entrant in standings if state.reached[entrant.arm] == size):
            if not any(
                rival.matches(entrant) and not entrant.matches(rival) for rival in standings
            ):
                found.add(entrant.arm)
    return found
