"""Calls as real models write them: sloppy, cut off, or only talked about."""

import json
import sys

import pytest

from tests.prompt.tool_support import (
    OFFERED,
    OWN_WITH_TOOLS,
    WRITE,
    builder_for,
    read,
    read_at_every_cut,
    reading_for,
    request_for,
    spelled,
)
from thinkchat.backends.events import (
    AnswerDelta,
    Called,
    Closed,
    Miscalled,
    ReasoningDelta,
    Rethought,
    Withheld,
)
from thinkchat.backends.reading import Reading
from thinkchat.core.prefill import Prefill
from thinkchat.prompt.calls.bodies import spell
from thinkchat.prompt.calls.reader import CallReader
from thinkchat.prompt.calls.values import Bare, Cursor, Untyped

SKIPPING = request_for(prefill=Prefill(closed=True))
CALL = '<tool_call>\n{"name": "write_file", "arguments": {"mode": 1}}\n</tool_call>'
TAGGED = "<use>\n<tool=write_file>\n<value=mode>\n1\n</value>\n</tool>\n</use>"
MADE = "write_file", {"mode": 1}
NS = "]<]own[>["
HEADER = "<|over|><|from|>model"


def answer_and_calls(text, name="tools"):
    name = name if name == "tools" else f"calls_{name}"
    return read_at_every_cut(builder_for(f"{name}.jinja"), SKIPPING, text)[1:]


def in_json(arguments):
    return f'<tool_call>{{"name": "write_file", "arguments": {arguments}}}</tool_call>'


def in_tags(values):
    return f"<use>\n<tool=write_file>\n{values}\n</tool>\n</use>"


def shown(events):
    return [event for event in events if not isinstance(event, Withheld)]


def events_of(text, name="tools.jinja", request=SKIPPING, complete=True):
    reading = reading_for(builder_for(name), request)
    return shown(reading.feed(text) + reading.finish(complete))


@pytest.mark.parametrize(("name", "call"), [("tools", CALL), ("tagged", TAGGED)])
@pytest.mark.parametrize(
    ("text", "answer", "count"),
    [
        ("Let me see. \n\n@\n", "Let me see.", 1),
        ("@\n\n@@", "", 3),
        ("First.\n@\nThen.\n@", "First.\n\nThen.", 2),
        ("@\nDone. ", "Done. ", 1),
        ("Use <tool_call> or <use> so: @", "Use <tool_call> or <use> so:", 1),
        ("<tool_call> and\n<use> are tags", "<tool_call> and\n<use> are tags", 0),
        ("The tags are <tool_call> and <use>", "The tags are <tool_call> and <use>", 0),
        ("a < b, <tool and more \n", "a < b, <tool and more \n", 0),
        ("Press the ` key.\n\n@", "Press the ` key.", 1),
        ("Press the ` key.@", "Press the ` key.", 1),
        ("A lone `.\n@\n\nThen `ls`.", "A lone `.\n\n\nThen `ls`.", 1),
        ("An escaped \\`@", "An escaped \\`", 1),
        ('I open "a"@', 'I open "a"', 1),
        ("Run `ls`@", "Run `ls`", 1),
        ("```\nls\n```\n@", "```\nls\n```", 1),
        ("```\nls\n````@@", "```\nls\n````", 2),
        ("~~~\n```\n~~~\n@", "~~~\n```\n~~~", 1),
        ("```ls``` it is.\n@", "```ls``` it is.", 1),
        ("> ```\n> ls\n\n@", "> ```\n> ls", 1),
    ],
)
def test_text_around_calls_is_the_answer(name, call, text, answer, count):
    assert answer_and_calls(text.replace("@", call), name) == (answer, [MADE] * count)


