"""The real command on a pseudo-terminal, driven by real bytes."""

import contextlib
import fcntl
import os
import pty
import re
import struct
import subprocess
import termios
import threading
import time

from tests.support.chatting import COMMAND

_STYLE = re.compile(r"\x1b\[[0-9;]*m")


def wait_for(condition, seconds=90):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "what was awaited never happened"
        time.sleep(0.005)
    return result


class Terminal:
    def __init__(self, *arguments, command=COMMAND, cwd=None, size=(100, 30)):
        self._master, slave = pty.openpty()
        fcntl.ioctl(slave, termios.TIOCSWINSZ, struct.pack("4H", size[1], size[0], 0, 0))
        environment = os.environ | {
            "TERM": "xterm-256color",
            "COLORTERM": "truecolor",
            "LANG": "C.UTF-8",
        }
        self.process = subprocess.Popen(
            [*command, *map(str, arguments)],
            stdin=slave,
            stdout=slave,
            stderr=slave,
            cwd=cwd,
            env=environment,
            start_new_session=True,
        )
        os.close(slave)
        self._received, self._searched = bytearray(), {}
        self._reader = threading.Thread(target=self._read, daemon=True)
        self._reader.start()

    def _read(self):
        with contextlib.suppress(OSError):
            while data := os.read(self._master, 65536):
                self._received += data

    @property
    def output(self):
        return self._received.decode(errors="replace")

    def forget(self):
        self._received.clear()
        self._searched.clear()

    def has_shown(self, text):
        """Looks only at what is new since the last look for this text."""
        start, self._searched[text] = (
            self._searched.get(text, 0),
            max(0, len(self._received) - 2000),
        )
        return text in _STYLE.sub("", self._received[start:].decode(errors="replace"))

    def expect(self, text):
        def shown():
            ended, found = not self._reader.is_alive(), self.has_shown(text)
            assert found or not ended, self.output[-3000:]
            return found

        wait_for(shown)

    def type(self, text):
        data = text.encode()
        while data:
            data = data[os.write(self._master, data) :]

    def paste(self, text):
        self.type(f"\x1b[200~{text}\x1b[201~")

    def quit(self):
        self.type("\x11")
        assert self.process.wait(60) == 0, self.output[-3000:]

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.wait()
        self._reader.join(5)
        os.close(self._master)
