"""Reading our own JSON export, or an OpenAI-style list of messages."""

from collections.abc import Iterator
from typing import Any

from thinkchat.core.messages import Attachment, Message, ToolCall, Written
from thinkchat.core.migrations import MALFORMED, message_to_3
from thinkchat.core.node import Node
from thinkchat.core.openai import read_messages
from thinkchat.core.settings import Settings
from thinkchat.store.conversations import Conversation
from thinkchat.store.export import FORMAT, VERSION, Archive, message_json
from thinkchat.store.importing.foreign import LAST_TIME, Arrival, Json, fingerprint, table
from thinkchat.support import records
from thinkchat.support.errors import ThinkchatError
from thinkchat.support.text import one_line


def is_export(data: Json) -> bool:
    return data.get("format") == FORMAT


def read(data: Any) -> Arrival:
    if is_export(table(data)):
        archive = _own(data)
        return Arrival(archive, fingerprint(data["conversation"], data["messages"]), grows=False)
    archive = _openai(data)
    said = list(map(message_json, archive.messages))
    for part in (part for message in said for part in message["parts"]):
        part.pop("text", None)  # Stores know a list by this fingerprint, so it must not change.
    return Arrival(archive, fingerprint(archive.conversation.settings.system, said), grows=False)


def _upgraded(message: Json, version: int, number: int) -> Json:
    try:
        if version < 3:
            return message_to_3(message)
        return {key: value for key, value in message.items() if key not in ("content", "reasoning")}
    except MALFORMED:
        raise ThinkchatError(f"message {number} lacks the form of version {version}") from None


def _adds_up(node: Node, written: Json) -> bool:
    """Whether the spans cover each part, and the texts beside the parts say the same."""
    texts = {"content": node.content, "reasoning": node.reasoning}
    return all(written.get(key, text) == text for key, text in texts.items()) and all(
        sum(span.length for span in part.spans) == len(part.text)
        for part in node.parts
        if isinstance(part, Written)
    )


def _own(data: Json) -> Archive:
    version, messages = data.get("version"), data.get("messages")
    if isinstance(version, int) and version > VERSION:
        raise ThinkchatError("it was exported by a newer thinkchat")
    if isinstance(version, int) and isinstance(messages, list):
        messages = [_upgraded(old, version, number) for number, old in enumerate(messages, 1)]
    archive = records.load(Archive, data | {"messages": messages})
    seen: set[int | None] = {None}
    for message, written in zip(archive.messages, data["messages"], strict=True):
        if message.parent not in seen or message.id in seen:
            raise ThinkchatError(f"message {message.id} is repeated or comes before its parent")
        if not _adds_up(message, written):
            raise ThinkchatError(f"the parts of message {message.id} do not add up to its text")
        if (prompt := archive.prompts.get(str(message.id))) and prompt.text is None:
            base = prompt.difference.base if prompt.difference else None
            if base not in seen or str(base) not in archive.prompts:
                raise ThinkchatError(f"the prompt of message {message.id} lacks its base")
        seen.add(message.id)
    conversation = archive.conversation
    if conversation.leaf not in seen:
        raise ThinkchatError("its current message is missing")
    times = (
        conversation.created,
        conversation.updated,
        *(message.created for message in archive.messages),
    )
    if not all(0 <= moment < LAST_TIME for moment in times):
        raise ThinkchatError("its times are out of range")
    return archive.replace(messages=tuple(map(_detached, archive.messages)))


def _detached(node: Node) -> Node:
    """Another person's file must not point the chat at this machine's."""
    parts = (
        part.replace(origin=None) if isinstance(part, Attachment) else part for part in node.parts
    )
    return without_waiting_calls(node.replace(parts=tuple(parts)))


def without_waiting_calls(node: Node) -> Node:
    """The original may have run them since."""
    return node.replace(reply=node.reply.replace(waiting=0)) if node.reply else node


def _modernised(entry: Any) -> Any:
    """OpenAI's older form has one `function_call` in place of `tool_calls`."""
    if isinstance(entry, dict) and entry.get("function_call") and not entry.get("tool_calls"):
        return entry | {"tool_calls": [{"function": entry["function_call"]}]}
    return entry


def _linked(messages: list[Message]) -> Iterator[Message]:
    """Each result names its call: where the list has no ids, they go in order.

    A result that answers no call could not be given to a model, so it becomes the user's text.
    """
    waiting: list[str] = []
    for number, message in enumerate(messages, 1):
        if message.role != "tool":
            parts = tuple(
                part.replace(id=part.id or f"call_{number}_{at}")
                if isinstance(part, ToolCall)
                else part
                for at, part in enumerate(message.parts)
            )
            message = message.replace(parts=parts)
            waiting = [call.id for call in message.calls]
        for result in message.results:
            if waiting:
                call = waiting.pop(waiting.index(result.call) if result.call in waiting else 0)
                message = Message("tool", (result.replace(call=call),))
            else:
                message = Message.user(f"Tool result:\n\n{result.content}")
        yield message


def _openai(data: Any) -> Archive:
    entries = data.get("messages") if isinstance(data, dict) else data
    if not isinstance(entries, list):
        raise ThinkchatError('it is neither a thinkchat export nor a list of "messages"')
    system, messages = read_messages(list(map(_modernised, entries)))
    messages = list(_linked(messages))
    if not messages:
        raise ThinkchatError("it holds no user or assistant message")
    conversation = Conversation(
        title=one_line(messages[0].content) or "Imported",
        settings=Settings(system=system),
        leaf=len(messages),
    )
    nodes = (
        Node.of(message, parent=index or None).replace(id=index + 1)
        for index, message in enumerate(messages)
    )
    return Archive(FORMAT, VERSION, conversation, tuple(nodes), {})
