"""The `thinkchat` command. Each subcommand's module is imported only when it is needed."""

import gc
import importlib
import os
import sys
from typing import Any

import click

from thinkchat.cli import console, options
from thinkchat.support.errors import ThinkchatError

_MODULES = {
    **{name: name for name in ("ask", "serve", "launch")},
    **dict.fromkeys(("compare", "sweep", "tune", "results"), "experiments"),
    **dict.fromkeys(("prompt", "presets"), "presets"),
    **dict.fromkeys(("template", "drift"), "template"),
    **dict.fromkeys(("history", "export", "import"), "conversations"),
    **dict.fromkeys(("ps", "stop"), "engines"),
    **{name: name for name in ("models", "doctor")},
}
_INTERRUPTED = 130


def _open_chat(choices: options.Choices) -> None:
    preset, workspace = choices.preset(fill=False, default=True), choices.workspace()
    if not (sys.stdin.isatty() and sys.stdout.isatty()):
        raise ThinkchatError("The chat needs a terminal. In a script, use `thinkchat ask`.")
    gc.disable()  # Launching makes hardly any garbage. The app turns it on at its first frame.
    sys.setswitchinterval(0.0005)  # A key passes two other threads, and each waits so long to run.
    from thinkchat.tui.app import ThinkchatApp

    app = ThinkchatApp(workspace, preset)
    app.run()
    workspace.store.close()
    if unsaved := workspace.unsaved_texts():
        console.write("\n\n".join(unsaved) + "\n")
        console.note("The text above could not be saved. Copy it now if you need it.")
        sys.exit(app.ending.status or 1)
    sys.exit(app.ending.status or app.return_code or 0)


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_MODULES)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in self.list_commands(ctx):
            return None
        module = importlib.import_module(f"thinkchat.cli.{_MODULES[cmd_name]}")
        command: click.Command = getattr(module, f"{cmd_name}_command")
        return command

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except KeyboardInterrupt:
            ctx.exit(_INTERRUPTED)
        except BrokenPipeError:  # The reader, such as `head`, has seen enough.
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            ctx.exit(1)
        except (ThinkchatError, OSError) as error:
            console.note(f"thinkchat: {error}")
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
@options.tools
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

    _open_chat(options.Choices(values))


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
