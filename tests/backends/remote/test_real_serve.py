"""thinkchat in front of its own `serve`, as a laptop steers a model on another machine."""

import pytest

from tests.support.chatting import as_json
from tests.support.serving import TOOLS_TEMPLATE, on_engine

GREEDY = "--temperature", 0, "--max-tokens", 24, "--draft", "off"


@pytest.fixture(scope="module")
def url(smollm2):
    with on_engine(smollm2, "--draft", "off") as served:
        yield served.url


@pytest.mark.parametrize(
    "options",
    [
        ("--think", "The capital of France is"),
        ("--think", "It is Paris.", "--close"),
        ("--think", "It is Paris. So the answer is Paris."),
        ("--close",),
        ("--answer", "The capital of Fra"),
        ("--think", "Easy.", "--answer", "It is"),
        ("--think", "Let me list some cities:", "--budget", 6),
    ],
)
def test_every_kind_of_prefill_gives_what_the_embedded_engine_gives(url, smollm2, options):
    asked = "ask", "What is the capital of France?", *options, *GREEDY
    own = as_json(*asked, "--model", smollm2, "--template", TOOLS_TEMPLATE, "--threads", 1)
    far = as_json(*asked, "--url", url)
    assert (far["prefill"]["applied"], far["notices"]) == (True, [])
    assert far["reasoning"] == own["reasoning"] and far["reasoning_end"] == own["reasoning_end"]
    assert far["answer"][:30] == own["answer"][:30]
    assert far["usage"]["prompt"] == own["usage"]["prompt"] or "--budget" in options


def test_probabilities_and_quoted_markers_need_no_notice(url):
    options = "--think", "Well,", "--logprobs", 2, "--url", url
    reply = as_json("ask", "What does </think> mean?", *options, *GREEDY)
    assert reply["tokens"] and reply["notices"] == []
