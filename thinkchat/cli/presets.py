"""`thinkchat presets`: the preset library."""

import json
from typing import Any

import click

from thinkchat.cli import console, options
from thinkchat.core.settings import given, overlay
from thinkchat.support import records


@click.group("presets", invoke_without_command=True)
@click.option("--json", "as_json", is_flag=True, help="List them as JSON.")
@click.pass_context
def presets_command(context: click.Context, as_json: bool) -> None:
    """List, show, add and remove presets."""
    if not context.invoked_subcommand:
        context.invoke(list_command, as_json=as_json)


@presets_command.command("list")
@click.argument("words", nargs=-1)
@click.option("--json", "as_json", is_flag=True, help="List them as JSON.")
def list_command(words: tuple[str, ...] | None, as_json: bool) -> None:
    """List the presets, or those that hold all WORDS."""
    presets = options.open_library().search(" ".join(words or ()))
    if as_json:
        click.echo(json.dumps(records.dump(presets), indent=2))
        return
    width = max((len(preset.name) for preset in presets), default=0)
    for preset in presets:
        console.write(f"{preset.name:{width}}  {preset.kind:12}  {preset.description}\n")


@presets_command.command("show")
@click.argument("name")
def show_command(name: str) -> None:
    """Print a preset as TOML."""
    from thinkchat.generate.presets import as_toml

    console.write(as_toml(options.open_library().get(name)))


@presets_command.command("add")
@click.argument("name")
@click.option("--description", default="", help="What the picker shows beside the name.")
@options.prefill
@options.sampling
def add_command(name: str, description: str, **values: Any) -> None:
    """Save these options as a preset, and print its file. --preset starts from a copy."""
    choices = options.Choices(values)
    preset = choices.preset(fill=False)
    preset = preset.replace(sampling=overlay(preset.sampling, choices.sampling))
    if not (preset.primes or given(preset.sampling)):
        raise click.UsageError(
            "Give --think, --close, --answer, --budget, --exit-when-sure, --preset or a sampling "
            "option."
        )
    path = choices.library.save(preset.replace(name=name, description=description))
    console.write(f"{path}\n")


@presets_command.command("rm")
@click.argument("name")
def remove_command(name: str) -> None:
    """Delete one of your presets."""
    options.open_library().delete(name)
