"""The main screen: passes what its widgets post to the workspace, and draws what that changes."""

import asyncio
import contextlib
from functools import cached_property, partial
from typing import TYPE_CHECKING

from textual import events
from textual.app import ComposeResult
from textual.containers import Horizontal
from textual.message import Message
from textual.screen import Screen
from textual.timer import Timer

from thinkchat.chat.workspace import (
    BranchChanged,
    Change,
    LineReturned,
    ListChanged,
    Problem,
    Returned,
    Switched,
    Workspace,
)
from thinkchat.core.prefill import BASELINE, Preset
from thinkchat.core.reply import Reply
from thinkchat.store.conversations import Draft
from thinkchat.support.errors import ThinkchatError
from thinkchat.tui.host import Commands, Keyed, draw_while_live, host
from thinkchat.tui.status import Status
from thinkchat.tui.widgets.composer import Composer
from thinkchat.tui.widgets.editors import LineEditor
from thinkchat.tui.widgets.message_list import PAGE, MessageList
from thinkchat.tui.widgets.messages import Line
from thinkchat.tui.widgets.sidebar import Sidebar

if TYPE_CHECKING:
    from thinkchat.generate.presets import PresetLibrary
    from thinkchat.tui.commands.drafting import Drafting
    from thinkchat.tui.commands.steering import Intervening
    from thinkchat.tui.commands.working import Calling

_SIDEBAR_FROM, _SIDEBAR_STAYS_FROM, _SIDEBAR_BESIDE_FROM = 150, 120, 100
_DRAFT_SAVE_S, _LOOK_AT_FILES_S = 0.4, 1.0
_FIRST_PAINT_S = 0.1  # For the first frame to reach the terminal before more is imported.


class WorkspaceChanged(Message):
    def __init__(self, change: Change) -> None:
        super().__init__()
        self.change = change