@pytest.mark.parametrize(("name", "call"), [("tools", CALL), ("tagged", TAGGED)])
@pytest.mark.parametrize(
    "text",
    [
        "```xml\n@\n```\nNot run.",
        "~~~\n@\n~~~",
        "````md\n```\n@\n```\n@\n````",
        "```\n~~~\n@",
        "```\n``` no end\n@\n```",
        "```\n        ```\n@\n```",
        "1. So:\n   ```\n   @\n   ```",
        "- ```\n  @",
        "> @",
        "So:\n\n    @",
        "Like `@`, say.",
        "Like `@",
        'Like "@", say.',
        "Like `` a ` @ ``.",
        "Like ```so: @ @```.",
        "A lone ` and then `@`.",
        "- a lone `\n- `so: @`",
    ],
)
def test_a_call_in_code_is_text(name, call, text):
    text = text.replace("@", call)
    assert answer_and_calls(text, name) == (text, [])


@pytest.mark.parametrize("start", ["So:\n```xml\n", "Like `", "Like `this: "])
def test_code_that_the_prefill_opened_counts(start):
    request = request_for(prefill=Prefill(answer=start))
    assert read_at_every_cut(builder_for("tools.jinja"), request, f"{CALL}`") == (
        "",
        f"{CALL}`",
        [],
    )


def test_a_span_that_a_limit_kept_from_closing_holds_no_call():
    events = events_of(f"Like `this: {CALL}", complete=False)
    assert "".join(event.text for event in events) == f"Like `this: {CALL}"


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("tools", '<tool_call>{"arguments":{"mode":1},"name":"write_file"}</tool_call>'),
        (
            "tools",
            '<tool_call> \n {"name": "write_file", "parameters": {"mode": "1",}} </tool_call>',
        ),
        ("tools", "<tool_call>{'name': 'write_file', 'arguments': {mode: 1}}</tool_call>"),
        ("tools", in_json('"{\\"mode\\": 1}"')),
        ("tools", in_json('{"mode": 1, "mode": 1}')),
        ("tools", in_json('{"mode": 1}}')),
        ("tools", CALL.replace("write_file", "functions.write_file")),
        ("tools", CALL.removeprefix("<tool_call>\n")),
        ("tools", CALL.removesuffix("</tool_call>")),
        ("tools", f"{CALL}\n</tool_call>"),
        ("tools", CALL.replace("}}", "}")),
        ("tagged", "<use><tool=write_file><value=mode>1</value></tool></use>"),
        ("tagged", "<use>\n\n<tool= write_file >\n <value=mode>\n 1 \n</value> </tool></use>"),
        *(
            ("tagged", TAGGED.replace(tag, ""))
            for tag in ("<use>", "</value>", "</tool>", "</use>")
        ),
        *(("tagged", TAGGED.replace(tag, f"{tag}\n{tag}")) for tag in ("</tool>", "</use>")),
        ("named", '[USE]write_file[ID]a1B2c3D4e[WITH] {"mode": 1}'),
        ("named", '[USE]write_file[WITH]{"mode": 1}'),
        ("bare", '<|python_tag|>{"name": "write_file", "parameters": {"mode": 1}}'),
        ("numbered", '<|act|> [ {"n": "7", "tool": "write_file", "input": {"mode": 1}}'),
        ("addressed", '<|kind|>work for=tools.write_file <|as|>json<|body|>{"mode": 1}'),
        ("addressed", '<|kind|>work for=write_file<|body|>{"mode": 1}'),
        ("identified", '<|uses|><|use|>tool-a.1:0<|name|>write_file<|with|>{"mode": 1}<|used|>'),
        ("identified", '<|use|>x<|name|>write_file<|with|>{"mode": 1}<|used|>'),
        ("keywords", "<|use|>[write_file( mode = 1, )]"),
        ("elements", f'{NS}<use tool="write_file">{NS}<mode>1{NS}</mode>{NS}</use>'),
    ],
)
def test_a_slip_with_one_reading_is_mended(name, text):
    assert repr(answer_and_calls(text, name)) == repr(("", [MADE]))


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("tools", in_json("[1]")),
        ("tools", in_json('{"a": {"b": 1, "c": 2}')),
        ("tools", '<tool_call>{"name": "write_file", "args": {"mode": 1}}</tool_call>'),
        ("tools", in_json('{}, "mode": 1')),
        ("tools", in_json('{"mode": NaN}')),
        ("tools", in_json('{"mode": 0x10}')),
        ("tools", in_json('{"mode": 1 2}')),
        ("tools", in_json('{"mode": 1, "mode": 2}')),
        ("tools", in_json('{"mode": 1}}, "path": "a"')),
        ("tools", in_json(r'{"text": "import re\nre.compile(\"\d\")"}')),
        ("tools", in_json("[" * 200)),
        ("tools", '<tool_call>{"arguments": {}}</tool_call>'),
        ("tools", f'<tool_call>{{"name": 1</tool_call>{CALL}'),
        ("tools", "<tool_call>\nwrite_file(mode=1)\n</tool_call>"),
        ("named", '[USE]write_file[WITH]{"mode": 1}, "path": "a"}'),
        ("bare", '{"name": "write_file", "parameters": {"mode": }}'),
        ("addressed", '<|kind|>work for=browser<|body|>{"mode": 1}'),
        ("tagged", '<use>\n{"name": "write_file"}\n</use>'),
        ("tagged", in_tags("<value=path>\na\n</value><value=text>\n</value><value=path>b</value>")),
        ("tagged", in_tags("<value=text>\na\n<value=unknown>\nb\n</value>")),
        ("tagged", in_tags("<value=text>\na\n</text>\n<value=path>\nb\n</value>")),
        ("tagged", in_tags("<value=text>\na\n</value>\n</value>")),
        ("tagged", in_tags("<value=text>\nparse('a</value><value=path>b')\n</value>")),
        ("tagged", in_tags("<value=text>\nSee a</value> <value=new>b\n</value>")),
        ("tagged", in_tags("<value=text>`a</value><value=new>b`</value>")),
        ("tagged", in_tags("<value=text>\n```\na\n</value>\n<value=new>\nb\n```\n</value>")),
        ("tagged", in_tags("<value=text>\nSo <value=a>\n1\n</value>\n<value=b>\n2\n</value>")),
        ("tagged", in_tags("<value=text>\na\n</value>\n</tool>\n</use>\nb\n</value>")),
        ("quoted", "<|use|>write_file{text:<|q|>a<|q|>}<|used|>b<|q|>}<|used|>"),
        ("keywords", "<|use|>[write_file('a')]<|used|>"),
        ("keywords", "<|use|>[write_file(text='a' path='b')]<|used|>"),
        ("elements", f'{NS}<use tool="write_file">{NS}<text>a{NS}<path>b{NS}</path>{NS}</use>'),
    ],
)
def test_a_call_with_two_readings_or_none_is_reported_whole(name, text):
    assert answer_and_calls(text, name) == ("", [text])


