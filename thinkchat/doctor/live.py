"""`doctor --live`: what really works with one model or server, judged from its replies.

Each check can use what the earlier ones found. Each prefill holds numbers that stand nowhere else
in the prompt, so a reply that uses them has seen it. A reply that does not is blamed on the server
only if the model writes the same without the prefill, or is known to be able to repeat a number.
"""

import asyncio
import json
import re
import textwrap
from collections.abc import AsyncGenerator, Awaitable, Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Literal

from thinkchat.backends.protocol import Backend, CannotPrefill, Capabilities
from thinkchat.core.logprobs import Token
from thinkchat.core.messages import Message
from thinkchat.core.prefill import BASELINE, Prefill, Preset
from thinkchat.core.reply import Reply
from thinkchat.core.request import Request, Tools
from thinkchat.core.settings import Sampling, Settings
from thinkchat.generate.events import Event
from thinkchat.generate.generation import Generation
from thinkchat.generate.reply_builder import ReplyBuilder
from thinkchat.prompt.dialect import THINK_TAGS
from thinkchat.support.errors import Overflow, ThinkchatError, Unsupported
from thinkchat.support.records import Record
from thinkchat.support.text import common_prefix

CheckOutcome = Literal["works", "fails", "does not apply", "unknown"]
# Some templates put a long text of their own in the place of a missing one.
_SYSTEM = "Be brief."
_COUNT, _COUNTED = "Count ten numbers upwards, from any number.", "731, 732, 733, 734"
_OF_THE_COUNT = re.compile(r"\b7[34]\d\b")
_PICK, _PICKED = "Choose a number, and tell me only that number.", "518"
_CHOICE = f"I choose the number {_PICKED}. My answer is {_PICKED}."
_COUNT_TOKENS, _ANSWER_TOKENS, _BUDGET = 8, 16, 4

_NAME_MARKERS = "name its markers with --markers OPEN CLOSE"
_CHECK_MARKERS = (
    "Compare `thinkchat prompt Hi --close` with the model's card. If its markers differ, name them "
    "with --markers OPEN CLOSE."
)
_ABLER = "Try again with a larger model."
_OWN_PARSER = "Give the server a template and a parser for this model's calls."
# Longer than the slack, so that reusing only the system text does not pass.
_NOTE = (
    "Keep this list for later: flour, salt, two lemons, green tea, a ball of string, six candles, "
    "brown rice, soap, ink and a small broom."
)
_SLACK = 16  # Tokens: a cache may hold whole blocks, and a template may reword the last header.
_ALTERNATIVES, _ROUNDING = 2, 0.02
_FUNCTION = "get_weather"
_TOOL = {
    "type": "function",
    "function": {
        "name": _FUNCTION,
        "description": "The weather now",
        "parameters": {
            "type": "object",
            "properties": {"city": {"type": "string"}},
            "required": ["city"],
        },
    },
}
_WEATHER = f"Call {_FUNCTION} for Oslo."
_CALL_TOKENS, _THOUGHT_TOKENS = 48, 256
_NUMBER, _PLAIN_TOKENS = "6204", 48
_PREFILLED = "answer", "steer", "skip", "budget"
_REFUSES_PREFILLS = (
    "A request without a prefill was answered. If the server refuses prefills as chat messages, "
    "give --route raw, and the model's template with --template FILE."
)


@dataclass(frozen=True)
class Assessment:
    """What one check concludes, and what the user can do about it."""

    outcome: CheckOutcome
    detail: str
    remedy: str | None = None


class ReplyExcerpt(Record, frozen=True):
    """What the model itself wrote in one reply, and how the request got to it."""

    route: str | None
    reasoning: str
    answer: str
    notices: tuple[str, ...]


class CheckResult(Record, frozen=True):
    """A check's line in the report, with the replies that it rests on."""

    check: str
    outcome: CheckOutcome
    detail: str
    remedy: str | None = None
    replies: tuple[ReplyExcerpt, ...] = ()


def _own_reasoning(reply: ReplyBuilder) -> str:
    return reply.message.thought.text_by("model")


