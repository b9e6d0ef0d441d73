"""Judging a reply by reading it. Model output is never executed."""

import re
from dataclasses import dataclass
from functools import lru_cache

from thinkchat.lab.cases import Case
from thinkchat.lab.judge import conclusion, same_value
from thinkchat.lab.judge_sandbox import PATTERN_LIMIT_S, matches
from thinkchat.lab.markup import narrowed
from thinkchat.lab.numerals import NUMBER, numbers, read, without_labels
from thinkchat.node import Node
from thinkchat.prompt.dialect import Dialect
from thinkchat.text import one_line

# Chinese, Japanese and Thai put no space between words.
_LETTER = r"[^\W\u0e00-\u0e7f\u3040-\u9fff]"
CHECK = {True: "pass", False: "fail", None: "not judged"}


@dataclass(frozen=True)
class Judgement:
    """`passed` is None for "not judged". `reason` says why a reply failed or was not judged."""

    passed: bool | None
    reason: str = ""
    concluded: str | None = None


def mentions(text: str, value: str) -> bool:
    """Whether the word or number stands as a whole: 42 is not in 142, 4.2, -42 or 1/42."""
    text, value = narrowed(text), narrowed(value)
    match = NUMBER.fullmatch(value)
    if wanted := match and read(match):
        text = without_labels(text)
        # "100 200" may be one number or two.
        readings = {text, re.sub(r" (?=\d{3})", "  ", text)}
        found = (number for each in readings for _, number in numbers(each))
        return any(wanted.agrees(each) and wanted.scale in (1, each.scale) for each in found)
    before = f"(?<!{_LETTER})" if re.match(_LETTER, value[0]) else ""
    after = f"(?!{_LETTER})" if re.match(_LETTER, value[-1]) else ""
    words = r"\s+".join(map(re.escape, value.split()))
    return bool(re.search(before + words + after, text, re.IGNORECASE))


def finished(message: Node) -> bool:
    return bool(message.reply and message.reply.finish == "stop")


@lru_cache(maxsize=2**15)
def check_text(case: Case, text: str) -> Judgement:
    """Every check that the case has must pass."""
    if not case.has_check:
        return Judgement(None, "the case has no check")
    found = conclusion(text, case.prompt, like=case.answer) if case.answer else None
    if case.answer and found is None:
        return Judgement(False, "no conclusion")
    if case.answer and found and not same_value(found, case.answer):
        return Judgement(False, f"concluded {one_line(found, 60)}, not {case.answer}", found)
    if case.expect and not mentions(text, case.expect):
        return Judgement(False, f"does not mention {case.expect}", found)
    matched = matches(case.pattern, text) if case.pattern else True
    if matched is None:
        name = one_line(case.prompt, 40)
        return Judgement(None, f'the pattern of "{name}" takes over {PATTERN_LIMIT_S} s', found)
    return Judgement(matched, "" if matched else "does not match the pattern", found)


def judgement(case: Case, message: Node) -> Judgement:
    if not finished(message):
        return Judgement(None, "the reply did not finish")
    return check_text(case, message.content)


def leaks(message: Node, dialect: Dialect | None) -> bool:
    """Think tags in the answer, or a block opened again after a skip."""
    tags = {"<think>", "</think>", *((dialect.open, dialect.close) if dialect else ())} - {""}
    prefill = message.reply.prefill if message.reply else None
    rethought = bool(prefill and prefill.closed and message.reasoning != prefill.reasoning)
    return rethought or any(tag in message.content for tag in tags)
