"""The three APIs behave alike, and each is spelled as its own SDK and agents expect."""

import json

import anthropic
import openai
import pytest

from tests.backends.remote.support import RAW, encode
from tests.support.apis import (
    TALKS,
    MessagesTalk,
    ResponsesTalk,
    anthropic_sdk,
    as_anthropics,
    as_responses,
    events_of,
)
from tests.support.scripted_server import HANG, RESET, completion, raw_stream, sse
from tests.support.serving import WEATHER, assistant, prompts, serving, user
from thinkchat.core.prefill import WRAP_UP

CLOSING = "\n</think>\n\n"
CALL = '<tool_call>\n{"name": "%s", "arguments": %s}\n</tool_call>'
OSLO = CALL % ("get_weather", '{"city": "Oslo"}')
ERRORS = openai.APIError, anthropic.APIError
BODIES = {
    "/messages": {"messages": [user()], "max_tokens": 99, "thinking": {"type": "adaptive"}},
    "/responses": {"input": "Hi"},
}


@pytest.fixture(params=[(api, stream) for api in TALKS for stream in (False, True)], ids=str)
def talk(request, served):
    api, stream = request.param
    return lambda *tools, **options: TALKS[api](served, tools, stream=stream, **options)


def test_a_tool_loop_has_the_same_prompts_and_replies_on_every_api(talk, upstream):
    written = f"Hm.{CLOSING}Looking.\n{OSLO}\n{OSLO.replace('Oslo', 'Rome')}"
    upstream.routes[RAW] = raw_stream(*written)
    agent = talk(WEATHER, system="Be brief.")
    said = agent.say("Weather?")
    assert (said.thought, said.text, said.finish) == ("Hm.", "Looking.", "tool_calls")
    assert [call[1:] for call in said.calls] == [
        ("get_weather", {"city": "Oslo"}),
        ("get_weather", {"city": "Rome"}),
    ]
    upstream.routes[RAW] = raw_stream("So.", CLOSING, "Dry", " twice.")
    said = agent.give(said, "Dry")
    assert (said.thought, said.text, said.finish) == ("So.", "Dry twice.", "stop")
    agent.say("Thanks")
    first, second, third = prompts(upstream)
    assert first.startswith(f"<|im_start|>system\nBe brief.\n\nFunctions:\n{json.dumps(WEATHER)}")
    assert second.startswith(first + written) and second.count("<tool_response>\nDry\n") == 2
    assert third.startswith(f"{second}So.{CLOSING}Dry twice.")


def test_prefills_presets_and_efforts_are_the_same(talk, upstream):
    upstream.routes[RAW] = raw_stream(" on", CLOSING, "Yes")
    said = talk().say("Hi", prefill="<think>\nSo")
    assert prompts(upstream)[-1].endswith("<think>\nSo")
    assert (said.thought, said.text) == (" on", "Yes")
    assert talk().say("Hi", model="m@think").thought == "Okay on"
    upstream.routes[RAW] = raw_stream("Yes")
    said = talk().say("Hi", effort="none")
    assert prompts(upstream)[-1].endswith(CLOSING) and (said.thought, said.text) == ("", "Yes")

    def model(received):
        closed = received.body["prompt"].endswith(CLOSING)
        return raw_stream("Done") if closed else sse(*[completion("a")] * 512, HANG)

    upstream.routes[RAW] = model
    assert talk().say("Hi", effort="low").thought == "a" * 512 + "\n\n" + WRAP_UP


def test_a_limit_and_the_counts_are_the_same(talk, upstream):
    usage = {"prompt_tokens": 300, "completion_tokens": 5}
    usage["prompt_tokens_details"] = {"cached_tokens": 256}
    upstream.routes[RAW] = raw_stream("Hm", CLOSING, "Ye", finish="length", usage=usage)
    said = talk().say("Hi", limit=5)
    assert (said.finish, said.prompt, said.cached, said.written) == ("length", 300, 256, 5)
    assert upstream.bodies(RAW)[0]["max_tokens"] == 5


