"""Requests in every spelling, and faults, in front of a server whose prompts can be read."""

import json
import stat
import threading
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest

from tests.backends.remote.support import RAW, llama_routes
from tests.support.scripted_server import (
    HANG,
    RESET,
    ScriptedServer,
    chat_stream,
    completion,
    delta,
    error,
    model_list,
    raw_stream,
    sse,
)
from tests.support.serving import TOOLS_TEMPLATE, WEATHER, assistant, prompts, serving, system, user
from thinkchat.core.prefill import WRAP_UP
from thinkchat.generate.policies import ACTING

CHAT = "/v1/chat/completions"
CALL = (
    '<tool_call>\n{"name": "get_weather", "arguments": {"days": 5.0, "city": "%s"}}\n</tool_call>'
)
CLOSING = "\n</think>\n\n"


def turn(upstream, number=0):
    return prompts(upstream)[number].rpartition("assistant\n")[2]


@pytest.mark.parametrize(
    "last, fields, expected",
    [
        (assistant("<think>\nSo"), {}, "<think>\nSo"),
        (assistant("<think>So</think>"), {}, f"<think>\nSo{CLOSING}"),
        (assistant("<think>\nSo\n</think>\n\nYes"), {}, f"<think>\nSo{CLOSING}Yes"),
        (assistant("<think>\n\n</think>\n\n"), {}, f"<think>\n{CLOSING}"),
        (assistant("</think>\n\n"), {}, f"<think>\n{CLOSING}"),
        (assistant("So\n</think>"), {}, f"<think>\nSo{CLOSING}"),
        (assistant("Yes"), {"continue_final_message": True}, f"<think>\n{CLOSING}Yes"),
        (assistant([{"type": "text", "text": "Yes"}]), {}, f"<think>\n{CLOSING}Yes"),
        (assistant(reasoning_content="So"), {}, "<think>\nSo"),
        (assistant("", reasoning="So", prefix=True), {}, "<think>\nSo"),
        (assistant("Yes", reasoning_content="So", prefix=True), {}, f"<think>\nSo{CLOSING}Yes"),
        (assistant("\n", reasoning_content="So", prefix=True), {}, f"<think>\nSo{CLOSING}"),
        (assistant([{"type": "thinking", "thinking": "So"}]), {}, "<think>\nSo"),
        (
            assistant("", reasoning_content="So"),
            {"continue_final_message": "content"},
            f"<think>\nSo{CLOSING}",
        ),
        (assistant(""), {}, "<think>\n"),
        (assistant("<think>\nSo"), {"model": "m@skip", "enable_thinking": False}, "<think>\nSo"),
        (None, {"reasoning_effort": "none"}, f"<think>\n{CLOSING}"),
        (None, {"enable_thinking": False}, f"<think>\n{CLOSING}"),
        (None, {"chat_template_kwargs": {"enable_thinking": False}}, f"<think>\n{CLOSING}"),
        (None, {"chat_template_kwargs": {"thinking": False}}, f"<think>\n{CLOSING}"),
        (None, {"thinking": {"type": "disabled"}}, f"<think>\n{CLOSING}"),
        (None, {"reasoning": {"effort": "none"}}, f"<think>\n{CLOSING}"),
        (None, {"reasoning": {"enabled": False}}, f"<think>\n{CLOSING}"),
        (None, {"think": False}, f"<think>\n{CLOSING}"),
        (None, {"thinking": {"type": "enabled"}, "think": True, "reasoning": [0]}, "<think>\n"),
        (None, {"reasoning": {"exclude": False, "effort": "high"}}, "<think>\n"),
        (None, {"reasoning_effort": "high", "store": False, "stop": None}, "<think>\n"),
        (None, {"model": "/etc/passwd", "seed": -1, "max_tokens": -1, "top_k": -1}, "<think>\n"),
    ],
)
def test_each_spelling_gives_its_prefill(served, upstream, last, fields, expected):
    response = served.post(*filter(None, [user(), last]), **fields)
    assert response.status_code == 200, response.text
    assert turn(upstream) == expected


