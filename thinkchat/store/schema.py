"""The database's format. A released migration never changes: add a new one after it.

Those that are due run in one transaction, so a kill or a full disk leaves the old store as it was.
"""

import contextlib
import json
from collections.abc import Callable
from sqlite3 import Connection

from thinkchat.core.migrations import MALFORMED, message_to_3

APPLICATION_ID = 0x74686368


def _execute(connection: Connection, *statements: str) -> None:
    for statement in statements:
        connection.execute(statement)


def _create(connection: Connection) -> None:
    _execute(
        connection,
        """CREATE TABLE conversations (
            id TEXT PRIMARY KEY,
            title TEXT NOT NULL,
            settings TEXT NOT NULL,
            created REAL NOT NULL,
            updated REAL NOT NULL,
            leaf INTEGER,
            pinned INTEGER NOT NULL,
            imported INTEGER NOT NULL,
            deleted REAL
        )""",
        """CREATE TABLE messages (
            id INTEGER PRIMARY KEY AUTOINCREMENT,
            conversation TEXT NOT NULL REFERENCES conversations ON DELETE CASCADE,
            parent INTEGER,
            role TEXT NOT NULL,
            created REAL NOT NULL,
            content TEXT NOT NULL,
            reasoning TEXT NOT NULL,
            reply TEXT
        )""",
        "CREATE INDEX messages_by_parent ON messages (conversation, parent)",
        """CREATE TABLE prompts (
            message INTEGER PRIMARY KEY REFERENCES messages ON DELETE CASCADE,
            compressed BLOB NOT NULL
        )""",
        "CREATE TABLE drafts (conversation TEXT PRIMARY KEY, draft TEXT NOT NULL)",
        # Trigrams find parts of words, and work for scripts that have no spaces.
        """CREATE VIRTUAL TABLE search USING fts5(
            content, reasoning, content=messages, content_rowid=id, tokenize=trigram
        )""",
        """CREATE TRIGGER message_added AFTER INSERT ON messages BEGIN
            INSERT INTO search (rowid, content, reasoning)
            VALUES (new.id, new.content, new.reasoning);
        END""",
        """CREATE TRIGGER message_changed AFTER UPDATE OF content, reasoning ON messages BEGIN
            INSERT INTO search (search, rowid, content, reasoning)
            VALUES ('delete', old.id, old.content, old.reasoning);
            INSERT INTO search (rowid, content, reasoning)
            VALUES (new.id, new.content, new.reasoning);
        END""",
        """CREATE TRIGGER message_removed AFTER DELETE ON messages BEGIN
            INSERT INTO search (search, rowid, content, reasoning)
            VALUES ('delete', old.id, old.content, old.reasoning);
        END""",
    )


def _add_parts_and_differences(connection: Connection) -> None:
    _execute(
        connection,
        "ALTER TABLE messages ADD COLUMN parts TEXT",
        # The mark of the process that is writing the reply, or that has the draft open.
        "ALTER TABLE messages ADD COLUMN writer TEXT",
        "ALTER TABLE drafts ADD COLUMN writer TEXT",
        "ALTER TABLE prompts ADD COLUMN base INTEGER REFERENCES prompts",
        "ALTER TABLE prompts ADD COLUMN kept INTEGER",
        "CREATE INDEX prompts_by_base ON prompts (base) WHERE base IS NOT NULL",
        "CREATE INDEX whole_prompts ON prompts (message) WHERE kept IS NULL",
        # What an imported conversation is known by when it is imported again.
        "ALTER TABLE conversations ADD COLUMN origin TEXT",
        "CREATE INDEX conversations_by_origin ON conversations (origin) WHERE origin IS NOT NULL",
    )


def _add_erasing(connection: Connection) -> None:
    _execute(
        connection,
        # The mark of the process that can bring a deleted conversation back.
        "ALTER TABLE conversations ADD COLUMN deleter TEXT",
        "CREATE INDEX deleted_conversations ON conversations (deleter) WHERE deleted IS NOT NULL",
        # Each window has its own draft of a conversation.
        """CREATE TABLE own_drafts (
            conversation TEXT NOT NULL, draft TEXT NOT NULL, writer TEXT,
            UNIQUE (conversation, writer)
        )""",
        "INSERT INTO own_drafts SELECT * FROM drafts ORDER BY rowid",
        "DROP TABLE drafts",
        "ALTER TABLE own_drafts RENAME TO drafts",
        # A row says that the files may still hold deleted text. If it names a conversation, that
        # one's prompts are still as an earlier format left them: whole, or with deleted text.
        "CREATE TABLE residue (id INTEGER PRIMARY KEY AUTOINCREMENT, conversation TEXT)",
    )
    counts = "SELECT seq, (SELECT count(*) FROM messages) FROM sqlite_sequence WHERE name = ?"
    if any(made > left for made, left in connection.execute(counts, ["messages"]).fetchall()):
        connection.execute("INSERT INTO residue (conversation) SELECT id FROM conversations")
        connection.execute("INSERT INTO residue DEFAULT VALUES")
    else:
        connection.execute(
            "INSERT INTO residue (conversation) SELECT DISTINCT conversation FROM messages "
            "JOIN prompts ON message = id WHERE kept IS NULL"
        )
    connection.execute("DROP INDEX whole_prompts")


def _rewrite_message(connection: Connection, message: int) -> None:
    query = "SELECT role, content, reasoning, reply, parts FROM messages WHERE id = ?"
    role, content, reasoning, reply, parts = connection.execute(query, [message]).fetchone()
    old = {"reply": json.loads(reply or "null"), "parts": json.loads(parts or "null")}
    new = message_to_3(old | {"role": role, "content": content, "reasoning": reasoning})
    reply = reply and json.dumps(new["reply"], separators=(",", ":"))
    parts = json.dumps(new["parts"], separators=(",", ":"), ensure_ascii=False)
    statement = "UPDATE messages SET reply = ?, parts = ? WHERE id = ?"
    connection.execute(statement, (reply, parts, message))
    keys = "name", "arguments", "content"
    if of_tools := [part[key] for part in new["parts"] for key in keys if key in part]:
        statement = "UPDATE messages SET content = ? WHERE id = ?"
        connection.execute(statement, ("\n".join([content, *of_tools]), message))


def _rewrite_draft(connection: Connection, row: int) -> None:
    (text,) = connection.execute("SELECT draft FROM drafts WHERE rowid = ?", [row]).fetchone()
    draft = json.loads(text)
    keys = draft.keys() & {"text", "pasted", "detached", "held"}
    draft["typed"] = {key: draft.pop(key) for key in keys}
    connection.execute("UPDATE drafts SET draft = ? WHERE rowid = ?", (json.dumps(draft), row))


def _to_3(connection: Connection) -> None:
    _add_erasing(connection)
    for table, rewrite in ("messages", _rewrite_message), ("drafts", _rewrite_draft):
        for (row,) in connection.execute(f"SELECT rowid FROM {table}").fetchall():
            # A damaged row stays as it is and is reported when read, so that the others open.
            with contextlib.suppress(*MALFORMED):
                rewrite(connection, row)


# The store's version is the number of migrations that have run.
MIGRATIONS: list[Callable[[Connection], None]] = [_create, _add_parts_and_differences, _to_3]
