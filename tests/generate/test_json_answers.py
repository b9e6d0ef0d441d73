"""Presets with `json = true`."""

import json

import pytest

from tests.backends.remote.support import CHAT, request
from tests.generate.test_run import reply_to
from tests.support.chatting import as_json, embedded
from tests.support.scripted_server import ScriptedServer, chat_stream, model_list
from thinkchat.core.config import Config, Profile
from thinkchat.core.prefill import Prefill, Preset
from thinkchat.core.settings import Source

SUM = 'Answer in JSON: {"sum": 20 * 2 - 10}. Then explain it.'


async def from_a_server(start, *chunks):
    with ScriptedServer({"/v1/models": model_list("m"), CHAT: chat_stream(*chunks)}) as server:
        config = Config(profiles={"p": Profile(server.url, kind="mistral")})
        asked = request(Prefill(answer=start))
        return await reply_to(Source(profile="p"), asked, config=config, preset=Preset(json=True))


def test_the_built_in_preset_gives_only_json_where_the_model_would_not(smollm2):
    options = "ask", SUM, "--model", smollm2, "--markers", "<think>", "</think>"
    options += "--temperature", 0, "--max-tokens", 60, "--answer", '{"sum": 20'
    with pytest.raises(ValueError):
        json.loads(as_json(*options, "--preset", "skip")["answer"])
    assert "sum" in json.loads(as_json(*options, "--preset", "json")["answer"])


async def test_the_reasoning_before_it_is_free(smollm2):
    asked = request(Prefill("1, 2, 3, 4, 5,"), SUM, temperature=0, max_tokens=12)
    so_far = await reply_to(embedded(smollm2), asked, preset=Preset(budget=6, json=True))
    assert so_far.message.reasoning.startswith("1, 2, 3, 4, 5, 6, 7")
    assert so_far.message.content.lstrip()[0] in "{["


@pytest.mark.parametrize(
    "start, chunks, answer",
    [
        ("{", ['"a": "}"', "}\n\nTo clarify", ", {}"], '{"a": "}"}'),
        ("{", ['"a": {}', "}", "Wait"], '{"a": {}}'),
        ("[", ["1, [2]] and so on"], "[1, [2]]"),
        ("", [" {}", " or []"], "{}"),
        ("Here: ", ["{} and so on"], "Here: {} and so on"),
    ],
)
async def test_on_a_server_the_answer_ends_with_its_json(start, chunks, answer):
    so_far = await from_a_server(start, *chunks)
    assert (so_far.message.content.strip(), so_far.reply.finish) == (answer, "stop")
    assert not [notice for notice in so_far.reply.notices if "JSON" in notice]


async def test_what_a_server_gets_wrong_is_kept_and_reported():
    so_far = await from_a_server("{", '"net": 20 * 2 }', " To clarify")
    assert so_far.message.content == '{"net": 20 * 2 } To clarify'
    assert "not valid JSON" in so_far.reply.notices[-1]
