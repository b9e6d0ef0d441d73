"""A conversation as Markdown to read, or as JSON that loses nothing."""

import json
from dataclasses import dataclass, replace

from thinkchat import records
from thinkchat.store.conversations import Conversation, Store
from thinkchat.turn import Message, SentPrompt

FORMAT, VERSION = "thinkchat", 1


@dataclass(frozen=True)
class Archive:
    """Messages are numbered from 1, parents first; `prompts` is keyed by those numbers."""

    format: str
    version: int
    conversation: Conversation
    messages: tuple[Message, ...]
    prompts: dict[str, SentPrompt]


def as_json(store: Store, conversation: Conversation) -> str:
    tree = store.tree(conversation.id)
    numbers: dict[int | None, int] = {each.id: number for number, each in enumerate(tree, 1)}
    archive = Archive(
        FORMAT,
        VERSION,
        replace(conversation, leaf=numbers.get(conversation.leaf)),
        tuple(replace(each, id=numbers[each.id], parent=numbers.get(each.parent)) for each in tree),
        {str(numbers[each.id]): sent for each in tree if (sent := store.prompt(each.id))},
    )
    data = records.dump(archive)
    del data["conversation"]["imported"]  # It describes this store, not the conversation.
    return json.dumps(data, ensure_ascii=False) + "\n"


def as_markdown(store: Store, conversation: Conversation) -> str:
    """The current branch."""
    parts = [f"# {conversation.title}"]
    if conversation.settings.system:
        parts += ["## System", conversation.settings.system]
    for message in store.path(conversation.leaf):
        reply = message.reply
        model = f" ({reply.model})" if reply and reply.model else ""
        parts.append("## User" if message.role == "user" else f"## Assistant{model}")
        if message.reasoning:
            lines = ["**Reasoning**", "", *message.reasoning.split("\n")]
            parts.append("\n".join(f"> {line}".rstrip() for line in lines))
        parts.append(message.content)
        if reply and reply.prefill:
            parts.append(f"*Prefill: {reply.preset or reply.prefill.kind}.*")
        if reply and reply.finish != "stop":
            parts.append(f"*Unfinished: {reply.finish}.*")
    return "\n\n".join(filter(None, parts)) + "\n"


EXPORTERS = {"md": as_markdown, "json": as_json}
