"""Once its undo has passed, deleted text is in no file."""

import asyncio
import threading

import pytest

from tests.support.chatting import (
    embedded,
    go_on,
    say,
    scripted_model,
    thinkchat,
    thinks_then_answers,
    until,
    workspace_on,
)
from tests.support.scripted_server import json_response
from tests.support.terminal import Terminal
from tests.support.traces import LETTER, snapshot_texts, traces
from thinkchat.chat import resuming
from thinkchat.core.prefill import BASELINE, Prefill, Preset
from thinkchat.core.settings import Source
from thinkchat.store.conversations import Draft, Typed
from thinkchat.store.deleting import PROMPT_CHANGED
from thinkchat.support.errors import ThinkchatError

SECRET = f"My key is {LETTER * 3}, and so on."
ANSWERED = Preset(prefill=Prefill(closed=True, answer="Well,"))


@pytest.fixture
def server():
    with scripted_model(thinks_then_answers("Hm.", "Yes.")) as server:
        yield Source(url=server.url, ctx=10**6)


async def talk(workspace, *texts):
    for text in texts:
        await say(workspace, text, ANSWERED)
    return workspace.store.path(workspace.current.leaf)


async def typed(workspace, text):
    """Until the engine has read it ahead."""
    workspace.wake()
    await until(lambda: workspace.capabilities)
    workspace.typed(Draft(Typed(text)))
    workspace.current.keep_draft()
    await until(lambda: not workspace.warmup.working)


async def test_a_deleted_conversation(server, home):
    async with workspace_on(server) as workspace:
        await talk(workspace, "Another one.")
        workspace.new()
        await talk(workspace, SECRET, "More.")
        await typed(workspace, SECRET)
        await workspace.delete(workspace.current.id)
        assert traces(home)
    assert traces(home) == []
    assert "Another one." in thinkchat("history", "another").stdout


@pytest.mark.parametrize("history", ["template", "exact"])
async def test_a_deleted_message_on_every_route(source, history, home):
    async with workspace_on(source, history=history, max_tokens=1) as workspace:
        path = await talk(workspace, SECRET, "Second.", f'{LETTER}\n"again"', "Last.")
        assert LETTER in thinkchat("export", "--format", "json").stdout
        for node in path[0], path[4]:
            workspace.delete_message(node, whole_branch=False)
        assert workspace.current.conversation.title == "Second."
        assert LETTER not in thinkchat("export", "--format", "json").stdout
        last = workspace.store.message(path[-1].id)
        assert "Second." in workspace.store.prompts.text(last.id)
        assert PROMPT_CHANGED in last.reply.notices
    assert traces(home) == []
    assert PROMPT_CHANGED in thinkchat("export").stdout
    if not source.remote:
        assert snapshot_texts(source.model) == []


async def test_the_miss_of_an_edited_question_quotes_the_old_one_no_longer(server, home):
    async with workspace_on(server) as workspace:
        old, _ = await talk(workspace, SECRET)
        assert LETTER in (await say(workspace, "Harmless.", editing=old)).reply.miss.was
        workspace.delete_message(old, whole_branch=True)
    assert traces(home) == []


async def test_the_miss_of_a_turn_quotes_nothing_that_had_left_the_context(server, home):
    async with workspace_on(server.replace(ctx=600)) as workspace:
        path = await talk(workspace, SECRET, "words " * 20, "more " * 30, "again " * 30)
        quoting = next(node.reply for node in path[1::2] if node.reply.dropped)
        assert LETTER in quoting.miss.was
        workspace.delete_message(path[0], whole_branch=False)
    assert traces(home) == []


async def test_an_error_that_repeats_the_request(home):
    def model(prompt):
        return json_response({"error": {"message": prompt}}, 400) if "Two" in prompt else ["Yes."]

    with scripted_model(model) as server:
        async with workspace_on(Source(url=server.url)) as workspace:
            path = await talk(workspace, SECRET, "Two")
            assert LETTER in path[-1].reply.error
            workspace.delete_message(path[0], whole_branch=False)
    assert traces(home) == []


