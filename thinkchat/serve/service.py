"""Answering requests: each is one generation."""

import asyncio

import msgspec

from thinkchat.backends.pool import Pool
from thinkchat.backends.protocol import Capabilities
from thinkchat.core.openai import Json
from thinkchat.core.reply import Miss
from thinkchat.core.request import Request
from thinkchat.serve.completion import Completion
from thinkchat.serve.errors import ApiError, api_error
from thinkchat.serve.log import Recording, describe, log
from thinkchat.serve.parsing import Body, Defaults
from thinkchat.serve.transcripts import TranscriptCache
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
        recalled = await asyncio.to_thread(self._memory.recall, asked)
        return Completion(asked, recalled, capabilities.model)

    async def write(self, completion: Completion) -> ApiError | None:
        """Cancelling this gives the permit back."""
        generation, so_far, recalled = completion.generation, completion.so_far, completion.recalled
        try:
            await self._refuse_oversize(recalled.request)
            await generation.write(self.pool)
            if generation.error:
                raise generation.error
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
        """Before it takes a permit, for which others would wait while it is tokenised."""
        if not (context := (await self.capabilities()).context):
            return
        pieces, characters = await asyncio.to_thread(_size, request)
        if pieces > context:  # Each takes a token at least.
            raise Overflow(f"It has {pieces:,} messages and calls, for {context:,} tokens.")
        if characters > _MANY_CHARACTERS_A_TOKEN * context:
            tokens = await self.pool.backend(self._source).measure(request)
            if tokens and tokens > context:
                raise Overflow(f"The prompt has {tokens:,} tokens, for a context of {context:,}.")


def _size(request: Request) -> tuple[int, int]:
    """How many messages and calls it has, and roughly its characters."""
    pieces = sum(max(1, len(message.calls)) for message in request.messages)
    parts = [message.parts for message in request.messages]
    texts = parts, request.settings.system, request.tools, request.prefill
    return pieces, len(msgspec.json.encode(texts))
