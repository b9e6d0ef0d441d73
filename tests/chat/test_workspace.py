"""Several conversations, several windows, and replies that go on from others."""

import asyncio
import threading
from subprocess import DEVNULL, PIPE

import pytest

from tests.backends.remote.support import RAW
from tests.support.chatting import (
    COMMAND,
    as_json,
    embedded,
    go_on,
    say,
    scripted_model,
    thinkchat,
    thinks_then_answers,
    until,
    workspace_on,
)
from tests.support.scripted_server import completion, raw_stream, sse
from thinkchat.chat import resuming
from thinkchat.chat.workspace import Problem
from thinkchat.core.prefill import BASELINE, Prefill, Preset
from thinkchat.core.settings import Sampling, Source
from thinkchat.store.conversations import Draft, Outgoing, Typed
from thinkchat.support.errors import ThinkchatError

COUNTING = Preset(
    "count", "", Prefill("1, 2, 3, 4, 5, 6, 7,"), None, "Done counting.", Sampling(temperature=0)
)
SKIP = Preset(prefill=Prefill(closed=True, answer="Well,"))


def outgoing(text):
    return Outgoing(Typed(text), text, BASELINE)


def prompts(server):
    return [str(body["prompt"]) for body in server.bodies(RAW) if body.get("max_tokens") != 1]


async def test_only_what_the_user_wrote_is_theirs_and_the_preset_stays(smollm2):
    async with workspace_on(embedded(smollm2), temperature=1.5, max_tokens=6) as workspace:
        first = await say(workspace, "Count.", COUNTING)
        second = await go_on(workspace, resuming.continued(first))
        changed = Prefill(second.reasoning.replace("9,", "nine,"))
        third = await go_on(workspace, resuming.edited(second, changed, changed))
        for_answer_now = workspace.resume(resuming.for_answer_now(third))
        for_answer_now.answer_now()
        await workspace.current.settle()
        last = workspace.store.message(for_answer_now.id)
    own = COUNTING.prefill.reasoning
    written = [each.message.thought.text_by("user") for each in (first, second, third, last)]
    assert written == [own, own, own + "nine", own + "nine"]
    assert [each.reply.prefill.reasoning for each in (second, last)] == [own, own + "nine"]
    counts = [each.reply.usage.prefill for each in (first, second, third, last)]
    assert counts[0] == counts[1] < counts[2] == counts[3] <= counts[0] + 2
    assert second.reply.usage.carried == first.reply.usage.generated
    assert last.message.thought.text_by("thinkchat") == "\n\nDone counting."
    assert (last.reply.preset.name, last.reply.settings.sampling.temperature) == ("count", 0)
    assert (last.reply.reasoning_end, bool(last.content)) == ("user", True)


async def test_continuing_a_baseline_has_no_prefill(smollm2):
    async with workspace_on(embedded(smollm2), temperature=0, max_tokens=3) as workspace:
        second = await go_on(workspace, resuming.continued(await say(workspace, "Tell a story.")))
    assert (second.reply.usage.prefill, second.reply.prefill) == (0, Prefill())
    assert [span.author for span in second.message.thought.spans] == ["model"]


async def test_answer_now_on_a_thought_that_filled_the_context(smollm2):
    async with workspace_on(embedded(smollm2, ctx=128), temperature=0) as workspace:
        nearly = Preset(prefill=Prefill(", ".join(map(str, range(1, 18))) + ","))
        full = await say(workspace, "Count to 500.", nearly)
        assert (full.reply.finish, full.reply.context_used) == ("length", 128)
        for_answer_now = workspace.resume(resuming.for_answer_now(full))
        for_answer_now.answer_now()
        await workspace.current.settle()
    assert (for_answer_now.so_far.reply.error, bool(for_answer_now.node.content)) == (None, True)


async def test_the_sides_of_a_comparison_are_treated_alike_near_the_end(smollm2):
    async with workspace_on(embedded(smollm2, ctx=256), temperature=0, max_tokens=1) as workspace:
        for _ in range(2):
            await say(workspace, "one two three " * 20, SKIP)
        long = Preset(prefill=Prefill(", ".join(map(str, range(1, 20))) + ","))
        settings = workspace.current.settings
        workspace.configure(settings.replace(sampling=Sampling(temperature=0, max_tokens=110)))
        replies = workspace.send("Count to 500.", [COUNTING, long])
        await workspace.current.settle()
    left, right = (each.so_far.reply for each in replies)
    assert left.dropped == right.dropped > 0
    assert left.usage.generated == right.usage.generated == 110
    assert left.context_used + right.usage.generated > 256  # Together they did not fit.


