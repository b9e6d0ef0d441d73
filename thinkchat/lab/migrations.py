"""Reading an experiment's file as today's version, whichever release wrote it.

Old forms are known only here. To rename or drop a stored field, add a function to `_MIGRATIONS`,
and put files that the last release wrote in `tests/lab/stored/`.
"""

import json
from collections.abc import Callable
from typing import Any

from thinkchat.core.migrations import MALFORMED, Json, message_to_3
from thinkchat.support.errors import ThinkchatError


def _to_4(line: Json) -> None:
    """Each line says what it is, two fields have clearer names, and messages are in format 3."""
    if "kind" in line:
        line["fingerprints"] = line.pop("basis", {})
    elif "flawed" in line:
        line["type"] = "flaw"
    else:
        line["type"] = "run"
        line["fork_points"] = line.pop("cuts", [])
        line["message"] = message_to_3(line["message"])


# By the version that each leads to. Versions 2 and 3 only added fields that have defaults.
_MIGRATIONS: dict[int, Callable[[Json], None]] = {4: _to_4}
VERSION = max(_MIGRATIONS)


def version_of(plan: Any) -> int:
    """The version of a whole file, from its first line."""
    version = plan.get("version") if isinstance(plan, dict) else None
    if not isinstance(version, int) or version < 1:
        raise ThinkchatError("it does not start with a plan that has a version")
    if version > VERSION:
        raise ThinkchatError(
            f"a newer thinkchat wrote it (version {version}; this one reads up to {VERSION}). "
            "Upgrade thinkchat"
        )
    return version


def migrated(line: Any, version: int) -> Any:
    """A plan, run or flaw of that version, in today's form."""
    try:
        for target, migration in _MIGRATIONS.items():
            if version < target:
                migration(line)
    except MALFORMED:
        raise ThinkchatError(f"it does not have the form of version {version}") from None
    return line


def is_old_tear(line: bytes, version: int) -> bool:
    """Before version 4, a line that a kill had cut short stayed, and others followed it."""
    if version >= 4:
        return False
    text = line.rstrip(b"\0").decode(errors="replace")
    try:
        json.loads(text)
    except json.JSONDecodeError as error:
        in_last_word = len(text) - error.pos <= len("-Infinity")
        return in_last_word or error.msg.startswith("Unterminated string")
    except (RecursionError, ValueError):
        pass
    return False
