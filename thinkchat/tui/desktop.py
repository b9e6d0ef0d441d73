"""The user's own editor and clipboard."""

import contextlib
import os
import shlex
import subprocess
import tempfile
from pathlib import Path

from thinkchat.errors import ThinkchatError
from thinkchat.files import MB, read_text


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
    """Does nothing on a machine with no clipboard program; OSC 52 is sent as well."""
    import pyperclip

    with contextlib.suppress(pyperclip.PyperclipException, OSError):
        pyperclip.copy(text)
