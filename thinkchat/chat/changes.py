"""What a workspace tells whoever shows it."""

from thinkchat.chat.session import Session
from thinkchat.records import Record
from thinkchat.store.drafts import Outgoing


class Switched(Record, frozen=True):
    """Another conversation is the current one.

    `showing` is a message to bring into view, and `query` the search that found it.
    """

    showing: int | None = None
    query: str = ""


class BranchChanged(Record, frozen=True):
    """The current branch of this conversation has other messages, or its replies have ended."""

    session: Session
    showing: int | None = None


class Returned(Record, frozen=True):
    """This message got no reply at all, so the user may want it back."""

    session: Session
    message: Outgoing


class ListChanged(Record, frozen=True):
    """A title, the order of the conversations, or which of them are writing."""


class StatusChanged(Record, frozen=True):
    """The model's readiness, or the queue."""


class Problem(Record, frozen=True):
    text: str
    grave: bool = False


Change = Switched | BranchChanged | Returned | ListChanged | StatusChanged | Problem
