"""Reading our own JSON export, or an OpenAI-style list of messages."""

from typing import Any

from thinkchat import records
from thinkchat.errors import ThinkchatError
from thinkchat.node import Node
from thinkchat.openai import read_messages
from thinkchat.settings import Settings
from thinkchat.store.conversations import Conversation
from thinkchat.store.export import FORMAT, VERSION, Archive
from thinkchat.store.importing.fields import LAST_TIME, Json, table
from thinkchat.store.importing.saving import Arrival, fingerprint
from thinkchat.text import one_line


def is_export(data: Json) -> bool:
    return data.get("format") == FORMAT


def holds_conversation(data: Json) -> bool:
    return is_export(data) or isinstance(data.get("messages"), list)


def read(data: Any) -> Arrival:
    if is_export(table(data)):
        archive = _own(data)
        return Arrival(archive, fingerprint(data["conversation"], data["messages"]), grows=False)
    archive = _openai(data)
    said = records.dump(archive.messages)
    return Arrival(archive, fingerprint(archive.conversation.settings.system, said), grows=False)


def _own(data: dict[str, Any]) -> Archive:
    if isinstance(data.get("version"), int) and data["version"] > VERSION:
        raise ThinkchatError("it was exported by a newer thinkchat")
    archive = records.load(Archive, data)
    seen: set[int | None] = {None}
    for message in archive.messages:
        if message.parent not in seen or message.id in seen:
            raise ThinkchatError(f"message {message.id} is repeated or comes before its parent")
        whole = message.message
        if message.parts is not None and (whole.content, whole.reasoning) != (
            message.content,
            message.reasoning,
        ):
            raise ThinkchatError(f"the parts of message {message.id} do not add up to its text")
        if (prompt := archive.prompts.get(str(message.id))) and prompt.text is None:
            base = prompt.difference.base if prompt.difference else None
            if base not in seen or str(base) not in archive.prompts:
                raise ThinkchatError(f"the prompt of message {message.id} lacks its base")
        seen.add(message.id)
    conversation = archive.conversation
    if conversation.leaf not in seen:
        raise ThinkchatError("its current message is missing")
    times = conversation.created, conversation.updated, *(each.created for each in archive.messages)
    if not all(0 <= moment < LAST_TIME for moment in times):
        raise ThinkchatError("its times are out of range")
    return archive


def _openai(data: Any) -> Archive:
    entries = data.get("messages") if isinstance(data, dict) else data
    if not isinstance(entries, list):
        raise ThinkchatError('it is neither a thinkchat export nor a list of "messages"')
    system, messages = read_messages(entries)
    if not messages:
        raise ThinkchatError("it holds no user or assistant message")
    conversation = Conversation(
        title=one_line(messages[0].content) or "Imported",
        settings=Settings(system=system),
        leaf=len(messages),
    )
    nodes = (
        Node.of(each, parent=index or None).replace(id=index + 1)
        for index, each in enumerate(messages)
    )
    return Archive(FORMAT, VERSION, conversation, tuple(nodes), {})
