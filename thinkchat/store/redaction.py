"""Cutting a deleted message out of the stored prompt of a later reply.

A template may respell a message, so searching for its text would not be safe. What is cut is all
that lies between the messages that stay, each taken at the farthest place where it could stand.
"""

import re
from collections.abc import Iterable, Sequence
from itertools import groupby

from thinkchat.node import Node
from thinkchat.reply import SentPrompt

CUT = "\n[deleted]\n"
_MARKER = r"<[^<>\s]{1,40}>|\[[\w/ ]{1,20}\]"
_ROLE = r"(?i:assistant|model|user|human|system|final|analysis|response|instruction)"
_MARKUP = re.compile(rf"{_MARKER}|{_ROLE}|[\s#:]")
_HEADER_END = re.compile(rf"({_MARKER}|{_ROLE})[\s#:]*\Z")
_UP_TO_ASSISTANT = re.compile(r".*?(assistant|model|response|/INST)", re.IGNORECASE | re.DOTALL)


def cut(prompt: SentPrompt, start: int, end: int) -> SentPrompt:
    def moved(offset: int) -> int:
        return offset if offset <= start else max(offset, end) - end + start + len(CUT)

    return prompt.replace(
        text=prompt.text[:start] + CUT + prompt.text[end:],
        prefill_start=moved(prompt.prefill_start),
        cached_end=None if prompt.cached_end is None else moved(prompt.cached_end),
    )


def without(
    prompt: SentPrompt, before: Sequence[Node], after: Sequence[Node], deleted: Node
) -> SentPrompt:
    """`before` and `after` are the prompt's other messages, on either side of the deleted one."""
    start, end = _between(prompt, before, after)
    between, words = prompt.text[start:end], deleted.content.strip()
    if words and words in between:
        return cut(prompt, start, end)
    if words and words in prompt.text[: prompt.prefill_start]:  # A neighbour was misplaced.
        return cut(prompt, 0, prompt.prefill_start)
    return without_strays(prompt, before, after, system="")


def without_strays(
    prompt: SentPrompt, before: Sequence[Node], after: Sequence[Node], system: str
) -> SentPrompt:
    """Cut what stands between these two runs of messages, if more than the template wrote it."""
    start, end = _between(prompt, before, after)
    between = prompt.text[start:end]
    if start or not after:
        return prompt if _is_markup(between) else cut(prompt, start, end)
    # A template starts with words of its own. A whole turn after them has an assistant's header,
    # like the last one; and a question that got no answer is joined to the next.
    last_header = prompt.text[: prompt.prefill_start].rpartition(after[-1].content.strip() or "\0")[
        2
    ]
    header = match[0] if (match := _UP_TO_ASSISTANT.match(last_header)) else last_header
    between = between.replace(system.strip(), "")
    joined = between.strip() and not _HEADER_END.search(between[-80:])
    return cut(prompt, 0, end) if joined or (header.strip() and header in between) else prompt


def _between(prompt: SentPrompt, before: Sequence[Node], after: Sequence[Node]) -> tuple[int, int]:
    text, start, end = prompt.text, 0, prompt.prefill_start
    for content, _ in _said(before):
        if (found := text.find(content, start, end)) >= 0:
            start = found + len(content)
    for content, reasoning in _said(reversed(after)):
        if (found := text.rfind(content, start, end)) >= 0:
            end = found
            found = text.rfind(reasoning, max(start, end - len(reasoning) - 200), end)
            if reasoning and found >= 0 and _is_markup(text[found + len(reasoning) : end]):
                end = found
    return start, end


def _said(nodes: Iterable[Node]) -> Iterable[tuple[str, str]]:
    """A prompt leaves out a reply with no answer, and holds a repeated question once."""
    said = (node for node in nodes if node.content and not node.content.isspace())
    for (_, content), same in groupby(said, lambda node: (node.role, node.content)):
        yield content.strip(), next(same).reasoning.strip()


def _is_markup(text: str) -> bool:
    return not _MARKUP.sub("", text)
