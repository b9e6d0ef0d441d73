"""Does a template keep the cached prefix? Each kind of conversation is played through it."""

import time
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise
from typing import get_args

from thinkchat.core.messages import Message
from thinkchat.core.prefill import Prefill
from thinkchat.core.reply import Miss
from thinkchat.core.request import Request
from thinkchat.core.settings import HistoryMode, Settings
from thinkchat.drift.diagnose import blame_template, diagnose
from thinkchat.drift.simulate import FIRST_QUESTION, NotApplicable, Scenario, play
from thinkchat.prompt.builder import PromptBuilder
from thinkchat.prompt.derive import derive_dialect
from thinkchat.prompt.dialect import Dialect
from thinkchat.prompt.template import Template
from thinkchat.support.errors import ThinkchatError

CHECK_LIMIT_S = 60
_FOLLOW_UPS = 3  # Some templates spare the newest reply.


_agent = partial(Scenario, tools=True, questions=2)
SCENARIOS = [
    Scenario("plain", "chat without thinking", "off", any_model=True),
    Scenario("thinking", "chat, reasoning passed back"),
    Scenario("skipped", "chat, empty block prefilled", "none"),
    Scenario("system", "chat with system text", system=True, any_model=True),
    _agent("tools", "tool calls, any reasoning passed back", any_model=True),
    _agent("tools-plain", "tool calls, thinking off", "off"),
    _agent("tools-skipped", "tool calls, only the first step reasons", "first"),
    Scenario("dropped", "chat, client drops the reasoning", returned=False),
    _agent("tools-dropped", "tool calls, client drops the reasoning", returned=False),
    Scenario("padded", "answer ends in whitespace", padded=True, questions=2, any_model=True),
    Scenario("date", "chat across midnight", midnight=True, questions=2, any_model=True),
]


@dataclass(frozen=True)
class Drift:
    """A miss of `lost` characters. `request` counts from 1, and follows the role `after`."""

    request: int
    after: str
    lost: int
    miss: Miss


@dataclass(frozen=True)
class Outcome:
    """How one scenario went. `not_run` says why the template could not hold it."""

    name: str
    description: str
    warning: bool
    drifts: tuple[Drift, ...] = ()
    not_run: str | None = None

    @property
    def extends(self) -> bool | None:
        return None if self.not_run else not self.drifts

    def most_lost(self, after: str) -> int:
        return max((drift.lost for drift in self.drifts if drift.after == after), default=0)


@dataclass(frozen=True)
class Report:
    dialect: Dialect
    outcomes: tuple[Outcome, ...]

    @property
    def drifting(self) -> list[Outcome]:
        return [outcome for outcome in self.outcomes if outcome.drifts and not outcome.warning]

    @property
    def stable(self) -> bool:
        return not self.drifting

    def __getitem__(self, name: str) -> Outcome:
        return {outcome.name: outcome for outcome in self.outcomes}[name]


def check_template(template: Template) -> Report:
    dialect = derive_dialect(template)
    deadline = time.monotonic() + CHECK_LIMIT_S
    outcomes = tuple(
        _run(template, dialect, scenario, deadline)
        for scenario in SCENARIOS
        if dialect.reasons or scenario.any_model
    )
    report = Report(dialect, outcomes)
    # With no ordinary chat to judge by, "stable" would be an empty claim.
    if reason := report["thinking" if dialect.reasons else "plain"].not_run:
        raise ThinkchatError(f"{template.name} cannot be checked: {reason}")
    return report


def _run(template: Template, dialect: Dialect, scenario: Scenario, deadline: float) -> Outcome:
    outcome = Outcome(scenario.name, scenario.description, scenario.warning)
    try:
        steps = play(template, dialect, scenario, deadline)
    except NotApplicable as reason:
        return replace(outcome, not_run=str(reason))
    drifts = []
    for request, (last, step) in enumerate(pairwise(steps), start=2):
        cached = last.prompt + last.generated
        system_end = max(0, step.prompt.find(FIRST_QUESTION))
        miss = diagnose(cached, step.prompt, dialect, system_end=system_end)
        if miss and (miss.cause == "date changed" or not scenario.midnight):
            lost = len(cached) - miss.offset
            drifts.append(Drift(request, step.after, lost, blame_template(miss)))
    return replace(outcome, drifts=tuple(drifts))


def chat_misses(template: Template) -> dict[HistoryMode, Miss | None]:
    """The first miss in each history mode, where every reply reasons if the model can."""
    builder = PromptBuilder(template)
    return {mode: _first_miss(builder, Settings(history=mode)) for mode in get_args(HistoryMode)}


def _first_miss(builder: PromptBuilder, settings: Settings) -> Miss | None:
    dialect = builder.dialect
    thought = "First, I should weigh what is known." if dialect.reasons else ""
    start, answer = Prefill(thought.partition(" ")[0]), "Two points."
    messages, cached = [Message.user(FIRST_QUESTION)], ""
    for number in range(_FOLLOW_UPS + 1):
        prompt = builder.build(Request(tuple(messages), settings, start))
        if miss := diagnose(cached, prompt.text, dialect):
            return blame_template(miss)
        turn = dialect.spell(Prefill(thought, True, answer)) + dialect.ending
        generated = turn.removeprefix(prompt.text[prompt.turn_start :])
        reply = Message.plain("assistant", answer, thought)
        messages += [reply.replace(transcript=prompt.transcript(generated))]
        messages += [Message.user(f"And what about point {number}?")]
        cached = prompt.text + generated
    return None
