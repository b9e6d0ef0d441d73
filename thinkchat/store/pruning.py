"""Deleting a message or a branch, in a way that can be undone."""

import sqlite3
from collections.abc import Sequence
from typing import Any

from thinkchat.node import Node
from thinkchat.records import Record
from thinkchat.store.conversations import Store

_Rows = list[Sequence[Any]]
_BRANCH = """
    WITH RECURSIVE below(step) AS (
        SELECT ?2 UNION ALL
        SELECT id FROM messages JOIN below ON conversation = ?1 AND parent = step
    )
    SELECT step FROM below ORDER BY step"""


class Pruned(Record, frozen=True):
    """`moved` are the children of a message that was deleted alone: they went to its parent."""

    conversation: str
    top: Node
    ids: list[int]
    moved: list[int]
    messages: _Rows
    prompts: _Rows


def prune(store: Store, conversation: str, top: Node, whole_branch: bool) -> Pruned:
    with store.database.writing() as connection:
        ids = [top.id]
        if whole_branch:
            ids = [row[0] for row in connection.execute(_BRANCH, (conversation, top.id))]
        moved = [] if whole_branch else store.children(conversation, top.id)
        messages = _rows(connection, "SELECT * FROM messages WHERE id = ?", ids)
        prompts = _rows(connection, "SELECT * FROM prompts WHERE message = ?", ids)
        _move(connection, moved, top.parent)
        with store.prompts.losing(ids):
            # Newest first, since a prompt builds on older ones.
            connection.executemany("DELETE FROM messages WHERE id = ?", zip(reversed(ids)))
    return Pruned(conversation, top, ids, moved, messages, prompts)


def restore(store: Store, pruned: Pruned) -> None:
    """The ids are still free, as SQLite never gives one out twice."""
    with store.database.writing() as connection:
        if pruned.top.parent:
            store.message(pruned.top.parent)  # Another window may have deleted it.
        for table, rows in ("messages", pruned.messages), ("prompts", pruned.prompts):
            for row in rows:
                connection.execute(f"INSERT INTO {table} VALUES ({','.join('?' * len(row))})", row)
        _move(connection, pruned.moved, pruned.top.id)


def _rows(connection: sqlite3.Connection, query: str, ids: list[int]) -> _Rows:
    return [row for each in ids for row in connection.execute(query, (each,))]


def _move(connection: sqlite3.Connection, messages: list[int], parent: int | None) -> None:
    statement = "UPDATE messages SET parent = ? WHERE id = ?"
    connection.executemany(statement, ((parent, each) for each in messages))
