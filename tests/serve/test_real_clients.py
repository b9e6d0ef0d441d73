"""The real SDK and the real `llm`, on the embedded engine and in front of real llama-servers."""

import json
import os
import subprocess
import sys

import httpx
import openai
import pytest

from tests.support.servers import LLAMA_BUILDS, llama_server
from tests.support.serving import (
    CLOSED_THINK,
    TOOLS_TEMPLATE,
    WEATHER,
    assistant,
    on_engine,
    serving,
    user,
)

GREEDY = {"temperature": 0, "max_tokens": 12}


@pytest.fixture(scope="module", params=["embedded", *LLAMA_BUILDS])
def served(request, smollm2):
    if request.param == "embedded":
        with on_engine(smollm2, ctx=1024) as served:
            yield served
        return
    with (
        llama_server(request.param, smollm2, TOOLS_TEMPLATE) as url,
        serving("--url", url) as served,
    ):
        yield served


def test_the_closed_think_request_that_build_8646_refuses_is_answered(smollm2):
    messages = [user(), assistant(CLOSED_THINK)]
    with llama_server(8646, smollm2, TOOLS_TEMPLATE) as url, serving("--url", url) as served:
        direct = httpx.post(f"{url}/v1/chat/completions", json={"messages": messages} | GREEDY)
        reply = served.ask(*messages, **GREEDY)
    assert direct.status_code == 400
    assert "Paris" in reply.choices[0].message.content
    assert reply.choices[0].finish_reason in ("stop", "length")
    assert reply.usage.prompt_tokens > 20 and 0 < reply.usage.completion_tokens <= 12


def test_streamed_and_whole_replies_agree_and_the_second_is_cached(served):
    messages = user(), assistant(CLOSED_THINK + "The capital of France is")
    whole, streamed = served.ask(*messages, **GREEDY), served.streamed(*messages, **GREEDY)
    assert whole.choices[0].message.content.startswith(" Paris")
    assert streamed.choices[0].message.content == whole.choices[0].message.content
    assert streamed.choices[0].finish_reason == whole.choices[0].finish_reason
    usage = streamed.usage
    assert usage.total_tokens == usage.prompt_tokens + usage.completion_tokens
    again = [served.streamed(user(), max_tokens=1).usage for _ in range(2)][1]
    assert again.prompt_tokens_details.cached_tokens >= again.prompt_tokens - 2
    assert usage.completion_tokens_details.reasoning_tokens == 0


def test_a_steer_goes_on_in_reasoning_content_and_is_cut_by_the_limit(served):
    start = assistant(reasoning_content="Let me count: 1, 2, 3, 4, 5,")
    reply = served.ask(user("Count to 100."), start, temperature=0, max_completion_tokens=6)
    assert reply.choices[0].message.reasoning_content.startswith(" 6, 7")
    assert (reply.choices[0].message.content, reply.choices[0].finish_reason) == ("", "length")
    assert reply.usage.completion_tokens_details.reasoning_tokens == 6


@pytest.mark.parametrize("how", ["ask", "streamed"])
def test_a_stop_string_ends_the_answer_before_it(served, how):
    messages = user("Count to 100."), assistant(CLOSED_THINK + "1, 2, 3, 4, 5,")
    reply = getattr(served, how)(*messages, stop=["7, 8", "never"], temperature=0, max_tokens=40)
    assert (reply.choices[0].message.content, reply.choices[0].finish_reason) == (" 6, ", "stop")


def test_sampling_reaches_the_model(served):
    def after(start, **sampling):
        messages = user("Write something."), assistant(CLOSED_THINK + start)
        return served.ask(*messages, max_tokens=10, **sampling).choices[0].message.content

    greedy = after("Once", temperature=0)  # From here on, the prompt is cached alike for all.
    assert after("Once", temperature=2, seed=1) == after("Once", temperature=2, seed=1)
    assert len({after("Once", temperature=2, seed=seed) for seed in range(4)}) > 1
    assert after("Once", temperature=2, extra={"top_k": 1})[:12] == greedy[:12]
    cats = "cat cat cat cat cat cat"
    fewer = after(cats, temperature=0, frequency_penalty=2).count("cat")
    assert fewer < after(cats, temperature=0).count("cat")


