"""The backend that runs a GGUF with llama.cpp, in a child process."""

import asyncio
import re
from collections.abc import AsyncGenerator, Callable, Iterator
from dataclasses import replace
from pathlib import Path

from thinkchat import records
from thinkchat.backends import events
from thinkchat.backends.embedded.devices import device_label, layer_attempts
from thinkchat.backends.embedded.process import Call, EngineProcess
from thinkchat.backends.embedded.snapshots import delete_snapshots
from thinkchat.backends.embedded.wire import Load, Order
from thinkchat.backends.protocol import Capabilities
from thinkchat.child import Packet
from thinkchat.config import Config
from thinkchat.errors import ThinkchatError
from thinkchat.files import MB
from thinkchat.models import catalogue
from thinkchat.models.header import Header, read_header
from thinkchat.prompt.builder import Prompt, PromptBuilder
from thinkchat.prompt.template import Template
from thinkchat.turn import Request, Sampling, SentPrompt, Source, Usage, overlay

ROUTE = "embedded"
DEFAULT_CONTEXT = 16384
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
    bos, eos = header.bos_token, header.eos_token
    if source.template:
        return Template.from_file(source.template, bos, eos)
    if not header.chat_template:
        raise ThinkchatError(f"{path.name} holds no chat template. Give one with --template.")
    return Template(header.chat_template, f"The chat template of {path.name}", bos, eos)


class EmbeddedBackend:
    def __init__(self, source: Source, config: Config) -> None:
        self._source = source
        self._config = config
        self._opening = asyncio.Lock()
        self._defaults = _FALLBACK_SAMPLING
        self._capabilities: Capabilities | None = None
        self.process: EngineProcess | None = None

    async def open(self) -> Capabilities:
        async with self._opening:
            if not (self._capabilities and self.process and self.process.child.alive):
                self._capabilities = None
                self._capabilities = await self._start()
            return self._capabilities

    async def _start(self) -> Capabilities:
        source, config = self._source, self._config
        path = model_path(source)
        header = await asyncio.to_thread(read_header, path)
        template = model_template(source, path, header)
        await asyncio.to_thread(PromptBuilder, template)  # Refuse a bad one before the slow load.
        self._defaults = overlay(_FALLBACK_SAMPLING, header.sampling)
        context = source.ctx or min(header.context_length or DEFAULT_CONTEXT, DEFAULT_CONTEXT)
        limits = config.checkpoint_mb * MB, config.snapshot_mb * MB
        load = Load(str(path.resolve()), context, 0, source.threads, *limits)
        special_tokens, place, notices = await self._load(load, (header.block_count or 0) + 1)
        return Capabilities(
            model=path.stem,
            place=place,
            route=ROUTE,
            context=context,
            builder=await asyncio.to_thread(PromptBuilder, template, special_tokens),
            lanes=2,
            warms=True,
            warms_draft=True,
            notices=notices,
        )

    async def _load(self, load: Load, total: int) -> tuple[list[str], str, tuple[str, ...]]:
        """Each attempt gets a new process, since a GPU that runs out of memory can abort one."""
        attempts = list(layer_attempts(total, self._source.gpu_layers))
        for layers in attempts:
            gpus: list[str] = []
            self.process = process = EngineProcess()
            try:
                with process.call({"load": records.dump(replace(load, gpu_layers=layers))}) as call:
                    gpus = (await call.next())["gpus"]
                    special_tokens = (await call.next())["special_tokens"]
                break
            except BaseException as error:
                process.child.close()
                if not (isinstance(error, ThinkchatError) and gpus and layers):
                    raise
        notices = []
        if layers < attempts[0]:
            notices.append(
                f"The model does not fit on the GPU: {layers} of {total} layers are on it."
            )
        if self._source.gpu_layers and not gpus:
            notices.append("This build of the engine sees no GPU; `thinkchat doctor` says why.")
        return special_tokens, device_label(gpus, layers, total), tuple(notices)

    async def _order(self, request: Request) -> tuple[EngineProcess, Order]:
        builder = (await self.open()).builder
        assert builder and self.process
        prompt = await asyncio.to_thread(builder.build, request)
        sampling = overlay(self._defaults, request.settings.sampling)
        order = Order(prompt, builder.dialect, sampling, request.budget, request.conversation)
        return self.process, order

    async def generate(
        self, request: Request, stop: asyncio.Event
    ) -> AsyncGenerator[events.Event, None]:
        process, order = await self._order(request)
        for notice in order.prompt.notices:
            yield events.Notice(notice)
        reading = _Reading(order.prompt, bool(request.prefill))
        with process.call(_packet(order)) as call:
            watcher = asyncio.create_task(_cancel_on(stop, call))
            try:
                while not reading.finished:
                    for event in reading.events(await call.next()):
                        yield event
            finally:
                watcher.cancel()

    async def warm(self, request: Request, report: Callable[[events.Progress], None]) -> None:
        process, order = await self._order(request)
        prompt = order.prompt
        draft = prompt.text[prompt.history_end : prompt.user_spans[-1]] if prompt.user_spans else ""
        # The word that is being typed may still change its tokens.
        last_word = len(re.split(r"\s", draft[-40:])[-1]) if draft[-40:].isascii() else 0
        until = prompt.history_end + len(draft) - last_word
        with process.call(_packet(replace(order, warm_until=until))) as call:
            while "finish" not in (packet := await call.next()):
                if "done" in packet:
                    report(events.Progress(packet["done"], packet["total"]))

    async def measure(self, request: Request) -> int | None:
        process, order = await self._order(request)
        with process.call(_packet(order, measure=True)) as call:
            return int((await call.next())["count"])

    async def count_tokens(self, text: str) -> int | None:
        await self.open()
        assert self.process
        with self.process.call({"text": text}) as call:
            return int((await call.next())["count"])

    async def models(self) -> list[str]:
        return [model.name for model in catalogue.installed()]

    async def forget(self, conversation: str) -> None:
        delete_snapshots(conversation)
        if self.process:
            self.process.child.send({"id": -1, "forget": conversation})

    async def close(self) -> None:
        process, loaded = self.process, self._capabilities
        self.process = self._capabilities = None
        if process and loaded:
            await process.close()
        elif process:
            process.child.close()


