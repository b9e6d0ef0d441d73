"""Rules, forms, avoided words and the user's lines, while a thought is written."""

import asyncio
import re

import pytest

from tests.backends.remote.support import CHAT, RAW, request
from tests.backends.remote.test_real_others import GO_TEMPLATE
from tests.generate.test_calls import TOOLS, call
from tests.generate.test_run import COUNTING, reply_to
from tests.support.chatting import as_json, embedded, sampled, scripted_model, until
from tests.support.scripted_server import HANG, ScriptedServer, chat_stream, model_list
from tests.support.servers import llama_cpp_python_server, ollama_server
from tests.support.serving import TOOLS_TEMPLATE
from tests.support.templates import THINKING
from thinkchat.backends import events
from thinkchat.backends.pool import Pool
from thinkchat.core.config import Config
from thinkchat.core.prefill import WRAP_UP, Prefill, Preset, Rule
from thinkchat.core.reply import Reply
from thinkchat.core.request import Tools
from thinkchat.core.settings import Source
from thinkchat.generate.events import PartDelta
from thinkchat.generate.generation import Generation
from thinkchat.generate.rules import MOST_FIRINGS

END = "\n</think>\n\n"
NO_WAIT = Preset(rules=(Rule("Wait", write="So"),))


def turn_of(prompt):
    return prompt.rpartition("assistant\n")[2].removeprefix("<think>\n")


async def steered(preset, *passes, asked=None, tools=False, act=None):
    """The reply of a model that writes each of the `passes` in turn, and the prefills of those.

    A text comes a character at a time. `act` hears each event with the generation.
    """
    waiting, turns, heard = list(passes), [], []

    def model(prompt):
        turns.append(turn_of(prompt))
        written = waiting.pop(0) if len(waiting) > 1 else waiting[0]
        return list(written(turns[-1]) if callable(written) else written)

    asked, pool = asked or request(), Pool(Config())
    with scripted_model(model, context=100_000) as server:
        source = Source(url=server.url, template=str(TOOLS_TEMPLATE) if tools else None)
        settings = asked.settings.replace(source=source)
        asked = asked.replace(settings=settings, tools=Tools(TOOLS) if tools else None)
        generation = Generation(asked, Reply.under(preset))
        generation.listeners.append(heard.append)
        if act:
            generation.listeners.append(lambda event: act(event, generation))
        await generation.write(pool)
        await pool.close()
    so_far = generation.so_far
    sent = [event.text for event in heard if isinstance(event, PartDelta)]
    start = len(asked.prefill.reasoning)
    assert "".join(sent) == so_far.message.reasoning[start:] + so_far.message.content
    assert generation.error is None
    return so_far, turns


def authors(part):
    return [(author, part.text[start:end]) for start, end, author in part.ranges()]


def at_first_thought(action):
    done = []

    def act(event, generation):
        if isinstance(event, events.ReasoningDelta) and not done:
            done.append(action(generation))

    return act


async def test_a_rule_takes_the_place_of_its_match():
    so_far, turns = await steered(NO_WAIT, "Way. Wait, no. More", f" it is.{END}Yes")
    assert authors(so_far.message.thought) == [
        ("model", "Way. "),
        ("thinkchat", "So"),
        ("model", " it is."),
    ]
    (firing,) = so_far.reply.fired
    assert (firing.kind, firing.replaced, firing.offset, firing.length) == ("rule", "Wait", 5, 2)
    assert (turns[1], so_far.message.content) == ("Way. So", "Yes")
    assert (so_far.reply.finish, so_far.reply.reasoning_end) == ("stop", "model")


@pytest.mark.parametrize("ending", [f"{END}Unseen", ""])
async def test_a_rule_fires_on_the_last_words_of_a_thought(ending):
    so_far, _ = await steered(NO_WAIT, [f"One. Wait{ending}"], f" two.{END}Yes")
    assert (so_far.message.reasoning, so_far.message.content) == ("One. So two.", "Yes")


