"""The engine beside llama-server of the same build. `benchmarks.same_source` starts this.

    python -m benchmarks.peer [WORK ...] [MODEL ...]

A model is a GGUF's path, or one of `MODELS`, which have real shapes and random weights.
llama-server gets its best case: the raw route, no streaming, and no saving of prompts.
"""

import asyncio
import itertools
import random
import string
import sys
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import httpx

from benchmarks.common import medians, report, scratch_home
from benchmarks.engine import COMPARE, bare_loop, in_the_tui
from benchmarks.same_source import FOLDER, SERVER
from benchmarks.turns import speeds_in_turns
from tests.support.servers import free_port, started
from tests.support.sized_models import KINDS, write_sized
from thinkchat.backends.embedded import EmbeddedBackend
from thinkchat.core.config import Config
from thinkchat.core.messages import Message
from thinkchat.core.prefill import Prefill
from thinkchat.core.reply import Reply
from thinkchat.core.request import Request
from thinkchat.core.settings import Sampling, Settings, Source
from thinkchat.engine import devices, native
from thinkchat.generate.generation import Generation
from thinkchat.models.header import read_header

MODELS = "dense", "hybrid-27b", "gemma-4", "gpt-oss"
LANES, LANES_CONTEXT = 16, 16 * 1536
ON_GPU = bool(devices.usable_gpus())
REPLY, PROMPT, RUNS = (512, 8000, 5) if ON_GPU else (64, 1000, 3)
_seeds = itertools.count()


def prompt(tokens: int) -> str:
    """A new one each time, so that no cache helps. In the random models a word is a token."""
    dice = random.Random(next(_seeds))
    return "".join(" " + "".join(dice.choices(string.ascii_lowercase, k=3)) for _ in range(tokens))


def hard_problem() -> str:
    """One that a real model thinks about for thousands of tokens."""
    a, b = random.Random(next(_seeds)).sample(range(101, 999), 2)
    return f"{a}x^3 + {b}y^3 = z^3 + 7. Find all integer solutions, with proof."


class Server:
    def __init__(self, client: httpx.Client, pid: int) -> None:
        self._client, self.pid = client, pid

    def complete(self, text: str, tokens: int) -> Any:
        body = {"prompt": text, "n_predict": tokens, "ignore_eos": True}
        return self._client.post("/completion", json=body).raise_for_status().json()["timings"]

    def read_into_all_slots(self, text: str) -> None:
        """Through a file, which saves minutes on a CPU."""
        post, file = self._client.post, {"filename": "slot"}
        post("/completion", json={"prompt": text, "n_predict": 1, "id_slot": 0}).raise_for_status()
        post("/slots/0?action=save", json=file).raise_for_status()
        for slot in range(1, LANES):
            post(f"/slots/{slot}?action=restore", json=file).raise_for_status()

    def write(self, texts: list[str], tokens: int) -> int:
        with ThreadPoolExecutor(len(texts)) as pool:
            timings = pool.map(partial(self.complete, tokens=tokens), texts)
            return sum(each["predicted_n"] for each in timings)


@contextmanager
def server(path: Path, slots: int, context: int, *more: object) -> Iterator[Server]:
    port = free_port()
    command = [SERVER, "--model", path, "--host", "127.0.0.1", "--port", port, "--cache-ram", 0]
    command += ["--parallel", slots, "--ctx-size", context, "--gpu-layers", 999, *more]
    with (
        started(command, port, "/health") as (url, process),
        httpx.Client(base_url=url, timeout=None) as client,
    ):
        peer = Server(client, process.pid)
        peer.complete(prompt(LANES), 8)
        yield peer


class Engine:
    """Replies take the path of an experiment's: `run`, its policies and a fold."""

    def __init__(self, backend: EmbeddedBackend, runner: asyncio.Runner) -> None:
        self._backend, self._runner = backend, runner
        self._builder = runner.run(backend.open()).builder
        self.pid = backend.process.pid
        self.bias: dict[int, float] = {}

    def rendered(self, text: str, closed: bool = False) -> str:
        request = Request((Message.user(text),), prefill=Prefill(closed=closed))
        return self._builder.build(request).text

    async def _reply(self, text: str, tokens: int, greedy: bool = False) -> Reply:
        sampling = Sampling(max_tokens=tokens, temperature=0 if greedy else None)
        request = Request(
            (Message.user(text),), Settings(sampling=sampling), Prefill(closed=greedy)
        )
        generation = Generation(request.replace(logit_bias=self.bias), Reply())
        await generation.write(self._backend)
        so_far = generation.so_far
        assert so_far.reply.usage.generated, so_far.reply
        return so_far.reply

    def reply(self, text: str, tokens: int, greedy: bool = False) -> Reply:
        """A `greedy` one has no thought."""
        return self._runner.run(self._reply(text, tokens, greedy))

    def write(self, texts: list[str], tokens: int) -> int:
        async def replies() -> list[Reply]:
            return await asyncio.gather(*(self._reply(text, tokens) for text in texts))

        return sum(each.usage.generated for each in self._runner.run(replies()))


@contextmanager
def engine(path: Path, config: Config | None = None, **source: Any) -> Iterator[Engine]:
    backend = EmbeddedBackend(Source(str(path), **source), config or Config(lanes=LANES))
    with scratch_home(), asyncio.Runner() as runner:
        try:
            own = Engine(backend, runner)
            own.reply(prompt(LANES), 8)
            yield own
        finally:
            runner.run(backend.close())


def per_second(work: Callable[[], float]) -> Callable[[], float]:
    def measure() -> float:
        began = time.perf_counter()
        return work() / (time.perf_counter() - began)

    return measure


