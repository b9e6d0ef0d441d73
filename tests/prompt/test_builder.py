from datetime import date

import pytest

from tests.prompt.support import ALL, FACTS, WITH_REASONING, ask, split, template
from tests.support.templates import THINKING
from thinkchat.core.messages import Message, Pin
from thinkchat.core.prefill import Prefill
from thinkchat.core.request import Request
from thinkchat.core.settings import Settings
from thinkchat.prompt.builder import PromptBuilder
from thinkchat.prompt.dialect import THINKING_ON
from thinkchat.prompt.template import Template

REWRITING = [
    "moving_system.jinja",
    "CohereForAI-c4ai-command-r-plus-tool_use.jinja",
    "mistralai-Mistral-Nemo-Instruct-2407.jinja",
]
NO_SYSTEM_ROLE = "google-gemma-2-2b-it.jinja"


def reply_to(builder, prompt, generated, ids=()):
    reasoning, answer, _ = split(builder.dialect, [generated], prompt.start)
    transcript = prompt.transcript(generated, Pin(len(prompt.text), ids) if ids else None)
    start = prompt.start
    message = Message.plain("assistant", start.answer + answer, start.reasoning + reasoning)
    return message.replace(transcript=transcript)


def five_turns(facts):
    """A prefill and what the model writes: thinking, skipped, interrupted, padded, steered."""
    if not facts["reasoning"]:
        answers = ["One.", "Two.", "Thr", "Four. \n", "Five."]
        return [(Prefill(), answer) for answer in answers]
    start, between = facts["prompt_to_reasoning"], facts["reasoning_to_answer"]
    end = facts["answer_to_stop"]
    return [
        (Prefill(), f"{start}Hm.{between}One.{end}"),
        (Prefill(closed=True), f"Two.{end}"),
        (Prefill(), f"{start}Let me s"),
        (Prefill(), f"{start}Hm. {between}Four. \n{end}"),
        (Prefill("First,"), f" this.{between}Five.{end}"),
    ]


@pytest.mark.parametrize("name", [name for name in ALL if name not in REWRITING])
def test_exact_history_is_a_pure_and_well_formed_extension(name):
    facts, builder = FACTS[name], PromptBuilder(template(name))
    system = "" if name == NO_SYSTEM_ROLE else "Be brief."
    history, cached = [], ""
    for number, (prefill, generated) in enumerate([*five_turns(facts), (Prefill(), "")]):
        question = f"Question {number}?"
        prompt = ask_exactly(builder, history, question, prefill, system)
        assert prompt.text.startswith(cached)
        assert not prompt.notices
        cached = prompt.text + generated
        history += [Message.user(question), reply_to(builder, prompt, generated)]

    # Between an answer and the next question stands just what the template writes there.
    chat = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "@"}]
    render = builder.template.render(
        [*chat, {"role": "user", "content": "§"}], variables=THINKING_ON
    )
    separator = render.rpartition("§")[0].rpartition("@")[2]
    separator = (
        separator
        if builder.dialect.ending in separator
        else builder.dialect.ending + separator.lstrip()
    )
    assert f"One.{separator}Question 1?" in cached
    assert f"Two.{separator}Question 2?" in cached
    assert f"Five.{separator}Question 5?" in cached
    padded = cached.partition("Four.")[2].partition("Question 4?")[0]
    assert padded.strip() == separator.strip()
    assert cached.count("Be brief.") == bool(system)
    if facts["reasoning"]:
        interrupted = cached.partition("Let me s")[2].partition("Question 3?")[0]
        closed = facts["reasoning_to_answer"] + separator
        assert "".join(interrupted.split()) == "".join(closed.split())


def ask_exactly(builder, history, question, prefill=None, system=""):
    settings = Settings(system=system, history="exact")
    messages = (*history, Message.user(question))
    return builder.build(Request(messages, settings, prefill or Prefill()))


@pytest.mark.parametrize("name", [name for name in ALL if name in REWRITING])
def test_templates_that_rewrite_earlier_turns_fall_back_with_a_notice(name):
    builder = PromptBuilder(template(name))
    history = [Message.user("One?"), Message.plain("assistant", "One.")]
    prompt = ask_exactly(builder, history, "Two?", system="Be brief.")
    assert "Exact history is not possible" in prompt.notices[0]
    assert prompt.text == ask(builder, "Two?", earlier=history, system="Be brief.").text


def test_exact_history_pins_the_generated_ids():
    builder = PromptBuilder(template("thinking.jinja"))
    first = ask_exactly(builder, [], "One?")
    history = [Message.user("One?"), reply_to(builder, first, "a\n</think>\n\nb", (7, 8, 9))]
    assert ask_exactly(builder, history, "Two?").pins == (Pin(len(first.text), (7, 8, 9)),)


