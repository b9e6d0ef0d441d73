"""Another client's JSON, in which any field can be missing, as a tree of turns and replies."""

import contextlib
import hashlib
import json
import re
import time
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from datetime import datetime
from enum import Enum
from typing import Any

from thinkchat.core.messages import Message
from thinkchat.core.node import Node
from thinkchat.core.openai import SYSTEM_ROLES, read_messages
from thinkchat.core.reply import Reply
from thinkchat.core.settings import Settings
from thinkchat.store.conversations import Conversation
from thinkchat.store.export import FORMAT, VERSION, Archive
from thinkchat.support.records import Record
from thinkchat.support.text import one_line

_MOST_NAMED = 10
Json = dict[str, Any]
LAST_TIME = 2**35  # Later times cannot be shown as dates.
# SillyTavern's: "June 19, 2023 2:20pm" and "2024-7-12@01h31m37s", here without their spaces.
_DATE_FORMATS = "%B%d,%Y%I:%M%p", "%Y-%m-%d@%Hh%Mm%Ss", "%Y-%m-%d@%Hh%Mm%Ss%fms"
LINK = "link"  # The role of an entry that only holds the tree together.
# Without a turn in the place of a lone image, the replies on both sides would run together.
NO_TEXT = "[This message had no text.]"


class LeftOut(Enum):
    """What an import does not bring along, in the words for one and for several."""

    ATTACHMENT = "image or attached file", "images or attached files"
    CITATION = "citation", "citations"
    DATE = "date that could not be read", "dates that could not be read"
    EMPTY_CONVERSATION = "conversation with no text", "conversations with no text"
    EMPTY_REPLY = "reply with no text", "replies with no text"
    HIDDEN_MESSAGE = "hidden message", "hidden messages"
    OTHER_FILE = "other file of the zip", "other files of the zip"
    REPEAT = "repeat of an earlier conversation", "repeats of earlier conversations"
    SYSTEM_PROMPT = "system prompt of another branch", "system prompts of other branches"
    TOOL_STEP = "tool call or result", "tool calls or results"
    UNKNOWN_PART = "message or part of an unknown kind", "messages or parts of an unknown kind"


class Omissions:
    def __init__(self) -> None:
        self._counts: Counter[LeftOut] = Counter()
        self._named: list[str] = []
        self._unnamed = 0

    def count(self, kind: LeftOut, number: int = 1) -> None:
        self._counts[kind] += number

    def unreadable(self, conversation: str, reason: str) -> None:
        if len(self._named) < _MOST_NAMED:
            self._named.append(f"Left out {conversation}: {reason}.")
        else:
            self._unnamed += 1

    def sentences(self) -> list[str]:
        more = [f"Left out {self._unnamed} more that could not be read."] if self._unnamed else []
        counted = [
            f"Left out {number} {kind.value[number != 1]}."
            for kind in LeftOut
            if (number := self._counts[kind])
        ]
        return [*self._named, *more, *counted]


def table(value: Any) -> Json:
    return value if isinstance(value, dict) else {}


def items(value: Any) -> list[Any]:
    return value if isinstance(value, list) else []


def tables(value: Any) -> list[Json]:
    return [table(item) for item in items(value)]


def text(*values: Any) -> str:
    """The first that is text and not empty."""
    return next((value for value in values if value and isinstance(value, str)), "")


def key(value: Any) -> str | None:
    return None if value is None else str(value)


def position(value: Any, count: int) -> int | None:
    """An index into so many items, given as a number or as its digits."""
    return next((at for at in range(count) if value in (at, str(at))), None)


def role_name(*values: Any) -> str:
    return text(*values).strip().lower()


def paragraphs(*texts: str) -> str:
    return "\n\n".join(piece for piece in texts if piece.strip())


