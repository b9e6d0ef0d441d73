"""What sets one server apart, on scripts that follow its source or its documentation."""

import json

import pytest

from tests.backends.remote.support import (
    ANSWER,
    CHAT,
    EMPTY_SKIP,
    RAW,
    SKIP,
    STEER,
    TEMPLATE,
    decode,
    encode,
    request,
    run,
)
from tests.backends.remote.test_raw_route import HISTORY, REPLY, WITH_BOS, python_server
from tests.support.scripted_server import (
    Response,
    chat_stream,
    delta,
    error,
    in_turn,
    json_response,
    model_list,
    raw_stream,
)
from tests.support.templates import PLAIN, THINKING
from thinkchat.backends.remote.kinds import hosted_kind
from thinkchat.core.messages import Message, ToolCall, ToolResult
from thinkchat.core.prefill import Prefill
from thinkchat.prompt.template import Template

WITH_EOS = THINKING.read_text().replace("'<|im_end|>\\n'", "eos_token + '\\n'")
# The model opens the block itself, as Gemma 4 and Qwen3 do.
SELF_OPENED = THINKING.read_text().partition("{%- if add_generation_prompt %}")[0] + (
    "{%- if add_generation_prompt %}{{- '<|im_start|>assistant\\n' }}{%- endif %}"
)
CHANNELS = SELF_OPENED.replace("</think>", "<channel|>").replace("<think>", "<|channel>thought")
OVERFLOWS = {
    "sglang": "Requested token count exceeds the model's maximum context length of {0} tokens. You "
    "requested a total of {3} tokens: {1} tokens from the input messages and {2} tokens for the "
    "completion.",
    "vllm": "This model's maximum context length is {0} tokens. However, you requested {3} tokens "
    "({1} in the messages, {2} in the completion).",
}


@pytest.mark.parametrize("owner", OVERFLOWS)
@pytest.mark.parametrize(("limit", "reserved"), [(300, 0), (500, 40)])
async def test_a_limit_below_the_cards_is_learnt_from_the_error(scripted, owner, limit, reserved):
    def complete(got):
        used = len(encode(got.body["prompt"], got.body.get("add_special_tokens", True))) + reserved
        asked = got.body["max_tokens"]
        said = OVERFLOWS[owner].format(limit, used, asked, used + asked)
        return json_response({"message": said}, 400) if used + asked > limit else REPLY

    server, backend = scripted(python_server(owner, **{RAW: complete}))
    for text in ("Hi", "Hello again"):
        assert (await run(backend, request(STEER, text))).answer == "c"
    assert (len(server.bodies(RAW)), (await backend.open()).context) == (3, limit)
    assert server.bodies(RAW)[-1]["max_tokens"] > limit - reserved - 60
    assert "too small a context" in (await run(backend, request(text="x" * 600))).error
    assert len(server.bodies(RAW)) == 4


async def test_sglang_keeps_special_tokens_when_it_spells_the_cached_start(scripted):
    def detokenize(got):
        skips = got.body.get("skip_special_tokens", True)
        return {"text": decode([each for each in got.body["tokens"] if each > 3 or not skips])}

    usage = {"prompt_tokens": 30, "prompt_tokens_details": {"cached_tokens": 7}}
    routes = {
        "/tokenizer_info": {"chat_template": WITH_BOS, "bos_token": "<s>"},
        "/detokenize": detokenize,
        RAW: raw_stream("c", usage=usage),
    }
    prompt = (await run(scripted(python_server("sglang", **routes))[1])).prompted.prompt
    assert prompt.text[: prompt.cached_end] == "<s><|im_start|>user\n"


def ollama(template, rendered_with=None, **last):
    def lines(*values):
        return Response([json.dumps(each).encode() + b"\n" for each in values])

    def chat(got):
        if got.body.get("_debug_render_only"):
            text = Template(rendered_with or template, eos="<|im_end|>").render(
                got.body["messages"]
            )
            return {"_debug_info": {"rendered_template": text}}
        message = {"thinking": "a", "content": "c"}
        return lines({"message": message, "done": True} | last)

    return {
        "/v1/models": model_list("m", owned_by="library"),
        "/api/version": {"version": "0.34.0"},
        "/api/show": {"template": template, "capabilities": ["thinking"]},
        "/api/chat": chat,
        "/api/generate": lines({"response": "thought\nac", "done": True} | last),
    }


