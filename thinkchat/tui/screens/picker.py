"""Finding something by typing: in a list, among GGUF files, or in all conversations."""

import asyncio
import os
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Generic, TypeVar

from rich.cells import cell_len
from textual import events
from textual.app import ComposeResult
from textual.content import Content
from textual.widgets import Label, OptionList
from textual.widgets.option_list import Option

from thinkchat.models import catalogue
from thinkchat.store.conversations import Store
from thinkchat.store.search import Hit, Passage, marks, passages
from thinkchat.support.records import Record
from thinkchat.support.text import one_line
from thinkchat.tui.host import Host, bindings, host, safe
from thinkchat.tui.screens.dialog import Dialog
from thinkchat.tui.widgets.editors import LineInput

T = TypeVar("T")
_MOVES = {"up": "cursor_up", "down": "cursor_down", "pageup": "page_up", "pagedown": "page_down"}
_PAGE, _PAUSE_S = 50, 0.08


class Choice(Record, Generic[T], frozen=True):
    value: T
    label: str
    detail: str = ""


def _fits_beside(choice: Choice[T]) -> bool:
    return 0 < len(choice.detail) <= 20


def _row(choice: Choice[T], column: int) -> Content:
    gap = " " * max(0, column - cell_len(choice.label)) + "  " if _fits_beside(choice) else "\n"
    return safe(choice.label) + safe(choice.detail and gap + choice.detail, "$muted")


class Picker(Dialog[T]):
    """A list of `choices`, until the slow `fuller` has made a longer one on a thread."""

    AUTO_FOCUS = "LineInput"
    PLACEHOLDER = "Type to filter"
    LABEL_COLUMN = 56  # Details line up after the labels that are no wider than this.

    def __init__(
        self,
        title: str,
        choices: Sequence[Choice[T]],
        current: T | None = None,
        preview: Callable[[T], None] | None = None,
        fuller: Callable[[], Sequence[Choice[T]]] | None = None,
        query: str = "",
        note: str = "",
    ) -> None:
        super().__init__(title, "picker")
        self.choices, self._current, self._preview = choices, current, preview
        self._fuller, self._entered_early = fuller, False
        self.filter = LineInput(query, placeholder=self.PLACEHOLDER, compact=True)
        self.list = OptionList(compact=True)
        self.list.can_focus = False
        self._shown: list[Choice[T]] = []
        self._note, self._filtered_by = note, query

    def body(self) -> ComposeResult:
        yield from (self.filter, self.list)
        if self._note:
            yield Label(safe(f"\n{self._note}"), classes="note")

    def on_key(self, event: events.Key) -> None:
        """As a binding, a move would come after an Enter that arrives with it."""
        if event.key in _MOVES:
            event.stop()
            self.action_move(_MOVES[event.key])

    def on_mount(self) -> None:
        self.refill(self._current)
        if self._fuller:
            self.run_worker(self._fill_up(self._fuller))

    async def _fill_up(self, fuller: Callable[[], Sequence[Choice[T]]]) -> None:
        self.choices = await asyncio.to_thread(fuller)
        self._fuller = None
        self.refill(self.highlighted)
        if self._entered_early:
            self.on_input_submitted()

    @property
    def highlighted(self) -> T | None:
        index = self.list.highlighted
        return self._shown[index].value if index is not None and self._shown else None

    def matching(self, query: str) -> list[Choice[T]]:
        words = query.casefold().split()
        return [row for row in self.choices if all(word in row.label.casefold() for word in words)]

    def refill(self, highlight: T | None = None) -> None:
        self._filtered_by = self.filter.value
        self._shown = self.matching(self.filter.value)
        beside = [cell_len(choice.label) for choice in self._shown if _fits_beside(choice)]
        column = max((width for width in beside if width <= self.LABEL_COLUMN), default=0)
        options = [_row(choice, column) for choice in self._shown]
        nothing = "Looking…" if self._fuller else "Nothing matches."
        self.list.set_options(options or [Option(safe(nothing, "$muted"), disabled=True)])
        values = [choice.value for choice in self._shown]
        if values:
            self.list.highlighted = values.index(highlight) if highlight in values else 0

    def action_move(self, action: str) -> None:
        self._apply_filter()  # News of what was typed may still be on its way.
        getattr(self.list, f"action_{action}")()

    def on_input_changed(self) -> None:
        self._apply_filter()

    def _apply_filter(self) -> None:
        if self.filter.value != self._filtered_by:
            self._entered_early = False
            self.refill()

    def on_input_submitted(self) -> None:
        if (value := self.highlighted) is not None:
            self.finish(value)
        self._entered_early = value is None

    def on_option_list_option_selected(self) -> None:
        self.finish(self.highlighted)

    def on_option_list_option_highlighted(self) -> None:
        if self._preview and self.highlighted is not None:
            self._preview(self.highlighted)


class PathPicker(Picker[Path]):
    """Lists the folder that the typed path leads to, from `place` on."""

    PLACEHOLDER = "Type a name or a path; Tab completes it"
    MOST_ROWS = 500
    BINDINGS = bindings({"tab": "complete"})

    def __init__(self, place: Path) -> None:
        super().__init__(f"GGUF file in {place}", [])
        self._place = place

    def matching(self, query: str) -> list[Choice[Path]]:
        entries = catalogue.entries(self._place, query)[: self.MOST_ROWS]
        return [Choice(path, name) for name, path in entries]

    def action_complete(self) -> None:
        chosen = next((row.label for row in self._shown if row.value == self.highlighted), None)
        self.filter.value = catalogue.completed(self._place, self.filter.value, chosen)
        self.filter.cursor_position = len(self.filter.value)


async def pick_gguf(app: Host) -> Path | None:
    """Browse for a GGUF. A file that is no model is refused, and the choosing goes on."""
    place = Path.cwd()
    while chosen := await app.push_screen_wait(PathPicker(place)):
        if os.path.isdir(chosen):  # noqa: PTH112 (pathlib's can raise)
            place = chosen.resolve()
            continue
        place = chosen.parent.resolve()
        with app.toasting():
            from thinkchat.models.header import read_header

            await asyncio.to_thread(read_header, chosen)
            return place / chosen.name
    return None


class SearchScreen(Dialog[Hit]):
    AUTO_FOCUS = "LineInput"
    BINDINGS = bindings({key: f"move('{action}')" for key, action in _MOVES.items()}, True)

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
            options = [Option(_passage_row(passage, query)) for passage in found]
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


def _passage_row(passage: Passage, query: str) -> Content:
    day = time.strftime(" · %Y-%m-%d", time.localtime(passage.created)) if passage.created else ""
    heading = _marked(one_line(passage.hit.title), query, "$primary")
    heading += safe(f" · {passage.place}{day}", "$muted")
    return heading + "\n" + (_marked(passage.text, query) + "\n" if passage.text else "")
