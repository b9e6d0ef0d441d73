"""A case is a prompt and its checks. A file is refused before the run if a check would be lost."""

import difflib
import json
import re
from functools import lru_cache
from pathlib import Path
from typing import Any

from thinkchat.errors import ThinkchatError
from thinkchat.files import user_path
from thinkchat.judge.checks import Case
from thinkchat.judge.values import boxed
from thinkchat.lab.case_files import PROMPT_KEYS, VALUE_KEYS, column, rows

BUILT_IN = Path(__file__).parent / "case_sets"
_CHECKS = ("answer", "expect", "pattern")
_OTHER_NAMES = {
    "answer": r"(?:final|correct|right|gold|expected|reference)[ _-]?(?:answer|result|value)",
    "expect": r"expected(?:[ _-]?output)?|contains",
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


def read_cases(name: str) -> list[Case]:
    """`name` is a file, or one of the sets that ship with thinkchat."""
    path = user_path(name)
    if not path.is_file():
        path = next((each for each in BUILT_IN.iterdir() if each.stem == name), path)
    if not path.exists() and path.name == name and not path.suffix:
        sets = " and ".join(sorted(each.stem for each in BUILT_IN.iterdir()))
        raise ThinkchatError(f"There is no file {name}. The built-in sets are {sets}.")
    cases = []
    for place, row in rows(path):
        try:
            cases.append(_case(row))
        except ThinkchatError as error:
            raise ThinkchatError(f"{path}, {place}: {error}") from None
    if not cases:
        raise ThinkchatError(f"{path} holds no cases.")
    return cases


def _case(row: Any) -> Case:
    if isinstance(row, str):
        row = {"prompt": row}
    if not isinstance(row, dict):
        raise ThinkchatError("a case must be an object with a prompt.")
    row = {column(key): value for key, value in row.items()}
    prompt = next(filter(None, (_text(row, key) for key in PROMPT_KEYS)), None)
    if not prompt:
        raise ThinkchatError("the prompt is missing; its key is prompt, question or problem.")
    _refuse_misnamed(tuple(row))
    expect, pattern, terminal = (_text(row, key) for key in ("expect", "pattern", "terminal"))
    try:
        re.compile(pattern or "")
    except (re.error, RecursionError, OverflowError) as error:
        raise ThinkchatError(f"the pattern is not a regular expression ({error}).") from None
    answer, solution = _answer_and_solution(row)
    return Case(prompt, expect, pattern, _steps(row.get("steps")), terminal, answer, solution)


@lru_cache
def _refuse_misnamed(keys: tuple[str, ...]) -> None:
    """Other columns are ignored, so a check under another name would never run."""
    known = (*_CHECKS, "steps", "terminal")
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
    text = "" if value is None else str(value)
    is_check = key in (*VALUE_KEYS, "pattern")
    if lost := _LOST_BACKSLASH.search(text) or (is_check and re.search("[\b\f]", text)):
        escape = json.dumps(lost[0][0]).strip('"')
        raise ThinkchatError(
            f"{key} holds the control character {escape}. In JSON, write \\{escape} "
            "for a backslash and a letter."
        )
    return text.strip() or None


def _answer_and_solution(row: dict[str, Any]) -> tuple[str | None, str | None]:
    """GSM8K ends its working with "#### N" in `answer`; MATH has the value in a solution's box."""
    answer, worked = _text(row, "answer"), row.get("solution")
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
