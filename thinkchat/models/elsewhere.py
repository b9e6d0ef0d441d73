"""Chat models that other programs have downloaded. Their files are only ever read."""

import hashlib
import re
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path

from thinkchat.errors import ThinkchatError
from thinkchat.models import catalogue, layouts
from thinkchat.models.header import read_header
from thinkchat.models.names import DRAFTS, parts_of

_SAMPLES, _SAMPLE_BYTES = 64, 4096


@dataclass(frozen=True)
class FoundModel:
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
    for program, name, path in layouts.candidates():
        parts = parts_of(path)
        # Some draft files have the architecture of their model, so only the name tells.
        if path != parts[0] or (program, name) in found or re.match(DRAFTS, path.name):
            continue
        with suppress(OSError, ThinkchatError):
            stamps = tuple((each.st_size, each.st_mtime_ns) for each in map(Path.stat, parts))
            if _can_chat(path, stamps) and (fingerprint := _fingerprint(parts)) not in seen:
                seen.add(fingerprint)
                size = sum(size for size, _ in stamps)
                found[program, name] = FoundModel(program, name, path.absolute(), size)
    return list(found.values())


@lru_cache(maxsize=1024)
def _can_chat(path: Path, _stamps: object) -> bool:
    """Remembered until the file changes: a header holds a whole vocabulary."""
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