def _packet(order: Order, measure: bool = False) -> Packet:
    return {"order": records.dump(order), "measure": measure}


async def _cancel_on(stop: asyncio.Event, call: Call) -> None:
    await stop.wait()
    call.cancel()


class _Reading:
    """Turns the packets of one generation into events."""

    def __init__(self, prompt: Prompt, prefilled: bool) -> None:
        self.finished = False
        self._prompt = prompt
        self._prefilled = prefilled
        self._usage = Usage()

    def events(self, packet: Packet) -> Iterator[events.Event]:
        prompt = self._prompt
        if "prompt" in packet:
            sent = SentPrompt(prompt.text, prompt.prefill_start, packet["cached_end"])
            yield events.Prompted(sent, ROUTE)
            counts = {key: packet[key] for key in ("prompt", "cached", "prefill", "warmed")}
            self._usage = Usage(generated=0, reasoning=0, **counts)
            yield events.Counted(self._usage)
            yield events.Progress(0, packet["prompt"] - packet["cached"])
        elif "done" in packet:
            yield events.Progress(packet["done"], packet["total"])
        else:
            yield from map(events.text_event, packet["pieces"])
            usage = replace(
                self._usage, generated=packet["generated"], reasoning=packet["reasoning"]
            )
            yield events.Counted(usage)
        if "finish" in packet:
            self.finished = True
            if packet["context_full"]:
                yield events.Notice("The context is full. Raise --ctx for longer replies.")
            applied = not packet["rethought"] if self._prefilled else None
            transcript = prompt.transcript(packet["text"], packet["ids"])
            yield events.Finished(packet["finish"], applied, transcript, packet["tokens_per_s"])
