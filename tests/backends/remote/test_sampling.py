"""Each server's spelling of the sampling settings, and the notices for those that it lacks."""

import json

import pytest

from tests.backends.remote.support import CHAT, EMPTY_SKIP, RAW, TEMPLATE, request, run
from tests.support.scripted_server import Response, chat_stream, error, raw_stream
from thinkchat.backends.remote.kinds import KINDS
from thinkchat.core.settings import Sampling

ALL = {
    "temperature": 0.6,
    "top_p": 0.9,
    "top_k": 20,
    "min_p": 0.05,
    "repeat_penalty": 1.1,
    "seed": 7,
    "max_tokens": 9,
    "presence_penalty": 1.5,
    "frequency_penalty": 0.25,
}
DONE = Response([json.dumps({"response": "c", "done": True}).encode()])
ROUTES = {CHAT: chat_stream("c"), RAW: raw_stream("c"), "/api/chat": DONE, "/api/generate": DONE}
LONG = {"repeat_penalty": "repetition_penalty"}
LOCAL_ONLY = dict.fromkeys(["top_k", "min_p", "repeat_penalty"])
# Where a server's name differs from ours. None: it has no such setting.
NAMES = {
    "generic": LONG,
    "thinkchat": {},
    "llama-server": {},
    "llama-cpp-python": {},
    "lmstudio": {},
    "ollama": {"max_tokens": "num_predict"},
    "vllm": LONG,
    "sglang": LONG,
    "tabbyapi": LONG | {"seed": None},
    "koboldcpp": {"frequency_penalty": None},
    "omlx": LONG,
    "mlx-lm": LONG,
    "openrouter": LONG,
    "deepseek": LOCAL_ONLY | {"seed": None},
    "kimi": LOCAL_ONLY | {"seed": None},
    "mistral": LOCAL_ONLY | {"seed": "random_seed"},
    "openai": LOCAL_ONLY | {"max_tokens": "max_completion_tokens"},
    "groq": LOCAL_ONLY | {"presence_penalty": None, "frequency_penalty": None},
    "dashscope": LOCAL_ONLY,
}
CASES = [(kind, "chat") for kind in KINDS] + [(kind, "raw") for kind in KINDS if KINDS[kind].raw]


@pytest.mark.parametrize(("kind", "route"), CASES)
async def test_every_setting_is_sent_or_named_in_a_notice(scripted, kind, route):
    template = TEMPLATE if route == "raw" else None
    server, backend = scripted(ROUTES, model="m", kind=kind, route=route, template=template)
    turn = await run(backend, request(**ALL))
    assert turn.finished.reason == "stop"
    (body,) = [each.body for each in server.received if each.path in ROUTES]
    body = body.get("options", body)
    lost = []
    for name in Sampling.__struct_fields__:
        if spelled := NAMES[kind].get(name, name):
            assert body[spelled] == ALL[name]
        else:
            assert name not in body
            lost.append(name)
    assert (f"no such setting: {', '.join(lost)}." in turn.notices) == bool(lost)


@pytest.mark.parametrize(("kind", "off"), [("sglang", -1), ("vllm", -1), ("llama-server", 0)])
async def test_top_k_is_switched_off_in_the_servers_own_way(scripted, kind, off):
    server, backend = scripted(ROUTES, model="m", kind=kind)
    await run(backend, request(top_k=0))
    assert server.bodies(CHAT)[0]["top_k"] == off


async def test_an_unknown_server_gets_both_spellings_and_no_promise(scripted):
    server, backend = scripted(ROUTES, model="m")
    assert (await run(backend, request(top_p=0.5))).notices == ""
    assert (
        "may ignore it: repeat_penalty" in (await run(backend, request(repeat_penalty=2))).notices
    )
    assert {"repeat_penalty": 2, "repetition_penalty": 2}.items() <= server.bodies(CHAT)[1].items()


async def test_deepseek_ignores_sampling_while_it_thinks(scripted):
    _, backend = scripted(ROUTES, model="m", kind="deepseek")
    turn = await run(backend, request(temperature=0.2, max_tokens=5))
    assert turn.notices.endswith("while the model thinks: temperature.")
    assert (await run(backend, request(EMPTY_SKIP, temperature=0.2))).notices == ""
    off = {"thinking": {"type": "disabled"}}
    _, backend = scripted(ROUTES, model="m", kind="deepseek", extra_body=off)
    assert (await run(backend, request(temperature=0.2))).notices == ""


@pytest.mark.parametrize(("version", "warned"), [("0.24.0", True), ("0.33.2", False)])
async def test_an_older_ollama_may_ignore_penalties(scripted, version, warned):
    _, backend = scripted(ROUTES | {"/api/version": {"version": version}}, model="m")
    turn = await run(backend, request(presence_penalty=1.5, top_k=3))
    assert turn.notices.endswith(": presence_penalty.") == warned


async def test_sglangs_raw_route_says_that_it_has_its_own_temperature(scripted):
    profile = {"model": "m", "kind": "sglang", "template": TEMPLATE}
    _, backend = scripted(ROUTES, **profile)
    assert "at temperature 1" in (await run(backend)).notices
    assert (await run(backend, request(temperature=0.6))).notices == ""
    _, backend = scripted(ROUTES, extra_body={"temperature": 0.6}, **profile)
    assert (await run(backend)).notices == ""


def refusing(**complaints):
    def answer(got):
        said = [text for name, text in complaints.items() if name in got.body]
        return error(400, said[0]) if said else chat_stream("c")

    return {CHAT: answer}


@pytest.mark.parametrize(
    ("kind", "complaint"),
    [
        ("openai", "Unsupported value: 'temperature' does not support 0.2 with this model."),
        ("openai", "Unsupported parameter: 'temperature' is not supported with this model."),
        ("kimi", "invalid temperature: only 1 is allowed for this model"),
    ],
)
async def test_a_setting_that_the_model_refuses_is_left_out_and_named(scripted, kind, complaint):
    server, backend = scripted(refusing(temperature=complaint), model="m", kind=kind)
    for _ in range(2):
        turn = await run(backend, request(temperature=0.2, top_p=0.5))
        assert (turn.answer, turn.notices.endswith("this model: temperature.")) == ("c", True)
    assert ["temperature" in body for body in server.bodies(CHAT)] == [True, False, False]
    assert server.bodies(CHAT)[-1]["top_p"] == 0.5


async def test_a_value_out_of_range_is_an_error(scripted):
    routes = refusing(temperature="Invalid 'temperature': expected a value <= 2, but got 3.")
    turn = await run(scripted(routes, model="m", kind="openai")[1], request(temperature=3))
    assert "expected a value <= 2" in turn.error


async def test_a_gateway_to_openai_is_given_the_newer_name_of_the_limit(scripted):
    said = "Unsupported parameter: 'max_tokens' is not supported. Use 'max_completion_tokens'."
    server, backend = scripted(refusing(max_tokens=said), model="m")
    turn = await run(backend, request(max_tokens=9))
    assert (turn.answer, turn.notices) == ("c", "")
    assert server.bodies(CHAT)[-1]["max_completion_tokens"] == 9
