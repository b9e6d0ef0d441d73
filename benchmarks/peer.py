"""The engine beside llama-server of the same build. `benchmarks.same_source` starts this.

    python -m benchmarks.peer [WORK ...] [MODEL ...]

A model is a GGUF's path, or `dense` or `hybrid`, which have real sizes and random weights.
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
from typing import Any

import httpx

from benchmarks.common import medians, report, scratch_home
from benchmarks.engine import COMPARE, bare_loop, in_the_tui
from benchmarks.same_source import FOLDER, SERVER
from tests.support.servers import free_port, running
from tests.support.sized_models import write_sized
from thinkchat.backends.embedded import EmbeddedBackend
from thinkchat.config import Config
from thinkchat.engine import devices, native
from thinkchat.generate.fold import Fold
from thinkchat.generate.policies import policies_for
from thinkchat.generate.run import run
from thinkchat.messages import Message
from thinkchat.reply import Reply, Rules
from thinkchat.request import Request
from thinkchat.settings import Sampling, Settings, Source

LANES = 16
ON_GPU = bool(devices.usable_gpus())
REPLY, PROMPT, RUNS = (512, 8000, 5) if ON_GPU else (64, 1000, 3)
_seeds = itertools.count()


def prompt(tokens: int) -> str:
    """A new one each time, so that no cache helps. In the random models a word is a token."""
    dice = random.Random(next(_seeds))
    return "".join(" " + "".join(dice.choices(string.ascii_lowercase, k=3)) for _ in range(tokens))


@contextmanager
def server(path: Path, slots: int, context: int, *more: object) -> Iterator[Callable[..., Any]]:
    port = free_port()
    command = [SERVER, "--model", path, "--host", "127.0.0.1", "--port", port, "--cache-ram", 0]
    command += ["--parallel", slots, "--ctx-size", context, "--gpu-layers", 999, *more]
    with running(command, port, "/health") as url, httpx.Client(timeout=None) as client:

        def complete(read: int, written: int) -> Any:
            body = {"prompt": prompt(read), "n_predict": written, "ignore_eos": True}
            return client.post(url + "/completion", json=body).raise_for_status().json()["timings"]

        complete(LANES, 8)
        yield complete


@contextmanager
def engine(path: Path, threads: int | None = None) -> Iterator[Callable[..., list[Reply]]]:
    """Replies take the path of an experiment's: `run`, its policies and a fold."""
    backend = EmbeddedBackend(Source(str(path), threads=threads), Config(lanes=LANES))

    async def reply(read: int, written: int) -> Reply:
        settings = Settings(sampling=Sampling(max_tokens=written))
        request = Request((Message.user(prompt(read)),), settings)
        fold = Fold(request, Reply())
        async for event in run(backend, request, policies_for(Rules(), request)):
            fold.add(event)
        assert fold.reply.usage.generated, fold.reply
        return fold.reply

    async def replies(read: int, written: int, count: int) -> list[Reply]:
        return await asyncio.gather(*(reply(read, written) for _ in range(count)))

    with scratch_home(), asyncio.Runner() as runner:
        try:
            runner.run(replies(LANES, 8, 1))
            yield lambda read, written, count=1: runner.run(replies(read, written, count))
        finally:
            runner.run(backend.close())


def per_second(work: Callable[[], float]) -> Callable[[], float]:
    def measure() -> float:
        began = time.perf_counter()
        return work() / (time.perf_counter() - began)

    return measure


def one_reply(path: Path) -> None:
    with in_the_tui(path, tokens=REPLY) as tui, server(path, 1, 4096) as complete:
        speeds = medians(
            lambda: tui()[0].timing.tokens_per_s,
            lambda: complete(LANES, REPLY)["predicted_per_second"],
            runs=RUNS,
        )
    report("One reply with the TUI drawing", *speeds, "tokens/s", at_least=0.95)


def reading(path: Path) -> None:
    with engine(path) as replies, server(path, 1, 32768) as complete:
        speeds = medians(
            per_second(lambda: replies(PROMPT, 1)[0].usage.prompt),
            per_second(lambda: complete(PROMPT, 1)["prompt_n"]),
            runs=RUNS,
        )
    report(f"Reading {PROMPT:,} words, by the wall clock", *speeds, "tokens/s", at_least=0.95)


def lanes(path: Path) -> None:
    with engine(path) as replies, server(path, LANES, LANES * 1280) as complete:

        def ours(length: int) -> float:
            return sum(each.usage.generated for each in replies(LANES, length, LANES))

        def theirs(length: int) -> float:
            with ThreadPoolExecutor(LANES) as pool:
                timings = pool.map(complete, [LANES] * LANES, [length] * LANES)
                return sum(each["predicted_n"] for each in timings)

        for length, runs in ((128, 3), (1000, 1)):
            sides = (per_second(partial(side, length)) for side in (ours, theirs))
            speeds = medians(*sides, runs=runs)
            report(f"{LANES} lanes of {length:,} tokens, in total", *speeds, "tokens/s", at_least=1)


def whole_speed(replies: list[Reply]) -> float:
    return sum(it.usage.generated for it in replies) / max(it.timing.wall_s for it in replies)


def compare_pane(path: Path) -> None:
    with in_the_tui(path, tokens=REPLY, send=COMPARE) as two, in_the_tui(path, tokens=REPLY) as one:
        speeds = medians(lambda: whole_speed(two()), lambda: whole_speed(one()), runs=3)
    report("The compare pane, beside one reply", *speeds, "tokens/s", at_least=1.7 * ON_GPU)


def overhead() -> None:
    """What sampling, text and packets add to a step, on a model that is all vocabulary."""
    path, tokens = write_sized(FOLDER, "wordy"), 250
    model = native.Model(str(path), 4096, 999 * ON_GPU, threads=1)
    with engine(path, 1) as replies, server(path, 1, 4096, "--threads", 1) as complete:
        ours, theirs, bare = medians(
            lambda: 1000 / replies(LANES, tokens)[0].timing.tokens_per_s,
            lambda: 1000 / complete(LANES, tokens)["predicted_per_second"],
            lambda: 1000 / bare_loop(model, tokens=tokens),
            runs=9,
        )
    report("Added to a step, beside llama-server", ours - bare, theirs - bare, "ms", at_most=1)
    with in_the_tui(path, "--threads", 1, tokens=3000) as tui:
        (speed,) = medians(lambda: whole_speed(tui()), runs=3)
    print(f"The TUI took {speed:,.0f} tokens/s from that model", flush=True)


WORK = {"reply": one_reply, "reading": reading, "lanes": lanes, "compare": compare_pane}


def main(names: list[str]) -> None:
    works = [name for name in names if name in (*WORK, "overhead")] or [*WORK, "overhead"]
    models = [name for name in names if name not in works] or ["dense", "hybrid"]
    print(f"On {' + '.join(devices.usable_gpus()) or 'the CPU'}. Each bracket is one side's runs.")
    for name in models if works != ["overhead"] else ():
        path = write_sized(FOLDER, name) if name in ("dense", "hybrid") else Path(name)
        print(f"\n{path.name}", flush=True)
        for work in filter(None, map(WORK.get, works)):
            work(path)
    if "overhead" in works:
        print("\nA vocabulary of 250,000", flush=True)
        overhead()


if __name__ == "__main__":
    main(sys.argv[1:])
