"""`thinkchat history`: list and search conversations."""

import json
import time

import click

from thinkchat.cli import console


@click.command("history")
@click.argument("words", nargs=-1)
@click.option(
    "--limit", "-n", type=click.IntRange(1, 10**9), default=50, metavar="N", help="At most N lines."
)
@click.option("--json", "as_json", is_flag=True, help="Print a JSON list.")
def command(words: tuple[str, ...], limit: int, as_json: bool) -> None:
    """List conversations, or find the messages and reasoning that hold all WORDS."""
    from thinkchat import records
    from thinkchat.chat.erasing import open_store
    from thinkchat.store.search import search
    from thinkchat.text import well_formed

    store, query = open_store(), well_formed(" ".join(words)).strip()
    if query:
        hits = search(store, query, limit)
        rows = records.dump(hits)
        lines = [f"{hit.conversation}  {hit.title}: {hit.excerpt}" for hit in hits]
    else:
        found = store.conversations(limit)
        keys = "id", "title", "created", "updated", "pinned"
        rows = [{key: getattr(each, key) for key in keys} for each in found]
        lines = [
            f"{each.id}  {time.strftime('%Y-%m-%d %H:%M', time.localtime(each.updated))} "
            f"{'*' if each.pinned else ' '} {each.title}"
            for each in found
        ]
    if as_json:
        click.echo(json.dumps(rows, indent=2))
    elif lines:
        console.write("\n".join(lines) + "\n")
    else:
        console.note("Nothing matches." if query else "There are no conversations yet.")
