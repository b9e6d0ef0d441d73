"""`run` and its policies, with no store."""

import pytest

from tests.backends.remote.support import CHAT, RAW, request
from tests.support.chatting import embedded, scripted_model
from tests.support.scripted_server import ScriptedServer, chat_stream, model_list
from tests.support.templates import PLAIN
from thinkchat.backends import events
from thinkchat.backends.pool import make_backend
from thinkchat.core.config import Config, Profile
from thinkchat.core.prefill import WRAP_UP, Prefill, Preset
from thinkchat.core.reply import Reply
from thinkchat.core.settings import Source
from thinkchat.generate.events import Ended
from thinkchat.generate.generation import Generation
from thinkchat.generate.policies import TURN_CLOSING
from thinkchat.generate.verdicts import Policy, Splice, Stop

FRANCE = "What is the capital of France?"
COUNTING = Prefill("1, 2, 3, 4, 5, 6, 7,")


async def written_on(backend, asked, preset=None, *more):
    generation = Generation(asked, Reply(), preset, more)
    generation.so_far.events = []
    generation.listeners.append(generation.so_far.events.append)
    await generation.write(backend)
    return generation.so_far


async def reply_to(source, asked, *more, budget=None, config=None, preset=None):
    backend = make_backend(source, config or Config())
    try:
        so_far = await written_on(backend, asked, preset or Preset(budget=budget), *more)
    finally:
        await backend.close()
    assert [each for each in so_far.events if isinstance(each, Ended)] == so_far.events[-1:]
    return so_far


async def test_a_turn_that_ends_inside_the_reasoning_gets_its_answer(source):
    asked = request(Prefill("Hello"), "Say hello.", temperature=0, max_tokens=12)
    so_far = await reply_to(source, asked)
    thought, reply = so_far.message.thought, so_far.reply
    assert [span.author for span in thought.spans] == ["user", "model", "thinkchat"]
    assert thought.text in (f"Hello{mark}\n\n{TURN_CLOSING}" for mark in ".!")
    assert so_far.message.content.strip()
    assert (reply.reasoning_end, so_far.node.wrapped_up, reply.error) == ("turn", False, None)


async def test_closing_the_reasoning_reads_only_the_closing_tokens(smollm2):
    backend, passes = make_backend(embedded(smollm2), Config()), []
    generate = backend.generate

    async def watched(asked, stop):
        async for event in generate(asked, stop):
            if isinstance(event, events.Progress) and not event.done:
                passes.append(event.total)
            yield event

    backend.generate = watched
    asked = request(Prefill("Hello"), "Say hello.", temperature=0, max_tokens=6)
    await written_on(backend, asked)
    assert passes[1] == await backend.count_tokens(f"\n\n{TURN_CLOSING}\n</think>\n\n")
    await backend.close()


@pytest.mark.parametrize("space", ["", " "])
async def test_a_trailing_space_does_not_change_the_answer(source, space):
    prefill = Prefill(answer="The capital of France is" + space)
    so_far = await reply_to(source, request(prefill, FRANCE, temperature=0, max_tokens=2))
    assert so_far.message.content == "The capital of France is Paris."
    assert so_far.message.body.text_by("user") == prefill.answer


async def test_a_hosted_api_is_not_sent_a_trailing_space():
    with ScriptedServer(
        {"/v1/models": model_list("m"), CHAT: chat_stream(" Par", "is.")}
    ) as server:
        config = Config(profiles={"p": Profile(server.url, kind="mistral")})
        asked = request(Prefill(answer="It is  "))
        so_far = await reply_to(Source(profile="p"), asked, config=config)
        assert server.bodies(CHAT)[0]["messages"][-1]["content"] == "It is"
    assert so_far.message.content == "It is  Paris."


@pytest.mark.parametrize(("typed", "sent"), [("Here: \n", "Here:"), ("Here:\t", "Here:")])
async def test_an_api_that_refuses_all_trailing_whitespace(typed, sent):
    with ScriptedServer({"/v1/models": model_list("m"), CHAT: chat_stream(typed, "Yes")}) as server:
        config = Config(profiles={"p": Profile(server.url, kind="openrouter")})
        so_far = await reply_to(Source(profile="p"), request(Prefill(answer=typed)), config=config)
        replies = [each["content"] for each in server.bodies(CHAT)[-1]["messages"][1:]]
    assert ("".join(replies), so_far.message.content) == (sent, typed + "Yes")


