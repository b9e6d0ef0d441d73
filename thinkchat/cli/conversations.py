"""`thinkchat history`, `export` and `import`: the stored conversations."""

import json
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import click

from thinkchat.cli.console import StatusLine, note, write
from thinkchat.support import records
from thinkchat.support.files import MB, write_text
from thinkchat.support.text import size_label, well_formed

QUIET_BELOW_BYTES = 5 * MB
_LINES = 10


@click.command("history")
@click.argument("words", nargs=-1)
@click.option(
    "--limit", "-n", type=click.IntRange(1, 10**9), default=50, metavar="N", help="At most N lines."
)
@click.option("--json", "as_json", is_flag=True, help="Print a JSON list.")
def history_command(words: tuple[str, ...], limit: int, as_json: bool) -> None:
    """List conversations, or find the messages and reasoning that hold all WORDS."""
    from thinkchat.chat.workspace import open_store
    from thinkchat.store.search import search

    store, query = open_store(), well_formed(" ".join(words)).strip()
    if query:
        hits = search(store, query, limit)
        rows = records.dump(hits)
        lines = [f"{hit.conversation}  {hit.title}: {hit.excerpt}" for hit in hits]
    else:
        found = store.conversations(limit)
        keys = "id", "title", "created", "updated", "pinned"
        rows = [{key: getattr(row, key) for key in keys} for row in found]
        lines = [
            f"{row.id}  {time.strftime('%Y-%m-%d %H:%M', time.localtime(row.updated))} "
            f"{'*' if row.pinned else ' '} {row.title}"
            for row in found
        ]
    if as_json:
        click.echo(json.dumps(rows, indent=2))
    elif lines:
        write("\n".join(lines) + "\n")
    else:
        note("Nothing matches." if query else "There are no conversations yet.")


@click.command("export")
@click.argument("conversation", metavar="[ID]", required=False)
@click.option("--format", "kind", type=click.Choice(["md", "json"]), help="By default, md.")
@click.option("--output", "-o", type=click.Path(path_type=Path), help="Write to this file.")
def export_command(conversation: str | None, kind: str | None, output: Path | None) -> None:
    """Print a conversation, by default the latest.

    Markdown shows the current branch; JSON holds everything, and `import` reads it.
    """
    from thinkchat.chat.workspace import open_store
    from thinkchat.store.export import EXPORTERS

    store = open_store()
    kind = kind or ("json" if output and output.suffix.lower() == ".json" else "md")
    text = EXPORTERS[kind](store, store.find(conversation))
    if output:
        write_text(output, text)
    else:
        write(text)


@click.command("import")
@click.argument("files", nargs=-1, required=True, type=click.Path(path_type=Path, allow_dash=True))
def import_command(files: tuple[Path, ...]) -> None:
    """Add conversations from an export, and print their ids.

    Reads thinkchat's JSON, OpenAI-style lists of messages, and the exports of ChatGPT, Open WebUI,
    LM Studio, llama.cpp's web page, SillyTavern and ShareGPT, also in a zip. Importing a file
    again adds only what is new in it.
    """
    from thinkchat.chat.workspace import open_store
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
