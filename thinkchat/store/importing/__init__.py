"""Importing conversations: thinkchat's own exports, OpenAI-style lists and other clients'."""

from collections.abc import Callable, Iterable, Iterator
from itertools import chain
from pathlib import Path
from typing import Any

from thinkchat.store.conversations import Conversation, Store
from thinkchat.store.importing import linked, listed, native
from thinkchat.store.importing.documents import Document, Report, read_documents
from thinkchat.store.importing.foreign import (
    ForeignChat,
    Json,
    Omissions,
    UnreadableChat,
    assemble,
    table,
    text,
)
from thinkchat.store.importing.saving import Arrival, Saver
from thinkchat.support.errors import ThinkchatError
from thinkchat.support.records import Record
from thinkchat.support.text import one_line

_Reader = Callable[[Json, Omissions], ForeignChat]
_CLIENTS: tuple[tuple[Callable[[Json], bool], _Reader], ...] = (
    (linked.is_chatgpt, linked.read_chatgpt),
    (linked.is_llama_cpp, linked.read_llama_cpp),
    (listed.is_lm_studio, listed.read_lm_studio),
    (linked.is_open_webui, linked.read_open_webui),
    (listed.is_sharegpt, listed.read_sharegpt),
    (listed.is_sillytavern, listed.read_sillytavern),
)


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
    omissions, saver = Omissions(), Saver(store, gently)
    try:
        saver.save(_arrivals(path, report, omissions))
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
    omissions.count("repeat", saver.repeats)
    found = list(saver.conversations.values())
    extended = saver.extended - saver.added
    return Imported(found, len(saver.added), omissions.sentences(), len(extended))


def _arrivals(path: Path, report: Report | None, omissions: Omissions) -> Iterator[Arrival]:
    for document in read_documents(path, report or (lambda done, total: None), omissions):
        try:
            yield from _read(document, omissions)
        except Unrecognised:
            if not document.zipped:
                raise
            omissions.count("other file")


class Unrecognised(ThinkchatError):
    def __init__(self, name: str) -> None:
        super().__init__(
            f'Cannot import {name}: it is neither a thinkchat export nor a list of "messages", '
            "nor an export of ChatGPT, Open WebUI, LM Studio, llama.cpp, SillyTavern or ShareGPT."
        )


def _read(document: Document, omissions: Omissions) -> Iterable[Arrival]:
    """Its conversations, read in the format that its content shows."""
    rest = document.values()
    first = next(rest, rest)
    values: Iterator[Any] = rest if first is rest else chain([first], rest)
    head = table(first)
    if linked.starts_session(head):
        return _foreign(linked.sessions(values), omissions)
    if listed.starts_chat(head):
        return _foreign(listed.chats(values), omissions)
    if _reader(head):
        return _foreign(values, omissions)
    if native.holds_conversation(head):
        return _native(list(values), document.name)
    if "role" in head or (
        document.is_list and not document.zipped and (not head or "content" in head)
    ):
        return _native([list(values)], document.name)
    raise Unrecognised(document.name)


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
                omissions.count("empty conversation")
        except UnreadableChat as error:
            title = one_line(text(value.get("title"), value.get("name")))
            named = f" ({title})" if title else ""
            omissions.unreadable(f"conversation {number}{named}", str(error))
