"""A scripted model hub on loopback."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlsplit

PAGE = 3


class Hub(ThreadingHTTPServer):
    """`faults[path]` lists what happens to the next downloads of that file.

    A fault is an HTTP status, "cut" (half of the rest, then silence), "flip" (a wrong byte)
    or "whole" (the range is ignored). `downloads` records (path, first byte asked for).
    `limits` has the headers of a 429 for each of the next requests, or None to let one pass.
    """

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.repos, self.faults, self.downloads = {}, {}, []
        self.limits, self.heads = [], []
        self.requests = 0
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()

    def handle_error(self, request, client_address):
        """Cancelled downloads close their connection, which is no error here."""

    def downloaded(self):
        return {path for path, _ in self.downloads}

    def revision(self, repo):
        return hashlib.sha1(b"".join(self.repos[repo].values())).hexdigest()


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *arguments):
        """Keeps standard error for the product."""

    def do_GET(self):
        hub, url = self.server, urlsplit(self.path)
        hub.requests += 1
        owner, name, *rest = unquote(url.path).removeprefix("/api/models")[1:].split("/", 4)
        repo = f"{owner}/{name}"
        if hub.limits and (limit := hub.limits.pop(0)) is not None:
            self.answer(429, b"", headers=limit)
        elif repo not in hub.repos:
            self.answer(403, b"")
        elif not rest:
            self.answer(200, json.dumps({"sha": hub.revision(repo)}).encode())
        elif rest[0] == "tree":
            self.tree(hub.repos[repo], url.path, int(parse_qs(url.query).get("from", [0])[0]))
        else:
            self.file(rest[2], hub.repos[repo][rest[2]])

    def do_HEAD(self):
        """Only the hub's own client asks so."""
        hub = self.server
        owner, name, _, revision, path = unquote(self.path)[1:].split("/", 4)
        hub.heads.append(path)
        data = hub.repos[f"{owner}/{name}"][path]
        facts = {"X-Repo-Commit": revision, "ETag": hashlib.sha256(data).hexdigest()}
        self.answer(200, data, sent=0, headers=facts)

    def tree(self, files, path, start):
        entries = [
            {"type": "file", "path": name, "size": len(data)}
            | {"lfs": {"oid": hashlib.sha256(data).hexdigest()}}
            for name, data in list(files.items())[start : start + PAGE]
        ]
        link = f'<{self.server.url}{path}?from={start + PAGE}>; rel="next"'
        self.answer(200, json.dumps(entries).encode(), link=start + PAGE < len(files) and link)

    def file(self, path, data):
        start = int(self.headers.get("Range", "bytes=0-")[6:-1])
        self.server.downloads.append((path, start))
        fault = (self.server.faults.get(path) or [None]).pop(0)
        if isinstance(fault, int):
            self.answer(fault, b"")
            return
        if fault == "flip":
            data = data[:-1] + bytes([data[-1] ^ 1])
        if fault == "whole":
            start = 0
        sent = (len(data) - start) // 2 if fault == "cut" else None
        self.answer(206 if start else 200, data[start:], sent)

    def answer(self, status, body, sent=None, link=None, headers=None):
        self.send_response(status)
        for name, value in (headers or {}).items():
            self.send_header(name, value)
        self.send_header("Content-Length", str(len(body)))
        if link:
            self.send_header("Link", link)
        self.end_headers()
        self.wfile.write(body[:sent])
