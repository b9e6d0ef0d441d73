"""The socket, and the server's life from loading the model to the last signal."""

import asyncio
import logging
import socket
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import uvicorn
from uvicorn.protocols.http.h11_impl import H11Protocol

from thinkchat.errors import ThinkchatError
from thinkchat.serve.app import REQUEST_LIMIT, Routes
from thinkchat.serve.guard import HEADERS_LIMIT_S, KEY_VARIABLE, Access, is_loopback
from thinkchat.serve.log import log
from thinkchat.serve.service import Service

_GOODBYE_S = 2


def bind(host: str, port: int, access: Access) -> socket.socket:
    if not (is_loopback(host) or access.key):
        raise ThinkchatError(
            f"Other machines could reach {host or 'every address'}, so clients must have a key. "
            f"Set one in {KEY_VARIABLE}."
        )
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host, port), family=family)
    except OSError as error:
        cause = (error.strerror or str(error)).partition(" (")[0]
        raise ThinkchatError(
            f"Cannot listen on {host}, port {port}: {cause}. Change --host or --port."
        ) from None
    # Connections inherit this. Without it, small chunks wait 40 ms for each other.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def base_url(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host)
    return f"http://[{host}]:{port}/v1" if ":" in host else f"http://{host}:{port}/v1"


class _Connection(H11Protocol):
    """Closed if a request's headers take too long, for which uvicorn has no limit."""

    _timer: asyncio.TimerHandle | None = None

    def connection_made(self, transport: Any) -> None:
        super().connection_made(transport)
        self._await_headers()

    def on_response_complete(self) -> None:
        self._await_headers()
        super().on_response_complete()

    def connection_lost(self, exc: Exception | None) -> None:
        if self._timer:
            self._timer.cancel()
        super().connection_lost(exc)

    def _await_headers(self) -> None:
        if self._timer:
            self._timer.cancel()
        self._timer = self.loop.call_later(HEADERS_LIMIT_S, self._close_unless_asked)

    def _close_unless_asked(self) -> None:
        if not self.cycle or self.cycle.response_complete:
            self.transport.close()


def _is_news(record: logging.LogRecord) -> bool:
    """A whole reply that fails late is left unfinished on purpose."""
    return "without completing response" not in record.getMessage()


class _Server(uvicorn.Server):
    def __init__(self, routes: Routes, access: Access, announce: Callable[[], None]) -> None:
        config = uvicorn.Config(
            routes.app(access),
            http=_Connection,
            lifespan="off",
            ws="none",
            log_level="error",
            access_log=False,  # A URL can hold a key.
            proxy_headers=False,
            timeout_graceful_shutdown=_GOODBYE_S,
        )
        logging.getLogger("uvicorn.error").addFilter(_is_news)
        super().__init__(config)
        self._routes, self._announce = routes, announce

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        self._announce()

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        for server in self.servers:
            server.close()
        await self._routes.close()
        await super().shutdown(sockets)


async def serve(service: Service, listener: socket.socket, access: Access) -> None:
    # A thread for each request, so that none waits behind the large ones.
    asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(REQUEST_LIMIT))
    try:
        capabilities = await service.pool.open(service.offer.settings.source)

        def announce() -> None:
            print(base_url(listener), flush=True)
            context = f"{capabilities.context:,}" if capabilities.context else "unknown"
            log(
                f"Serving {capabilities.model} on {capabilities.place}: context {context}, "
                f"{capabilities.lanes} at once, {service.offer.settings.history} history."
            )
            for notice in capabilities.notices:
                log(notice)

        await _Server(Routes(service), access, announce).serve([listener])
    finally:
        await service.pool.close()
