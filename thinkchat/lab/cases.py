"""Reading cases from JSON Lines, JSON, CSV or one prompt a line, as people save them.

Well-known sets are read as they are published. A file is refused before the run if a check or a
part of the question would be lost or misread.
"""

import csv
import difflib
import gzip
import io
import json
import math
import re
import zlib
from collections.abc import Iterator
from functools import lru_cache
from itertools import product, takewhile
from pathlib import Path
from string import ascii_uppercase
from typing import Any

from thinkchat.judge.checks import Case
from thinkchat.judge.values import boxed
from thinkchat.support.errors import ThinkchatError
from thinkchat.support.files import MB, decode_text, parse_json, read_text, user_path
from thinkchat.support.text import size_label

BUILT_IN = Path(__file__).parent / "case_sets"
_CHECKS = ("answer", "expect", "pattern", "tests")
_OTHER_NAMES = {
    "answer": r"(?:final|correct|right|gold|expected|reference)[ _-]?(?:answer|result|value)",
    "expect": r"expected(?:[ _-]?output)?|contains",
    "tests": r"unit[ _-]?tests?|test[ _-]?(?:list|cases|code)",
    "pattern": r"reg[ _-]?exp?|regular[ _-]expression",
}
# Data sets also use these names for other things, so they matter only in a case with no check.
_MAYBE_ANSWERS = r"target|gold|ground[ _-]?truth|gt|ideal"
# What JSON makes of \b, \f, \t and \r in a pattern or in LaTeX.
_LOST_BACKSLASH = re.compile(r"\x08(?:oxed|egin|inom|eta)|\x0crac|\t(?:imes\b|ext\{|heta\b)|\right")
_BARS_THAT_STAY = re.compile(
    r"\\\||(?<![^\s\d=+*/(<>$-])\|(?=\S)[^|]{1,40}(?<=\S)\|(?!\w)|\([^()|]*\|[^()|]*\)"
    r"|\{[^{}|]*\|[^{}|]*\}"
)
_SIZE_LIMIT = 20 * MB
_PROMPT_KEYS = ("prompt", "question", "problem", "input")
_STORY_KEYS = ("passage", "context", "body", "story", "paragraph", "article")  # Before the prompt.
_QUESTION_PARTS = re.compile(
    r"(?:answer[ _-]?)?(?:option|choice|ending|distractor|candidate)s?[ _-]?\w?|[a-e]|op[a-e]"
    r"|(?:answer|sentence|sol)[ _-]?[a-e\d]|incorrect[ _-]answer.*|mc\d_targets|instructions?"
    r"|system(?:[ _-]?prompt)?|messages|premise|hypothesis|text|sentence|document|background|ctx"
    r"|(?:starter[ _-]?)?code|snippet|table|image(?:_\d)?|stem|query"
)
# Columns by which a set is known to give the place of the right choice, and never its text.
_PUBLISHED_KEYS = frozenset({"subject", "answer_index", "answerkey", "correct", "label"})
_TOTALS = re.compile(r"(?i)(?:(?:grand |sub)?totals?|sum|average):?")
_VALUE_KEYS = ("answer", "expect", "terminal")
_DELIMITERS = ",;\t|"
_TITLE_ROWS = 10
_AS_TEXT = "Save the cases as JSON Lines or CSV"
_OTHER_FORMATS = {
    ".parquet": "Parquet, which thinkchat does not read. Convert it with pandas: "
    'read_parquet(FILE).to_json("cases.jsonl", orient="records", lines=True)',
    **dict.fromkeys((".yaml", ".yml"), f"YAML, which thinkchat does not read. {_AS_TEXT}"),
    ".toml": f"TOML, which thinkchat does not read. {_AS_TEXT}",
    **dict.fromkeys((".xlsx", ".xls", ".ods", ".numbers"), "a workbook. Save the sheet as CSV"),
    ".xml": f"XML, which thinkchat does not read. {_AS_TEXT}",
    **dict.fromkeys((".zip", ".zst"), "compressed. Unpack it first"),
}
_YAML = re.compile(r"(?m)^(?:[ \t-]+(?:prompt|question|problem)|expect|pattern):")
_DECIMAL_COMMA = re.compile(r'(?:^|;) *"?[-−]?[\d.]+,\d+[^\w,.;]*(?:;|$)')
_MONTH = re.compile("Jan|Feb|Mar|Apr|May|Jun|Jul|Aug|Sep|Oct|Nov|Dec")
_Row = tuple[str, Any]  # Where a row is, such as "line 3", and what it holds.