@pytest.mark.parametrize("history", ["template", "exact"])
async def test_a_reply_with_no_answer_leaves_no_blank_turn(history):
    def model(prompt):
        return [""] if "Two" not in prompt else ["</think>", "Yes."]

    with scripted_model(model) as server:
        async with workspace_on(Source(url=server.url), history=history) as workspace:
            assert (await say(workspace, "One")).unanswered
            second = await say(workspace, "Two")
            await say(workspace, "Three")
        assert prompts(server)[-2].startswith("<|im_start|>user\nOne\n\nTwo<|im_end|>")
        assert prompts(server)[-1].count("assistant\n") == 2
    assert second.reply.miss.cause == "reply left out"


async def test_several_conversations_write_at_once(smollm2):
    async with workspace_on(embedded(smollm2), max_tokens=30) as workspace:
        sessions = []
        for text in ("Count.", "Count on.", "Count more."):
            workspace.new()
            workspace.send(text, [COUNTING])
            sessions.append(workspace.current)
        assert workspace.writing == {each.id for each in sessions}
        await until(lambda: all("9" in each.live[0].node.reasoning for each in sessions))
        await asyncio.gather(*(each.settle() for each in sessions))
        replies = [workspace.store.message(each.leaf) for each in sessions]
    assert all(each.reply.timing.shared and "10, 11" in each.reasoning for each in replies)


async def test_a_backend_takes_no_more_requests_than_it_has_lanes():
    gate = threading.Event()
    with scripted_model(lambda _: gate.wait(60) and ["</think>", "Yes."]) as server:
        async with workspace_on(Source(url=server.url)) as workspace:
            replies = []
            for number in range(6):
                workspace.new()
                replies += workspace.send(f"No. {number}", [BASELINE])
            await until(lambda: len(server.bodies(RAW)) == 4)
            waiting = [each for each in replies if each.so_far.waiting]
            waiting[1].stop()
            await until(lambda: waiting[1].so_far.done)
            gate.set()
            await until(lambda: not workspace.writing)
        assert (len(waiting), len(server.bodies(RAW))) == (2, 5)
    assert [each.so_far.reply.finish for each in waiting] == ["stop", "cancelled"]


async def test_the_queue_is_sent_in_order_and_held_after_a_stop():
    def model(prompt):
        slow = prompt.rpartition("user\n")[2].startswith("Slow")
        return sse(completion("hm"), 60) if slow else ["</think>", "Yes."]

    with scripted_model(model) as server:
        async with workspace_on(Source(url=server.url)) as workspace:
            workspace.wake()
            session = workspace.current
            for text in ("One", "Two", "Slow", "Four", "Five"):
                workspace.submit(outgoing(text))
            assert workspace.take_back().typed.text == "Five"
            await until(lambda: session.live and session.live[0].node.reasoning == "hm")
            workspace.stop()
            await session.settle()
            asked = [each.content for each in workspace.store.path(session.leaf)[::2]]
            assert asked == ["One", "Two", "Slow"]
        async with workspace_on(Source(url=server.url)) as later:
            later.open(later.store.find())
            assert later.current.draft.queue == (outgoing("Four"),)


async def test_a_reply_that_the_disk_refused_is_saved_as_soon_as_it_can_be():
    def pages(count):
        with workspace.store.database.reading() as connection:
            connection.execute(f"PRAGMA max_page_count={count}")

    def model(prompt):
        if "Two" not in prompt:
            pages(1)  # SQLite stops at the current size.
        return raw_stream("</think>", "A long answer. " * 2000)

    with scripted_model(model) as server:
        server.routes["/props"]["default_generation_settings"]["n_ctx"] = 10**6
        async with workspace_on(Source(url=server.url)) as workspace:
            heard = []
            workspace.listener = heard.append
            first = await say(workspace, "One")
            assert "not saved" in next(it.text for it in heard if isinstance(it, Problem))
            with pytest.raises(ThinkchatError, match="disk is full"):
                await say(workspace, "Two")
            pages(10**6)
            await say(workspace, "Two")
            assert workspace.store.message(first.id) == first
        assert first.content.strip() in prompts(server)[-1]


async def test_it_is_saved_without_another_message_too():
    with scripted_model(lambda _: raw_stream("</think>", "A long answer. " * 2000)) as server:
        async with workspace_on(Source(url=server.url)) as workspace:
            workspace.wake()
            (reply,) = workspace.send("One", [BASELINE])
            with workspace.store.database.reading() as connection:
                connection.execute("PRAGMA max_page_count=1")
            await workspace.current.settle()
            assert reply.unsaved
            connection.execute("PRAGMA max_page_count=1000000")
            await until(lambda: workspace.store.message(reply.id) == reply.node)


