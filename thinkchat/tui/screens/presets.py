"""The preset library: pick, search, preview and edit."""

from functools import cached_property

from textual.app import ComposeResult
from textual.containers import Horizontal, Vertical, VerticalScroll

from thinkchat.core.prefill import BASELINE, Preset, Rule
from thinkchat.generate.presets import PresetLibrary
from thinkchat.prompt.builder import PromptBuilder
from thinkchat.prompt.dialect import THINK_TAGS
from thinkchat.support.errors import ThinkchatError
from thinkchat.support.text import common_prefix
from thinkchat.tui.host import Commands, Host, Keyed, host, safe
from thinkchat.tui.screens.dialog import Field, Form
from thinkchat.tui.screens.picker import Choice, Picker
from thinkchat.tui.screens.preset_editor import PresetEditor
from thinkchat.tui.widgets.bars import KeyBar
from thinkchat.tui.widgets.messages import Line
from thinkchat.tui.widgets.text_view import TextView


async def _edited(
    app: Host, library: PresetLibrary, preset: Preset, replaces: str | None = None
) -> Preset | None:
    thought = app.workspace.current.last_thought()
    return await app.push_screen_wait(PresetEditor(library, preset, thought, replaces))


def _described(rule: Rule) -> str:
    when = f"At {rule.when}" if rule.when else "At a sentence's end"
    if rule.after:
        when += f" {'after' if rule.when else 'every'} {rule.after} tokens"
    return f"{when}: “{rule.write}”{', and the thought ends' if rule.close else ''}"


async def save_as_preset(app: Host, library: PresetLibrary, preset: Preset) -> Preset | None:
    if saved := await _edited(app, library, preset):
        app.notify(f"Saved the preset {saved.name}.")
    return saved


async def ask_fields(app: Host, preset: Preset) -> dict[str, str] | None:
    fields = [Field(name, name) for name in preset.blanks]
    form: Form[dict[str, str]] = Form(f"Fill in {preset.label}", fields, dict, "Use")
    return await app.push_screen_wait(form)


async def fill_blanks(app: Host, preset: Preset) -> Preset | None:
    values = await ask_fields(app, preset) if preset.blanks else {}
    return None if values is None else preset.filled(values)


class PresetScreen(Keyed, Picker[Preset]):
    SCOPES = ("presets",)
    LABEL_COLUMN = 13

    def __init__(self, library: PresetLibrary, builder: PromptBuilder | None, current: str) -> None:
        library.reload()
        super().__init__("Presets", [], library.presets.get(current), preview=self._show)
        self.frame.set_classes("dialog wide presets")
        self._library, self._builder = library, builder
        self._about, self._problems = Line("about"), Line("failure")
        self._spelled, self._keys = TextView("raw"), KeyBar()

    @cached_property
    def commands(self) -> Commands:
        return {
            "new_preset": lambda: self._edit(Preset()),
            "edit_preset": lambda: self._edit(self._named, self._named.name),
            "copy_preset": lambda: self._edit(self._named.replace(name=f"{self._named.name}-copy")),
            "delete_preset": self._delete,
        }

    def body(self) -> ComposeResult:
        with Horizontal():
            yield Vertical(self.filter, self.list, classes="names")
            yield VerticalScroll(self._about, self._spelled, can_focus=False, classes="preview")
        yield from (self._problems, self._keys)

    def on_mount(self) -> None:
        self._keys.offer(
            ("new_preset", "new"),
            ("edit_preset", "edit"),
            ("copy_preset", "duplicate"),
            ("delete_preset", "delete"),
        )
        self._problems.show(safe("\n".join(self._library.problems)))

    def matching(self, query: str) -> list[Choice[Preset]]:
        found = self._library.search(query)
        found.sort(key=lambda preset: query.casefold() not in preset.name.casefold())
        choices = [Choice(preset, preset.name, preset.kind) for preset in found]
        return choices if query else [Choice(BASELINE, "none", "baseline"), *choices]

    def _show(self, preset: Preset) -> None:
        dialect = self._builder.dialect if self._builder else THINK_TAGS
        lines = [preset.description or ("" if preset.name else "The model thinks as it likes")]
        if preset.budget is not None:
            lines.append(f"After {preset.budget} reasoning tokens: “{preset.wrap_up}”")
        lines += map(_described, preset.rules)
        lists = {"Avoids": preset.avoid, "Form": preset.form}
        lines += [f"{name}: {' / '.join(texts)}" for name, texts in lists.items() if texts]
        if preset.answer_after:
            lines.append(f"The answer starts with “{preset.answer_after}”")
        where = "As this model will see it:"
        if not self._builder:
            where = "In think tags (the model's own are not known):"
        try:
            text = dialect.spell(preset.prefill)
            where = where if text else ""
        except ThinkchatError as error:
            text, where = "", str(error)
        title = safe(preset.label, "bold $primary")
        self._about.show(title + safe("\n" + "\n".join(lines)) + safe(f"\n\n{where}", "$muted"))
        self._spelled.show(text, ((common_prefix(text, dialect.opened), len(text), "prefill"),))

    @property
    def _named(self) -> Preset:
        if not (self.highlighted and self.highlighted.name):
            raise ThinkchatError("Move to a preset first.")
        return self.highlighted

    async def _edit(self, preset: Preset, replaces: str | None = None) -> None:
        if saved := await _edited(host(self), self._library, preset, replaces):
            with self.filter.prevent(self.filter.Changed):
                self.filter.value = ""
            self.refill(saved)

    async def _delete(self) -> None:
        name = self._named.name
        answers = [Choice(False, "Keep it"), Choice(True, "Delete its file")]
        question: Picker[bool] = Picker(f"Delete {name}?", answers)
        own = self._library.is_own(name)
        confirmed = await self.app.push_screen_wait(question) if own else True
        if confirmed:  # For a built-in preset, the library says why not.
            self._library.delete(name)
            self.refill()
