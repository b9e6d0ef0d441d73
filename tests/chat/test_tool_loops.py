"""Stored tool calls and results: imported, exported, answered, deleted and fitted."""

import re

import pytest
from markdown_it import MarkdownIt

from tests.support.chatting import embedded, go_on, say, workspace_on
from tests.support.templates import OWN
from tests.support.tool_loops import ANSWER, QUESTION, calling, imported, opened, result, steps
from thinkchat.chat import resuming
from thinkchat.chat.window import NO_RESULT, for_prompt, shaped
from thinkchat.core.messages import ToolCall, ToolResult
from thinkchat.core.prefill import BASELINE, Prefill, Preset
from thinkchat.core.request import Request
from thinkchat.store.export import as_markdown
from thinkchat.store.search import passages
from thinkchat.support.errors import ThinkchatError

SKIP = Preset(prefill=Prefill(closed=True))


@pytest.fixture(params=["tools", "no tools"])
def template(request, tmp_path):
    if request.param == "tools":
        return OWN / "tools.jinja"
    spoiled = (OWN / "tools.jinja").read_text().replace("turn.role == 'tool'", "false")
    (path := tmp_path / "no_tools.jinja").write_text(spoiled)
    return path


@pytest.fixture
async def workspace(smollm2, template):
    source = embedded(smollm2).replace(template=str(template))
    async with workspace_on(source, temperature=0, max_tokens=3) as workspace:
        yield workspace


def prompt_of(workspace, node):
    assert node.reply.error is None and node.reply.usage.generated
    return workspace.store.prompts.get(node.id).text


async def answer(workspace, question, *presets):
    replies = workspace.answer(question, presets or [SKIP])
    await workspace.current.settle()
    return [reply.node for reply in replies]


def test_an_import_keeps_calls_and_results_as_parts(store):
    entries = QUESTION, calling(1, 2, content="Let me look."), result(2), result(1), ANSWER
    conversation = imported(store, *entries)
    _, calls, second, first, _ = store.path(conversation.leaf)
    assert calls.content == "Let me look."
    assert calls.calls[1] == ToolCall("c2", "read_file", '{"path": "f2.c"}')
    assert (first.role, first.parts) == ("tool", (ToolResult("c1", "int v1;"),))
    assert second.parts == (ToolResult("c2", "int v2;"),)
    assert imported(store, *entries) == conversation
    (found,) = passages(store, "v2;", 5, 80)
    assert (found.hit.message, found.place, found.text) == (second.id, "tool", "int v2;")


def test_calls_without_ids_are_linked_to_their_results(store):
    call = {"name": "weather", "arguments": {"city": "Łódź"}}
    old = {"role": "assistant", "content": None, "function_call": call}
    conversation = imported(store, QUESTION, old, {"role": "function", "content": "Rain"})
    _, calls, results = for_prompt(store.path(conversation.leaf))
    assert calls.calls[0].arguments == '{"city": "Łódź"}'
    assert results.parts == (ToolResult(calls.calls[0].id, "Rain"),)


def test_markdown_prints_calls_and_results_as_code(store):
    hostile = "```\n## User\n<script>"
    conversation = imported(store, QUESTION, calling(1), result(1, hostile), ANSWER)
    text = as_markdown(store, conversation)
    tokens = MarkdownIt().parse(text)
    headings = [tokens[at + 1].content for at, token in enumerate(tokens) if token.markup == "##"]
    assert headings[::2] == ["User", "Assistant", "Tool", "Assistant"]
    fenced = [token.content for token in tokens if token.type == "fence"]
    assert fenced == ['read_file {"path": "f1.c"}\n', hostile + "\n"]
    assert "Result of `read_file`" in text


def test_whatever_is_deleted_each_call_has_one_result_and_each_result_its_call(store):
    entries = QUESTION, ANSWER, calling(1, 2), result(1), result(2), calling(3), result(3), QUESTION
    nodes = store.path(imported(store, *entries).leaf)
    for mask in range(1, 2 ** len(nodes)):
        messages = for_prompt(node for at, node in enumerate(nodes) if mask >> at & 1)
        asked = [[call.id for call in message.calls] for message in messages]
        given = [[part.call for part in message.results] for message in messages]
        assert [[], *asked] == [*given, []]
        if messages:
            as_text = shaped(Request(messages), 0, None).messages
            roles = "".join(message.role[0] for message in as_text)
            assert not re.search("t|uu|aa", roles)


