"""The forms that start an experiment, its progress and results, and the replies behind them."""

import asyncio
import time
from collections.abc import Callable
from pathlib import Path
from typing import ClassVar

from rich.style import Style
from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.containers import Horizontal, VerticalScroll
from textual.widgets import Label, ProgressBar, Static

from thinkchat.core.node import MessageState
from thinkchat.core.settings import Settings
from thinkchat.generate.presets import PresetLibrary
from thinkchat.lab.experiment import Experiment, ExperimentKind, Origin, Plan
from thinkchat.lab.kinds import RunEntry, results_of, run_entries
from thinkchat.lab.kinds.tune import has_winner, winning_preset
from thinkchat.lab.planning import DEPTH, Planner, read_budgets
from thinkchat.lab.report.drawing import draw
from thinkchat.lab.report.export import export
from thinkchat.lab.report.results import Results, Selection
from thinkchat.lab.runner import MOST_AT_ONCE, BackgroundRunner
from thinkchat.support.errors import ThinkchatError
from thinkchat.support.files import new_file
from thinkchat.tui.host import Commands, Keyed, host, safe
from thinkchat.tui.screens.dialog import Dialog, Field, Form, button, number, shown
from thinkchat.tui.screens.picker import Choice, Picker
from thinkchat.tui.widgets.messages import ReplyView

TITLES: dict[ExperimentKind, str] = {
    "tune": "Tune: find the best prefill",
    "budgets": "Budgets: accuracy against thinking",
    "lock-in": "Lock-in: recovery from flawed steps",
    "compare": "Compare: baseline against presets",
}
_ORIGINS: dict[str, Origin | None] = {
    "as the cases allow": None,
    "the worked solution": "solution",
    "the model's thought": "thought",
}
_OWN_FIELDS: dict[ExperimentKind, list[Field]] = {
    "tune": [Field("presets", "Presets", "", "all; or some names, with commas")],
    "budgets": [Field("budgets", "Budgets", "0,64,256,1024,none")],
    "lock-in": [
        Field("origin", "Put the flaw in", next(iter(_ORIGINS)), choices=tuple(_ORIGINS)),
        Field("depth", "Steps past the flaw", "", str(DEPTH)),
    ],
    "compare": [Field("presets", "Presets", "skip", "names, with commas")],
}
_LOOK_EVERY_S = 0.5
_REST = 4  # Times as long as the results took to draw, so that the model gets the cores.
_ACTIONS = {
    "stop_experiment": ("s", "Stop"),
    "resume_experiment": ("c", "Continue"),
    "save_winner": ("p", "Save the winner"),
    "read_runs": ("r", "Read the replies"),
    "export_results": ("x", "Export"),
}
_PRIMARY = "resume_experiment", "save_winner"


def experiment_form(
    kind: ExperimentKind, settings: Settings, library: PresetLibrary, cases: str = ""
) -> Form[tuple[Plan, int | None]]:
    """Gives the plan, and the number of runs at once."""
    fields = [
        Field("cases", "Cases", cases, "a file, or a set such as labels"),
        *_OWN_FIELDS[kind],
        Field("limit", "Only the first", "", "all cases"),
        Field("repeats", "Seeds for each", "", "1"),
        Field("max_tokens", "Token limit", shown(settings.sampling.max_tokens), "none"),
        Field("parallel", "Runs at once", "", "what fits the device"),
        Field("run_code", "Run replies' code", "no", choices=("no", "yes")),
    ]

    def accept(values: dict[str, str]) -> tuple[Plan, int | None]:
        def whole(key: str, low: int = 1, high: int = 2**30) -> int | None:
            value = number(values[key])
            if value is None or (isinstance(value, int) and low <= value <= high):
                return value
            label = next(field.label for field in fields if field.key == key)
            raise ThinkchatError(f"{label}: give a whole number from {low} to {high:,}.")

        if not (name := values["cases"].strip()):
            raise ThinkchatError("Name a case file, or a built-in set.")
        sampling = settings.sampling.replace(max_tokens=whole("max_tokens"))
        today = settings.replace(sampling=sampling, day=Settings().day)
        repeats = whole("repeats", high=1000) or 1
        planner = Planner(name, today, whole("limit"), repeats, values["run_code"] == "yes")
        names = dict.fromkeys(filter(None, map(str.strip, values.get("presets", "").split(","))))
        presets = [library.get(preset) for preset in names]
        if blank := next((preset for preset in presets if preset.blanks), None):
            raise ThinkchatError(f"{blank.name} has fields to fill in. Save a filled copy of it.")
        if kind == "tune":
            plan = planner.tune(library, presets)
        elif kind == "budgets":
            plan = planner.budgets(read_budgets(values["budgets"]))
        elif kind == "lock-in":
            plan = planner.lock_in(_ORIGINS[values["origin"]], whole("depth", 0, 100))
        else:
            plan = planner.compare(presets or [library.get("skip")])
        return plan, whole("parallel", high=MOST_AT_ONCE)

    return Form(TITLES[kind], fields, accept, "Start")


