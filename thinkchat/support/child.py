"""Native or untrusted work in a child process, spoken to in JSON lines."""

import atexit
import contextlib
import json
import os
import queue
import signal
import socket
import subprocess
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, Self

Json = dict[str, Any]
_LAUNCH = (
    "import importlib, sys; sys.path.append(sys.argv[1]); "
    "importlib.import_module(sys.argv[2]).main()"
)
_LAST_LINES = 5
_QUICK_JOB_S = 0.1  # About what it takes to start another child.


def command_for(module: str) -> list[str]:
    """Runs its `main()`. -P: a file in the user's working directory must not shadow a library."""
    return [sys.executable, "-P", "-c", _LAUNCH, str(Path(__file__).parents[2]), module]


def cause_of_death(status: int | None, log: Iterable[bytes]) -> str:
    """From a process's exit status, if that is known, and the end of its standard error."""
    how = f"exit status {status}"
    if status is None or status < 0:
        how = (signal.strsignal(-status) or "").lower() if status else "cause unknown"
    lines = [line.decode(errors="replace").strip()[:300] for line in log if line.strip()]
    if not lines or status == -signal.SIGKILL:
        return how
    *before, last = lines[-_LAST_LINES:]  # A GPU's library gives its reason first.
    said = "; ".join([*(line for line in before if " error" in line), last])
    return f"its last words: {said}" if status is None else f"{how}: {said}"


class Line:
    """JSON lines over a socket. Sending never waits, and a dead peer only ends the reading."""

    def __init__(self, link: socket.socket) -> None:
        self._link, self._input = link, link.makefile("rb")
        self._outbox: queue.SimpleQueue[bytes | None] = queue.SimpleQueue()
        self._writer = threading.Thread(target=self._write, daemon=True)
        self._writer.start()

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Json:
        with contextlib.suppress(ConnectionError):
            if (line := self._input.readline()).endswith(b"\n"):
                packet: Json = json.loads(line)
                return packet
        raise StopIteration

    def send(self, packet: Json) -> None:
        self._outbox.put(json.dumps(packet).encode() + b"\n")

    def finish(self) -> None:
        """Say that nothing follows what has been sent."""
        self._outbox.put(None)

    def drain(self) -> None:
        """Finish, and wait a little for what has been sent to go out."""
        self.finish()
        self._writer.join(_QUICK_JOB_S)

    def close(self) -> None:
        """Only for the thread that reads."""
        self.drain()
        self._input.close()
        self._link.close()

    def _write(self) -> None:
        with contextlib.suppress(OSError):
            for line in iter(self._outbox.get, None):
                self._link.sendall(line)
            self._link.shutdown(socket.SHUT_WR)


class Child:
    """Runs `main()` of a module. `receive` gets each packet on a thread, then None at the end."""

    def __init__(self, module: str, receive: Callable[[Json | None], None]) -> None:
        self._process = subprocess.Popen(
            command_for(module),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            start_new_session=True,  # Ctrl+C is the parent's to handle.
        )
        self._outbox: queue.SimpleQueue[bytes | None] = queue.SimpleQueue()
        self._log: deque[bytes] = deque(maxlen=20)
        self._logger = threading.Thread(target=self._keep_log, daemon=True)
        self._logger.start()
        threading.Thread(target=self._write, daemon=True).start()
        threading.Thread(target=self._read, args=(receive,), daemon=True).start()

    @property
    def pid(self) -> int:
        return self._process.pid

    @property
    def alive(self) -> bool:
        return self._process.poll() is None

    def send(self, packet: Json) -> None:
        """Never waits for a busy child. A dead one is no error here: `receive` hears of it."""
        self._outbox.put(json.dumps(packet).encode() + b"\n")

    def close(self) -> None:
        self._outbox.put(None)
        self._process.kill()
        self._process.wait()

    def died_of(self, number: signal.Signals) -> bool:
        return self._process.wait() == -number

    def cause_of_death(self) -> str:
        status = self._process.wait()
        self._logger.join(1)
        return cause_of_death(status, list(self._log))

    def _write(self) -> None:
        assert self._process.stdin
        with contextlib.suppress(OSError), self._process.stdin as pipe:
            for line in iter(self._outbox.get, None):
                pipe.write(line)
                pipe.flush()

    def _keep_log(self) -> None:
        assert self._process.stderr
        with self._process.stderr as lines:
            for line in lines:
                if line.strip():
                    self._log.append(line)

    def _read(self, receive: Callable[[Json | None], None]) -> None:
        assert self._process.stdout
        with self._process.stdout as lines:
            for line in lines:
                if line.endswith(b"\n"):
                    receive(json.loads(line))
        self._process.wait()
        self._outbox.put(None)
        receive(None)


def first_packet(module: str) -> Json | Child:
    """What a child of its own says first, or the child if it died before that."""
    packets: queue.SimpleQueue[Json | None] = queue.SimpleQueue()
    child = Child(module, packets.put)
    packet = packets.get()
    child.close()
    return child if packet is None else packet


class Sandbox:
    """Runs jobs for any thread, in up to `width` children, so that a long job holds up no other.

    A child starts when it is first needed, and is replaced when a job kills it.
    """

    def __init__(self, module: str, width: int = 1) -> None:
        self._idle: queue.LifoQueue[_Worker] = queue.LifoQueue()
        self._spare = deque(_Worker(module) for _ in range(width))
        self._idle.put(self._spare.pop())

    def run(self, job: Json) -> Json | Child:
        """The job's result, or the child that died of it."""
        worker = self._free_worker()
        try:
            return worker.run(job)
        finally:
            self._idle.put(worker)

    def _free_worker(self) -> "_Worker":
        with contextlib.suppress(queue.Empty):
            return self._idle.get(timeout=_QUICK_JOB_S)
        with contextlib.suppress(IndexError):
            return self._spare.pop()
        return self._idle.get()


class _Worker:
    def __init__(self, module: str) -> None:
        self._module = module
        self._child: Child | None = None
        self._results: queue.SimpleQueue[Json | None] = queue.SimpleQueue()
        atexit.register(self._close)

    def run(self, job: Json) -> Json | Child:
        if not (self._child and self._child.alive):
            self._close()
            self._results = queue.SimpleQueue()
            self._child = Child(self._module, self._results.put)
        try:
            self._child.send(job)
            result = self._results.get()
        except KeyboardInterrupt:
            self._close()
            raise
        return self._child if result is None else result

    def _close(self) -> None:
        if self._child:
            self._child.close()


class Parent:
    """The child's end of the line."""

    def __init__(self) -> None:
        self._input = os.fdopen(os.dup(0), "rb")
        self._output = os.fdopen(os.dup(1), "wb")
        os.dup2(2, 1)  # Whatever native code prints must not land among the packets.

    def __iter__(self) -> Iterator[Json]:
        return (json.loads(line) for line in self._input if line.endswith(b"\n"))

    def send(self, packet: Json) -> None:
        with contextlib.suppress(BrokenPipeError):
            self._output.write(json.dumps(packet).encode() + b"\n")
            self._output.flush()
