"""A proxy on loopback that speaks HTTP and SOCKS 5, and leads every name to one local port."""

import base64
import select
import socket
import socketserver
import threading
from contextlib import suppress
from urllib.parse import urlsplit


class LocalProxy(socketserver.ThreadingTCPServer):
    """`asked` lists the HOST:PORT of each connection, and `seen` all that clients sent on.

    `login` is USER:PASSWORD, if it wants one. With `tls`, a server's SSL context, it speaks HTTPS.
    """

    daemon_threads = True

    def __init__(self, target_port, login=None, tls=None, socks=True):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.target_port, self.login, self.socks = target_port, login, socks
        self.address = f"127.0.0.1:{self.server_address[1]}"
        self.asked, self.seen = [], bytearray()
        if tls:
            self.socket = tls.wrap_socket(self.socket, server_side=True)

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()


class _Handler(socketserver.StreamRequestHandler):
    rbufsize = 0

    def handle(self):
        with suppress(OSError):
            first = self.rfile.read(1)
            start = self._socks() if first == b"\x05" else self._http(first)
            if start is not None:
                self._relay(start)

    def _counted(self):
        return self.rfile.read(self.rfile.read(1)[0]).decode()

    def _socks(self):
        self._counted()
        if not self.server.socks:
            self.wfile.write(b"HTTP/1.1 400 Bad Request\r\n\r\n")
            return None
        self.wfile.write(b"\x05\x02" if self.server.login else b"\x05\x00")
        if self.server.login:
            if not self.rfile.read(1):
                return None
            right = f"{self._counted()}:{self._counted()}" == self.server.login
            self.wfile.write(b"\x01\x00" if right else b"\x01\x01")
        if not self.rfile.read(4):
            return None
        self.server.asked.append(f"{self._counted()}:{int.from_bytes(self.rfile.read(2))}")
        self.wfile.write(b"\x05\x00\x00\x01" + bytes(6))
        return b""

    def _http(self, first):
        method, target, version = (first + self.rfile.readline()).decode().split()
        headers = b"".join(iter(self.rfile.readline, b"\r\n"))
        if self.server.login and base64.b64encode(self.server.login.encode()) not in headers:
            said = headers.replace(b"\r\n", b" ")  # As a proxy's error page may.
            head = b"HTTP/1.1 407 Proxy Authentication Required\r\ncontent-length: %d\r\n\r\n"
            self.wfile.write(head % len(said) + said)
            return None
        if method == "CONNECT":
            self.server.asked.append(target)
            self.wfile.write(b"HTTP/1.1 200 OK\r\n\r\n")
            return b""
        url = urlsplit(target)
        self.server.asked.append(url.netloc)
        return f"{method} {url.path} {version}\r\n".encode() + headers + b"\r\n"

    def _relay(self, start):
        with socket.create_connection(("127.0.0.1", self.server.target_port)) as far:
            far.sendall(start)
            while True:
                pending = getattr(self.request, "pending", int)()
                ready = [self.request] if pending else select.select([self.request, far], [], [])[0]
                if not (data := ready[0].recv(65536)):
                    return
                if ready[0] is far:
                    self.request.sendall(data)
                else:
                    self.server.seen += data
                    far.sendall(data)
