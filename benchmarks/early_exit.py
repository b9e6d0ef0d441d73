"""Stopping when sure, on the default model: how its rule was chosen.

    python -m benchmarks.early_exit tune GSM8K.jsonl   # probes whole thoughts, replays rules
    python -m benchmarks.early_exit open               # `auto` where no answer is short

Each writes a file in benchmarks/results/, and skips the rows that are there.
"""

import asyncio
import json
import sys
from collections.abc import Callable, Iterable
from itertools import product
from pathlib import Path
from statistics import fmean

from benchmarks.common import scratch_home
from benchmarks.steering import RESULTS, rows_of
from thinkchat.backends.pool import make_backend
from thinkchat.backends.protocol import Backend
from thinkchat.core.config import Config
from thinkchat.core.figures import probes_json
from thinkchat.core.messages import Message
from thinkchat.core.prefill import Preset
from thinkchat.core.reply import Probe, Reply
from thinkchat.core.request import Request
from thinkchat.core.settings import Sampling, Settings, Source
from thinkchat.generate.generation import Generation
from thinkchat.generate.presets import PresetLibrary
from thinkchat.generate.probes import is_stated, is_sure
from thinkchat.generate.reply_builder import ReplyBuilder
from thinkchat.judge.checks import Case, check_text
from thinkchat.judge.quantities import same_value
from thinkchat.lab.cases import read_cases
from thinkchat.lab.experiment import case_seed
from thinkchat.models.catalogue import default_installed

# Rows of GSM8K's test set, from 0. Rows 200 to 212 and 300 to 339 have served too.
TUNING = range(100, 116)
AT_ONCE, LANES, CONTEXT = 16, 24, 32768  # A CPU is fastest on multiples of four.
TUNING_LIMIT = 800
_VARIANTS = (False, 1, None), (True, 1, None), (True, 2, None), (True, 1, 3)
OPEN_PROMPTS = [
    "Write a short essay on why cities should plant more trees.",
    "Write a Python function that returns the nth Fibonacci number.",
    "Write a SQL query that counts the rows of orders.",
    "Write a haiku about the first snow.",
    "Explain how a hash table works.",
    "Prove that the square root of 2 is irrational.",
    "Should I learn Rust or Go first? I write web services.",
    "Write a function that tests whether 97 is prime, with unit tests.",
]


async def write(backend: Backend, prompt: str, preset: Preset, limit: int) -> ReplyBuilder:
    settings = Settings(sampling=Sampling(seed=case_seed(1, prompt), max_tokens=limit))
    request, facts = Request((Message.user(prompt),), settings, preset.prefill), Reply.under(preset)
    generation = Generation(request, facts)
    so_far = generation.so_far
    await generation.write(backend)
    assert not so_far.reply.error, so_far.reply.error
    return so_far


def figures(so_far: ReplyBuilder, case: Case) -> dict:
    reply, thought = so_far.reply, so_far.message.reasoning
    judged = check_text(case, so_far.message.content)
    stated = (is_stated(it.answer or "", thought[: it.offset]) for it in reply.probes)
    return {
        "reasoning": reply.usage.reasoning,
        "probed": reply.usage.probed,
        "answered": (reply.usage.generated or 0) - (reply.usage.reasoning or 0),
        "answer_ends": so_far.message.content[-160:],
        "reasoning_end": reply.reasoning_end,
        "finish": reply.finish,
        "wanted": case.answer,
        "concludes": judged.concluded,
        "right": judged.passed,
        "probes": [
            it | {"stated": known} for it, known in zip(probes_json(reply), stated, strict=True)
        ],
    }


def keep(file: Path, row: dict) -> None:
    with file.open("a", encoding="utf-8") as results:
        results.write(json.dumps(row, ensure_ascii=False) + "\n")


async def for_each(rows: Iterable[int], work: Callable) -> None:
    free = asyncio.Semaphore(AT_ONCE)

    async def one(row: int) -> None:
        async with free:
            await work(row)

    await asyncio.gather(*map(one, rows))


async def run_all(
    backend: Backend, file: Path, preset: Preset, cases: dict[int, Case], limit: int
) -> list[dict]:
    async def one(row: int) -> None:
        so_far = await write(backend, cases[row].prompt, preset, limit)
        keep(file, {"row": row} | figures(so_far, cases[row]))

    await for_each(sorted(cases.keys() - {row["row"] for row in rows_of(file)}), one)
    return rows_of(file)


def replay(row: dict, rules: Preset, must_be_stated: bool) -> tuple[int, bool | None]:
    """The reasoning's tokens under this rule, and whether it stopped on the right value."""
    probes = []
    for each in row["probes"]:
        probes.append(Probe(each["at"], 0, each["answer"], each["confidence"]))
        if is_sure(probes, each["stated"] or not must_be_stated, rules):
            return each["at"], same_value(each["answer"], str(row["wanted"]))
    return row["reasoning"], None


async def tune(backend: Backend, problems: list[Case]) -> None:
    never = PresetLibrary().get("auto").replace(exit_when_sure=1, agree=10)
    cases, file = {row: problems[row] for row in TUNING}, RESULTS / "exit-tuning.jsonl"
    rows = await run_all(backend, file, never, cases, TUNING_LIMIT)
    print(
        f"Whole thoughts, up to {TUNING_LIMIT}: {fmean(it['reasoning'] for it in rows):.0f} tokens"
    )
    print("threshold  stated  agree  settle  tokens  stopped right  stopped wrong")
    for threshold, (stated, agree, settle) in product((0.8, 0.9, 0.95, 0.98), _VARIANTS):
        rules = Preset(exit_when_sure=threshold, agree=agree, settle=settle)
        tokens, ends = zip(*(replay(row, rules, stated) for row in rows), strict=True)
        counts = f"{fmean(tokens):6.0f} {ends.count(True):14} {ends.count(False):14}"
        print(f"{threshold:9} {stated!s:>7} {agree:6} {settle!s:>7}  {counts}")


async def open_prompts(backend: Backend, _: list[Case]) -> None:
    cases = {row: Case(prompt) for row, prompt in enumerate(OPEN_PROMPTS)}
    file = RESULTS / "exit-open.jsonl"
    for row in await run_all(backend, file, PresetLibrary().get("auto"), cases, 500):
        print(OPEN_PROMPTS[row["row"]], row["reasoning_end"], row["probed"], row["probes"])


async def main(command: Callable, problems: list[Case]) -> None:
    source = Source(str(default_installed()), ctx=CONTEXT)
    with scratch_home():
        backend = make_backend(source, Config(snapshot_mb=0, lanes=LANES))
        await command(backend, problems)
        await backend.close()


if __name__ == "__main__":
    commands = {"tune": tune, "open": open_prompts}
    problems = [case for name in sys.argv[2:] for case in read_cases(name)]
    asyncio.run(main(commands[sys.argv[1]], problems))
