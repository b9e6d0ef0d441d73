"""Dialects that are hard to find, that the user names, or that fail their proof."""

from dataclasses import replace

import pytest

from tests.prompt.support import ALL, ask, split, template
from tests.support.templates import CORPUS, needs_corpus
from thinkchat.core.messages import Message
from thinkchat.core.prefill import Prefill
from thinkchat.prompt.builder import PromptBuilder
from thinkchat.prompt.template import Template
from thinkchat.support.errors import Unsupported

EARLIER = Message.user("First?"), Message.plain("assistant", "Yes.", "Hm.")
THINK = ("<think>", "</think>")


def chat(reply, generation="", **named):
    """`reply` is a Jinja expression of the message `m`, and `generation` is Jinja text."""
    source = (
        "{% for m in messages %}<|{{ m.role }}|>"
        f"{{{{ ({reply}) if m.role == 'assistant' else m.content }}}}<|over|>{{% endfor %}}"
        f"{{% if add_generation_prompt %}}<|assistant|>{generation}{{% endif %}}"
    )
    return PromptBuilder(Template(source, **named))


def turn(builder, prefill=None, **options):
    prompt = ask(builder, prefill=prefill, **options)
    return prompt.text[prompt.turn_start :]


def answer_to(builder, generated):
    return split(builder.dialect, generated, ask(builder).start)[:2]


def published(name, **named):
    path = CORPUS.parent / "inputs" / "templates" / f"{name}.jinja"
    return PromptBuilder(replace(Template.from_file(path), **named))


BLOCK = "'<think>' ~ (m.reasoning_content or '') ~ '</think>' ~ m.content"


@pytest.mark.parametrize("name", ALL)
def test_every_ordinary_template_passes_with_no_switch(name):
    dialect = PromptBuilder(template(name)).dialect
    assert (dialect.unproven, dialect.switch, dialect.off) == (None, None, False)


@pytest.mark.parametrize(
    ("reply", "generation", "reason"),
    [
        ("m.content ~ '<why>' ~ m.reasoning_content ~ '</why>'", "", "not in a block before"),
        (BLOCK.replace("or '')", "or '') | tojson"), "", "does not parse back"),
        (BLOCK + " ~ m.reasoning_content", "", "does not parse back"),
        ("'<think n=' ~ m.reasoning_content | length ~ '>' ~ " + BLOCK, "", "differently"),
        (BLOCK, "<|mull|>", "differently"),
        ("m.content", "<|mull|>", r"starts a reply with <\|mull\|>"),
    ],
    ids=["after", "escaped", "twice", "counted", "other opening", "no closing"],
)
def test_a_failed_proof_refuses_every_prefill_but_chats(reply, generation, reason):
    builder = chat(reply, generation)
    for prefill in (Prefill("So"), Prefill(closed=True), Prefill(answer="It")):
        with pytest.raises(Unsupported, match=f"{reason}.*--markers OPEN CLOSE"):
            ask(builder, prefill=prefill)
    for history in ("template", "exact"):
        prompt = ask(builder, earlier=EARLIER, history=history)
        assert prompt.text.endswith(f"Why?<|over|><|assistant|>{generation}")
        assert builder.dialect.unproven in prompt.notices
    assert answer_to(builder, "Four.") == ("", "Four.")
    assert answer_to(builder, "Hm.</think>Four.") == ("Hm.", "Four.")


def test_named_markers_are_the_remedy():
    builder = chat("m.content", "<|mull|>\n", markers=("<|mull|>", "<|say|>"))
    assert turn(builder, Prefill("So", answer="It")) == "<|mull|>\nSo<|say|>It"
    assert answer_to(builder, "Hm.<|say|>Four.") == ("Hm.", "Four.")


