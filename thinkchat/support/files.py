"""Reading files as people save them, and writing files so that a crash loses nothing."""

import json
import os
import re
import tempfile
import tomllib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from thinkchat.support.errors import ThinkchatError
from thinkchat.support.text import size_label, well_formed

MB = 1_000_000
NESTING_LIMIT = 100
_MOST_LINKS = 40
ESCAPED_SURROGATE = re.compile(r"\\u[dD][89a-fA-F]")


class TooComplex(ThinkchatError):
    """Valid JSON or TOML that Python cannot hold."""

    def __init__(self, name: str) -> None:
        super().__init__(f"{name} is nested too deeply or holds a huge number.")


@contextmanager
def explaining(attempt: str) -> Iterator[None]:
    """Turns the system's refusal into "Cannot ATTEMPT: why". A closed pipe is no such failure."""
    try:
        yield
    except BrokenPipeError:
        raise
    except OSError as error:
        raise ThinkchatError(f"Cannot {attempt}: {error.strerror}.") from None


def decode_text(data: bytes, name: str) -> str:
    """Decode UTF-8, -16 or -32 and turn every line ending into a newline."""
    try:
        text = data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        if b"\0" in data:
            raise ThinkchatError(f"{name} is a binary file, not text.") from None
        line = data.count(b"\n", 0, error.start) + 1
        raise ThinkchatError(
            f"{name}, line {line}: this is not UTF-8 text. Save the file as UTF-8."
        ) from None
    if "\0" in text:
        raise ThinkchatError(f"{name} is a binary file, not text.")
    return text.lstrip("\ufeff").replace("\r\n", "\n").replace("\r", "\n")


def read_text(path: Path, limit: int) -> str:
    with explaining(f"read {path}"), path.open("rb") as file:
        data = file.read(limit + 1)
    if len(data) > limit:
        raise ThinkchatError(f"{path} is larger than the limit of {size_label(limit)}.")
    return decode_text(data, str(path))


def user_path(name: str) -> Path:
    return Path(os.path.expanduser(name))  # noqa: PTH111 (pathlib's raises on an unknown user)


def short_name(path: Path) -> str:
    """From the working folder, if it lies inside."""
    path = path.absolute()
    return str(path.relative_to(Path.cwd()) if path.is_relative_to(Path.cwd()) else path)


def new_file(name: str) -> Path:
    path = user_path(name.strip()).absolute()
    if os.path.lexists(path):
        raise ThinkchatError(f"{path} exists already. Choose another name.")
    return path


def toml_files(path: Path) -> list[Path]:
    """Those in a folder, less the hidden ones: editors and macOS keep their own there."""
    return sorted(file for file in path.glob("[!.]*") if file.suffix.lower() == ".toml")


def parse_toml(text: str, name: str) -> dict[str, Any]:
    try:
        return tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        last = f"at line {text.rstrip().count(chr(10)) + 1}"
        reason = str(error).replace("at end of document", last)
        raise ThinkchatError(f"{name} is not valid TOML: {reason}.") from None
    except (RecursionError, ValueError):
        raise TooComplex(name) from None


def parse_json(text: str, name: str, first_line: int = 1) -> Any:
    try:
        value = json.loads(text)
        if ESCAPED_SURROGATE.search(text):
            value = json.loads(well_formed(json.dumps(value, ensure_ascii=False)))
    except json.JSONDecodeError as error:
        line = first_line + error.lineno - 1
        raise ThinkchatError(f"{name}, line {line}: not valid JSON ({error.msg}).") from None
    except (RecursionError, ValueError):
        raise TooComplex(name) from None
    return value


def too_deep(value: Any) -> bool:
    level = [value]
    for _ in range(NESTING_LIMIT + 1):
        tables = [item.values() for item in level if isinstance(item, dict)]
        if not (nested := tables + [item for item in level if isinstance(item, list)]):
            return False
        level = [item for items in nested for item in items]
    return True


def private_folder(path: Path) -> Path:
    with explaining(f"create the folder {path}"):
        if not path.parent.exists():
            private_folder(path.parent)
        path.mkdir(mode=0o700, exist_ok=True)
    return path


@contextmanager
def replacing(path: Path) -> Iterator[IO[bytes]]:
    """A private file that takes the place of `path` only once it is complete."""
    path = path.resolve()  # Write through a symbolic link, as dotfile managers expect.
    private_folder(path.parent)
    with explaining(f"write {path}"):
        handle, draft = tempfile.mkstemp(
            dir=path.parent, prefix=f".{path.name[:60]}.", suffix=".part"
        )
        try:
            with os.fdopen(handle, "wb") as file:
                yield file
            Path(draft).replace(path)
        finally:
            Path(draft).unlink(missing_ok=True)


def _descriptor(path: Path) -> int | None:
    """The open file that a name such as /dev/stdout or /dev/fd/3 stands for."""
    for _ in range(_MOST_LINKS):
        if path.name.isdecimal() and path.parent.resolve() == Path("/dev/fd").resolve():
            return int(path.name)
        if not path.is_symlink():
            break
        path = path.parent / path.readlink()
    return None


def write_text(path: Path, text: str) -> None:
    """Replace a file once the new one is whole. A stream is written to, where it stands."""
    with explaining(f"write {path}"):
        descriptor = _descriptor(path)
        if descriptor is not None or path.is_char_device() or path.is_fifo():
            # Opened again by its name, a file that the shell appends to would be emptied.
            handle = os.open(path, os.O_WRONLY) if descriptor is None else os.dup(descriptor)
            with os.fdopen(handle, "wb") as stream:
                stream.write(text.encode())
            return
    with replacing(path) as file:
        file.write(text.encode())
        file.flush()
        os.fsync(file.fileno())
