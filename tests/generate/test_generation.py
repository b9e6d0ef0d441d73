"""One generation behind every caller: what it does once, and the parts that it tells of."""

import asyncio
import contextlib
from collections import Counter

import pytest

from tests.backends.remote.support import request
from tests.lab.test_budgets import forked
from tests.support.chatting import embedded, say, scripted_model, workspace_on
from thinkchat.backends import events
from thinkchat.backends.pool import Pool
from thinkchat.backends.protocol import Capabilities
from thinkchat.core.config import Config
from thinkchat.core.messages import Message, Reasoning, Text, ToolCall
from thinkchat.core.prefill import Prefill, Preset
from thinkchat.core.reply import Reply, Usage
from thinkchat.core.settings import Sampling, Settings, Source
from thinkchat.doctor.live import Checkup
from thinkchat.generate.events import Ended, Opened, PartDelta, PartEnded, PartEvent, PartStarted
from thinkchat.generate.generation import Generation
from thinkchat.generate.reply_builder import ReplyBuilder
from thinkchat.prompt.builder import PromptBuilder
from thinkchat.serve.clients import Client
from thinkchat.serve.parsing import Defaults, Hints, read_body
from thinkchat.serve.service import Service
from thinkchat.support.errors import ThinkchatError

CALL = ToolCall("1", "ls", "{}")
CHAT_ROUTE = Opened(Capabilities("m", "a server", "chat"))
ANSWER, THOUGHT, END = PartStarted(Text()), PartStarted(Reasoning()), PartEnded()


def told(so_far, *happenings):
    return [part_event for event in happenings for part_event in so_far.add(event)]


@pytest.fixture
def added(monkeypatch):
    """How often each piece of text is added to any reply."""
    counts, add = Counter(), ReplyBuilder.add

    def counting(self, event):
        if isinstance(event, events.AnswerDelta | events.ReasoningDelta):
            counts[event.text.strip()] += 1
        return add(self, event)

    monkeypatch.setattr(ReplyBuilder, "add", counting)
    return counts


async def in_the_chat(source):
    async with workspace_on(source) as workspace:
        await say(workspace, "Hi")


async def in_the_doctor(source):
    pool = Pool(Config())
    await Checkup(pool.backend(source), Settings(source=source), False).ask("Hi", 20)
    await pool.close()


async def in_the_lab(source):
    await forked(source, "Hi", [])


async def in_the_server(source):
    service = Service(Pool(Config()), Defaults(Settings(source=source), Preset(), Sampling(), {}))
    data = {"messages": [{"role": "user", "content": "Hi"}]}
    assert (
        await service.write(await service.accept(read_body(data), data, Client("a", ""), Hints()))
        is None
    )
    await service.pool.close()


@pytest.mark.parametrize("write", [in_the_chat, in_the_doctor, in_the_lab, in_the_server])
async def test_each_event_is_added_once(added, write):
    with scripted_model(lambda _: ["Hm", "\n</think>\n\n", "Four", " legs"]) as server:
        await write(Source(url=server.url))
    assert added == {"Hm": 1, "Four": 1, "legs": 1}


@pytest.mark.parametrize("budget", [None, 500])
@pytest.mark.parametrize("remote", [pytest.param(False, marks=pytest.mark.engine), True])
async def test_a_turn_renders_its_prompt_once(request, monkeypatch, remote, budget):
    renders, build = [], PromptBuilder._build

    def counting(self, asked):
        renders.append(asked.messages[-1].content)
        return build(self, asked)

    monkeypatch.setattr(PromptBuilder, "_build", counting)
    preset = Preset(prefill=Prefill(answer="Well,"), budget=budget)
    with scripted_model(lambda _: [" yes."]) as server:
        source = Source(url=server.url) if remote else embedded(request.getfixturevalue("smollm2"))
        async with workspace_on(source, max_tokens=2) as workspace:
            for text in "One", "Two":  # Only a second turn is measured for the window.
                assert (await say(workspace, text, preset)).reply.usage.generated
    assert (renders.count("One"), renders.count("Two")) == (1, 1)


