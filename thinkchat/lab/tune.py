"""The best prefill for a set of cases: chosen on one half of them, and reported on the other."""

import math

from thinkchat import records
from thinkchat.lab.agenda import Agenda, repeats_of, sharing_thoughts
from thinkchat.lab.experiment import Experiment
from thinkchat.lab.race import Race, front, race, standing
from thinkchat.lab.scores import Row, accuracy_and_tokens, grouped, scored
from thinkchat.lab.stats import ENOUGH_CASES, gain_in_words, gain_interval
from thinkchat.prefill import Preset

_SMALL_LOSS = 0.1  # Of accuracy: what the cases should be able to rule out.


def agenda(experiment: Experiment) -> Agenda:
    plan, state = experiment.plan, race(experiment)
    arms = {arm: plan.preset(arm) for arm in state.alive}
    jobs = [job for each in repeats_of(plan, state.due) for job in sharing_thoughts(*each, arms)]
    # The longest jobs first, or most lanes would stand idle at the end of a round.
    jobs.sort(key=lambda job: (bool(job.trials[0].key[2]), job.trials[0].preset.prefill.closed))
    return Agenda.of(experiment, jobs, state.later)


def _difference(experiment: Experiment, state: Race) -> Row | None:
    """The winner less the baseline, on the held-out cases."""
    if not state.winner:
        return None
    baseline, best = (standing(experiment, arm, state.held_out) for arm in (0, state.winner))
    gains = [mine - theirs for mine, theirs in zip(best.right, baseline.right, strict=True)]
    known = math.isfinite(best.tokens) and 0 < baseline.tokens < math.inf
    return {
        "accuracy": sum(gains) / len(gains),
        "token_share": best.tokens / baseline.tokens if known else None,
        "intervals": {"accuracy": gain_interval(gains)},
    }


def _finding(best: Row, baseline: Row, difference: Row | None, any_right: bool) -> tuple[str, str]:
    """The outcome in a word, and in sentences."""
    count = baseline["cases"]
    few = f"There are too few cases to tell: {count} {'is' if count == 1 else 'are'} held out"
    if not difference:
        why = "no candidate was as accurate on clearly fewer tokens, or clearly more accurate"
        why = why if any_right else "no reply was right"
        doubt = f" {few}, and it takes {ENOUGH_CASES}." * (count < ENOUGH_CASES)
        return "baseline", f"Nothing beats the baseline: {why}.{doubt}"
    (low, high), share = difference["intervals"]["accuracy"], difference["token_share"]
    figures = (
        f"On the held-out cases, {best['name']} was right in {best['accuracy']:.0%} of its runs "
        f"and the baseline in {baseline['accuracy']:.0%} ({gain_in_words((low, high))})."
    ) + ("" if share is None else f" It took {share:.0%} of the baseline's tokens.")
    if high < 0 or (difference["accuracy"] <= 0 and (share or 0) >= 1):
        return "refuted", f"{figures} Nothing beats the baseline: the winner did not hold up."
    if count < ENOUGH_CASES:
        return "unsure", f"{figures} {few}, and it takes {ENOUGH_CASES}."
    if low < -_SMALL_LOSS:
        return (
            "unsure",
            f"{figures} {few}, which cannot rule out a loss of {-low * 100:.0f} points.",
        )
    return "better", f"{figures} It beats the baseline."


def results(experiment: Experiment) -> Row:
    plan, state = experiment.plan, race(experiment)
    held_out, limit = set(state.held_out), plan.settings.sampling.max_tokens
    runs = [
        scored(
            experiment,
            run,
            candidate=plan.preset(run.arm).label,
            budget=plan.preset(run.arm).budget,
            held_out=run.case in held_out,
        )
        for _, run in sorted(experiment.runs.items())
    ]
    groups, on_front = grouped(runs, "candidate"), front(experiment, state)

    def figures(arm: int, is_held_out: bool) -> Row:
        preset = plan.preset(arm)
        own = [run for run in groups[preset.label] if run["held_out"] == is_held_out]
        about = {"name": preset.label, "preset": records.dump(preset)}
        return about | accuracy_and_tokens(own, limit)

    candidates = [
        figures(arm, False) | {"front": arm in on_front, "dropped": state.dropped.get(arm)}
        for arm in range(len(plan.presets) + 1)
    ]
    baseline = figures(0, True)
    best = None if state.winner is None else figures(state.winner, True)
    difference, outcome, finding = None, "unfinished", "There is no result until all runs are done."
    if best and agenda(experiment).finished:
        difference = _difference(experiment, state)
        any_right = any(row["accuracy"] for row in candidates)
        outcome, finding = _finding(best, baseline, difference, any_right)
    return {
        "search_cases": len(state.search),
        "held_out_cases": len(held_out),
        "candidates": candidates,
        "best": best,
        "baseline": baseline,
        "difference": difference,
        "outcome": outcome,
        "finding": finding,
        "runs": runs,
    }


def has_winner(results: Row) -> bool:
    return results.get("outcome") in ("better", "unsure")


def winning_preset(results: Row, name: str) -> Preset:
    """The winner under that name, described by its held-out figures."""
    best, baseline = results["best"], results["baseline"]
    share = results["difference"]["token_share"]
    description = (
        f"{best['name']}, tuned on {results['title']}: {best['accuracy']:.0%} right against "
        f"{baseline['accuracy']:.0%}" + ("" if share is None else f", on {share:.0%} of the tokens")
    )
    return records.load(Preset, best["preset"]).replace(name=name, description=description)
