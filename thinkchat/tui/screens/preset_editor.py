"""The editor of a preset, which previews its rules on the last thought."""

import asyncio
from typing import Any

from textual.app import ComposeResult
from textual.containers import Container, Horizontal, Vertical, VerticalScroll
from textual.content import Content
from textual.widgets import Button, Label

from thinkchat.core.messages import Reasoning
from thinkchat.core.prefill import Prefill, Preset, Rule
from thinkchat.generate.presets import PresetLibrary
from thinkchat.generate.rules import MOST_FIRINGS, check_rules, preview
from thinkchat.prompt.dialect import read_tags
from thinkchat.support import records
from thinkchat.support.errors import ThinkchatError
from thinkchat.support.text import counted
from thinkchat.tui.host import bindings, safe
from thinkchat.tui.render.painter import author_tints
from thinkchat.tui.screens.dialog import Field, Form, button, number, shown
from thinkchat.tui.screens.settings import sampling_data, sampling_fields
from thinkchat.tui.widgets.editors import ExactArea, LineInput, Tick
from thinkchat.tui.widgets.messages import Line
from thinkchat.tui.widgets.text_view import ThoughtView

_NUMBERS = "budget", "exit_when_sure", "agree", "settle", "avoid_by"
_RULES_BEFORE = "avoid"  # The field.
_PAUSE_S = 0.15  # The preview waits until the typing pauses.
_LONGEST_PREVIEW = 20_000


def _fields(preset: Preset) -> list[Field]:
    prefill = preset.prefill
    block = "closed" if prefill.closed else "open"
    return [
        Field("name", "Name", preset.name),
        Field("description", "Description", preset.description),
        Field("reasoning", "Reasoning", prefill.reasoning, "{{name}} is asked for on use", "text"),
        Field("block", "Then it is", block, choices=("open", "closed")),
        Field("answer", "Answer start", prefill.answer, "closes the reasoning", "text"),
        Field("avoid", "Avoided words", "\n".join(preset.avoid), "one on each line", "text"),
        Field("avoid_by", "Less likely by", shown(preset.avoid_by), "logits; never used"),
        Field("form", "Form", "\n".join(preset.form), "a label on each line, as Aim:", "text"),
        Field("answer_after", "Answer after a thought", preset.answer_after, "its start", "text"),
        Field("json", "The answer is", "JSON" if preset.json else "free", choices=("free", "JSON")),
        Field("budget", "Budget", shown(preset.budget), "reasoning tokens; none"),
        Field("wrap_up", "Wrap-up line", preset.wrap_up, kind="text"),
        Field("exit_when_sure", "Auto: confidence", shown(preset.exit_when_sure), "0 to 1; never"),
        Field("agree", "Auto: probes that agree", shown(preset.agree), "1"),
        Field("settle", "Auto: or at the latest", shown(preset.settle), "equal probes; never"),
        Field("cue", "Cue of a probe", preset.cue, kind="text"),
        *sampling_fields(preset.sampling),
    ]


class _RuleFields(Vertical):
    def __init__(self, rule: Rule) -> None:
        super().__init__()
        self.label = Label()
        self.when = ExactArea(rule.when, placeholder="a regex; a sentence's end", compact=True)
        self.write = ExactArea(rule.write, placeholder="in its place; nothing", compact=True)
        self.after = LineInput(shown(rule.after or None), placeholder="tokens", compact=True)
        usual = f"times; {MOST_FIRINGS} for a regex"
        self.times = LineInput(shown(rule.times), placeholder=usual, compact=True)
        self.close = Tick("close", rule.close)

    def compose(self) -> ComposeResult:
        remove = Button("✕ remove", compact=True)
        for label, *boxes in (
            (self.label, self.when),
            (Label("  write"), self.write),
            (Label("  after"), self.after),
            (Label("  at most"), self.times),
            (Label("  and then"), self.close, remove),
        ):
            yield Horizontal(label, *boxes, classes="field")

    @property
    def data(self) -> dict[str, Any]:
        """The keys that are filled in."""
        numbers = {"after": number(self.after.value), "times": number(self.times.value)}
        texts = {"when": self.when.value, "write": self.write.value, "close": self.close.value}
        given = {key: value for key, value in numbers.items() if value is not None}
        return given | {key: value for key, value in texts.items() if value}


