"""Two replies to one message, side by side."""

import asyncio

from textual.app import ComposeResult
from textual.containers import Container, Vertical, VerticalScroll
from textual.content import Content
from textual.screen import Screen
from textual.widgets import Select

from thinkchat.chat import figures
from thinkchat.chat.difference import changed_words, differences
from thinkchat.chat.library import Library
from thinkchat.chat.preset import BASELINE, Preset
from thinkchat.chat.session import Session
from thinkchat.chat.turns import Turn
from thinkchat.text import one_line
from thinkchat.tui.host import Keyed, host, safe
from thinkchat.tui.runner import Runner
from thinkchat.tui.screens.preset_form import fill_blanks
from thinkchat.tui.widgets import bars
from thinkchat.tui.widgets.messages import ReplyView
from thinkchat.tui.widgets.text_view import TextView


class Side(Vertical):
    def __init__(self, number: int, turn: Turn, preset: Preset, library: Library) -> None:
        super().__init__()
        self.preset = preset
        self.reply, self.diff = ReplyView(turn.message, bare=True), TextView("plain", "diff")
        self.scroller = VerticalScroll(self.reply, self.diff)
        offered = dict.fromkeys([BASELINE, preset, *library.presets.values()])
        options = [(safe(f"{number}  {each.label}"), each) for each in offered]
        self.picker = Select(options, value=preset, allow_blank=False, compact=True)
        self._figures = bars.TextBar("status"), bars.TextBar("status")

    def compose(self) -> ComposeResult:
        yield from (self.picker, self.scroller, *self._figures)

    def draw(self, turn: Turn) -> None:
        generation = turn.generation
        reply, reading = generation.reply, generation.progress
        self.reply.follow(turn.message, live=not generation.done)
        if reading and reading.done < reading.total and not generation.done:
            self._figures[0].show(bars.progress_bar("reading the prompt", reading))
        elif reply.timing.wall_s is None and not generation.done:
            self._figures[0].show(safe("waiting for its turn…"))
        else:
            self._figures[0].show(bars.reply_figures(reply))
        timing, first = reply.timing, figures.seconds(reply.timing.first_token_s)
        pace = f"{figures.seconds(timing.wall_s)}{' shared' * timing.shared}"
        self._figures[1].show(safe(f"{pace}  first token {first}  {figures.speed(reply)} tok/s"))


class CompareScreen(Keyed, Screen[int | None]):
    """Closes with the reply to keep. Both are stored as branches either way."""

    SCOPES = ("compare",)
    AUTO_FOCUS = "VerticalScroll"
    HORIZONTAL_BREAKPOINTS = [(0, "stacked"), (100, "beside")]  # noqa: RUF012

    def __init__(
        self,
        session: Session,
        runner: Runner,
        library: Library,
        turns: list[Turn],
        presets: list[Preset],
    ) -> None:
        super().__init__()
        self.turns = turns
        self.sides = [Side(index + 1, turns[index], presets[index], library) for index in range(2)]
        self._session, self._runner = session, runner
        self._header, self._strip, self._keys = (
            bars.TextBar("header"),
            bars.TextBar("strip"),
            bars.KeyBar(),
        )
        self._idle = asyncio.Event()
        self._diffed: list[str] = []

    def compose(self) -> ComposeResult:
        yield from (self._header, Container(*self.sides, id="sides"), self._strip, self._keys)

    def on_mount(self) -> None:
        self._header.show(
            safe("Compare  ", "bold $primary") + safe(one_line(self.turns[0].question.content, 200))
        )
        host(self).attempt(self._run)

    async def _run(self) -> None:
        self._idle.clear()
        self._runner.start(self.turns)
        for side in self.sides:
            side.scroller.anchor()
        await self._runner.follow(self._draw)
        self._draw()
        for problem in {turn.unsaved for turn in self.turns if turn.unsaved}:
            self.app.notify(problem, severity="error")
        self._idle.set()

    def _draw(self) -> None:
        for side, turn in zip(self.sides, self.turns, strict=True):
            side.draw(turn)
        deltas = differences(*(turn.generation.reply for turn in self.turns))
        parts = [
            safe(f"{label} ") + safe(value, "bold $foreground") for label, value in deltas.items()
        ]
        self._strip.show(Content("  ").join([safe("2 vs 1", "$primary"), *parts]))
        busy = bool(self._runner.turns)
        middle = ("hurry", "answer now") if busy else ("rerun", "again")
        keep = ("keep_left", "keep"), ("keep_right", "keep")
        self._keys.offer(*keep, ("diff", "diff"), middle, ("leave", "stop" if busy else "back"))
        if self.has_class("diffing"):
            self._draw_diff()

    def _draw_diff(self) -> None:
        answers = [turn.generation.answer for turn in self.turns]
        if answers != self._diffed:
            self._diffed, changes = answers, changed_words(*answers)
            for side, text, spans, colour in zip(
                self.sides, answers, changes, ("error", "success"), strict=True
            ):
                side.diff.show(text or "(no answer)", tuple((*span, colour) for span in spans))

    async def _halt(self) -> None:
        self._runner.stop()
        await self._idle.wait()

    def on_select_changed(self, event: Select.Changed) -> None:
        side = next(each for each in self.sides if each.picker is event.select)
        if isinstance(event.value, Preset) and event.value != side.preset:
            side.preset = event.value
            side.scroller.focus()
            host(self).attempt(self.do_rerun)

    async def do_rerun(self) -> None:
        await self._halt()
        presets = [await fill_blanks(host(self), side.preset) for side in self.sides]
        if all(presets) and self._idle.is_set():
            self.turns = self._session.answer(self.turns[0].question, list(filter(None, presets)))
            await self._run()

    def do_diff(self) -> None:
        self.toggle_class("diffing")
        self._draw()

    def do_hurry(self) -> None:
        for turn in self._runner.turns:
            turn.generation.answer_now()

    async def _keep(self, index: int) -> None:
        """The kept side may still be writing: it is let finish, and the other is stopped."""
        self.turns[1 - index].generation.stop()
        await self._idle.wait()
        if self.is_active:
            self.dismiss(self.turns[index].message.id)

    async def do_keep_left(self) -> None:
        await self._keep(0)

    async def do_keep_right(self) -> None:
        await self._keep(1)

    def do_leave(self) -> None:
        if self._runner.turns:
            self._runner.stop()
        elif self.is_active:
            self.dismiss(None)
