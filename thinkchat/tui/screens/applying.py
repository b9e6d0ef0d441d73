"""The diff of a code block against a file, before it is written."""

import asyncio

from textual.app import ComposeResult
from textual.containers import Horizontal, VerticalScroll
from textual.widgets import Label

from thinkchat.chat.applying import MODES, Change, Mode, Outdated, Proposal, planned
from thinkchat.support.errors import ThinkchatError
from thinkchat.support.files import short_name
from thinkchat.tui.host import bindings, safe
from thinkchat.tui.render.painter import Tint
from thinkchat.tui.screens.dialog import Dialog, button
from thinkchat.tui.widgets.editors import LineInput
from thinkchat.tui.widgets.messages import Line
from thinkchat.tui.widgets.text_view import TextView

_PAUSE_S = 0.15
_COLOURS = {"+": "success", "-": "error", "@": "muted"}


def _tints(diff: str) -> tuple[Tint, ...]:
    tints, start = [], 0
    for line in diff.split("\n"):
        if colour := _COLOURS.get(line[:1]):
            tints.append((start, start + len(line), colour))
        start += len(line) + 1
    return tuple(tints)


def _summary(change: Change) -> str:
    signs = [line[:1] for line in change.diff.split("\n")]
    way = "a new file" if change.before is None else change.mode or "as a patch"
    return f"{short_name(change.path)}, {way}: +{signs.count('+')} −{signs.count('-')}"


class ApplyScreen(Dialog[Change]):
    """Writes only the change that it shows, and closes with it."""

    AUTO_FOCUS = "LineInput"
    BINDINGS = bindings(
        {"ctrl+s": "apply", "ctrl+t": "next_mode", "up": "scroll(-1)", "down": "scroll(1)"}
        | {"pageup": "scroll(-15)", "pagedown": "scroll(15)"}
    )

    def __init__(self, proposal: Proposal) -> None:
        super().__init__("Write to a file", "reading wide")
        self._proposal = proposal
        self._file = LineInput(proposal.name, placeholder="Its path", compact=True)
        self._summary, self._diff = Line("lead"), TextView("plain")
        self._scroller = VerticalScroll(self._diff, can_focus=False)
        self._mode: Mode | None = None
        self._shown: tuple[str, Change] | None = None

    def body(self) -> ComposeResult:
        yield Horizontal(Label("File"), self._file, classes="field")
        yield from (self._summary, self._scroller)
        ways = [] if self._proposal.hunks else [button("^t Another way", "screen.next_mode")]
        yield Horizontal(*ways, button("enter Write", "screen.apply", True), classes="buttons")

    def on_mount(self) -> None:
        self._plan()

    def on_input_changed(self) -> None:
        self._mode = None
        self._plan()

    def _plan(self, lead: str = "") -> None:
        async def show() -> None:
            await asyncio.sleep(_PAUSE_S)
            name = self._file.value
            try:
                change = await asyncio.to_thread(planned, self._proposal, name, self._mode)
            except ThinkchatError as error:
                self._summary.show(safe(lead + str(error), "$warning"))
                self._diff.show(self._proposal.code)
                return
            self._summary.show(safe(lead, "$warning") + safe(_summary(change), "bold"))
            self._diff.show(change.diff, _tints(change.diff))
            self._shown, self._mode = (name, change), change.mode

        self._shown = None
        self.run_worker(show, exclusive=True)  # type: ignore[arg-type]

    def action_next_mode(self) -> None:
        self._mode = MODES[(MODES.index(self._mode or MODES[0]) + 1) % len(MODES)]
        self._plan()

    def action_scroll(self, rows: int) -> None:
        self._scroller.scroll_relative(y=rows, animate=False)

    def action_apply(self) -> None:
        if not (self._shown and self._shown[0] == self._file.value and self.is_active):
            return
        try:
            self._shown[1].write()
        except Outdated:
            self._plan("The file has changed, so nothing was written. This is the diff now.\n")
        except ThinkchatError as error:
            self._summary.show(safe(str(error), "$error"))
        else:
            self.finish(self._shown[1])

    on_input_submitted = action_apply
