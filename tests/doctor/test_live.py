"""The live checks against servers that fail in one way each, and then against real ones."""

import re

import httpx
import pytest

from tests.backends.remote.support import CHAT, RAW, decode, llama_routes
from tests.backends.remote.test_real_others import GO_TEMPLATE
from tests.support.chatting import embedded, sampled
from tests.support.scripted_server import (
    Response,
    ScriptedServer,
    chat_stream,
    delta,
    error,
    model_list,
    raw_stream,
)
from tests.support.servers import LLAMA_BUILDS, llama_server, ollama_server
from tests.support.templates import OWN, PLAIN, THINKING
from thinkchat.backends.pool import make_backend
from thinkchat.core.config import Config, Profile
from thinkchat.core.settings import Settings, Source
from thinkchat.doctor.live import CHECKS, findings
from thinkchat.support.text import common_prefix

HEADER, OPENED = "<|im_start|>assistant\n", "<|im_start|>assistant\n<think>\n"
TOOLS = OWN / "tools.jinja"
CALL = '<tool_call>\n{"name": "get_weather", "arguments": {"city": "Oslo"}}\n</tool_call>'
PREFILLS = ("answer", "steer", "skip", "budget")


async def checked(source, config=None, hosted=False, history="template"):
    backend = make_backend(source, config or Config())
    try:
        settings = Settings(history=history, source=source)
        return {each.check: each async for each in findings(backend, settings, hosted)}
    finally:
        await backend.close()


def outcomes(found, *names):
    return [found[name].outcome for name in names or CHECKS]


def able(prompt):
    """A model that does as it is asked, with whatever it can see."""
    turn = prompt.rpartition(HEADER)[2]
    if turn.endswith("734"):
        return ", 735, 736"
    seen = re.search(r"6204|518|734", prompt)
    answer = CALL if "get_weather" in prompt else seen[0] if seen else "1, 2, 3"
    thinks = "<think>" in turn and "</think>" not in turn
    return f" So I say {answer} and no more.\n</think>\n\n{answer}" if thinks else answer


def as_sent(prompt):
    return prompt


def dropped(prompt):
    return prompt.rpartition(HEADER)[0] + OPENED


def as_a_past_turn(prompt):
    return prompt if prompt.endswith(OPENED) else f"{prompt}<|im_end|>\n{HEADER}"


def raw_server(model=able, passed=as_sent, template=TOOLS, cache="kept", probability=0.6):
    """A llama-server with a token for each character. `passed` is what the model gets to see."""
    held = [""]

    def complete(received):
        prompt = received.body["prompt"]
        prompt = passed(prompt if isinstance(prompt, str) else decode(prompt))
        usage = {"prompt_tokens": len(prompt), "completion_tokens": 1}
        if cache != "untold":
            reused = common_prefix(held[0], prompt) if cache == "kept" else 0
            usage["prompt_tokens_details"] = {"cached_tokens": reused}
        held[0] = prompt
        words = re.findall(r"\s*\S+", model(prompt))
        if received.body.get("logprobs") and probability:
            words = [sampled(word, probability) for word in words]
        return raw_stream(*words, usage=usage)

    return ScriptedServer(llama_routes(template.read_text()) | {RAW: complete})


async def on_raw(hosted=False, **behaviour):
    with raw_server(**behaviour) as server:
        return await checked(Source(url=server.url), hosted=hosted)


async def on_chat(reply, kind="deepseek"):
    """`reply` gets the messages. thinkchat trusts this kind to continue an answer."""

    def complete(received):
        made = reply(received.body["messages"])
        return made if isinstance(made, Response) else chat_stream(*made)

    routes = {"/v1/models": model_list("m"), CHAT: complete, "/beta/chat/completions": complete}
    with ScriptedServer(routes) as server:
        config = Config(profiles={"p": Profile(server.url, kind=kind)})
        return await checked(Source(profile="p"), config)


async def test_a_sound_server_passes_everything():
    assert outcomes(await on_raw()) == ["works"] * len(CHECKS)


async def test_a_dropped_prefill_fails_although_the_prompt_was_ours():
    found = await on_raw(passed=dropped)
    assert outcomes(found, "reply", *PREFILLS) == ["works"] + ["fails"] * 4
    assert all(found[name].remedy for name in PREFILLS)


async def test_a_prefill_that_becomes_a_past_turn_fails():
    found = await on_raw(passed=as_a_past_turn)
    assert outcomes(found, "answer", "steer") == ["fails"] * 2
    assert "not as the start of its own turn" in found["answer"].detail


async def test_a_weak_model_is_not_blamed_on_the_server():
    def babble(prompt):
        return " " + "la " * (len(prompt) % 7) + "abcdefghijk"[len(prompt) % 11]

    found = await on_raw(model=babble)
    assert outcomes(found, "reply", "answer", "steer", "skip", "tools") == ["unknown"] * 5


async def test_a_dropped_prefill_shows_even_with_a_weak_model():
    found = await on_raw(model=lambda prompt: f"la {len(prompt) % 7}", passed=dropped)
    assert outcomes(found, "reply", "answer", "steer", "skip") == ["unknown", *["fails"] * 3]


