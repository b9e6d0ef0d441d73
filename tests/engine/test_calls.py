"""A tool call that has begun keeps to its format and its schema, and nothing else is touched."""

import asyncio
import json
import random
import re
from contextlib import aclosing

import pytest

from tests.backends.remote.support import run
from tests.engine.rig import loaded
from tests.prompt import test_call_round_trip as round_trip
from tests.prompt.support import template
from tests.prompt.tool_support import (
    ALLOCATE,
    OFFERED,
    WITH_TOOLS,
    WRITE,
    builder_for,
    calling,
    read,
    reading_for,
    request_for,
    spelled,
    thought,
)
from tests.support.templates import OWN, needs_corpus
from tests.support.tiny_models import write_hybrid
from thinkchat.backends import events
from thinkchat.backends.embedded import EmbeddedBackend
from thinkchat.core.config import Config
from thinkchat.core.messages import ToolCall
from thinkchat.core.prefill import Prefill
from thinkchat.core.request import Tools
from thinkchat.core.settings import Sampling, Source
from thinkchat.engine import packets
from thinkchat.engine.grammar import CallBinding
from thinkchat.engine.native import Model
from thinkchat.engine.sequence import Sequence
from thinkchat.engine.tokenizer import Tokenizer
from thinkchat.prompt.calls.grammar import breaks_schema, call_grammar
from thinkchat.support.errors import Unsupported


def strict(name, properties, required=None, **more):
    required = list(properties) if required is None else required
    parameters = {"type": "object", "properties": properties, "required": required}
    parameters |= {"additionalProperties": False} | more
    return {
        "type": "function",
        "function": {"name": name, "parameters": parameters, "strict": True},
    }


def takes(schema, spelled):
    tool = strict("set", {"n": schema})
    return not breaks_schema(ToolCall("id", "set", f'{{"n": {spelled}}}'), Tools((tool,)))


@pytest.mark.parametrize("kind", ["integer", "number"])
@pytest.mark.parametrize(
    "low, high",
    [(-(2**63), 2**63 - 1), (0, 2**64 - 1), (2**64, 2**70), (-(2**127), -5), (7, 10**30)],
)
def test_wide_bounds_allow_just_the_numbers_between_them(kind, low, high):
    rng = random.Random(1)
    marks = [low, high, 0, 2**63 - 1024, 1024 - 2**63]
    numbers = [mark + step for mark in marks for step in (-1, 0, 1)]
    numbers += [
        mark + rng.randint(-(10**size), 10**size) for mark in (low, high) for size in (2, 9, 18)
    ]
    inclusive = {"type": kind, "minimum": low, "maximum": high}
    exclusive = {"type": kind, "exclusiveMinimum": low - 1, "exclusiveMaximum": high + 1}
    for number in numbers:
        allowed = low <= number <= high
        assert takes(inclusive, number) == takes(exclusive, number) == allowed, number


def test_the_bounds_of_a_float_allow_fractions_and_exponents():
    schema = {"type": "number", "minimum": 0, "maximum": 3.4e38}
    assert all(takes(schema, number) for number in ("0.25", "1e-05", "2.5E+20", "12"))
    assert not any(takes(schema, number) for number in ("-0.25", "-1e5", "1e39"))


def lenient(tool):
    return tool | {"function": tool["function"] | {"strict": False}}


SPOT = {
    "type": "object",
    "properties": {"row": {"type": "integer", "minimum": -3, "maximum": 2**63 - 1}},
    "required": ["row"],
}
PAINT = strict(
    "paint",
    {
        "colour": {"type": "string", "enum": ["red", "sea green"]},
        "spots": {"type": "array", "items": {"$ref": "#/$defs/spot"}, "minItems": 1, "maxItems": 2},
        "code": {"type": "string", "pattern": r"^[a-f]\d{2}$"},
        "wet": {"anyOf": [{"type": "boolean"}, {"type": "integer", "enum": [7, 77]}]},
    },
    ["spots", "colour"],
    **{"$defs": {"spot": SPOT}},
)
STRICT = (PAINT, strict("paint_all", {}))
PAINTING = {"wet": True, "code": "a12", "spots": [{"row": 2}, {"row": -3}], "colour": "sea green"}


