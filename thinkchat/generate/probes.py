"""Asking what the model would answer at a point of its thought, and stopping when it is sure.

A probe appends a cue to the thought at a paragraph's end, and reads a few greedy tokens. Its
position includes any prefill. On the embedded engine the thought goes on in the same batches, so
one that is ended early keeps a few more tokens, and may stop in mid-sentence.
"""

import asyncio
import math
import re
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing
from itertools import takewhile

from thinkchat.backends import events
from thinkchat.backends.protocol import Backend
from thinkchat.core.logprobs import Token
from thinkchat.core.messages import Message
from thinkchat.core.prefill import Prefill, Preset
from thinkchat.core.reply import Probe
from thinkchat.core.request import Request
from thinkchat.core.settings import Sampling
from thinkchat.generate.events import Event, Probed
from thinkchat.generate.reply_builder import ReplyBuilder
from thinkchat.generate.verdicts import Pause, Policy, Splice, Verdict
from thinkchat.support.errors import ThinkchatError, Unsupported
from thinkchat.support.text import estimate_tokens, one_line, well_formed

PARAGRAPH_END = re.compile(r"\S[^\S\n]*\n\n")
_GAP, _BACK_OFF = 48, 4  # Tokens between probes, and how that grows with each that finds nothing.
_FEWEST_TOKENS, _MOST_TOKENS = 5, 12  # That a probe may write.
# Cued for a short answer, a model gives one even to a request for code, and may be sure of it.
KIND_CUE, _KIND_ALTERNATIVES = "Answer type (number, code, prose):", 10
# SmolLM3 gives "number" at least 0.19 for word problems, even where it prefers "prose", and at
# most 0.044 for essays and code.
_NUMBER_AT_LEAST = 0.05
_CLOSERS = {"{": "}", "(": ")", "[": "]"}
_SENTENCE_END = re.compile(r"\n|[.!](?=\s)")
# Of the reasoning's tokens. To save tokens is the point of stopping, but not of looking on.
SHARE_WHEN_STOPPING, SHARE_WHEN_WATCHING = 0.12, 0.25
_SETTLED_AT_LEAST = 0.5  # A less likely answer is a guess, however often it is repeated.


def read_answer(text: str, cue: str) -> str | None:
    """None until the bracket closes; after a cue without one, until the sentence ends."""
    if not (closer := _CLOSERS.get(cue[-1:])):
        end = _SENTENCE_END.search(text, len(text) - len(text.lstrip()))
        return text[: end.start()] if end else None
    depth = 1
    for at, character in enumerate(text):
        depth += (character == cue[-1]) - (character == closer)
        if not depth:
            return text[:at]
    return None


def side_request(
    request: Request, reply: Message, thought: str, limit: int, alternatives: int
) -> Request:
    """For the likeliest tokens after this thought, which starts as the reply's does."""
    greedy = Sampling(temperature=0, repeat_penalty=1, max_tokens=limit)
    return request.replace(
        settings=request.settings.replace(sampling=greedy, logprobs=alternatives),
        prefill=Prefill(thought),
        resumes=reply,
        schema=None,
        picked="",
        is_probe=True,
    )


