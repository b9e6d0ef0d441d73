"""A request's token counts: the server's where it gives them, else marked estimates."""

from thinkchat.backends.remote.chunks import Chunk
from thinkchat.backends.remote.data import text_at
from thinkchat.reply import Usage
from thinkchat.text import estimate_tokens

_LONGEST_TOKEN = 12  # A longer chunk is taken to hold several.


class Tally:
    """`known` is what was counted before the request was sent."""

    def __init__(self, known: Usage) -> None:
        self.tokens_per_s: float | None = None
        self.cached: int | None = None
        self._known = known
        self._prompt = known.prompt
        self._reported: int | None = None
        self._reported_reasoning: int | None = None
        self._unreported = 0  # Estimated, since the last report.
        self._seen = 0  # Estimated, in all.
        # Where the reasoning stands: by the estimate, and by the server if it said so just then.
        self._thought_seen = 0
        self._thought_reported: int | None = None
        self._answered = False

    def add(self, chunk: Chunk) -> None:
        text = chunk.reasoning + chunk.text
        for piece in chunk.calls or ():
            text += text_at(piece, "function.name") + text_at(piece, "function.arguments")
        if text:
            size = 1 if len(text) <= _LONGEST_TOKEN else estimate_tokens(text)
            self._seen += size
            self._unreported += size
        if chunk.generated is not None:
            self._reported, self._unreported = chunk.generated, 0
        self._reported_reasoning = chunk.reasoning_count or self._reported_reasoning
        self._prompt = chunk.prompt or self._prompt
        self.cached = self.cached if chunk.cached is None else chunk.cached
        self.tokens_per_s = chunk.tokens_per_s or self.tokens_per_s

    @property
    def has_thought(self) -> bool:
        return self._thought_seen > 0

    def thought(self) -> None:
        """Everything so far was reasoning."""
        self._thought_seen, self._answered = self._seen, False
        self._thought_reported = None if self._unreported else self._reported

    def answered(self) -> None:
        self._answered = True

    def usage(self) -> Usage:
        generated = (self._reported or 0) + self._unreported
        estimated = ("generated",) if self._unreported else ()
        if self._reported_reasoning:
            reasoning, exact = self._reported_reasoning, True
        elif not self._thought_seen:
            reasoning, exact = 0, True
        elif not self._answered:
            reasoning, exact = generated, not self._unreported
        elif self._thought_reported is not None:
            reasoning, exact = self._thought_reported, True
        else:
            reasoning, exact = round(generated * self._thought_seen / self._seen), False
        return Usage(
            prompt=self._prompt,
            cached=self.cached,
            prefill=self._known.prefill,
            generated=generated,
            reasoning=min(reasoning, generated),
            warmed=self._known.warmed,
            estimated=self._known.estimated + estimated + (() if exact else ("reasoning",)),
        )
