"""`thinkchat sweep`: lock-in against prefill length, or accuracy against the thinking budget."""

from typing import TYPE_CHECKING, Any

import click

from thinkchat.cli import experiments
from thinkchat.errors import ThinkchatError

if TYPE_CHECKING:
    from thinkchat.lab.experiment import Origin


@click.command("sweep")
@experiments.cases_option("A case file, or the built-in `word-problems`.")
@click.option("--budgets", metavar="LIST", help="Sweep these budgets, such as 0,64,256,none.")
@click.option(
    "--corrupt",
    type=click.Choice(["solution", "thought"]),
    help="Where the flaw goes. By default, in the cases' worked solutions if all have one.",
)
@click.option(
    "--depth",
    type=click.IntRange(0, 100),
    metavar="N",
    help="The most steps past the flaw; 4 by default.",
)
@experiments.shared_options
def command(
    budgets: str | None, corrupt: "Origin | None", depth: int | None, **values: Any
) -> None:
    """Find how many flawed steps lock the model in, or how long it needs to think.

    Cases with steps get the first 0, 1, … n of them as a prefill. For cases with only an answer,
    right working is corrupted, and prefilled up to 0, 1, … n steps past the flaw. There, and
    with --budgets, --max-tokens limits the thought.
    """
    from thinkchat.lab.planning import read_budgets

    asked = experiments.Invocation.of(values)
    if budgets is None:
        asked.run(asked.planner().lock_in(corrupt, depth))
    elif corrupt or depth is not None:
        raise click.UsageError("--corrupt and --depth do not go with --budgets.")
    else:
        try:
            limits = read_budgets(budgets)
        except ThinkchatError as error:
            raise click.UsageError(str(error)) from None
        asked.run(asked.planner().budgets(limits))
