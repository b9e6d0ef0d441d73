"""Standard input and output, as the commands that talk to a model use them."""

import os
import re
import select
import sys
from typing import TextIO

import click

from thinkchat.core.messages import Message
from thinkchat.core.settings import Source
from thinkchat.support.errors import ThinkchatError
from thinkchat.support.files import MB, decode_text
from thinkchat.support.text import size_label, visible, well_formed

_PIPE_LIMIT = 20 * MB
_PIPE_HINT_S = 3


def write(text: str, stream: TextIO | None = None) -> None:
    """A pipe gets the text as it is; a terminal gets no control characters."""
    stream = stream or sys.stdout
    stream.write(visible(text) if stream.isatty() else text)
    stream.flush()


def note(text: str) -> None:
    click.echo(visible(text), err=True)


class StatusLine:
    """One line on a terminal's standard error that is written over; nothing in a pipe."""

    def __init__(self) -> None:
        self._text = ""

    def show(self, text: str) -> None:
        if text != self._text and sys.stderr.isatty():
            sys.stderr.write(f"\r\x1b[K{text}")
            sys.stderr.flush()
        self._text = text


def full_prompt(words: tuple[str, ...], may_be_empty: bool = False) -> str:
    """The arguments, then whatever is piped in."""
    parts = [well_formed(" ".join(words)) if words != ("-",) else "", _piped()]
    prompt = "\n\n".join(part for part in parts if part.strip())
    if not (prompt or may_be_empty):
        raise click.UsageError("Give a prompt, as an argument or on standard input.")
    return prompt


def message(words: tuple[str, ...], files: tuple[str, ...]) -> Message:
    """The prompt, with the files that --file names."""
    attachments = []
    if files:
        from thinkchat.chat.attachments import named

        attachments = [file for name in files for file in named(name)]
    for word in re.findall(r"(?<!\S)@(\S+)", " ".join(words)):
        name = word.rstrip(".,;:!?)")
        if name not in files and os.path.exists(name):  # noqa: PTH110 (pathlib's can raise)
            note(f"@{name} attaches a file only in the chat. Here, use --file {name}.")
    return Message.user(full_prompt(words, bool(files)), *dict.fromkeys(attachments))


def is_attended() -> bool:
    """Whether there is a terminal on which to ask the user."""
    return bool(sys.stdin and sys.stdin.isatty() and sys.stderr.isatty())


def _piped() -> str:
    if sys.stdin is None or sys.stdin.isatty():
        return ""
    if not select.select([sys.stdin], [], [], _PIPE_HINT_S)[0]:
        note("Waiting for standard input (give </dev/null if there is none)…")
    data = sys.stdin.buffer.read(_PIPE_LIMIT + 1)
    if len(data) > _PIPE_LIMIT:
        raise ThinkchatError(f"Standard input is over the limit of {size_label(_PIPE_LIMIT)}.")
    return decode_text(data, "Standard input").removesuffix("\n")


def fetch_default_if_needed(source: Source) -> None:
    """Get whatever is missing to run `source` here: the default model, or the engine."""
    if not source.remote:
        from thinkchat.cli.preparing import prepare

        prepare(source.model)
