"""The message editor, and beside it the prefill editor."""

from textual import events
from textual.app import ComposeResult
from textual.containers import Horizontal, Vertical
from textual.message import Message
from textual.widgets import Button

from thinkchat.core.figures import Range
from thinkchat.core.messages import Attached
from thinkchat.core.prefill import BASELINE, Prefill, Preset
from thinkchat.prompt.dialect import read_tags
from thinkchat.store.conversations import Draft, Outgoing, Typed
from thinkchat.support.text import one_line
from thinkchat.tui.host import host, safe
from thinkchat.tui.widgets.editors import ChatEditor, LineEditor, MessageEditor, Tick

# Where the line would go: the panel's title, and what its editor says while it is empty.
_TARGETS = {
    "thought": ("Steer the thought", "A line to join the thought"),
    "sentence": ("In place of this sentence", "Your words, or none to try again"),
    "end": ("At the end of the thought", "Your words"),
    "": ("The thought is over", "A line to reopen it with"),
}


class _PrefillPanel(Vertical):
    """Keeps the message editor at least as tall as itself, while they stand side by side."""

    def __init__(self, beside: MessageEditor) -> None:
        super().__init__(id="prefill")
        self._beside = beside

    def mark(self, on: bool, name: str) -> None:
        """Set a class that styles only the panel. Restyling its editors too would hold up keys."""
        if self.has_class(name) != on:
            self.set_class(on, name, update=False)
            self.app.stylesheet.apply(self)

    def on_resize(self) -> None:
        stacked = self.screen.has_class("narrow")
        self._beside.styles.min_height = None if stacked else self.outer_size.height


class _Switch(Tick):
    def on_key(self, event: events.Key) -> None:
        """Enter sends, as it does in the editors. Space switches."""
        if host(self).keymap.find(event.key, "editor") == "send":
            host(self).dispatch_action_key(event, ("editor",))


