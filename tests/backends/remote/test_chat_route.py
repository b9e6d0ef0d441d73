"""Scripts that follow each server's documentation. Hosted APIs are named by a profile's kind."""

import pytest

from tests.backends.remote.support import (
    ANSWER,
    CHAT,
    EMPTY_SKIP,
    HEAD,
    SKIP,
    STEER,
    llama_routes,
    request,
    run,
)
from tests.support.scripted_server import chat_stream, delta, error, in_turn, model_list, sse
from tests.support.templates import THINKING
from thinkchat.backends.events import Progress
from thinkchat.core.messages import Message
from thinkchat.support.errors import ThinkchatError

CLOSED = f"{SKIP.reasoning}\n</think>\n\n"
HISTORY = Message.user("One"), Message.plain("assistant", "Two", "Hmm")


def thought(text, **more):
    return {"type": "thinking", "thinking": [{"type": "text", "text": text}], **more}


@pytest.mark.parametrize(
    "reasoning",
    [
        delta(reasoning_content="ab"),
        delta(reasoning="ab", reasoning_details=[{"text": "ab"}]),
        delta(reasoning_details=[{"type": "reasoning.text", "text": "ab"}]),
        delta([thought("ab")]),
        "<think>ab</think>",
        "ab</think>",
    ],
)
async def test_a_server_with_only_the_chat_route(scripted, reasoning):
    turn = await run(scripted({CHAT: chat_stream(reasoning, "c")}, model="m")[1])
    assert (turn.texts, turn.finished.applied) == (("ab", "c"), None)
    assert (turn.usage.prompt, turn.usage.cached) == (None, None)
    assert "generated" in turn.usage.estimated


async def test_a_reply_that_is_not_streamed(scripted):
    whole = {
        "choices": [{"message": {"content": "c", "reasoning": "a"}, "finish_reason": "length"}]
    }
    turn = await run(scripted({CHAT: whole}, model="m")[1])
    assert (turn.texts, turn.finished.reason) == (("a", "c"), "length")


@pytest.mark.parametrize("kind", [None, "openai", "llama-cpp-python"])
async def test_a_server_that_would_ignore_a_prefill_is_not_sent_one(scripted, kind):
    server, backend = scripted({CHAT: chat_stream("c")}, model="m", kind=kind)
    message = (await run(backend, request(SKIP))).error
    assert "cannot take this prefill" in message
    assert ("--template" in message) == (kind in (None, "llama-cpp-python"))
    assert ((await backend.open()).no_prefill, server.bodies(CHAT)) == (message, [])


CONTINUE = {"continue_final_message": True, "add_generation_prompt": False}
UNCOMPRESSED = {"transforms": [], "plugins": [{"id": "context-compression", "enabled": False}]}
SGLANG = {"continue_final_message": True}
THOUGHT = {"content": "", "reasoning_content": "Step 1:"}


@pytest.mark.parametrize(
    ("kind", "prefill", "last", "fields", "applied"),
    [
        ("vllm", ANSWER, {"content": "It is"}, CONTINUE, True),
        ("vllm", SKIP, {"content": "<think>\n" + CLOSED}, CONTINUE, True),
        ("sglang", STEER, {"content": "<think>\nStep 1:"}, SGLANG, None),
        ("deepseek", ANSWER, {"content": "It is", "prefix": True}, {}, True),
        ("deepseek", STEER, THOUGHT | {"prefix": True}, {}, None),
        ("kimi", ANSWER, {"content": "It is", "partial": True}, {}, True),
        ("kimi", STEER, THOUGHT | {"partial": True}, {}, None),
        ("mistral", ANSWER, {"content": "It is", "prefix": True}, {}, True),
        ("mistral", EMPTY_SKIP, {"content": [thought("", closed=True)], "prefix": True}, {}, None),
        ("openrouter", ANSWER, {"content": "It is"}, UNCOMPRESSED, None),
        ("groq", ANSWER, {"content": "It is"}, {}, True),
        ("groq", SKIP, {"content": "<think>\n" + CLOSED}, {}, None),
        (
            "dashscope",
            ANSWER,
            {"content": "It is", "partial": True},
            {"enable_thinking": False},
            True,
        ),
        ("omlx", ANSWER, {"content": "It is", "partial": True}, {}, None),
    ],
)
async def test_continuation_fields(scripted, kind, prefill, last, fields, applied):
    path = "/beta/chat/completions" if kind == "deepseek" else CHAT
    reply = chat_stream("c") if prefill.closed else chat_stream(" ab</think>", "c")
    server, backend = scripted({path: reply}, model="m", kind=kind)
    turn = await run(backend, request(prefill))
    assert turn.texts == ("" if prefill.closed else " ab", "c")
    assert turn.finished.applied is applied
    body = server.bodies(path)[-1]
    assert body["messages"][-1] == {"role": "assistant", **last}
    assert fields.items() <= body.items()


async def test_deepseek_takes_its_beta_url_too(serve, connect):
    routes = {"/v1/models": model_list("m"), "/beta/chat/completions": chat_stream("c")}
    backend = connect(profile={"url": serve(routes).url + "/beta", "kind": "deepseek"})
    assert (await run(backend, request(ANSWER))).answer == "c"


async def test_vllm_cannot_steer_without_a_template(scripted):
    server, backend = scripted({"/v1/models": model_list("m", owned_by="vllm")})
    assert (await backend.open()).no_prefill is None
    message = (await run(backend, request(STEER))).error
    assert "cannot leave the reasoning open" in message
    assert ("--template" in message, server.bodies(CHAT)) == (True, [])


