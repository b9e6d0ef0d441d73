"""Each template's calls, from the rendering to the parsed arguments."""

import json
import re

import pytest

from tests.prompt.support import ALL, ask, template
from tests.prompt.tool_support import (
    ALLOCATE,
    OFFERED,
    REFUSED,
    WITH_TOOLS,
    WRITE,
    builder_for,
    calling,
    read,
    read_at_every_cut,
    reading_for,
    request_for,
    results,
    spelled,
    thought,
    tool,
)
from tests.support.templates import EXPECTED, FURTHER, needs_corpus
from thinkchat.core.messages import Message
from thinkchat.core.prefill import Prefill
from thinkchat.prompt.builder import PromptBuilder
from thinkchat.prompt.calls import derive
from thinkchat.prompt.template import Template
from thinkchat.support.errors import Unsupported

NAME_COMES_FIRST = "meetkai-functionary-medium-v3.2.jinja"


def unnumbered(text):
    """A forced call has a plain number for its id."""
    return text.replace("call00001", "0")


def exactly(calls):
    """In Python, True == 1."""
    return json.dumps(calls, sort_keys=True)


@pytest.mark.parametrize("name", WITH_TOOLS)
def test_rendered_calls_parse_back_however_the_stream_is_cut(name):
    builder, request = builder_for(name), request_for()
    prompt = builder.build(request)
    assert all(each["function"]["name"] in prompt.text for each in OFFERED)
    several = builder.calling.convention.parallel
    for calls in ([ALLOCATE, WRITE] if several else [ALLOCATE], [WRITE], [("write_file", {})]):
        text = thought(builder, prompt) + spelled(builder, *calls)
        reasoning, answer, found = read_at_every_cut(builder, request, text)
        assert (reasoning, answer) == ("Hm." if thought(builder, prompt) else "", "")
        assert exactly(found) == exactly(calls)


@needs_corpus
def test_forty_eight_of_the_publishers_templates_do_tools():
    assert sum(bool(builder_for(name).call_markers()) for name in (*EXPECTED, *FURTHER)) == 48


@pytest.mark.parametrize("name", [name for name in (*ALL, *FURTHER) if name in REFUSED])
def test_the_others_refuse_with_the_reason(name):
    with pytest.raises(Unsupported, match=re.escape(REFUSED[name])):
        builder_for(name).build(request_for())
    assert builder_for(name).call_markers() == set()


@pytest.mark.parametrize(
    ("old", "new", "reason"),
    [
        ("value | string", "value | string | replace('\\n', ' ')", "do not parse back"),
        ("'\\n</value>\\n'", "'\\n'", "neither JSON, tagged"),
        ("+ turn.content", "+ (turn.content if turn.role != 'tool' else '')", "results out"),
        ("'\\n<use>", "'<|over|><use>", "where a reply ends"),
        ("turn.tool_calls or []", "[]", "shows nowhere"),
    ],
)
def test_a_template_that_spoils_calls_is_refused(old, new, reason):
    source = template("calls_tagged.jinja").source
    assert old in source
    with pytest.raises(Unsupported, match=reason):
        PromptBuilder(Template(source.replace(old, new))).build(request_for())


def test_nothing_is_derived_until_a_request_has_tools(monkeypatch):
    monkeypatch.setattr(derive, "_derive", pytest.fail)
    builder = PromptBuilder(template("tools.jinja"))
    earlier = [Message.user("One?"), Message.plain("assistant", "One.")]
    assert "Functions" not in ask(builder, earlier=earlier, history="exact").text
    assert builder.call_reader(request_for(offered=())) is None


def test_a_template_that_renders_calls_but_no_tools_gets_them_in_the_system_text():
    text = builder_for("thinking.jinja").build(request_for(system="Be brief.")).text
    system = text.partition("<|im_end|>")[0]
    assert system.startswith("<|im_start|>system\nBe brief.\n\n")
    assert json.dumps(OFFERED[0]["function"]) in system
    assert '<tool_call>{"name": "function_name"' in system


