"""What surrounds the app: the user's editor, the clipboard, and the signals that end it."""

import asyncio
import contextlib
import os
import shlex
import signal
import subprocess
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

from thinkchat.support.errors import ThinkchatError
from thinkchat.support.files import MB, read_text

_FROM_THE_KEYBOARD = (signal.SIGINT, signal.SIGQUIT)


def edit_externally(text: str) -> str:
    command = os.environ.get("VISUAL") or os.environ.get("EDITOR") or "vi"
    try:
        with tempfile.TemporaryDirectory(prefix="thinkchat-") as folder:
            path = Path(folder, "message.md")
            path.write_text(text, encoding="utf-8")
            subprocess.run([*shlex.split(command), str(path)], check=True)
            edited = read_text(path, 20 * MB)
    except (OSError, ValueError, subprocess.CalledProcessError) as error:
        raise ThinkchatError(
            f"The editor ({command}) failed, and the draft is unchanged: {error}"
        ) from None
    return text if edited == text else edited.removesuffix("\n")


def copy_locally(text: str) -> None:
    """Copies with the machine's clipboard program, if it has one; OSC 52 is sent as well."""
    import pyperclip

    with contextlib.suppress(pyperclip.PyperclipException, OSError):
        pyperclip.copy(text)


class Ending:
    """Ends the app in order on a signal. `status` is a shell's for the first that came, or 0."""

    def __init__(self) -> None:
        self.status = 0
        self._keyboard_is_lent = False

    def listen(self, leave: Callable[[], object]) -> None:
        """Sets handlers that outlast the loop, so that a second signal cannot cut saving short."""
        loop = asyncio.get_running_loop()
        outputs = [descriptor for descriptor in (1, 2) if os.isatty(descriptor)]

        def hear(number: int, _frame: object) -> None:
            if self._keyboard_is_lent and number in _FROM_THE_KEYBOARD:
                return
            for descriptor in outputs:
                if not os.isatty(descriptor):  # The window was closed: every write would fail.
                    os.dup2(os.open(os.devnull, os.O_WRONLY), descriptor)
            if not self.status and not loop.is_closed():
                self.status = 128 + number
                loop.call_soon_threadsafe(leave)

        for number in (signal.SIGTERM, signal.SIGHUP, *_FROM_THE_KEYBOARD):
            signal.signal(number, hear)

    @contextlib.contextmanager
    def lending_keyboard(self) -> Iterator[None]:
        """Ctrl+C in the user's editor is meant for the editor, but reaches this process too."""
        self._keyboard_is_lent = True
        try:
            yield
        finally:
            self._keyboard_is_lent = False
