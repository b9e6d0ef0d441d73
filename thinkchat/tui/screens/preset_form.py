"""Editing a preset, and asking for its {{fields}}."""

from thinkchat import records
from thinkchat.generate.library import Library
from thinkchat.prefill import Preset
from thinkchat.prompt.dialect import read_tags
from thinkchat.tui.host import Host
from thinkchat.tui.screens.form import Field, Form, number, shown
from thinkchat.tui.screens.settings import sampling_data, sampling_fields


def preset_form(library: Library, preset: Preset, replaces: str | None = None) -> Form[Preset]:
    prefill = preset.prefill
    fields = [
        Field(
            "name", "Name", preset.name if replaces or preset.name not in library.presets else ""
        ),
        Field("description", "Description", preset.description),
        Field("reasoning", "Reasoning", prefill.reasoning, "{{name}} is asked for on use", "text"),
        Field(
            "block",
            "Then it is",
            "closed" if prefill.closed else "open",
            choices=("open", "closed"),
        ),
        Field("answer", "Answer start", prefill.answer, "closes the reasoning", "text"),
        Field("json", "The answer is", "JSON" if preset.json else "free", choices=("free", "JSON")),
        Field("budget", "Budget", shown(preset.budget), "reasoning tokens; none"),
        Field("wrap_up", "Wrap-up line", preset.wrap_up, kind="text"),
        Field("exit_when_sure", "Exit when sure", shown(preset.exit_when_sure), "0 to 1; never"),
        Field("agree", "Probes that must agree", shown(preset.agree), "1"),
        Field("settle", "Or exit after", shown(preset.settle), "equal leanings in a row; never"),
        Field("cue", "Cue of a probe", preset.cue, kind="text"),
        *sampling_fields(preset.sampling),
    ]

    def accept(values: dict[str, str]) -> Preset:
        texts = {key: values[key] for key in ("reasoning", "answer")}
        numbers = "budget", "exit_when_sure", "agree", "settle"
        edited = records.load(
            Preset,
            {
                "name": values["name"].strip(),
                "description": values["description"],
                "prefill": texts | {"closed": values["block"] == "closed"},
                **{key: number(values[key]) for key in numbers if values[key].strip()},
                "json": values["json"] == "JSON",
                "cue": values["cue"],
                "wrap_up": values["wrap_up"],
                "sampling": sampling_data(values),
            },
        )
        library.save(edited.replace(prefill=read_tags(edited.prefill)), replaces)
        return library.get(edited.name)

    return Form("Edit the preset" if replaces else "New preset", fields, accept)


async def save_as_preset(app: Host, library: Library, preset: Preset) -> Preset | None:
    if saved := await app.push_screen_wait(preset_form(library, preset)):
        app.notify(f"Saved the preset {saved.name}.")
    return saved


async def fill_blanks(app: Host, preset: Preset) -> Preset | None:
    if not preset.blanks:
        return preset
    fields = [Field(name, name) for name in preset.blanks]
    return await app.push_screen_wait(Form(f"Fill in {preset.label}", fields, preset.filled, "Use"))
