"""The open conversation. Only a window of it is mounted; the rest is paged in from the store."""

import asyncio
from collections.abc import Sequence

from textual import events
from textual._styles_cache import StylesCache
from textual.containers import VerticalScroll
from textual.content import Content
from textual.widget import Widget
from textual.widgets import Static

from thinkchat.chat.session import Session
from thinkchat.tui.host import Keyed, host, safe
from thinkchat.tui.widgets.messages import MessageView, QuestionView, ReplyView
from thinkchat.turn import Message

PAGE = 12
MOST_MOUNTED = 36
_COLUMN = 104
_INTRODUCTION = [
    ("send", "send a message"),
    ("cycle_preset", "cycle presets: skip the reasoning, or steer it"),
    ("compare", "compare baseline and primed, side by side"),
    ("inspect", "see the exact prompt, and what was cached"),
    ("help", "all the keys"),
]


class Transcript(Keyed, VerticalScroll):
    SCOPES = ("message",)
    FOCUS_ON_CLICK = False  # Or typing after a click would set off the one-letter actions.

    def __init__(self, session: Session) -> None:
        super().__init__()
        self.selected: MessageView | None = None
        self._session = session
        self._changing = asyncio.Lock()

    @property
    def views(self) -> list[MessageView]:
        return [child for child in self.children if isinstance(child, MessageView)]

    def _view(self, message: Message) -> MessageView:
        siblings = self._session.siblings(message)
        branch = siblings.index(message.id) + 1, len(siblings)
        return (QuestionView if message.role == "user" else ReplyView)(message, branch)

    def _introduction(self) -> Static:
        actions = host(self).keymap.actions
        lines = [
            safe("thinkchat", "bold $primary"),
            safe("You write the start of the thought.\n", "$muted"),
        ]
        lines += [
            safe(f"{actions[name].label:>6}  ", "$accent") + text for name, text in _INTRODUCTION
        ]
        return Static(Content("\n").join(lines), id="introduction")

    async def load(self, select: int | None = None) -> None:
        """Show the end of the current branch, or the part around `select`. Views are reused."""
        async with self._changing:
            session = self._session
            messages = session.page(PAGE, select)
            mounted = self.views
            ids = [view.message.id for view in mounted]
            first = ids.index(messages[0].id) if messages and messages[0].id in ids else len(ids)
            shared = 0
            for view, message in zip(mounted[first:], messages, strict=False):
                if view.message.id != message.id:
                    break
                shared += 1
            kept = mounted[first : first + shared]
            fresh: list[Widget] = [self._view(message) for message in messages[shared:]]
            self.select(None)
            with self.app.batch_update():
                await self._drop([child for child in self.children if child not in kept])
                await self.mount_all(fresh if messages else [self._introduction()])
            self.set_class(not messages, "empty")
            if self.scroll_y < 0 and (select or not messages):
                self.scroll_y = 0  # A short conversation is anchored by scrolling past the top.
            if chosen := next((view for view in self.views if view.message.id == select), None):
                self.release_anchor()
                self.call_after_refresh(self.select, chosen)
            else:
                self.anchor(bool(messages))

    async def _drop(self, views: Sequence[Widget]) -> None:
        await self.remove_children(views)
        # This cache of Textual's keeps the drawn rows of a thousand removed widgets alive.
        StylesCache.get_inner_outer.cache_clear()

    def select(self, view: MessageView | None, scroll: bool = True) -> None:
        if self.selected:
            self.selected.remove_class("selected")
        self.selected = view
        if view:
            view.add_class("selected")
            if scroll:
                self.scroll_to_widget(view, animate=False)

    def step(self, by: int) -> bool:
        """Move the selection; false if it would pass the last message."""
        views = self.views
        index = views.index(self.selected) + by if self.selected in views else len(views) - 1
        if 0 <= index < len(views):
            self.select(views[index])
        if index <= 1 or index >= len(views) - 2:
            host(self).attempt(lambda: self._turn_page(older=by < 0))
        return index < len(views)

    def on_focus(self) -> None:
        if not self.selected and self.views:
            self.select(self.views[-1], scroll=False)

    def on_mouse_down(self, event: events.MouseDown) -> None:
        under = event.widget.ancestors_with_self if event.widget else []
        if view := next((each for each in under if isinstance(each, MessageView)), None):
            self.select(view, scroll=False)

    def on_resize(self) -> None:
        side = max(1, (self.outer_size.width - _COLUMN) // 2)
        self.styles.padding = (0, side)

    def watch_scroll_y(self, old_value: float, new_value: float) -> None:
        super().watch_scroll_y(old_value, new_value)
        older = new_value < old_value
        at_edge = new_value <= 0 if older else new_value >= self.max_scroll_y
        if at_edge and self.max_scroll_y:
            host(self).attempt(lambda: self._turn_page(older))

    async def _turn_page(self, older: bool) -> None:
        views = self.views
        if self._changing.locked() or not views:
            return
        async with self._changing:
            edge = views[0 if older else -1]
            session = self._session
            if older:
                messages = session.store.path(edge.message.parent, PAGE)
            else:
                messages = session.following(edge.message.id, PAGE)
            if not messages:
                return
            self.release_anchor()
            place = edge.virtual_region.y - self.scroll_y
            extra = max(0, len(views) + len(messages) - MOST_MOUNTED)
            far = views[len(views) - extra :] if older else views[:extra]
            if any(isinstance(view, ReplyView) and view.live for view in far):
                far = []
            with self.app.batch_update():
                await self.mount_all(map(self._view, messages), before=0 if older else None)
                await self._drop(far)
            self.call_after_refresh(
                lambda: self.scroll_to(
                    y=edge.virtual_region.y - place, animate=False, immediate=True
                )
            )
