"""Tool loops and a request's own settings, on scripts that follow each server's documentation."""

import json

import pytest

from tests.backends.remote.support import CHAT, RAW, SKIP, Turn, llama_routes, request, run
from tests.backends.remote.test_kinds import BETA, CHANNELS, SELF_OPENED, ollama
from tests.backends.remote.test_raw_route import python_server
from tests.support.scripted_server import (
    Response,
    chat_stream,
    delta,
    error,
    in_turn,
    json_response,
    model_list,
    raw_stream,
)
from tests.support.serving import WEATHER, as_an_agent_returns, serving, user
from tests.support.templates import OWN
from thinkchat.backends.events import AnswerDelta, Called, Miscalled
from thinkchat.backends.remote.chat_reader import ChatReader
from thinkchat.backends.remote.chunks import Chunk
from thinkchat.backends.remote.raw_route import with_cuts
from thinkchat.core.messages import Message, ToolCall, ToolResult, Transcript
from thinkchat.core.prefill import Prefill
from thinkchat.core.reply import SentPrompt
from thinkchat.core.request import Tools
from thinkchat.prompt.frame import Markers

OFFERED = tuple({"type": "function", "function": {"name": name}} for name in "fgh")
TOOLS = Tools(OFFERED)
WITH_TOOLS = (OWN / "tools.jinja").read_text()


def piece(arguments, name="f", **more):
    return {"index": 0, "function": {"name": name, "arguments": arguments}, **more}


def calling(arguments, name="f"):
    return delta(tool_calls=[piece(arguments, name, id="1")])


def asking(tools=TOOLS, **more):
    return request(**more).replace(tools=tools)


def loop(thought="Look", transcript=None):
    said = Message.plain("assistant", "", thought).parts
    called = Message("assistant", (*said, ToolCall("1", "f", "{}")), transcript)
    result = Message("tool", (ToolResult("1", "Sun"),))
    return Message.user("One"), called, result, Message.plain("assistant", "Two", "Hmm")


def read(text, arguments, tools=TOOLS, name="f", at_limit=False):
    """A character at a time."""
    reader, turn = ChatReader(SentPrompt("", 0), None, Prefill(), None, tools=tools), Turn()
    chunks = [*(Chunk(text=character) for character in text), Chunk(calls=[piece("", name)])]
    chunks += [Chunk(calls=[piece(character, "")]) for character in arguments]
    for event in [event for chunk in chunks for event in reader.feed(chunk)]:
        turn.add(event)
    for event in reader.finish(True, at_limit):
        turn.add(event)
    return turn


SPELLED = '{"n":1.10, "big": 1e400, "s": "é \\u00e9 </think>", "arguments": {"a": 0.50}}'


@pytest.mark.parametrize("sent", [json.dumps(SPELLED), SPELLED], ids=["text", "object"])
async def test_arguments_arrive_as_the_server_spelled_them(scripted, sent):
    line = json.dumps(calling("HERE")).replace('"HERE"', sent)
    stream = chat_stream(f"data: {line}\n\n".encode(), finish="tool_calls")
    turn = await run(scripted({CHAT: stream}, model="m")[1], asking())
    assert turn.all(Called) == [Called(ToolCall("1", "f", SPELLED))]
    assert (turn.usage.generated > 9, "generated" in turn.usage.estimated) == (True, True)


@pytest.mark.parametrize("finish", ["stop", "length"])
async def test_a_raw_call_is_mended_only_if_the_model_ended_its_turn(scripted, finish):
    stream = raw_stream('<tool_call>\n{"name": "f", "arguments": {}}\n</tool_call>', finish=finish)
    _, backend = scripted(llama_routes(WITH_TOOLS) | {RAW: stream})
    turn = await run(backend, asking(prefill=Prefill("So.\n")))
    assert len(turn.all(Called)) == (finish == "stop")


async def test_a_key_repeated_in_ollamas_object_is_seen(scripted):
    call = '{"function": {"name": "f", "arguments": {"path": "a", "path": "b"}}}'
    line = f'{{"message": {{"tool_calls": [{call}]}}, "done": true}}\n'
    routes = ollama(SELF_OPENED) | {"/api/chat": Response([line.encode()])}
    turn = await run(scripted(routes, route="chat")[1], asking())
    assert (turn.all(Called), "repeat" in turn.all(Miscalled)[0].problem) == ([], True)