async def test_listeners_hear_each_part_start_and_end_and_then_the_end():
    with scripted_model(lambda _: [" two.", "\n</think>\n\n", "Four"]) as server:
        asked = request(Prefill("Two and")).replace(
            settings=Settings(source=Source(url=server.url))
        )
        generation, heard, pool = Generation(asked, Reply()), [], Pool(Config())
        generation.listeners.append(heard.append)
        await generation.write(pool)
        await pool.close()
    assert [event for event in heard if isinstance(event, PartEvent | Ended)] == [
        *(PartStarted(Reasoning.by("user", "Two and")), PartDelta("reasoning", " two."), END),
        *(ANSWER, PartDelta("answer", "Four"), END, Ended("stop")),
    ]


async def test_a_reply_that_is_cancelled_while_it_waits_ends_once():
    with scripted_model(lambda _: ["Never"]) as server:
        source, pool, waits = Source(url=server.url), Pool(Config()), asyncio.Event()
        generation, heard = (
            Generation(request().replace(settings=Settings(source=source)), Reply()),
            [],
        )
        generation.listeners += [heard.append, lambda _: waits.set()]
        async with contextlib.AsyncExitStack() as others:
            for _ in range((await pool.open(source)).lanes):
                await others.enter_async_context(pool.permit(source, lambda: None))
            writing = asyncio.create_task(generation.write(pool))
            await waits.wait()
            writing.cancel()
            await asyncio.wait([writing])
        assert (heard, pool.in_use(source)) == ([events.Waiting(), Ended("cancelled")], False)
        await pool.close()


def test_text_after_a_call_stays_after_it():
    so_far = ReplyBuilder(request(Prefill(answer="So")), Reply())
    heard = told(so_far, events.Called(CALL), events.AnswerDelta("Done"), Ended("stop"))
    assert so_far.message.parts == (Text.by("user", "So"), CALL, Text.by("model", "Done"))
    assert heard[2:] == [PartStarted(CALL), END, ANSWER, PartDelta("answer", "Done"), END]


def test_a_resumed_reply_keeps_its_calls_in_their_place():
    start = Message("assistant", (Reasoning.by("model", "Hm"), CALL, Text.by("model", "Do")))
    so_far = ReplyBuilder(request(Prefill("Hm", True, "Do")).replace(resumes=start), Reply())
    so_far.add(events.AnswerDelta("ne"))
    assert so_far.message.parts == (*start.parts[:2], Text.by("model", "Done"))


def test_a_prefill_that_is_refused_is_never_told():
    so_far = ReplyBuilder(request(Prefill("So")), Reply())
    assert told(so_far, CHAT_ROUTE, Ended("error", ThinkchatError("Refused."))) == []


@pytest.mark.parametrize(("patient", "guessed"), [(True, False), (False, True)])
@pytest.mark.parametrize(
    ("sequel", "start", "side"),
    [(events.Rethought(), THOUGHT, "reasoning"), (Ended("stop"), ANSWER, "answer")],
)
def test_text_in_doubt_is_told_once_it_is_settled(patient, guessed, sequel, start, side):
    so_far = ReplyBuilder(request(), Reply())
    so_far.stream.patient = patient
    assert told(so_far, CHAT_ROUTE, events.Closed(guessed), events.AnswerDelta("Hm")) == []
    assert told(so_far, sequel)[:2] == [start, PartDelta(side, "Hm")]


def test_text_that_was_told_as_the_answer_ends_as_reasoning():
    so_far = ReplyBuilder(request(), Reply())
    happenings = events.AnswerDelta("Hm"), events.Rethought(), events.AnswerDelta("4")
    assert told(so_far, CHAT_ROUTE, *happenings) == [
        *(ANSWER, PartDelta("answer", "Hm"), PartEnded(was_reasoning=True)),
        *(ANSWER, PartDelta("answer", "4")),
    ]
    assert so_far.message.parts == (Reasoning.by("model", "Hm"), Text.by("model", "4"))


def test_usage_keeps_the_first_prompt_and_adds_up_the_rest():
    first, later = (
        Usage(10, 4, 0, 5, 5),
        Usage(20, 15, 5, 3, None, estimated=("generated", "prompt")),
    )
    assert first.followed_by(later) == Usage(10, 4, 0, 8, None, estimated=("generated",))
