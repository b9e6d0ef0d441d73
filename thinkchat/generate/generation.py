"""The one way to a reply: behind the chat, `ask`, the server, the lab and the doctor."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Iterable
from contextlib import aclosing, suppress

from thinkchat.backends import events
from thinkchat.backends.pool import Permit, Pool
from thinkchat.backends.protocol import CONTEXT_FULL, Backend, CannotPrefill
from thinkchat.core.prefill import Prefill, Preset
from thinkchat.core.reply import FinishReason, ReasoningEnd, Reply, SentPrompt, Usage
from thinkchat.core.request import Request
from thinkchat.core.settings import SEEDS
from thinkchat.generate.events import Ended, Event, Opened, Probed, Spliced
from thinkchat.generate.filters import Filter, filtered, filters_for
from thinkchat.generate.misses import PreviousPrompt, explain_miss
from thinkchat.generate.policies import EndLoops, policies_for
from thinkchat.generate.reply_builder import ReplyBuilder
from thinkchat.generate.verdicts import (
    CLOSING_TOKENS,
    Command,
    Pause,
    Policy,
    Restart,
    Splice,
    Stop,
    Verdict,
)
from thinkchat.support.errors import Overflow, ThinkchatError
from thinkchat.support.text import estimate_tokens, well_formed

_NOT_APPLIED = "The prefill did not take effect: the model did not go on from it."
_RANK: dict[type, int] = {type(None): 0, Pause: 1, Splice: 2, Restart: 3, Stop: 4}
_ASKED_FOR = "budget", "user", "sure"  # Endings of a thought that the user has chosen.
# A real pause: with sleep(0), the threads that read keys and draw would never get the GIL.
_LONGEST_BURST_S, _PAUSE_S = 0.003, 0.001
_Fitter = Callable[[Backend, int | None], Awaitable[Request]]


class _Passes:
    """Joins the events of a reply's passes: the prompt is the first's, and the rest adds up."""

    def __init__(self) -> None:
        self.count = 0
        self._own: tuple[int, bool] | None = None  # The user's tokens, and whether counted.
        self._prefilled = False
        self._applied: bool | None = None
        self._total = Usage()
        self._before: Usage | None = None  # The total when this pass began.
        self._first_prompt: SentPrompt | None = None

    async def begin(self, backend: Backend, request: Request) -> None:
        if self.count:
            self._before = self._total
        elif resumes := request.resumes:
            text = resumes.thought.text_by("user") + resumes.body.text_by("user")
            count = await backend.count_tokens(text) if text else 0
            self._own = estimate_tokens(text) if count is None else count, count is not None
        self.count += 1
        self._prefilled = bool(request.prefill)

    def joined(self, event: events.Event) -> events.Event:
        match event:
            case events.AnswerDelta(text) | events.ReasoningDelta(text) if not text.isascii():
                return event.replace(text=well_formed(text))
            case events.Counted(usage):
                self._total = self._summed(usage)
                if usage.prompt is None or usage.generated is None:
                    return events.Counted(self._total)
                return events.Counted(self._total, usage.prompt + usage.generated)
            case events.Prompted(prompt):
                return event.replace(prompt=self._from_first(prompt))
            case events.Finished():
                if self._prefilled and self._applied is not False:
                    self._applied = event.applied
                return event.replace(applied=self._applied)
        return event

    def _summed(self, usage: Usage) -> Usage:
        if self._before:
            return self._before.followed_by(usage)
        if not self._own or usage.prefill is None:
            return usage
        own, exact = min(self._own[0], usage.prefill), self._own[1]
        estimated = ["carried" if name == "prefill" else name for name in usage.estimated]
        if not exact:
            estimated.append("prefill")
        return usage.replace(prefill=own, carried=usage.prefill - own, estimated=tuple(estimated))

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


class Generation:
    """One reply, from the wait for a permit to its end. `so_far` can be read at any time.

    `facts` is what is known of the reply beforehand. It gets the policies of `preset`, by default
    the one in `facts`, and the `extra` ones. A cache miss is explained against `earlier`.

    Each request to the backend is a pass. A splice ends one, and the next has all that was written
    as its prefill. The `listeners` hear each event once `so_far` holds it; the last is Ended.
    """

    def __init__(
        self,
        request: Request,
        facts: Reply,
        preset: Preset | None = None,
        extra: Iterable[Policy] = (),
        earlier: PreviousPrompt | None = None,
    ) -> None:
        self.request, self.so_far = request, ReplyBuilder(request, facts)
        self.listeners: list[Callable[[Event], None]] = []
        self.error: ThinkchatError | None = None
        self.interactive = False  # Keys are to be answered meanwhile.
        preset = facts.preset if preset is None else preset
        self._wrap_up = preset.wrap_up
        self._policies = [*policies_for(preset, request), *extra, *filters_for(request)]
        self._filters = [policy for policy in self._policies if isinstance(policy, Filter)]
        self._earlier, self._passes = earlier, _Passes()
        self._permit: Permit | None = None
        self._verdict: Command | None = None
        self._interrupt = asyncio.Event()
        self._spliced: ReasoningEnd | None = None
        self._finish: FinishReason = "cancelled"

    def command(self, verdict: Command) -> None:
        """End the pass under way, and do this next, unless something stronger is wanted."""
        if _RANK[type(verdict)] > _RANK[type(self._verdict)]:
            self._verdict = verdict
            self._interrupt.set()

    def stop(self) -> None:
        """What was written is kept. Cancel `write` to stop without waiting for the backend."""
        self.command(Stop())

    def answer_now(self) -> None:
        """End the reasoning with the wrap-up line, and let the model answer."""
        if self.so_far.capabilities and self.so_far.capabilities.no_prefill:
            raise ThinkchatError(self.so_far.capabilities.no_prefill)
        if not self.so_far.closed:
            self.command(Splice(self._wrap_up, "user"))

    def let_go_on(self) -> None:
        """Let it repeat itself for as long as it likes."""
        for policy in self._policies:
            if isinstance(policy, EndLoops):
                policy.tolerated = True

    async def write(self, on: Pool | Permit | Backend, fit: _Fitter | None = None) -> None:
        """Write the reply, with a permit of its own if it is given a pool. A failure is `error`.

        Once the backend and its context are known, `fit` may give the request other messages.
        """
        try:
            if isinstance(on, Pool):
                source = self.request.settings.source
                async with on.permit(source, lambda: self.report(events.Waiting())) as self._permit:
                    await self._write(self._permit.backend, fit)
            elif isinstance(on, Permit):
                self._permit = on
                await self._write(on.backend, fit)
            else:
                await self._write(on, fit)
        except ThinkchatError as error:
            if isinstance(error, CannotPrefill):
                self.report(events.Finished("cancelled", applied=False))
            self.error, self._finish = error, "error"
        except asyncio.CancelledError:
            self.report(Ended("cancelled"))
            raise
        self.report(Ended(self._finish, self.error))

    def report(self, event: Event) -> None:
        """Add the event to the reply, and tell the listeners of it and of what it does to parts."""
        self.so_far.shared = bool(self._permit and self._permit.shared)
        for told in (*self.so_far.add(event), event):
            for listener in self.listeners:
                listener(told)

    async def _write(self, backend: Backend, fit: _Fitter | None) -> None:
        so_far, capabilities = self.so_far, await backend.open()
        self.report(opened := Opened(capabilities))
        if fit:
            self.request = await fit(backend, capabilities.context)
        if capabilities.no_prefill and self.request.prefill:
            raise CannotPrefill(capabilities.no_prefill)
        carried = len(so_far.logprobs.tokens)
        try:
            await self._run_passes(backend, opened)
        finally:
            for policy in self._policies:
                policy.abandon()
                policy.say = None  # A cycle would keep the history until a full collection.
        wants_logprobs = self.request.settings.logprobs is not None
        if wants_logprobs and so_far.usage.generated and len(so_far.logprobs.tokens) == carried:
            self.report(events.Notice(f"{capabilities.place} gave no token probabilities."))
        if so_far.reply.applied is False:
            self.report(events.Notice(_NOT_APPLIED))
        if self._earlier and so_far.prompt:
            with suppress(ThinkchatError):  # The reply is whole without this.
                facts = capabilities.dialect, self._earlier, so_far.reply, so_far.prompt
                so_far.note(miss=await explain_miss(backend, *facts))

    async def _run_passes(self, backend: Backend, opened: Opened) -> None:
        for policy in self._policies:
            policy.say = self._take
            await policy.prepare(backend, self.request)
        for policy in self._policies:
            self._take(policy.watch(opened, self.so_far))
        while True:
            if isinstance(self._verdict, Pause):
                for policy in self._policies:
                    await policy.during_pause()
            self._obey()
            if self._verdict:
                break
            await self._pass(backend)
            self._verdict = self._verdict or Stop()
        for policy in self._policies:
            await policy.finish()
        for after, holder in enumerate(self._filters, 1):
            for held in holder.leftover():
                for event in filtered(held, self._filters[after:]):
                    self._consult(event)
        if isinstance(self._verdict, Stop) and self._verdict.finish and self._finish != "stop":
            self._finish = self._verdict.finish
            self.report(events.Notice(self._verdict.notice))

    def _consult(self, event: Event) -> None:
        """Report the event, and take the policies' verdicts on it."""
        self.report(event)
        for policy in self._policies:
            if verdict := policy.watch(event, self.so_far):
                self._take(verdict)

    def _take(self, verdict: Verdict) -> None:
        if isinstance(verdict, Probed):
            self._consult(verdict)
        elif isinstance(verdict, Command):
            self.command(verdict)
        elif verdict:
            self.report(verdict)

    def _obey(self) -> None:
        """Prepare another pass, which clears the verdict, unless nothing can follow."""
        verdict, reply = self._verdict, self.so_far
        splice = verdict if isinstance(verdict, Splice) else None
        answered = reply.closed and self._finish != "cancelled"
        paused = isinstance(verdict, Pause) and self._finish == "cancelled"
        if not (isinstance(verdict, Restart) or paused or (splice and not answered)):
            return
        context = reply.capabilities.context if reply.capabilities else None
        closing = estimate_tokens(splice.line if splice else "") + CLOSING_TOKENS
        if self._tokens_left() == 0:
            self._finish = "length"
        elif context and (reply.context_used or 0) + closing >= context:
            self._finish = "length"
            self.report(events.Notice(CONTEXT_FULL))
        else:
            self._verdict, self._interrupt = None, asyncio.Event()
            if splice and reply.can_splice:  # The model may have got there first.
                thought = reply.message.reasoning
                runs_on = splice.line and thought.strip() and not thought.endswith("\n\n")
                gap = "\n\n" if runs_on else ""
                self._spliced = splice.cause
                self._consult(Spliced(gap + splice.line, splice.cause))
                if splice.notice:
                    self.report(events.Notice(splice.notice))

    def _tokens_left(self) -> int | None:
        limit = self.request.settings.sampling.max_tokens
        return None if limit is None else max(0, limit - (self.so_far.usage.generated or 0))

    def _next_request(self) -> Request:
        request, message = self.request, self.so_far.message
        limits = (policy.reasoning_limit for policy in self._policies)
        limit = min((limit for limit in limits if limit is not None), default=None)
        schemas = (policy.schema for policy in self._policies if policy.schema)
        request = request.replace(
            reasoning_limit=limit and max(0, limit - (self.so_far.usage.reasoning or 0)),
            probed=any(policy.probes for policy in self._policies),
            schema=next(schemas, request.schema),
        )
        if not (self._passes.count or self._spliced):
            return request
        sampling = request.settings.sampling.replace(max_tokens=self._tokens_left())
        if sampling.seed is not None and (request.tools or not self.so_far.closed):
            # Or each paragraph, or a call's second try, would be drawn with the same numbers.
            sampling = sampling.replace(seed=(sampling.seed + self._passes.count) % SEEDS)
        return request.replace(
            prefill=Prefill(message.reasoning, self.so_far.closed, message.content),
            resumes=message,
            picked="",
            settings=request.settings.replace(sampling=sampling),
        )

    async def _pass(self, backend: Backend) -> None:
        request, passes = self._next_request(), self._passes
        first, generated = not passes.count, self.so_far.usage.generated
        await passes.begin(backend, request)
        paused = time.perf_counter()
        try:
            async with aclosing(backend.generate(request, self._interrupt)) as stream:
                async for event in stream:
                    for passed in filtered(passes.joined(event), self._filters):
                        if isinstance(passed, events.Finished):
                            self._finish = passed.reason
                        self._consult(passed)
                    # Events that have piled up come without a pause in which to see a key.
                    if self.interactive and time.perf_counter() - paused > _LONGEST_BURST_S:
                        await asyncio.sleep(_PAUSE_S)
                        paused = time.perf_counter()
        except (CannotPrefill, Overflow) as refusal:
            overflow = isinstance(refusal, Overflow)
            if overflow and (first or self.so_far.usage.generated != generated):
                raise
            if not overflow and (first or self._spliced in _ASKED_FOR):
                raise
            # The request itself was sound: only thinkchat's own next step has failed.
            if overflow or self._finish == "cancelled":
                self._finish = "length"
            self.report(events.Notice(CONTEXT_FULL if overflow else str(refusal)))
