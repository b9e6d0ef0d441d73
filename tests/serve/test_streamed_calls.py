"""Arguments stream as they are written, and no client is left with a call that was not made."""

import json
import threading

import anthropic
import openai
import pytest

from tests.backends.remote.support import CHAT, RAW, llama_routes
from tests.prompt.support import template
from tests.prompt.tool_support import tool
from tests.serve.test_calls import ROWS
from tests.support.apis import TALKS, as_anthropics, as_responses, events_of
from tests.support.scripted_server import (
    ScriptedServer,
    chat_stream,
    delta,
    in_turn,
    raw_stream,
)
from tests.support.serving import call_patience, prompts, serving, user
from tests.support.templates import needs_corpus

CLOSED = "Hm.\n</think>\n\n"
WRITE = tool("write", path="string", text="string")
START = '<tool_call>\n{"name": "write", "arguments": {"path": "a", "text": "one two'
END = ' three"}}\n</tool_call>'
BROKEN = ' three" "four"}}\n</tool_call>'
WHOLE = "write", {"path": "a", "text": "one two three"}
BODIES = {
    "/chat/completions": {"messages": [user()], "tools": [WRITE]},
    "/messages": {
        "messages": [user()],
        "tools": [as_anthropics(WRITE)],
        "thinking": {"type": "adaptive"},
    },
    "/responses": {"input": "Hi", "tools": [as_responses(WRITE)]},
}
apis = pytest.mark.parametrize("api", TALKS)
paths = pytest.mark.parametrize("path", BODIES)


@pytest.fixture(scope="module")
def eager(both):
    """It holds no call back."""
    with serving("--url", both[0].url, setup=call_patience(0)) as served:
        yield served


def piece(event):
    """What an event of any API adds to a call."""
    match event:
        case {"choices": [{"delta": {"tool_calls": [call]}}]}:
            return call["function"]["arguments"] if "function" in call else call["custom"]["input"]
        case {"delta": {"partial_json": text}}:
            return text
        case {"type": str(kind), "delta": str(text)} if "_call_" in kind:
            return text
    return ""


def streamed(served, path, until="", then=None, **fields):
    """The events, and the call's text. `then` is set once that holds `until`."""
    events, text = [], ""
    with served.http.stream(
        "POST", path, json=BODIES[path] | {"stream": True} | fields
    ) as response:
        for event in events_of(response):
            events.append(event)
            text += piece(event)
            if then and until in text:
                then.set()
    return events, text


def only_after(seen, *parts):
    """The rest of a reply, which the model writes only if the client has seen its start."""
    yield from raw_stream(*parts).parts if seen.wait(30) else ()


def held_at(first, seen, rest):
    response = raw_stream(*first)
    response.parts = (
        part for parts in (response.parts[:-2], only_after(seen, *rest)) for part in parts
    )
    return response


@paths
def test_a_slow_call_reaches_the_client_before_the_model_has_ended_it(served, upstream, path):
    upstream.routes[RAW] = held_at(CLOSED + START, seen := threading.Event(), END)
    _, text = streamed(served, path, "one two", seen)
    assert json.loads(text) == WHOLE[1]


@needs_corpus
def test_the_long_call_of_the_release_is_not_silent():
    (row,) = (row for row in ROWS if row["kind"] == "silent-long-call")
    routes, seen = llama_routes(template(row["template"]).source), threading.Event()
    routes[RAW] = held_at(row["writes"][:250], seen, row["writes"][250:])
    with ScriptedServer(routes) as upstream, serving("--url", upstream.url) as served:
        events, text = streamed(served, "/chat/completions", "x = 1", seen, **row["request"])
    assert json.loads(text) == row["expected"]["calls"][0][1]
    assert sum(bool(piece(event)) for event in events) > 30


@apis
def test_the_sdks_add_the_pieces_up_and_the_reply_is_recognised(eager, upstream, api):
    written = f"{CLOSED}See.\n{START}{END}\n{START}{END}"
    upstream.routes[RAW] = raw_stream(*written)
    agent = TALKS[api](eager, [WRITE], stream=True)
    said = agent.say("Write")
    assert (said.text, [call[1:] for call in said.calls]) == ("See.", [WHOLE, WHOLE])
    assert said.calls[0][0] != said.calls[1][0]
    agent.give(said, "Done")
    assert prompts(upstream)[1].startswith(prompts(upstream)[0] + written)


