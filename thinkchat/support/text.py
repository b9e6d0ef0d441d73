"""Small helpers for text, chiefly to show it without letting it drive the terminal."""

import codecs
import re
from collections.abc import Iterable
from typing import TypeVar

_CONTROLS = {
    **{code: 0x2400 + code for code in range(0x20) if chr(code) not in "\n\t"},
    0x7F: 0x2421,
    **dict.fromkeys(range(0x80, 0xA0), 0xFFFD),
    # Line separators, direction overrides and lone surrogates also disturb a terminal.
    **dict.fromkeys([0x2028, 0x2029, *range(0x202A, 0x202F), *range(0x2066, 0x206A)], 0xFFFD),
    **dict.fromkeys(range(0xD800, 0xE000), 0xFFFD),
}
CHARS_PER_TOKEN = 4  # For estimates, where no tokenizer is at hand.
_Run = TypeVar("_Run", str, list[int])
_SURROGATE = re.compile("[\ud800-\udfff]")


def visible(text: str) -> str:
    """Give each control character a stand-in of the same length, so offsets still hold."""
    return text.translate(_CONTROLS)


def one_line(text: str, limit: int = 60) -> str:
    line = " ".join(text[: limit * 8].split())
    return line if len(line) <= limit else line[: limit - 1] + "…"


def fenced(text: str) -> str:
    """A file's text as a Markdown code block, which no run of backticks inside it can end."""
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    body = text.removesuffix("\n")
    return f"{fence}\n{body}\n{fence}"


def clipped(text: str, limit: int) -> str:
    """At most about `limit` characters: the start and the end, where errors and totals stand."""
    if len(text) <= limit:
        return text
    head = limit // 3
    return f"{text[:head]}\n[… {len(text) - limit:,} characters left out …]\n{text[head - limit :]}"


def well_formed(text: str) -> str:
    """Replace lone surrogates, which JSON and argv can carry but UTF-8 cannot."""
    return text if text.isascii() else _SURROGATE.sub("\ufffd", text)


def common_prefix(first: _Run, second: _Run) -> int:
    """The length of the shared start, by bisection: prompts can be megabytes long."""
    low, high = 0, min(len(first), len(second))
    while low < high:
        middle = (low + high + 1) // 2
        if first[low:middle] == second[low:middle]:
            low = middle
        else:
            high = middle - 1
    return low


def utf8_decoder() -> codecs.IncrementalDecoder:
    return codecs.getincrementaldecoder("utf-8")("replace")


def held_back(text: str, markers: Iterable[str]) -> int:
    """How much of the end of `text` may yet turn out to be a marker."""
    longest = 0
    for marker in markers:
        start = text.find(marker[:1], max(0, len(text) - len(marker)))
        while start >= 0 and not marker.startswith(text[start:]):
            start = text.find(marker[0], start + 1)
        if start >= 0:
            longest = max(longest, len(text) - start)
    return longest


def estimate_tokens(text: str) -> int:
    return -(-len(text) // CHARS_PER_TOKEN)


def counted(count: int, noun: str) -> str:
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"


def size_label(size: float) -> str:
    for unit in ("bytes", "kB", "MB"):
        if size < 1000:
            return f"{size:.0f} {unit}"
        size /= 1000
    return f"{size:.1f} GB"


class GrowingText:
    """Text that a stream adds to. It is joined only when read, as adding to a str copies it."""

    def __init__(self, start: str = "") -> None:
        self._parts = [start]
        self._joined = 1, start

    def add(self, text: str) -> None:
        self._parts.append(text)

    def __str__(self) -> str:
        count, text = self._joined
        if added := self._parts[count:]:
            self._joined = _, text = count + len(added), text + "".join(added)
        return text
