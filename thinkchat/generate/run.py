"""The one way to a reply: behind the chat, `ask`, the server and the experiments."""

import asyncio
from collections.abc import AsyncGenerator, Iterator, Sequence
from contextlib import aclosing
from dataclasses import dataclass

from thinkchat.backends import events
from thinkchat.backends.protocol import CONTEXT_FULL, Backend, CannotPrefill
from thinkchat.core.prefill import Prefill
from thinkchat.core.reply import FinishReason, Reply, SentPrompt, Usage
from thinkchat.core.request import Request
from thinkchat.core.settings import SEEDS
from thinkchat.generate.events import Ended, Event, Opened, Probed, Spliced
from thinkchat.generate.filters import (
    BindAnswer,
    CheckCalls,
    Filter,
    OneCall,
    RetryStrayEnding,
    StopStrings,
    filtered,
)
from thinkchat.generate.reply_builder import ReplyBuilder
from thinkchat.generate.verdicts import (
    CLOSING_TOKENS,
    Command,
    Pause,
    Policy,
    Restart,
    Splice,
    Stop,
)
from thinkchat.support.errors import Overflow, ThinkchatError
from thinkchat.support.text import estimate_tokens, well_formed

_NOT_APPLIED = "The prefill did not take effect: the model did not go on from it."
_RANK: dict[type, int] = {type(None): 0, Pause: 1, Splice: 2, Restart: 3, Stop: 4}
_ASKED_FOR = "budget", "user", "sure"  # Endings of a thought that the user has chosen.


@dataclass(frozen=True)
class OwnTokens:
    """How much of a resumed reply the user wrote."""

    count: int
    exact: bool


async def count_own_tokens(backend: Backend, request: Request) -> OwnTokens | None:
    """None where the whole prefill is the user's."""
    if not request.resumes:
        return None
    text = request.resumes.thought.text_by("user") + request.resumes.body.text_by("user")
    count = await backend.count_tokens(text) if text else 0
    return OwnTokens(estimate_tokens(text) if count is None else count, count is not None)


def _add(first: int | None, second: int | None) -> int | None:
    return None if first is None or second is None else first + second


class Passes:
    """The prompt and its figures are those of the first pass. What was generated adds up."""

    def __init__(self) -> None:
        self.count = 0
        self._own: OwnTokens | None = None
        self._prefilled = False
        self._applied: bool | None = None
        self._total = Usage()
        self._before: Usage | None = None  # The total when this pass began.
        self._first_prompt: SentPrompt | None = None

    def begin(self, prefilled: bool, own: OwnTokens | None) -> None:
        self.count += 1
        self._prefilled, self._own = prefilled, own
        self._before = self._total if self.count > 1 else None

    def joined(self, event: events.Event) -> events.Event:
        match event:
            case events.AnswerDelta(text) | events.ReasoningDelta(text) if not text.isascii():
                return event.replace(text=well_formed(text))
            case events.Counted(usage):
                self._total = self._summed(usage)
                return events.Counted(self._total, _add(usage.prompt, usage.generated))
            case events.Prompted(prompt):
                return event.replace(prompt=self._from_first(prompt))
            case events.Finished():
                if self._prefilled and self._applied is not False:
                    self._applied = event.applied
                return event.replace(applied=self._applied)
        return event

    def _summed(self, usage: Usage) -> Usage:
        if before := self._before:
            inexact = {"generated", "reasoning"} & set(usage.estimated)
            return before.replace(
                generated=_add(before.generated or 0, usage.generated),
                reasoning=_add(before.reasoning or 0, usage.reasoning),
                estimated=tuple(sorted({*before.estimated, *inexact})),
            )
        if not (own := self._own) or usage.prefill is None:
            return usage
        count = min(own.count, usage.prefill)
        estimated = [name for name in usage.estimated if name != "prefill"]
        estimated += ["carried"] * ("prefill" in usage.estimated) + ["prefill"] * (not own.exact)
        return usage.replace(
            prefill=count, carried=usage.prefill - count, estimated=tuple(estimated)
        )

    def _from_first(self, prompt: SentPrompt) -> SentPrompt:
        """All that later passes add to the first prompt counts as generated: the cache has it."""
        first = self._first_prompt
        if self.count == 1 or not first:
            self._first_prompt = prompt
            return prompt
        whole = prompt.text + prompt.generated
        if first.exact and whole.startswith(first.text):
            return first.replace(generated=whole[len(first.text) :])
        return first


