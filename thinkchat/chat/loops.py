"""Noticing a reasoning that goes round in circles."""

_WINDOW = 6000
_PASSAGE = 100
_REPEATS = 4
_CHECK_EVERY = 200


def is_looping(reasoning: str) -> bool:
    """True if the latest passage already stands several times in the recent text."""
    recent = " ".join(reasoning[-_WINDOW:].split())
    return len(recent) > _PASSAGE and recent.count(recent[-_PASSAGE:]) >= _REPEATS


class LoopWatch:
    """Looks at a streaming reasoning now and then, keeping only its recent part."""

    def __init__(self) -> None:
        self._recent = self._unchecked = ""

    def sees_loop(self, added: str) -> bool:
        self._unchecked += added
        if len(self._unchecked) < _CHECK_EVERY:
            return False
        self._recent, self._unchecked = (self._recent + self._unchecked)[-_WINDOW:], ""
        return is_looping(self._recent)