@pytest.mark.parametrize(
    ("arguments", "problem"),
    [
        ('{"a": 1, "a": 2}', "repeat the key 'a'"),
        ('{"o": [{"a": 1, "\\u0061": 2}]}', "repeat the key 'a'"),
        ("[1]", "not a JSON object"),
        ("null", "not a JSON object"),
        ('"{\\"a\\": 1}"', "not a JSON object"),
        ('{"a": ', "not valid JSON"),
        ('{"a": NaN}', "not valid JSON"),
        ('{"a": 1}{"a": 2}', "not valid JSON"),
        ("[" * 5000, "not valid JSON"),
    ],
    ids=range(9),
)
def test_arguments_with_no_one_reading_are_no_call(arguments, problem):
    turn = read("", arguments)
    (miscalled,) = turn.all(Miscalled)
    assert (turn.all(Called), miscalled.text) == ([], f"f({arguments})")
    assert problem in miscalled.problem


def test_no_arguments_are_an_empty_object_unless_the_limit_came_first():
    assert read("", "").all(Called)[0].call.arguments == "{}"
    assert read("", "", at_limit=True).all(Called) == []
    assert read("", "{}", name="").all(Called) == []


@pytest.mark.parametrize("text", ["I will look.\n", "<", "[TH", "Use `</think>`:", "```\na\n```"])
def test_text_before_a_call_is_kept(text):
    turn = read(text, "{}")
    assert (turn.texts, type(turn.events[-1])) == (("", text), Called)


@pytest.mark.parametrize("text", ["Never run:\n```xml\n", "Never run:\n~~~", "Never run `"])
def test_a_call_that_the_server_took_out_of_code_is_not_delivered(text):
    turn = read(text, "{}")
    assert (turn.answer, turn.all(Called), len(turn.all(Miscalled))) == (text, [], 1)


async def test_a_call_in_the_content_stays_text(scripted):
    text = '```\n<tool_call>{"name": "f", "arguments": {}}</tool_call>\n</think>\n<|im_end|>\n```'
    turn = await run(scripted({CHAT: chat_stream(*text)}, model="m")[1], asking())
    assert (turn.texts, turn.all(Called | Miscalled)) == (("", text), [])


def named(name):
    return {"type": "function", "function": {"name": name}}


LISTED = {"mode": "required", "tools": [named("f"), named("g")]}


@pytest.mark.parametrize(
    ("kind", "tools", "offered", "choice"),
    [
        ("generic", TOOLS.replace(allowed=("f", "g")), "fg", None),
        ("generic", TOOLS.replace(allowed=("f", "g"), required=True), "fg", "required"),
        ("generic", TOOLS.replace(named="f", required=True), "fgh", named("f")),
        ("llama-server", TOOLS.replace(named="f", required=True), "f", "required"),
        (
            "openai",
            TOOLS.replace(allowed=("f", "g"), required=True),
            "fgh",
            {"type": "allowed_tools", "allowed_tools": LISTED},
        ),
    ],
)
async def test_only_allowed_functions_are_called(scripted, kind, tools, offered, choice):
    answers = in_turn(chat_stream(calling("{}", "h")), chat_stream(calling("{}")))
    server, backend = scripted({CHAT: answers}, model="m", kind=kind)
    wrong, right = [await run(backend, asking(tools.replace(parallel=False))) for _ in range(2)]
    assert (wrong.all(Called), len(wrong.all(Miscalled)), len(right.all(Called))) == ([], 1, 1)
    body = server.bodies(CHAT)[0]
    assert (body["tools"], body.get("tool_choice")) == (list(map(named, offered)), choice)
    assert body["parallel_tool_calls"] is False