@apis
def test_a_second_try_that_starts_alike_completes_the_call(eager, upstream, api):
    tries = raw_stream(*CLOSED + START + BROKEN), raw_stream(*f"Again.\n{START}{END}")
    upstream.routes[RAW] = in_turn(*tries)
    agent = TALKS[api](eager, [WRITE], stream=True)
    said = agent.say("Write")
    assert (said.text, [call[1:] for call in said.calls]) == ("Again.", [WHOLE])
    if api == "chat":  # Only the id that the client was given can now show whose reply it is.
        agent.rewrite({"path": "b"})
    agent.give(said, "Done")
    assert "Hm." in prompts(upstream)[-1] and START in prompts(upstream)[-1]


@apis
@pytest.mark.parametrize(
    "second",
    [START.replace("two", "2") + END, START + BROKEN, "No call."],
    ids=["other", "broken", "text"],
)
def test_a_call_that_was_begun_and_is_not_finished_fails_the_reply(eager, upstream, api, second):
    upstream.routes[RAW] = in_turn(raw_stream(*CLOSED + START + BROKEN), raw_stream(*second))
    with pytest.raises((openai.APIError, anthropic.APIError), match="did not finish"):
        TALKS[api](eager, [WRITE], stream=True).say("Write")


@apis
def test_a_quick_call_is_still_written_again_unseen(upstream, api):
    other = START.replace("one", "1")
    upstream.routes[RAW] = in_turn(raw_stream(*CLOSED + other + BROKEN), raw_stream(*START + END))
    with serving("--url", upstream.url, setup=call_patience(600)) as served:
        said = TALKS[api](served, [WRITE], stream=True).say("Write")
    assert [call[1:] for call in said.calls] == [WHOLE]


@pytest.mark.parametrize(
    "path, commit",
    [
        ("/chat/completions", '"finish_reason": "'),
        ("/messages", '"content_block_stop", "index": 1'),
        ("/responses", 'response.output_item.done", "output_index": 1'),
    ],
)
def test_a_call_that_meets_the_limit_is_never_marked_as_done(eager, upstream, path, commit):
    """Qwen Code mends the arguments of a reply that ends with `length`, and runs them."""
    upstream.routes[RAW] = raw_stream(*CLOSED + START + END)
    assert commit in json.dumps(streamed(eager, path)[0])
    upstream.routes[RAW] = raw_stream(*CLOSED + START, finish="length")
    events, text = streamed(eager, path)
    assert text == '{"path": "a", "text": "one two'
    assert "met its limit" in events[-1]["error"]["message"] and commit not in json.dumps(events)


def test_a_call_that_the_request_rules_out_is_never_begun(eager, upstream):
    path, other = "/chat/completions", tool("other")
    allowed = {"type": "allowed_tools", "allowed_tools": {"tools": [other]}}
    upstream.routes[RAW] = raw_stream(*f"{CLOSED}See.{START}{END}{START}{END}")
    assert streamed(eager, path, tools=[WRITE, other], tool_choice=allowed)[1] == ""
    assert streamed(eager, path, tool_choice="none")[1] == ""
    assert streamed(eager, path, stop="ee.")[1] == ""
    assert json.loads(streamed(eager, path, parallel_tool_calls=False)[1]) == WHOLE[1]


@pytest.mark.parametrize(
    "path, custom",
    [("/responses", {"name": "patch"}), ("/chat/completions", {"custom": {"name": "patch"}})],
)
def test_a_custom_tools_input_streams_too(eager, upstream, path, custom):
    call = json.dumps({"name": "patch", "arguments": {"input": 'a\n"😀" \\ b'}})
    upstream.routes[RAW] = raw_stream(*f"{CLOSED}<tool_call>\n{call}\n</tool_call>")
    events, text = streamed(eager, path, tools=[{"type": "custom"} | custom])
    assert text == 'a\n"😀" \\ b' and sum(bool(piece(event)) for event in events) > 5


def test_a_chat_routes_call_streams_but_is_valid_only_once_it_is_certain(upstream):
    arguments = json.dumps(WHOLE[1])
    first = delta(tool_calls=[{"index": 0, "id": "a", "function": {"name": "write"}}])
    pieces = [delta(tool_calls=[{"index": 0, "function": {"arguments": c}}]) for c in arguments]
    with serving("--url", upstream.url, "--route", "chat", setup=call_patience(0)) as served:
        upstream.routes[CHAT] = chat_stream(first, *pieces, finish="tool_calls")
        events, text = streamed(served, "/chat/completions")
        assert text == arguments and sum(bool(piece(event)) for event in events) > 20
        upstream.routes[CHAT] = chat_stream(first, *pieces, finish="error")
        events, text = streamed(served, "/chat/completions")
        assert text == arguments[:-1] and "error" in events[-1]
