"""What only the embedded engine does: grammars, and lanes that clients share."""

import json
from concurrent.futures import ThreadPoolExecutor

import openai
import pydantic
import pytest

from tests.support.chatting import as_json
from tests.support.serving import (
    CLOSED_THINK,
    THOUGHT_AND_CALL,
    TOOLS_TEMPLATE,
    WEATHER,
    as_an_agent_returns,
    assistant,
    on_engine,
    user,
)
from tests.support.terminal import wait_for
from tests.support.tiny_models import write_hybrid

CITY = {
    "type": "object",
    "properties": {
        "city": {"enum": ["Paris", "Rome"]},
        "rank": {"type": "integer", "minimum": 70, "maximum": 79},
    },
    "required": ["city", "rank"],
    "additionalProperties": False,
}


def schema(value):
    return {"type": "json_schema", "json_schema": {"name": "it", "schema": value}}


@pytest.fixture(scope="module")
def served(smollm2):
    with on_engine(smollm2, "--temperature", 0) as served:
        yield served


@pytest.fixture(scope="module")
def letters(tmp_path_factory):
    """A hybrid model that writes A to Z, and never stops."""
    path = tmp_path_factory.mktemp("models") / "letters.gguf"
    write_hybrid(str(path), TOOLS_TEMPLATE.read_text(), letters=True)
    return path


@pytest.mark.parametrize(
    "start, options",
    [
        (None, {"model": "any@skip"}),
        (None, {"reasoning_effort": "minimal"}),
        (CLOSED_THINK + '{"city": "Ro', {}),
        ("<think>\nIt is Paris.\n</think", {}),
    ],
    ids=["skip", "budget", "prefilled", "closed by the model"],
)
def test_a_schema_binds_the_answer_and_not_the_reasoning(served, start, options):
    messages = [user(), assistant(start)] if start else [user()]
    choice = served.streamed(*messages, response_format=schema(CITY), **options).choices[0]
    own = (start or "").partition(CLOSED_THINK)[2]
    value = json.loads(own + choice.message.content)
    assert value["city"] in ("Paris", "Rome") and 70 <= value["rank"] <= 79 and len(value) == 2
    assert choice.finish_reason == "stop"


def test_the_sdk_parses_its_own_model(served):
    class Verdict(pydantic.BaseModel):
        true: bool

    reply = served.sdk.chat.completions.parse(
        model="any@skip", messages=[user()], response_format=Verdict, max_tokens=40
    )
    assert isinstance(reply.choices[0].message.parsed, Verdict)


@pytest.mark.parametrize(
    "value",
    [
        {"type": "array", "uniqueItems": True},
        {"type": "array", "uniqueItems": True, "x-guidance": {"lenient": True}},
        {"$ref": "#/$defs/missing"},
        {"$ref": "other.json"},
        {"type": "string", "pattern": "("},
        {"type": 7},
    ],
)
def test_a_schema_that_cannot_be_enforced_is_refused_before_any_reasoning(served, value):
    with pytest.raises(openai.BadRequestError, match="cannot be enforced"):
        served.streamed(response_format=schema(value))


def test_a_prefill_that_breaks_the_schema_is_refused(served):
    with pytest.raises(openai.BadRequestError, match="does not match"):
        served.ask(user(), assistant("Well,"), response_format=schema(CITY))


def test_clients_at_once_get_each_their_own_reply(served):
    def count_from(number):
        start = ", ".join(str(number + step) for step in range(5)) + ","
        reply = served.streamed(user("Count on."), assistant(start), max_tokens=4)
        return reply.choices[0].message.content.strip(" ,")

    numbers = range(10, 90, 4)  # More than there are lanes.
    with ThreadPoolExecutor(len(numbers)) as clients:
        assert list(clients.map(count_from, numbers)) == [str(each + 5) for each in numbers]


@pytest.mark.parametrize("stream", [True, False])
def test_a_client_that_hangs_up_frees_its_lane(letters, home, stream):
    (home / "config").mkdir(parents=True)
    (home / "config" / "config.toml").write_text("lanes = 1\n")
    with on_engine(letters, "--temperature", 0, ctx=500_000, home=home) as served:
        if stream:
            with served.ask(stream=True) as chunks:
                next(chunks)
        else:
            with pytest.raises(openai.APITimeoutError):
                served.ask(timeout=0.5)
        assert served.ask(max_tokens=3).usage.completion_tokens == 3
        assert "the client hung up" in served.log


def test_a_tool_conversation_only_grows_on_a_hybrid_model_despite_side_requests(tmp_path, home):
    (home / "config").mkdir(parents=True)
    (home / "config" / "config.toml").write_text("lanes = 2\n")
    model = tmp_path / "caller.gguf"
    write_hybrid(str(model), TOOLS_TEMPLATE.read_text(), recites=THOUGHT_AND_CALL)
    messages, held = [user("Plan my trip. " * 20)], 0
    with on_engine(model, "--temperature", 0, ctx=8192, home=home) as served:
        for step in range(5):
            reply = served.ask(*messages, tools=[WEATHER], max_tokens=20)
            assert reply.usage.prompt_tokens_details.cached_tokens >= held - 2
            held = reply.usage.total_tokens
            messages += as_an_agent_returns(reply.choices[0].message, f"Step {step}")
            for side in range(3):
                served.ask(user(f"{side} Give this a title: {step}"), max_tokens=5)
    assert not list(home.glob("cache/snapshots/*")) and not (home / "data").exists()


