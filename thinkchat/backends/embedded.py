"""The backend that runs a GGUF with llama.cpp, in a process that commands share."""

import asyncio
import re
from collections.abc import AsyncGenerator, Callable, Iterator
from dataclasses import replace
from pathlib import Path

from thinkchat.backends import events
from thinkchat.backends.protocol import CONTEXT_FULL, Capabilities
from thinkchat.backends.reading import Reading
from thinkchat.core.config import Config
from thinkchat.core.messages import Pin, Transcript
from thinkchat.core.reply import SentPrompt, Usage
from thinkchat.core.request import Request, Tools
from thinkchat.core.settings import Sampling, Source, overlay
from thinkchat.engine import packets
from thinkchat.engine.client import Call, EngineProcess
from thinkchat.engine.install.installer import engine_ready
from thinkchat.engine.loading import Loader
from thinkchat.models import catalogue
from thinkchat.models.header import Header, read_header
from thinkchat.prompt.builder import Prompt, PromptBuilder
from thinkchat.prompt.calls.grammar import breaks_schema, call_grammar
from thinkchat.prompt.template import Template
from thinkchat.support.errors import ThinkchatError
from thinkchat.support.files import MB

ROUTE = "embedded"
# llama.cpp's own, for whatever neither the user nor the model's file sets.
_FALLBACK_SAMPLING = Sampling(temperature=0.8, top_p=0.95, top_k=40, min_p=0.05)


def model_path(source: Source) -> Path:
    path = catalogue.resolve(source.model) if source.model else catalogue.default_installed()
    if not path:
        raise ThinkchatError(
            "No model yet. Fetch one with `thinkchat models pull REPO`, or name a GGUF file with "
            "--model or a server with --url."
        )
    return path


def model_template(source: Source, path: Path, header: Header) -> Template:
    if source.template:
        template = Template.from_file(source.template)
    elif header.chat_template:
        template = Template(header.chat_template, f"The chat template of {path.name}")
    else:
        raise ThinkchatError(f"{path.name} holds no chat template. Give one with --template.")
    template = replace(template, bos=header.bos_token, eos=header.eos_token, pad=header.pad_token)
    return template.configured(source)


