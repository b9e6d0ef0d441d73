"""The list of conversations."""

from collections.abc import Collection
from datetime import datetime

from textual.app import ComposeResult
from textual.containers import Vertical
from textual.content import Content
from textual.message import Message
from textual.widgets import OptionList
from textual.widgets.option_list import Option

from thinkchat.store.conversations import Conversation
from thinkchat.support.text import one_line
from thinkchat.tui.host import Keyed, safe

_LISTED = 200


class _List(Keyed, OptionList):
    SCOPES = ("sidebar",)


class Sidebar(Vertical):
    class Chosen(Message):
        def __init__(self, conversation: str) -> None:
            super().__init__()
            self.conversation = conversation

    class Outdated(Message):
        """The limit has grown, or conversations were imported."""

    def __init__(self) -> None:
        super().__init__()
        self.list = _List(compact=True)
        self.display = False
        self.border_title = "Conversations"
        self.border_subtitle = "[@click=app.do('search')]search[/]"
        self._ids: list[str] = []
        self.limit = _LISTED

    def compose(self) -> ComposeResult:
        yield self.list

    @property
    def highlighted(self) -> str | None:
        index = self.list.highlighted
        return self._ids[index] if index is not None and self._ids else None

    def show(self, listed: list[Conversation], current: str, writing: Collection[str]) -> None:
        wanted = (self.highlighted if self.has_focus_within else None) or current
        self._ids = [conversation.id for conversation in listed]
        options = [_row(conversation, current, writing) for conversation in listed]
        none = Option(safe("No conversations yet.", "$muted"), disabled=True)
        self.list.set_options(options or [none])
        if self._ids:
            self.list.highlighted = self._ids.index(wanted) if wanted in self._ids else 0

    def on_option_list_option_highlighted(self, event: OptionList.OptionHighlighted) -> None:
        if event.option_index == self.limit - 1:
            self.limit += _LISTED
            self.post_message(self.Outdated())

    def on_option_list_option_selected(self, event: OptionList.OptionSelected) -> None:
        if event.option_index < len(self._ids):  # The list may have shrunk since the key.
            self.post_message(self.Chosen(self._ids[event.option_index]))


def _when(moment: float) -> str:
    then, now = datetime.fromtimestamp(moment), datetime.now()
    if then.date() == now.date():
        return f"{then:%H:%M}"
    return f"{then.day} {then:%b}" if (now - then).days < 365 else f"{then:%Y}"


def _row(conversation: Conversation, current: str, writing: Collection[str]) -> Content:
    pin = safe("◆ " if conversation.pinned else "", "$accent")
    busy = safe("● " if conversation.id in writing else "", "$evaluated")
    style = "$primary" if conversation.id == current else ""
    return (
        safe(f"{_when(conversation.updated):>6} ", "$muted")
        + pin
        + busy
        + safe(one_line(conversation.title) or "Untitled", style)
    )
