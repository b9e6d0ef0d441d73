"""Chat models that other programs have downloaded. Their files are only ever read."""

import hashlib
import json
import os
import re
import sys
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache
from pathlib import Path

import platformdirs

from thinkchat.models import catalogue, ollama
from thinkchat.models.header import read_header
from thinkchat.models.names import DRAFTS, parts_of, whole_name
from thinkchat.support.errors import ThinkchatError
from thinkchat.support.files import MB, read_text, user_path
from thinkchat.support.records import Record

_DEPTH = 5  # Links to folders are followed, and may run in a circle.
_SAMPLES, _SAMPLE_BYTES = 64, 4096


class FoundModel(Record, frozen=True):
    program: str
    name: str
    path: Path
    size: int


def found_models() -> list[FoundModel]:
    """Each whole model once, and none that thinkchat has itself. This reads many files."""
    seen = set()
    for own in catalogue.installed():
        with suppress(OSError):
            seen.add(_fingerprint(parts_of(own.path)))
    found: dict[tuple[str, str], FoundModel] = {}
    for program, name, path in _candidates():
        parts = parts_of(path)
        # Some draft files have the architecture of their model, so only the name tells.
        if path != parts[0] or (program, name) in found or re.match(DRAFTS, path.name):
            continue
        with suppress(OSError, ThinkchatError):
            stamps = tuple((stat.st_size, stat.st_mtime_ns) for stat in map(Path.stat, parts))
            if _can_chat(path, stamps) and (fingerprint := _fingerprint(parts)) not in seen:
                seen.add(fingerprint)
                size = sum(size for size, _ in stamps)
                found[program, name] = FoundModel(program, name, path.absolute(), size)
    return list(found.values())


@lru_cache(maxsize=1024)
def _can_chat(path: Path, _stamps: object) -> bool:
    """Whether it writes text. Cached until it changes, as a header holds a whole vocabulary."""
    return read_header(path).writes_text


def _fingerprint(parts: list[Path]) -> bytes:
    """Tells copies from different models by samples, since hashing gigabytes takes too long."""
    digest = hashlib.sha256()
    for part in parts:
        size = part.stat().st_size
        digest.update(size.to_bytes(8))
        with part.open("rb") as file:
            for sample in range(_SAMPLES):
                file.seek(size * sample // _SAMPLES)
                digest.update(file.read(_SAMPLE_BYTES))
    return digest.digest()


def _candidates() -> Iterator[tuple[str, str, Path]]:
    """The program, a name and the path of each file that may be a model."""
    for store in ollama.stores():
        for name, path in ollama.models_in(store):
            yield "Ollama", name, path
    for folder in _lm_studio_folders():
        for path in _ggufs(folder):
            yield "LM Studio", _name(path.relative_to(folder).parts[:-1][:2], path), path
    llama_cache = _llama_cache()
    for path in _ggufs(llama_cache, depth=1):
        yield "llama.cpp", whole_name(path.name), path
    # Newer builds of llama.cpp use the hub's layout, also in a folder of their own.
    for program, cache in (("HF cache", _hub_cache()), ("llama.cpp", llama_cache)):
        for name, path in _hub_files(cache):
            yield program, name, path


def _variable(name: str) -> Path | None:
    value = os.environ.get(name)
    return user_path(os.path.expandvars(value)) if value else None


def _user_cache() -> Path:
    return _variable("XDG_CACHE_HOME") or user_path("~/.cache")


def _llama_cache() -> Path:
    caches = user_path("~/Library/Caches") if sys.platform == "darwin" else _user_cache()
    return _variable("LLAMA_CACHE") or caches / "llama.cpp"


def _hub_cache() -> Path:
    home = _variable("HF_HOME") or _user_cache() / "huggingface"
    return _variable("HF_HUB_CACHE") or _variable("HUGGINGFACE_HUB_CACHE") or home / "hub"


def _hub_files(cache: Path) -> Iterator[tuple[str, Path]]:
    """The GGUFs in a cache of the hub's layout; those of `main` before other revisions'."""
    for repo in _children(cache):
        kind, *names = repo.name.split("--")
        if kind == "models":
            main, snapshots = _text(repo / "refs" / "main"), _children(repo / "snapshots")
            for snapshot in sorted(snapshots, key=lambda folder: folder.name != main):
                for path in _ggufs(snapshot):
                    yield _name(tuple(names), path), path


def _lm_studio_folders() -> Iterator[Path]:
    pointed = _text(user_path("~/.lmstudio-home-pointer"))
    homes = [user_path(home) for home in (pointed, "~/.lmstudio", "~/.cache/lm-studio") if home]
    for folder in [*homes, platformdirs.user_config_path("LM Studio")]:
        try:
            moved = user_path(json.loads(_text(folder / "settings.json"))["downloadsFolder"])
        except (ValueError, TypeError, KeyError, RecursionError):
            moved = Path()
        if moved.is_absolute():
            yield moved
    yield from (home / "models" for home in homes)


def _name(repo: tuple[str, ...], path: Path) -> str:
    """OWNER/FILE, or OWNER/REPOSITORY/FILE where the file's name does not say the model."""
    file = whole_name(path.name)
    if repo and file.lower().startswith(repo[-1].lower().removesuffix("-gguf")):
        repo = repo[:-1]
    return "/".join([*repo, file])


def _ggufs(folder: Path, depth: int = _DEPTH) -> Iterator[Path]:
    for path in _children(folder) if depth else ():
        if path.suffix.lower() == ".gguf" and os.path.isfile(path):  # noqa: PTH113 (never raises)
            yield path
        else:
            yield from _ggufs(path, depth - 1)


def _children(folder: Path) -> list[Path]:
    try:
        return sorted(path for path in folder.iterdir() if not path.name.startswith("."))
    except (OSError, ValueError):
        return []


def _text(path: Path) -> str:
    try:
        return read_text(path, MB).strip() if path.is_file() else ""  # A pipe would block.
    except (OSError, ThinkchatError, ValueError):
        return ""