class EmbeddedBackend:
    def __init__(self, source: Source, config: Config) -> None:
        self._source, self._on_disk = source, bool(config.snapshot_mb)
        self._kept_bytes = config.kept_cache_mb * MB
        self._loader = Loader(source, config)
        self._opening = asyncio.Lock()
        self._defaults = _FALLBACK_SAMPLING
        self._special_tokens: tuple[str, ...] = ()
        self._capabilities: Capabilities | None = None

    @property
    def process(self) -> EngineProcess | None:
        return self._loader.process

    async def open(self) -> Capabilities:
        async with self._opening:
            if not (self._capabilities and self.process and self.process.alive):
                self._capabilities = None
                self._capabilities = await self._start()
            return self._capabilities

    async def _start(self) -> Capabilities:
        source = self._source
        path = model_path(source)
        header = await asyncio.to_thread(read_header, path)
        if header.needs_ollama:
            raise ThinkchatError(
                f"{catalogue.shown_name(path, header.name)} needs Ollama: its file has a layout "
                "that llama.cpp cannot load. Use it through Ollama's server, with "
                "--url http://localhost:11434."
            )
        template = model_template(source, path, header)
        await asyncio.to_thread(PromptBuilder, template)  # Refuse a bad one before the slow load.
        self._defaults = overlay(_FALLBACK_SAMPLING, header.sampling)
        install_notices = await engine_ready()
        loaded = await self._loader.load(path, header)
        self._special_tokens = loaded.special_tokens
        return Capabilities(
            model=await asyncio.to_thread(catalogue.shown_name, path, header.name),
            place=loaded.load.place,
            route=ROUTE,
            context=loaded.load.placement.context,
            builder=await asyncio.to_thread(PromptBuilder, template, loaded.special_tokens),
            no_images="The embedded engine cannot see images. A vision model's server can.",
            lanes=loaded.lanes,
            lane_bytes=loaded.lane_bytes,
            takes_all_cores=loaded.takes_all_cores,
            memory=loaded.load.memory,
            enforces_schemas=True,
            waits=True,
            warms=True,
            warms_draft=True,
            notices=(*install_notices, *loaded.load.notices),
        )

    async def _build(self, request: Request) -> tuple[EngineProcess, Prompt, PromptBuilder]:
        builder = (await self.open()).builder
        assert builder and self.process
        return self.process, await asyncio.to_thread(builder.build, request), builder

    async def generate(
        self, request: Request, stop: asyncio.Event
    ) -> AsyncGenerator[events.Event, None]:
        process, prompt, builder = await self._build(request)
        dialect = builder.dialect
        for notice in prompt.notices:
            yield events.Notice(notice)
        # As one token, the end of a turn cannot be confused with text that only quotes it.
        stop_token = dialect.stop if dialect.stop in self._special_tokens else ""
        calls = builder.call_reader(request)
        reading = Reading(dialect, prompt.start, "" if stop_token else dialect.stop, calls)
        grammar = None
        if calls and request.tools and request.may_call:
            forced = calls.forced if prompt.start.closed or not dialect.reasons else ""
            grammar = await asyncio.to_thread(
                call_grammar, calls.form, dialect, request.tools, forced
            )
        sent = packets.GenerateRequest(
            prompt,
            overlay(self._defaults, request.settings.sampling),
            request.conversation,
            stop=stop_token,
            closing=dialect.close if reading.thinking else "",
            hold_after=request.reasoning_limit,
            schema=request.schema,
            calls=grammar,
            logprobs=request.settings.logprobs,
            probed=request.probed and reading.thinking,
            is_probe=request.is_probe,
            logit_bias=tuple(request.logit_bias.items()),
            scope=request.scope,
            background=request.background,
            on_disk=self._on_disk,
            kept_bytes=self._kept_bytes,
            drafts=self._source.draft != "off",
            fleeting=request.fleeting,
        )
        with process.call(sent) as call:
            reports = _Reports(call, stop, prompt, reading, request)
            watcher = asyncio.create_task(_cancel_on(stop, call))
            try:
                while not reports.finished:
                    for event in reports.take(await call.next()):
                        yield await _checked(event, request.tools)
            finally:
                watcher.cancel()

    async def warm(self, request: Request, report: Callable[[events.Progress], None]) -> None:
        process, prompt, _ = await self._build(request)
        draft = prompt.text[prompt.history_end : prompt.user_spans[-1]] if prompt.user_spans else ""
        # The word that is being typed may still change its tokens.
        last_word = len(re.split(r"\s", draft[-40:])[-1]) if draft[-40:].isascii() else 0
        until = prompt.history_end + len(draft) - last_word
        sent = packets.GenerateRequest(prompt, Sampling(), request.conversation, until)
        with process.call(sent.replace(on_disk=self._on_disk)) as call:
            while not isinstance(packet := await call.next(), packets.Done):
                if isinstance(packet, packets.Processed):
                    report(events.Progress(packet.done, packet.total))

    async def measure(self, request: Request) -> int | None:
        process, prompt, _ = await self._build(request)
        with process.call(packets.Measure(prompt)) as call:
            return (await call.expect(packets.Size)).tokens

    async def count_tokens(self, text: str) -> int | None:
        return (await self._tokenize(text)).tokens

    async def token_to_bias(self, text: str) -> int | None:
        size = await self._tokenize(text)
        return size.first if size.tokens == 1 else None

    async def _tokenize(self, text: str) -> packets.Size:
        await self.open()
        assert self.process
        with self.process.call(packets.Count(text)) as call:
            return await call.expect(packets.Size)

    async def models(self) -> list[str]:
        return [model.name for model in catalogue.installed()]

    async def forget(self, conversation: str) -> None:
        if self.process:
            with self.process.call(packets.Forget(conversation)):
                pass

    async def close(self) -> None:
        process, loaded = self.process, self._capabilities
        self._loader.process = self._capabilities = None
        if process and loaded:
            await process.close()
        elif process:
            process.abandon()