@pytest.mark.parametrize("how", ["ask", "streamed"])
def test_a_preset_is_part_of_the_reply_and_the_clients_own_prefill_is_not(served, upstream, how):
    upstream.routes[RAW] = raw_stream('"a": 1}')
    primed = getattr(served, how)(model="m@json")
    assert json.loads(primed.choices[0].message.content) == {"a": 1}
    assert primed.model == "m@json"
    own = getattr(served, how)(user(), assistant("{", reasoning_content="So")).choices[0].message
    assert (own.content, getattr(own, "reasoning_content", None)) == ('"a": 1}', None)


def test_an_effort_is_a_budget(served, upstream):
    def model(received):
        closed = received.body["prompt"].endswith(CLOSING)
        return raw_stream("Done") if closed else sse(*[completion("a ")] * 128, HANG)

    upstream.routes[RAW] = model
    reply = served.streamed(reasoning_effort="minimal")
    assert reply.choices[0].message.reasoning_content == "a " * 128 + "\n\n" + WRAP_UP
    assert reply.choices[0].message.content == "Done"
    served.ask(reasoning_effort="minimal", tools=[WEATHER])
    assert turn(upstream, -1).endswith(ACTING + CLOSING)


def test_the_models_are_the_presets_that_need_no_field(served):
    names = [each.id for each in served.sdk.models.list()]
    assert names[:2] == ["m", "m@skip"] and "m@audience" not in names
    assert served.sdk.models.retrieve("m@skip").context_length == 2048
    assert served.http.get("/health").json() == {"status": "ok"}


def test_system_messages_lead_and_a_late_one_is_the_users(served, upstream):
    late = {"role": "system", "content": "Late"}
    served.ask({"role": "developer", "content": "Be brief."}, user("A"), late)
    assert prompts(upstream)[0].startswith("<|im_start|>system\nBe brief.<|im_end|>")
    assert "user\nA\n\nLate<|im_end|>" in prompts(upstream)[0]


@pytest.mark.parametrize("how", ["ask", "streamed"])
def test_several_calls_come_back_respelled_and_the_prompt_only_grows(served, upstream, how):
    written = f"Hm.{CLOSING}Looking.\n{CALL % 'Oslo'}\n{CALL % 'Rome'}"
    upstream.routes[RAW] = raw_stream(*written)
    choice = getattr(served, how)(user(how), extra={"tools": [WEATHER]}).choices[0]
    calls = choice.message.tool_calls
    assert (choice.finish_reason, choice.message.content) == ("tool_calls", "Looking.")
    assert [json.loads(each.function.arguments)["city"] for each in calls] == ["Oslo", "Rome"]
    assert calls[0].id != calls[1].id

    respelled = [
        {
            "id": city,
            "function": {"name": "get_weather", "arguments": f'{{"city":"{city}","days":5}}'},
        }
        for city in ("Oslo", "Rome")
    ]
    results = [
        {"role": "tool", "tool_call_id": city, "content": "Dry"} for city in ("Oslo", "Rome")
    ]
    served.ask(user(how), assistant("Looking.\n", tool_calls=respelled), *results, tools=[WEATHER])
    first, second = prompts(upstream)[:2]
    assert second.startswith(first + written) and second.count("Dry") == 2


@pytest.mark.parametrize(
    "text, reply",
    [
        ("One", assistant("Yes!")),
        ("One", assistant("Yes", reasoning_content="Edited")),
        ("Two", assistant("Yes")),
    ],
    ids=["edited answer", "edited reasoning", "another client's system text"],
)
def test_a_reply_that_is_not_the_one_written_is_taken_as_sent(served, upstream, text, reply):
    upstream.routes[RAW] = raw_stream("Secret", CLOSING, "Yes")
    served.ask({"role": "system", "content": "One"}, user())
    second = served.ask(system(text), user(), reply, user("And?"))
    assert "Secret" not in prompts(upstream)[1] and reply["content"] in prompts(upstream)[1]
    if text == "Two":
        assert second.thinkchat["miss"]["cause"] == "system text changed"