def test_named_markers_keep_their_whitespace_or_take_the_templates():
    spaced = chat("m.content", markers=("Notes:\n", "\nReply:\n"))
    assert turn(spaced, Prefill("So", answer="It")) == "Notes:\nSo\nReply:\nIt"
    assert answer_to(spaced, "Notes:\nHm.\nReply:\nFour.") == ("Hm.", "Four.")
    own = template("thinking.jinja")
    assert PromptBuilder(replace(own, markers=THINK)).dialect == PromptBuilder(own).dialect


def test_named_markers_supply_an_opening_that_the_template_lacks():
    builder = chat("m.content.split('<|say|>')[-1]", markers=("<|mull|>", "<|say|>"))
    assert turn(builder, Prefill("So", closed=True)) == "<|mull|>So<|say|>"


def test_named_markers_that_contradict_the_prompt_are_refused():
    builder = chat(BLOCK, "<think>", markers=("[A]", "[B]"))
    with pytest.raises(Unsupported, match=r"with <think>, but --markers names \[A\]"):
        ask(builder, prefill=Prefill("So"))


def test_markers_of_several_tokens():
    builder = PromptBuilder(template("compound.jinja"))
    closing = "<|out|>mull<|go|><|in|>reply<|go|>"
    assert turn(builder, Prefill("So", answer="It")) == f"<|in|>mull<|go|>So{closing}It"
    generated = f"Hm.{closing}Four.<|out|>reply<|go|><|out|>model<|go|>"
    assert answer_to(builder, generated) == ("Hm.", "Four.")
    exact, rendered = (ask(builder, earlier=EARLIER, history=it) for it in ("exact", "template"))
    assert (exact.text, exact.notices) == (rendered.text, ())


@pytest.mark.parametrize(
    ("opening", "closing"),
    [("### Notes\n", "\n### Reply\n"), ('<part of="notes">', '</part><part of="reply">')],
)
def test_markers_of_ordinary_words(opening, closing):
    builder = chat(f"{opening!r} ~ m.reasoning_content ~ {closing!r} ~ m.content")
    assert turn(builder, Prefill("So", answer="It")) == f"{opening}So{closing}It"
    assert answer_to(builder, f"{opening}a\n### Step 2{closing}b") == ("a\n### Step 2", "b")


def test_a_closing_marker_that_ends_every_message_rules_nothing_out():
    source = (
        "{% for m in messages %}"
        "{% if m.reasoning_content %}<|by_model|><|notes|>{{ m.reasoning_content }}<|end_text|>"
        "{% endif %}<|by_{{ 'user' if m.role == 'user' else 'model' }}|><|text|>{{ m.content }}"
        "<|end_text|>{{ '<|over|>' if m.role == 'assistant' }}{% endfor %}"
    )
    text = ask(PromptBuilder(Template(source)), prefill=Prefill("So")).text
    assert text.endswith("Why?<|end_text|><|by_model|><|notes|>So")


def test_a_switch_of_any_name_is_set_once_the_conversation_has_reasoning():
    builder = PromptBuilder(template("switched.jinja"))
    assert answer_to(builder, "Four.") == ("", "Four.")
    for prefill, earlier, depth, end in [
        (None, (), "none", "<mull></mull>"),
        (Prefill(answer="It"), (), "none", "<mull></mull>It"),
        (Prefill("So"), (), "high", "<mull>So"),
        (None, EARLIER, "high", "<mull>"),
    ]:
        for history in ("template", "exact"):
            text = ask(builder, prefill=prefill, earlier=earlier, history=history).text
            assert text.startswith(f"<|head|>Depth: {depth}<")
            assert text.endswith(f"Why?<|over|><|assistant|>{end}")


@pytest.mark.parametrize(
    ("reply", "generation"),
    [
        ("m.content", "<think>{% if not ponder %}</think>{% endif %}"),
        ("m.content", "{% if ponder %}<think>{% endif %}"),
        ("m.content", "{% if mode == 'slow' %}<think>{% else %}<think></think>{% endif %}"),
        (BLOCK, "<think>{% if hurry is not defined or hurry %}</think>{% endif %}"),
        (BLOCK, "{{ '<think>' if mode | default('') | lower == 'slow' else '</think>' }}"),
    ],
)
def test_the_shapes_of_a_switch(reply, generation):
    builder = chat(reply, generation)
    assert builder.dialect.switch
    assert ask(builder, prefill=Prefill("So")).text.endswith("<|assistant|><think>So")
    assert answer_to(builder, "Four.") == ("", "Four.")