def one_reply(path: Path) -> None:
    with in_the_tui(path, tokens=REPLY) as tui, server(path, 1, 4096) as peer:
        speeds = medians(
            lambda: tui()[0].timing.tokens_per_s,
            lambda: peer.complete(prompt(LANES), REPLY)["predicted_per_second"],
            runs=RUNS,
        )
    report("One reply with the TUI drawing", *speeds, "tokens/s", at_least=0.95)


def reading(path: Path) -> None:
    with engine(path) as own, server(path, 1, 32768) as peer:
        speeds = medians(
            per_second(lambda: own.reply(prompt(PROMPT), 1).usage.prompt),
            per_second(lambda: peer.complete(prompt(PROMPT), 1)["prompt_n"]),
            runs=RUNS,
        )
    report(f"Reading {PROMPT:,} words, by the wall clock", *speeds, "tokens/s", at_least=0.95)


def lanes(path: Path) -> None:
    """Both get the same prompts, whose system text every slot has read beforehand."""
    with (
        TemporaryDirectory() as saved,
        engine(path, ctx=LANES_CONTEXT) as own,
        server(path, LANES, LANES_CONTEXT, "--slot-save-path", saved) as peer,
    ):
        peer.read_into_all_slots(own.rendered("Hello."))
        for length in 128, 1000:
            texts = [hard_problem() for _ in range(LANES)]
            ours = partial(own.write, texts, length)
            theirs = partial(peer.write, list(map(own.rendered, texts)), length)
            speeds = speeds_in_turns({own.pid: ours, peer.pid: theirs})
            report(f"{LANES} lanes of {length:,} tokens, in total", *speeds, "tokens/s", at_least=1)


def whole_speed(replies: list[Reply]) -> float:
    return sum(it.usage.generated for it in replies) / max(it.timing.wall_s for it in replies)


def compare_pane(path: Path) -> None:
    with in_the_tui(path, tokens=REPLY, send=COMPARE) as two, in_the_tui(path, tokens=REPLY) as one:
        speeds = medians(lambda: whole_speed(two()), lambda: whole_speed(one()), runs=3)
    report("The compare pane, beside one reply", *speeds, "tokens/s", at_least=1.7 * ON_GPU)


def checkpoints(path: Path) -> None:
    if not any(layer.state or layer.window for layer in read_header(path).shape.layers):
        return
    with (
        engine(path, Config(), ctx=4096, draft="off") as usual,
        engine(path, Config(checkpoint_mb=0), ctx=4096, draft="off") as without,
    ):
        measures = (
            lambda own=own: own.reply(prompt(LANES), 1000 if ON_GPU else 300).timing.tokens_per_s
            for own in (usual, without)
        )
        speeds = medians(*measures, runs=3)
    report("A long reply, beside one with no checkpoints", *speeds, "tokens/s", at_least=0.95)


def drafts(path: Path) -> None:
    """Random weights give the two extremes: no draft of their noise is right, and all of a loop."""
    with (
        engine(path, Config(), ctx=4096) as auto,
        engine(path, Config(), ctx=4096, draft="off") as off,
    ):
        noise = (
            lambda own=own: own.reply(prompt(LANES), REPLY).timing.tokens_per_s
            for own in (auto, off)
        )
        speeds = medians(*noise, runs=3)
        report("Noise with --draft auto, beside off", *speeds, "tokens/s", at_least=0.97)
        # A bias leaves the model one word to write.
        auto.bias = off.bias = {1000: 100}
        loop = (
            lambda own=own: own.reply(prompt(LANES), REPLY // 2, True).timing.tokens_per_s
            for own in (auto, off)
        )
        report("One word over and over, beside off", *medians(*loop, runs=3), "tokens/s")


def overhead() -> None:
    """What sampling, text and packets add to a step, on a model that is all vocabulary."""
    path, tokens = write_sized(FOLDER, "wordy"), 250
    model = native.Model(str(path), 4096, 999 * ON_GPU, threads=1)
    with engine(path, threads=1, draft="off") as own, server(path, 1, 4096, "--threads", 1) as peer:
        ours, theirs, bare = medians(
            lambda: 1000 / own.reply(prompt(LANES), tokens).timing.tokens_per_s,
            lambda: 1000 / peer.complete(prompt(LANES), tokens)["predicted_per_second"],
            lambda: 1000 / bare_loop(model, tokens=tokens),
            runs=9,
        )
    report("Added to a step, beside llama-server", ours - bare, theirs - bare, "ms", at_most=1)
    with in_the_tui(path, "--threads", 1, tokens=3000) as tui:
        (speed,) = medians(lambda: whole_speed(tui()), runs=3)
    print(f"The TUI took {speed:,.0f} tokens/s from that model", flush=True)


WORK = {"reply": one_reply, "reading": reading, "lanes": lanes, "compare": compare_pane}
WORK |= {"checkpoints": checkpoints, "drafts": drafts}


def main(names: list[str]) -> None:
    works = [name for name in names if name in (*WORK, "overhead")] or [*WORK, "overhead"]
    models = [name for name in names if name not in works] or MODELS
    print(f"On {' + '.join(devices.usable_gpus()) or 'the CPU'}. Each bracket is one side's runs.")
    for name in models if works != ["overhead"] else ():
        path = write_sized(FOLDER, name) if name in KINDS else Path(name)
        print(f"\n{path.name}", flush=True)
        for work in filter(None, map(WORK.get, works)):
            work(path)
    if "overhead" in works:
        print("\nA vocabulary of 250,000", flush=True)
        overhead()


if __name__ == "__main__":
    main(sys.argv[1:])