def content(value: Any, omissions: Omissions) -> str:
    """A message's text, given as a string or as a list of parts."""
    texts = []
    for part in value if isinstance(value, list) else [value]:
        said = part.get("text") if isinstance(part, dict) else part
        kind = text(table(part).get("type"), table(part).get("content_type")).lower()
        if isinstance(said, str):
            texts.append(said)
        elif kind.startswith("tool"):
            omissions.count(LeftOut.TOOL_STEP)
        elif re.search("image|audio|video|file", kind):
            omissions.count(LeftOut.ATTACHMENT)
        elif part is not None:
            omissions.count(LeftOut.UNKNOWN_PART)
    return "\n".join(filter(None, texts))


def moment(value: Any, omissions: Omissions) -> float | None:
    """Seconds since 1970. A date with no zone is in local time, as its client wrote it."""
    if not value:
        return None
    seconds = _parsed(value) if isinstance(value, str) else value
    if isinstance(seconds, int | float):
        for unit in (1, 10**3, 10**6, 10**9):
            if 0 < seconds < LAST_TIME * unit:
                return seconds / unit
    omissions.count(LeftOut.DATE)
    return None


def _parsed(date: str) -> float | None:
    with contextlib.suppress(ValueError):
        return float(date)
    with contextlib.suppress(ValueError, OverflowError, OSError):
        return datetime.fromisoformat(date).timestamp()
    for pattern in _DATE_FORMATS:
        with contextlib.suppress(ValueError, OverflowError, OSError):
            return datetime.strptime("".join(date.split()), pattern).timestamp()
    return None


class UnreadableChat(Exception):
    """One conversation cannot be read, which does not stop the others."""


class Entry(Record, frozen=True):
    role: str
    text: str = ""
    reasoning: str = ""
    created: float | None = None
    model: str = ""
    key: str = ""
    parent: str | None = None


class ForeignChat(Record, frozen=True):
    """Another client's conversation, known by its `identity`, or else by all of its text.

    `stepwise`: the client stores one reply as several entries, such as a thought and an answer.
    """

    client: str
    identity: object
    entries: Sequence[Entry]
    current: str | None = None
    title: str = ""
    system: str = ""
    created: float | None = None
    updated: float | None = None
    pinned: bool = False
    stepwise: bool = False


class Arrival(Record, frozen=True):
    """A conversation to store, which a second import knows by its `origin`.

    If it `grows`, that outlasts new messages, which then join the stored conversation.
    """

    archive: Archive
    origin: str
    grows: bool


def fingerprint(*values: object) -> str:
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()[:32]


def in_line(turns: Iterable[tuple[Sequence[Entry], Any]]) -> tuple[list[Entry], str | None]:
    """Entries and the last one's key, from each turn's versions and the index of the chosen one."""
    entries, last = [], None
    for turn, (versions, chosen) in enumerate(turns):
        placed = [
            version.replace(key=f"{turn}.{index}", parent=last)
            for index, version in enumerate(versions)
        ]
        entries += placed
        if placed:
            at = position(chosen, len(placed))
            last = placed[-1 if at is None else at].key
    return entries, last


def assemble(chat: ForeignChat, omissions: Omissions) -> Arrival | None:
    """None if nothing is said in it."""
    dates = [entry.created for entry in chat.entries if entry.created]
    created = chat.created or min(dates, default=chat.updated or time.time())
    tree = _Tree(chat, created, omissions)
    if not tree.nodes:
        return None
    system = paragraphs(chat.system, *tree.system_prompts())
    first = next((node for node in tree.nodes if node.role == "user"), tree.nodes[0])
    conversation = Conversation(
        title=" ".join(chat.title.split()) or one_line(first.content) or "Imported",
        settings=Settings(system=system),
        created=created,
        updated=max(created, chat.updated or 0, *dates),
        leaf=tree.leaf or tree.nodes[-1].id,
        pinned=chat.pinned,
    )
    identity = chat.identity or [(node.parent, node.content, node.reasoning) for node in tree.nodes]
    archive = Archive(FORMAT, VERSION, conversation, tuple(tree.nodes), {})
    return Arrival(archive, fingerprint(chat.client, identity, system), grows=True)


