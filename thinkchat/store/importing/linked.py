"""The exports in which each message names its parent: ChatGPT, Claude, Open WebUI and llama.cpp."""

import contextlib
import html
import json
import re
from collections.abc import Callable, Iterable
from typing import Any

from thinkchat.core.openai import reasoning_of
from thinkchat.store.importing.foreign import (
    LINK,
    Entry,
    ForeignChat,
    Json,
    LeftOut,
    Omissions,
    content,
    in_line,
    items,
    key,
    moment,
    paragraphs,
    role_name,
    table,
    tables,
    text,
)
from thinkchat.support.text import fenced

# Private-use characters enclose what the web page shows as a link or a card.
_REFERENCE = re.compile("\ue200([^\ue200\ue201]*)\ue201")
_HIGHLIGHT = re.compile("[\ue203\ue204]")
# A quoted line is taken whole: the thought itself may speak of </details>.
_BLOCK = re.compile(
    r'^<details type="(reasoning|tool_calls|code_interpreter)"[^>]*>\s*'
    r"(?:<summary>[^<]*</summary>)?((?:^>[^\n]*|.)*?)(?:</details>\n*|\Z)",
    re.DOTALL | re.MULTILINE,
)
_THOUGHT = re.compile(r"<<<reasoning_content_start>>>(.*?)(?:<<<reasoning_content_end>>>|\Z)", re.S)
_TOOL = re.compile(r"<<<AGENTIC_TOOL_CALL_START>>>.*?(?:<<<AGENTIC_TOOL_CALL_END>>>|\Z)", re.S)


def _in_order(
    nodes: Iterable[tuple[str, Json]],
    read: Callable[[Json, Omissions], Entry],
    omissions: Omissions,
    parent: str = "parent",
    children: str = "children",
) -> list[Entry]:
    """An entry for each key and node. Siblings go as their parent lists them, or else by date."""
    entries: list[Entry] = []
    place: dict[str, int] = {}
    for name, node in nodes:
        entries.append(read(node, omissions).replace(key=name, parent=key(node.get(parent))))
        place |= {str(child): index for index, child in enumerate(items(node.get(children)))}
    return sorted(entries, key=lambda entry: (place.get(entry.key, len(place)), entry.created or 0))


def is_claude(data: Json) -> bool:
    return "chat_messages" in data


def read_claude(data: Json, omissions: Omissions) -> ForeignChat:
    """Claude's conversations.json. Older ones name no parents, and are one line."""
    turns = tables(data["chat_messages"])
    if any(turn.get("parent_message_uuid") for turn in turns):
        nodes = ((str(turn.get("uuid")), turn) for turn in turns)
        entries = _in_order(nodes, _claude_entry, omissions, "parent_message_uuid")
        newest = max(reversed(entries), key=lambda entry: entry.created or 0)
        current = key(data.get("current_leaf_message_uuid") or newest.key)
    else:
        entries, current = in_line(([_claude_entry(turn, omissions)], 0) for turn in turns)
    return ForeignChat(
        "Claude",
        data.get("uuid"),
        entries,
        current,
        title=text(data.get("name")),
        created=moment(data.get("created_at"), omissions),
        updated=moment(data.get("updated_at"), omissions),
    )


def _claude_entry(turn: Json, omissions: Omissions) -> Entry:
    """Its `text` runs the thinking and the answer together, so the blocks come first."""
    blocks = [block for block in tables(turn.get("content")) if block.get("type") != "token_budget"]
    thought = paragraphs(*(text(block.get("thinking")) for block in blocks))
    said = [content(block, omissions) for block in blocks if block.get("type") != "thinking"]
    files = {
        text(file.get("file_name")): text(file.get("extracted_content"))
        for file in [*tables(turn.get("files")), *tables(turn.get("attachments"))]
    }
    omissions.count(LeftOut.ATTACHMENT, list(files.values()).count(""))
    said = said if blocks else [text(turn.get("text"))]
    said += [f"{name or 'Pasted'}:\n{fenced(held)}" for name, held in files.items() if held]
    role = role_name(turn.get("sender")).replace("human", "user")
    return Entry(role, paragraphs(*said), thought, moment(turn.get("created_at"), omissions))