async def test_a_rule_for_the_end_keeps_the_model_thinking():
    preset = Preset(rules=(Rule(r"\Z", times=1, write=" Check:"),))
    so_far, _ = await steered(preset, f"One.{END}No", f" fine.{END}Yes")
    assert (so_far.message.reasoning, so_far.message.content) == ("One. Check: fine.", "Yes")


async def test_a_rule_can_close_the_thought_and_the_answer_then_has_its_start():
    preset = Preset(rules=(Rule("Wait", write="Done.", close=True),), answer_after="It is")
    so_far, turns = await steered(preset, "Four. Wait, no", " 4.")
    assert turns[1] == f"Four. Done.{END}It is"
    assert authors(so_far.message.body) == [("thinkchat", "It is"), ("model", " 4.")]
    assert so_far.reply.reasoning_end == "rule"


async def test_a_rule_never_fires_on_the_users_text_or_its_own():
    preset = Preset(rules=(Rule("Wait", write="Wait less"),))
    asked = request(Prefill("Wait. Wa"))
    so_far, turns = await steered(preset, "it. Wait", f".{END}Yes", asked=asked)
    assert (so_far.message.reasoning, len(turns)) == ("Wait. Wait. Wait less.", 2)


async def test_a_rule_waits_for_its_tokens_and_fires_only_so_often():
    preset = Preset(rules=(Rule("X", after=4, times=2, write="y"),))
    so_far, _ = await steered(preset, "aXbc X", " X", f" X{END}Yes")
    assert so_far.message.reasoning == "aXbc y y X"


async def test_a_rule_without_a_pattern_fires_at_a_sentences_end_every_so_many_tokens():
    preset = Preset(rules=(Rule(after=6, write="Go."),))
    so_far, _ = await steered(preset, "A. Bbbbb. C", " D. Eeeee.\nF", f" G.{END}Yes")
    assert so_far.message.reasoning == "A. Bbbbb. Go. D. Eeeee.\nGo. G."


@pytest.mark.parametrize("rules", [[Rule("Wait")], [Rule("Wait", write="Hm"), Rule("Wai|Hm")]])
async def test_a_model_that_insists_does_not_make_a_rule_loop(rules):
    so_far, turns = await steered(Preset(rules=tuple(rules)), [f" Wait.{END}Yes"])
    assert (len(turns), so_far.message.content) == (4, "Yes")


async def test_a_rule_that_fires_for_ever_is_stopped():
    def model(turn):
        return [f" {len(turn)} Wait.{END}Yes"]

    so_far, turns = await steered(NO_WAIT, model)
    assert (len(turns), so_far.message.content) == (MOST_FIRINGS + 1, "Yes")
    assert so_far.reply.notices == ("Rule 1 stopped after 100 firings.",)


async def test_a_slow_pattern_is_left_out_and_the_others_go_on():
    preset = Preset(rules=(Rule("(a|aa)+b$"), *NO_WAIT.rules))
    so_far, _ = await steered(preset, ["a" * 80 + "bc", " Wait."], f".{END}Yes")
    assert so_far.message.reasoning == "a" * 80 + "bc So."
    assert so_far.reply.notices == ("Rule 1 took too long to match, and was left out.",)


async def test_a_budget_still_ends_a_thought_with_rules_and_its_answer_has_no_start():
    preset = NO_WAIT.replace(budget=8, answer_after="It is")

    def model(turn):
        return "Yes" if END in turn else [*" and Wa", HANG] if turn else ["Wait, "]

    so_far, _ = await steered(preset, model)
    assert so_far.message.reasoning == f"So and Wa\n\n{WRAP_UP}"
    assert (so_far.message.content, so_far.reply.reasoning_end) == ("Yes", "budget")


async def test_a_stop_keeps_what_was_held_back():
    def act(event, generation):
        if isinstance(event, events.Counted) and event.usage.generated == 2:
            generation.stop()

    so_far, _ = await steered(NO_WAIT.replace(budget=99), ["One. ", "Wa", HANG], act=act)
    assert (so_far.message.reasoning, so_far.reply.finish) == ("One. Wa", "cancelled")


