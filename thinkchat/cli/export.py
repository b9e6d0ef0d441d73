"""`thinkchat export`: a conversation as Markdown or JSON."""

from pathlib import Path

import click

from thinkchat.cli import console


@click.command("export")
@click.argument("conversation", metavar="[ID]", required=False)
@click.option("--format", "kind", type=click.Choice(["md", "json"]), help="By default, md.")
@click.option("--output", "-o", type=click.Path(path_type=Path), help="Write to this file.")
def command(conversation: str | None, kind: str | None, output: Path | None) -> None:
    """Print a conversation, by default the latest.

    Markdown shows the current branch; JSON holds everything, and `import` reads it.
    """
    from thinkchat.chat.erasing import open_store
    from thinkchat.files import write_text
    from thinkchat.store.export import EXPORTERS

    store = open_store()
    kind = kind or ("json" if output and output.suffix.lower() == ".json" else "md")
    text = EXPORTERS[kind](store, store.find(conversation))
    if output:
        write_text(output, text)
    else:
        console.write(text)
