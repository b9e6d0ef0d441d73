"""`thinkchat` with no command: the TUI."""

import gc
import sys

from thinkchat.cli import console
from thinkchat.cli.options import Choices
from thinkchat.errors import ThinkchatError


def open_chat(choices: Choices) -> None:
    preset, workspace = choices.preset(fill=False), choices.workspace()
    if not (sys.stdin.isatty() and sys.stdout.isatty()):
        raise ThinkchatError("The chat needs a terminal. In a script, use `thinkchat ask`.")
    gc.disable()  # Launching makes hardly any garbage. The app turns it on at its first frame.
    from thinkchat.tui.app import ThinkchatApp

    app = ThinkchatApp(workspace, preset)
    app.run()
    workspace.store.close()
    if unsaved := workspace.unsaved_texts():
        console.write("\n\n".join(unsaved) + "\n")
        console.note("The text above could not be saved. Copy it now if you need it.")
        sys.exit(app.ending.status or 1)
    sys.exit(app.ending.status or app.return_code or 0)
