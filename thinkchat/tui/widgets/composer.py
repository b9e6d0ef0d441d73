"""The message editor, and beside it the prefill editor."""

from dataclasses import replace

from textual.app import ComposeResult
from textual.containers import Horizontal, Vertical
from textual.widgets import Button

from thinkchat.chat.preset import Preset
from thinkchat.prompt.dialect import read_tags
from thinkchat.store.conversations import Draft
from thinkchat.text import one_line
from thinkchat.tui.host import safe
from thinkchat.tui.widgets.editors import ChatEditor, MessageEditor
from thinkchat.tui.widgets.inputs import Tick
from thinkchat.turn import Prefill


class _PrefillPanel(Vertical):
    """Keeps the message editor beside it at least as tall as itself."""

    def __init__(self, beside: MessageEditor) -> None:
        super().__init__(id="prefill")
        self._beside = beside

    def on_resize(self) -> None:
        self._beside.styles.min_height = self.outer_size.height


class Composer(Horizontal):
    def __init__(self) -> None:
        super().__init__()
        self.editor = MessageEditor(
            id="message", placeholder="Write a message. @path attaches a file."
        )
        self.reasoning = ChatEditor(id="reasoning", placeholder="Start of the reasoning")
        self.answer = ChatEditor(id="answer", placeholder="Start of the answer")
        self.closed = Tick("closed", tooltip="The model answers at once")
        self.sticky = Tick("keep", tooltip="Use this prefill for every message")
        self._picker = Button("", compact=True, action="app.do('presets')")
        self._panel = _PrefillPanel(self.editor)
        self._labels = "", ""
        self.chosen = Preset()

    def compose(self) -> ComposeResult:
        self.editor.border_title = "Message"
        yield self.editor
        with self._panel:
            yield from (self.reasoning, self.answer)
            yield Horizontal(self.closed, self.sticky, self._picker)

    @property
    def _typed(self) -> Prefill:
        return Prefill(self.reasoning.value, self.closed.value, self.answer.value)

    @property
    def preset(self) -> Preset:
        """The chosen preset; once its text is edited, it loses its name."""
        if self._typed == self.chosen.prefill:
            return self.chosen
        return replace(self.chosen, name="", prefill=read_tags(self._typed))

    @preset.setter
    def preset(self, preset: Preset) -> None:
        self.chosen = preset
        self.reasoning.value, self.answer.value = preset.prefill.reasoning, preset.prefill.answer
        self.closed.value = preset.prefill.closed
        self.relabel()

    @property
    def draft(self) -> Draft:
        return Draft(self.editor.value, self._typed, self.chosen.name or None, self.sticky.value)

    def restore(self, draft: Draft, chosen: Preset) -> None:
        self.editor.value, self.sticky.value = draft.text, draft.sticky
        self.preset = replace(chosen, prefill=draft.prefill)
        self.chosen = chosen
        self.relabel()

    def relabel(self) -> None:
        preset = self.preset
        budget = "" if preset.budget is None else f" · budget {preset.budget}"
        labels = f"Prefill: {preset.prefill.kind}{budget}", one_line(preset.name, 12) or "presets"
        if labels != self._labels:  # This runs at every key.
            self._labels = labels
            self._panel.border_title, self._picker.label = safe(labels[0]), safe(f"{labels[1]} ▾")
            self._panel.set_class(bool(preset.prefill or budget), "primed")