def test_a_forced_call_keeps_the_reasoning_and_drops_the_answer_that_followed(served, upstream):
    def model(received):
        if received.body["prompt"].endswith("<think>\n"):
            return raw_stream("Hm.", CLOSING, "No tool is needed.")
        whole = f"<think>\nHm.{CLOSING}{CALL % 'Oslo'}"
        return raw_stream(whole.removeprefix(turn(upstream, 1)))

    upstream.routes[RAW] = model
    named = {"type": "function", "function": {"name": "get_weather"}}
    message = served.ask(tools=[WEATHER], tool_choice=named).choices[0].message
    assert "get_weather" in turn(upstream, 1)
    assert (message.reasoning_content, message.content, len(message.tool_calls)) == ("Hm.", None, 1)


def test_one_tool_at_a_time(served, upstream):
    upstream.routes[RAW] = raw_stream(CLOSING, CALL % "Oslo", CALL % "Rome")
    single = served.ask(tools=[WEATHER], parallel_tool_calls=False).choices[0]
    assert (len(single.message.tool_calls), single.finish_reason) == (1, "tool_calls")


def test_other_tools_are_named_as_the_cause_of_a_miss(served, upstream):
    question = user("Which tools have you?")
    first = served.ask(question, tools=[WEATHER]).choices[0].message
    miss = served.ask(question, assistant(first.content), user("Now?")).thinkchat["miss"]
    assert (miss["cause"], miss["hidden"]) == ("tools changed", False)


def test_stop_strings_leave_the_reasoning_and_a_near_miss_alone(served, upstream):
    upstream.routes[RAW] = raw_stream("END", CLOSING, "a E", "N b EN")
    message = served.streamed(stop="END").choices[0].message
    assert (message.reasoning_content, message.content) == ("END", "a EN b EN")


def test_a_lone_system_text_is_the_users(served, upstream):
    served.ask(system("Write a poem."))
    assert prompts(upstream)[0].startswith("<|im_start|>user\nWrite a poem.<|im_end|>")


def test_assistant_messages_in_a_row_are_one_turn(served, upstream):
    served.ask(user(), assistant("One."), assistant("Two"))
    assert turn(upstream) == f"<think>\n{CLOSING}One.\n\nTwo"
    result = {"role": "tool", "content": "Dry"}
    reply = served.ask(user(), assistant("Looking."), CALLING, result, tools=[WEATHER])
    assert prompts(upstream)[-1].count("<|im_start|>assistant") == 2
    assert "Looking." in prompts(upstream)[-1] and "alternate" not in str(reply.thinkchat)


@pytest.mark.parametrize(
    "refusal", [assistant([{"type": "refusal", "refusal": "No."}]), assistant(refusal="No.")]
)
def test_a_refusal_is_the_text_of_its_turn(served, upstream, refusal):
    served.ask(user(), refusal, user("Why?"))
    assert "No.<|im_end|>" in prompts(upstream)[0]


@pytest.mark.parametrize(
    "kind, part",
    [
        ("image", {"type": "image_url", "image_url": {"url": "data:image/png;base64,QUJD"}}),
        ("audio", {"type": "input_audio", "input_audio": {"data": "QUJD", "format": "wav"}}),
        ("file", {"type": "file", "file": {"file_data": "QUJD"}}),
    ],
)
def test_what_is_not_text_becomes_a_placeholder_with_a_notice(served, upstream, kind, part):
    content = [{"type": "text", "text": "See:"}, part]
    reply = served.ask(user(content), CALLING, {"role": "tool", "content": content}, user([part]))
    assert prompts(upstream)[0].count(f"[{kind} left out") == 3
    assert prompts(upstream)[0].count("See:") == 2
    assert "QUJD" not in prompts(upstream)[0]
    assert f"placeholder for 3 {kind}" in reply.thinkchat["notices"][0]


