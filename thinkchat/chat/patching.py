"""What a file's lines become under a model's code: a diff, or some of its parts written anew.

Models miscount a diff's lines, and leave out what they do not change. So a change is placed by
its text alone, and a part that the code does not mention stays.
"""

import re
from collections.abc import Iterator
from difflib import get_close_matches
from functools import lru_cache
from itertools import pairwise

from thinkchat.support.errors import ThinkchatError
from thinkchat.support.records import Record
from thinkchat.support.text import one_line

Lines = list[str]
_SEARCH = re.compile(
    r"(?ms)(?:^([^\n]*)\n)?^<{5,9} SEARCH *\n(.*?)^={5,9} *\n(.*?)^>{5,9} REPLACE *$"
)
_DEFINITION = re.compile(
    r"\s*(?:[\w()]+ +){0,3}?(?:def|class|function|fn|func|fun|struct|enum|impl|interface|trait)"
    r" +(?:\(.*?\) *)?(\w+)"
    r"|\s*(?:export +)?(?:const|let) +(\w+) *=.*=>"
    r"|\s*(?!(?:if|else|for|while|switch|catch|return|do)\b)[\w<>\[\]:*&, ]*?(\w+)\([^;]*\{\s*$"
)
_IMPORT = re.compile(r"(?:import|from \S+ import|use|#include|require) ")
_ANNOTATION = re.compile(r"\s*(?:@|#|//|/\*|\*)")
_CLOSER = re.compile(r"\s*(?:[)\]}{]|end\b)")
_ELISION = re.compile(
    r"(?i)\s*(?:(?:#|//|/\*|<!--|--)\s*[(\[]?(?:\.\.\.|…|(?:the )?(?:rest of|existing code|other "
    r"\w+ (?:remain|stay|unchanged))).*|(?:\.\.\.|…)\s*)$"
)
_ALIKE = 0.7
_SLACK = 10  # A part may have lost so many lines.


class Hunk(Record, frozen=True):
    """Lines that each start with a space, - or +. `near` is the line that the diff names."""

    lines: list[str]
    near: int | None = None


def hunks_in(code: str, language: str) -> dict[str, list[Hunk]]:
    """The changes of a diff or of SEARCH and REPLACE blocks, by file. Empty for other code."""
    found: dict[str, list[Hunk]] = {}
    name = ""
    for named, search, replace in _SEARCH.findall(code):
        name = named.strip() or name
        signed = zip("-+", (search, replace), strict=True)
        lines = [sign + line for sign, text in signed for line in text.split("\n")[:-1]]
        found.setdefault(name, []).append(Hunk(lines))
    if found or not (
        language in ("diff", "patch") or re.match(r"diff --git |--- .*\n\+\+\+ |@@\s", code)
    ):
        return found
    hunk = None
    for row, following in pairwise([*code.split("\n"), ""]):
        if row.startswith("+++ ") and not hunk:
            name = re.sub(r"^b/|\t.*", "", row[4:]).strip()
        elif row.startswith("diff ") or (row.startswith("--- ") and following.startswith("+++ ")):
            hunk = None
        elif row.startswith("@@") or not (hunk or re.match(r"index |(?:new|deleted) file", row)):
            near = re.match(r"@@ -(\d{1,9})", row)
            found.setdefault(name, []).append(hunk := Hunk([], near and int(near[1])))
        if hunk and not row.startswith(("@@", "\\")):
            hunk.lines.append(row if row.startswith((" ", "-", "+")) else f" {row}")
    return found


def patched(old: Lines, hunks: list[Hunk]) -> Lines:
    lines = old[:]
    for hunk in hunks:
        rows = hunk.lines[:]
        while rows and rows[-1] == " ":
            rows.pop()
        before = [row[1:] for row in rows if row[0] != "+"]
        start = at = _place(lines, before, hunk.near)
        pairs = zip(before, lines[start:], strict=False)
        theirs, ours = next(((was, now) for was, now in pairs if was.strip()), ("", ""))
        written = []
        for row in rows:
            if row[0] == "+":
                written += _moved([row[1:]], _indent(theirs), _indent(ours))
            else:
                written += [lines[at]] if row[0] == " " else []
                at += 1
        lines[start:at] = written
    return lines


def _place(lines: Lines, wanted: Lines, near: int | None) -> int:
    """Where these lines stand: to the letter, or else whatever their indentation."""
    if not wanted:
        return len(lines) if near is None else min(near, len(lines))
    for tidy in (str.rstrip, str.strip):
        have, want = list(map(tidy, lines)), list(map(tidy, wanted))
        starts = [at for at, line in enumerate(have) if line == want[0]]
        places = [at for at in starts if have[at : at + len(want)] == want]
        if len(places) > 1 and near is None:
            raise ThinkchatError(f"The change fits {len(places)} places in the file.")
        if places:
            return min(places, key=lambda at: abs(at + 1 - (near or 0)))
    missing = next((line for line in want if line not in have), None)
    what = f"line “{one_line(missing)}”" if missing else "such lines in this order"
    raise ThinkchatError(f"The change does not fit: the file has no {what}.")


def defined(lines: Lines) -> set[str]:
    """The names of the functions and classes."""
    return set(filter(None, map(_name, lines)))


