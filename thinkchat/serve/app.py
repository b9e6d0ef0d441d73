"""The routes, who may ask them, and the server's life from loading the model to the last signal."""

import asyncio
import hmac
import logging
import socket
from collections.abc import Awaitable, Callable, Collection, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any

import uvicorn
from starlette.applications import Starlette
from starlette.datastructures import Headers
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route
from starlette.types import ASGIApp, Receive, Scope, Send
from uvicorn.protocols.http.h11_impl import H11Protocol

from thinkchat.core.openai import Json
from thinkchat.serve.apis import Api, ResponseStream
from thinkchat.serve.apis.chat import ChatCompletions
from thinkchat.serve.apis.messages import Messages
from thinkchat.serve.apis.responses import Responses
from thinkchat.serve.clients import Client, Peer, is_loopback, on_loopback
from thinkchat.serve.parsing import ApiError, Body, read_body
from thinkchat.serve.service import Service, log
from thinkchat.support.errors import ThinkchatError
from thinkchat.support.files import MB, NESTING_LIMIT, TooComplex, decode_text, parse_json, too_deep
from thinkchat.support.text import size_label

KEY_VARIABLE = "THINKCHAT_SERVE_KEY"
BODY_LIMIT = 8 * MB
HEADERS_LIMIT_S, BODY_LIMIT_S = 20, 60
HEALTH_PATHS = "/health", "/v1/health"
REQUEST_LIMIT = 64  # Those that are arriving, waiting or being answered.
_GOODBYE_S = 2
_APIS: dict[str, type[Api]] = {
    "/v1/chat/completions": ChatCompletions,
    "/v1/messages": Messages,
    "/v1/responses": Responses,
}
_COUNT_TOKENS = "/v1/messages/count_tokens"
_Beside = Callable[[], Awaitable[None]]


def _api_at(path: str) -> type[Api]:
    return next((api for route, api in _APIS.items() if path.startswith(route)), ChatCompletions)


@dataclass(frozen=True)
class Access:
    """`origins` are the web pages that may ask, besides those served from loopback."""

    key: str = ""
    origins: Collection[str] = ()

    def allows(self, origin: str) -> bool:
        return origin in self.origins or on_loopback(origin)

    def check(self, path: str, headers: Headers) -> None:
        # A page can point its own name at loopback, but it cannot know a key.
        if not (self.key or on_loopback("//" + headers.get("host", ""))):
            raise ApiError(f"The Host is not loopback. Other names need {KEY_VARIABLE}.", 403)
        if "origin" in headers and not self.allows(headers["origin"]):
            raise ApiError("This Origin is not allowed. --allow-origin admits a web page.", 403)
        if self.key and path not in HEALTH_PATHS and not self._has_key(headers):
            raise ApiError("The API key is missing or wrong.", 401, code="invalid_api_key")

    def _has_key(self, headers: Headers) -> bool:
        scheme, _, token = headers.get("authorization", "").partition(" ")
        given = [headers.get("x-api-key", ""), token.strip() if scheme.lower() == "bearer" else ""]
        return any(hmac.compare_digest(key.encode("latin-1"), self.key.encode()) for key in given)


@dataclass(frozen=True)
class Guard:
    """Middleware, so that no route can be added without it."""

    app: ASGIApp
    access: Access

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            self.access.check(scope["path"], Headers(scope=scope))
        except ApiError as error:
            log(f"error {error.status}: {error}")
            await _api_at(scope["path"]).refusal(error)(scope, receive, send)
        else:
            await self.app(scope, receive, send)


async def read_json(request: Request) -> Json:
    """A form on any web page can post text, but not JSON."""
    kind = request.headers.get("content-type", "").partition(";")[0]
    if kind.strip().lower() != "application/json":
        raise ApiError("The body must be JSON, with Content-Type: application/json.", 415)
    return await asyncio.to_thread(_parse, await _read_body(request))


def _parse(body: bytes) -> Json:
    try:
        data = parse_json(decode_text(body, "The body"), "The body")
        if too_deep(data):
            raise TooComplex("The body")
    except TooComplex as error:
        raise ApiError(f"{error} The limit is {NESTING_LIMIT} levels.") from None
    except ThinkchatError as error:
        raise ApiError(str(error)) from None
    if not isinstance(data, dict):
        raise ApiError("The body must be a JSON object.")
    return data


async def _read_body(request: Request) -> bytes:
    too_large = ApiError(f"The body is over the limit of {size_label(BODY_LIMIT)}.", 413)
    if int(request.headers.get("content-length", 0)) > BODY_LIMIT:
        raise too_large
    body = bytearray()
    try:
        async with asyncio.timeout(BODY_LIMIT_S):
            async for piece in request.stream():
                body += piece
                if len(body) > BODY_LIMIT:
                    raise too_large
    except TimeoutError:
        raise ApiError(f"The body took over {BODY_LIMIT_S} seconds to arrive.", 408) from None
    return bytes(body)


def _read(api: Api, request: Request, data: Json) -> tuple[Body, Json, Client]:
    """Blocks. Gives the request in chat's form, checked and as it is, and its client."""
    chat = api.as_chat(data, request.headers)
    return read_body(chat), chat, Client.of(request.state.peer, request.headers, chat)


