"""Fetching the default model, and the engine beside it, with progress."""

import threading
from pathlib import Path

from textual.app import ComposeResult
from textual.widgets import Label, ProgressBar

from thinkchat.engine.install.installer import beside_engine, installation
from thinkchat.models.catalogue import DEFAULT_LABEL
from thinkchat.models.progress import PullProgress
from thinkchat.support.errors import ThinkchatError
from thinkchat.tui.host import safe
from thinkchat.tui.screens.dialog import Dialog


class _Left(Exception):
    """The user has closed the dialog."""


class _Meter:
    """A stage's name, above its bar."""

    def __init__(self) -> None:
        self.label, self.bar = Label(markup=False), ProgressBar(show_eta=False)

    def show(self, progress: PullProgress | None) -> None:
        self.label.display = self.bar.display = progress is not None
        if progress:
            self.label.update(safe(progress.line))
            self.bar.update(total=progress.total, progress=progress.done)


class DownloadScreen(Dialog[Path]):
    def __init__(self) -> None:
        super().__init__(f"Fetching {DEFAULT_LABEL}", "form")
        self._model, self._engine = _Meter(), _Meter()
        self._note = Label(classes="note")
        self._progress = PullProgress("Asking the hub")
        self._outcome: Path | str | None = None
        self._left = False

    def body(self) -> ComposeResult:
        for meter in (self._model, self._engine):
            yield from (meter.label, meter.bar)
        yield self._note

    def on_mount(self) -> None:
        # A daemon, so that a stalled connection cannot keep the app from quitting.
        threading.Thread(target=self._pull, daemon=True).start()
        self._draw()
        self.set_interval(0.2, self._draw)

    def on_unmount(self) -> None:
        self._left = True

    def _pull(self) -> None:
        def report(progress: PullProgress) -> None:
            if self._left:
                raise _Left
            self._progress = progress

        relay = beside_engine(report, start_now=True)
        from thinkchat.models.pull import pull_default

        try:
            self._outcome = pull_default(relay)
        except (ThinkchatError, OSError, _Left) as error:
            self._outcome = str(error)

    def _draw(self) -> None:
        building = installation.progress
        self._engine.show(building)
        note = "You can close this: the download resumes where it stopped."
        if building:
            note += " The build goes on while thinkchat is open."
        self._note.update(note)
        if isinstance(self._outcome, Path):
            self.finish(self._outcome)
        elif self._outcome:
            self._model.label.update(safe(self._outcome, "$error"))
            self._model.bar.display = False
        else:
            self._model.show(self._progress)
