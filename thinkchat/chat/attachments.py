"""Text files named in a message as @path: a file, some of its lines, a folder or a glob."""

import difflib
import os
import re
from collections.abc import Sequence
from dataclasses import dataclass

from thinkchat.errors import ThinkchatError
from thinkchat.files import MB, read_text, user_path
from thinkchat.store.drafts import Typed
from thinkchat.text import fenced, size_label

SIZE_LIMIT = 2 * MB  # For what one mention attaches.
MOST_FILES = 500
MENTION = re.compile(r'(?<![^\s(])@(?:"([^"\n]{1,1000})"(:[\d-]*\d-?)?|([^\s"]{1,1000}))')
_MOST_MENTIONS = 200
_LINES_FROM_LIMIT = 50 * MB
_BEING_TYPED = re.compile(r'(?<![^\s(])@(?:"([^"\n]*)|([^\s"]*))\Z')
_LINES = re.compile(r"(.+):(\d{1,9})(-(\d{0,9}))?")
_GLOB = re.compile(r"((?:[^*?\[]*/)?)([^/]*[*?\[].*)")
_PUNCTUATION = ".,;:!?)"


@dataclass(frozen=True)
class Attachment:
    name: str
    text: str


@dataclass(frozen=True)
class Mention:
    """What one @path stands for. With a `hint` it is sent as text; a `refusal` stops the send."""

    name: str
    files: tuple[Attachment, ...] = ()
    left_out: int = 0
    hint: str = ""
    refusal: str = ""


def mentions(typed: Typed) -> list[Mention]:
    """An @word that is not like a path, such as a decorator or a handle, is left out."""
    pasted, found = set(typed.pasted), {}
    matches = [each for each in MENTION.finditer(typed.text) if each.start() not in pasted]
    for quoted, lines, bare in dict.fromkeys(each.groups("") for each in matches[:_MOST_MENTIONS]):
        names = [quoted + lines] if quoted else [bare, bare.rstrip(_PUNCTUATION)]
        if mention := _resolve(names):
            found[mention.name] = mention
    return list(found.values())


def attached(found: Sequence[Mention], detached: Sequence[str] = ()) -> list[Attachment]:
    """Each file once, less those that the user has removed."""
    files = {file.name: file for mention in found for file in mention.files}
    return [file for file in files.values() if file.name not in detached]


def with_attachments(text: str, files: Sequence[Attachment]) -> str:
    return text + "".join(f"\n\n{file.name}:\n{fenced(file.text)}" for file in files)


def _exists(name: str) -> bool:
    return bool(name) and os.path.exists(user_path(name))  # noqa: PTH110 (pathlib's can raise)


def _resolve(names: list[str]) -> Mention | None:
    """`names`: as it was written, and then without the punctuation that follows it."""
    name = next(filter(_exists, names), names[-1])
    lines, glob = _LINES.fullmatch(name), _GLOB.fullmatch(name)
    try:
        if _exists(name):
            return _whole(name)
        if lines and _exists(lines[1]):
            last = int(lines[4]) if lines[4] else None if lines[3] else int(lines[2])
            return Mention(name, (_some_lines(lines[1], int(lines[2]), last),))
        if glob and _exists(glob[1] or "."):
            return _many(name, glob[1], glob[2])
    except (ThinkchatError, OSError, ValueError) as error:
        return Mention(name, refusal=f"Cannot attach {name}: {str(error).rstrip('.')}.")
    return _missing(lines[1] if lines else name)


def _whole(name: str) -> Mention:
    if user_path(name).is_dir():
        return _many(name, name.removesuffix("/") + "/", "**")
    return Mention(name, (Attachment(name, _read(name, SIZE_LIMIT)),))


def _read(name: str, limit: int) -> str:
    if not user_path(name).is_file():
        raise ThinkchatError("it is not a regular file")
    return read_text(user_path(name), limit)


def _some_lines(name: str, first: int, last: int | None) -> Attachment:
    if last is not None and last < first:
        raise ThinkchatError("the range ends before it starts")
    lines = _read(name, _LINES_FROM_LIMIT).removesuffix("\n").split("\n")
    last = len(lines) if last is None else min(last, len(lines))
    if not 1 <= first <= last:
        raise ThinkchatError(f"its lines are 1-{len(lines)}")
    if len(text := "\n".join(lines[first - 1 : last])) > SIZE_LIMIT:
        raise ThinkchatError(f"that is more than {size_label(SIZE_LIMIT)} of text")
    which = f"line {first}" if first == last else f"lines {first}-{last}"
    return Attachment(f"{name}, {which}", text)


def _many(name: str, folder: str, glob: str) -> Mention:
    from thinkchat.chat.folders import files_under

    found = sorted(files_under(user_path(folder or "."), glob))
    files, size = [], 0
    for inner in (inner for inner, fit in found if fit):
        try:
            files.append(Attachment(folder + inner, _read(folder + inner, SIZE_LIMIT)))
        except ThinkchatError:  # Binary, too large or unreadable.
            continue
        size += len(files[-1].text)
        if size > SIZE_LIMIT or len(files) > MOST_FILES:
            raise ThinkchatError(f"it holds over {MOST_FILES} files or {size_label(SIZE_LIMIT)}")
    if not files:
        why = "is ignored, hidden or not text" if found else "matches no file"
        return Mention(name, hint=f"{'All of ' * bool(found)}{name} {why}: nothing is attached.")
    return Mention(name, tuple(files), len(found) - len(files))


def _missing(name: str) -> Mention | None:
    head, slash, stem = name.rpartition("/")
    close = difflib.get_close_matches(stem, _listing(head + slash), 1, 0.8)
    guess = f" Did you mean {head}{slash}{close[0]}?" if close else ""
    if name.startswith(("./", "../", "~/")):
        return Mention(name, refusal=f"Cannot attach {name}: there is no such file.{guess}")
    if close or slash or "." in name:
        return Mention(name, hint=f"There is no file {name}: nothing is attached.{guess}")
    return None


def _listing(folder: str) -> list[str]:
    try:
        entries = os.scandir(user_path(folder or "."))
        return sorted(each.name + "/" * each.is_dir() for each in entries)
    except (OSError, ValueError):
        return []


def completions(before_cursor: str) -> tuple[int, list[str]]:
    """How many characters the @path being typed has, and the mentions that could replace it."""
    match = _BEING_TYPED.search(before_cursor[-1000:])
    if not match:
        return 0, []
    head, slash, stem = (match[1] or match[2] or "").rpartition("/")
    fitting = (each for each in _listing(head + slash) if each.startswith(stem))
    names = [head + slash + each for each in fitting if stem or not each.startswith(".")]
    return len(match[0]), [
        f"@{name}" if " " not in name else f'@"{name}' + '"' * (not name.endswith("/"))
        for name in names[:200]
    ]