def test_an_overflow_has_the_words_that_agents_look_for(served):
    for how in (served.ask, served.streamed):
        with pytest.raises(openai.BadRequestError, match="exceeds the available context") as raised:
            how(user("word " * 3000), max_tokens=32000)
        assert raised.value.code == "context_length_exceeded"


def test_a_reply_that_comes_back_without_its_reasoning_is_still_cached(served):
    question = user("Name a big city.")
    first = served.ask(question, model="any@skip", temperature=0, max_tokens=10)
    assert first.choices[0].message.reasoning_content
    answer = assistant(first.choices[0].message.content)
    second = served.ask(question, answer, user("Another?"), model="any@skip", max_tokens=2)
    assert second.usage.prompt_tokens_details.cached_tokens >= first.usage.total_tokens - 2
    assert second.thinkchat["miss"] is None


def test_a_forced_call_is_parsed_from_the_real_model_and_its_result_extends_the_prompt(served):
    # A worked example, without which this small model cannot finish a call.
    call = {"name": "get_weather", "arguments": '{"city": "Rome"}'}
    messages = [
        user("Weather in Rome?"),
        assistant(tool_calls=[{"id": "a", "type": "function", "function": call}]),
        {"role": "tool", "tool_call_id": "a", "content": "Sunny"},
        assistant("It is sunny."),
        user("Weather in Paris?"),
    ]
    options = {"model": "any@skip", "tools": [WEATHER], "temperature": 0}
    first = served.ask(*messages, tool_choice="required", max_tokens=40, **options)
    (made,) = first.choices[0].message.tool_calls
    assert first.choices[0].finish_reason == "tool_calls"
    assert made.function.name == "get_weather"
    assert json.loads(made.function.arguments)["city"] == "Paris"

    made.function.arguments = json.dumps(json.loads(made.function.arguments), indent=3)
    messages += [assistant(tool_calls=[made.model_dump()])]
    messages += [{"role": "tool", "tool_call_id": made.id, "content": "Rain"}]
    second = served.ask(*messages, max_tokens=2, **options)
    assert second.usage.prompt_tokens_details.cached_tokens >= first.usage.total_tokens - 2


def test_llm_holds_a_conversation_with_a_preset_named_as_the_model(served, tmp_path):
    (tmp_path / "extra-openai-models.yaml").write_text(
        f"- model_id: skip\n  model_name: local@skip\n  api_base: {served.url}\n"
    )

    def llm(*arguments):
        command = [sys.executable, "-m", "llm", *arguments, "-o", "temperature", "0"]
        return subprocess.run(
            [*command, "-o", "max_tokens", "12"],
            env=os.environ | {"LLM_USER_PATH": str(tmp_path)},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            check=True,
        ).stdout

    assert "Paris" in llm("-m", "skip", "What is the capital of France?")
    assert "Rome" in llm("-c", "--no-stream", "What is the capital of Italy?")
    last = served.log.splitlines()[-1]
    assert " skip · prompt " in last and "miss" not in last


def test_probabilities_come_in_openais_form_streamed_and_whole(served):
    messages = user(), assistant(CLOSED_THINK + "The capital of France is")
    options = {"logprobs": True, "top_logprobs": 3, "temperature": 0, "max_tokens": 2}
    for how in (served.ask, served.streamed):
        choice = how(*messages, **options).choices[0]
        tokens = choice.logprobs.content
        assert b"".join(bytes(each.bytes) for each in tokens).decode() == choice.message.content
        assert [len(each.top_logprobs) for each in tokens] == [3, 3]
        assert tokens[0].token == tokens[0].top_logprobs[0].token == " Paris"
        assert -1 < tokens[0].logprob < 0
    assert served.ask(*messages, max_tokens=1).choices[0].logprobs is None