def is_whole(old: Lines, new: Lines) -> bool:
    """Whether the code looks like all of the file, and not like some parts of it."""
    if any(_is_elision(line, old) for line in new) or not defined(old) <= defined(new):
        return False
    outer = [line for line in old if line.strip() and not _indent(line)]
    return all(get_close_matches(line, new, 1, _ALIKE) for line in outer[:1] + outer[-1:]) and (
        len(new) >= 0.7 * len(old)
    )


def merged(old: Lines, new: Lines) -> Lines | None:
    """With each part of the code in place of the one it rewrites. None if it rewrites none."""
    lines, fresh = old[:], list[Lines]()
    cursor, margins = None, ("", "")
    for part in _parts(new, old):
        if all(map(_IMPORT.match, part)):
            last = max((at for at, line in enumerate(lines) if _IMPORT.match(line)), default=-1)
            end = _extent(lines, last) if last >= 0 else 0
            lines[end:end] = added = [line for line in part if line not in lines]
            cursor = cursor and cursor + len(added)
        elif found := _rewritten(lines, part):
            start, end, written = found
            margins = _indent(part[0]), _indent(lines[start])
            ahead = [line for earlier in fresh for line in (*_moved(earlier, *margins), "")]
            lines[start:end], fresh = ahead + written, []
            cursor = start + len(ahead + written)
        elif cursor is None:
            fresh.append(part)
        else:
            lines[cursor:cursor] = added = ["", *_moved(part, *margins)]
            cursor += len(added)
    return None if cursor is None else lines


def _parts(new: Lines, old: Lines) -> Iterator[Lines]:
    """Its outermost paragraphs, and its imports apart from the rest."""
    margin = min((len(_indent(line)) for line in new if line.strip()), default=0)
    part: Lines = []
    for line in [*new, None]:
        is_outer = (
            line and line.strip() and len(_indent(line)) == margin and not _CLOSER.match(line)
        )
        elided = bool(line and is_outer and _is_elision(line, old))
        follows_gap = part and (not part[-1].strip() or _IMPORT.match(part[-1]))
        if line is None or elided or (is_outer and follows_gap):
            while part and not part[-1].strip():
                part.pop()
            yield from [part] if part else []
            part = []
        if line is not None and not elided and (part or line.strip()):
            part.append(line)


def _rewritten(lines: Lines, part: Lines) -> tuple[int, int, Lines] | None:
    """The range that this part rewrites, and what goes there."""
    head = next((at for at, line in enumerate(part) if not _ANNOTATION.match(line)), 0)
    if not (name := _name(part[head])):
        return _likest(lines, part)
    if not (same := [at for at, line in enumerate(lines) if _name(line) == name]):
        return None
    first = start = max(same, key=lambda at: len({*lines[at : _extent(lines, at)]} & {*part}))
    end, written = _extent(lines, first), _moved(part, _indent(part[head]), _indent(lines[first]))
    while head and start and _ANNOTATION.match(lines[start - 1]):
        start -= 1
    body, new_body = lines[first + 1 : end], written[head + 1 :]
    partial = any(_is_elision(line, lines) for line in new_body)
    if partial or (defined(new_body) and defined(body) - defined(new_body)):
        closers = int(bool(new_body and _CLOSER.match(new_body[-1])))
        inner = merged(body[: len(body) - closers], new_body[: len(new_body) - closers])
        if inner is None:
            raise ThinkchatError(f"The code shows only a part of {name}, whose place is unclear.")
        written = written[: head + 1] + inner + body[len(body) - closers :]
    return start, end, written


def _likest(lines: Lines, part: Lines) -> tuple[int, int, Lines] | None:
    """From the line that is most like its first to the one most like its last."""
    bare = [line.strip() for line in lines]

    def find(line: str, low: int, high: int) -> int | None:
        close = get_close_matches(line.strip(), bare[low:high], 1, _ALIKE)
        return bare.index(close[0], low) if close else None

    said = [line for line in part if not _ANNOTATION.match(line)] or part
    if (first := find(said[0], 0, len(lines))) is None:
        return None
    last = find(said[-1], first, first + len(part) + _SLACK)
    end = _extent(lines, first) if last is None and len(said) > 1 else (last or first) + 1
    start = first - (part[0].strip() == bare[first - 1] if first and part != said else 0)
    kept = [line for line in part if not _is_elision(line, lines)]
    return start, end, _moved(kept, _indent(said[0]), _indent(lines[first]))


def _extent(lines: Lines, first: int) -> int:
    """The end of the block that this line opens."""
    margin, end = len(_indent(lines[first])), first + 1
    for at, line in enumerate(lines[end:], end):
        depth = len(_indent(line))
        if line.strip() and (depth < margin or (depth == margin and not _CLOSER.match(line))):
            break
        end = at + 1 if line.strip() else end
    return end


@lru_cache(maxsize=2**16)
def _name(line: str) -> str | None:
    found = _DEFINITION.match(line[:300])
    return found and found[found.lastindex or 0]


def _is_elision(line: str, old: Lines) -> bool:
    return bool(_ELISION.match(line)) and line not in old


def _indent(line: str) -> str:
    return line[: len(line) - len(line.lstrip())]


def _moved(lines: Lines, old: str, new: str) -> Lines:
    return [new + line.removeprefix(old) if line.strip() else line for line in lines]
