"""What is shown of a call while it is written is the start of that very call, in every format."""

import json
import random

import pytest

from tests.prompt.tool_support import (
    ALLOCATE,
    OFFERED,
    WITH_TOOLS,
    WRITE,
    builder_for,
    reading_for,
    request_for,
    spelled,
    thought,
)
from thinkchat.backends.events import Called, Forming
from thinkchat.prompt.calls.format import Keywords

CLOSED = "Hm.\n</think>\n\n"
NOTE = {"name": "note", "parameters": {"properties": {"text": {"type": ["string", "null"]}}}}
PIECES = ["a", " ", "\n", "\\", "\\n", "\\d", "\\b", "C:", '"', "}", "<", "]]>", "é", "😀", "null"]


def shown(name, text, offered=OFFERED):
    """The previews and the calls. A preview is never valid JSON, and always starts its call."""
    request = request_for(offered=offered)
    request = request.replace(tools=request.tools.replace(streamed=True))
    reading = reading_for(builder_for(name), request)
    events = [event for character in text for event in reading.feed(character)] + reading.finish()
    previews = [event.call for event in events if isinstance(event, Forming)]
    calls = {event.call.id: event.call for event in events if isinstance(event, Called)}
    for preview in filter(None, previews):
        with pytest.raises(json.JSONDecodeError):
            json.loads(preview.arguments)
        if call := calls.get(preview.id):
            assert call.name == preview.name and call.arguments.startswith(preview.arguments), text
    return previews, list(calls.values())


def written(name, *calls):
    builder = builder_for(name)
    return thought(builder, builder.build(request_for())) + spelled(builder, *calls)


@pytest.mark.parametrize("name", WITH_TOOLS)
def test_a_long_string_is_shown_as_it_grows(name):
    builder = builder_for(name)
    text = "".join(f'line {number}: "é" \\ \n' for number in range(9))
    write = "write_file", {"mode": 644, "path": "007", "text": text}
    previews, calls = shown(name, written(name, write))
    assert [json.loads(call.arguments) for call in calls] == [write[1]]
    assert {preview.id for preview in previews} <= {calls[0].id}
    growing = {preview.arguments for preview in previews if "line 3" in preview.arguments}
    if builder.dialect.reasons and not isinstance(builder.calling.form.body, Keywords):
        assert len(growing) > 30
    if builder.calling.convention.parallel:
        assert len(shown(name, written(name, ALLOCATE, WRITE))[1]) == 2


@pytest.mark.parametrize(
    "name", ["tools.jinja", *(f"calls_{kind}.jinja" for kind in ("tagged", "verbatim", "quoted"))]
)
def test_no_spelling_of_a_string_changes_what_was_shown(name):
    chance, previewed = random.Random(1), 0
    frame = written(name, ("note", {"text": "Qz"}))
    for _ in range(300):
        text = "".join(chance.choices(PIECES, k=chance.randint(1, 9)))
        escaped = json.dumps(text)[1:-1]
        previews, calls = shown(name, frame.replace("Qz", chance.choice([text, escaped])), [NOTE])
        previewed += bool(calls and '"text": "' in previews[-1].arguments)
    assert previewed > 60


CALL = '<tool_call>\n{"name": "write_file", "arguments": {"text": "abc"}}\n</tool_call>'


@pytest.mark.parametrize(
    "text",
    [
        f"I could write {CALL}",
        f"{CLOSED}```\n{CALL}",
        f"{CLOSED}Like `{CALL}",
        f"{CLOSED}> {CALL}".replace("\n{", " {"),
        CLOSED + CALL.removeprefix("<tool_call>"),
        CLOSED + CALL.replace("write_file", "unknown"),
    ],
    ids=["thought", "fence", "span", "quote", "no opener", "not offered"],
)
def test_nothing_is_shown_of_what_may_be_no_call(text):
    assert shown("tools.jinja", CLOSED + CALL)[0]
    assert not shown("tools.jinja", text)[0]


def test_a_call_that_breaks_is_withdrawn_at_once():
    previews, calls = shown("tools.jinja", CLOSED + CALL.replace('"abc"', '"abc" "d"'))
    assert previews[-1] is None and previews[-2].arguments == '{"text": "abc"' and not calls


def test_a_long_call_is_spelled_a_bounded_number_of_times():
    previews, _ = shown("tools.jinja", CLOSED + CALL.replace("abc", "a" * 50_000))
    assert 500 < len(previews) < 2000
