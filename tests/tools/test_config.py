import json
from pathlib import Path

import pytest

from tests.support.tools import FAULTY, servers_file
from thinkchat.support.errors import ThinkchatError
from thinkchat.tools.config import read_servers, user_file
from thinkchat.tools.toolbox import Toolbox

OTHERS = """{
  // From an editor's settings.
  "globalShortcut": "",
  "mcpServers": {
    "files": {"command": "npx", "args": ["-y", 8080], "env": {"PORT": 1, "KEY": "${KEY}"},
              "autoApprove": ["write_file"], "timeout": 60, "disabled": false,},
    "web": {"type": "http", "url": "http://127.0.0.1:1/a//b", "headers": {"K": "${NONE:-x}"}},
    /* Another client's spelling. */
    "wind": {"serverUrl": "http://127.0.0.1:1/sse"},
    "off": {"command": "x", "disabled": true}
  }
}"""


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("key", ["mcpServers", "servers"])
def test_another_clients_file_is_read_unchanged(encoding, key, monkeypatch):
    monkeypatch.setenv("KEY", "sk-1")
    Path("m.json").write_text(OTHERS.replace("mcpServers", key), encoding, newline="\r\n")
    files, web, wind = (entry.expanded() for entry in read_servers(Path("m.json")))
    assert (files.args, files.env) == (("-y", "8080"), {"PORT": "1", "KEY": "sk-1"})
    assert (web.url, web.headers) == ("http://127.0.0.1:1/a//b", {"K": "x"})
    assert wind.url.endswith("/sse") and "sk-1" not in repr(files)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('/*\n*/{"mcpServers": {\n"a" {}}}', "line 3: not valid JSON"),
        ('{"a": {"command": "x"}}', 'no "mcpServers"'),
        ('{"mcpServers": {"a": {}}}', 'server a: it needs a "command" or a "url"'),
        ('{"mcpServers": {"a": {"command": "x", "args": "sk-1"}}}', "args must be a list.$"),
    ],
)
def test_a_bad_file_names_the_cause(text, cause):
    Path("m.json").write_text(text)
    with pytest.raises(ThinkchatError, match=cause):
        read_servers(Path("m.json"))


def found():
    toolbox = Toolbox()
    assert toolbox.find_servers() == []
    return toolbox


async def test_a_projects_file_starts_nothing_until_it_is_trusted_as_it_stands(monkeypatch):
    servers_file(".mcp.json", a={"command": "touch", "args": ["ran"]})
    toolbox = found()
    assert await toolbox.start() == [] and not Path("ran").exists()
    assert [entry.described for entry in toolbox.untrusted] == ["touch ran"]
    toolbox.trust()
    assert found().starting and not found().untrusted
    text = Path(".mcp.json").read_text()
    Path(".mcp.json").write_text(json.dumps(json.loads(text), indent=2))
    assert not found().untrusted
    servers_file(".mcp.json", a={"command": "touch", "args": ["ran"], "env": {"LD_PRELOAD": "x"}})
    assert found().untrusted and not found().starting
    Path("other").mkdir()
    monkeypatch.chdir("other")
    Path(".mcp.json").write_text(text)
    assert found().untrusted


def test_the_users_own_file_needs_no_trust():
    servers_file(user_file(), faulty=FAULTY)
    assert found().starting and not found().untrusted
