"""Steering a thought while it is written: by a preset's rules, and by lines that the user types.

Text that may yet be replaced is held back, so going back never touches what was passed on. The
pass then ends, and what the backend has written ahead is dropped.
"""

import asyncio
import math
import random
from collections import deque
from contextlib import aclosing, suppress

from thinkchat.backends import events
from thinkchat.backends.protocol import Backend, CannotPrefill
from thinkchat.core.logprobs import Candidate
from thinkchat.core.prefill import Preset
from thinkchat.core.reply import Firing
from thinkchat.core.request import Request
from thinkchat.core.settings import MOST_ALTERNATIVES
from thinkchat.generate.events import Event, Opened, Probed, Spliced
from thinkchat.generate.filters import BAN, LONGEST_PREAMBLE, Filter
from thinkchat.generate.probes import side_request
from thinkchat.generate.reply_builder import ReplyBuilder
from thinkchat.generate.rules import (
    Hit,
    Scanner,
    avoiding,
    check_rules,
    on_a_new_line,
    spaced,
    written_by,
)
from thinkchat.generate.verdicts import Command, Pause, Restart, Splice, Verdict
from thinkchat.support.errors import ThinkchatError

_COUNTED = 2**31 - 1  # As a limit, it has a server's tokens counted as they come.
_REDRAWS, _MOST_DETOURS = 2, 8  # In one place.
_CORNERED = "The model found no way round an avoided word, so the reasoning was wrapped up."
_Ending = events.Closed | events.AnswerDelta | events.Called | events.Miscalled
_Written = events.TextEvent | events.Sampled


