"""Saving a turn as a case, starting experiments, and opening them."""

import asyncio
from functools import partial
from pathlib import Path
from typing import Literal

from thinkchat.chat.workspace import Workspace
from thinkchat.core.node import Node
from thinkchat.generate.presets import PresetLibrary
from thinkchat.lab.collecting import DEFAULT_SET, CaseDraft, last_set
from thinkchat.lab.experiment import (
    Experiment,
    ExperimentKind,
    open_experiment,
    read_plan,
    saved_experiments,
)
from thinkchat.lab.kinds import schedule_of
from thinkchat.lab.runner import BackgroundRunner
from thinkchat.support.text import counted
from thinkchat.tui.host import Host
from thinkchat.tui.screens.experiments import TITLES, CaseForm, ResultScreen, experiment_form
from thinkchat.tui.screens.picker import Choice, Picker

_LISTED = 200


class Experimenting:
    """An experiment goes on when its screen is closed, until the app is."""

    def __init__(self, app: Host, workspace: Workspace, library: PresetLibrary) -> None:
        self._app, self._workspace, self._library = app, workspace, library
        self._background = BackgroundRunner(workspace.pool)

    async def save_case(self, node: Node, name: str = "") -> None:
        draft = CaseDraft.of(self._workspace.current, node)
        offer = await asyncio.to_thread(draft.offer)
        form = CaseForm(draft, offer, name or last_set() or DEFAULT_SET)
        if not (saved := await self._app.push_screen_wait(form)):
            return
        kinds: list[ExperimentKind] = ["compare", "tune", "budgets"]
        choices = [Choice[ExperimentKind | Literal[""]]("", "Back to the chat")]
        choices += [Choice(kind, TITLES[kind]) for kind in kinds]
        note = f"{saved.path} holds {counted(saved.count, 'case')}."
        if kind := await self._app.push_screen_wait(Picker(saved.outcome, choices, note=note)):
            await self.start(kind, saved.name)

    async def browse(self) -> None:
        running, choices = self._background.experiment, list[Choice[Path | ExperimentKind]]()
        for path in saved_experiments()[:_LISTED]:
            with self._app.toasting():
                plan = await asyncio.to_thread(read_plan, path)
                day = f"{path.name[:4]}-{path.name[4:6]}-{path.name[6:8]}"
                when = "running" if running and running.path == path else day
                choices.append(Choice(path, plan.name, f"{when} · {plan.model}"))
        new = [Choice[Path | ExperimentKind](kind, f"+ {title}") for kind, title in TITLES.items()]
        latest = choices[0].value if choices else None
        chosen = await self._app.push_screen_wait(Picker("Experiments", new + choices, latest))
        if not isinstance(chosen, Path):
            if chosen:
                await self.start(chosen)
        elif running and running.path == chosen:
            self._show(running)
        else:
            self._show(await asyncio.to_thread(open_experiment, chosen))

    async def start(self, kind: ExperimentKind, cases: str = "") -> None:
        self._background.require_idle()
        settings = self._workspace.current.settings
        form = experiment_form(kind, settings, self._library, cases or last_set())
        if asked := await self._app.push_screen_wait(form):
            if not self._workspace.capabilities:
                self._app.notify("The experiment starts once the model is ready.")
            plan, parallel = asked
            experiment = await self._background.prepare(plan, parallel, self._app.notify)
            self._app.attempt(partial(self._run, experiment, parallel))
            self._show(experiment)

    def _show(self, experiment: Experiment) -> None:
        resume = partial(self._app.attempt, partial(self._resume, experiment))
        self._app.push_screen(ResultScreen(experiment, self._background, self._library, resume))

    async def _resume(self, experiment: Experiment) -> None:
        await self._background.check_resumable(experiment)
        await self._run(experiment, None)

    async def _run(self, experiment: Experiment, parallel: int | None) -> None:
        self._workspace.warmup.rest()
        if not await self._background.run(experiment, parallel):
            return
        name = experiment.plan.name
        if (await asyncio.to_thread(schedule_of, experiment)).finished:
            self._app.notify(f"Finished {name}.")
        else:
            errors = [run.reply.error for run in experiment.runs.values() if run.failed]
            self._app.notify(
                f"{counted(len(errors), 'run')} of {name} failed. {errors[-1]}", severity="error"
            )
