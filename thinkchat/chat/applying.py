"""Writing a reply's code to a file: which file, the change as a diff, and its undo."""

import difflib
import json
import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Literal

from thinkchat.chat import patching
from thinkchat.core.messages import Attached, Attachment
from thinkchat.core.node import Node
from thinkchat.support.errors import ThinkchatError
from thinkchat.support.fences import CodeBlock, code_blocks
from thinkchat.support.files import (
    MB,
    decode_text,
    explaining,
    replacing,
    short_name,
    user_path,
)
from thinkchat.support.records import Record
from thinkchat.support.text import size_label

Mode = Literal["in place", "whole file", "at the end"]
MODES: tuple[Mode, ...] = "in place", "whole file", "at the end"
FILE_LIMIT = 2 * MB
_PATH = re.compile(r"(?<![\w./-])[\w./-]{0,60}\w\.[A-Za-z]\w{0,9}(?![\w(/])")
_NAMING_COMMENT = re.compile(
    r"(?i)(?:#|//|--|/\*|<!--) *(?:file(?:name)?: *)?(\S{1,60}\.\w{1,10})\W*$"
)
_NOT_FILES = "sh", "bash", "shell", "console", "text", "output"


class Outdated(ThinkchatError):
    """The file is no longer what the diff was made from."""


class Proposal(Record, frozen=True):
    """A code block, or a diff's `hunks` for one file. `name` is the file that is likely meant."""

    code: str
    name: str
    hunks: list[patching.Hunk]


class Change(Record, frozen=True):
    """The bytes of a file before and after. None is no file."""

    path: Path
    before: bytes | None
    after: bytes | None
    mode: Mode | None = None
    diff: str = ""

    @property
    def undone(self) -> "Change":
        return Change(self.path, self.after, self.before)

    def write(self) -> None:
        """Refuses if the file has been edited since."""
        path = self.path
        if _bytes_of(path) != self.before:
            raise Outdated(f"{short_name(path)} has changed since, so it was not touched.")
        with explaining(f"write {short_name(path)}"):
            if self.after is None:
                path.unlink()
            elif self.before is None:
                path.parent.mkdir(parents=True, exist_ok=True)
                with path.open("xb") as new:
                    new.write(self.after)
            elif not os.access(path, os.W_OK):
                raise ThinkchatError(f"{short_name(path)} is read-only.")
            else:
                with replacing(path) as file:
                    file.write(self.after)
                    os.fchmod(file.fileno(), path.stat().st_mode)


def proposals(node: Node, attachments: Sequence[Attachment]) -> list[Proposal]:
    """`attachments` are the files of the conversation, oldest first."""
    files = {
        short_name(Path(part.origin.path)): part.content
        for part in attachments
        if isinstance(part, Attached) and part.origin
    }
    blocks, found = code_blocks(node.content), []
    if blocks and not blocks[-1].closed and node.reply and node.reply.finish != "stop":
        if len(blocks) == 1:
            raise ThinkchatError("The code block was cut off. Continue the reply first.")
        blocks.pop()
    for block in blocks:
        changes = patching.hunks_in(block.code, block.info.lower()) or {"": []}
        for named, hunks in changes.items():
            names = filter(None, (_known(name, files) for name in _names(named, block, files)))
            found.append(Proposal(block.code, next(names, ""), hunks))
    return found


def _names(named: str, block: CodeBlock, files: dict[str, str]) -> Iterator[str]:
    """The files that a block may be for, the likeliest first."""
    lines = block.code.split("\n")
    comment = _NAMING_COMMENT.match(lines[0])
    yield from _PATH.findall(f"{named} {block.info} {comment[1] if comment else ''}")
    if block.info.lower() in _NOT_FILES:
        return
    own, newest = patching.defined(lines), list(files)[::-1]
    yield from (name for name in newest if own & patching.defined(files[name].split("\n")))
    mentioned = _PATH.findall(block.lead[-300:])[::-1]
    yield from (name for name in mentioned if _is_there(name) or _attached_as(name, files))
    bare = {line[1:].strip() for line in lines} | {line.strip() for line in lines}
    shared = {name: bare & {*map(str.strip, files[name].split("\n"))} - {""} for name in newest}
    yield from sorted(filter(shared.get, shared), key=lambda name: -len(shared[name]))
    yield from re.findall(rf"`({_PATH.pattern})`\W*$", block.lead)
    yield from newest if len(newest) == 1 else ()