async def test_dropped_text_is_in_no_transcript_and_has_no_probabilities():
    asked = request(max_tokens=3)
    asked = asked.replace(settings=asked.settings.replace(logprobs=1))
    so_far, _ = await steered(NO_WAIT, list(map(sampled, ["A.", " Wait", ","])), asked=asked)
    assert [token.text for token in so_far.logprobs.tokens] == ["A."]
    assert "Wait" not in str(so_far.node.message)


async def test_a_form_has_the_model_finish_each_line():
    preset = Preset(form=("Aim:", "Plan:", "Risk:"), answer_after="So")
    passes = " add.\n\nOkay", "\n- one\nMore", f" none.{END}No", " 4"
    so_far, turns = await steered(preset, *passes, asked=request(Prefill("Be brief.")))
    assert turns[0] == "Be brief.\nAim:"
    assert so_far.message.reasoning == "Be brief.\nAim: add.\nPlan:\n- one\nRisk: none."
    assert so_far.message.thought.text_by("thinkchat") == "\nAim:\nPlan:\nRisk:"
    assert (so_far.message.content, so_far.reply.reasoning_end) == ("So 4", "rule")


async def test_a_form_is_finished_although_the_model_would_end_early():
    so_far, _ = await steered(Preset(form=("A:", "B:")), f" 1{END}No", " 2", "Yes")
    assert (so_far.message.reasoning, so_far.message.content) == ("A: 1\nB: 2", "Yes")


@pytest.mark.parametrize("ending", [f"{END}Let us work it out", ""])
async def test_the_answer_has_its_start_after_a_thought_that_the_model_ends(ending):
    so_far, _ = await steered(Preset(answer_after="It is"), f"Four.{ending}", " 4.")
    assert so_far.message.content == "It is 4."
    assert so_far.reply.reasoning_end == ("model" if ending else "turn")


async def test_a_skip_has_no_thought_to_steer():
    preset = Preset(form=("A:",), avoid=("Wait",), answer_after="It is")
    so_far, turns = await steered(preset, "Wait", asked=request(Prefill(closed=True)))
    assert (so_far.message.reasoning, so_far.message.content, len(turns)) == ("", "Wait", 1)


@pytest.mark.parametrize("preamble", ["", "Wait, I will look.\n"])
async def test_beside_tools_a_call_is_left_as_it_is(preamble):
    preset = NO_WAIT.replace(answer_after="It is")
    so_far, _ = await steered(preset, "Wait,", f" read.{END}{preamble}{call('Wait')}", tools=True)
    assert (so_far.message.reasoning, so_far.message.content) == ("So read.", preamble.strip())
    assert [made.arguments for made in so_far.calls] == ['{"path": "Wait"}']


@pytest.mark.parametrize("answer", ["Four.", "A long answer. " * 40])
async def test_beside_tools_an_answer_without_a_call_has_its_start(answer):
    preset = Preset(answer_after="It is")
    so_far, _ = await steered(preset, f"Four.{END}{answer}", " 4.", tools=True)
    assert so_far.message.content == "It is 4."


async def test_an_avoided_word_gives_way_to_the_models_next_choice():
    choices = sampled(" Altern", 0.5, (" A", 0.2), ("</think>", 0.1), (" Then", 0.05))
    passes = "One. Alternatively, no", [choices], f" two.{END}Alternatively"
    so_far, turns = await steered(Preset(avoid=("alternatively",)), *passes)
    assert turns[1:] == ["One.", "One. Then"]
    assert authors(so_far.message.thought) == [("model", "One. Then two.")]
    assert (so_far.message.content, so_far.reply.fired[0].kind) == ("Alternatively", "avoid")


async def test_without_probabilities_an_avoided_word_is_drawn_again_and_then_replaced():
    def model(turn):
        return [f" two.{END}Yes"] if turn.endswith("So") else [" Wait."] if turn else ["One. Wait."]

    so_far, _ = await steered(Preset(avoid=("Wait",)), model)
    assert (so_far.message.reasoning, len(so_far.reply.fired)) == ("One. So two.", 3)


