"""HTTP to one server: bounded, stoppable, and never led anywhere else."""

import asyncio
import json
import ssl
from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import AbstractAsyncContextManager, suppress
from typing import Any, TypeVar

import httpx

from thinkchat.backends.remote.endpoint import Endpoint
from thinkchat.backends.remote.faults import ServerFault, http_fault, quoted
from thinkchat.backends.remote.stream import Json, StreamReader, Unreadable, read_json
from thinkchat.support.errors import ThinkchatError
from thinkchat.support.files import MB
from thinkchat.support.network import certificates, connection_remedy, root_cause
from thinkchat.support.text import size_label, well_formed

CONNECT_LIMIT_S = 15
BODY_LIMIT = 32 * MB
ERROR_BODY_LIMIT = 64_000
# Before the first token a server may be loading a model or reading a long prompt, in silence.
PROMPT_PATIENCE = 30
_CLOSE_PATIENCE_S = 0.2
_AFTER_CONNECTING = (
    *(httpx.ReadError, httpx.WriteError, httpx.ProtocolError, httpx.DecodingError),
    ssl.SSLError,
)

_Result = TypeVar("_Result")


class Stopped(Exception):
    """The user's stop came first."""


class BrokenStream(ThinkchatError):
    """The connection ended or fell silent after the request was sent."""


async def unless_stopped(work: Awaitable[_Result], stop: asyncio.Event) -> _Result:
    task, watcher = asyncio.ensure_future(work), asyncio.ensure_future(stop.wait())
    try:
        await asyncio.wait([task, watcher], return_when=asyncio.FIRST_COMPLETED)
    finally:
        watcher.cancel()
        await _cancel(task)
    if task.cancelled():
        raise Stopped
    return task.result()


async def _cancel(task: asyncio.Future[Any]) -> None:
    # Repeated, as the HTTP library can swallow a cancellation that lands while it connects.
    while task.cancel():
        await asyncio.wait([task], timeout=0.2)


