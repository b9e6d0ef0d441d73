"""No client gets another's text, and one that drops its reasoning still gets its own back."""

import os

import pytest

from tests.backends.remote.support import CHAT, RAW
from tests.support.scripted_server import ScriptedServer, chat_stream, delta, raw_stream
from tests.support.serving import (
    WEATHER,
    as_an_agent_returns,
    assistant,
    prompts,
    serving,
    system,
    user,
)

CLOSING = "\n</think>\n\n"
CALL = '<tool_call>\n{"name": "get_weather", "arguments": {"city": "Oslo"}}\n</tool_call>'
SECRET_TOOL = {"type": "function", "function": {"name": "vault", "description": "SECRET"}}


class Client:
    """Drops its reasoning. The model thinks what each turn says, and always answers alike."""

    def __init__(self, served, upstream, *history, **fields):
        self.served, self.upstream = served, upstream
        self.history, self.fields = list(history), fields

    def say(self, text, thought, prefill=None, **fields):
        """The prompt that the model got."""
        self.upstream.routes[RAW] = raw_stream(thought, CLOSING, "Yes")
        self.history.append(user(text))
        start = [assistant(prefill)] if prefill else []
        self.response = self.served.post(*self.history, *start, **self.fields | fields)
        assert self.response.status_code == 200, self.response.text
        self.history.append(assistant("Yes"))
        return prompts(self.upstream)[-1]


@pytest.fixture
def client(served, upstream):
    return lambda *history, **fields: Client(served, upstream, *history, **fields)


@pytest.fixture
def hello():
    """A greeting that no other test has sent to the shared server."""
    return f"Hi {os.urandom(4).hex()}"


DIFFERENCES = {
    "prefill": ([], {"prefill": "<think>\nSECRET"}),
    "preset": ([], {"model": "m@think"}),
    "tools": ([], {"tools": [SECRET_TOOL]}),
    "system": ([system("SECRET")], {}),
    "effort": ([], {"reasoning_effort": "high"}),
    "arguments": ([], {"chat_template_kwargs": {"persona": "SECRET"}}),
    "stop": ([], {"stop": "SECRET"}),
}


def test_an_identical_history_does_not_bring_the_thought_of_another_scope(client, hello):
    client(user="one").say(hello, "SECRET")
    other = client(user(hello), assistant("Yes"), user="two")
    assert "SECRET" not in other.say("And?", "More")


@pytest.mark.parametrize("order", ["before", "after", "alone"])
@pytest.mark.parametrize("lead, fields", DIFFERENCES.values(), ids=DIFFERENCES)
def test_the_same_answer_does_not_bring_another_clients_thought(client, hello, lead, fields, order):
    private, other = client(*lead), client()
    if order == "before":
        other.say(hello, "Plain")
    private.say(hello, "It says SECRET", **fields)
    if order == "after":
        other.say(hello, "Plain")
    other.history = [user(hello), assistant("Yes")]
    assert "SECRET" not in other.say("And?", "Plain") + other.response.text
    prompt = private.say("So?", "More", **fields)
    assert "It says SECRET" in prompt and "Plain" not in prompt


def test_a_client_that_prefilled_only_once_does_not_get_anothers_thought_for_its_own(client, hello):
    steering, other = client(), client()
    steering.say(hello, "Mine", prefill="<think>\nSo")
    other.say(hello, "Theirs")
    assert "Theirs" not in steering.say("And?", "More")


def test_reasoning_that_one_client_sent_does_not_come_back_through_a_later_thought(client, hello):
    private = client(user(hello), assistant("Yes", reasoning_content="SECRET"))
    private.say("And?", "I thought SECRET")
    private.say("So?", "Still SECRET")
    other = client(user(hello), assistant("Yes"), *private.history[2:])
    assert "SECRET" not in other.say("Well?", "Plain") + other.response.text
    prompt = private.say("Well?", "More")
    assert "I thought SECRET" in prompt and "Still SECRET" in prompt


@pytest.mark.parametrize("lead", [[], [system("SECRET")]], ids=["message", "system text"])
def test_a_miss_tells_nothing_of_another_clients_prompt(client, hello, lead):
    private, other = client(*lead), client()
    other.say(hello, "Plain")
    private.say(hello, "Plain")
    private.say("My word is SECRET", "Noted")
    other.history = [system("SECRE")] * len(lead) + other.history
    other.say("My word is", "Plain")
    miss = other.response.json()["thinkchat"]["miss"]
    assert miss["cause"] == ("system text changed" if lead else "message edited")
    told = [miss[key] for key in ("offset", "before", "was", "now", "tokens_lost")]
    assert told == [0, "", "", "", None] and "SECRET" not in other.response.text


def test_a_miss_quotes_the_clients_own_prompt(client, hello):
    own = client()
    own.say(hello, "Mine", tools=[SECRET_TOOL])
    own.say("And?", "More", tools=[WEATHER])
    assert own.response.json()["thinkchat"]["miss"]["was"] == ""  # It could be anyone's.
    own.upstream.routes[RAW] = raw_stream("Hm", CLOSING, CALL)
    call = own.served.ask(*own.history, user("Go"), tools=[WEATHER]).choices[0].message
    reply = own.served.ask(*own.history, user("Go"), *as_an_agent_returns(call, "Dry"))
    assert reply.thinkchat["miss"]["cause"] == "tools changed" and reply.thinkchat["miss"]["was"]


