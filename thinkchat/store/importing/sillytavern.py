"""SillyTavern's chat file: a header, then a line for each message, with its swipes."""

from collections.abc import Iterable, Iterator
from typing import Any

from thinkchat.store.importing import fields
from thinkchat.store.importing.fields import Json, Omissions, items, moment, table, tables, text
from thinkchat.store.importing.tree import Entry, ForeignChat, in_line

_GATHERED = "sillytavern"


def _is_header(line: Json) -> bool:
    named = "chat_metadata" in line or {"user_name", "character_name"} <= line.keys()
    return named and not line.keys() & {"mes", "messages"}


def starts_chat(line: Json) -> bool:
    """Older group chats have no header."""
    return _is_header(line) or "mes" in line


def chats(lines: Iterable[Any]) -> Iterator[Json]:
    gathered: list[Json] = []
    for line in map(table, lines):
        if gathered and _is_header(line):
            yield {_GATHERED: gathered}
            gathered = []
        gathered.append(line)
    yield {_GATHERED: gathered}


def wrote(data: Json) -> bool:
    return bool(tables(data.get(_GATHERED)))


def read(data: Json, omissions: Omissions) -> ForeignChat:
    lines = tables(data[_GATHERED])
    header = lines.pop(0) if _is_header(lines[0]) else {}
    shown = [line for line in lines if not line.get("is_system")]
    for line in lines:
        if line.get("is_system"):
            calls = len(items(table(line.get("extra")).get("tool_invocations")))
            omissions.count("tool step" if calls else "hidden message", calls or 1)
    speakers = {text(line.get("name")) for line in shown if _role(line) == "assistant"}
    entries, current = in_line(_swipes(line, len(speakers) > 1, omissions) for line in shown)
    first = next((line for line in lines if line.get("is_user")), {})
    # A chat has no id. The time of the user's first message is what does not change.
    identity = first.get("send_date") and (
        first["send_date"],
        first.get("mes"),
        lines[0].get("name"),
    )
    created = moment(header.get("create_date"), omissions)
    return ForeignChat("SillyTavern", identity, entries, current, created=created)


def _role(line: Json) -> str:
    if "mes" not in line:
        return "unknown"
    if table(line.get("extra")).get("type") == "narrator":
        return "user"  # The user wrote it, and it belongs at its place, not in the system prompt.
    return "user" if line.get("is_user") else "assistant"


def _swipes(line: Json, group: bool, omissions: Omissions) -> tuple[list[Entry], int]:
    role, details = _role(line), tables(line.get("swipe_info"))
    name = f"{text(line.get('name'))}: " if group and role == "assistant" else ""
    swipes = [
        (details[index] if index < len(details) else {}) | {"mes": said}
        for index, said in enumerate(items(line.get("swipes")))
    ]
    # The line itself is the chosen swipe, with any edit that was made to it.
    at = fields.position(line.get("swipe_id") or 0, len(swipes))
    chosen = len(swipes) if at is None else at
    swipes[chosen : chosen + 1] = [line]
    extra = table(line.get("extra"))
    files = [*items(extra.get("media")), *items(extra.get("files"))]
    older = [name for name in ("image", "video", "file") if extra.get(name)]
    omissions.count("attachment", len(files or older))
    entries = []
    for swipe in swipes:
        said, extra = fields.content(swipe.get("mes"), omissions), table(swipe.get("extra"))
        created = moment(swipe.get("send_date"), omissions)
        thought, model = text(extra.get("reasoning")), text(extra.get("model"))
        entries.append(Entry(role, said and name + said, thought, created, model))
    return entries, chosen
