"""Policies watch a reply, and say whether to go on, to stop, or to splice text in and go on."""

from thinkchat.backends import events
from thinkchat.backends.protocol import Backend, CannotPrefill
from thinkchat.core.prefill import WRAP_UP, Preset
from thinkchat.core.request import Request
from thinkchat.generate.events import Event, Spliced
from thinkchat.generate.filters import json_filters
from thinkchat.generate.loops import EndLoops, EndOverrun
from thinkchat.generate.probes import ExitWhenSure, Probing
from thinkchat.generate.reply_builder import ReplyBuilder
from thinkchat.generate.verdicts import CLOSING_TOKENS, Policy, Splice, Verdict

TURN_CLOSING = (
    # With no line, or with the wrap-up line, SmolLM3 tends to copy its thought into the answer.
    "Now I will sum that up for the user in a short final answer, without repeating the working."
)
ACTING = "That is enough thinking. I will call a tool if I need one, or else answer."
ANSWER_ROOM = 512  # Tokens; in a small space, half of it.
_EARLY = "The reasoning was wrapped up early, to leave room in the context for the answer."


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

    def watch(self, event: Event | None, reply: ReplyBuilder) -> Verdict:
        limit = self.reasoning_limit
        if isinstance(event, Spliced):
            self.reasoning_limit = None
        elif limit is not None and not reply.closed and (reply.usage.reasoning or 0) >= limit:
            return Splice(self._wrap_up, "budget", _EARLY if limit < self._budget else "")
        return None


class AnswerAfterAll(Policy):
    """Closes the reasoning of a model that has ended its turn inside it."""

    def __init__(self, line: str) -> None:
        self._line, self._tried = line, False

    def watch(self, event: Event | None, reply: ReplyBuilder) -> Verdict:
        ended = isinstance(event, events.Finished) and event.reason == "stop"
        if ended and reply.can_splice and not self._tried:
            self._tried = True
            return Splice(self._line, "turn")
        return None


class LeaveRoom(Policy):
    """Wraps up a thought that nears the end of the context, so that there is still an answer."""

    def __init__(self, wrap_up: str, max_tokens: int | None) -> None:
        self._wrap_up, self._max_tokens = wrap_up, max_tokens

    def watch(self, event: Event | None, reply: ReplyBuilder) -> Verdict:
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

    def watch(self, event: Event | None, reply: ReplyBuilder) -> Verdict:
        if not isinstance(event, events.Rethought):
            return None
        notice = "The model left out its opening marker, so its reasoning first came as the answer."
        builder = reply.capabilities.builder if reply.capabilities else None
        if builder and builder.open_the_block():
            notice += " From now on, the prompt opens the reasoning."
        return events.Notice(notice)


def policies_for(preset: Preset, request: Request) -> list[Policy]:
    """What every reply with this preset gets."""
    closing = ACTING if request.tools else TURN_CLOSING
    wrap_up = ACTING if request.tools and preset.wrap_up == WRAP_UP else preset.wrap_up
    policies: list[Policy] = [AnswerAfterAll(closing), EndLoops(wrap_up)]
    if not request.prefill.closed:
        policies.append(OpenTheBlock())
    if request.settings.sampling.max_tokens is None:
        policies.append(EndOverrun())
    if preset.budget is not None:
        policies.append(Budget(preset.budget, wrap_up))
    else:
        policies.append(LeaveRoom(wrap_up, request.settings.sampling.max_tokens))
    if preset.json and not (request.tools or request.binds_answer):
        policies += json_filters(request)
    if preset.exit_when_sure is not None:
        policies += [Probing(preset.cue, to_stop=True), ExitWhenSure(preset)]
    elif request.settings.probes:
        policies.append(Probing(preset.cue, to_stop=False))
    return policies
