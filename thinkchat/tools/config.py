"""`mcpServers` files, and what the user has decided about their servers and tools."""

import hashlib
import json
import os
import re
import shlex
from pathlib import Path
from typing import Any, Literal

from msgspec import field

from thinkchat.core.config import folder
from thinkchat.support import records
from thinkchat.support.errors import ThinkchatError
from thinkchat.support.files import MB, parse_json, read_text, short_name, write_text
from thinkchat.support.records import Record

Permission = Literal["ask", "always", "off"]
PROJECT_FILE = ".mcp.json"
_VARIABLE = re.compile(r"\$\{(?:env:)?(\w+)(?::-([^}]*))?\}")
# Strings come first, so that what looks like a comment inside one stays.
_COMMENT = re.compile(r'("(?:\\.|[^"\\\n])*")|//[^\n]*|/\*.*?\*/', re.DOTALL)
_LAST_COMMA = re.compile(r'("(?:\\.|[^"\\\n])*")|,(?=\s*[\]}])')
_ALIASES = {"serverUrl": "url", "httpUrl": "url", "transport": "type"}


class ServerEntry(Record, frozen=True):
    """One server, as its file has it. Its `key` stands for that file, its name and its values."""

    name: str
    key: str
    command: str = ""
    args: tuple[str, ...] = ()
    env: dict[str, str] = field(default_factory=dict)
    cwd: str = ""
    url: str = ""
    headers: dict[str, str] = field(default_factory=dict)
    type: str = ""

    def __repr__(self) -> str:
        return f"ServerEntry({self.name!r})"  # The values can hold keys.

    @property
    def described(self) -> str:
        """All that trusting it allows."""
        lines = [shlex.join([self.command, *self.args]) if self.command else self.url]
        lines += [f"in the folder {self.cwd}"] if self.cwd else []
        lines += [f"with {name}={value}" for name, value in self.env.items()]
        return "\n".join(lines + [f"with {name}: {value}" for name, value in self.headers.items()])

    def expanded(self) -> "ServerEntry":
        """With the value of each ${VARIABLE}."""

        def value_of(match: re.Match[str]) -> str:
            own = {"workspaceFolder": str(Path.cwd()), "userHome": str(Path.home())}
            if (value := os.environ.get(match[1]) or own.get(match[1], match[2])) is None:
                raise ThinkchatError(f"it needs the environment variable {match[1]}")
            return value

        def fill(text: str) -> str:
            return _VARIABLE.sub(value_of, text)

        return self.replace(
            command=os.path.expanduser(fill(self.command)),  # noqa: PTH111 (it may be a bare name)
            args=tuple(map(fill, self.args)),
            env={name: fill(value) for name, value in self.env.items()},
            cwd=os.path.expanduser(fill(self.cwd)),  # noqa: PTH111
            url=fill(self.url),
            headers={name: fill(value) for name, value in self.headers.items()},
        )


def user_file() -> Path:
    return folder("config") / "mcp.json"


def read_servers(path: Path) -> list[ServerEntry]:
    """The servers that are not disabled. Keys that only other clients know are passed over."""
    text, name = read_text(path, 20 * MB), short_name(path)
    for pattern in (_COMMENT, _LAST_COMMA):  # Editors allow both in these files.
        text = pattern.sub(lambda match: match[1] or "\n" * match[0].count("\n"), text)
    match parse_json(text, name):
        case {"mcpServers": dict(servers)} | {"servers": dict(servers)}:
            entries = (_entry(path, *server) for server in servers.items())
            return list(filter(None, entries))
    raise ThinkchatError(f'{name} has no "mcpServers" object.')


def _entry(path: Path, name: str, given: Any) -> ServerEntry | None:
    place = f"{short_name(path)}, server {name}"
    if not isinstance(given, dict):
        raise ThinkchatError(f"{place}: it must be an object.")
    if given.get("disabled") or given.get("enabled") is False:
        return None
    values = {_ALIASES.get(key, key): _as_text(value) for key, value in given.items() if value}
    values = {key: values[key] for key in values.keys() & ServerEntry.__struct_fields__[2:]}
    identity = json.dumps([str(path.resolve()), name, values], sort_keys=True)
    key = hashlib.sha256(identity.encode()).hexdigest()[:32]
    try:
        entry = records.load(ServerEntry, values | {"name": name, "key": key})
    except records.RecordError as error:
        raise ThinkchatError(f"{place}: {'.'.join(error.keys)} {error.discreet}.") from None
    if not (entry.command or entry.url):
        raise ThinkchatError(f'{place}: it needs a "command" or a "url".')
    return entry


def _as_text(value: Any) -> Any:
    """People write a port or a switch without quotes."""
    if isinstance(value, list):
        return list(map(_as_text, value))
    if isinstance(value, dict):
        return {key: _as_text(inner) for key, inner in value.items() if inner is not None}
    return json.dumps(value) if isinstance(value, int | float) else value


class Consent(Record, frozen=True):
    """The keys of the projects' servers that the user trusts, and the tools that need no asking.

    A server whose entry changes has another key, and so loses both.
    """

    trusted: tuple[str, ...] = ()
    tools: dict[str, Permission] = field(default_factory=dict)

    @staticmethod
    def path() -> Path:
        return folder("data") / "tools.json"

    @classmethod
    def load(cls) -> "Consent":
        if not (path := cls.path()).exists():
            return cls()
        try:
            return records.load(cls, parse_json(read_text(path, 20 * MB), str(path)))
        except records.RecordError as error:
            raise ThinkchatError(f"{path}: {error}.") from None

    def save(self) -> "Consent":
        write_text(self.path(), json.dumps(records.dump(self), indent=1))
        return self