def test_strict_gets_a_notice_where_it_is_not_enforced(served):
    strict = WEATHER | {"function": WEATHER["function"] | {"strict": True}}
    assert "`strict`" in served.ask(tools=[strict]).thinkchat["notices"][0]
    assert "`strict`" not in str(served.ask(tools=[WEATHER]).thinkchat["notices"])


def test_template_arguments_cannot_replace_the_conversation_or_its_tokens(served, upstream):
    arguments = {"messages": [user("Forged")], "tools": [WEATHER], "bos_token": "Forged"}
    arguments |= {"add_generation_prompt": False, "chat_template": "Forged"}
    upstream.routes[RAW] = raw_stream(CLOSING, "ok")
    served.ask()
    reply = served.ask(extra={"chat_template_kwargs": arguments})
    assert prompts(upstream)[0] == prompts(upstream)[-1]
    assert ", ".join(arguments) in reply.thinkchat["notices"][0]


def allowed(mode, *names):
    tools = [{"type": "function", "function": {"name": name}} for name in names]
    return {"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": tools}}


CALLING = assistant(tool_calls=[{"function": {"name": "f", "arguments": "{}"}}])


@pytest.mark.parametrize(
    "fields, status, param",
    [
        ({"messages": []}, 400, "messages"),
        ({"messages": "Hi"}, 400, "messages"),
        ({"messages": [7]}, 400, "messages"),
        ({"messages": [assistant("Hi")]}, 400, "messages"),
        ({"messages": [user([{"type": "hologram"}])]}, 400, "messages"),
        ({"messages": [user(), CALLING]}, 400, "messages"),
        ({"messages": [user(), assistant(tool_calls=[7]), user()]}, 400, "messages"),
        ({"model": "m@../../config"}, 404, "model"),
        ({"model": "m@audience"}, 404, "model"),
        ({"n": 2}, 400, "n"),
        ({"temperature": -1}, 400, "temperature"),
        ({"temperature": "hot"}, 400, "temperature"),
        ({"max_tokens": 0}, 400, "max_tokens"),
        ({"top_logprobs": 21}, 400, "top_logprobs"),
        ({"grammar": 'root ::= "a"'}, 400, "grammar"),
        ({"reasoning_effort": "some"}, 400, "reasoning_effort"),
        ({"tool_choice": "required"}, 400, "tool_choice"),
        ({"tools": [WEATHER], "tool_choice": allowed("auto", "other")}, 400, "tool_choice"),
        ({"tools": [WEATHER], "tool_choice": allowed("required")}, 400, "tool_choice"),
        ({"tools": [WEATHER], "tool_choice": {"type": "function"}}, 400, "tool_choice"),
        ({"chat_template_kwargs": {"enable_thinking": "no"}}, 400, "chat_template_kwargs"),
        ({"tools": [{"type": "web_search"}]}, 400, "tools"),
        ({"response_format": {"type": "json_schema"}}, 400, "response_format"),
        ({"json_schema": {"type": "array", "uniqueItems": True}}, 400, None),
        ({"json_schema": {}, "messages": [user(), assistant("{")]}, 400, None),
    ],
)
def test_what_cannot_be_done_is_refused_in_openais_shape(served, upstream, fields, status, param):
    response = served.post(stream=True, **fields)
    failure = response.json()["error"]
    assert (response.status_code, failure["param"]) == (status, param)
    assert failure.keys() == {"message", "type", "param", "code"}
    assert not prompts(upstream)


def test_a_failure_is_a_status_before_the_stream_and_an_error_inside_it(served, upstream):
    upstream.routes[RAW] = sse(completion("Half"), 0.2, RESET)
    with pytest.raises(openai.APIError, match="broke") as raised:
        served.streamed()
    assert not isinstance(raised.value, openai.APIStatusError)
    assert served.post().status_code == 502


