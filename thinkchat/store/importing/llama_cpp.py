"""The export of llama.cpp's web page: JSON, or JSON Lines with a header for each session."""

import json
import re
from collections.abc import Iterable, Iterator
from typing import Any

from thinkchat.store.importing import fields
from thinkchat.store.importing.fields import (
    Json,
    Omissions,
    items,
    key,
    moment,
    table,
    tables,
    text,
)
from thinkchat.store.importing.tree import LINK, Entry, ForeignChat, in_line, in_order
from thinkchat.support.text import fenced

_THOUGHT = re.compile(r"<<<reasoning_content_start>>>(.*?)(?:<<<reasoning_content_end>>>|\Z)", re.S)
_TOOL = re.compile(r"<<<AGENTIC_TOOL_CALL_START>>>.*?(?:<<<AGENTIC_TOOL_CALL_END>>>|\Z)", re.S)


def wrote(data: Json) -> bool:
    return isinstance(data.get("conv"), dict) or "currNode" in data


def starts_session(line: Json) -> bool:
    return line.get("type") == "session" and ("currNode" in line or "lastModified" in line)


def sessions(lines: Iterable[Any]) -> Iterator[Json]:
    """The lines of each session, gathered into the shape of the JSON export."""
    session: Json = {}
    for line in map(table, lines):
        if starts_session(line):
            if session:
                yield session
            session = {"conv": line, "messages": []}
        else:
            session["messages"].append(line.get("message"))
    yield session


def read(data: Json, omissions: Omissions) -> ForeignChat:
    header, messages = table(data.get("conv")) or data, tables(data.get("messages"))
    if any("parent" in message for message in messages):
        placed = (
            _entry(message, omissions).replace(
                key=key(message.get("id")) or f"#{index}", parent=key(message.get("parent"))
            )
            for index, message in enumerate(messages)
        )
        entries = in_order(placed, (message.get("children") for message in messages))
        current = key(header.get("currNode"))
    else:
        entries, current = in_line(([_entry(message, omissions)], 0) for message in messages)
    return ForeignChat(
        "llama.cpp",
        key(header.get("id")),
        entries,
        current,
        title=text(header.get("name")),
        updated=moment(header.get("lastModified"), omissions),
        pinned=bool(header.get("pinned")),
        stepwise=True,
    )


def _entry(message: Json, omissions: Omissions) -> Entry:
    role = LINK if message.get("type") == "root" else fields.role_name(message.get("role"))
    said = fields.content(message.get("content"), omissions)
    thought = text(message.get("reasoningContent"), message.get("thinking"))
    if role == "assistant":
        said, marked = _TOOL.subn("", said)
        thought = thought or fields.paragraphs(*_THOUGHT.findall(said))
        said = _THOUGHT.sub("", said)
        calls = _calls(message.get("toolCalls"))
        omissions.count("tool step", marked + calls)
        role = LINK if calls and not (said or thought) else role
    files = [_attached(file, omissions) for file in tables(message.get("extra"))]
    created = moment(message.get("timestamp"), omissions)
    return Entry(
        role, fields.paragraphs(said, *files), thought, created, text(message.get("model"))
    )


def _calls(calls: Any) -> int:
    try:
        return len(items(json.loads(calls) if calls and isinstance(calls, str) else calls))
    except (ValueError, RecursionError):
        return 1


def _attached(file: Json, omissions: Omissions) -> str:
    """Text files, long pastes and the text of a PDF were part of the prompt."""
    if (body := text(file.get("content"))) in ("", "\n"):
        omissions.count("attachment")
        return ""
    return f"{text(file.get('name'), 'Attachment')}:\n{fenced(body)}"
