"""Workspaces, commands and scripted replies for tests above the backends."""

import asyncio
import contextlib
import json
import math
import os
import re
import subprocess
import sys
import threading
from bisect import bisect_left
from itertools import accumulate, islice, product

from tests.backends.remote.support import RAW, decode, llama_routes
from tests.support.scripted_server import ScriptedServer, completion, raw_stream
from tests.support.templates import THINKING
from thinkchat.chat.workspace import Workspace
from thinkchat.core.config import load_config
from thinkchat.core.prefill import BASELINE, CUE
from thinkchat.core.settings import Sampling, Settings, Source
from thinkchat.generate.probes import KIND_CUE
from thinkchat.store.conversations import Store

COMMAND = (
    [os.environ["THINKCHAT_UNDER_TEST"]]
    if "THINKCHAT_UNDER_TEST" in os.environ
    else [sys.executable, "-m", "thinkchat"]
)
WORTH_A_SNAPSHOT = "1 " * 220  # A shorter `ask` gets none.


def embedded(model, **options):
    return Source(str(model), template=str(THINKING), threads=1, **{"ctx": 1024} | options)


def flags(model):
    return ["--model", str(model), "--template", str(THINKING), "--threads", "1", "--ctx", "1024"]


def thinkchat(*arguments, stdin="", status=0, cwd=None):
    done = subprocess.run(
        [*COMMAND, *map(str, arguments)],
        input=stdin,
        capture_output=True,
        text=True,
        cwd=cwd,
        timeout=300,
    )
    assert done.returncode == status, done.stderr
    assert "Traceback" not in done.stderr
    return done


def as_json(*arguments, **options):
    return json.loads(thinkchat(*arguments, "--json", **options).stdout)


def new_workspace(source, history="template", toolbox=None, config=None, **sampling):
    settings = Settings(history=history, sampling=Sampling(**{"seed": 1} | sampling), source=source)
    return Workspace(Store(), load_config().replace(**config or {}), settings, toolbox)


@contextlib.asynccontextmanager
async def workspace_on(source, **options):
    workspace = new_workspace(source, **options)
    try:
        yield workspace
    finally:
        await workspace.close()
        workspace.store.close()


async def say(workspace, text, preset=BASELINE, **options):
    (reply,) = workspace.send(text, [preset], **options)
    await workspace.current.settle()
    return reply.node


async def go_on(workspace, start):
    reply = workspace.resume(start)
    await workspace.current.settle()
    return reply.node


async def until(condition, seconds=90):
    async with asyncio.timeout(seconds):
        while not condition():
            await asyncio.sleep(0.01)


def configure(workspace, **changes):
    workspace.configure(workspace.current.settings.replace(**changes))


def scripted_model(reply, context=2048):
    """A llama-server whose completion of a prompt is `reply(prompt)`: chunks, or a response."""

    def complete(received):
        prompt = received.body["prompt"]
        result = reply(prompt if isinstance(prompt, str) else decode(prompt))
        return raw_stream(*result) if isinstance(result, list) else result

    routes = llama_routes() | {RAW: complete}
    routes["/props"]["default_generation_settings"]["n_ctx"] = context
    return ScriptedServer(routes)


def thinks_then_answers(thought, answer):
    def reply(prompt):
        closed = "</think>" in prompt.rpartition("assistant\n")[2]
        return [answer] if closed else [thought, "\n</think>\n\n", answer]

    return reply


def sampled(text, probability=0.9, *others):
    """A raw chunk of one token. `others` are more candidates, as text and probability."""
    top = [
        {"token": each, "logprob": math.log(chance), "bytes": list(each.encode())}
        for each, chance in ((text, probability), *others)
    ]
    chunk = completion(text)
    chunk["choices"][0]["logprobs"] = {"content": [top[0] | {"top_logprobs": top}]}
    return chunk


def leaning_model(values, confidence=0.99, kind="number", waits=None, failure=None):
    """For `scripted_model`: thinks a long paragraph for each value, and leans to the last one.

    After each of the first `waits` paragraphs, by default all but the last, the thought waits
    for its probe, which a busy machine would otherwise let it outrun. With a `failure`, that
    is what every probe gets.
    """
    filler = ("".join(letters) + " " for letters in product("bcdfghjklmnp", repeat=4))  # No loop.
    words = [it for value in values for it in ("step ", *islice(filler, 248), f"so {value}.\n\n")]
    words += ["Done.", "\n</think>\n\n", "Answer."]
    starts = list(accumulate(map(len, words), initial=0))
    probed = {end: threading.Event() for end in starts[250::250][: -1 if waits is None else waits]}
    pause = 0.002 if probed else 0  # Time to take in the probe's answer.

    def reply(prompt):
        turn = prompt.rpartition("assistant\n")[2].removeprefix("<think>\n")
        if turn.endswith((KIND_CUE, CUE)) and (failure or kind != "number"):
            for asked in probed.values():  # No further probe will come.
                asked.set()
            return failure or [sampled(f" {kind}")]
        if turn.endswith(KIND_CUE):
            return [sampled(f" {kind}")]
        if turn.endswith(CUE):
            if asked := probed.get(len(turn) - len(CUE)):
                asked.set()
            value = re.findall(r"so (.*)\.\n", turn)[-1]
            return [sampled(value, confidence), sampled("}", confidence)]
        if "</think>" in turn:
            return [sampled("Answer.")]
        rest = range(bisect_left(starts, len(turn)), len(words))
        # It waits one word on, since the parser holds a newline back until more follows.
        return [it for at in rest for it in (sampled(words[at]), probed.get(starts[at], pause))]

    return reply
