"""Telling from its content which client wrote a document."""

from collections.abc import Callable, Iterable, Iterator
from itertools import chain
from typing import Any

from thinkchat.store.importing import (
    chatgpt,
    llama_cpp,
    lm_studio,
    native,
    open_webui,
    sharegpt,
    sillytavern,
)
from thinkchat.store.importing.documents import Document
from thinkchat.store.importing.fields import Json, Omissions, table, text
from thinkchat.store.importing.saving import Arrival
from thinkchat.store.importing.tree import ForeignChat, UnreadableChat, assemble
from thinkchat.support.errors import ThinkchatError
from thinkchat.support.text import one_line

_Reader = Callable[[Json, Omissions], ForeignChat]
_CLIENTS: tuple[tuple[Callable[[Json], bool], _Reader], ...] = (
    (chatgpt.wrote, chatgpt.read),
    (llama_cpp.wrote, llama_cpp.read),
    (lm_studio.wrote, lm_studio.read),
    (open_webui.wrote, open_webui.read),
    (sharegpt.wrote, sharegpt.read),
    (sillytavern.wrote, sillytavern.read),
)


class Unrecognised(ThinkchatError):
    def __init__(self, name: str) -> None:
        super().__init__(
            f'Cannot import {name}: it is neither a thinkchat export nor a list of "messages", '
            "nor an export of ChatGPT, Open WebUI, LM Studio, llama.cpp, SillyTavern or ShareGPT."
        )


def read(document: Document, omissions: Omissions) -> Iterable[Arrival]:
    rest = document.values()
    first = next(rest, rest)
    values: Iterator[Any] = rest if first is rest else chain([first], rest)
    head = table(first)
    if llama_cpp.starts_session(head):
        return _foreign(llama_cpp.sessions(values), omissions)
    if sillytavern.starts_chat(head):
        return _foreign(sillytavern.chats(values), omissions)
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
