"""Random calls, rendered by each template, read back as the same calls."""

import json
import os
import random
from itertools import pairwise

import pytest

from tests.prompt.tool_support import (
    WITH_TOOLS,
    builder_for,
    calling,
    read,
    reading_for,
    request_for,
    results,
    thought,
    tool,
)
from thinkchat.core.messages import Message
from thinkchat.prompt.calls.format import Keywords, tags

ROUNDS = int(os.environ.get("THINKCHAT_CALL_ROUNDS", "40"))
KINDS = {"path": "string", "text": "string", "count": "integer", "share": "number"}
KINDS |= {"flag": "boolean", "rows": "array", "options": "object"}
OFFERED = tool("write_file", **KINDS), tool("run-2", **KINDS)
for offered in OFFERED:  # Some formats spell a string as they spell a number, even within a list.
    properties = offered["function"]["parameters"]["properties"]
    properties["rows"]["items"] = properties["options"]["additionalProperties"] = {"type": "string"}
PLAIN = ["a", "é🙂", " ", "\n", "\t", '"', "'", "`", "\n```\n", "~~~", "{", "}", "]", ")", ", "]
PLAIN += [
    "3.10",
    "1,200",
    "0x10",
    "true",
    "null",
    "<b>",
    "&amp;",
    "</think>",
    "<think>",
    "\\",
    "\\n",
]


def render(builder, calls):
    request = request_for(
        Message.user("Qzask"), calling(*calls), results(*["Qzresult"] * len(calls)), offered=OFFERED
    )
    turn = builder.build(request).text.partition("Qzask")[2].partition("Qzresult")[0]
    stop = builder.calling.form.stop
    return turn.removeprefix(builder.calling.lead).rpartition(stop)[0].rstrip()


def markup_of(builder):
    form, dialect = builder.calling.form, builder.dialect
    example = render(builder, [("run-2", {"text": "rm"})])
    pieces = [*sorted(form.markers), *tags(example), example, example.partition("rm")[2]]
    return [*pieces, form.opening, form.call_end, dialect.close, dialect.stop, dialect.ending]


def random_call(chance, pieces):
    def text():
        return "".join(chance.choices(pieces, k=chance.randrange(5)))

    arguments = {
        "path": text(),
        "text": text(),
        "count": chance.randrange(-(10**20), 10**20),
        "share": chance.randrange(-99, 99) / 8,
        "flag": chance.random() < 0.5,
        "rows": [text() for _ in range(chance.randrange(3))],
        "options": {"first name": text()},
    }
    keys = chance.sample(list(arguments), chance.randrange(5))
    return chance.choice(["write_file", "run-2"]), {key: arguments[key] for key in keys}


def spells_other_calls(builder, calls, made, written):
    """Where nothing is escaped, some values give the very text of other calls, or of a whole turn.

    Those may lack a value's closer, which is a slip that is mended.
    """
    form = builder.calling.form
    if not (form.value_end and made) or made == calls or isinstance(made[-1], str):
        return False

    def bare(text):
        return "".join(text.replace(form.value_end, "").split())

    other = bare(render(builder, made).removesuffix(form.closing))
    return bare(written).startswith(other) and (
        form.stop in written or bare(written) == other + bare(form.closing)
    )


def cut(chance, text):
    cuts = sorted(chance.choices(range(len(text) + 1), k=chance.choice([1, 8, 200])))
    return [text[start:end] for start, end in pairwise([0, *cuts, len(text)])]


@pytest.mark.parametrize("name", WITH_TOOLS)
def test_any_jumble_of_markup_reads_the_same_however_it_is_cut(name):
    builder, chance = builder_for(name), random.Random(name)
    request, dialect = request_for(offered=OFFERED), builder.dialect
    prompt = builder.build(request)
    pieces = [*PLAIN, *markup_of(builder) * 2, dialect.opening, dialect.closing, dialect.direct]
    for number in range(ROUNDS):
        text = "".join(chance.choices(pieces, k=chance.randrange(9)))
        text = thought(builder, prompt) + text if number % 2 else text
        chunks, complete = cut(chance, text), number % 3 > 0
        whole, in_chunks = (reading_for(builder, request, prompt) for _ in range(2))
        assert read(whole, [text], complete) == read(in_chunks, chunks, complete), chunks


@pytest.mark.parametrize("name", WITH_TOOLS)
def test_random_calls_come_back_or_are_reported_as_unreadable(name):
    builder, chance = builder_for(name), random.Random(name)
    form, request = builder.calling.form, request_for(offered=OFFERED)
    prompt, markup, plain = builder.build(request), markup_of(builder), PLAIN
    if isinstance(form.body, Keywords) and "\\\\" not in render(
        builder, [("run-2", {"text": "\\"})]
    ):
        plain = PLAIN[:-2]  # The template escapes nothing, but its strings are read as Python's.
    unreadable = 0
    for number in range(ROUNDS):
        pieces = plain + markup if number % 2 else plain
        count = chance.randint(1, 2) if builder.calling.convention.parallel else 1
        calls = [random_call(chance, pieces) for _ in range(count)]
        written = render(builder, calls)
        text = thought(builder, prompt) + written
        chunks = cut(chance, text)
        found = read(reading_for(builder, request, prompt), chunks)
        assert found == read(reading_for(builder, request, prompt), [text]), chunks
        _, answer, made = found
        if spells_other_calls(builder, calls, made, written):
            unreadable += 1
            continue
        if made and isinstance(made[-1], str):
            assert form.value_end and (number % 2 or isinstance(form.body, Keywords)), written
            assert made.pop() in written
            unreadable, calls = unreadable + 1, calls[: len(made)]
        assert answer == "", written
        assert json.dumps(made, sort_keys=True) == json.dumps(calls, sort_keys=True), written
    assert unreadable <= ROUNDS // 3