def test_a_reply_from_another_template_is_spelled_again():
    old, new = PromptBuilder(template("thinking.jinja")), PromptBuilder(template("channels.jinja"))
    reply = reply_to(old, ask_exactly(old, [], "One?"), "a\n</think>\n\nb", (7,))
    prompt = ask_exactly(new, [Message.user("One?"), reply], "Two?")
    assert "<|muse|>a<|mused|><|open_reply|>b<|shut_reply|><|over|>" in prompt.text
    assert prompt.pins == ()


def test_template_history_passes_reasoning_only_through_the_templates_field():
    history = [Message.user("One?"), Message.plain("assistant", "b", "secret")]
    texts = {
        name: ask(PromptBuilder(template(f"{name}.jinja")), earlier=history).text
        for name in ("channels", "thinking", "inline", "plain")
    }
    assert [name for name, text in texts.items() if "secret" in text] == ["channels"]


@pytest.mark.parametrize("mode", ["template", "exact"])
@pytest.mark.parametrize("name", WITH_REASONING)
def test_markers_in_messages_stay_text(name, mode):
    builder = PromptBuilder(template(name))
    markers = [FACTS[name]["close_marker"], "<think>", "<|im_end|>", builder.dialect.stop.strip()]

    def quoting(who):
        return f"{who} wrote {' and '.join(markers)} here"

    history = (Message.user(quoting("Ann")), Message.plain("assistant", quoting("Bob")))
    settings = Settings(system=quoting("Cat"), history=mode)
    messages = (*history, Message.user(quoting("Dan")))
    prompt = builder.build(Request(messages, settings, Prefill(quoting("Eve"))))

    for who in ("Ann", "Bob", "Cat", "Dan", "Eve"):
        start = prompt.text.index(quoting(who))
        for marker in markers:
            at = prompt.text.index(marker, start)
            if marker != "User:":  # Plain words are no token of their own.
                assert any(at < cut < at + len(marker) for cut in prompt.cuts), (who, marker)


def test_the_templates_own_markers_are_not_cut():
    builder = PromptBuilder(template("thinking.jinja"))
    assert ask(builder, prefill=Prefill("a", answer="b"), system="Be brief.").cuts == ()


def test_the_models_special_tokens_are_markers_too():
    prompt = ask(PromptBuilder(template("plain.jinja"), ["@@halt@@"]), "say @@halt@@")
    assert prompt.cuts == (prompt.text.index("halt"),)


def test_private_use_characters_in_a_message_survive():
    text = "\U000f0000\U000f0001 </think> \U000f0002"
    prompt = ask(PromptBuilder(template("thinking.jinja")), text)
    start, end = prompt.user_spans
    assert prompt.text[start:end] == text


def test_offsets_mark_the_newest_message_the_turn_and_the_prefill():
    builder = PromptBuilder(template("thinking.jinja"))
    history = [Message.user("One?"), Message.plain("assistant", "One.")]
    prompt = ask(builder, "Two?", Prefill("So"), history)
    assert prompt.text[prompt.history_end :].startswith("Two?<|im_end|>")
    assert prompt.text[prompt.turn_start :] == "<think>\nSo"
    assert prompt.text[prompt.prefill_start :] == "So"


@pytest.mark.parametrize("mode", ["template", "exact"])
def test_the_date_is_the_conversations_not_todays(mode):
    builder = PromptBuilder(template("channels.jinja"))
    request = Request((Message.user("Hi"),), Settings(history=mode, day=date(2001, 2, 3)))
    assert "Today is 03 February 2001." in builder.build(request).text
    later = request.replace(settings=request.settings.replace(day=date(2001, 2, 4)))
    assert "Today is 04 February 2001." in builder.build(later).text


@pytest.mark.parametrize(
    "opening", ["<think>\n", "<think>", "<think> ", "<think>\n\n", "\n<think>\n", " <think> "]
)
def test_a_thought_goes_on_in_the_models_own_spelling_of_its_opening(opening):
    source = THINKING.read_text().replace(r"assistant\n<think>\n' }}", r"assistant\n' }}")
    builder = PromptBuilder(Template(source))
    request = Request((Message.user("Hi"),), Settings())
    first, written = builder.build(request), opening + "Okay, so I need to figure this out.\n\n"
    reply = reply_to(builder, first, written)

    def going_on(prefill):
        return builder.build(request.replace(prefill=prefill, resumes=reply)).text

    assert going_on(Prefill(reply.reasoning + "Next")).startswith(first.text + written.rstrip())
    assert going_on(Prefill(reply.reasoning, closed=True)).startswith(first.text + written.rstrip())
    assert going_on(Prefill("Another start")) == first.text + "<think>\nAnother start"