class _Tree:
    def __init__(self, chat: ForeignChat, created: float, omissions: Omissions) -> None:
        self.nodes: list[Node] = []
        self.leaf: int | None = None
        self._chat, self._created, self._omissions = chat, created, omissions
        self._entries = {entry.key: entry for entry in chat.entries}
        self._numbers: dict[str, int] = {}
        self._current = chat.current
        if len(self._entries) < len(chat.entries):
            raise UnreadableChat("two of its messages have the same id")
        self._walk()

    def _walk(self) -> None:
        children: dict[str | None, list[Entry]] = defaultdict(list)
        for entry in self._chat.entries:
            children[entry.parent if entry.parent in self._entries else None].append(entry)
        # Each with the node that it goes under, and the part of a reply that is not yet a node.
        waiting: list[tuple[Entry, int | None, Entry | None]] = [
            (child, None, None) for child in reversed(children[None])
        ]
        reached = 0
        while waiting:
            entry, above, reply = waiting.pop()
            reached += 1
            if self._is_said(entry):
                if reply and entry.role == "assistant" and self._chat.stepwise:
                    reply = _joined(reply, entry)
                else:
                    above = self._add(reply, above) if reply else above
                    reply = entry if entry.role == "assistant" else None
                    above = above if reply else self._add(entry, above)
            is_current = entry.key == self._chat.current
            if is_current or not children[entry.key]:
                end = self._add(reply, above) if reply else above
                self.leaf = end if is_current else self.leaf
            if self._chat.current not in self._entries:
                self._current = entry.key
            waiting += [(child, above, reply) for child in reversed(children[entry.key])]
        if reached < len(self._entries):
            raise UnreadableChat("its messages follow each other in a circle")

    def _is_said(self, entry: Entry) -> bool:
        if entry.role == "user":
            return True
        if entry.role == "assistant":
            if entry.text.strip() or entry.reasoning.strip():
                return True
            self._omissions.count(LeftOut.EMPTY_REPLY)
        elif entry.role in ("tool", "function"):
            self._omissions.count(LeftOut.TOOL_STEP)
        elif entry.role not in (LINK, *SYSTEM_ROLES):
            self._omissions.count(LeftOut.UNKNOWN_PART)
        return False

    def _add(self, entry: Entry, parent: int | None) -> int:
        if entry.key not in self._numbers:
            if entry.role == "user":
                node = Node.of(Message.user(entry.text or NO_TEXT), parent=parent)
            else:
                said = {"role": "assistant", "content": entry.text, "reasoning": entry.reasoning}
                message = read_messages([said])[1][0]
                reply = Reply("stop", closed=bool(message.content), model=entry.model)
                node = Node.of(message, reply if entry.model else None, parent)
            created = entry.created or (self.nodes[parent - 1].created if parent else self._created)
            self.nodes.append(node.replace(id=len(self.nodes) + 1, created=created))
            self._numbers[entry.key] = len(self.nodes)
        return self._numbers[entry.key]

    def system_prompts(self) -> list[str]:
        """Those of the current branch: a conversation here has one for all its branches."""
        line, at = [], self._current
        while at is not None and (entry := self._entries.get(at)):
            line.append(entry)
            at = entry.parent
        kept = dict.fromkeys(entry.text for entry in reversed(line) if entry.role in SYSTEM_ROLES)
        every = {entry.text for entry in self._chat.entries if entry.role in SYSTEM_ROLES}
        self._omissions.count(LeftOut.SYSTEM_PROMPT, len(every - {*kept, ""}))
        return [prompt for prompt in kept if prompt != self._chat.system]


def _joined(reply: Entry, step: Entry) -> Entry:
    return step.replace(
        text=paragraphs(reply.text, step.text),
        reasoning=paragraphs(reply.reasoning, step.reasoning),
        created=reply.created or step.created,
        model=step.model or reply.model,
    )
