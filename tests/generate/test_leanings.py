"""Probes and stopping when sure: the rules on a script, and the mechanics on real backends."""

import threading

import pytest

from tests.backends.remote.support import CHAT, RAW, TEMPLATE, request
from tests.backends.remote.test_real_others import GO_TEMPLATE
from tests.generate.test_run import reply_to
from tests.support.chatting import embedded, leaning_model, sampled, scripted_model
from tests.support.scripted_server import ScriptedServer, chat_stream, error, in_turn, model_list
from tests.support.servers import llama_server, ollama_server
from tests.support.templates import THINKING
from thinkchat.core.config import Config, Profile
from thinkchat.core.prefill import CUE, WRAP_UP, Prefill, Preset
from thinkchat.core.settings import Source
from thinkchat.generate import probes
from thinkchat.generate.probes import is_stated, read_answer

SURE = Preset(exit_when_sure=0.95)
GREEDY = {"temperature": 0, "repeat_penalty": 1}  # Ollama has a penalty by default.


def watched(asked, **settings):
    return asked.replace(settings=asked.settings.replace(**{"probes": True} | settings))


async def scripted_fold(model, preset=SURE, asked=None, slots=4):
    with scripted_model(model) as server:
        server.routes["/props"]["total_slots"] = slots
        server.routes["/props"]["default_generation_settings"]["n_ctx"] = 100_000
        # About a token a word, as in the stream.
        server.routes["/tokenize"] = lambda got: {"tokens": [1] * len(got.body["content"].split())}
        so_far = await reply_to(Source(url=server.url), asked or request(), preset=preset)
        so_far.sent = server.bodies(RAW)
        return so_far


def answers(so_far):
    return [each.answer for each in so_far.reply.probes]


@pytest.mark.parametrize(
    "text, cue, answer",
    [
        ("18} and", CUE, "18"),
        (r"\frac{1}{2}}", CUE, r"\frac{1}{2}"),
        (r"\frac{1}{2}", CUE, None),
        (" 3.5. Then", "It is", " 3.5"),
        (" 3.", "It is", None),
        ("\nB\n", "Answer:", "\nB"),
        ("B) or", "Choice (", "B"),
    ],
)
def test_where_an_answer_ends(text, cue, answer):
    assert read_answer(text, cue) == answer


@pytest.mark.parametrize(
    "answer, thought, stated",
    [
        ("1200", "That makes $1,200.", True),
        (r"1{,}200", "1200.00 in all", True),
        (r"\dfrac{1}{2}", "so 1/2", True),
        (r"\text{Paris}", "It is paris.", True),
        ("18", "180 and 1.8 and 18.5", False),
        ("?", "What?", False),
    ],
)
def test_whether_the_thought_has_reached_a_value(answer, thought, stated):
    assert is_stated(answer, thought) == stated


@pytest.mark.parametrize("slots", [1, 4])
async def test_a_sure_probe_ends_the_thought_and_leaves_the_answer_to_the_model(slots):
    so_far = await scripted_fold(leaning_model(["7", "8", "9"]), slots=slots)
    reply, thought = so_far.reply, so_far.message.thought
    assert (reply.reasoning_end, so_far.message.content, answers(so_far)) == (
        "sure",
        "Answer.",
        ["7"],
    )
    assert thought.text_by("thinkchat").strip() == WRAP_UP and "so 9" not in thought.text
    assert thought.text[: reply.probes[0].offset].endswith("so 7.\n\n")
    assert reply.probes[0].confidence == pytest.approx(0.99)
    assert 0 < reply.usage.probed < 0.12 * reply.usage.reasoning
    assert so_far.sent[1]["temperature"] == 0


@pytest.mark.parametrize("slots", [1, 4])
async def test_an_unsure_model_is_only_watched_and_its_thought_stays_whole(slots):
    plain = await scripted_fold(leaning_model(["7", "8", "9"], waits=0), Preset())
    so_far = await scripted_fold(leaning_model(["7", "8", "9"], 0.9), slots=slots)
    assert answers(so_far)[:2] == ["7", "8"] and so_far.reply.reasoning_end == "model"
    assert so_far.message.reasoning == plain.message.reasoning
    assert so_far.reply.usage.reasoning == pytest.approx(plain.reply.usage.reasoning, abs=1)
    assert (len(plain.sent), plain.reply.probes, plain.reply.usage.probed) == (1, (), 0)


async def test_probes_must_agree_if_the_preset_says_so():
    so_far = await scripted_fold(
        leaning_model(["7", "8", "8", "9"]), SURE.replace(agree=2), slots=1
    )
    assert (answers(so_far), so_far.reply.reasoning_end) == (["7", "8", "8"], "sure")


@pytest.mark.parametrize(
    "confidence, settle, end", [(0.6, 3, "sure"), (0.4, 3, "model"), (0.6, None, "model")]
)
async def test_an_answer_that_has_settled_ends_the_thought(confidence, settle, end):
    model = leaning_model(["7", "7", "8", "8", "8", "9"], confidence)
    so_far = await scripted_fold(model, SURE.replace(settle=settle), slots=1)
    assert so_far.reply.reasoning_end == end
    assert answers(so_far)[-1] == ("8" if end == "sure" else "9")


async def test_a_budget_counts_across_pauses():
    so_far = await scripted_fold(leaning_model(["7", "8"], 0.5), SURE.replace(budget=300), slots=1)
    assert so_far.reply.reasoning_end == "budget" and 300 <= so_far.reply.usage.reasoning < 310


