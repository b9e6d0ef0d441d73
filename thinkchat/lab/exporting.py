"""Writing results to a file, also as raw figures that quote no case and no reply."""

import json
import os
from collections.abc import Iterator
from pathlib import Path

from thinkchat.errors import ThinkchatError
from thinkchat.files import write_text
from thinkchat.lab.formats import as_csv, as_json, as_markdown
from thinkchat.lab.report import Results
from thinkchat.lab.scores import Row

_TEXT_FREE = "preset", "outcome", "candidate", "check", "terminal"
_LONGEST_VALUE = 20  # Characters. A longer conclusion may quote the case.


def _figures(row: Row) -> Row:
    return {
        key: value
        for key, value in row.items()
        if not isinstance(value, str | dict | list)
        or key in _TEXT_FREE
        or (key == "concluded" and len(value) <= _LONGEST_VALUE)
    }


def _reply_figures(reply: Row) -> Row:
    usage, timing = reply["usage"], reply["timing"]
    return {
        **{
            key: reply[key]
            for key in ("check", "leaked", "finish", "reasoning_end")
            if key in reply
        },
        **{key: usage[key] for key in ("generated", "reasoning", "probed", "estimated")},
        "wall_s": timing["wall_s"] and round(timing["wall_s"], 2),
        "shared": timing["shared"],
    }


def _raw_rows(results: Results) -> Iterator[Row]:
    """The summary, and then each run or pair. The title can be a prompt."""
    rows = "pairs" if results["kind"] == "compare" else "runs"
    yield {key: value for key, value in results.items() if key not in (rows, "title")}
    for row in results[rows]:
        sides = {side: _reply_figures(row[side]) for side in ("baseline", "primed") if side in row}
        yield _figures(row) | (sides or _reply_figures(row["result"]))


def _as_raw(results: Results) -> str:
    return "".join(json.dumps(row) + "\n" for row in _raw_rows(results))


_FORMATS = {".md": as_markdown, ".csv": as_csv, ".json": as_json, ".jsonl": _as_raw}


def check_name(path: Path) -> None:
    if path.suffix.lower() not in _FORMATS:
        raise ThinkchatError(f"{path}: the name must end in .md, .csv, .json or .jsonl.")
    if os.path.isdir(path):  # noqa: PTH112 (pathlib's can raise)
        raise ThinkchatError(f"{path} is a folder.")


def export(results: Results, path: Path) -> None:
    check_name(path)
    write_text(path, _FORMATS[path.suffix.lower()](results))
