"""Folders, and the settings in config.toml."""

import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, Any, Literal

from thinkchat import records
from thinkchat.files import MB, parse_toml, read_text, write_text
from thinkchat.turn import Between, HistoryMode, Sampling, Source


def folder(kind: Literal["config", "data", "cache"]) -> Path:
    """Where files of this kind live. The folder may not exist yet."""
    if home := os.environ.get("THINKCHAT_HOME"):
        return Path(home).expanduser().absolute() / kind
    import platformdirs

    path: Path = getattr(platformdirs, f"user_{kind}_path")("thinkchat", appauthor=False)
    return path


def config_path() -> Path:
    return folder("config") / "config.toml"


@dataclass(frozen=True)
class Profile:
    """A server. `kind` names its software where probing cannot tell, as behind a proxy."""

    url: str
    model: str | None = None
    api_key_env: str | None = None
    headers: dict[str, str] = field(default_factory=dict, repr=False)
    extra_body: dict[str, Any] = field(default_factory=dict)
    template: str | None = None
    route: str | None = None
    kind: str | None = None
    ctx: Annotated[int, Between(16)] | None = None
    stall_s: Annotated[float, Between(0.1)] = 120.0


@dataclass(frozen=True)
class Config:
    """In the file, the keys of `source` and `sampling` stand at the top level."""

    source: Source = field(default_factory=Source)
    sampling: Sampling = field(default_factory=Sampling)
    system: str = ""
    history: HistoryMode = "template"
    theme: str = "midnight"
    warm_up: bool = True
    snapshot_mb: Annotated[int, Between(0)] = 4000
    checkpoint_mb: Annotated[int, Between(0)] = 1000
    keys: dict[str, str] = field(default_factory=dict)
    profiles: dict[str, Profile] = field(default_factory=dict)


def _config_text() -> str:
    return read_text(config_path(), MB) if config_path().exists() else ""


def load_config() -> Config:
    text = _config_text()
    data = parse_toml(text, str(config_path()))
    try:
        return records.load_flat(Config, data, "source", "sampling")
    except records.RecordError as error:
        raise error.in_file(config_path(), text) from None


def remember(**values: object) -> None:
    """Set top-level keys, or remove those given as None, keeping the user's comments."""
    import tomlkit

    text = _config_text()
    parse_toml(text, str(config_path()))
    document = tomlkit.parse(text)
    for key, value in values.items():
        if value is None:
            document.pop(key, None)
        else:
            document[key] = value
    write_text(config_path(), tomlkit.dumps(document))
