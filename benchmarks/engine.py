"""Generation with the TUI drawing, beside a bare decode loop and with probabilities; two lanes.

Uses the model that `thinkchat` would, which is SmolLM3-3B once that is pulled.
"""

import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from benchmarks.common import medians, report, scratch_home
from tests.support.terminal import Terminal, wait_for
from thinkchat.core.reply import Reply
from thinkchat.engine import devices, native
from thinkchat.models.catalogue import default_installed
from thinkchat.store.conversations import Store

TOKENS = 64
CONTEXT = 4096
SEND, COMPARE, REGENERATE, RERUN = "\r", "\x13", "\x12", "r"
PATIENCE_S = 300
PROMPT_TOKENS = 80  # About what the prompt below comes to.


@contextmanager
def in_the_tui(
    path: Path, *more: object, tokens: int = TOKENS, send: str = SEND
) -> Iterator[Callable[[], list[Reply]]]:
    """Yields a way to one more turn. Many short ones in turn even out the machine's drift."""
    options = "--model", path, "--ctx", CONTEXT, "--system", "Be thorough.", "--max-tokens", tokens
    more = *more, "--no-warm-up"  # It would run during the next measure, on the same cores.
    more = *more, "--draft", "off"  # Each turn repeats the last, and would be drafted from it.
    count, again = (1, REGENERATE) if send == SEND else (2, RERUN)
    with scratch_home(), Terminal(*options, *more, "--close", "--seed", 1) as terminal:
        store = Store()

        def finished() -> list[Reply]:
            nodes = (node for each in store.conversations() for node in store.tree(each.id))
            replies = (store.message(node.id).reply for node in nodes)
            return [each for each in replies if each and each.finish == "length"]

        def turn(keys: str = again) -> list[Reply]:
            known = len(finished())
            terminal.forget()
            terminal.type(keys)
            if count == 1:  # Reading the store would take from the engine's cores.
                wait_for(lambda: time.sleep(0.5) or terminal.has_shown("token limit"), PATIENCE_S)
            wait_for(lambda: time.sleep(0.3) or len(finished()) == known + count, PATIENCE_S)
            time.sleep(0.3)  # For the last frame.
            return finished()[known:]

        terminal.expect("rite a message")
        turn("Explain in detail how a hash table works." + send)
        yield turn
        terminal.quit()


def bare_loop(model: native.Model, lanes: int = 1, tokens: int = TOKENS) -> float:
    """Only llama_decode: no sampling, no text and no second process."""
    for lane in range(lanes):
        model.remove(lane)
    model.decode(
        [(0, position, 100 + position) for position in range(PROMPT_TOKENS)],
        outputs=[PROMPT_TOKENS - 1],
    )
    if lanes > 1:
        model.fork(0, 1)
    began = time.perf_counter()
    for position in range(PROMPT_TOKENS, PROMPT_TOKENS + tokens):
        model.decode([(lane, position, position) for lane in range(lanes)], outputs=range(lanes))
    return tokens * lanes / (time.perf_counter() - began)


@contextmanager
def a_busy_core() -> Iterator[None]:
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as process:
        try:
            yield
        finally:
            process.kill()


def main() -> None:
    if not (path := default_installed()):
        print("Skipped: there is no model. Run `thinkchat models pull` first.")
        return
    gpus = devices.usable_gpus()
    print(f"{path.name} on {' + '.join(gpus) or 'the CPU'}")
    model = native.Model(str(path), CONTEXT, gpu_layers=999 if gpus else 0)
    with in_the_tui(path) as plain, in_the_tui(path, "--logprobs", 5) as with_tints:
        ours, tinted, bare = medians(
            lambda: plain()[0].timing.tokens_per_s,
            lambda: with_tints()[0].timing.tokens_per_s,
            partial(bare_loop, model),
            runs=21,
        )
        with a_busy_core():
            (crowded,) = medians(lambda: plain()[0].timing.tokens_per_s, runs=5)
    report("TUI, beside the bare loop", ours, bare, "tokens/s", at_least=0.95)
    report("TUI with --logprobs 5, beside without", tinted, ours, "tokens/s", at_least=0.95)
    report("TUI while another program takes a core, beside alone", crowded, ours, "tokens/s")
    report(
        "Two lanes, beside one", bare_loop(model, 2), bare, "tokens/s", at_least=1.7 * bool(gpus)
    )
