"""`thinkchat import`: conversations from JSON."""

from pathlib import Path

import click


@click.command("import")
@click.argument("files", nargs=-1, required=True, type=click.Path(path_type=Path, allow_dash=True))
def command(files: tuple[Path, ...]) -> None:
    """Add a thinkchat JSON export or an OpenAI-style list of messages, and print its id."""
    from thinkchat.store.conversations import Store
    from thinkchat.store.importing import import_file

    store = Store()
    for path in files:
        click.echo(import_file(store, Path("/dev/stdin") if str(path) == "-" else path).id)
