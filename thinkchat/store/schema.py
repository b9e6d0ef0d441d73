"""The database's format. A released migration never changes: add a new one after it.

Those that are due run in one transaction, so each should write only a few pages.
"""

from collections.abc import Callable
from sqlite3 import Connection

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
        # A row says that the files may still hold deleted text. If it names a conversation, so
        # may that one's prompts: earlier formats left it there.
        "CREATE TABLE residue (id INTEGER PRIMARY KEY AUTOINCREMENT, conversation TEXT)",
    )
    counts = "SELECT seq, (SELECT count(*) FROM messages) FROM sqlite_sequence WHERE name = ?"
    if any(made > left for made, left in connection.execute(counts, ["messages"]).fetchall()):
        connection.execute("INSERT INTO residue (conversation) SELECT id FROM conversations")
        connection.execute("INSERT INTO residue DEFAULT VALUES")


# The store's version is the number of migrations that have run.
MIGRATIONS: list[Callable[[Connection], None]] = [_create, _add_parts_and_differences, _add_erasing]
