"""The dialogs for a conversation's model: its settings, and the download of the default one."""

import threading
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import get_args

from textual.app import ComposeResult
from textual.widgets import Label, ProgressBar

from thinkchat.backends.remote import ROUTES
from thinkchat.core.settings import (
    CacheType,
    Sampling,
    Settings,
    Source,
    checked_markers,
    template_args_text,
)
from thinkchat.engine.install.installer import beside_engine, installation
from thinkchat.models.catalogue import DEFAULT_LABEL
from thinkchat.models.progress import PullProgress
from thinkchat.support import records
from thinkchat.support.errors import ThinkchatError
from thinkchat.tui.host import safe
from thinkchat.tui.screens.dialog import Dialog, Field, Form, number, shown

_SAMPLING = {
    "temperature": ("Temperature", "the model's default"),
    "top_p": ("Top p", "the model's default"),
    "top_k": ("Top k", "the model's default"),
    "min_p": ("Min p", "the model's default"),
    "repeat_penalty": ("Repeat penalty", "the model's default"),
    "presence_penalty": ("Presence penalty", "none"),
    "frequency_penalty": ("Frequency penalty", "none"),
    "seed": ("Seed", "random"),
    "max_tokens": ("Token limit", "none"),
}
_SOURCE = {
    "model": ("Model", "a GGUF path, a pulled name or a server's model"),
    "url": ("Server URL", "none: the embedded engine"),
    "profile": ("Profile", "none"),
    "template": ("Template file", "the model's own"),
}
_AUTOMATIC = "automatic"


def _fields(record: Sampling | Source, table: dict[str, tuple[str, str]]) -> list[Field]:
    rows = table.items()
    return [Field(key, label, shown(getattr(record, key)), hint) for key, (label, hint) in rows]


sampling_fields = partial(_fields, table=_SAMPLING)


def sampling_data(values: dict[str, str]) -> dict[str, object]:
    return {key: number(values[key]) for key in _SAMPLING}


def _model_data(values: dict[str, str], source: Source) -> dict[str, object]:
    """What belongs to one model. What is left as it was does not go along to another."""
    pair = values["opening"], values["closing"]
    data: dict[str, object] = {
        "markers": checked_markers(pair) if any(map(str.strip, pair)) else None,
        "template_args": template_args_text(values["template_args"].strip() or {}),
        "kv_cache": None if values["kv_cache"] == _AUTOMATIC else values["kv_cache"],
        "draft": values["draft"].strip() or None,
    }
    naming = ("model", "url", "profile")
    if all(values[key].strip() == shown(getattr(source, key)) for key in naming):
        return data
    return {key: None if value == getattr(source, key) else value for key, value in data.items()}


def settings_form(settings: Settings, apply: Callable[[Settings], None]) -> Form[Settings]:
    source = settings.source
    route = source.route if source.route in ROUTES else "auto"
    opening, closing = source.markers or ("", "")
    caches = (_AUTOMATIC, *get_args(CacheType))
    fields = [
        Field("system", "System prompt", settings.system, "the template's own", "text"),
        Field("history", "History", settings.history, choices=("template", "exact")),
        *sampling_fields(settings.sampling),
        Field("probes", "Probes", "on" if settings.probes else "off", choices=("off", "on")),
        Field("logprobs", "Token alternatives", shown(settings.logprobs), "no probabilities"),
        *_fields(source, _SOURCE),
        Field("route", "Route", route, choices=ROUTES),
        Field("ctx", "Context size", shown(source.ctx), _AUTOMATIC),
        # A marker can hold line breaks, which a field of one line would turn into spaces.
        Field("opening", "Opening marker", opening, "the template's", "text"),
        Field("closing", "Closing marker", closing, "the template's", "text"),
        Field("template_args", "Template arguments", shown(source.template_args), "a JSON object"),
        Field("kv_cache", "KV cache", source.kv_cache or _AUTOMATIC, choices=caches),
        Field("draft", "Drafts", shown(source.draft), "auto; or off, or a small model"),
    ]

    def accept(values: dict[str, str]) -> Settings:
        chosen = {key: values[key].strip() or None for key in _SOURCE} | _model_data(values, source)
        if values["route"] != route:
            chosen["route"] = values["route"]
        data = {
            "system": values["system"],
            "history": values["history"],
            "probes": values["probes"] == "on",
            "logprobs": number(values["logprobs"]),
            "sampling": sampling_data(values),
            "source": records.dump(source) | chosen | {"ctx": number(values["ctx"])},
        }
        changed = records.load(Settings, data).replace(day=settings.day)
        apply(changed)
        return changed

    return Form("Settings of this conversation", fields, accept)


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
