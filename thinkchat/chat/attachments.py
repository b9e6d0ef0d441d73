"""Text files named in a message as @path: a file, some of its lines, a folder or a glob."""

import asyncio
import contextlib
import difflib
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from thinkchat.chat.workspace import Workspace
from thinkchat.core import figures
from thinkchat.store.conversations import Typed
from thinkchat.support.errors import ThinkchatError
from thinkchat.support.files import MB, read_text, user_path
from thinkchat.support.records import Record
from thinkchat.support.text import CHARS_PER_TOKEN, fenced, size_label

if TYPE_CHECKING:
    from pathspec import GitIgnoreSpec

_MOST_LOOKED_AT = 20_000
# The folder of an ignore file, and its patterns. The last that has a say decides.
_Rules = list[tuple[Path, "GitIgnoreSpec"]]
SIZE_LIMIT = 2 * MB  # For what one mention attaches.
MOST_FILES = 500
MENTION = re.compile(r'(?<![^\s(])@(?:"([^"\n]{1,1000})"(:[\d-]*\d-?)?|([^\s"]{1,1000}))')
_MOST_MENTIONS = 200
_LINES_FROM_LIMIT = 50 * MB
_BEING_TYPED = re.compile(r'(?<![^\s(])@(?:"([^"\n]*)|([^\s"]*))\Z')
_LINES = re.compile(r"(.+):(\d{1,9})(-(\d{0,9}))?")
_GLOB = re.compile(r"((?:[^*?\[]*/)?)([^/]*[*?\[].*)")
_PUNCTUATION = ".,;:!?)"
_LONGEST_COUNT_S = 1.0  # What is not counted by then gets an estimate.


def _rules_in(folder: Path) -> _Rules:
    from pathspec import GitIgnoreSpec

    files = [folder / ".git" / "info" / "exclude", folder / ".gitignore", folder / ".ignore"]
    texts = (file.read_text("utf-8-sig", "replace") for file in files if file.is_file())
    return [(folder, GitIgnoreSpec.from_lines(text.splitlines())) for text in texts]


def _rules_above(folder: Path) -> _Rules:
    """Up to the top of the repository, or else to the working folder."""
    line = [folder, *folder.parents]
    tops = [place for place in line if (place / ".git").exists()] + [Path.cwd(), folder]
    top = next(place for place in tops if place in line)
    return [rule for place in line[line.index(top) : 0 : -1] for rule in _rules_in(place)]


def _is_ignored(path: Path, is_folder: bool, rules: _Rules) -> bool:
    for folder, patterns in reversed(rules):
        name = path.relative_to(folder).as_posix()
        verdict = patterns.check_file(f"{name}/" if is_folder else name)
        if verdict.include is not None:
            return verdict.include
    return False


def files_under(folder: Path, glob: str = "**") -> Iterator[tuple[str, bool]]:
    """Each name that matches, and whether it is fit: not ignored, not hidden and not a link."""
    from pathspec import GitIgnoreSpec

    folder, wanted = folder.resolve(), GitIgnoreSpec.from_lines([f"/{glob}"])
    deepest = None if "**" in glob else glob.count("/")
    waiting, looked_at = [(folder, _rules_above(folder))], 0
    while waiting:
        place, rules = waiting.pop()
        rules = rules + _rules_in(place)
        for entry in os.scandir(place):
            if (looked_at := looked_at + 1) > _MOST_LOOKED_AT:
                raise ThinkchatError(f"it holds over {_MOST_LOOKED_AT:,} files")
            path, is_folder = Path(entry.path), entry.is_dir(follow_symlinks=False)
            name = path.relative_to(folder).as_posix()
            fit = not (entry.name.startswith(".") or _is_ignored(path, is_folder, rules))
            if not (is_folder and fit):
                if wanted.match_file(name):
                    yield name, fit and entry.is_file(follow_symlinks=False)
            elif deepest is None or name.count("/") < deepest:
                waiting.append((path, rules))


class Attachment(Record, frozen=True):
    name: str
    text: str


