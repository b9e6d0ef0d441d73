"""Folders, and the settings in config.toml."""

import os
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any, Literal

from msgspec import Meta, field

from thinkchat.core.settings import (
    Alternatives,
    HistoryMode,
    Sampling,
    Source,
    checked_markers,
    template_args_table,
    template_args_text,
)
from thinkchat.support import records
from thinkchat.support.files import MB, parse_toml, read_text, write_text


def folder(kind: Literal["config", "data", "cache"]) -> Path:
    """Where files of this kind live. The folder may not exist yet."""
    if home := os.environ.get("THINKCHAT_HOME"):
        return Path(home).expanduser().absolute() / kind
    import platformdirs

    path: Path = getattr(platformdirs, f"user_{kind}_path")("thinkchat", appauthor=False)
    return path


def config_path() -> Path:
    return folder("config") / "config.toml"


class Profile(records.Record, frozen=True):
    """A server. `kind` names its software where probing cannot tell, as behind a proxy.

    `markers` and `template_args` are in the same forms as a `Source`'s.
    """

    url: str
    model: str | None = None
    api_key_env: str | None = None
    headers: dict[str, str] = field(default_factory=dict)
    extra_body: dict[str, Any] = field(default_factory=dict)
    template: str | None = None
    route: str | None = None
    kind: str | None = None
    ctx: Annotated[int, Meta(ge=16)] | None = None
    stall_s: Annotated[float, Meta(ge=0.1, le=10**12)] = 120.0
    paid_probes: bool = False
    markers: tuple[str, str] | None = None
    template_args: str | None = None

    def __repr__(self) -> str:
        return f"Profile({self.url!r})"  # The headers can hold a key.


class Config(records.Record, frozen=True):
    """What config.toml says. There, the keys of `source` and `sampling` stand at the top level."""

    source: Source = Source()
    sampling: Sampling = Sampling()
    system: str = ""
    history: HistoryMode = "template"
    preset: str = ""
    probes: bool = False
    logprobs: Alternatives | None = None
    theme: str = "midnight"
    warm_up: bool = True
    keep_alive_s: Annotated[int, Meta(ge=0, le=10**9)] = 300
    snapshot_mb: Annotated[int, Meta(ge=0)] = 4000
    kept_cache_mb: Annotated[int, Meta(ge=0)] = 16_000
    checkpoint_mb: Annotated[int, Meta(ge=0)] | None = None
    parked_mb: Annotated[int, Meta(ge=0)] | None = None
    lanes: Annotated[int, Meta(ge=1, le=64)] | None = None
    tool_rounds: Annotated[int, Meta(ge=1, le=1000)] = 25
    tool_timeout_s: Annotated[float, Meta(ge=0.1, le=10**6)] = 120.0
    tool_result_chars: Annotated[int, Meta(ge=100, le=10**7)] = 20_000
    keys: dict[str, str] = field(default_factory=dict)
    profiles: dict[str, Profile] = field(default_factory=dict)


def _config_text() -> str:
    return read_text(config_path(), MB) if config_path().exists() else ""


def load_config() -> Config:
    text = _config_text()
    data = parse_toml(text, str(config_path()))
    try:
        _read_model_keys(data)
        profiles = data.get("profiles")
        for name, profile in profiles.items() if isinstance(profiles, dict) else ():
            if isinstance(profile, dict):
                _read_model_keys(profile, "profiles", name)
        return records.load_flat(Config, data, "source", "sampling")
    except records.RecordError as error:
        # Any value that is out of place here may be an API key.
        discreet = records.RecordError(error.discreet, *error.keys)
        raise discreet.in_file(config_path(), text) from None


def _read_model_keys(table: dict[str, Any], *path: str) -> None:
    """Turn the markers and the template's arguments into the forms that a `Source` has."""
    try:
        if "markers" in table:
            table["markers"] = checked_markers(table["markers"])
        if "template_args" in table:
            table["template_args"] = template_args_text(table["template_args"])
    except records.RecordError as error:
        raise records.RecordError(error.problem, *path, *error.keys) from None


def remember(**values: object) -> None:
    """Set top-level keys, or remove those given as None, keeping the user's comments."""
    import tomlkit
    from tomlkit.exceptions import ConvertError

    text = _config_text()
    parse_toml(text, str(config_path()))
    document = tomlkit.parse(text)
    for key, value in values.items():
        if key == "template_args" and isinstance(value, str):
            with suppress(ConvertError):  # TOML has no null, so a table with one stays JSON text.
                value = tomlkit.item(template_args_table(value))
        if value is None:
            document.pop(key, None)
        elif document.get(key) != value:
            document[key] = value
    write_text(config_path(), tomlkit.dumps(document))
