"""The resident engine: what a second command waits for, what sharing saves, and the socket's cost.

Uses the model that `thinkchat` would, which is SmolLM3-3B once that is pulled. The release is
taken from the git history.
"""

import itertools
import subprocess
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

import psutil

from benchmarks.common import medians, report, scratch_home
from benchmarks.peer import checkpoints, engine
from benchmarks.same_source import FOLDER, ROOT
from tests.support.chatting import COMMAND
from tests.support.serving import Served, serving, user
from tests.support.sized_models import write_sized
from tests.support.terminal import Terminal
from thinkchat.core.config import Config
from thinkchat.engine.resident import statuses
from thinkchat.models.catalogue import default_installed

RELEASE = "b3895f8"
_numbers = itertools.count(11)


def question() -> str:
    return f"{next(_numbers)} people ask how a hash table works. Explain it to them in detail."


def start_ask(path: Path, tokens: int) -> subprocess.Popen[bytes]:
    command = [*COMMAND, "ask", question(), "--model", path, "--close", "--max-tokens", tokens]
    quiet = subprocess.DEVNULL
    return subprocess.Popen(
        list(map(str, command)), stdin=quiet, stdout=subprocess.PIPE, stderr=quiet
    )


def first_token_s(path: Path) -> float:
    began = time.perf_counter()
    with start_ask(path, 2) as ask:
        assert ask.stdout.read(1)
        return time.perf_counter() - began


def second_ask(path: Path) -> None:
    """The reference is a client that is already attached, with as many new tokens to read."""
    with engine(path, Config()) as attached:
        first_token_s(path)
        whole, reading = medians(
            lambda: first_token_s(path),
            lambda: attached.reply(question(), 1, greedy=True).timing.first_token_s,
            runs=9,
        )
    print(f"A second ask takes {whole:.2f} s to its first token, and the reading {reading:.2f} s")
    report("The rest, beside the target", whole - reading, 0.5, "s", at_most=1)


def megabytes(*pids: int) -> float:
    """Of these processes, their children and the engines. A shared page is counted once."""
    own = [psutil.Process(pid) for pid in (*pids, *(status.pid for status in statuses()))]
    everyone = {*own, *(child for process in own for child in process.children(True))}
    sizes = (process.memory_full_info() for process in everyone)
    return sum(getattr(size, "pss", size.rss) for size in sizes) / 1e6


def memory(path: Path) -> None:
    with scratch_home() as home, serving("--model", path, home=home) as served:
        served.ask(user(question()), max_tokens=8)
        alone = megabytes(served.process.pid)
        with Terminal("--model", path, "--close", "--max-tokens", 8) as chat:
            chat.expect("rite a message")
            chat.type(question() + "\r")
            chat.expect("token limit")
            with start_ask(path, 40) as ask:
                assert ask.stdout.read(1)
                together = megabytes(served.process.pid, chat.process.pid, ask.pid)
                ask.communicate()
    report("The chat, ask and serve, beside serve alone", together, alone, "MB", at_most=1.15)


@contextmanager
def released() -> Iterator[str]:
    """Python that makes a process run the release."""
    with TemporaryDirectory() as folder:
        archive = subprocess.check_output(["git", "archive", RELEASE, "thinkchat"], cwd=ROOT)
        subprocess.run(["tar", "-x", "-C", folder], input=archive, check=True)
        yield f"import os, sys; sys.path[0] = os.environ['PYTHONPATH'] = {folder!r}"


def through_the_socket(path: Path) -> None:
    def speed(served: Served) -> float:
        reply = served.ask(user("Tell a story."), model="m@skip", max_tokens=32, seed=1)
        return reply.thinkchat["timing"]["tokens_per_s"]

    options = "--model", path, "--ctx", 4096, "--system", "Be thorough."
    with (
        released() as setup,
        scratch_home() as home,
        serving(*options, "--draft", "off", home=home) as now,
        serving(*options, setup=setup) as then,
    ):
        speeds = medians(lambda: speed(now), lambda: speed(then), runs=15)
    report("One reply through the socket, beside the release", *speeds, "tokens/s", at_least=0.98)


def main() -> None:
    if not (path := default_installed()):
        print("Skipped: there is no model. Run `thinkchat models pull` first.")
        return
    second_ask(path)
    memory(path)
    through_the_socket(path)
    FOLDER.mkdir(parents=True, exist_ok=True)
    print("Four layers of a 27B hybrid, with a vocabulary in proportion")
    checkpoints(write_sized(FOLDER, "hybrid-27b", 4, 16000))
