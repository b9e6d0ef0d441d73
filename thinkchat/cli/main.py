"""The `thinkchat` command. Each subcommand's module is imported only when it is needed."""

import gc
import importlib
import os
import sys
from typing import Any

import click

from thinkchat.cli import options
from thinkchat.errors import ThinkchatError
from thinkchat.text import visible

_COMMANDS = (
    "ask serve prompt compare sweep tune presets models template drift history export import doctor"
)
INTERRUPTED = 130


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return _COMMANDS.split()

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in self.list_commands(ctx):
            return None
        module = "import_" if cmd_name == "import" else cmd_name
        command: click.Command = importlib.import_module(f"thinkchat.cli.{module}").command
        return command

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except KeyboardInterrupt:
            ctx.exit(INTERRUPTED)
        except BrokenPipeError:  # The reader, such as `head`, has seen enough.
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            ctx.exit(1)
        except (ThinkchatError, OSError) as error:
            click.echo(f"thinkchat: {visible(str(error))}", err=True)
            ctx.exit(1)


@click.group(
    cls=_Commands,
    invoke_without_command=True,
    context_settings={"help_option_names": ["-h", "--help"]},
)
@click.version_option(package_name="thinkchat", message="thinkchat %(version)s")
@options.backend
@options.prefill
@options.chat
@options.resuming
@click.pass_context
def cli(context: click.Context, /, **values: Any) -> None:
    """Chat with a reasoning model, and write the start of its thought.

    With no command, opens the chat.
    """
    if context.invoked_subcommand:
        if any(options.is_given(value) for value in values.values()):
            raise click.UsageError(
                f"Options go after the command: thinkchat {context.invoked_subcommand} …"
            )
        return
    from thinkchat.cli.chat import open_chat

    open_chat(options.Choices(values))


def main() -> None:
    for stream in (sys.stdout, sys.stderr):
        # What goes into a pipe or a file must be whole, whatever the locale.
        encoding = None if stream.isatty() else "utf-8"
        stream.reconfigure(encoding=encoding, errors="replace")  # type: ignore[union-attr]
    # httpx imports its own command line, with Rich and Pygments, unless that fails.
    sys.modules.setdefault("httpx._main", None)  # type: ignore[arg-type]
    gc.set_threshold(5000)  # Imports would set off many collections, which find little.
    try:
        cli(prog_name="thinkchat")
    finally:
        gc.freeze()  # Nor is the last one, at exit, worth its time.