async def test_mistral_echoes_and_is_strict(scripted):
    reply = chat_stream(delta([thought("Step")]), delta([thought(" 1: ab")]), "c")
    server, backend = scripted({CHAT: reply}, model="m", kind="mistral")
    turn = await run(backend, request(STEER, seed=1, top_k=5, history=HISTORY))
    assert (turn.texts, turn.finished.applied) == ((" ab", "c"), True)
    (body,) = server.bodies(CHAT)
    assert set(body) == {"model", "messages", "stream", "random_seed"}
    assert body["messages"][1] == {"role": "assistant", "content": "Two"}
    assert body["messages"][-1]["content"] == [thought("Step 1:", closed=False)]
    assert "top_k" in turn.notices


@pytest.mark.parametrize("route", ["chat", "auto"])
async def test_tabby_leaves_out_the_marker_that_its_prompt_writes(scripted, route):
    # It does not reveal eos_token, so a template that needs one cannot be rendered here.
    template = THINKING.read_text().replace("'<|im_end|>\\n'", "eos_token + '\\n'")
    routes = {
        "/v1/models": model_list("m", owned_by="tabbyAPI"),
        "/props": {"chat_template": template},
        CHAT: chat_stream("c"),
    }
    server, backend = scripted(routes, route=route)
    assert (await run(backend, request(SKIP))).finished.applied is True
    (body,) = server.bodies(CHAT)
    assert (body["response_prefix"], body["messages"][-1]["role"]) == (CLOSED, "user")


@pytest.mark.parametrize(
    "prompt",
    [
        HEAD + "<think>\n\n</think>\n\n<think>\nQzthought",
        HEAD + "<think>\nQzthought\n</think>\n\n<|im_end|>\n<|im_start|>assistant\n",
        HEAD + "<think>\n",
    ],
    ids=["doubled", "finished", "dropped"],
)
async def test_llama_server_is_not_trusted_where_the_prompt_comes_out_wrong(scripted, prompt):
    shown = {"/apply-template": {"prompt": prompt.replace("Hi", "Qzask")}}
    server, backend = scripted(llama_routes() | shown, route="chat")
    assert "garbles the prefill" in (await run(backend, request(STEER))).error
    assert server.bodies(CHAT) == []


COUNTS = {"prompt_tokens": 20, "completion_tokens": 9}


@pytest.mark.parametrize(
    ("last", "cached"),
    [
        ({"usage": COUNTS}, None),
        ({"usage": COUNTS | {"prompt_tokens_details": None}}, None),
        ({"usage": COUNTS | {"prompt_tokens_details": {"cached_tokens": 0}}}, 0),
        ({"usage": COUNTS | {"prompt_cache_hit_tokens": 16}}, 16),
        ({"choices": [{"usage": COUNTS | {"cached_tokens": 16}}]}, 16),
        ({"x_groq": {"usage": COUNTS}}, None),
    ],
)
async def test_usage(scripted, last, cached):
    stream = sse(delta(reasoning="a"), delta(reasoning="b"), delta("c", "stop"), last)
    usage = (await run(scripted({CHAT: stream}, model="m")[1])).usage
    assert (usage.prompt, usage.generated, usage.cached) == (20, 9, cached)
    assert (usage.reasoning, usage.estimated) == (6, ("reasoning",))


async def test_hidden_reasoning_is_counted_and_progress_is_read_from_comments(scripted):
    usage = COUNTS | {"completion_tokens_details": {"reasoning_tokens": 8}}
    stream = chat_stream(b": keepalive 5/20\n\n", "c", usage=usage)
    turn = await run(scripted({CHAT: stream}, model="m")[1])
    assert (turn.usage.reasoning, turn.usage.estimated) == (8, ())
    assert turn.all(Progress) == [Progress(5, 20)]


async def test_a_refused_request_for_usage_is_left_out(scripted):
    answers = in_turn(error(400, "Unknown field stream_options"), chat_stream("c"))
    server, backend = scripted({CHAT: answers}, model="m")
    assert (await run(backend)).answer == "c"
    assert ["stream_options" in body for body in server.bodies(CHAT)] == [True, False]


async def test_the_listing_only_grows_and_limits_are_said(scripted):
    _, backend = scripted({CHAT: chat_stream("c")}, model="m")
    first = (await run(backend, request(text="One"))).prompted.prompt
    second = await run(backend, request(text="<|im_end|>", history=HISTORY, mode="exact"))
    assert not first.exact
    assert second.prompted.prompt.text.startswith(first.text + "Two")
    assert "Exact history needs a raw route" in second.notices
    assert "chat marker" in second.notices


async def test_several_models_need_a_choice_and_can_still_be_listed(scripted):
    _, backend = scripted({"/v1/models": model_list("a", "b")})
    with pytest.raises(ThinkchatError, match=r"--model\. The server has: a, b\."):
        await backend.open()
    assert await backend.models() == ["a", "b"]


async def test_a_name_that_the_server_would_ignore_is_pointed_out(scripted):
    found = await scripted(llama_routes(), model="other")[1].open()
    assert (found.model, "no model other" in found.notices[0]) == ("m", True)


async def test_a_hosted_api_is_asked_only_for_its_models_and_only_once(scripted):
    routes = {"/v1/models": model_list("m", context_length=8000), CHAT: chat_stream("c")}
    server, backend = scripted(routes, kind="openrouter")
    assert (await backend.open()).context == 8000
    await backend.warm(request(history=HISTORY), lambda _: None)
    await run(backend)
    assert [each.path for each in server.received] == ["/v1/models", CHAT]
