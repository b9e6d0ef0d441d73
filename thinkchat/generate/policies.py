"""Policies watch a reply, and say whether to go on, to stop, or to splice text in and go on."""

from thinkchat.backends import events as backend_events
from thinkchat.backends.protocol import Backend, CannotPrefill
from thinkchat.generate.answers import json_filters
from thinkchat.generate.events import Event, Looping, Spliced
from thinkchat.generate.fold import Fold
from thinkchat.generate.leanings import ExitWhenSure, Probing
from thinkchat.generate.verdicts import Policy, Splice, Stop, Verdict
from thinkchat.prefill import WRAP_UP
from thinkchat.reply import Rules
from thinkchat.request import Request

TURN_CLOSING = (
    # With no line, or with the wrap-up line, SmolLM3 tends to copy its thought into the answer.
    "Now I will sum that up for the user in a short final answer, without repeating the working."
)
ACTING = "That is enough thinking. I will call a tool if I need one, or else answer."
ANSWER_ROOM = 512  # Tokens; in a small space, half of it.
# A loop: the last passage stands so many times in the window. All but that count are characters.
_PASSAGE, _REPEATS, _LOOP_WINDOW, _CHECK_EVERY = 100, 4, 6000, 200


def _can_splice(reply: Fold) -> bool:
    return bool(not reply.closed and reply.capabilities and not reply.capabilities.no_prefill)


class Controls(Policy):
    """The user's own say: stop, and answer now."""

    def __init__(self, wrap_up: str) -> None:
        self._wrap_up = wrap_up
        self._wish: Stop | Splice | None = None

    def stop(self) -> None:
        self._want(Stop())

    def answer_now(self) -> None:
        self._want(self._wish or Splice(self._wrap_up, "user"))

    def _want(self, wish: Stop | Splice) -> None:
        self._wish = wish
        if self.alert:
            self.alert()

    def watch(self, event: Event | None, reply: Fold) -> Verdict:
        if isinstance(self._wish, Splice) and not _can_splice(reply):
            self._wish = None
        return self._wish


class Budget(Policy):
    """Wraps the reasoning up after so many tokens, or sooner if the answer would have no room."""

    def __init__(self, tokens: int, wrap_up: str) -> None:
        self.reasoning_limit = self._budget = tokens
        self._wrap_up, self._spent = wrap_up, False

    async def prepare(self, backend: Backend, request: Request) -> None:
        capabilities = await backend.open()
        if capabilities.no_prefill:
            raise CannotPrefill(capabilities.no_prefill)
        if capabilities.context and (prompt := await backend.measure(request)) is not None:
            # At worst a token for each character.
            room = max(0, capabilities.context - prompt - len(self._wrap_up))
            self.reasoning_limit = min(self._budget, room - min(ANSWER_ROOM, room // 2))

    def watch(self, event: Event | None, reply: Fold) -> Verdict:
        limit = self.reasoning_limit
        if limit is None:
            return None
        if isinstance(event, Spliced):
            self.reasoning_limit = None
            if self._spent and event.cause == "budget" and limit < self._budget:
                why = "to leave room in the context for the answer"
                return backend_events.Notice(f"The reasoning was wrapped up early, {why}.")
        elif not reply.closed and (reply.usage.reasoning or 0) >= limit:
            self._spent = True
            return Splice(self._wrap_up, "budget")
        return None


class AnswerAfterAll(Policy):
    """Closes the reasoning of a model that has ended its turn inside it."""

    def __init__(self, line: str) -> None:
        self._line, self._tried = line, False

    def watch(self, event: Event | None, reply: Fold) -> Verdict:
        ended = isinstance(event, backend_events.Finished) and event.reason == "stop"
        if ended and _can_splice(reply) and not self._tried:
            self._tried = True
            return Splice(self._line, "turn")
        return None


class FlagLoops(Policy):
    """Reports a reasoning that goes round in circles, and leaves the decision to the user."""

    def __init__(self) -> None:
        self._recent = self._unchecked = ""
        self._flagged = False

    def watch(self, event: Event | None, reply: Fold) -> Verdict:
        if self._flagged or not isinstance(event, backend_events.Reasoning):
            return None
        self._unchecked += event.text
        if len(self._unchecked) < _CHECK_EVERY:
            return None
        self._recent, self._unchecked = (self._recent + self._unchecked)[-_LOOP_WINDOW:], ""
        recent = " ".join(self._recent.split())
        self._flagged = len(recent) > _PASSAGE and recent.count(recent[-_PASSAGE:]) >= _REPEATS
        return Looping() if self._flagged else None


def policies_for(rules: Rules, request: Request) -> list[Policy]:
    """What every reply with these rules gets."""
    closing = ACTING if request.tools else TURN_CLOSING
    wrap_up = ACTING if request.tools and rules.wrap_up == WRAP_UP else rules.wrap_up
    policies: list[Policy] = [AnswerAfterAll(closing), FlagLoops()]
    if rules.budget is not None:
        policies.append(Budget(rules.budget, wrap_up))
    if rules.json and not (request.tools or request.binds_answer):
        policies += json_filters(request)
    if rules.exit_when_sure is not None:
        policies += [Probing(rules.cue, to_stop=True), ExitWhenSure(rules)]
    elif request.settings.probes:
        policies.append(Probing(rules.cue, to_stop=False))
    return policies
