"""Who may ask, and how much: the checks that come before a request is read as one."""

import asyncio
import hmac
import ipaddress
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.requests import Request
from starlette.types import ASGIApp, Receive, Scope, Send

from thinkchat.serve.errors import ApiError
from thinkchat.serve.log import log
from thinkchat.support.errors import ThinkchatError
from thinkchat.support.files import MB, NESTING_LIMIT, TooComplex, decode_text, parse_json, too_deep
from thinkchat.support.text import size_label

KEY_VARIABLE = "THINKCHAT_SERVE_KEY"
BODY_LIMIT = 8 * MB
HEADERS_LIMIT_S, BODY_LIMIT_S = 20, 60
HEALTH_PATHS = "/health", "/v1/health"


def is_loopback(name: str) -> bool:
    """Stricter than the one in network.py: to listen on 0.0.0.0 is to listen everywhere."""
    try:
        return ipaddress.ip_address(name).is_loopback
    except ValueError:
        return name == "localhost"


def _on_loopback(url: str) -> bool:
    try:
        return is_loopback(urlsplit(url).hostname or "")
    except ValueError:
        return False


@dataclass(frozen=True)
class Access:
    """`origins` are the web pages that may ask, besides those served from loopback."""

    key: str = ""
    origins: Collection[str] = ()

    def allows(self, origin: str) -> bool:
        return origin in self.origins or _on_loopback(origin)

    def check(self, path: str, headers: Headers) -> None:
        # A page can point its own name at loopback, but it cannot know a key.
        if not (self.key or _on_loopback("//" + headers.get("host", ""))):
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
            await error.response()(scope, receive, send)
        else:
            await self.app(scope, receive, send)


async def read_json(request: Request) -> Any:
    """A form on any web page can post text, but not JSON."""
    kind = request.headers.get("content-type", "").partition(";")[0]
    if kind.strip().lower() != "application/json":
        raise ApiError("The body must be JSON, with Content-Type: application/json.", 415)
    return await asyncio.to_thread(_parse, await _read_body(request))


def _parse(body: bytes) -> Any:
    try:
        data = parse_json(decode_text(body, "The body"), "The body")
        if too_deep(data):
            raise TooComplex("The body")
    except TooComplex as error:
        raise ApiError(f"{error} The limit is {NESTING_LIMIT} levels.") from None
    except ThinkchatError as error:
        raise ApiError(str(error)) from None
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
