"""`thinkchat compare`: baseline against primed."""

from typing import Any

import click

from thinkchat.cli import console, experiments, options


@click.command("compare")
@click.argument("prompt", nargs=-1)
@experiments.cases_option("A case file, or the built-in set `coding`.", required=False)
@options.prefill
@experiments.shared_options
def command(prompt: tuple[str, ...], **values: Any) -> None:
    """Run a prompt or a set of cases with and without a prefill.

    The prefill is the preset skip, unless you give one. Several --preset options are ranked.
    """
    from thinkchat.judge.checks import Case
    from thinkchat.lab.experiment import Plan
    from thinkchat.text import one_line

    asked = experiments.Invocation.of(values)
    if asked.cases and prompt:
        raise click.UsageError("Give a PROMPT or --cases, not both.")
    presets = asked.choices.presets() or options.Choices(values | {"preset": ("skip",)}).presets()
    if asked.cases:
        plan = asked.planner().compare(presets)
    else:
        case, settings = Case(console.full_prompt(prompt)), asked.choices.defaults
        title = one_line(case.prompt, 40)
        plan = Plan("compare", title, "", settings, (case,), tuple(presets), asked.repeats)
    asked.run(plan)