class Routes:
    def __init__(self, service: Service) -> None:
        self._service = service
        self._arriving = 0
        self._writing: set[asyncio.Task[ApiError | None]] = set()

    def app(self, access: Access) -> Starlette:
        routes = [
            *(Route(path, self._complete, methods=["POST"]) for path in _APIS),
            Route(_COUNT_TOKENS, self._count_tokens, methods=["POST"]),
            Route("/v1/models", self._models),
            Route("/v1/models/{name:path}", self._model),
            *(Route(path, self._health) for path in HEALTH_PATHS),
        ]
        middleware = [Middleware(_Cors, access), Middleware(Guard, access)]
        failures = ApiError, HTTPException, ClientDisconnect, Exception
        return Starlette(False, routes, middleware, dict.fromkeys(failures, _refuse))

    async def close(self) -> None:
        """Every client that waits is told, and the engine is unloaded."""
        self._service.closing = True
        for task in self._writing:
            task.cancel()
        await asyncio.gather(*self._writing, return_exceptions=True)
        await self._service.pool.close()

    @contextmanager
    def _admitted(self) -> Iterator[None]:
        if self._arriving + len(self._writing) >= REQUEST_LIMIT:
            raise ApiError(f"The queue is full, with {REQUEST_LIMIT} requests.", 429)
        self._arriving += 1
        try:
            yield
        finally:
            self._arriving -= 1

    async def _complete(self, request: Request) -> Response:
        api = _api_at(request.scope["path"])()
        with self._admitted():
            body, chat, client = await asyncio.to_thread(
                _read, api, request, await read_json(request)
            )
            api.completion = await self._service.accept(body, chat, client, api.hints)
        stream = ResponseStream(self._service, api, bool(body.stream), request)
        self._writing.add(stream.writing)
        stream.writing.add_done_callback(self._writing.discard)
        return await stream.response()

    async def _count_tokens(self, request: Request) -> Response:
        api = Messages()
        with self._admitted():
            read = await asyncio.to_thread(_read, api, request, await read_json(request))
            tokens, exact = await self._service.count_tokens(*read, api.hints)
        details = {"estimated": [] if exact else ["prompt"]}
        return JSONResponse({"input_tokens": tokens, "thinkchat": details})

    async def _cards(self) -> list[Json]:
        capabilities = await self._service.capabilities()
        card: Json = {"object": "model", "created": 0, "owned_by": "thinkchat"}
        card |= {"context_length": capabilities.context, "lanes": capabilities.lanes}
        card |= {"type": "model", "created_at": "1970-01-01T00:00:00Z"}  # As Anthropic has them.
        card |= {"max_input_tokens": capabilities.context}
        inputs = ["text"] if capabilities.no_images else ["text", "image"]
        card |= {"architecture": {"input_modalities": inputs}}  # As OpenRouter has it.
        names = self._service.defaults.names(capabilities.model)
        return [{"id": name, "display_name": name} | card for name in names]

    async def _models(self, request: Request) -> Response:
        return JSONResponse({"object": "list", "data": await self._cards()})

    async def _model(self, request: Request) -> Response:
        for card in await self._cards():
            if card["id"] == request.path_params["name"]:
                return JSONResponse(card)
        raise ApiError("There is no such model: see /v1/models.", 404, "model", "model_not_found")

    async def _health(self, request: Request) -> Response:
        return JSONResponse({"status": "ok"})


class _Cors(CORSMiddleware):
    """Outside the guard, since a browser's preflight carries no key."""

    def __init__(self, app: ASGIApp, access: Access) -> None:
        super().__init__(app, allow_methods=["GET", "POST"], allow_headers=["*"])
        self._access = access

    def is_allowed_origin(self, origin: str) -> bool:
        return self._access.allows(origin)


async def _refuse(request: Request, error: Exception) -> Response:
    match error:
        case ApiError():
            failure = error
        case HTTPException():
            routes = f"POST {', '.join([*_APIS, _COUNT_TOKENS])}, GET /v1/models and GET /health"
            failure = ApiError(f"{error.detail}. The routes are {routes}.", error.status_code)
        case ClientDisconnect():
            failure = ApiError("The client hung up before its request had arrived.")
        case _:
            failure = ApiError("thinkchat failed on this request. Its log has the cause.", 500)
    log(f"error {failure.status}: {failure}")
    return _api_at(request.scope["path"]).refusal(failure)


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
    """Knows its peer, and is closed if headers take too long, for which uvicorn has no limit."""

    _timer: asyncio.TimerHandle | None = None

    def connection_made(self, transport: Any) -> None:
        super().connection_made(transport)
        ends = (transport.get_extra_info(end) or ("::", 0) for end in ("peername", "sockname"))
        self.app_state = {"peer": Peer(*(end[:2] for end in ends))}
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
    def __init__(
        self, routes: Routes, access: Access, announce: Callable[[], None], beside: _Beside | None
    ) -> None:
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
        self._routes, self._announce, self._beside = routes, announce, beside

    def capture_signals(self) -> AbstractContextManager[None]:  # type: ignore[override]
        return nullcontext() if self._beside else super().capture_signals()

    async def main_loop(self) -> None:
        await (self._beside or super().main_loop)()

    async def startup(self, sockets: list[socket.socket] | None = None) -> None:
        await super().startup(sockets)
        self._announce()

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        for server in self.servers:
            server.close()
        await self._routes.close()
        await super().shutdown(sockets)


async def serve(
    service: Service, listener: socket.socket, access: Access, beside: _Beside | None = None
) -> None:
    """With `beside`, it serves while that runs, and leaves the signals and stdout to it."""
    # A thread for each request, so that none waits behind the large ones.
    asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(REQUEST_LIMIT))
    try:
        capabilities = await service.pool.open(service.defaults.settings.source)

        def announce() -> None:
            if not beside:
                print(base_url(listener), flush=True)
            context = f"{capabilities.context:,}" if capabilities.context else "unknown"
            log(
                f"Serving {capabilities.model} on {capabilities.place}: context {context}, "
                f"{capabilities.lanes} at once, {service.defaults.settings.history} history."
            )
            for notice in capabilities.notices:
                log(notice)

        await _Server(Routes(service), access, announce, beside).serve([listener])
    finally:
        await service.pool.close()
