import asyncio
import json

import pytest

from tests.backends.remote.support import (
    CHAT,
    HEAD,
    RAW,
    SKIP,
    STEER,
    TEMPLATE,
    decode,
    encode,
    happens,
    llama_routes,
    request,
    run,
)
from tests.support.scripted_server import (
    HANG,
    Response,
    chat_stream,
    completion,
    delta,
    error,
    in_turn,
    model_list,
    raw_stream,
    sse,
)
from tests.support.templates import THINKING
from thinkchat.backends.events import Counted, Progress
from thinkchat.core.messages import Message
from thinkchat.prompt.template import Template

WITH_BOS = "{{ bos_token }}" + THINKING.read_text()
STEERED = HEAD + "<think>\nStep 1:"
REPLY = raw_stream(" ab", "\n</think>\n\n", "c")
MARKED = "Say <|im_end|>"
HISTORY = Message.user("One"), Message.plain("assistant", "Two")


def python_server(owner, template=WITH_BOS, **more):
    """vLLM and SGLang: the tokenizer also applies the template to messages."""

    def tokenize(got):
        if "messages" not in got.body:
            return {"tokens": encode(got.body["prompt"], got.body["add_special_tokens"])}
        if "tools" in got.body["chat_template_kwargs"]:  # SGLang passes its own beside these.
            return error(500, "got multiple values for keyword argument 'tools'")
        text = Template(template, bos="<s>").render(
            got.body["messages"],
            generate=got.body["add_generation_prompt"],
            variables=dict(tools=got.body.get("tools"), **got.body["chat_template_kwargs"]),
        )
        return {"tokens": encode(text)}

    return {
        "/v1/models": model_list("m", owned_by=owner, max_model_len=500),
        "/tokenize": tokenize,
        "/detokenize": lambda got: {"prompt": decode(got.body["tokens"])},
        RAW: REPLY,
    } | more


async def test_llama_server(scripted):
    def timed(text, count):
        return completion(text) | {"timings": {"cache_n": 8, "predicted_n": count}}

    progress = {"prompt_progress": {"total": 42, "cache": 8, "processed": 20}}
    stale = {"timings": {"predicted_n": 99}}
    stream = raw_stream(progress | stale, timed("a", 1), timed("</think>", 2), timed("bc", 4))
    server, backend = scripted(llama_routes() | {RAW: stream})
    turn = await run(backend, request(STEER))
    body = server.bodies(RAW)[0]
    assert (body["prompt"], "stop" in body) == (STEERED, False)
    assert {"<think>", "</think>"} <= set(body["preserved_tokens"])
    assert turn.all(Progress) == [Progress(12, 34)]
    assert [each.usage.generated for each in turn.all(Counted)] == [0, 1, 2, 4, 4]
    usage = turn.usage
    assert (usage.prefill, usage.reasoning, usage.cached, usage.estimated) == (7, 2, 8, ())
    assert turn.prompted.prompt.cached_end == len("<|im_start|>user\nHi")
    assert turn.finished.transcript.text == "<think>\nStep 1:a</think>bc"


async def test_a_reply_from_llama_server_does_not_wait_for_its_tokenizer(scripted):
    server, backend = scripted(llama_routes())
    await backend.open()
    server.received.clear()
    await run(backend)
    assert server.received[0].path == RAW


@pytest.mark.parametrize("adds_bos", [True, False])
async def test_llama_server_gets_one_bos(scripted, adds_bos):
    server, backend = scripted(llama_routes(WITH_BOS, adds_bos))
    await run(backend, request(STEER))
    assert encode(server.bodies(RAW)[0]["prompt"], adds_bos) == encode("<s>" + STEERED)
    assert await backend.measure(request(STEER)) == len(encode("<s>" + STEERED))
    await run(backend, request(text=MARKED))
    assert server.bodies(RAW)[1]["prompt"].count(1) == 1


