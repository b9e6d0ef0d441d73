"""Conversations, each a tree of messages with one current leaf."""

import json
import secrets
import time
import zlib
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, TypeVar

from thinkchat import records
from thinkchat.config import folder
from thinkchat.errors import ThinkchatError
from thinkchat.store.database import Database
from thinkchat.turn import Message, Prefill, Reply, SentPrompt, Settings

T = TypeVar("T")
_CONVERSATION = "id, title, settings, created, updated, leaf, pinned, imported"
_MESSAGE = "role, content, reasoning, {reply}, id, parent, created"
_UNDO_S = 24 * 3600


@dataclass(frozen=True)
class Conversation:
    """`imported`: the model and server in its settings were not chosen by this user."""

    id: str = field(default_factory=lambda: secrets.token_hex(6))
    title: str = ""
    settings: Settings = field(default_factory=Settings)
    created: float = field(default_factory=time.time)
    updated: float = field(default_factory=time.time)
    leaf: int | None = None
    pinned: bool = False
    imported: bool = False


@dataclass(frozen=True)
class Draft:
    text: str = ""
    prefill: Prefill = field(default_factory=Prefill)
    preset: str | None = None
    sticky: bool = False


def store_path() -> Path:
    return folder("data") / "conversations.db"


def _pack(value: object) -> str:
    return json.dumps(records.dump(value), separators=(",", ":"))


def _unpack(kind: type[T], text: str | bytes) -> T:
    return records.load(kind, json.loads(text))


def _conversation(row: Sequence[Any]) -> Conversation:
    settings = _unpack(Settings, row[2])
    return Conversation(row[0], row[1], settings, row[3], row[4], row[5], *map(bool, row[6:]))


def _message(row: Sequence[Any]) -> Message:
    return Message(row[0], row[1], row[2], _unpack(Reply, row[3]) if row[3] else None, *row[4:])