@pytest.mark.parametrize(
    ("values", "arguments"),
    [
        ("<value=text>\na\n</value>\n<value=new>\nb\n</value>", {"text": "a", "new": "b"}),
        ("<value=text>a</value><value=new>b</value>", {"text": "a", "new": "b"}),
        ("<value=text>\na</value><value=path>\nb\n</value>", {"text": "a", "path": "b"}),
        ("<value=text>\na</value>\n<value=path>\nb</value>", {"text": "a", "path": "b"}),
        ("<value=text>\n```\n</value>\n<value=path>\nb\n</value>", {"text": "```", "path": "b"}),
    ],
)
def test_a_tagged_argument_that_nothing_quotes_is_one(values, arguments):
    assert answer_and_calls(in_tags(values), "tagged") == ("", [("write_file", arguments)])


@pytest.mark.parametrize("text", ["I will write it", "Press the ` key."])
def test_a_broken_call_is_reported_even_where_markup_could_be_mentioned(text):
    broken = " " + in_json('{"mode": }')
    assert answer_and_calls(text + broken) == (text, [broken])


def test_an_element_may_close_itself():
    assert answer_and_calls('<use tool="write_file"/>', "verbatim") == ("", [("write_file", {})])


def test_a_broken_tagged_call_keeps_the_one_before_it_too():
    broken = in_tags("<value=path>\na\n</value>\n<value=path>\nb\n</value>")
    assert answer_and_calls(TAGGED + broken, "tagged") == ("", [MADE, broken])