def check_painting(name, arguments):
    if name == "paint_all":
        assert arguments == {}
        return
    assert name == "paint"
    assert arguments.keys() <= PAINTING.keys()
    assert arguments["colour"] in ("red", "sea green")
    assert len(arguments["spots"]) in (1, 2)
    for spot in arguments["spots"]:
        assert list(spot) == ["row"]
        assert type(spot["row"]) is int
        assert spot["row"] >= -3
    assert re.fullmatch(r"[a-f][0-9]{2}", arguments.get("code", "a00"))
    assert repr(arguments.get("wet", 7)) in ("True", "False", "7", "77")


@pytest.fixture(scope="module")
def tokenizer(smollm2):
    return Tokenizer(loaded(smollm2, 256, 1))


def order_for(name, request, **sampling):
    own = builder_for(name)
    prompt, reader = own.build(request), own.call_reader(request)
    grammar = call_grammar(reader.form, own.dialect, request.tools, reader.forced)
    return packets.GenerateRequest(prompt, Sampling(**sampling), calls=grammar)


@pytest.fixture
def refused(tokenizer):
    """The text from its first token that is refused; empty if all are taken, and the turn's end."""

    def first_refused(name, text, offered=OFFERED, thinks=True, **more):
        order = order_for(name, request_for(offered=offered, **more))
        text = thought(builder_for(name), order.prompt) + text if thinks else text
        found = set()
        by_token = list(map(tokenizer.piece, tokenizer.encode(text)))
        for pieces in (by_token, [character.encode() for character in text]):
            binding, rest = CallBinding(tokenizer, order.calls, order.prompt), b"".join(pieces)
            for piece in pieces:
                if not binding.takes(piece, False):
                    break
                rest = rest[len(piece) :]
            else:
                rest = b"" if binding.takes(b"", True) else b"THE END"
            found.add(rest.decode())
        assert all(found) or not any(found), found
        return min(found, key=len)

    return first_refused


@pytest.mark.parametrize("name", WITH_TOOLS)
def test_the_templates_own_calls_are_taken_and_wrong_ones_are_not(refused, name):
    own = builder_for(name)
    for call in (WRITE, ALLOCATE, ("allocate-2", {})):
        assert not refused(name, spelled(own, call))
    several = [("paint", PAINTING), ("paint_all", {})][: 1 + own.calling.convention.parallel]
    assert not refused(name, spelled(own, *several), STRICT)
    for wrong in (
        {"colour": "blue"},
        {"code": "a1"},
        {"wet": 8},
        {"spots": [{"row": -4}]},
        {"spots": [{"row": 1}] * 3},
        {"spots": [{"line": 1}]},
        {"more": 1},
    ):
        assert refused(name, spelled(own, ("paint", PAINTING | wrong)), STRICT), wrong
    assert refused(name, spelled(own, ("paint", {"colour": "red"})), STRICT)
    late = {"text": "a", "path": "b", "mode": "c"}
    assert refused(name, spelled(own, ("write_file", late)))
    if own.calling.form.marked:
        assert refused(name, spelled(own, ("erase", {})), STRICT)
        assert refused(name, spelled(own, *several[:-1], ("paint_al", {})), STRICT)


@pytest.mark.parametrize("name", WITH_TOOLS)
@pytest.mark.parametrize("offered", [STRICT, OFFERED], ids=["strict", "lenient"])
def test_a_value_may_hold_any_text(refused, name, offered):
    note = strict("note", {"text": {"type": "string"}, "n": {"type": "integer"}})
    note = note if offered is STRICT else lenient(note)
    texts = ["", "<think>a</think> `b` <div>\n</div>\n\n", "é😀 {[ ]}", "</parameter>\n<b>"]
    if offered is OFFERED:
        texts += [
            "print('it's', \"a\") \\d+",
            "</parameter>\n<parameter name='a'/>",
            "a</parameter>\n</parameters>",
        ]
    for text in texts:
        arguments = {"n": 1, "text": text}
        written = spelled(builder_for(name), ("note", arguments))
        assert not refused(name, written, [*offered, note]), text


