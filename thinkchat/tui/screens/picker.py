"""A list to choose from, narrowed by typing."""

import asyncio
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import ClassVar, Generic, TypeVar

from rich.cells import cell_len
from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.content import Content
from textual.widgets import Label, OptionList
from textual.widgets.option_list import Option

from thinkchat.tui.host import safe
from thinkchat.tui.screens.dialog import Dialog
from thinkchat.tui.widgets.inputs import LineInput

T = TypeVar("T")


@dataclass(frozen=True)
class Choice(Generic[T]):
    value: T
    label: str
    detail: str = ""


def _fits_beside(choice: Choice[T]) -> bool:
    return 0 < len(choice.detail) <= 20


def _row(choice: Choice[T], column: int) -> Content:
    gap = " " * max(0, column - cell_len(choice.label)) + "  " if _fits_beside(choice) else "\n"
    return safe(choice.label) + safe(choice.detail and gap + choice.detail, "$muted")


class Picker(Dialog[T]):
    """`fuller` is slow. It runs on a thread, and its list then takes the place of `choices`."""

    AUTO_FOCUS = "LineInput"
    PLACEHOLDER = "Type to filter"
    LABEL_COLUMN = 56  # Details line up after the labels that are no wider than this.
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding(key, f"move('{action}')", show=False)
        for key, action in {
            "up": "cursor_up",
            "down": "cursor_down",
            "pageup": "page_up",
            "pagedown": "page_down",
        }.items()
    ]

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
        self._note = note

    def body(self) -> ComposeResult:
        yield from (self.filter, self.list)
        if self._note:
            yield Label(safe(f"\n{self._note}"), classes="note")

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
        return [
            each for each in self.choices if all(word in each.label.casefold() for word in words)
        ]

    def refill(self, highlight: T | None = None) -> None:
        self._shown = self.matching(self.filter.value)
        beside = [cell_len(each.label) for each in self._shown if _fits_beside(each)]
        column = max((width for width in beside if width <= self.LABEL_COLUMN), default=0)
        options = [Option(_row(each, column)) for each in self._shown]
        nothing = "Looking…" if self._fuller else "Nothing matches."
        self.list.set_options(options or [Option(safe(nothing, "$muted"), disabled=True)])
        values = [each.value for each in self._shown]
        if values:
            self.list.highlighted = values.index(highlight) if highlight in values else 0

    def action_move(self, action: str) -> None:
        getattr(self.list, f"action_{action}")()

    def on_input_changed(self) -> None:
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
