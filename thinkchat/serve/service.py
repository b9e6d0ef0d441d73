"""Answering a request, whichever API it came by: its generation, its figures and the log.

Large requests are parsed, rendered and tokenised beside the others. What a dying engine says, and
the text of a miss against what may be another client's prompt, go only to the log.
"""

import asyncio
import itertools
import json
import math
import os
import stat
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import msgspec

from thinkchat.backends.pool import Pool
from thinkchat.backends.protocol import Capabilities
from thinkchat.core import figures
from thinkchat.core.openai import Json
from thinkchat.core.reply import Miss, Reply
from thinkchat.core.request import PRIVATE_BLOCK, Request
from thinkchat.generate.events import Ended
from thinkchat.generate.generation import Generation
from thinkchat.serve.clients import Client
from thinkchat.serve.parsing import ApiError, Body, Defaults, Hints, ParsedRequest, api_error
from thinkchat.serve.transcripts import Recalled, TranscriptCache
from thinkchat.support import records
from thinkchat.support.errors import Overflow, ThinkchatError
from thinkchat.support.files import explaining
from thinkchat.support.text import counted, estimate_tokens, one_line, visible

# Only these are recorded, since some clients put keys into the body too.
_RECORDED = set(Body.__struct_fields__)
_MANY_CHARACTERS_A_TOKEN = 8  # A prompt with more seldom fits, so hardly any is counted twice.
PROGRESS_EVERY_S = 5.0


class Completion:
    """One reply. `label` names it in the log. Its client proves with `signature` that it got it."""

    def __init__(self, asked: ParsedRequest, recalled: Recalled, model: str, label: str) -> None:
        self.asked, self.recalled = asked, recalled
        self.label, self.signature = label, recalled.name
        self.model = f"{model}@{asked.preset.name}" if asked.preset.name else model
        facts = Reply.under(asked.preset).replace(notices=asked.notices)
        self.generation = Generation(recalled.request, facts, earlier=recalled.earlier)
        self.so_far = self.generation.so_far
        self.failure: ApiError | None = None

    def fail(self, failure: ApiError) -> None:
        self.failure = failure
        self.generation.stop()

    @property
    def finish_reason(self) -> str:
        finish = self.so_far.reply.finish
        return "tool_calls" if finish == "stop" and self.so_far.calls else finish

    def _counts(self) -> tuple[dict[str, int], list[str]]:
        """Clients need integers, so what a server does not count is estimated, and named."""
        usage, sent, message = self.so_far.reply.usage, self.so_far.prompt, self.so_far.message
        prompt, tools = sent.text if sent else "", self.asked.request.tools
        if usage.prompt is None and tools and not (sent and sent.exact):
            prompt += json.dumps(tools.offered, ensure_ascii=False)
        calls = "".join(call.name + call.arguments for call in message.calls)
        counts = {
            "prompt": max(estimate_tokens(prompt), usage.cached or 0),
            "cached": 0,
            "generated": estimate_tokens(message.reasoning + message.content + calls),
            "reasoning": estimate_tokens(message.reasoning),
        }
        known = {name: count for name in counts if (count := getattr(usage, name)) is not None}
        if usage.cached and (told := self._cached_to_tell(usage.cached)) != usage.cached:
            counts["cached"] = told
            del known["cached"]
        return counts | known, sorted({*usage.estimated, *(counts.keys() - known.keys())})

    def _cached_to_tell(self, cached: int) -> int:
        """A server counts to the token how far a guess at another client's prompt was right."""
        repeated = cached + 1 >= (self.so_far.usage.prompt or math.inf) and not self.asked.own
        if repeated or not self.asked.request.settings.source.remote:
            return cached
        earlier = self.recalled.earlier if self.recalled.continuing else None
        own = (earlier.reply.context_used or 0) if earlier else 0
        return max(min(own, cached), cached - cached % PRIVATE_BLOCK)

    def figures(self) -> tuple[dict[str, int], Json]:
        """The token counts, and what every API gives under the key `thinkchat`."""
        reply = self.so_far.reply
        counts, estimated = self._counts()
        own = {
            "reasoning_end": reply.reasoning_end,
            "prefill_applied": reply.applied,
            "estimated": estimated,
            "timing": reply.timing,
            "miss": reply.miss,
            "probes": figures.probes_json(reply),
            "probed_tokens": reply.usage.probed,
            "notices": reply.notices,
        }
        return counts, records.dump(own)


