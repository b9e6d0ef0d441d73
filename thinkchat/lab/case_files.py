"""The rows of a case file: JSON Lines, JSON, CSV or one prompt a line, as people save them."""

import csv
import io
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from thinkchat.errors import ThinkchatError
from thinkchat.files import MB, parse_json, read_text

SIZE_LIMIT = 20 * MB
PROMPT_KEYS = ("prompt", "question", "problem")
VALUE_KEYS = ("answer", "expect", "terminal")
_DELIMITERS = ",;\t|"
_TITLE_ROWS = 10
_AS_TEXT = "Save the cases as JSON Lines or CSV"
_OTHER_FORMATS = {
    ".parquet": "Parquet, which thinkchat does not read. Convert it with pandas: "
    'read_parquet(FILE).to_json("cases.jsonl", orient="records", lines=True)',
    **dict.fromkeys((".yaml", ".yml"), f"YAML, which thinkchat does not read. {_AS_TEXT}"),
    ".toml": f"TOML, which thinkchat does not read. {_AS_TEXT}",
    **dict.fromkeys((".xlsx", ".xls", ".ods", ".numbers"), "a workbook. Save the sheet as CSV"),
    **dict.fromkeys((".gz", ".zip", ".zst"), "compressed. Unpack it first"),
}
_YAML = re.compile(
    rf"(?m)\A(?:(?:#.*|---|\w+:)?[ \t]*\n)*[ \t]*(?:- +)?\w+:.*\n(?:.*\n){{0,5}}?"
    rf"(?:[ \t]+(?:{'|'.join((*PROMPT_KEYS, *VALUE_KEYS))}|pattern|steps)|expect|pattern):"
    rf"|\A(?:(?:#.*|---|\w+:)?[ \t]*\n)*[ \t]*- +(?:{'|'.join(PROMPT_KEYS)}):"
)
_DECIMAL_COMMA = re.compile(r'(?:^|;) *"?[-−]?[\d.]+,\d+[^\w,.;]*(?:;|$)')
Row = tuple[str, Any]
"""Where a row is, such as "line 3", and what it holds."""


def rows(path: Path) -> Iterator[Row]:
    suffix = path.suffix.lower()
    if suffix in _OTHER_FORMATS and path.exists():
        raise ThinkchatError(f"{path} is {_OTHER_FORMATS[suffix]}.")
    text = read_text(path, SIZE_LIMIT)
    if fenced := re.fullmatch(r"(\s*)```\w*(\n.*\n)```\s*", text, re.DOTALL):  # Copied from a chat.
        text = fenced[1] + fenced[2]
    if suffix in (".jsonl", ".json", ".ndjson") or re.match(r'\s*(?:\[\s*)?\{\s*"', text):
        return _json_rows(text, str(path))
    lines = text.split("\n")
    header = _find_header(lines)
    if header and (suffix != ".txt" or header[1] in lines[header[0]]):
        return _csv_rows(lines, *header, str(path))
    if suffix in (".csv", ".tsv") and text.strip():
        raise ThinkchatError(
            f"{path} has no header row with a column named prompt, question or problem."
        )
    if _YAML.match(text):
        raise ThinkchatError(f"{path} is {_OTHER_FORMATS['.yaml']}.")
    return ((f"line {number}", line) for number, line in enumerate(lines, 1) if line.strip())


def column(name: str) -> str:
    return name.strip().strip("\"'").strip().lower()


def _json_rows(text: str, name: str) -> Iterator[Row]:
    lines = [line.strip("\ufeff \t") for line in text.split("\n")]
    filled = [(number, line) for number, line in enumerate(lines, 1) if line]
    first = filled[0][1] if filled else ""
    spread = first.startswith("{") and first.endswith(("{", "["))
    if not (first.startswith("[") or spread or len(filled) == 1):
        yield from ((f"line {number}", parse_json(line, name, number)) for number, line in filled)
        return
    data = parse_json(text, name)
    if isinstance(data, dict) and not set(map(column, data)) & set(PROMPT_KEYS):
        lists = [each for each in data.values() if isinstance(each, list)]  # {"cases": [...]}
        data = lists[0] if len(lists) == 1 else data
    if isinstance(data, list):
        yield from ((f"case {number}", row) for number, row in enumerate(data, 1))
    else:
        yield f"line {filled[0][0]}", data


