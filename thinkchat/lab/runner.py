"""Writing the runs that an experiment lacks, several at once."""

import asyncio
from collections.abc import Callable

from thinkchat.backends.pool import Pool
from thinkchat.backends.protocol import Capabilities
from thinkchat.errors import Overflow, ThinkchatError
from thinkchat.lab.agenda import Agenda, Job, missing
from thinkchat.lab.backlog import Backlog
from thinkchat.lab.experiment import Experiment, Plan, Run
from thinkchat.lab.kinds import KINDS, agenda_of
from thinkchat.lab.parallel import fitting, open_for
from thinkchat.lab.progress import Progress
from thinkchat.lab.resuming import basis_of
from thinkchat.lab.writer import Writer
from thinkchat.prefill import Prefill

_FAILED_JOBS = 2  # After so many in a row, the backend is taken to be down.


async def grounded(pool: Pool, plan: Plan, parallel: int | None = None) -> Plan:
    """The plan, with the model that is behind its settings now. Raises if it cannot be run."""
    capabilities = await open_for(pool, plan, parallel)
    if capabilities.no_prefill:
        raise ThinkchatError(capabilities.no_prefill)
    if dialect := capabilities.dialect:  # Refuse now, not after an hour of baselines.
        for prefill in [preset.prefill for preset in plan.presets] or [Prefill("A step.")]:
            dialect.spell(prefill)
    basis = await asyncio.to_thread(basis_of, plan.settings.source, pool.config, capabilities)
    return plan.replace(model=capabilities.model, fingerprints=basis)


class Runner:
    """Cancel `run` to interrupt it: each finished run is saved, and `report` hears of it.

    Without `parallel`, as many jobs run at once as fit the device, less `spare` lanes.
    """

    def __init__(
        self,
        pool: Pool,
        experiment: Experiment,
        report: Callable[[Run], None],
        parallel: int | None = None,
        spare: int = 0,
    ) -> None:
        self.experiment, self.progress = experiment, Progress(experiment)
        self._pool, self._report, self._plan = pool, report, experiment.plan
        self._asked, self._spare, self._parallel = parallel, spare, 1
        self._failures: list[str] = []  # Of the last jobs, if they failed in every run.
        self._crowded = False  # A run has found a server's context filled by the others.

    async def run(self) -> None:
        with self._pool.using(self._plan.settings.source):
            capabilities = await self._pool.open(self._plan.settings.source)
            self._parallel = self._asked or fitting(self._plan, capabilities, self._spare)
            while not (agenda := await self._agenda()).finished:
                self._crowded = False
                await self._do(agenda.jobs, capabilities)
                if self._crowded:
                    self._parallel = max(1, self._parallel // 2)
                elif not all(map(self.experiment.has, agenda.missing)):
                    return

    async def _agenda(self) -> Agenda:
        agenda = await asyncio.to_thread(agenda_of, self.experiment)
        self.progress.take_up(agenda)
        return agenda

    async def _do(self, jobs: list[Job], capabilities: Capabilities) -> None:
        # A timed job keeps to one lane, unless there are fewer jobs than the user asked to run.
        sharing = not KINDS[self._plan.kind].timed or len(jobs) < (self._asked or 0)
        # One token from the bare prompt leaves the cache as warm for the first arm as for the
        # rest. Hosted APIs are spared the cost: there, only the order is balanced.
        can_warm = bool(capabilities.warms or capabilities.builder)
        warm, backlog = can_warm and not sharing, Backlog(jobs, sharing)
        workers = [asyncio.create_task(self._work(backlog, warm)) for _ in range(self._parallel)]
        try:
            await asyncio.gather(*workers)
        finally:
            for worker in workers:
                worker.cancel()
            await asyncio.wait(workers)
        if len(self._failures) >= _FAILED_JOBS:
            raise ThinkchatError(self._failures[-1])

    async def _work(self, backlog: Backlog, warm: bool) -> None:
        source = self._plan.settings.source
        while job := await backlog.next_job():
            if self._crowded or len(self._failures) >= _FAILED_JOBS:
                return
            with backlog.holding():
                async with self._pool.slot(source, lambda: None, self._parallel) as slot:
                    writer = Writer(self.experiment, slot, self.progress, self._report)
                    if warm:
                        await writer.warm(job.trials[0].key)
                    await self._write(job, writer, backlog)
            self._take_stock(writer)

    async def _write(self, job: Job, writer: Writer, backlog: Backlog) -> None:
        trials = job.trials
        if job.then:
            await writer.write_all(trials)
            if any(writer.errors):
                return
            trials = await asyncio.to_thread(job.then)
            self.progress.planned(missing(self.experiment, trials), job.expected)
        await writer.write_all(backlog.in_turn(trials))

    def _take_stock(self, writer: Writer) -> None:
        # After an overflow, the backend itself is well.
        if any(isinstance(error, Overflow) for error in writer.errors):
            self._crowded |= writer.ran_out_of_room and self._parallel > 1
        elif writer.errors and all(writer.errors):
            self._failures.append(str(writer.errors[-1]))
        elif len(self._failures) < _FAILED_JOBS:
            self._failures.clear()
