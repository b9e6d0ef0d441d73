"""Conversations, each a tree of messages with one current leaf, and their unsent drafts."""

import contextlib
import json
import secrets
import time
from collections.abc import Sequence
from functools import reduce
from pathlib import Path
from typing import Any, TypeVar

import msgspec
from msgspec import field

from thinkchat.core.config import folder
from thinkchat.core.messages import Attached, Attachment, Message, Part
from thinkchat.core.node import Node
from thinkchat.core.prefill import Prefill, Preset
from thinkchat.core.reply import Reply
from thinkchat.core.settings import Settings
from thinkchat.store.database import Database, Presence
from thinkchat.store.prompts import Prompts
from thinkchat.support import records
from thinkchat.support.errors import ThinkchatError
from thinkchat.support.records import Record
from thinkchat.support.text import well_formed

T = TypeVar("T")
_CONVERSATION = "id, title, settings, created, updated, leaf, pinned, imported"
_MESSAGE = "role, parts, {reply}, id, parent, created"
_NEW_IN_A_TURN = 2  # A reply, and the next question.
_PARTS = msgspec.json.Decoder(tuple[Part, ...])


class Typed(Record, frozen=True):
    """A message in the editor.

    `pasted` is the offset of each @ that was pasted, and so attaches nothing. `detached` names
    the files that the user has removed from its attachments. `held` is the start and the end of
    each paste that is shown as a placeholder. `outputs` are those of the user's commands.
    """

    text: str = ""
    pasted: tuple[int, ...] = ()
    detached: tuple[str, ...] = ()
    held: tuple[tuple[int, int], ...] = ()
    outputs: tuple[Attached, ...] = ()

    def followed_by(self, other: "Typed") -> "Typed":
        text = f"{self.text}\n\n" if self.text and other.text else self.text
        pasted = (*self.pasted, *(len(text) + offset for offset in other.pasted))
        held = (*self.held, *((len(text) + start, len(text) + end) for start, end in other.held))
        outputs = tuple(dict.fromkeys(self.outputs + other.outputs))
        return Typed(text + other.text, pasted, self.detached + other.detached, held, outputs)


class Outgoing(Record, frozen=True):
    """A message that is ready to be sent. `typed` is how the editor held it."""

    typed: Typed
    text: str
    preset: Preset
    attachments: tuple[Attachment, ...] = ()

    @property
    def message(self) -> Message:
        return Message.user(well_formed(self.text), *self.attachments)


class Draft(Record, frozen=True):
    """What is in the editors, and the messages that wait for a reply to end."""

    typed: Typed = Typed()
    prefill: Prefill = Prefill()
    preset: str | None = None
    sticky: bool = False
    queue: tuple[Outgoing, ...] = ()
    budget: int | None = None  # For every reply whose preset sets none.
    fields: tuple[tuple[str, str], ...] = ()  # The values of the preset's {{fields}}.
    line: str = ""  # For a thought, which it has not joined yet.

    def joined_with(self, later: "Draft") -> "Draft":
        """All that was written in two windows, under the later one's choices."""
        same = (later.typed.text, later.typed.outputs) == (self.typed.text, self.typed.outputs)
        old, new = self.prefill, later.prefill
        reasoning, answer = (
            "\n\n".join(dict.fromkeys(filter(None, texts)))
            for texts in ((old.reasoning, new.reasoning), (old.answer, new.answer))
        )
        return later.replace(
            typed=later.typed if same else self.typed.followed_by(later.typed),
            prefill=Prefill(reasoning, old.closed or new.closed, answer),
            preset=later.preset or self.preset,
            queue=self.queue + later.queue,
            line="\n".join(dict.fromkeys(filter(None, (self.line, later.line)))),
        )


class Conversation(Record, frozen=True):
    """A conversation without its messages. If `imported`, this user did not choose its server."""

    id: str = field(default_factory=lambda: secrets.token_hex(6))
    title: str = ""
    settings: Settings = field(default_factory=Settings)
    created: float = field(default_factory=time.time)
    updated: float = field(default_factory=time.time)
    leaf: int | None = None
    pinned: bool = False
    imported: bool = False


