"""The generation path, on the real engine and a real server."""

from datetime import date
from itertools import pairwise

from tests.support.chatting import configure, embedded, go_on, say, scripted_model, workspace_on
from tests.support.scripted_server import RESET, completion, raw_stream, sse
from thinkchat.chat.resuming import continued, reopened
from thinkchat.chat.warmup import warm_up
from thinkchat.core.prefill import BASELINE, WRAP_UP, Prefill, Preset
from thinkchat.core.settings import Source
from thinkchat.engine.snapshots import snapshot_folder

SKIP = Preset(prefill=Prefill(closed=True, answer="Well,"))
COUNTING = Preset(prefill=Prefill("1, 2, 3, 4, 5, 6, 7,"))


async def test_a_budget_wraps_the_reasoning_up(source):
    async with workspace_on(source, temperature=0, max_tokens=24) as workspace:
        message = await say(workspace, "Count.", COUNTING.replace(budget=6))
    assert message.reasoning.startswith("1, 2, 3, 4, 5, 6, 7, 8")
    assert message.reasoning.endswith("\n\n" + WRAP_UP)
    assert message.reasoning.count(WRAP_UP) == 1
    assert message.content
    assert 6 <= message.reply.usage.reasoning <= (6 if not source.url else 8)
    assert message.reply.usage.generated <= 24


async def test_continuing_goes_on_from_the_last_character(source):
    async with workspace_on(source, temperature=0, max_tokens=6) as workspace:
        first = await say(workspace, "Count.", COUNTING)
        second = await go_on(workspace, continued(first))
        assert workspace.current.siblings(first) == [first.id, second.id]
        assert workspace.current.prompt_of(second.id).text.count("<think>") <= 1
    assert (first.reply.finish, first.reply.closed) == ("length", False)
    assert second.reasoning.startswith("1, 2, 3, 4, 5, 6, 7, 8, 9, 10")
    assert second.reply.usage.evaluated <= 3
    assert second.reply.miss is None


async def test_think_more_reopens_a_finished_thought(source):
    async with workspace_on(source, temperature=0, max_tokens=5) as workspace:
        first = await say(workspace, "Hi", Preset(prefill=Prefill("Easy.", True)))
        second = await go_on(workspace, reopened(first))
    assert second.reasoning.startswith("Easy.\n\nWait.")
    assert len(second.reasoning) > len(reopened(first).thought.text)


async def test_each_miss_gets_its_cause(hybrid):
    async with workspace_on(embedded(hybrid), max_tokens=1) as workspace:
        assert (await say(workspace, "One", SKIP)).reply.miss is None
        second = await say(workspace, "Two", Preset(prefill=Prefill("Some thought.", answer="So")))
        third = await say(workspace, "Three", SKIP)
        edited = await say(workspace, "Four", SKIP, editing=workspace.store.message(third.parent))
        configure(workspace, system="Be brief.")
        system = await say(workspace, "Five", SKIP)
    causes = [each.reply.miss.cause for each in (second, third, edited, system)]
    assert causes == [
        "empty think block removed",
        "reasoning stripped",
        "message edited",
        "system text changed",
    ]
    miss = third.reply.miss
    assert miss.was.startswith("<think>\nSome thought.")
    assert miss.now.startswith("So")
    assert miss.tokens_lost == second.reply.context_used - third.reply.usage.cached


async def test_warm_up_hides_the_miss_and_is_counted_apart(hybrid):
    async with workspace_on(embedded(hybrid), max_tokens=8) as workspace:
        await say(workspace, "One", SKIP)
        await warm_up(
            workspace.pool, workspace.current, "A draft that is being typ", lambda progress: None
        )
        reply = (await say(workspace, "A draft that is being typed")).reply
    assert reply.miss.hidden
    assert reply.usage.warmed > 30
    assert reply.usage.evaluated <= len(" typed") + 16  # The end of the turn, and the header.


