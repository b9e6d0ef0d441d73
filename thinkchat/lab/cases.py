"""Case files: JSON Lines, CSV or one prompt a line, as people save them."""

import csv
import io
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from thinkchat.errors import ThinkchatError
from thinkchat.files import MB, parse_json, read_text
from thinkchat.records import Record

SIZE_LIMIT = 20 * MB
BUILT_IN = Path(__file__).parent / "case_sets"
_DELIMITERS = ",;\t|"
_TITLE_ROWS = 10
Row = tuple[int, Any]


class Case(Record, frozen=True):
    prompt: str
    expect: str | None = None
    pattern: str | None = None
    steps: tuple[str, ...] = ()
    terminal: str | None = None
    answer: str | None = None
    solution: str | None = None


def read_cases(name: str, for_sweep: bool = False) -> list[Case]:
    """`name` is a file, or one of the sets that ship with thinkchat."""
    path = Path(name)
    if not path.exists():
        path = next((each for each in BUILT_IN.iterdir() if each.stem == name), path)
    cases = []
    for line, row in _rows(read_text(path, SIZE_LIMIT), path):
        try:
            cases.append(_case(row, for_sweep))
        except ThinkchatError as error:
            raise ThinkchatError(f"{path}, line {line}: {error}") from None
    if not cases:
        raise ThinkchatError(f"{path} holds no cases.")
    return cases


def _rows(text: str, path: Path) -> Iterator[Row]:
    if fenced := re.fullmatch(r"(\s*)```\w*(\n.*\n)```\s*", text, re.DOTALL):  # Copied from a chat.
        text = fenced[1] + fenced[2]
    suffix, lines = path.suffix.lower(), text.split("\n")
    if suffix in (".jsonl", ".json", ".ndjson") or re.match(r'\s*\[?\s*\{\s*"', text):
        return _json_rows(text, str(path))
    header = _find_header(lines)
    if header and (suffix != ".txt" or header[1] in lines[header[0]]):
        return _csv_rows(lines, *header, str(path))
    if suffix in (".csv", ".tsv") and text.strip():
        raise ThinkchatError(f"{path} has no header row with a column named prompt.")
    return ((number, {"prompt": line}) for number, line in enumerate(lines, 1) if line.strip())


def _json_rows(text: str, name: str) -> Iterator[Row]:
    if text.lstrip().startswith("["):
        yield from enumerate(parse_json(text, name), 1)
        return
    for number, line in enumerate(text.split("\n"), 1):
        if line := line.strip("\ufeff \t"):
            yield number, parse_json(line, name, number)


def _column(name: str) -> str:
    return name.strip().strip("\"'").strip().lower()


def _find_header(lines: list[str]) -> tuple[int, str] | None:
    """The row with a prompt column, below any title rows, and the delimiter that it uses."""
    filled = [index for index, line in enumerate(lines) if line.strip(_DELIMITERS + " ")]
    for index in filled[:_TITLE_ROWS]:
        for delimiter in sorted(_DELIMITERS, key=lines[index].count, reverse=True):
            if "prompt" in map(_column, lines[index].split(delimiter)):
                return index, delimiter
    return None


def _csv_rows(lines: list[str], start: int, delimiter: str, name: str) -> Iterator[Row]:
    csv.field_size_limit(SIZE_LIMIT)
    source = io.StringIO("\n".join(lines[start:]))
    reader = csv.reader(source, delimiter=delimiter, skipinitialspace=True, strict=True)
    line = start + 1
    try:
        header = [_column(cell) for cell in next(reader)]
        if twice := [each for each in header if each and header.count(each) > 1]:
            raise csv.Error(f"there are two columns named {twice[0]}")
        line = start + reader.line_num + 1
        for cells in reader:
            if len(header) == 1:  # With one column, a comma is part of the prompt.
                cells = (
                    [next(csv.reader([lines[line - 1]], delimiter="\0"))[0]]
                    if len(cells) > 1
                    else cells
                )
            if any(cell.strip() for cell in cells[len(header) :]):
                raise csv.Error(
                    f"more cells than columns; put quotes round text with {delimiter!r}"
                )
            if any(cell.strip() for cell in cells) and list(map(_column, cells)) != header:
                yield line, dict(zip(header, cells, strict=False))
            line = start + reader.line_num + 1
    except csv.Error as error:
        raise ThinkchatError(f"{name}, line {line}: {error}.") from None


def _case(row: Any, for_sweep: bool) -> Case:
    if isinstance(row, str):
        row = {"prompt": row}
    if not isinstance(row, dict):
        raise ThinkchatError("a case must be an object with a prompt.")
    row = {_column(key): value for key, value in row.items()}
    if "expected" in row and "expect" not in row:
        raise ThinkchatError("the check is named expect, not expected.")
    expect, pattern, terminal = (_text(row, key) for key in ("expect", "pattern", "terminal"))
    prompt = _text(row, "prompt") or _text(row, "question") or _text(row, "problem")
    answer, solution = _text(row, "answer"), _text(row, "solution")
    if answer and "#### " in answer:
        worked, _, answer = answer.rpartition("#### ")
        solution = re.sub(r"<<[^<>]*>>", "", worked).strip()
    if not prompt:
        raise ThinkchatError("the prompt is missing.")
    try:
        re.compile(pattern or "")
    except (re.error, RecursionError, OverflowError) as error:
        raise ThinkchatError(f"the pattern is not a regular expression ({error}).") from None
    case = Case(prompt, expect, pattern, _steps(row.get("steps")), terminal, answer, solution)
    missing = [key for key in ("steps", "terminal", "expect") if not getattr(case, key)]
    if for_sweep and missing:
        raise ThinkchatError(f"a sweep case needs {' and '.join(missing)}.")
    return case


def _text(row: dict[str, Any], key: str) -> str | None:
    value = row.get(key)
    if isinstance(value, dict | list):
        raise ThinkchatError(f"{key} must be text or a number.")
    return None if value is None else str(value).strip() or None


def _steps(value: Any) -> tuple[str, ...]:
    """In a CSV cell: a JSON list, one step a line, or steps with | between them."""
    if isinstance(value, str):
        try:
            parsed = json.loads(value)
        except (ValueError, RecursionError):
            parsed = None
        cut = value.split("\n" if "\n" in value.strip() else "|")
        value = parsed if isinstance(parsed, list) else [step.strip() for step in cut]
    if value is not None and not (
        isinstance(value, list) and all(isinstance(s, str) for s in value)
    ):
        raise ThinkchatError("steps must be a list of texts.")
    return tuple(step for step in value or () if step.strip())