def test_another_mode_is_not_taken_for_thinking():
    assert not chat("m.content", "{% if strict %}<json>{% endif %}").dialect.reasons


def test_a_prompt_that_always_closes_its_block_still_takes_a_thought():
    builder = chat(BLOCK, "<think></think>")
    assert ask(builder, prefill=Prefill("So")).text.endswith("<|assistant|><think>So")
    assert answer_to(builder, "Four.") == ("", "Four.")


def test_the_users_arguments_win():
    low = PromptBuilder(replace(template("switched.jinja"), arguments='{"depth": "low"}'))
    for prefill in (None, Prefill("So")):
        assert ask(low, prefill=prefill).text.startswith("<|head|>Depth: low<")
    assert answer_to(low, "Hm.</mull>Four.") == ("Hm.", "Four.")


@pytest.mark.parametrize("name", [*ALL, "compound.jinja", "switched.jinja"])
def test_with_thinking_switched_off_a_reply_is_an_answer(name):
    arguments = '{"enable_thinking": false, "thinking": false}'
    off, on = PromptBuilder(replace(template(name), arguments=arguments)), template(name)
    assert replace(off.dialect, off=False) == replace(PromptBuilder(on).dialect, off=False)
    if ask(off).text.partition("Why?")[2] != ask(PromptBuilder(on)).text.partition("Why?")[2]:
        assert off.dialect.off
        assert answer_to(off, "Four.") == ("", "Four.")


def test_only_what_the_user_named_changes_the_fingerprint():
    plain = Template("{{ messages }}")
    assert plain.fingerprint == replace(plain, arguments="{}").fingerprint == "f24189f08c85"
    others = replace(plain, markers=THINK), replace(plain, arguments='{"a": 1}')
    assert len({each.fingerprint for each in (plain, *others)}) == 3


@needs_corpus
def test_hy3_thinks_only_with_its_effort_set():
    builder = published("tencent-Hy3")
    text = ask(builder, prefill=Prefill("X")).text
    assert text.endswith("<｜hy_Assistant:opensource｜><think:opensource>X")
    assert "reasoning_effort:high" in text
    assert answer_to(builder, "Four.") == ("", "Four.")


@needs_corpus
def test_kimi_k3_has_markers_of_several_tokens():
    text = turn(published("Kimi-K3"), Prefill(answer="Y"))
    assert text == "<|open|>think<|sep|><|close|>think<|sep|><|open|>response<|sep|>Y"


@needs_corpus
@pytest.mark.parametrize("history", ["template", "exact"])
def test_mirothinker_assigns_to_its_messages(history):
    text = ask(published("MiroThinker"), earlier=EARLIER, history=history).text
    assert "<think>\nHm.\n</think>\n\nYes.<|im_end|>\n<|im_start|>user\nWhy?" in text


@needs_corpus
def test_minimax_m1_takes_the_markers_that_the_user_names():
    with pytest.raises(Unsupported, match="--markers OPEN CLOSE"):
        ask(published("MiniMax-M1"), prefill=Prefill("X"))
    text = ask(published("MiniMax-M1", markers=THINK), prefill=Prefill("X")).text
    assert text.endswith("ai name=assistant\n<think>X")


def test_an_argument_that_the_template_never_names_gets_a_notice():
    def notices(arguments):
        return ask(PromptBuilder(replace(template("switched.jinja"), arguments=arguments))).notices

    assert notices('{"depth": "low"}') == ()
    (notice,) = notices('{"depth": "low", "dept": "low"}')
    assert notice.endswith("has no variable named dept.")
