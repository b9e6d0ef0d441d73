"""Two replies to one message, side by side."""

from functools import cached_property, partial

from textual.app import ComposeResult
from textual.containers import Container, Vertical, VerticalScroll
from textual.content import Content
from textual.screen import Screen
from textual.widgets import Select

from thinkchat.chat.live import LiveReply
from thinkchat.chat.workspace import Workspace
from thinkchat.core import figures
from thinkchat.core.prefill import BASELINE, Preset
from thinkchat.generate.presets import PresetLibrary
from thinkchat.support.text import one_line
from thinkchat.tui.host import Commands, Keyed, draw_while_live, host, safe
from thinkchat.tui.screens.presets import fill_blanks
from thinkchat.tui.widgets import bars
from thinkchat.tui.widgets.messages import ReplyView
from thinkchat.tui.widgets.text_view import TextView


class Side(Vertical):
    def __init__(
        self, number: int, live: LiveReply, preset: Preset, library: PresetLibrary
    ) -> None:
        super().__init__()
        self.preset = preset
        self.reply, self.diff = (ReplyView(live.shown, bare=True), TextView("plain", "diff"))
        self.scroller = VerticalScroll(self.reply, self.diff)
        offered = dict.fromkeys([BASELINE, preset, *library.presets.values()])
        options = [(safe(f"{number}  {option.label}"), option) for option in offered]
        self.picker = Select(options, value=preset, allow_blank=False, compact=True)
        self._figures = bars.TextBar("status"), bars.TextBar("status")

    def compose(self) -> ComposeResult:
        yield from (self.picker, self.scroller, *self._figures)

    def draw(self, live: LiveReply) -> None:
        so_far, reply = live.so_far, live.so_far.reply
        self.reply.show(live.shown)
        if so_far.progress:
            self._figures[0].show(bars.progress_bar("reading the prompt", so_far.progress))
        elif so_far.waiting or not (so_far.capabilities or so_far.done):
            self._figures[0].show(safe("waiting for its turn…"))
        else:
            self._figures[0].show(bars.reply_figures(reply))
        timing, first = reply.timing, figures.seconds(reply.timing.first_token_s)
        pace = f"{figures.seconds(timing.wall_s)}{' shared' if timing.shared else ''}"
        self._figures[1].show(safe(f"{pace}  first token {first}  {figures.speed(reply)} tok/s"))


class CompareScreen(Keyed, Screen[None]):
    """Shows two replies as they are written. Both are stored as branches, whichever is kept."""

    SCOPES = ("compare",)
    AUTO_FOCUS = "VerticalScroll"
    HORIZONTAL_BREAKPOINTS = [(0, "stacked"), (100, "beside")]  # noqa: RUF012

    def __init__(
        self,
        workspace: Workspace,
        library: PresetLibrary,
        replies: list[LiveReply],
        presets: list[Preset],
    ) -> None:
        super().__init__()
        self.replies = replies
        self.sides = [Side(at + 1, replies[at], presets[at], library) for at in range(2)]
        self._workspace = workspace
        self._header, self._strip = bars.TextBar("header"), bars.TextBar("strip")
        self._keys = bars.KeyBar()
        self._diffed: list[str] = []

    def compose(self) -> ComposeResult:
        yield from (self._header, Container(*self.sides, id="sides"), self._strip, self._keys)

    @cached_property
    def commands(self) -> Commands:
        return {
            "keep_left": partial(self._keep, 0),
            "keep_right": partial(self._keep, 1),
            "diff": self._toggle_diff,
            "source": self._toggle_source,
            "rerun": self._rerun,
            "hurry": self._hurry,
            "leave": self._leave,
        }

    def on_mount(self) -> None:
        question = one_line(self.replies[0].question.visible, 200)
        self._header.show(safe("Compare  ", "bold $primary") + safe(question))
        self._follow()

    def _follow(self) -> None:
        async def frames() -> None:
            await draw_while_live(self.replies, self._draw)
            await self._workspace.current.settle()
            self._draw()

        for side in self.sides:
            side.scroller.anchor()
        self.run_worker(frames, exclusive=True)  # type: ignore[arg-type]

    def _draw(self) -> None:
        for side, reply in zip(self.sides, self.replies, strict=True):
            side.draw(reply)
        deltas = figures.differences(*(live.so_far.reply for live in self.replies))
        parts = [
            safe(f"{label} ") + safe(value, "bold $foreground") for label, value in deltas.items()
        ]
        busy = bool(self._workspace.current.live)
        title = safe("2 vs 1, so far" if busy else "2 vs 1", "$primary")
        self._strip.show(Content("  ").join([title, *parts]))
        middle = ("hurry", "answer now") if busy else ("rerun", "again")
        keep = ("keep_left", "keep"), ("keep_right", "keep")
        self._keys.offer(*keep, ("diff", "diff"), middle, ("leave", "stop" if busy else "back"))
        if self.has_class("diffing"):
            self._draw_diff()

    def _draw_diff(self) -> None:
        answers = [live.node.content for live in self.replies]
        if answers != self._diffed:
            self._diffed, changes = answers, figures.changed_words(*answers)
            for side, text, spans, colour in zip(
                self.sides, answers, changes, ("error", "success"), strict=True
            ):
                side.diff.show(text or "(no answer)", tuple((*span, colour) for span in spans))

    def on_select_changed(self, event: Select.Changed) -> None:
        side = next(side for side in self.sides if side.picker is event.select)
        if isinstance(event.value, Preset) and event.value != side.preset:
            side.preset = event.value
            side.scroller.focus()
            host(self).do("rerun")

    async def _rerun(self) -> None:
        self._workspace.stop()
        await self._workspace.current.settle()
        presets = [await fill_blanks(host(self), side.preset) for side in self.sides]
        if all(presets) and self.is_active:
            question = self.replies[0].question
            self.replies = self._workspace.answer(question, list(filter(None, presets)))
            self._follow()

    def _toggle_diff(self) -> None:
        self.toggle_class("diffing")
        self._draw()

    def _toggle_source(self) -> None:
        for side in self.sides:
            side.reply.toggle_source()

    def _hurry(self) -> None:
        for reply in self._workspace.current.live:
            reply.answer_now()

    async def _keep(self, index: int) -> None:
        """The kept side may still be writing: it is let finish, and the other is stopped."""
        self.replies[1 - index].stop()
        if not self.replies[index].so_far.done:
            self.app.notify(f"Side {index + 1} is kept, once it has finished.")
        await self._workspace.current.settle()
        if self.is_active:
            self._workspace.switch_to(self.replies[index].id)
            self.dismiss()

    def _leave(self) -> None:
        if self._workspace.current.live:
            self._workspace.stop()
        elif self.is_active:
            self.dismiss()
