"""`thinkchat models`: pull, list and remove models."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import click

from thinkchat.models.progress import PullProgress, Report
from thinkchat.text import size_label, visible

_LINES_PER_STAGE = 10
_QUIET_BELOW_BYTES = 50_000_000


@click.group("models")
def command() -> None:
    """Pull, list and remove models."""


@command.command("pull")
@click.argument("repo", required=False)
@click.option("--quant", metavar="TYPE", help="Such as Q4_0, Q4_K_M, Q8_0 or F16.")
def pull_command(repo: str | None, quant: str | None) -> None:
    """Get a model from a Hugging Face repository and print the path of its GGUF.

    REPO is OWNER/NAME; without it, the default model is pulled. Safetensors weights of the
    llama and smollm3 architectures are converted. An interrupted pull resumes.
    """
    click.echo(visible(str(pull_with_progress(repo, quant))))


@command.command("list")
def list_command() -> None:
    """Show the models on this machine."""
    from thinkchat.models import catalogue

    models = catalogue.installed()
    width = max((len(model.name) for model in models), default=0)
    for model in models:
        click.echo(visible(f"{model.name:{width}}  {size_label(model.size):>8}  {model.path}"))
    if not models:
        click.echo("No models yet. `thinkchat models pull` gets the default one.", err=True)
    for pull in catalogue.unfinished():
        note = f"Unfinished: {pull.repo} ({size_label(pull.size)}). `pull` resumes, `rm` discards."
        click.echo(visible(note), err=True)


@command.command("rm")
@click.argument("name")
def remove_command(name: str) -> None:
    """Delete a model, or an unfinished pull."""
    from thinkchat.models import catalogue

    catalogue.remove(name)
    click.echo(visible(f"Removed {name}."), err=True)


def pull_with_progress(repo: str | None, quant: str | None = None) -> Path:
    """Pull `repo`, or the default model if it is None, with progress on standard error."""
    from thinkchat.models.catalogue import DEFAULT_WEIGHTS_REPO
    from thinkchat.models.pull import pull, pull_default

    with _bars() if sys.stderr.isatty() else _lines() as report:
        if repo is None and quant is None:
            return pull_default(report)
        return pull(DEFAULT_WEIGHTS_REPO if repo is None else repo, quant, report)


@contextmanager
def _bars() -> Iterator[Report]:
    from rich import progress as rich
    from rich.console import Console

    bars = rich.Progress(
        rich.TextColumn("{task.description}", markup=False),
        rich.BarColumn(),
        rich.TextColumn("{task.fields[amount]}"),
        rich.TimeRemainingColumn(),
        console=Console(stderr=True),
        redirect_stdout=False,
    )
    tasks: dict[str, rich.TaskID] = {}

    def report(progress: PullProgress) -> None:
        if progress.stage not in tasks:
            for task in bars.tasks:
                bars.update(task.id, visible=task.total is not None)
            tasks[progress.stage] = bars.add_task(
                visible(progress.stage), total=progress.total, completed=progress.done, amount=""
            )
            bars.start()  # Only now: a model that is already here needs no display.
        bars.update(
            tasks[progress.stage],
            completed=progress.done,
            total=progress.total,
            amount=_amount(progress),
        )

    try:
        yield report
    finally:
        if tasks:
            bars.stop()


@contextmanager
def _lines() -> Iterator[Report]:
    shown: set[tuple[str, int]] = set()

    def report(progress: PullProgress) -> None:
        total = progress.total or 0
        long = total >= _QUIET_BELOW_BYTES
        step = progress.stage, progress.done * _LINES_PER_STAGE // total if long else 0
        if step not in shown:
            shown.add(step)
            line = f"{progress.stage}: {_amount(progress)}" if long else progress.stage
            click.echo(visible(line), err=True)

    yield report


def _amount(progress: PullProgress) -> str:
    if progress.total is None:
        return ""
    return f"{size_label(progress.done)} of {size_label(progress.total)}"