@pytest.mark.parametrize("owner", ["vllm", "sglang"])
@pytest.mark.parametrize("shares_template", [True, False])
async def test_vllm_and_sglang(scripted, owner, shares_template):
    info = {"/tokenizer_info": {"chat_template": WITH_BOS, "bos_token": "<s>"}}
    server, backend = scripted(python_server(owner, **(info if shares_template else {})))
    turn = await run(backend, request(STEER, repeat_penalty=1.1))
    assert (turn.texts, turn.finished.applied) == ((" ab", "c"), True)
    body = server.bodies(RAW)[0]
    ids = encode(body["prompt"], body.get("add_special_tokens", True))
    assert ids == encode("<s>" + STEERED)
    assert 400 < body["max_tokens"] <= 500 - len(ids)
    assert (body["skip_special_tokens"], body["repetition_penalty"]) == (False, 1.1)
    await run(backend, request(text=MARKED, max_tokens=9000))
    body = server.bodies(RAW)[1]
    assert body["prompt"].count(3) == 1
    assert body["max_tokens"] + len(body["prompt"]) <= 500


async def test_lm_studio_answers_200_to_any_path(scripted):
    loaded = {"key": "b", "loaded_instances": [{"id": "b", "config": {"context_length": 777}}]}
    routes = {
        "/v1/models": model_list("a", "b", owned_by="organization_owner"),
        "/api/version": {"error": "Unexpected endpoint"},
        "/api/v1/models": {"models": [{"key": "a", "loaded_instances": []}, loaded]},
        RAW: REPLY,
    }
    server, backend = scripted(routes, template=TEMPLATE)
    found = await backend.open()
    assert (found.place[:9], found.model, found.context) == ("LM Studio", "b", 777)
    assert (await run(backend, request(STEER))).texts == (" ab", "c")
    assert server.bodies(RAW)[0]["max_tokens"] == -1


async def test_ollama_with_a_jinja_template_and_an_error_line(scripted):
    lines = [{"response": "ab", "done": False}, {"error": "runner died"}]
    routes = {
        "/v1/models": model_list("m:latest", owned_by="library"),
        "/api/version": {"version": "0.30.1"},
        "/api/show": {"template": "<bos>" + THINKING.read_text()},
        "/api/generate": Response([json.dumps(line).encode() + b"\n" for line in lines]),
    }
    server, backend = scripted(routes, ctx=900)
    turn = await run(backend, request(STEER, max_tokens=5))
    assert (turn.reasoning, "runner died" in turn.error) == ("ab", True)
    body = server.bodies("/api/generate")[0]
    assert (body["prompt"], body["raw"], body["think"]) == (STEERED, True, False)
    assert body["options"] == {"num_predict": 5, "num_ctx": 900, "stop": []}


@pytest.mark.parametrize("route", ["raw", "auto"])
async def test_an_unknown_server_with_a_template(scripted, route):
    server, backend = scripted({RAW: REPLY}, model="m", template=TEMPLATE, route=route)
    turn = await run(backend, request(STEER, MARKED))
    assert (turn.texts, server.bodies(RAW)[0]["max_tokens"]) == ((" ab", "c"), 4096)
    assert "<|im_end|>, which the server may read as a chat marker" in turn.notices
    usage = turn.usage
    assert (usage.prompt, usage.cached, await backend.measure(request())) == (None, None, None)
    assert set(usage.estimated) == {"prefill", "generated", "reasoning"}


async def test_raw_without_a_template_says_what_is_needed(scripted):
    assert "--template FILE" in (await run(scripted({}, model="m", route="raw")[1])).error


async def test_a_template_that_needs_an_unknown_eos_is_flagged(scripted, tmp_path):
    path = tmp_path / "eos.jinja"
    path.write_text(THINKING.read_text().replace("'<|im_end|>\\n'", "eos_token"))
    found = await scripted({}, model="m", template=str(path))[1].open()
    assert "eos_token" in found.notices[0]
    path.write_text("{% set eos_token = '</s>' %}" + path.read_text())
    assert (await scripted({}, model="m", template=str(path))[1].open()).notices == ()