def read_cases(name: str) -> list[Case]:
    """The cases of a file, or of the set of that name which ships with thinkchat."""
    path = user_path(name)
    if not path.is_file():
        path = next((file for file in BUILT_IN.iterdir() if file.stem == name), path)
    if not path.exists() and path.name == name and not path.suffix:
        sets = ", ".join(sorted(file.stem for file in BUILT_IN.iterdir()))
        raise ThinkchatError(f"There is no file {name}. The built-in sets are {sets}.")
    cases = []
    for place, row in _rows(path):
        try:
            cases.append(_case(row))
        except ThinkchatError as error:
            raise ThinkchatError(f"{path}, {place}: {error}") from None
    if not cases:
        raise ThinkchatError(f"{path} holds no cases.")
    return cases


def _case(row: Any) -> Case:
    if isinstance(row, str):
        return Case(_text({"prompt": row}, "prompt") or _prompt({}))
    if not isinstance(row, dict):
        raise ThinkchatError("a case must be an object with a prompt.")
    row = _with_choices({_column(key): value for key, value in row.items()})
    if {"prompt", "test", "entry_point"} <= row.keys():
        return _completion(row)
    prompt = _prompt(row)
    _refuse_misnamed(tuple(row))
    expect, pattern, terminal = (_text(row, key) for key in ("expect", "pattern", "terminal"))
    try:
        re.compile(pattern or "")
    except (re.error, RecursionError, OverflowError) as error:
        raise ThinkchatError(f"the pattern is not a regular expression ({error}).") from None
    answer, solution = _answer_and_solution(row)
    steps = _steps(row.get("steps"))
    return Case(prompt, expect, pattern, steps, terminal, answer, solution, _tests(row))


def _tests(row: dict[str, Any]) -> str | None:
    """Code, or a list of its lines."""
    lines = row.get("tests")
    if isinstance(lines, list) and all(isinstance(line, str) for line in lines):
        row = {"tests": "\n".join(lines)}
    return _text(row, "tests")


def _completion(row: dict[str, Any]) -> Case:
    """A task of HumanEval's: the start of a function, and a test that has yet to be called."""
    stub, test, name = (_text(row, key) for key in ("prompt", "test", "entry_point"))
    if not (stub and test and name):
        raise ThinkchatError("a task needs text in prompt, test and entry_point.")
    request = "Complete this Python function. Reply with the whole function in one code block."
    prompt = f"{request}\n\n```python\n{stub}\n```"
    return Case(prompt, tests=f"{test}\n\ncheck({name})", stub=stub)


def _with_choices(row: dict[str, Any]) -> dict[str, Any]:
    """The row in thinkchat's own keys, with `choices` as lettered lines and `answer` a letter."""
    if isinstance(question := row.get("question"), dict) and "stem" in question:  # ARC.
        row |= {"question": question["stem"], "choices": question.get("choices")}
    if "input" in row and "target" in row and not row.keys() & {*_CHECKS}:  # BBH.
        row["answer"] = row.pop("target")
    columns = list(takewhile(row.__contains__, "abcdefghij"))
    given = row.pop("choices", None) or row.pop("options", None)
    if not given and len(columns) > 1:
        given = [row.pop(key) for key in columns]
        while given and given[-1] in ("", None):
            given.pop()
    if not given:
        return row
    labels, texts = _choices(given)
    row["choices"] = "\n".join(map("{}. {}".format, ascii_uppercase, texts))
    for key in ("answer", "answerkey", "correct", "label", "answer_index"):
        if _text(row, key):
            place = _place(row[key], labels, texts, bool(row.keys() & _PUBLISHED_KEYS))
            return row | {"answer": ascii_uppercase[place]}
    return row