class PresetEditor(Form[Preset]):
    """Saves a new preset, or the one that it `replaces`."""

    CSS = """
    .panes { layout: horizontal; height: 1fr; }
    .panes > *, .panes VerticalScroll { width: 1fr; height: 1fr; max-height: 100%; }
    .preview { border-left: solid $panel; padding-left: 1; margin-left: 1; color: $reasoning; }
    TextView { min-height: 100%; }
    .panes .field ExactArea { min-height: 1; }
    .panes .rules, _RuleFields { height: auto; }
    _RuleFields { margin: 1 0; }
    _RuleFields .field Checkbox { width: 1fr; padding: 0 1; }
    _RuleFields Button { min-width: 0; }
    PresetEditor.stacked .panes { layout: vertical; }
    PresetEditor.stacked .panes > .preview {
        height: 35%; border-left: none; border-top: solid $panel; padding: 0; margin: 0;
    }
    """
    HORIZONTAL_BREAKPOINTS = [(0, "stacked"), (110, "beside")]  # noqa: RUF012
    BINDINGS = bindings({"ctrl+n": "add_rule", "pageup": "turn(-1)", "pagedown": "turn(1)"}, True)

    def __init__(
        self, library: PresetLibrary, preset: Preset, thought: Reasoning, replaces: str | None
    ) -> None:
        taken = not replaces and preset.name in library.presets
        fields = _fields(preset.replace(name="") if taken else preset)
        super().__init__("Edit the preset" if replaces else "New preset", fields, self._save)
        self.frame.add_class("wide")
        self._library, self._preset, self._replaces = library, preset, replaces
        self._thought = thought.between(0, _LONGEST_PREVIEW)
        self._is_cut = self._thought != thought
        self.rules = [_RuleFields(rule) for rule in preset.rules]
        self._add = button("^n Add a rule", "screen.add_rule")
        self._rule_list = Vertical(*self.rules, classes="rules")
        self._outcome, self.preview = Line("note"), ThoughtView()
        self._scroller = VerticalScroll(self.preview, can_focus=False)

    def body(self) -> ComposeResult:
        with Container(classes="panes"):
            with VerticalScroll(can_focus=False):
                for key, row in self.rows():
                    yield from (self._rule_list, row) if key == _RULES_BEFORE else (row,)
            yield Vertical(self._outcome, self._scroller, classes="preview")
        yield self.error
        yield Horizontal(self._add, button("^s Save", "screen.submit", True), classes="buttons")

    def on_mount(self) -> None:
        self.preview.show(self._thought.text, author_tints(self._thought))
        self._changed()

    async def action_add_rule(self) -> None:
        self.rules.append(rule := _RuleFields(Rule()))
        await self._rule_list.mount(rule)
        self.set_focus(rule.when)
        self.call_after_refresh(rule.scroll_visible, animate=False)
        self._changed()

    def action_turn(self, by: int) -> None:
        self._scroller.scroll_relative(y=by * self._scroller.size.height, animate=False)

    def on_button_pressed(self, event: Button.Pressed) -> None:
        for rule in self.rules[:]:
            if rule in event.button.ancestors:
                self.rules.remove(rule)
                rule.remove()
                self._changed()

    def _changed(self) -> None:
        self.error.show(Content())
        for count, rule in enumerate(self.rules, 1):
            rule.label.update(f"Rule {count}: when")
        self.run_worker(self._show_preview, exclusive=True)  # type: ignore[arg-type]

    on_text_area_changed = on_input_changed = on_checkbox_changed = _changed

    def _edited(self, values: dict[str, str]) -> Preset:
        """Raises an error that names a rule as the screen does."""
        old, rules = self._preset, [rule for rule in self.rules if rule.data]
        data: dict[str, Any] = {
            # A key that has no field here keeps its value.
            **{key: value for key, value in records.dump(old).items() if key not in _NUMBERS},
            "name": values["name"].strip(),
            **{key: values[key] for key in ("description", "cue", "wrap_up", "answer_after")},
            **{key: number(values[key]) for key in _NUMBERS if values[key].strip()},
            "json": values["json"] == "JSON",
            "sampling": sampling_data(values),
            "rules": [rule.data for rule in rules],
        }
        for key in "form", "avoid":
            if values[key] != "\n".join(data[key]):  # A file's entry may have several lines.
                data[key] = [line for line in values[key].split("\n") if line.strip()]
        try:
            check_rules(edited := records.load(Preset, data))
        except records.RecordError as error:
            match error.keys:
                case ["rules", index, *keys]:
                    name = f"Rule {self.rules.index(rules[int(index)]) + 1}:"
                    raise ThinkchatError(" ".join([name, *keys, error.problem])) from None
            raise
        typed = Prefill(values["reasoning"], values["block"] == "closed", values["answer"])
        return edited.replace(prefill=read_tags(typed))

    def _save(self, values: dict[str, str]) -> Preset:
        self._library.save(edited := self._edited(values), self._replaces)
        return self._library.get(edited.name)

    async def _show_preview(self) -> None:
        await asyncio.sleep(_PAUSE_S)
        thought, fired = self._thought, []
        try:
            preset = self._edited(self.values)
            if preset.rules or preset.avoid:
                fired = await asyncio.to_thread(preview, preset, thought)
            self._outcome.show(safe(self._summary(preset, len(fired))))
        except ThinkchatError as error:
            self._outcome.show(safe(str(error), "$error"))
        matches = ((one.offset, one.offset + one.length, "found") for one in fired)
        self.preview.show(thought.text, (*author_tints(thought), *matches))
        self.preview.show_marks((), fired, expected=False)
        if fired:
            self.call_after_refresh(self._reveal, fired[0].offset)

    def _summary(self, preset: Preset, firings: int) -> str:
        if not self._thought.text:
            return "Rules are previewed here, once this conversation has a thought."
        where = "the start of the last thought" if self._is_cut else "the last thought"
        if not (preset.rules or preset.avoid):
            return f"Rules and avoided words are previewed on {where}:"
        return f"They would fire {counted(firings, 'time')} in {where}:"

    def _reveal(self, offset: int) -> None:
        self._scroller.scroll_to(y=self.preview.row_of(offset) - 1, animate=False)