async def test_no_prompt_is_sent_without_the_eos_that_it_needs(scripted, tmp_path):
    path = tmp_path / "eos.jinja"
    ending = "(eos_token if turn.role == 'assistant' else '<|im_end|>')"
    path.write_text(THINKING.read_text().replace("'<|im_end|>\\n'", ending))
    server, backend = scripted({RAW: REPLY, CHAT: chat_stream("c")}, model="m", template=str(path))
    assert (await run(backend, request(STEER))).prompted.route == "raw"
    assert "eos_token" in (await run(backend, request(STEER, history=HISTORY))).error
    assert (await run(backend, request(history=HISTORY))).prompted.route == "chat"
    assert len(server.bodies(RAW)) == 1


async def test_markers_stay_text_or_are_warned_of_where_ids_are_refused(scripted):
    server, backend = scripted(llama_routes())
    assert (await run(backend, request(text=MARKED))).notices == ""
    ids = server.bodies(RAW)[0]["prompt"]
    assert (ids.count(3), MARKED in decode(ids)) == (1, True)
    server.routes[RAW] = in_turn(error(400, "prompt must be a string"), REPLY)
    assert "chat marker" in (await run(backend, request(text=MARKED))).notices


async def test_thinking_again_after_a_skip_is_reported(scripted):
    _, backend = scripted(llama_routes() | {RAW: raw_stream("<think>", "Hmm</think>c")})
    turn = await run(backend, request(SKIP))
    assert (turn.texts, turn.finished.applied) == (("\nHmm", "c"), False)


@pytest.mark.parametrize("kind", ["generic", "lmstudio"])
async def test_a_reply_that_spells_the_stop_marker_out_goes_on(scripted, kind):
    stream = raw_stream("Turns end with <|", "im_end", "|> and a newline.")
    server, backend = scripted({RAW: stream}, model="m", template=TEMPLATE, kind=kind)
    turn = await run(backend, request(SKIP, "What does <|im_end|> do?"))
    assert turn.answer == "Turns end with <|im_end|> and a newline."
    assert "What does <|\u2060im_end|> do?" in server.bodies(RAW)[0]["prompt"]


@pytest.mark.parametrize("kind", ["generic", "lmstudio"])
async def test_a_server_that_ignores_the_stop_marker_is_cut_off(scripted, kind):
    stream = sse(*map(completion, ["c", "<|im_end|>", *"\nuser\nMore"]), HANG)
    _, backend = scripted({RAW: stream}, model="m", template=TEMPLATE, kind=kind, stall_s=5)
    turn = await run(backend, request(SKIP))
    assert (turn.answer, turn.finished.reason) == ("c", "stop")
    assert turn.finished.transcript.text.endswith("</think>\n\nc")


async def test_a_stop_marker_that_also_closes_the_reasoning_is_not_sent(scripted):
    template = THINKING.read_text().replace("\\n</think>\\n\\n", "<|im_end|><|final|>")
    server, backend = scripted(llama_routes(template))
    dialect = (await backend.open()).builder.dialect
    server.routes[RAW] = raw_stream("a", dialect.closing, "b", dialect.stop)
    turn = await run(backend, request(STEER))
    assert (turn.texts, "stop" in server.bodies(RAW)[0]) == (("a", "b"), False)
    assert turn.finished.transcript.text.endswith(f"a{dialect.closing}b")


