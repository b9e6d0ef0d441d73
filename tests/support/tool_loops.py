"""Conversations with tool calls and results, as an agent's log would hold them."""

import json

from thinkchat.store.importing import import_file

QUESTION = {"role": "user", "content": "Why does the build fail?"}
ANSWER = {"role": "assistant", "content": "A header is missing."}


def calling(*numbers, content=None, **more):
    calls = [
        {
            "id": f"c{number}",
            "type": "function",
            "function": {"name": "read_file", "arguments": json.dumps({"path": f"f{number}.c"})},
        }
        for number in numbers
    ]
    return {"role": "assistant", "content": content, "tool_calls": calls, **more}


def result(number, text=""):
    return {"role": "tool", "tool_call_id": f"c{number}", "content": text or f"int v{number};"}


def steps(count):
    return [entry for number in range(count) for entry in (calling(number), result(number))]


def imported(store, *entries):
    file = store.database.path.with_name("log.json")
    file.write_text(json.dumps(entries))
    return import_file(store, file).conversations[0]


def opened(workspace, *entries):
    """The messages, in a conversation that is the current one and has the workspace's settings."""
    workspace.open(imported(workspace.store, *entries))
    workspace.configure(workspace.defaults)
    return workspace.store.path(workspace.current.leaf)
