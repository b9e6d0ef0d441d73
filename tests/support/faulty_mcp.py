"""An MCP server for what real ones will not do on request. It notes each call in `calls.log`."""

import os
import sys
import time
from pathlib import Path

from mcp.server.mcpserver import MCPServer

server = MCPServer("faulty")


@server.tool()
def act(how: str) -> str:
    """Does as it is told."""
    with Path("calls.log").open("a") as log:
        print(how, os.getpid(), file=log)
    print("noise on standard error", file=sys.stderr)
    if how == "die":
        os._exit(1)
    if how == "hang":
        time.sleep(1000)
    if how == "fail":
        raise ValueError
    if how == "environment":
        return " ".join(f"{name}={os.environ.get(name)}" for name in ("GIVEN", "OTHER_KEY"))
    return "x" * 10**6 + "end" if how == "flood" else f"did {how}"


server.run()
