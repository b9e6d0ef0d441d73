"""The one way to a reply: behind the chat, `ask`, the server, the lab and the doctor."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Coroutine, Iterable
from contextlib import aclosing, suppress

from thinkchat.backends import events
from thinkchat.backends.pool import Permit, Pool
from thinkchat.backends.protocol import CONTEXT_FULL, Backend, CannotPrefill, CannotSee
from thinkchat.core.prefill import Prefill, Preset
from thinkchat.core.reply import FinishReason, Reply, SentPrompt, Usage
from thinkchat.core.request import Request
from thinkchat.core.settings import SEEDS
from thinkchat.generate.events import Ended, Event, Opened, Probed, Spliced, Suspended
from thinkchat.generate.filters import Filter, filtered, filters_for
from thinkchat.generate.misses import PreviousPrompt, explain_miss
from thinkchat.generate.policies import EndLoops, policies_for, wrap_up_for
from thinkchat.generate.reply_builder import ReplyBuilder
from thinkchat.generate.steering import Steering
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
from thinkchat.support.text import counted, estimate_tokens, well_formed

_NOT_APPLIED = "The prefill did not take effect: the model did not go on from it."
_RANK: dict[type, int] = {type(None): 0, Pause: 1, Splice: 2, Restart: 3, Stop: 4}
_UNASKED = "turn", "loop"  # Endings of a thought that the user has not chosen.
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
        self._preset = preset
        self._policies = [*policies_for(preset, request), *extra, *filters_for(request)]
        self._filters = [policy for policy in self._policies if isinstance(policy, Filter)]
        self._earlier, self._passes = earlier, _Passes()
        self._permit: Permit | None = None
        self._verdict: Command | None = None
        self._interrupt = asyncio.Event()
        self._splices: list[Splice] = []
        self._spliced: Splice | None = None  # The last that took effect.
        self._finish: FinishReason = "cancelled"
        self._pausing, self._stopped = False, asyncio.Event()
        self._steering: Steering | None = None  # Without it, no text is held back or searched.
        if preset.steers:
            self._steer()

    def _steer(self) -> Steering:
        if not self._steering:
            wrap_up = wrap_up_for(self._preset, self.request)
            self._steering = Steering(self._preset, self.request, self.so_far, wrap_up)
            self._steering.say = self._take
            self._policies = [*self._policies, self._steering]
            self._filters = [self._steering, *self._filters]
        return self._steering

    def command(self, verdict: Command) -> None:
        """End the pass under way, and do this next, unless something stronger is wanted."""
        if isinstance(verdict, Splice):
            self._splices.append(verdict)
        if _RANK[type(verdict)] > _RANK[type(self._verdict)]:
            self._verdict = verdict
            self._interrupt.set()

    def stop(self) -> None:
        """What was written is kept. Cancel `write` to stop without waiting for the backend."""
        self.command(Stop())
        self._stopped.set()

    def answer_now(self) -> None:
        """End the reasoning with the wrap-up line, and let the model answer."""
        if self._is_steerable():
            self.command(Splice(self._preset.wrap_up, "user"))

    def insert(self, line: str) -> bool:
        """Put the user's line into the thought, at the end of its sentence. It ends a pause.

        False if the thought is over. If the reply ends first, the line stays in `pending`.
        """
        if not self._is_steerable():
            return False
        self._steer().insert(well_formed(line))
        if self.so_far.capabilities and self.so_far.capabilities.waits:
            self.command(Pause())  # The next pass goes token by token.
        self.resume()
        return True

    @property
    def pending(self) -> list[str]:
        """The lines that the user has inserted, and that are not in the thought yet."""
        return self._steering.lines[:] if self._steering else []

    def pause(self) -> bool:
        """Hold the thought until `resume`. False if it is over."""
        if steerable := self._is_steerable():
            self._pausing = True
            self.command(Pause())
        return steerable

    def resume(self) -> None:
        self._pausing = False
        if self.so_far.paused:
            self._interrupt.set()

    def _is_steerable(self) -> bool:
        """Whether there is still a thought. Raises where nothing can be added to one."""
        if self.so_far.capabilities and self.so_far.capabilities.no_prefill:
            raise ThinkchatError(self.so_far.capabilities.no_prefill)
        return not (self.so_far.closed or self.so_far.done)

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
        self.so_far.shared |= bool(self._permit and self._permit.shared)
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
        if capabilities.no_images and self.request.images:
            self._go_without_images(capabilities.no_images)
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

    def _go_without_images(self, reason: str) -> None:
        """The user's question about an image is refused. No other may end a conversation."""
        request, last = self.request, self.request.messages[-1]
        if last.role == "user" and last.images and not request.scope:
            raise CannotSee(reason)
        images = counted(request.images, "image")
        self.report(events.Notice(f"{reason} The model saw a placeholder for {images}."))
        self.request = request.without_images()

    async def _run_passes(self, backend: Backend, opened: Opened) -> None:
        for policy in self._policies:
            policy.say = self._take
            await policy.prepare(backend, self.request)
        for policy in self._policies:
            self._take(policy.watch(opened, self.so_far))
        while True:
            closing = any(splice.cause for splice in self._splices)
            if self._verdict and not (closing or isinstance(self._verdict, Stop)):
                for policy in self._policies:
                    await policy.during_pause()
            self._obey()
            if self._verdict:
                break
            if self._pausing and self.so_far.can_splice:
                await self._wait()
                continue
            await self._pass(backend)
            self._verdict = self._verdict or Stop()
        for policy in self._policies:
            await policy.finish()
        for holder in self._filters:
            self._release(holder)
        if isinstance(self._verdict, Stop) and self._verdict.finish and self._finish != "stop":
            self._finish = self._verdict.finish
            self.report(events.Notice(self._verdict.notice))

    async def _wait(self) -> None:
        """Others may use the backend meanwhile. Its model stays loaded."""
        permit = self._permit
        if permit and permit.issuer:
            permit.issuer.dismiss(permit)
        self.report(Suspended())
        await self._interrupt.wait()
        self.report(Suspended(now=False))
        if permit and permit.issuer and not isinstance(self._verdict, Stop):
            admitted = permit.issuer.admit(permit, lambda: self.report(events.Waiting()))
            await self._unless_stopped(admitted)
        self._interrupt.clear()

    async def _unless_stopped(self, work: Coroutine[None, None, None]) -> None:
        tasks = [asyncio.create_task(work), asyncio.create_task(self._stopped.wait())]
        try:
            await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        finally:
            for task in tasks:
                task.cancel()

    def _release(self, holder: Filter) -> None:
        later = self._filters[self._filters.index(holder) + 1 :]
        for held in holder.leftover():
            for event in filtered(held, later):
                self._consult(event)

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
        answered = reply.closed and self._finish != "cancelled"
        spliced = isinstance(verdict, Splice) and not answered
        paused = isinstance(verdict, Pause) and self._finish == "cancelled"
        if not (isinstance(verdict, Restart) or paused or spliced):
            return
        context = reply.capabilities.context if reply.capabilities else None
        added = "".join({splice.line + splice.answer for splice in self._splices})
        closing = estimate_tokens(added) + CLOSING_TOKENS
        if self._tokens_left() == 0:
            self._finish = "length"
        elif context and (reply.context_used or 0) + closing >= context:
            self._finish = "length"
            self.report(events.Notice(CONTEXT_FULL))
        else:
            while self._splices:  # One may set off another. Those that close come last.
                self._splices.sort(key=lambda splice: bool(splice.cause))
                self._splice(self._splices.pop(0))
            if not isinstance(self._verdict, Stop):
                self._verdict, self._interrupt = None, asyncio.Event()

    def _splice(self, splice: Splice) -> None:
        reply, line = self.so_far, splice.line
        starts_answer = bool(splice.answer) and not (line or splice.cause)
        if not (reply.closed if starts_answer else reply.can_splice):
            return  # The model has got there first.
        if splice.cause and self._steering:
            self._release(self._steering)
            if self.pending:
                self._splice(self._steering.take_lines(reply.message.reasoning))
        thought = reply.message.reasoning
        is_paragraph = splice.cause and line and not splice.fired
        if is_paragraph and thought.strip() and not thought.endswith("\n\n"):
            line = "\n\n" + line
        self._spliced = splice
        self._consult(Spliced(line, splice.cause, splice.author, splice.answer, splice.fired))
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
        for policy in self._policies:
            request = policy.shape(request)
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
        except (CannotPrefill, CannotSee, Overflow) as refusal:
            overflow = isinstance(refusal, Overflow)
            if overflow and (first or self.so_far.usage.generated != generated):
                raise
            asked_for = self._spliced and self._spliced.cause not in _UNASKED
            if isinstance(refusal, CannotSee) and (first or asked_for):
                self._go_without_images(str(refusal))
                passes.count -= 1
                await self._pass(backend)
                return
            if not overflow and (first or asked_for):
                raise
            # The request itself was sound: only thinkchat's own next step has failed.
            if overflow or self._finish == "cancelled":
                self._finish = "length"
            self.report(events.Notice(CONTEXT_FULL if overflow else str(refusal)))