class Mention(Record, frozen=True):
    """What one @path stands for. With a `hint` it is sent as text; a `refusal` stops the send."""

    name: str
    files: tuple[Attachment, ...] = ()
    left_out: int = 0
    hint: str = ""
    refusal: str = ""


def mentions(typed: Typed) -> list[Mention]:
    """An @word that is not like a path, such as a decorator or a handle, is left out."""
    pasted, found = set(typed.pasted), {}
    matches = [match for match in MENTION.finditer(typed.text) if match.start() not in pasted]
    for quoted, lines, bare in dict.fromkeys(
        match.groups("") for match in matches[:_MOST_MENTIONS]
    ):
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
    """What a mention stands for: as it was written, or else without the punctuation after it."""
    name = next(filter(_exists, names), names[-1])
    lines, glob = _LINES.fullmatch(name), _GLOB.fullmatch(name)
    try:
        if _exists(name):
            if user_path(name).is_dir():
                return _many(name, name.removesuffix("/") + "/", "**")
            return Mention(name, (Attachment(name, _read(name, SIZE_LIMIT)),))
        if lines and _exists(lines[1]):
            last = int(lines[4]) if lines[4] else None if lines[3] else int(lines[2])
            return Mention(name, (_some_lines(lines[1], int(lines[2]), last),))
        if glob and _exists(glob[1] or "."):
            return _many(name, glob[1], glob[2])
    except (ThinkchatError, OSError, ValueError) as error:
        return Mention(name, refusal=f"Cannot attach {name}: {str(error).rstrip('.')}.")
    return _missing(lines[1] if lines else name)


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
        why = (
            f"All of {name} is ignored, hidden or not text" if found else f"{name} matches no file"
        )
        return Mention(name, hint=f"{why}: nothing is attached.")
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
        return sorted(f"{entry.name}/" if entry.is_dir() else entry.name for entry in entries)
    except (OSError, ValueError):
        return []


def completions(before_cursor: str) -> tuple[int, list[str]]:
    """How many characters the @path being typed has, and the mentions that could replace it."""
    match = _BEING_TYPED.search(before_cursor[-1000:])
    if not match:
        return 0, []
    head, slash, stem = (match[1] or match[2] or "").rpartition("/")
    fitting = (name for name in _listing(head + slash) if name.startswith(stem))
    names = [head + slash + name for name in fitting if stem or not name.startswith(".")]
    return len(match[0]), [
        f"@{name}" if " " not in name else f'@"{name}' + ("" if name.endswith("/") else '"')
        for name in names[:200]
    ]


class Attaching:
    """The files that the draft names, with their sizes in tokens."""

    def __init__(self, workspace: Workspace) -> None:
        self.mentions: list[Mention] = []
        self._workspace = workspace
        self._tokens: dict[Attachment, int | None] = {}

    async def look(self, typed: Typed) -> None:
        """Read and count what the draft names. The caller then shows `mentions`."""
        found = await asyncio.to_thread(mentions, typed)
        tokens = {file: self._tokens.get(file) for file in attached(found)}
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_LONGEST_COUNT_S):
                for file in [file for file, count in tokens.items() if count is None]:
                    tokens[file] = await self._workspace.count_privately(file.text)
        self.mentions, self._tokens = found, tokens

    def size_of(self, files: Sequence[Attachment]) -> str:
        counts = [self._tokens.get(file) for file in files]
        total = sum(
            len(file.text) / CHARS_PER_TOKEN if count is None else count
            for file, count in zip(files, counts, strict=True)
        )
        return figures.tokens(figures.about(f"{total:,.0f}", None in counts))

    def text_to_send(self, typed: Typed) -> str:
        """Refuses a file that was never shown, as when a terminal delivers a paste as keys."""
        found = mentions(typed)
        if refusal := next((mention.refusal for mention in found if mention.refusal), None):
            raise ThinkchatError(refusal)
        files, seen = attached(found, typed.detached), attached(self.mentions)
        if not {file.name for file in files} <= {file.name for file in seen}:
            raise ThinkchatError("Not sent yet: check the attached files, then send it again.")
        return with_attachments(typed.text, files)