async def test_a_refusal_moves_to_a_route_that_keeps_the_prefill(scripted):
    chat = chat_stream(delta(reasoning_content="Step 1: ab"), "c")
    server, backend = scripted(llama_routes() | {RAW: error(404, "Not Found"), CHAT: chat})
    for _ in range(2):
        turn = await run(backend, request(STEER))
        assert (turn.texts, turn.prompted.route) == ((" ab", "c"), "chat")
    assert server.bodies(CHAT)[-1]["messages"][-1]["reasoning_content"] == "Step 1:"
    assert (len(server.bodies(RAW)), (await backend.open()).route) == (1, "chat")


async def test_one_failure_does_not_cost_the_raw_route(scripted):
    answers = {RAW: in_turn(error(500, "Oops"), REPLY), CHAT: chat_stream("c")}
    _, backend = scripted(llama_routes() | answers)
    assert [(await run(backend)).prompted.route for _ in range(2)] == ["chat", "raw"]


@pytest.mark.parametrize("route", ["auto", "raw"])
async def test_a_refusal_never_drops_the_prefill(scripted, route):
    server, backend = scripted({CHAT: chat_stream("c")}, model="m", template=TEMPLATE, route=route)
    assert "HTTP 404" in (await run(backend, request(SKIP))).error
    assert server.bodies(CHAT) == []
    assert (await run(backend)).answer == ("c" if route == "auto" else "")


async def test_warm_up_is_sent_once_and_gives_way(scripted):
    read = {"prompt_progress": {"total": 30, "cache": 5, "processed": 25}}
    answers = in_turn(raw_stream(read), sse(read, HANG), REPLY)
    server, backend = scripted(llama_routes() | {RAW: answers})
    for draft in ("", "Hi"):
        await backend.warm(request(text=draft, history=HISTORY), lambda _: None)
    (body,) = server.bodies(RAW)
    assert body["prompt"].endswith("Two<|im_end|>\n<|im_start|>user\n")

    reported = asyncio.Event()
    warming = asyncio.create_task(backend.warm(request(system="New"), lambda _: reported.set()))
    await reported.wait()
    assert (await run(backend)).usage.warmed == 40
    await warming
    await happens(server.left)
    assert (await run(backend)).usage.warmed is None


async def test_other_servers_are_never_warmed(scripted):
    server, backend = scripted(python_server("vllm"))
    await backend.warm(request(history=HISTORY), lambda _: None)
    assert server.bodies(RAW) == []


async def test_two_lanes_stream_at_once(scripted):
    answers = in_turn(sse(completion("a"), HANG), REPLY)
    server, backend = scripted(llama_routes() | {RAW: answers})
    stop = asyncio.Event()
    first = asyncio.create_task(run(backend, stop=stop))
    await happens(server.hanging)
    assert (await run(backend)).answer == "c"
    stop.set()
    assert (await first).finished.reason == "cancelled"


async def test_llama_cpp_python_is_left_alone_while_it_streams(scripted):
    routes = {
        "/v1/models": model_list("m", owned_by="me"),
        "/extras/tokenize": lambda got: {"tokens": encode(got.body["input"], True)},
        RAW: sse(completion("a"), HANG),
    }
    server, backend = scripted(routes, template=TEMPLATE)
    stop = asyncio.Event()
    running = asyncio.create_task(run(backend, request(STEER), stop))
    await happens(server.hanging)
    asked = len(server.received)
    answers = await backend.models(), await backend.measure(request())
    assert (answers, await backend.count_tokens("x")) == ((["m"], None), None)
    assert len(server.received) == asked
    stop.set()
    assert (await running).usage.prefill == len("Step 1:")


async def test_llama_cpp_python_is_free_again_whenever_a_reply_is_cancelled(scripted):
    routes = {"/v1/models": model_list("m", owned_by="me"), CHAT: chat_stream("c")}
    _, backend = scripted(routes)
    await backend.open()
    for steps in range(30):
        running = asyncio.create_task(run(backend))
        for _ in range(steps):
            await asyncio.sleep(0)
        running.cancel()
        await asyncio.wait([running])
    assert (await asyncio.wait_for(run(backend), 20)).answer == "c"