def _own_answer(reply: ReplyBuilder) -> str:
    return reply.message.body.text_by("model")


def _own_text(reply: ReplyBuilder) -> str:
    return _own_reasoning(reply) + _own_answer(reply)


def _quoted(text: str) -> str:
    """Only whole words are kept, so that a key which a server echoes can still be hidden."""
    short = textwrap.shorten(text, 64, placeholder="…", break_on_hyphens=False)
    return f'"{short}"' if short else "nothing"


class Checkup:
    """One backend under test, and what is known of it so far. `hosted` is a provider's API."""

    def __init__(self, backend: Backend, settings: Settings, hosted: bool) -> None:
        self._backend = backend
        self._settings = Settings(_SYSTEM, settings.history, source=settings.source)
        self.remote, self.hosted = settings.source.remote, hosted
        self.outcomes: dict[str, CheckOutcome] = {}
        self.excerpts: list[ReplyExcerpt] = []
        self.repeats_numbers = False  # The model is able enough for the checks of prefills.
        self.thinks_unasked = False
        self.loses_prefills = False

    async def capabilities(self) -> Capabilities:
        return await self._backend.open()

    def works(self, check: str) -> bool:
        return self.outcomes.get(check) == "works"

    async def ask(
        self,
        text: str,
        tokens: int,
        preset: Preset = BASELINE,
        *,
        history: Sequence[Message] = (),
        until: str = "",
        logprobs: int | None = None,
        tools: Tools | None = None,
    ) -> ReplyBuilder:
        """A greedy reply, which is stopped once it holds `until`. Raises what made it fail."""
        sampling = Sampling(temperature=0, max_tokens=tokens)
        settings = self._settings.replace(sampling=sampling, logprobs=logprobs)
        request = Request((*history, Message.user(text)), settings, preset.prefill, tools=tools)
        generation = Generation(request, Reply.under(preset))
        so_far = generation.so_far

        def stop_in_time(event: Event) -> None:
            if until and until in _own_text(so_far):
                generation.stop()

        generation.listeners.append(stop_in_time)
        await generation.write(self._backend)
        if generation.error:
            raise generation.error
        reply = so_far.reply
        self.excerpts.append(
            ReplyExcerpt(reply.route, _own_reasoning(so_far), _own_answer(so_far), reply.notices)
        )
        return so_far


def _reroute(reply: ReplyBuilder) -> str:
    if reply.reply.route == "chat":
        return "Use the raw route: give --route raw, and the model's template with --template FILE."
    return (
        "Check that the template is this model's own, and that neither the server nor a proxy adds "
        "a template to a completion's prompt. Or try --route chat."
    )


def _goes_on(text: str) -> bool:
    """The count was cut before a comma, with which no new message would start."""
    return bool(re.match(r"\s*[,.;…]", text))


async def _answer_start(checkup: Checkup) -> Assessment:
    reply = await checkup.ask(_COUNT, _COUNT_TOKENS, Preset(prefill=Prefill(answer=_COUNTED)))
    if _own_reasoning(reply).strip():
        return _thought_again(reply, "instead of going on with the answer")
    return await _continued(checkup, reply)


async def _steer(checkup: Checkup) -> Assessment:
    if no_block := await _without_reasoning(checkup):
        return no_block
    prefill = Prefill(f"Okay, I will count: {_COUNTED}")
    reply = await checkup.ask(_COUNT, _COUNT_TOKENS, Preset(prefill=prefill))
    if not _own_reasoning(reply).strip() and _OF_THE_COUNT.search(_own_answer(reply)):
        detail = f"The reasoning was closed, and the answer is {_quoted(_own_answer(reply))}."
        return Assessment("fails", detail, _reroute(reply) if checkup.remote else _CHECK_MARKERS)
    return await _continued(checkup, reply)