async def run(
    backend: Backend, request: Request, policies: Sequence[Policy]
) -> AsyncGenerator[Event, None]:
    """The events of one reply. The last is Ended, also after a failure.

    Each request to the backend is a pass. A splice ends one, and the next has all that was
    written as its prefill.
    """
    try:
        async with aclosing(_Run(backend, request, policies).events()) as stream:
            async for event in stream:
                yield event
    except ThinkchatError as error:
        if isinstance(error, CannotPrefill):
            yield events.Finished("cancelled", applied=False)
        yield Ended("error", error)
    finally:
        for policy in policies:
            policy.abandon()
            policy.alert = None  # Or the circle keeps the whole history until a full collection.


def _filters_for(request: Request) -> Iterator[Filter]:
    if request.binds_answer:
        yield BindAnswer()
    elif not request.prefill.closed:
        yield RetryStrayEnding()
    if request.tools:
        yield CheckCalls(request.tools)
    if request.stops:
        yield StopStrings(request.stops)
    if request.tools and not request.tools.parallel:
        yield OneCall()


class _Run:
    def __init__(self, backend: Backend, request: Request, policies: Sequence[Policy]) -> None:
        self._backend, self._request = backend, request
        self._policies = [*policies, *_filters_for(request)]
        self._filters = [each for each in self._policies if isinstance(each, Filter)]
        self._reply = ReplyBuilder(request, Reply())
        self._passes = Passes()
        self._verdict: Command | None = None
        self._unreported: list[Event] = []  # What policies said between events.
        self._interrupt = asyncio.Event()
        self._spliced = False
        self._finish: FinishReason = "cancelled"

    async def events(self) -> AsyncGenerator[Event, None]:
        capabilities = await self._backend.open()
        yield (opened := Opened(capabilities))
        self._reply.add(opened)
        if capabilities.no_prefill and self._request.prefill:
            raise CannotPrefill(capabilities.no_prefill)
        for policy in self._policies:
            policy.alert = self._alert
            await policy.prepare(self._backend, self._request)
        self._alert()
        while True:
            if isinstance(self._verdict, Pause):
                for policy in self._policies:
                    await policy.during_pause()
            for event in [*self._news(), *self._obey()]:
                yield event
            if self._verdict:
                break
            async with aclosing(self._pass()) as stream:
                async for event in stream:
                    yield event
            self._verdict = self._verdict or Stop()
        for policy in self._policies:
            await policy.finish()
        for event in self._last_events():
            yield event
        asked_for_logprobs = self._request.settings.logprobs is not None
        if asked_for_logprobs and self._reply.usage.generated and not self._reply.logprobs.tokens:
            yield events.Notice(f"{capabilities.place} gave no token probabilities.")
        if self._reply.reply.applied is False:
            yield events.Notice(_NOT_APPLIED)
        yield Ended(self._finish)

    def _last_events(self) -> Iterator[Event]:
        yield from self._news()
        for at, holder in enumerate(self._filters, 1):
            for held in holder.leftover():
                for event in filtered(held, self._filters[at:]):
                    yield from self._consult(event)
        if isinstance(self._verdict, Stop) and self._verdict.finish and self._finish != "stop":
            self._finish = self._verdict.finish
            yield events.Notice(self._verdict.notice)

    def _alert(self) -> None:
        self._unreported = self._consult(None)

    def _news(self) -> list[Event]:
        news, self._unreported = self._unreported, []
        return news

    def _consult(self, event: Event | None) -> list[Event]:
        """Fold the event and show it to the policies. Returns it, with what they report."""
        reported = self._news()
        if event is not None:
            self._reply.add(event)
            reported.append(event)
        for policy in self._policies:
            verdict = policy.watch(event, self._reply)
            if verdict is None:
                continue
            if isinstance(verdict, Probed):
                reported += self._consult(verdict)
            elif not isinstance(verdict, Command):
                reported.append(verdict)
            elif _RANK[type(verdict)] > _RANK[type(self._verdict)]:
                self._verdict = verdict
                self._interrupt.set()
        return reported

    def _obey(self) -> Iterator[Event]:
        """Prepare another pass, which clears the verdict, unless nothing can follow."""
        verdict, reply = self._verdict, self._reply
        splice = verdict if isinstance(verdict, Splice) else None
        answered = reply.closed and self._finish != "cancelled"
        paused = isinstance(verdict, Pause) and self._finish == "cancelled"
        if not (isinstance(verdict, Restart) or paused or (splice and not answered)):
            return
        context = reply.capabilities.context if reply.capabilities else None
        needed = (
            (reply.context_used or 0)
            + estimate_tokens(splice.line if splice else "")
            + CLOSING_TOKENS
        )
        if self._tokens_left() == 0:
            self._finish = "length"
        elif context and needed >= context:
            self._finish = "length"
            yield events.Notice(CONTEXT_FULL)
        else:
            self._verdict, self._interrupt = None, asyncio.Event()
            if splice and not reply.closed:  # The model may have got there first.
                thought = reply.message.reasoning
                gap = "\n\n" if _needs_gap(thought, splice.line) else ""
                self._spliced = True
                yield from self._consult(Spliced(gap + splice.line, splice.cause))

    def _tokens_left(self) -> int | None:
        limit = self._request.settings.sampling.max_tokens
        return None if limit is None else max(0, limit - (self._reply.usage.generated or 0))

    def _next_request(self) -> Request:
        request, message = self._request, self._reply.message
        limits = (policy.reasoning_limit for policy in self._policies)
        limit = min((each for each in limits if each is not None), default=None)
        request = request.replace(
            reasoning_limit=limit and max(0, limit - (self._reply.usage.reasoning or 0)),
            probed=any(policy.probes for policy in self._policies),
            schema=next((each.schema for each in self._policies if each.schema), request.schema),
        )
        if not (self._passes.count or self._spliced):
            return request
        sampling = request.settings.sampling.replace(max_tokens=self._tokens_left())
        if sampling.seed is not None and (request.tools or not self._reply.closed):
            # Or each paragraph, or a call's second try, would be drawn with the same numbers.
            sampling = sampling.replace(seed=(sampling.seed + self._passes.count) % SEEDS)
        return request.replace(
            prefill=Prefill(message.reasoning, self._reply.closed, message.content),
            resumes=message,
            picked="",
            settings=request.settings.replace(sampling=sampling),
        )

    async def _pass(self) -> AsyncGenerator[Event, None]:
        request, passes = self._next_request(), self._passes
        first, generated = not passes.count, self._reply.usage.generated
        own = await count_own_tokens(self._backend, request) if first else None
        passes.begin(bool(request.prefill), own)
        try:
            async with aclosing(self._backend.generate(request, self._interrupt)) as stream:
                async for event in stream:
                    for passed in filtered(passes.joined(event), self._filters):
                        if isinstance(passed, events.Finished):
                            self._finish = passed.reason
                        for each in self._consult(passed):
                            yield each
        except (CannotPrefill, Overflow) as refusal:
            overflow = isinstance(refusal, Overflow)
            if overflow and (first or self._reply.usage.generated != generated):
                raise
            if not overflow and (first or self._reply.reply.reasoning_end in _ASKED_FOR):
                raise
            # The request itself was sound: only thinkchat's own next step has failed.
            if overflow or self._finish == "cancelled":
                self._finish = "length"
            yield events.Notice(CONTEXT_FULL if overflow else str(refusal))


def _needs_gap(thought: str, line: str) -> bool:
    return bool(line and thought.strip()) and not thought.endswith("\n\n")
