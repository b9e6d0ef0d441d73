"""What happens to a call that cannot be read, or that the request does not allow."""

import json

import pytest

from tests.backends.remote.support import RAW, request
from tests.generate.test_run import reply_to
from tests.support.chatting import scripted_model
from tests.support.scripted_server import raw_stream
from tests.support.serving import TOOLS_TEMPLATE
from thinkchat.core.request import Tools
from thinkchat.core.settings import Source

TOOLS = tuple(
    {"type": "function", "function": {"name": name, "parameters": {"type": "object"}}}
    for name in ("read", "shell")
)
THOUGHT = "Fine.\n</think>\n\n"
BROKEN = '<tool_call>\n{"name": "read", "arguments": {"path": "a" "b"}}\n</tool_call>'


def call(path, name="read"):
    return f'<tool_call>\n{{"name": "{name}", "arguments": {{"path": "{path}"}}}}\n</tool_call>'


async def reply_after(*tries, **choice):
    """The reply, its calls, and the turn that each try's prompt ended with."""
    waiting, turns = list(tries), []

    def model(prompt):
        turns.append(prompt.rpartition("assistant\n<think>\n")[2])
        written = waiting.pop(0)
        return list(written) if isinstance(written, str) else written

    with scripted_model(model) as server:
        source = Source(url=server.url, template=str(TOOLS_TEMPLATE))
        so_far = await reply_to(source, request(seed=1).replace(tools=Tools(TOOLS, **choice)))
        seeds = [body["seed"] for body in server.bodies(RAW)]
    assert not waiting
    assert len(set(seeds)) == len(seeds)
    calls = [(made.name, json.loads(made.arguments)["path"]) for made in so_far.calls]
    return so_far, calls, turns


async def test_a_broken_call_is_written_once_more_from_its_start():
    so_far, calls, turns = await reply_after(f"{THOUGHT}I will look.\n{BROKEN}", "\n" + call("a"))
    assert turns[1].rstrip() == f"{THOUGHT}I will look."
    assert (calls, so_far.message.content.strip()) == ([("read", "a")], "I will look.")
    assert (so_far.reply.notices, so_far.reply.finish) == ((), "stop")
    assert so_far.reply.transcript.text.endswith(f"I will look.\n{call('a')}")


async def test_the_calls_before_a_broken_one_stay_and_are_not_made_twice():
    first = call("</tool_call>")
    written = f"{THOUGHT}{first}\n{BROKEN}\n{call('c')}"
    so_far, calls, turns = await reply_after(written, f"\n{call('b')}\n{call('c')}")
    assert turns[1] == THOUGHT + first
    assert calls == [("read", "</tool_call>"), ("read", "b"), ("read", "c")]
    assert (so_far.message.content, so_far.reply.notices) == ("", ())


@pytest.mark.parametrize("second", [BROKEN, ""])
async def test_a_call_that_fails_twice_is_text_with_a_notice(second):
    so_far, calls, _ = await reply_after(THOUGHT + BROKEN, second)
    assert (calls, so_far.message.content.strip(), so_far.reply.finish) == ([], BROKEN, "stop")
    (notice,) = so_far.reply.notices
    assert notice.startswith("A tool call could not be read")


async def test_a_call_that_the_token_limit_cut_off_is_not_tried_again():
    so_far, calls, _ = await reply_after(raw_stream(THOUGHT, BROKEN[:45], finish="length"))
    assert (calls, so_far.message.content, so_far.reply.finish) == ([], BROKEN[:45], "length")
    assert "could not be read" in so_far.reply.notices[0]


async def test_a_call_to_a_tool_that_was_not_offered_has_a_notice():
    so_far, calls, _ = await reply_after(THOUGHT + call("a", "open"))
    assert calls == [("open", "a")]
    assert so_far.reply.notices == ("The model called open, which was not offered.",)


@pytest.mark.parametrize("choice", [{"named": "read"}, {"allowed": ("read",)}])
async def test_a_call_that_tool_choice_rules_out_is_never_delivered(choice):
    written = f"{THOUGHT}{call('a')}\n{call('b', 'shell')}"
    so_far, calls, _ = await reply_after(written, **choice)
    assert (calls, so_far.message.content, so_far.reply.transcript) == ([("read", "a")], "", None)
    assert "shell was left out" in so_far.reply.notices[0]