def test_a_call_that_the_template_only_describes_is_written_into_the_reply():
    messages = Message.user("Go."), calling(("write_file", {"mode": 1}), text="Now."), results("ok")
    text = builder_for("calls_in_prose.jinja").build(request_for(*messages)).text
    call = '<ask>\n{"name": "write_file", "arguments": {"mode": 1}}\n</ask>'
    assert text.endswith(f"<|assistant|>Now.\n{call}<|over|><|tool|>ok<|over|><|assistant|>")


@pytest.mark.parametrize("history", ["template", "exact"])
@pytest.mark.parametrize("name", WITH_TOOLS)
def test_loose_schemas_are_rendered(name, history):
    properties = {
        "untyped": {},
        "either": {"anyOf": [{"type": "string"}, {"type": "null"}]},
        "maybe": {"type": ["integer", "null"]},
        "rows": {"type": "array", "items": {"$ref": "#/$defs/Row"}},
        "choice": {"enum": ["a", "b"]},
        "level": {"type": "integer", "enum": [1, 2], "default": 1},
    }
    offered = [
        {"type": "function", "function": {"name": "bare_tool"}},
        {
            "type": "function",
            "function": {"name": "loose", "parameters": {"properties": properties}},
        },
    ]
    text = builder_for(name).build(request_for(offered=offered, history=history)).text
    assert "bare_tool" in text and all(key in text for key in properties)


@pytest.mark.parametrize("named", [None, "write_file"])
@pytest.mark.parametrize("name", WITH_TOOLS)
def test_a_required_call_is_begun_in_the_prompt(name, named):
    builder = builder_for(name)
    prefill = Prefill("Hm.", True) if builder.dialect.reasons else Prefill()
    request = request_for(required=True, named=named, prefill=prefill)
    if name == NAME_COMES_FIRST and not named:
        with pytest.raises(Unsupported, match="Name one"):
            builder.build(request)
        return
    prompt, free = builder.build(request), builder.build(request_for(prefill=prefill))
    whole = spelled(builder, WRITE)
    begun = whole[: whole.index("write_file")] + (named or "")
    assert unnumbered(prompt.text) == unnumbered(free.text + begun)
    rest = whole[len(begun) :]
    assert read_at_every_cut(builder, request, rest) == ("", "", [WRITE])
    assert unnumbered(prompt.transcript(rest).text).endswith(unnumbered(whole))


def test_the_only_function_that_is_allowed_is_named_in_the_prompt():
    request = request_for(required=True, prefill=Prefill(closed=True))
    request = request.replace(tools=request.tools.replace(allowed=("allocate-2",)))
    assert builder_for("tools.jinja").build(request).text.endswith('{"name": "allocate-2')


def test_an_open_prefill_begins_no_call():
    builder = builder_for("tools.jinja")
    request = request_for(required=True)
    assert builder.build(request) == builder.build(request_for())
    assert read(reading_for(builder, request), ["a\n</think>\n\nb"]) == ("a", "b", [])


@pytest.mark.parametrize(
    ("offered", "end"),
    [([tool("get")], '{"name": "get'), ([tool("get"), tool("get_all")], '"get", "arguments":')],
)
def test_a_forced_name_is_closed_if_another_tool_begins_with_it(offered, end):
    named = "get" if len(offered) > 1 else None
    request = request_for(offered=offered, required=True, named=named, prefill=Prefill(closed=True))
    assert builder_for("tools.jinja").build(request).text.endswith(end)


def test_a_forced_call_is_numbered_after_the_earlier_ones():
    messages = Message.user("Go."), calling(WRITE, WRITE), results("a", "b")
    prompt = builder_for("calls_numbered.jinja").build(request_for(*messages, required=True))
    assert prompt.text.endswith('<|act|>[{"n": "2", "tool": "')


def test_a_skipped_reasoning_leaves_the_choice_between_answer_and_call_open():
    builder, request = (
        builder_for("calls_addressed.jinja"),
        request_for(prefill=Prefill(closed=True)),
    )
    assert builder.build(request).text.endswith("<|over|><|from|>model")
    assert read_at_every_cut(builder, request, "<|kind|>reply<|body|>Hi") == ("", "Hi", [])
    assert read_at_every_cut(builder, request, spelled(builder, WRITE)) == ("", "", [WRITE])


def test_the_markers_of_a_format():
    assert builder_for("calls_quoted.jinja").call_markers() == {
        *("<|use|>", "<|q|>", "<|used|>", "<|got|>")
    }
