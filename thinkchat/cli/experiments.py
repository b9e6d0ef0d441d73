"""What `compare`, `sweep` and `tune` share: running with progress, resuming and reporting."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from thinkchat.cli import completion, console, options
from thinkchat.errors import ThinkchatError
from thinkchat.files import user_path

if TYPE_CHECKING:
    from thinkchat.lab.experiment import Experiment, Plan, Run
    from thinkchat.lab.planning import Planner
    from thinkchat.lab.report.results import Results

_SHOW_EVERY_S = 0.5


def _exports(_context: object, _option: object, paths: tuple[Path, ...]) -> tuple[Path, ...]:
    from thinkchat.lab.report.export import check_name

    try:
        for path in paths:
            check_name(path)
    except ThinkchatError as error:
        raise click.BadParameter(str(error)) from None
    return paths


def cases_option(text: str, required: bool = True) -> Callable[[Any], Any]:
    return click.option(
        "--cases", required=required, metavar="FILE", shell_complete=completion.cases, help=text
    )


shared_options = options.group(
    click.option("--limit", type=click.IntRange(1), metavar="N", help="Only the first N cases."),
    click.option("--repeats", type=click.IntRange(1, 1000), default=1, metavar="N",
                 help="Run each case with this many seeds."),
    click.option("--parallel", type=click.IntRange(1, 64), metavar="N",
                 help="Runs at once; by default, what fits the device. 1 gives clean times."),
    click.option("--fresh", is_flag=True, help="Start again, instead of resuming."),
    click.option("--export", "exports", multiple=True, type=click.Path(path_type=Path),
                 callback=_exports, metavar="FILE",
                 help="Also write a .md, .csv or .json file, or figures with no text as .jsonl."),
    click.option("--json", "as_json", is_flag=True, help="Print the results as JSON."),
    options.backend,
    options.chat,
)  # fmt: skip


@dataclass
class Invocation:
    """One command's shared options, and what is done with them."""

    choices: options.Choices
    cases: str | None
    limit: int | None
    repeats: int
    parallel: int | None
    fresh: bool
    exports: tuple[Path, ...]
    as_json: bool

    @classmethod
    def of(cls, values: dict[str, Any]) -> "Invocation":
        own = {name: values.pop(name) for name in list(cls.__dataclass_fields__)[1:]}
        return cls(options.Choices(values), **own)

    @property
    def again(self) -> str:
        """What takes up this experiment, and does not start another."""
        return "the same command again" + (" without --fresh" if self.fresh else "")

    def planner(self) -> "Planner":
        from thinkchat.lab.planning import Planner

        assert self.cases is not None
        source = user_path(self.cases)
        for path in self.exports:
            if path.exists() and source.exists() and path.samefile(source):
                raise click.UsageError(f"--export {path} would overwrite the cases.")
        return Planner(self.cases, self.choices.defaults, self.limit, self.repeats)

    def run(self, plan: "Plan", even_finished: bool = False) -> "Results":
        """Prints and exports the results. Raises afterwards if they are not complete."""
        import asyncio

        from thinkchat.lab.kinds import results_of
        from thinkchat.lab.report.export import export

        console.fetch_default_if_needed(plan.settings.source)
        experiment, interrupted = asyncio.run(self._run(plan, even_finished))
        results = results_of(experiment)
        self._print(experiment, results)
        for path in self.exports:
            export(results, path)
        if interrupted:
            console.note(f"Interrupted. Run {self.again} to resume.")
            raise KeyboardInterrupt
        if not results.finished:
            failed = sum(run.failed for run in experiment.runs.values())
            raise ThinkchatError(
                f"{failed} of {results.total} runs failed. Run {self.again} to retry them."
            )
        return results

    async def _run(self, plan: "Plan", even_finished: bool) -> tuple["Experiment", bool]:
        import asyncio

        from thinkchat.backends.pool import Pool
        from thinkchat.cli.streaming import on_interrupt
        from thinkchat.engine.threads import favour_batches
        from thinkchat.lab.kinds import schedule_of
        from thinkchat.lab.runner import Runner, resolve_plan, start_or_resume

        def report(run: "Run") -> None:
            status.show("")
            progress = runner.progress
            left = f" · {progress.time_left}" if progress.seconds_left else ""
            console.note(f"[{progress.place}] {_summary(plan, run)}{left}")

        if len(plan.cases) > 1 and self.parallel != 1:
            favour_batches()
        pool, status = Pool(self.choices.config), console.StatusLine()
        try:
            plan = await resolve_plan(pool, plan, self.parallel)
            experiment = start_or_resume(plan, console.note, self.fresh, even_finished)
            runner = Runner(pool, experiment, report, self.parallel)
            if done := experiment.done:
                runner.progress.take_up(schedule_of(experiment))
                console.note(f"Resuming: {done} of {runner.progress.total} runs are done.")
            running = asyncio.create_task(runner.run())
            on_interrupt(running.cancel)
            while (await asyncio.wait([running], timeout=_SHOW_EVERY_S))[1]:
                status.show(str(runner.progress))
            status.show("")
            try:
                if not running.cancelled():
                    running.result()
            except ThinkchatError as error:
                raise ThinkchatError(f"{error} Run {self.again} to resume.") from None
            return experiment, running.cancelled()
        finally:
            await pool.close()

    def _print(self, experiment: "Experiment", results: "Results") -> None:
        from rich.console import Console

        from thinkchat.lab.report.drawing import draw
        from thinkchat.lab.report.export import as_json

        plan = experiment.plan
        if self.as_json:
            click.echo(as_json(results), nl=False)
            return
        if len(plan.cases) == 1 == plan.repeats and plan.kind == "compare":
            for run in experiment.in_order():
                console.write(f"── {plan.label(run.arm)} ──\n{run.message.content}\n\n")
        terminal = Console()
        terminal.print(draw(results, terminal.width))


def _summary(plan: "Plan", run: "Run") -> str:
    from thinkchat.chat import figures
    from thinkchat.lab.kinds import arm_name

    reply = run.reply
    outcome = reply.error or f"{figures.summary(reply)} · {reply.finish}"
    return f"case {run.case + 1}, {arm_name(plan, run.arm)}: {outcome}"