class Composer(Horizontal):
    """`default` is the preset that it returns to after a message, unless another is kept.

    The editor of a `line` takes the prefill's place while there is a thought to write into.
    """

    class Edited(Message):
        """The message, the prefill or one of its switches has changed."""

    def __init__(self) -> None:
        super().__init__()
        self.editor = MessageEditor()
        self._line: LineEditor | None = None
        self.reasoning = ChatEditor(id="reasoning", placeholder="Start of the reasoning")
        self.answer = ChatEditor(id="answer", placeholder="Start of the answer")
        self.closed = _Switch("closed", tooltip="The model answers at once")
        self.sticky = _Switch("keep", tooltip="Use this prefill for every message")
        self._picker = Button("presets ▾", compact=True, action="app.do('presets')")
        self._panel = _PrefillPanel(self.editor)
        self._title, self._target, self._replying = "", "", False
        self._thinking, self._label = False, "Message"
        self.chosen = self.default = BASELINE
        self.fields: dict[str, str] = {}  # The values of the chosen preset's {{fields}}.
        self._budget: int | None = None

    def compose(self) -> ComposeResult:
        self.editor.border_title = self._label
        yield self.editor
        with self._panel:
            yield from (self.reasoning, self.answer)
            yield Horizontal(self.closed, self.sticky, self._picker)

    @property
    def line(self) -> LineEditor:
        """Mounted when it is first wanted, to keep the launch quick."""
        if self._line is None:
            self._line = LineEditor(id="line")
            self._line.display = False
            self._panel.mount(self._line, before=0)
        return self._line

    @property
    def is_steering(self) -> bool:
        return self._line is not None and self._line.display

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
        self.chosen, self.fields = preset, {}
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
        """The default is left out, so that a draft does not outlast a change of it."""
        draft = Draft(self.editor.typed, sticky=self.sticky.value, budget=self._budget)
        line = self._line.value if self._line else ""
        draft = draft.replace(fields=tuple(self.fields.items()), line=line)
        if self.preset == self.default:
            return draft
        name = self.chosen.name or ("" if self.default.name else None)
        return draft.replace(prefill=self._typed, preset=name)

    def detach(self, files: tuple[str, ...]) -> None:
        self.editor.detached = files
        self.post_message(self.Edited())

    def carry(self, outputs: tuple[Attached, ...]) -> None:
        self.editor.outputs = outputs
        self.post_message(self.Edited())

    def restore(self, draft: Draft, chosen: Preset) -> None:
        self.editor.typed, self.sticky.value, self._budget = draft.typed, draft.sticky, draft.budget
        if self._line or draft.line:
            self.line.value = draft.line
        if draft.preset is None and not draft.prefill:
            self.preset = self.default
        else:
            self.preset = chosen.replace(prefill=draft.prefill)
            self.chosen = chosen
        self.fields = dict(draft.fields)
        self.relabel()

    def spend(self, message: bool) -> None:
        """Go back to the default unless the prefill is kept. With `message`, empty that too."""
        if message:
            self.editor.typed = Typed()
        if not self.sticky.value and self.preset != self.default:
            self.preset = self.default
        self.relabel()
        self.screen.set_focus(self.editor)

    def take_back(self, sent: Outgoing) -> None:
        """Put a message back, before whatever has been typed since."""
        self.editor.typed = sent.typed.followed_by(self.editor.typed)
        untouched = self.preset == self.default
        if sent.preset != self.filled and (sent.preset.primes or untouched):
            self.preset = sent.preset
        self.editor.focus()

    @property
    def filled(self) -> Preset | None:
        """The preset with its {{fields}} filled in; None if there is one to ask for."""
        preset = self.preset
        if not (self.chosen.blanks and preset.blanks):
            return preset
        return preset.filled(self.fields) if self.fields.keys() >= set(preset.blanks) else None

    def next_field(self) -> None:
        if self.has_focus_within:
            self.screen.focus_next()
            return
        if self._thinking and not self._target:
            self._target = "thought"
            self.relabel()
        (self.line if self.is_steering else self.reasoning).focus()

    def aim(self, point: Range | None, thinking: bool, replying: bool, begun: bool = True) -> None:
        """Say where a line would go: to a picked place, or else into a running thought.

        Until the thought has `begun`, only Tab brings up its editor: there may never be one.
        """
        self._thinking = thinking
        target = "thought" if thinking and (begun or self._target == "thought") else ""
        if point:
            target = "sentence" if point[0] < point[1] else "end"
        if (target, replying) != (self._target, self._replying):
            self._target, self._replying = target, replying
            self.relabel()

    def steer(self, point: Range) -> None:
        """Move to the line, which is for that place in a thought."""
        self.aim(point, False, self._replying)
        self.screen.set_focus(self.line)

    def _arrange(self) -> None:
        """No editor is taken from under the user's hands, and none that holds a line."""
        if not (self._line or self._target):
            return
        line, focused = self.line, self.screen.focused
        steering = bool(self._target or line.text or (focused is line and self._replying))
        if focused is line and not steering:
            self.screen.set_focus(self.editor)
        # A message that is to be queued may need a prefill too.
        prefilling = (
            not self._target or self.editor.text or focused in (self.reasoning, self.answer)
        )
        if steering != line.display or bool(prefilling) != self.reasoning.display:
            line.display = steering
            self.reasoning.display = self.answer.display = bool(prefilling)
            self.reasoning.styles.min_height = 1 if steering else None
            line.styles.min_height = 1 if steering and prefilling else None

    def new_line(self) -> None:
        focused = self.screen.focused
        (focused if isinstance(focused, ChatEditor) else self.editor).type_in("\n")

    def on_text_area_changed(self) -> None:
        self.relabel()
        self.post_message(self.Edited())

    on_checkbox_changed = on_text_area_changed

    def relabel(self) -> None:
        self._arrange()
        preset = self.preset
        facts = [one_line(preset.name, 20)] if preset.name else _facts(preset)
        if (tokens := self._budget if preset.budget is None else preset.budget) is not None:
            facts.append(f"budget {tokens}")
        facts += [one_line(value, 20) for value in self.fields.values()]
        title = f"Prefill: {' · '.join(facts)}" if facts else "Prefill"
        if self.is_steering:
            title, self.line.placeholder = _TARGETS[self._target]
        if title != self._title:  # This runs at every key.
            self._title, self._panel.border_title = title, safe(title)
        if (label := "Shell command" if self.editor.is_command else "Message") != self._label:
            self._label = self.editor.border_title = label
        self._panel.mark(bool(facts) or self.is_steering, "primed")
        self._panel.mark(bool(preset.prefill), "filled")


def _facts(preset: Preset) -> list[str]:
    """What a preset that has no name does."""
    does = {
        preset.prefill.kind: bool(preset.prefill),
        "rules": preset.steers,
        "auto": preset.exit_when_sure is not None,
        "JSON": preset.json,
    }
    return [fact for fact, holds in does.items() if holds]
