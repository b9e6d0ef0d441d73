"""Whatever an agent changes, its prompt only grows; and it thinks where that is needed."""

import json
import os
from itertools import pairwise

import pytest

from tests.backends.remote.support import RAW
from tests.prompt.tool_support import tool
from tests.support.apis import TALKS, MessagesTalk, ResponsesTalk, anthropic_sdk, as_anthropics
from tests.support.scripted_server import in_turn, raw_stream
from tests.support.serving import (
    THOUGHT_AND_CALL,
    TOOLS_TEMPLATE,
    WEATHER,
    assistant,
    on_engine,
    prompts,
    serving,
    user,
)
from tests.support.tiny_models import write_hybrid

CLOSING = "\n</think>\n\n"
CALL = '<tool_call>\n{"name": "get_weather", "arguments": {"city": "Oslo  "}}\n</tool_call>'
CALLING, ANSWERING = f"Mine.{CLOSING}{CALL}", f"Mine.{CLOSING}Yes"
CLOCK, MAP = tool("get_time", "Tells the time."), tool("get_map", "Shows a map.")
ATTRIBUTION = "x-anthropic-billing-header: cc_version=2.1.%s; cc_entrypoint=cli;"
apis = pytest.mark.parametrize("api", TALKS)


@pytest.fixture
def hello(upstream):
    """A greeting that no other test has sent. The model calls a tool."""
    upstream.routes[RAW] = raw_stream(CALLING)
    return f"Hi {os.urandom(4).hex()}"


def only_grows(upstream, written=CALLING):
    sent = prompts(upstream)
    return all(later.startswith(earlier + written) for earlier, later in pairwise(sent))


@apis
def test_a_reply_is_recognised_although_its_arguments_are_rewritten(served, upstream, hello, api):
    agent = TALKS[api](served, [WEATHER])
    said = agent.say(hello)
    for _ in range(3):
        agent.rewrite({"replace_all": False, "city": "Oslo"})
        said = agent.give(said, "Dry")
    assert only_grows(upstream) and "arguments were rewritten" in served.log.splitlines()[-1]


@apis
def test_arguments_that_were_pruned_to_save_room_stay_pruned(served, upstream, hello, api):
    upstream.routes[RAW] = raw_stream(CALLING.replace("Oslo", "Long " * 99))
    agent = TALKS[api](served, [WEATHER])
    said = agent.say(hello)
    agent.rewrite({"city": "[cleared]"})
    agent.give(said, "Dry")
    assert "[cleared]" in prompts(upstream)[1] and "Long" not in prompts(upstream)[1]


@pytest.mark.parametrize("talk", [MessagesTalk, ResponsesTalk])
def test_a_signature_brings_a_thought_back_to_its_own_client_alone(served, upstream, hello, talk):
    def without_thought(history, signature=None):
        history = json.loads(json.dumps(history))
        if talk is MessagesTalk:
            thought = history[1]["content"][0]
            thought |= {"thinking": "", "signature": signature or thought["signature"]}
        else:
            history[1]["content"] = []
            del history[1]["id"], history[2]["id"]
            history[1]["encrypted_content"] = signature or history[1]["encrypted_content"]
        return history

    def gets_secret(history, **options):
        other = talk(served)
        other.history = history
        return (
            "SECRET"
            in json.dumps(other.say("And?", **options).raw.to_dict()) + prompts(upstream)[-1]
        )

    upstream.routes[RAW] = in_turn(raw_stream("SECRET", CLOSING, "Yes"), raw_stream(ANSWERING))
    owner, twin = talk(served, system="Private"), talk(served)
    owner.say(hello, effort="high")
    twin.say(hello)
    assert not gets_secret(without_thought(owner.history, "0" * 32))
    assert not gets_secret(without_thought(twin.history))
    assert not gets_secret(without_thought(owner.history), extra_body={"cache_salt": "other"})
    assert not gets_secret(without_thought(owner.history), extra_headers={"x-real-ip": "192.0.2.7"})
    assert not gets_secret([user("Another start"), *without_thought(owner.history)[1:]])
    assert gets_secret(without_thought(owner.history))


