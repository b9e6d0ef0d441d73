"""Live checks: what one sends and finds, and those that prove each kind of prefill.

Each prefill holds numbers that stand nowhere else in the prompt, so a reply that uses them has
seen it. A reply that does not is blamed on the server only if the model is known to be able.
"""

import re
import textwrap
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from thinkchat.backends.protocol import Backend, Capabilities
from thinkchat.core.messages import Message
from thinkchat.core.prefill import BASELINE, Prefill, Preset
from thinkchat.core.reply import Reply
from thinkchat.core.request import Request, Tools
from thinkchat.core.settings import Sampling, Settings
from thinkchat.generate.events import Event
from thinkchat.generate.generation import Generation
from thinkchat.generate.reply_builder import ReplyBuilder
from thinkchat.prompt.dialect import THINK_TAGS
from thinkchat.support.records import Record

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


def own_reasoning(reply: ReplyBuilder) -> str:
    return reply.message.thought.text_by("model")


def own_answer(reply: ReplyBuilder) -> str:
    return reply.message.body.text_by("model")


def own_text(reply: ReplyBuilder) -> str:
    return own_reasoning(reply) + own_answer(reply)


def quoted(text: str) -> str:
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
            if until and until in own_text(so_far):
                generation.stop()

        generation.listeners.append(stop_in_time)
        await generation.write(self._backend)
        if generation.error:
            raise generation.error
        reply = so_far.reply
        self.excerpts.append(
            ReplyExcerpt(reply.route, own_reasoning(so_far), own_answer(so_far), reply.notices)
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


async def check_answer_start(checkup: Checkup) -> Assessment:
    reply = await checkup.ask(_COUNT, _COUNT_TOKENS, Preset(prefill=Prefill(answer=_COUNTED)))
    if own_reasoning(reply).strip():
        return _thought_again(reply, "instead of going on with the answer")
    return await _continued(checkup, reply)


async def check_steer(checkup: Checkup) -> Assessment:
    if no_block := await _without_reasoning(checkup):
        return no_block
    prefill = Prefill(f"Okay, I will count: {_COUNTED}")
    reply = await checkup.ask(_COUNT, _COUNT_TOKENS, Preset(prefill=prefill))
    if not own_reasoning(reply).strip() and _OF_THE_COUNT.search(own_answer(reply)):
        detail = f"The reasoning was closed, and the answer is {quoted(own_answer(reply))}."
        return Assessment("fails", detail, _reroute(reply) if checkup.remote else _CHECK_MARKERS)
    return await _continued(checkup, reply)


async def _continued(checkup: Checkup, reply: ReplyBuilder) -> Assessment:
    text = own_text(reply)
    wrote = f'After "{_COUNTED}" it wrote {quoted(text)}'
    if _OF_THE_COUNT.search(text) and _goes_on(text):
        return Assessment("works", f"{wrote}.")
    if not checkup.remote:
        return Assessment("unknown", f"{wrote}, although its prompt ends so.", _ABLER)
    if _OF_THE_COUNT.search(text):
        detail = f"{wrote}: it saw the prefill, but not as the start of its own turn."
        return Assessment("fails", detail, _reroute(reply))
    plain = await checkup.ask(_COUNT, _COUNT_TOKENS)
    if text.split() and text.split() in (own_text(plain).split(), own_reasoning(plain).split()):
        why = "as it does without a prefill"
    elif checkup.repeats_numbers and not _goes_on(text):
        why = "although it can repeat a number from a message"
    else:
        return Assessment("unknown", f"{wrote}. The model may be too weak to go on.", _ABLER)
    checkup.loses_prefills = True
    return Assessment("fails", f"{wrote}, {why}: the prefill is lost.", _reroute(reply))


async def check_skip(checkup: Checkup) -> Assessment:
    if no_block := await _without_reasoning(checkup):
        return no_block
    reply = await checkup.ask(_PICK, _ANSWER_TOKENS, Preset(prefill=Prefill(_CHOICE, closed=True)))
    if own_reasoning(reply).strip():
        return _thought_again(reply, "after the reasoning was closed")
    return await _answered(checkup, reply, "at once")


async def check_budget(checkup: Checkup) -> Assessment:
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
    answer, dialect = own_answer(reply), (await checkup.capabilities()).dialect or THINK_TAGS
    said = f"It answered {quoted(answer)} {when}"
    if any(marker and marker in answer for marker in (dialect.open, dialect.close)):
        remedy = _reroute(reply) if checkup.loses_prefills else _CHECK_MARKERS
        return Assessment("fails", f"A marker is in the answer: {quoted(answer)}.", remedy)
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
    detail = f"It thought {when}: {quoted(own_reasoning(reply))}."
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