async def test_ollama_chats_without_a_prefill_where_raw_would_drop_the_markers(scripted):
    _, backend = scripted(ollama(CHANNELS))
    plain, skip, steer = [await run(backend, request(each)) for each in (None, SKIP, STEER)]
    assert (plain.prompted.route, plain.texts, plain.notices) == ("chat", ("a", "c"), "")
    assert (skip.prompted.route, skip.notices) == ("raw", "")
    assert "drops this model's reasoning markers" in steer.error
    assert "drops this" in (await run(scripted(ollama(CHANNELS), route="raw")[1])).error
    assert (await run(scripted(ollama(SELF_OPENED))[1])).prompted.route == "raw"


@pytest.mark.parametrize("route", ["raw", "chat"])
async def test_ollama_reports_cached_tokens(scripted, route):
    routes = ollama(SELF_OPENED, prompt_eval_count=30, prompt_eval_cached_count=21)
    usage = (await run(scripted(routes, route=route)[1])).usage
    assert (usage.prompt, usage.cached) == (30, 21)


@pytest.mark.parametrize("its_own", [None, THINKING.read_text().replace("im_start", "turn")])
async def test_ollama_shows_its_eos_token_in_a_rendering(scripted, its_own):
    server, backend = scripted(ollama(WITH_EOS, its_own))
    assert ((await backend.open()).no_prefill, server.bodies("/api/chat")) == (None, [])
    turn = await run(backend, request(SKIP, history=HISTORY))
    assert (turn.prompted.route, turn.finished.applied) == ("raw", True)
    assert "Two<|im_end|>\n" in turn.prompted.prompt.text
    # It goes on rendering only where its prompt is not the template's.
    assert (len(server.bodies("/api/chat")) == 1) == (its_own is None)


async def test_ollamas_own_renderer_takes_no_arguments(scripted):
    routes = ollama("{{ .Prompt }}", SELF_OPENED)
    turn = await run(scripted(routes, template_args='{"effort": "high"}')[1], request(SKIP))
    assert (turn.prompted.route, "no template arguments: effort" in turn.notices) == ("raw", True)


@pytest.mark.parametrize("readable", [True, False])
async def test_ollama_takes_the_arguments_of_a_past_call_as_an_object(scripted, readable):
    arguments = '{"a": 1}' if readable else "[" * 100_000
    called = Message("assistant", (ToolCall("1", "f", arguments),))
    history = Message.user("One"), called, Message("tool", (ToolResult("1", "Sun"),))
    server, backend = scripted(ollama(SELF_OPENED), route="chat")
    assert (await run(backend, request(history=history))).texts == ("a", "c")
    (call,) = server.bodies("/api/chat")[-1]["messages"][1]["tool_calls"]
    assert call["function"]["arguments"] == ({"a": 1} if readable else {"arguments": arguments})


async def test_koboldcpp_is_never_left_to_cut_a_prompt(scripted):
    routes = {
        "/v1/models": model_list("m", owned_by="koboldcpp"),
        "/props": {"chat_template": SELF_OPENED, "default_generation_settings": {"n_ctx": 500}},
        "/api/extra/tokencount": lambda got: {
            "ids": encode(got.body["prompt"], got.body["special"])
        },
        RAW: REPLY,
    }
    server, backend = scripted(routes)
    for limit in (None, 400):
        turn = await run(backend, request(STEER, "x" * 300, max_tokens=limit))
        body = server.bodies(RAW)[-1]
        assert turn.usage.prompt == len(encode(body["prompt"], True))
        assert (490 < turn.usage.prompt + body["max_tokens"] <= 500, body["render_special"]) == (
            True,
            True,
        )
    assert "a context of 500" in (await run(backend, request(text="x" * 500))).error
    assert len(server.bodies(RAW)) == 2


MLX = {
    "/v1/models": model_list("a", "b", object="model", created=1),
    "/health": {"status": "ok"},
    CHAT: chat_stream(delta(reasoning="a"), "c"),
    RAW: REPLY,
}


async def test_mlx_lm_is_recognised_and_keeps_its_model(scripted):
    server, backend = scripted(MLX)
    asked = request()
    turn = await run(backend, asked.replace(settings=asked.settings.replace(logprobs=20)))
    assert ((await backend.open()).place[:6], turn.texts) == ("mlx-lm", ("a", "c"))
    (body,) = server.bodies(CHAT)
    assert (body["model"], body["max_tokens"], "logprobs" in body) == (
        "default_model",
        32768,
        False,
    )