async def _continued(checkup: Checkup, reply: ReplyBuilder) -> Assessment:
    text = _own_text(reply)
    wrote = f'After "{_COUNTED}" it wrote {_quoted(text)}'
    if _OF_THE_COUNT.search(text) and _goes_on(text):
        return Assessment("works", f"{wrote}.")
    if not checkup.remote:
        return Assessment("unknown", f"{wrote}, although its prompt ends so.", _ABLER)
    if _OF_THE_COUNT.search(text):
        detail = f"{wrote}: it saw the prefill, but not as the start of its own turn."
        return Assessment("fails", detail, _reroute(reply))
    plain = await checkup.ask(_COUNT, _COUNT_TOKENS)
    if text.split() and text.split() in (_own_text(plain).split(), _own_reasoning(plain).split()):
        why = "as it does without a prefill"
    elif checkup.repeats_numbers and not _goes_on(text):
        why = "although it can repeat a number from a message"
    else:
        return Assessment("unknown", f"{wrote}. The model may be too weak to go on.", _ABLER)
    checkup.loses_prefills = True
    return Assessment("fails", f"{wrote}, {why}: the prefill is lost.", _reroute(reply))


async def _skip(checkup: Checkup) -> Assessment:
    if no_block := await _without_reasoning(checkup):
        return no_block
    reply = await checkup.ask(_PICK, _ANSWER_TOKENS, Preset(prefill=Prefill(_CHOICE, closed=True)))
    if _own_reasoning(reply).strip():
        return _thought_again(reply, "after the reasoning was closed")
    return await _answered(checkup, reply, "at once")


async def _budget(checkup: Checkup) -> Assessment:
    if no_block := await _without_reasoning(checkup):
        return no_block
    # Without a steer, a model need not think about so small a question.
    start = Preset(prefill=Prefill("Okay, let me think")) if checkup.works("steer") else BASELINE
    preset = start.replace(budget=_BUDGET, wrap_up=_CHOICE)
    reply = await checkup.ask(_PICK, _BUDGET + _ANSWER_TOKENS, preset)
    ends = [end for _, end, author in reply.message.thought.ranges() if author == "thinkchat"]
    if not ends or reply.reply.reasoning_end == "turn":
        if reply.closed:
            return Assessment("unknown", f"The model did not think for {_BUDGET} tokens.")
        detail = f"The reasoning ran past a budget of {_BUDGET} tokens."
        return Assessment("fails", detail, "Check that nothing buffers the server's stream.")
    if reply.message.reasoning[ends[0] :].strip():
        return _thought_again(reply, "after the wrap-up")
    return await _answered(checkup, reply, f"when a budget of {_BUDGET} tokens was spent")


async def _answered(checkup: Checkup, reply: ReplyBuilder, when: str) -> Assessment:
    """Text after a closed block counts as the answer even if the model never saw that block."""
    answer, dialect = _own_answer(reply), (await checkup.capabilities()).dialect or THINK_TAGS
    said = f"It answered {_quoted(answer)} {when}"
    if any(marker and marker in answer for marker in (dialect.open, dialect.close)):
        remedy = _reroute(reply) if checkup.loses_prefills else _CHECK_MARKERS
        return Assessment("fails", f"A marker is in the answer: {_quoted(answer)}.", remedy)
    if _PICKED in answer:
        return Assessment("works", f"{said}, as the given reasoning says.")
    if checkup.loses_prefills:
        detail = f"{said}, not the number in the given reasoning: the prefill is lost."
        return Assessment("fails", detail, _reroute(reply))
    ended = answer.strip() and reply.reply.finish == "stop"
    if ended and checkup.thinks_unasked and (checkup.works("steer") or not checkup.remote):
        return Assessment("works", f"{said}.")
    return Assessment("unknown", f"{said}, with no sign that it read the given reasoning.", _ABLER)


def _thought_again(reply: ReplyBuilder, when: str) -> Assessment:
    detail = f"It thought {when}: {_quoted(_own_reasoning(reply))}."
    remedy = _reroute(reply) if reply.reply.route == "chat" else _CHECK_MARKERS
    return Assessment("fails", detail, remedy)


async def _without_reasoning(checkup: Checkup) -> Assessment | None:
    dialect = (await checkup.capabilities()).dialect
    if not dialect or dialect.reasons:
        return None
    if dialect.unproven:
        return Assessment("fails", "The template's reasoning is not understood.", dialect.unproven)
    if checkup.thinks_unasked:
        detail = "The model thinks, but its template has no reasoning block."
        return Assessment("fails", detail, f"To prefill its reasoning, {_NAME_MARKERS}.")
    return Assessment("does not apply", "The template has no reasoning block.")


