"""The remembered replies on disk, for `serve --keep-cache`.

The file mirrors the caches in memory, so their limits are its own. It is opened for each change:
several servers may share it, and it may be cleared while they run.
"""

import sqlite3
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from typing import Any

import msgspec
from cachetools import LRUCache

from thinkchat.engine.snapshots import kept_folder
from thinkchat.serve.service import log
from thinkchat.support.errors import ThinkchatError
from thinkchat.support.files import private_folder

_TABLE = "CREATE TABLE IF NOT EXISTS entries (cache, key, value, PRIMARY KEY (cache, key))"
_DAMAGED = "SQLITE_CORRUPT", "SQLITE_NOTADB"


@contextmanager
def _database() -> Iterator[sqlite3.Connection | None]:
    """One transaction. A cache is never worth an error, so there is None if it cannot be opened."""
    path, opened = kept_folder() / "replies.db", False
    try:
        private_folder(path.parent)
        path.touch(0o600)
        with closing(sqlite3.connect(path, timeout=1)) as database, database:
            database.execute("PRAGMA synchronous = OFF")  # Requests wait for this.
            database.execute(_TABLE)
            opened = True
            yield database
    except (sqlite3.Error, OSError, ThinkchatError) as error:
        log(f"Replies cannot be kept in {path}: {error}")
        if getattr(error, "sqlite_errorname", "") in _DAMAGED:
            path.unlink(missing_ok=True)
        if not opened:
            yield None


class KeptCache(LRUCache[Any, Any]):
    """Starts with what was kept under its `name`, and writes each change through."""

    def __init__(self, name: str, kind: Any, size: int, sizeof: Callable[[Any], int]) -> None:
        super().__init__(size, sizeof)
        self._name = name
        self._dropped: list[tuple[str, Any]] = []  # They leave the file with the next entry.
        with _database() as database:
            if database:
                self._load(database, msgspec.msgpack.Decoder(kind))

    def _load(self, database: sqlite3.Connection, decoder: msgspec.msgpack.Decoder[Any]) -> None:
        oldest_first = "SELECT key, value FROM entries WHERE cache = ? ORDER BY rowid"
        for key, value in database.execute(oldest_first, [self._name]).fetchall():
            try:
                super().__setitem__(key, decoder.decode(value))
            except (msgspec.DecodeError, ValueError):  # Another version wrote it.
                self._dropped.append((self._name, key))
        self._delete_dropped(database)

    def __setitem__(self, key: Any, value: Any) -> None:
        super().__setitem__(key, value)
        with _database() as database:
            if database:
                self._delete_dropped(database)
                row = self._name, key, msgspec.msgpack.encode(value)
                database.execute("REPLACE INTO entries VALUES (?, ?, ?)", row)

    def __delitem__(self, key: Any) -> None:
        super().__delitem__(key)
        self._dropped.append((self._name, key))

    def _delete_dropped(self, database: sqlite3.Connection) -> None:
        database.executemany("DELETE FROM entries WHERE cache = ? AND key = ?", self._dropped)
        self._dropped.clear()
