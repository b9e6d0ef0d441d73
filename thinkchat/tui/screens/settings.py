"""The settings of one conversation."""

from collections.abc import Callable
from functools import partial
from typing import get_args

from thinkchat.backends.remote import ROUTES
from thinkchat.core.settings import (
    CacheType,
    Sampling,
    Settings,
    Source,
    checked_markers,
    template_args_text,
)
from thinkchat.support import records
from thinkchat.tui.screens.dialog import Field, Form, number, shown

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
