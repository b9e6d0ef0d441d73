"""Answering requests: each is one `run`, on a slot of the pool."""

import asyncio
from collections.abc import Callable
from contextlib import aclosing, suppress

import msgspec

from thinkchat.backends import events
from thinkchat.backends.pool import Permit, Pool
from thinkchat.backends.protocol import Capabilities
from thinkchat.core.openai import Json
from thinkchat.core.reply import Miss
from thinkchat.core.request import Request
from thinkchat.generate.events import Ended, Event
from thinkchat.generate.misses import explain_miss
from thinkchat.generate.policies import policies_for
from thinkchat.generate.run import run
from thinkchat.serve.completion import Completion
from thinkchat.serve.errors import ApiError, api_error
from thinkchat.serve.log import Recording, describe, log
from thinkchat.serve.parsing import Body, Defaults
from thinkchat.serve.transcripts import Recalled, TranscriptCache
from thinkchat.support.errors import Overflow, ThinkchatError

_MANY_CHARACTERS_A_TOKEN = 8  # A prompt with more seldom fits, so hardly any is counted twice.


class Service:
    def __init__(self, pool: Pool, offer: Defaults, recording: Recording | None = None) -> None:
        self.pool, self.offer = pool, offer
        self._source = offer.settings.source
        self._recording = recording
        self._memory = TranscriptCache()
        self.closing = False

    async def capabilities(self) -> Capabilities:
        """Also restarts an engine that has died, or finds a server that has come back."""
        try:
            return await self.pool.open(self._source)
        except ThinkchatError as error:
            raise api_error(error, self._source.remote) from None

    async def accept(self, body: Body, data: Json) -> Completion:
        capabilities = await self.capabilities()
        asked = await asyncio.to_thread(self.offer.read, body, data, capabilities)
        if self._recording:
            await asyncio.to_thread(self._recording.add, data)
        return Completion(asked, capabilities.model)

    async def write(
        self, completion: Completion, listener: Callable[[Event], None]
    ) -> ApiError | None:
        """Cancelling this frees the slot. The listener must add each event to the completion."""
        so_far = completion.so_far
        try:
            recalled = await asyncio.to_thread(self._memory.recall, completion.asked)
            await self._refuse_oversize(recalled.request)
            async with self.pool.slot(self._source, lambda: listener(events.Waiting())) as slot:
                await self._follow_run(slot, recalled, completion, listener)
        except ThinkchatError as error:
            failure = api_error(error, self._source.remote)
            log(describe(completion, f"error {failure.status}: {error}"))
            return failure
        except asyncio.CancelledError:
            log(describe(completion, "shut down" if self.closing else "the client hung up"))
            raise
        self._memory.keep(recalled, so_far)
        log(describe(completion, completion.finish_reason))
        if (miss := so_far.reply.miss) and not recalled.continuing:
            # The earlier prompt may be another client's. Even where the two part tells of it.
            so_far.note(miss=Miss(miss.cause, miss.explanation, 0, "", "", ""))
        return None

    async def _refuse_oversize(self, request: Request) -> None:
        """Before it takes a slot, for which others would wait while it is tokenised."""
        if not (context := (await self.capabilities()).context):
            return
        pieces, characters = await asyncio.to_thread(_size, request)
        if pieces > context:  # Each takes a token at least.
            raise Overflow(f"It has {pieces:,} messages and calls, for {context:,} tokens.")
        if characters > _MANY_CHARACTERS_A_TOKEN * context:
            tokens = await self.pool.backend(self._source).measure(request)
            if tokens and tokens > context:
                raise Overflow(f"The prompt has {tokens:,} tokens, for a context of {context:,}.")

    async def _follow_run(
        self,
        slot: Permit,
        recalled: Recalled,
        completion: Completion,
        listener: Callable[[Event], None],
    ) -> None:
        so_far = completion.so_far
        policies = policies_for(so_far.reply.preset, recalled.request)
        async with aclosing(run(slot.backend, recalled.request, policies)) as stream:
            async for event in stream:
                so_far.shared = slot.shared
                listener(event)
                if isinstance(event, Ended) and event.error:
                    raise event.error
        if recalled.earlier and so_far.prompt:
            with suppress(ThinkchatError):  # The reply is whole without this.
                facts = slot.capabilities.dialect, recalled.earlier, so_far.reply, so_far.prompt
                so_far.note(miss=await explain_miss(slot.backend, *facts))


def _size(request: Request) -> tuple[int, int]:
    """How many messages and calls it has, and roughly its characters."""
    pieces = sum(max(1, len(message.calls)) for message in request.messages)
    parts = [message.parts for message in request.messages]
    texts = parts, request.settings.system, request.tools, request.prefill
    return pieces, len(msgspec.json.encode(texts))