@apis
def test_tools_that_arrive_later_are_declared_there_until_one_is_withdrawn(
    served, upstream, hello, api
):
    agent = TALKS[api](served, [WEATHER])
    said = agent.say(hello)
    for agent.tools in [CLOCK, WEATHER], [CLOCK, WEATHER], [MAP, WEATHER, CLOCK]:
        said = agent.give(said, "Dry")
    assert only_grows(upstream) and "declared where they arrived" in served.log.splitlines()[-1]
    assert prompts(upstream)[-1].count("Tells the time.") == 1 and "a map" in prompts(upstream)[-1]
    upstream.routes[RAW] = raw_stream(CALLING.replace("get_weather", "get_time"))
    said = agent.give(said, "Dry")
    assert said.calls[0][1] == "get_time" and "not offered" not in served.log.splitlines()[-1]
    agent.tools = [WEATHER, tool("get_map", "Draws a map.")]
    agent.give(said, "Noon")
    assert "Tells the time." not in prompts(upstream)[-1]
    assert "Shows a map." not in prompts(upstream)[-1] and "Draws a map." in prompts(upstream)[-1]


def test_tools_keep_their_order(served, upstream, hello):
    agent = TALKS["chat"](served, [WEATHER, CLOCK])
    said = agent.say(hello)
    agent.tools.reverse()
    agent.give(said, "Dry")
    assert only_grows(upstream) and "kept their order" in served.log.splitlines()[-1]


def test_a_deferred_tool_is_declared_where_it_is_found(served, upstream, hello):
    clock, unseen = (as_anthropics(later) | {"defer_loading": True} for later in (CLOCK, MAP))
    request = {"model": "m", "max_tokens": 99, "thinking": {"type": "adaptive"}}
    create = anthropic_sdk(served).messages.create
    reply = create(messages=[user(hello)], tools=[unseen, as_anthropics()], **request)
    found = [{"type": "tool_reference", "tool_name": "get_time"}]
    result = {"type": "tool_result", "tool_use_id": reply.content[1].id, "content": found}
    upstream.routes[RAW] = raw_stream(CALLING.replace("get_weather", "get_time"))
    messages = [user(hello), assistant(reply.content), user([result])]
    reply = create(messages=messages, tools=[clock, unseen, as_anthropics()], **request)
    assert only_grows(upstream) and reply.content[1].name == "get_time"
    assert "Tells the time." in prompts(upstream)[1] and "a map" not in prompts(upstream)[1]
    assert not reply.thinkchat["notices"] and "deferred tools" in served.log.splitlines()[-1]


def test_the_attribution_is_left_out_and_nothing_else(served, upstream, hello):
    for version in "1d0", "2e1":
        system = [{"type": "text", "text": text} for text in (ATTRIBUTION % version, "Be brief.")]
        MessagesTalk(served, system=system).say(hello)
    first, second = prompts(upstream)
    assert first == second and first.startswith("<|im_start|>system\nBe brief.<")
    assert "attribution" in served.log.splitlines()[-1]


@apis
def test_tool_choice_none_keeps_the_tools_in_place_and_gives_no_call(served, upstream, hello, api):
    agent = TALKS[api](served, [WEATHER], stream=True)
    said = agent.say(hello)
    upstream.routes[RAW] = raw_stream(*f"{ANSWERING}\n{CALL}")
    said = agent.give(said, "Dry", choice="none")
    assert (said.text, said.calls, said.finish) == ("Yes", [], "stop") and only_grows(upstream)
    upstream.routes[RAW] = in_turn(raw_stream(*CALLING), raw_stream("No."))
    said = agent.say("And?", choice="none")
    assert (said.thought, said.text, said.calls) == ("Mine.", "No.", [])
    assert "Functions:" in prompts(upstream)[-2] and "Functions:" not in prompts(upstream)[-1]


def test_a_compaction_keeps_the_tools_and_a_withdrawal_does_not(served, upstream, hello):
    def after_a_call(text, **options):
        agent = ResponsesTalk(served, [WEATHER])
        upstream.routes[RAW] = raw_stream(CALLING)
        agent.history += agent.results([agent.say(hello).calls[0][0]], "Dry")
        upstream.routes[RAW], agent.tools = raw_stream(ANSWERING), []
        agent.say(text, **options)
        return agent, prompts(upstream)[-1].startswith(prompts(upstream)[-2] + CALLING)

    marked = {"x-codex-turn-metadata": json.dumps({"request_kind": "compaction"})}
    assert after_a_call("Sum it up.", extra_headers=marked)[1]
    assert "for a compaction" in served.log.splitlines()[-1]
    assert not after_a_call("No tools now.")[1]
    agent, kept = after_a_call("Sum it up.", extra_body={"tools": []})
    agent.say("Go on.", extra_body={"tools": []})
    assert kept and "Functions:" not in prompts(upstream)[-1]


