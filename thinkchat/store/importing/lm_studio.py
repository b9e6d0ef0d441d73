"""LM Studio's .conversation.json: a list of turns, each with its versions."""

from thinkchat.store.importing import fields
from thinkchat.store.importing.fields import Json, Omissions, moment, table, tables, text
from thinkchat.store.importing.tree import Entry, ForeignChat, in_line


def wrote(data: Json) -> bool:
    return any("versions" in turn for turn in tables(data.get("messages"))[:1]) or (
        data.get("messages") == [] and "createdAt" in data
    )


def read(data: Json, omissions: Omissions) -> ForeignChat:
    entries, current = in_line(
        (
            [_entry(version, omissions) for version in tables(turn.get("versions"))],
            turn.get("currentlySelected"),
        )
        for turn in tables(data["messages"])
    )
    settings = tables(table(data.get("perChatPredictionConfig")).get("fields"))
    prompts = (
        setting.get("value")
        for setting in settings
        if setting.get("key") == "llm.prediction.systemPrompt"
    )
    times = "updatedAt", "userLastMessagedAt", "assistantLastMessagedAt"
    return ForeignChat(
        "LM Studio",
        data.get("id") or data.get("createdAt"),
        entries,
        current,
        title=text(data.get("name"), data.get("title")),
        system=text(*prompts, data.get("systemPrompt")),
        created=moment(data.get("createdAt"), omissions),
        updated=max(moment(data.get(name), omissions) or 0 for name in times),
        pinned=bool(data.get("pinned")),
    )


def _entry(version: Json, omissions: Omissions) -> Entry:
    answers: list[str] = []
    thoughts: list[str] = []
    created = None
    model = text(table(version.get("senderInfo")).get("senderName"))
    for step in tables(version.get("steps")) or [version]:
        # A step's identifier is the time in milliseconds, a dash and a random number.
        stamp = text(step.get("stepIdentifier")).partition("-")[0]
        if not created and len(stamp) == 13 and stamp.isdecimal():
            created = moment(stamp, omissions)
        if step is version or step.get("type") == "contentBlock":
            said = _joined(step.get("content"), omissions)
            thinking = table(step.get("style")).get("type") == "thinking"
            (thoughts if thinking else answers).append(said)
            model = text(table(step.get("genInfo")).get("identifier"), model)
        elif step.get("type") == "citationBlock":
            omissions.count("citation")
    answer, thought = fields.paragraphs(*answers), fields.paragraphs(*thoughts)
    return Entry(fields.role_name(version.get("role")), answer, thought, created, model)


def _joined(parts: object, omissions: Omissions) -> str:
    """A draft model's tokens are parts of their own, so nothing may come between parts."""
    listed = parts if isinstance(parts, list) else [parts]
    return "".join(
        fields.content(part, omissions) for part in listed if not table(part).get("isStructural")
    )