class Steering(Filter):
    """Applies the preset's rules to the reply, and puts the user's `lines` into its thought."""

    def __init__(self, preset: Preset, request: Request, reply: ReplyBuilder, wrap_up: str) -> None:
        self.lines: list[str] = []
        self._preset, self._request, self._reply, self._wrap_up = preset, request, reply, wrap_up
        self._backend: Backend | None = None
        self._scanner = Scanner(preset)
        self._held: deque[events.Event] = deque()
        self._passed = 0  # Characters of the thought.
        self._thinking = False
        self._cut = False  # The rest of this pass is dropped.
        self._overwritten = False  # The last transcript holds text that was dropped.
        self._bias: dict[int, float] = {}
        self._biased: set[str] = set()  # The spellings of those tokens.
        self._avoided: Firing | None = None  # The word that a way round is still wanted for.
        has_form = request.binds_answer or preset.json
        self._answer_start = "" if has_form or request.prefill.closed else preset.answer_after
        self._answer_owed = False
        self._random = random.Random(request.settings.sampling.seed)
        self._restart()

    async def prepare(self, backend: Backend, request: Request) -> None:
        self._backend, self._request = backend, request
        preset, capabilities = self._preset, await backend.open()
        check_rules(preset)
        if self._reply.closed or not preset.steers:
            return
        if capabilities.no_prefill:
            raise CannotPrefill(capabilities.no_prefill)
        spellings = _spellings(preset.avoid)
        tokens = await asyncio.gather(*map(backend.token_to_bias, spellings))
        for spelling, token in zip(spellings, tokens, strict=True):
            if token is not None:
                self._bias[token] = BAN if preset.avoid_by is None else -preset.avoid_by
                self._biased.add(spelling.strip())

    def insert(self, line: str) -> None:
        if not self.lines:
            self._scanner.await_sentence_end()
        self.lines.append(line)

    def take_lines(self, before: str) -> Splice:
        """The user's lines, to follow that text."""
        text, self.lines = "\n".join(self.lines), []
        return Splice(spaced(before, text), author="user")

    def shape(self, request: Request) -> Request:
        self._restart()
        if not self._thinking:
            return request
        capabilities, limit = self._reply.capabilities, request.reasoning_limit
        if self.lines and capabilities and capabilities.waits:
            limit = 0  # A recurrent state could not be cut back from beyond the sentence's end.
        elif limit is None and any(rule.after for rule in self._preset.rules):
            limit = _COUNTED
        own = request.logit_bias
        bias = own | {token: max(BAN, by + own.get(token, 0)) for token, by in self._bias.items()}
        return request.replace(reasoning_limit=limit, logit_bias=bias)

    def _restart(self) -> None:
        thought = self._reply.message.thought
        self._scanner.restart(thought, self._reply.fired)
        if self.lines and self._reply.can_splice:
            self._scanner.await_sentence_end()
        self._held.clear()
        self._passed, self._thinking = len(thought.text), not self._reply.closed
        self._cut, self._avoided = False, None

    def passing(self, event: events.Event) -> list[events.Event]:
        if isinstance(event, events.Finished):
            return self._finished(event)
        if not isinstance(event, _Written):
            return [event]
        if self._cut:
            return []
        if isinstance(event, events.ReasoningDelta):
            self._thinking = True
            self._held.append(event)
            self._scanner.add(event.text, self._reply.thought_tokens)
            return self._settle(final=False)
        if self._thinking and isinstance(event, _Ending):
            return self._end_thought(event)
        if isinstance(event, events.Withheld) or not (self._thinking or self._answer_owed):
            return [event]
        if isinstance(event, events.Forming):  # What precedes it may still be replaced.
            return []
        self._held.append(event)
        return [] if self._thinking else self._await_call(event)

    def _finished(self, event: events.Finished) -> list[events.Event]:
        passed: list[events.Event] = []
        if event.reason == "stop" and not self._cut:
            if self._thinking:
                passed = self._settle(final=True)
            elif self._answer_owed:
                self._start_answer()
        self._overwritten = self._cut
        return [*passed, event.replace(reason="cancelled") if self._cut else event]

    def _settle(self, final: bool) -> list[events.Event]:
        """Fire what is due, and pass on the text that nothing can replace any more."""
        scanner = self._scanner
        while (hit := scanner.next_hit(final)) and self._lets_stand(hit):
            scanner.pass_over(hit)
        if final and not hit:
            end, labels = len(scanner.text), scanner.labels_written
            if self.lines and self._reply.can_splice:
                hit = Hit("user", 0, end, end)
            elif 0 < labels <= len(self._preset.form):
                hit = Hit("form", labels, end, end)
        passed = self._fire(hit) if hit else self._release(scanner.settled, final)
        while scanner.problems:
            passed.append(events.Notice(scanner.problems.pop()))
        return passed

    def _release(self, until: int, everything: bool = False) -> list[events.Event]:
        """Only whole chunks, so that each token's probability comes with its text."""
        passed: list[events.Event] = []
        for count, event in enumerate(list(self._held), 1):
            if isinstance(event, events.ReasoningDelta):
                if self._passed + len(event.text) > until:
                    break
                self._passed += len(event.text)
            elif not everything:
                continue
            passed += [self._held.popleft() for _ in range(count - len(passed))]
        return passed

    def _drop_from(self, offset: int) -> list[events.Event]:
        passed = self._release(offset)
        if rest := self._scanner.text[self._passed : offset]:
            passed.append(events.ReasoningDelta(rest))
        self._held.clear()
        self._passed = max(offset, self._passed)
        return passed

    def _lets_stand(self, hit: Hit) -> bool:
        """A word that is only to be less likely stays as often as that bias would leave it."""
        if hit.kind != "avoid" or self._preset.avoid_by is None:
            return False
        was_biased = self._scanner.text[hit.start : hit.end] in self._biased
        return was_biased or self._random.random() < math.exp(-self._preset.avoid_by)

    def _fire(self, hit: Hit) -> list[events.Event]:
        preset, text = self._preset, self._scanner.text
        before, matched = text[: hit.start], text[hit.start : hit.end]
        if hit.kind == "user":
            self._go_on(self.take_lines(before))
        elif hit.kind == "form":
            self._go_on(self._label(hit.number, before))
        elif hit.kind == "rule":
            rule, fired = preset.rules[hit.number], Firing("rule", hit.number, matched)
            line = written_by(rule, before)
            self._go_on(Splice(line, "rule" if rule.close else None, fired=fired))
        else:  # The next token brings its own space.
            before, self._avoided = before.rstrip(" "), Firing("avoid", 0, matched)
            self._go_on(Pause())
        return self._drop_from(len(before))

    def _go_on(self, command: Command) -> None:
        assert self.say
        self._cut = True
        self.say(command)

    def _label(self, number: int, before: str) -> Splice:
        form, fired = self._preset.form, Firing("form", number)
        if number == len(form):
            return Splice("", "rule", fired=fired)
        return Splice(on_a_new_line(before, form[number]), fired=fired)

    def _end_thought(self, event: events.Event) -> list[events.Event]:
        passed = self._settle(final=True)
        if self._cut:
            return passed
        has_thought = bool(self._scanner.text.strip())
        self._thinking, self._answer_owed = False, bool(self._answer_start) and has_thought
        if self._bias:  # The answer is written without it.
            self._bias, self._biased = {}, set()
            self._go_on(Restart())
        if self._answer_owed and not self._request.may_call:
            self._start_answer()
        if self._cut:  # With no thought so far, one may still follow unannounced.
            return [*passed, events.Closed()] if has_thought else passed
        return (
            [*passed, event] if isinstance(event, events.Closed) else passed + self.passing(event)
        )

    def _await_call(self, event: events.Event) -> list[events.Event]:
        """The start of an answer must not take the place of a tool call."""
        if isinstance(event, events.Called | events.Miscalled | events.Rethought):
            self._answer_owed = False
            return self._release(len(self._scanner.text), everything=True)
        said = (held.text for held in self._held if isinstance(held, events.AnswerDelta))
        if sum(map(len, said)) > LONGEST_PREAMBLE:
            self._start_answer()
        return []

    def _start_answer(self) -> None:
        self._held.clear()
        self._answer_owed = False
        self._go_on(Splice("", answer=self._answer_start))

    def watch(self, event: Event, reply: ReplyBuilder) -> Verdict:
        if isinstance(event, Opened):
            begins = self._preset.form and not (self._scanner.labels_written or reply.closed)
            return self._label(0, reply.message.reasoning) if begins else None
        ended = isinstance(event, Spliced) and event.cause in ("rule", "turn")
        if ended and self._answer_start and self._request.may_call:
            self._answer_owed = True
        elif ended and self._answer_start:
            return Splice("", answer=self._answer_start)
        return None

    async def during_pause(self) -> None:
        """Find a way round an avoided word: the model's next choice, or else another draw."""
        fired, self._avoided = self._avoided, None
        if not fired:
            return
        thought = self._reply.message.reasoning
        tries = self._scanner.stalls(len(thought))
        if tries >= _MOST_DETOURS:
            self._go_on(Splice(self._wrap_up, "loop", _CORNERED))
            return
        choices = await self._next_choices()
        token = next((choice.text for choice in choices if self._leads_away(choice)), "")
        if token or tries < _REDRAWS:
            line = token.lstrip(" ") if thought.endswith(" ") else token
            self._go_on(Splice(line, author="model", fired=fired))
            return
        starts_sentence = thought.rstrip(" ")[-1:] in ".!?\n"
        filler = "So" if starts_sentence and self._leads_away(Candidate(b"So", 0)) else "…"
        self._go_on(Splice(spaced(thought, filler), fired=fired))

    def _leads_away(self, choice: Candidate) -> bool:
        """Whether it is text in which no avoided word starts. A marker is none."""
        text = choice.text
        is_text = choice.whole and bool(text.strip()) and not {"<", "[", "◁"} & set(text)
        return is_text and avoiding(self._preset.avoid).find(text, 0, False)[0] == len(text)

    async def _next_choices(self) -> tuple[Candidate, ...]:
        """The likeliest next tokens, or none where the backend does not tell."""
        backend, thought = self._backend, self._reply.message
        assert backend and self.say
        capabilities, top = await backend.open(), tuple[Candidate, ...]()
        if capabilities.no_probes:
            return top
        start = thought.reasoning or "\n"  # Or the next token might be the opening marker.
        request = side_request(self._request, thought, start, 1, MOST_ALTERNATIVES)
        with suppress(ThinkchatError):  # Another draw may still do.
            async with aclosing(backend.generate(request, asyncio.Event())) as stream:
                async for event in stream:
                    if isinstance(event, events.Sampled) and event.tokens:
                        top = top or event.tokens[0].top
            self.say(Probed(None, 1))
        return top

    def leftover(self) -> list[events.Event]:
        hit = self._scanner.next_hit(final=True) if self._held and self._thinking else None
        if not hit or hit.kind == "user":
            return self._release(len(self._scanner.text), everything=True)
        self._overwritten = True
        return self._drop_from(hit.start)

    def abandon(self) -> None:
        if self._overwritten:
            self._reply.note(transcript=None)


def _spellings(words: tuple[str, ...]) -> list[str]:
    """How each may stand as one token. In lower case with no space, it is mostly part of a word."""
    cases = (case for word in map(str.strip, words) for case in _cases(word) if " " not in case)
    forms = (form for case in cases for form in (f" {case}", case) if not form[0].islower())
    return list(dict.fromkeys(forms))


def _cases(word: str) -> tuple[str, ...]:
    return word, word.lower(), word.capitalize()
