"""Finding a template's dialect: read its spelling, switch thinking on, and prove the result.

It comes from rendering sample messages, never from a name. If the template rules reasoning out, the
variables that its conditions test are tried, and the first that opens the block is its switch.
"""

import re
import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache
from typing import Any

from thinkchat.core.openai import assistant_message
from thinkchat.core.prefill import Prefill
from thinkchat.prompt.dialect import (
    ANSWER,
    ASK,
    BRACKETED,
    COMPOUND,
    KEEP_SWITCHES,
    NAME_THE_MARKERS,
    REASONING_FIELDS,
    STRUCTURED_FIELDS,
    THINKING_ON,
    THOUGHT,
    WORD,
    Dialect,
    between,
    is_marker,
    last_word,
    squashed,
)
from thinkchat.prompt.parser import Parser
from thinkchat.prompt.template import Template, TemplateRejects
from thinkchat.support.errors import ThinkchatError

NEXT = "Qznext"
_FIRST = re.compile(rf"\s*(?:{COMPOUND}|{WORD.pattern})")
_CALL = {"id": "call00001", "type": "function", "function": {"name": "f", "arguments": {"x": 1}}}
_LITERAL = re.compile(r"""(?=(["'])((?:\\n)*[^\s"'\\]{3,60}(?:\\n)*)\1)""")
# A template that keeps old reasoning by default shows its marker only when told to strip it.
_STRIPPING = {name: not keeps for name, keeps in KEEP_SWITCHES.items()}

# Dialects that stand only in a prompt's prose, keyed on that prose. {0}… are the groups.
_PROSE = {
    rf"({BRACKETED})({BRACKETED}) and write your response between "
    rf"({BRACKETED})({BRACKETED})": {
        "opening": "{0}",
        "close": "{1}",
        "closing": "{1}{2}",
        "ending": "{3}",
    },
    rf"final solution in the following format: ({BRACKETED}) \.\.\. ({BRACKETED})": {
        "close": "{0}",
        "closing": "\n{0}\n",
        "ending": "\n{1}\n",
    },
}
PROBE_LIMIT_S = 10
_MOST_SWITCHES = 100
_OF_THINKING = re.compile("think|thought|reason|effort", re.IGNORECASE)


def user(text: str) -> dict[str, Any]:
    return {"role": "user", "content": text}


def first_word(text: str) -> str:
    """With the whitespace before it."""
    return word[0] if (word := _FIRST.match(text)) else ""


class Trials:
    """Renders sample conversations, from after the first user message, where turns differ.

    `prompt` is a whole first prompt, and `on` its end.
    """

    def __init__(self, template: Template, variables: Mapping[str, Any], deadline: float) -> None:
        self.template, self.variables, self._deadline = template, dict(variables), deadline
        self._check_time()
        self.prompt = template.render([user(ASK)], variables=variables)
        self.on = self.prompt.rpartition(ASK)[2]

    def _check_time(self) -> None:
        if time.monotonic() > self._deadline:
            raise ThinkchatError(f"{self.template.name} is too slow to render.")

    def render(self, *messages: dict[str, Any], variables: Mapping[str, Any] | None = None) -> str:
        """The first question and these messages. Empty if the template rejects them."""
        self._check_time()
        generate = not messages or messages[-1]["role"] == "user"
        variables = self.variables if variables is None else variables
        chat = [user(ASK), *messages]
        with suppress(TemplateRejects):
            text = self.template.render(chat, generate=generate, variables=variables)
            return text.partition(ASK)[2]
        return ""

    def reply(self, field: str, thought: str = THOUGHT) -> str:
        return self.render(assistant_message(ANSWER, thought, field))

    def call(self, field: str, thought: str = THOUGHT) -> str:
        return self.render(assistant_message("", thought, field) | {"tool_calls": [_CALL]})

    def past_reply(self, field: str | None) -> str:
        """One with no reasoning, and the next question."""
        return self.render(assistant_message(ANSWER, "", field), user(NEXT))

    def separator(self, field: str | None) -> str:
        """What stands between an answer and the next question."""
        return self.past_reply(field).partition(ANSWER)[2].partition(NEXT)[0]


