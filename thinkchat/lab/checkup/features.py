"""Whether the cache is reused, probabilities are given and tool calls are read."""

import asyncio
import json
from contextlib import suppress

from thinkchat.backends.protocol import CannotPrefill
from thinkchat.errors import Unsupported
from thinkchat.generate.fold import Fold
from thinkchat.lab.checkup.trial import Judgement, Trial, own_answer, quoted
from thinkchat.logprobs import Token
from thinkchat.messages import Message
from thinkchat.prefill import BASELINE, Prefill, Preset
from thinkchat.request import Tools
from thinkchat.text import common_prefix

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


async def cache(trial: Trial) -> Judgement:
    start = Preset(prefill=Prefill(answer="Noted")) if trial.works("answer") else BASELINE
    first = await trial.ask(_NOTE, 2, start)
    # Some servers refuse a past reply that has no answer.
    said = first.message if first.message.content.strip() else Message.plain("assistant", "Noted.")
    second = await trial.ask("Thanks.", 1, history=(Message.user(_NOTE), said))
    before, usage = first.usage, second.usage
    if usage.cached is None or before.prompt is None or "prompt" in before.estimated:
        return Judgement("unknown", "The server does not say how many tokens it reused.")
    reused = f"The follow-up reused {usage.cached} of its {usage.prompt} tokens"
    if usage.cached >= max(1, before.prompt - (before.prefill or 0) - _SLACK):
        return Judgement("works", f"{reused}; the turn before had a prompt of {before.prompt}.")
    if _rewrites_history(first, second):
        remedy = "Use --history exact. `thinkchat template check` shows what the template changes."
        return Judgement("fails", f"{reused}: the template rewrites the turn before.", remedy)
    if trial.hosted:
        return Judgement("unknown", f"{reused}. A hosted API may cache only long prompts.")
    remedy = (
        "Turn on the server's prompt cache, and its checkpoints for a hybrid or sliding-window "
        "model. Another client may also have taken the cache meanwhile."
        if trial.remote
        else "Raise checkpoint_mb in config.toml."
    )
    return Judgement("fails", f"{reused}, though the turn before had {before.prompt}.", remedy)


def _rewrites_history(first: Fold, second: Fold) -> bool:
    if not (first.prompt and second.prompt and first.prompt.exact and second.prompt.exact):
        return False
    shared = common_prefix(first.prompt.text, second.prompt.text)
    return _NOTE not in first.prompt.text[:shared]


async def probabilities(trial: Trial) -> Judgement:
    tokens = (await trial.ask("Name a colour.", 4, logprobs=_ALTERNATIVES)).logprobs.tokens
    remedy = "--logprobs, --exit-when-sure and the preset auto need a server that gives them."
    if not tokens:
        return Judgement("fails", "The reply came without probabilities.", remedy)
    for token in tokens:
        possible = all(each.logprob <= _ROUNDING for each in (token, *token.top))
        if not possible or sum(each.probability for each in token.top) > 1 + _ROUNDING:
            return Judgement("fails", "The reply's figures are no log probabilities.", remedy)
    if all(token.logprob == 0 and not _has_rival(token) for token in tokens):
        detail = "Every token has the probability 1, as it would after greedy sampling."
        return Judgement("fails", detail, "Have the server report them before sampling.")
    least = min(tokens, key=lambda token: token.logprob)
    detail = f"{len(tokens)} tokens came with them, the least likely at {least.probability:.0%}"
    return Judgement("works", detail + ("." if least.top else ", but with no alternatives."))


def _has_rival(token: Token) -> bool:
    return sum(each.probability > 0 for each in token.top) > 1


async def tool_calls(trial: Trial) -> Judgement:
    builder = (await trial.capabilities()).builder
    try:
        reply = await _offer(trial, required=False)
    except Unsupported as objection:
        markers = await asyncio.to_thread(builder.call_markers) if builder else set[str]()
        if trial.remote and markers:
            return Judgement("fails", str(objection), _OWN_PARSER)
        return Judgement("does not apply", str(objection))
    if reply.calls:
        return _called(reply, "")
    answer = own_answer(reply)
    try:
        forced = await _offer(trial, required=True)
    except Unsupported:
        forced = reply
    if forced.calls:
        return _called(forced, ", but only when a call was required")
    if reply.reply.route == "chat" and reply.reply.finish == "stop" and _holds_call(answer):
        remedy = _OWN_PARSER if builder else f"{_OWN_PARSER} Or use --route raw."
        return Judgement("fails", f"The call came back as text: {quoted(answer)}.", remedy)
    detail = f"It answered {quoted(answer)}, and wrote no whole call."
    return Judgement("unknown", detail, "Try again with a model that is trained to call tools.")


async def _offer(trial: Trial, required: bool) -> Fold:
    """Without a thought, where the route that takes tools allows that."""
    tools = Tools((_TOOL,), required, parallel=False)
    if trial.works("answer"):
        with suppress(CannotPrefill):
            skip = Preset(prefill=Prefill(closed=True))
            return await trial.ask(_WEATHER, _CALL_TOKENS, skip, tools=tools)
    tokens = _CALL_TOKENS + _THOUGHT_TOKENS * trial.thinks_unasked
    return await trial.ask(_WEATHER, tokens, tools=tools)


def _holds_call(answer: str) -> bool:
    return f'"{_FUNCTION}"' in answer or f"={_FUNCTION}>" in answer


def _called(reply: Fold, condition: str) -> Judgement:
    call = reply.calls[0]
    try:
        readable = isinstance(json.loads(call.arguments), dict)
    except (ValueError, RecursionError):
        readable = False
    spelled = quoted(f"{call.name} {call.arguments}")[1:-1]
    if readable and call.name == _FUNCTION:
        return Judgement("works", f"It called {spelled}{condition}.")
    remedy = "Check that the template, and the server's parser for calls, are this model's."
    return Judgement("fails", f"The call came back garbled: {spelled}.", remedy)
