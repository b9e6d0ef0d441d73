"""One conversation through thinkchat, the high-level `Llama` class and llama-server's chat route.

Counts the tokens that are evaluated after Enter, and the time to the first token.
"""

import asyncio
import shutil
import time
from dataclasses import dataclass, replace
from pathlib import Path
from statistics import median

from llama_cpp import Llama

from benchmarks.common import report, scratch_home
from tests.support.chatting import configure, new_workspace, say
from tests.support.models import pull_smollm2
from tests.support.servers import llama_server
from tests.support.templates import THINKING
from tests.support.tiny_models import write_hybrid
from thinkchat.chat.warmup import warm_up
from thinkchat.chat.workspace import Workspace
from thinkchat.core.messages import Message
from thinkchat.core.prefill import Prefill, Preset
from thinkchat.core.request import Request
from thinkchat.core.settings import Settings, Source
from thinkchat.engine.snapshots import snapshot_folder
from thinkchat.prompt.builder import PromptBuilder
from thinkchat.prompt.template import Template

CONTEXT, THREADS, REPLY_TOKENS = 8192, 2, 64
SYSTEM = (
    "You help with gardening. Give practical advice in plain words, and say when you are unsure."
)
SKIP = Prefill("No deliberation needed.", answer="Well,")
OTHER = Prefill("A short answer will do.", answer="In short,")
TOPICS = "tomatoes beans leeks roses apples garlic mint squash onions peas".split()  # noqa: SIM905


@dataclass(frozen=True)
class Step:
    """With no text, the last question is answered again."""

    name: str
    text: str = ""
    prefill: Prefill = SKIP


STEPS = [
    Step(f"turn {n}", f"When and how should I plant {what}?") for n, what in enumerate(TOPICS, 1)
]
STEPS.insert(3, Step("regenerate"))
STEPS.insert(6, Step("other prefill", prefill=OTHER))
STEPS[9] = replace(STEPS[9], name="restart, turn 8")
Cost = tuple[int, float]


def workspace_for(source: Source, max_tokens: int = REPLY_TOKENS) -> Workspace:
    workspace = new_workspace(source, temperature=0, max_tokens=max_tokens)
    configure(workspace, system=SYSTEM)
    return workspace


async def restarted(old: Workspace) -> Workspace:
    await old.close()
    source = old.current.settings.source
    fresh = workspace_for(source)
    fresh.open(old.current.conversation)
    await fresh.pool.open(source)
    return fresh


async def warm(workspace: Workspace, draft: str = "") -> None:
    await warm_up(workspace.pool, workspace.current, draft, lambda progress: None)


async def through_thinkchat(source: Source, warmed: str | None) -> tuple[list[Cost], list[int]]:
    """The costs, and the new tokens of each step: from the user's text to the prompt's end."""
    workspace, costs, new, question = workspace_for(source), [], [], None
    for step in STEPS:
        workspace = await restarted(workspace) if "restart" in step.name else workspace
        await workspace.pool.open(source)
        if warmed:
            await warm(workspace, step.text if warmed == "draft" else "")
        presets = [Preset(prefill=step.prefill)]
        (live,) = (
            workspace.send(step.text, presets) if step.text else workspace.answer(question, presets)
        )
        await workspace.current.settle()
        reply, prompt, question = live.so_far.reply, live.so_far.prompt, live.question
        assert not reply.error, reply.error
        costs.append((reply.usage.evaluated, reply.timing.first_token_s))
        start = prompt.text.rindex(step.text) if step.text else prompt.prefill_start
        new.append(await workspace.pool.backend(source).count_tokens(prompt.text[start:]))
    await workspace.close()
    return costs, new


class CountingLlama(Llama):
    evaluated = 0

    def eval(self, tokens: list[int]) -> None:
        self.evaluated += len(tokens)
        super().eval(tokens)


