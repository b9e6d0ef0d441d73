"""Where `template` and `drift` get their template: a file, a GGUF, a pulled model or a server."""

import os
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

import click

from thinkchat.cli.options import dialect, group
from thinkchat.core.config import load_config
from thinkchat.core.settings import Source
from thinkchat.support.errors import ThinkchatError

if TYPE_CHECKING:
    from thinkchat.backends.remote.kinds import Kind
    from thinkchat.prompt.template import Template

# Stand-ins where nothing says what these tokens are; drift does not depend on them.
_BOS, _EOS = "<s>", "</s>"

server_options = group(
    click.option("--url", help="Take the template from the server at this base URL."),
    click.option("--profile", help="Take the template from a server in the config file."),
    click.option("--model", "-m", help="The server's model, where it has several."),
    dialect,
)


@dataclass(frozen=True)
class FoundTemplate:
    """`server` is the kind of server that gave the template, if one did."""

    template: "Template"
    server: "Kind | None" = None


def find_template(file: Path | None, source: Source, file_label: str) -> FoundTemplate | None:
    """None if neither is named. The config's own server is never a default: a check is explicit."""
    if file and source.remote:
        option = "--url" if source.url else "--profile"
        raise click.UsageError(f"{file_label} and {option} each name a template. Give only one.")
    if source.model and not source.remote:
        raise click.UsageError(
            f"--model goes with --url or --profile. Give a local model as {file_label}."
        )
    if source.remote:
        import asyncio

        return asyncio.run(_from_server(source))
    return FoundTemplate(_from_file(file).configured(source)) if file else None


async def _from_server(source: Source) -> FoundTemplate:
    from thinkchat.backends.remote.connection import Connection
    from thinkchat.backends.remote.endpoint import resolve
    from thinkchat.backends.remote.server import models_sentence, recognise
    from thinkchat.backends.remote.survey import ServerTemplate, survey

    connection = Connection(resolve(source, load_config()))
    try:
        server, cards = await recognise(connection)
        # Only a router has to load a model to show its template. Ollama would load one in vain.
        found = await survey(server, may_load=bool(server.query))
    finally:
        await connection.close()
    place = f"{server.kind.label} at {connection.endpoint.host}"
    if not found.template or isinstance(found.template, ServerTemplate):
        if cards and not {server.model, f"{server.model}:latest"} & cards.keys():
            raise ThinkchatError(
                f"{place} has no model {server.model}. {models_sentence(connection, cards)}"
            )
        raise ThinkchatError(
            f"{place} does not give a Jinja chat template for {server.model}. "
            "Name the model's GGUF or its chat_template.jinja instead."
        )
    named = connection.endpoint.template_source
    template = replace(found.template.configured(named), name=f"The template of {place}")
    if not (template.bos or template.eos):
        template = replace(template, bos=_BOS, eos=_EOS)
    return FoundTemplate(template, server.kind)


def _from_file(path: Path) -> "Template":
    from thinkchat.models import catalogue
    from thinkchat.prompt.template import Template

    if not os.path.lexists(path):
        with suppress(ThinkchatError):  # Reading it as a file names the cause.
            path = catalogue.resolve(str(path))
    if not _is_gguf(path):
        return Template.from_file(path, _BOS, _EOS)
    from thinkchat.models.header import read_header

    header = read_header(path)
    if not header.chat_template:
        raise ThinkchatError(f"{path} has no chat template.")
    name = f"The template of {path.name}"
    return Template(
        header.chat_template, name, header.bos_token, header.eos_token, pad=header.pad_token
    )


def _is_gguf(path: Path) -> bool:
    if path.suffix.lower() == ".gguf":
        return True
    try:
        if not path.is_file():  # Peeking would eat the start of a pipe.
            return False
        with path.open("rb") as file:
            return file.read(4) == b"GGUF"
    except OSError:
        return False  # Reading it as text names the cause.