class Spelling:
    """Reads a dialect off the trials. `flaw` then says whether it holds."""

    def __init__(self, trials: Trials) -> None:
        self._trials, self._template, self._on = trials, trials.template, trials.on
        self._off = trials.render(variables=dict.fromkeys(THINKING_ON, False))

    def read(self) -> Dialect:
        """As the template shows it. With the user's markers, it supplies all else that it shows."""
        opening, closing = self._template.markers or ("", "")
        shown = self._from_field() or self._from_tool_turn() or self._inline(opening)
        shown = shown or self._from_prose() or Dialect()
        agrees = closing.strip() in (shown.close, shown.closing.strip())
        if not self._template.markers or (agrees and shown.open == opening.strip()):
            return self.complete(shown)
        dialect = between(opening, closing)
        before, marker, after = self._on.rpartition(dialect.open)
        if marker and after.strip() in ("", dialect.close):
            self._on = before + marker + after.partition(dialect.close)[0]
            opened = self._on[len(before) :]
            dialect = replace(dialect, opening=opened, opened=opened)
        elif shown.opened:
            unproven = f"opens the reasoning with {shown.open}, but --markers names {dialect.open}"
            dialect = replace(dialect, unproven=unproven)
        return self.complete(dialect)

    def _from_field(self) -> Dialect | None:
        for field in REASONING_FIELDS:
            lead, _, rest = self._trials.reply(field).partition(THOUGHT)
            closing, answered, _ = rest.partition(ANSWER)
            # Quotes mean that a plain template has printed the structure as data.
            as_data = field in STRUCTURED_FIELDS and re.search("['\"]", closing)
            if answered and closing.strip() and not as_data:
                return self._around(lead, closing, field)
        return None

    def _from_tool_turn(self) -> Dialect | None:
        """Some templates show reasoning only before a tool call."""
        field = REASONING_FIELDS[0]
        lead, _, rest = self._trials.call(field).partition(THOUGHT)
        if not rest.strip() or THOUGHT in self._trials.reply(field):
            return None
        return self._around(lead, first_word(rest) + self._direct(self._on, field), field)

    def _around(self, lead: str, closing: str, field: str) -> Dialect:
        """The dialect of a finished turn, whose reasoning stands between these two texts."""
        last, close = last_word(lead, closing), first_word(closing).strip()
        if not is_marker(close):  # Of ordinary words, as in a heading, it is their whole line.
            close = closing.strip().partition("\n")[0].strip()
        if self._on.startswith(lead) and self._on[len(lead) :].lstrip().startswith(close):
            self._on = lead  # The prompt has closed the block too.
        on = self._on
        after_last = on.rpartition(last.strip())[2] if last.strip() in on else None
        if lead.startswith(on) and lead[len(on) :].strip():
            opening, opened = lead[len(on) :], ""
        elif after_last is None:
            opening, opened = last, ""
        elif after_last.strip():
            opening = opened = after_last.lstrip()
        else:
            opened = last_word(on, closing)
            if not is_marker(opened.strip()):  # A sentence, which has a line to itself.
                opened = on[on.rstrip().rfind("\n") + 1 :]
            opening = last if last.startswith(opened) else opened
        if close != opening.strip() != "":  # One template writes a second, empty block here.
            closing = closing.partition(opening.strip())[0]
        return Dialect(opening, closing, close, opened, field=field)

    def _inline(self, known_opening: str = "") -> Dialect | None:
        """Markers that the template knows, though it has no field for reasoning."""
        on, off = self._on, self._off
        past = self._trials.past_reply(None).partition(ANSWER)[0]
        tail = last_word(on)
        added_when_off = off[len(on) :] if off.startswith(on) else ""
        words = [word for word in WORD.findall(added_when_off) if is_marker(word)]
        close = self._stripped_marker() or (words[-1] if words else "")
        header = on.removesuffix(tail)
        if (block := last_word(header)).strip() == tail.strip().replace("/", "", 1) != tail.strip():
            self._on, close = header, tail.strip()  # The prompt writes an empty block.
            gap = block[len(block.rstrip()) :]
            opening, after = block.rstrip() + gap[: len(gap) // 2], tail.removeprefix(close)
            return Dialect(opening, gap[len(gap) // 2 :] + close + after, close, opening)
        mirrored = close.replace("/", "", 1) == tail.strip()
        foreign = bool(past) and header.strip() in past and tail.strip() not in past
        # Markers that do not mirror each other still show as an empty block in old turns.
        paired = bool(close) and "/" not in close and header + tail + close in past
        if is_marker(tail.strip()) and (mirrored or foreign or paired) and len(words) < 2:
            if not close and re.fullmatch(r"<\w[\w:|]*>|\[\w+\]", tail.strip()):
                close = tail[0] + "/" + tail.strip()[1:]
            if not close:
                unproven = f"starts a reply with {tail.strip()}, and does not show what ends that"
                return Dialect(unproven=unproven)
            closing = f"\n{close}\n\n" if tail.endswith("\n") else close
            return Dialect(tail, closing, close, tail)
        if len(words) == 2:
            before, _, rest = added_when_off.partition(words[0])
            inside, _, after = rest.partition(words[1])
            half = len(inside) // 2
            opening = before + words[0] + inside[:half]
            return Dialect(opening, inside[half:] + words[1] + after, words[1])
        return Dialect(known_opening or self._opener_for(close), close, close) if close else None

    def _literals(self) -> list[str]:
        source = self._template.source
        quoted = (match[2].replace("\\n", " ") for match in _LITERAL.finditer(source))
        found = WORD.findall(" ".join(quoted))
        return [word for word in dict.fromkeys(found) if is_marker(word)][:100]

    def _stripped_marker(self) -> str:
        """The marker before which the template cuts old replies."""
        later = user(NEXT), assistant_message("Yes.", "", None), user(NEXT)
        for word in self._literals():
            reply = assistant_message(THOUGHT + word + ANSWER, "", None)
            text = self._trials.render(reply, *later, variables=self._trials.variables | _STRIPPING)
            if ANSWER in text and THOUGHT not in text:
                return word
        return ""

    def _opener_for(self, close: str) -> str:
        if "/" in close:
            return close.replace("/", "", 1)
        for ends, starts in (("end", "begin"), ("end", "start"), ("END", "START")):
            if ends in close and close.replace(ends, starts) in self._template.source:
                return close.replace(ends, starts)
        raise ThinkchatError(
            f"{self._template.name} ends reasoning with {close} but does not show what opens it. "
            f"To use this model, {NAME_THE_MARKERS}."
        )

    def _from_prose(self) -> Dialect | None:
        for pattern, parts in _PROSE.items():
            if match := re.search(pattern, self._trials.prompt):
                spelled = {key: part.format(*match.groups()) for key, part in parts.items()}
                return replace(Dialect(), **spelled)  # type: ignore[arg-type]
        return None

    def _direct(self, header: str, field: str | None) -> str:
        lead, answered, _ = self._trials.past_reply(field).partition(ANSWER)
        return lead[len(header) :] if answered and lead.startswith(header) else ""

    def complete(self, dialect: Dialect) -> Dialect:
        header = self._on.removesuffix(dialect.opened)
        direct = self._direct(header, dialect.field)
        if dialect.reasons and dialect.close in direct:
            direct = ""
        dialect = replace(dialect, direct=direct or dialect.direct)

        # With thinking off, a template shows the empty block that its model knows best.
        off_tail = self._off[len(header) :] if self._off.startswith(header) else ""
        same = squashed(off_tail) == squashed(dialect.opening + dialect.closing)
        if same and dialect.reasons and dialect.field:
            dialect = replace(dialect, empty=off_tail)

        separator = self._trials.separator(dialect.field)
        first = first_word(separator)
        opener = set(re.findall("[A-Za-z]{4,}", dialect.answer_opener))
        if opener & set(re.findall("[A-Za-z]{4,}", first)) and separator[len(first) :].strip():
            dialect, separator = replace(dialect, ending=first), separator[len(first) :]
        stop = first_word(separator).strip()
        if not is_marker(stop) and (unbracketed := re.match(r"\S+(?=\n)", separator)):
            stop = unbracketed[0]
        return replace(dialect, stop=stop if is_marker(stop) else separator.rstrip(" "))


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
    thought = "".join(text for kind, text in pieces if kind == "reasoning")
    return thought.strip(), "".join(text for kind, text in pieces if kind == "answer").strip()


@lru_cache(maxsize=16)
def derive_dialect(template: Template) -> Dialect:
    """One that fails its proof comes back without markers, and says why in `unproven`."""
    deadline = time.monotonic() + PROBE_LIMIT_S
    trials = Trials(template, THINKING_ON, deadline)
    if ASK not in trials.prompt:
        raise ThinkchatError(
            f"{template.name} is not a chat template: it leaves the user's message out."
        )
    dialect = _proven(trials)
    if not _thinks(dialect, trials):
        dialect = _switched_on(dialect, trials, deadline) or dialect
    unasked = trials.render(variables=THINKING_ON | template.variables)
    return replace(dialect, off=dialect.ruled_out(unasked) is not None)


def _thinks(dialect: Dialect, trials: Trials) -> bool:
    return dialect.reasons and dialect.ruled_out(trials.on) is None


def _proven(trials: Trials) -> Dialect:
    template, dialect = trials.template, Spelling(trials).read()
    if not (reason := flaw(dialect, trials)):
        return dialect
    remedy = "check --markers, or `markers` in the config file"
    return replace(
        Spelling(trials).complete(Dialect()),
        direct="",
        unproven=f"{template.name} {reason}, so a prefill could land in the wrong place. To "
        f"prefill on this model, {remedy if template.markers else NAME_THE_MARKERS}.",
    )


def _switched_on(unswitched: Dialect, default: Trials, deadline: float) -> Dialect | None:
    """The dialect under the first variable that makes the template leave room for reasoning."""
    template = default.template
    switches = sorted(template.switches(), key=lambda switch: not _OF_THINKING.search(switch[0]))
    for name, value in switches[:_MOST_SWITCHES]:
        try:
            trials = Trials(template, THINKING_ON | {name: value}, deadline)
        except TemplateRejects:
            continue
        named = _OF_THINKING.search(f"{name} {value}") and trials.prompt != default.prompt
        changes = named or trials.on != default.on
        if name in THINKING_ON or ASK not in trials.prompt or not changes:
            continue
        dialect = _proven(trials)
        # A tag that some other mode puts at the end of the prompt, such as <json>, is no block.
        sure = dialect.field or named or template.markers or _OF_THINKING.search(dialect.open)
        same = dialect.open == unswitched.open or not unswitched.reasons
        if same and _thinks(dialect, trials) and (sure or dialect.ruled_out(default.on)):
            return replace(dialect, switch=(name, value))
    return None
