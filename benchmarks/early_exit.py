"""Stopping when sure, on the default model: choosing the rule, and then testing it.

    python -m benchmarks.early_exit tune GSM8K.jsonl       # probes whole thoughts, replays rules
    python -m benchmarks.early_exit held-out GSM8K.jsonl   # `auto`, the baseline and a budget
    python -m benchmarks.early_exit open                   # `auto` where no answer is short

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
from thinkchat.backends.events import Counted
from thinkchat.backends.pool import make_backend
from thinkchat.backends.protocol import Backend
from thinkchat.core.config import Config
from thinkchat.core.figures import probes_json
from thinkchat.core.messages import Message
from thinkchat.core.prefill import Prefill, Preset
from thinkchat.core.reply import Probe, Reply
from thinkchat.core.request import Request
from thinkchat.core.settings import Sampling, Settings, Source
from thinkchat.generate.events import Event
from thinkchat.generate.generation import Generation
from thinkchat.generate.presets import PresetLibrary
from thinkchat.generate.probes import is_stated, is_sure
from thinkchat.generate.reply_builder import ReplyBuilder
from thinkchat.judge.checks import Case, check_text
from thinkchat.judge.quantities import same_value
from thinkchat.lab.cases import read_cases
from thinkchat.lab.experiment import case_seed
from thinkchat.models.catalogue import default_installed

# Rows of GSM8K's test set, from 0. Rows 200 to 212 and 300 to 307 have served for tuning too.
TUNING, HELD_OUT = range(100, 116), range(310, 340)
AT_ONCE, LANES, CONTEXT = 16, 24, 32768  # A CPU is fastest on multiples of four.
LIMIT, TUNING_LIMIT, ANSWER_LIMIT = 1600, 800, 600
# The baseline's thoughts quote the problems, so they stay out of the repository.
THOUGHTS = RESULTS.parents[1] / ".cache" / "exit-thoughts.jsonl"
_VARIANTS = (False, 1, None), (True, 1, None), (True, 2, None), (True, 1, 3)
_MEANS = "reasoning", "probed", "answered", "wall_s"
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


class Timed(ReplyBuilder):
    """`trail` has the reasoning's tokens, its characters and the seconds, as they grew."""

    def __init__(self, request: Request, facts: Reply) -> None:
        super().__init__(request, facts)
        self.trail: list[tuple[int, int, float]] = []

    def time(self, event: Event) -> None:
        if isinstance(event, Counted) and not self.closed:
            seconds = self.reply.timing.wall_s
            self.trail.append((self.usage.reasoning or 0, len(self.message.reasoning), seconds))


async def write(backend: Backend, prompt: str, preset: Preset, limit: int, seed: int = 1) -> Timed:
    settings = Settings(sampling=Sampling(seed=case_seed(seed, prompt), max_tokens=limit))
    request, facts = Request((Message.user(prompt),), settings, preset.prefill), Reply.under(preset)
    generation = Generation(request, facts)
    generation.so_far = so_far = Timed(request, facts)
    generation.listeners.append(so_far.time)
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


