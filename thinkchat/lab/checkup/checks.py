"""The live checks, in an order in which each can use what the earlier ones found."""

from collections.abc import AsyncGenerator, Awaitable, Callable

from thinkchat.backends.protocol import Backend, CannotPrefill
from thinkchat.errors import Overflow, ThinkchatError
from thinkchat.lab.checkup import features, prefills
from thinkchat.lab.checkup.trial import Finding, Judgement, Trial, own_reasoning, own_text, quoted
from thinkchat.settings import Settings

_NUMBER, _PLAIN_TOKENS = "6204", 48
_PREFILLED = "answer", "steer", "skip", "budget"
_REFUSES_PREFILLS = (
    "A request without a prefill was answered. If the server refuses prefills as chat messages, "
    "give --route raw, and the model's template with --template FILE."
)


async def _plain_reply(trial: Trial) -> Judgement:
    """Also the control: a model that cannot use a number in a message will not in a prefill."""
    reply = await trial.ask(f"Repeat this number: {_NUMBER}", _PLAIN_TOKENS, until=_NUMBER)
    text, route = own_text(reply), f"by the {reply.reply.route} route"
    trial.repeats_numbers = _NUMBER in text
    trial.thinks_unasked = bool(own_reasoning(reply).strip())
    if trial.repeats_numbers:
        return Judgement("works", f"It repeated a number, {route}.")
    if text.strip() or reply.reply.finish == "length":
        return Judgement("unknown", f"Asked {route} to repeat {_NUMBER}, it wrote {quoted(text)}.")
    remedy = "Check that the template is this model's own."
    return Judgement("fails", f"The reply {route} was empty.", remedy)


CHECKS: dict[str, Callable[[Trial], Awaitable[Judgement]]] = {
    "reply": _plain_reply,
    "answer": prefills.answer_start,
    "steer": prefills.steer,
    "skip": prefills.skip,
    "budget": prefills.budget,
    "cache": features.cache,
    "logprobs": features.probabilities,
    "tools": features.tool_calls,
}


async def findings(
    backend: Backend, settings: Settings, hosted: bool = False
) -> AsyncGenerator[Finding, None]:
    """One for each check, as soon as it is done. Nothing is stored."""
    trial = Trial(backend, settings, hosted)
    for name, check in CHECKS.items():
        if trial.outcomes.get("reply") == "fails":
            yield Finding(name, "unknown", "Not tried, since a plain reply fails.")
            continue
        trial.samples = []
        try:
            judged = await check(trial)
        except ThinkchatError as error:
            judged = _stopped_by(error, trial, name)
        trial.outcomes[name] = judged.outcome
        yield Finding(name, judged.outcome, judged.detail, judged.remedy, tuple(trial.samples))


def _stopped_by(error: ThinkchatError, trial: Trial, check: str) -> Judgement:
    if isinstance(error, Overflow) and trial.outcomes:
        return Judgement("unknown", str(error), "Try again with a larger context.")
    if isinstance(error, CannotPrefill):
        return Judgement("fails", "The prefill is refused.", str(error))
    if check in _PREFILLED and trial.remote:
        return Judgement("fails", f"The request failed. {error}", _REFUSES_PREFILLS)
    return Judgement("fails", "The request failed.", str(error))
