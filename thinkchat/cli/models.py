"""`thinkchat models`: pull, list and remove models."""

import click

from thinkchat.cli.console import note
from thinkchat.support.text import size_label, visible


@click.group("models")
def models_command() -> None:
    """Pull, list and remove models."""


@models_command.command("pull")
@click.argument("repo", required=False)
@click.option("--quant", metavar="TYPE", help="Such as Q4_0, Q4_K_M, Q8_0 or F16.")
def pull_command(repo: str | None, quant: str | None) -> None:
    """Get a model from a Hugging Face repository and print the path of its GGUF.

    REPO is OWNER/NAME; without it, the default model is pulled. Safetensors weights of the
    llama and smollm3 architectures are converted. An interrupted pull resumes.
    """
    from thinkchat.cli.preparing import pull_with_progress

    click.echo(visible(str(pull_with_progress(repo, quant))))


@models_command.command("list")
def list_command() -> None:
    """Show the models on this machine."""
    from thinkchat.models import catalogue

    models = catalogue.installed()
    width = max((len(model.name) for model in models), default=0)
    for model in models:
        click.echo(visible(f"{model.name:{width}}  {size_label(model.size):>8}  {model.path}"))
    if not models:
        note("No models yet. `thinkchat models pull` gets the default one.")
    for pull in catalogue.unfinished():
        note(f"Unfinished: {pull.repo} ({size_label(pull.size)}). `pull` resumes, `rm` discards.")


@models_command.command("rm")
@click.argument("name")
def remove_command(name: str) -> None:
    """Delete a model, or an unfinished pull."""
    from thinkchat.models import catalogue

    catalogue.remove(name)
    note(f"Removed {name}.")