class _Prober:
    """Probes one thought. `share` is the most that this may cost, as a part of its tokens."""

    def __init__(self, backend: Backend, request: Request, cue: str, share: float | None) -> None:
        self._backend, self._request, self._cue, self._share = backend, request, cue, share
        self._sizes, self._exact = {text: estimate_tokens(text) for text in (cue, KIND_CUE)}, False
        self._spent, self._last, self._gap = 0, 0, _GAP
        self.stop = asyncio.Event()

    async def prepare(self) -> None:
        capabilities = await self._backend.open()
        if obstacle := capabilities.no_probes or capabilities.no_prefill:
            raise Unsupported(obstacle)
        for cue in self._sizes:
            if (count := await self._backend.count_tokens(cue)) is not None:
                self._sizes[cue], self._exact = count, True

    def _allowance(self, at: int, cue: str) -> int:
        """What a probe may write here, and still leave the total under its share."""
        if self._share is None:
            return _MOST_TOKENS
        return min(_MOST_TOKENS, math.ceil(at * self._share) - 1 - self._spent - self._sizes[cue])

    def is_due(self, at: int) -> bool:
        return at - self._last >= self._gap and self._allowance(at, self._cue) >= _FEWEST_TOKENS

    def may_ask_kind(self, at: int) -> bool:
        return self._allowance(at, KIND_CUE) > 0

    async def ask_kind(self, thought: Message, offset: int) -> tuple[bool, Probed]:
        """Whether the model takes the user to want code or prose; and what asking it cost."""
        request = self._request_at(thought, offset, KIND_CUE, 1, _KIND_ALTERNATIVES)
        _, tokens, written = await self._write(request)
        top = tokens[0].top if tokens else ()
        number, code = (
            sum(word.probability for word in top if re.fullmatch(kind, word.text.strip().lower()))
            for kind in (r"number|\d+", "code")
        )
        is_open = number < _NUMBER_AT_LEAST or number < code
        return is_open, self._paid(None, self._sizes[KIND_CUE] + written)

    def _paid(self, probe: Probe | None, tokens: int) -> Probed:
        self._spent += tokens
        return Probed(probe, tokens, self._exact)

    async def probe(self, thought: Message, offset: int, at: int) -> Probed:
        """After `offset` characters of the thought, which are `at` tokens."""
        request = self._request_at(thought, offset, self._cue, self._allowance(at, self._cue))
        answer, tokens, written = await self._write(request)
        self._last, self._gap = at, _GAP if answer else self._gap * _BACK_OFF
        total = sum(token.logprob for token in tokens)
        confidence = math.exp(total / len(tokens)) if answer else None
        probe = None if self.stop.is_set() and not answer else Probe(at, offset, answer, confidence)
        return self._paid(probe, self._sizes[self._cue] + written)

    def _request_at(
        self, thought: Message, offset: int, cue: str, limit: int, alternatives: int = 0
    ) -> Request:
        text = thought.reasoning[:offset] + cue
        return side_request(self._request, thought, text, limit, alternatives)

    async def _write(self, request: Request) -> tuple[str | None, list[Token], int]:
        """The answer, the tokens that spell it, and how many were written in all."""
        text, answer, tokens, written = "", None, list[Token](), 0
        enough = asyncio.Event()
        relay = asyncio.create_task(self.stop.wait())
        relay.add_done_callback(lambda _: enough.set())
        try:
            async with aclosing(self._backend.generate(request, enough)) as stream:
                async for event in stream:
                    match event:
                        case events.Counted(usage):
                            written = usage.generated or written
                        case _ if enough.is_set():
                            pass
                        case events.Sampled():
                            tokens += event.tokens
                        case events.ReasoningDelta():
                            text += event.text
                            if (answer := read_answer(text, self._cue)) is not None:
                                enough.set()
                        case events.Closed() | events.Finished("stop"):
                            answer = read_answer(text + "\n", self._cue)
                            enough.set()
        finally:
            relay.cancel()
        if text and not tokens:
            place = (await self._backend.open()).place
            raise Unsupported(f"{place} gives no token probabilities, which probes need.")
        return one_line(well_formed(answer or "")) or None, tokens, written


async def probe_finished(
    backend: Backend, request: Request, reply: Message, cue: str
) -> AsyncGenerator[Probed, None]:
    """At each paragraph end that is due, with no limit on the cost: the user has asked."""
    prober, thought = _Prober(backend, request, cue, None), reply.reasoning
    await prober.prepare()
    start = at = 0
    for end in (found.end() for found in PARAGRAPH_END.finditer(thought)):
        paragraph, start = thought[start:end], end
        at += await backend.count_tokens(paragraph) or estimate_tokens(paragraph)
        if prober.is_due(at):
            yield await prober.probe(reply, end, at)


