"""MCP servers, and a scripted model that calls them."""

import json
import sys
from contextlib import asynccontextmanager
from pathlib import Path

from tests.support.chatting import new_workspace, scripted_model
from tests.support.servers import _missing
from tests.support.templates import CALLING
from thinkchat.core.settings import Source
from thinkchat.tools.config import read_servers
from thinkchat.tools.toolbox import Toolbox

PROGRAMS = Path.home() / ".cache" / "thinkchat-tests" / "agents" / "bin"
FAULTY = {"command": sys.executable, "args": [str(Path(__file__).with_name("faulty_mcp.py"))]}


def from_its_makers(name, *arguments):
    if not (PROGRAMS / name).exists():
        _missing(name, ".ci/install-agents")
    return {"command": str(PROGRAMS / "node"), "args": [str(PROGRAMS / name), *map(str, arguments)]}


def servers_file(path="servers.json", **servers):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text(json.dumps({"mcpServers": servers or {"faulty": FAULTY}}))
    return Path(path)


def call(name, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


def calls_made():
    log = Path("calls.log")
    return [line.split()[0] for line in log.read_text().splitlines()] if log.exists() else []


def stepping(*steps):
    """Writes the first of these after the question, and the next after each step's results."""

    def reply(prompt):
        step = steps[min(prompt.count("<|im_start|>assistant") - 1, len(steps) - 1)]
        closed = "</think>" in prompt.rpartition("assistant\n")[2]
        return [step] if closed else ["I need a tool.", "\n</think>\n\n", step]

    return reply


def calling_model(reply):
    server = scripted_model(reply, context=200_000)
    server.routes["/props"]["chat_template"] = CALLING.read_text()
    return server


@asynccontextmanager
async def with_tools(model, file=None, allowed=(), **config):
    workspace = new_workspace(
        model if isinstance(model, Source) else Source(url=model.url),
        toolbox=Toolbox(read_servers(file or servers_file()), allowed),
        config=config,
    )
    workspace.problems = []
    workspace.listener = lambda change: workspace.problems.extend(
        filter(None, [getattr(change, "text", "")])
    )
    try:
        assert await workspace.toolbox.start() == []
        yield workspace
    finally:
        await workspace.close()
        workspace.store.close()
