"""Whether a prefill reaches the model.

Each prefill holds numbers that stand nowhere else in the prompt, so a reply that uses them has
seen it. A reply that does not is blamed on the server only if the model is known to be able.
"""

import re

from thinkchat.generate.fold import Fold
from thinkchat.lab.checkup.trial import (
    Judgement,
    Trial,
    own_answer,
    own_reasoning,
    own_text,
    quoted,
)
from thinkchat.prefill import BASELINE, Prefill, Preset
from thinkchat.prompt.dialect import THINK_TAGS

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


def _reroute(reply: Fold) -> str:
    if reply.reply.route == "chat":
        return "Use the raw route: give --route raw, and the model's template with --template FILE."
    return (
        "Check that the template is this model's own, and that neither the server nor a proxy adds "
        "a template to a completion's prompt. Or try --route chat."
    )


def _goes_on(text: str) -> bool:
    """The count was cut before a comma, with which no new message would start."""
    return bool(re.match(r"\s*[,.;…]", text))


async def answer_start(trial: Trial) -> Judgement:
    reply = await trial.ask(_COUNT, _COUNT_TOKENS, Preset(prefill=Prefill(answer=_COUNTED)))
    if own_reasoning(reply).strip():
        return _thought_again(reply, "instead of going on with the answer")
    return await _continued(trial, reply)


async def steer(trial: Trial) -> Judgement:
    if no_block := await _without_reasoning(trial):
        return no_block
    prefill = Prefill(f"Okay, I will count: {_COUNTED}")
    reply = await trial.ask(_COUNT, _COUNT_TOKENS, Preset(prefill=prefill))
    if not own_reasoning(reply).strip() and _OF_THE_COUNT.search(own_answer(reply)):
        detail = f"The reasoning was closed, and the answer is {quoted(own_answer(reply))}."
        return Judgement("fails", detail, _reroute(reply) if trial.remote else _CHECK_MARKERS)
    return await _continued(trial, reply)


async def _continued(trial: Trial, reply: Fold) -> Judgement:
    text = own_text(reply)
    wrote = f'After "{_COUNTED}" it wrote {quoted(text)}'
    if _OF_THE_COUNT.search(text) and _goes_on(text):
        return Judgement("works", f"{wrote}.")
    if not trial.remote:
        return Judgement("unknown", f"{wrote}, although its prompt ends so.", _ABLER)
    if _OF_THE_COUNT.search(text):
        detail = f"{wrote}: it saw the prefill, but not as the start of its own turn."
        return Judgement("fails", detail, _reroute(reply))
    plain = await trial.ask(_COUNT, _COUNT_TOKENS)
    if text.split() and text.split() in (own_text(plain).split(), own_reasoning(plain).split()):
        why = "as it does without a prefill"
    elif trial.repeats_numbers and not _goes_on(text):
        why = "although it can repeat a number from a message"
    else:
        return Judgement("unknown", f"{wrote}. The model may be too weak to go on.", _ABLER)
    trial.loses_prefills = True
    return Judgement("fails", f"{wrote}, {why}: the prefill is lost.", _reroute(reply))


async def skip(trial: Trial) -> Judgement:
    if no_block := await _without_reasoning(trial):
        return no_block
    reply = await trial.ask(_PICK, _ANSWER_TOKENS, Preset(prefill=Prefill(_CHOICE, closed=True)))
    if own_reasoning(reply).strip():
        return _thought_again(reply, "after the reasoning was closed")
    return await _answered(trial, reply, "at once")


async def budget(trial: Trial) -> Judgement:
    if no_block := await _without_reasoning(trial):
        return no_block
    # Without a steer, a model need not think about so small a question.
    start = Preset(prefill=Prefill("Okay, let me think")) if trial.works("steer") else BASELINE
    preset = start.replace(budget=_BUDGET, wrap_up=_CHOICE)
    reply = await trial.ask(_PICK, _BUDGET + _ANSWER_TOKENS, preset)
    if not reply.reply.wrap_up:
        if reply.closed:
            return Judgement("unknown", f"The model did not think for {_BUDGET} tokens.")
        detail = f"The reasoning ran past a budget of {_BUDGET} tokens."
        return Judgement("fails", detail, "Check that nothing buffers the server's stream.")
    if reply.message.reasoning[reply.reply.wrap_up[1] :].strip():
        return _thought_again(reply, "after the wrap-up")
    return await _answered(trial, reply, f"when a budget of {_BUDGET} tokens was spent")


async def _answered(trial: Trial, reply: Fold, when: str) -> Judgement:
    """Text after a closed block counts as the answer even if the model never saw that block."""
    answer, dialect = own_answer(reply), (await trial.capabilities()).dialect or THINK_TAGS
    said = f"It answered {quoted(answer)} {when}"
    if any(marker and marker in answer for marker in (dialect.open, dialect.close)):
        remedy = _reroute(reply) if trial.loses_prefills else _CHECK_MARKERS
        return Judgement("fails", f"A marker is in the answer: {quoted(answer)}.", remedy)
    if _PICKED in answer:
        return Judgement("works", f"{said}, as the given reasoning says.")
    if trial.loses_prefills:
        detail = f"{said}, not the number in the given reasoning: the prefill is lost."
        return Judgement("fails", detail, _reroute(reply))
    ended = answer.strip() and reply.reply.finish == "stop"
    if ended and trial.thinks_unasked and (trial.works("steer") or not trial.remote):
        return Judgement("works", f"{said}.")
    return Judgement("unknown", f"{said}, with no sign that it read the given reasoning.", _ABLER)


def _thought_again(reply: Fold, when: str) -> Judgement:
    detail = f"It thought {when}: {quoted(own_reasoning(reply))}."
    remedy = _reroute(reply) if reply.reply.route == "chat" else _CHECK_MARKERS
    return Judgement("fails", detail, remedy)


async def _without_reasoning(trial: Trial) -> Judgement | None:
    dialect = (await trial.capabilities()).dialect
    if not dialect or dialect.reasons:
        return None
    if dialect.unproven:
        return Judgement("fails", "The template's reasoning is not understood.", dialect.unproven)
    if trial.thinks_unasked:
        detail = "The model thinks, but its template has no reasoning block."
        return Judgement("fails", detail, f"To prefill its reasoning, {_NAME_MARKERS}.")
    return Judgement("does not apply", "The template has no reasoning block.")
