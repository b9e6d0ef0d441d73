"""`thinkchat serve`: the model behind OpenAI's chat API."""

import os
from typing import Any

import click

from thinkchat.cli import console, options
from thinkchat.support.files import user_path


@click.command("serve")
@click.option("--host", default="127.0.0.1", show_default=True, metavar="ADDRESS",
              help="Any but loopback needs a key in THINKCHAT_SERVE_KEY.")  # fmt: skip
@click.option("--port", type=click.IntRange(0, 65535), default=8765, show_default=True,
              metavar="N", help="0 takes a free one.")  # fmt: skip
@click.option("--record", metavar="FILE", help="Append each request to this log, for `drift`.")
@click.option("--allow-origin", multiple=True, metavar="ORIGIN", help="Let this web page ask.")
@options.backend
@options.prefill
@options.chat
def serve_command(
    host: str, port: int, record: str | None, allow_origin: tuple[str, ...], **values: Any
) -> None:
    """Give prefill and a stable cache to any OpenAI client. Prints the base URL.

    A last assistant message is a prefill, and the model NAME@PRESET applies a preset. The prefill
    and sampling options are the defaults for requests, and --history is exact unless given.
    """
    import asyncio

    from thinkchat.backends.pool import Pool
    from thinkchat.serve import app
    from thinkchat.serve.app import KEY_VARIABLE, Access
    from thinkchat.serve.parsing import Defaults
    from thinkchat.serve.service import Recording, Service

    choices = options.Choices(values | {"history": values["history"] or "exact"})
    defaults = Defaults(choices.defaults, choices.preset(), choices.sampling, choices.fields)
    origins = [origin.rstrip("/").lower() for origin in allow_origin]
    access = Access(os.environ.get(KEY_VARIABLE, "").strip(), origins)
    with app.bind(host, port, access) as listener:
        recording = None if record is None else Recording(user_path(record))
        console.fetch_default_if_needed(defaults.settings.source)
        # Clients' conversations stay off the disk, and do not push the chat's snapshots out.
        pool = Pool(choices.config.replace(snapshot_mb=0))
        asyncio.run(app.serve(Service(pool, defaults, recording), listener, access))
