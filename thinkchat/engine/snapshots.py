"""KV caches on disk, one file for each conversation and engine key.

A file is a line of JSON (key, tokens, sizes, checksum), then the checkpoints, then the state.
A new conversation borrows the start of another's, which is usually the system prompt.
Those of `serve`'s clients have a folder and a limit of their own, and lend only within a scope.
When text is deleted from a conversation, an empty file records the time. An engine in any window
may still hold that text, and writes no snapshot of what it read before then.
"""

import contextlib
import hashlib
import json
import math
import os
import time
import zlib
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

import msgspec

from thinkchat.core.config import folder
from thinkchat.support import records
from thinkchat.support.errors import ThinkchatError
from thinkchat.support.files import explaining, private_folder, replacing
from thinkchat.support.records import Record

_HEADER_LIMIT = 16_000_000
_LEAST_BORROWED = 32  # Tokens that another conversation's file must save to be worth loading.
_ABANDONED_AFTER_S = 3600
_SUFFIX = ".snapshot"  # Earlier releases' .kv files can hold deleted text.
_ALL_KEPT = "serve"  # In place of a conversation, in the record of deletions.


@dataclass(frozen=True)
class Checkpoint:
    position: int
    state: bytearray
    boundary: bool = True


@dataclass(frozen=True)
class Snapshot:
    tokens: list[int]
    checkpoints: list[Checkpoint]
    state: bytearray
    edges: frozenset[int] = frozenset()  # Where its messages start.


class _Header(Record, frozen=True):
    key: str
    tokens: list[int]
    positions: tuple[int, ...]
    sizes: tuple[int, ...]
    checksum: int
    edges: frozenset[int] = frozenset()


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()[:16]


def _checksum(tokens: Sequence[int], positions: Sequence[int], blobs: list[bytearray]) -> int:
    checksum = zlib.crc32(json.dumps([tokens, positions]).encode())
    for blob in blobs:
        checksum = zlib.crc32(blob, checksum)
    return checksum


def snapshot_folder() -> Path:
    return folder("cache") / "snapshots"


def kept_folder() -> Path:
    """Holds all that `serve --keep-cache` keeps."""
    return folder("cache") / "serve"


def _deletion_path(conversation: str) -> Path:
    return folder("cache") / "deletions" / _digest(conversation)


def _deleted_since(conversation: str, moment: float) -> bool:
    try:
        return _deletion_path(conversation).stat().st_mtime >= moment
    except FileNotFoundError:
        return False


def _record_deletion(conversation: str) -> None:
    with contextlib.suppress(ThinkchatError, OSError):
        record, now = _deletion_path(conversation), time.time()
        private_folder(record.parent)
        record.touch(0o600)
        os.utime(record, (now, now))  # The kernel's clock lags.


def clear_kept() -> int:
    """Delete what `serve` has kept, so that no engine writes it again. Returns the bytes freed."""
    _record_deletion(_ALL_KEPT)
    size = 0
    with explaining(f"clear {kept_folder()}"):
        for pattern in f"snapshots/*{_SUFFIX}*", "replies.db*", "launch-*.log":
            for path in kept_folder().glob(pattern):
                with contextlib.suppress(FileNotFoundError):
                    size += path.stat().st_size
                    path.unlink()
    return size


def delete_snapshots(conversation: str) -> None:
    """Delete them for every model, and keep running engines from writing the same text again."""
    _record_deletion(conversation)
    for path in snapshot_folder().glob(f"*{_digest(conversation)}-*"):
        path.unlink(missing_ok=True)


def keep_only(conversations: Callable[[], Iterable[str]]) -> None:
    """Delete the snapshots of all other conversations, and all that earlier releases wrote."""
    if paths := list(snapshot_folder().glob("*")):
        wanted = set(map(_digest, conversations()))
        for path in paths:
            owner = path.name.lstrip(".").partition("-")[0]
            if owner not in wanted or _SUFFIX not in path.suffixes:
                with contextlib.suppress(OSError):
                    path.unlink()


