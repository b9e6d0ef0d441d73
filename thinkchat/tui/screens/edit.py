"""Editing a message, or cutting and rewriting a reply."""

from dataclasses import dataclass
from typing import Literal

from rich.text import Text
from textual import events
from textual.app import ComposeResult
from textual.containers import Horizontal
from textual.geometry import Region
from textual.strip import Strip
from textual.widgets import Label

from thinkchat.chat.resuming import continued, revised
from thinkchat.core.messages import Written
from thinkchat.core.node import Node
from thinkchat.core.prefill import Prefill
from thinkchat.support.text import one_line
from thinkchat.tui.host import bindings, host, safe
from thinkchat.tui.render.painter import author_tints
from thinkchat.tui.screens.dialog import Dialog, button
from thinkchat.tui.widgets.editors import ExactArea, HoldingArea, Tick

_QUESTION_CHARS = 600


@dataclass(frozen=True)
class Edit:
    """What to do with an edited reply. `kept` is the part of the `whole` that it is done with."""

    action: Literal["continue", "save", "preset"]
    whole: Prefill
    kept: Prefill


class _TintedArea(ExactArea):
    """Tints what the model did not write, which includes all that is typed here."""

    def __init__(self, written: Written) -> None:
        super().__init__(written.text, compact=True)
        self._written = written.replace(text=self.text)

    def render_lines(self, crop: Region) -> list[Strip]:
        if (text := self.text) != self._written.text:
            self._written = revised(self._written, text)
        return super().render_lines(crop)

    def get_line(self, line_index: int) -> Text:
        line = super().get_line(line_index)
        start = sum(map(len, self.document.lines[:line_index])) + line_index
        for low, high, name in author_tints(self._written.between(start, start + len(line))):
            line.stylize(host(self).painter.style(name), low, high)
        return line


class EditQuestion(Dialog[str]):
    BINDINGS = bindings({"ctrl+s": "send"})

    def __init__(self, message: Node) -> None:
        super().__init__("Edit the message: it is sent as a new branch", "wide edit")
        self.text = HoldingArea(message.typed, compact=True)

    def body(self) -> ComposeResult:
        yield self.text
        yield Horizontal(button("^s Send", "screen.send", True), classes="buttons")

    def action_send(self) -> None:
        if self.text.value.strip():
            self.finish(self.text.value)


class EditReply(Dialog[Edit]):
    BINDINGS = bindings(
        {"ctrl+g": "cut", "ctrl+r": "proceed", "ctrl+s": "save", "ctrl+t": "preset"}
    )

    def __init__(self, message: Node, question: str) -> None:
        super().__init__("Edit the reply: the result is a new branch", "wide edit")
        self._question = one_line(question, _QUESTION_CHARS)
        self.reasoning, self.answer = _TintedArea(message.thought), _TintedArea(message.body)
        self.closed = Tick("reasoning closed", continued(message).closed)
        self._active: ExactArea = self.reasoning

    def body(self) -> ComposeResult:
        if self._question:
            yield Label(safe(self._question), classes="question")
        yield from (Label("Reasoning"), self.reasoning)
        yield Horizontal(Label("Answer"), self.closed, classes="between")
        yield self.answer
        yield Horizontal(
            button("^g Go on from cursor", "screen.cut", True),
            button("^r From the end", "screen.proceed"),
            button("^s Save", "screen.save"),
            button("^t Selection to preset", "screen.preset"),
            classes="buttons",
        )

    def on_descendant_focus(self, event: events.DescendantFocus) -> None:
        if isinstance(event.widget, ExactArea):
            self._active = event.widget

    @property
    def _whole(self) -> Prefill:
        return Prefill(self.reasoning.value, self.closed.value, self.answer.value)

    def action_cut(self) -> None:
        area = self._active
        text = area.restored(area.get_text_range((0, 0), area.cursor_location))
        prefill = (
            Prefill(text) if area is self.reasoning else Prefill(self.reasoning.value, True, text)
        )
        self.finish(Edit("continue", self._whole, prefill))

    def action_proceed(self) -> None:
        self.finish(Edit("continue", self._whole, self._whole))

    def action_save(self) -> None:
        self.finish(Edit("save", self._whole, self._whole))

    def action_preset(self) -> None:
        area = self.reasoning
        selected = Prefill(area.restored(area.selected_text) or area.value)
        self.finish(Edit("preset", self._whole, selected))
