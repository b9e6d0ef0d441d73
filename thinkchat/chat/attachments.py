"""Text files named in a message as @path."""

import os
import re
from dataclasses import dataclass

from thinkchat.errors import ThinkchatError
from thinkchat.files import MB, read_text, user_path

SIZE_LIMIT = 2 * MB
_MOST_MENTIONS = 200
_MENTION = re.compile(r'(?<!\S)@(?:"([^"\n]{1,1000})"|([^\s"]{1,1000}))')
_BEING_TYPED = re.compile(r'(?<!\S)@(?:"([^"\n]*)|([^\s"]*))\Z')


@dataclass(frozen=True)
class Attachment:
    name: str
    text: str


def attachments(draft: str) -> list[Attachment]:
    """An @word that names no file, such as a decorator or a handle, stays text."""
    found: dict[str, Attachment] = {}
    for quoted, bare in _MENTION.findall(draft)[:_MOST_MENTIONS]:
        names = [quoted] if quoted else [bare, bare.rstrip(".,;:!?)")]
        name = next((each for each in names if os.path.isfile(user_path(each))), None)  # noqa: PTH113
        if name and name not in found:
            found[name] = Attachment(name, read_text(user_path(name), SIZE_LIMIT))
        elif not name and bare.startswith(("./", "../", "~/")):
            raise ThinkchatError(f"Cannot attach {bare}: there is no such file.")
    return list(found.values())


def with_attachments(draft: str, files: list[Attachment]) -> str:
    for file in files:
        fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", file.text))])
        body = file.text.removesuffix("\n")
        draft += f"\n\n{file.name}:\n{fence}\n{body}\n{fence}"
    return draft


def completions(before_cursor: str) -> tuple[int, list[str]]:
    """How many characters the @path being typed has, and the mentions that could replace it."""
    match = _BEING_TYPED.search(before_cursor[-1000:])
    if not match:
        return 0, []
    head, slash, stem = (match[1] or match[2] or "").rpartition("/")
    try:
        entries = [
            each for each in user_path(head + slash or ".").iterdir() if each.name.startswith(stem)
        ]
        visible = sorted(each for each in entries if stem or not each.name.startswith("."))
        names = [head + slash + each.name + "/" * each.is_dir() for each in visible[:200]]
    except (OSError, ValueError):
        return 0, []
    return len(match[0]), [
        f"@{name}" if " " not in name else f'@"{name}' + '"' * (not name.endswith("/"))
        for name in names
    ]
