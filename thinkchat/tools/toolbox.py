"""The tools that a window or a command offers the model, and which of them may run unasked."""

import asyncio
import re
from collections import Counter
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from thinkchat.core.openai import Json
from thinkchat.core.request import Tools
from thinkchat.support.errors import ThinkchatError
from thinkchat.support.records import Record
from thinkchat.tools.config import (
    PROJECT_FILE,
    Consent,
    Permission,
    ServerEntry,
    read_servers,
    user_file,
)

if TYPE_CHECKING:
    from thinkchat.tools.server import Server


class Tool(Record, frozen=True):
    """`name` is what the model calls it, which is its server's own unless two have the same."""

    name: str
    server: "Server"
    function: Json

    @property
    def own_name(self) -> str:
        return str(self.function["name"])

    @property
    def key(self) -> str:
        return f"{self.server.entry.key}/{self.own_name}"


class Toolbox:
    """`entries` are the servers to start. Tools that are `allowed` by name run unasked.

    Where nobody is `attending`, only those do, whatever the user has allowed in a chat.
    """

    def __init__(
        self,
        entries: Sequence[ServerEntry] = (),
        allowed: Collection[str] = (),
        attending: bool = True,
    ) -> None:
        self.tools: dict[str, Tool] = {}
        self.untrusted: list[ServerEntry] = []
        self.offered: Tools | None = None
        self._due, self._allowed, self._attending = list(entries), allowed, attending
        self._servers: list[Server] = []
        self._consent = Consent()

    @property
    def starting(self) -> bool:
        return bool(self._due)

    @property
    def lacks_servers(self) -> bool:
        """Whether tools are allowed by name, though no file has been named."""
        return bool(self._allowed and not self._due)

    def find_servers(self) -> list[str]:
        """Add the user's own, and those of the working folder that they trust. Returns problems."""
        problems = []
        for path in filter(Path.is_file, [user_file(), Path(PROJECT_FILE)]):
            try:
                trusted, known = Consent.load().trusted, {entry.key for entry in self._due}
                for entry in (entry for entry in read_servers(path) if entry.key not in known):
                    may_start = path == user_file() or entry.key in trusted
                    (self._due if may_start else self.untrusted).append(entry)
            except ThinkchatError as error:
                problems.append(str(error))
        return problems

    def trust(self) -> None:
        """Let the project's servers start, now and whenever their entries are the same."""
        consent, keys = Consent.load(), [entry.key for entry in self.untrusted]
        self._consent = consent.replace(trusted=(*consent.trusted, *keys)).save()
        self._due, self.untrusted = self._due + self.untrusted, []

    async def start(self) -> list[str]:
        """Start the servers that are due. Returns a message for each that fails."""
        if not (entries := self._due):
            return []
        from thinkchat.tools.server import Server

        async def started(server: Server) -> str:
            try:
                await server.start()
            except ThinkchatError as error:
                return str(error)
            return ""

        servers = list(map(Server, entries))
        self._servers += servers
        try:
            problems = await asyncio.gather(*map(started, servers))
            self._consent = Consent.load()
        finally:
            self._due = self._due[len(entries) :]
        self._name_tools()
        own = {name for tool in self.tools.values() for name in (tool.name, tool.own_name)}
        unknown = [] if any(problems) or self.untrusted else sorted(set(self._allowed) - own)
        return [*filter(None, problems), *(f"No MCP server has a tool {name}." for name in unknown)]

    def _name_tools(self) -> None:
        """In the order of their files, so that the prompt is the same each time."""
        listed = [(server, function) for server in self._servers for function in server.tools]
        uses, self.tools = Counter(function["name"] for _, function in listed), {}
        for server, function in listed:
            prefix = f"{server.entry.name}__" if uses[function["name"]] > 1 else ""
            name = re.sub(r"[^A-Za-z0-9_-]", "_", prefix + function["name"])[-60:]
            name += f"_{len(self.tools)}" if name in self.tools else ""
            self.tools[name] = Tool(name, server, function)
        self._offer()

    def _offer(self) -> None:
        on = [tool for tool in self.tools.values() if self.permission(tool) != "off"]
        functions = (tool.function | {"name": tool.name} for tool in on)
        listed = tuple({"type": "function", "function": function} for function in functions)
        self.offered = Tools(listed) if listed else None

    def find(self, name: str) -> Tool | None:
        tool = self.tools.get(name)
        return tool if tool and self.permission(tool) != "off" else None

    def permission(self, tool: Tool) -> Permission:
        if tool.name in self._allowed or tool.own_name in self._allowed:
            return "always"
        chosen = self._consent.tools.get(tool.key, "ask")
        return "ask" if chosen == "always" and not self._attending else chosen

    def permit(self, tool: Tool, permission: Permission) -> None:
        """The choice lasts beyond this process."""
        consent = Consent.load()
        self._consent = consent.replace(tools=consent.tools | {tool.key: permission}).save()
        self._allowed = set(self._allowed) - {tool.name, tool.own_name}
        self._offer()

    async def close(self) -> None:
        await asyncio.gather(*(server.close() for server in self._servers))
