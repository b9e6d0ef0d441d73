"""Why a prompt does not extend the one before it, in plain words."""

import re
from typing import Literal

from thinkchat.core.reply import Miss
from thinkchat.prompt.dialect import THINK_TAGS, Dialect, squashed
from thinkchat.support.text import common_prefix

EXPLANATIONS = {
    "reasoning stripped": "An earlier reply is now written without its reasoning, so everything "
    "from that reply on is read again.",
    "reasoning added": "An earlier reply is now written with reasoning that it did not have.",
    "empty think block removed": "An earlier reply was generated after an empty think block, and "
    "is now written without that block.",
    "empty think block added": "An earlier reply is now written with an empty think block that "
    "was not there when it was generated.",
    "whitespace trimmed": "The text is the same, but spaces or line breaks were taken out.",
    "whitespace added": "The text is the same, but spaces or line breaks were put in or changed.",
    "date changed": "The prompt holds a date or a time, which has changed.",
    "system text changed": "The text before the first message is different, so the whole "
    "conversation is read again.",
    "tools changed": "The list of tools is different. It stands near the start of the prompt, so "
    "nearly all is read again.",
    "text moved": "Text that stood at an earlier turn now stands at a later one.",
    "messages dropped": "Earlier messages were left out, so those that follow have moved up.",
    "message edited": "The text of an earlier message is different.",
    "reply regenerated": "The prompt goes back to an earlier point; only what followed is lost.",
    "prefill changed": "The reply starts differently this time; only that reply is lost.",
    "turn rewritten": "The messages are the same, but the template now writes an earlier turn "
    "differently. Compare the two texts.",
    "prompt changed": "The markup between messages is different, for no cause that is known here. "
    "Compare the two texts.",
}
_Block = Literal["empty", "filled"] | None
_EXCERPT = 60
# Apart from plain searches, only this much text around the divergence is examined.
_NEAR = 200
_MONTH = r"(?:Jan|Feb|Mar|Apr|May|Jun|Jul|Aug|Sep|Oct|Nov|Dec)[a-z]*\.?"
_DATE = re.compile(
    r"(?:(?:Mon|Tue|Wed|Thu|Fri|Sat|Sun)[a-z]*,? )?"
    r"(?:\d{4}[-/]\d\d?[-/]\d\d?(?:T[\d:.]+)?|\d\d?[./]\d\d?[./]\d{4}"
    rf"|\d\d? {_MONTH},? \d{{4}}|{_MONTH} \d\d?,? \d{{4}})|\d\d?:\d\d(?::\d\d(?:\.\d+)?)?"
)
_MARKER = re.compile(r"<[^<>\s]{2,60}>|\[/?[A-Z][A-Z_ ]{2,40}\]")


def diagnose(
    previous: str, current: str, dialect: Dialect | None, *, system_end: int | None = None
) -> Miss | None:
    """Why `current` does not extend `previous`, the last prompt and its reply. None if it does.

    `system_end` is where the first user message starts in `current`. Without a dialect, reasoning
    is taken to stand in think tags.
    """
    if current.startswith(previous):
        return None
    offset = common_prefix(previous, current)
    cause = _cause(previous, current, offset, dialect or THINK_TAGS, system_end)
    return Miss(
        cause=cause,
        explanation=EXPLANATIONS[cause],
        offset=offset,
        before=current[max(0, offset - _EXCERPT) : offset],
        was=previous[offset : offset + _EXCERPT],
        now=current[offset : offset + _EXCERPT],
    )


def with_cause(miss: Miss, cause: str) -> Miss:
    return miss.replace(cause=cause, explanation=EXPLANATIONS[cause])


def blame_template(miss: Miss) -> Miss:
    """For callers who know that messages were only added, which the text alone cannot show."""
    edits = ("message edited", "messages dropped", "prefill changed", "prompt changed")
    return with_cause(miss, "turn rewritten") if miss.cause in edits else miss