async def test_a_reply_that_went_on_from_a_deleted_one_keeps_none_of_its_tokens(smollm2):
    counting = Preset(prefill=Prefill("1, 2, 3, 4, 5, 6, 7,"))
    async with workspace_on(embedded(smollm2), temperature=0, max_tokens=12) as workspace:
        first = await say(workspace, "Count.", counting)
        (sampled,) = first.reply.transcript.pins
        second = await go_on(workspace, resuming.cut_at(first, len(first.reasoning) - 8))
        assert sampled in second.reply.transcript.pins
        workspace.delete_message(first, whole_branch=False)
        kept = workspace.store.message(second.id).reply.transcript.pins
    assert kept == second.reply.transcript.pins[-1:]


async def test_a_window_that_stays_open_keeps_its_undo_and_hides_nothing(server, home):
    async with workspace_on(server) as staying:
        await talk(staying, "Mine.")
        await staying.delete(staying.current.id)
        async with workspace_on(server) as leaving:
            await talk(leaving, SECRET)
            await leaving.delete(leaving.current.id)
            leaving.delete_message((await talk(leaving, "Hello.", SECRET))[2], whole_branch=True)
            for draft in (SECRET, ""):
                await typed(leaving, draft)
        assert traces(home) == []
        await asyncio.to_thread(thinkchat, "history")
        assert staying.undelete().title == "Mine."


@pytest.mark.parametrize(
    "keys", [("/delete", "/delete", "\r"), ("\x0c", "rename", "d")], ids=["message", "conversation"]
)
def test_what_a_killed_window_deleted_is_gone_at_the_next_start(home, store, keys):
    """The `store` stands for a window that stays open."""
    with scripted_model(thinks_then_answers("Hm.", SECRET)) as server:
        thinkchat("ask", "Hello", "--url", server.url)
        with Terminal("--continue") as terminal:
            terminal.expect("My key")
            first, awaited, second = keys
            terminal.type(first)
            terminal.expect(awaited)
            terminal.type(second)
            terminal.expect("Deleted")
        assert traces(home)
    thinkchat("history")
    assert traces(home) == []


async def test_nothing_is_deleted_from_under_a_reply_on_another_branch():
    gate = threading.Event()
    gate.set()
    with scripted_model(lambda _: gate.wait(60) and ["</think>", "Yes."]) as server:
        source = Source(url=server.url)
        async with workspace_on(source) as first, workspace_on(source) as second:
            question, answer = await talk(first, SECRET)
            gate.clear()
            first.answer(question, [BASELINE])
            second.open(second.store.find(), showing=answer.id)
            with pytest.raises(ThinkchatError, match="Another window"):
                second.delete_message(question, whole_branch=False)
            gate.set()


@pytest.mark.parametrize("kind", ["dense", "hybrid", "sliding"])
async def test_a_snapshot_holds_the_conversation_and_no_draft(request, kind, home):
    model = request.getfixturevalue(kind)
    async with workspace_on(embedded(model), max_tokens=2) as workspace:
        await typed(workspace, SECRET * 8)  # In a conversation that is never sent.
        workspace.typed(Draft())
        await talk(workspace, "Hello.")
        await typed(workspace, SECRET * 8)
        workspace.typed(Draft())
    (text,) = snapshot_texts(model)
    assert "Hello." in text
    assert "My key" not in text
    assert traces(home) == []


@pytest.mark.parametrize("whole", [True, False], ids=["conversation", "message"])
async def test_another_windows_engine_saves_nothing_that_was_deleted(hybrid, whole, home):
    source = embedded(hybrid)
    async with workspace_on(source, max_tokens=2) as staying:
        path = await talk(staying, "Hello.", SECRET)
        async with workspace_on(source) as other:
            other.open(other.store.find())
            if whole:
                await other.delete(other.current.id)
            else:
                other.delete_message(path[2], whole_branch=True)
        await staying.pool.close()  # As when its window is killed: the engine saves, and ends.
        assert snapshot_texts(hybrid) == []
    assert traces(home) == []


async def test_the_turns_after_a_deletion_get_a_snapshot_again(hybrid):
    async with workspace_on(embedded(hybrid), max_tokens=2) as workspace:
        workspace.delete_message((await talk(workspace, "Hello.", SECRET))[2], whole_branch=True)
        assert (await talk(workspace, "Again."))[-1].reply.usage.cached
    (text,) = snapshot_texts(hybrid)
    assert ("Again." in text, "My key" in text) == (True, False)