async def _cache(checkup: Checkup) -> Assessment:
    start = Preset(prefill=Prefill(answer="Noted")) if checkup.works("answer") else BASELINE
    first = await checkup.ask(_NOTE, 2, start)
    # Some servers refuse a past reply that has no answer.
    said = first.message if first.message.content.strip() else Message.plain("assistant", "Noted.")
    second = await checkup.ask("Thanks.", 1, history=(Message.user(_NOTE), said))
    before, usage = first.usage, second.usage
    if usage.cached is None or before.prompt is None or "prompt" in before.estimated:
        return Assessment("unknown", "The server does not say how many tokens it reused.")
    reused = f"The follow-up reused {usage.cached} of its {usage.prompt} tokens"
    if usage.cached >= max(1, before.prompt - (before.prefill or 0) - _SLACK):
        return Assessment("works", f"{reused}; the turn before had a prompt of {before.prompt}.")
    if _rewrites_history(first, second):
        remedy = "Use --history exact. `thinkchat template check` shows what the template changes."
        return Assessment("fails", f"{reused}: the template rewrites the turn before.", remedy)
    if checkup.hosted:
        return Assessment("unknown", f"{reused}. A hosted API may cache only long prompts.")
    remedy = (
        "Turn on the server's prompt cache, and its checkpoints for a hybrid or sliding-window "
        "model. Another client may also have taken the cache meanwhile."
        if checkup.remote
        else "Raise checkpoint_mb in config.toml."
    )
    return Assessment("fails", f"{reused}, though the turn before had {before.prompt}.", remedy)


def _rewrites_history(first: ReplyBuilder, second: ReplyBuilder) -> bool:
    if not (first.prompt and second.prompt and first.prompt.exact and second.prompt.exact):
        return False
    shared = common_prefix(first.prompt.text, second.prompt.text)
    return _NOTE not in first.prompt.text[:shared]


async def _probabilities(checkup: Checkup) -> Assessment:
    tokens = (await checkup.ask("Name a colour.", 4, logprobs=_ALTERNATIVES)).logprobs.tokens
    remedy = "--logprobs, --exit-when-sure and the preset auto need a server that gives them."
    if not tokens:
        return Assessment("fails", "The reply came without probabilities.", remedy)
    for token in tokens:
        possible = all(choice.logprob <= _ROUNDING for choice in (token, *token.top))
        if not possible or sum(choice.probability for choice in token.top) > 1 + _ROUNDING:
            return Assessment("fails", "The reply's figures are no log probabilities.", remedy)
    if all(token.logprob == 0 and not _has_rival(token) for token in tokens):
        detail = "Every token has the probability 1, as it would after greedy sampling."
        return Assessment("fails", detail, "Have the server report them before sampling.")
    least = min(tokens, key=lambda token: token.logprob)
    detail = f"{len(tokens)} tokens came with them, the least likely at {least.probability:.0%}"
    return Assessment("works", detail + ("." if least.top else ", but with no alternatives."))


def _has_rival(token: Token) -> bool:
    return sum(choice.probability > 0 for choice in token.top) > 1


async def _tool_calls(checkup: Checkup) -> Assessment:
    builder = (await checkup.capabilities()).builder
    try:
        reply = await _offer(checkup, required=False)
    except Unsupported as objection:
        markers = await asyncio.to_thread(builder.call_markers) if builder else set[str]()
        if checkup.remote and markers:
            return Assessment("fails", str(objection), _OWN_PARSER)
        return Assessment("does not apply", str(objection))
    if reply.calls:
        return _called(reply, "")
    answer = _own_answer(reply)
    try:
        forced = await _offer(checkup, required=True)
    except Unsupported:
        forced = reply
    if forced.calls:
        return _called(forced, ", but only when a call was required")
    if reply.reply.route == "chat" and reply.reply.finish == "stop" and _holds_call(answer):
        remedy = _OWN_PARSER if builder else f"{_OWN_PARSER} Or use --route raw."
        return Assessment("fails", f"The call came back as text: {_quoted(answer)}.", remedy)
    detail = f"It answered {_quoted(answer)}, and wrote no whole call."
    return Assessment("unknown", detail, "Try again with a model that is trained to call tools.")