def _cause(
    previous: str, current: str, offset: int, dialect: Dialect, system_end: int | None
) -> str:
    if offset == len(current):
        return "reply regenerated"
    in_system = system_end is not None and offset < system_end
    dated = _covers(_DATE, previous, offset) and _covers(_DATE, current, offset)
    if dated and (in_system or system_end is None):
        return "date changed"
    removal = _removal(previous, current, offset, dialect)
    if in_system:
        return "text moved" if removal == "text moved" else "system text changed"
    spacing = _whitespace(previous, current, offset)
    if cause := spacing or _reasoning(previous, current, offset, dialect) or removal:
        return cause
    if dialect.stop and current.find(dialect.stop, max(0, offset - len(dialect.stop))) < 0:
        return "prefill changed"  # No turn ends after the divergence, so it lies in the last.
    in_markup = _covers(_MARKER, previous, offset) and _covers(_MARKER, current, offset)
    return "prompt changed" if in_markup else "message edited"


def _covers(pattern: re.Pattern[str], text: str, offset: int) -> bool:
    matches = pattern.finditer(text, max(0, offset - _NEAR), offset + _NEAR)
    return any(match.start() <= offset < match.end() for match in matches)


def _whitespace(previous: str, current: str, offset: int) -> str | None:
    was, now = previous[offset : offset + _NEAR], current[offset : offset + _NEAR]
    # Only a little is compared: a second, unrelated difference may follow soon.
    was_words, now_words = (squashed(text)[:8] for text in (was, now))
    if not (was[0].isspace() or now[0].isspace()) or not now_words.startswith(was_words):
        return None
    trimmed = len(was) - len(was.lstrip()) > len(now) - len(now.lstrip())
    return "whitespace trimmed" if trimmed else "whitespace added"


def _reasoning(previous: str, current: str, offset: int, dialect: Dialect) -> str | None:
    if not dialect.reasons:
        return None
    (was, _), (now, end) = _block_at(previous, offset, dialect), _block_at(current, offset, dialect)
    in_last_turn = (
        current.find(dialect.stop, end) < 0 if dialect.stop else not current[end:].strip()
    )
    if now and in_last_turn:
        return "prefill changed"
    if was == now:
        return None
    if "filled" in (was, now):
        return "reasoning stripped" if was == "filled" else "reasoning added"
    return "empty think block removed" if was else "empty think block added"


def _block_at(text: str, offset: int, dialect: Dialect) -> tuple[_Block, int]:
    """What kind of reasoning block starts at `offset` or runs across it, and where that ends."""
    start = offset
    if dialect.open:
        ahead = text[offset : offset + _NEAR]
        reach = offset + len(ahead) - len(ahead.lstrip()) + len(dialect.open)
        if (start := text.rfind(dialect.open, 0, reach)) < 0:
            return None, offset
        start += len(dialect.open)
    close = text.find(dialect.close, start)
    inner_end = len(text) if close < 0 else close  # A stopped reply leaves its block open.
    end = len(text) if close < 0 else close + len(dialect.close)
    stopped = dialect.stop and text.find(dialect.stop, start, inner_end) >= 0
    if end <= offset or stopped or (close < 0 and not dialect.open):
        return None, offset
    # A block that was only opened went on with reasoning that the text does not show.
    return "filled" if close < 0 or text[start:inner_end].strip() else "empty", end


def _removal(previous: str, current: str, offset: int, dialect: Dialect) -> str | None:
    """Look for the new text further on in the old: then what lay between was taken out."""
    for size in (64, 24):
        resumes = previous.find(current[offset : offset + size], offset + 1)
        if resumes < 0 or offset + size > len(current):
            continue
        removed = previous[offset:resumes]
        words = _MARKER.sub("", removed[:_NEAR]).strip()
        if len(words) >= 8 and current.find(removed, offset) >= 0:
            return "text moved"
        if size == 64 and dialect.stop and dialect.stop in removed:
            return "messages dropped"
    return None
