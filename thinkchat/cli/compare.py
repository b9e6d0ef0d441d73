"""`thinkchat compare`: baseline against primed."""

from pathlib import Path
from typing import Any

import click

from thinkchat.cli import console, experiments, options


@click.command("compare")
@click.argument("prompt", nargs=-1)
@click.option("--cases", metavar="FILE", help="A case file, or the built-in set `coding`.")
@options.prefill
@experiments.shared_options
def command(
    prompt: tuple[str, ...],
    cases: str | None,
    repeats: int,
    fresh: bool,
    exports: tuple[Path, ...],
    as_json: bool,
    **values: Any,
) -> None:
    """Run a prompt or a set of cases with and without a prefill.

    The prefill is the preset skip, unless you give one. Several --preset options are ranked.
    """
    from thinkchat.lab.cases import Case, read_cases
    from thinkchat.lab.experiment import Plan
    from thinkchat.text import one_line

    if cases and prompt:
        raise click.UsageError("Give a PROMPT or --cases, not both.")
    choices = options.Choices(values)
    presets = choices.presets() or options.Choices(values | {"preset": ("skip",)}).presets()
    chosen = read_cases(cases) if cases else [Case(console.full_prompt(prompt))]
    title = Path(cases).name if cases else one_line(chosen[0].prompt, 40)
    plan = Plan("compare", title, "", choices.defaults, tuple(chosen), tuple(presets), repeats)
    experiments.run_and_report(choices, plan, fresh, exports, as_json)