def test_template_history_logs_the_miss_that_drift_then_finds_in_the_recording(letters, tmp_path):
    log = tmp_path / "requests.jsonl"
    options = "--history", "template", "--record", log, "--temperature", 0, "--budget", 40
    with on_engine(letters, *options) as served:
        answer = served.ask(max_tokens=50).choices[0].message.content
        served.ask(user("A title, please."), max_tokens=1)
        reply = served.ask(user(), assistant(answer), user("More."), max_tokens=1)
        assert reply.thinkchat["miss"]["cause"] in served.log.splitlines()[-1]
    found = as_json("drift", log, "--template", TOOLS_TEMPLATE)
    assert [each["compared_with"] for each in found["requests"]] == [None, None, 1]


def test_a_signal_tells_the_clients_that_wait(letters):
    with on_engine(letters, "--temperature", 0, ctx=500_000) as served:
        chunks = served.ask(stream=True)
        served.process.terminate()
        with pytest.raises(openai.APIError, match="shutting down"):
            list(chunks)
        wait_for(lambda: served.process.poll() is not None)


def test_thinkchat_takes_the_one_model_of_its_own_server(served):
    reply = as_json("ask", "Hello", "--url", served.url, "--max-tokens", 2)
    assert reply["usage"]["generated"] == 2 and "@" not in reply["model"]


def test_a_json_schema_without_a_schema_is_any_object(served):
    form = {"type": "json_schema", "json_schema": {"name": "it"}}
    reply = served.ask(model="any@skip", response_format=form, max_tokens=8)
    assert reply.choices[0].message.content.lstrip().startswith("{")


def test_a_strict_tool_is_held_to_its_schema(served):
    tool = {"type": "function", "function": {"name": "rank", "parameters": CITY, "strict": True}}
    reply = served.ask(model="any@skip", tools=[tool], tool_choice="required", max_tokens=60)
    value = json.loads(reply.choices[0].message.tool_calls[0].function.arguments)
    assert value["city"] in ("Paris", "Rome") and 70 <= value["rank"] <= 79 and len(value) == 2
    assert "`strict`" not in str(reply.thinkchat["notices"])


def cached(served, *messages, **options):
    reply = served.ask(*messages, max_tokens=2, **options)
    return reply.usage.prompt_tokens_details.cached_tokens


@pytest.mark.parametrize("options", [{}, {"model": "any@skip"}, {"reasoning_effort": "minimal"}])
@pytest.mark.parametrize("model", ["smollm2", "letters"])
def test_a_partly_right_guess_at_another_clients_prompt_finds_no_more_cached(
    model, options, request
):
    system = {"role": "system", "content": "You keep the books."}
    with on_engine(request.getfixturevalue(model), "--temperature", 0) as served:
        cached(served, system, user("The code is 4 7 1 9 0 3."), **options)
        guesses = ["None of it.", "The code is 4 7 1 5 5 5.", "A code."]
        counts = [cached(served, system, user(guess), **options) for guess in guesses]
        assert len(set(counts)) == 1 and counts[0] > 4
        assert cached(served, system, user("The code is 4 7 1 9 0 3."), **options) > counts[0] + 8


@pytest.mark.parametrize("model", ["smollm2", "letters"])
def test_even_an_exact_guess_at_another_clients_prompt_finds_nothing_cached(model, request):
    secret = {"role": "system", "content": "You keep the books. " * 40}, user("The code is 4 7 1.")
    others = [
        {"extra_headers": {"authorization": "Bearer other"}},
        {"extra_headers": {"x-forwarded-for": "192.0.2.7"}},
        {"extra_headers": {"origin": "https://example.com"}},
        {"user": "other"},
        {"extra": {"cache_salt": "other"}},
    ]
    page = "--allow-origin", "https://example.com"
    with on_engine(request.getfixturevalue(model), *page, ctx=4096) as served:
        cached(served, *secret)
        for other in others:
            reply = served.ask(*secret, max_tokens=2, **other)
            assert reply.usage.prompt_tokens_details.cached_tokens == 0
            assert reply.thinkchat["miss"] is None
        assert cached(served, *secret) > 128 < cached(served, *secret, **others[-1])


def test_another_question_on_a_long_text_reads_less_than_a_block_of_it_again(served):
    text = "The quick brown fox jumps over the lazy dog. " * 30
    first = served.ask(user(text + "Who jumps?"), max_tokens=1).usage.prompt_tokens
    assert first - 128 < cached(served, user(text + "Who is lazy?")) == 256