class RunScreen(Dialog[None]):
    def __init__(self, entry: RunEntry) -> None:
        super().__init__(entry.name, "wide run")
        self._entry = entry
        self._view = ReplyView(MessageState(entry.run.message), bare=True)
        self._view.folded = False

    def body(self) -> ComposeResult:
        prompt = Label(safe(self._entry.prompt), classes="prompt")
        yield VerticalScroll(prompt, self._view)
        yield Label(safe(self._entry.verdict), classes="note")


class ResultScreen(Keyed, Dialog[None]):
    BINDINGS: ClassVar[list[BindingType]] = [
        Binding(key, f"app.do('{name}')", show=False) for name, (key, _) in _ACTIONS.items()
    ]

    def __init__(
        self,
        experiment: Experiment,
        background: BackgroundRunner,
        library: PresetLibrary,
        resume: Callable[[], None],
    ) -> None:
        super().__init__("Experiment", "wide results")
        self._experiment, self._background = experiment, background
        self._library, self._resume = library, resume
        self._results: Results | None = None
        self._drawing = Static("Judging the replies…")
        self._status, self._bar = Label(), ProgressBar(show_eta=False, show_percentage=False)
        self._buttons = {
            name: button(f"{key} {label}", f"app.do('{name}')", name in _PRIMARY)
            for name, (key, label) in _ACTIONS.items()
        }
        self._show_progress()

    def body(self) -> ComposeResult:
        yield from (VerticalScroll(self._drawing), self._bar, self._status)
        yield Horizontal(*self._buttons.values(), classes="buttons")

    @property
    def commands(self) -> Commands:
        commands: Commands = {
            "stop_experiment": self._background.stop,
            "resume_experiment": self._resume,
            "save_winner": self._save,
            "read_runs": self._read_runs,
            "export_results": self._export,
        }
        return {name: action for name, action in commands.items() if self._buttons[name].display}

    def on_mount(self) -> None:
        self.set_interval(_LOOK_EVERY_S, self._show_progress)
        self.run_worker(self._follow())

    def on_resize(self) -> None:
        self._draw()

    async def _follow(self) -> None:
        drawn = None
        with host(self).toasting():
            while True:
                now, began = self._experiment.copy(), time.monotonic()
                if now != drawn:
                    self._results, drawn = await asyncio.to_thread(results_of, now), now
                    self._draw()
                    self._show_progress()
                await asyncio.sleep(max(_LOOK_EVERY_S, _REST * (time.monotonic() - began)))

    def _draw(self) -> None:
        def link(selection: Selection) -> Style:
            return Style.from_meta({"@click": f"screen.read({selection!r})"})

        if self._results:
            self._drawing.update(draw(self._results, self.size.width - 12, link))

    def _show_progress(self) -> None:
        progress, results = self._background.progress_of(self._experiment), self._results
        self._bar.display = self._status.display = bool(progress)
        self._buttons["stop_experiment"].display = bool(progress)
        unfinished = bool(results and not results.finished)
        self._buttons["resume_experiment"].display = unfinished and not progress
        self._buttons["save_winner"].display = bool(results and has_winner(results))
        if progress:
            self._bar.update(total=progress.total or None, progress=progress.done)
            self._status.update(safe(f"{progress} · it goes on if you close this", "$muted"))

    def action_read(self, selection: Selection) -> None:
        host(self).attempt(lambda: self._read_runs(selection))

    async def _read_runs(self, selection: Selection | None = None) -> None:
        entries = await asyncio.to_thread(run_entries, self._experiment.copy(), selection)
        if not entries:
            raise ThinkchatError("There is no reply yet.")
        choices = [Choice(entry, entry.label, entry.detail) for entry in entries]
        chosen = None
        while chosen := await self.app.push_screen_wait(Picker("Replies", choices, chosen)):
            await self.app.push_screen_wait(RunScreen(chosen))

    async def _export(self) -> None:
        results = await asyncio.to_thread(results_of, self._experiment.copy())

        def write(values: dict[str, str]) -> Path:
            path = new_file(values["path"])
            export(results, path)
            return path

        name = f"{self._experiment.plan.kind}.md"
        field = Field("path", "File", name)
        title = "Export as .md, .csv, .json or .jsonl"
        if path := await host(self).push_screen_wait(Form(title, [field], write, "Export")):
            self.app.notify(f"Wrote {path}.")

    async def _save(self) -> None:
        def save(values: dict[str, str]) -> str:
            assert self._results
            preset = winning_preset(self._results, values["name"].strip())
            self._library.save(preset)
            return preset.name

        form = Form("Save the winner as a preset", [Field("name", "Name")], save)
        if name := await host(self).push_screen_wait(form):
            self.app.notify(f"Saved the preset {name}.")
