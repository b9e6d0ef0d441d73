"""The list of conversations, and the search over them."""

from textual import events
from textual.app import ComposeResult
from textual.containers import Vertical
from textual.content import Content
from textual.message import Message
from textual.widgets import Input, OptionList
from textual.widgets.option_list import Option

from thinkchat.chat.session import Session
from thinkchat.store.search import Hit, search
from thinkchat.text import one_line
from thinkchat.tui.host import Keyed, host, safe
from thinkchat.tui.widgets.inputs import LineInput

_LISTED = 200


class _List(Keyed, OptionList):
    SCOPES = ("sidebar",)


class Sidebar(Vertical):
    class Chosen(Message):
        def __init__(self, hit: Hit) -> None:
            super().__init__()
            self.hit = hit

    def __init__(self, session: Session) -> None:
        super().__init__()
        self.search = LineInput(placeholder="Search", compact=True)
        self.list = _List(compact=True)
        self.display = False
        self.border_title = "Conversations"
        self._session = session
        self._hits: list[Hit] = []
        self._limit = _LISTED

    def compose(self) -> ComposeResult:
        yield from (self.search, self.list)

    @property
    def highlighted(self) -> str | None:
        index = self.list.highlighted
        return self._hits[index].conversation if index is not None and self._hits else None

    def reload(self) -> None:
        if not self.display:
            return
        store, current = self._session.store, self._session.conversation.id
        query, before = (
            self.search.value.strip(),
            self.highlighted if self.has_focus_within else None,
        )
        pinned = set()
        if query:
            self._hits = search(store, query)
        else:
            conversations = store.conversations(self._limit)
            pinned = {each.id for each in conversations if each.pinned}
            self._hits = [Hit(each.id, each.title, None, "") for each in conversations]
        options = [
            Option(_row(hit, hit.conversation in pinned, hit.conversation == current))
            for hit in self._hits
        ]
        nothing = Option(
            safe("Nothing matches." if query else "No conversations yet.", "$muted"), disabled=True
        )
        self.list.set_options(options or [nothing])
        ids = [hit.conversation for hit in self._hits]
        if ids:
            wanted = None if query else before or current
            self.list.highlighted = ids.index(wanted) if wanted in ids else 0

    def on_input_changed(self, event: Input.Changed) -> None:
        host(self).attempt(self.reload)

    def on_input_submitted(self) -> None:
        self.list.action_select()

    def on_key(self, event: events.Key) -> None:
        if event.key == "down" and self.search.has_focus:
            self.list.focus()

    def on_option_list_option_highlighted(self, event: OptionList.OptionHighlighted) -> None:
        if event.option_index == self._limit - 1:
            self._limit += _LISTED
            host(self).attempt(self.reload)

    def on_option_list_option_selected(self, event: OptionList.OptionSelected) -> None:
        self.post_message(self.Chosen(self._hits[event.option_index]))


def _row(hit: Hit, pinned: bool, current: bool) -> Content:
    title = safe("◆ " * pinned, "$accent") + safe(one_line(hit.title), "$primary" * current)
    return title + safe(f"\n  {hit.excerpt}", "$muted") if hit.excerpt else title
