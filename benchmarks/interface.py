"""The TUI as a process on a pseudo-terminal, timed from the key to the bytes on screen."""

import contextlib
import subprocess
import sys
import time
from collections.abc import Iterator
from functools import partial
from statistics import median

from benchmarks.common import (
    END,
    fill_store,
    instant_server,
    markdown_chunks,
    maths_chunks,
    medians,
    report,
    scratch_home,
    words,
)
from tests.support.models import pull_smollm2
from tests.support.scripted_server import delta
from tests.support.terminal import Terminal, wait_for
from thinkchat.store.conversations import Store

MINIMAL = [sys.executable, "-m", "benchmarks.minimal_app"]
SETTLE_S = 1.0


@contextlib.contextmanager
def opened(url: str, messages: int = 0, minimal: bool = False) -> Iterator[Terminal]:
    with scratch_home():
        fill_store(messages, url, conversations=int(bool(messages)))
        with Terminal(url, command=MINIMAL) if minimal else Terminal("--url", url) as terminal:
            terminal.expect("rite a message")
            time.sleep(SETTLE_S)
            yield terminal


def timed(terminal: Terminal, keys: str, result: str) -> float:
    terminal.forget()
    began = time.perf_counter()
    terminal.type(keys)
    terminal.expect(result)
    return time.perf_counter() - began


def launch(*arguments: object, **options: object) -> float:
    began = time.perf_counter()
    with Terminal(*arguments, **options) as terminal:
        terminal.expect("rite a message")
        timed(terminal, "Ж", "Ж")
        return time.perf_counter() - began


def open_old(terminal: Terminal, messages: int) -> float:
    timed(terminal, "\x0c", "rename")
    seconds = timed(terminal, "\r", f"No. {messages - 1}.")
    time.sleep(SETTLE_S)
    return seconds


def opening(url: str, messages: int) -> float:
    with opened(url, messages) as terminal:
        return open_old(terminal, messages)


def reply(url: str, messages: int = 0, minimal: bool = False) -> float:
    with opened(url, messages, minimal) as terminal:
        if messages:
            open_old(terminal, messages)
        return timed(terminal, "Go\r", END)


def key_waits(url: str) -> list[float]:
    """Types ten characters a second, each a new one, until the reply has ended."""
    with opened(url) as terminal:
        terminal.type("Go\r")
        waits: list[float] = []
        while not terminal.has_shown(END):
            key, began = chr(0x4E00 + len(waits)), time.perf_counter()
            terminal.type(key)
            terminal.expect(key)
            waits.append(time.perf_counter() - began)
            time.sleep(max(0, 0.1 - waits[-1]))
        return waits


def large_replies() -> None:
    def reasoning(size: int) -> list[object]:
        texts = [word + "\n\n" * (at % 80 == 79) for at, word in enumerate(words(size))]
        return [delta(reasoning_content=text) for text in [*texts, END]]

    def fence(size: int) -> list[object]:
        lines = [(f"value_{at} ", "= compute(", f"{at}, ", "'text')", "\n") for at in range(size)]
        return ["```python\n", *(chunk for line in lines for chunk in line), "```\n", END]

    for name, make, size in (
        ("40,000-token reasoning", reasoning, 40_000),
        ("2,000-line fence", fence, 2000),
    ):
        with instant_server(make(size)) as large, instant_server(make(size // 10)) as small:
            times = medians(partial(reply, large.url), partial(reply, small.url), runs=3)
            report(f"{name}, beside a tenth", *times, "s", at_most=12)
            waits = [wait * 1000 for _ in range(3) for wait in key_waits(large.url)]
            for which, pick in (("median", median), ("slowest", max)):
                report(f"  {which} of {len(waits)} keys", pick(waits), 100, "ms", at_most=1)


def resident_mb(terminal: Terminal) -> float:
    return (
        int(subprocess.check_output(["ps", "-o", "rss=", "-p", str(terminal.process.pid)])) / 1000
    )


def has_answered(store: Store, text: str) -> bool:
    question, answer = store.path(store.find().leaf, 2)
    return question.content == text and answer.reply.finish == "stop"


def memory() -> None:
    with instant_server(markdown_chunks(100)) as server:
        with opened(server.url, minimal=True) as terminal:
            bare = resident_mb(terminal)
        with opened(server.url, 2000) as terminal:
            open_old(terminal, 2000)
            sizes = [resident_mb(terminal)]
            store = Store()
            for turn in range(1, 201):
                terminal.type(f"Turn {turn}\r")
                wait_for(partial(has_answered, store, f"Turn {turn}"))
                time.sleep(0.2)
                sizes += [resident_mb(terminal)] * (turn % 50 == 0)
    report("Memory with 2,000 messages", sizes[0], bare, "MB", at_most=2.5)
    print("  after 50, 100, 150 and 200 more turns:", *(f"{size:.0f}" for size in sizes[1:]), "MB")


def main() -> None:
    model = pull_smollm2()
    with scratch_home():
        times = medians(
            partial(launch, "--model", model), partial(launch, command=MINIMAL), runs=21
        )
    report("Launch to a usable editor", *times, "s", at_most=1.5)
    for name, chunks in (("Markdown", markdown_chunks()), ("maths", maths_chunks())):
        with instant_server(chunks) as server:
            times = medians(partial(reply, server.url), partial(reply, server.url, minimal=True))
            report(f"4,000-chunk reply of {name}", *times, "s", at_most=2)
    with instant_server(markdown_chunks()) as server:
        url = server.url
        for name, measure in (("The Markdown into", reply), ("Opening", opening)):
            times = medians(partial(measure, url, 2000), partial(measure, url, 20))
            report(f"{name} 2,000 messages, beside 20", *times, "s", at_most=1.3)
    large_replies()
    memory()
