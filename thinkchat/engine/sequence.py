"""One request inside the engine: its prompt's tokens, followed by those sampled so far."""

import time
from collections import deque
from typing import TYPE_CHECKING

from thinkchat.core import logprobs
from thinkchat.engine.cache import Lane, Wanted
from thinkchat.engine.drafts import Drafting
from thinkchat.engine.native import Model
from thinkchat.engine.packets import Done, EndReason, Generated, GenerateRequest, Processed, Started
from thinkchat.engine.sampler import Sampler, Softmax
from thinkchat.engine.tokenizer import Tokenizer, Tokens
from thinkchat.prompt.builder import Prompt
from thinkchat.support.errors import Unsupported
from thinkchat.support.text import utf8_decoder

if TYPE_CHECKING:
    from thinkchat.engine.grammar import CallBinding, Grammar

_FURTHEST_BACK = 6
_MOST_BOUNDARIES = 32
_SLIGHT_PROMPT = 384  # Tokens, of which a template's own system text can take 250.
_LONGEST_CUE = 32  # Tokens. A longer one only makes the next probe read more.


class Healing:
    """Token healing: a prompt's last tokens come off, and the model must spell their text anew.

    `kept` tokens stay, which spell the text up to `offset`.
    """

    def __init__(self, tokenizer: Tokenizer, prompt: Prompt, tokens: Tokens) -> None:
        self._tokenizer = tokenizer
        self.kept, self.offset = len(tokens.ids), len(prompt.text)
        floor = max([prompt.open_start, *prompt.cuts[-1:]])
        first = max(1, tokens.pinned, len(tokens.ids) - _FURTHEST_BACK)
        for index in range(first, len(tokens.ids)):
            start = tokens.ends[index - 1]
            spelled = b"".join(map(tokenizer.piece, tokens.ids[index:]))
            removable = start >= floor and spelled == prompt.text[start:].encode()
            if removable and tokenizer.longer_than(spelled):
                self.kept, self.offset = index, start
                break
        self._removed = deque(tokens.ids[self.kept :])

    @property
    def _owed(self) -> bytes:
        return b"".join(map(self._tokenizer.piece, self._removed))

    def allowed(self) -> list[int] | None:
        """The tokens that may come next, or None for any.

        Of those that spell only a part of the text, the prompt's own is the one allowed: any other
        would cut a word in a way that the model has seldom seen.
        """
        if not self._removed:
            return None
        return [self._removed[0], *self._tokenizer.longer_than(self._owed)]

    def known(self, token: int) -> int:
        """How many of the token's bytes the prompt already holds."""
        return min(len(self._owed), len(self._tokenizer.piece(token)))

    def accept(self, token: int) -> None:
        if self._removed and token == self._removed[0]:
            self._removed.popleft()
        else:
            self._removed.clear()


