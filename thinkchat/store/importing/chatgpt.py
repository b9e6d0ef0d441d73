"""ChatGPT's conversations.json: a tree in which thoughts and tool steps are nodes too."""

import contextlib
import json
import re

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
from thinkchat.store.importing.tree import LINK, Entry, ForeignChat, in_order

# Private-use characters enclose what the web page shows as a link or a card.
_REFERENCE = re.compile("\ue200([^\ue200\ue201]*)\ue201")
_HIGHLIGHT = re.compile("[\ue203\ue204]")


def wrote(data: Json) -> bool:
    return "mapping" in data and "messages" not in data


def read(data: Json, omissions: Omissions) -> ForeignChat:
    nodes = {name: table(node) for name, node in table(data["mapping"]).items()}
    entries = (
        _entry(table(node.get("message")), omissions).replace(
            key=name, parent=key(node.get("parent"))
        )
        for name, node in nodes.items()
    )
    return ForeignChat(
        "ChatGPT",
        text(data.get("conversation_id"), data.get("id")),
        in_order(entries, (node.get("children") for node in nodes.values())),
        current=key(data.get("current_node")),
        title=text(data.get("title")),
        created=moment(data.get("create_time"), omissions),
        updated=moment(data.get("update_time"), omissions),
        pinned=bool(data.get("pinned_time")),
        stepwise=True,
    )


def _entry(message: Json, omissions: Omissions) -> Entry:
    body, details = table(message.get("content")), table(message.get("metadata"))
    role = fields.role_name(table(message.get("author")).get("role"))
    kind = body.get("content_type")
    entry = Entry(
        role,
        created=moment(message.get("create_time"), omissions),
        model=text(details.get("model_slug")),
    )
    if not message or kind == "reasoning_recap":  # A recap says only how long the thought took.
        return entry.replace(role=LINK)
    if kind == "user_editable_context":
        told = text(body.get("user_profile")), text(body.get("user_instructions"))
        return entry.replace(role="system", text=fields.paragraphs(*told))
    if role == "tool" or message.get("recipient") not in (None, "all"):
        return entry.replace(role="tool")
    if kind == "thoughts":
        thought = _thought(body, omissions)
        return entry.replace(reasoning=thought, role=role if thought else LINK)
    if kind == "model_editable_context":
        omissions.count("hidden message", bool(body.get("model_set_context")))
        return entry.replace(role=LINK)
    if "parts" not in body and "text" not in body:
        omissions.count("unknown part")
        return entry.replace(role=LINK)
    said = fields.content(body.get("parts", body.get("text")), omissions)
    pictured = {
        text(part.get("asset_pointer")).split("/")[-1] for part in tables(body.get("parts"))
    }
    files = [
        file for file in tables(details.get("attachments")) if key(file.get("id")) not in pictured
    ]
    omissions.count("attachment", len(files))
    if role != "system" and details.get("is_visually_hidden_from_conversation"):
        omissions.count("hidden message", bool(said))
        return entry.replace(role=LINK)
    if role == "assistant":
        if not said:  # One stands before most tool calls and thoughts.
            return entry.replace(role=LINK)
        said = _with_links(said, details, omissions)
        if message.get("channel") == "analysis":
            return entry.replace(reasoning=said)
    return entry.replace(text=said)


def _thought(body: Json, omissions: Omissions) -> str:
    pieces = [fields.content(body.get("parts", body.get("text")), omissions)]
    for step in tables(body.get("thoughts")):
        pieces += text(step.get("summary")), text(step.get("content"))
    return fields.paragraphs(*pieces)


def _with_links(said: str, details: Json, omissions: Omissions) -> str:
    references = tables(details.get("content_references"))
    spelled = {
        text(reference.get("matched_text")): text(reference.get("alt")) for reference in references
    }
    omissions.count("citation", len(items(details.get("citations"))))

    def link(match: re.Match[str]) -> str:
        words = spelled.get(match[0]) or _own_words(*match[1].split("\ue202"))
        omissions.count("citation", not words)
        return words

    return _HIGHLIGHT.sub("", _REFERENCE.sub(link, said))


def _own_words(kind: str, *values: str) -> str:
    """A name or a link's label is part of the sentence, which would have a gap without it."""
    if kind == "url" and len(values) == 2:
        label, target = values
        return f"[{label}]({target})" if target.startswith("http") else label
    if kind == "entity" and values:
        with contextlib.suppress(ValueError, RecursionError):
            return text(*items(json.loads(values[0]))[1:2])
    return ""
