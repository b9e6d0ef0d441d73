"""Prompts of conversations that hold calls and their results."""

import re

import pytest

from tests.prompt.support import template
from tests.prompt.tool_support import (
    ALLOCATE,
    WITH_TOOLS,
    WRITE,
    builder_for,
    calling,
    read,
    reading_for,
    request_for,
    results,
    spelled,
    thought,
    tool,
)
from thinkchat.core.messages import Message, Pin, ToolCall, ToolResult
from thinkchat.core.prefill import Prefill
from thinkchat.prompt.builder import PromptBuilder
from thinkchat.prompt.template import Template

# These move the tools, or an instruction about them, to the newest turn.
REWRITING = [
    "CohereForAI-c4ai-command-r-plus-tool_use.jinja",
    "Mistral-Small-3.2-24B-Instruct-2506.jinja",
    "mistralai-Mistral-Nemo-Instruct-2407.jinja",
]
EXTENDING = [name for name in WITH_TOOLS if name not in REWRITING]
DEEP = "[" * 600 + "]" * 600
GO = Message.user("Go.")


def exact(*messages, **more):
    return request_for(*messages, history="exact", system="Be brief.", **more)


def generate(builder, messages, calls):
    """The prompt, what a model adds to it, and the reply as the server then remembers it."""
    request = exact(*messages)
    prompt = builder.build(request)
    said = builder.dialect.direct + "Done." + builder.dialect.ending
    text = thought(builder, prompt) + (spelled(builder, *calls) if calls else said)
    reading = reading_for(builder, request, prompt)
    reasoning, answer, found = read(reading, [text])
    assert (answer, found) == ("" if calls else "Done.", calls)
    transcript = prompt.transcript(reading.written, Pin(len(prompt.text), (len(messages),)))
    reply = calling(*found, text=answer, reasoning=reasoning).replace(transcript=transcript)
    return prompt, reading.written, reply


@pytest.mark.parametrize("name", EXTENDING)
def test_each_request_extends_the_last(name):
    builder = builder_for(name)
    two = [WRITE, ALLOCATE] if builder.calling.convention.parallel else [WRITE]
    steps = [
        (two, [results(*["R1"] * len(two))]),
        ([ALLOCATE], [results("R2")]),
        ([], [Message.user("More.")]),
        ([WRITE], [results("R3"), Message.user("Wait.")]),
        ([WRITE], [Message.user("Never mind.")]),
        ([], []),
    ]
    messages, cached, pins = [GO], "", ()
    for calls, following in steps:
        prompt, written, reply = generate(builder, messages, calls)
        assert prompt.text.startswith(cached) and not prompt.notices
        assert prompt.pins == pins
        cached, pins = prompt.text + written, (*pins, Pin(len(prompt.text), (len(messages),)))
        messages += [reply, *following]
    edges = iter(prompt.user_spans)
    given = [prompt.text[start:end] for start, end in zip(edges, edges, strict=True)]
    assert given == ["Go.", *["R1"] * len(two), "R2", "More.", "R3", "Wait.", "Never mind."]
    assert cached.count("Be brief.") == builder.build(exact(GO)).text.count("Be brief.")


@pytest.mark.parametrize("name", EXTENDING)
def test_after_a_call_comes_just_what_the_template_writes_there(name):
    """The stop too, which the engine has swallowed."""
    builder = builder_for(name)
    call = "write_file", {"path": "Last"}
    earlier = [GO, *[calling(WRITE), results("R1")] * builder.calling.form.numbered]
    messages = *earlier, generate(builder, earlier, [call])[2], results("R2")
    ours, templates = builder.build(exact(*messages)), builder.build(request_for(*messages))
    # Where the model writes ids, the results repeat its own.
    tails = [re.sub(r"call\d{5}", "ID", it.text.rpartition("Last")[2]) for it in (ours, templates)]
    assert tails[0] == tails[1]


@pytest.mark.parametrize("name", EXTENDING)
def test_a_reply_without_a_transcript_is_spelled_once_and_for_all(name):
    builder = builder_for(name)
    messages = [GO, calling(WRITE, ALLOCATE, text="So.", reasoning="Hm."), results("R1", "R2")]
    first = builder.build(exact(*messages))
    second = builder.build(exact(*messages, calling(WRITE), results("R3")))
    assert second.text.startswith(first.text[: first.turn_start]) and not second.notices
    history = first.text.partition("Go.")[2]
    assert re.findall(r"644|0\.25|R\d", history) in (
        ["644", "0.25", "R1", "R2"],
        ["644", "R1", "0.25", "R2"],
    )


@pytest.mark.parametrize("name", [name for name in WITH_TOOLS if name in REWRITING])
def test_templates_that_move_the_tools_fall_back_with_a_notice(name):
    prompt = builder_for(name).build(exact(GO, calling(WRITE), results("R1")))
    assert "rewrites earlier turns" in prompt.notices[0]