class Probing(Policy):
    """One probe at a time, beside the thought. Where only one request can run, between passes.

    If it is `to_stop` the thought, it first asks whether a short answer is wanted at all.
    """

    probes = True

    def __init__(self, cue: str, to_stop: bool) -> None:
        self._cue, self._share = cue, SHARE_WHEN_STOPPING if to_stop else SHARE_WHEN_WATCHING
        self._kind_unknown = to_stop
        self._prober: _Prober | None = None
        self._running: asyncio.Task[None] | None = None
        self._put_off: tuple[Message, int, int] | None = None
        self._looked_until = 0

    async def prepare(self, backend: Backend, request: Request) -> None:
        self._looked_until = len(request.prefill.reasoning)
        if request.prefill.closed or request.tools:  # A step of an agent's has no short answer.
            return
        self._prober = _Prober(backend, request, self._cue, self._share)
        try:
            await self._prober.prepare()
        except ThinkchatError as error:
            self._give_up(error)

    def watch(self, event: Event, reply: ReplyBuilder) -> Verdict:
        if not (self._prober and isinstance(event, events.ReasoningDelta) and "\n" in event.text):
            return None
        message, at = reply.message, (reply.usage.reasoning or 0) + reply.usage.carried
        found = PARAGRAPH_END.finditer(message.reasoning, self._looked_until)
        if not (end := max((match.end() for match in found), default=0)):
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
        assert prober and self.say
        try:
            if self._kind_unknown:
                self._kind_unknown = False
                is_open, paid = await prober.ask_kind(thought, offset)
                if is_open:
                    self._prober, paid = None, paid.replace(probe=Probe(at, offset))
                self.say(paid)
            if self._prober and prober.is_due(at) and not prober.stop.is_set():
                self.say(await prober.probe(thought, offset, at))
        except ThinkchatError as error:
            self._give_up(error)
        self._running = None

    def _give_up(self, error: ThinkchatError) -> None:
        assert self.say
        self._prober = None
        self.say(events.Notice(f"The thought is not probed. {error}"))


class ExitWhenSure(Policy):
    """Wraps the thought up as a budget does.

    The probe's answer stays out of it: if that is wrong, the model argues with it without end.
    """

    def __init__(self, preset: Preset) -> None:
        self._preset = preset
        self._probes: list[Probe] = []  # Without those that a resumed thought came with.

    def watch(self, event: Event, reply: ReplyBuilder) -> Verdict:
        if not (isinstance(event, Probed) and event.probe) or reply.closed:
            return None
        self._probes.append(event.probe)
        stated = is_stated(event.probe.answer or "", reply.message.reasoning[: event.probe.offset])
        sure = is_sure(self._probes, stated, self._preset)
        return Splice(self._preset.wrap_up, "sure") if sure else None


def is_sure(probes: Sequence[Probe], stated: bool, preset: Preset) -> bool:
    """Whether to stop. `stated`: the thought has reached the last probe's answer."""
    answer, threshold = probes[-1].answer, preset.exit_when_sure
    if not answer or threshold is None:
        return False
    agreeing = takewhile(lambda probe: probe.answer == answer, reversed(probes))
    confidences = [probe.confidence or 0 for probe in agreeing]
    if len(confidences) < preset.agree:
        return False
    # A model that goes round in circles never gets sure, and seldom changes its answer.
    steady = len(list(takewhile(lambda value: value >= _SETTLED_AT_LEAST, confidences)))
    return (stated and confidences[0] >= threshold) or steady >= (preset.settle or math.inf)


def is_stated(answer: str, thought: str) -> bool:
    """A value that the thought has not reached is a guess, however confident."""

    def words(text: str) -> set[str]:
        text = re.sub(r"\\[A-Za-z]+|(?<=\d)(,|\{,\}|\\,)(?=\d{3})|\.0+\b", "", text)
        return set(re.findall(r"\d+(?:\.\d+)?|[^\W\d]+", text.casefold()))

    return bool(words(answer)) and words(answer) <= words(thought)