def test_a_whole_reply_that_fails_after_its_status_has_gone_out_makes_the_sdk_raise(upstream):
    setup = "import thinkchat.serve.apis as apis; apis.WHOLE_PATIENCE_S = 0"
    with serving("--url", upstream.url, setup=setup) as served:
        upstream.routes[RAW] = raw_stream(CLOSING, "Late")
        late = served.post()
        assert late.text.startswith("\n") and '"content":"Late"' in late.text
        upstream.routes[RAW] = sse(completion("Half"), RESET)
        with pytest.raises(openai.APIError):
            served.ask()
        assert "error 502" in served.log and "ASGI" not in served.log


def test_keep_alives_fill_a_silence_and_a_hang_up_reaches_the_server_behind(served, upstream):
    upstream.routes[RAW] = sse(HANG)
    upstream.left.clear()
    body = {"messages": [user()], "stream": True}
    with served.http.stream("POST", "/chat/completions", json=body) as response:
        assert any('"delta":{}' in line for line in response.iter_lines())
    assert upstream.left.wait(30)


def test_a_full_queue_answers_429_and_then_drains(served, upstream):
    go = threading.Event()
    upstream.routes[RAW] = lambda received: go.wait(60) and raw_stream(CLOSING, "ok")
    with ThreadPoolExecutor(64) as clients:
        streams = list(clients.map(lambda _: served.ask(stream=True), range(64)))
        refused = served.post()
        go.set()
        texts = ["".join(chunk.choices[0].delta.content or "" for chunk in it) for it in streams]
    assert (refused.status_code, refused.headers["retry-after"]) == (429, "1")
    assert texts == ["ok"] * 64


def test_the_options_are_defaults_that_a_request_overrides(upstream):
    options = "--preset", "skip", "--system", "Ours", "--temperature", 0.25, "--max-tokens", 9
    with serving("--url", upstream.url, *options, "--field", "reader=cats") as served:
        served.ask(reasoning_effort="medium")
        served.ask({"role": "system", "content": "Own"}, user(), model="m@audience", temperature=1)
    first, second = upstream.bodies(RAW)[:2]
    assert "Ours" in first["prompt"] and first["prompt"].endswith(CLOSING)
    assert "Ours" not in second["prompt"] and "cats" in turn(upstream, 1)
    assert (first["temperature"], second["temperature"], second["max_tokens"]) == (0.25, 1, 9)


@pytest.mark.parametrize("exists", [False, True])
def test_the_recording_is_private_and_has_no_keys(upstream, tmp_path, exists):
    log = tmp_path / "log.jsonl"
    if exists:
        log.touch()
        log.chmod(0o644)
    with serving("--url", upstream.url, "--record", log, THINKCHAT_SERVE_KEY="s3cret") as served:
        key = {"authorization": "Bearer s3cret"}
        served.post(user("Grüße"), headers=key, api_key="s3cret", tools=[WEATHER])
        served.post(headers={"authorization": "Bearer s3cret-not"})
        served.http.get("/nothing?key=s3cret", headers=key)
        assert "s3cret" not in served.log + log.read_text() + repr(upstream.received)
    assert json.loads(log.read_text()) == {"messages": [user("Grüße")], "tools": [WEATHER]}
    assert stat.S_IMODE(log.stat().st_mode) == 0o600


def test_a_server_with_only_a_chat_route_gets_the_tools_and_gives_its_calls():
    pieces = [
        {"index": 0, "id": "a", "function": {"name": "get_weather", "arguments": ""}},
        {"index": 0, "function": {"arguments": '{"city":'}},
        {"index": 1, "id": "b", "function": {"name": "get_weather", "arguments": {"city": "B"}}},
        {"index": 0, "function": {"arguments": '"A"}'}},
    ]
    reply = chat_stream(*(delta(tool_calls=[each]) for each in pieces), finish="tool_calls")
    routes = {"/v1/models": model_list("m"), CHAT: reply}
    with ScriptedServer(routes) as upstream, serving("--url", upstream.url) as served:
        done = served.ask(tools=[WEATHER], tool_choice="required", reasoning_effort="low")
        assert served.post(user(), assistant("<think>\nSo")).status_code == 400
        upstream.routes[CHAT] = error(400, "This model's maximum context length is 8 tokens")
        assert served.post().json()["error"]["code"] == "context_length_exceeded"
    calls = done.choices[0].message.tool_calls
    assert [(it.id, json.loads(it.function.arguments)["city"]) for it in calls] == [
        ("a", "A"),
        ("b", "B"),
    ]
    sent = upstream.bodies(CHAT)[0]
    assert (sent["tools"], sent["tool_choice"]) == ([WEATHER], "required")
    assert done.usage.prompt_tokens > 40 and "prompt" in done.thinkchat["estimated"]
    assert "effort was not applied" in done.thinkchat["notices"][0]


