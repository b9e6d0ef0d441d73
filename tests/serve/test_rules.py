"""A preset's rules and `logit_bias`, through `serve` and the real SDK."""

import openai
import pytest

from tests.backends.remote.support import RAW
from tests.support.scripted_server import in_turn, raw_stream
from tests.support.serving import WEATHER, on_engine, serving
from thinkchat.core.prefill import Preset, Rule
from thinkchat.generate.presets import PresetLibrary

CALL = '<tool_call>\n{"name": "get_weather", "arguments": {"city": "Wait"}}\n</tool_call>'
CALM = Preset("calm", rules=(Rule("Wait, no", write="So"),), answer_after="It is")


def test_a_stream_never_holds_what_a_rule_takes_back(upstream, home):
    PresetLibrary().save(CALM)
    first, end = raw_stream(*"Rain. Wait, no. Snow."), " rain.\n</think>\n\n"
    with serving("--url", upstream.url, home=home) as served:
        upstream.routes[RAW] = in_turn(first, raw_stream(*end, "Well"), raw_stream(" wet."))
        message = served.streamed(model="m@calm").choices[0].message
        assert (message.reasoning_content, message.content) == ("Rain. So rain.", "It is wet.")
        upstream.routes[RAW] = in_turn(first, raw_stream(*end, *CALL))
        (choice,) = served.streamed(model="m@calm", tools=[WEATHER]).choices
    assert (choice.message.reasoning_content, choice.finish_reason) == (
        "Rain. So rain.",
        "tool_calls",
    )
    assert not choice.message.content
    assert choice.message.tool_calls[0].function.arguments == '{"city": "Wait"}'


def test_a_logit_bias_goes_on_to_the_server(served, upstream):
    served.ask(logit_bias={"17": -100, "4": 2.5})
    assert upstream.bodies(RAW)[0]["logit_bias"] == {"17": -100, "4": 2.5}


@pytest.mark.parametrize("bias", [{"Wait": 1}, {"-1": 1}, {"1": 101}, {"1": "x"}, [[1, 2]]])
def test_a_bad_logit_bias_is_refused(served, bias):
    response = served.post(logit_bias=bias)
    assert (response.status_code, response.json()["error"]["param"]) == (400, "logit_bias")
    assert "token ids" in response.json()["error"]["message"]


def test_the_engine_follows_a_logit_bias(dense):
    with on_engine(dense, "--temperature", 0) as served:
        skip = {"reasoning_effort": "none", "max_tokens": 4}
        for letter in "qz":  # In this vocabulary, a byte's id is its value.
            reply = served.ask(logit_bias={str(ord(letter)): 100}, **skip)
            assert reply.choices[0].message.content == letter * 4
        with pytest.raises(openai.BadRequestError, match="takes token ids from 0 to"):
            served.ask(logit_bias={"999999999": 1}, **skip)
