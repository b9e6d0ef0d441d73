"""Probes and stopping when sure, through `ask` and `serve`."""

import pytest

from tests.lab.support import roomy
from tests.support.chatting import as_json, leaning_model, thinkchat
from tests.support.serving import serving, user


@pytest.fixture
def url():
    with roomy(leaning_model(["7", "8", "9"])) as server:
        # About a token a word, as in the stream.
        server.routes["/tokenize"] = lambda got: {"tokens": [1] * len(got.body["content"].split())}
        yield server.url


def test_ask_stops_when_sure_and_says_what_the_probes_cost(url):
    done = thinkchat("ask", "Hi", "--url", url, "--exit-when-sure", 0.9)
    assert done.stdout == "Answer.\n"
    assert all(it in done.stderr for it in ("on the way: 7 (99%)", "The probes cost", "last probe"))


def test_ask_with_probes_only_watches(url):
    reply = as_json("ask", "Hi", "--url", url, "--probes")
    assert (reply["reasoning_end"], reply["probes"][0]["answer"]) == ("model", "7")
    assert reply["usage"]["probed"] > 0


def test_serve_stops_when_sure_under_the_preset_auto(url):
    with serving("--url", url) as served:
        reply = served.ask(user("Hi"), model="m@auto")
    figures = reply.thinkchat
    assert reply.choices[0].message.content == "Answer."
    assert (figures["reasoning_end"], figures["probes"][0]["answer"]) == ("sure", "7")
    assert figures["probed_tokens"] > 0