class Snapshots:
    """One engine's files. `key` names all that a state depends on: model, engine and settings.

    A file with more than `most_tokens` was written under a larger context, and is passed over.
    """

    def __init__(
        self, key: str, limit_bytes: int, most_tokens: float = math.inf, scope: str = ""
    ) -> None:
        self._key, self._most_tokens, self._scope = key + scope, most_tokens, scope
        self._folder = kept_folder() / "snapshots" if scope else snapshot_folder()
        self.limit_bytes = limit_bytes
        self.kept_bytes = 0  # The limit for all scopes together.

    def of(self, scope: str) -> "Snapshots":
        """The files of one client of `serve`, or without a scope, the user's own."""
        return Snapshots(self._key, self.kept_bytes, self._most_tokens, scope) if scope else self

    def _path(self, conversation: str) -> Path:
        return self._folder / f"{_digest(conversation)}-{_digest(self._key)}{_SUFFIX}"

    def remove(self, conversation: str) -> None:
        with contextlib.suppress(OSError):
            self._path(conversation).unlink()

    def save(self, conversation: str, snapshot: Snapshot, as_of: float) -> None:
        """Write what the conversation held at the time `as_of`, unless some was deleted since.

        A cache is never worth an error: on a full disk the conversation is read again.
        """
        blobs = [*(point.state for point in snapshot.checkpoints), snapshot.state]
        positions = tuple(point.position for point in snapshot.checkpoints)
        checksum = _checksum(snapshot.tokens, positions, blobs)
        sizes = tuple(map(len, blobs))
        header = _Header(self._key, snapshot.tokens, positions, sizes, checksum, snapshot.edges)
        line = msgspec.json.encode(header) + b"\n"
        if len(line) + sum(sizes) > self.limit_bytes:
            return
        with contextlib.suppress(ThinkchatError, OSError):
            with replacing(self._path(conversation)) as file:
                # Only once the file is there: a later deletion then finds it.
                if _deleted_since(_ALL_KEPT if self._scope else conversation, as_of):
                    raise ThinkchatError("It holds deleted text.")
                file.writelines([line, *blobs])
            self._evict()

    def best(
        self,
        conversation: str,
        shared_with: Callable[[list[int], frozenset[int]], int],
        held: int,
        cuts_anywhere: bool,
    ) -> Snapshot | None:
        """The snapshot that holds most of a prompt, if that beats the `held` tokens.

        `shared_with` counts what the prompt may reuse of some tokens, with the given edges.
        """
        offers = []
        for path in self._folder.glob(f"*-{_digest(self._key)}{_SUFFIX}"):
            if (header := self._header(path)) and len(header.tokens) <= self._most_tokens:
                shared = shared_with(header.tokens, header.edges.union(header.positions))
                if not cuts_anywhere and shared < len(header.tokens):
                    shared = max((at for at in header.positions if at <= shared), default=0)
                own = path == self._path(conversation)
                least = 1 if own else max(_LEAST_BORROWED, len(header.tokens) // 50)
                if shared - held >= least:
                    offers.append((shared, own, -len(header.tokens), path, header))
        loaded = (self._load(path, header) for *_, path, header in sorted(offers, reverse=True))
        return next(filter(None, loaded), None)

    def _header(self, path: Path) -> _Header | None:
        try:
            with path.open("rb") as file:
                line = file.readline(_HEADER_LIMIT)
            header = records.load(_Header, json.loads(line))
            whole = len(line) + sum(header.sizes) == path.stat().st_size
        except (OSError, ValueError, RecursionError, ThinkchatError):
            return None
        sound = len(header.sizes) == len(header.positions) + 1 and min(header.sizes) > 0
        return header if whole and sound and header.key == self._key else None

    def _load(self, path: Path, header: _Header) -> Snapshot | None:
        blobs = [bytearray(size) for size in header.sizes]
        try:
            with path.open("rb") as file:
                file.readline()
                for blob in blobs:
                    file.readinto(blob)
            path.touch()  # Eviction goes by last use.
        except OSError:
            return None
        if _checksum(header.tokens, header.positions, blobs) != header.checksum:
            return None
        checkpoints = list(map(Checkpoint, header.positions, blobs))
        return Snapshot(header.tokens, checkpoints, blobs[-1], header.edges)

    def _evict(self) -> None:
        files = [(path.stat(), path) for path in self._folder.iterdir()]
        total = 0
        for stat, path in sorted(files, key=lambda file: -file[0].st_mtime_ns):
            if path.suffix == _SUFFIX:
                total += stat.st_size
                if total > self.limit_bytes:
                    path.unlink()
            elif time.time() - stat.st_mtime > _ABANDONED_AFTER_S:
                path.unlink()
