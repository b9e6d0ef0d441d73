"""Drafts: their gain where a file is given back, and their cost where there is little to guess.

Uses the model that `thinkchat` would, which is SmolLM3-3B once that is pulled. llama-server is the
one that `make bench-engine` has built, or else the one that the tests use.
"""

import asyncio
from collections.abc import Callable
from pathlib import Path

import httpx

from benchmarks.common import medians, report, scratch_home
from benchmarks.peer import LANES, Engine, per_second
from benchmarks.same_source import ROOT, SERVER
from tests.support.servers import free_port, llama_program, running
from thinkchat.backends.embedded import EmbeddedBackend
from thinkchat.core.config import Config
from thinkchat.core.figures import draft_gain
from thinkchat.core.settings import Source
from thinkchat.engine.devices import default_threads
from thinkchat.models.catalogue import default_installed

FILE = ROOT / "benchmarks" / "hundred_lines.txt"
EDIT = "Change TIMEOUT_S to {} in this file, and give the whole file back.\n\n```python\n{}```"
TOPICS = "a lighthouse keeper", "why cities need trees", "the history of tea", "a night train"
CONTEXT = 8192


def llama_servers_speed(path: Path, prompt: str) -> float:
    program, port = SERVER if SERVER.exists() else llama_program("9222"), free_port()
    command = [program, "-m", path, "--port", port, "-c", CONTEXT, "-np", 1, "--spec-default"]
    with running([*command, "--threads", default_threads()], port, "/health") as url:
        body = {"prompt": prompt, "temperature": 0, "n_predict": 2000}
        answer = httpx.post(f"{url}/completion", json=body, timeout=None, trust_env=False)
    timings = answer.json()["timings"]
    written, accepted = timings["predicted_n"], timings.get("draft_n_accepted")
    origin = "same source" if program == SERVER else "9222"
    print(f"    llama-server ({origin}): {written} tokens, of which {accepted} from drafts")
    return timings["predicted_per_second"]


def edit(path: Path, auto: Engine, off: Engine) -> None:
    """Each run asks for another value, so that no earlier reply is a sibling to draft from."""
    texts = [EDIT.format(value, FILE.read_text()) for value in (45, 50, 55)]
    ours, theirs = iter(texts), iter(texts)

    def drafted() -> float:
        reply = auto.reply(next(ours), 2000, greedy=True)
        usage = reply.usage
        print(
            f"    thinkchat: {usage.generated} tokens, of which {usage.accepted} from "
            f"{usage.drafted} drafted; {draft_gain(reply)} is shown"
        )
        return reply.timing.tokens_per_s

    speed, peer = medians(
        drafted,
        lambda: llama_servers_speed(path, auto.rendered(next(theirs), closed=True)),
        runs=len(texts),
    )
    plain = off.reply(texts[0], 2000, greedy=True).timing.tokens_per_s
    report("A 100-line file, beside plain", speed, plain, "tokens/s", at_least=1.3)
    report("The same, beside llama-server's n-gram drafts", speed, peer, "tokens/s", at_least=1)


def prose(auto: Engine, off: Engine) -> None:
    def measure(own: Engine) -> Callable[[], float]:
        texts = (f"Write a long essay about {topic}." for topic in TOPICS * 2)
        return lambda: own.reply(next(texts), 96, greedy=True).timing.tokens_per_s

    speeds = medians(measure(auto), measure(off), runs=7)
    report("Free prose with --draft auto, beside off", *speeds, "tokens/s", at_least=0.97)


def lanes(auto: Engine, off: Engine) -> None:
    """Many short runs in turn, since the machine's speed changes from one second to the next."""
    texts = [f"{number} is my number. Tell me a story about it." for number in range(LANES)]
    off.write(texts, 1)
    measures = (per_second(lambda own=own: own.write(texts, 6)) for own in (auto, off))
    speeds = medians(*measures, runs=15)
    report(f"{LANES} lanes with --draft auto, beside off", *speeds, "tokens/s", at_least=0.97)


def main() -> None:
    if not (path := default_installed()):
        print("Skipped: there is no model. Run `thinkchat models pull` first.")
        return
    sources = [Source(str(path), ctx=CONTEXT, draft=draft) for draft in ("auto", "off")]
    backends = [EmbeddedBackend(source, Config()) for source in sources]
    with scratch_home(), asyncio.Runner() as runner:
        auto, off = (Engine(backend, runner) for backend in backends)
        prose(auto, off)
        lanes(auto, off)
        edit(path, auto, off)
