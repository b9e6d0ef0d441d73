"""`thinkchat serve`: the model behind the APIs that other programs speak."""

import os
import sys
from typing import TYPE_CHECKING, Any

import click

from thinkchat.cli import console, options
from thinkchat.support.errors import ThinkchatError
from thinkchat.support.files import user_path
from thinkchat.support.text import size_label

if TYPE_CHECKING:
    from socket import socket

    from thinkchat.serve.app import Access
    from thinkchat.serve.service import Service

PORT = 8765
served = options.group(
    options.backend,
    options.prefill,
    click.option("--after-tool", metavar="PRESET", help="The preset that follows a tool's result."),
    options.chat,
)


@click.command("serve")
@click.option("--host", default="127.0.0.1", show_default=True, metavar="ADDRESS",
              help="Any but loopback needs a key in THINKCHAT_SERVE_KEY.")  # fmt: skip
@click.option("--port", type=click.IntRange(0, 65535), default=PORT, show_default=True,
              metavar="N", help="0 takes a free one.")  # fmt: skip
@click.option("--record", metavar="FILE", help="Append each request to this log, for `drift`.")
@click.option("--allow-origin", multiple=True, metavar="ORIGIN", help="Let this web page ask.")
@click.option("--keep-cache", is_flag=True, help="Keep the cache and the replies on disk.")
@click.option("--clear-cache", is_flag=True, help="Delete what --keep-cache has kept, and exit.")
@click.option("--watch", is_flag=True, help="Show the requests live, and steer their thoughts.")
@served
def serve_command(
    host: str,
    port: int,
    record: str | None,
    allow_origin: tuple[str, ...],
    keep_cache: bool,
    clear_cache: bool,
    watch: bool,
    **values: Any,
) -> None:
    """Give prefill and a stable cache to any OpenAI or Anthropic client. Prints the base URL.

    A last assistant message is a prefill, and the model NAME@PRESET applies a preset. The prefill
    and sampling options are the defaults for requests, and --history is exact unless given.
    """
    import asyncio

    from thinkchat.engine.snapshots import clear_kept, kept_folder
    from thinkchat.serve import app

    if clear_cache:
        console.note(f"Cleared {size_label(clear_kept())} from {kept_folder()}.")
        return
    if watch and not all(stream.isatty() for stream in (sys.stdin, sys.stdout, sys.stderr)):
        raise ThinkchatError("--watch needs a terminal. Without it, requests are logged.")
    origins = [origin.rstrip("/").lower() for origin in allow_origin]
    access = app.Access(os.environ.get(app.KEY_VARIABLE, "").strip(), origins)
    with app.bind(host, port, access) as listener:
        service = make_service(choices_for(values), values["after_tool"], keep_cache, record)
        console.fetch_default_if_needed(service.defaults.settings.source)
        if watch:
            sys.exit(asyncio.run(_watch(service, listener, access)))
        asyncio.run(app.serve(service, listener, access))


def choices_for(values: dict[str, Any]) -> options.Choices:
    return options.Choices(values | {"history": values["history"] or "exact"})


def make_service(
    choices: options.Choices, after_tool: str | None, keep_cache: bool, record: str | None = None
) -> "Service":
    from thinkchat.backends.pool import Pool
    from thinkchat.serve.kept import KeptCache
    from thinkchat.serve.parsing import Defaults
    from thinkchat.serve.service import Recording, Service
    from thinkchat.serve.transcripts import TranscriptCache

    fields = choices.fields
    later = None if after_tool is None else choices.library.get(after_tool).filled(fields)
    defaults = Defaults(choices.defaults, choices.preset(), choices.sampling, fields, later)
    kept_mb = choices.config.kept_cache_mb if keep_cache else 0
    pool = Pool(choices.config.replace(snapshot_mb=0, kept_cache_mb=kept_mb))
    recording = None if record is None else Recording(user_path(record))
    return Service(pool, defaults, recording, TranscriptCache(make=KeptCache) if kept_mb else None)


async def _watch(service: "Service", listener: "socket", access: "Access") -> int:
    """Serves for as long as the screen is open, and returns the exit status."""
    from thinkchat.serve import app
    from thinkchat.tui.watch import WatchApp

    try:
        capabilities = await service.pool.open(service.defaults.settings.source)
        screen = WatchApp(service.pool.config, app.base_url(listener), capabilities)
        service.watchers.append(screen.add)
        await app.serve(service, listener, access, screen.run_async)
    finally:
        await service.pool.close()
    return screen.ending.status or screen.return_code or 0
