"""Calls as real models write them: sloppy, cut off, or only talked about."""

import json
import time

import pytest

from tests.prompt.tool_support import (
    OWN_WITH_TOOLS,
    WRITE,
    builder_for,
    read,
    read_at_every_cut,
    reading_for,
    request_for,
    spelled,
)
from thinkchat.backends.events import Called
from thinkchat.prefill import Prefill
from thinkchat.prompt.calls.schema import spell
from thinkchat.prompt.calls.values import Untyped

SKIPPING = request_for(prefill=Prefill(closed=True))
CALL = '<tool_call>\n{"name": "write_file", "arguments": {"mode": 1}}\n</tool_call>'
MADE = "write_file", {"mode": 1}


def answer_and_calls(text, name="tools.jinja"):
    return read_at_every_cut(builder_for(name), SKIPPING, text)[1:]


@pytest.mark.parametrize(
    ("text", "answer", "count"),
    [
        (f"Let me see. \n\n{CALL}\n", "Let me see.", 1),
        (f"{CALL}\n\n{CALL}{CALL}", "", 3),
        (f"First.\n{CALL}\nThen.\n{CALL}", "First.\nThen.", 2),
        (f"{CALL}\nDone. ", "Done. ", 1),
        (f"Use <tool_call> so: {CALL}", "Use <tool_call> so:", 1),
        (f'<tool_call>{{"name": 1</tool_call>{CALL}', '<tool_call>{"name": 1</tool_call>', 1),
        ("a < b, <tool and more \n", "a < b, <tool and more \n", 0),
    ],
)
def test_text_around_calls_is_the_answer(text, answer, count):
    assert answer_and_calls(text) == (answer, [MADE] * count)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("tools", '<tool_call>{"arguments":{"mode":1},"name":"write_file"}</tool_call>'),
        (
            "tools",
            '<tool_call> \n {"name": "write_file", "parameters": {"mode": "1",}} </tool_call>',
        ),
        ("tools", "<tool_call>{'name': 'write_file', 'arguments': {'mode': 1.0}}</tool_call>"),
        ("tools", '<tool_call>{"name": "write_file", "arguments": "{\\"mode\\": 1}"}</tool_call>'),
        ("calls_tagged", "<use><tool=write_file><value=mode>1</value></tool></use>"),
        (
            "calls_tagged",
            "<use>\n\n<tool= write_file >\n <value=mode>\n 1 \n</value> </tool></use>",
        ),
        ("calls_named", '[USE]write_file[ID]a1B2c3D4e[WITH] {"mode": 1}'),
        ("calls_named", '[USE]write_file[WITH]{"mode": 1}'),
        ("calls_bare", '<|python_tag|>{"name": "write_file", "parameters": {"mode": 1}}'),
        ("calls_numbered", '<|act|> [ {"n": "7", "tool": "write_file", "input": {"mode": 1}}'),
        ("calls_addressed", '<|kind|>work for=tools.write_file <|as|>json<|body|>{"mode": 1}'),
    ],
)
def test_a_models_own_spelling_is_read(name, text):
    answer, calls = answer_and_calls(text, f"{name}.jinja")
    assert (answer, repr(calls)) == ("", repr([MADE]))


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("tools", '<tool_call>{"name": "write_file", "arguments": [1]}</tool_call>'),
        ("tools", '<tool_call>{"name": "write_file", "args": {"mode": 1}}</tool_call>'),
        ("tools", '<tool_call>{"name": "write_file", "arguments": {"mode": NaN}}</tool_call>'),
        ("tools", '<tool_call>{"name": "write_file", "arguments": {"mode": 1e999}}</tool_call>'),
        ("tools", '<tool_call>{"name": "write_file", "arguments": {"mode": 1 2}}</tool_call>'),
        ("tools", '<tool_call>{"arguments": {}}</tool_call>'),
        ("calls_tagged", "<use><tool=write_file><value=mode>1</value></use>"),
        ("calls_bare", '{"name": "Ada", "parameters": {}}'),
        ("calls_bare", 'Write {"name": "write_file", "parameters": {}}'),
        ("calls_addressed", '<|kind|>work for=browser<|body|>{"mode": 1}'),
    ],
)
def test_what_is_no_call_stays_text(name, text):
    assert answer_and_calls(text, f"{name}.jinja") == (text, [])


@pytest.mark.parametrize("name", OWN_WITH_TOOLS)
def test_a_call_that_is_cut_off_anywhere_stays_text(name):
    builder = builder_for(name)
    whole = spelled(builder, WRITE).removesuffix(builder.calling.form.closing)
    prompt = builder.build(SKIPPING)
    for size in range(1, len(whole)):
        assert read(reading_for(builder, SKIPPING, prompt), [whole[:size]]) == (
            "",
            whole[:size],
            [],
        )


