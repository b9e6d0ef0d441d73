"""Opening the SQLite file safely, its failures as messages, and which processes are using it."""

import contextlib
import fcntl
import os
import secrets
import sqlite3
import threading
import time
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from thinkchat.store.schema import APPLICATION_ID, MIGRATIONS
from thinkchat.support.errors import ThinkchatError
from thinkchat.support.files import explaining, private_folder
from thinkchat.support.records import RecordError

_BUSY_S = 60  # Another process may be rewriting a large store, after a deletion.
_LOG_BUSY_S = 1


class Presence:
    """Which processes live: each holds a lock, which the system lets go however it ends."""

    def __init__(self, folder: Path) -> None:
        self.mark = secrets.token_hex(8)
        self._folder = folder
        self._handle: int | None = None

    def announce(self) -> None:
        """Take this process's lock, which must be held before its `mark` is stored."""
        if self._handle is None:
            path = private_folder(self._folder) / self.mark
            with explaining(f"write in {self._folder}"):
                self._handle = os.open(path, os.O_CREAT | os.O_RDONLY, 0o600)
            fcntl.flock(self._handle, fcntl.LOCK_EX)

    def close(self) -> None:
        if self._handle is not None:
            (self._folder / self.mark).unlink(missing_ok=True)
            os.close(self._handle)
            self._handle = None

    def is_other(self, mark: str | None) -> bool:
        """Whether this is the mark of another window or command that is still running."""
        if not mark or not mark.isalnum() or mark == self.mark:
            return False
        try:
            with (self._folder / mark).open("rb") as file:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
                (self._folder / mark).unlink()  # Left by a crash.
        except OSError as error:
            return isinstance(error, BlockingIOError)
        return False


class Database:
    """One connection, which any thread may use."""

    def __init__(self, path: Path, lasting: bool = True) -> None:
        self.path = path
        self._rewrites = 0
        self._lock = threading.RLock()
        if lasting:
            self._open_file()
        else:
            self._connection = self._connect("memory")
            self._connection.execute("PRAGMA foreign_keys=ON")
            self._migrate()

    def _open_file(self) -> None:
        path = self.path
        private_folder(path.parent)
        with self._explained():
            if not path.exists():
                os.close(os.open(path, os.O_CREAT | os.O_WRONLY, 0o600))
            # Read-only at first, so that a file that we must refuse is left as it is.
            with contextlib.closing(self._connect("ro")) as look:
                look.execute("BEGIN")
                version = self._version(look)
            self._connection = self._connect("rw")
            self._use_write_ahead_log()
            for pragma in ("synchronous=FULL", "foreign_keys=ON", "secure_delete=ON"):
                self._connection.execute(f"PRAGMA {pragma}")
        if version < len(MIGRATIONS):
            self._migrate()

    def _connect(self, mode: str) -> sqlite3.Connection:
        address = f"{self.path.absolute().as_uri()}?mode={mode}"
        return sqlite3.connect(
            address, _BUSY_S, uri=True, isolation_level=None, check_same_thread=False
        )

    def _use_write_ahead_log(self) -> None:
        # SQLite does not wait its turn for this, and two first launches can meet here.
        for _ in range(50):
            with contextlib.suppress(sqlite3.OperationalError):
                self._connection.execute("PRAGMA journal_mode=WAL")
                return
            time.sleep(0.02)
        self._connection.execute("PRAGMA journal_mode=WAL")

    def _version(self, connection: sqlite3.Connection) -> int:
        version: int = connection.execute("PRAGMA user_version").fetchone()[0]
        owner = connection.execute("PRAGMA application_id").fetchone()[0]
        if version > len(MIGRATIONS):
            raise ThinkchatError(
                f"{self.path} was written by a newer thinkchat (format {version}; this one reads "
                f"up to {len(MIGRATIONS)}). Upgrade thinkchat; the file was not touched."
            )
        if owner != APPLICATION_ID and connection.execute("SELECT 1 FROM sqlite_master").fetchone():
            raise ThinkchatError(f"{self.path} belongs to another program; it was not touched.")
        return version

    def _migrate(self) -> None:
        with self.writing() as connection:
            for migration in MIGRATIONS[self._version(connection) :]:
                migration(connection)
            connection.execute(f"PRAGMA application_id={APPLICATION_ID}")
            connection.execute(f"PRAGMA user_version={len(MIGRATIONS)}")

    @contextlib.contextmanager
    def reading(self) -> Iterator[sqlite3.Connection]:
        with self._lock, self._explained():
            yield self._connection

    def steady(self) -> contextlib.AbstractContextManager[sqlite3.Connection]:
        """All that is read inside is of one moment, whatever others write meanwhile."""
        return self._transaction("BEGIN")

    def writing(self) -> contextlib.AbstractContextManager[sqlite3.Connection]:
        """A transaction; one inside another joins it."""
        return self._transaction("BEGIN IMMEDIATE")

    @contextlib.contextmanager
    def _transaction(self, begin: str) -> Iterator[sqlite3.Connection]:
        with self.reading() as connection:
            if connection.in_transaction:
                yield connection
                return
            connection.execute(begin)
            try:
                with connection:
                    yield connection
            except BaseException:
                self.outdate()  # Ids that are rolled back are given out again.
                raise

    def rows(self, query: str, *values: object) -> list[Any]:
        with self.reading() as connection:
            return connection.execute(query, values).fetchall()

    def column(self, query: str, *values: object) -> list[Any]:
        return [row[0] for row in self.rows(query, *values)]

    def write(self, statement: str, *values: object) -> sqlite3.Cursor:
        with self.writing() as connection:
            return connection.execute(statement, values)

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except (sqlite3.OperationalError, OSError) as error:
            raise ThinkchatError(f"Cannot use the store {self.path}: {error}.") from None
        except sqlite3.IntegrityError:
            raise ThinkchatError("This conversation was deleted in another window.") from None
        except (sqlite3.DatabaseError, RecordError, ValueError, zlib.error) as error:
            raise ThinkchatError(
                f"The store {self.path} is damaged ({error}). It was not overwritten: move it "
                "aside to start afresh, and try sqlite3's .recover on it."
            ) from None

    def revision(self) -> int:
        """Changes whenever another connection has written."""
        return int(self.rows("PRAGMA data_version")[0][0])

    def outdate(self) -> None:
        """Say that this process has rewritten or removed rows that may be cached."""
        self._rewrites += 1

    def epoch(self) -> tuple[int, int]:
        """What was read can be cached for as long as this stays the same."""
        return self.revision(), self._rewrites

    def shrink(self) -> bool:
        """Rewrite the file with only what it holds now. False if the log still has old pages."""
        self.rows("VACUUM")
        return self.empty_log()

    def empty_log(self) -> bool:
        """Empty the write-ahead log. False if another process is in the middle of using it."""
        with self.reading() as connection:
            connection.execute(f"PRAGMA busy_timeout={_LOG_BUSY_S * 1000}")
            try:
                return not connection.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchone()[0]
            finally:
                connection.execute(f"PRAGMA busy_timeout={_BUSY_S * 1000}")

    def verify(self) -> None:
        with self.reading():
            if (verdict := self.column("PRAGMA quick_check(1)")[0]) != "ok":
                raise sqlite3.DatabaseError(verdict)

    def close(self) -> None:
        with self._lock:
            self._connection.close()