async def test_a_chat_route_that_ignores_the_last_message_fails():
    def reply(messages):
        answer = able(messages[1]["content"])
        return [delta(reasoning_content=f"{word} ") for word in "a b c d e f".split()] + [answer]  # noqa: SIM905

    found = await on_chat(reply)
    assert outcomes(found, "reply", *PREFILLS) == ["works"] + ["fails"] * 4
    assert "--route raw" in found["answer"].remedy


async def test_a_server_that_cannot_prefill_says_what_to_do():
    found = await on_chat(lambda messages: [able(messages[-1]["content"])], "generic")
    assert outcomes(found, *PREFILLS) == ["fails"] * 4
    assert "--template FILE" in found["skip"].remedy
    assert "came back as text" in found["tools"].detail


async def test_a_server_that_refuses_a_prefill_is_quoted_beside_the_remedy():
    def reply(messages):
        refusal = error(400, "The last message must be the user's")
        return [able(messages[-1]["content"])] if messages[-1]["role"] == "user" else refusal

    found = (await on_chat(reply))["answer"]
    assert found.outcome == "fails" and "must be the user's" in found.detail
    assert "--route raw" in found.remedy


async def test_a_model_that_does_not_reason():
    found = await on_raw(template=PLAIN)
    assert outcomes(found, *PREFILLS, "tools") == ["works"] + ["does not apply"] * 4


@pytest.mark.parametrize(
    ("behaviour", "outcome", "words"),
    [
        ({"cache": "lost"}, "fails", "Turn on the server's prompt cache"),
        ({"cache": "lost", "hosted": True}, "unknown", "only long prompts"),
        ({"cache": "untold"}, "unknown", "does not say"),
        ({"template": OWN / "moving_system.jinja"}, "fails", "--history exact"),
    ],
)
async def test_a_cache_that_is_not_reused(behaviour, outcome, words):
    found = (await on_raw(**behaviour))["cache"]
    assert found.outcome == outcome
    assert words in f"{found.detail} {found.remedy}"


@pytest.mark.parametrize(("probability", "words"), [(None, "without"), (1, "probability 1")])
async def test_probabilities_that_are_of_no_use(probability, words):
    found = (await on_raw(probability=probability))["logprobs"]
    assert (found.outcome, words in found.detail) == ("fails", True)


async def test_a_model_that_calls_only_when_it_must():
    def reluctant(prompt):
        if prompt.endswith('"get_weather'):
            return CALL.partition("get_weather")[2]
        return "Sunny." if "get_weather" in prompt else able(prompt)

    found = (await on_raw(model=reluctant))["tools"]
    assert (found.outcome, "required" in found.detail) == ("works", True)


async def test_nothing_more_is_tried_once_a_plain_reply_fails():
    with ScriptedServer(
        {"/v1/models": model_list("m"), CHAT: error(500, "Out of memory")}
    ) as server:
        found = await checked(Source(url=server.url))
    assert outcomes(found) == ["fails"] + ["unknown"] * (len(CHECKS) - 1)
    assert "Out of memory" in found["reply"].remedy
    assert len(server.bodies(CHAT)) == 1


async def test_the_engine(smollm2):
    found = await checked(embedded(smollm2))
    assert outcomes(found, "answer", "steer", "cache", "logprobs") == ["works"] * 4
    assert "fails" not in outcomes(found)


async def test_the_engine_with_a_model_that_knows_nothing(hybrid):
    found = await checked(embedded(hybrid))
    assert outcomes(found, "answer", "steer", "cache") == ["unknown", "unknown", "works"]


@pytest.mark.parametrize("build", LLAMA_BUILDS)
async def test_llama_server_and_a_proxy_that_drops_the_prefill(smollm2, build):
    with llama_server(build, smollm2, THINKING) as url:

        def forward(received):
            body = received.body
            prompt = body["prompt"] if isinstance(body["prompt"], str) else decode(body["prompt"])
            answer = httpx.post(
                url + RAW, json=body | {"prompt": dropped(prompt)}, trust_env=False, timeout=120
            )
            return Response([answer.content], headers={"content-type": "text/event-stream"})

        found = await checked(Source(url=url))
        with ScriptedServer(llama_routes() | {RAW: forward}) as proxy:
            behind = await checked(Source(url=proxy.url))
    assert outcomes(found, "answer", "steer", "cache", "logprobs") == ["works"] * 4
    assert "fails" not in outcomes(found)
    assert outcomes(behind, "answer", "steer", "skip") == ["fails"] * 3


async def test_ollama(smollm2):
    with ollama_server(smollm2, smol=GO_TEMPLATE) as url:
        found = await checked(Source(url=url))
    assert outcomes(found, "answer", "steer", "logprobs") == ["works"] * 3
    assert found["cache"].outcome == "unknown"


async def test_tools_fail_where_the_template_has_them_and_no_route_takes_them(smollm2):
    with ollama_server(smollm2, smol=GO_TEMPLATE) as url:
        found = (await checked(Source(url=url, template=str(TOOLS), route="chat")))["tools"]
    assert found.outcome == "fails" and "does not support tools" in found.remedy
