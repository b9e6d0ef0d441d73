"""Results as Markdown, CSV or JSON."""

import csv
import io
import json
import re
from typing import Any

from thinkchat.lab.report import Results, Table, heading, sections

_VERDICT_KEYS = ("finish", "check", "leaked", "concluded", "reason")


def _markdown_text(text: str) -> str:
    return re.sub(r"[\\`*_\[\]<>|]", r"\\\g<0>", text).replace("\n", " ")


def as_markdown(results: Results) -> str:
    blocks = [f"# {_markdown_text(heading(results))}"]
    for section in sections(results):
        if isinstance(section, Table):
            rows = [section.columns, ["---"] * len(section.columns), *section.rows]
            blocks.append("\n".join(f"| {' | '.join(map(_markdown_text, row))} |" for row in rows))
        else:
            blocks.append(_markdown_text(section))
    return "\n\n".join(blocks) + "\n"


def _cell(value: object) -> object:
    """A spreadsheet runs text that starts like a formula; an apostrophe keeps it text."""
    risky = isinstance(value, str) and re.match(r"\s*[=+\-@＝＋－＠]|[\t\r]", value)
    return f"'{value}" if risky else value


def _reply_columns(reply: dict[str, Any], prefix: str = "") -> dict[str, object]:
    columns: dict[str, object] = {
        "tokens": reply["usage"]["generated"],
        "wall_s": reply["timing"]["wall_s"],
        **{key: reply[key] for key in _VERDICT_KEYS if key in reply},
        "reasoning": reply["reasoning"],
        "answer": reply["answer"],
    }
    return {prefix + key: value for key, value in columns.items()}


def as_csv(results: Results) -> str:
    """One row a pair, or a run of a sweep."""
    rows = []
    for entry in results["pairs" if results["kind"] == "compare" else "runs"]:
        row = {key: value for key, value in entry.items() if not isinstance(value, dict)}
        for key, prefix in (("baseline", "baseline_"), ("primed", "primed_"), ("result", "")):
            row |= _reply_columns(entry[key], prefix) if key in entry else {}
        rows.append(row)
    output = io.StringIO()
    writer = csv.writer(output)
    writer.writerows([list(rows[0])] if rows else [])
    writer.writerows(map(_cell, row.values()) for row in rows)
    return output.getvalue()


def as_json(results: Results) -> str:
    return json.dumps(results, indent=2) + "\n"
