"""Does a template keep the cached prefix? Each kind of conversation is played through it.

A made-up model spells its turns as the template does: real output can only drift more.
"""

import json
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import date, timedelta
from functools import partial
from itertools import pairwise
from typing import Any, Literal, get_args

from thinkchat.core.messages import Message
from thinkchat.core.openai import assistant_message
from thinkchat.core.prefill import Prefill
from thinkchat.core.reply import Miss
from thinkchat.core.request import Request
from thinkchat.core.settings import HistoryMode, Settings
from thinkchat.drift.diagnose import blame_template, diagnose
from thinkchat.prompt.builder import PromptBuilder
from thinkchat.prompt.calls.convention import map_strings
from thinkchat.prompt.derive import derive_dialect, user
from thinkchat.prompt.dialect import THINKING_ON, THOUGHT, Dialect
from thinkchat.prompt.template import Template, TemplateRejects
from thinkchat.support.errors import ThinkchatError
from thinkchat.support.text import common_prefix

FIRST_QUESTION = "What is in the notes?"
TOOL_CALLS = 3
_RESULT_SIZE = 4000
_DAY = date(2025, 3, 14)
_OFF_SWITCHES: list[dict[str, Any]] = [
    dict.fromkeys(THINKING_ON, False),
    {"reasoning": False},
    {"thinking_budget": 0},
    {"thinking_mode": "disabled"},
    {"disable_reasoning": True},
]
_TOOL = {
    "name": "read_page",
    "description": "Read one page of the notes.",
    "parameters": {
        "type": "object",
        "properties": {"page": {"type": "string", "description": "The name of the page."}},
        "required": ["page"],
    },
}
CHECK_LIMIT_S = 60
_FOLLOW_UPS = 3  # Some templates spare the newest reply.


class NotApplicable(Exception):
    """The template cannot hold this kind of conversation; the message says why."""


@dataclass(frozen=True)
class Scenario:
    """A kind of conversation. `reasons`: which replies do; "off" uses the template's switch."""

    name: str
    description: str
    reasons: Literal["all", "first", "none", "off"] = "all"
    any_model: bool = False  # It is played on one that does not reason, too.
    returned: bool = True
    tools: bool = False
    system: bool = False
    padded: bool = False
    midnight: bool = False
    questions: int = 4  # Some templates spare the newest reply, and so drift only at the third.

    @property
    def warning(self) -> bool:
        """Whether the client or the clock is at fault, and not the template alone."""
        return self.padded or self.midnight or not self.returned


@dataclass(frozen=True)
class Step:
    """One request, and what the model wrote for it."""

    after: Literal["user", "tool"]
    prompt: str
    generated: str


def off_switch(template: Template, dialect: Dialect) -> dict[str, Any] | None:
    """The variables that turn this template's thinking off."""
    if dialect.switch:
        return dict(THINKING_ON)
    ask = [user(FIRST_QUESTION)]
    on = template.render(ask, variables=THINKING_ON)
    for switch in _OFF_SWITCHES:
        with suppress(TemplateRejects):
            if template.render(ask, variables=THINKING_ON | switch) != on:
                return THINKING_ON | switch
    return None


def lead_when_off(dialect: Dialect, prompt: str) -> str:
    """What the model writes before its answer when the template has turned thinking off."""
    if not (dialect.reasons and prompt.rstrip().endswith(dialect.close)):
        return dialect.direct
    if dialect.opened and prompt.endswith(dialect.opened + dialect.close):
        return dialect.closing.partition(dialect.close)[2]
    return dialect.answer_opener


def play(template: Template, dialect: Dialect, scenario: Scenario, deadline: float) -> list[Step]:
    variables: dict[str, Any] = dialect.thinking_on
    if scenario.reasons == "off" and dialect.reasons:
        if not (switch := off_switch(template, dialect)):
            raise NotApplicable("the template has no switch that turns thinking off")
        variables = switch
    if scenario.tools:
        variables["tools"] = [{"type": "function", "function": _TOOL}]
    conversation = _Conversation(template, dialect, scenario, variables, deadline)
    try:
        if scenario.tools:
            with suppress(TemplateRejects):
                return list(conversation.steps())
        return list(replace(conversation, arguments_as_text=True).steps())
    except TemplateRejects as error:
        reason = str(error).removeprefix(template.name)
        raise NotApplicable(f"the template{reason}") from None


