"""What the tests of tool calls share."""

import json
from functools import cache

from tests.prompt.support import template
from tests.support.templates import EXPECTED, FURTHER
from thinkchat.backends import events
from thinkchat.backends.reading import Reading
from thinkchat.core.messages import Message, Reasoning, Text, ToolCall, ToolResult
from thinkchat.core.prefill import Prefill
from thinkchat.core.request import Request, Tools
from thinkchat.core.settings import Settings
from thinkchat.prompt.builder import PromptBuilder

FAMILIES = ["tagged", "named", "bare", "addressed", "quoted", "numbered", "in_prose"]
FAMILIES += ["elements", "keywords", "typed", "verbatim", "identified"]
OWN_WITH_TOOLS = ["tools.jinja", *(f"calls_{family}.jinja" for family in FAMILIES)]
REFUSED = {
    "plain.jinja": "renders neither tools nor calls",
    "GigaChat3-10B-A1.8B.jinja": "writes calls after <|message_sep|>",
    "deepseek-ai-DeepSeek-R1-Distill-Llama-8B.jinja": "do not parse back",
    "LFM2-8B-A1B.jinja": "shows nowhere how a call is written",
    "LFM2.5-Instruct.jinja": "shows nowhere how a call is written",
    "ibm-granite-granite-3.3-2B-Instruct.jinja": "shows nowhere how a call is written",
    "HuggingFaceTB-SmolLM3-3B.jinja": "renders neither tools nor calls",
    "MiroThinker.jinja": "renders neither tools nor calls",
    "google-gemma-2-2b-it.jinja": "renders neither tools nor calls",
    "llama-cpp-rwkv-world.jinja": "renders neither tools nor calls",
    "microsoft-Phi-3.5-mini-instruct.jinja": "renders neither tools nor calls",
}
WITH_TOOLS = [
    *OWN_WITH_TOOLS,
    "compound.jinja",
    *(name for name in (*EXPECTED, *FURTHER) if name not in REFUSED),
]


def tool(name, description="Does it.", **kinds):
    properties = {key: {"type": kind, "description": key} for key, kind in kinds.items()}
    parameters = {"type": "object", "properties": properties, "required": []}
    function = {"name": name, "description": description, "parameters": parameters}
    return {"type": "function", "function": function}


OFFERED = (
    tool("write_file", path="string", text="string", mode="integer", append="boolean"),
    tool("allocate-2", sizes="array", limits="object", share="number", note="string"),
)
WRITE = (
    "write_file",
    {"path": "007", "text": '  if a < b:\n\t"é" \\ }]\n', "mode": 644, "append": False},
)
ALLOCATE = (
    "allocate-2",
    {"sizes": [1, "two"], "limits": {"a": {"b": True}}, "share": 0.25, "note": "true"},
)


@cache
def builder_for(name):
    return PromptBuilder(template(name))


def request_for(*messages, offered=OFFERED, required=False, named=None, prefill=None, **settings):
    return Request(
        messages or (Message.user("Go."),),
        Settings(**settings),
        prefill or Prefill(),
        tools=Tools(tuple(offered), required, named) if offered else None,
    )


def calling(*calls, text="", reasoning=""):
    """A reply with these calls, whose ids suit no template."""
    said = [part for part in (Reasoning(reasoning), Text(text)) if part.text]
    made = [ToolCall(f"id-{at}", name, json.dumps(each)) for at, (name, each) in enumerate(calls)]
    return Message("assistant", (*said, *made))


def results(*contents):
    return Message("tool", tuple(ToolResult(f"id-{at}", each) for at, each in enumerate(contents)))


def spelled(builder, *calls):
    """The calls as the template writes them, without what ends the turn."""
    request = request_for(Message.user("Qzask"), calling(*calls), results(*["ok"] * len(calls)))
    return builder.calling.cut_calls(builder.build(request).text.partition("Qzask")[2])


def thought(builder, prompt, reasoning="Hm."):
    """What a model writes before a call or an answer, less what opens an answer."""
    dialect = builder.dialect
    if prompt.start.closed or not dialect.reasons:
        return ""
    whole = dialect.spell(Prefill(reasoning, True)).removesuffix(dialect.direct)
    return whole.removeprefix(prompt.text[prompt.turn_start :])


def reading_for(builder, request, prompt=None):
    start = (prompt or builder.build(request)).start
    return Reading(builder.dialect, start, builder.dialect.stop, builder.call_reader(request))


def read(reading, chunks, complete=True):
    """The reasoning, the answer, and the calls. One that cannot be read is its text."""
    found = [event for chunk in chunks for event in reading.feed(chunk)] + reading.finish(complete)
    reasoning, answer = (
        "".join(event.text for event in found if isinstance(event, kind))
        for kind in (events.ReasoningDelta, events.AnswerDelta)
    )
    calls = [
        (event.call.name, json.loads(event.call.arguments))
        if isinstance(event, events.Called)
        else event.text
        for event in found
        if isinstance(event, events.Called | events.Miscalled)
    ]
    return reasoning, answer, calls


def read_at_every_cut(builder, request, text):
    """What the text reads as, once it is known that no cut changes that."""
    prompt = builder.build(request)
    cuts = [[text], list(text), *([text[:at], text[at:]] for at in range(1, len(text)))]
    readings = [reading_for(builder, request, prompt) for _ in cuts]
    first, *others = map(read, readings, cuts)
    for chunks, other in zip(cuts[1:], others, strict=True):
        assert repr(other) == repr(first), chunks
    assert len({reading.written for reading in readings}) == 1
    return first