async def test_mlx_lm_chats_where_the_model_would_open_the_block(scripted, tmp_path):
    (path := tmp_path / "own.jinja").write_text(SELF_OPENED)
    _, backend = scripted(MLX, template=str(path))
    turns = [await run(backend, request(each)) for each in (None, STEER)]
    assert [each.prompted.route for each in turns] == ["chat", "raw"]
    assert ["not --template" in each.notices for each in turns] == [True, False]
    for template in (TEMPLATE, str(PLAIN)):
        assert (await run(scripted(MLX, template=template)[1])).prompted.route == "raw"


@pytest.mark.parametrize("loaded", [{"id": "b"}, error(503, "No models are currently loaded")])
async def test_tabby_names_its_loaded_model(scripted, loaded):
    routes = {"/v1/models": model_list("a", "b", owned_by="tabbyAPI"), "/v1/model": loaded}
    server, backend = scripted(routes | {CHAT: chat_stream("c")})
    turn = await run(backend)
    if isinstance(loaded, dict):
        assert server.bodies(CHAT)[0]["model"] == "b"
    else:
        assert "--model. The server has: a, b." in turn.error


async def test_omlx(scripted):
    alive = {"model": "keepalive", "choices": [{"delta": {"content": ""}}]}
    loading = error(409, "The model is loading", retry_after="0")
    routes = {
        "/v1/models": model_list("m", owned_by="omlx", max_model_len=900),
        CHAT: in_turn(loading, chat_stream(alive, delta(reasoning_content="a"), "c")),
        RAW: REPLY,
    }
    server, backend = scripted(routes)
    history = Message.user("One"), Message.plain("assistant", "Two", "Hmm")
    assert (await run(backend, request(history=history))).texts == ("a", "c")
    body = server.bodies(CHAT)[-1]
    assert (body["messages"][1]["reasoning_content"], body["return_progress"]) == ("Hmm", True)
    assert body["chat_template_kwargs"]["enable_thinking"] is True
    server, backend = scripted(routes, template=TEMPLATE)
    assert (await run(backend, request(STEER))).answer == "c"
    assert ((await backend.open()).context, "max_tokens" in server.bodies(RAW)[0]) == (900, False)


DISABLED = {"thinking": {"type": "disabled"}}
SWITCHES = {"deepseek": DISABLED, "kimi": DISABLED, "dashscope": {"enable_thinking": False}}
BETA = "/beta/chat/completions"
HOSTED = {CHAT: chat_stream("c"), BETA: chat_stream("c")}


@pytest.mark.parametrize("kind", SWITCHES)
@pytest.mark.parametrize("prefill", [SKIP, EMPTY_SKIP, ANSWER])
async def test_a_skip_uses_the_documented_switch(scripted, kind, prefill):
    server, backend = scripted(HOSTED, model="m", kind=kind)
    turn = await run(backend, request(prefill))
    assert (turn.texts, turn.finished.applied) == (("", "c"), True)
    sent = server.received[-1]
    assert SWITCHES[kind].items() <= sent.body.items()
    assert sent.body["messages"][-1]["content"] == (prefill.answer or "Hi")
    assert (sent.path == BETA) == (kind == "deepseek" and prefill is ANSWER)
    assert ("the text of the skip was not sent" in turn.notices) == (prefill is SKIP)


@pytest.mark.parametrize("kind", SWITCHES)
async def test_the_models_own_thought_is_not_lost_to_the_switch(scripted, kind):
    server, backend = scripted(HOSTED, model="m", kind=kind)
    asked = request(Prefill("So 42.", True)).replace(
        resumes=Message.plain("assistant", "", "So 42.")
    )
    assert (await run(backend, asked)).answer == "c"
    assert "So 42." in str(server.received[-1].body["messages"][-1])


async def test_a_model_that_refuses_the_switch_gets_the_prefix(scripted):
    answers = in_turn(error(400, "thinking cannot be disabled"), chat_stream("c"))
    server, backend = scripted({CHAT: answers}, model="m", kind="kimi")
    assert (await run(backend, request(SKIP))).finished.applied is None
    body = server.bodies(CHAT)[-1]
    assert ("thinking" in body, body["messages"][-1]["partial"]) == (False, True)


async def test_dashscope_cannot_steer(scripted):
    turn = await run(scripted(HOSTED, model="m", kind="dashscope")[1], request(STEER))
    assert "cannot leave the reasoning open" in turn.error


def test_regional_hosts_are_recognised():
    hosts = "eu.api.openai.com", "cn-hongkong.dashscope.aliyuncs.com", "notopenrouter.ai"
    assert [kind and kind.label for kind in map(hosted_kind, hosts)] == [
        "OpenAI",
        "DashScope",
        None,
    ]