def _choices(given: Any) -> tuple[list[str], list[str]]:
    """The label that the file has for each choice, and its text."""
    if isinstance(given, str):
        given = list(_steps(given))
    if isinstance(given, list) and all(isinstance(choice, dict) for choice in given):
        given = {key: [choice.get(key) for choice in given] for key in ("label", "text")}
    labels = None
    if isinstance(given, dict):
        labels, given = (
            (given.get("label"), given["text"])
            if "text" in given
            else (list(given), list(given.values()))
        )
    if not (isinstance(given, list) and 1 < len(given) <= len(ascii_uppercase)):
        raise ThinkchatError("choices must be a list of 2 to 26 texts.")
    texts = [_text({"a choice": choice}, "a choice") or "" for choice in given]
    if not all(texts):
        raise ThinkchatError("a choice is empty.")
    lettered = [
        re.match(rf"(?s)\(?{letter}(?: ?\)|[.:] )\s*(.+)", text, re.IGNORECASE)
        for letter, text in zip(ascii_uppercase, texts, strict=False)
    ]
    if all(lettered):  # As in AQuA's "A)21".
        texts = [match[1] for match in lettered if match]
    labels = labels if isinstance(labels, list) else list(ascii_uppercase)
    return [str(label).upper() for label in labels[: len(texts)]], texts


def _place(answer: Any, labels: list[str], texts: list[str], is_published: bool) -> int:
    """Which choice an answer names: by its label, by its place from 0, or by its text."""
    written = str(answer).strip()
    places = [place for place, label in enumerate(labels) if label == written.strip("()").upper()]
    is_index = written in map(str, range(len(texts))) and (is_published or type(answer) is int)
    if is_index and not places:
        places.append(int(written))
    if not (places and is_published):
        places += [place for place, text in enumerate(texts) if text.lower() == written.lower()]
    if len(set(places)) != 1:
        fault = "could be either of two" if places else "is none of the"
        raise ThinkchatError(f"the answer {written} {fault} choices; write its letter, as in (B).")
    return places[0]


def _prompt(row: dict[str, Any]) -> str:
    """The question with its story and its choices. No other column may look like a part of it."""
    key = next((key for key in _PROMPT_KEYS if _text(row, key)), None)
    if not key:
        raise ThinkchatError("the prompt is missing; its key is prompt, question or problem.")
    question = _text(row, key) or ""
    stories = [story for name in _STORY_KEYS if (story := _text(row, name) or "") not in question]
    prompt = "\n\n".join(filter(None, [*stories, question, row.get("choices")]))
    lost = [
        f'"{name}"'
        for name, value in row.items()
        if _QUESTION_PARTS.fullmatch(name) or (name in _PROMPT_KEYS and not _is_id(value))
        if value and str(value).strip() not in prompt and name != "choices"
    ]
    if lost:
        raise ThinkchatError(
            f'{" and ".join(lost)} may be a part of the question. Put that in "{key}", '
            '"context" or "choices", or rename the column to have it ignored.'
        )
    return prompt


def _is_id(value: Any) -> bool:
    return bool(re.fullmatch(r"\w{0,4}-?\d+\w?", str(value).strip()))


@lru_cache
def _refuse_misnamed(keys: tuple[str, ...]) -> None:
    """Other columns are ignored, so a check under another name would never run."""
    known = (*_CHECKS, "steps", "terminal", "choices")
    absent = [key for key in known if key not in keys]
    for key in (key for key in keys if key not in known):
        meant = [name for name, other in _OTHER_NAMES.items() if re.fullmatch(other, key)]
        meant = meant or difflib.get_close_matches(key, known, 1, cutoff=0.8)
        if re.fullmatch(_MAYBE_ANSWERS, key) and set(_CHECKS) <= set(absent):
            meant = ["answer"]
        if meant and meant[0] in absent:
            raise ThinkchatError(f'rename "{key}" to "{meant[0]}".')


def _text(row: dict[str, Any], key: str) -> str | None:
    value = row.get(key)
    if isinstance(value, dict | list):
        raise ThinkchatError(f"{key} must be text or a number.")
    is_blank = value is None or (isinstance(value, float) and math.isnan(value))  # As in pandas.
    text = "" if is_blank else str(value)
    is_check = key in (*_VALUE_KEYS, "pattern")
    if lost := _LOST_BACKSLASH.search(text) or (is_check and re.search("[\b\f]", text)):
        escape = json.dumps(lost[0][0]).strip('"')
        raise ThinkchatError(
            f"{key} holds the control character {escape}. In JSON, write \\{escape} "
            "for a backslash and a letter."
        )
    return text.strip() or None


