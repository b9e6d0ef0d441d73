"""The one generation path: behind send, regenerate, continue, compare and experiments."""

import asyncio
import contextlib
import time
from collections.abc import Callable
from dataclasses import replace

from thinkchat.backends import events
from thinkchat.backends.protocol import Backend, Capabilities
from thinkchat.chat.loops import LoopWatch
from thinkchat.chat.misses import Earlier, explain_miss
from thinkchat.chat.preset import Preset
from thinkchat.chat.window import messages_to_drop, without_oldest
from thinkchat.errors import ThinkchatError
from thinkchat.prompt.template import fingerprint
from thinkchat.text import GrowingText, well_formed
from thinkchat.turn import (
    Message,
    Prefill,
    Reply,
    Request,
    SentPrompt,
    Timing,
    Usage,
)

# A real pause: with sleep(0), the threads that read keys and draw would never get the GIL.
_LONGEST_BURST_S, _PAUSE_S = 0.006, 0.001


def _add(first: int | None, second: int | None) -> int | None:
    return None if first is None or second is None else first + second


class Generation:
    """One reply in the making. Its attributes can be read at any moment; `run` never fails.

    `last` is the reply before the question, whose prompt window this one keeps.
    """

    def __init__(
        self,
        backend: Backend,
        request: Request,
        preset: Preset,
        earlier: Earlier | None = None,
        last: Reply | None = None,
    ) -> None:
        prefill = preset.prefill
        self.request = replace(request, prefill=prefill, budget=preset.budget)
        self._reasoning, self._answer = GrowingText(prefill.reasoning), GrowingText(prefill.answer)
        self.closed = prefill.closed
        self.usage = Usage()
        self.progress: events.Progress | None = None
        self.prompt: SentPrompt | None = None
        self.done = False
        self.shared = False  # Another generation used the device at the same time.
        self.interactive = False  # Keys are to be answered while it runs.
        self.on_change: Callable[[], None] = lambda: None
        self._backend, self._preset, self._earlier, self._last = backend, preset, earlier, last
        self._reply = Reply(prefill=prefill, preset=preset.name or None, settings=request.settings)
        self.capabilities: Capabilities | None = None
        self._stop = asyncio.Event()
        self._cancelled = self._hurried = False
        self._earlier_usage: Usage | None = None  # Of the stretch before a wrap-up.
        self._used: int | None = None
        self._loops = LoopWatch()
        self._began = self._first_token = self._last_token = self._ended = 0.0
        self._speed: float | None = None

    @property
    def reasoning(self) -> str:
        return str(self._reasoning)

    @property
    def answer(self) -> str:
        return str(self._answer)

    def stop(self) -> None:
        self._cancelled = True
        self._stop.set()

    def answer_now(self) -> None:
        """End the reasoning with the wrap-up line, and let the model answer."""
        if self.capabilities and self.capabilities.no_prefill:
            raise ThinkchatError(self.capabilities.no_prefill)
        if not (self.closed or self._reply.wrap_up):
            self._hurried = True
            self._stop.set()

    def notify(self, notice: str) -> None:
        if notice not in self._reply.notices:
            self._reply = replace(self._reply, notices=(*self._reply.notices, notice))

    @property
    def reply(self) -> Reply:
        return replace(
            self._reply,
            closed=self.closed,
            usage=self.usage,
            context_used=self._used,
            timing=self._timing(),
        )

    @property
    def message(self) -> Message:
        return Message("assistant", self.answer, self.reasoning, self.reply)

    def _timing(self) -> Timing:
        if not self._began:
            return Timing()
        speed, seconds = self._speed, self._last_token - self._first_token
        if speed is None and seconds > 0 and (self.usage.generated or 0) > 1:
            speed = ((self.usage.generated or 0) - 1) / seconds
        first = self._first_token - self._began if self._first_token else None
        wall = (self._ended or time.perf_counter()) - self._began
        return Timing(first, wall, speed, self.shared)

    async def run(self) -> None:
        try:
            await self._run()
        except ThinkchatError as error:
            self._reply = replace(self._reply, finish="error", error=well_formed(str(error)))
        except asyncio.CancelledError:
            self._reply = replace(self._reply, finish="cancelled")
            raise
        finally:
            self._ended = self._ended or time.perf_counter()
            self.done = True
            self.on_change()

    async def _run(self) -> None:
        if not (capabilities := await self._open()):
            self._reply = replace(self._reply, finish="cancelled")
            return
        self._began = time.perf_counter()
        self._reply = replace(self._reply, model=capabilities.model, route=capabilities.route)
        if capabilities.no_prefill and (self.request.prefill or self.request.budget is not None):
            self._reply = replace(self._reply, applied=False)
            raise ThinkchatError(capabilities.no_prefill)
        request = await self._fit(capabilities.context)
        reasons = capabilities.builder is None or capabilities.builder.dialect.reasons
        self.closed |= not reasons
        self._hurried |= request.budget == 0

        finished = None if self._hurried and not self.closed else await self._stretch(request)
        if not self._cancelled and (self._hurried or (finished and finished.reason == "budget")):
            finished = await self._wrap_up(request, finished)
        self._ended = time.perf_counter()
        reason = finished.reason if finished else "cancelled"
        self._reply = replace(self._reply, finish="cancelled" if reason == "budget" else reason)
        if self._reply.applied is False:
            self.notify("The prefill did not take effect: the model did not go on from it.")
        if self._earlier and self.prompt:
            dialect = capabilities.builder.dialect if capabilities.builder else None
            with contextlib.suppress(ThinkchatError):  # The reply is whole without this.
                miss = await explain_miss(
                    self._backend, dialect, self._earlier, self.reply, self.prompt
                )
                self._reply = replace(self._reply, miss=miss)

    async def _open(self) -> Capabilities | None:
        """None if the user stops while the model is loading."""
        opening = asyncio.ensure_future(self._backend.open())
        try:
            while not (opening.done() or self._cancelled):
                await asyncio.wait([opening], timeout=0.1)
        finally:
            stopped = opening.cancel()
        self.capabilities = None if stopped else opening.result()
        return self.capabilities

    async def _fit(self, context: int | None) -> Request:
        last = self._last
        dropped = before = last.dropped if last and last.context == context else 0
        if context:
            dropped = await messages_to_drop(self._backend, context, self.request, before)
        if dropped > before:
            self.notify(
                f"The conversation outgrew the context: its oldest {dropped} messages are no "
                "longer given to the model. They stay in the store."
            )
        self._reply = replace(self._reply, context=context, dropped=dropped)
        return without_oldest(self.request, dropped)

    async def _wrap_up(
        self, request: Request, thought: events.Finished | None
    ) -> events.Finished | None:
        """A second stretch, whose prefill is all that was written, closed."""
        if thought and thought.reason in ("stop", "length") and self.closed:
            return thought
        sampling = request.settings.sampling
        if sampling.max_tokens is not None:
            left = sampling.max_tokens - (self.usage.generated or 0)
            if left < 1:
                return events.Finished("length")
            sampling = replace(sampling, max_tokens=left)
        if not self.closed:
            start = len(self.reasoning)
            self._reasoning.add(("\n\n" if self.reasoning.strip() else "") + self._preset.wrap_up)
            self._reply = replace(self._reply, wrap_up=(start, len(self.reasoning)))
        self.closed, self._stop = True, asyncio.Event()
        self._earlier_usage = self.usage if self.usage.generated else None
        return await self._stretch(
            replace(
                request,
                prefill=Prefill(self.reasoning, True, self.answer),
                settings=replace(request.settings, sampling=sampling),
                resumes=self._reply.transcript or request.resumes,
                budget=None,
            )
        )

    async def _stretch(self, request: Request) -> events.Finished | None:
        finished, paused = None, time.perf_counter()
        async with contextlib.aclosing(self._backend.generate(request, self._stop)) as stream:
            async for event in stream:
                if isinstance(event, events.Finished):
                    finished = event
                elif isinstance(event, events.Prompted):
                    if not self._earlier_usage:
                        self.prompt = event.prompt
                        mark = fingerprint(event.prompt.text)
                        self._reply = replace(self._reply, route=event.route, fingerprint=mark)
                else:
                    self._apply(event)
                self.on_change()
                # Events that have piled up come without a pause, in which no key would be seen.
                if self.interactive and time.perf_counter() - paused > _LONGEST_BURST_S:
                    await asyncio.sleep(_PAUSE_S)
                    paused = time.perf_counter()
        if finished:
            self._conclude(finished, bool(request.prefill))
        return finished

    def _apply(self, event: events.Event) -> None:
        match event:
            case events.Answer(text):
                self._answer.add(well_formed(text))
                self.closed = True
                self._tick()
            case events.Counted(usage):
                self._count(usage)
            case events.Reasoning(text):
                self._reasoning.add(well_formed(text))
                self.closed = False
                self._tick()
                if self._loops.sees_loop(text):
                    self._reply = replace(self._reply, looping=True)
            case events.Closed():
                self.closed = True
            case events.Rethought():
                own = self.request.prefill.answer
                self._reasoning.add(self.answer[len(own) :])
                self._answer = GrowingText(own)
            case events.Progress():
                self.progress = event
            case events.Notice(text):
                self.notify(text)

    def _tick(self) -> None:
        self._last_token = time.perf_counter()
        self._first_token = self._first_token or self._last_token

    def _count(self, usage: Usage) -> None:
        if usage.generated and not self._first_token:
            self._tick()
        self._used = _add(usage.prompt, usage.generated)
        if first := self._earlier_usage:
            usage = replace(
                first,
                generated=_add(first.generated, usage.generated),
                reasoning=_add(first.reasoning, usage.reasoning),
                estimated=tuple(sorted({*first.estimated, *usage.estimated})),
            )
        self.usage, budget = usage, self.request.budget
        if budget is not None and not self.closed and (usage.reasoning or 0) >= budget:
            self.answer_now()

    def _conclude(self, finished: events.Finished, prefilled: bool) -> None:
        self._speed = finished.tokens_per_s if not self._earlier_usage else None
        applied = (
            finished.applied
            if prefilled and self._reply.applied is not False
            else self._reply.applied
        )
        self._reply = replace(self._reply, applied=applied, transcript=finished.transcript)
        if self.prompt and self.prompt.exact and finished.transcript:
            written = _beyond(self.prompt.text, finished.transcript.text)
            self.prompt = replace(self.prompt, generated=written)


def _beyond(prompt: str, turn: str) -> str:
    """A turn starts inside its prompt, with the prefill: this is the rest of it."""
    for start in range(max(0, len(prompt) - len(turn)), len(prompt)):
        if prompt[start] == turn[0] and turn.startswith(prompt[start:]):
            return turn[len(prompt) - start :]
    return turn
