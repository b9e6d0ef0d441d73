"""Files named in a message as @path: a file, some of its lines or pages, a folder or a glob."""

import difflib
import hashlib
import os
import re
import threading
from collections.abc import Iterator, Sequence
from functools import lru_cache
from pathlib import Path
from typing import TYPE_CHECKING

from thinkchat.chat import documents
from thinkchat.core.messages import Attached, Attachment, Image, Origin
from thinkchat.store.conversations import Typed
from thinkchat.support.errors import ThinkchatError
from thinkchat.support.files import MB, read_text, short_name, user_path
from thinkchat.support.records import Record
from thinkchat.support.text import size_label, well_formed

if TYPE_CHECKING:
    from pathspec import GitIgnoreSpec

_MOST_LOOKED_AT = 20_000
# The folder of an ignore file, and its patterns. The last that has a say decides.
_Rules = list[tuple[Path, "GitIgnoreSpec"]]
SIZE_LIMIT = 2 * MB  # For what one mention attaches.
MOST_FILES, MOST_DOCUMENTS = 500, 20
MENTION = re.compile(r'(?<![^\s(])@(?:"([^"\n]{1,1000})"(:[\d-]*\d-?)?|([^\s"]{1,1000}))')
_MOST_MENTIONS = 200
_BEING_TYPED = re.compile(r'(?<![^\s(])@(?:"([^"\n]*)|([^\s"]*))\Z')
_LINES = re.compile(r"(.+):(\d{1,9})(-(\d{0,9}))?")
_GLOB = re.compile(r"((?:[^*?\[]*/)?)([^/]*[*?\[].*)")
_PUNCTUATION = ".,;:!?)"
_OFFICE = ".doc", ".odt", ".rtf", ".ppt", ".pptx", ".odp", ".xls", ".xlsx", ".ods"


def _rules_in(folder: Path) -> _Rules:
    from pathspec import GitIgnoreSpec

    files = [folder / ".git" / "info" / "exclude", folder / ".gitignore", folder / ".ignore"]
    texts = (file.read_text("utf-8-sig", "replace") for file in files if file.is_file())
    return [
        (folder, GitIgnoreSpec.from_lines(filter(_is_pattern, text.splitlines()))) for text in texts
    ]


def _is_pattern(line: str) -> bool:
    """Git passes over a line that it cannot read, and so must we."""
    from pathspec import GitIgnoreSpec

    try:
        GitIgnoreSpec.from_lines([line])
    except (re.error, ValueError):
        return False
    return True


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


class Mention(Record, frozen=True):
    """What one @path stands for. With a `hint` it is sent as text; a `refusal` stops the send.

    `note` says what a document became. One that is still being converted is `reading`.
    """

    name: str
    files: tuple[Attachment, ...] = ()
    left_out: int = 0
    hint: str = ""
    refusal: str = ""
    note: str = ""
    reading: threading.Event | None = None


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


def named(name: str) -> list[Attachment]:
    """What a command's --file stands for. It waits for documents, and takes a stream too."""
    path = user_path(name)
    if _exists(name) and (path.is_fifo() or path.is_char_device()):
        return [Attached.of(well_formed(name), read_text(path, SIZE_LIMIT))]
    while (mention := _resolve([name])) and mention.reading:
        mention.reading.wait()
    if not (mention and mention.files):
        why = mention and (mention.refusal or mention.hint)
        raise ThinkchatError(why or f"There is no file {name}.")
    return list(mention.files)


def digest_of(path: Path) -> str:
    status = path.stat()
    return _digest(path, (status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns))


@lru_cache(maxsize=4 * MOST_FILES)
def _digest(path: Path, state: tuple[int, ...]) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:32]


def has_changed(origin: Origin) -> bool:
    """Whether the file is there, and is no longer what was attached."""
    try:
        path = Path(origin.path)
        fits = path.is_file() and path.stat().st_size <= documents.FILE_LIMIT
        return fits and digest_of(path) != origin.digest
    except (OSError, ValueError):
        return False