def log(text: str) -> None:
    with suppress(OSError):  # A closed pipe or a full disk is no reason to fail a request.
        print(time.strftime("%H:%M:%S"), visible(one_line(text, 1000)), file=sys.stderr, flush=True)


def describe(completion: Completion, outcome: str) -> str:
    reply = completion.so_far.reply
    usage, count = reply.usage, figures.count
    preset = completion.asked.preset
    both = preset.budget is not None and (preset.name or preset.prefill)
    parts = [
        completion.label,
        f"{preset.label}, budget {preset.budget}" if both else preset.label,
        f"prompt {count(usage, 'prompt')}, cached {count(usage, 'cached')} "
        f"({figures.percent(usage.reuse)})",
        f"wrote {count(usage, 'generated')}, reasoning {count(usage, 'reasoning')}"
        + figures.probe_cost(usage),
        figures.seconds(reply.timing.wall_s),
        outcome,
    ]
    parts += [figures.miss_summary(reply.miss)] if reply.miss else []
    return " · ".join([*parts, *reply.notices, *completion.recalled.repairs])


async def _log_progress(completion: Completion) -> None:
    while True:
        await asyncio.sleep(PROGRESS_EVERY_S)
        if progress := completion.so_far.progress:
            log(f"{completion.label} · read {progress.done:,} of {progress.total:,} new tokens")


class Recording:
    """Appends to a file that only its owner can read, in the form that `drift` takes."""

    def __init__(self, path: Path) -> None:
        self._path, self._lock = path, threading.Lock()
        with explaining(f"write {path}"):
            self._append(b"")

    def add(self, data: Json) -> None:
        kept = {key: value for key, value in data.items() if key in _RECORDED}
        try:
            self._append(json.dumps(kept, ensure_ascii=False).encode() + b"\n")
        except OSError as error:
            log(f"The request was not recorded in {self._path}: {error.strerror}.")

    def _append(self, line: bytes) -> None:
        handle = os.open(self._path, os.O_RDWR | os.O_APPEND | os.O_CREAT, 0o600)
        with self._lock, os.fdopen(handle, "ab") as file:
            status = os.fstat(handle)
            if stat.S_ISREG(status.st_mode) and status.st_mode & 0o077:
                os.fchmod(handle, 0o600)
            size = status.st_size
            cut_off = size and os.pread(handle, 1, size - 1) != b"\n"
            file.write(b"\n" + line if cut_off else line)