async def test_a_model_that_knows_only_the_avoided_word_still_answers():
    so_far, _ = await steered(Preset(avoid=("Wait",)), lambda turn: [" Wait."])
    assert "Wait" not in so_far.message.reasoning
    assert (so_far.message.content.strip(), so_far.reply.reasoning_end) == ("Wait.", "loop")


@pytest.mark.parametrize(("by", "kept"), [(0, True), (30, False)])
async def test_a_word_that_is_only_made_less_likely_may_stay(by, kept):
    passes = [f"One. Wait.{END}Yes"], [sampled(" So")], f".{END}Yes"
    so_far, _ = await steered(Preset(avoid=("Wait",), avoid_by=by), *passes)
    assert so_far.message.reasoning == ("One. Wait." if kept else "One. So.")


@pytest.mark.parametrize("word", ["8", "8, 9"])
async def test_a_real_model_avoids_a_word_only_in_its_thought(source, word):
    asked = request(COUNTING, "Count to 20.", temperature=0, max_tokens=14)
    assert f" {word}" in (await reply_to(source, asked)).message.reasoning
    thought = (await reply_to(source, asked, preset=Preset(avoid=(word,)))).message.reasoning
    assert len(thought) > len(COUNTING.reasoning) + 2
    assert not re.search(rf"\b{word}\b", thought)


async def test_a_real_model_is_biased_in_its_thought_and_not_in_its_answer(source):
    start = "The capital of France is"
    asked = request(Prefill(start), "What is the capital of France?", temperature=0, max_tokens=12)
    preset = Preset(avoid=("paris",), rules=(Rule(r"\w+", close=True),), answer_after=start)
    so_far = await reply_to(source, asked, preset=preset)
    (firing,) = so_far.reply.fired
    assert (firing.kind, "Paris" in firing.replaced) == ("rule", False)
    assert "Paris" in so_far.message.content


async def test_a_real_model_goes_on_from_what_a_rule_wrote(source):
    asked = request(COUNTING, "Count to 200.", temperature=0, max_tokens=40)
    preset = Preset(rules=(Rule("9", times=1, write="100, 101, 102, 103"),))
    thought = (await reply_to(source, asked, preset=preset)).message.reasoning
    assert "7, 8, 100, 101, 102, 103, 104" in thought


def test_ask_takes_avoided_words():
    with scripted_model(
        lambda prompt: [f" Two.{END}Wait" if turn_of(prompt) else "A. wait "]
    ) as up:
        reply = as_json("ask", "Hi", "--url", up.url, "--avoid", "Wait")
    assert (reply["reasoning"], reply["answer"]) == ("A. Two.", "Wait")


async def test_rules_are_refused_where_nothing_can_be_prefilled():
    with ScriptedServer({"/v1/models": model_list("m"), CHAT: chat_stream("Hi")}) as server:
        so_far = await reply_to(Source(url=server.url), request(), preset=NO_WAIT)
        assert not server.bodies(CHAT) + server.bodies(RAW)
    assert "cannot take this prefill" in so_far.reply.error


@pytest.mark.parametrize(
    ("first", "before"),
    [("It is 3.5 km. Then", "It is 3.5 km. "), ("Km:\n\nThen", "Km:\n\n"), (f"Km{END}No", "Km ")],
)
async def test_a_users_line_joins_at_the_end_of_the_sentence(first, before):
    act = at_first_thought(lambda generation: generation.insert("Wait, metres."))
    so_far, turns = await steered(NO_WAIT, first, f" Ok.{END}Yes", act=act)
    assert turns[1] == f"{before}Wait, metres."
    assert so_far.message.thought.text_by("user").strip() == "Wait, metres."
    assert (so_far.message.content, so_far.reply.fired) == ("Yes", ())


