"""One MCP server, through the official SDK: starting it, calling it, and how it can fail."""

import asyncio
import contextlib
import importlib
import json
import logging
import os
import tempfile
from collections.abc import AsyncIterator
from typing import IO, TYPE_CHECKING, Any
from urllib.parse import urlsplit

from thinkchat.core.messages import Image
from thinkchat.core.openai import Json
from thinkchat.support import records
from thinkchat.support.errors import ThinkchatError
from thinkchat.support.network import certificates, is_loopback, root_cause
from thinkchat.support.text import one_line
from thinkchat.tools.config import ServerEntry

if TYPE_CHECKING:
    from mcp import Client
    from mcp_types import CallToolResult

START_LIMIT_S = 60  # npx and uvx may have to download the server first.
_CLOSE_LIMIT_S = 5
_MOST_PAGES, _MOST_IMAGES, _IMAGE_LIMIT = 100, 4, 7_000_000
_LOG_END = 2000
FAILED = "The tool failed:"


class ServerLost(ThinkchatError):
    """The server died or hung during a call, which may have had its effect."""


class Server:
    """After a failure, the next call starts it again. `tools` stay those of its first start."""

    def __init__(self, entry: ServerEntry) -> None:
        self.entry = entry
        self.tools: list[Json] = []
        self._client: Client | None = None
        self._holding: asyncio.Task[None] | None = None
        self._starting = asyncio.Lock()
        self._failure = ""

    async def start(self) -> None:
        async with self._starting:
            if self._client:
                return
            await asyncio.to_thread(_import_sdk)
            await self.close()
            ready = asyncio.get_running_loop().create_future()
            holding = self._holding = asyncio.create_task(self._hold(ready))
            await asyncio.wait(
                [ready, holding], timeout=START_LIMIT_S, return_when="FIRST_COMPLETED"
            )
            if not self._client:
                why = self._failure if holding.done() else f"no answer in {START_LIMIT_S} seconds"
                await self.close()
                raise ThinkchatError(f"The MCP server {self.entry.name} did not start: {why}.")

    async def _hold(self, ready: asyncio.Future[None]) -> None:
        """The SDK wants a connection closed by the task that opened it."""
        with tempfile.TemporaryFile("a+") as log:
            try:
                async with _connected(self.entry.expanded(), log) as client:
                    self.tools = self.tools or await _listed(client)
                    self._client = client
                    ready.set_result(None)
                    await asyncio.Event().wait()
            except Exception as error:  # Whatever the transport or the server's answers set off.
                self._failure = _last_words(log) or _reason(error)
            finally:
                self._client = None

    async def call(self, name: str, arguments: Json, limit_s: float) -> tuple[str, list[Image]]:
        """The result for the model, also where the tool has failed. Call `start` first."""
        from mcp import MCPError
        from mcp_types import CONNECTION_CLOSED

        who = f"The MCP server {self.entry.name}"
        lost = f"{who} stopped during the call of {name}."
        if not (self._client and self._holding):
            raise ServerLost(lost)
        calling = asyncio.create_task(self._client.call_tool(name, arguments))
        try:
            waited: list[asyncio.Task[Any]] = [calling, self._holding]
            if not (await asyncio.wait(waited, timeout=limit_s, return_when="FIRST_COMPLETED"))[0]:
                lost = f"{who} did not answer {name} in {limit_s:g} seconds."
            elif calling.done() and not calling.cancelled():
                if not (error := calling.exception()):
                    return _outcome(calling.result())
                if isinstance(error, MCPError) and error.code != CONNECTION_CLOSED:
                    return f"{FAILED} {error}", []
        finally:
            calling.cancel()
        await self.close()
        raise ServerLost(lost)

    async def close(self) -> None:
        self._client = None
        while (holding := self._holding) and not holding.done():
            if (
                not holding.cancelling()
                or not (await asyncio.wait([holding], timeout=_CLOSE_LIMIT_S))[0]
            ):
                holding.cancel()


