"""The routes."""

import asyncio

from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.middleware import Middleware
from starlette.middleware.cors import CORSMiddleware
from starlette.requests import ClientDisconnect, Request
from starlette.responses import JSONResponse, Response
from starlette.routing import Route
from starlette.types import ASGIApp

from thinkchat.openai import Json
from thinkchat.serve.body import read_body
from thinkchat.serve.delivery import Delivery, error_response
from thinkchat.serve.errors import ApiError
from thinkchat.serve.guard import HEALTH_PATHS, Access, Guard, read_json
from thinkchat.serve.log import log
from thinkchat.serve.service import Service

REQUEST_LIMIT = 64  # Those that are arriving, waiting or being answered.


class Routes:
    def __init__(self, service: Service) -> None:
        self._service = service
        self._arriving = 0
        self._writing: set[asyncio.Task[ApiError | None]] = set()

    def app(self, access: Access) -> Starlette:
        routes = [
            Route("/v1/chat/completions", self._complete, methods=["POST"]),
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

    async def _complete(self, request: Request) -> Response:
        if self._arriving + len(self._writing) >= REQUEST_LIMIT:
            raise ApiError(f"The queue is full, with {REQUEST_LIMIT} requests.", 429)
        self._arriving += 1
        try:
            data = await read_json(request)
            body = await asyncio.to_thread(read_body, data)
            completion = await self._service.accept(body, data)
        finally:
            self._arriving -= 1
        delivery = Delivery(self._service, completion, body, request)
        self._writing.add(delivery.writing)
        delivery.writing.add_done_callback(self._writing.discard)
        return await delivery.response()

    async def _cards(self) -> list[Json]:
        capabilities = await self._service.capabilities()
        card = {"object": "model", "created": 0, "owned_by": "thinkchat"}
        card |= {"context_length": capabilities.context}
        return [{"id": name} | card for name in self._service.offer.names(capabilities.model)]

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
            routes = "POST /v1/chat/completions, GET /v1/models and GET /health"
            failure = ApiError(f"{error.detail}. The routes are {routes}.", error.status_code)
        case ClientDisconnect():
            failure = ApiError("The client hung up before its request had arrived.")
        case _:
            failure = ApiError("thinkchat failed on this request. Its log has the cause.", 500)
    log(f"error {failure.status}: {failure}")
    return error_response(failure)