def is_chatgpt(data: Json) -> bool:
    return "mapping" in data and "messages" not in data


def read_chatgpt(data: Json, omissions: Omissions) -> ForeignChat:
    """ChatGPT's conversations.json: a tree in which thoughts and tool steps are nodes too."""
    nodes = ((name, table(node)) for name, node in table(data["mapping"]).items())
    return ForeignChat(
        "ChatGPT",
        text(data.get("conversation_id"), data.get("id")),
        _in_order(nodes, _chatgpt_entry, omissions),
        current=key(data.get("current_node")),
        title=text(data.get("title")),
        created=moment(data.get("create_time"), omissions),
        updated=moment(data.get("update_time"), omissions),
        pinned=bool(data.get("pinned_time")),
        stepwise=True,
    )


def _chatgpt_entry(node: Json, omissions: Omissions) -> Entry:
    message = table(node.get("message"))
    body, details = table(message.get("content")), table(message.get("metadata"))
    role = role_name(table(message.get("author")).get("role"))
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
        return entry.replace(role="system", text=paragraphs(*told))
    if role == "tool" or message.get("recipient") not in (None, "all"):
        return entry.replace(role="tool")
    if kind == "thoughts":
        steps = tables(body.get("thoughts"))
        pieces = (text(step.get(name)) for step in steps for name in ("summary", "content"))
        thought = paragraphs(content(body.get("parts", body.get("text")), omissions), *pieces)
        return entry.replace(reasoning=thought, role=role if thought else LINK)
    if kind == "model_editable_context":
        omissions.count(LeftOut.HIDDEN_MESSAGE, bool(body.get("model_set_context")))
        return entry.replace(role=LINK)
    if "parts" not in body and "text" not in body:
        omissions.count(LeftOut.UNKNOWN_PART)
        return entry.replace(role=LINK)
    said = content(body.get("parts", body.get("text")), omissions)
    pictured = {
        text(part.get("asset_pointer")).split("/")[-1] for part in tables(body.get("parts"))
    }
    files = [
        file for file in tables(details.get("attachments")) if key(file.get("id")) not in pictured
    ]
    omissions.count(LeftOut.ATTACHMENT, len(files))
    if role != "system" and details.get("is_visually_hidden_from_conversation"):
        omissions.count(LeftOut.HIDDEN_MESSAGE, bool(said))
        return entry.replace(role=LINK)
    if role == "assistant":
        if not said:  # One stands before most tool calls and thoughts.
            return entry.replace(role=LINK)
        said = _with_links(said, details, omissions)
        if message.get("channel") == "analysis":
            return entry.replace(reasoning=said)
    return entry.replace(text=said)


def _with_links(said: str, details: Json, omissions: Omissions) -> str:
    references = tables(details.get("content_references"))
    spelled = {
        text(reference.get("matched_text")): text(reference.get("alt")) for reference in references
    }
    omissions.count(LeftOut.CITATION, len(items(details.get("citations"))))

    def link(match: re.Match[str]) -> str:
        words = spelled.get(match[0]) or _own_words(*match[1].split("\ue202"))
        omissions.count(LeftOut.CITATION, not words)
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


def is_open_webui(data: Json) -> bool:
    return (
        isinstance(data.get("chat"), dict)
        or isinstance(table(data.get("history")).get("messages"), dict)
        or any(
            message.get("role") == "assistant" and _BLOCK.search(text(message.get("content")))
            for message in tables(data.get("messages"))
        )
    )


def read_open_webui(data: Json, omissions: Omissions) -> ForeignChat:
    """Open WebUI's export. Reasoning stands in the text as HTML, or beside it in `output`."""
    chat = table(data.get("chat")) or data
    history = table(chat.get("history"))
    if nodes := [(name, table(node)) for name, node in table(history.get("messages")).items()]:
        entries = _in_order(nodes, _open_webui_entry, omissions, "parentId", "childrenIds")
        current = key(history.get("currentId"))
    else:
        listed = tables(chat.get("messages"))
        entries, current = in_line(
            ([_open_webui_entry(message, omissions)], 0) for message in listed
        )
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