async def test_a_word_problem_is_stopped_though_the_model_prefers_to_answer_in_prose():
    model, kind = leaning_model(["7", "8"]), [sampled(" prose", 0.56, (" number", 0.18))]
    so_far = await scripted_fold(lambda it: kind if it.endswith(probes.KIND_CUE) else model(it))
    assert so_far.reply.reasoning_end == "sure"


@pytest.mark.parametrize("kind", ["code", "prose", "The"])
async def test_an_open_request_is_not_cut_however_sure_the_model_is(kind):
    so_far = await scripted_fold(leaning_model(["55", "55", "55"], kind=kind))
    assert (answers(so_far), so_far.reply.reasoning_end, len(so_far.sent)) == ([None], "model", 2)


async def test_probes_that_find_no_short_answer_back_off():
    model = leaning_model(["{ essay"] * 7, waits=0)
    so_far = await scripted_fold(model, Preset(), watched(request()), slots=1)
    assert answers(so_far) == [None] * 3
    assert [each.at // 245 for each in so_far.reply.probes] == [1, 2, 6]


@pytest.mark.parametrize(
    "probe, said",
    [(["7", "}"], "gives no token probabilities"), (error(500, "Out of memory"), "Out of memory")],
)
async def test_a_probe_that_fails_costs_the_reply_nothing(probe, said):
    so_far = await scripted_fold(leaning_model(["7", "8"], failure=probe))
    assert (so_far.message.content, so_far.reply.error, so_far.reply.probes) == (
        "Answer.",
        None,
        (),
    )
    assert said in so_far.reply.notices[0]


@pytest.mark.parametrize("allowed", [False, True])
async def test_a_hosted_api_is_probed_only_with_leave(allowed):
    thought = [{"choices": [{"delta": {"reasoning_content": f"s{n:03} "}}]} for n in range(400)]
    end = {"choices": [{"delta": {"reasoning_content": "so.\n\n"}}]}
    probed = threading.Event()

    def probe(_):
        probed.set()
        return chat_stream("7")

    replies = in_turn(
        chat_stream(*thought, end, thought[0], probed if allowed else 0.3, "Answer."), probe
    )
    with ScriptedServer({"/v1/models": model_list("m"), CHAT: replies}) as server:
        config = Config(profiles={"p": Profile(server.url, kind="kimi", paid_probes=allowed)})
        so_far = await reply_to(Source(profile="p"), request(), preset=SURE, config=config)
    assert (len(server.bodies(CHAT)) > 1) == allowed
    assert allowed or "paid_probes" in so_far.reply.notices[0]


@pytest.fixture(scope="module", params=["embedded", "one lane", "8646", "9222", "chat", "ollama"])
def real(request, smollm2):
    match request.param:
        case "embedded" | "one lane":
            yield embedded(smollm2), Config(lanes=1 if request.param == "one lane" else None)
        case "ollama":
            with ollama_server(smollm2, smol=GO_TEMPLATE) as url:
                yield Source(url=url, template=TEMPLATE), Config()
        case name:
            with llama_server(9222 if name == "chat" else name, smollm2, THINKING) as url:
                yield Source(url=url, route="chat" if name == "chat" else None), Config()


async def test_a_real_model_is_probed_and_stopped(real, monkeypatch):
    monkeypatch.setattr(probes, "_GAP", 1)
    monkeypatch.setattr(probes, "KIND_CUE", "Check")  # This model cannot tell, but counts on.
    monkeypatch.setattr(probes, "_NUMBER_AT_LEAST", 0)
    monkeypatch.setattr(probes, "SHARE_WHEN_STOPPING", 100)
    steps = "".join(f"Check {number}: the total is 42.\n\n" for number in range(1, 6))
    asked = request(Prefill(steps + "Check"), "What is the total?", max_tokens=80, **GREEDY)
    preset = Preset(exit_when_sure=0.3, cue="Check: the total is")
    so_far = await reply_to(real[0], asked, preset=preset, config=real[1])
    assert (so_far.reply.reasoning_end, {*answers(so_far)}) == ("sure", {"42"})
    assert [each for each in so_far.reply.notices if "repeat_penalty" not in each] == []
    assert so_far.message.reasoning.endswith(f"\n\n{WRAP_UP}")
    assert so_far.message.content and so_far.reply.usage.probed > 10


async def test_real_probabilities_cover_the_text_in_whole_characters(real):
    start = Prefill(answer="界 🙂 界 🙂 界 🙂 界 🙂")
    asked = watched(request(start, "Repeat.", max_tokens=12, **GREEDY), logprobs=3)
    so_far = await reply_to(real[0], asked, config=real[1])
    text, logprobs = so_far.message.content, so_far.logprobs
    written = "".join(text[spot.start : spot.end] for spot in logprobs.spans)
    assert written.startswith(" 界 🙂") and text.startswith(start.answer + written)
    assert all(len(each.top) == 3 and each.logprob <= 0 for each in logprobs.tokens)


async def test_a_server_without_probabilities_says_so():
    asked = watched(request(), probes=False, logprobs=2)
    silent = await scripted_fold(lambda _: ["Hm.", "\n</think>\n\n", "Yes."], Preset(), asked)
    assert "gave no token probabilities" in silent.reply.notices[0] and not silent.reply.logprobs
    assert not (await scripted_fold(lambda _: [sampled("Yes.")], Preset(), asked)).reply.notices
