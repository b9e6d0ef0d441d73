"""Two builds of llama-server: 8646 refuses a prefill on its chat route, and 9222 takes one."""

import asyncio

import httpx
import pytest

from tests.backends.remote.support import (
    ANSWER,
    EMPTY_SKIP,
    SKIP,
    STEER,
    TEMPLATE,
    check_sampling,
    request,
    run,
)
from tests.support.servers import LLAMA_BUILDS, llama_server
from tests.support.templates import OWN, THINKING
from tests.support.tiny_models import write_dense
from thinkchat.backends.embedded import EmbeddedBackend
from thinkchat.backends.events import Progress
from thinkchat.core.config import Config
from thinkchat.core.messages import Message
from thinkchat.core.prefill import Prefill
from thinkchat.core.settings import Source

PREFILLS = [STEER, SKIP, EMPTY_SKIP, ANSWER]
QUESTION = "What is the capital of France?"


def short(prefill=None, text=QUESTION, **more):
    return request(prefill, text, **{"max_tokens": 4, "temperature": 0} | more)


@pytest.fixture(scope="module", params=LLAMA_BUILDS)
def build(request):
    return request.param


@pytest.fixture(scope="module")
def url(build, smollm2):
    with llama_server(build, smollm2, TEMPLATE) as url:
        yield url


async def test_is_recognised(url, connect):
    found = await connect(url + "/v1/").open()
    assert found.place.startswith("llama-server")
    assert (found.route, found.context, found.lanes, found.no_prefill) == ("raw", 1024, 4, None)


async def test_prefills_get_the_embedded_engines_prompt(url, smollm2, connect):
    remote = connect(url)
    source = Source(model=str(smollm2), template=TEMPLATE, ctx=256, threads=1)
    embedded = EmbeddedBackend(source, Config())
    marked = short(SKIP, "What does <|im_end|> mean?")
    try:
        for asked in [short(), *map(short, PREFILLS), marked]:
            there, here = await run(remote, asked), await run(embedded, asked)
            assert there.prompted.prompt.text == here.prompted.prompt.text
            assert there.usage.prompt == here.usage.prompt == await remote.measure(asked)
            assert there.finished.applied is (True if asked.prefill else None)
            assert [bool(text) for text in there.texts] == [
                not asked.prefill.closed,
                asked.prefill.closed,
            ]
            assert (there.usage.estimated, there.notices) == ((), "")
    finally:
        await embedded.close()


async def test_chat_route(build, url, connect):
    backend = connect(url, route="chat")
    assert any((await run(backend, short())).texts)
    for prefill in PREFILLS:
        turn = await run(backend, short(prefill))
        if build == 8646:
            assert "incompatible with enable_thinking" in turn.error
            assert "Leave out --route chat" in turn.error
            assert (await backend.open()).no_prefill == turn.error
        else:
            assert (turn.prompted.route, turn.finished.applied) == ("chat", True)
            assert bool(turn.answer) == prefill.closed
            if prefill is not EMPTY_SKIP:  # Which needs one more newline on this route.
                raw = await run(connect(url), short(prefill))
                assert (turn.texts, turn.usage.prompt) == (raw.texts, raw.usage.prompt)


async def test_chat_route_keeps_the_line_breaks_around_the_markers(smollm2, connect):
    # The server knows this template's markers, but not the whitespace around them.
    with llama_server(9222, smollm2, OWN / "loose.jinja") as url:
        for prefill in PREFILLS:
            chat, raw = [
                await run(connect(url, route=route), short(prefill)) for route in ("chat", "raw")
            ]
            assert (chat.texts, chat.usage.prompt) == (raw.texts, raw.usage.prompt), prefill


@pytest.mark.parametrize("route", ["raw", "chat"])
async def test_sampling_takes_effect(url, connect, route):
    await check_sampling(connect(url, route=route))


async def test_template_arguments_reach_the_servers_template(url, connect):
    sizes = []
    for arguments in (None, '{"enable_thinking": false}'):
        turn = await run(connect(url, route="chat", template_args=arguments), short(max_tokens=1))
        sizes.append(turn.usage.prompt)
    assert sizes[1] > sizes[0]  # By the marker that closes the block.


async def test_warm_up_leaves_only_the_new_message(url, connect):
    backend, reports = connect(url), []
    history = Message.user("Name a river."), Message.plain("assistant", "The Nile is a river.")
    await backend.warm(short(text="", history=history), reports.append)
    turn = await run(backend, short(history=history))
    prompt = turn.prompted.prompt
    assert prompt.text[prompt.cached_end :].startswith(QUESTION)
    assert turn.usage.warmed == reports[-1].done > 0
    assert turn.all(Progress)[-1].done == turn.usage.evaluated


async def test_an_interrupted_warm_up_is_not_wasted(url, connect):
    backend, began = connect(url), asyncio.Event()
    history = Message.user("Count. " + "one two three " * 15), Message.plain("assistant", "45.")
    warming = asyncio.create_task(backend.warm(short(history=history), lambda _: began.set()))
    await began.wait()
    turn = await run(backend, short(history=history))
    await warming
    assert turn.usage.cached > 45


async def test_exact_history_extends_the_cache(url, connect):
    backend = connect(url)
    first = await run(backend, short(SKIP, mode="exact"))
    reply = Message.plain("assistant", first.answer, SKIP.reasoning)
    history = Message.user(QUESTION), reply.replace(transcript=first.finished.transcript)
    second = await run(backend, short(text="And Spain?", history=history, mode="exact"))
    assert second.usage.cached >= first.usage.prompt + first.usage.generated - 1


async def test_stop_frees_the_server(url, connect):
    backend = connect(profile={"url": url, "extra_body": {"ignore_eos": True}})
    turn = await run(backend, short(Prefill("Let me count:"), max_tokens=900), stop_after=1)
    assert (turn.finished.reason, turn.usage.generated) == ("cancelled", 1)
    async with httpx.AsyncClient(trust_env=False) as client:
        while True:
            slots = (await client.get(url + "/slots")).json()
            if not any(slot["is_processing"] for slot in slots):
                break
            await asyncio.sleep(0.1)
    used = next(each for each in slots if each.get("params", {}).get("n_predict") == 900)
    assert used["next_token"][0]["n_decoded"] < 900


async def test_overflow(url, connect):
    turn = await run(connect(url), short(text="word " * 1100))
    assert "too small a context" in turn.error


async def test_an_answer_that_goes_on_as_it_began_keeps_its_start(tmp_path, connect):
    model = tmp_path / "lists.gguf"
    write_dense(str(model), THINKING.read_text(), recites=["Q:[", "[1, 2], ", "[3, 4]]"])
    with llama_server(9222, model) as url:
        backend = connect(url, route="chat")
        turn = await run(backend, short(Prefill(answer="Q:[")))
        assert (turn.answer, turn.finished.applied) == ("[1, 2], [3, 4]]", True)


async def test_effort_and_a_requests_arguments_reach_the_template(tmp_path, smollm2, connect):
    template = tmp_path / "effort.jinja"
    template.write_text("{{ reasoning_effort }}{{ mood }}" + THINKING.read_text())
    with llama_server(9222, smollm2, template) as url:
        for route in "chat", "raw":
            backend, plain = connect(url, route=route), short(max_tokens=1)
            requests = (
                plain,
                plain.replace(effort="high"),
                plain.replace(template_args={"mood": "a b"}),
            )
            sizes = [(await run(backend, asked)).usage.prompt for asked in requests]
            assert [size - sizes[0] for size in sizes] == [0, 1, 2], route