def test_each_prompt_extends_the_last_while_another_client_says_the_same(client, hello):
    own, twin = client(), client()
    own.say(hello, "One")
    before = own.say("And?", "Two")
    twin.say(hello, "Other")
    for text, thought, fields in [
        ("So?", "Two", {}),
        ("Then?", "Next", {"prefill": "<think>\nSo "}),
        ("Last?", "Next", {"prefill": "<think>\nSo ", "reasoning_effort": "high"}),
    ]:
        prompt = own.say(text, "Next", **fields)
        assert prompt.startswith(f"{before}{thought}{CLOSING}Yes")
        before = prompt


def test_a_prefilled_reply_that_comes_back_whole_keeps_its_place(client, hello):
    own = client()
    first = own.say(hello, " it is ", prefill="<think>\nSo")
    own.history[-1] = assistant("Yes", reasoning_content="So it is")
    assert own.say("And?", "More").startswith(f"{first} it is {CLOSING}Yes")


def test_the_ids_of_its_calls_give_each_agent_its_own_thought_whatever_it_changes(
    served, upstream, hello
):
    def call(thought, *start):
        upstream.routes[RAW] = raw_stream(thought, CLOSING, CALL)
        reply = served.ask(user(hello), *start, tools=[WEATHER], reasoning_effort="high")
        return as_an_agent_returns(reply.choices[0].message, "Dry")

    steps = {"First": call("First"), "Second": call("Second", assistant("<think>\nSECRET "))}
    steps["Third"] = call("Third")
    for thought, step in steps.items():
        served.ask(user(hello), *step, tools=[WEATHER, SECRET_TOOL])
        assert [name for name in steps if name in prompts(upstream)[-1]] == [thought]


@pytest.mark.parametrize("history", ["exact", "template"])
def test_a_chat_route_gets_back_the_reasoning_that_this_client_dropped(upstream, history):
    function = {"name": "get_weather", "arguments": '{"city": "Oslo"}'}
    call = delta(tool_calls=[{"index": 0, "id": "call_0", "function": function}])
    upstream.routes[CHAT] = chat_stream(delta(reasoning_content="SECRET"), call)
    with serving("--url", upstream.url, "--route", "chat", "--history", history) as served:
        message = served.ask(user(), tools=[WEATHER, SECRET_TOOL]).choices[0].message
        for tools, thought in ([WEATHER, SECRET_TOOL], "SECRET"), ([WEATHER], None):
            served.ask(user(), *as_an_agent_returns(message, "Dry"), tools=tools)
            sent = upstream.bodies(CHAT)[-1]["messages"][1]
            assert (sent.get("reasoning_content") or None) == thought


@pytest.mark.parametrize("kind", ["deepseek", "openrouter"])
def test_a_hosted_api_gets_its_own_form_of_the_reasoning_back_from_this_client_alone(kind, home):
    details = [{"type": "reasoning.encrypted", "data": "SECRET", "index": 0}]
    thought = (
        {"reasoning_content": "SECRET"} if kind == "deepseek" else {"reasoning_details": details}
    )
    function = {"name": "get_weather", "arguments": '{"city": "Oslo"}'}
    call = delta(tool_calls=[{"index": 0, "id": f"call_00_{'x' * 24}", "function": function}])
    with ScriptedServer({CHAT: chat_stream(delta(**thought), call)}) as api:
        (home / "config").mkdir(parents=True)
        (home / "config" / "config.toml").write_text(
            f'[profiles.api]\nurl = "{api.url}"\nkind = "{kind}"\nmodel = "m"\n'
        )
        with serving("--profile", "api", home=home) as served:
            message = served.ask(user(), tools=[WEATHER, SECRET_TOOL]).choices[0].message
            step = as_an_agent_returns(message, "Dry")
            served.ask(user(), *step, tools=[WEATHER], reasoning_effort="high")
            served.ask(
                user(), assistant(tool_calls=[{"function": function}]), step[1], tools=[WEATHER]
            )
    own, other = api.bodies(CHAT)[1:]
    assert thought.items() <= own["messages"][1].items() and "SECRET" not in str(other)
    assert "high" in (own.get("reasoning_effort"), own.get("reasoning", {}).get("effort"))


def test_a_servers_count_tells_a_client_no_more_than_whole_blocks_of_anothers_prompt(
    served, upstream, hello
):
    def told(cached, *messages):
        details = {"prompt_tokens_details": {"cached_tokens": cached}}
        usage = {"prompt_tokens": 300, "completion_tokens": 5} | details
        upstream.routes[RAW] = raw_stream("Hm", CLOSING, "Yes", usage=usage)
        reply = served.ask(*messages)
        counted = "cached" not in reply.thinkchat["estimated"]
        return reply.usage.prompt_tokens_details.cached_tokens, counted

    assert told(143, user("A guess")) == told(147, user(hello)) == (128, False)
    assert told(290, user(hello), assistant("Yes"), user("More")) == (290, True)
