"""`thinkchat serve`: its cache under an agent, the time that it adds, and many clients at once."""

import http.client
import json
import random
import subprocess
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from pathlib import Path
from urllib.parse import urlsplit

import httpx
import openai

from benchmarks.common import instant_server, medians, report, scratch_home, words
from tests.backends.remote.support import RAW, llama_routes
from tests.prompt.tool_support import tool
from tests.support.apis import TALKS, Said, Talk, events_of
from tests.support.chatting import as_json
from tests.support.models import pull_smollm2
from tests.support.scripted_server import ScriptedServer, chat_stream, raw_stream
from tests.support.servers import llama_server
from tests.support.serving import (
    CLOSED_THINK,
    THOUGHT_AND_CALL,
    TOOLS_TEMPLATE,
    WEATHER,
    Served,
    assistant,
    on_engine,
    serving,
    system,
    user,
)
from tests.support.tiny_models import write_hybrid
from thinkchat.engine.resident import residents
from thinkchat.models.catalogue import default_installed

STEPS, CONTEXT, TOKENS = 50, 49_152, 64
SUB_AGENT, NEW_EFFORT, NEW_TOOL, RESTART = range(10, 15), 20, 30, 40  # The steps at which.
CLIENTS, REQUESTS = 16, 500
TOOLS = [WEATHER, *(tool(f"tool_{at}", "".join(words(40, at)), path="string") for at in range(8))]
AFTER_A_CALL = (
    "<|im_end|>\n<|im_start|>user\n<tool_response>\n{}\n</tool_response><|im_end|>\n"
    "<|im_start|>assistant\n<think>\n"
)
QUESTION = "Explain in detail how a hash table works."
BODIES = {
    "/chat/completions": lambda text: {"messages": [user(text)]},
    "/messages": lambda text: {"messages": [user(text)], "thinking": {"type": "adaptive"}},
    "/responses": lambda text: {"input": text},
}
SKIPS = {"reasoning_effort": "none", "reasoning": {"effort": "none"}, "thinking": None}


def text(count: int, seed: int) -> str:
    return "".join(words(count, seed)).strip()


def replay(api: str, start: Callable[[], AbstractContextManager[Served]]) -> list[int]:
    """The tokens that each request has had evaluated. Every call comes back rewritten."""
    replies: dict[Talk, Said] = {}
    evaluated = []

    def step(agent: Talk, said: str, **options: object) -> None:
        agent.served = served
        if agent in replies:
            agent.rewrite({"city": "Oslo"})
        go = partial(agent.give, replies[agent]) if agent in replies else agent.say
        replies[agent] = reply = go(said, limit=50, extra_body={"temperature": 0}, **options)
        evaluated.append(reply.prompt - reply.cached)

    with ExitStack() as running:
        served = running.enter_context(start())
        agents = [TALKS[api](served, tools, system) for system, tools in HEADS]
        for number, who, said in REQUESTED:
            if (number, who) == (NEW_TOOL, 0):
                agents[0].tools = [*TOOLS[:4], TOOLS[-1], *TOOLS[4:-1]]
            if (number, who) == (RESTART, 0):
                running.close()
                served = running.enter_context(start())
            step(agents[who], said, effort="high" if number < NEW_EFFORT else "medium")
    return evaluated


# The system text and tools of the agent, its title and its sub-agent.
HEADS = [(text(1200, 100), TOOLS[:-1]), (text(150, 101), []), (text(500, 102), TOOLS[:5])]
REQUESTED = sorted(
    (number, who, text(60, seed=1000 * (who + 1) + number))
    for who, numbers in enumerate([range(STEPS), [0], SUB_AGENT])
    for number in numbers
)


def new_tokens(url: str) -> int:
    """By llama-server's template and tokenizer: the first prompts, the results and the new tool."""
    texts, begun = [json.dumps(TOOLS[-1]) + "\n"], set()
    for _, who, said in REQUESTED:
        if who in begun:
            texts.append(AFTER_A_CALL.format(said))
        else:
            begun.add(who)
            first = {"messages": [system(HEADS[who][0]), user(said)], "tools": HEADS[who][1]}
            texts.append(httpx.post(f"{url}/apply-template", json=first).json()["prompt"])
    counted = (httpx.post(f"{url}/tokenize", json={"content": new}).json() for new in texts)
    return sum(len(count["tokens"]) for count in counted)


@contextmanager
def ours(model: Path, home: Path) -> Iterator[Served]:
    """Its engine ends with it, so that only the disk outlasts a restart."""
    with on_engine(model, "--keep-cache", ctx=CONTEXT, home=home) as served:
        yield served
    for engine in residents():
        engine.stop()


@contextmanager
def theirs(model: Path) -> Iterator[Served]:
    with (
        llama_server(9222, model, TOOLS_TEMPLATE, "--ctx-size", CONTEXT) as url,
        openai.OpenAI(base_url=f"{url}/v1", api_key="none") as sdk,
    ):
        yield Served(f"{url}/v1", None, None, sdk, None)


