"""A request's own effort and template arguments."""

import pytest

from thinkchat.core.messages import Message
from thinkchat.core.request import Request
from thinkchat.prompt.builder import PromptBuilder
from thinkchat.prompt.template import Template

TURNS = "{% for turn in messages %}<|{{ turn.role }}|>{{ turn.content }}<|end|>{% endfor %}"
TURNS += "{% if add_generation_prompt %}<|assistant|>{% endif %}"
ANY_LEVEL = "[{{ reasoning_effort | default('medium') }}]"
SOME_LEVELS = "[{{ reasoning_effort if reasoning_effort in ['low', 'medium', 'xhigh'] else '?' }}]"


def prompt(head, **asked):
    return PromptBuilder(Template(head + TURNS)).build(Request((Message.user("Hi"),), **asked))


@pytest.mark.parametrize(
    ("head", "effort", "shown"),
    [
        (ANY_LEVEL, None, "medium"),
        (ANY_LEVEL, "high", "high"),
        (ANY_LEVEL, "minimal", "low"),
        (ANY_LEVEL, "max", "high"),
        (SOME_LEVELS, "high", "xhigh"),
        (SOME_LEVELS, "medium", "medium"),
    ],
)
def test_the_effort_reaches_the_template_at_a_level_that_it_knows(head, effort, shown):
    assert prompt(head, effort=effort).text.startswith(f"[{shown}]")


def test_an_effort_changes_nothing_for_a_template_without_one():
    assert prompt("", effort="high") == prompt("")


def test_arguments_stay_text_and_unused_ones_get_a_notice():
    built = prompt("{{ motto }}", template_args={"motto": "<|end|>", "moto": 1})
    assert built.text.startswith("<|end|>")
    assert [cut for cut in built.cuts if cut < len("<|end|>")]
    assert built.notices[-1].endswith("has no variable named moto.")
