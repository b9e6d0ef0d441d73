"""The open conversation. Only a window of it is mounted; the rest is paged in from the store."""

import gc
from collections.abc import Collection, Sequence
from dataclasses import replace
from itertools import takewhile
from typing import cast

from textual import events
from textual.containers import VerticalScroll
from textual.content import Content
from textual.geometry import Region
from textual.message import Message
from textual.widget import Widget
from textual.widgets import Static

from thinkchat.core.messages import Origin
from thinkchat.core.node import MessageState, Node
from thinkchat.support.errors import ThinkchatError
from thinkchat.support.text import common_prefix
from thinkchat.tui.host import Keyed, host, safe
from thinkchat.tui.internals import forget_drawn_rows
from thinkchat.tui.widgets.messages import MessageView, QuestionView, ReplyView, ResultView

PAGE = 12
MOST_MOUNTED = 36
_COLUMN = 104
_COLLECT_AFTER_S = 0.5  # What replaces the dropped messages is drawn first.
_INTRODUCTION = [
    ("send", "send a message"),
    ("prefill", "write a prefill, or a line into a running thought"),
    ("cycle_preset", "cycle presets: skip the reasoning, or steer it"),
    ("compare", "compare the reply with and without the prefill"),
    ("inspect", "see the exact prompt, and what was cached"),
    ("help", "all the keys"),
]


