"""The main screen: lays out the widgets and draws the state. Its actions are in handlers/."""

import contextlib
from functools import cached_property
from typing import TYPE_CHECKING

from textual import events
from textual.app import ComposeResult
from textual.containers import Horizontal
from textual.content import Content
from textual.screen import Screen
from textual.timer import Timer

from thinkchat.chat.preset import Preset
from thinkchat.chat.session import Session
from thinkchat.errors import ThinkchatError
from thinkchat.store.conversations import Draft
from thinkchat.text import one_line
from thinkchat.tui.host import Keyed, host, link, safe
from thinkchat.tui.runner import Runner
from thinkchat.tui.widgets import bars
from thinkchat.tui.widgets.composer import Composer
from thinkchat.tui.widgets.messages import Line
from thinkchat.tui.widgets.sidebar import Sidebar
from thinkchat.tui.widgets.transcript import Transcript
from thinkchat.turn import Reply

if TYPE_CHECKING:
    from thinkchat.chat.library import Library
    from thinkchat.tui.handlers.all import Handlers

_SIDEBAR_FROM = 150
_DRAFT_SAVE_S = 0.4
_FIRST_PAINT_S = 0.1  # For the first frame to reach the terminal before more is imported.
_KEYS = {
    "busy": [("stop", "stop"), ("answer_now", "answer now"), ("fold", "fold")],
    "editor": [("send", "send"), ("cycle_preset", "preset"), ("compare", "compare")],
    "message": [
        ("edit", "edit"),
        ("resume", "continue"),
        ("copy_answer", "copy"),
        ("stop", "back"),
    ],
    "sidebar": [("rename", "rename"), ("pin", "pin"), ("delete", "delete"), ("stop", "back")],
}


class ChatScreen(Keyed, Screen[None]):
    SCOPES = ("chat",)
    AUTO_FOCUS = "#message"

    def __init__(self, session: Session, preset: Preset) -> None:
        super().__init__()
        self.session = session
        self.runner = Runner(session, self.draw_status)
        self.sidebar, self.transcript, self.composer = (
            Sidebar(session),
            Transcript(session),
            Composer(),
        )
        self.hint = Line("hint")
        self.first_preset = preset
        self.last_reply = Reply()
        self._header, self._keys = bars.TextBar("header"), bars.KeyBar()
        self._tokens, self._pace = bars.TextBar("status"), bars.TextBar("status")
        self._failure = Line("failure")
        self._draft: tuple[str, Draft] | None = None  # Changed, but not yet stored.
        self._draft_timer: Timer | None = None

    @cached_property
    def handlers(self) -> "Handlers":
        """Imported after the first paint, to keep the launch quick."""
        from thinkchat.tui.handlers.all import make_handlers

        return make_handlers(self)

    @cached_property
    def library(self) -> "Library":
        from thinkchat.chat.library import Library

        library = Library()
        for problem in library.problems:
            self.app.notify(problem, severity="warning")
        return library

    def compose(self) -> ComposeResult:
        yield self._header
        yield Horizontal(self.sidebar, self.transcript)
        yield from (self._failure, self.hint, self.composer)
        yield from (self._tokens, self._pace, self._keys)

    def on_mount(self) -> None:
        self.sidebar.display = self.app.size.width >= _SIDEBAR_FROM
        host(self).attempt(self.restore_draft)
        if self.first_preset.prefill or self.first_preset.budget is not None:
            self.composer.preset, self.composer.sticky.value = self.first_preset, True
        host(self).attempt(self.show_conversation)
        self.call_after_refresh(self.set_timer, _FIRST_PAINT_S, self._start_backend)

    def _start_backend(self) -> None:
        host(self).attempt(self.handlers.backends.start)

    def on_unmount(self) -> None:
        with contextlib.suppress(ThinkchatError):
            self.save_draft()

    async def show_conversation(self, select: int | None = None) -> None:
        await self.transcript.load(select)
        tail = self.session.store.path(self.session.conversation.leaf, 1)
        self.last_reply = tail[0].reply if tail and tail[0].reply else Reply()
        self.sidebar.reload()
        self.draw_status()
        self.runner.warm(self.composer.editor.value)

    @property
    def _draft_key(self) -> str:
        return self.session.conversation.id if self.session.saved else ""

    def restore_draft(self) -> None:
        draft = self.session.store.draft(self._draft_key)
        chosen = self.library.presets.get(draft.preset, Preset()) if draft.preset else Preset()
        self.composer.restore(draft, chosen)

    def save_draft(self) -> None:
        draft, self._draft, self._draft_timer = self._draft, None, None
        if draft:
            self.session.store.keep_draft(*draft)

    def on_text_area_changed(self) -> None:
        self.composer.relabel()
        if not self.transcript.has_focus:
            self.transcript.select(None)
        self._draft = self._draft_key, self.composer.draft
        if not self._draft_timer:
            self._draft_timer = self.set_timer(
                _DRAFT_SAVE_S, lambda: host(self).attempt(self.save_draft)
            )
        self.runner.warm(self._draft[1].text)
        if "@" in self.composer.editor.text or self.hint.display:
            self.handlers.drafts.hint_at_attachments()

    on_checkbox_changed = on_text_area_changed

    def on_paste(self, event: events.Paste) -> None:
        """A paste that no editor had the focus for."""
        event.stop()
        self.composer.editor.focus().post_message(events.Paste(event.text))

    def on_sidebar_chosen(self, event: Sidebar.Chosen) -> None:
        host(self).attempt(lambda: self.handlers.conversations.open_hit(event.hit))

    def on_descendant_focus(self, event: events.DescendantFocus) -> None:
        if event.widget is not self.transcript:
            self.transcript.select(None)
        self.draw_status()

    def draw_status(self) -> None:
        if not self.is_attached:
            return
        runner, capabilities = self.runner, self.runner.capabilities
        reply = runner.turns[-1].generation.reply if runner.turns else self.last_reply
        title = one_line(self.session.conversation.title) or "New conversation"
        model = (
            link(safe(one_line(capabilities.model), "$muted"), "model") if capabilities else None
        )
        self._header.show(link(safe("≡ ", "$primary"), "sidebar") + safe(title, "bold"), model)
        self._tokens.show(self._activity() or bars.token_figures(reply))
        place = safe(capabilities.place, "$primary") if capabilities else None
        self._pace.show(
            bars.pace_figures(reply, capabilities.context if capabilities else None), place
        )
        choose = link(safe("\n[choose a model]", "$primary"), "model")
        self._failure.show(safe(runner.failure) + choose if runner.failure else Content())
        focus = (
            "message"
            if self.transcript.has_focus
            else "sidebar"
            if self.sidebar.list.has_focus
            else "editor"
        )
        offers = [*_KEYS["busy" if runner.turns else focus], ("palette", "commands")]
        self._keys.offer(*offers[:4], ("help", "help"))

    def _activity(self) -> Content | None:
        runner = self.runner
        generation = runner.turns[-1].generation if runner.turns else None
        reading = generation.progress if generation else None
        if generation and reading and reading.done < reading.total:
            return (
                bars.progress_bar("reading the prompt", reading)
                + "  "
                + bars.cached_figure(generation.reply)
            )
        if runner.connecting or (generation and not (generation.capabilities or generation.done)):
            remote = self.session.settings.source.remote
            return safe("connecting…" if remote else "loading the model…", "$evaluated")
        if runner.warming and runner.warming.total > 8:
            return bars.progress_bar("warming up", runner.warming)
        return None
