"""Telling reasoning from answer in generated text, the same however the stream is cut.

Where the text departs from the template, a well-known opening marker still opens reasoning, blocks
that follow one another are one reasoning, and a marker that is quoted or mentioned stays text.
"""

import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Literal

from thinkchat.core.prefill import Prefill
from thinkchat.prompt import quoting
from thinkchat.prompt.dialect import BRACKETED, KNOWN, Dialect, is_marker
from thinkchat.support.text import GrowingText, held_back

# Two carry no text. "closed": the reasoning is over, or there will be none. "rethought": the
# answer so far was reasoning. With "start" and "lead" the parser hands back all that it has not
# read, because a tool call may begin there: at the start of an answer, or at one of the `leads`.
Piece = tuple[Literal["reasoning", "closed", "answer", "rethought", "start", "lead"], str]
_Side = Literal["reasoning", "answer"]
_LONGEST_GAP, _LONGEST_HEADER = 64, 300


def _opener(direct: str) -> str:
    """A plain word needs the whitespace after it, or it would match the start of a longer one."""
    return direct.lstrip() if direct.strip().isalnum() else direct.strip()


def _closers(dialects: Iterable[Dialect]) -> dict[str, Dialect]:
    """Each closing marker, with and without the whitespace that the dialect puts before it."""
    return {
        gap + dialect.close: dialect
        for dialect in reversed(list(dialects))
        for gap in ("", dialect.closing.partition(dialect.close)[0])
    }


def _stripped(dialect: Dialect) -> Dialect:
    """What is left of a dialect of messages on a server that drops control tokens."""
    opening, closing, direct = (
        re.sub(BRACKETED, "", text) for text in (dialect.opening, dialect.closing, dialect.direct)
    )
    whole = dialect.header_end and opening.isalpha() and closing.isalpha() and closing != direct
    return Dialect(opening, closing, closing, direct=direct) if whole else Dialect()


