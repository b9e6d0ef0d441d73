"""The probability of each token of a reply, and where in its text the token stands."""

import base64
import math
import zlib
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Annotated, Literal

import msgspec
from msgspec import Meta

from thinkchat.support.records import Record

Side = Literal["reasoning", "answer"]
_SCALE, _FLOOR = 10_000, -9999.0  # Stored to four decimals, as whole numbers.
_MOST_BYTES = 200_000_000  # Unpacked. An import can hold anything.
_Index = Annotated[int, Meta(ge=0)]


class Candidate(Record, frozen=True, array_like=True):
    """A token's bytes, which may be part of a character, and its logprob before sampling."""

    raw: bytes
    logprob: float

    @property
    def probability(self) -> float:
        return math.exp(min(0.0, self.logprob))

    @property
    def text(self) -> str:
        return self.raw.decode(errors="backslashreplace")

    @property
    def whole(self) -> bool:
        return "\ufffd" not in self.raw.decode(errors="replace")


class Token(Candidate, frozen=True):
    """The candidate that was sampled, and the likeliest ones. What ends a turn has no bytes."""

    top: tuple[Candidate, ...] = ()


class TokenSpan(Record, frozen=True, array_like=True):
    """Whole characters of a reply, which `count` tokens from index `first` on have written."""

    side: Side
    start: _Index
    end: _Index
    first: _Index
    count: Annotated[int, Meta(ge=1)] = 1


@dataclass(eq=False)
class Logprobs:
    """A reply's tokens and their spans. Both only grow; markers and tool calls have no span."""

    tokens: list[Token] = field(default_factory=list)
    spans: list[TokenSpan] = field(default_factory=list)

    def at(self, span: TokenSpan) -> list[Token]:
        return self.tokens[span.first : span.first + span.count]

    def probability(self, span: TokenSpan) -> float:
        return math.prod(token.probability for token in self.at(span))

    def before(self, reasoning: int, answer: int) -> "Logprobs":
        """Only those that lie within so many characters of each side."""
        kept = Logprobs()
        for span in self.spans:
            if span.end <= (reasoning if span.side == "reasoning" else answer):
                kept.spans.append(span.replace(first=len(kept.tokens)))
                kept.tokens += self.at(span)
        return kept

    def packed(self) -> str | None:
        if not self.tokens:
            return None
        rows = [
            [(token.raw, round(max(_FLOOR, token.logprob) * -_SCALE)) for token in (own, *own.top)]
            for own in self.tokens
        ]
        return base64.b64encode(zlib.compress(msgspec.msgpack.encode((rows, self.spans)))).decode()


@lru_cache(maxsize=8)
def unpacked(packed: str | None) -> Logprobs:
    """Stored logprobs, not to be changed. Empty if damaged: the reply is whole without them."""
    shape = tuple[list[Annotated[list[tuple[bytes, _Index]], Meta(min_length=1)]], list[TokenSpan]]
    try:
        data = zlib.decompressobj().decompress(base64.b64decode(packed or ""), _MOST_BYTES)
        rows, spans = msgspec.msgpack.decode(data, type=shape)
    except (ValueError, zlib.error, msgspec.DecodeError):
        return Logprobs()
    lists = ([Candidate(raw, -cost / _SCALE) for raw, cost in row] for row in rows)
    tokens = [Token(chosen.raw, chosen.logprob, tuple(top)) for chosen, *top in lists]
    return Logprobs(tokens, [span for span in spans if span.first + span.count <= len(tokens)])
