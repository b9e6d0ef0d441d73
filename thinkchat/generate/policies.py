"""Policies watch a reply, and say whether to go on, to stop, or to splice text in and go on."""

from thinkchat.backends import events
from thinkchat.backends.protocol import Backend, CannotPrefill
from thinkchat.core.prefill import WRAP_UP, Preset
from thinkchat.core.request import Request
from thinkchat.generate.events import Event, Looping, Spliced
from thinkchat.generate.filters import json_filters
from thinkchat.generate.probes import ExitWhenSure, Probing
from thinkchat.generate.reply_builder import ReplyBuilder
from thinkchat.generate.verdicts import CLOSING_TOKENS, Policy, Splice, Stop, Verdict

TURN_CLOSING = (
    # With no line, or with the wrap-up line, SmolLM3 tends to copy its thought into the answer.
    "Now I will give the user a short final answer, without repeating the working."
)
ACTING = "That is enough thinking. I will call a tool if I need one, or else answer."
ANSWER_ROOM = 512  # Tokens; in a small space, half of it.
_EARLY = "The reasoning was wrapped up early, to leave room in the context for the answer."
_BLOCK, _WINDOW, _REPEATS = 50, 32_000, 4
# Stale characters that make a loop. Code, matrices and grids repeat themselves for good reasons,
# and an answer may have been asked to.
_IN_PROSE, _IN_DATA, _IN_ANSWER = 1200, 4000, 8000
_PROSE_LETTERS = 0.65
_WRAPPED_UP = "The reasoning was repeating itself, so it was wrapped up."
LONGEST_REPLY = 2**17  # Tokens, where neither the request nor a known context sets a limit.


def _room_to_think(free: int, wrap_up: str) -> int:
    """The tokens of the free context that neither the wrap-up line nor the answer needs."""
    room = max(0, free - len(wrap_up))  # At worst a token for each character.
    return room - min(ANSWER_ROOM, room // 2)


class Budget(Policy):
    """Wraps the reasoning up after so many tokens, or sooner if the answer would have no room."""

    def __init__(self, tokens: int, wrap_up: str) -> None:
        self.reasoning_limit: int | None = tokens
        self._budget, self._wrap_up = tokens, wrap_up

    async def prepare(self, backend: Backend, request: Request) -> None:
        capabilities = await backend.open()
        if capabilities.no_prefill:
            raise CannotPrefill(capabilities.no_prefill)
        if capabilities.context and (prompt := await backend.measure(request)) is not None:
            free = capabilities.context - prompt
            if free < len(self._wrap_up) // 2 + CLOSING_TOKENS:  # It would take the answer's room.
                self._wrap_up = ""
            room = _room_to_think(free, self._wrap_up) if self._wrap_up else 0
            # Where not even the closing marker fits, the reply goes as far as it can.
            self.reasoning_limit = min(self._budget, room) if free > CLOSING_TOKENS else None

    def watch(self, event: Event, reply: ReplyBuilder) -> Verdict:
        limit = self.reasoning_limit
        if isinstance(event, Spliced) and event.cause:
            self.reasoning_limit = None
        elif limit is not None and not reply.closed and (reply.usage.reasoning or 0) >= limit:
            return Splice(self._wrap_up, "budget", _EARLY if limit < self._budget else "")
        return None


class AnswerAfterAll(Policy):
    """Closes the reasoning of a model that has ended its turn inside it."""

    def __init__(self, line: str) -> None:
        self._line, self._tried = line, False

    def watch(self, event: Event, reply: ReplyBuilder) -> Verdict:
        ended = isinstance(event, events.Finished) and event.reason == "stop"
        if ended and reply.can_splice and not self._tried:
            self._tried = True
            return Splice(self._line, "turn")
        return None


class LeaveRoom(Policy):
    """Wraps up a thought that nears the end of the context, so that there is still an answer."""

    def __init__(self, wrap_up: str, max_tokens: int | None) -> None:
        self._wrap_up, self._max_tokens = wrap_up, max_tokens

    def watch(self, event: Event, reply: ReplyBuilder) -> Verdict:
        if not (isinstance(event, events.ReasoningDelta) and reply.can_splice):
            return None
        context = reply.capabilities.context if reply.capabilities else None
        prompt, used = reply.usage.prompt, reply.context_used
        if not (context and prompt and used):
            return None
        if self._max_tokens and prompt + self._max_tokens <= context:  # That limit comes first.
            return None
        spent = used - prompt >= _room_to_think(context - prompt, self._wrap_up) > 0
        return Splice(self._wrap_up, "budget", _EARLY) if spent else None


class OpenTheBlock(Policy):
    """Has later prompts open the reasoning, once a model has left out its opening marker."""

    def watch(self, event: Event, reply: ReplyBuilder) -> Verdict:
        if not isinstance(event, events.Rethought):
            return None
        notice = "The model left out its opening marker, so its reasoning first came as the answer."
        builder = reply.capabilities.builder if reply.capabilities else None
        if builder and builder.open_the_block():
            notice += " From now on, the prompt opens the reasoning."
        return events.Notice(notice)


class Repetition:
    """Measures how far a growing text has gone into a loop. At 1, `level` has reached one.

    The text is cut into blocks. A block is stale if the recent text holds it several times, and a
    loop is a long run of stale blocks. One new character, such as a row's number, ends the run, so
    a table or a list is no loop. Neither the period nor the order of the repeats matters.
    """

    def __init__(self, is_answer: bool) -> None:
        self.level = 0.0
        self._is_answer = is_answer
        self._recent = self._pending = ""
        self._fenced = False

    def add(self, text: str) -> float:
        self._pending += text
        while len(self._pending) >= _BLOCK:
            self._add_block(self._pending[:_BLOCK])
            self._pending = self._pending[_BLOCK:]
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

    def watch(self, event: Event, reply: ReplyBuilder) -> Verdict:
        if isinstance(event, Spliced) and event.cause == "loop":
            self._reported = False  # So that the answer's start does not take the report back.
        if not isinstance(event, (events.ReasoningDelta, events.AnswerDelta, events.Withheld)):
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

    def watch(self, event: Event, reply: ReplyBuilder) -> Verdict:
        if not (isinstance(event, events.Counted) and reply.capabilities):
            return None
        limit = reply.capabilities.context or LONGEST_REPLY
        if (reply.usage.generated or 0) <= limit:
            return None
        return Stop("length", f"The reply had not ended after {limit:,} tokens, so it was cut off.")


def wrap_up_for(preset: Preset, request: Request) -> str:
    return ACTING if request.may_call and preset.wrap_up == WRAP_UP else preset.wrap_up


def policies_for(preset: Preset, request: Request) -> list[Policy]:
    """What every reply with this preset gets."""
    closing, wrap_up = ACTING if request.may_call else TURN_CLOSING, wrap_up_for(preset, request)
    policies: list[Policy] = [AnswerAfterAll(closing)] if request.closes_reasoning else []
    policies.append(EndLoops(wrap_up))
    if not request.prefill.closed:
        policies.append(OpenTheBlock())
    if request.settings.sampling.max_tokens is None:
        policies.append(EndOverrun())
    if preset.budget is not None:
        policies.append(Budget(preset.budget, wrap_up))
    else:
        policies.append(LeaveRoom(wrap_up, request.settings.sampling.max_tokens))
    if preset.json and not (request.may_call or request.binds_answer):
        policies += json_filters(request)
    if preset.exit_when_sure is not None:
        policies += [Probing(preset.cue, to_stop=True), ExitWhenSure(preset)]
    elif request.settings.probes:
        policies.append(Probing(preset.cue, to_stop=False))
    return policies