@pytest.mark.parametrize("name", WITH_TOOLS)
def test_random_calls_that_read_back_are_taken(refused, name):
    own, chance = builder_for(name), random.Random(name)
    request, taken = request_for(offered=round_trip.OFFERED), 0
    prompt, markup = own.build(request), round_trip.markup_of(own)
    for number in range(round_trip.ROUNDS // 2):
        call = round_trip.random_call(chance, round_trip.PLAIN + markup * (number % 2))
        written = round_trip.render(own, [call])
        if read(reading_for(own, request, prompt), [thought(own, prompt) + written])[2] == [call]:
            assert not refused(name, written, round_trip.OFFERED), written
            taken += 1
    assert taken > 5


def test_a_value_that_is_xml_may_close_its_elements_before_a_required_key(refused):
    offered = [lenient(strict("note", {"text": {"type": "string"}, "path": {"type": "string"}}))]
    own, xml = builder_for("calls_tagged.jinja"), '<a>\n<value id="1">2</value>\n</a>'
    whole = spelled(own, ("note", {"text": xml, "path": "a.xml"}))
    assert not refused("calls_tagged.jinja", whole, offered)
    assert refused("calls_tagged.jinja", spelled(own, ("note", {"text": "2"})), offered)


BAD = '<tool_call>\n{"name": "erase", "arguments": {}}\n</tool_call>'
GOOD = '<tool_call>\n{"name": "write_file", "arguments": {"path": "`"}}\n</tool_call>'


@pytest.mark.parametrize(
    "text",
    [
        f"Like so:\n```xml\n{BAD}\n```\nThat is all.",
        f"Like so:\n\n~~~\n{BAD}\n~~~",
        f"It is `{BAD}`.",
        f"It is `say {BAD}`.",
        "I would use the <tool_call> tag here.",
        "<tool_call> is the tag.",
        'Write it as <tool_call>{"name": "write_file", "arguments": ...}</tool_call> there.',
        f"{GOOD}\nIt is written. Now:\n```\n{BAD}\n```",
        '<tool_call>{"name":"write_file","arguments":{"mode":1,"text":"a\n\tb","new":[]}}</tool_call>',
        json.dumps({"name": "write_file", "arguments": {"path": "é"}}, indent=2).join(
            ["<tool_call>\n", "\n</tool_call>"]
        ),
    ],
)
def test_what_is_no_call_or_a_good_one_is_left_alone(refused, text):
    assert not refused("tools.jinja", text)


@pytest.mark.parametrize(
    "before", ["", "Here.\n", "Here: ", "```\na\n```\n", "Use `a`.\n\n", GOOD, f"{GOOD}\nAnd:\n"]
)
def test_a_real_call_is_bound_wherever_it_stands(refused, before):
    assert refused("tools.jinja", before + BAD).startswith("erase")


def test_a_thought_is_free(refused):
    assert not refused("tools.jinja", f"I could write\n{BAD}\n</think>\n\nNo.", thinks=False)
    assert not refused("tools.jinja", f"\n{BAD}", thinks=False, prefill=Prefill("Step 1:"))
    assert not refused("tools.jinja", BAD, thinks=False, prefill=Prefill("", True, "```\n"))
    assert not refused("tools.jinja", f"Like so:\n```\n</think>\n{BAD}\n```", thinks=False)


def test_a_call_cannot_repeat_a_key_or_end_the_turn(refused):
    start = '<tool_call>\n{"name": "write_file", "arguments": {"path": "a"'
    assert refused("tools.jinja", start + ', "path": "b"}}') == '": "b"}}'
    assert refused("tools.jinja", start) == "THE END"


def test_an_unmarked_call_is_bound_only_by_a_known_name(refused):
    assert not refused("calls_bare.jinja", '{"name": "Ann", "parameters": 3}')
    assert not refused("calls_bare.jinja", 'So:\n{"name": "write_file", "parameters": 3}')
    assert refused("calls_bare.jinja", '{"name": "write_file", "parameters": 3}') == "3}"


@needs_corpus
@pytest.mark.parametrize(
    "header",
    [
        " to=functions.NAME<|channel|>commentary <|constrain|>json<|message|>",
        "<|channel|>commentary to=functions.NAME <|constrain|>json<|message|>",
        "<|channel|>analysis to=functions.NAME code<|message|>",
        "<|channel|>commentary<|message|>Go to=it.<|end|>"
        "<|start|>assistant to=functions.NAME<|message|>",
    ],
)
def test_a_header_has_its_parts_in_any_order(refused, header):
    name = "openai-gpt-oss-120b.jinja"
    assert not refused(name, header.replace("NAME", "write_file") + '{"mode":1}')
    assert refused(name, header.replace("NAME", "write_file") + '{"mode":true}') == "true}"
    assert refused(name, header.replace("NAME", "erase") + "{}").startswith("erase")
    assert not refused(name, "<|channel|>final<|message|>Write to=functions.erase there.")


def test_a_schema_that_cannot_be_enforced_is_refused_only_if_it_is_strict(refused):
    call = '<tool_call>\n{"name": "odd", "arguments": {"a": "x"%s}}\n</tool_call>'
    for schema in (
        {"type": "string", "pattern": "(?<=a)b"},
        {"$ref": "#/nowhere"},
        {"type": "text"},
        {"type": "string", "not": {"const": "y"}},
        {"type": "object", "properties": 3},
    ):
        odd = strict("odd", {"a": schema})
        with pytest.raises(Unsupported, match="strict tool odd cannot be enforced"):
            refused("tools.jinja", "", [PAINT, odd])
        assert not refused("tools.jinja", call % "", [PAINT, lenient(odd)])
        assert refused("tools.jinja", call % " x", [PAINT, lenient(odd)])
        assert refused("tools.jinja", call.replace("odd", "paint") % "", [PAINT, lenient(odd)])


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        ({"type": "string", "format": "date"}, "2026-01-31", "soon"),
        ({"type": "string", "minLength": 2, "maxLength": 3}, "abc", "abcd"),
        ({"type": ["number", "null"], "exclusiveMinimum": 0}, None, 0),
        ({"type": "array", "prefixItems": [{"const": 1}], "items": {"const": 2}}, [1, 2], [2]),
        ({"oneOf": [{"type": "integer"}, {"const": {"b": 1}}]}, {"b": 1}, "1"),
        ({"allOf": [SPOT, {"properties": {"b": {"const": 1}}}]}, {"b": 1, "row": 0}, {"b": 1}),
        ({"additionalProperties": {"type": "integer"}}, {"b": 1, "c d": 2}, {"b": "1"}),
        ({"anyOf": [{"$ref": "#"}, {"type": "null"}]}, {"a": {"a": None}}, {"a": {}}),
        ({"type": "array"}, [{"b": [1.5e-9, None]}] * 300, {}),
    ],
)
def test_each_keyword_is_kept(refused, schema, good, bad):
    offered, own = [strict("f", {"a": schema})], builder_for("tools.jinja")
    assert not refused("tools.jinja", spelled(own, ("f", {"a": good})), offered)
    assert refused("tools.jinja", spelled(own, ("f", {"a": bad})), offered)