def test_where_only_one_call_counts_it_does_not_wait_for_the_end_of_the_turn():
    builder = builder_for("calls_tagged.jinja")
    calls = CallReader(builder.calling.form, OFFERED, single=True)
    events = Reading(builder.dialect, Prefill(closed=True), "", calls).feed(TAGGED * 2)
    assert isinstance(events[0], Called)


def test_a_broken_call_says_what_is_wrong_and_keeps_the_calls_before_it():
    broken = "\n" + in_json('{"mode": 1, "mode": 2}')
    text, called, miscalled = events_of(f"So.\n{CALL}{broken}")
    assert (text, type(called)) == (AnswerDelta("So."), Called)
    assert (miscalled.text.strip(), miscalled.problem) == (broken.strip(), "it gives mode twice")


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("bare", '{"name": "Ada", "parameters": {}}'),
        ("bare", 'Write {"name": "write_file", "parameters": {}}'),
        ("tools", '{"name": "write_file", "arguments": {"mode": 1}}'),
        ("tools", 'Write <tool_call>{"name": NAME}</tool_call> to call.'),
        ("tools", "Like `so: " + in_json("{...}") + "`."),
        ("tagged", "<tool=unknown>\n</tool>"),
        ("addressed", "Write for=tools.write_file<|body|>{} to call."),
    ],
)
def test_what_is_no_call_stays_text(name, text):
    assert answer_and_calls(text, name) == (text, [])


@pytest.mark.parametrize("name", OWN_WITH_TOOLS)
def test_a_call_that_a_limit_cuts_off_is_never_mended(name):
    builder = builder_for(name)
    whole = spelled(builder, WRITE).removesuffix(builder.calling.form.closing)
    prompt = builder.build(SKIPPING)
    for size in range(1, len(whole)):
        cut = whole[:size]
        found = read(reading_for(builder, SKIPPING, prompt), [cut], complete=False)
        named = "write_file" in cut[:-1]
        assert found == ("", "", [cut]) or (found == ("", cut, []) and not named)


def test_a_forced_call_that_is_cut_off_comes_out_with_its_start():
    request = request_for(required=True, named="write_file", prefill=Prefill(closed=True))
    assert events_of('", "argu', request=request) == [
        Miscalled('<tool_call>\n{"name": "write_file", "argu', "it was cut off")
    ]


@pytest.mark.parametrize("name", [name for name in OWN_WITH_TOOLS if "bare" not in name])
def test_calls_that_the_prompt_holds_are_not_reported_again(name):
    builder = builder_for(name)
    form, second = builder.calling.form, ("write_file", {"mode": 2})
    both = spelled(builder, MADE, second) if form.between else spelled(builder, MADE)
    first = spelled(builder, MADE).removesuffix(form.closing)
    reading = Reading(builder.dialect, Prefill(closed=True), "", CallReader(form, OFFERED, first))
    assert read(reading, both.removeprefix(first)) == ("", "", [second] if form.between else [])


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (f"{CALL}\n</think>\n\nNo.", (CALL, "No.", [])),
        (f"Say {CALL} or not", (f"Say {CALL} or not", "", [])),
        (f"So.\n{CALL}\n{CALL}\n", ("So.\n", "", [MADE, MADE])),
        (f"{CALL}\nNo, rather:\n{CALL}<|im_end|>", (f"{CALL}\nNo, rather:\n", "", [MADE])),
        (f"So.\n```\n{CALL}", (f"So.\n```\n{CALL}", "", [])),
        (f"So:\n```\n</think>\n\n{CALL}\n```", ("So:\n```", f"{CALL}\n```", [])),
        (f"So `{CALL}", (f"So `{CALL}", "", [])),
        (f"A ``` fence\n```\n</think>\n\n{CALL}", ("A ``` fence\n```", "", [MADE])),
        (f'<tool_call>{{"name": "a\n</think>\n\n{CALL}', ('<tool_call>{"name": "a', "", [MADE])),
        (in_json('{"text": "</think>"}'), ("", "", [("write_file", {"text": "</think>"})])),
    ],
)
def test_a_call_in_the_thought_counts_only_if_it_ends_the_turn(text, expected):
    assert read_at_every_cut(builder_for("tools.jinja"), request_for(), text) == expected