def test_a_failure_makes_every_sdk_raise(talk, upstream):
    upstream.routes[RAW] = sse(completion("Half"), 0.2, RESET)
    with pytest.raises(ERRORS, match="broke"):
        talk().say("Hi")
    with pytest.raises(ERRORS, match="exceeds the available context size") as raised:
        talk().say("word " * 9000)
    assert raised.value.status_code == 400 and "context_length_exceeded" in str(raised.value.body)


def test_an_overflow_tells_claude_code_how_much_has_to_go(served):
    with pytest.raises(anthropic.BadRequestError) as raised:
        MessagesTalk(served).say("word " * 9000)
    assert raised.value.body["type"] == "error"
    assert raised.value.body["error"]["message"].startswith("prompt is too long: 450")
    assert " tokens > 2048 maximum" in raised.value.body["error"]["message"]


@pytest.mark.parametrize("stream", [False, True])
def test_replies_are_valid_for_the_sdks_own_models(served, upstream, stream):
    upstream.routes[RAW] = raw_stream("Hm", CLOSING, "See.", OSLO)
    strict = {"_strict_response_validation": True}
    sdk = anthropic_sdk(served).copy(_extra_kwargs=strict)
    reply = sdk.messages.create(
        model="m", tools=[as_anthropics()], stream=stream, **BODIES["/messages"]
    )
    assert len(list(reply) if stream else reply.content) >= 3
    reply = served.sdk.copy(_extra_kwargs=strict).responses.create(
        model="m", input="Hi", tools=[as_responses() | {"strict": False}], stream=stream
    )
    if stream:
        events = list(reply)
        assert [event.sequence_number for event in events] == list(range(len(events)))
        reply = events[-1].response
        done = [event.item for event in events if event.type == "response.output_item.done"]
        assert done == reply.output
    assert [item.type for item in reply.output] == ["reasoning", "message", "function_call"]


def test_messages_thinks_only_if_asked_and_within_its_budget(served, upstream):
    sdk, request = anthropic_sdk(served), {"messages": [user()], "max_tokens": 999}
    assert [block.type for block in sdk.messages.create(model="m", **request).content] == ["text"]
    assert prompts(upstream)[-1].endswith(CLOSING)
    sdk.messages.create(model="m@auto", **request | {"max_tokens": 1})
    assert prompts(upstream)[1].endswith("<think>\n")
    sdk.messages.create(model="m", thinking={"type": "enabled", "budget_tokens": 77}, **request)
    assert "budget 77" in served.log.splitlines()[-1]


def test_a_stop_sequence_is_named(served, upstream):
    upstream.routes[RAW] = raw_stream(CLOSING, "one TWO three")
    for stream in (False, True):
        said = MessagesTalk(served, stream=stream).say("Hi", stop_sequences=["three", "TWO"])
        assert (said.text, said.finish, said.raw.stop_sequence) == ("one ", "stop_sequence", "TWO")


def test_tokens_are_counted_as_the_prompt_has_them(served, upstream):
    sdk = anthropic_sdk(served)
    request = {"model": "m", "messages": [user()], "system": "Hi", "tools": [as_anthropics()]}
    counted = sdk.messages.count_tokens(**request)
    assert not prompts(upstream)
    sdk.messages.create(max_tokens=9, **request)
    assert counted.input_tokens == len(encode(prompts(upstream)[0]))
    long = sdk.messages.count_tokens(model="m", messages=[user("word " * 9000)])
    assert 45_000 < long.input_tokens < 45_100 and not long.thinkchat["estimated"]