async def held_out(backend: Backend, problems: list[Case]) -> None:
    """The three arms cut one thought at different points, so that luck hits them alike.

    Where `auto` stops it, the baseline goes on from that token. Each arm is made to answer at the
    limit. An arm's seconds are those of the thought up to its cut, and of what it then wrote.
    """
    file = RESULTS / "exit-held-out.jsonl"
    THOUGHTS.parent.mkdir(exist_ok=True)

    def arm(name: str) -> dict[int, dict]:
        return {it["row"]: it for it in rows_of(file) if it["arm"] == name}

    def note(name: str, row: int, so_far: Timed, tokens: int = 0, seconds: float = 0) -> None:
        facts = {"arm": name, "row": row} | figures(so_far, problems[row])
        facts["reasoning"] += tokens
        facts["wall_s"] = seconds
        keep(file, facts | ({} if name == "auto" else {"probed": 0, "probes": []}))

    async def auto_and_baseline(row: int) -> None:
        question, preset = problems[row].prompt, PresetLibrary().get("auto").replace(budget=LIMIT)
        so_far = auto = await write(backend, question, preset, LIMIT + ANSWER_LIMIT)
        trail, tokens, seconds = auto.trail, 0, 0.0
        end, thought = auto.reply.reasoning_end, auto.message.thought
        if end == "sure" or (end == "model" and thought.text_by("thinkchat")):
            tokens, _, seconds = trail[-1]
            start = Prefill(thought.text_by("model"), closed=end == "model")
            rest = Preset(prefill=start, budget=LIMIT - tokens)
            so_far = await write(backend, question, rest, LIMIT - tokens + ANSWER_LIMIT, seed=2)
            trail = trail + [(n + tokens, at, s + seconds) for n, at, s in so_far.trail]
        keep(THOUGHTS, {"row": row, "text": so_far.message.reasoning, "trail": trail})
        note("auto", row, auto, seconds=auto.reply.timing.wall_s)
        note("baseline", row, so_far, tokens, seconds + so_far.reply.timing.wall_s)

    left = sorted(HELD_OUT - arm("baseline").keys())
    if left and arm("baseline") and not THOUGHTS.exists():
        raise SystemExit(f"The budget needs {THOUGHTS}. Delete {file} to start again.")
    await for_each(left, auto_and_baseline)
    whole, thoughts = arm("baseline"), {each["row"]: each for each in rows_of(THOUGHTS)}
    spent = fmean(it["reasoning"] + it["probed"] for it in arm("auto").values())
    lengths = [facts["reasoning"] for facts in whole.values()]
    budget = min(range(LIMIT), key=lambda it: abs(fmean(min(it, n) for n in lengths) - spent))

    async def cut_at_budget(row: int) -> None:
        thought = thoughts[row]
        if not (cut := next((each for each in thought["trail"] if each[0] >= budget), None)):
            keep(file, whole[row] | {"arm": f"budget {budget}"})
            return
        start = Preset(prefill=Prefill(thought["text"][: cut[1]]), budget=0)
        so_far = await write(backend, problems[row].prompt, start, ANSWER_LIMIT)
        timing = so_far.reply.timing  # A real budget would not read the thought again.
        note(f"budget {budget}", row, so_far, cut[0], cut[2] + timing.wall_s - timing.first_token_s)

    await for_each(sorted(HELD_OUT - arm(f"budget {budget}").keys()), cut_at_budget)
    for name in "baseline", "auto", f"budget {budget}":
        rows = arm(name).values()
        right = sum(bool(row["right"]) for row in rows)
        means = (f"{key} {fmean(row[key] for row in rows):.0f}" for key in _MEANS)
        print(f"{name}: {right} of {len(rows)} right;", *means)


async def open_prompts(backend: Backend, _: list[Case]) -> None:
    cases = {row: Case(prompt) for row, prompt in enumerate(OPEN_PROMPTS)}
    file = RESULTS / "exit-open.jsonl"
    for row in await run_all(backend, file, PresetLibrary().get("auto"), cases, 500):
        print(OPEN_PROMPTS[row["row"]], row["reasoning_end"], row["probed"], row["probes"])


async def main(command: Callable, problems: list[Case]) -> None:
    source = Source(str(default_installed()), ctx=CONTEXT)
    with scratch_home():
        backend = make_backend(source, Config(snapshot_mb=0, lanes=LANES))
        await write(backend, "Hello", Preset(), 1)  # No arm is to pay for loading the model.
        await command(backend, problems)
        await backend.close()


if __name__ == "__main__":
    commands = {"tune": tune, "held-out": held_out, "open": open_prompts}
    problems = [case for name in sys.argv[2:] for case in read_cases(name)]
    asyncio.run(main(commands[sys.argv[1]], problems))
