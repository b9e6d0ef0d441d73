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
from thinkchat.core.prefill import WRAP_UP, Prefill, Preset
from thinkchat.core.reply import Probe
from thinkchat.core.request import Request
from thinkchat.core.settings import Sampling
from thinkchat.generate.events import Event, Opened, Probed
from thinkchat.generate.filters import Filter
from thinkchat.generate.questions import Question, read_question
from thinkchat.generate.reply_builder import ReplyBuilder
from thinkchat.generate.verdicts import Pause, Policy, Splice, Verdict
from thinkchat.support.errors import ThinkchatError, Unsupported
from thinkchat.support.text import estimate_tokens, one_line, well_formed

PARAGRAPH_END = re.compile(r"\S[^\S\n]*\n\n")
_GAP, _BACK_OFF = 48, 4  # Tokens between probes, and how that grows with each that finds nothing.
_FEWEST_TOKENS, _FEWEST_FOR_WORDS, _MOST_TOKENS = 5, 9, 12  # That a probe may write.
# For a question whose wording does not show what it asks for.
KIND_CUE, _KIND_ALTERNATIVES = "Answer type (number, code, prose):", 10
# SmolLM3 gives "number" at least 0.19 for word problems, even where it prefers "prose", and at
# most 0.044 for essays and code.
_NUMBER_AT_LEAST = 0.05
_CLOSERS = {"{": "}", "(": ")", "[": "]"}
_SENTENCE_END = re.compile(r"\n|[.!](?=\s)")
# Of the reasoning's tokens. To save tokens is the point of stopping, but not of looking on.
SHARE_WHEN_STOPPING, SHARE_WHEN_WATCHING = 0.12, 0.25
_SETTLED_AT_LEAST = 0.5  # A less likely answer is a guess, however often it is repeated.
_BEYOND_A_GUESS = 0.95  # Among a few options, where the thought has not named one yet.
_IN_SHORT = (
    "I will state it in the form that was asked for, with its reason in one sentence at most, and "
    "without repeating the working."
)
BRIEFLY = f"I have the answer. {_IN_SHORT}"
_LEFT_ALONE = "auto did not shorten this thought: "
_NOT_SHORT = _LEFT_ALONE + "the request is for code, prose or tools, not for one short value."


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
        self.question = Question()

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
        question = self.question
        in_words = question.kind == "name" or any(len(label) > 1 for label, _ in question.options)
        fewest = _FEWEST_FOR_WORDS if in_words else _FEWEST_TOKENS
        return at - self._last >= self._gap and self._allowance(at, self._cue) >= fewest

    def may_ask_kind(self, at: int) -> bool:
        return self._allowance(at, KIND_CUE) > 0

    async def ask_kind(self, thought: Message, offset: int) -> Probed:
        """Ask whether the model takes the user to want a number, or else code or prose."""
        request = self._request_at(thought, offset, KIND_CUE, 1, _KIND_ALTERNATIVES)
        _, tokens, written = await self._write(request)
        top = tokens[0].top if tokens else ()
        number, code = (
            sum(word.probability for word in top if re.fullmatch(kind, word.text.strip().lower()))
            for kind in (r"number|\d+", "code")
        )
        is_open = number < _NUMBER_AT_LEAST or number < code
        self.question = self.question.replace(kind="open" if is_open else "number")
        return self._paid(None, self._sizes[KIND_CUE] + written).replace(question=self.question)

    def _paid(self, probe: Probe | None, tokens: int) -> Probed:
        self._spent += tokens
        return Probed(probe, tokens, self._exact)

    async def probe(self, thought: Message, offset: int, at: int) -> Probed:
        """After `offset` characters of the thought, which are `at` tokens."""
        request = self._request_at(thought, offset, self._cue, self._allowance(at, self._cue))
        answer, tokens, written = await self._write(request)
        answer = answer and self.question.value_of(answer)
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
    if (await backend.open()).no_images:
        request = request.without_images()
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

    If it is `to_stop` the thought, it first finds out whether a short answer is wanted at all.
    """

    probes = True

    def __init__(self, cue: str, to_stop: bool) -> None:
        self._cue, self._share = cue, SHARE_WHEN_STOPPING if to_stop else SHARE_WHEN_WATCHING
        self._to_stop = to_stop
        self._question: Question | None = None
        self._prober: _Prober | None = None
        self._running: asyncio.Task[None] | None = None
        self._put_off: tuple[Message, int, int] | None = None
        self._looked_until = 0

    async def prepare(self, backend: Backend, request: Request) -> None:
        self._looked_until = len(request.prefill.reasoning)
        if request.prefill.closed:
            return
        question = Question("open")  # A step of an agent's has no short answer.
        if not request.may_call:
            question = read_question(request.messages[-1].content) if self._to_stop else Question()
        self._question = question.replace(terse=question.terse and not request.binds_answer)
        if question.kind == "open":
            return
        self._prober = _Prober(backend, request, self._cue, self._share)
        self._prober.question = self._question
        try:
            await self._prober.prepare()
        except ThinkchatError as error:
            self._give_up(error)

    @property
    def _kind_unknown(self) -> bool:
        return bool(self._to_stop and self._prober and self._prober.question.kind == "unknown")

    def watch(self, event: Event, reply: ReplyBuilder) -> Verdict:
        if isinstance(event, Opened) and self._question:
            return Probed(None, 0, question=self._question)
        if not (self._prober and isinstance(event, events.ReasoningDelta) and "\n" in event.text):
            return None
        message, at = reply.message, reply.thought_tokens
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
                paid = await prober.ask_kind(thought, offset)
                if prober.question.kind == "open":
                    self._prober, paid = None, paid.replace(probe=Probe(at, offset))
                self.say(paid)
            if self._prober and prober.is_due(at) and not prober.stop.is_set():
                self.say(await prober.probe(thought, offset, at))
        except ThinkchatError as error:
            self._give_up(error)
        self._running = None

    def _give_up(self, error: ThinkchatError) -> None:
        assert self.say
        self._prober = self._question = None
        self.say(events.Notice(f"The thought is not probed. {error}"))


class ExitWhenSure(Filter):
    """Wraps the thought up as a budget does, and asks for a short answer once it holds the result.

    A probe's number stays out of it: if that is wrong, the model argues with it without end.
    A probe can be sure of a value on the way. So a value counts as the result only if the thought
    calls it that, ends, or has stayed with it since the probe before. Otherwise the answer is free
    to finish the work.
    """

    def __init__(self, preset: Preset) -> None:
        self._preset = preset
        self._probes: list[Probe] = []  # Without those that a resumed thought came with.
        self._question: Question | None = None  # None where no probe can be made.
        self._thinking = False
        self._reopening = False  # The rest of this pass follows a closing marker that was dropped.

    def passing(self, event: events.Event) -> list[events.Event]:
        if isinstance(event, events.Closed) and (splice := self._last_line()):
            self._verdict, self._reopening, self._thinking = splice, True, False
            return [events.Notice(self._why_not_cut())]
        if not self._reopening:
            return [event]
        if isinstance(event, events.Finished):
            self._reopening = False
            return [event.replace(reason="cancelled")]
        return [] if isinstance(event, events.TextEvent | events.Sampled) else [event]

    def watch(self, event: Event, reply: ReplyBuilder) -> Verdict:
        if isinstance(event, Probed):
            self._question = event.question or self._question
            if event.probe and self._question and not (reply.closed or self._reopening):
                return self._weigh(event.probe, reply.message.reasoning)
        elif isinstance(event, events.Closed) and self._thinking and self._question:
            # As a watcher of another's thought, it has had no say before the marker.
            verdict, self._thinking = self._last_line(), False
            return verdict or events.Notice(self._why_not_cut())
        self._thinking = not reply.closed and (
            self._thinking or isinstance(event, events.ReasoningDelta)
        )
        if self._thinking and self._question and self._question.kind == "open":
            self._question = None  # Said at once, since the thought may be long or be stopped.
            return events.Notice(_NOT_SHORT)
        return super().watch(event, reply)

    def _weigh(self, probe: Probe, thought: str) -> Splice | None:
        self._probes.append(probe)
        preset, question, answer = self._preset, self._question or Question(), probe.answer or ""
        named = bool(answer) and question.is_named(answer, thought[: probe.offset])
        if question.kind == "choice":  # The thought has listed them all, and one is soon guessed.
            stated = named or (probe.confidence or 0) >= _BEYOND_A_GUESS
            sure = is_sure(self._probes, stated, preset, preset.exit_when_sure or 0)
        else:
            stated = is_stated(answer, thought[: probe.offset])
            sure = is_sure(self._probes, stated, preset)
        if not sure:
            return None
        twice = preset.replace(agree=2, settle=None)
        kept_to = is_sure(self._probes, stated or question.kind == "choice", twice)
        line = BRIEFLY if self._may_be_brief else preset.wrap_up
        if line == BRIEFLY and question.kind == "choice" and len(answer) > 1 and answer.isalpha():
            # A short answer opens with this word, and unnamed it is often sampled the other way.
            line = f"The answer is {answer}. {_IN_SHORT}"
        self._question = None  # It has had its say, even if the model now gets there first.
        if not (kept_to or (named and question.is_named(answer, thought))):
            return Splice(preset.wrap_up, "sure")
        return Splice(line, "sure", answer="" if preset.json else preset.answer_after)

    @property
    def _may_be_brief(self) -> bool:
        """A preset's own way to end is left as it is."""
        preset = self._preset
        own_way = preset.wrap_up != WRAP_UP or preset.answer_after or preset.json
        return bool(self._question and self._question.terse and not own_way)

    def _last_line(self) -> Splice | None:
        """For a thought that the model has ended."""
        if not (self._thinking and self._question and self._may_be_brief):
            return None
        kind, answer = self._question.kind, self._probes[-1].answer if self._probes else None
        has_value = answer and (kind == "name" or (kind == "number" and re.search(r"\d", answer)))
        return Splice(BRIEFLY, "model") if kind == "choice" or has_value else None

    def _why_not_cut(self) -> str:
        if not self._probes:
            return _LEFT_ALONE + "it ended before the first probe."
        if not any(probe.answer for probe in self._probes):
            return _LEFT_ALONE + "no probe gave an answer of the kind that was asked for."
        return _LEFT_ALONE + "no probe was sure enough before it ended."


def is_sure(
    probes: Sequence[Probe], stated: bool, preset: Preset, steady_from: float = _SETTLED_AT_LEAST
) -> bool:
    """Whether to stop. `stated`: the thought has reached the last probe's answer."""
    answer, threshold = probes[-1].answer, preset.exit_when_sure
    if not answer or threshold is None:
        return False
    agreeing = takewhile(lambda probe: probe.answer == answer, reversed(probes))
    confidences = [probe.confidence or 0 for probe in agreeing]
    if len(confidences) < preset.agree:
        return False
    # A model that goes round in circles never gets sure, and seldom changes its answer.
    steady = len(list(takewhile(lambda value: value >= steady_from, confidences)))
    return (stated and confidences[0] >= threshold) or steady >= (preset.settle or math.inf)


def is_stated(answer: str, thought: str) -> bool:
    """A value that the thought has not reached is a guess, however confident."""

    def words(text: str) -> set[str]:
        text = re.sub(r"\\[A-Za-z]+|(?<=\d)(,|\{,\}|\\,)(?=\d{3})|\.0+\b", "", text)
        return set(re.findall(r"\d+(?:\.\d+)?|[^\W\d]+", text.casefold()))

    return bool(words(answer)) and words(answer) <= words(thought)
