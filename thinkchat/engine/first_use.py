"""Getting the engine when it is first needed, in the background, while a model is pulled."""

import asyncio
import atexit
import importlib.util
import sys
import threading
from collections.abc import Callable
from concurrent import futures
from pathlib import Path

from thinkchat.engine.variant import Stamps
from thinkchat.models.progress import PullProgress, Report

_LOOK_EVERY_S = 0.2
_STOP_PATIENCE_S = 5


def engine_due() -> bool:
    """Whether it is missing, or `make` has found that another variant is wanted."""
    spec = importlib.util.find_spec("llama_cpp")
    return not (spec and spec.origin) or Stamps(Path(sys.prefix)).due.exists()


class Installation:
    """This process's installation of the engine. Anyone may start it or wait for it.

    It goes on when they stop waiting, and ends with the process. The listeners are called on its
    thread.
    """

    def __init__(self) -> None:
        self.progress: PullProgress | None = None  # While it runs.
        self.notes: list[str] = []  # Those that `on_note` has not shown.
        self.on_progress: Report = lambda progress: None
        self.on_note: Callable[[str], None] = self.notes.append
        self._outcome: futures.Future[None] | None = None
        self._starting = threading.Lock()

    def start(self) -> futures.Future[None]:
        """Joins one that is under way. It is done at once if no engine is due."""
        with self._starting:
            if not self._outcome or self._outcome.done():
                outcome: futures.Future[None] = futures.Future()
                self._outcome = outcome
                outcome.set_running_or_notify_cancel()
                if engine_due():
                    self.progress = PullProgress("Preparing the engine")
                    threading.Thread(target=self._run, args=(outcome,), daemon=True).start()
                else:
                    outcome.set_result(None)
            return self._outcome

    def finish(self) -> None:
        """Wait for the one that was started, and raise its failure."""
        if self._outcome:
            self._outcome.result()

    def _run(self, outcome: futures.Future[None]) -> None:
        try:
            self._install()
        except Exception as error:
            self.progress = None
            outcome.set_exception(error)
        else:
            self.progress = None
            outcome.set_result(None)

    def _install(self) -> None:
        from thinkchat.engine.install import Installer

        installer, thread = Installer(self._report, self.on_note), threading.current_thread()
        atexit.register(thread.join, _STOP_PATIENCE_S)  # The last to be registered runs first.
        atexit.register(installer.stop)
        installer.run(engine_due)
        importlib.invalidate_caches()

    def _report(self, progress: PullProgress) -> None:
        self.progress = progress
        self.on_progress(progress)


installation = Installation()


async def engine_ready() -> list[str]:
    """Returns, with notices for the user, once the engine's process can be started."""
    await asyncio.wrap_future(installation.start())
    return installation.notes


def beside_engine(report: Report, start_now: bool) -> Report:
    """The report for a pull that runs beside the installation, and ends if that fails.

    Without `start_now`, the engine is installed only if the pull asks for it.
    """
    outcome = installation.start() if start_now else None

    def relay(progress: PullProgress) -> None:
        nonlocal outcome
        if progress.needs_engine:
            outcome = outcome or installation.start()
        while outcome and progress.needs_engine == "now" and not outcome.done():
            report(PullProgress("Waiting for the engine, to quantise with it"))
            futures.wait([outcome], _LOOK_EVERY_S)
        if outcome and outcome.done():
            outcome.result()
        report(progress)

    return relay