def _open_webui_entry(message: Json, omissions: Omissions) -> Entry:
    role, thought = role_name(message.get("role")), ""
    said = content(message.get("content"), omissions)
    if role == "assistant":
        # `output` and the blocks in the text are two spellings of the same steps.
        output = tables(message.get("output"))
        said, thought = _from_blocks(said, Omissions() if output else omissions)
        answer, reasoning = _from_output(output, omissions)
        said, thought = said or answer, text(reasoning, thought, reasoning_of(message))
    omissions.count(LeftOut.ATTACHMENT, len(items(message.get("files"))))
    omissions.count(
        LeftOut.CITATION, len(items(message.get("sources") or message.get("citations")))
    )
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
            omissions.count(LeftOut.TOOL_STEP)
    answer, blocks = _BLOCK.subn("", said)
    return answer.strip("\n") if blocks else said, paragraphs(*thoughts)


def _from_output(output: list[Json], omissions: Omissions) -> tuple[str, str]:
    answers, thoughts = [], []
    for item in output:
        if item.get("type") == "message":
            answers.append(content(item.get("content"), omissions))
        elif item.get("type") == "reasoning":
            thoughts.append(content(item.get("content") or item.get("summary"), omissions))
        else:
            omissions.count(LeftOut.TOOL_STEP)
    return paragraphs(*answers), paragraphs(*thoughts)


def is_llama_cpp(data: Json) -> bool:
    return isinstance(data.get("conv"), dict) or "currNode" in data


def starts_session(line: Json) -> bool:
    return line.get("type") == "session" and ("currNode" in line or "lastModified" in line)


def session(lines: list[Json]) -> Json:
    """The lines of one session, in the shape of the JSON export."""
    return {"conv": lines[0], "messages": [line.get("message") for line in lines[1:]]}


def read_llama_cpp(data: Json, omissions: Omissions) -> ForeignChat:
    """The export of llama.cpp's web page: JSON, or JSON Lines with a header for each session."""
    header, messages = table(data.get("conv")) or data, tables(data.get("messages"))
    if any("parent" in message for message in messages):
        nodes = ((key(node.get("id")) or f"#{at}", node) for at, node in enumerate(messages))
        entries = _in_order(nodes, _llama_cpp_entry, omissions)
        current = key(header.get("currNode"))
    else:
        entries, current = in_line(
            ([_llama_cpp_entry(message, omissions)], 0) for message in messages
        )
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


def _llama_cpp_entry(message: Json, omissions: Omissions) -> Entry:
    role = LINK if message.get("type") == "root" else role_name(message.get("role"))
    said = content(message.get("content"), omissions)
    thought = text(message.get("reasoningContent"), message.get("thinking"))
    if role == "assistant":
        said, marked = _TOOL.subn("", said)
        thought = thought or paragraphs(*_THOUGHT.findall(said))
        said = _THOUGHT.sub("", said)
        calls = _calls(message.get("toolCalls"))
        omissions.count(LeftOut.TOOL_STEP, marked + calls)
        role = LINK if calls and not (said or thought) else role
    files = [_attached(file, omissions) for file in tables(message.get("extra"))]
    created = moment(message.get("timestamp"), omissions)
    return Entry(role, paragraphs(said, *files), thought, created, text(message.get("model")))


def _calls(calls: Any) -> int:
    try:
        return len(items(json.loads(calls) if calls and isinstance(calls, str) else calls))
    except (ValueError, RecursionError):
        return 1


def _attached(file: Json, omissions: Omissions) -> str:
    """Text files, long pastes and the text of a PDF were part of the prompt."""
    if (body := text(file.get("content"))) in ("", "\n"):
        omissions.count(LeftOut.ATTACHMENT)
        return ""
    return f"{text(file.get('name'), 'Attachment')}:\n{fenced(body)}"
