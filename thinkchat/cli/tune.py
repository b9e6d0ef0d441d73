"""`thinkchat tune`: the best prefill for a set of cases."""

from typing import Any

import click

from thinkchat.cli import console, experiments, options
from thinkchat.errors import ThinkchatError


@click.command("tune")
@experiments.cases_option("Cases with checks, `coding` or `word-problems`.")
@click.option("--save", metavar="NAME", help="Make the winner a preset.")
@options.prefill
@experiments.shared_options
def command(save: str | None, **values: Any) -> None:
    """Search for the prefill that keeps the accuracy on the fewest tokens.

    It tries skips, budgets, early exit, the library's presets and wordings of its own on half of
    the cases, and reports the winner on the other half. Presets or a prefill that you give take
    the place of the library and the wordings. Here --max-tokens limits the thought.
    """
    from thinkchat.lab.kinds.tune import has_winner, outcome_of, winning_preset
    from thinkchat.lab.stats import ENOUGH_CASES

    asked = experiments.Invocation.of(values)
    library = asked.choices.library
    if save is not None and not (save := save.strip()):
        raise click.UsageError("--save needs a name.")
    if save in library.presets:
        raise ThinkchatError(f"There is a preset {save} already. Choose another name for --save.")
    named = asked.choices.presets()
    plan = asked.planner().tune(library, named)
    if (count := len(plan.cases)) < 2 * ENOUGH_CASES:
        console.note(f"{count} cases can only give a hint: it takes {2 * ENOUGH_CASES} to tell.")
    results = asked.run(plan, even_finished=bool(save))
    if save and has_winner(results):
        path = library.save(winning_preset(results, save))
        doubt = " It is not shown to beat the baseline." if outcome_of(results) == "unsure" else ""
        console.note(f"Saved the preset {save} in {path}.{doubt}")
    elif save:
        console.note("No preset was saved, since nothing beats the baseline.")
    elif has_winner(results):
        how = "put --save NAME in place of --fresh" if asked.fresh else "add --save NAME"
        console.note(f"To keep the winner as a preset, {how}. Nothing is run again.")
