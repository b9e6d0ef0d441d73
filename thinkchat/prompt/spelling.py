"""Reading the markers of the reasoning off what a template renders."""

import re
from dataclasses import replace

from thinkchat.errors import ThinkchatError
from thinkchat.openai import assistant_message
from thinkchat.prompt.dialect import (
    KEEP_SWITCHES,
    NAME_THE_MARKERS,
    REASONING_FIELDS,
    STRUCTURED_FIELDS,
    THINKING_ON,
    Dialect,
    between,
)
from thinkchat.prompt.trials import ANSWER, NEXT, THOUGHT, Trials, user
from thinkchat.prompt.words import (
    BRACKETED,
    WORD,
    first_marker,
    first_word,
    is_marker,
    last_word,
    squashed,
)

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


class Spelling:
    def __init__(self, trials: Trials) -> None:
        self._trials, self._template, self._on = trials, trials.template, trials.on
        self._off = trials.render(variables=dict.fromkeys(THINKING_ON, False))

    def shown(self) -> Dialect:
        """As the template shows it."""
        found = self._from_field() or self._from_tool_turn() or self._inline()
        return self._complete(found or self._from_prose() or Dialect())

    def named(self, opening: str, closing: str) -> Dialect:
        """With the user's markers. The template supplies whatever else it shows."""
        shown = self._from_field() or self._from_tool_turn() or self._inline(opening)
        shown = shown or self._from_prose() or Dialect()
        if shown.open == opening.strip() and closing.strip() in (
            shown.close,
            shown.closing.strip(),
        ):
            return self._complete(shown)
        dialect = between(opening, closing)
        before, marker, after = self._on.rpartition(dialect.open)
        if marker and after.strip() in ("", dialect.close):
            self._on = before + marker + after.partition(dialect.close)[0]
            opened = self._on[len(before) :]
            dialect = replace(dialect, opening=opened, opened=opened)
        elif shown.opened:
            unproven = f"opens the reasoning with {shown.open}, but --markers names {dialect.open}"
            dialect = replace(dialect, unproven=unproven)
        return self._complete(dialect)

    def plain(self) -> Dialect:
        return self._complete(Dialect())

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
        """`lead` runs up to the reasoning of a finished turn."""
        last, close = last_word(lead, closing), first_marker(closing)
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

    def _complete(self, dialect: Dialect) -> Dialect:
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