async def test_two_windows_on_new_conversations_keep_their_own_drafts():
    with scripted_model(lambda _: ["</think>", "Yes."]) as server:
        source = Source(url=server.url)
        async with workspace_on(source) as first:
            first.typed(Draft(Typed("Mine")))
            first.current.keep_draft()
            async with workspace_on(source) as second:
                assert second.current.draft == Draft()
                second.submit(outgoing("Theirs"))
                second.current.keep_draft()
                await second.current.settle()
        async with workspace_on(source) as third:
            assert third.current.draft.typed.text == "Mine"


async def test_a_message_waits_for_a_reply_that_another_process_is_writing():
    gate = threading.Event()
    with scripted_model(lambda prompt: gate.wait(60) and ["</think>", "Yes."]) as server:
        source = Source(url=server.url)
        async with workspace_on(source) as first, workspace_on(source) as second:
            first.send("One", [BASELINE])
            second.open(second.store.find())
            second.wake()
            assert second.current.shown(second.current.page(2))[-1].live
            second.submit(outgoing("Two"))
            assert not second.current.live
            gate.set()
            await until(
                lambda: any(
                    "Yes.<|im_end|>\n<|im_start|>user\nTwo" in each for each in prompts(server)
                )
            )


async def test_nothing_goes_on_from_a_reply_that_another_process_is_writing():
    gate = threading.Event()
    with scripted_model(lambda prompt: gate.wait(60) and ["</think>", "Yes."]) as server:
        source = Source(url=server.url)
        async with workspace_on(source) as first, workspace_on(source) as second:
            (reply,) = first.send("One", [BASELINE])
            second.open(second.store.find())
            with pytest.raises(ThinkchatError, match="Another window"):
                second.answer(reply.question, [BASELINE])
            command = await asyncio.create_subprocess_exec(
                *COMMAND, "ask", "-c", "Two", stdin=DEVNULL, stdout=PIPE, stderr=PIPE
            )
            assert b"Waiting" in await command.stderr.readline()
            gate.set()
            assert (await command.communicate())[0] == b"Yes.\n"
        assert "Yes.<|im_end|>\n<|im_start|>user\nTwo" in prompts(server)[-1]


async def test_an_edit_that_is_only_saved_keeps_the_preset_and_the_open_thought(smollm2):
    async with workspace_on(embedded(smollm2), max_tokens=3) as workspace:
        first = await say(workspace, "Count.", COUNTING)
        changed = Prefill(first.reasoning + " 9,")
        workspace.rewrite(resuming.edited(first, changed, changed))
        saved = workspace.store.message(workspace.current.leaf)
        last = await go_on(workspace, resuming.continued(saved))
    assert last.reasoning.startswith(changed.reasoning + " 1")
    assert (last.reply.preset.name, last.reply.preset.wrap_up) == ("count", "Done counting.")


async def test_the_budget_of_a_conversation_holds_for_each_reply_without_its_own(smollm2):
    async with workspace_on(embedded(smollm2), max_tokens=8) as workspace:
        workspace.typed(Draft(budget=3))
        sides = workspace.send("Count.", [COUNTING, COUNTING.replace(budget=5)])
        await workspace.current.settle()
        workspace.current.keep_draft()
        assert [each.so_far.usage.reasoning for each in sides] == [3, 5]
        assert resuming.preset_of(sides[0].node).budget is None
    later = as_json("ask", "-c", "Again.", "--think", "1, 2, 3, 4, 5,", "--temperature", 0)
    assert later["usage"]["reasoning"] == 3


async def test_a_turn_from_the_command_line_is_not_forked_in_silence():
    with scripted_model(thinks_then_answers("hm", "Yes.")) as server:
        async with workspace_on(Source(url=server.url)) as workspace:
            await say(workspace, "One")
            await asyncio.to_thread(thinkchat, "ask", "-c", "Two")
            last = await say(workspace, "Three")
            asked = [each.content for each in workspace.store.path(last.id)[::2]]
    assert asked == ["One", "Two", "Three"]


async def test_loading_another_model_unloads_the_idle_one(hybrid, dense):
    async with workspace_on(embedded(hybrid), max_tokens=1) as workspace:
        await say(workspace, "One")
        engine = workspace.pool.backend(embedded(hybrid)).process
        workspace.defaults = workspace.defaults.replace(source=embedded(dense))
        workspace.new()
        assert engine.alive
        assert (await say(workspace, "Two")).reply.model == "tiny-dense"
        assert not engine.alive
