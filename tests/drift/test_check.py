import pytest

from tests.prompt.support import template
from tests.support.templates import EXPECTED, needs_corpus
from thinkchat.drift import check
from thinkchat.drift.check import check_template
from thinkchat.prompt.template import Template
from thinkchat.support.errors import ThinkchatError

SCENARIO_OF = {
    "plain": "plain",
    "skip_switch": "plain",
    "reasoning": "thinking",
    "skip_prefill": "skipped",
    "with_system": "system",
    "tool_chain": "tools",
    "padded_answer": "padded",
}


def causes(outcome):
    return {drift.miss.cause for drift in outcome.drifts}


@needs_corpus
@pytest.mark.parametrize("name", EXPECTED)
def test_verdicts_agree_with_the_corpus(name):
    report = check_template(template(name))
    known = {
        SCENARIO_OF[key]: extends
        for key, extends in EXPECTED[name]["history_extends"].items()
        if key in SCENARIO_OF and extends is not None
    }
    assert {scenario: report[scenario].extends for scenario in known} == known
    assert report.stable == all(known[scenario] for scenario in known if scenario != "padded")


def test_a_stripping_template_drifts_at_questions_but_not_inside_a_tool_chain():
    report = check_template(template("thinking.jinja"))
    assert not report.stable
    assert causes(report["thinking"]) == {"reasoning stripped"}
    assert causes(report["skipped"]) == causes(report["plain"]) == {"empty think block removed"}
    assert [drift.request for drift in report["thinking"].drifts] == [2, 3, 4]
    assert [(drift.request, drift.after) for drift in report["tools"].drifts] == [(5, "user")]


def test_dropped_reasoning_and_the_date_are_only_warnings():
    report = check_template(template("channels.jinja"))
    assert report.stable
    assert causes(report["dropped"]) == {"reasoning stripped"}
    assert causes(report["date"]) == {"date changed"}


def test_a_trimmed_answer_is_only_a_warning():
    source = template("plain.jinja").source.replace("turn.content", "turn.content | trim")
    report = check_template(Template(source))
    assert report.stable
    assert causes(report["padded"]) == {"whitespace trimmed"}


def test_a_template_that_ignores_tools_is_not_judged_on_them():
    report = check_template(template("plain.jinja"))
    assert report.stable
    assert report["tools"].extends is None
    assert "leaves tool calls" in report["tools"].not_run


def test_moved_system_text_is_drift():
    report = check_template(template("moving_system.jinja"))
    assert [outcome.name for outcome in report.drifting] == ["system"]
    assert causes(report["system"]) == {"text moved"}


def test_a_template_that_holds_no_conversation_is_not_called_stable():
    source = "{{ raise_exception('One only') if messages[1] }}{{ messages[0].content }}"
    with pytest.raises(ThinkchatError, match=r"cannot be checked.*One only"):
        check_template(Template(source))


def test_a_check_has_a_time_limit(monkeypatch):
    monkeypatch.setattr(check, "CHECK_LIMIT_S", -1)
    with pytest.raises(ThinkchatError, match="too slow to check"):
        check_template(template("plain.jinja"))