def test_blocks_of_every_kind_reach_the_model(served, upstream):
    image = {"type": "image", "source": {"type": "base64", "media_type": "x", "data": "QUJD"}}
    note = {"type": "document", "title": "Note", "source": {"type": "text", "data": "Buy milk"}}
    uses = [{"type": "tool_use", "id": name, "name": "f", "input": {"n": name}} for name in "ab"]
    results = [
        {"type": "tool_result", "tool_use_id": "b", "content": "No such file", "is_error": True},
        {"type": "tool_result", "tool_use_id": "a", "content": [image]},
        {"type": "text", "text": "Go on", "cache_control": {"type": "ephemeral"}},
    ]
    messages = [
        user([note]),
        {"role": "system", "content": "It is Monday."},
        assistant([{"type": "redacted_thinking", "data": "QUJD"}, *uses]),
        user(results),
    ]
    assert served.http.post("/messages?beta=true", json={"messages": messages}).status_code == 200
    (prompt,) = prompts(upstream)
    wanted = ["Note\nBuy milk\n\nIt is Monday.", "[image left out", "failed:\nNo such", "Go on"]
    assert sorted(wanted, key=prompt.index) == wanted and "QUJD" not in prompt


@pytest.mark.parametrize("stream", [False, True])
def test_namespaced_and_custom_tools_come_back_as_they_were_offered(served, upstream, stream):
    grammar = {"type": "grammar", "syntax": "lark", "definition": 'start: "*** Begin"'}
    group = {"type": "namespace", "name": "mcp__sky", "description": "About the sky."}
    tools = [
        group | {"tools": [as_responses()]},
        {"type": "custom", "name": "patch", "format": grammar},
        {"type": "web_search", "external_web_access": False},
    ]
    patch = CALL % ("patch", json.dumps({"input": '*** Begin\n"a"'}))
    written = f"Hm.{CLOSING}{OSLO.replace('get_', 'mcp__sky__get_')}\n{patch}"
    upstream.routes[RAW] = raw_stream(*written)
    agent = ResponsesTalk(served, tools, stream=stream)
    said = agent.say("Go")
    _, function, custom = said.raw.output
    assert (function.namespace, function.name) == ("mcp__sky", "get_weather")
    assert (custom.type, custom.name, custom.input) == (
        "custom_tool_call",
        "patch",
        '*** Begin\n"a"',
    )
    assert "web_search was left out" in str(said.raw.thinkchat["notices"])
    done = {"type": "custom_tool_call_output", "call_id": custom.call_id, "output": "Patched"}
    agent.history.append(done)
    agent.give(said, "Dry")
    first, second = prompts(upstream)
    assert "About the sky." in first and "*** Begin" in first and "web_search" not in first
    assert second.startswith(first + written) and second.index("Dry") < second.index("Patched")


def test_a_custom_tool_works_in_chat_too(served, upstream):
    custom = {"type": "custom", "custom": {"name": "patch"}}
    written = f"Hm.{CLOSING}{CALL % ('patch', json.dumps({'input': 'a + b'}))}"
    upstream.routes[RAW] = raw_stream(written)
    message = served.ask(tools=[WEATHER, custom]).choices[0].message
    (call,) = message.tool_calls
    assert (call.type, call.custom.name, call.custom.input) == ("custom", "patch", "a + b")
    result = {"role": "tool", "tool_call_id": call.id, "content": "Done"}
    upstream.routes[RAW] = raw_stream("Hm.", CLOSING, "No.")
    served.post(user(), message.model_dump(), result, tools=[WEATHER, custom], tool_choice=custom)
    assert prompts(upstream)[1].startswith(prompts(upstream)[0] + written)
    assert prompts(upstream)[2].endswith('{"name": "patch')


def test_codex_gets_the_thought_as_the_summary_that_it_shows(served, upstream):
    upstream.routes[RAW] = raw_stream("Hm", CLOSING, "Yes")
    with served.sdk.responses.stream(
        model="m", input="Hi", reasoning={"summary": "auto"}
    ) as stream:
        kinds = [event.type for event in stream]
        thought = stream.get_final_response().output[0]
    assert "response.reasoning_summary_text.delta" in kinds
    assert (thought.summary[0].text, thought.content) == ("Hm", None)