def _import_sdk() -> None:
    importlib.import_module("mcp")
    for name in ("mcp", "client"):  # Its tracebacks would be written over the screen.
        logging.getLogger(name).addHandler(logging.NullHandler())
        logging.getLogger(name).propagate = False


@contextlib.asynccontextmanager
async def _connected(entry: ServerEntry, log: IO[str]) -> AsyncIterator["Client"]:
    import httpx2
    from mcp import Client, StdioServerParameters
    from mcp.client.sse import sse_client
    from mcp.client.stdio import stdio_client
    from mcp.client.streamable_http import streamable_http_client

    def http_client(**given: Any) -> httpx2.AsyncClient:
        proxied = not is_loopback(urlsplit(entry.url).hostname or "")
        return httpx2.AsyncClient(
            headers=entry.headers, timeout=None, verify=certificates(), trust_env=proxied
        )

    async with contextlib.AsyncExitStack() as stack:
        transport: Any
        if entry.command:
            program = StdioServerParameters(
                command=entry.command, args=list(entry.args), env=entry.env, cwd=entry.cwd or None
            )
            transport = stdio_client(program, errlog=log)  # type: ignore[arg-type]
        elif entry.type == "sse" or (not entry.type and urlsplit(entry.url).path.endswith("/sse")):
            transport = sse_client(entry.url, httpx_client_factory=http_client)  # type: ignore[arg-type]
        else:
            http = await stack.enter_async_context(http_client())
            transport = streamable_http_client(entry.url, http_client=http)
        # A result that misses the tool's own schema is still what the call did.
        yield await stack.enter_async_context(Client(transport, validate_tool_results=False))


async def _listed(client: "Client") -> list[Json]:
    """As OpenAI's functions. A server may offer only resources or prompts."""
    tools, cursor = [], None
    for _ in range(_MOST_PAGES if client.server_capabilities.tools else 0):
        page = await client.list_tools(cursor=cursor)
        for tool in page.tools:
            schema = {key: value for key, value in tool.input_schema.items() if key != "$schema"}
            said = {"name": tool.name, "description": tool.description or ""}
            tools.append(said | {"parameters": schema})
        if not (cursor := page.next_cursor):
            break
    return tools


def _outcome(result: "CallToolResult") -> tuple[str, list[Image]]:
    texts, images = [FAILED] if result.is_error else [], list[Image]()
    for block in result.model_dump(mode="json")["content"]:
        match block:
            case {"text": str(text)} | {"resource": {"text": str(text)}}:
                texts.append(text)
            case {"type": "resource_link", "uri": str(address)}:
                texts.append(address)
            case _ if len(images) < _MOST_IMAGES and (image := _image(block)):
                images.append(image)
            case _:
                texts.append(f"[{block['type']} left out]")
    if result.structured_content is not None and not result.content:
        texts.append(json.dumps(result.structured_content, ensure_ascii=False))
    return "\n".join(texts), images


def _image(block: Json) -> Image | None:
    with contextlib.suppress(records.RecordError):
        if len(data := block.get("data", "")) <= _IMAGE_LIMIT:
            return records.load(Image, {"media_type": block.get("mime_type"), "data": data})
    return None


def _last_words(log: IO[str]) -> str:
    """Of what it wrote to its standard error, the last line that names an error."""
    size = os.fstat(log.fileno()).st_size
    end = os.pread(log.fileno(), _LOG_END, max(0, size - _LOG_END)).decode(errors="replace")
    lines = [line for line in end.splitlines() if line.strip()]
    errors = [line for line in lines if "error" in line.lower()]
    return one_line((errors or lines or [""])[-1], 200).rstrip(".")


def _reason(error: Exception) -> str:
    """Without its address, which can hold a key."""
    cause = root_cause(error)
    if isinstance(cause, OSError) and cause.filename:
        return f"{cause.filename}: {cause.strerror}"
    words = (word for word in str(cause).split() if "://" not in word)
    return one_line(" ".join(words) or type(cause).__name__, 200).rstrip(".")
