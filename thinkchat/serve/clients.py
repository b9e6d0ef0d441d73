"""Telling clients apart, so that none finds another's prompt in a cache.

A cached prompt is answered sooner, so anyone who shares a cache can test guesses at what it holds.
"""

import hashlib
import json
import os
import re
import socket
import sys
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from ipaddress import ip_address
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from starlette.datastructures import Headers

from thinkchat.core.messages import Text
from thinkchat.core.openai import Json
from thinkchat.core.request import Request
from thinkchat.support.text import one_line

Address = tuple[str, int]
_BY_A_PROXY = "x-forwarded-for", "x-real-ip"
_KEYS = "authorization", "x-api-key"


def is_loopback(name: str) -> bool:
    """Stricter than the one in network.py: to listen on 0.0.0.0 is to listen everywhere."""
    try:
        return ip_address(name).is_loopback
    except ValueError:
        return name == "localhost"


def on_loopback(url: str) -> bool:
    try:
        return is_loopback(urlsplit(url).hostname or "")
    except ValueError:
        return False


def _digest(*values: object) -> str:
    return hashlib.sha256(json.dumps(values).encode()).hexdigest()[:16]


@dataclass
class Peer:
    """The far end of one connection."""

    address: Address
    server: Address

    @cached_property
    def name(self) -> str:
        """Its account on this machine, or else its address. Empty for the server's own account."""
        account = self._listed_account() if sys.platform == "linux" else self._searched_account()
        if account is not None:
            return "" if account == os.getuid() else f"account {account}"
        # Linux lists every local socket. Elsewhere it may be of any other account.
        unknown = sys.platform != "linux" and is_loopback(self.address[0])
        return os.urandom(8).hex() if unknown else self.address[0]

    def _listed_account(self) -> int | None:
        ends = [_spellings(self.address), _spellings(self.server)]
        for table in ("tcp6",) if ":" in self.address[0] else ("tcp", "tcp6"):
            with suppress(OSError), Path("/proc/net", table).open() as rows:
                for _, near, far, *_, account, _, inode in (row.split()[:10] for row in rows):
                    if near in ends[0] and far in ends[1] and inode != "0":
                        return int(account)
        return None

    def _searched_account(self) -> int | None:
        import psutil

        newest_first = sorted(psutil.process_iter(), key=lambda process: -process.pid)
        for process in newest_first:
            with suppress(psutil.Error):
                for link in process.net_connections("tcp"):
                    if link.raddr and (link.laddr[1], link.raddr[1]) == self._ports:
                        return int(process.uids().effective)
        return None

    @property
    def _ports(self) -> tuple[int, int]:
        return self.address[1], self.server[1]


def _spellings(address: Address) -> set[str]:
    """As in /proc/net. Java reaches IPv4 through IPv6 sockets."""
    host = address[0].partition("%")[0]
    forms = [(socket.AF_INET6, host if ":" in host else f"::ffff:{host}")]
    forms += [] if ":" in host else [(socket.AF_INET, host)]
    words = (memoryview(socket.inet_pton(*form)).cast("I") for form in forms)
    return {"".join(f"{word:08X}" for word in each) + f":{address[1]:04X}" for each in words}


@dataclass(frozen=True)
class Client:
    """`scope` names a client's part of the caches. `stranger` is empty for the owner's programs.

    `name` is what its program calls itself, for the log.
    """

    scope: str
    stranger: str
    name: str = "client"

    @classmethod
    def of(cls, peer: Peer, headers: Headers, data: Json) -> "Client":
        """Blocks. What a request says of itself can only narrow its scope."""
        origin = headers.get("origin", "")
        place = [peer.name, "" if on_loopback(origin) else origin, data.get("cache_salt")]
        place += map(headers.getlist, _BY_A_PROXY)
        names = [*map(headers.get, _KEYS), data.get("user"), data.get("safety_identifier")]
        program = one_line(re.split("[/ ]", headers.get("user-agent", ""))[0], 24)
        return cls(_digest(place, names), _digest(place) if any(place) else "", program or cls.name)

    def marked(self, request: Request) -> Request:
        """For a server, whose cache is common to all: a stranger's prompts start as no other's."""
        if not self.stranger:
            return request
        line, (first, *rest) = f"[session {self.stranger}]\n", request.messages
        if tools := request.tools:  # Some templates put them first.
            offered = _described(tools.offered[0], line), *tools.offered[1:]
            request = request.replace(tools=tools.replace(offered=offered))
        if system := request.settings.system:
            return request.replace(settings=request.settings.replace(system=line + system))
        first = first.replace(parts=(Text.by("thinkchat", line), *first.parts))
        return request.replace(messages=(first, *rest))


def _described(tool: dict[str, Any], line: str) -> dict[str, Any]:
    function = tool["function"]
    description = line + (function.get("description") or "")
    return tool | {"function": function | {"description": description}}
