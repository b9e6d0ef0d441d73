"""Open WebUI's export. Reasoning stands in the text as HTML, or beside it in `output`."""

import html
import re

from thinkchat.core.openai import reasoning_of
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
from thinkchat.store.importing.tree import Entry, ForeignChat, in_line, in_order

# A quoted line is taken whole: the thought itself may speak of </details>.
_BLOCK = re.compile(
    r'^<details type="(reasoning|tool_calls|code_interpreter)"[^>]*>\s*'
    r"(?:<summary>[^<]*</summary>)?((?:^>[^\n]*|.)*?)(?:</details>\n*|\Z)",
    re.DOTALL | re.MULTILINE,
)


def wrote(data: Json) -> bool:
    return (
        isinstance(data.get("chat"), dict)
        or isinstance(table(data.get("history")).get("messages"), dict)
        or any(
            message.get("role") == "assistant" and _BLOCK.search(text(message.get("content")))
            for message in tables(data.get("messages"))
        )
    )


def read(data: Json, omissions: Omissions) -> ForeignChat:
    chat = table(data.get("chat")) or data
    history = table(chat.get("history"))
    if nodes := {name: table(message) for name, message in table(history.get("messages")).items()}:
        placed = (
            _entry(message, omissions).replace(key=name, parent=key(message.get("parentId")))
            for name, message in nodes.items()
        )
        entries = in_order(placed, (message.get("childrenIds") for message in nodes.values()))
        current = key(history.get("currentId"))
    else:
        listed = tables(chat.get("messages"))
        entries, current = in_line(([_entry(message, omissions)], 0) for message in listed)
    return ForeignChat(
        "Open WebUI",
        text(data.get("id"), chat.get("id")),
        entries,
        current,
        title=text(data.get("title"), chat.get("title")),
        system=text(table(chat.get("params")).get("system"), chat.get("system")),
        created=moment(data.get("created_at") or chat.get("timestamp"), omissions),
        updated=moment(data.get("updated_at"), omissions),
        pinned=bool(data.get("pinned")),
    )


def _entry(message: Json, omissions: Omissions) -> Entry:
    role, thought = fields.role_name(message.get("role")), ""
    said = fields.content(message.get("content"), omissions)
    if role == "assistant":
        # `output` and the blocks in the text are two spellings of the same steps.
        output = tables(message.get("output"))
        said, thought = _from_blocks(said, Omissions() if output else omissions)
        answer, reasoning = _from_output(output, omissions)
        said, thought = said or answer, text(reasoning, thought, reasoning_of(message))
    omissions.count("attachment", len(items(message.get("files"))))
    omissions.count("citation", len(items(message.get("sources") or message.get("citations"))))
    created = moment(message.get("timestamp"), omissions)
    return Entry(role, said, thought, created, text(message.get("model")))


def _from_blocks(said: str, omissions: Omissions) -> tuple[str, str]:
    thoughts = []
    for kind, body in _BLOCK.findall(said):
        if kind == "reasoning":
            quoted = body.strip("\n")
            quoted = html.unescape(quoted) if quoted.startswith("&gt;") else quoted
            thoughts.append(re.sub(r"(?m)^>(?: |$)", "", quoted))
        else:
            omissions.count("tool step")
    answer, blocks = _BLOCK.subn("", said)
    return answer.strip("\n") if blocks else said, fields.paragraphs(*thoughts)


def _from_output(output: list[Json], omissions: Omissions) -> tuple[str, str]:
    answers, thoughts = [], []
    for item in output:
        if item.get("type") == "message":
            answers.append(fields.content(item.get("content"), omissions))
        elif item.get("type") == "reasoning":
            thoughts.append(fields.content(item.get("content") or item.get("summary"), omissions))
        else:
            omissions.count("tool step")
    return fields.paragraphs(*answers), fields.paragraphs(*thoughts)