def _find_header(lines: list[str]) -> tuple[int, str] | None:
    """The row with a prompt column, below any title rows, and the delimiter that it uses."""
    filled = [index for index, line in enumerate(lines) if line.strip(_DELIMITERS + " ")]
    known = {*PROMPT_KEYS, *VALUE_KEYS, "pattern", "steps"}
    found = {}
    for index in filled[:_TITLE_ROWS]:
        for delimiter in sorted(_DELIMITERS, key=lines[index].count, reverse=True):
            names = set(map(column, lines[index].split(delimiter)))
            if names & set(PROMPT_KEYS):
                found[index, delimiter] = len(names & known)
    return max(found, key=found.__getitem__, default=None)


def _csv_rows(lines: list[str], start: int, delimiter: str, name: str) -> Iterator[Row]:
    csv.field_size_limit(SIZE_LIMIT)
    source = io.StringIO("\n".join(lines[start:]))
    reader = csv.reader(source, delimiter=delimiter, skipinitialspace=True, strict=True)
    decimal_commas = delimiter == ";" and any(map(_DECIMAL_COMMA.search, lines[start:]))
    line = start + 1
    try:
        header = [column(cell) for cell in next(reader)]
        if twice := [each for each in header if each and header.count(each) > 1]:
            raise csv.Error(f"there are two columns named {twice[0]}")
        line = start + reader.line_num + 1
        for cells in reader:
            if len(header) == 1 and len(cells) > 1:  # With one column, a comma is just a comma.
                cells = next(csv.reader([lines[line - 1]], delimiter="\0"))
            if any(cell.strip() for cell in cells[len(header) :]):
                raise csv.Error(
                    f"more cells than columns; put quotes round text with {delimiter!r}"
                )
            if any(cell.strip() for cell in cells) and list(map(column, cells)) != header:
                row = dict(zip(header, cells, strict=False))
                for key in row.keys() & VALUE_KEYS:
                    _refuse_misread(key, row[key].strip(), decimal_commas)
                    row[key] = _decimal_point(row[key]) if delimiter == ";" else row[key]
                yield f"line {line}", row
            line = start + reader.line_num + 1
    except csv.Error as error:
        raise ThinkchatError(f"{name}, line {line}: {error}.") from None


def _refuse_misread(key: str, cell: str, decimal_commas: bool) -> None:
    """What a spreadsheet wrote, and no reply would be rightly judged against."""
    if re.fullmatch(r"#(?:N/A|DIV/0!|NAME\?|(?:REF|VALUE|NUM|NULL)!)", cell):
        raise csv.Error(f"{key} is the spreadsheet error {cell}")
    if key == "answer" and re.fullmatch(r"\(\$?\d+\.\d+\)|[\d.,]+-", cell):
        raise csv.Error(f"{cell} looks negative; write -{cell.strip('()-')}")
    if decimal_commas and re.fullmatch(r"[-−]?[1-9]\d{0,2}(?:\.\d{3})+", cell):
        raise csv.Error(
            f"{cell} can be read in two ways, since other cells have a decimal comma; write "
            f"{cell.replace('.', '')}, or a decimal with a comma and a trailing 0"
        )


def _decimal_point(cell: str) -> str:
    """Spreadsheets put semicolons between cells where the comma is the decimal mark."""
    match = re.fullmatch(r"([-−]?(?:\d{1,3}(?:[.\s]\d{3})+|\d+)),(\d+)(\s?[^\d.,]*)", cell.strip())
    if not match:
        return cell
    whole, decimals = re.sub(r"[.\s]", "", match[1]), match[2]
    if re.fullmatch(r"[-−]?[1-9]\d{0,2}", match[1]) and len(decimals) == 3:
        raise csv.Error(
            f"{cell.strip()} can be read in two ways; write {whole}{decimals} or {whole}.{decimals}"
        )
    return f"{whole}.{decimals}{match[3]}"