class Connection:
    """Requests to one endpoint, whose failures come out as sentences without secrets."""

    def __init__(self, endpoint: Endpoint) -> None:
        self.endpoint = endpoint
        secure, proxy = endpoint.url.scheme == "https", endpoint.proxy
        # Loading the certificates is slow, and plain HTTP has no use for them.
        trusted = certificates() if secure else ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        through = None
        self._failures: tuple[type[Exception], ...] = httpx.HTTPError, ssl.SSLError
        if proxy:
            from socksio import SOCKSError

            self._failures += (SOCKSError,)
            own = certificates() if proxy.url.startswith("https:") else None
            through = httpx.Proxy(proxy.url, ssl_context=own)
        self._client = httpx.AsyncClient(
            headers={"user-agent": "thinkchat", "accept-encoding": "identity"}
            # A server may close a kept connection just as it is used again, as llama-server
            # does. Only a TLS handshake costs enough to risk that, and only for a moment.
            | ({} if secure else {"connection": "close"})
            | endpoint.headers,
            transport=httpx.AsyncHTTPTransport(
                verify=trusted, proxy=through, limits=httpx.Limits(keepalive_expiry=1)
            ),
            trust_env=False,
            timeout=httpx.Timeout(None, connect=CONNECT_LIMIT_S),
        )

    async def close(self) -> None:
        await self._client.aclose()

    async def fetch(
        self, path: str, body: Json | None = None, *, slow: bool = False, retry: bool = True
    ) -> Any:
        """The JSON that answers a GET, or a POST of `body`; None if the answer is not JSON."""
        retries = 0
        while True:
            try:
                return await self._fetch_once(path, body, slow)
            except ServerFault as fault:
                if not retry or (delay := fault.retry_delay(retries)) is None:
                    raise
            retries += 1
            await asyncio.sleep(delay)

    async def probe(self, path: str, body: Json | None = None, *, slow: bool = False) -> Any:
        """As `fetch`, but None where the server has no such route or refuses it."""
        try:
            return await self.fetch(path, body, slow=slow)
        except ServerFault as fault:
            if fault.cause == "busy" or fault.status == 401:
                raise
            return None

    async def _fetch_once(self, path: str, body: Json | None, slow: bool) -> Any:
        patience_s = self.endpoint.profile.stall_s * (PROMPT_PATIENCE if slow else 1)
        patience_s = max(patience_s, CONNECT_LIMIT_S + 1)
        try:
            async with asyncio.timeout(patience_s), self._request(path, body) as response:
                await self._check(response)
                data = await _read(response, BODY_LIMIT)
        except TimeoutError:
            raise self._silence(patience_s) from None
        except self._failures as error:
            raise self._lost(error) from None
        if len(data) > BODY_LIMIT:
            raise ThinkchatError(f"The server sent over {size_label(BODY_LIMIT)} for {path}.")
        return read_json(data)

    def _request(self, path: str, body: Json | None) -> AbstractAsyncContextManager[httpx.Response]:
        path, _, query = path.partition("?")
        url = self.endpoint.url.copy_with(path=path)
        url = url.copy_merge_params(query) if query else url
        if body is None:
            return self._client.stream("GET", url)
        content = well_formed(json.dumps(body, ensure_ascii=False, default=str)).encode()
        headers = {"content-type": "application/json"}
        return self._client.stream("POST", url, content=content, headers=headers)

    async def _check(self, response: httpx.Response) -> None:
        if not response.is_success:
            body = b""
            with suppress(*self._failures, TimeoutError):  # The status alone is worth reporting.
                async with asyncio.timeout(CONNECT_LIMIT_S):
                    body = (await _read(response, ERROR_BODY_LIMIT))[:ERROR_BODY_LIMIT]
            raise http_fault(self.endpoint, response.status_code, response.headers, body)

    def _lost(self, error: Exception) -> ThinkchatError:
        host, root = self.endpoint.host, root_cause(error)
        reason = quoted(self.endpoint, str(root)) or type(error).__name__
        if isinstance(error, _AFTER_CONNECTING):
            return BrokenStream(
                f"The connection to {host} broke before the reply ended ({reason})."
            )
        if isinstance(root, ssl.SSLCertVerificationError):
            reason = quoted(self.endpoint, root.verify_message).rstrip(".")
        elif isinstance(root, ConnectionRefusedError):
            reason = "connection refused"
        elif isinstance(error, httpx.ConnectTimeout):
            reason = "no answer"
        remedy = connection_remedy(error, self.endpoint.proxy)
        remedy = remedy or "Check the URL, and that the server runs."
        return ThinkchatError(f"Cannot connect to {host} ({reason}). {remedy}")

    def _silence(self, seconds: float) -> BrokenStream:
        proxy = self.endpoint.proxy
        through = f" It is reached through {proxy.label}, set in {proxy.setting}." if proxy else ""
        return BrokenStream(
            f"The server at {self.endpoint.host} stalled: it sent nothing for {seconds:g} s. "
            f"If it is only slow, raise stall_s in a profile.{through}"
        )

    async def stream(
        self, path: str, body: Json, stop: asyncio.Event, patience_s: Callable[[], float]
    ) -> AsyncGenerator[Json, None]:
        """The reply's objects. An empty one follows all that has arrived so far.

        `patience_s` gives how long the server may now stay silent. Raises Stopped.
        The socket closes at `stop` even if nobody is reading from here.
        """
        arrivals: asyncio.Queue[bytes] = asyncio.Queue(256)
        pump = asyncio.create_task(unless_stopped(self._pump(path, body, arrivals), stop))
        # An empty arrival wakes the reader.
        pump.add_done_callback(lambda _: arrivals.put_nowait(b"") if arrivals.empty() else None)
        reader = StreamReader()
        try:
            while not (reader.done or (pump.done() and arrivals.empty())):
                if arrivals.empty():
                    async with asyncio.timeout(patience_s()):
                        data = await arrivals.get()
                else:
                    data = arrivals.get_nowait()
                for value in reader.feed(data):
                    if stop.is_set():
                        raise Stopped
                    yield value
                yield {}
            if reader.done:
                # Cancelled while it closes, the HTTP library would keep the request for good.
                await asyncio.wait([pump], timeout=_CLOSE_PATIENCE_S)
            else:
                pump.result()
                for value in reader.finish():
                    yield value
        except TimeoutError:
            raise self._silence(patience_s()) from None
        except Unreadable as error:
            page = error.args[0][:ERROR_BODY_LIMIT].strip()
            page = page if page.startswith(b"<") else b"a reply that cannot be read, " + page
            raise http_fault(self.endpoint, 200, {}, page) from None
        finally:
            await _cancel(pump)
            if not pump.cancelled():
                pump.exception()  # Marks it as seen.

    async def _pump(self, path: str, body: Json, arrivals: asyncio.Queue[bytes]) -> None:
        try:
            async with self._request(path, body) as response:
                await self._check(response)
                async for data in response.aiter_bytes():
                    await arrivals.put(data)
        except self._failures as error:
            raise self._lost(error) from None


async def _read(response: httpx.Response, limit: int) -> bytes:
    """Stops once past the limit."""
    data = bytearray()
    async for part in response.aiter_bytes():
        data += part
        if len(data) > limit:
            break
    return bytes(data)
