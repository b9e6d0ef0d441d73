"""The judge's rules alone, against the rules with the model asked about what they leave unread.

    python -m benchmarks.judging EXPERIMENT... [--audit N] [--show]

Each experiment's own model is asked about the unread replies that have no stored conclusion. No
file is changed. Verdicts that were overruled with `thinkchat results` count as the truth.
"""

import argparse
import asyncio
import random
from collections import Counter
from pathlib import Path

from thinkchat.backends.pool import Pool
from thinkchat.core.config import load_config
from thinkchat.judge.checks import CHECK, check_text
from thinkchat.judge.readers import read_stated
from thinkchat.lab.experiment import Experiment, Run, open_experiment
from thinkchat.lab.kinds import arm_name
from thinkchat.lab.writer import conclusion_of


async def measure(pool: Pool, experiment: Experiment, audit: int, show: bool) -> Counter[str]:
    plan, counts = experiment.plan, Counter[str]()
    whole = (run for run in experiment.in_order() if run.reply.finish == "stop")
    runs, unasked = [run for run in whole if plan.wanted(run.case)], experiment.unasked()
    read = [run for run in runs if run not in unasked and run.key not in experiment.conclusions]
    audited = random.Random(0).sample(read, min(audit, len(read)))
    for run in unasked + audited:
        async with pool.permit(plan.settings.source, lambda: None) as permit:
            experiment.conclusions[run.key] = await conclusion_of(experiment, run, permit)
    for run in runs:
        case, text, stated = plan.cases[run.case], run.message.content, experiment.stated(run)
        alone, asking = check_text(case, text), check_text(case, text, stated)
        for name, found in ("rules", alone), ("rules and asking", asking):
            counts[f"{name}: {'unread' if found.unread else CHECK[found.passed]}"] += 1
            if (truth := experiment.overruled(run)) is not None and found.passed not in (
                None,
                truth,
            ):
                counts[f"{name}: against the user's verdict"] += 1
        if asked := experiment.conclusions.get(run.key):
            counts["asked: replies"] += 1
            counts["asked: tokens read and written"] += asked.tokens
        if run in audited:
            said = read_stated(stated, text, plan.wanted(run.case), case.question).right
            agreement = (
                "unread" if said is None else "agrees" if said == alone.passed else "differs"
            )
            counts[f"audit: {agreement}"] += 1
        if show and asked:
            _show(experiment, run, f"{CHECK[alone.passed]}, then {CHECK[asking.passed]}")
    return counts


def _show(experiment: Experiment, run: Run, verdicts: str) -> None:
    plan = experiment.plan
    print(f"── case {run.case + 1}, {arm_name(plan, run.arm)}: {verdicts}")
    print(f"wanted {plan.wanted(run.case)!r}; the model says {experiment.stated(run)!r}")
    print(run.message.content, end="\n\n", flush=True)


async def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("experiments", nargs="+", type=Path)
    parser.add_argument("--audit", type=int, default=0, help="also ask about so many read replies")
    parser.add_argument("--show", action="store_true", help="print each reply that was asked about")
    options, pool, counts = parser.parse_args(), Pool(load_config()), Counter[str]()
    try:
        for path in options.experiments:
            counts += await measure(pool, open_experiment(path), options.audit, options.show)
    finally:
        await pool.close()
    for name, count in sorted(counts.items()):
        print(f"{count:>7,}  {name}")


if __name__ == "__main__":
    asyncio.run(main())
