"""What thinkchat's own chat loses at a follow-up, found with the prompts that it would build."""

from typing import get_args

from thinkchat.drift.diagnose import blame_template, diagnose
from thinkchat.drift.simulate import FIRST_QUESTION
from thinkchat.messages import Message
from thinkchat.prefill import Prefill
from thinkchat.prompt.builder import PromptBuilder
from thinkchat.prompt.template import Template
from thinkchat.reply import Miss
from thinkchat.request import Request
from thinkchat.settings import HistoryMode, Settings

_FOLLOW_UPS = 3  # Some templates spare the newest reply.


def chat_misses(template: Template) -> dict[HistoryMode, Miss | None]:
    """The first miss in each history mode, where every reply reasons if the model can."""
    builder = PromptBuilder(template)
    return {mode: _first_miss(builder, Settings(history=mode)) for mode in get_args(HistoryMode)}


def _first_miss(builder: PromptBuilder, settings: Settings) -> Miss | None:
    dialect = builder.dialect
    start = Prefill("First," * dialect.reasons)
    thought, answer = "First, I should weigh what is known." * dialect.reasons, "Two points."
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