class Store:
    def __init__(self, path: Path | None = None) -> None:
        self.database = Database(path or store_path())

    def close(self) -> None:
        self.database.close()

    def _write(self, statement: str, *values: object) -> None:
        with self.database.writing() as connection:
            connection.execute(statement, values)

    def create(self, new: Conversation) -> None:
        self._write(
            f"INSERT INTO conversations ({_CONVERSATION}) VALUES (?, ?, ?, ?, ?, ?, ?, ?)",
            *(new.id, new.title, _pack(new.settings), new.created, new.updated),
            *(new.leaf, new.pinned, new.imported),
        )

    def change(self, conversation: str, **values: object) -> None:
        """Set only these columns, so that another window's changes to the rest survive."""
        if "settings" in values:
            values["settings"] = _pack(values["settings"])
        columns = ", ".join(f"{name} = ?" for name in values)
        self._write(
            f"UPDATE conversations SET {columns} WHERE id = ?", *values.values(), conversation
        )

    def _conversations(self, clause: str, *values: object) -> list[Conversation]:
        query = f"SELECT {_CONVERSATION} FROM conversations WHERE deleted IS NULL {clause}"
        with self.database.reading() as connection:
            return [_conversation(row) for row in connection.execute(query, values)]

    def conversations(self, limit: int = -1) -> list[Conversation]:
        return self._conversations("ORDER BY pinned DESC, updated DESC LIMIT ?", limit)

    def find(self, prefix: str | None = None) -> Conversation:
        """By the start of its id; with none, the latest."""
        if prefix is None:
            found = self._conversations("ORDER BY updated DESC LIMIT 1")
        else:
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
        with self.database.reading() as connection:
            query = "SELECT 1 FROM conversations WHERE id = ?"
            return bool(connection.execute(query, (conversation,)).fetchone())

    def purge(self, conversations: Sequence[str]) -> None:
        """Erase these deleted conversations, and any that a crashed window left deleted."""
        marks = ", ".join("?" * len(conversations))
        doomed = f"FROM conversations WHERE deleted < ? OR (deleted AND id IN ({marks}))"
        values = time.time() - _UNDO_S, *conversations
        with self.database.writing():
            self._write(f"DELETE FROM drafts WHERE conversation IN (SELECT id {doomed})", *values)
            self._write(f"DELETE {doomed}", *values)

    def add(self, conversation: str, message: Message) -> Message:
        message = replace(message, created=message.created or time.time())
        reply = _pack(message.reply) if message.reply else None
        values = message.parent, message.role, message.created, message.content, message.reasoning
        with self.database.writing() as connection:
            cursor = connection.execute(
                "INSERT INTO messages (conversation, parent, role, created, content, reasoning, "
                "reply) VALUES (?, ?, ?, ?, ?, ?, ?)",
                (conversation, *values, reply),
            )
        return replace(message, id=cursor.lastrowid or 0)

    def update(self, message: Message, prompt: SentPrompt | None = None) -> None:
        with self.database.writing():
            self._write(
                "UPDATE messages SET content = ?, reasoning = ?, reply = ? WHERE id = ?",
                *(message.content, message.reasoning, _pack(message.reply), message.id),
            )
            if prompt:
                self.keep_prompt(message.id, prompt)

    def keep_prompt(self, message: int, prompt: SentPrompt) -> None:
        compressed = zlib.compress(_pack(prompt).encode(), 1)
        self._write("INSERT OR REPLACE INTO prompts VALUES (?, ?)", message, compressed)

    def prompt(self, message: int) -> SentPrompt | None:
        with self.database.reading() as connection:
            query = "SELECT compressed FROM prompts WHERE message = ?"
            row = connection.execute(query, (message,)).fetchone()
            return _unpack(SentPrompt, zlib.decompress(row[0])) if row else None

    def path(self, leaf: int | None, limit: int = -1, replies: bool = True) -> list[Message]:
        """The last `limit` messages down to `leaf`. Leaving out `replies` is much quicker."""
        query = f"""
            WITH RECURSIVE line(step) AS (
                SELECT ? UNION ALL SELECT parent FROM messages JOIN line ON id = step LIMIT ?
            )
            SELECT {_MESSAGE.format(reply="reply" if replies else "NULL")}
            FROM line JOIN messages ON id = step ORDER BY id"""
        with self.database.reading() as connection:
            return [_message(row) for row in connection.execute(query, (leaf, limit))]

    def message(self, message: int) -> Message:
        if found := self.path(message, 1):
            return found[0]
        raise ThinkchatError("This conversation was deleted in another window.")

    def tree(self, conversation: str) -> list[Message]:
        """Every branch, parents before their children."""
        query = f"SELECT {_MESSAGE.format(reply='reply')} FROM messages WHERE conversation = ?"
        with self.database.reading() as connection:
            rows = connection.execute(f"{query} ORDER BY id", (conversation,))
            return [_message(row) for row in rows]

    def children(self, conversation: str, parent: int | None) -> list[int]:
        query = "SELECT id FROM messages WHERE conversation = ? AND parent IS ? ORDER BY id"
        with self.database.reading() as connection:
            return [row[0] for row in connection.execute(query, (conversation, parent))]

    def newest_leaf(self, conversation: str, message: int) -> int:
        while children := self.children(conversation, message):
            message = children[-1]
        return message

    def draft(self, conversation: str) -> Draft:
        with self.database.reading() as connection:
            query = "SELECT draft FROM drafts WHERE conversation = ?"
            row = connection.execute(query, (conversation,)).fetchone()
            return _unpack(Draft, row[0]) if row else Draft()

    def keep_draft(self, conversation: str, draft: Draft) -> None:
        if draft == Draft():
            self._write("DELETE FROM drafts WHERE conversation = ?", conversation)
        else:
            self._write("INSERT OR REPLACE INTO drafts VALUES (?, ?)", conversation, _pack(draft))
