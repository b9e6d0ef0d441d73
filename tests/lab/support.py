"""Case files, and a scripted model that needs some thought to be right."""

import json
import re

from tests.backends.remote.support import RAW, decode
from tests.support.chatting import sampled, scripted_model
from thinkchat.backends.pool import Pool
from thinkchat.core.config import Config
from thinkchat.core.prefill import CUE
from thinkchat.generate.probes import KIND_CUE
from thinkchat.lab.runner import Runner, resolve_plan, start_or_resume

THOUGHT = 300  # Tokens, each a word.


def case_file(folder, cases, name="cases.jsonl"):
    (folder / name).write_text("\n".join(map(json.dumps, cases)))
    return folder / name


def sums(folder, count):
    cases = [{"prompt": f"What is {n} plus 1000?", "answer": n + 1000} for n in range(count)]
    return case_file(folder, cases)


def turn_of(prompt):
    return prompt.rpartition("assistant\n")[2]


def thinker(needs=lambda number: 100, pause=0):
    """It is right once its thought has `needs(number)` steps, and a probe then finds it sure."""

    def reply(prompt):
        if not (asked := re.search(r"What is (\d+)", prompt)):  # The chat is warming up.
            return ["."]
        turn, number = turn_of(prompt), int(asked[1])
        if turn.endswith(KIND_CUE):
            return [sampled(" number")]
        thinking = "</think>" not in turn and not turn.endswith(CUE)
        steps = turn.count("hm ") + THOUGHT * thinking
        value = number + 1000 * (steps >= needs(number))
        if turn.endswith(CUE):
            return [sampled(str(value)), sampled("}")]
        words = [*["hm "] * THOUGHT, "\n</think>\n\n"] * thinking
        return [*words, *[pause] * bool(pause), "It is ", f"{value}."]

    return reply


def roomy(reply):
    return scripted_model(reply, context=100_000)


def prompts(server):
    """Less the one-token requests that warm the cache."""
    sent = (body["prompt"] for body in server.bodies(RAW) if body.get("max_tokens") != 1)
    return [each if isinstance(each, str) else decode(each) for each in sent]


async def run_plan(plan):
    """As the commands do, but in this process."""
    pool = Pool(Config())
    try:
        experiment = start_or_resume(await resolve_plan(pool, plan), lambda _: None)
        await Runner(pool, experiment, lambda _: None).run()
    finally:
        await pool.close()
    return experiment