@pytest.mark.parametrize(
    ("kind", "field", "thought", "sent"),
    [
        ("deepseek", "reasoning_content", "Look", ["Look", "Hmm"]),
        ("deepseek", "reasoning_content", "", ["", "Hmm"]),
        ("kimi", "reasoning_content", "Look", ["Look", "Hmm"]),
        ("generic", "reasoning_content", "", [None, "Hmm"]),
        ("openrouter", "reasoning", "Look", ["Look", "Hmm"]),
        ("openai", "reasoning_content", "Look", [None, None]),
    ],
)
async def test_thoughts_go_back_whenever_there_are_tools(scripted, kind, field, thought, sent):
    server, backend = scripted({CHAT: chat_stream("c")}, model="m", kind=kind)
    question, *_, answer = history = loop(thought)
    await run(backend, asking(history=history))
    await run(backend, request(history=(question, answer)))
    with_tools, without = (body["messages"] for body in server.bodies(CHAT))
    assert [with_tools[index].get(field) for index in (1, 3)] == sent
    assert without[1] == {"role": "assistant", "content": "Two"}


async def test_a_server_that_refuses_past_thoughts_is_asked_without_them(scripted):
    refusal = error(400, "messages.1.reasoning_content: property is unsupported")
    server, backend = scripted({CHAT: in_turn(refusal, chat_stream("c"))}, model="m")
    assert (await run(backend, asking(history=loop()))).answer == "c"
    assert "Look" not in str(server.bodies(CHAT)[1])


async def test_reasoning_details_go_back_whole_to_the_same_model(scripted):
    text = {"type": "reasoning.text", "format": "anthropic-claude-v1", "index": 0}
    sealed = {"type": "reasoning.encrypted", "data": "b64", "id": "1", "index": 0}
    pieces = [text | {"text": "Lo", "signature": None}, text | {"text": "ok"}]
    pieces += [text | {"signature": "s"}, sealed, sealed | {"id": "2"}]
    stream = chat_stream(*(delta(reasoning_details=[part]) for part in pieces), calling("{}"))
    server, backend = scripted({CHAT: stream}, model="m", kind="openrouter")
    first = await run(backend, asking())
    second = asking(history=loop(first.reasoning, first.finished.transcript))
    await run(backend, second)
    sent = server.bodies(CHAT)[1]["messages"][1]
    whole = [text | {"text": "Look", "signature": "s"}, *pieces[3:]]
    assert (sent["reasoning_details"], "reasoning" in sent) == (whole, False)

    server, backend = scripted({CHAT: stream}, model="other", kind="openrouter")
    await run(backend, second)
    assert "reasoning_details" not in server.bodies(CHAT)[0]["messages"][1]


@pytest.mark.parametrize(
    ("raw", "shown", "overflow"),
    [
        (json.dumps({"error": {"message": "No thought_signature"}}), "No thought_signature", False),
        ({"error": {"message": "No images"}}, "No images", False),
        ("prompt is too long: 9 tokens > 8", "9 tokens > 8", True),
        ('{"error": {"message": "Less, please", "code": "context_length_exceeded"}}', "Less", True),
    ],
)
async def test_openrouter_gives_its_providers_words(scripted, raw, shown, overflow):
    fault = {"error": {"message": "Provider returned error", "code": 400, "metadata": {"raw": raw}}}
    for answer in json_response(fault, 400), chat_stream(fault):
        said = (await run(scripted({CHAT: answer}, model="m", kind="openrouter")[1])).error
        assert (shown in said, "too small a context" in said) == (True, overflow)


@pytest.mark.parametrize("owner", ["sglang", "vllm"])
async def test_a_server_that_renders_gets_tools_in_their_own_field(scripted, owner):
    server, backend = scripted(python_server(owner, WITH_TOOLS))
    turn = await run(backend, asking().replace(effort="low", template_args={"mood": "calm"}))
    assert "Functions:\n" in turn.prompted.prompt.text
    rendered = [body for body in server.bodies("/tokenize") if "messages" in body][-1]
    assert {"reasoning_effort": "low", "mood": "calm"}.items() <= rendered[
        "chat_template_kwargs"
    ].items()
    assert (server.bodies(RAW)[0]["stop_token_ids"], "variable" in turn.notices) == ([3], False)


