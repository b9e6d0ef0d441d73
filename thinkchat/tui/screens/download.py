"""Fetching the default model, with progress."""

import threading
from pathlib import Path

from textual.app import ComposeResult
from textual.widgets import Label, ProgressBar

from thinkchat.errors import ThinkchatError
from thinkchat.models.catalogue import DEFAULT_LABEL
from thinkchat.models.progress import PullProgress
from thinkchat.text import size_label
from thinkchat.tui.host import safe
from thinkchat.tui.screens.dialog import Dialog


class _Left(Exception):
    """The user has closed the dialog."""


class DownloadScreen(Dialog[Path]):
    def __init__(self) -> None:
        super().__init__(f"Fetching {DEFAULT_LABEL}", "form")
        self._stage, self._bar = Label(markup=False), ProgressBar(show_eta=False)
        self._progress = PullProgress("Asking the hub")
        self._outcome: Path | str | None = None
        self._left = False

    def body(self) -> ComposeResult:
        note = Label("You can close this: the download resumes where it stopped.", classes="note")
        yield from (self._stage, self._bar, note)

    def on_mount(self) -> None:
        # A daemon, so that a stalled connection cannot keep the app from quitting.
        threading.Thread(target=self._pull, daemon=True).start()
        self.set_interval(0.2, self._draw)

    def on_unmount(self) -> None:
        self._left = True

    def _pull(self) -> None:
        from thinkchat.models.pull import pull_default

        def report(progress: PullProgress) -> None:
            if self._left:
                raise _Left
            self._progress = progress

        try:
            self._outcome = pull_default(report)
        except (ThinkchatError, OSError, _Left) as error:
            self._outcome = str(error)

    def _draw(self) -> None:
        progress = self._progress
        if isinstance(self._outcome, Path):
            self.finish(self._outcome)
        elif self._outcome:
            self._stage.update(safe(self._outcome, "$error"))
            self._bar.display = False
        else:
            amount = (
                f": {size_label(progress.done)} of {size_label(progress.total)}"
                if progress.total
                else ""
            )
            self._stage.update(safe(progress.stage + amount))
            self._bar.update(total=progress.total, progress=progress.done)