async def test_a_model_that_stays_silent_is_asked_only_once_more():
    with scripted_model(lambda _: [""]) as server:
        so_far = await reply_to(Source(url=server.url), request(Prefill("So")))
        assert len(server.bodies(RAW)) == 2
    assert (so_far.reply.finish, so_far.node.unanswered) == ("stop", True)


async def test_a_server_that_cannot_prefill_is_not_asked_again():
    with ScriptedServer({"/v1/models": model_list("m"), CHAT: chat_stream("<think>hm")}) as server:
        so_far = await reply_to(Source(url=server.url), request())
        assert len(server.bodies(CHAT)) == 1
    assert (so_far.message.reasoning, so_far.reply.finish, so_far.reply.closed) == (
        "hm",
        "stop",
        False,
    )


@pytest.mark.parametrize(
    ("prefill", "budget", "chunks", "end"),
    [
        (Prefill(), None, ["hm", "\n</think>\n\n", "Yes"], "model"),
        (Prefill(closed=True), None, ["Yes"], "prefill"),
        (Prefill(closed=True), 0, ["Yes"], "prefill"),
        (Prefill("So"), 0, ["Yes"], "budget"),
        (Prefill(closed=True), None, ["<think>\nhm\n</think>\n\nYes"], "model"),
    ],
)
async def test_what_ended_the_thought(prefill, budget, chunks, end):
    with scripted_model(lambda _: chunks) as server:
        so_far = await reply_to(Source(url=server.url), request(prefill), budget=budget)
    assert (so_far.reply.reasoning_end, so_far.message.content) == (end, "Yes")


async def test_a_budget_is_exact_however_fast_the_engine_is(smollm2):
    for budget in (1, 7, 40):
        asked = request(COUNTING, "Count to 500.", temperature=0, max_tokens=45)
        so_far = await reply_to(embedded(smollm2), asked, budget=budget)
        assert (so_far.reply.reasoning_end, so_far.usage.reasoning) == ("budget", budget)


async def test_the_engine_goes_on_from_a_limit_at_which_no_policy_acts(smollm2):
    class Late(Policy):
        reasoning_limit = 2

        def watch(self, event, reply):
            if not reply.closed and (reply.usage.reasoning or 0) >= 5:
                return Splice("Enough.", "budget")
            return None

    asked = request(COUNTING, "Count to 500.", temperature=0, max_tokens=9)
    so_far = await reply_to(embedded(smollm2), asked, Late())
    assert (so_far.usage.reasoning, so_far.reply.finish) == (5, "length")


async def test_a_budget_that_is_not_reached_changes_nothing(smollm2):
    asked = request(Prefill(answer="Once"), "Tell a story.", seed=3, max_tokens=12)
    folds = [await reply_to(embedded(smollm2), asked, budget=each) for each in (None, 4)]
    assert folds[0].message == folds[1].message


async def test_a_budget_near_the_end_of_the_context_leaves_room_for_the_answer(smollm2):
    asked = request(COUNTING, "Count to 500.", temperature=0)
    so_far = await reply_to(embedded(smollm2, ctx=160), asked, budget=1000)
    assert so_far.message.reasoning.endswith(WRAP_UP)
    assert (so_far.reply.error, bool(so_far.message.content)) == (None, True)
    assert "room in the context" in so_far.reply.notices[0]


@pytest.mark.parametrize(
    ("verdict", "finish", "ending"),
    [(Stop(), "cancelled", ""), (Splice("Enough.", "user"), "length", "\n\nEnough.")],
)
async def test_a_policy_of_ones_own(smollm2, verdict, finish, ending):
    class AtTen(Policy):
        def watch(self, event, reply):
            return verdict if "10" in reply.message.reasoning and not reply.closed else None

    asked = request(COUNTING, "Count to 500.", temperature=0, max_tokens=30)
    so_far = await reply_to(embedded(smollm2), asked, AtTen())
    assert (so_far.reply.finish, so_far.message.thought.text_by("thinkchat")) == (finish, ending)


async def test_a_newline_at_the_start_of_a_reply_is_kept_for_the_next_miss():
    with scripted_model(lambda _: ["\n", "Hello"]) as server:
        so_far = await reply_to(Source(url=server.url, template=str(PLAIN)), request())
    assert so_far.prompt.text.endswith("assistant\n")
    assert so_far.prompt.generated == "\nHello"