class Service:
    """The `watchers` are given the label and the generation of each reply that starts."""

    def __init__(
        self,
        pool: Pool,
        defaults: Defaults,
        recording: Recording | None = None,
        transcripts: TranscriptCache | None = None,
    ) -> None:
        self.pool, self.defaults = pool, defaults
        self.watchers: list[Callable[[str, Generation], None]] = []
        self._source = defaults.settings.source
        self._recording = recording
        self._transcripts = transcripts or TranscriptCache()
        self._numbers = itertools.count(1)
        self.closing = False

    async def capabilities(self) -> Capabilities:
        """Also restarts an engine that has died, or finds a server that has come back."""
        try:
            return await self.pool.open(self._source)
        except ThinkchatError as error:
            raise api_error(error, self._source.remote) from None

    async def accept(self, body: Body, data: Json, client: Client, hints: Hints) -> Completion:
        capabilities = await self.capabilities()
        asked, recalled = await asyncio.to_thread(
            self._read, body, data, client, hints, capabilities
        )
        if self._recording:
            await asyncio.to_thread(self._recording.add, data)
        label = f"#{next(self._numbers)} {client.name}"
        return Completion(asked, recalled, capabilities.model, label)

    async def count_tokens(
        self, body: Body, data: Json, client: Client, hints: Hints
    ) -> tuple[int, bool]:
        """The size of the request's prompt, and whether it could be counted."""
        capabilities = await self.capabilities()
        _, recalled = await asyncio.to_thread(self._read, body, data, client, hints, capabilities)
        pieces, text = await asyncio.to_thread(_size, recalled.request)
        tokens = None
        try:
            await self._refuse_crowded(pieces, text, capabilities)
            tokens = await self.pool.backend(self._source).measure(recalled.request)
        except Overflow:
            pass
        except ThinkchatError as error:
            raise api_error(error, self._source.remote) from None
        return (estimate_tokens(text), False) if tokens is None else (tokens, True)

    def _read(
        self, body: Body, data: Json, client: Client, hints: Hints, capabilities: Capabilities
    ) -> tuple[ParsedRequest, Recalled]:
        asked = self.defaults.read(body, data, hints, capabilities)
        recalled = self._transcripts.recall(asked, client.scope)
        if self._source.remote:
            recalled = replace(recalled, request=client.marked(recalled.request))
        return asked, recalled

    async def write(self, completion: Completion) -> ApiError | None:
        """Cancelling this gives the permit back."""
        generation, so_far, recalled = completion.generation, completion.so_far, completion.recalled
        for watcher in self.watchers:
            watcher(completion.label, generation)
        size = counted(len(recalled.request.messages), "message")
        log(f"{completion.label} · started, with {size}")
        logging_progress, context = asyncio.create_task(_log_progress(completion)), None
        try:
            capabilities = await self.capabilities()
            context = capabilities.context
            await self._refuse_oversize(recalled.request, capabilities)
            await generation.write(self.pool)
            if cause := generation.error or completion.failure:
                raise cause
        except ThinkchatError as error:
            if not so_far.done:  # Refused before it began, of which the watchers must hear too.
                generation.report(Ended("error", error))
            failure = api_error(error, self._source.remote, context)
            log(describe(completion, f"error {failure.status}: {error}"))
            return failure
        except asyncio.CancelledError:
            if not so_far.done:
                generation.report(Ended("cancelled"))
            log(describe(completion, "shut down" if self.closing else "the client hung up"))
            raise
        finally:
            logging_progress.cancel()
        self._transcripts.keep(recalled, so_far)
        log(describe(completion, completion.finish_reason))
        if (miss := so_far.reply.miss) and not recalled.continuing:
            # The earlier prompt may be another client's. Even where the two part tells of it.
            so_far.note(miss=Miss(miss.cause, miss.explanation, 0, "", "", ""))
        return None

    async def _refuse_oversize(self, request: Request, capabilities: Capabilities) -> None:
        """Before it takes a permit, for which others would wait while it is tokenised."""
        if not (context := capabilities.context):
            return
        pieces, text = await asyncio.to_thread(_size, request)
        await self._refuse_crowded(pieces, text, capabilities)
        if len(text) > _MANY_CHARACTERS_A_TOKEN * context:
            tokens = await self.pool.backend(self._source).measure(request)
            if tokens and tokens > context:
                raise Overflow(f"The prompt has {tokens:,} tokens, for a context of {context:,}.")

    async def _refuse_crowded(self, pieces: int, text: str, capabilities: Capabilities) -> None:
        """Each piece and each marker takes a token at least, and is slow to render or tokenise."""
        if not (context := capabilities.context):
            return
        if pieces > context:
            raise Overflow(f"It has {pieces:,} messages and calls, for {context:,} tokens.")
        builder = capabilities.builder
        if not (builder and len(text) > _MANY_CHARACTERS_A_TOKEN * context):
            return
        if await asyncio.to_thread(builder.markers.exceed, text, context):
            raise Overflow(f"It quotes more markers than the context's {context:,} tokens.")


def _size(request: Request) -> tuple[int, str]:
    """How many messages and calls it has, and roughly its text."""
    pieces = sum(max(1, len(message.calls)) for message in request.messages)
    parts = [message.parts for message in request.without_images().messages]
    texts = parts, request.settings.system, request.tools, request.prefill
    return pieces, msgspec.json.encode(texts).decode()
