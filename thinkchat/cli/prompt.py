"""`thinkchat prompt`: exactly the text that the model would be given."""

from typing import TYPE_CHECKING, Any

import click

from thinkchat.cli import console, options
from thinkchat.errors import ThinkchatError

if TYPE_CHECKING:
    from thinkchat.config import Config
    from thinkchat.prompt.builder import PromptBuilder
    from thinkchat.turn import Source


@click.command("prompt")
@click.argument("prompt", nargs=-1)
@click.option("--continue", "-c", "resume", is_flag=True, help="After the latest conversation.")
@options.backend
@options.prefill
@options.chat
def command(prompt: tuple[str, ...], resume: bool, **values: Any) -> None:
    """Print exactly the text that the model would be given.

    --template FILE is enough; no model is loaded.
    """
    from dataclasses import replace

    from thinkchat.turn import Message, Request

    choices = options.Choices(values)
    prefill, text = choices.preset().prefill, console.full_prompt(prompt)
    request = Request((Message("user", text),), choices.defaults)
    if resume:
        from thinkchat.chat.session import Session
        from thinkchat.store.conversations import Store

        session = Session(Store(), choices.config, choices.defaults)
        session.open(session.store.find())
        settings = choices.over(session.settings)
        session.conversation = replace(session.conversation, settings=settings, imported=False)
        request = session.upcoming(text)
    built = _builder(request.settings.source, choices.config).build(
        replace(request, prefill=prefill)
    )
    for notice in built.notices:
        console.note(notice)
    console.write(built.text)


def _builder(source: "Source", config: "Config") -> "PromptBuilder":
    from thinkchat.backends.embedded.backend import model_path, model_template
    from thinkchat.models.header import read_header
    from thinkchat.prompt.builder import PromptBuilder
    from thinkchat.prompt.template import Template

    if source.remote:
        import asyncio

        return asyncio.run(_servers_builder(source, config))
    if source.template and not source.model:
        return PromptBuilder(Template.from_file(source.template))
    path = model_path(source)
    return PromptBuilder(model_template(source, path, read_header(path)))


async def _servers_builder(source: "Source", config: "Config") -> "PromptBuilder":
    from thinkchat.backends.factory import make_backend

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
