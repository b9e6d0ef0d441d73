"""Storing imported conversations once, without keeping other windows out of the store."""

import contextlib
import hashlib
import json
import time
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator

from thinkchat.core.node import Node
from thinkchat.store.conversations import Conversation, Store
from thinkchat.store.export import Archive
from thinkchat.support.errors import ThinkchatError
from thinkchat.support.records import Record

BATCH_MESSAGES = 500
TURN_S = 0.6
REST_S = 0.11  # A writer that waits for SQLite's lock tries again every 0.1 s.
GENTLE_TURN_S, GENTLE_REST_S = 0.1, 0.055  # In its first 0.2 s, it tries at least every 0.05 s.
_BATCH_CHARACTERS = 2_000_000
_Ids = dict[int | None, int]


class Arrival(Record, frozen=True):
    """A conversation to store, which a second import knows by its `origin`.

    If it `grows`, that outlasts new messages, which then join the stored conversation.
    """

    archive: Archive
    origin: str
    grows: bool


def fingerprint(*values: object) -> str:
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()[:32]


class Saver:
    def __init__(self, store: Store, gently: bool) -> None:
        self.conversations: dict[str, Conversation] = {}
        self.added: set[str] = set()
        self.extended: set[str] = set()
        self.repeats = 0
        self._store = store
        self._turn_s, self._rest_s = (GENTLE_TURN_S, GENTLE_REST_S) if gently else (TURN_S, REST_S)
        self._met: set[str] = set()
        self._held_s = 0.0

    def save(self, arrivals: Iterable[Arrival]) -> None:
        """Reading happens between batches, while the store is free."""
        batch: list[Arrival] = []
        messages = characters = 0
        try:
            for arrival in arrivals:
                batch.append(arrival)
                nodes = arrival.archive.messages
                messages += len(nodes)
                characters += sum(len(node.visible) + len(node.reasoning) for node in nodes)
                if messages >= BATCH_MESSAGES or characters >= _BATCH_CHARACTERS:
                    full, batch, messages, characters = batch, [], 0, 0
                    self._write(full)
        except ThinkchatError:
            self._write(batch)  # What came before the damage is sound.
            raise
        self._write(batch)

    def _write(self, batch: list[Arrival]) -> None:
        done: list[Conversation] = []
        steps = (step for arrival in batch for step in self._steps(arrival, done))
        more = bool(batch)
        try:
            while more:
                if self._held_s >= self._turn_s:
                    time.sleep(self._rest_s)
                    self._held_s = 0.0
                with self._store.database.writing():
                    start = time.monotonic() - self._held_s
                    more = any(time.monotonic() - start >= self._turn_s for _ in steps)
                self._held_s = time.monotonic() - start
                self.conversations |= {conversation.id: conversation for conversation in done}
        except BaseException:
            with contextlib.suppress(ThinkchatError):
                self._store.purge(own=True)
            raise

    def _steps(self, arrival: Arrival, done: list[Conversation]) -> Iterator[None]:
        """Yields wherever the transaction may end."""
        archive = arrival.archive
        for known in self._candidates(arrival):
            ids = _matches(archive, self._store.tree(known.id), exact=not arrival.grows)
            if len(ids) == len(archive.messages):
                self.repeats += known.id in self._met
                break
            if arrival.grows:
                yield from self._extend(known, archive, ids)
                break
        else:
            known = archive.conversation.replace(imported=True, leaf=None)
            if not known.id.isalnum() or self._store.exists(known.id):
                known = known.replace(id=Conversation().id)
            yield from self._create(known, arrival)
        self._met.add(known.id)
        done.append(self._store.find(known.id))
        yield

    def _candidates(self, arrival: Arrival) -> list[Conversation]:
        with self._store.database.reading() as connection:
            query = "SELECT id FROM conversations WHERE origin = ?"
            rows = connection.execute(query, (arrival.origin,)).fetchall()
        found = [known for row in rows if (known := self._store.conversation(row[0]))]
        exported = arrival.archive.conversation
        original = self._store.conversation(exported.id)
        return [*found, original] if original and original.settings == exported.settings else found

    def _create(self, new: Conversation, arrival: Arrival) -> Iterator[None]:
        # It counts as deleted until it is whole, so nobody sees half of it, even after a crash.
        self._store.create(new)
        self._store.change(new.id, origin=arrival.origin)
        self._store.hide(new.id)
        ids: _Ids = {}
        yield from self._add_missing(new.id, arrival.archive, ids)
        self._store.change(new.id, deleted=None, leaf=ids.get(arrival.archive.conversation.leaf))
        self.added.add(new.id)

    def _extend(self, known: Conversation, archive: Archive, ids: _Ids) -> Iterator[None]:
        yield from self._add_missing(known.id, archive, ids)
        now, source = self._store.find(known.id), archive.conversation
        continued_here = now.leaf is not None and now.leaf not in ids.values()
        leaf = now.leaf if continued_here else ids.get(source.leaf)
        self._store.change(known.id, leaf=leaf, updated=max(now.updated, source.updated))
        self.extended.add(known.id)

    def _add_missing(self, conversation: str, archive: Archive, ids: _Ids) -> Iterator[None]:
        store = self._store
        for message in archive.messages:
            if message.id in ids:
                continue
            added = store.add(conversation, message.replace(parent=ids.get(message.parent)))
            ids[message.id] = added.id
            if prompt := archive.prompts.get(str(message.id)):
                text = prompt.text or ""
                if prompt.text is None and (difference := prompt.difference):
                    text = store.prompts.text(ids[difference.base])[: difference.kept]
                    text += difference.rest
                store.prompts.keep(added.id, prompt.with_text(text))
            yield


def _matches(archive: Archive, stored: list[Node], exact: bool) -> _Ids:
    """The stored id of each message that is there already: the same words in the same place."""

    def mark(node: Node, parent: int | None) -> object:
        return parent, node.role, node.visible, node.reasoning, node.reply if exact else None

    free: dict[object, deque[int]] = defaultdict(deque)
    for node in stored:
        free[mark(node, node.parent)].append(node.id)
    ids: _Ids = {}
    for node in archive.messages:
        placed = node.parent is None or node.parent in ids
        if placed and (same := free.get(mark(node, ids.get(node.parent)))):
            ids[node.id] = same.popleft()
    return ids