class Parser:
    """Splits what the model writes after the prefill into pieces.

    `stop` is text that ends the turn, for engines that cannot stop on a token. `rethought` turns
    true when the model thinks again after a closed block was prefilled. `unseen_prompt`: the
    server's prompt may have opened a block, which then shows only by its closing marker.
    `leads` is None for a reply that can have no tool calls.
    """

    def __init__(
        self,
        dialect: Dialect,
        prefill: Prefill,
        stop: str = "",
        unseen_prompt: bool = False,
        leads: Sequence[str] | None = None,
    ) -> None:
        self.rethought = False
        self.stopped = False
        self.unread = 0  # Once stopped: the length of the text from the marker that did it.
        self.thinking = bool(dialect.reasons or prefill.reasoning) and not prefill.closed
        self._dialect, self._prefill, self._stop = dialect, prefill, stop
        self._leads = leads
        self._fed = self._leads_from = 0  # Offsets, which leave out what was handed back.
        self._text = self._aside = ""
        self._said = {
            "reasoning": GrowingText(prefill.reasoning),
            "answer": GrowingText(prefill.answer),
        }
        self._pieces: list[Piece] = []
        self._final = False
        self._closed = prefill.closed
        self._closers = _closers([dialect] if dialect.reasons else KNOWN)
        self._strays: dict[str, Dialect] = {}  # Markers that would show the answer to be reasoning.
        self._state: Callable[[], bool] = self._start
        if prefill.answer:
            self._state = self._answer
        elif self.thinking and prefill.reasoning:
            self._state = self._reasoning
        elif self.thinking and (dialect.opened or not dialect.open):
            self._state = self._opening
        elif unseen_prompt or not prefill.closed:
            possible = dialect, *(KNOWN if unseen_prompt or dialect.unproven else ())
            self._strays = _closers(known for known in possible if known.close_is_unique)

    def feed(self, chunk: str) -> list[Piece]:
        if not self.stopped:
            self._text += chunk
            self._fed += len(chunk)
        while self._text and self._state():
            pass
        pieces, self._pieces = self._pieces, []
        return pieces

    def finish(self) -> list[Piece]:
        self._final = True
        pieces = self.feed("")
        aside, self._aside = self._aside, ""
        return [*pieces, ("answer", aside)] if aside else pieces

    @property
    def may_rethink(self) -> bool:
        """Whether a closing marker could still show the answer to be reasoning."""
        return bool(self._strays)

    def overlook(self, length: int) -> None:
        """No call starts in the next so many characters, unless the thought ends in them."""
        self._leads_from = self._fed + length

    def _hand_back(self, kind: Literal["start", "lead"]) -> None:
        self._pieces.append((kind, self._text))
        self._fed, self._text, self._final = self._fed - len(self._text), "", False

    # Each state consumes what it can, and returns true if the next should look at the rest.

    def _leading(self, *markers: str) -> str | None:
        """Consume and return the marker that the text starts with: "" if none, None if unsure."""
        body = self._text.lstrip()
        if len(self._text) - len(body) > _LONGEST_GAP:
            return ""
        for marker in filter(None, markers):
            if body.startswith(marker):
                self._text = body[len(marker) :]
                return marker
            if marker.startswith(body) and not self._final:
                return None
        return ""

    def _mentions(self, opening: str) -> bool | None:
        """Whether the text starts with a sentence about the marker. None: too early to say."""
        body = self._text.lstrip()
        if not (opening and body.startswith(opening)):
            return False
        following = body[len(opening) :]
        return None if following in ("", " ") and not self._final else quoting.is_subject(following)

    def _start(self) -> bool:
        """A model may open a block that its template never mentions."""
        own = self._dialect
        if (mentioned := self._closed and self._mentions(own.open)) is None:
            return False
        if mentioned:
            self._close()
            return True
        bare = Dialect() if self._prefill.closed else _stripped(own)
        opens = {known.open: known for known in (*KNOWN, bare, own)}
        opens |= {known.direct: known for known in KNOWN if known.header_end and not own.header_end}
        answers = own.close, _opener(own.direct), bare.direct
        marker = self._leading(own.open, *answers, *opens)
        if marker is None:
            return False
        if marker:
            self._strays = {}
            self._adopt(own if marker in answers else opens[marker])
        if marker and marker == self._dialect.open:
            self.rethought = self._closed
            self._reopen("\n" if self.rethought else "")
        else:
            self._close()
            if marker and marker != own.close and own.header_end:
                self._state = self._blank_lines
        return True

    def _adopt(self, dialect: Dialect) -> None:
        if dialect is not self._dialect:
            self._dialect = replace(dialect, stop=dialect.stop or self._dialect.stop)
        if dialect.reasons:
            self._closers = _closers([self._dialect])

    def _reopen(self, gap: str) -> None:
        self._closed, self.thinking, self._state = False, True, self._after_open
        self._emit("reasoning", gap)

    def _opening(self) -> bool:
        """The prompt opened the block, but a model may repeat the marker, or open its answer."""
        dialect = self._dialect
        opener = dialect.answer_opener if is_marker(dialect.answer_opener) else ""
        marker = self._leading(dialect.open, opener)
        if marker and marker != dialect.open:
            self._close()
        elif marker is not None:
            self._state = self._after_open if marker else self._reasoning
        return marker is not None

    def _after_open(self) -> bool:
        opening = self._dialect.opening
        if opening != opening.rstrip():
            self._text = self._text.removeprefix(opening[len(opening.rstrip())])
        self._state = self._reasoning
        return True

    def _reasoning(self) -> bool:
        marker = self._emit_until("reasoning", [*self._closers, self._stop])
        if marker in self._closers:
            self._adopt(self._closers[marker])
            self._close()
        elif marker:
            self._end(marker)
        return bool(marker)

    def _close(self) -> None:
        if not self._closed:
            self._pieces.append(("closed", ""))
        self._closed, self.thinking, self._state = True, False, self._gap
        self._leads_from = 0

    def _end(self, marker: str) -> None:
        self.stopped, self.unread, self._text = True, len(marker) + len(self._text), ""

    def _gap(self) -> bool:
        dialect = self._dialect
        opener = dialect.answer_opener if dialect.reasons else _opener(dialect.direct)
        if (mentioned := self._mentions(dialect.open)) is None:
            return False
        again = "" if mentioned else dialect.restart + dialect.open
        marker = self._leading(opener, again, "" if dialect.header_end else dialect.restart)
        if marker is None:
            return False
        if marker and marker == again:
            self._reopen("\n\n")
        elif marker or not dialect.header_end:
            self._state = self._blank_lines
        else:
            self._state = self._header
        return True

    def _header(self) -> bool:
        """Of a message that is spelled like neither the template's reasoning nor its answer."""
        dialect, text = self._dialect, self._text.lstrip()
        header, ended, _ = text[:_LONGEST_HEADER].partition(dialect.header_end)
        starts = dialect.restart, *re.findall(BRACKETED, dialect.direct)[:1]
        possible = any(start.startswith(text[: len(start)]) for start in starts)
        if possible and not (ended or self._final or len(text) >= _LONGEST_HEADER):
            return False
        self._state = self._blank_lines
        channel, line_end, _ = header.partition("\n")
        if line_end and (not ended or header[len(channel) :].strip()) and "=" not in channel:
            # A known channel that lacks the marker after it ends with its line.
            known = dialect.direct, dialect.open
            if any(
                channel.rstrip().endswith(end.removesuffix(dialect.header_end)) for end in known
            ):
                header, ended = channel, line_end
        if possible and "=" in header:  # It has an addressee: a call, which keeps its preamble.
            self._emit("answer", self._aside)
        elif possible and ended:
            self._text = text[len(header + ended) :]
            if dialect.direct.removesuffix(dialect.header_end) in header:
                pass
            elif dialect.open.removesuffix(dialect.header_end) in header:
                self._reopen("\n\n")
            else:
                self._aside, self._state = "", self._remark
        return True

    def _remark(self) -> bool:
        """A message on a third channel is the answer only if no other follows it."""
        close = self._dialect.close
        said, closed, rest = self._text.partition(close)
        keep = 0 if closed or self._final else held_back(said, [close])
        self._aside += said[: len(said) - keep]
        self._text = rest if closed else said[len(said) - keep :]
        if closed:
            self._state = self._gap
        return bool(closed)

    def _blank_lines(self) -> bool:
        self._text = self._text.lstrip("\n")
        if self._text:
            self._aside, self._state = "", self._answer
            if self._leads is not None:
                self._hand_back("start")
        return bool(self._text)

    def _answer(self) -> bool:
        dialect = self._dialect
        lead = dialect.ending[: len(dialect.ending) - len(dialect.ending.lstrip())]
        ends = [lead + dialect.ending.strip(), dialect.ending.strip(), self._stop]
        if dialect.header_end and dialect.close == dialect.stop:
            ends.append(dialect.close)
        marker = self._emit_until("answer", [*ends, *self._strays])
        if marker in self._strays:
            self._adopt(self._strays[marker])
            self.rethought, self._strays, self._closed = self._prefill.closed, {}, False
            self._said["answer"] = GrowingText()
            self._pieces.append(("rethought", ""))
            self._close()
        elif marker:
            self._end(marker)
        return bool(marker)

    def _emit_until(self, side: _Side, markers: list[str]) -> str:
        """Emit text up to the first marker that is meant as one, and return it if it has come."""
        markers = [marker for marker in markers if marker and marker[0] in self._text]
        while True:
            held = 0 if self._final else held_back(self._text, markers)
            hits = [(self._text.find(word), word) for word in markers if word in self._text]
            start, marker = min(hits, default=(len(self._text) - held, ""))
            if (lead := self._find_lead()) <= start and lead < len(self._text):
                self._pass_on(side, lead)
                if self._text.startswith(tuple(self._leads or ())):
                    self._hand_back("lead")
                return ""
            self._pass_on(side, start)
            if not marker:
                return ""
            is_text = self._is_text(side, marker)
            if is_text is None:
                return ""
            if not is_text:
                self._text = self._text[len(marker) :]
                return marker
            self._pass_on(side, len(marker))

    def _find_lead(self) -> int:
        """Where a lead starts, or may once more text has come. The text's end if nowhere."""
        if not self._leads:
            return len(self._text)
        skipped = min(max(0, self._leads_from - self._fed + len(self._text)), len(self._text))
        text = self._text[skipped:]
        starts = [start for lead in self._leads if (start := text.find(lead)) >= 0]
        held = 0 if self._final else held_back(text, self._leads)
        return skipped + min([*starts, len(text) - held])

    def _is_text(self, side: _Side, marker: str) -> bool | None:
        """Whether the marker at the start of the text is only text. None: too early to say."""
        before = str(self._said[side]) + marker[: len(marker) - len(marker.lstrip())]
        if side == "answer" and marker in self._strays:
            return quoting.introduces(before, self._strays[marker].open)
        wraps = side == "answer" and marker.strip() == self._dialect.ending.strip()
        followers = quoting.followers(before, in_prose=wraps)
        following = self._text[len(marker) :][:1]
        if followers and not (following or self._final):
            return None
        return bool(following) and following in followers

    def _pass_on(self, side: _Side, length: int) -> None:
        self._emit(side, self._text[:length])
        self._text = self._text[length:]

    def _emit(self, side: _Side, text: str) -> None:
        if text:
            self._said[side].add(text)
            self._pieces.append((side, text))
