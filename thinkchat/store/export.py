"""A conversation as Markdown to read, or as JSON that loses nothing."""

import json
import re
from collections.abc import Iterator

from thinkchat import records
from thinkchat.node import Node
from thinkchat.reply import SentPrompt
from thinkchat.store.conversations import Conversation, Store
from thinkchat.store.deleting import PROMPT_CHANGED
from thinkchat.store.prompts import Difference

FORMAT, VERSION = "thinkchat", 3
WHOLE_PROMPTS = 4_000_000  # Characters. Beyond them an export would grow with the turns squared.
# The blocks that a blank line does not end, in CommonMark.
_HTML_ENDS = {"<!--": "-->", "<?": "?>", "<![cdata[": "]]>", "<!": ">"} | {
    f"<{tag}": f"</{tag}>" for tag in ("script", "pre", "style", "textarea")
}


class ExportedPrompt(records.Record, frozen=True):
    """A SentPrompt whose `text` may be null, and `difference` then gives it."""

    text: str | None
    prefill_start: int
    cached_end: int | None = None
    exact: bool = True
    generated: str = ""
    difference: Difference | None = None

    def with_text(self, text: str) -> SentPrompt:
        return SentPrompt(text, self.prefill_start, self.cached_end, self.exact, self.generated)


class Archive(records.Record, frozen=True):
    """Messages are numbered from 1, parents first; `prompts` is keyed by those numbers."""

    format: str
    version: int
    conversation: Conversation
    messages: tuple[Node, ...]
    prompts: dict[str, ExportedPrompt]


def as_json(store: Store, conversation: Conversation, whole_prompts: bool = False) -> str:
    with store.database.steady():
        tree = store.tree(conversation.id)
        numbers: dict[int | None, int] = {each.id: number for number, each in enumerate(tree, 1)}
        prompts = dict(_prompts(store, numbers, whole_prompts))
    archive = Archive(
        FORMAT,
        VERSION,
        conversation.replace(leaf=numbers.get(conversation.leaf)),
        tuple(each.replace(id=numbers[each.id], parent=numbers.get(each.parent)) for each in tree),
        prompts,
    )
    data = records.dump(archive)
    del data["conversation"]["imported"]  # It describes this store, not the conversation.
    return json.dumps(data, ensure_ascii=False) + "\n"


def _prompts(
    store: Store, numbers: dict[int | None, int], all_whole: bool
) -> Iterator[tuple[str, ExportedPrompt]]:
    size = 0
    for message, number in numbers.items():
        if not (message and (stored := store.prompts.stored(message))):
            continue
        exported, difference = ExportedPrompt(**records.dump(stored[0])), stored[1]
        size += difference.kept + len(difference.rest)
        if all_whole or size <= WHOLE_PROMPTS or not difference.base:
            yield str(number), exported.replace(text=store.prompts.text(message))
        else:
            difference = difference.replace(base=numbers[difference.base])
            yield str(number), exported.replace(text=None, difference=difference)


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


def as_markdown(store: Store, conversation: Conversation) -> str:
    """The current branch."""
    parts = [f"# {conversation.title or 'Untitled'}"]
    if conversation.settings.system:
        parts += ["## System", _closed(conversation.settings.system)]
    for message in store.path(conversation.leaf):
        reply = message.reply
        model = f" ({reply.model})" if reply and reply.model else ""
        parts.append("## User" if message.role == "user" else f"## Assistant{model}")
        if message.reasoning:
            lines = ["**Reasoning**", "", *re.split(r"\r\n?|\n", message.reasoning)]
            parts.append("\n".join(f"> {line}".rstrip() for line in lines))
        parts.append(_closed(message.content))
        if reply and reply.prefill:
            parts.append(f"*Prefill: {reply.preset or reply.prefill.kind}.*")
        if reply and PROMPT_CHANGED in reply.notices:
            parts.append(f"*{PROMPT_CHANGED}*")
        if reply and reply.finish != "stop":
            parts.append(f"*Unfinished: {reply.finish}.*")
    return "\n\n".join(filter(None, parts)) + "\n"


EXPORTERS = {"md": as_markdown, "json": as_json}