def test_one_preset_follows_the_user_another_a_tool_and_none_a_side_job(upstream, hello):
    def start():
        return prompts(upstream)[-1].rpartition("assistant\n<think>\n")[2]

    with serving("--url", upstream.url, "--preset", "think", "--after-tool", "skip") as served:
        for talk in TALKS.values():
            upstream.routes[RAW] = in_turn(raw_stream(CALLING), raw_stream(CALL))
            agent = talk(served, [WEATHER], model="m@think")
            said = agent.say(hello)
            assert start() == "Okay"
            said = agent.give(said, "Dry")
            assert start().startswith("No deliberation")
            agent.history += agent.results([said.calls[0][0]], "Dry")
            agent.history.append({"role": "system", "content": "Mind the list."})
            said = agent.say("<system-reminder>\nAnd the date.\n</system-reminder>\n")
            assert start().startswith("No deliberation")
            agent.history += agent.results([said.calls[0][0]], "Refused")
            agent.say("Stop, and do this instead.")
            assert start() == "Okay"

        upstream.routes[RAW] = raw_stream(ANSWERING)
        title = {"x-codex-turn-metadata": json.dumps({"thread_source": "thread_title"})}
        ResponsesTalk(served).say("A title", model="m@think", extra_headers=title)
        assert start() == CLOSING
        session = {"x-claude-code-session-id": "1"}
        MessagesTalk(served).say("A title", model="m@think", effort="none", extra_headers=session)
        assert start() == CLOSING
        MessagesTalk(served).say("A question", model="m@think", extra_headers=session)
        assert start() == "Okay"


@pytest.fixture(scope="module")
def engine(tmp_path_factory):
    model = tmp_path_factory.mktemp("models") / "caller.gguf"
    write_hybrid(str(model), TOOLS_TEMPLATE.read_text(), recites=THOUGHT_AND_CALL)
    with on_engine(model, "--temperature", 0, ctx=8192) as served:
        yield served


@apis
@pytest.mark.engine
def test_no_token_is_read_twice_on_a_hybrid_model(engine, api):
    agent = TALKS[api](engine, [WEATHER], f"You speak {api}. " * 30, stream=True)
    said = agent.say("Plan my trip.")
    for effort, agent.tools in (
        ("high", [WEATHER]),
        ("medium", [CLOCK, WEATHER]),
        (None, [WEATHER, CLOCK]),
    ):
        assert said.calls[0][1:] == ("get_weather", {"city": "Oslo", "days": 5.0})
        agent.rewrite({"city": "Oslo"})
        held, said = said.prompt + said.written, agent.give(said, "Dry", effort=effort)
        assert said.cached >= held - 2


@pytest.mark.engine
def test_claude_codes_sessions_share_a_cache_and_a_programs_users_do_not(engine):
    def cached(user_id, first_line=""):
        system = f"{first_line}\n" + "You write code. " * 30
        return (
            MessagesTalk(engine, system=system.lstrip())
            .say("Hi", metadata={"user_id": user_id})
            .cached
        )

    sessions = [json.dumps({"device_id": "d", "session_id": name}) for name in "ab"]
    assert cached(sessions[0], ATTRIBUTION % 1) < 128 < cached(sessions[1], ATTRIBUTION % 2)
    assert cached(sessions[0]) == 0 < cached(sessions[1])  # As through a proxy.
    assert cached("ann") == cached("bob") == 0 < cached("ann")


@pytest.mark.engine
def test_the_opener_of_a_call_is_banned_where_none_may_be_made(tmp_path):
    phrases = "So.\n", "</think>", "<tool_call>", CALL.removeprefix("<tool_call>")
    write_hybrid(str(model := tmp_path / "m.gguf"), TOOLS_TEMPLATE.read_text(), recites=phrases)
    with on_engine(model, "--temperature", 0) as served:
        assert TALKS["chat"](served, [WEATHER]).say("Hi").calls
        said = TALKS["chat"](served, [WEATHER]).say("Hi", choice="none", limit=4)
    assert not said.calls and "<tool_call>" not in said.text and said.cached >= said.prompt - 2
    assert not said.raw.thinkchat["notices"]
