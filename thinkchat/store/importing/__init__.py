"""Importing conversations: thinkchat's own exports, OpenAI-style lists and other clients'."""

from collections.abc import Iterator
from pathlib import Path

from thinkchat.store.conversations import Conversation, Store
from thinkchat.store.importing.documents import Report, read_documents
from thinkchat.store.importing.fields import Omissions
from thinkchat.store.importing.formats import Unrecognised, read
from thinkchat.store.importing.saving import Arrival, Saver
from thinkchat.support.errors import ThinkchatError
from thinkchat.support.records import Record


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
            yield from read(document, omissions)
        except Unrecognised:
            if not document.zipped:
                raise
            omissions.count("other file")
