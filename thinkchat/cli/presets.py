"""`thinkchat presets` and `prompt`: the preset library, and the exact text that a prefill makes."""

import json
from typing import TYPE_CHECKING, Any

import click

from thinkchat.cli import console, options
from thinkchat.core.config import Config
from thinkchat.core.prefill import Prefill
from thinkchat.core.settings import Source, given, overlay
from thinkchat.support import records
from thinkchat.support.errors import ThinkchatError

if TYPE_CHECKING:
    from thinkchat.prompt.builder import PromptBuilder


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
            "Give --think, --close, --answer, --budget, --avoid, --exit-when-sure, --preset or a "
            "sampling option."
        )
    path = choices.library.save(preset.replace(name=name, description=description))
    console.write(f"{path}\n")


@presets_command.command("rm")
@click.argument("name")
def remove_command(name: str) -> None:
    """Delete one of your presets."""
    options.open_library().delete(name)


@click.command("prompt")
@click.argument("prompt", nargs=-1)
@options.resuming
@options.files
@options.backend
@options.prefill
@options.chat
def prompt_command(prompt: tuple[str, ...], files: tuple[str, ...], **values: Any) -> None:
    """Print exactly the text that the model would be given.

    --template FILE is enough; no model is loaded.
    """
    import asyncio

    from thinkchat.backends.embedded import model_path, model_template
    from thinkchat.backends.remote.route import HeldSpaces
    from thinkchat.chat.window import dropped_so_far, shaped
    from thinkchat.core.request import Request
    from thinkchat.generate.rules import on_a_new_line
    from thinkchat.models.header import read_header
    from thinkchat.prompt.builder import PromptBuilder
    from thinkchat.prompt.template import Template

    choices = options.Choices(values)
    preset, message = choices.preset(default=True), console.message(prompt, files)
    prefill = preset.prefill
    if preset.form and not prefill.closed:
        prefill = Prefill(prefill.reasoning + on_a_new_line(prefill.reasoning, preset.form[0]))
    request = Request((message,), choices.defaults)
    dropped = 0
    if choices.resumes:
        request, last = choices.workspace(keep_settings=False).current.upcoming(message)
        dropped = dropped_so_far(request, last, last.context if last else None)
    source = request.settings.source
    prefill = HeldSpaces(prefill).prefill if source.remote else prefill
    if source.remote:
        builder = asyncio.run(_servers_builder(source, choices.config))
    elif source.template and not source.model:
        builder = PromptBuilder(Template.from_file(source.template).configured(source))
    else:
        path = model_path(source)
        builder = PromptBuilder(model_template(source, path, read_header(path)))
    built = builder.build(shaped(request, dropped, builder).replace(prefill=prefill))
    for notice in built.notices:
        console.note(notice)
    console.write(built.text)


async def _servers_builder(source: Source, config: Config) -> "PromptBuilder":
    from thinkchat.backends.pool import make_backend

    backend = make_backend(source, config)
    try:
        builder = (await backend.open()).builder
    finally:
        await backend.close()
    if not builder:
        raise ThinkchatError(
            "This server renders the prompt itself, so its text is not known here. Give the "
            "model's template with --template."
        )
    return builder