def test_a_forced_call_that_is_cut_off_comes_out_with_its_start():
    request = request_for(required=True, named="write_file", prefill=Prefill(closed=True))
    answer = read_at_every_cut(builder_for("tools.jinja"), request, '", "argu')[1]
    assert answer == '<tool_call>\n{"name": "write_file", "argu'


def test_a_call_in_the_reasoning_is_only_reasoning():
    found = read_at_every_cut(builder_for("tools.jinja"), request_for(), f"{CALL}\n</think>\n\nNo.")
    assert found == (CALL, "No.", [])


@pytest.mark.parametrize(
    ("name", "text", "value"),
    [
        (
            "tools.jinja",
            '<tool_call>{"name": "write_file", "arguments": {"text": "</tool_call>\n"}}'
            "</tool_call>",
            "</tool_call>\n",
        ),
        (
            "calls_tagged.jinja",
            "<use><tool=write_file><value=text>\n\n a </value> b\n\n</value></tool></use>",
            "\n a </value> b\n",
        ),
    ],
)
def test_a_value_may_quote_the_markup(name, text, value):
    assert answer_and_calls(text, name) == ("", [("write_file", {"text": value})])


def test_each_call_is_reported_once_it_is_whole_with_an_id_of_its_own():
    reading = reading_for(builder_for("tools.jinja"), SKIPPING)
    assert reading.feed(CALL[:-1]) == []
    (first,), (second,) = reading.feed(">"), reading.feed(CALL)
    assert isinstance(first, Called) and first.call.id != second.call.id


@pytest.mark.parametrize("required", [False, True])
def test_the_marker_that_ends_a_turn_with_calls_stops_the_reading(required):
    builder, request = builder_for("calls_tagged.jinja"), request_for(required=required)
    reading = reading_for(builder, request)
    call = spelled(builder, WRITE).removeprefix(builder.call_reader(request).forced)
    assert read(reading, [f"{call}<|wait|>I made this result up<|wait|>"]) == ("", "", [WRITE])
    assert reading.stopped and reading.written == call


@pytest.mark.parametrize(
    ("schema", "value", "expected"),
    [
        ({"type": "string"}, Untyped("12"), "12"),
        ({"type": "string"}, 12, "12"),
        ({"type": "integer"}, Untyped("twelve"), "twelve"),
        ({"type": "integer"}, "true", "true"),
        ({"type": "boolean"}, Untyped("True"), True),
        ({"type": ["string", "null"]}, Untyped("None"), None),
        ({"type": ["string", "null"]}, Untyped("12"), "12"),
        ({"type": ["string", "null"]}, "null", "null"),
        ({"anyOf": [{"type": "number"}, {"type": "null"}]}, "2", 2),
        ({"enum": ["1", "2"]}, Untyped("1"), "1"),
        ({"$ref": "#/$defs/Id"}, Untyped("1"), "1"),
        ({"$ref": "#/properties/key"}, Untyped("1"), 1),
        ({"type": "array", "items": {"type": "integer"}}, "['1', 2]", [1, 2]),
        ({}, Untyped('{"a": null}'), {"a": None}),
        ({}, Untyped('"quoted"'), '"quoted"'),
        ({}, "12", "12"),
        (True, Untyped("{1, 2}"), "{1, 2}"),
    ],
)
def test_the_schema_gives_a_value_its_type(schema, value, expected):
    parameters = {"properties": {"key": schema}, "$defs": {"Id": {"type": "string"}}}
    assert json.dumps(typed({"key": value}, parameters)) == json.dumps({"key": expected})


@pytest.mark.parametrize(
    ("name", "start", "piece"),
    [
        ("tools", '<tool_call>{"name": "write_file", "arguments": {"text": "', 'ab\\" '),
        ("tools", "<tool_call>", "{[{["),
        ("tools", "", "<tool_call>{"),
        ("tools", "So", " \n"),
        ("calls_tagged", "<use><tool=write_file><value=text>", "a</value>"),
    ],
)
def test_time_grows_in_line_with_the_text(name, start, piece):
    def seconds(count):
        reading = reading_for(builder_for(f"{name}.jinja"), SKIPPING)
        began = time.process_time()
        assert read(reading, [start, *[piece] * count])[1] == start + piece * count
        return time.process_time() - began

    assert min(seconds(16_000), seconds(16_000)) < 24 * seconds(2_000)
