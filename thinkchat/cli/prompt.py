"""`thinkchat prompt`: exactly the text that the model would be given."""

from typing import TYPE_CHECKING, Any

import click

from thinkchat.cli import console, options
from thinkchat.core.config import Config
from thinkchat.core.settings import Source
from thinkchat.support.errors import ThinkchatError

if TYPE_CHECKING:
    from thinkchat.prompt.builder import PromptBuilder


@click.command("prompt")
@click.argument("prompt", nargs=-1)
@options.resuming
@options.backend
@options.prefill
@options.chat
def prompt_command(prompt: tuple[str, ...], **values: Any) -> None:
    """Print exactly the text that the model would be given.

    --template FILE is enough; no model is loaded.
    """
    import asyncio

    from thinkchat.backends.embedded import model_path, model_template
    from thinkchat.backends.remote.route import HeldSpaces
    from thinkchat.chat.window import dropped_so_far, shaped
    from thinkchat.core.messages import Message
    from thinkchat.core.request import Request
    from thinkchat.models.header import read_header
    from thinkchat.prompt.builder import PromptBuilder
    from thinkchat.prompt.template import Template

    choices = options.Choices(values)
    prefill, text = choices.preset().prefill, console.full_prompt(prompt)
    request = Request((Message.user(text),), choices.defaults)
    dropped = 0
    if choices.resumes:
        request, last = choices.workspace(keep_settings=False).current.upcoming(text)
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