def test_references_that_double_at_each_step_are_not_followed_to_the_end(refused):
    doubling = {str(at): {"allOf": [{"$ref": f"#/$defs/{at + 1}"}] * 2} for at in range(30)}
    odd = strict("odd", {"a": {"$ref": "#/$defs/0"}}, **{"$defs": doubling | {"30": SPOT}})
    assert refused("tools.jinja", BAD, [lenient(odd)]).startswith("erase")


def test_a_retry_goes_on_after_the_calls_that_were_whole(tokenizer):
    request = request_for().replace(resumes=calling(WRITE))
    for name, good, bad in [
        ("calls_numbered.jinja", b"]<|acted|>", b', {"n": "2", "tool": "erase'),
        ("calls_named.jinja", b"Done.", b"[USE]erase"),
    ]:
        order = order_for(name, request)
        assert CallBinding(tokenizer, order.calls, order.prompt).takes(good, False)
        assert not CallBinding(tokenizer, order.calls, order.prompt).takes(bad, False)


def test_the_same_tools_are_compiled_once(refused, monkeypatch):
    offered = [strict(f"tool{number}", {"a": SPOT}) for number in range(30)]
    refused("tools.jinja", "", offered)
    monkeypatch.setattr("thinkchat.engine.grammar.LLMatcher", None)
    assert refused("tools.jinja", BAD, json.loads(json.dumps(offered))).startswith("erase")


