"""ShareGPT: lists of `from` and `value`, as in data sets for fine-tuning."""

from thinkchat.core.openai import reasoning_of
from thinkchat.store.importing import fields
from thinkchat.store.importing.fields import Json, Omissions, items, table, tables, text
from thinkchat.store.importing.tree import Entry, ForeignChat, in_line

_ROLES = {
    "human": "user",
    **dict.fromkeys(("gpt", "chatgpt", "bing", "bard", "model"), "assistant"),
    **dict.fromkeys(("function_call", "observation", "function_response"), "tool"),
}


def wrote(data: Json) -> bool:
    turns = _turns(data)
    return data.get("conversations") == [] or any(
        "from" in turn or ("role" in turn and "messages" not in data) for turn in turns
    )


def _turns(data: Json) -> list[Json]:
    return tables(data.get("conversations") or data.get("items"))


def read(data: Json, omissions: Omissions) -> ForeignChat:
    turns = [[_entry(turn, omissions)] for turn in _turns(data)]
    # A preference data set ends with two replies to the last question.
    ranked = (table(data.get(name)) for name in ("chosen", "rejected"))
    turns.append([_entry(turn, omissions) for turn in ranked if turn])
    entries, current = in_line((versions, 0) for versions in turns)
    for media in ("images", "videos", "audios"):
        omissions.count("attachment", len(items(data.get(media))))
    # Data sets number their rows alike, so an id does not identify a conversation.
    title, system = text(data.get("title")), text(data.get("system"))
    return ForeignChat("ShareGPT", None, entries, current, title, system, stepwise=True)


def _entry(turn: Json, omissions: Omissions) -> Entry:
    speaker = fields.role_name(turn.get("from"), turn.get("role"))
    said = fields.content(turn.get("value", turn.get("content")), omissions)
    return Entry(_ROLES.get(speaker, speaker), said, reasoning_of(turn) or "")