@pytest.mark.parametrize(("kind", "route"), [(3, "chat"), (4, "raw")])
async def test_a_later_ollama_is_asked_which_markers_it_drops(scripted, kind, route):
    for template, marker, asked in (
        (WITH_TOOLS, "<tool_call>", asking()),
        (CHANNELS, "<channel|>", request()),
    ):
        routes = ollama(template)
        vocabulary = {
            "tokenizer.ggml.tokens": ["a", marker],
            "tokenizer.ggml.token_type": [1, kind],
        }
        routes["/api/show"] |= {"model_info": vocabulary}
        assert (await run(scripted(routes)[1], asked)).prompted.route == route


@pytest.mark.parametrize(
    ("kind", "fields"),
    [
        *((kind, {"reasoning_effort": "high"}) for kind in ("generic", "vllm", "sglang")),
        *((kind, {"reasoning_effort": "high"}) for kind in ("openai", "deepseek", "lmstudio")),
        *((kind, {"reasoning_effort": "high"}) for kind in ("koboldcpp", "kimi", "groq")),
        ("openrouter", {"reasoning": {"effort": "high"}}),
        ("tabbyapi", {"chat_template_kwargs": {"mood": "calm", "reasoning_effort": "high"}}),
        ("dashscope", None),
        ("llama-cpp-python", None),
    ],
)
async def test_effort_and_arguments_are_sent_or_named(scripted, kind, fields):
    server, backend = scripted({CHAT: chat_stream("c")}, model="m", kind=kind)
    turn = await run(backend, request().replace(effort="high", template_args={"mood": "calm"}))
    (body,) = server.bodies(CHAT)
    assert fields.items() <= body.items() if fields else "high" not in str(body)
    assert ('effort "high"' in turn.notices) == (fields is None)
    assert ("calm" in str(body)) != ("arguments: mood" in turn.notices)


async def test_an_effort_that_the_server_would_ignore_is_left_out_and_named(scripted):
    server, backend = scripted({CHAT: chat_stream("ok")}, model="m", kind="kimi")
    turn = await run(backend, request().replace(effort="medium"))
    assert 'effort "medium"' in turn.notices and "reasoning_effort" not in server.bodies(CHAT)[0]


async def test_an_effort_that_the_model_refuses_is_left_out_and_named(scripted):
    routes = ollama(SELF_OPENED)
    chat, refusal = routes["/api/chat"], error(400, 'invalid think value: "xhigh"')
    routes["/api/chat"] = lambda got: refusal if got.body.get("think") == "xhigh" else chat(got)
    server, backend = scripted(routes, route="chat")
    turns = [await run(backend, request().replace(effort=effort)) for effort in ("xhigh", "low")]
    assert [(turn.answer, "effort" in turn.notices) for turn in turns] == [
        ("c", True),
        ("c", False),
    ]
    assert [body.get("think") for body in server.bodies("/api/chat")] == ["xhigh", None, "low"]


async def test_no_effort_is_sent_beside_the_switch_that_turns_thinking_off(scripted):
    server, backend = scripted({CHAT: chat_stream("c")}, model="m", kind="deepseek")
    await run(backend, request(SKIP).replace(effort="high"))
    assert "reasoning_effort" not in server.bodies(CHAT)[0]


@pytest.mark.parametrize("kind", ["deepseek", "openrouter", "llama-server"])
@pytest.mark.parametrize("echoes", [True, False])
@pytest.mark.parametrize(("start", "rest"), [("[", "[1, 2], [3, 4]]"), ("0, " * 9, "0, " * 12)])
async def test_whether_a_server_echoes_is_learnt_once(scripted, kind, echoes, start, rest):
    start = start.strip()

    def complete(got):
        echo = got.body["messages"][-1]["content"] if echoes else ""
        if got.body.get("max_tokens") == 1:
            return chat_stream(echo + "s", finish="length")
        return chat_stream(*echo, *rest)

    routes = llama_routes() | {CHAT: complete, BETA: complete}
    server, backend = scripted(routes, kind=kind, route="chat")
    for _ in range(2):
        assert (await run(backend, request(Prefill(answer=start)))).answer == rest
    assert len(server.bodies(CHAT) + server.bodies(BETA)) == 3


async def test_one_character_is_no_echo_where_the_server_cannot_be_tried(scripted):
    answers = in_turn(error(400, "max_tokens must be 16 or more"), chat_stream("[1]]"))
    _, backend = scripted({CHAT: answers}, model="m", kind="openrouter")
    assert (await run(backend, request(Prefill(answer="[")))).all(AnswerDelta) == [
        AnswerDelta("[1]]")
    ]


