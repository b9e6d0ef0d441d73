"""What an agent gets for replies that a release once misread. The rows are model-labelled."""

import itertools
import json
from contextlib import ExitStack

import pytest

from tests.backends.remote.support import CHAT, RAW, llama_routes
from tests.prompt.support import template
from tests.prompt.tool_support import builder_for, read_at_every_cut, request_for, tool
from tests.support.scripted_server import (
    ScriptedServer,
    chat_stream,
    completion,
    in_turn,
    raw_stream,
    sse,
)
from tests.support.serving import call_patience, serving, user
from tests.support.templates import OWN, needs_corpus

ROWS = [json.loads(line) for line in (OWN / "calls.jsonl").read_text().splitlines()]
TOOLS = [tool("write", path="string", text="string")]
NS = "]<]own[>["
JSON = '<tool_call>\n{"name": "write", "arguments": {"path": "a"}}\n</tool_call>'
TAGGED = "<use>\n<tool=write>\n<value=path>\na\n</value>\n</tool>\n</use>"
ADDRESSED = ' for=tools.write<|kind|>work<|body|>{"path": "a"}'
CLOSED = "Hm.\n</think>\n\n"


def own(kind, name, writes, path="a", **expected):
    """A row for one of the project's templates."""
    calls = [] if path is None else [["write", {"path": path}]]
    return {
        "name": f"{kind}-on-{name}",
        "template": "tools.jinja" if name == "tools" else f"calls_{name}.jinja",
        "request": {"tools": TOOLS},
        "writes": writes,
        "expected": {"calls": calls, **expected},
    }


def on_own_template(name):
    (row,) = (row for row in ROWS if row["name"] == name)
    return row | {"name": f"{name}-on-tools", "template": "tools.jinja"}


OWN_ROWS = [
    own("broken-closer", "tagged", TAGGED.replace("</value>\n", "")),
    own("missing-opener", "tagged", "So.\n" + TAGGED.removeprefix("<use>"), content="So."),
    own("call-in-thought", "tools", f"I need it.\n{JSON}"),
    own("quoted-call", "tools", f"{CLOSED}```\n{JSON}\n```", None, content_has=[JSON]),
    own("call-in-span", "tagged", f"Like `{TAGGED}`.", None, content_has=[TAGGED]),
    own("marker-in-argument", "tools", CLOSED + JSON.replace('"a"', '"</think>"'), "</think>"),
    own("number-for-a-string", "tools", CLOSED + JSON.replace('"a"', "3.10"), "3.10"),
    own("key-with-space", "quoted", "</think><|use|>write{path:{a b:1}}<|used|>", {"a b": 1}),
    own("name-without-prefix", "addressed", ADDRESSED.replace("tools.", "")),
    own(
        "preamble",
        "addressed",
        f"<|kind|>work<|body|>So.<|over|><|from|>model{ADDRESSED}",
        content="So.",
    ),
    own("any-id", "identified", '<|uses|><|use|>a1<|name|>write<|with|>{"path": "a"}<|used|>'),
    own("python", "keywords", "<|use|>[write(path='a')]<|used|>"),
    own("cdata", "verbatim", '<use tool="write"><value of="path"><![CDATA[a]]></value></use>'),
    own("xml", "elements", f'{NS}<uses>{NS}<use tool="write">{NS}<path>a{NS}</path>{NS}</use>'),
    on_own_template("schema-in-front-of-server"),
    on_own_template("json-mode-on-chat-route"),
    on_own_template("thought-loops-in-serve"),
    on_own_template("old-image-in-user-turn"),
]
ALL_ROWS = [
    *(pytest.param(row, id=row["name"], marks=needs_corpus) for row in ROWS),
    *(pytest.param(row, id=row["name"]) for row in OWN_ROWS),
]
ALL_ROWS.sort(key=lambda param: (param.values[0]["template"], param.values[0].get("route", "")))


@pytest.fixture(scope="module")
def serving_template():
    """Gives the scripted server and `serve` for a template. One pair runs at a time."""
    running = {}
    with ExitStack() as stack:

        def start(name, route):
            if (name, route) not in running:
                stack.close()
                running.clear()
                routes = llama_routes(template(name).source)
                routes["/props"]["default_generation_settings"]["n_ctx"] = 200_000
                upstream = stack.enter_context(ScriptedServer(routes))
                served = serving("--url", upstream.url, "--route", route, setup=call_patience(600))
                running[name, route] = upstream, stack.enter_context(served)
            return running[name, route]

        yield start


def script(row, step):
    text = row["writes"]
    chunks = [text[start : start + step] for start in range(0, len(text), step)]
    if "then_repeats" not in row:
        return raw_stream(*chunks)
    endless = sse(*map(completion, chunks))
    repeated = sse(completion(row["then_repeats"])).parts
    endless.parts = itertools.chain(endless.parts, itertools.cycle(repeated))
    return in_turn(endless, raw_stream("Done."))


def check(expected, reasoning, content, calls):
    assert calls == expected.get("calls", [])
    assert all(part in content for part in expected.get("content_has", ()))
    if calls or "content" in expected:
        assert content == expected.get("content", "")
    assert len(reasoning) <= expected.get("reasoning_at_most", 40)


@pytest.mark.parametrize("row", ALL_ROWS)
def test_a_row_through_serve_whole_and_streamed(serving_template, row):
    upstream, served = serving_template(row["template"], row.get("route", "auto"))
    options = dict(row["request"])
    messages = options.pop("messages", [user()])
    for ask, step in ((served.ask, 10_000), (served.streamed, 1)):
        upstream.routes |= {RAW: script(row, step), CHAT: chat_stream(row["writes"])}
        (choice,) = ask(*messages, extra=options).choices
        made = [call.function for call in choice.message.tool_calls or ()]
        calls = [[function.name, json.loads(function.arguments)] for function in made]
        reasoning = getattr(choice.message, "reasoning_content", None) or ""
        check(row["expected"], reasoning, choice.message.content or "", calls)
        assert choice.finish_reason == ("tool_calls" if calls else "stop")


@pytest.mark.parametrize("row", [row for row in ALL_ROWS if "tools" in row.values[0]["request"]])
def test_a_row_cut_at_every_boundary(row):
    request = request_for(offered=row["request"]["tools"])
    reasoning, content, calls = read_at_every_cut(
        builder_for(row["template"]), request, row["writes"]
    )
    check(row["expected"], reasoning, content, [list(call) for call in calls])