async def test_a_users_line_comes_before_a_wrap_up_that_overtakes_it():
    act = at_first_thought(lambda generation: (generation.insert("Mine."), generation.answer_now()))
    so_far, _ = await steered(Preset(), ["So", HANG], "Yes", act=act)
    assert so_far.message.reasoning == f"So Mine.\n\n{WRAP_UP}"


async def test_a_line_that_never_joined_is_not_lost():
    ended = []

    def stop(generation):
        ended.append(generation)
        generation.insert("Mine.")
        generation.stop()

    await steered(Preset(), ["So", HANG], act=at_first_thought(stop))
    assert (ended[0].pending, ended[0].insert("More.")) == (["Mine."], False)


@pytest.mark.parametrize("then", ["resume", "stop", "answer_now", "insert"])
async def test_a_paused_thought_waits_and_leaves_its_lane_to_others(smollm2, then):
    pool, asked = Pool(Config(lanes=1)), request(COUNTING, "Count on.", temperature=0)
    asked = asked.replace(settings=asked.settings.replace(source=embedded(smollm2)))
    paused = Generation(asked, Reply())
    act = at_first_thought(Generation.pause)
    paused.listeners.append(lambda event: act(event, paused))
    writing = asyncio.create_task(paused.write(pool))
    await until(lambda: paused.so_far.paused)
    held = paused.so_far.message.reasoning
    brief = asked.settings.replace(sampling=asked.settings.sampling.replace(max_tokens=2))
    await Generation(asked.replace(settings=brief), Reply()).write(pool)
    assert (paused.so_far.paused, paused.so_far.message.reasoning) == (True, held)
    getattr(paused, then)(*(["Mine."] if then == "insert" else []))
    await until(lambda: paused.so_far.done or paused.so_far.message.reasoning != held)
    paused.stop()
    await writing
    await pool.close()
    thought = paused.so_far.message.reasoning
    assert thought.startswith(held)
    assert (thought == held, WRAP_UP in thought) == (then == "stop", then == "answer_now")


@pytest.mark.parametrize(("by", "bias"), [(None, -100), (3, -3)])
@pytest.mark.parametrize("thought", ["One.", ""])
async def test_a_servers_bias_is_for_the_thought_alone(by, bias, thought):
    def model(prompt):
        return ["Wait" if END in prompt else f"{thought}{END}Biased"] if thought else ["Wait"]

    ids = {" Wait": 1, "Wait": 2, " wait": 3, "wait": 4}
    with scripted_model(model) as server:
        server.routes["/tokenize"] = lambda got: {
            "tokens": [ids[text]] if (text := got.body["content"]) in ids else [0, 0]
        }
        preset = Preset(avoid=("Wait",), avoid_by=by)
        if not thought:  # The model is free to answer at once.
            template = THINKING.read_text().replace("assistant\\n<think>\\n", "assistant\\n")
            server.routes["/props"]["chat_template"] = template
        so_far = await reply_to(Source(url=server.url), request(), preset=preset)
        sent = [body.get("logit_bias") for body in server.bodies(RAW)]
    assert sent == [dict.fromkeys("123", bias), None]
    assert (so_far.message.reasoning, so_far.message.content) == (thought, "Wait")


@pytest.mark.parametrize("server", ["ollama", "llama-cpp-python"])
async def test_other_real_servers_avoid_words_and_follow_rules(smollm2, server):
    asked = request(COUNTING, "Count to 200.", temperature=0, repeat_penalty=1, max_tokens=40)
    preset = Preset(rules=(Rule("9", times=1, write="100, 101, 102"),), avoid=("104",))
    is_ollama = server == "ollama"
    running = (
        ollama_server(smollm2, smol=GO_TEMPLATE) if is_ollama else llama_cpp_python_server(smollm2)
    )
    with running as url:
        so_far = await reply_to(Source(url=url, template=str(THINKING)), asked, preset=preset)
    assert "8, 100, 101, 102, 103," in so_far.message.reasoning
    assert not re.search(r"\b104\b", so_far.message.reasoning)
    assert [firing.kind for firing in so_far.reply.fired[:2]] == ["rule", "avoid"]
