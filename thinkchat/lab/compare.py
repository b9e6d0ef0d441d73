"""Baseline against primed: the pairs of an experiment, and what they add up to."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from statistics import median
from typing import Any

from thinkchat.chat.figures import as_json
from thinkchat.judge.checks import CHECK, Case, Judgement, judgement
from thinkchat.lab.agenda import Agenda, Job, Trial, repeats_of
from thinkchat.lab.experiment import Experiment, Run
from thinkchat.lab.stats import bootstrap, case_interval, mean


def agenda(experiment: Experiment) -> Agenda:
    """The order of the arms alternates, so that none is always the first."""
    plan, jobs = experiment.plan, []
    for case, repeat in repeats_of(plan):
        arms = range(len(plan.presets) + 1)[:: -1 if (case + repeat) % 2 else 1]
        jobs.append(Job([Trial((case, repeat, arm), plan.preset(arm)) for arm in arms]))
    return Agenda.of(experiment, jobs)


@dataclass(frozen=True)
class Pair:
    case: Case
    preset: str
    baseline: Run
    primed: Run

    @cached_property
    def judgements(self) -> list[Judgement]:
        return [judgement(self.case, run.message) for run in (self.baseline, self.primed)]

    @property
    def outcome(self) -> str:
        names = {
            (True, True): "both pass",
            (True, False): "regression",
            (False, True): "improvement",
            (False, False): "both fail",
        }
        first, second = (each.passed for each in self.judgements)
        return CHECK[None] if first is None or second is None else names[first, second]

    def _difference(self, baseline: float | None, primed: float | None) -> float | None:
        failed = any(run.failed for run in (self.baseline, self.primed))
        return None if failed or baseline is None or primed is None else baseline - primed

    @property
    def tokens_saved(self) -> float | None:
        return self._difference(
            *(run.reply.usage.generated for run in (self.baseline, self.primed))
        )

    @property
    def wall_delta_s(self) -> float | None:
        """Baseline less primed: positive where the prefill saved time."""
        return self._difference(*(run.reply.timing.wall_s for run in (self.baseline, self.primed)))

    def as_json(self) -> dict[str, Any]:
        arms = zip(
            ("baseline", "primed"), (self.baseline, self.primed), self.judgements, strict=True
        )
        settings = self.baseline.reply.settings
        return {
            "case": self.baseline.case + 1,
            "prompt": self.case.prompt,
            "preset": self.preset,
            "seed": settings.sampling.seed if settings else None,
            "has_check": self.case.has_check,
            "outcome": self.outcome,
            "tokens_saved": self.tokens_saved,
            "wall_delta_s": self.wall_delta_s,
        } | {
            name: as_json(run.message, None)
            | {"check": CHECK[found.passed], "leaked": run.leaked}
            | {"concluded": found.concluded, "reason": found.reason}
            for name, run, found in arms
        }


def pairs_of(experiment: Experiment) -> list[Pair]:
    plan, runs = experiment.plan, experiment.runs
    return [
        Pair(plan.cases[case], plan.presets[arm - 1].label, runs[case, repeat, 0], run)
        for (case, repeat, arm), run in sorted(runs.items())
        if arm and (case, repeat, 0) in runs
    ]


def _by_case(pairs: Sequence[Pair], figure: Callable[[Pair], float | None]) -> list[list[float]]:
    cases = defaultdict[int, list[float]](list)
    for pair in pairs:
        if (value := figure(pair)) is not None:
            cases[pair.baseline.case].append(value)
    return list(cases.values())


def _intervals(name: str, cases: list[list[float]]) -> dict[str, Any]:
    """Both resample cases: repeats of one case say nothing about the others."""
    return {
        f"mean_{name}": case_interval(cases),
        f"median_{name}": bootstrap(list(map(median, cases)), median),
    }


def summarise(pairs: Sequence[Pair]) -> dict[str, Any]:
    saved = _by_case(pairs, lambda pair: pair.tokens_saved)
    faster = _by_case(pairs, lambda pair: pair.wall_delta_s)
    tokens, walls = ([value for case in cases for value in case] for cases in (saved, faster))
    outcomes = [pair.outcome for pair in pairs]
    replies = [(pair.baseline.reply, pair.primed.reply) for pair in pairs]
    return {
        "pairs": len(pairs),
        "mean_tokens_saved": mean(tokens),
        "median_tokens_saved": median(tokens) if tokens else None,
        "mean_wall_delta_s": mean(walls),
        "median_wall_delta_s": median(walls) if walls else None,
        "judged": len(pairs) - outcomes.count(CHECK[None]),
        "regressions": outcomes.count("regression"),
        "improvements": outcomes.count("improvement"),
        "leaks": sum(pair.baseline.leaked or pair.primed.leaked for pair in pairs),
        "cut_off": sum(any(arm.finish == "length" for arm in both) for both in replies),
        "tokens_estimated": any(
            "generated" in arm.usage.estimated for both in replies for arm in both
        ),
        "times_shared": any(arm.timing.shared for both in replies for arm in both),
        "intervals": _intervals("tokens_saved", saved) | _intervals("wall_delta_s", faster),
    }


def ranking(experiment: Experiment) -> list[dict[str, Any]]:
    """Most passes first, then fewest tokens. The baseline takes part."""
    plan, rows = experiment.plan, []
    for arm, name in enumerate(["baseline", *(preset.label for preset in plan.presets)]):
        runs = [run for run in experiment.runs.values() if run.arm == arm]
        verdicts = [experiment.judgement(run).passed for run in runs]
        counts = [run.reply.usage.generated for run in runs if not run.failed]
        tokens = mean([count for count in counts if count is not None])
        passes, judged = verdicts.count(True), len(verdicts) - verdicts.count(None)
        row = {"preset": name, "passes": passes, "judged": judged, "mean_tokens": tokens}
        rows.append(((-passes, float("inf") if tokens is None else tokens, arm), row))
    return [row for _, row in sorted(rows, key=lambda ranked: ranked[0])]


def results(experiment: Experiment) -> dict[str, Any]:
    pairs = pairs_of(experiment)
    labels = dict.fromkeys(preset.label for preset in experiment.plan.presets)
    presets = {name: summarise([p for p in pairs if p.preset == name]) for name in labels}
    return {
        "pairs": [pair.as_json() for pair in pairs],
        "summary": summarise(pairs) if len(presets) != 1 else next(iter(presets.values())),
        "presets": presets,
        "ranking": ranking(experiment),
    }