def mention_of(origin: Origin) -> str:
    """What to type to attach it again."""
    name = short_name(Path(origin.path))
    return f'@"{name}"{origin.span}' if re.search(r"\s", name) else f"@{name}{origin.span}"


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
            return _one(name)
        if lines and _exists(lines[1]):
            last = int(lines[4]) if lines[4] else None if lines[3] else int(lines[2])
            return _part(name, lines[1], int(lines[2]), last)
        if glob and _exists(glob[1] or "."):
            return _many(name, glob[1], glob[2])
    except documents.StillReading as conversion:
        return Mention(name, reading=conversion.done)
    except re.error:  # Brackets that are no range, as in a web framework's paths.
        pass
    except (ThinkchatError, OSError, ValueError) as error:
        return Mention(name, refusal=f"Cannot attach {name}: {str(error).rstrip('.')}.")
    return _missing(lines[1] if lines else name)


def _origin(name: str, span: str = "") -> Origin:
    """Taken before the file is read, so that an edit in between shows as a change."""
    path = user_path(name).absolute()
    if not path.is_file():
        raise ThinkchatError("it is not a regular file")
    documents.check_size(path)
    return Origin(well_formed(str(path)), digest_of(path), span)


def _text(name: str, text: str, origin: Origin) -> Attached:
    if len(text) > SIZE_LIMIT:
        raise ThinkchatError(f"that is more than {size_label(SIZE_LIMIT)} of text")
    return Attached.of(well_formed(name), text, origin)


def _source(name: str) -> Attached:
    """A text file as it is. Attaching a web page's source again needs a range."""
    origin = _origin(name, ":1-" if documents.kind_of(Path(name)) else "")
    return _text(name, read_text(user_path(name), SIZE_LIMIT), origin)


def _one(name: str) -> Mention:
    path = user_path(name).absolute()
    if path.suffix.lower() in _OFFICE:
        raise ThinkchatError("this format is not read. Save it as PDF, .docx or CSV")
    if not documents.kind_of(path):
        return Mention(name, (_source(name),))
    origin = _origin(name)
    result = documents.converted(path, origin.digest)
    if data := result.get("data"):
        image = Image(result["media_type"], data, well_formed(name), origin)
        return Mention(name, (image,), note=result["note"])
    return Mention(name, (_text(name, result["text"], origin),), note=result["note"])


def _part(mention: str, name: str, first: int, last: int | None) -> Mention:
    """Some pages of a PDF, or some lines of any other file's source."""
    if last is not None and last < first:
        raise ThinkchatError("the range ends before it starts")
    path, origin = user_path(name).absolute(), _origin(name, mention.removeprefix(name))
    if documents.kind_of(path) == "pdf":
        result = documents.converted(path, origin.digest, (first, last))
        return Mention(mention, (_text(mention, result["text"], origin),), note=result["note"])
    lines = read_text(user_path(name), documents.FILE_LIMIT).removesuffix("\n").split("\n")
    last = len(lines) if last is None else min(last, len(lines))
    if not 1 <= first <= last:
        raise ThinkchatError(f"its lines are 1-{len(lines)}")
    which = f"line {first}" if first == last else f"lines {first}-{last}"
    return Mention(
        mention, (_text(f"{name}, {which}", "\n".join(lines[first - 1 : last]), origin),)
    )


def _many(name: str, folder: str, glob: str) -> Mention:
    """Web pages count as source here. Documents and images count only if the glob asks for them."""
    found = sorted(files_under(user_path(folder or "."), glob))
    converts = documents.kind_of(Path(glob)) not in (None, "page")
    if converts and len(found) > MOST_DOCUMENTS:
        raise ThinkchatError(f"it matches over {MOST_DOCUMENTS} documents or images")
    files = list[Attachment]()
    for inner in (folder + inner for inner, fit in found if fit):
        try:
            if converts:
                files += _one(inner).files
            elif user_path(inner).stat().st_size <= SIZE_LIMIT and Path(inner).suffix != ".pdf":
                files.append(_source(inner))
        except (ThinkchatError, OSError) as error:
            if converts:  # It was asked for by its kind.
                raise ThinkchatError(f"{inner}: {error}") from None
        size = sum(len(file.text) for file in files if isinstance(file, Attached))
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