def store_path() -> Path:
    return folder("data") / "conversations.db"


def _pack(value: object) -> str:
    return json.dumps(records.dump(value), separators=(",", ":"))


def _unpack(kind: type[T], text: str) -> T:
    # Python's parser, since only it takes the stray surrogates that a file's name can hold.
    return records.load(kind, json.loads(text))


def _conversation(row: Sequence[Any]) -> Conversation:
    settings = _unpack(Settings, row[2])
    return Conversation(row[0], row[1], settings, row[3], row[4], row[5], *map(bool, row[6:]))


def _message(row: Sequence[Any]) -> Node:
    reply = _unpack(Reply, row[2]) if row[2] else None
    return Node(row[0], _PARTS.decode(row[1] or ""), reply, *row[3:])


class Store:
    """One that is not `lasting` is held in memory, and touches no file."""

    def __init__(self, path: Path | None = None, lasting: bool = True) -> None:
        self.lasting = lasting
        self.database = Database(path or store_path(), lasting)
        self.prompts = Prompts(self.database)
        self._presence = Presence(self.database.path.parent / "running")
        self._history: dict[int, Node] = {}
        self._history_at: object = None

    def close(self) -> None:
        self._presence.close()
        self.database.close()

    def create(self, new: Conversation) -> None:
        self.database.write(
            f"INSERT INTO conversations ({_CONVERSATION}) VALUES (?, ?, ?, ?, ?, ?, ?, ?)",
            *(new.id, new.title, _pack(new.settings), new.created, new.updated),
            *(new.leaf, new.pinned, new.imported),
        )

    def copy_branch(self, prefix: str | None) -> Conversation:
        """Add the current branch of a conversation in the user's own store, under a new id."""
        with contextlib.closing(Store()) as source:
            nodes = source.path((original := source.find(prefix)).leaf)
        self.create(copy := original.replace(id=Conversation().id, leaf=None))
        leaf = None
        for node in nodes:
            leaf = self.add(copy.id, node.replace(parent=leaf)).id
        self.change(copy.id, leaf=leaf)
        return copy.replace(leaf=leaf)

    def change(self, conversation: str, **values: object) -> None:
        """Set only these columns, so that another window's changes to the rest survive."""
        if "settings" in values:
            values["settings"] = _pack(values["settings"])
        columns = ", ".join(f"{name} = ?" for name in values)
        self.database.write(
            f"UPDATE conversations SET {columns} WHERE id = ?", *values.values(), conversation
        )

    def _conversations(self, clause: str, *values: object) -> list[Conversation]:
        query = f"SELECT {_CONVERSATION} FROM conversations WHERE deleted IS NULL {clause}"
        with self.database.reading() as connection:
            return [_conversation(row) for row in connection.execute(query, values)]

    def conversations(self, limit: int = -1) -> list[Conversation]:
        return self._conversations("ORDER BY pinned DESC, updated DESC LIMIT ?", limit)

    def conversation(self, key: str) -> Conversation | None:
        return next(iter(self._conversations("AND id = ?", key)), None)

    def find(self, prefix: str | None = None) -> Conversation:
        """By the start of its id; with none, the latest."""
        if prefix is None:
            found = self._conversations("ORDER BY updated DESC LIMIT 1")
        else:
            prefix = well_formed(prefix)
            found = self._conversations("AND id = ?", prefix) or self._conversations(
                "AND substr(id, 1, ?) = ? LIMIT 2", len(prefix), prefix
            )
        if len(found) == 1:
            return found[0]
        if prefix is None:
            raise ThinkchatError("There are no conversations yet.")
        raise ThinkchatError(
            f"{'Several conversations have' if found else 'No conversation has'} an id that "
            f"starts with {prefix}. `thinkchat history` lists them."
        )

    def exists(self, conversation: str) -> bool:
        """True also while a deleted one can be brought back."""
        return bool(self.database.rows("SELECT 1 FROM conversations WHERE id = ?", conversation))

    def ids(self) -> list[str]:
        return self.database.column("SELECT id FROM conversations WHERE deleted IS NULL")

    def hide(self, conversation: str) -> None:
        """Delete a conversation, so that it can be brought back while this process lives."""
        self.change(conversation, deleted=time.time(), deleter=self._mark())

    def purge(self, own: bool) -> None:
        """Drop the hidden conversations of processes that have ended; with `own`, ours too."""
        hidden = "SELECT id, deleter FROM conversations WHERE deleted IS NOT NULL"
        for conversation, mark in self.database.rows(hidden):
            if self._presence.is_other(mark) or (mark == self._presence.mark and not own):
                continue
            with self.database.writing() as connection:
                doomed = "DELETE FROM conversations WHERE id = ? AND deleted AND deleter IS ?"
                if connection.execute(doomed, (conversation, mark)).rowcount:
                    # What another window is typing there goes to its next new conversation.
                    self._take_drafts(conversation)
                    self.note_residue()

    def note_residue(self) -> None:
        """Note that the files hold deleted text, for `erase_deleted` in whichever process."""
        self.database.write("INSERT INTO residue DEFAULT VALUES")

    def add(self, conversation: str, node: Node, live: bool = False) -> Node:
        """Store a message. If it is `live`, this process is going to write it."""
        node = node.replace(created=node.created or time.time())
        cursor = self.database.write(
            "INSERT INTO messages (conversation, parent, role, created, content, reasoning, "
            "reply, parts, writer) VALUES (?, ?, ?, ?, ?, ?, ?, ?, ?)",
            *(conversation, node.parent, node.role, node.created, *self._changing(node, live)),
        )
        return node.replace(id=cursor.lastrowid or 0)

    def update(self, node: Node, live: bool = False) -> None:
        with self.database.writing() as connection:
            if node.id in self._history:
                self._history = {}
            connection.execute(
                "UPDATE messages SET content = ?, reasoning = ?, reply = ?, parts = ?, writer = ? "
                "WHERE id = ?",
                (*self._changing(node, live), node.id),
            )

    def _changing(self, node: Node, live: bool) -> tuple[str | None, ...]:
        reply = _pack(node.reply) if node.reply else None
        parts = msgspec.json.encode(node.parts).decode()
        return node.visible, node.reasoning, reply, parts, self._mark() if live else None

    def _mark(self) -> str:
        with self.database.reading():
            if self.lasting:
                self._presence.announce()
            return self._presence.mark

    def written_elsewhere(self, message: int | None) -> bool:
        """Whether another window or command is writing this reply at the moment."""
        query = "SELECT writer FROM messages WHERE id = ?"
        return any(map(self._presence.is_other, self.database.column(query, message)))

    def any_written_elsewhere(self, conversation: str) -> bool:
        query = "SELECT DISTINCT writer FROM messages WHERE conversation = ?"
        return any(map(self._presence.is_other, self.database.column(query, conversation)))

    def path(self, leaf: int | None, limit: int = -1, replies: bool = True) -> list[Node]:
        """The last `limit` messages down to `leaf`. Leaving out `replies` is much quicker."""
        columns = _MESSAGE.format(reply="reply" if replies else "NULL")
        with self.database.reading():
            return list(map(_message, self._line(columns, leaf, limit)))

    def path_ids(self, leaf: int | None) -> list[int]:
        return [row[0] for row in self._line("id", leaf)]

    def _line(self, columns: str, leaf: int | None, limit: int = -1) -> list[Any]:
        query = f"""
            WITH RECURSIVE line(step) AS (
                SELECT ? UNION ALL SELECT parent FROM messages JOIN line ON id = step LIMIT ?
            )
            SELECT {columns} FROM line JOIN messages ON id = step ORDER BY id"""
        return self.database.rows(query, leaf, limit)

    def history(self, leaf: int | None, replies: bool) -> list[Node]:
        """A whole branch, for a prompt. Where it extends the last one, only its end is read."""
        with self.database.steady():
            if self._history_at != (now := (self.database.epoch(), replies)):
                self._history, self._history_at = {}, now
            nodes = self.path(leaf, _NEW_IN_A_TURN, replies)
            if nodes and (above := nodes[0].parent):
                known = [node for node in self._history.values() if node.id <= above]
                nodes[:0] = known if above in self._history else self.path(above, replies=replies)
            self._history = {node.id: node for node in nodes}
        return nodes

    def message(self, message: int) -> Node:
        if found := self.path(message, 1):
            return found[0]
        raise ThinkchatError("This message was deleted in another window.")

    def tree(self, conversation: str) -> list[Node]:
        """Every branch, parents before their children."""
        query = f"SELECT {_MESSAGE.format(reply='reply')} FROM messages WHERE conversation = ?"
        with self.database.reading() as connection:
            rows = connection.execute(f"{query} ORDER BY id", (conversation,))
            return [_message(row) for row in rows]

    def attached_files(self, conversation: str, leaf: int | None) -> list[Attachment]:
        """Those on a branch that came from files, oldest first."""
        query = """SELECT id FROM messages
            WHERE conversation = ? AND role = 'user' AND instr(parts, '"origin":{') ORDER BY id"""
        holders = self.database.column(query, conversation)
        branch = set(self.path_ids(leaf) if holders else ())
        nodes = (self.message(holder) for holder in holders if holder in branch)
        return [part for node in nodes for part in node.attachments if part.origin]

    def children(self, conversation: str, parent: int | None) -> list[int]:
        query = "SELECT id FROM messages WHERE conversation = ? AND parent IS ? ORDER BY id"
        return self.database.column(query, conversation, parent)

    def newest_leaf(self, conversation: str, message: int) -> int:
        while children := self.children(conversation, message):
            message = children[-1]
        return message

    def _drafts(self, conversation: str) -> list[tuple[int, str | None, Draft]]:
        """The row, the writer and the draft of each window, oldest first."""
        query = "SELECT rowid, writer, draft FROM drafts WHERE conversation = ? ORDER BY rowid"
        with self.database.reading() as connection:
            rows = connection.execute(query, (conversation,)).fetchall()
            return [(row, writer, _unpack(Draft, draft)) for row, writer, draft in rows]

    def draft(self, conversation: str) -> Draft:
        """The one that was changed last, in any window."""
        return drafts[-1][2] if (drafts := self._drafts(conversation)) else Draft()

    def keep_draft(self, conversation: str, draft: Draft) -> None:
        """Store this window's draft. Those of other windows stay."""
        with self.database.writing():
            own = conversation, self._mark()
            self.database.write("DELETE FROM drafts WHERE conversation = ? AND writer = ?", *own)
            if draft != Draft():
                self.database.write("INSERT INTO drafts VALUES (?1, ?3, ?2)", *own, _pack(draft))

    def _take_drafts(self, conversation: str) -> list[Draft]:
        """Remove the drafts that no other window has open."""
        free = [row for row in self._drafts(conversation) if not self._presence.is_other(row[1])]
        for row, _, _ in free:
            self.database.write("DELETE FROM drafts WHERE rowid = ?", row)
        return [draft for _, _, draft in free]

    def adopt_draft(self, conversation: str, new: bool) -> Draft:
        """Take over what closed windows left unsent here.

        A `new` conversation gets the latest that belongs to no conversation.
        """
        query = """SELECT conversation, writer FROM drafts
            WHERE conversation NOT IN (SELECT id FROM conversations) ORDER BY rowid DESC"""
        rows, presence = self.database.rows(query) if new else [], self._presence
        left = (key for key, mark in rows if mark != presence.mark and not presence.is_other(mark))
        source = next(left, conversation)
        if all(presence.is_other(writer) for _, writer, _ in self._drafts(source)):
            return Draft(budget=self.draft(conversation).budget)
        with self.database.writing():
            draft = reduce(Draft.joined_with, self._take_drafts(source) or [Draft()])
            self.keep_draft(conversation, draft)
        return draft