def replays() -> None:
    restart = [request[:2] for request in REQUESTED].index((RESTART, 0))
    for api in TALKS:
        with scratch_home() as home:
            model = home / "tiny-hybrid.gguf"
            write_hybrid(str(model), TOOLS_TEMPLATE.read_text(), recites=THOUGHT_AND_CALL)
            with theirs(model) as served:
                new = new_tokens(served.url.removesuffix("/v1"))
            for name, start in ("thinkchat", partial(ours, home=home)), ("llama-server", theirs):
                counts = replay(api, partial(start, model))
                print("   ", counts)
                what = f"{api}, {name}: evaluated ({counts[restart]:,} at the restart), beside new"
                report(what, sum(counts), new, "tokens", at_most=1.05 if name == "thinkchat" else 0)


def first_chunk_ms(connection: http.client.HTTPConnection, path: str) -> float:
    body = json.dumps(BODIES[path](str(random.random())) | {"stream": True})
    began = time.perf_counter()
    connection.request("POST", f"/v1{path}", body, {"content-type": "application/json"})
    response = connection.getresponse()
    next(line for line in response if b"First" in line)
    waited = time.perf_counter() - began
    response.read()
    return waited * 1000


def added_time() -> None:
    like_llama = llama_routes(TOOLS_TEMPLATE.read_text())
    like_llama |= {RAW: raw_stream("First"), "/v1/chat/completions": chat_stream("First")}
    for route, upstream in ("chat", instant_server(["First"])), ("raw", ScriptedServer(like_llama)):
        with upstream, serving("--url", upstream.url) as served:
            places = [(upstream.url, "/chat/completions"), *((served.url, path) for path in BODIES)]
            measures = [
                partial(first_chunk_ms, http.client.HTTPConnection(urlsplit(url).netloc), path)
                for url, path in places
            ]
            direct, *through = medians(*measures, runs=300)
        for path, waited in zip(BODIES, through, strict=True):
            report(
                f"Added before the first chunk, {route} route, {path}", waited - direct, 10, "ms", 1
            )


def speed_through_serve(served: Served, path: str) -> float:
    """By the client's clock, from the first chunk with text to the last."""
    limits = dict.fromkeys(("max_tokens", "max_output_tokens"), TOKENS)
    body = BODIES[path](QUESTION) | SKIPS | limits | {"seed": 1, "stream": True}
    with served.http.stream("POST", path, json=body) as response:
        events = [(time.perf_counter(), event) for event in events_of(response)]
    times = [moment for moment, event in events if has_text(event)]
    assert f"wrote {TOKENS}," in served.log.splitlines()[-1]
    return (TOKENS - 1) / (times[-1] - times[0])


def has_text(event: dict) -> bool:
    match event:
        case {"choices": [{"delta": {"content": said}}]} | {"delta": {"text": said} | str(said)}:
            return bool(said)
    return False


def speed_of_ask(model: Path) -> float:
    options = "--model", model, "--ctx", 4096, "--system", "Be thorough.", "--max-tokens", TOKENS
    with scratch_home():
        return as_json("ask", QUESTION, *options, "--close", "--seed", 1)["timing"]["tokens_per_s"]


def generation() -> None:
    model = default_installed() or pull_smollm2()
    with serving("--model", model, "--ctx", 4096, "--system", "Be thorough.") as served:
        measures = [partial(speed_through_serve, served, path) for path in BODIES]
        # Single runs differ by a third.
        *speeds, alone = medians(*measures, partial(speed_of_ask, model), runs=21)
    for path, speed in zip(BODIES, speeds, strict=True):
        what = f"Generation on {model.name}, {path} beside ask"
        report(what, speed, alone, "tokens/s", at_least=0.95)


def copy_a_number(served: Served, number: int) -> str:
    """What went wrong, if anything. A reply that strayed from another client has another number."""
    start = assistant(CLOSED_THINK + f"{number}, " * 5 + f"{number},")
    hangs_up = number % 10 == 0
    try:
        limit = 1000 if hangs_up else 5
        with served.ask(user("Repeat it."), start, max_tokens=limit, stream=True) as chunks:
            if hangs_up:
                next(chunks)
                return ""
            text = "".join(chunk.choices[0].delta.content or "" for chunk in chunks)
    except openai.OpenAIError:
        return "error"
    return "" if text == f" {number}" else "mixed"


def resident_mb(served: Served) -> float:
    """The server and its children, the engine among them."""
    family = "-p", str(served.process.pid), "--ppid", str(served.process.pid)
    return sum(map(int, subprocess.check_output(["ps", "-o", "rss=", *family]).split())) / 1000


def many_clients() -> None:
    numbers, faults, sizes = range(1000, 1000 + 7 * REQUESTS, 7), [], []
    with (
        on_engine(pull_smollm2(), "--temperature", 0, "--threads", 2) as served,
        ThreadPoolExecutor(CLIENTS) as clients,
    ):
        for done, fault in enumerate(clients.map(partial(copy_a_number, served), numbers), 1):
            faults.append(fault)
            sizes += [resident_mb(served)] if done % 100 == 0 else []
        hung_up = served.log.count("hung up")
    print(
        f"{CLIENTS} clients, {REQUESTS} requests: {hung_up} hung up, {faults.count('error')} errors"
        f" and {faults.count('mixed')} mixed replies (target: none)"
    )
    report("  Memory at the end, beside after 100", sizes[-1], sizes[0], "MB", at_most=1.05)
    print("  after each 100:", *(f"{size:.0f}" for size in sizes), "MB")


def main() -> None:
    replays()
    added_time()
    generation()
    many_clients()