async def test_a_cache_that_the_server_dropped():
    counts = {
        "prompt_tokens": 100,
        "completion_tokens": 1,
        "prompt_tokens_details": {"cached_tokens": 0},
    }
    with scripted_model(lambda _: raw_stream(" yes", usage=counts)) as server:
        async with workspace_on(Source(url=server.url), history="exact") as workspace:
            await say(workspace, "One", SKIP)
            miss = (await say(workspace, "Two")).reply.miss
    assert (miss.cause, miss.tokens_lost) == ("same prompt, but the server dropped it", 101)


async def test_an_outgrown_context_drops_old_turns_in_large_steps(hybrid):
    async with workspace_on(embedded(hybrid, ctx=512), max_tokens=1) as workspace:
        replies = [(await say(workspace, f"Message number {n}", SKIP)).reply for n in range(16)]
        assert len(workspace.store.path(workspace.current.conversation.leaf)) == 32
    steps = [now for before, now in pairwise(replies) if now.dropped > before.dropped]
    assert 1 <= len(steps) <= 3
    assert "oldest" in steps[0].notices[0]
    assert steps[0].dropped >= 6
    assert steps[0].miss.cause == "oldest turns dropped"
    assert replies[replies.index(steps[0]) + 1].usage.reuse > 0.5
    assert all(reply.finish != "error" for reply in replies)


async def test_a_turn_that_failed_at_once_stays_out_of_the_next_prompt(hybrid):
    async with workspace_on(embedded(hybrid, ctx=256), max_tokens=1) as workspace:
        first = await say(workspace, "One", SKIP)
        failed = await say(workspace, "x" * 999)
        third = await say(workspace, "Two")
        assert workspace.store.message(third.parent).parent == first.id
        assert workspace.store.message(failed.parent).content == "x" * 999
    assert "Shorten it" in failed.reply.error
    assert third.reply.dropped == 0


async def test_a_switch_of_backend_keeps_the_history_and_the_date(hybrid):
    with scripted_model(lambda _: ["ok"]) as server:
        async with workspace_on(embedded(hybrid), max_tokens=1) as workspace:
            configure(workspace, day=date(2020, 1, 2))
            await say(workspace, "One", SKIP)
            configure(workspace, source=Source(url=server.url))
            second = await say(workspace, "Two")
            assert "One<|im_end|>" in workspace.store.prompts.get(second.id).text
    assert (second.reply.route, second.reply.miss.cause) == ("raw", "model changed")
    assert second.reply.settings.day == date(2020, 1, 2)


async def test_a_loop_is_flagged_and_ordinary_reasoning_is_not():
    def reply(prompt):
        return [
            f"So I check step {0 if 'loop' in prompt else n * n} once more. " for n in range(80)
        ]

    with scripted_model(reply) as server:
        async with workspace_on(Source(url=server.url)) as workspace:
            assert not (await say(workspace, "go")).reply.looping
            assert (await say(workspace, "loop")).reply.looping


async def test_a_fault_keeps_the_partial_reply():
    with scripted_model(lambda _: sse(completion("half a th"), 0.1, RESET)) as server:
        async with workspace_on(Source(url=server.url)) as workspace:
            stored = workspace.store.message((await say(workspace, "Hi")).id)
    assert (stored.reasoning, stored.reply.finish) == ("half a th", "error")


async def test_deleting_a_conversation_deletes_its_snapshots(hybrid):
    async with workspace_on(embedded(hybrid), max_tokens=1) as workspace:
        ids = []
        for text in ("Hi", "Ho"):
            await say(workspace, text, BASELINE)
            ids.append(workspace.current.conversation.id)
            workspace.new()
    assert len(list(snapshot_folder().iterdir())) == 2
    async with workspace_on(embedded(hybrid), max_tokens=1) as workspace:
        workspace.open(workspace.store.find(ids[0]))
        await say(workspace, "More")
        for conversation in ids:
            await workspace.delete(conversation)
    assert not list(snapshot_folder().iterdir())