def _is_there(name: str) -> bool:
    return os.path.isfile(name)  # noqa: PTH113 (pathlib's can raise)


def _attached_as(name: str, files: dict[str, str]) -> str | None:
    return next((known for known in files if f"/{known}".endswith(f"/{name}")), None)


def _known(name: str, files: dict[str, str]) -> str | None:
    """The model's word leads to an attached file, or to a visible one in the working folder."""
    if name in files:
        return name
    if not _is_there(name) and (attached := _attached_as(name, files)):
        return attached
    path, here = Path(os.path.realpath(name)), Path.cwd()
    inside = path.is_relative_to(here) and path.relative_to(here).parts
    return name if inside and not any(part.startswith(".") for part in inside) else None


def _bytes_of(path: Path) -> bytes | None:
    with explaining(f"read {short_name(path)}"):
        if not path.exists():
            return None
        if not path.is_file():
            raise ThinkchatError(f"{short_name(path)} is not a regular file.")
        if path.stat().st_size > FILE_LIMIT:
            raise ThinkchatError(f"{short_name(path)} is larger than {size_label(FILE_LIMIT)}.")
        return path.read_bytes()


def planned(proposal: Proposal, name: str, mode: Mode | None = None) -> Change:
    """What the proposal would do to that file. With no `mode`, the code shows which is meant."""
    if not name.strip():
        raise ThinkchatError("Name the file to write.")
    path = Path(os.path.realpath(user_path(name.strip())))
    before = _bytes_of(path)
    text = decode_text(before or b"", name)
    old, code = text.removesuffix("\n").split("\n") if text else [], proposal.code.split("\n")
    comment = _NAMING_COMMENT.match(code[0])
    if comment and Path(comment[1]).name == path.name and code[0] not in old:
        code = "\n".join(code[1:]).lstrip("\n").split("\n")
    if proposal.hunks:
        new, mode = patching.patched(old, proposal.hunks), None
    elif not old:
        new, mode = code, None
    else:
        mode = mode or ("whole file" if patching.is_whole(old, code) else "in place")
        new = _written(old, code, mode)
    if new == old:
        raise ThinkchatError(f"{short_name(path)} already holds this.")
    diff = list(difflib.unified_diff(old, new, lineterm=""))[2:]
    return Change(path, before, _encoded(before or b"", old, new), mode, "\n".join(diff))


def _written(old: list[str], code: list[str], mode: Mode) -> list[str]:
    if mode != "in place":
        return code if mode == "whole file" else [*old, "", *code]
    if (lines := patching.merged(old, code)) is None:
        raise ThinkchatError("The code rewrites no part of this file. Choose another way.")
    return lines


def _encoded(before: bytes, old: list[str], new: list[str]) -> bytes:
    """In the file's own encoding. A line keeps its ending, and a new one gets the first's."""
    encoding = json.detect_encoding(before)
    if encoding == "utf-16":  # Python's codec of this name would write its own byte order.
        encoding = "utf-16-le" if before.startswith(b"\xff") else "utf-16-be"
    text = before.decode(encoding)
    mark, ends = re.match("\ufeff*", text), re.findall(r"\r\n?|\n", text)
    usual = ends[0] if ends else "\n"
    endings = [usual] * len(new)
    for was, now, size in difflib.SequenceMatcher(None, old, new).get_matching_blocks():
        endings[now : now + size] = [*ends[was : was + size], usual][:size]
    if len(ends) < len(old) and new:
        endings[-1] = ""
    lines = (line + ending for line, ending in zip(new, endings, strict=True))
    return "".join([mark[0] if mark else "", *lines]).encode(encoding)
