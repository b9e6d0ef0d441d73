"""A JSON schema beside tools, and in front of a server."""

import json

import openai
import pytest

from tests.backends.remote.support import CHAT, RAW
from tests.serve.test_engine import CITY
from tests.support.apis import TALKS, ChatTalk
from tests.support.scripted_server import HANG, chat_stream, completion, raw_stream, sse
from tests.support.servers import llama_server, ollama_server
from tests.support.serving import (
    THOUGHT_AND_CALL,
    TOOLS_TEMPLATE,
    WEATHER,
    on_engine,
    prompts,
    serving,
)
from tests.support.tiny_models import write_hybrid

CLOSED = "Hm.\n</think>\n\n"
ROME = '{"rank": 71, "city": "Rome"}'
CALL = '<tool_call>\n{"name": "get_weather", "arguments": {"city": "Oslo"}}\n</tool_call>'
apis = pytest.mark.parametrize("api", TALKS)


def bound_or(free):
    return lambda got: raw_stream(*ROME) if "json_schema" in got.body else free


@apis
@pytest.mark.parametrize("tools", [[], [WEATHER]], ids=["alone", "beside tools"])
@pytest.mark.parametrize(
    "free",
    [
        raw_stream(*CLOSED, "It is ", "Rome."),
        raw_stream(*CLOSED, '{"city": "Rome"'),
        raw_stream(*CLOSED),
        sse(completion(CLOSED), *[completion(f"{number} ") for number in range(200)], HANG),
    ],
    ids=["prose", "unfinished", "nothing", "endless"],
)
def test_an_answer_that_strays_is_written_again_bound(served, upstream, api, tools, free):
    upstream.routes[RAW] = bound_or(free)
    said = TALKS[api](served, tools, stream=True).say("Where?", schema=CITY)
    assert (said.thought, said.text, said.finish) == ("Hm.", ROME, "stop")
    assert [body.get("json_schema") for body in upstream.bodies(RAW)] == [None, CITY]
    assert prompts(upstream)[1] == prompts(upstream)[0] + CLOSED


def test_after_a_skip_the_first_pass_is_bound(served, upstream):
    upstream.routes[RAW] = bound_or(None)
    assert ChatTalk(served).say("Where?", schema=CITY, effort="none").text == ROME
    assert len(prompts(upstream)) == 1


@apis
def test_a_call_takes_the_place_of_the_answer(served, upstream, api):
    upstream.routes[RAW] = bound_or(raw_stream(*f"{CLOSED}Let me look.\n{CALL}"))
    agent = TALKS[api](served, [WEATHER])
    said = agent.say("Where?", schema=CITY)
    assert (said.text, said.calls[0][1:]) == ("", ("get_weather", {"city": "Oslo"}))
    upstream.routes[RAW] = bound_or(raw_stream(CLOSED, "Rome."))
    assert agent.give(said, "Dry", schema=CITY).text == ROME
    assert prompts(upstream)[1].startswith(f"{prompts(upstream)[0]}{CLOSED}Let me look.\n{CALL}")


def test_a_chat_route_gets_the_schema_and_an_answer_that_ignores_it_is_an_error(upstream):
    with serving("--url", upstream.url, "--route", "chat") as served:
        upstream.routes[CHAT] = chat_stream(ROME)
        assert ChatTalk(served).say("Where?", schema=CITY).text == ROME
        assert upstream.bodies(CHAT)[-1]["response_format"]["json_schema"]["schema"] == CITY
        upstream.routes[CHAT] = chat_stream(ROME.replace("71", "7"))
        with pytest.raises(openai.InternalServerError, match="did not hold its answer"):
            ChatTalk(served).say("Where?", schema=CITY)


def is_city(text):
    value = json.loads(text)
    return value["city"] in ("Paris", "Rome") and 70 <= value["rank"] <= 79 and len(value) == 2


@pytest.fixture(scope="module")
def reciter(tmp_path_factory):
    def write(*phrases):
        path = tmp_path_factory.mktemp("models") / "tiny.gguf"
        write_hybrid(str(path), TOOLS_TEMPLATE.read_text(), recites=phrases)
        return path

    return write


@pytest.mark.engine
def test_the_engine_allows_a_call_or_enforces_the_schema(reciter):
    with on_engine(reciter(*THOUGHT_AND_CALL), "--temperature", 0) as served:
        for talk in TALKS.values():
            assert talk(served, [WEATHER]).say("Where?", schema=CITY).finish == "tool_calls"
    with on_engine(reciter("So.\n", "</think>", "\n\nProse."), "--temperature", 0) as served:
        for talk in TALKS.values():
            said = talk(served, [WEATHER], stream=True).say("Where?", schema=CITY)
            assert said.thought == "So." and is_city(said.text)


@pytest.mark.engine
def test_llama_server_enforces_the_schema_after_the_thought(reciter):
    model = reciter("So.\n", "</think>", "\n\nProse.")
    with llama_server(9222, model, TOOLS_TEMPLATE) as url, serving("--url", url) as served:
        for tools in [], [WEATHER]:
            said = ChatTalk(served, tools).say("Where?", schema=CITY, temperature=0)
            assert said.thought == "So." and is_city(said.text)


@pytest.mark.engine
def test_ollama_enforces_the_schema(smollm2):
    with (
        ollama_server(smollm2, small=None) as url,
        serving("--url", url, "--model", "small") as served,
    ):
        assert is_city(ChatTalk(served).say("Where?", schema=CITY, temperature=0).text)