async def test_koboldcpp_is_not_left_to_cut_a_chat(scripted):
    routes = {
        "/v1/models": model_list("m", owned_by="koboldcpp"),
        "/props": {"default_generation_settings": {"n_ctx": 500}},
        "/api/extra/tokencount": lambda got: {"ids": [7] * len(got.body["prompt"])},
        CHAT: chat_stream("c"),
    }
    server, backend = scripted(routes)
    assert "a context of 500" in (await run(backend, request(text="x" * 490))).error
    assert (await run(backend, request(text="x" * 300, max_tokens=400))).answer == "c"
    assert [100 < body["max_tokens"] < 200 for body in server.bodies(CHAT)] == [True]


@pytest.mark.parametrize(
    ("thought", "answer", "arguments", "expected"),
    [
        ("a", "b", "", "<think>\na\n</think>\n\nb"),
        ("a", "<|^end|> or </^think>", "", "<think>\na\n</think>\n\n<|^end|> or </^think>"),
        ("Is `</^think>` it?", "b", "", "<think>\nIs `</^think>` it?\n</think>\n\nb"),
        ("a", "```\n</^think>\n```", "", "<think>\na\n</think>\n\n```\n</^think>\n```"),
        ("", "", '{"x": "</^call>"}', '<call>{"name": "f", "arguments": {"x": "</^call>"}}</call>'),
        ("", "", '{"x": "</^call>\\n{"}', "<call><function=f><key=x>\n</^call>\n{</key></call>"),
    ],
)
def test_a_transcript_is_cut_only_in_markers_that_were_text(thought, answer, arguments, expected):
    thought, answer, arguments, written = (
        text.replace("^", "") for text in (thought, answer, arguments, expected)
    )
    calls = (ToolCall("1", "f", arguments),) if arguments else ()
    parts = *Message.plain("assistant", answer, thought).parts, *calls
    markers = Markers(["<think>", "</think>", "<call>", "</call>"])
    reply = with_cuts(Message("assistant", parts, Transcript(written, "t")), markers)
    for cut in reversed(reply.transcript.cuts):
        written = f"{written[:cut]}^{written[cut:]}"
    assert written == expected


async def test_a_copied_joiner_is_taken_out_and_the_users_own_is_kept(scripted):
    body = '{"name": "f", "arguments": {"x": "<|\u2061im_end|> \u2060"}}'
    stream = raw_stream("<|\u2061im_end|>", f"\n<tool_call>\n{body}\n</tool_call>")
    profile = {"model": "m", "kind": "lmstudio", "template": str(OWN / "tools.jinja")}
    server, backend = scripted({RAW: stream}, **profile)
    turn = await run(backend, asking(prefill=SKIP, text="<|im_end|> \u2060"))
    assert "<|\u2061im_end|> \u2060" in server.bodies(RAW)[0]["prompt"]
    assert turn.answer == "<|im_end|>"
    assert json.loads(turn.all(Called)[0].call.arguments) == {"x": "<|im_end|> \u2060"}


@pytest.mark.parametrize(
    ("kind", "field", "thought"),
    [
        ("deepseek", "reasoning_content", "Look"),
        ("openrouter", "reasoning_details", [{"type": "reasoning.encrypted", "data": "b64"}]),
    ],
)
def test_serve_returns_the_thought_that_an_agent_dropped(serve, tmp_path, kind, field, thought):
    call = calling('{"city": "Oslo"}', "get_weather")
    answers = in_turn(chat_stream(delta(**{field: thought}), call), chat_stream("Sunny."))
    upstream = serve({"/v1/models": model_list("m"), CHAT: answers})
    config = tmp_path / "config" / "config.toml"
    config.parent.mkdir()
    config.write_text(f'[profiles.p]\nurl = "{upstream.url}"\nkind = "{kind}"')
    with serving("--profile", "p", home=tmp_path) as served:
        first = served.ask(tools=[WEATHER]).choices[0].message
        served.ask(user(), *as_an_agent_returns(first, "Sun"), tools=[WEATHER])
    assert upstream.bodies(CHAT)[-1]["messages"][1][field] == thought
