"""One request inside the engine: its tokens, and what it has written so far."""

import time
from dataclasses import dataclass

from thinkchat.backends.embedded.lanes import Lane
from thinkchat.backends.embedded.native import Sampler
from thinkchat.backends.embedded.tokenizer import Tokenizer, utf8_decoder
from thinkchat.backends.embedded.wire import Order
from thinkchat.child import Packet
from thinkchat.prompt.splitter import Piece, Splitter

_MOST_BOUNDARIES = 32


@dataclass(eq=False)
class Job:
    id: int
    order: Order
    tokenizer: Tokenizer
    lane: Lane | None = None
    sampler: Sampler | None = None
    cancelled: bool = False  # Set from the thread that listens to the parent.
    cached: int = 0
    pending: int | None = None  # Sampled, but not yet evaluated.

    def __post_init__(self) -> None:
        prompt, dialect = self.order.prompt, self.order.dialect
        self.tokens = tokens = self.tokenizer.tokenize(prompt)
        self.warm = self.order.warm_until is not None
        self.ids = tokens.ids
        if self.order.warm_until is not None:
            self.ids = tokens.ids[: tokens.settled_before(self.order.warm_until)]
        offsets = [*prompt.user_spans[:-1], prompt.turn_start, prompt.prefill_start]
        offsets = [*offsets[:1], *offsets[-_MOST_BOUNDARIES:], len(prompt.text)]
        self.boundaries = sorted({tokens.settled_before(offset) for offset in offsets})

        # As one token, the end of a turn cannot be confused with text that only quotes it.
        stop = self.tokenizer.encode(dialect.stop)
        self._stop_token = stop[0] if len(stop) == 1 else None
        self._stop_text = "" if len(stop) == 1 else dialect.stop
        self._splitter = Splitter(dialect, prompt.start, self._stop_text)
        self._decoder = utf8_decoder()
        self._written: list[int] = []
        self._text: list[str] = []
        self._generated = self._reasoning = 0
        self._has_thought = bool(prompt.start.reasoning)
        self._first_at = self._last_at = 0.0

    @property
    def reusable_ids(self) -> list[int]:
        """A request evaluates its last token again, since the cache keeps no logits."""
        return self.ids if self.warm else self.ids[:-1]

    def accept(self, token: int) -> tuple[Packet, str | None]:
        """The report of a sampled token, and the reason to finish if there is one."""
        splitter = self._splitter
        self._last_at = time.perf_counter()
        self._first_at = self._first_at or self._last_at
        self._generated += 1
        piece = self.tokenizer.piece(token)
        closes = splitter.thinking and piece == self.order.dialect.close.encode()
        if not closes and (token == self._stop_token or self.tokenizer.ends_turn(token)):
            return self._report([]), "stop"
        self.pending = token
        self._written.append(token)
        self._text.append(self._decoder.decode(piece))
        pieces = splitter.feed(self._text[-1])
        self._has_thought |= any(kind == "reasoning" for kind, _ in pieces)
        if splitter.thinking:
            self._reasoning += 1
        elif not self._has_thought:
            self._reasoning = 0
        return self._report(pieces), self._reason_to_finish()

    def _reason_to_finish(self) -> str | None:
        limit, budget = self.order.sampling.max_tokens, self.order.budget
        if self._splitter.stopped:
            return "stop"
        if limit is not None and self._generated >= limit:
            return "length"
        over = budget is not None and self._splitter.thinking and self._reasoning >= budget
        return "budget" if over and not self._decoder.getstate()[0] else None

    def _report(self, pieces: list[Piece]) -> Packet:
        return {"pieces": pieces, "generated": self._generated, "reasoning": self._reasoning}

    def last_report(self, reason: str) -> Packet:
        # Half a character is left out of a reply that may be continued.
        self._text.append(self._decoder.decode(b"", final=reason == "stop"))
        pieces = self._splitter.feed(self._text[-1]) + self._splitter.finish()
        text, seconds = "".join(self._text), self._last_at - self._first_at
        if self._stop_text and self._stop_text in text:
            text = text.rpartition(self._stop_text)[0]
        return self._report(pieces) | {
            "finish": reason,
            "text": text,
            "ids": self._written,
            "rethought": self._splitter.rethought,
            "tokens_per_s": (self._generated - 1) / seconds if seconds else None,
        }
