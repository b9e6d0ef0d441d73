"""Every thought ends in an answer, and every answer ends."""

import json
from pathlib import Path

import pytest

from tests.backends.remote.support import CHAT, RAW, request
from tests.generate.test_run import COUNTING, reply_to, written_on
from tests.lab.support import turn_of
from tests.support.chatting import as_json, embedded, scripted_model, thinkchat
from tests.support.scripted_server import HANG, ScriptedServer, chat_stream, model_list
from tests.support.templates import THINKING
from thinkchat.backends.pool import make_backend
from thinkchat.core.config import Config
from thinkchat.core.prefill import WRAP_UP, Prefill, Preset
from thinkchat.core.settings import Source
from thinkchat.generate import policies
from thinkchat.generate.policies import Repetition

RESULTS = Path(__file__).parents[2] / "benchmarks" / "results"
# SmolLM3-3B's replies to requests for tables, lists, grids and boilerplate.
REPETITIVE = Path(__file__).parent / "repetitive_replies.jsonl"
SENTENCES = [
    "Wait, I should check the sum once more before I answer.\n",
    "Hmm, but perhaps the question means something else entirely.\n",
    "No, that cannot be right either, so let me start over.\n",
]
LOOPS = {
    "sentence": SENTENCES[0] * 200,
    "any order": "".join(SENTENCES[n * n // 7 % 3] for n in range(200)),
    "long period": "".join(f"Then comes case {n}, which is no help at all. " for n in range(80))
    * 6,
    "exclamation marks": "!" * 9000,
    "dots": ". . .\n" * 1500,
    "blank lines": "\n \n" * 3000,
    "sums": "3 * 4 = 12; 12 / 4 = 3; " * 400,
    "chinese": "等等，我再检查一遍。" * 900,
}
NO_LOOPS = {
    "table": "".join(f"| {n} | not started | nobody | no due date | none |\n" for n in range(900)),
    "list": "".join(f"- Line {n} says that the request was served, so ok.\n" for n in range(900)),
    "matrix": "\n".join(str([int(x == y) for x in range(24)]) for y in range(24)),
    "grid": ("+---" * 15 + "+\n" + "|   " * 15 + "|\n") * 15,
    "code": "```python\n" + "print('all work and no play makes a dull day')\n" * 40 + "```",
}


def highest_level(text, is_answer=False):
    repetition, highest = Repetition(is_answer), 0
    for start in range(0, len(text), 7):
        repetition.add(text[start : start + 7])
        highest = max(highest, repetition.level)
    return highest


def endless(text):
    return [*(text[start : start + 20] for start in range(0, len(text), 20)), HANG]


@pytest.mark.parametrize("name", LOOPS)
async def test_a_looping_thought_is_wrapped_up(name):
    def model(prompt):
        return ["Done."] if WRAP_UP in prompt else endless("Start.\n" + LOOPS[name])

    with scripted_model(model, context=100_000) as server:
        so_far = await reply_to(Source(url=server.url), request())
    reply = so_far.reply
    assert (so_far.message.content, reply.finish, reply.reasoning_end) == ("Done.", "stop", "loop")
    assert reply.looping
    assert reply.notices == ("The reasoning was repeating itself, so it was wrapped up.",)


@pytest.mark.parametrize("name", NO_LOOPS)
def test_a_table_a_list_or_repetitive_code_is_no_loop(name):
    assert highest_level(NO_LOOPS[name]) < 0.5


def test_real_replies_are_no_loops_even_as_thoughts():
    files = REPETITIVE, RESULTS / "presets.jsonl", RESULTS / "steers.jsonl"
    replies = [json.loads(line) for file in files for line in file.read_text().splitlines()]
    assert len(replies) > 60
    for reply in replies:
        assert highest_level(reply["reasoning"] + reply["answer"]) < 1, reply["answer"]


def test_an_answer_may_repeat_a_line_a_hundred_times():
    assert highest_level("I will not push to main without running the tests.\n" * 100, True) < 1


@pytest.mark.parametrize("name", ["sentence", "exclamation marks"])
def test_an_endless_answer_is_cut_off_with_a_notice(name):
    with scripted_model(lambda _: endless(LOOPS[name]), context=100_000) as server:
        reply = as_json("ask", "Hi", "--url", server.url, "--close")
    assert (reply["finish"], reply["looping"]) == ("length", True)
    assert reply["notices"] == ["The answer was repeating itself, so it was cut off."]


async def test_a_loop_is_cut_off_on_a_server_that_cannot_prefill():
    stream = chat_stream("<think>", *endless(LOOPS["sentence"]))
    with ScriptedServer({"/v1/models": model_list("m"), CHAT: stream}) as server:
        reply = (await reply_to(Source(url=server.url), request())).reply
    assert (reply.finish, reply.error) == ("length", None)
    assert "repeating itself" in reply.notices[0]


async def test_a_reply_that_never_repeats_itself_ends_too(monkeypatch):
    monkeypatch.setattr(policies, "LONGEST_REPLY", 300)
    stream = chat_stream(*(f"{n} " for n in range(400)), HANG)
    with ScriptedServer({"/v1/models": model_list("m"), CHAT: stream}) as server:
        reply = (await reply_to(Source(url=server.url), request())).reply
    assert reply.finish == "length"
    assert reply.notices == ("The reply had not ended after 300 tokens, so it was cut off.",)


async def test_a_thought_that_would_fill_the_context_leaves_room_for_the_answer(smollm2):
    asked = request(COUNTING, "Count to 500.", temperature=0)
    so_far = await reply_to(embedded(smollm2, ctx=400), asked)
    assert so_far.message.reasoning.endswith(WRAP_UP)
    assert so_far.message.content.strip()
    assert "room in the context" in so_far.reply.notices[0]


async def test_a_budget_never_turns_a_prompt_that_fits_into_an_error(smollm2):
    backend, answered = make_backend(embedded(smollm2, ctx=256), Config()), {}
    for words in range(190, 256, 5):
        asked = request(Prefill(), "Say hi." + " a" * words, temperature=0)
        for budget in (None, 128):
            so_far = await written_on(backend, asked, Preset(budget=budget))
            if budget is None and so_far.reply.error:
                break
        else:
            assert so_far.reply.error is None, words
            answered[256 - await backend.measure(asked)] = bool(so_far.message.content)
    await backend.close()
    assert min(answered) < 8
    assert [free for free, did in answered.items() if free >= 45 and not did] == []


@pytest.mark.parametrize("stray", ["$", "", "$.", "**"])
async def test_a_turn_that_ends_straight_after_the_closing_marker_still_answers(stray):
    def model(prompt):
        closed = prompt.endswith("</think>\n\n")
        return ["It is 29."] if closed else ["So $\\boxed{29}.", "\n</think>", stray]

    with scripted_model(model) as server:
        so_far = await reply_to(Source(url=server.url), request())
    assert (so_far.message.reasoning, so_far.message.content) == ("So $\\boxed{29}.", "It is 29.")
    assert so_far.reply.reasoning_end == "model"


@pytest.mark.parametrize("written", [["\n\n", "$"], ["\n\n", "✅"], ["$", "5"], ["B"]])
async def test_a_short_answer_that_is_meant_stays(written):
    with scripted_model(lambda _: ["Hm.", "\n</think>", *written]) as server:
        so_far = await reply_to(Source(url=server.url), request())
        assert len(server.bodies(RAW)) == 1
    assert so_far.message.content == "".join(written).strip()


async def test_once_a_model_leaves_out_its_opening_marker_the_prompt_has_it(tmp_path):
    template = tmp_path / "unopened.jinja"
    template.write_text(
        THINKING.read_text().replace(r"assistant\n<think>\n' }}", r"assistant\n' }}")
    )
    with scripted_model(lambda _: ["Two and two.", "\n</think>\n\n", "Four."]) as server:
        source = Source(url=server.url, template=str(template))
        backend, replies = make_backend(source, Config()), []
        for _ in range(2):
            so_far = await written_on(backend, request())
            kinds = [type(event).__name__ for event in so_far.events]
            assert (so_far.message.reasoning, so_far.message.content) == ("Two and two.", "Four.")
            replies.append(
                (turn_of(so_far.prompt.text), "Rethought" in kinds, so_far.reply.notices)
            )
        await backend.close()
    assert replies[0][:2] == ("", True)
    assert "left out its opening marker" in replies[0][2][0]
    assert (replies[1][0].strip(), *replies[1][1:]) == ("<think>", False, ())


def test_every_later_ask_says_that_old_turns_have_left_the_context():
    with scripted_model(lambda _: ["Fine."], context=1000) as server:
        options = "--url", server.url, "--close"
        thinkchat("ask", "a" * 500, *options)
        said = [thinkchat("ask", text, "--continue", *options).stderr for text in ("b" * 400, "c")]
    assert ["outgrew the context" in text for text in said] == [True, True]
