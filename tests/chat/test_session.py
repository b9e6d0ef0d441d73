"""The generation path, on the real engine and a real server."""

from dataclasses import replace
from datetime import date

import pytest

from tests.support.chatting import embedded, say, scripted_model, session_on
from tests.support.scripted_server import RESET, completion, raw_stream, sse
from tests.support.servers import llama_server
from tests.support.templates import THINKING
from thinkchat.backends.embedded.snapshots import snapshot_folder
from thinkchat.chat.preset import BASELINE, WRAP_UP, Preset
from thinkchat.chat.session import continuation, reopened
from thinkchat.turn import Prefill, Source

SKIP = Preset(prefill=Prefill(closed=True, answer="Well,"))
COUNTING = Preset(prefill=Prefill("1, 2, 3, 4, 5, 6, 7,"))


@pytest.fixture(scope="module", params=["embedded", "raw", "chat"])
def source(request, smollm2):
    if request.param == "embedded":
        yield embedded(smollm2)
        return
    with llama_server("9222", smollm2, THINKING) as url:
        yield Source(url=url, route=request.param)


async def test_a_budget_wraps_the_reasoning_up(source):
    async with session_on(source, temperature=0, max_tokens=24) as session:
        message = await say(session, "Count.", replace(COUNTING, budget=6))
    assert message.reasoning.startswith("1, 2, 3, 4, 5, 6, 7, 8")
    assert message.reasoning.endswith("\n\n" + WRAP_UP)
    assert message.reasoning.count(WRAP_UP) == 1
    assert message.content
    assert 6 <= message.reply.usage.reasoning <= (6 if not source.url else 8)
    assert message.reply.usage.generated <= 24


async def test_continuing_goes_on_from_the_last_character(source):
    async with session_on(source, temperature=0, max_tokens=6) as session:
        first = await say(session, "Count.", COUNTING)
        turn = session.resume(first, continuation(first))
        await turn.run()
        assert session.siblings(first) == [first.id, turn.message.id]
    assert (first.reply.finish, first.reply.closed) == ("length", False)
    assert turn.message.reasoning.startswith("1, 2, 3, 4, 5, 6, 7, 8, 9, 10")
    assert turn.generation.prompt.text.count("<think>") <= 1
    assert turn.message.reply.usage.evaluated <= 3
    assert turn.message.reply.miss is None


async def test_think_more_reopens_a_finished_thought(source):
    async with session_on(source, temperature=0, max_tokens=5) as session:
        first = await say(session, "Hi", Preset(prefill=Prefill("Easy.", True)))
        turn = session.resume(first, reopened(first))
        await turn.run()
    assert turn.message.reasoning.startswith("Easy.\n\nWait.")
    assert len(turn.message.reasoning) > len(reopened(first).reasoning)


async def test_each_miss_gets_its_cause(hybrid):
    async with session_on(embedded(hybrid), max_tokens=1) as session:
        assert (await say(session, "One", SKIP)).reply.miss is None
        second = await say(session, "Two", Preset(prefill=Prefill("Some thought.", answer="So")))
        third = await say(session, "Three", SKIP)
        edited = await say(session, "Four", SKIP, editing=session.store.message(third.parent))
        session.configure(replace(session.settings, system="Be brief."))
        system = await say(session, "Five", SKIP)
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
    async with session_on(embedded(hybrid), max_tokens=8) as session:
        await say(session, "One", SKIP)
        await session.warm("A draft that is being typ", lambda progress: None)
        reply = (await say(session, "A draft that is being typed")).reply
    assert reply.miss.hidden
    assert reply.usage.warmed > 30
    assert reply.usage.evaluated <= len(" typed") + 16  # The end of the turn, and the header.


async def test_warm_up_can_be_turned_off(hybrid):
    async with session_on(embedded(hybrid), max_tokens=1) as session:
        session.config = replace(session.config, warm_up=False)
        await session.warm("A draft ", lambda progress: None)
        assert (await say(session, "A draft")).reply.usage.cached == 0


async def test_a_cache_that_the_server_dropped():
    counts = {
        "prompt_tokens": 100,
        "completion_tokens": 1,
        "prompt_tokens_details": {"cached_tokens": 0},
    }
    with scripted_model(lambda _: raw_stream(" yes", usage=counts)) as server:
        async with session_on(Source(url=server.url), history="exact") as session:
            await say(session, "One", SKIP)
            miss = (await say(session, "Two")).reply.miss
    assert (miss.cause, miss.tokens_lost) == ("same prompt, but the server dropped it", 101)


async def test_an_outgrown_context_drops_old_turns_in_large_steps(hybrid):
    async with session_on(embedded(hybrid, ctx=512), max_tokens=1) as session:
        replies = [(await say(session, f"Message number {n}", SKIP)).reply for n in range(16)]
        assert len(session.store.path(session.conversation.leaf)) == 32
    steps = [reply for reply in replies if reply.notices]
    assert 1 <= len(steps) <= 3
    assert "oldest" in steps[0].notices[0]
    assert steps[0].dropped >= 6
    assert steps[0].miss.cause == "oldest turns dropped"
    assert replies[replies.index(steps[0]) + 1].usage.reuse > 0.5
    assert all(reply.finish != "error" for reply in replies)


async def test_a_turn_that_came_to_nothing_stays_out_of_the_next_prompt(hybrid):
    async with session_on(embedded(hybrid, ctx=256), max_tokens=1) as session:
        first = await say(session, "One", SKIP)
        failed = await say(session, "x" * 999)
        third = await say(session, "Two")
        assert session.store.message(third.parent).parent == first.id
        assert session.store.message(failed.parent).content == "x" * 999
    assert "Shorten it" in failed.reply.error
    assert third.reply.dropped == 0


async def test_a_switch_of_backend_keeps_the_history_and_the_date(hybrid):
    with scripted_model(lambda _: ["ok"]) as server:
        async with session_on(embedded(hybrid), max_tokens=1) as session:
            session.configure(replace(session.settings, day=date(2020, 1, 2)))
            await say(session, "One", SKIP)
            session.configure(replace(session.settings, source=Source(url=server.url)))
            second = await say(session, "Two")
            assert "One<|im_end|>" in session.store.prompt(second.id).text
    assert (second.reply.route, second.reply.miss.cause) == ("raw", "model changed")
    assert second.reply.settings.day == date(2020, 1, 2)


async def test_a_loop_is_flagged_and_ordinary_reasoning_is_not():
    def reply(prompt):
        return [
            f"So I check step {0 if 'loop' in prompt else n * n} once more. " for n in range(80)
        ]

    with scripted_model(reply) as server:
        async with session_on(Source(url=server.url)) as session:
            assert not (await say(session, "go")).reply.looping
            assert (await say(session, "loop")).reply.looping


async def test_a_fault_keeps_the_partial_reply():
    with scripted_model(lambda _: sse(completion("half a th"), 0.1, RESET)) as server:
        async with session_on(Source(url=server.url)) as session:
            stored = session.store.message((await say(session, "Hi")).id)
    assert (stored.reasoning, stored.reply.finish) == ("half a th", "error")


async def test_deleting_a_conversation_deletes_its_snapshots(hybrid):
    async with session_on(embedded(hybrid), max_tokens=1) as session:
        ids = []
        for text in ("Hi", "Ho"):
            await say(session, text, BASELINE)
            ids.append(session.conversation.id)
            session.new()
        assert len(list(snapshot_folder().iterdir())) == 1
        for conversation in ids:
            await session.delete(conversation)
    assert not list(snapshot_folder().iterdir())