@dataclass
class _Conversation:
    template: Template
    dialect: Dialect
    scenario: Scenario
    variables: dict[str, Any]
    deadline: float
    arguments_as_text: bool = False

    def __post_init__(self) -> None:
        self.messages: list[dict[str, Any]] = []
        self.replies = 0
        self.thinks = self.dialect.reasons and self.scenario.reasons != "off"

    def steps(self) -> Iterator[Step]:
        if self.scenario.system:
            self.messages.append({"role": "system", "content": "Answer in a few words."})
        self.messages.append(user(FIRST_QUESTION))
        if self.scenario.tools:
            yield from (self.call_tool(number) for number in range(1, TOOL_CALLS + 1))
        yield self.answer()
        for number in range(2, self.scenario.questions + 1):
            self.messages.append(user(f"And what about point {number}?"))
            yield self.answer()

    def render(self, *more: dict[str, Any]) -> str:
        """The next prompt or, given a reply, the conversation that ends with it."""
        if time.monotonic() > self.deadline:
            raise ThinkchatError(f"{self.template.name} is too slow to check.")
        day = _DAY + timedelta(days=self.replies if self.scenario.midnight else 0)
        chat = [*self.messages, *more]
        return self.template.render(chat, generate=not more, day=day, variables=self.variables)

    def thought(self) -> str:
        reasons = self.scenario.reasons
        if not self.thinks or reasons == "none" or (reasons == "first" and self.replies):
            return ""
        return f"This is step {self.replies + 1}." + " I should weigh what is known so far." * 5

    def reply(self, answer: str, thought: str, spelled: str) -> dict[str, Any]:
        """What the client sends back. `spelled` is the whole turn, for lack of a field."""
        field = self.dialect.field
        if not (self.thinks and self.scenario.returned):
            return {"role": "assistant", "content": answer}
        # An empty thought keeps its place, where it stands for an empty block.
        reply = assistant_message(answer if field else spelled, THOUGHT, field)
        return dict(map_strings(reply, lambda text: thought if text == THOUGHT else text))

    def step(self, prompt: str, generated: str, reply: dict[str, Any]) -> Step:
        after: Literal["user", "tool"] = "tool" if self.messages[-1]["role"] == "tool" else "user"
        self.messages.append(reply)
        self.replies += 1
        return Step(after, prompt, generated)

    def answer(self) -> Step:
        dialect, prompt, thought = self.dialect, self.render(), self.thought()
        padding = " \n" if self.scenario.padded else ""
        answer = f"The notes make {self.replies + 2} points.{padding}"
        if self.thinks:
            spelled = dialect.opening + thought + dialect.closing + answer + dialect.ending
            generated = spelled.removeprefix(self.opened(prompt))
        else:
            lead = self.header_gap(prompt) + lead_when_off(dialect, prompt)
            ending = dialect.ending if dialect.answer_opener in lead else ""
            spelled = generated = lead + answer + ending
        return self.step(prompt, generated, self.reply(answer, thought, spelled))

    def header_gap(self, prompt: str) -> str:
        """The space after the header, which some templates leave to the model when it is last."""
        if not self.dialect.reasons:
            return ""
        thinking = self.template.render(self.messages, day=_DAY, variables=self.dialect.thinking_on)
        header = thinking.removesuffix(self.dialect.opened)
        gap = header[len(header.rstrip()) :]
        return gap if prompt.endswith(header.rstrip()[-40:]) else ""

    def opened(self, prompt: str) -> str:
        """Some templates open the block after a question, but not after a tool result."""
        return self.dialect.opened if prompt.endswith(self.dialect.opened) else ""

    def call_tool(self, number: int) -> Step:
        dialect, prompt, thought = self.dialect, self.render(), self.thought()
        page, call_id = f"chapter-{number}", f"call0000{number}"
        arguments = json.dumps({"page": page}) if self.arguments_as_text else {"page": page}
        function = {"name": _TOOL["name"], "arguments": arguments}
        call = {"tool_calls": [{"id": call_id, "type": "function", "function": function}]}
        closing, opener = dialect.closing, dialect.answer_opener
        block = dialect.opening + thought + (closing.rpartition(opener)[0] if opener else closing)
        reply = self.reply("", thought, block) | call

        # How the model writes a call is read from a render that ends on that call.
        with_thought = assistant_message("", thought, dialect.field) | call
        turn = self.last_turn(self.render(with_thought if thought else reply), prompt, page)
        if thought and thought in turn:
            generated = dialect.opening + thought + turn.partition(thought)[2]
        elif self.thinks:
            generated = block + self.after_block(turn, block)
        elif dialect.reasons:
            generated = self.after_block(turn, prompt)
        else:
            generated = turn
        if self.thinks:
            generated = generated.removeprefix(self.opened(prompt))

        step = self.step(prompt, generated, reply)
        result = ("Some lines of the notes. " * _RESULT_SIZE)[:_RESULT_SIZE] + f"End of {number}"
        answering = {"name": _TOOL["name"], "tool_call_id": call_id}
        self.messages.append({"role": "tool", **answering, "content": result})
        return step

    def last_turn(self, rendered: str, prompt: str, page: str) -> str:
        """From the assistant header to the stop token, which is sampled but never cached."""
        dialect, anchor = self.dialect, self.messages[-1]["content"][-12:]
        header, turn = prompt.rpartition(anchor)[2], rendered.rpartition(anchor)[2]
        if anchor not in prompt or page not in turn:
            raise NotApplicable("the template leaves tool calls or their results out")
        if dialect.open and dialect.open in header:
            header = header.rpartition(dialect.open)[0]
        turn = turn[common_prefix(header, turn) :]
        end = turn.find(dialect.stop, turn.index(page)) if dialect.stop else -1
        return turn if end < 0 else turn[:end]

    def after_block(self, turn: str, written: str) -> str:
        """The call alone, less the gap after the block if `written` ends with that already."""
        _, closed, call = turn.partition(self.dialect.close)
        if not closed:
            return turn.removeprefix(self.dialect.opening)
        return call.removeprefix(written[len(written.rstrip()) :])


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