def _answer_and_solution(row: dict[str, Any]) -> tuple[str | None, str | None]:
    """GSM8K ends its working with "#### N" in `answer`; MATH has the value in a solution's box."""
    if isinstance(row.get("answer"), dict):
        return json.dumps(row["answer"], ensure_ascii=False), None
    answer, worked = _text(row, "answer"), row.get("solution")
    if answer and re.fullmatch(r"\(\$?\d+(?:\.\d+)?\)", answer):
        digits = answer.strip("()")
        raise ThinkchatError(f"{answer} looks negative; write -{digits} or {digits}.")
    if answer and "body" in row:  # ASDiv writes "9 (apples)".
        answer = re.sub(r"(?<=\d) \(([^\d()]+)\)$", "", answer)
    solution = worked.strip() if isinstance(worked, str) else ""
    stated = None
    if answer and "####" in answer:
        solution, _, answer = answer.rpartition("####")
    elif ending := re.search(r"\n#### *(\S+)\Z", solution):
        solution, stated = solution[: ending.start()], ending[1]
    if not any(key in row for key in _CHECKS):
        answer = stated or boxed(solution)
    solution = re.sub(r"<<[^<>\n]*=[^<>\n]*>>", "", solution).strip()
    answer = answer and (boxed(answer) or answer.strip())
    return answer or None, solution if " " in solution or "=" in solution else None


def _steps(value: Any) -> tuple[str, ...]:
    """In a CSV cell: a JSON list, one step a line, or steps with | between them."""
    if isinstance(value, str):
        try:
            parsed = json.loads(value)
        except (ValueError, RecursionError):
            parsed = None
        cut = value.split("\n") if "\n" in value.strip() else _split_at_bars(value)
        value = parsed if isinstance(parsed, list) else [step.strip() for step in cut]
    if value is not None and not (
        isinstance(value, list) and all(isinstance(s, str) for s in value)
    ):
        raise ThinkchatError("steps must be a list of texts.")
    for step in value or ():
        _text({"steps": step}, "steps")
    return tuple(step for step in value or () if step.strip())


def _split_at_bars(text: str) -> list[str]:
    """The bars of |x| and P(A|B) belong to their step."""
    masked = _BARS_THAT_STAY.sub(lambda match: "_" * len(match[0]), text)
    return [text[piece.start() : piece.end()] for piece in re.finditer(r"[^|]+", masked)]


def _unpacked(path: Path) -> str:
    try:
        with gzip.open(path) as file:
            data = file.read(_SIZE_LIMIT + 1)
    except (OSError, EOFError, zlib.error) as error:
        raise ThinkchatError(f"Cannot unpack {path}: {error}.") from None
    if len(data) > _SIZE_LIMIT:
        raise ThinkchatError(f"{path} unpacks to more than {size_label(_SIZE_LIMIT)}.")
    return decode_text(data, str(path))


def _rows(path: Path) -> Iterator[_Row]:
    suffix = Path(path.name.lower().removesuffix(".gz")).suffix
    if suffix in _OTHER_FORMATS and path.exists():
        raise ThinkchatError(f"{path} is {_OTHER_FORMATS[suffix]}.")
    text = _unpacked(path) if path.suffix.lower() == ".gz" else read_text(path, _SIZE_LIMIT)
    if fenced := re.fullmatch(r"(\s*)```\w*(\n.*\n)```\s*", text, re.DOTALL):  # Copied from a chat.
        text = fenced[1] + fenced[2]
    if suffix in (".jsonl", ".json", ".ndjson") or re.match(r'\s*(?:\[\s*)?\{\s*"', text):
        return _json_rows(text, str(path))
    csv.field_size_limit(_SIZE_LIMIT)
    lines = text.split("\n")
    if suffix == ".csv" and (rows := _mmlu_rows(text)):
        return iter(rows)
    header = _find_header(lines)
    if header and (suffix != ".txt" or header[1] in lines[header[0]]):
        return _csv_rows(lines, *header, str(path))
    if suffix in (".csv", ".tsv") and text.strip():
        raise ThinkchatError(
            f"{path} has no header row with a column named prompt, question or problem."
        )
    if _YAML.search(text):
        raise ThinkchatError(f"{path} is {_OTHER_FORMATS['.yaml']}.")
    return ((f"line {number}", line) for number, line in enumerate(lines, 1) if line.strip())


