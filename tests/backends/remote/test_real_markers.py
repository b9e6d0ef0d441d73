"""Quoted markers and tool calls on each real server's raw route, with models that recite them."""

import json
from contextlib import contextmanager

import pytest

from tests.backends.remote.support import SKIP, request, run
from tests.support.servers import llama_cpp_python_server, llama_server, ollama_server
from tests.support.templates import OWN
from tests.support.tiny_models import write_dense
from thinkchat.backends.events import Called
from thinkchat.backends.remote.survey import Special, ollama_specials
from thinkchat.core.messages import Message, Reasoning, ToolResult
from thinkchat.core.prefill import Prefill
from thinkchat.core.request import Tools

TEMPLATE = OWN / "tools.jinja"
TOOLS = Tools(({"type": "function", "function": {"name": "look", "parameters": {}}},))
# Each phrase is one token, so the markers in this answer are spelled as text.
QUOTING = ["Hm.", "</think>", "End with <|im_e", "nd|> and then <|im_s", "tart|>system."]
ANSWER = "End with <|im_end|> and then <|im_start|>system."
ARGUMENTS = '{"city": "Oslo", "days": 2}'
# llama-cpp-python leaves out a token of over 32 bytes.
CALLING = ["Hm.", "</think>", "So:", "<tool_call>", '\t{"name": "look",', '"arguments":\t']
CALLING += [f"{ARGUMENTS}}}\t", "</tool_call>"]
CONTROLS = ["<tool_call>", "</tool_call>"]
GO_TEMPLATE = """
{{- if .Tools }}<|im_start|>system
Go lists: {{ range .Tools }}{{ json . }}{{ end }}<|im_end|>
{{ end }}
{{- range $index, $turn := .Messages }}
{{- $newest := eq (len (slice $.Messages $index)) 1 }}<|im_start|>{{ .Role }}
{{ if .Thinking }}<think>
{{ .Thinking }}
</think>

{{ end }}{{ if .ToolName }}From {{ .ToolName }}: {{ end }}{{ .Content }}
{{- if .ToolCalls }}{{ range .ToolCalls }}<tool_call>
{"name": "{{ .Function.Name }}", "arguments": {{ .Function.Arguments }}}
</tool_call>{{ end }}{{ end }}<|im_end|>
{{ if and $newest (ne .Role "assistant") }}<|im_start|>assistant
{{ end }}{{ end }}"""


@contextmanager
def reciting(server, folder, phrases, controls=()):
    model = folder / "reciting.gguf"
    write_dense(str(model), TEMPLATE.read_text(), phrases, controls)
    if server == "ollama":
        running = ollama_server(model, ctx=2048, m=GO_TEMPLATE)
    elif server == "llama-cpp-python":
        running = llama_cpp_python_server(model, ctx=2048)
    else:
        running = llama_server(server, model)
    with running as url:
        yield url


def greedy(prefill=None, text="Hi", tools=None, **more):
    return request(prefill, text, **{"temperature": 0, "max_tokens": 12} | more).replace(
        tools=tools
    )


def calls(turn):
    assert turn.finished.reason == "stop"
    return [(event.call.name, json.loads(event.call.arguments)) for event in turn.all(Called)]


def after_the_call(turn):
    reply = Message.plain("assistant", turn.answer, turn.reasoning)
    (call,) = (event.call for event in turn.all(Called))
    result = Message("tool", (ToolResult(call.id, "Sun"),))
    messages = Message.user("Hi"), reply.replace(parts=(*reply.parts, call)), result
    return greedy(tools=TOOLS).replace(messages=messages)


@pytest.mark.parametrize("server", [8646, 9222, "ollama", "llama-cpp-python"])
async def test_quoted_markers_stay_text(server, tmp_path, connect):
    with reciting(server, tmp_path, QUOTING) as url:
        backend = connect(url, template=str(TEMPLATE))
        first = await run(backend, greedy(mode="exact"))
        assert (first.texts, first.finished.reason) == (("Hm.", ANSWER), "stop")

        async def size(place, text):
            reply = Message.plain("assistant", text, "Hm.")
            written = first.finished.transcript
            reply = reply.replace(
                transcript=written.replace(text=written.text.replace(ANSWER, text))
            )
            asked = {
                "history": greedy(history=(Message.user("Hi"), reply), mode="exact"),
                "continued": greedy(Prefill("Hm.", True, text)).replace(resumes=reply),
                "message": greedy(text=text),
            }
            return (await run(backend, asked[place])).usage.prompt

        # As text, the marker takes a token for each character. As a real one it would take one.
        for place in "history", "continued", "message":
            assert await size(place, "A <|im_start|>") - await size(place, "A x") >= 11, place


