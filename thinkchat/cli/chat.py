"""`thinkchat` with no command: the TUI."""

import gc
import sys

from thinkchat.chat.session import Session
from thinkchat.cli.options import Choices
from thinkchat.errors import ThinkchatError
from thinkchat.store.conversations import Store


def open_chat(choices: Choices, resume: bool) -> None:
    session = Session(Store(), choices.config, choices.defaults)
    preset = choices.preset(fill=False)
    if resume:
        choices.continue_latest(session)
    if not (sys.stdin.isatty() and sys.stdout.isatty()):
        raise ThinkchatError("The chat needs a terminal. In a script, use `thinkchat ask`.")
    gc.disable()  # Launching makes hardly any garbage. The app turns it on at its first frame.
    from thinkchat.tui.app import ThinkchatApp

    app = ThinkchatApp(session, preset)
    app.run()
    session.store.close()
    sys.exit(app.return_code or 0)
