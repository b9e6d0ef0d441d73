"""A conversation as Markdown to read, or as JSON that loses nothing."""

import json
import re
from typing import Any

from thinkchat.core.messages import Attached, Image, Part, Reasoning, Text, ToolCall
from thinkchat.core.node import Node
from thinkchat.core.reply import SentPrompt
from thinkchat.store.conversations import Conversation, Store
from thinkchat.store.deleting import PROMPT_CHANGED
from thinkchat.store.prompts import Difference
from thinkchat.support import records
from thinkchat.support.text import fenced

FORMAT, VERSION = "thinkchat", 3
# The blocks that a blank line does not end, in CommonMark.
_HTML_ENDS = {"<!--": "-->", "<?": "?>", "<![cdata[": "]]>", "<!": ">"} | {
    f"<{tag}": f"</{tag}>" for tag in ("script", "pre", "style", "textarea")
}


class ExportedPrompt(records.Record, frozen=True):
    """A SentPrompt whose `text` is null if it builds on an earlier one: `difference` gives it."""

    text: str | None
    prefill_start: int
    cached_end: int | None = None
    exact: bool = True
    generated: str = ""
    difference: Difference | None = None

    def with_text(self, text: str) -> SentPrompt:
        return SentPrompt(text, self.prefill_start, self.cached_end, self.exact, self.generated)


class Archive(records.Record, frozen=True):
    """A JSON export. Messages are numbered from 1, parents first, and `prompts` by those."""

    format: str
    version: int
    conversation: Conversation
    messages: tuple[Node, ...]
    prompts: dict[str, ExportedPrompt]


def message_json(node: Node) -> dict[str, Any]:
    """With `content` and `reasoning`, for readers that do not walk the parts."""
    return {"content": node.content, "reasoning": node.reasoning, **records.dump(node)}


def as_json(store: Store, conversation: Conversation) -> str:
    with store.database.steady():
        tree = store.tree(conversation.id)
        numbers: dict[int | None, int] = {node.id: number for number, node in enumerate(tree, 1)}
        stored = {numbers[node.id]: store.prompts.stored(node.id) for node in tree}
    prompts = {str(number): _exported(*kept, numbers) for number, kept in stored.items() if kept}
    conversation = conversation.replace(leaf=numbers.get(conversation.leaf))
    data = records.dump(Archive(FORMAT, VERSION, conversation, (), prompts))
    data["messages"] = [
        message_json(node.replace(id=numbers[node.id], parent=numbers.get(node.parent)))
        for node in tree
    ]
    del data["conversation"]["imported"]  # It describes this store, not the conversation.
    return json.dumps(data, ensure_ascii=False) + "\n"


def _exported(
    prompt: SentPrompt, difference: Difference, numbers: dict[int | None, int]
) -> ExportedPrompt:
    exported = ExportedPrompt(**records.dump(prompt))
    if not difference.base:
        return exported.replace(text=difference.rest)
    return exported.replace(text=None, difference=difference.replace(base=numbers[difference.base]))


def _closed(text: str) -> str:
    """The text, with an end for a fence or an HTML block that would take in all that follows."""
    from markdown_it import MarkdownIt

    last = MarkdownIt().disable("inline").parse(f"{text}\n\n# Next")[-1]
    if last.type == "html_block":
        opening = last.content.lstrip().lower()
        end = next(end for start, end in _HTML_ENDS.items() if opening.startswith(start))
    elif last.type == "fence":
        end = last.markup
    else:
        return text
    return text.removesuffix("\n") + f"\n{end}"


def _plain(name: str) -> str:
    return re.sub(r"[^\w.:/-]", " ", name)


def _part_as_markdown(part: Part, names: dict[str, str]) -> str:
    """`names` has the function of each call so far, by its id."""
    if isinstance(part, Text):
        return _closed(part.text.lstrip("\n") if isinstance(part, Attached) else part.text)
    if isinstance(part, Image):
        return f"![{_plain(part.name)}]({part.url})"
    if isinstance(part, Reasoning):
        lines = ["**Reasoning**", "", *re.split(r"\r\n?|\n", part.text)]
        return "\n".join(f"> {line}".rstrip() for line in lines)
    if isinstance(part, ToolCall):
        return f"**Call**\n\n{fenced(f'{part.name} {part.arguments}')}"
    name = _plain(names.get(part.call, "an unknown call"))
    return f"**Result of `{name}`**\n\n{fenced(part.content)}"


def as_markdown(store: Store, conversation: Conversation) -> str:
    """The current branch."""
    parts = [f"# {conversation.title or 'Untitled'}"]
    if conversation.settings.system:
        parts += ["## System", _closed(conversation.settings.system)]
    names: dict[str, str] = {}
    for message in store.path(conversation.leaf):
        reply = message.reply
        model = f" ({reply.model})" if reply and reply.model else ""
        names |= {call.id: call.name for call in message.calls}
        parts.append(f"## {message.role.title()}{model}")
        parts += [_part_as_markdown(part, names) for part in message.parts]
        if reply and reply.prefill:
            parts.append(f"*Prefill: {reply.preset.name or reply.prefill.kind}.*")
        if reply and PROMPT_CHANGED in reply.notices:
            parts.append(f"*{PROMPT_CHANGED}*")
        if reply and reply.finish != "stop":
            parts.append(f"*Unfinished: {reply.finish}.*")
        elif message.unanswered:
            parts.append("*No answer.*")
    return "\n\n".join(filter(None, parts)) + "\n"


EXPORTERS = {"md": as_markdown, "json": as_json}