async def _offer(checkup: Checkup, required: bool) -> ReplyBuilder:
    """Without a thought, where the route that takes tools allows that."""
    tools = Tools((_TOOL,), required, parallel=False)
    if checkup.works("answer"):
        with suppress(CannotPrefill):
            skip = Preset(prefill=Prefill(closed=True))
            return await checkup.ask(_WEATHER, _CALL_TOKENS, skip, tools=tools)
    tokens = _CALL_TOKENS + (_THOUGHT_TOKENS if checkup.thinks_unasked else 0)
    return await checkup.ask(_WEATHER, tokens, tools=tools)


def _holds_call(answer: str) -> bool:
    return f'"{_FUNCTION}"' in answer or f"={_FUNCTION}>" in answer


def _called(reply: ReplyBuilder, condition: str) -> Assessment:
    call = reply.calls[0]
    try:
        readable = isinstance(json.loads(call.arguments), dict)
    except (ValueError, RecursionError):
        readable = False
    spelled = _quoted(f"{call.name} {call.arguments}")[1:-1]
    if readable and call.name == _FUNCTION:
        return Assessment("works", f"It called {spelled}{condition}.")
    remedy = "Check that the template, and the server's parser for calls, are this model's."
    return Assessment("fails", f"The call came back garbled: {spelled}.", remedy)


async def _plain_reply(checkup: Checkup) -> Assessment:
    """Also the control: a model that cannot use a number in a message will not in a prefill."""
    reply = await checkup.ask(f"Repeat this number: {_NUMBER}", _PLAIN_TOKENS, until=_NUMBER)
    text, route = _own_text(reply), f"by the {reply.reply.route} route"
    checkup.repeats_numbers = _NUMBER in text
    checkup.thinks_unasked = bool(_own_reasoning(reply).strip())
    if checkup.repeats_numbers:
        return Assessment("works", f"It repeated a number, {route}.")
    if text.strip() or reply.reply.finish == "length":
        return Assessment(
            "unknown", f"Asked {route} to repeat {_NUMBER}, it wrote {_quoted(text)}."
        )
    remedy = "Check that the template is this model's own."
    return Assessment("fails", f"The reply {route} was empty.", remedy)


CHECKS: dict[str, Callable[[Checkup], Awaitable[Assessment]]] = {
    "reply": _plain_reply,
    "answer": _answer_start,
    "steer": _steer,
    "skip": _skip,
    "budget": _budget,
    "cache": _cache,
    "logprobs": _probabilities,
    "tools": _tool_calls,
}


async def findings(
    backend: Backend, settings: Settings, hosted: bool = False
) -> AsyncGenerator[CheckResult, None]:
    """One for each check, as soon as it is done. Nothing is stored."""
    checkup = Checkup(backend, settings, hosted)
    for name, check in CHECKS.items():
        if checkup.outcomes.get("reply") == "fails":
            yield CheckResult(name, "unknown", "Not tried, since a plain reply fails.")
            continue
        checkup.excerpts = []
        try:
            judged = await check(checkup)
        except ThinkchatError as error:
            judged = _stopped_by(error, checkup, name)
        checkup.outcomes[name] = judged.outcome
        yield CheckResult(
            name, judged.outcome, judged.detail, judged.remedy, tuple(checkup.excerpts)
        )


def _stopped_by(error: ThinkchatError, checkup: Checkup, check: str) -> Assessment:
    if isinstance(error, Overflow) and checkup.outcomes:
        return Assessment("unknown", str(error), "Try again with a larger context.")
    if isinstance(error, CannotPrefill):
        return Assessment("fails", "The prefill is refused.", str(error))
    if check in _PREFILLED and checkup.remote:
        return Assessment("fails", f"The request failed. {error}", _REFUSES_PREFILLS)
    return Assessment("fails", "The request failed.", str(error))
