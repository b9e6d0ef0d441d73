"""Importing conversations: thinkchat's own exports, OpenAI-style lists and other clients'."""

import contextlib
import time
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator
from itertools import chain
from pathlib import Path
from typing import Any

from thinkchat.core.node import Node
from thinkchat.store.conversations import Conversation, Store
from thinkchat.store.export import Archive
from thinkchat.store.importing import linked, listed, native
from thinkchat.store.importing.documents import Document, Report, read_documents
from thinkchat.store.importing.foreign import (
    Arrival,
    ForeignChat,
    Json,
    LeftOut,
    Omissions,
    UnreadableChat,
    assemble,
    table,
    text,
)
from thinkchat.support.errors import ThinkchatError
from thinkchat.support.records import Record
from thinkchat.support.text import one_line

_Reader = Callable[[Json, Omissions], ForeignChat]
_CLIENTS: tuple[tuple[Callable[[Json], bool], _Reader], ...] = (
    (linked.is_chatgpt, linked.read_chatgpt),
    (linked.is_claude, linked.read_claude),
    (linked.is_llama_cpp, linked.read_llama_cpp),
    (listed.is_lm_studio, listed.read_lm_studio),
    (linked.is_open_webui, linked.read_open_webui),
    (listed.is_sharegpt, listed.read_sharegpt),
    (listed.is_sillytavern, listed.read_sillytavern),
)
BATCH_MESSAGES = 500
TURN_S = 0.6
REST_S = 0.11  # A writer that waits for SQLite's lock tries again every 0.1 s.
GENTLE_TURN_S, GENTLE_REST_S = 0.1, 0.055  # In its first 0.2 s, it tries at least every 0.05 s.
_BATCH_CHARACTERS = 2_000_000
_Ids = dict[int | None, int]


class Imported(Record, frozen=True):
    """What a file held, with the conversations that were there already or only `extended`."""

    conversations: list[Conversation]
    added: int
    left_out: list[str]
    extended: int = 0

    @property
    def summary(self) -> str:
        present = len(self.conversations) - self.added - self.extended
        return f"{self.added} new, {self.extended} extended, {present} already here."


def import_file(
    store: Store, path: Path, report: Report | None = None, gently: bool = False
) -> Imported:
    """Store a file's conversations. `report` may raise to cancel, and finds the store unlocked.

    Each conversation goes in whole or not at all, and so does a file that holds a thinkchat
    export or an OpenAI-style list. `gently` is slower, but keeps other writers waiting less.
    """
    omissions = Omissions()
    saver = _Saver(store, gently, omissions)
    try:
        documents = read_documents(path, report or (lambda done, total: None), omissions)
        saver.save(arrival for document in documents for arrival in _read(document, omissions))
    except ThinkchatError as error:
        if not saver.conversations:
            raise
        raise ThinkchatError(
            f"{error} Conversations stored before that: {len(saver.conversations)}. "
            "Importing them again will not repeat them."
        ) from None
    if not saver.conversations:
        reasons = [f"Cannot import {path}: it holds no conversation.", *omissions.sentences()]
        raise ThinkchatError(" ".join(reasons))
    found = list(saver.conversations.values())
    extended = saver.extended - saver.added
    return Imported(found, len(saver.added), omissions.sentences(), len(extended))


def _read(document: Document, omissions: Omissions) -> Iterable[Arrival]:
    """Its conversations, read in the format that its content shows."""
    rest = document.values()
    first = next(rest, rest)
    values: Iterator[Any] = rest if first is rest else chain([first], rest)
    head = table(first)
    if linked.starts_session(head):
        return _foreign(map(linked.session, _split(values, linked.starts_session)), omissions)
    if listed.starts_chat(head) or "mes" in head:  # Older group chats have no header.
        chats = _split(values, listed.starts_chat)
        return _foreign(({listed.GATHERED: lines} for lines in chats), omissions)
    if _reader(head):
        return _foreign(values, omissions)
    if native.is_export(head) or isinstance(head.get("messages"), list):
        return _native(list(values), document.name)
    if "role" in head or (
        document.is_list and not document.zipped and (not head or "content" in head)
    ):
        return _native([list(values)], document.name)
    if not document.zipped:
        raise ThinkchatError(
            f"Cannot import {document.name}: it is neither a thinkchat export nor a list of "
            '"messages", nor an export of ChatGPT, Claude, Open WebUI, LM Studio, llama.cpp, '
            "SillyTavern or ShareGPT."
        )
    omissions.count(LeftOut.OTHER_FILE)
    return ()


def _split(lines: Iterable[Any], is_header: Callable[[Json], bool]) -> Iterator[list[Json]]:
    """The lines of each conversation in JSON Lines, where a header starts the next one."""
    gathered: list[Json] = []
    for line in map(table, lines):
        if gathered and is_header(line):
            yield gathered
            gathered = []
        gathered.append(line)
    yield gathered


def _reader(value: Json) -> _Reader | None:
    if "role" in value or native.is_export(value):
        return None
    return next((reader for wrote, reader in _CLIENTS if wrote(value)), None)


def _native(values: list[Any], name: str) -> list[Arrival]:
    """A list, so that a fault anywhere stops the import before anything is stored."""
    arrivals = []
    for number, value in enumerate(values, 1):
        try:
            arrivals.append(native.read(value))
        except ThinkchatError as error:
            where = f", conversation {number}" if len(values) > 1 else ""
            raise ThinkchatError(f"Cannot import {name}{where}: {error}.") from None
    return arrivals


def _foreign(values: Iterable[Any], omissions: Omissions) -> Iterator[Arrival]:
    for number, value in enumerate(map(table, values), 1):
        try:
            if not (reader := _reader(value)):
                raise UnreadableChat("it is not in a known format")
            if arrival := assemble(reader(value, omissions), omissions):
                yield arrival
            else:
                omissions.count(LeftOut.EMPTY_CONVERSATION)
        except UnreadableChat as error:
            title = one_line(text(value.get("title"), value.get("name")))
            named = f" ({title})" if title else ""
            omissions.unreadable(f"conversation {number}{named}", str(error))


class _Saver:
    """Stores conversations once, without keeping other windows out of the store."""

    def __init__(self, store: Store, gently: bool, omissions: Omissions) -> None:
        self.conversations: dict[str, Conversation] = {}
        self.added: set[str] = set()
        self.extended: set[str] = set()
        self._store, self._omissions = store, omissions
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
                self._omissions.count(LeftOut.REPEAT, known.id in self._met)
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
        query = "SELECT id FROM conversations WHERE origin = ?"
        ids = self._store.database.column(query, arrival.origin)
        found = list(filter(None, map(self._store.conversation, ids)))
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
        reply = native.without_waiting_calls(node).reply if exact else None
        return parent, node.role, node.visible, node.reasoning, reply

    free: dict[object, deque[int]] = defaultdict(deque)
    for node in stored:
        free[mark(node, node.parent)].append(node.id)
    ids: _Ids = {}
    for node in archive.messages:
        placed = node.parent is None or node.parent in ids
        if placed and (same := free.get(mark(node, ids.get(node.parent)))):
            ids[node.id] = same.popleft()
    return ids
