"""A threaded HTTP server on loopback that answers from a script and records what it is asked.

    with ScriptedServer({"/v1/chat/completions": chat_stream("Hel", "lo")}) as server: ...

A route's value is a Response, anything JSON (sent with status 200), a function from the Received
request to either, or `in_turn(...)` of these. Other paths give 404.
"""

import json
import select
import socket
import ssl
import threading
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl

# Parts of a response, besides bytes, a number of seconds to pause and an event to wait for.
HANG = object()  # Silence, until the client leaves.
RESET = object()  # The connection drops.
DONE = b"data: [DONE]\n\n"


@dataclass
class Received:
    path: str
    query: dict
    headers: dict
    body: object


@dataclass
class Response:
    """`before` are the parts that come before the headers."""

    parts: Iterable = ()
    status: int = 200
    headers: dict = field(default_factory=dict)
    before: Iterable = ()


def json_response(value, status=200, **headers):
    headers = {name.replace("_", "-"): text for name, text in headers.items()}
    headers["content-type"] = "application/json"
    return Response([json.dumps(value).encode()], status, headers)


def error(status, message, **headers):
    return json_response({"error": {"message": message}}, status, **headers)


def sse(*events):
    """Each dict becomes a server-sent event; other parts pass as they are."""
    parts = [
        f"data: {json.dumps(each, ensure_ascii=False)}\n\n".encode()
        if isinstance(each, dict)
        else each
        for each in events
    ]
    return Response(parts, headers={"content-type": "text/event-stream"})


def delta(content=None, finish=None, **fields):
    return {"choices": [{"delta": {"content": content, **fields}, "finish_reason": finish}]}


def completion(text="", finish=None):
    return {"choices": [{"text": text, "finish_reason": finish}]}


def _stream(wrap, parts, finish, usage):
    events = [wrap(each) if isinstance(each, str) else each for each in parts]
    counts = [{"choices": [], "usage": usage}] if usage else []
    return sse(*events, wrap(finish=finish), *counts, DONE)


def chat_stream(*parts, finish="stop", usage=None):
    """A whole chat reply, in which each string is a chunk of content."""
    return _stream(delta, parts, finish, usage)


def raw_stream(*parts, finish="stop", usage=None):
    return _stream(completion, parts, finish, usage)


def model_list(*names, **card):
    return {"object": "list", "data": [{"id": name, **card} for name in names]}


def in_turn(*answers):
    """One answer for each request; the last repeats."""
    waiting = list(answers)

    def answer(received):
        current = waiting.pop(0) if len(waiting) > 1 else waiting[0]
        return current(received) if callable(current) else current

    return answer


class ScriptedServer:
    """`hanging` is set when a response reaches HANG, and `left` when that client disconnects.

    With `tls`, a server's SSL context, it speaks HTTPS.
    """

    def __init__(self, routes, tls=None):
        self.routes = dict(routes)
        self.received = []
        self.hanging, self.left = threading.Event(), threading.Event()
        self.closing = threading.Event()
        self._server = ThreadingHTTPServer(("127.0.0.1", 0), _Handler)
        self._server.script = self
        self.port = self._server.server_port
        self.url = f"{'https' if tls else 'http'}://127.0.0.1:{self.port}"
        if tls:
            self._server.socket = tls.wrap_socket(self._server.socket, server_side=True)

    def __enter__(self):
        threading.Thread(target=self._server.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.closing.set()
        self._server.shutdown()
        self._server.server_close()

    def bodies(self, path):
        return [each.body for each in self.received if each.path == path]


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def log_message(self, *_):
        pass

    def handle(self):
        with suppress(ConnectionError, ssl.SSLError):
            super().handle()

    def do_POST(self):
        script = self.server.script
        path, _, query = self.path.partition("?")
        data = self.rfile.read(int(self.headers.get("content-length", 0)))
        headers = {name.lower(): value for name, value in self.headers.items()}
        received = Received(path, dict(parse_qsl(query)), headers, json.loads(data or "null"))
        script.received.append(received)
        answer = script.routes.get(path, error(404, "Not Found"))
        answer = answer(received) if callable(answer) else answer
        response = answer if isinstance(answer, Response) else json_response(answer)
        self._play(response.before)
        self.send_response(response.status)
        for name, value in {**response.headers, "transfer-encoding": "chunked"}.items():
            self.send_header(name, value)
        self.end_headers()
        self._play(response.parts)
        self.wfile.write(b"0\r\n\r\n")

    do_GET = do_POST

    def _play(self, parts):
        script = self.server.script
        for part in parts:
            if part is HANG:
                script.hanging.set()
                while not script.closing.is_set():
                    if select.select([self.connection], [], [], 0.02)[0]:
                        script.left.set()
                        break
            if part is HANG or part is RESET:
                with suppress(OSError):
                    self.connection.shutdown(socket.SHUT_RDWR)
                raise ConnectionAbortedError
            if isinstance(part, int | float):
                script.closing.wait(part)
            elif isinstance(part, threading.Event):
                part.wait(20)
            elif part:
                self.wfile.write(b"%x\r\n%b\r\n" % (len(part), part))
