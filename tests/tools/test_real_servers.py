"""The tool loop on MCP servers from the protocol's makers, and on the real engine."""

import subprocess
import sys
from itertools import pairwise
from pathlib import Path

import pytest

from tests.support.chatting import as_json, embedded, say
from tests.support.servers import free_port, running
from tests.support.templates import CALLING
from tests.support.tools import (
    call,
    calling_model,
    from_its_makers,
    servers_file,
    stepping,
    with_tools,
)
from thinkchat.core.prefill import Prefill, Preset
from thinkchat.core.request import Tools


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    (tmp_path / "work").mkdir()
    monkeypatch.chdir(tmp_path / "work")


def test_ask_writes_a_file_through_one_server_and_stages_it_through_another():
    here, text = str(Path.cwd()), 'é "quoted"\n</tool_call>\n'
    subprocess.run(["git", "init", "--quiet"], check=True)
    git = {"command": sys.executable, "args": ["-m", "mcp_server_git", "--repository", here]}
    file = servers_file("../servers.json", files=from_its_makers("mcp-filesystem", here), git=git)
    steps = (
        call("write_file", path=f"{here}/new.txt", content=text),
        call("read_text_file", path=f"{here}/absent.txt"),
        call("git_add", repo_path=here, files=["new.txt"]),
        call("git_reset", repo_path=here),
        call("git_status", repo_path=here),
    )
    names = "write_file", "read_text_file", "git_add", "git_status"
    allowing = [word for name in names for word in ("--allow-tool", name)]
    with calling_model(stepping(*steps, "Done.")) as server:
        turn = as_json("ask", "Go.", "--url", server.url, "--mcp", file, *allowing)
    _, absent, _, reset, status = (made["result"] for made in turn["calls"])
    assert turn["answer"] == "Done." and Path("new.txt").read_text() == text
    assert absent.startswith("The tool failed:") and "refused" in reset
    assert "new file:   new.txt" in status


@pytest.mark.parametrize(("transport", "path"), [("streamableHttp", "/mcp"), ("sse", "/sse")])
async def test_a_server_over_http_gives_text_and_an_image(transport, path):
    program, port = from_its_makers("mcp-everything", transport), free_port()
    steps = call("echo", message="hello"), call("get-tiny-image"), "Done."
    with (
        running([program["command"], *program["args"]], port, None, PORT=str(port)) as url,
        calling_model(stepping(*steps)) as server,
    ):
        server.routes["/props"]["modalities"] = {"vision": False}
        file = servers_file(all={"url": url + path, "headers": {"X-Key": "k"}})
        async with with_tools(server, file, allowed=["echo", "get-tiny-image"]) as workspace:
            await say(workspace, "Go.")
            _, _, echoed, _, shown, last = workspace.store.path(workspace.current.leaf)
    assert echoed.results[0].content == "Echo: hello"
    assert shown.images[0].media_type == "image/png"
    assert last.content == "Done." and "placeholder for 1 image" in last.reply.notices[-1]


@pytest.mark.parametrize("model", ["smollm2", "hybrid"])
async def test_twenty_rounds_cause_no_cache_miss(model, request):
    source = embedded(request.getfixturevalue(model), ctx=8192).replace(template=str(CALLING))
    async with with_tools(source, allowed=["act"], tool_rounds=20) as workspace:
        # These models call nothing unless the grammar makes them.
        only = {"properties": {"how": {"enum": ["a", "b"]}}, "required": ["how"]}
        act = {"name": "act", "parameters": only, "strict": True}
        offered = ({"type": "function", "function": act},)
        workspace.toolbox.offered = Tools(offered, required=True, parallel=False)
        await say(workspace, "Go.", Preset(prefill=Prefill(closed=True)))
        path = workspace.store.path(workspace.current.leaf)
    replies = [node.reply for node in path[1::2]]
    assert len(replies) == 20 and not any(reply.miss for reply in replies)
    for before, after in pairwise(replies):
        assert after.usage.cached >= before.usage.prompt + before.usage.generated - 2
