"""The chat screen's handlers, together."""

from typing import TYPE_CHECKING, NamedTuple

from thinkchat.tui.handlers.backends import Backends
from thinkchat.tui.handlers.conversations import Conversations
from thinkchat.tui.handlers.drafts import Drafts
from thinkchat.tui.handlers.generating import Generating
from thinkchat.tui.handlers.reading import Reading

if TYPE_CHECKING:
    from thinkchat.tui.screens.chat import ChatScreen


class Handlers(NamedTuple):
    backends: Backends
    conversations: Conversations
    drafts: Drafts
    generating: Generating
    reading: Reading


def make_handlers(screen: "ChatScreen") -> Handlers:
    return Handlers(
        Backends(screen), Conversations(screen), Drafts(screen), Generating(screen), Reading(screen)
    )