@pytest.mark.parametrize(
    "path, fields, status, said",
    [
        ("/messages", {"tools": [{"type": "web_search_20250305", "name": "s"}]}, 400, "built-in"),
        ("/messages", {"mcp_servers": [{"url": "x"}]}, 400, "`mcp_servers`"),
        ("/messages", {"messages": [user([{"type": "hologram"}])]}, 400, "hologram"),
        ("/messages", {"messages": [user([{"type": "tool_result"}])]}, 400, "tool_result"),
        ("/messages", {"messages": []}, 400, "messages"),
        ("/messages", {"messages": [{"role": "tool", "content": ""}]}, 400, "role"),
        ("/messages", {"stop_sequences": ["a"] * 33}, 400, "`stop_sequences"),
        ("/messages", {"tool_choice": {"type": "tool"}}, 400, "tool_choice"),
        ("/messages", {"model": "m@none"}, 404, "not_found_error"),
        ("/messages/batches", {}, 404, "not_found_error"),
        ("/responses", {"previous_response_id": "resp_1"}, 400, "`previous_response_id`"),
        ("/responses", {"conversation": "conv_1"}, 400, "Nothing is stored"),
        ("/responses", {"background": True}, 400, "`background`"),
        ("/responses", {"input": [{"type": "item_reference", "id": "a"}]}, 400, "Nothing is"),
        ("/responses", {"input": [{"type": "computer_call"}]}, 400, "computer_call"),
        ("/responses", {"input": [assistant("Hi")]}, 400, '"param":"input"'),
        ("/responses", {"input": [user(7)]}, 400, "In `input`"),
        ("/responses", {"tools": [{"type": "web_search"}]}, 400, "hosted tool web_search"),
        ("/responses", {"tools": [as_responses(), {"type": "mcp"}]}, 400, "hosted tool mcp"),
        ("/responses", {"tool_choice": {"type": "web_search"}}, 400, "hosted tool"),
        ("/responses", {"max_output_tokens": 0}, 400, '"param":"max_output_tokens"'),
    ],
)
def test_a_refusal_is_clear_and_in_the_apis_own_shape(served, upstream, path, fields, status, said):
    response = served.http.post(path, json=BODIES.get(path, {}) | fields | {"stream": True})
    assert response.status_code == status and said in response.text, response.text
    assert (response.json().get("type") == "error") == path.startswith("/messages")
    assert not prompts(upstream)


def test_each_api_has_the_keep_alive_that_its_agents_accept(upstream):
    setup = "import thinkchat.serve.apis as apis; apis.KEEP_ALIVE_S = apis.STREAM_PATIENCE_S = 0.05"
    upstream.routes[RAW] = sse(HANG)
    with serving("--url", upstream.url, setup=setup) as served:

        def fifth(path, **fields):
            body = BODIES[path] | {"stream": True} | fields
            with served.http.stream("POST", path, json=body) as response:
                events = events_of(response)
                return [next(events) for _ in range(5)][-1]

        assert fifth("/messages")["delta"] == {"type": "thinking_delta", "thinking": ""}
        assert fifth("/messages", thinking=None)["delta"] == {"type": "text_delta", "text": ""}
        assert fifth("/responses")["type"] == "response.in_progress"


def test_the_guard_and_the_recording_cover_every_api(upstream, tmp_path):
    log = tmp_path / "log.jsonl"
    with serving("--url", upstream.url, "--record", log, THINKCHAT_SERVE_KEY="s3cret") as served:
        with pytest.raises(anthropic.AuthenticationError, match="authentication_error"):
            anthropic_sdk(served).messages.count_tokens(model="m", messages=[user()])
        for path, body in BODIES.items():
            assert served.http.post(path, json=body).status_code == 401
            assert served.http.post(path, json=body, headers={"x-api-key": "s3cret"}).is_success
            page = {"x-api-key": "s3cret", "origin": "https://example.com"}
            assert served.http.post(path, json=body, headers=page).status_code == 403
    recorded = [json.loads(line)["messages"][0]["role"] for line in log.read_text().splitlines()]
    assert recorded == ["user", "user"]