@pytest.mark.parametrize("how", ["ask", "streamed"])
def test_counts_that_a_cut_stream_never_gave_are_integers_and_named_as_estimates(how):
    counts = {"prompt_tokens": 9, "completion_tokens": 3}
    routes = {"/v1/models": model_list("m"), CHAT: chat_stream("one", " END", HANG)}
    with ScriptedServer(routes) as upstream, serving("--url", upstream.url) as served:
        cut = getattr(served, how)(stop="END")
        upstream.routes[CHAT] = chat_stream("one", usage=counts)
        whole = getattr(served, how)()
    usage = openai.types.CompletionUsage.model_validate(cut.usage.model_dump())
    assert usage.total_tokens == usage.prompt_tokens + usage.completion_tokens > usage.prompt_tokens
    assert usage.prompt_tokens > 0 == usage.prompt_tokens_details.cached_tokens
    assert whole.usage.total_tokens == 12
    if how == "ask":
        assert cut.thinkchat["estimated"] == ["cached", "generated", "prompt"]
        assert whole.thinkchat["estimated"] == ["cached"]


def test_the_effort_and_other_arguments_reach_the_template():
    head = "{{ reasoning_effort | default('medium') }} for {{ reader | default('all') }}\n"
    routes = llama_routes(head + TOOLS_TEMPLATE.read_text())
    with ScriptedServer(routes) as upstream, serving("--url", upstream.url) as served:
        served.ask(reasoning_effort="high")
        served.ask(extra={"chat_template_kwargs": {"reasoning_effort": "low", "reader": "cats"}})
        served.ask(extra={"reasoning": {"effort": "high"}})
        served.ask(reasoning_effort="none")
        misspelt = served.ask(extra={"chat_template_kwargs": {"raeder": "cats"}})
    assert [prompt.partition("<|im_start|>")[0].strip() for prompt in prompts(upstream)] == [
        *("high for all", "low for cats", "high for all", "medium for all", "medium for all")
    ]
    assert "raeder" in misspelt.thinkchat["notices"][0]


def test_allowed_tools_all_stay_in_the_prompt_and_no_other_is_called(served, upstream):
    clock = {"type": "function", "function": {"name": "get_time"}}
    upstream.routes[RAW] = raw_stream(CLOSING, CALL % "Oslo")
    for name, calls in ("get_weather", 1), ("get_time", 0):
        reply = served.ask(tools=[WEATHER, clock], tool_choice=allowed("auto", name))
        assert len(reply.choices[0].message.tool_calls or ()) == calls
    assert prompts(upstream)[0] == prompts(upstream)[1]
    served.ask(tools=[WEATHER, clock], tool_choice=allowed("required", "get_time"))
    assert "get_time" in turn(upstream, -1)


def test_a_thought_that_a_chat_route_sends_as_content_is_streamed_as_reasoning():
    routes = llama_routes() | {CHAT: chat_stream("Two and", " two.", CLOSING, "Four.")}
    with (
        ScriptedServer(routes) as upstream,
        serving("--url", upstream.url, "--route", "chat") as served,
    ):
        message = served.streamed().choices[0].message
    assert (message.reasoning_content, message.content) == ("Two and two.", "Four.")
