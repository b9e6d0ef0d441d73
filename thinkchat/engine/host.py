"""The engine's side of its socket: who is attached, and when it is time to leave."""

import itertools
import os
import socket
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Protocol

from thinkchat.engine import packets
from thinkchat.engine.resident import Attached, EngineStatus, short_path
from thinkchat.support import records
from thinkchat.support.child import Json, Line

# Each client numbers its own calls, so the engine's numbers are those with the client's above them.
_CALLS, _STARTER = 2**40, 0
_FIRST_CLIENT_S = 5  # How long it waits, if its starter has gone without attaching.


def client_of(call: int) -> int:
    return call // _CALLS


class Hosted(Protocol):
    """The engine, as its host needs it. Any thread may call these."""

    def attach(self, attach: packets.Attach) -> packets.Loaded: ...

    def take(self, call: int, data: Json) -> None: ...

    def detach(self, client: int) -> None: ...

    def status(self) -> EngineStatus: ...

    def leave(self) -> None: ...


class Host:
    """Gives each connection a thread. A client that stops reading holds up no other."""

    def __init__(self) -> None:
        self._lines: dict[int, Line] = {}
        self._clients: dict[int, packets.Attach] = {}
        self._numbers = itertools.count(_STARTER + 1)
        self._lock = threading.Lock()
        self._leaves_at: float | None = None
        self._path: Path | None = None
        self.leaving = False

    def report(self, call: int, packet: packets.Report) -> None:
        client, own = divmod(call, _CALLS)
        if line := self._lines.get(client):
            line.send(records.dump(packets.ToParent(own, packet)))

    def open(self, engine: Hosted, starter: Line, address: str | None) -> None:
        """Where it cannot listen, as on a full disk, it serves only the one that started it."""
        self._engine = engine
        if address:
            with suppress(OSError):
                _in_thread(self._accept, self._listen(Path(f"{address}-{os.getpid()}.socket")))
        _in_thread(self._serve, starter, _STARTER)

    def _listen(self, path: Path) -> socket.socket:
        # A socket that does not listen yet would be taken for a dead engine's.
        listener, unready = socket.socket(socket.AF_UNIX), path.with_suffix(".new")
        unready.unlink(missing_ok=True)
        with short_path(unready) as address:
            listener.bind(address)
        unready.chmod(0o600)
        listener.listen(socket.SOMAXCONN)
        self._path = unready.replace(path)
        return listener

    def _accept(self, listener: socket.socket) -> None:
        while True:
            with suppress(OSError):
                link, _ = listener.accept()
                socket.send_fds(link, [b"\n"], [2])
                line = Line(link)
                line.send(records.dump(self._status()))
                _in_thread(self._serve, line, next(self._numbers))

    def _status(self) -> Json:
        with self._lock:
            clients = [Attached(client.name, client.pid) for client in self._clients.values()]
            left = None if self._leaves_at is None else max(0, self._leaves_at - time.time())
            own = {"clients": clients, "leaves_in_s": left, "leaving": self.leaving}
        return dict(records.dump(self._engine.status())) | own

    def _serve(self, line: Line, number: int) -> None:
        try:
            for data in line:
                if "stop" in data:
                    line.send({"stays": not self.stop(only_if_idle=data["stop"] == "idle")})
                elif number in self._clients:
                    self._engine.take(number * _CALLS + data["call"], data)
                elif not self._attach(number, line, records.load(packets.ToEngine, data)):
                    break
        finally:
            self._detach(number)
            if self.leaving:  # The end of the line is to say that the engine has gone.
                threading.Event().wait()
            line.close()

    def _attach(self, number: int, line: Line, first: packets.ToEngine) -> bool:
        assert isinstance(first.packet, packets.Attach)
        with self._lock:
            if self.leaving:
                return False
            self._clients[number], self._lines[number], self._leaves_at = first.packet, line, None
        line.send(records.dump(packets.ToParent(first.call, self._engine.attach(first.packet))))
        return True

    def _detach(self, number: int) -> None:
        self._engine.detach(number)
        with self._lock:
            self._lines.pop(number, None)
            client = self._clients.pop(number, None)
            if not self._clients and (client or number == _STARTER):
                stay_s = client.keep_alive_s if client else _FIRST_CLIENT_S
                self._leaves_at = time.time() + stay_s
        self.leave_if_due()

    def leave_if_due(self) -> None:
        is_lost = not self._path or self.was_cleared
        if self._leaves_at is not None and (is_lost or time.time() >= self._leaves_at):
            self.stop(only_if_idle=True)

    def stop(self, only_if_idle: bool = False) -> bool:
        with self._lock:
            if only_if_idle and self._clients and not self.leaving:
                return False
            self.leaving = True
            for line in self._lines.values():
                line.send({"stopped": True})
        self._engine.leave()
        return True

    @property
    def was_cleared(self) -> bool:
        """Whether its socket has been deleted, as when the user clears the cache folder."""
        return bool(self._path and not self._path.exists())

    def close(self) -> None:
        if self._path:
            with suppress(OSError):
                self._path.unlink()
        with self._lock:
            lines = list(self._lines.values())
        for line in lines:  # Or the process could end before they hear that it was stopped.
            line.drain()


def _in_thread(work: Callable[..., None], *arguments: object) -> None:
    threading.Thread(target=work, args=arguments, daemon=True).start()
