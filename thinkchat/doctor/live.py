"""`doctor --live`: what really works with one model or server, judged from its replies.

The checks run in an order in which each can use what the earlier ones found.
"""

import asyncio
import json
from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import suppress

from thinkchat.backends.protocol import Backend, CannotPrefill
from thinkchat.core.logprobs import Token
from thinkchat.core.messages import Message
from thinkchat.core.prefill import BASELINE, Prefill, Preset
from thinkchat.core.request import Tools
from thinkchat.core.settings import Settings
from thinkchat.doctor.checkup import (
    Assessment,
    CheckResult,
    Checkup,
    check_answer_start,
    check_budget,
    check_skip,
    check_steer,
    own_answer,
    own_reasoning,
    own_text,
    quoted,
)
from thinkchat.generate.reply_builder import ReplyBuilder
from thinkchat.support.errors import Overflow, ThinkchatError, Unsupported
from thinkchat.support.text import common_prefix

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
    answer = own_answer(reply)
    try:
        forced = await _offer(checkup, required=True)
    except Unsupported:
        forced = reply
    if forced.calls:
        return _called(forced, ", but only when a call was required")
    if reply.reply.route == "chat" and reply.reply.finish == "stop" and _holds_call(answer):
        remedy = _OWN_PARSER if builder else f"{_OWN_PARSER} Or use --route raw."
        return Assessment("fails", f"The call came back as text: {quoted(answer)}.", remedy)
    detail = f"It answered {quoted(answer)}, and wrote no whole call."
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
    spelled = quoted(f"{call.name} {call.arguments}")[1:-1]
    if readable and call.name == _FUNCTION:
        return Assessment("works", f"It called {spelled}{condition}.")
    remedy = "Check that the template, and the server's parser for calls, are this model's."
    return Assessment("fails", f"The call came back garbled: {spelled}.", remedy)


async def _plain_reply(checkup: Checkup) -> Assessment:
    """Also the control: a model that cannot use a number in a message will not in a prefill."""
    reply = await checkup.ask(f"Repeat this number: {_NUMBER}", _PLAIN_TOKENS, until=_NUMBER)
    text, route = own_text(reply), f"by the {reply.reply.route} route"
    checkup.repeats_numbers = _NUMBER in text
    checkup.thinks_unasked = bool(own_reasoning(reply).strip())
    if checkup.repeats_numbers:
        return Assessment("works", f"It repeated a number, {route}.")
    if text.strip() or reply.reply.finish == "length":
        return Assessment("unknown", f"Asked {route} to repeat {_NUMBER}, it wrote {quoted(text)}.")
    remedy = "Check that the template is this model's own."
    return Assessment("fails", f"The reply {route} was empty.", remedy)


CHECKS: dict[str, Callable[[Checkup], Awaitable[Assessment]]] = {
    "reply": _plain_reply,
    "answer": check_answer_start,
    "steer": check_steer,
    "skip": check_skip,
    "budget": check_budget,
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
