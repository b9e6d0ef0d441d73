"""Proving a dialect: what the template writes for a reply must parse back to that reply."""

from thinkchat.prefill import Prefill
from thinkchat.prompt.dialect import REASONING_FIELDS, STRUCTURED_FIELDS, Dialect
from thinkchat.prompt.parser import Parser
from thinkchat.prompt.trials import ANSWER, THOUGHT, Trials
from thinkchat.prompt.words import squashed

# Of another length than the thought that the dialect was read from, and changed by any escaping.
_THOUGHT = f'{THOUGHT}: "a" < b\nso on'


def flaw(dialect: Dialect, trials: Trials) -> str | None:
    """What the template does that the dialect does not account for. It goes on from "it"."""
    if dialect.unproven:
        return dialect.unproven
    if not dialect.reasons:
        fields = (field for field in REASONING_FIELDS if field not in STRUCTURED_FIELDS)
        shows = any(THOUGHT in trials.reply(field) for field in fields)
        return "writes past reasoning, but not in a block before the answer" if shows else None
    separator = trials.separator(dialect.field)
    spelled = dialect.spell(Prefill(_THOUGHT, True, ANSWER)) + separator
    if _parsed(dialect, spelled) != (_THOUGHT, ANSWER):
        return "has markers that cannot be told apart from each other"
    if not dialect.field:
        return None
    turn, answer = trials.reply(dialect.field, _THOUGHT), ANSWER
    if THOUGHT not in turn:
        turn, answer = trials.call(dialect.field, _THOUGHT), ""
    lead, found, rest = turn.partition(THOUGHT)
    header = dialect.header(trials.on)
    # What the prompt writes itself, a template may leave out of a finished reply.
    openings = dialect.opening, dialect.opening.removeprefix(dialect.opened)
    if squashed(lead) not in (squashed(header + opening) for opening in openings):
        return "starts a finished reply differently from a new one"
    thought, said = _parsed(dialect, dialect.opening + found + rest)
    # What follows the answer is no evidence: many templates end the last turn differently.
    if thought != _THOUGHT or not said.startswith(answer) or THOUGHT in said:
        return "writes a reply that does not parse back to the same reasoning and answer"
    return None


def _parsed(dialect: Dialect, turn: str) -> tuple[str, str]:
    parser = Parser(dialect, Prefill(), dialect.stop)
    pieces = parser.feed(turn.removeprefix(dialect.opened)) + parser.finish()
    thought, answer = (
        "".join(text for kind, text in pieces if kind == wanted).strip()
        for wanted in ("reasoning", "answer")
    )
    return thought, answer
