"""Noticing that a reply goes round in circles, and bringing it to an end.

The text is cut into blocks. A block is stale if the recent text holds it several times, and a loop
is a long run of stale blocks. One new character, such as a row's number, ends the run, so a table
or a list is no loop. Neither the period nor the order of the repeats matters.
"""

from thinkchat.backends import events
from thinkchat.generate.events import Event, Looping, Spliced
from thinkchat.generate.reply_builder import ReplyBuilder
from thinkchat.generate.verdicts import Policy, Splice, Stop, Verdict

_BLOCK, _WINDOW, _REPEATS = 50, 32_000, 4
# Stale characters that make a loop. Code, matrices and grids repeat themselves for good reasons,
# and an answer may have been asked to.
_IN_PROSE, _IN_DATA, _IN_ANSWER = 1200, 4000, 8000
_PROSE_LETTERS = 0.65
_WRAPPED_UP = "The reasoning was repeating itself, so it was wrapped up."
LONGEST_REPLY = 2**17  # Tokens, where neither the request nor a known context sets a limit.


class Repetition:
    """Measures how far a growing text has gone into a loop. At 1, `level` has reached one."""

    def __init__(self, is_answer: bool) -> None:
        self.level = 0.0
        self._is_answer = is_answer
        self._recent = self._pending = ""
        self._fenced = False

    def add(self, text: str) -> float:
        text = self._pending + text
        whole = len(text) - len(text) % _BLOCK
        for start in range(0, whole, _BLOCK):
            self._add_block(text[start : start + _BLOCK])
        self._pending = text[whole:]
        return self.level

    def _add_block(self, block: str) -> None:
        if (self._recent[-2:] + block).count("```") % 2:
            self._fenced = not self._fenced
        self._recent = (self._recent + block)[-_WINDOW:]
        if self._recent.count(block) < _REPEATS:
            self.level = 0
        elif self._is_answer:
            self.level += _BLOCK / _IN_ANSWER
        else:
            is_prose = not self._fenced and sum(map(str.isalpha, block)) >= _PROSE_LETTERS * _BLOCK
            self.level += _BLOCK / (_IN_PROSE if is_prose else _IN_DATA)


class EndLoops(Policy):
    """Wraps up a thought that loops, and cuts off an answer that does.

    It reports a loop when that is halfway there, so that the user can still set `tolerated`.
    """

    def __init__(self, wrap_up: str) -> None:
        self.tolerated = False
        self._wrap_up = wrap_up
        self._repetitions: dict[type, Repetition] = {
            events.ReasoningDelta: Repetition(is_answer=False),
            events.AnswerDelta: Repetition(is_answer=True),
            events.Withheld: Repetition(is_answer=True),
        }
        self._reported = False

    def watch(self, event: Event | None, reply: ReplyBuilder) -> Verdict:
        if isinstance(event, Spliced) and event.cause == "loop":
            self._reported = False  # So that the answer's start does not take the report back.
        if not isinstance(event, events.ReasoningDelta | events.AnswerDelta | events.Withheld):
            return None
        level = self._repetitions[type(event)].add(event.text)
        if level >= 1 and not self.tolerated:
            if reply.can_splice:
                return Splice(self._wrap_up, "loop", _WRAPPED_UP)
            side = "answer" if reply.closed else "reasoning"
            return Stop("length", f"The {side} was repeating itself, so it was cut off.")
        if (looping := level >= 0.5 and not self.tolerated) != self._reported:
            self._reported = looping
            return Looping(looping)
        return None


class EndOverrun(Policy):
    """Ends a reply with no token limit on a server that shifts its context instead of stopping."""

    def watch(self, event: Event | None, reply: ReplyBuilder) -> Verdict:
        if not (isinstance(event, events.Counted) and reply.capabilities):
            return None
        limit = reply.capabilities.context or LONGEST_REPLY
        if (reply.usage.generated or 0) <= limit:
            return None
        return Stop("length", f"The reply had not ended after {limit:,} tokens, so it was cut off.")
