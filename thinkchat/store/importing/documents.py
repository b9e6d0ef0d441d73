"""The JSON documents in a file, a pipe or a zip, with progress as they are read.

The standard decoder does the parsing. The streaming parser ijson refuses or garbles half a
surrogate pair, which a browser writes wherever it has cut a title in the middle of an emoji.
"""

import contextlib
import io
import json
import re
import shutil
import tempfile
import zipfile
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path, PurePosixPath
from typing import IO, Any

from thinkchat.store.importing.foreign import LeftOut, Omissions
from thinkchat.support.errors import ThinkchatError
from thinkchat.support.files import ESCAPED_SURROGATE, MB, TooComplex, parse_json
from thinkchat.support.text import size_label

SIZE_LIMIT = 2000 * MB  # Of one value: what an export of format 1 can come to.
BLOCK = MB
_LONGEST_TOKEN = 12  # An escaped surrogate pair. A fault nearer the end may only be the cut.
_VISIBLE = re.compile("[^ \t\r\n\ufeff]")
_DECODER = json.JSONDecoder()
Report = Callable[[int, int], None]
_CHATGPT_PART = re.compile(r"conversations(-\d+)?\.json")
_CHATGPT_INNER = re.compile(r"Conversations__.*\.zip")  # In an export from the privacy portal.
# The last three are for a password, a rare compression and a name that is not UTF-8.
_BAD_ZIP = zipfile.BadZipFile, RuntimeError, NotImplementedError, UnicodeDecodeError


class Document:
    """JSON that is read a block at a time. `is_list` is known once a value is read."""

    def __init__(
        self, file: IO[bytes], name: str, progress: Callable[[int], None], zipped: bool
    ) -> None:
        self.name, self.zipped, self.is_list = name, zipped, False
        with _explained(name):
            self._file = io.TextIOWrapper(file, json.detect_encoding(_start(file)))
        self._progress = progress
        self._text, self._at, self._first_line = "", 0, 1

    def values(self) -> Iterator[Any]:
        """The items of a list, or else each value in turn, as in JSON Lines."""
        self.is_list = self._take("[")
        if not self.is_list:
            yield self._value()
            while self._peek():
                yield self._value()
            return
        if not self._take("]"):
            yield self._value()
            while self._take(","):
                yield self._value()
            if not self._take("]"):
                raise self._invalid("Expecting ',' delimiter", self._at)
        if self._peek():
            raise self._invalid("Extra data", self._at)

    def _more(self, size: int) -> str:
        self._progress(self._file.buffer.tell())
        with _explained(self.name):
            try:
                return self._file.read(size)
            except UnicodeError:
                raise ThinkchatError(
                    f"{self.name} is neither a zip nor UTF-8 text. If it is JSON, save it as UTF-8."
                ) from None

    def _fill(self) -> bool:
        held = len(self._text) - self._at
        if held > SIZE_LIMIT:
            raise ThinkchatError(
                f"A conversation in {self.name} is over the limit of {size_label(SIZE_LIMIT)}."
            )
        # Doubling keeps the repeated tries at a long value linear in all.
        if not (block := self._more(max(BLOCK, held))):
            return False
        self._first_line += self._text.count("\n", 0, self._at)
        self._text, self._at = self._text[self._at :] + block, 0
        return True

    def _peek(self) -> str:
        while not (found := _VISIBLE.search(self._text, self._at)):
            self._at = len(self._text)
            if not self._fill():
                return ""
        self._at = found.start()
        return found[0]

    def _take(self, mark: str) -> bool:
        found = self._peek() == mark
        self._at += found
        return found

    def _value(self) -> Any:
        self._peek()
        while True:
            try:
                value, end = _DECODER.raw_decode(self._text, self._at)
                break
            except json.JSONDecodeError as error:
                near_end = error.pos >= len(self._text) - _LONGEST_TOKEN
                if not ((near_end or error.msg.startswith("Unterminated")) and self._fill()):
                    raise self._invalid(error.msg, error.pos) from None
            except (RecursionError, ValueError):
                raise TooComplex(self.name) from None
        if ESCAPED_SURROGATE.search(self._text, self._at, end):
            value = parse_json(self._text[self._at : end], self.name)
        self._at = end
        return value

    def _invalid(self, reason: str, position: int) -> ThinkchatError:
        if "\0" in self._text:
            return ThinkchatError(f"{self.name} is a binary file, not text.")
        line = self._first_line + self._text.count("\n", 0, position)
        return ThinkchatError(f"{self.name}, line {line}: not valid JSON ({reason}).")


def read_documents(path: Path, report: Report, omissions: Omissions) -> Iterator[Document]:
    with contextlib.ExitStack() as stack:
        with _explained(str(path)):
            file: IO[bytes] = stack.enter_context(path.open("rb"))
            if not file.seekable():
                file = _copied(file, stack.enter_context(tempfile.TemporaryFile()), path)
            size = file.seek(0, io.SEEK_END)
            zipped = _start(file).startswith(b"PK")
        if zipped:
            yield from _members(file, path, report, omissions)
        else:
            yield Document(file, str(path), lambda done: report(done, size), zipped=False)
            report(size, size)


@contextlib.contextmanager
def _explained(name: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise ThinkchatError(f"Cannot read {name}: {error.strerror or error}.") from None
    except (*_BAD_ZIP, zlib.error, EOFError) as error:
        raise ThinkchatError(
            f"Cannot read {name}: the zip is damaged, incomplete or locked ({error})."
        ) from None


def _copied(pipe: IO[bytes], file: IO[bytes], path: Path) -> IO[bytes]:
    """A zip is read from its end, and progress needs a size: a pipe gives neither."""
    while block := pipe.read(MB):
        file.write(block)
        if file.tell() > SIZE_LIMIT:
            raise ThinkchatError(f"{path} is larger than the limit of {size_label(SIZE_LIMIT)}.")
    return file


def _start(file: IO[bytes]) -> bytes:
    file.seek(0)
    start = file.read(4)
    file.seek(0)
    return start


def _members(
    file: IO[bytes], path: Path, report: Report, omissions: Omissions, outermost: bool = True
) -> Iterator[Document]:
    with _explained(str(path)):
        archive = zipfile.ZipFile(file)
    files = [
        (info, name)
        for info in sorted(archive.infolist(), key=lambda info: info.filename)
        if not info.is_dir() and not (name := PurePosixPath(info.filename).name).startswith(".")
    ]
    if inner := [info for info, name in files if outermost and _CHATGPT_INNER.fullmatch(name)]:
        omissions.count(LeftOut.OTHER_FILE, len(files) - len(inner))
        for info in inner:
            # Read in place, it would be inflated again from its start at every step back.
            with contextlib.ExitStack() as stack:
                with _explained(f"{info.filename} in {path}"), archive.open(info) as member:
                    copy = stack.enter_context(tempfile.TemporaryFile())
                    shutil.copyfileobj(member, copy)
                yield from _members(copy, path / info.filename, report, omissions, outermost=False)
        return
    wanted = [info for info, name in files if _CHATGPT_PART.fullmatch(name)] or [
        info for info, name in files if name.lower().endswith((".json", ".jsonl"))
    ]
    omissions.count(LeftOut.OTHER_FILE, len(files) - len(wanted))
    before, total = 0, sum(info.file_size for info in wanted)

    def progress(done: int) -> None:
        report(before + done, total)

    for info in wanted:
        name = f"{info.filename} in {path}"
        with _explained(name):
            member = archive.open(info)
        with member:
            yield Document(member, name, progress, zipped=True)
        before += info.file_size
    report(total, total)