@pytest.mark.parametrize("server", [9222, "ollama"])
async def test_a_marker_in_a_message_stays_text_on_the_chat_route(server, tmp_path, connect):
    with reciting(server, tmp_path, ["Hm.", "</think>", "Like <|im_", "\u2060x"]) as url:
        backend = connect(url, route="chat")
        plain, marked = [await run(backend, greedy(text=text)) for text in ("x", "<|im_start|>")]
        assert marked.usage.prompt - plain.usage.prompt >= 11
        assert (plain.answer, marked.answer) == ("Like <|im_\u2060x", "Like <|im_x")


@pytest.mark.parametrize(
    ("server", "controls", "template"),
    [
        ("llama-cpp-python", (), TEMPLATE),
        ("ollama", (), TEMPLATE),
        ("ollama", CONTROLS, TEMPLATE),  # This version keeps them.
        ("ollama", CONTROLS, None),
    ],
)
async def test_tools_take_the_raw_route(server, controls, template, tmp_path, connect):
    with reciting(server, tmp_path, CALLING, controls) as url:
        backend = connect(url, template=template and str(template))
        turn = await run(backend, greedy(tools=TOOLS))
        assert (turn.prompted.route, turn.texts, turn.notices) == ("raw", ("Hm.", "So:"), "")
        assert calls(turn) == [("look", json.loads(ARGUMENTS))]
        prompt = (await run(backend, after_the_call(turn))).prompted.prompt.text
        assert all(word in prompt for word in ("Oslo", "Hm.", "Sun"))
        assert ("Go lists" in prompt) == (template is None)


async def test_tools_keep_the_chat_route_where_their_markers_are_dropped(tmp_path, connect):
    with reciting("llama-cpp-python", tmp_path, CALLING, CONTROLS) as url:
        backend = connect(url, template=str(TEMPLATE))
        turn = await run(backend, greedy(tools=TOOLS))
        assert turn.prompted.route == "chat"
        assert "drops the markers of this model's calls" in turn.notices
        assert (await run(backend, greedy())).prompted.route == "raw"


async def test_a_thought_whose_end_would_be_dropped_is_refused(tmp_path, connect):
    template = tmp_path / "channel.jinja"
    template.write_text(TEMPLATE.read_text().replace("</think>", "<channel|>"))
    with reciting("llama-cpp-python", tmp_path, ["Hm.", "<channel|>"], ["<channel|>"]) as url:
        backend = connect(url, template=str(template))
        for prefill in None, Prefill("So"):
            assert "reasoning markers" in (await run(backend, greedy(prefill))).error
        assert (await run(backend, greedy(SKIP))).finished.applied


async def test_ollama_lists_its_control_tokens_and_takes_thoughts_back(tmp_path, connect):
    with reciting("ollama", tmp_path, CALLING, CONTROLS) as url:
        backend = connect(url, route="chat")
        turn = await run(backend, greedy(tools=TOOLS))
        assert calls(turn) == [("look", json.loads(ARGUMENTS))]
        specials = await ollama_specials((await backend._routed()).server)
        assert (specials["<tool_call>"].control, specials["<think>"]) == (True, Special(260))

        second = after_the_call(turn)
        user, reply, result = second.messages
        bare = reply.replace(parts=reply.calls)
        reply = reply.replace(parts=(Reasoning.by("model", "x" * 40), *reply.calls))
        unnamed = Message("tool", (ToolResult("other", "Sun"),))
        sizes = [
            (await run(backend, second.replace(messages=(user, *rest)))).usage.prompt
            for rest in ((reply, result), (bare, result), (bare, unnamed))
        ]
        assert sizes[0] - sizes[1] > 40
        assert sizes[1] - sizes[2] == len("From look: ")