class ChatScreen(Keyed, Screen[None]):
    SCOPES = ("chat",)
    AUTO_FOCUS = "#message"
    HORIZONTAL_BREAKPOINTS = [(0, "narrow"), (70, "snug"), (_SIDEBAR_BESIDE_FROM, "roomy")]  # noqa: RUF012
    VERTICAL_BREAKPOINTS = [(0, "short"), (32, "tall")]  # noqa: RUF012

    def __init__(self, workspace: Workspace, preset: Preset) -> None:
        super().__init__()
        self.workspace, self._first_preset = workspace, preset
        self.sidebar, self.messages, self.composer = Sidebar(), MessageList(), Composer()
        self.composer.editor.offer = lambda text: self.drafting.slash.offers(text)
        self.status, self.hint = Status(workspace), Line("hint")
        self.problems = Line("failure")
        self._draft_owner = workspace.current  # Whose draft the editors hold.
        self._shown_leaf: object = None
        self._draft_timer: Timer | None = None

    @cached_property
    def commands(self) -> Commands:
        """Imported after the first paint, to keep the launch quick."""
        from thinkchat.tui.commands import conversations, models, viewing, working, writing
        from thinkchat.tui.commands.drafting import Prefilling

        app, workspace, composer = host(self), self.workspace, self.composer
        drafting = self.drafting
        writer = writing.Writing(app, workspace, composer, self.messages, self.library, drafting)
        viewer = viewing.Viewing(
            app, workspace, composer, self.messages, self.library, writer.edit_reply
        )
        return {
            **drafting.commands,
            **writer.commands,
            **viewer.commands,
            **self.intervening.commands,
            **self.calling.commands,
            **working.Applying(app, workspace, composer, self.messages).commands,
            **conversations.Conversations(app, workspace, self.sidebar).commands,
            **Prefilling(app, workspace, composer, self.library).commands,
            **models.Models(app, workspace).commands,
            "send": lambda: (self.intervening.submit if self._in_line else writer.send)(),
            "stop": self._stop_or_go_back,
            "select": self._select,
            "previous_message": partial(self._step, -1),
            "next_message": partial(self._step, 1),
            "scroll_up": partial(self._turn, up=True),
            "scroll_down": partial(self._turn, up=False),
            "sidebar": self._toggle_sidebar,
        }

    @cached_property
    def drafting(self) -> "Drafting":
        from thinkchat.tui.commands.drafting import Drafting

        return Drafting(
            host(self), self.workspace, self.composer, self.hint, self.problems, self.library
        )

    @cached_property
    def intervening(self) -> "Intervening":
        from thinkchat.tui.commands.steering import Intervening

        return Intervening(host(self), self.workspace, self.composer, self.messages)

    @cached_property
    def calling(self) -> "Calling":
        from thinkchat.tui.commands.working import Calling

        return Calling(host(self), self.workspace, self.intervening)

    @cached_property
    def library(self) -> "PresetLibrary":
        from thinkchat.generate.presets import PresetLibrary

        library = PresetLibrary()
        for problem in library.problems:
            self.app.notify(problem, severity="warning")
        return library

    def compose(self) -> ComposeResult:
        status = self.status
        yield status.header
        yield Horizontal(self.sidebar, self.messages)
        yield from (status.failure, status.queue, self.hint, self.problems, self.composer)
        yield from (status.tokens, status.pace, status.keys)

    def on_mount(self) -> None:
        self.workspace.listener = self._hear
        self.sidebar.display = self.app.size.width >= _SIDEBAR_FROM
        self.workspace.find_tools()
        host(self).attempt(self._take_default)
        chosen = self._first_preset not in (BASELINE, self.composer.default)
        first = self._first_preset if chosen else None
        host(self).attempt(partial(self._restore_draft, first, override=True))
        self.post_message(WorkspaceChanged(Switched()))
        self.call_after_refresh(self.set_timer, _FIRST_PAINT_S, self._start)

    def _start(self) -> None:
        from thinkchat.tui.commands.models import Models

        host(self).attempt(Models(host(self), self.workspace).start)
        self.run_worker(self._watch_files)  # type: ignore[arg-type]

    async def _watch_files(self) -> None:
        """Mark the attached files that have changed on disk."""
        while True:
            await asyncio.sleep(_LOOK_AT_FILES_S)
            attaching = self.drafting.attaching
            before = attaching.outdated
            with contextlib.suppress(ThinkchatError):  # Whatever the user does next will say it.
                await asyncio.to_thread(attaching.look_for_changes)
            self.messages.mark_changed(attaching.changed)
            if before != attaching.outdated:
                self.drafting.draw()

    def on_screen_resume(self) -> None:
        self.call_after_refresh(self._offer_call)

    def _offer_call(self) -> None:
        """Not over what the user is doing: the status then says that a call waits."""
        idle = self.composer.editor.has_focus and not self.composer.editor.text
        if self.status.waiting and idle and self.is_active and not self.workspace.toolbox.starting:
            self.calling.offer()

    def on_unmount(self) -> None:
        with contextlib.suppress(ThinkchatError):
            self._draft_owner.keep_draft()

    # From the workspace

    def _hear(self, change: Change) -> None:
        if isinstance(change, Switched):
            # At once: keys that are already on their way belong to the new conversation.
            self.messages.point(None)
            self._draft_owner.set_draft(self.composer.draft)
            host(self).attempt(self._draft_owner.keep_draft)
            kept = self.composer.preset if self.composer.sticky.value else None
            host(self).attempt(partial(self._restore_draft, kept))
            if not (self.sidebar.list.has_focus or change.showing):
                self._back_to_editor()
        elif isinstance(change, LineReturned) and change.session is self._draft_owner:
            line = self.composer.line
            line.value = "\n".join(filter(None, [change.line, line.value]))
        self._aim()  # At once too: a Tab that follows Enter is meant for the thought.
        self.post_message(WorkspaceChanged(change))

    async def on_workspace_changed(self, message: WorkspaceChanged) -> None:
        current = self.workspace.current
        with host(self).toasting():
            match message.change:
                case Switched(showing, query):
                    await self._show_branch(showing, query)
                    self._list_conversations()
                case BranchChanged(session, showing) if session is current:
                    await self._show_branch(showing)
                case Returned(session, sent) if session is current:
                    if not self.composer.editor.value:
                        self.composer.take_back(sent)
                case LineReturned(session):
                    where = "" if session is current else f" of “{session.conversation.title}”"
                    told = (
                        f"The reply ended before your line joined it. It is in the editor{where}."
                    )
                    self.app.notify(told, severity="warning")
                case ListChanged():
                    self._list_conversations()
                case Problem(text, grave):
                    self.app.notify(text, severity="error" if grave else "warning")
            self._draw_status()
            self._offer_call()

    async def _show_branch(self, showing: int | None, query: str = "") -> None:
        session = self.workspace.current
        if len(session.live) > 1:  # The compare pane covers this screen.
            return
        page = session.shown(session.page(PAGE, showing))
        updated = session.conversation.updated
        moved, self._shown_leaf = self._shown_leaf, (session.id, session.leaf, updated)
        if showing:  # First: while an editor has the focus, its events clear the selection.
            self.set_focus(self.messages, scroll_visible=False)
        if showing or moved != self._shown_leaf:
            await self.messages.load(page, showing, query)
        else:
            self.messages.update(page)
        tail = session.shown(session.page(1)) if showing else page
        replies = [shown.node.reply for shown in tail if shown.node.role != "tool"]
        self.status.last_reply = (replies[-1] if replies else None) or Reply()
        self.status.waiting = session.waiting_call() if tail else None
        if not page and self.messages.has_focus:
            self._back_to_editor()
        if session.live:
            frames = partial(draw_while_live, session.live, self._draw_frame)
            self.run_worker(frames, group="frames", exclusive=True)  # type: ignore[arg-type]

    def _draw_frame(self) -> None:
        for reply in self.workspace.current.live:
            self.messages.follow(reply.shown)
            self._draw_status()

    def _aim(self) -> None:
        session, view = self.workspace.current, self.messages.pointed
        point = view.reasoning.point if view else None
        thinking = session.thinking
        begun = bool(thinking and thinking.so_far.message.reasoning)
        self.composer.aim(point, bool(thinking), bool(session.live), begun)

    def on_message_list_pointed(self) -> None:
        self._draw_status()

    def _draw_status(self) -> None:
        if self.is_attached:
            self._aim()
            places: dict[object, str] = {
                self.sidebar.list: "sidebar",
                self.messages: "message",
                self.composer.editor: "editor",
                None: "editor",
            }
            line = "sentence" if self.messages.pointed else "line"
            self.status.draw(places.get(self.focused, line if self._in_line else "prefill"))

    @property
    def _in_line(self) -> bool:
        return isinstance(self.focused, LineEditor)

    def _list_conversations(self) -> None:
        sidebar, workspace = self.sidebar, self.workspace
        if sidebar.display:
            listed = workspace.store.conversations(sidebar.limit)
            sidebar.show(listed, workspace.current.id, workspace.writing)

    # Drafts

    def _take_default(self) -> None:
        if self.workspace.config.preset:  # The library is slow to read at launch.
            self.composer.default = self.library.default(self.workspace.config)

    def _restore_draft(self, kept: Preset | None, override: bool = False) -> None:
        """`kept` is a prefill that stays on, unless the conversation has a draft of its own."""
        self._draft_owner = session = self.workspace.current
        draft, composer = session.draft, self.composer
        before, fields = composer.preset, composer.fields
        chosen = self.library.presets.get(draft.preset, BASELINE) if draft.preset else BASELINE
        composer.restore(draft, chosen)
        if kept and kept != composer.default and (override or composer.draft == Draft()):
            composer.preset, composer.sticky.value = kept, True
        if composer.preset == before and not composer.fields:
            composer.fields = fields
            composer.relabel()
        session.set_draft(composer.draft)

    def on_composer_edited(self) -> None:
        if not self.messages.has_focus:
            self.messages.select(None)
        self.workspace.typed(self.composer.draft)
        self._draft_timer = self._draft_timer or self.set_timer(_DRAFT_SAVE_S, self._save_draft)
        editor, showing = self.composer.editor, self.hint.display or self.problems.display
        if "@" in editor.text or editor.text.startswith(("/", "!")) or editor.outputs or showing:
            self._show_hints()

    def _show_hints(self) -> None:
        self.run_worker(self.drafting.show_hints, group="hint", exclusive=True)  # type: ignore[arg-type]

    on_message_editor_offer_moved = _show_hints

    def _save_draft(self) -> None:
        self._draft_timer = None
        # A slow disk must not hold up the next key.
        host(self).attempt(partial(asyncio.to_thread, self._draft_owner.keep_draft))

    # From the other widgets

    def on_paste(self, event: events.Paste) -> None:
        """A paste that no editor had the focus for."""
        event.stop()
        self.composer.editor.focus().post_message(events.Paste(event.text))

    def on_sidebar_outdated(self) -> None:
        host(self).attempt(self._list_conversations)

    def on_sidebar_chosen(self, event: Sidebar.Chosen) -> None:
        with host(self).toasting():
            self.workspace.open(self.workspace.store.find(event.conversation))
            self._back_to_editor()

    async def on_message_list_edge_reached(self, event: MessageList.EdgeReached) -> None:
        session = self.workspace.current
        with host(self).toasting():
            if event.edge not in self.messages.views:
                return
            node = event.edge.node
            older = event.older
            nodes = (
                session.store.path(node.parent, PAGE) if older else session.following(node.id, PAGE)
            )
            await self.messages.extend(session.shown(nodes), event.edge, older)

    def on_descendant_focus(self, event: events.DescendantFocus) -> None:
        if event.widget is not self.messages and not self.messages.has_focus:
            self.messages.select(None)
        if not self._in_line:
            self.messages.point(None)
        self.on_resize()
        self._draw_status()

    def on_resize(self) -> None:
        """In a small window the list covers the conversation, so it shows only while in use."""
        if self.app.size.width < _SIDEBAR_BESIDE_FROM and self.focused is not self.sidebar.list:
            self.sidebar.display = False

    # Commands that only move the focus or the view

    def _back_to_editor(self) -> None:
        if self.app.size.width < _SIDEBAR_STAYS_FROM:
            self.sidebar.display = False
        self.messages.select(None)
        self.set_focus(self.composer.editor)

    def _stop_or_go_back(self) -> None:
        if self.messages.pointed:
            self.messages.point(None)
        elif command := self.drafting.shell.running:
            command.stop()
        elif self.workspace.current.working and not self.sidebar.has_focus_within:
            self.workspace.stop()
        else:
            self._back_to_editor()

    def _select(self) -> None:
        if self.messages.views:
            self.messages.focus()

    def on_message_editor_left_upwards(self) -> None:
        host(self).do("take_back" if self.workspace.current.draft.queue else "select")

    def _step(self, by: int) -> None:
        self.messages.focus()
        if not self.messages.step(by):
            self._back_to_editor()

    def _turn(self, up: bool) -> None:
        scrolled = self.sidebar.list if self.sidebar.list.has_focus else self.messages
        (scrolled.scroll_page_up if up else scrolled.scroll_page_down)(animate=False)

    def _toggle_sidebar(self) -> None:
        sidebar = self.sidebar
        sidebar.display = not sidebar.has_focus_within
        self._list_conversations()
        (sidebar.list if sidebar.display else self.composer.editor).focus()