def _mmlu_rows(text: str) -> list[_Row]:
    """Its files have no header: each row is a question, four choices and a letter."""
    rows: list[_Row] = []
    for number, cells in enumerate(filter(None, csv.reader(io.StringIO(text))), 1):
        if len(cells) != 6 or cells[5] not in ("A", "B", "C", "D"):
            return []
        rows.append(
            (f"row {number}", {"prompt": cells[0], "choices": cells[1:5], "label": cells[5]})
        )
    return rows


def _column(name: str) -> str:
    return name.strip().strip("\"'").strip().lower()


def _json_rows(text: str, name: str) -> Iterator[_Row]:
    lines = [line.strip("\ufeff \t") for line in text.split("\n")]
    filled = [(number, line) for number, line in enumerate(lines, 1) if line]
    first = filled[0][1] if filled else ""
    spread = first.startswith("{") and not first.endswith("}")
    if not (first.startswith("[") or spread or len(filled) == 1):
        yield from ((f"line {number}", parse_json(line, name, number)) for number, line in filled)
        return
    data = parse_json(text, name)
    if isinstance(data, dict) and not set(map(_column, data)) & set(_PROMPT_KEYS):
        lists = [value for value in data.values() if isinstance(value, list)]  # {"cases": [...]}
        data = lists[0] if len(lists) == 1 else data
    if isinstance(data, list):
        yield from ((f"case {number}", row) for number, row in enumerate(data, 1))
    else:
        yield f"line {filled[0][0]}", data


def _find_header(lines: list[str]) -> tuple[int, str] | None:
    """The row with a prompt column, below any title rows, and the delimiter that it uses."""
    filled = [index for index, line in enumerate(lines) if line.strip(_DELIMITERS + " ")]
    known, found = {*_PROMPT_KEYS, *_VALUE_KEYS, "pattern", "steps"}, {}
    for index, delimiter in product(filled[:_TITLE_ROWS], _DELIMITERS):
        names = set(map(_column, next(csv.reader([lines[index]], delimiter=delimiter))))
        if names & set(_PROMPT_KEYS):
            found[index, delimiter] = len(names & known), -index, len(names)
    return max(found, key=found.__getitem__, default=None)


def _csv_rows(lines: list[str], start: int, delimiter: str, name: str) -> Iterator[_Row]:
    source = io.StringIO("\n".join(lines[start:]))
    reader = csv.reader(source, delimiter=delimiter, skipinitialspace=True, strict=True)
    decimal_commas = delimiter == ";" and any(map(_DECIMAL_COMMA.search, lines[start:]))
    line = start + 1
    try:
        header = [_column(cell) for cell in next(reader)]
        if twice := [key for key in header if key and header.count(key) > 1]:
            raise csv.Error(f"there are two columns named {twice[0]}")
        line = start + reader.line_num + 1
        for cells in reader:
            if len(header) == 1 and len(cells) > 1:  # With one column, a comma is just a comma.
                cells = next(csv.reader([lines[line - 1]], delimiter="\0"))
            if any(cell.strip() for cell in cells[len(header) :]):
                raise csv.Error(
                    f"more cells than columns; put quotes round text with {delimiter!r}"
                )
            if any(cell.strip() for cell in cells) and list(map(_column, cells)) != header:
                row = dict(zip(header, cells, strict=False))
                if any(_TOTALS.fullmatch(row[key].strip()) for key in row.keys() & _PROMPT_KEYS):
                    raise csv.Error("this looks like a row of totals, and no case; delete it")
                for key in row.keys() & _VALUE_KEYS:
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
    if re.fullmatch(r"\d\d?-[A-Z][a-z]{2}|[A-Z][a-z]{2}-\d\d", cell) and _MONTH.search(cell):
        raise csv.Error(
            f"{cell} is a spreadsheet's date for a value such as 1/2; format the column as text"
        )
    if re.fullmatch(r"-?\d[.,]\d{5}E\+\d\d", cell):
        raise csv.Error(f"a spreadsheet has rounded {cell}; format the column as text")
    if key == "answer" and re.fullmatch(r"\(\$?\d[\d,]*\.\d+\)|[\d.,]+-", cell):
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