def test_a_call_that_ends_the_thought_closes_it_unless_a_limit_did():
    thought, closed, called = events_of(f"So.{CALL}", request=request_for())
    assert (thought, closed, type(called)) == (ReasoningDelta("So."), Closed(), Called)
    cut = events_of(CALL, request=request_for(), complete=False)
    assert {type(event) for event in cut} == {ReasoningDelta}


def test_a_thought_without_its_opening_marker_may_muse_on_a_call_too():
    builder = builder_for("tools.jinja")
    calls = builder.call_reader(SKIPPING)
    reading = Reading(builder.dialect, Prefill(closed=True), "", calls, unseen_prompt=True)
    events = shown(reading.feed(f"Hm.\n{CALL}\nBetter not.\n</think>\n\nNo.") + reading.finish())
    assert events[-3:] == [Rethought(), Closed(), AnswerDelta("No.")]
    assert "".join(event.text for event in events[:-3]) == f"Hm.\n{CALL}\nBetter not."


@pytest.mark.parametrize(
    ("text", "answer", "calls"),
    [
        (f"<|kind|>work<|body|>One moment.{HEADER}@", "One moment.", [MADE]),
        (f"<|kind|>reply<|body|>One moment.{HEADER}@", "One moment.", [MADE]),
        (f"<|kind|>notes<|body|>Hm.{HEADER}<|kind|>work<|body|>Wait.{HEADER}@", "Wait.", [MADE]),
        ("<|kind|>reply\nHello there.", "Hello there.", []),
        (f"<|kind|>notes<|body|>Hm.{HEADER}<|kind|>reply\nHello there.", "Hello there.", []),
    ],
)
def test_messages_of_their_own(text, answer, calls):
    text = text.replace("@", ' for=tools.write_file<|kind|>work<|body|>{"mode": 1}')
    found = read_at_every_cut(builder_for("calls_addressed.jinja"), request_for(), text)
    assert found[1:] == (answer, calls)


@pytest.mark.parametrize(
    ("name", "text", "value"),
    [
        ("tools", in_json('{"text": "</tool_call>\n<|im_end|>"}'), "</tool_call>\n<|im_end|>"),
        ("tools", in_json(r'{"text": "\d+ \bword\b C:\new"}'), r"\d+ \bword\b C:\new"),
        ("tools", in_json(r'{"text": "\\d\n\u00e9\ud83d\ude42"}'), "\\d\né🙂"),
        ("tools", in_json('{"text": 3.10}'), "3.10"),
        ("tools", in_json('{"text": 0x10}'), "0x10"),
        ("tagged", in_tags("<value=text>\n\n a </value> b\n\n</value>"), "\n a </value> b\n"),
        ("tagged", in_tags(f"<value=text>\nSo:\n{TAGGED}\nEnd\n</value>"), f"So:\n{TAGGED}\nEnd"),
        ("tagged", in_tags("<value=text>\nUse <value=path>.\n</value>"), "Use <value=path>."),
        ("keywords", "<|use|>[write_file(text='it's (a), b')]<|used|>", "it's (a), b"),
        ("keywords", "<|use|>[write_file(text='a\n\"\\n\"')]<|used|>", 'a\n"\\n"'),
    ],
)
def test_a_value_arrives_as_it_was_spelled(name, text, value):
    assert answer_and_calls(text, name) == ("", [("write_file", {"text": value})])


def test_no_parameter_swallows_the_next():
    text = in_tags("<value=text>\nhello\n<value=path>\nout.txt\n</value>")
    assert answer_and_calls(text, "tagged")[1] == [
        ("write_file", {"text": "hello", "path": "out.txt"})
    ]


