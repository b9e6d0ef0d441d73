"""Searching all conversations, with each hit in its context."""

import asyncio
import time
from typing import ClassVar

from textual.app import ComposeResult
from textual.binding import BindingType
from textual.content import Content
from textual.widgets import OptionList
from textual.widgets.option_list import Option

from thinkchat.store.conversations import Store
from thinkchat.store.search import Hit, Passage, marks, passages
from thinkchat.support.text import one_line
from thinkchat.tui.host import host, safe
from thinkchat.tui.screens.dialog import Dialog
from thinkchat.tui.screens.picker import Picker
from thinkchat.tui.widgets.editors import LineInput

_PAGE, _PAUSE_S = 50, 0.08


class SearchScreen(Dialog[Hit]):
    AUTO_FOCUS = "LineInput"
    BINDINGS: ClassVar[list[BindingType]] = Picker.BINDINGS

    def __init__(self, store: Store, query: str) -> None:
        super().__init__("Search", "wide search")
        self.words = LineInput(query, placeholder="Words to find in any conversation", compact=True)
        self._store, self._list = store, OptionList(compact=True)
        self._list.can_focus = False
        self._found: list[Passage] = []
        self._found_for, self._limit = "", _PAGE

    def body(self) -> ComposeResult:
        yield from (self.words, self._list)

    def on_input_changed(self) -> None:
        self._limit = _PAGE
        self.run_worker(self._find_soon, exclusive=True)  # type: ignore[arg-type]

    async def _find_soon(self) -> None:
        await asyncio.sleep(_PAUSE_S)
        await self._find()

    async def _find(self) -> None:
        query, length = self.words.value, max(40, self._list.size.width * 3 // 2)
        highlighted = self._list.highlighted if query == self._found_for else 0
        with host(self).toasting():
            found = await asyncio.to_thread(passages, self._store, query, self._limit, length)
            self._found, self._found_for = found, query
            nothing = [Option(safe("Nothing matches.", "$muted"), disabled=True)]
            options = [Option(_row(passage, query)) for passage in found]
            self._list.set_options((options or nothing) if query.strip() else [])
            self._list.highlighted = (highlighted or 0) if found else None
            count = f"{len(found)}+" if len(found) == self._limit else len(found)
            self.frame.border_title = f"Search: {count} found" if found else "Search"

    def action_move(self, action: str) -> None:
        getattr(self._list, f"action_{action}")()

    def on_option_list_option_highlighted(self, event: OptionList.OptionHighlighted) -> None:
        if event.option_index == self._limit - 1:
            self._limit += _PAGE
            self.run_worker(self._find, exclusive=True)  # type: ignore[arg-type]

    async def on_input_submitted(self) -> None:
        if self._found_for != self.words.value:
            await self._find()
        self.on_option_list_option_selected()

    def on_option_list_option_selected(self) -> None:
        if self._found and self._list.highlighted is not None:
            self.finish(self._found[self._list.highlighted].hit)


def _marked(text: str, query: str, style: str = "") -> Content:
    content = safe(text, style)
    for start, end in marks(text, query):
        content = content.stylize("bold underline $warning", start, end)
    return content


def _row(passage: Passage, query: str) -> Content:
    day = time.strftime(" · %Y-%m-%d", time.localtime(passage.created)) if passage.created else ""
    heading = _marked(one_line(passage.hit.title), query, "$primary")
    heading += safe(f" · {passage.place}{day}", "$muted")
    return heading + "\n" + (_marked(passage.text, query) + "\n" if passage.text else "")