@pytest.fixture(scope="module")
def noise(dense):
    """A model of random weights, which has only the grammar to keep it right."""
    model = Model(str(dense), 256, threads=1, lanes=1)
    model.decode([(0, 0, 0)], outputs=[0])
    return model, Tokenizer(model)


@pytest.mark.parametrize("name", WITH_TOOLS)
def test_a_forced_call_of_random_tokens_reads_and_validates(noise, name):
    own, (model, tokenizer) = builder_for(name), noise
    prefill = Prefill(closed=own.dialect.reasons)
    for seed in range(4):
        named = "paint" if seed % 2 or not own.calling.form.opening else None
        request = request_for(offered=STRICT, required=True, named=named, prefill=prefill)
        order = order_for(name, request, temperature=1.0, seed=seed)
        sequence, text, reason = Sequence(0, order, tokenizer), "", None
        model.logits()[:] = 0
        model.logits()[tokenizer.turn_ends] = 30  # It stops as soon as it may.
        while not reason:
            token, reason = sequence.sample(model, -1)
            reason = reason if reason != "context" else None
            text += token.text
        _, answer, made = read(reading_for(own, request), [text])
        assert (answer, len(made)) == ("", 1), text
        assert made[0][0] == (named or made[0][0]), text
        check_painting(*made[0])
        assert not breaks_schema(ToolCall("", made[0][0], json.dumps(made[0][1])), request.tools)


async def recited(tmp_path, name, phrases, prefill=None):
    """By the real engine, from a model that writes these phrases and then wants to stop."""
    write_hybrid(str(path := tmp_path / "tiny.gguf"), template(name).source, recites=phrases)
    backend = EmbeddedBackend(Source(str(path), ctx=4096, threads=1), Config())
    sampling = Sampling(seed=1, max_tokens=2000)
    try:
        return await run(backend, request_for(offered=STRICT, prefill=prefill, sampling=sampling))
    finally:
        await backend.close()


@pytest.mark.parametrize(
    ("name", "phrases", "prefill"),
    [
        ("tools.jinja", ["Hm.", "</think>", "<tool_call>"], None),
        ("calls_tagged.jinja", ["<use>", "<tool=erase>"], Prefill(answer="Now.\n")),
    ],
)
async def test_the_engine_binds_a_call_that_a_model_begins(tmp_path, name, phrases, prefill):
    turn = await recited(tmp_path, name, phrases, prefill)
    assert not turn.all(events.Miscalled)
    call = turn.all(events.Called)[0].call
    check_painting(call.name, json.loads(call.arguments))


@pytest.mark.parametrize(("arguments", "kind"), [(PAINTING, events.Called), ({}, events.Miscalled)])
async def test_a_strict_call_that_no_grammar_bound_is_checked(tmp_path, arguments, kind):
    in_thought = spelled(builder_for("tools.jinja"), ("paint", arguments))
    turn = await recited(tmp_path, "tools.jinja", [in_thought])
    assert list(map(type, turn.all(events.Called | events.Miscalled))) == [kind]


async def test_a_small_real_model_makes_only_an_allowed_call(smollm2):
    source = Source(str(smollm2), template=str(OWN / "tools.jinja"), ctx=2048, threads=1)
    backend = EmbeddedBackend(source, Config())
    # So small a model may write digits for as long as it is let.
    bounded = json.loads(json.dumps(STRICT).replace(str(2**63 - 1), "9"))
    request = request_for(
        offered=[*OFFERED, *bounded],
        required=True,
        prefill=Prefill(closed=True),
        sampling=Sampling(temperature=0),
    )
    request = request.replace(tools=request.tools.replace(allowed=("paint", "paint_all")))
    try:
        async with aclosing(backend.generate(request, asyncio.Event())) as stream:
            call = await anext(event.call async for event in stream if type(event) is events.Called)
    finally:
        await backend.close()
    check_painting(call.name, json.loads(call.arguments))
