"""What the server writes down: a line for each request, and with --record the request itself."""

import json
import os
import stat
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path

from thinkchat.core import figures
from thinkchat.core.openai import Json
from thinkchat.serve.completion import Completion
from thinkchat.serve.parsing import Body
from thinkchat.support.errors import ThinkchatError
from thinkchat.support.text import one_line, visible

# Only these are recorded, since some clients put keys into the body too.
_RECORDED = set(Body.__struct_fields__)


def log(text: str) -> None:
    with suppress(OSError):  # A closed pipe or a full disk is no reason to fail a request.
        print(time.strftime("%H:%M:%S"), visible(one_line(text, 1000)), file=sys.stderr, flush=True)


def describe(completion: Completion, outcome: str) -> str:
    reply = completion.so_far.reply
    usage, count = reply.usage, figures.count
    preset = completion.asked.preset
    both = preset.budget is not None and (preset.name or preset.prefill)
    parts = [
        f"{preset.label}, budget {preset.budget}" if both else preset.label,
        f"prompt {count(usage, 'prompt')}, cached {count(usage, 'cached')} "
        f"({figures.percent(usage.reuse)})",
        f"wrote {count(usage, 'generated')}, reasoning {count(usage, 'reasoning')}"
        + figures.probe_cost(usage),
        figures.seconds(reply.timing.wall_s),
        outcome,
    ]
    parts += [figures.miss_summary(reply.miss)] if reply.miss else []
    return " · ".join([*parts, *reply.notices])


class Recording:
    """Appends to a file that only its owner can read, in the form that `drift` takes."""

    def __init__(self, path: Path) -> None:
        self._path, self._lock = path, threading.Lock()
        try:
            self._append(b"")
        except OSError as error:
            raise ThinkchatError(f"Cannot write {path}: {error.strerror}.") from None

    def add(self, data: Json) -> None:
        kept = {key: value for key, value in data.items() if key in _RECORDED}
        try:
            self._append(json.dumps(kept, ensure_ascii=False).encode() + b"\n")
        except OSError as error:
            log(f"The request was not recorded in {self._path}: {error.strerror}.")

    def _append(self, line: bytes) -> None:
        handle = os.open(self._path, os.O_RDWR | os.O_APPEND | os.O_CREAT, 0o600)
        with self._lock, os.fdopen(handle, "ab") as file:
            status = os.fstat(handle)
            if stat.S_ISREG(status.st_mode) and status.st_mode & 0o077:
                os.fchmod(handle, 0o600)
            size = status.st_size
            cut_off = size and os.pread(handle, 1, size - 1) != b"\n"
            file.write(b"\n" + line if cut_off else line)