def through_llama(path: Path) -> list[Cost]:
    builder, messages, costs, llama = PromptBuilder(Template.from_file(THINKING)), [], [], None
    for step in STEPS:
        if not llama or "restart" in step.name:
            llama = CountingLlama(str(path), n_ctx=CONTEXT, n_threads=THREADS, verbose=False)
        messages = [*messages, Message.user(step.text)] if step.text else messages[:-1]
        prompt = builder.build(Request(tuple(messages), Settings(SYSTEM), step.prefill)).text
        llama.evaluated, began, ids = 0, time.perf_counter(), []
        for token in llama.generate(llama.tokenize(prompt.encode(), False, True), temp=0):
            if not ids:
                costs.append((llama.evaluated, time.perf_counter() - began))
            ids.append(token)
            if token == llama.token_eos() or len(ids) == REPLY_TOKENS:
                break
        text = llama.detokenize(ids).decode(errors="replace")
        messages.append(Message.plain("assistant", step.prefill.answer + text))
    return costs


async def reopening(source: Source) -> None:
    workspace, sentence = (
        workspace_for(source, max_tokens=1),
        "The beds by the wall get sun until noon. ",
    )
    repeats = 2000 * 10 // await workspace.pool.backend(source).count_tokens(sentence * 10)
    for text in (sentence * repeats, "Thanks."):
        await say(workspace, text, Preset(prefill=SKIP))
    times = []
    for keep_snapshot in (True, False):
        await workspace.close()
        if not keep_snapshot:
            shutil.rmtree(snapshot_folder())
        workspace = await restarted(workspace)
        began = time.perf_counter()
        await warm(workspace)
        times.append(time.perf_counter() - began)
    await workspace.close()
    report("Re-reading 2,000 tokens, beside reopening them", times[1], times[0], "s", at_least=20)


def play(path: Path) -> None:
    def run(source: Source, warmed: str | None) -> tuple[list[Cost], list[int]]:
        with scratch_home():
            return asyncio.run(through_thinkchat(source, warmed))

    source = Source(str(path), template=str(THINKING), ctx=CONTEXT, threads=THREADS)
    ours, new = run(source, "history")
    players = {
        "thinkchat": ours,
        "with the draft": run(source, "draft")[0],
        "Llama": through_llama(path),
    }
    with llama_server("9222", path, THINKING, "--ctx-size", CONTEXT, "--threads", THREADS) as url:
        players["llama-server"] = run(Source(url=url, route="chat"), None)[0]

    print(f"\n{path.name}\n{'':16}{'new':>5}", *(f"{name:>17}" for name in players))
    for index, step in enumerate(STEPS):
        cells = (
            f"{costs[index][0]:>7} {costs[index][1] * 1000:>6.0f} ms" for costs in players.values()
        )
        print(f"{step.name:16}{new[index]:>5}", *cells)
    totals = {name: sum(tokens for tokens, _ in costs) for name, costs in players.items()}
    waits = {
        name: median(seconds for _, seconds in costs) * 1000 for name, costs in players.items()
    }
    print(
        f"{'total, median':16}{sum(new):>5}",
        *(f"{totals[name]:>7} {waits[name]:>6.0f} ms" for name in players),
    )
    over = max(tokens - fresh for (tokens, _), fresh in zip(ours, new, strict=True))
    more = sum(
        mine[0] > theirs[0] for mine, theirs in zip(ours, players["llama-server"], strict=True)
    )
    print(f"Most tokens beyond the new ones: {over} (at most 8). Steps over llama-server: {more}.")
    report(
        "Llama, beside thinkchat",
        totals["Llama"],
        totals["thinkchat"],
        "tokens",
        at_least=10 * ("hybrid" in path.name),
    )
    with scratch_home():
        asyncio.run(reopening(source))


def main() -> None:
    with scratch_home() as folder:
        write_hybrid(str(folder / "tiny-hybrid.gguf"), THINKING.read_text(), letters=True)
        play(folder / "tiny-hybrid.gguf")
    play(pull_smollm2())
