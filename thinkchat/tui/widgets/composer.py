"""The message editor, and beside it the prefill editor."""

from textual.app import ComposeResult
from textual.containers import Horizontal, Vertical
from textual.message import Message
from textual.widgets import Button

from thinkchat.core.prefill import BASELINE, Prefill, Preset
from thinkchat.prompt.dialect import read_tags
from thinkchat.store.conversations import Draft, Outgoing, Typed
from thinkchat.support.text import one_line
from thinkchat.tui.host import safe
from thinkchat.tui.widgets.editors import ChatEditor, MessageEditor, Tick


class _PrefillPanel(Vertical):
    """Keeps the message editor at least as tall as itself, while they stand side by side."""

    def __init__(self, beside: MessageEditor) -> None:
        super().__init__(id="prefill")
        self._beside = beside

    def on_resize(self) -> None:
        stacked = self.screen.has_class("narrow")
        self._beside.styles.min_height = None if stacked else self.outer_size.height


class Composer(Horizontal):
    class Edited(Message):
        """The message, the prefill or one of its switches has changed."""

    def __init__(self) -> None:
        super().__init__()
        self.editor = MessageEditor()
        self.reasoning = ChatEditor(id="reasoning", placeholder="Start of the reasoning")
        self.answer = ChatEditor(id="answer", placeholder="Start of the answer")
        self.closed = Tick("closed", tooltip="The model answers at once")
        self.sticky = Tick("keep", tooltip="Use this prefill for every message")
        self._picker = Button("", compact=True, action="app.do('presets')")
        self._panel = _PrefillPanel(self.editor)
        self._labels = "", ""
        self.chosen = Preset()
        self._budget: int | None = None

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
        return self.chosen.replace(name="", prefill=read_tags(self._typed))

    @preset.setter
    def preset(self, preset: Preset) -> None:
        self.chosen = preset
        self.reasoning.value, self.answer.value = preset.prefill.reasoning, preset.prefill.answer
        self.closed.value = preset.prefill.closed
        self.relabel()

    @property
    def budget(self) -> int | None:
        return self._budget

    @budget.setter
    def budget(self, tokens: int | None) -> None:
        self._budget = tokens
        self.on_text_area_changed()

    @property
    def draft(self) -> Draft:
        name = self.chosen.name or None
        return Draft(self.editor.typed, self._typed, name, self.sticky.value, budget=self._budget)

    def detach(self, files: tuple[str, ...]) -> None:
        self.editor.detached = files
        self.post_message(self.Edited())

    def restore(self, draft: Draft, chosen: Preset) -> None:
        self.editor.typed, self.sticky.value, self._budget = draft.typed, draft.sticky, draft.budget
        self.preset = chosen.replace(prefill=draft.prefill)
        self.chosen = chosen
        self.relabel()

    def spend(self, message: bool) -> None:
        """Empty the prefill unless it is kept, and with `message` the message too."""
        if message:
            self.editor.typed = Typed()
        if not self.sticky.value:
            self.preset = BASELINE
        self.editor.focus()

    def take_back(self, sent: Outgoing) -> None:
        """Put a message back, before whatever has been typed since."""
        self.editor.typed = sent.typed.followed_by(self.editor.typed)
        if sent.preset.primes:
            self.preset = sent.preset
        self.editor.focus()

    def new_line(self) -> None:
        focused = self.screen.focused
        (focused if isinstance(focused, ChatEditor) else self.editor).type_in("\n")

    def on_text_area_changed(self) -> None:
        self.relabel()
        self.post_message(self.Edited())

    on_checkbox_changed = on_text_area_changed

    def relabel(self) -> None:
        preset = self.preset
        tokens = self._budget if preset.budget is None else preset.budget
        budget = "" if tokens is None else f" · budget {tokens}"
        budget += "" if preset.exit_when_sure is None else " · stop when sure"
        budget += " · JSON" if preset.json else ""
        labels = f"Prefill: {preset.prefill.kind}{budget}", one_line(preset.name, 12) or "presets"
        if labels != self._labels:  # This runs at every key.
            self._labels = labels
            self._panel.border_title, self._picker.label = safe(labels[0]), safe(f"{labels[1]} ▾")
            self._picker.refresh(layout=True)
            self._panel.set_class(bool(preset.prefill or budget), "primed")
            self._panel.set_class(bool(preset.prefill), "filled")
