"""`thinkchat import`: conversations from thinkchat's own exports and from other clients'."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import click

from thinkchat.cli.console import StatusLine, note
from thinkchat.files import MB
from thinkchat.text import size_label

QUIET_BELOW_BYTES = 5 * MB
_LINES = 10


@click.command("import")
@click.argument("files", nargs=-1, required=True, type=click.Path(path_type=Path, allow_dash=True))
def command(files: tuple[Path, ...]) -> None:
    """Add conversations from an export, and print their ids.

    Reads thinkchat's JSON, OpenAI-style lists of messages, and the exports of ChatGPT, Open WebUI,
    LM Studio, llama.cpp's web page, SillyTavern and ShareGPT, also in a zip. Importing a file
    again adds only what is new in it.
    """
    from thinkchat.chat.erasing import open_store
    from thinkchat.store.importing import import_file

    store = open_store()
    for path in files:
        piped = str(path) == "-"
        name = "Standard input" if piped else str(path)
        with _progress(name) as report:
            result = import_file(store, Path("/dev/stdin") if piped else path, report)
        for conversation in result.conversations:
            click.echo(conversation.id)
        if (len(result.conversations), result.added) != (1, 1):
            note(f"{name}: {result.summary}")
        for sentence in result.left_out:
            note(f"{name}: {sentence}")


@contextmanager
def _progress(name: str) -> Iterator[Callable[[int, int], None]]:
    """One line that is rewritten on a terminal, and a line for each tenth elsewhere."""
    status, shown = StatusLine(), -1

    def report(done: int, total: int) -> None:
        nonlocal shown
        if total < QUIET_BELOW_BYTES:
            return
        step, amount = done * _LINES // total, f"{size_label(done)} of {size_label(total)}"
        if sys.stderr.isatty():
            status.show(f"Importing: {amount}")
        elif step != shown:
            note(f"{name}: {amount}")
        shown = step

    try:
        yield report
    finally:
        status.show("")