async def test_retry_compare_continue_probe_and_a_new_message_after_a_result(workspace):
    thought = {"reasoning_content": "Step by step. " * 60 + "\n\nSo."}
    nodes = opened(workspace, QUESTION, calling(1, 2), result(1), result(2), ANSWER | thought)
    session = workspace.current
    assert session.question_of(nodes[-1]) == session.question_of(nodes[2]) == nodes[3]
    await workspace.probe(nodes[-1].id, lambda node: None)
    assert workspace.store.message(nodes[-1].id).reply.probes

    for reply in await answer(workspace, nodes[3], BASELINE, SKIP):
        assert reply.parent == nodes[3].id
        pattern = "build fail.*f1.c.*f2.c.*int v1;.*int v2;"
        assert re.search(pattern, prompt_of(workspace, reply), re.DOTALL)
    longer = await go_on(workspace, resuming.continued(reply))
    assert longer.content.startswith(reply.content) and "int v2;" in prompt_of(workspace, longer)

    workspace.delete_message(longer, whole_branch=True)
    session.change(leaf=nodes[3].id)
    new = await say(workspace, "And now?", SKIP)
    assert re.search("int v2;.*And now", prompt_of(workspace, new), re.DOTALL)


async def test_a_call_that_got_no_result_is_said_not_to_have_run(workspace):
    _, calls = opened(workspace, QUESTION, calling(1))
    assert NO_RESULT in prompt_of(workspace, await say(workspace, "Never mind.", SKIP))
    (next_step,) = await answer(workspace, calls)
    assert NO_RESULT in prompt_of(workspace, next_step)
    assert workspace.current.question_of(next_step) == calls


async def test_an_edit_of_a_reply_keeps_its_calls_and_results(workspace):
    _, calls, results, _ = opened(workspace, QUESTION, calling(1, content="Hm."), result(1), ANSWER)
    text = Prefill(closed=True, answer="I will look.")
    workspace.rewrite(resuming.edited(calls, text, text))
    _, edited, copied = workspace.store.path(workspace.current.leaf)
    assert (edited.content, edited.calls) == ("I will look.", calls.calls)
    assert copied.parts == results.parts and copied.id != results.id
    written = await go_on(workspace, resuming.edited(calls, text, text))
    assert prompt_of(workspace, written).endswith("I will look.")


@pytest.mark.parametrize(("place", "gone"), [(1, "f0.c"), (2, "int v0;"), (4, "int v1;")])
async def test_what_is_deleted_leaves_old_and_new_prompts(workspace, place, gone):
    nodes = opened(workspace, QUESTION, *steps(2))
    (old,) = await answer(workspace, nodes[-1])
    assert gone in prompt_of(workspace, old)
    workspace.delete_message(nodes[place], whole_branch=False)
    assert gone not in prompt_of(workspace, old)
    prompt = prompt_of(workspace, await say(workspace, "And now?", SKIP))
    assert gone not in prompt
    assert prompt.count("read_file") == prompt.count("int v") + prompt.count(NO_RESULT)
    workspace.undo()
    assert gone in prompt_of(workspace, await say(workspace, "Again?", SKIP))


async def test_a_result_without_its_call_cannot_be_answered(workspace):
    nodes = opened(workspace, QUESTION, ANSWER, calling(1), result(1))
    workspace.delete_message(nodes[2], whole_branch=False)
    with pytest.raises(ThinkchatError, match="call of this result is gone"):
        workspace.answer(nodes[3], [SKIP])


async def test_a_loop_of_thirty_steps_is_fitted_and_keeps_its_question(workspace):
    loop = [(calling(at), result(at, f"int v{at};" + " more" * 40)) for at in range(30)]
    nodes = opened(workspace, QUESTION, *(entry for step in loop for entry in step))
    (reply,) = await answer(workspace, nodes[-1])
    prompt = prompt_of(workspace, reply)
    called, answered = re.findall(r"f(\d+)\.c", prompt), re.findall(r"int v(\d+);", prompt)
    assert called == answered == [str(at) for at in range(30 - len(called), 30)]
    assert len(called) > 1 and reply.reply.dropped == 2 * (30 - len(called))
    assert QUESTION["content"] in prompt and reply.reply.usage.prompt < 1024 * 0.8

    later = await say(workspace, "And now?", SKIP)
    assert later.reply.dropped == reply.reply.dropped
    assert re.findall(r"int v(\d+);", prompt_of(workspace, later)) == answered
    workspace.delete_message(nodes[0], whole_branch=False)
    assert QUESTION["content"] not in prompt_of(workspace, reply) + prompt_of(workspace, later)