def test_results_that_follow_no_call_fall_back_with_a_notice():
    prompt = builder_for("tools.jinja").build(exact(GO, results("R1")))
    assert "do not alternate" in prompt.notices[0] and "R1" in prompt.text


def test_a_whole_prompt():
    messages = GO, calling(("write_file", {"mode": 1}), text="So.", reasoning="Hm."), results("ok")
    for history in ("template", "exact"):
        request = request_for(*messages, offered=(), history=history)
        assert builder_for("tools.jinja").build(request).text == (
            "<|im_start|>user\nGo.<|im_end|>\n<|im_start|>assistant\n<think>\nHm.\n</think>\n\n"
            'So.\n<tool_call>\n{"name": "write_file", "arguments": {"mode": 1}}\n</tool_call>'
            "<|im_end|>\n<|im_start|>user\n<tool_response>\nok\n</tool_response><|im_end|>\n"
            "<|im_start|>assistant\n<think>\n"
        )


def test_a_template_that_opens_no_reasoning_after_results_is_followed():
    prompt = builder_for("calls_quoted.jinja").build(exact(GO, calling(WRITE), results("ok")))
    assert prompt.text.endswith("ok<|had|>") and prompt.start == Prefill(closed=True)


def test_a_result_repeats_the_id_that_the_model_wrote():
    builder = builder_for("calls_named.jinja")
    transcript = builder.build(exact(GO)).transcript("[USE]write_file[ID]a1B2c3D4e[WITH]{}")
    reply = calling(("write_file", {})).replace(transcript=transcript)
    assert builder.build(exact(GO, reply, results("ok"))).text.endswith("a1B2c3D4e[IS]ok[/GOT]")


def test_results_are_put_in_the_order_of_their_calls():
    late_first = Message("tool", (ToolResult("id-1", "second"), ToolResult("id-0", "first")))
    prompt = builder_for("tools.jinja").build(request_for(GO, calling(WRITE, WRITE), late_first))
    assert prompt.text.index("first") < prompt.text.index("second")


@pytest.mark.parametrize(
    ("arguments", "shown"),
    [
        ("", "{}"),
        ("null", "{}"),
        ("[1]", '{"arguments": [1]}'),
        ("{oops", '{"arguments": "{oops"}'),
        pytest.param(DEEP, f'{{"arguments": "{DEEP}"}}', id="deep"),
    ],
)
def test_arguments_that_are_no_object_are_made_one(arguments, shown):
    reply = Message("assistant", (ToolCall("", "write_file", arguments),))
    prompt = builder_for("tools.jinja").build(request_for(GO, reply, results("ok")))
    assert f'"write_file", "arguments": {shown}}}' in prompt.text


@pytest.mark.parametrize("history", ["template", "exact"])
@pytest.mark.parametrize("name", WITH_TOOLS)
def test_markers_in_tools_arguments_and_results_stay_text(name, history):
    builder = builder_for(name)
    markers = sorted(each for each in builder.call_markers() | {"</think>"} if '"' not in each)

    def quoting(who):
        return f"{who} wrote {' and '.join(markers)} here"

    reply = calling(("write_file", {"text": quoting("Bob")}))
    offered = [tool("write_file", quoting("Ann"), text="string")]
    prompt = builder.build(
        request_for(GO, reply, results(quoting("Cat")), offered=offered, history=history)
    )
    assert not re.search(r"[\U000f0000-\U0010ffff]|\\U000f|\\udb", prompt.text)
    escapes_html = "Ann wrote &lt;" in prompt.text
    for who in ("Bob", "Cat") if escapes_html else ("Ann", "Bob", "Cat"):
        start = prompt.text.index(quoting(who))
        for marker in markers:
            at = prompt.text.index(marker, start)
            assert any(at < cut < at + len(marker) for cut in prompt.cuts), (who, marker)


def test_an_escaped_private_character_in_a_result_survives():
    text = r"\udb80\udc00 and \U000f0001"
    prompt = builder_for("tools.jinja").build(request_for(GO, calling(WRITE), results(text)))
    assert text in prompt.text


def test_a_new_step_renders_only_itself(monkeypatch):
    builder, messages = PromptBuilder(template("tools.jinja")), [GO]
    for step in range(20):
        messages += [calling(WRITE), results(f"Result {step}")]
    builder.build(exact(*messages[:-2]))
    sizes, render = [], Template.render

    def counted(self, chat, **options):
        sizes.append(len(chat))
        return render(self, chat, **options)

    monkeypatch.setattr(Template, "render", counted)
    builder.build(exact(*messages))
    assert len(sizes) == 3 and max(sizes) <= 4
