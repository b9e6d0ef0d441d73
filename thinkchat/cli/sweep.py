"""`thinkchat sweep`: consistency against prefill length."""

from pathlib import Path
from typing import Any

import click

from thinkchat.cli import experiments, options


@click.command("sweep")
@click.option(
    "--cases", required=True, metavar="FILE", help="A case file, or the built-in `word-problems`."
)
@experiments.shared_options
def command(
    cases: str, repeats: int, fresh: bool, exports: tuple[Path, ...], as_json: bool, **values: Any
) -> None:
    """Prefill the first 0, 1, … n steps of each case, and see where the model ends."""
    from thinkchat.lab.cases import read_cases
    from thinkchat.lab.experiment import Plan

    choices = options.Choices(values)
    chosen = tuple(read_cases(cases, for_sweep=True))
    plan = Plan("sweep", Path(cases).name, "", choices.defaults, chosen, repeats=repeats)
    experiments.run_and_report(choices, plan, fresh, exports, as_json)