async def _checked(event: events.Event, tools: Tools | None) -> events.Event:
    """No grammar has bound a call that stood in the thought, or that lacked its opener."""
    if not (isinstance(event, events.Called) and tools):
        return event
    if not await asyncio.to_thread(breaks_schema, call := event.call, tools):
        return event
    return events.Miscalled(f"{call.name}({call.arguments})", "it does not match its strict schema")


async def _cancel_on(stop: asyncio.Event, call: Call) -> None:
    await stop.wait()
    call.send(packets.Cancel())


class _Reports:
    """Turns the engine's reports on one request into events."""

    def __init__(
        self, call: Call, stop: asyncio.Event, prompt: Prompt, reading: Reading, request: Request
    ) -> None:
        self.finished = False
        self._call, self._stop, self._prompt, self._reading = call, stop, prompt, reading
        self._prefilled, self._probed = bool(request.prefill), request.probed
        self._usage = Usage()
        self._sent: SentPrompt | None = None
        self._ids: list[int] = []
        self._written_from = len(prompt.text)
        self._generated = self._reasoning = 0
        self._has_thought = bool(prompt.start.reasoning)
        self._turn_over = False  # Whatever the engine writes ahead of hearing that is dropped.

    def take(self, report: packets.Report) -> Iterator[events.Event]:
        match report:
            case packets.Generated() if not self._turn_over:
                yield from self._token(report)
            case packets.Started():
                yield from self._began(report)
            case packets.Processed(done, total):
                yield events.Progress(done, total)
            case packets.Queued():
                yield events.Waiting()
            case packets.Paused() if not self._stop.is_set():
                # The policies have seen every token. Some, such as markers, were no reasoning.
                self._call.send(packets.Resume(one_token=self._reading.thinking))
            case packets.Done():
                yield from self._done(report)

    def _began(self, began: packets.Started) -> Iterator[events.Event]:
        prompt, self._written_from = self._prompt, began.written_from
        self._sent = SentPrompt(prompt.text, prompt.prefill_start, began.cached_end)
        yield events.Prompted(self._sent, ROUTE)
        self._usage = Usage(began.prompt, began.cached, began.prefill, warmed=began.warmed)
        yield self._counted()
        yield events.Progress(0, began.prompt - began.cached)

    def _token(self, token: packets.Generated) -> Iterator[events.Event]:
        reading = self._reading
        self._generated += not token.retyped
        if token.probabilities:
            yield events.Sampled((token.probabilities,))
        if token.ends_turn and not (token.text and reading.thinking):
            self._turn_over = True
        else:
            self._ids.append(token.id)
            written = reading.feed(token.text)
            if self._probed and reading.thinking and "\n" in token.text:
                yield events.Transcribed(self._transcript())
            yield from written
            self._has_thought |= any(isinstance(new, events.ReasoningDelta) for new in written)
            if reading.thinking:
                self._reasoning += not token.retyped
            elif not self._has_thought:
                self._reasoning = 0
            self._turn_over = reading.stopped
        if self._turn_over:
            self._call.send(packets.Cancel())
        if token.text:  # No policy is to end the reasoning inside a character.
            yield self._counted()

    def _counted(self) -> events.Counted:
        counts = {"generated": self._generated, "reasoning": self._reasoning}
        return events.Counted(self._usage.replace(**counts))

    def _done(self, done: packets.Done) -> Iterator[events.Event]:
        reading, self.finished = self._reading, True
        reason = "stop" if self._turn_over else done.reason
        yield from reading.feed(done.rest) + reading.finish(complete=reason == "stop")
        self._usage = self._usage.replace(drafted=done.drafted, accepted=done.accepted)
        yield self._counted()
        if self._sent:
            yield events.Prompted(self._sent.replace(generated=reading.written), ROUTE)
        if reason == "context":
            reason = "length"
            yield events.Notice(CONTEXT_FULL)
        applied = not reading.rethought if self._prefilled else None
        pace = done.tokens_per_s, done.saved_s, done.shared
        yield events.Finished(reason, applied, self._transcript(), *pace)

    def _transcript(self) -> Transcript:
        pin = Pin(self._written_from, tuple(self._ids)) if self._ids else None
        return self._prompt.transcript(self._reading.written, pin)
