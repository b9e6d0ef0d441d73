"""What a command waits for before a model can run here: the download, and the engine.

`make setup` runs this module to install the engine at once.
"""

import sys
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from functools import partial
from pathlib import Path

from thinkchat.engine.install.installer import beside_engine, engine_due, installation
from thinkchat.models import catalogue
from thinkchat.models.progress import PullProgress, Report
from thinkchat.support.errors import ThinkchatError
from thinkchat.support.text import visible

_LINES_PER_STAGE = 10
_QUIET_BELOW_BYTES = 50_000_000


def prepare(model: str | None) -> None:
    """Get what is missing to run `model`, or the default model if it is None."""
    if not model and not catalogue.default_installed():
        _note(f"No model yet: fetching {catalogue.DEFAULT_LABEL}.")
        _note(catalogue.DEFAULT_DOWNLOAD_NOTE)
        _note("To use a server or a GGUF file instead, press Ctrl+C and give --url or --model.")
        pull_with_progress(None, to_run=True)
    elif engine_due():
        from thinkchat.models.header import read_header

        if model:
            read_header(catalogue.resolve(model))  # A mistake should not wait for the build.
        _install_engine()


def _install_engine() -> None:
    with _display():
        installation.start().result()


def pull_with_progress(repo: str | None, quant: str | None = None, to_run: bool = False) -> Path:
    """Pull `repo`, or the default model if it is None, with progress on standard error."""
    from thinkchat.models.pull import pull, pull_default

    with _display() as show:
        report = beside_engine(show, start_now=to_run)
        try:
            if repo is None and quant is None:
                path = pull_default(report)
            else:
                path = pull(catalogue.DEFAULT_WEIGHTS_REPO if repo is None else repo, quant, report)
        except ThinkchatError as error:
            if installation.progress and installation.progress.done:  # A build cannot resume.
                _note(f"{error} The engine's build is finished first; Ctrl+C stops it.")
                installation.finish()
            raise
        if to_run:
            installation.finish()
        return path


def _note(text: str) -> None:
    print(visible(text), file=sys.stderr, flush=True)  # Rich redirects it, to above its bars.


@contextmanager
def _display() -> Iterator[Report]:
    """Shows the engine's progress, and gives the report for a pull's."""
    lines = _lines()
    with (
        _bars() if sys.stderr.isatty() else nullcontext((lines, lines)) as (show_engine, show_pull)
    ):
        installation.on_progress, installation.on_note = show_engine, _note
        try:
            yield show_pull
        finally:
            installation.on_progress = lambda progress: None


@contextmanager
def _bars() -> Iterator[tuple[Report, Report]]:
    from rich import progress as rich
    from rich.console import Console

    bars = rich.Progress(
        rich.TextColumn("{task.description}", markup=False),
        rich.BarColumn(),
        rich.TextColumn("{task.fields[amount]}"),
        rich.TimeRemainingColumn(),
        console=Console(stderr=True),
        redirect_stdout=False,
    )

    def report(tasks: dict[str, rich.TaskID], progress: PullProgress) -> None:
        stage, done, total = progress.stage, progress.done, progress.total
        if stage not in tasks:
            for task in bars.tasks:
                if task.id in tasks.values():
                    bars.update(task.id, visible=task.total is not None)
            tasks[stage] = bars.add_task(visible(stage), total=total, completed=done, amount="")
            bars.start()  # Only now: a model that is already here needs no display.
        bars.update(tasks[stage], completed=done, total=total, amount=progress.amount)

    try:
        yield partial(report, {}), partial(report, {})
    finally:
        if bars.tasks:
            bars.stop()


def _lines() -> Report:
    shown: set[tuple[str, int]] = set()

    def report(progress: PullProgress) -> None:
        total = progress.total or 0
        long = total >= (1 if progress.unit == "steps" else _QUIET_BELOW_BYTES)
        step = progress.stage, progress.done * _LINES_PER_STAGE // total if long else 0
        if step not in shown:
            shown.add(step)
            _note(progress.line if long else progress.stage)

    return report


if __name__ == "__main__":
    try:
        _install_engine()
    except ThinkchatError as failure:
        sys.exit(visible(str(failure)))
    except KeyboardInterrupt:
        sys.exit(130)
