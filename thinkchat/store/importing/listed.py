"""The exports that list their turns, with versions: LM Studio, ShareGPT and SillyTavern."""

from thinkchat.core.openai import reasoning_of
from thinkchat.store.importing.foreign import (
    Entry,
    ForeignChat,
    Json,
    LeftOut,
    Omissions,
    content,
    in_line,
    items,
    moment,
    paragraphs,
    position,
    role_name,
    table,
    tables,
    text,
)

_ROLES = {
    "human": "user",
    **dict.fromkeys(("gpt", "chatgpt", "bing", "bard", "model"), "assistant"),
    **dict.fromkeys(("function_call", "observation", "function_response"), "tool"),
}
GATHERED = "sillytavern"  # The key under which a chat's lines are read.


def is_lm_studio(data: Json) -> bool:
    return any("versions" in turn for turn in tables(data.get("messages"))[:1]) or (
        data.get("messages") == [] and "createdAt" in data
    )


def read_lm_studio(data: Json, omissions: Omissions) -> ForeignChat:
    """LM Studio's .conversation.json: a list of turns, each with its versions."""
    entries, current = in_line(
        (
            [_lm_studio_entry(version, omissions) for version in tables(turn.get("versions"))],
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


def _lm_studio_entry(version: Json, omissions: Omissions) -> Entry:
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
            omissions.count(LeftOut.CITATION)
    answer, thought = paragraphs(*answers), paragraphs(*thoughts)
    return Entry(role_name(version.get("role")), answer, thought, created, model)


def _joined(parts: object, omissions: Omissions) -> str:
    """A draft model's tokens are parts of their own, so nothing may come between parts."""
    listed = parts if isinstance(parts, list) else [parts]
    return "".join(
        content(part, omissions) for part in listed if not table(part).get("isStructural")
    )


def is_sharegpt(data: Json) -> bool:
    turns = _turns(data)
    return data.get("conversations") == [] or any(
        "from" in turn or ("role" in turn and "messages" not in data) for turn in turns
    )


def _turns(data: Json) -> list[Json]:
    return tables(data.get("conversations") or data.get("items"))


def read_sharegpt(data: Json, omissions: Omissions) -> ForeignChat:
    """ShareGPT: lists of `from` and `value`, as in data sets for fine-tuning."""
    turns = [[_sharegpt_entry(turn, omissions)] for turn in _turns(data)]
    # A preference data set ends with two replies to the last question.
    ranked = (table(data.get(name)) for name in ("chosen", "rejected"))
    turns.append([_sharegpt_entry(turn, omissions) for turn in ranked if turn])
    entries, current = in_line((versions, 0) for versions in turns)
    for media in ("images", "videos", "audios"):
        omissions.count(LeftOut.ATTACHMENT, len(items(data.get(media))))
    # Data sets number their rows alike, so an id does not identify a conversation.
    title, system = text(data.get("title")), text(data.get("system"))
    return ForeignChat("ShareGPT", None, entries, current, title, system, stepwise=True)


def _sharegpt_entry(turn: Json, omissions: Omissions) -> Entry:
    speaker = role_name(turn.get("from"), turn.get("role"))
    said = content(turn.get("value", turn.get("content")), omissions)
    return Entry(_ROLES.get(speaker, speaker), said, reasoning_of(turn) or "")


def starts_chat(line: Json) -> bool:
    named = "chat_metadata" in line or {"user_name", "character_name"} <= line.keys()
    return named and not line.keys() & {"mes", "messages"}


def is_sillytavern(data: Json) -> bool:
    return bool(tables(data.get(GATHERED)))


def read_sillytavern(data: Json, omissions: Omissions) -> ForeignChat:
    """SillyTavern's chat file: a header, then a line for each message, with its swipes."""
    lines = tables(data[GATHERED])
    header = lines.pop(0) if starts_chat(lines[0]) else {}
    shown = [line for line in lines if not line.get("is_system")]
    for line in lines:
        if line.get("is_system"):
            calls = len(items(table(line.get("extra")).get("tool_invocations")))
            omissions.count(LeftOut.TOOL_STEP if calls else LeftOut.HIDDEN_MESSAGE, calls or 1)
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
    at = position(line.get("swipe_id") or 0, len(swipes))
    chosen = len(swipes) if at is None else at
    swipes[chosen : chosen + 1] = [line]
    extra = table(line.get("extra"))
    files = [*items(extra.get("media")), *items(extra.get("files"))]
    older = [name for name in ("image", "video", "file") if extra.get(name)]
    omissions.count(LeftOut.ATTACHMENT, len(files or older))
    entries = []
    for swipe in swipes:
        said, extra = content(swipe.get("mes"), omissions), table(swipe.get("extra"))
        created = moment(swipe.get("send_date"), omissions)
        thought, model = text(extra.get("reasoning")), text(extra.get("model"))
        entries.append(Entry(role, said and name + said, thought, created, model))
    return entries, chosen
