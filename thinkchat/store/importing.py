"""Reading our own JSON export, or an OpenAI-style list of messages."""

import json
from dataclasses import replace
from pathlib import Path
from typing import Any

from thinkchat import records
from thinkchat.errors import ThinkchatError
from thinkchat.files import MB, parse_json, read_text
from thinkchat.store.conversations import Conversation, Store
from thinkchat.store.export import FORMAT, VERSION, Archive
from thinkchat.text import one_line
from thinkchat.turn import REASONING_KEYS, Message, Settings

SIZE_LIMIT = 200 * MB
_LAST_TIME = 2**35  # Later times cannot be shown as dates.


def import_file(store: Store, path: Path) -> Conversation:
    """All of the file goes in, or none of it."""
    data = parse_json(read_text(path, SIZE_LIMIT), str(path))
    try:
        own = isinstance(data, dict) and data.get("format") == FORMAT
        archive = _own(data) if own else _openai(data)
    except ThinkchatError as error:
        raise ThinkchatError(f"Cannot import {path}: {error}.") from None
    return _save(store, archive)


def _own(data: dict[str, Any]) -> Archive:
    if isinstance(data.get("version"), int) and data["version"] > VERSION:
        raise ThinkchatError("it was exported by a newer thinkchat")
    archive = records.load(Archive, data)
    seen: set[int | None] = {None}
    for message in archive.messages:
        if message.parent not in seen or message.id in seen:
            raise ThinkchatError(f"message {message.id} is repeated or comes before its parent")
        seen.add(message.id)
    conversation = archive.conversation
    if conversation.leaf not in seen:
        raise ThinkchatError("its current message is missing")
    if not all(0 <= moment < _LAST_TIME for moment in (conversation.created, conversation.updated)):
        raise ThinkchatError("its times are out of range")
    return archive


def _openai(data: Any) -> Archive:
    entries = data.get("messages") if isinstance(data, dict) else data
    if not isinstance(entries, list):
        raise ThinkchatError('it is neither a thinkchat export nor a list of "messages"')
    system: list[str] = []
    messages: list[Message] = []
    for number, entry in enumerate(entries, 1):
        role = str(entry.get("role")).lower() if isinstance(entry, dict) else None
        if role not in ("system", "developer", "user", "assistant", "tool", "function"):
            raise ThinkchatError(f"message {number} has no known role")
        if "content" not in entry and "tool_calls" not in entry:
            raise ThinkchatError(f"message {number} has no content")
        text = _text(entry.get("content"), number)
        if role in ("system", "developer"):
            system.append(text)
            continue
        message = _reply(entry, text, number) if role == "assistant" else Message("user", text)
        if role in ("tool", "function"):
            message = Message("user", f"Tool result:\n\n{text}")
        messages.append(replace(message, id=len(messages) + 1, parent=len(messages) or None))
    if not messages:
        raise ThinkchatError("it holds no user or assistant message")
    conversation = Conversation(
        title=one_line(messages[0].content) or "Imported",
        settings=Settings(system="\n\n".join(system)),
        leaf=len(messages),
    )
    return Archive(FORMAT, VERSION, conversation, tuple(messages), {})


def _text(content: Any, number: int) -> str:
    if content is None or isinstance(content, str):
        return content or ""
    if isinstance(content, list):
        texts = [part.get("text") if isinstance(part, dict) else part for part in content]
        if all(isinstance(text, str) for text in texts):
            return "\n".join(map(str, texts))
    raise ThinkchatError(f"message {number} holds something other than text, such as an image")


def _reply(entry: dict[str, Any], answer: str, number: int) -> Message:
    fields = (entry.get(key) for key in REASONING_KEYS)
    reasoning = _text(next(filter(None, fields), None), number)
    if not reasoning and answer.lstrip().startswith("<think>"):
        reasoning, _, answer = answer.lstrip().removeprefix("<think>").partition("</think>")
        reasoning, answer = reasoning.strip("\n"), answer.lstrip("\n")
    if calls := entry.get("tool_calls"):
        answer += f"\n\n```json\n{json.dumps(calls, ensure_ascii=False, indent=2)}\n```"
    return Message("assistant", answer, reasoning)


def _save(store: Store, archive: Archive) -> Conversation:
    conversation = replace(archive.conversation, imported=True, leaf=None)
    ids: dict[int | None, int] = {}
    with store.database.writing():
        if not conversation.id.isalnum() or store.exists(conversation.id):
            conversation = replace(conversation, id=Conversation().id)
        store.create(conversation)
        for message in archive.messages:
            added = store.add(conversation.id, replace(message, parent=ids.get(message.parent)))
            ids[message.id] = added.id
            if prompt := archive.prompts.get(str(message.id)):
                store.keep_prompt(added.id, prompt)
        store.change(conversation.id, leaf=ids.get(archive.conversation.leaf))
    return store.find(conversation.id)
