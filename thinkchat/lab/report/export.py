"""Results as Markdown, CSV or JSON, or as raw figures that quote no case and no reply."""

import csv
import io
import json
import os
import re
from pathlib import Path

from thinkchat.lab.report.results import Json, Results, Table
from thinkchat.support import records
from thinkchat.support.errors import ThinkchatError
from thinkchat.support.files import write_text

_REPLIES = {"baseline": "baseline_", "primed": "primed_", "result": ""}  # With their CSV prefixes.
_CSV_VERDICTS = "finish", "check", "leaked", "concluded", "reason", "judged_by", "reused"
_RAW_VERDICTS = "check", "judged_by", "reused", "leaked", "finish", "reasoning_end"
_TEXT_FREE = "preset", "outcome", "candidate", "check", "judged_by", "terminal"
_LONGEST_VALUE = 20  # Characters. A longer conclusion may quote the case.


def _markdown_text(text: str) -> str:
    return re.sub(r"[\\`*_\[\]<>|]", r"\\\g<0>", text).replace("\n", " ")


def _as_markdown(results: Results) -> str:
    blocks = [f"# {_markdown_text(results.heading)}"]
    for section in filter(None, [*results.analysis.sections, results.analysis.finding]):
        if isinstance(section, Table):
            rows = [section.columns, ["---"] * len(section.columns), *section.rows]
            blocks.append("\n".join(f"| {' | '.join(map(_markdown_text, row))} |" for row in rows))
        else:
            blocks.append(_markdown_text(section))
    return "\n\n".join(blocks) + "\n"


def _cell(value: object) -> object:
    """A spreadsheet runs text that starts like a formula; an apostrophe keeps it text."""
    if isinstance(value, list):
        return json.dumps(value, ensure_ascii=False)
    risky = isinstance(value, str) and re.match(r"\s*[=+\-@＝＋－＠]|[\t\r]", value)
    return f"'{value}" if risky else value


def _csv_row(row: Json) -> Json:
    columns = {key: value for key, value in row.items() if key not in _REPLIES}
    for side, prefix in _REPLIES.items():
        if reply := row.get(side):
            own = {"tokens": reply["usage"]["generated"], "wall_s": reply["timing"]["wall_s"]}
            keys = *_CSV_VERDICTS, "reasoning", "answer"
            own |= {key: reply[key] for key in keys if key in reply}
            columns |= {prefix + key: value for key, value in own.items()}
    return columns


def _as_csv(results: Results) -> str:
    rows, output = list(map(_csv_row, results.analysis.rows)), io.StringIO()
    writer = csv.writer(output)
    if rows:
        writer.writerow(rows[0])
    writer.writerows(map(_cell, row.values()) for row in rows)
    return output.getvalue()


def _summary(results: Results) -> Json:
    plan, analysis = results.plan, results.analysis
    summary = {
        "kind": plan.kind,
        "title": plan.title,
        "model": plan.model,
        "sampling": records.dump(plan.settings.sampling),
        "done": results.done,
        "total": results.total,
        **results.tally.as_json(),
        **analysis.summary.as_json(),
    }
    return summary | {"finding": analysis.finding} if analysis.finding else summary


def as_json(results: Results) -> str:
    analysis = results.analysis
    return json.dumps(_summary(results) | {analysis.rows_key: analysis.rows}, indent=2) + "\n"


def _raw_reply(reply: Json) -> Json:
    usage, timing = reply["usage"], reply["timing"]
    return {
        **{key: reply[key] for key in _RAW_VERDICTS if key in reply},
        **{key: usage[key] for key in ("generated", "reasoning", "probed", "estimated")},
        "wall_s": timing["wall_s"] and round(timing["wall_s"], 2),
        "shared": timing["shared"],
    }


def _raw_row(row: Json) -> Json:
    figures = {
        key: value
        for key, value in row.items()
        if not isinstance(value, str | dict | list)
        or key in _TEXT_FREE
        or (key == "concluded" and len(value) <= _LONGEST_VALUE)
    }
    replies = {side: _raw_reply(row[side]) for side in _REPLIES if side in row}
    return figures | replies.get("result", replies)


def _as_raw(results: Results) -> str:
    summary = _summary(results)
    del summary["title"]  # It can be a prompt.
    return "".join(
        json.dumps(row) + "\n" for row in [summary, *map(_raw_row, results.analysis.rows)]
    )


_FORMATS = {".md": _as_markdown, ".csv": _as_csv, ".json": as_json, ".jsonl": _as_raw}


def check_name(path: Path) -> None:
    if path.suffix.lower() not in _FORMATS:
        raise ThinkchatError(f"{path}: the name must end in .md, .csv, .json or .jsonl.")
    if os.path.isdir(path):  # noqa: PTH112 (pathlib's can raise)
        raise ThinkchatError(f"{path} is a folder.")


def export(results: Results, path: Path) -> None:
    check_name(path)
    write_text(path, _FORMATS[path.suffix.lower()](results))