def test_a_bare_key_may_have_spaces():
    text = "<|use|>write_file{row:{first name:<|q|>Ann<|q|>}}<|used|>"
    assert answer_and_calls(text, "quoted")[1] == [("write_file", {"row": {"first name": "Ann"}})]


def test_numbers_keep_their_spelling():
    arguments = f'{{"mode": 1.0, "other": [1.10, 1e3, -0, 1e999, {"9" * 5000}]}}'
    assert events_of(in_json(arguments))[0].call.arguments == arguments


def test_each_call_is_reported_once_it_is_whole_with_an_id_of_its_own():
    reading = reading_for(builder_for("tools.jinja"), SKIPPING)
    assert reading.feed(CALL[:-1]) == [Withheld(CALL[:-1])]
    (first,), (second,) = shown(reading.feed(">")), shown(reading.feed(CALL))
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
        ({"type": "string"}, Bare("12"), "12"),
        ({"type": "integer"}, Untyped("twelve"), "twelve"),
        ({"type": "integer"}, Untyped("0x10"), "0x10"),
        ({"type": "integer"}, "true", "true"),
        ({"type": "boolean"}, Untyped("True"), True),
        ({"type": ["string", "null"]}, Untyped("None"), None),
        ({"type": ["string", "null"]}, Untyped("12"), "12"),
        ({"type": ["string", "null"]}, "null", "null"),
        ({"type": ["string", "integer"]}, Untyped("1_000"), "1_000"),
        ({"anyOf": [{"type": "number"}, {"type": "null"}]}, "2", 2),
        ({"enum": ["1", "2"]}, Untyped("1"), "1"),
        ({"$ref": "#/$defs/Id"}, Untyped("1"), "1"),
        ({"$ref": "#/properties/key"}, Untyped("1"), 1),
        ({"type": "array", "items": {"type": "integer"}}, "['1', 2]", [1, 2]),
        ({}, Untyped('{"a": null}'), {"a": None}),
        ({}, Untyped("{a: b}"), "{a: b}"),
        ({}, Untyped("1,200"), "1,200"),
        ({}, Untyped('"quoted"'), '"quoted"'),
        ({}, "12", "12"),
        (True, Untyped("{1, 2}"), "{1, 2}"),
    ],
)
def test_the_schema_gives_a_value_its_type(schema, value, expected):
    parameters = {"properties": {"key": schema}, "$defs": {"Id": {"type": "string"}}}
    assert spell({"key": value}, parameters) == json.dumps({"key": expected})


@pytest.mark.parametrize("whole", [False, True])
@pytest.mark.parametrize(
    ("name", "start", "piece"),
    [
        ("tools", '<tool_call>{"name": "write_file", "arguments": {"text": "', 'ab\\" '),
        ("tools", "<tool_call>", "{[{["),
        ("tools", "", "a <tool_call>{"),
        ("tools", "So", " \n"),
        ("tools", "So", " `<tool_call>"),
        ("calls_tagged", "<use><tool=write_file><value=text>", "a</value>"),
        ("calls_tagged", "<use><tool=write_file><value=text>", "</tool>"),
        ("calls_tagged", "", f"{TAGGED} and "),
        ("calls_tagged", "", "a" * 200 + " <use><tool=write_file><value=text>"),
    ],
)
def test_work_grows_in_line_with_the_text(name, start, piece, whole, monkeypatch):
    """Counts function calls, and the characters that the cursor holds at each chunk."""
    count, add = 0, Cursor.add

    def tally(*_):
        nonlocal count
        count += 1

    def add_counted(cursor, chunk):
        nonlocal count
        add(cursor, chunk)
        count += len(cursor.text)

    def work(pieces):
        reading, chunks = (
            reading_for(builder_for(f"{name}.jinja"), SKIPPING),
            [start, *[piece] * pieces],
        )
        before = count
        sys.setprofile(tally)
        try:
            read(reading, ["".join(chunks)] if whole else chunks)
        finally:
            sys.setprofile(None)
        return count - before

    monkeypatch.setattr(Cursor, "add", add_counted)
    assert work(1200) < 6 * work(300)