class Sequence:
    """A request's state. It runs while it has a lane, and waits while it has none."""

    def __init__(self, call: int, request: GenerateRequest, tokenizer: Tokenizer) -> None:
        prompt = request.prompt
        self.call, self.request, self._tokenizer = call, request, tokenizer
        if not all(0 <= token < tokenizer.size for token, _ in request.logit_bias):
            raise Unsupported(f"`logit_bias` takes token ids from 0 to {tokenizer.size - 1}.")
        self.tokens = tokens = tokenizer.tokenize(prompt)
        self._grammar: Grammar | None = None
        self._calls: CallBinding | None = None
        if request.schema is not None or request.calls:
            from thinkchat.engine import grammar

            if request.schema is not None:  # While the reasoning is open, it is only checked.
                checked = grammar.Grammar(tokenizer, request.schema, prompt.start.answer)
                self._grammar = None if request.closing else checked
            if request.calls and not self._grammar:
                self._calls = grammar.CallBinding(tokenizer, request.calls, prompt)
        # A grammar goes on from the prompt's last character, and leaves nothing to heal.
        healed = prompt.replace(open_start=len(prompt.text)) if self._grammar else prompt
        self._healing = Healing(tokenizer, healed, tokens)
        self.warm = request.warm_until is not None
        size = self._healing.kept
        if request.warm_until is not None:
            size = tokens.settled_before(request.warm_until)
        self.ids, self.prompt_size = tokens.ids[:size], size
        offsets = [*prompt.user_spans[:-1], prompt.turn_start, prompt.prefill_start]
        offsets = [*offsets[:1], *offsets[-_MOST_BOUNDARIES:], len(prompt.text)]
        # Where a later prompt is likely to part from this one.
        self.boundaries = {
            min(tokens.settled_before(offset), self._healing.kept - 1) for offset in offsets
        }
        starts = [*prompt.user_spans[::2], prompt.turn_start, prompt.prefill_start]
        self._message_edges = frozenset(
            min(tokens.settled_before(offset), size - 1) for offset in [*starts, len(prompt.text)]
        )
        is_first = request.fleeting and len(prompt.user_spans) <= 2
        self._slight = is_first and tokens.settled_before(prompt.turn_start) <= _SLIGHT_PROMPT
        if request.is_probe:  # Only the next probe follows. A live thought's fork starts past this.
            self.boundaries = {size - _LONGEST_CUE}
        # How many of its tokens a snapshot may hold: never a draft, nor a probe. None is all.
        self.lasting: int | None = 0 if request.is_probe else None
        if self.warm:
            self.lasting = min(size, tokens.settled_before(prompt.history_end))
            self.boundaries.add(self.lasting)
        self.lane: Lane | None = None
        self.cached: int | None = None  # Known once it has had a lane.
        self.paused = self.told_to_wait = self.shared = False
        self.drafting = Drafting()
        self.generated = 0
        self.hold_after, self._closing = request.hold_after, request.closing.encode()
        self._sampler: Sampler | None = None
        self._decoder = utf8_decoder()
        self._first_at = self._last_at = 0.0
        self._last_characters = ""

    @property
    def wanted(self) -> Wanted:
        """A request evaluates its last token again, since the cache keeps no logits."""
        ids, request = self.ids if self.warm else self.ids[:-1], self.request
        own = min(len(ids), len(ids) if self.generated else self.tokens.pinned)
        edges = self._message_edges
        return Wanted(
            ids, request.conversation, edges, request.scope, own, request.on_disk, self._slight
        )

    @property
    def unprocessed(self) -> int:
        return len(self.ids) - (len(self.lane.tokens) if self.lane else 0)

    @property
    def decoding(self) -> bool:
        return self._sampler is not None and self.unprocessed == 1

    def room_for_draft(self, context: int) -> int:
        """How many tokens it could take after the next, before it must pause or end."""
        limits = self.request.sampling.max_tokens, self.hold_after
        left = (limit - self.generated for limit in limits if limit is not None)
        return max(0, min([context - len(self.ids), *left]) - 1)

    @property
    def at_probed_point(self) -> bool:
        return self.request.probed and self._last_characters == "\n\n"

    def begin(self, lane: Lane) -> Started:
        tokens, cached = self.tokens, len(lane.tokens)
        self.cached = cached
        return Started(
            prompt=len(tokens.ids),
            cached=cached,
            cached_end=tokens.ends[cached - 1] if cached else 0,
            warmed=cached - lane.requested,
            prefill=tokens.count_after(self.request.prompt.prefill_start),
            written_from=self._healing.offset,
        )

    def progress(self, processed: int) -> Processed:
        """Of the tokens that were not cached. Those that healing took off count at the end."""
        total, cached = len(self.ids if self.warm else self.tokens.ids), self.cached or 0
        done = total if processed >= self.prompt_size else processed
        return Processed(max(0, done - cached), total - cached)

    def sample(self, model: Model, row: int) -> tuple[Generated, EndReason | None]:
        """The next token, from that row of the last batch, and any reason to end."""
        if not self._sampler:
            prefilled = self.tokens.count_after(self.request.prompt.prefill_start)
            reply_start = len(self.tokens.ids) - prefilled
            sampling, bias = self.request.sampling, self.request.logit_bias
            self._sampler = Sampler(model, sampling, self.ids, reply_start, bias)
        alternatives, piece = self.request.logprobs, self._tokenizer.piece
        softmax = None if alternatives is None else Softmax(model.logits(row), alternatives)
        token = self._draw(self._sampler, row)
        self._sampler.accept(token)
        packet, reason = self._accept(token, model.context)
        if softmax and not packet.retyped:
            top = tuple(logprobs.Candidate(piece(rival), value) for rival, value in softmax.top)
            raw = b"" if packet.ends_turn and not packet.text else piece(token)
            packet = packet.replace(probabilities=logprobs.Token(raw, softmax.logprob(token), top))
        return packet, reason

    def _draw(self, sampler: Sampler, row: int) -> int:
        allowed = (self._grammar or self._healing).allowed()
        token = sampler.sample(row, allowed)
        while self._calls and not self._calls.takes(self._added_by(token), self._ends(token)):
            if allowed is None:
                allowed = self._calls.allowed()
            if isinstance(allowed, list):  # Healing's first token adds nothing, and so stays.
                allowed.remove(token)
            else:
                allowed[token] = False
                if not allowed.any():
                    raise Unsupported("No token of this model can go on with the tool call.")
            token = sampler.sample(row, allowed)
        return token

    def _added_by(self, token: int) -> bytes:
        return self._tokenizer.piece(token)[self._healing.known(token) :]

    def _ends(self, token: int) -> bool:
        """Whether the token ends the turn, or would if it did not close the reasoning."""
        stop = self.request.stop.encode()
        return self._tokenizer.ends_turn(token) or self._tokenizer.piece(token) == (stop or None)

    def _accept(self, token: int, context: int) -> tuple[Generated, EndReason | None]:
        if self._grammar:
            self._grammar.accept(token)
        piece, known = self._tokenizer.piece(token), self._healing.known(token)
        self._healing.accept(token)
        self.ids.append(token)
        if known and known == len(piece):
            return Generated(token, "", retyped=True), None
        self._last_at = time.perf_counter()
        self._first_at = self._first_at or self._last_at
        self.generated += 1
        ends = self._ends(token)
        if ends and piece != (self._closing or None):
            return Generated(token, "", ends_turn=True), "stop"
        self._closing = b"" if ends else self._closing
        text = self._decoder.decode(piece[known:])
        self._last_characters = (self._last_characters + text)[-2:]
        if self.hold_after is not None and self.generated >= self.hold_after and text:
            self.paused, self.hold_after = True, None
        limit = self.request.sampling.max_tokens
        if limit is not None and self.generated >= limit:
            return Generated(token, text, ends), "length"
        return Generated(token, text, ends), "context" if len(self.ids) >= context else None

    def end(self, reason: EndReason) -> Done:
        if self._sampler:
            self._sampler.close()
        seconds = self._last_at - self._first_at
        # Half a character is left out of a reply that may be continued.
        rest = self._decoder.decode(b"", final=reason == "stop")
        speed, drafts = (self.generated - 1) / seconds if seconds else None, self.drafting
        counts = drafts.drafted, drafts.accepted, drafts.saved_s
        return Done(reason, rest, speed, *counts, self.shared)
