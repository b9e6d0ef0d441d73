"""Erasing deleted text from the store and the snapshots, whenever thinkchat starts or quits."""

import contextlib

from thinkchat.engine.snapshots import keep_only
from thinkchat.errors import ThinkchatError
from thinkchat.store.conversations import Store
from thinkchat.store.deleting import erase_deleted


def erase(store: Store, closing: bool = False) -> None:
    """`closing`: this window can no longer undo its own deletions."""
    with contextlib.suppress(ThinkchatError):
        keep_only(store.ids)
    erase_deleted(store, closing)


def open_store() -> Store:
    """The user's store, without what windows that were killed had deleted."""
    erase(store := Store())
    return store
