import pytest

from tests.prompt.support import ask, template
from tests.support.templates import EXPECTED, needs_corpus
from thinkchat.core.prefill import Prefill
from thinkchat.drift.fix import fix_one_line, fix_template
from thinkchat.prompt.builder import PromptBuilder
from thinkchat.prompt.template import Template
from thinkchat.support.errors import ThinkchatError

PARTLY_FIXED = {
    "Apriel-1.6-15b-Thinker-fixed.jinja",
    "ByteDance-Seed-OSS.jinja",
    "deepseek-ai-DeepSeek-R1-Distill-Qwen-32B.jinja",
    "deepseek-ai-DeepSeek-V3.1.jinja",
    "llama-cpp-deepseek-r1.jinja",
}
REFUSED = {
    "Apertus-8B-Instruct.jinja",
    "CohereForAI-c4ai-command-r-plus-tool_use.jinja",
    "Mistral-Small-3.2-24B-Instruct-2506.jinja",
    "NousResearch-Hermes-2-Pro-Llama-3-8B-tool_use.jinja",
    "NousResearch-Hermes-3-Llama-3.1-8B-tool_use.jinja",
    "mistralai-Mistral-Nemo-Instruct-2407.jinja",
    "unsloth-Apriel-1.5.jinja",
}
# The loss at a tool step and at the follow-up: as shipped, with the one-line patch, made stable.
LOSSES = {
    "tools-plain": ["no/large", "small/small", "no/no"],
    "tools-dropped": ["small/large", "small/small", "small/small"],
    "tools": ["no/large", "no/large", "no/no"],
    "tools-skipped": ["no/large", "small/large", "no/no"],
    "plain": ["no/small", "no/small", "no/no"],
    "thinking": ["no/small", "no/small", "no/no"],
}


def loss(outcome):
    sizes = (outcome.most_lost(role) for role in ("tool", "user"))
    return "/".join("large" if size > 12_000 else "small" if size else "no" for size in sizes)


@pytest.mark.parametrize(
    "name", ["thinking.jinja", pytest.param("Qwen3.5-4B.jinja", marks=needs_corpus)]
)
def test_the_three_qwen_variants(name):
    stable = fix_template(template(name))
    reports = [stable.before, fix_one_line(template(name)).after, stable.after]
    assert {row: [loss(report[row]) for report in reports] for row in LOSSES} == LOSSES
    assert [report.stable for report in reports] == [False, False, True]


@needs_corpus
@pytest.mark.parametrize("name", sorted(set(EXPECTED) - REFUSED))
def test_the_corpus_is_fixed_and_its_first_prompts_stay_the_same(name):
    result = fix_template(template(name))
    assert result.after.stable == (name not in PARTLY_FIXED)
    if result.patches:
        assert result.after["thinking"].extends
        assert result.after["skipped"].extends
        old, new = PromptBuilder(template(name)), PromptBuilder(result.template)
        for prefill in (Prefill(), Prefill("So"), Prefill("So", answer="It")):
            assert ask(new, prefill=prefill).text == ask(old, prefill=prefill).text


@pytest.mark.parametrize("name", ["moving_system.jinja", *sorted(REFUSED & set(EXPECTED))])
def test_a_template_with_no_known_patch_is_refused(name):
    with pytest.raises(ThinkchatError, match="no known patch"):
        fix_template(template(name))


def test_a_patch_that_matches_but_does_not_help_is_refused():
    source = template("thinking.jinja").source.replace(
        "loop.index0 > scan.last_query_index", "loop.index0 > scan.last_query_index and loop.last"
    )
    with pytest.raises(ThinkchatError, match="no known patch"):
        fix_template(Template(source))


def test_a_stable_template_is_left_alone():
    fixed = fix_template(template("thinking.jinja")).template
    again = fix_template(fixed)
    assert (again.template, again.patches) == (fixed, ())


def test_a_keep_switch_is_preferred_and_can_still_be_turned_off():
    source = template("thinking.jinja").source.replace(
        "if loop.index0 >", "if preserve_thinking or loop.index0 >"
    )
    result = fix_template(Template(source))
    assert result.after.stable
    assert result.template.source.endswith(source)
    reply = {"role": "assistant", "content": "b", "reasoning_content": "secret"}
    chat = [{"role": "user", "content": "a"}, reply, {"role": "user", "content": "c"}]
    assert "secret" in result.template.render(chat)
    assert "secret" not in result.template.render(chat, variables={"preserve_thinking": False})


@pytest.mark.parametrize(
    "reply",
    [
        {"content": "Yes.", "reasoning_content": "Hm."},
        {"content": "<think>\nHm.\n</think>\n\nYes."},
        {"content": "Hm.\n</think>\n\nYes."},
    ],
)
def test_a_patched_inline_template_takes_reasoning_in_any_form(reply):
    fixed = fix_template(template("inline.jinja")).template
    question = {"role": "user", "content": "Why?"}
    cached = fixed.render([question]) + "Hm.\n</think>\n\nYes."
    assert fixed.render([question, {"role": "assistant"} | reply, question]).startswith(cached)


def test_the_one_line_patch_is_that_one_line():
    original = template("thinking.jinja")
    patched = fix_one_line(original).template
    condition = "loop.index0 > scan.last_query_index"
    assert patched.source == original.source.replace(
        condition, f"{condition} and reasoning_content"
    )
    for unsuited in (patched, template("inline.jinja")):
        with pytest.raises(ThinkchatError, match="does not apply"):
            fix_one_line(unsuited)
