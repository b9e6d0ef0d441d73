"""Noticing a reasoning that goes round in circles."""

_WINDOW = 6000
_PASSAGE = 100
_REPEATS = 4


def is_looping(reasoning: str) -> bool:
    """True if the latest passage already stands several times in the recent text."""
    recent = " ".join(reasoning[-_WINDOW:].split())
    return len(recent) > _PASSAGE and recent.count(recent[-_PASSAGE:]) >= _REPEATS
