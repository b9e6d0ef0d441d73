"""An experiment that runs beside the chat, on the backends that the chat has open."""

import asyncio
from collections.abc import Callable

from thinkchat.backends.pool import Pool
from thinkchat.errors import ThinkchatError
from thinkchat.lab.experiment import Experiment, Plan
from thinkchat.lab.progress import Progress
from thinkchat.lab.resuming import changes, start_or_resume
from thinkchat.lab.runner import Runner, grounded


class Background:
    """One at a time, since each fills the device. By default it leaves a lane to the chat."""

    def __init__(self, pool: Pool) -> None:
        self._pool = pool
        self._runner: Runner | None = None
        self._task: asyncio.Task[None] | None = None

    @property
    def experiment(self) -> Experiment | None:
        return self._runner.experiment if self._runner else None

    def progress_of(self, experiment: Experiment) -> Progress | None:
        """None unless it is running."""
        return self._runner.progress if self._runner and self.experiment is experiment else None

    def require_idle(self) -> None:
        if running := self.experiment:
            name = f"{running.plan.kind}: {running.plan.title}"
            raise ThinkchatError(f"Another experiment is running ({name}). Stop it first.")

    async def prepare(
        self, plan: Plan, parallel: int | None, note: Callable[[str], None]
    ) -> Experiment:
        """A new experiment, or the unfinished one with this plan."""
        self.require_idle()
        plan, notes = await grounded(self._pool, plan, parallel), list[str]()
        experiment = await asyncio.to_thread(start_or_resume, plan, notes.append)
        for text in notes:
            note(text)
        return experiment

    async def check_resumable(self, experiment: Experiment) -> None:
        self.require_idle()
        if changed := changes(experiment.plan, await grounded(self._pool, experiment.plan)):
            raise ThinkchatError(f"The {changed} changed since this was run. Start a new one.")

    async def run(self, experiment: Experiment, parallel: int | None = None) -> bool:
        """False if it was stopped."""
        self.require_idle()
        self._runner = Runner(self._pool, experiment, lambda _: None, parallel, spare=1)
        self._task = task = asyncio.create_task(self._runner.run())
        try:
            await asyncio.wait([task])
        finally:
            task.cancel()
            self._runner = self._task = None
        if not task.cancelled():
            task.result()
        return not task.cancelled()

    def stop(self) -> None:
        if self._task:
            self._task.cancel()