class MessageList(Keyed, VerticalScroll):
    SCOPES = ("message",)
    FOCUS_ON_CLICK = False  # Or typing after a click would set off the one-letter actions.

    class EdgeReached(Message):
        """The messages before or after this one are wanted."""

        def __init__(self, edge: MessageView, older: bool) -> None:
            super().__init__()
            self.edge, self.older = edge, older

    class Pointed(Message):
        """Another sentence is picked, or none any more."""

    def __init__(self) -> None:
        super().__init__()
        self.selected: MessageView | None = None
        self.pointed: ReplyView | None = None  # The reply in which a sentence is picked.

    @property
    def views(self) -> list[MessageView]:
        return [child for child in self.children if isinstance(child, MessageView)]

    @property
    def chosen(self) -> MessageView:
        """The selected message, or else the last."""
        if not (views := self.views):
            raise ThinkchatError("There is no message yet.")
        return self.selected if self.selected in views else views[-1]

    @property
    def chosen_reply(self) -> Node:
        if self.chosen.node.role != "assistant":
            raise ThinkchatError("Select one of the model's replies first.")
        return self.chosen.node

    def _introduction(self) -> Static:
        actions = host(self).keymap.actions
        lines = [
            safe("thinkchat", "bold $primary"),
            safe("You write into the model's thought.\n", "$muted"),
        ]
        lines += [
            safe(f"{actions[name].label:>6}  ", "$accent") + text for name, text in _INTRODUCTION
        ]
        return Static(Content("\n").join(lines), id="introduction")

    async def load(
        self, page: list[MessageState], select: int | None = None, query: str = ""
    ) -> None:
        """Show these messages, from their end or from `select`, in which `query` is marked."""
        mounted = self.views
        ids = [view.node.id for view in mounted]
        first = ids.index(page[0].node.id) if page and page[0].node.id in ids else len(ids)
        shared = common_prefix(ids[first:], [shown.node.id for shown in page])
        kept = mounted[first : first + shared]
        fresh: list[Widget] = list(map(_view, page[shared:]))
        self.select(None)
        with self.app.batch_update():
            self.update(page[:shared])
            await self._drop([child for child in self.children if child not in kept])
            await self.mount_all(fresh if page else [self._introduction()])
        self.set_class(not page, "empty")
        if self.scroll_y < 0 and (select or not page):
            self.scroll_y = 0  # A short conversation is anchored by scrolling past the top.
        if chosen := next((view for view in self.views if view.node.id == select), None):
            self.release_anchor()
            self.select(chosen, scroll=False)
            chosen.mark(query)
            self.call_after_refresh(self._scroll_to_selected)
        else:
            self.anchor(bool(page))

    def update(self, page: list[MessageState]) -> None:
        """Bring those of these messages that are mounted up to date."""
        latest = {shown.node.id: shown for shown in page}
        for view in self.views:
            view.show(latest.get(view.node.id, view.shown))

    def mark_changed(self, changed: Collection[Origin]) -> None:
        for view in self.views:
            view.mark_changed(changed)

    def follow(self, shown: MessageState) -> None:
        for view in self.views[-1:]:
            if view.node.id == shown.node.id:
                view.show(replace(shown, branch=view.shown.branch))

    async def _drop(self, views: Sequence[Widget]) -> None:
        if self.pointed in views:
            self.point(None)
        await self.remove_children(views)
        forget_drawn_rows()
        # Widgets are circles, and dozens would pile up before Python looked for them.
        if any(isinstance(view, MessageView) for view in views):
            self.set_timer(_COLLECT_AFTER_S, lambda: gc.collect())

    def select(self, view: MessageView | None, scroll: bool = True) -> None:
        if self.selected:
            self.selected.remove_class("selected").mark("")
        self.selected = view
        if view:
            view.add_class("selected")
            if scroll:
                self.scroll_to_widget(view, animate=False)

    def point(self, view: ReplyView | None, place: tuple[int, int] | None = None) -> None:
        """Pick this range of a reply's thought, and keep it in view."""
        before, self.pointed = self.pointed, view
        if before and before is not view:
            before.reasoning.point_at(None)
        if view:
            view.point_at(place)
            self.release_anchor()
            self.call_after_refresh(self._scroll_to_point)
        elif before and before.shown.live:
            self.anchor()
        if before or view:
            self.post_message(self.Pointed())

    def _scroll_to_point(self) -> None:
        if (view := self.pointed) and view.is_attached:
            rows = view.reasoning.rows_of_point()
            top = view.virtual_region.y + view.reasoning.virtual_region.y + rows.start
            self.scroll_to_region(Region(0, max(0, top - 1), 1, len(rows) + 2), animate=False)

    def _scroll_to_selected(self) -> None:
        """To the first word that a search has found in it, if there is one."""
        if not (view := self.selected):
            return
        if found := view.first_mark():
            holders = takewhile(lambda holder: holder is not self, found[0].ancestors_with_self)
            row = found[1] + sum(cast(Widget, holder).virtual_region.y for holder in holders)
            self.call_after_refresh(self.scroll_to, y=row - self.size.height // 3, animate=False)
        else:
            self.scroll_to_widget(view, animate=False)

    def step(self, by: int) -> bool:
        """Move the selection; false if it would pass the last message."""
        views = self.views
        index = views.index(self.selected) + by if self.selected in views else len(views) - 1
        if 0 <= index < len(views):
            self.select(views[index])
        if index <= 1 or index >= len(views) - 2:
            self._reach(older=by < 0)
        return index < len(views)

    def on_focus(self) -> None:
        if not self.selected and self.views:
            self.select(self.views[-1], scroll=False)

    def on_mouse_down(self, event: events.MouseDown) -> None:
        under = event.widget.ancestors_with_self if event.widget else []
        if view := next((widget for widget in under if isinstance(widget, MessageView)), None):
            self.select(view, scroll=False)

    def on_resize(self) -> None:
        side = max(1, (self.outer_size.width - _COLUMN) // 2)
        self.styles.padding = (0, side)

    def watch_scroll_y(self, old_value: float, new_value: float) -> None:
        super().watch_scroll_y(old_value, new_value)
        older = new_value < old_value
        at_edge = new_value <= 0 if older else new_value >= self.max_scroll_y
        if at_edge and self.max_scroll_y:
            self._reach(older)

    def _reach(self, older: bool) -> None:
        if views := self.views:
            self.post_message(self.EdgeReached(views[0 if older else -1], older))

    async def extend(self, page: list[MessageState], edge: MessageView, older: bool) -> None:
        """Mount messages beyond the edge, and drop as many as need be at the far end."""
        views = self.views
        if not page or edge is not views[0 if older else -1]:
            return
        self.release_anchor()
        place = edge.virtual_region.y - self.scroll_y
        extra = max(0, len(views) + len(page) - MOST_MOUNTED)
        far = views[len(views) - extra :] if older else views[:extra]
        with self.app.batch_update():
            await self.mount_all(map(_view, page), before=0 if older else None)
            await self._drop([] if any(view.shown.live for view in far) else far)
        self.call_after_refresh(
            lambda: self.scroll_to(y=edge.virtual_region.y - place, animate=False, immediate=True)
        )


def _view(shown: MessageState) -> MessageView:
    if shown.node.role == "tool":
        return ResultView(shown)
    return ReplyView(shown) if shown.node.role == "assistant" else QuestionView(shown)
