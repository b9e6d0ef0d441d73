"""The policies that probe a thought while it is written, and end it once the model is sure."""

import asyncio
import math
import re
from collections.abc import Sequence
from itertools import takewhile

from thinkchat.backends import events
from thinkchat.backends.protocol import Backend
from thinkchat.errors import ThinkchatError
from thinkchat.generate.events import Event, Probed
from thinkchat.generate.fold import Fold
from thinkchat.generate.probes import PARAGRAPH_END, Prober
from thinkchat.generate.verdicts import Pause, Policy, Splice, Verdict
from thinkchat.messages import Message
from thinkchat.prefill import Preset
from thinkchat.reply import Probe
from thinkchat.request import Request

# Of the reasoning's tokens. To save tokens is the point of stopping, but not of looking on.
SHARE_WHEN_STOPPING, SHARE_WHEN_WATCHING = 0.12, 0.25
_SETTLED_AT_LEAST = 0.5  # A less likely answer is a guess, however often it is repeated.


class Probing(Policy):
    """One probe at a time, beside the thought. Where only one request can run, between passes.

    If it is `to_stop` the thought, it first asks whether a short answer is wanted at all.
    """

    probes = True

    def __init__(self, cue: str, to_stop: bool) -> None:
        self._cue, self._share = cue, SHARE_WHEN_STOPPING if to_stop else SHARE_WHEN_WATCHING
        self._kind_unknown = to_stop
        self._prober: Prober | None = None
        self._running: asyncio.Task[None] | None = None
        self._put_off: tuple[Message, int, int] | None = None
        self._news: Probed | events.Notice | None = None
        self._looked_until = 0

    async def prepare(self, backend: Backend, request: Request) -> None:
        self._looked_until = len(request.prefill.reasoning)
        if request.prefill.closed or request.tools:  # A step of an agent's has no short answer.
            return
        self._prober = Prober(backend, request, self._cue, self._share)
        try:
            await self._prober.prepare()
        except ThinkchatError as error:
            self._give_up(error)

    def watch(self, event: Event | None, reply: Fold) -> Verdict:
        if news := self._news:
            self._news = None
            return news
        if not (self._prober and isinstance(event, events.Reasoning) and "\n" in event.text):
            return None
        message, at = reply.message, (reply.usage.reasoning or 0) + reply.usage.carried
        found = PARAGRAPH_END.finditer(message.reasoning, self._looked_until)
        if not (end := max((each.end() for each in found), default=0)):
            return None
        self._looked_until = end
        due = self._prober.may_ask_kind(at) if self._kind_unknown else self._prober.is_due(at)
        if self._running or self._put_off or not due:
            return None
        if reply.capabilities and reply.capabilities.lanes == 1:
            self._put_off = message, end, at
            return Pause()
        self._running = asyncio.create_task(self._probe(message, end, at))
        return None

    async def during_pause(self) -> None:
        if point := self._put_off:
            self._put_off = None
            await self._probe(*point)

    async def finish(self) -> None:
        if self._prober and self._running:
            self._prober.stop.set()
            await self._running

    def abandon(self) -> None:
        if self._running:
            self._running.cancel()

    async def _probe(self, thought: Message, offset: int, at: int) -> None:
        prober = self._prober
        assert prober and self.alert
        try:
            if self._kind_unknown:
                self._kind_unknown = False
                is_open, self._news = await prober.ask_kind(thought, offset)
                if is_open:
                    self._prober, self._news = None, self._news.replace(probe=Probe(at, offset))
                self.alert()
            if self._prober and prober.is_due(at) and not prober.stop.is_set():
                self._news = await prober.probe(thought, offset, at)
        except ThinkchatError as error:
            self._give_up(error)
        self._running = None
        self.alert()

    def _give_up(self, error: ThinkchatError) -> None:
        self._prober, self._news = None, events.Notice(f"The thought is not probed. {error}")


class ExitWhenSure(Policy):
    """Wraps the thought up as a budget does.

    The probe's answer stays out of it: if that is wrong, the model argues with it without end.
    """

    def __init__(self, preset: Preset) -> None:
        self._preset = preset

    def watch(self, event: Event | None, reply: Fold) -> Verdict:
        if not (isinstance(event, Probed) and event.probe) or reply.closed:
            return None
        stated = is_stated(event.probe.answer or "", reply.message.reasoning[: event.probe.offset])
        sure = is_sure(reply.reply.probes, stated, self._preset)
        return Splice(self._preset.wrap_up, "sure") if sure else None


def is_sure(probes: Sequence[Probe], stated: bool, preset: Preset) -> bool:
    """`stated`: the thought has reached the last probe's answer."""
    answer, threshold = probes[-1].answer, preset.exit_when_sure
    if not answer or threshold is None:
        return False
    agreeing = takewhile(lambda each: each.answer == answer, reversed(probes))
    confidences = [each.confidence or 0 for each in agreeing]
    if len(confidences) < preset.agree:
        return False
    # A model that goes round in circles never gets sure, and seldom changes its answer.
    steady = sum(1 for _ in takewhile(lambda each: each >= _SETTLED_AT_LEAST, confidences))
    return (stated and confidences[0] >= threshold) or steady >= (preset.settle or math.inf)


def is_stated(answer: str, thought: str) -> bool:
    """A value that the thought has not reached is a guess, however confident."""

    def words(text: str) -> set[str]:
        text = re.sub(r"\\[A-Za-z]+|(?<=\d)(,|\{,\}|\\,)(?=\d{3})|\.0+\b", "", text)
        return set(re.findall(r"\d+(?:\.\d+)?|[^\W\d]+", text.casefold()))

    return bool(words(answer)) and words(answer) <= words(thought)
