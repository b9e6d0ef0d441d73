"""From a prompt's text to its tokens, honouring its cuts and pins."""

import ctypes
import re
from bisect import bisect_left, bisect_right
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from itertools import accumulate, pairwise

from thinkchat.core.messages import Pin
from thinkchat.engine.native import Model, api
from thinkchat.prompt.builder import Prompt
from thinkchat.support.text import utf8_decoder

# llama.cpp takes quadratic time over many markers, and overflows its stack on one very long word.
_LONGEST_TEXT = 16_000
# Up to the last place that no token spans, the surest kind first: before a word, after a line.
_UP_TO_A_BREAK = [
    re.compile(rf"(?s).+{place}") for place in (r"[a-z](?= [a-z])", r"\S\n(?=\w)", r"(?=[<\[])")
]


@dataclass
class Tokens:
    ids: list[int] = field(default_factory=list)
    ends: list[int] = field(default_factory=list)  # Where in the text each token ends.
    pinned: int = 0  # How many tokens there are up to the end of the last pin.

    def settled_before(self, offset: int) -> int:
        """How many tokens stay the same whatever follows `offset`: the last one could merge."""
        return bisect_left(self.ends, offset)

    def count_after(self, offset: int) -> int:
        return len(self.ids) - bisect_right(self.ends, offset)


class Tokenizer:
    def __init__(self, model: Model) -> None:
        self.vocab = model.vocab
        self.size, self._context = model.vocabulary_size, model.context
        self.piece = lru_cache(maxsize=None)(self._piece)
        self._adds_space = b"".join(map(self.piece, self.encode("a"))).startswith(b" ")

    def encode(self, text: str, inside: bool = False) -> list[int]:
        """The ids of a text, with no BOS. `inside`: it goes on from other text."""
        ids: list[int] = []
        start = 0
        while start < len(text):
            end = start + _LONGEST_TEXT
            if end < len(text):
                breaks = (pattern.match(text, start, end) for pattern in _UP_TO_A_BREAK)
                end = next((found.end() for found in breaks if found), end)
            ids += (self._encode_inside if inside or start else self._encode)(text[start:end])
            start = end
        return ids

    def _encode(self, text: str) -> list[int]:
        data = text.encode()
        room = (api.llama_token * (len(data) * 3 + 8))()
        count = api.llama_tokenize(self.vocab, data, len(data), room, len(room), False, True)
        return list(room[:count])

    def ends_turn(self, token: int) -> bool:
        return bool(api.llama_vocab_is_eog(self.vocab, token))

    @cached_property
    def turn_ends(self) -> list[int]:
        return list(filter(self.ends_turn, range(self.size)))

    @cached_property
    def _special(self) -> list[int]:
        """What the tokenizer matches whole. User-defined tokens count: some are think tags."""
        special = api.LLAMA_TOKEN_ATTR_CONTROL | api.LLAMA_TOKEN_ATTR_USER_DEFINED
        kinds = (api.llama_vocab_get_attr(self.vocab, token) for token in range(self.size))
        return [token for token, kind in enumerate(kinds) if kind & special]

    def special_tokens(self) -> list[str]:
        return [self.piece(token).decode(errors="replace") for token in self._special]

    @cached_property
    def _spellings(self) -> tuple[bytes, list[int]]:
        """Every ordinary token's bytes after a NUL, in one searchable text, and where each is."""
        room, special, pieces = ctypes.create_string_buffer(256), set(self._special), []
        for token in range(self.size):
            length = api.llama_token_to_piece(self.vocab, token, room, len(room), 0, True)
            piece = b"" if token in special else room.raw[: max(0, length)]
            pieces.append(b"\0" if b"\0" in piece else b"\0" + piece)
        return b"".join(pieces), [0, *accumulate(map(len, pieces))]

    def longer_than(self, start: bytes) -> list[int]:
        """The ordinary tokens that begin with these bytes and go on beyond them."""
        if b"\0" in start:
            return []
        text, offsets = self._spellings
        found = re.finditer(b"\0" + re.escape(start) + b"[^\0]", text)
        return [bisect_left(offsets, match.start()) for match in found]

    def tokenize(self, prompt: Prompt) -> Tokens:
        tokens, position = Tokens(), 0
        pinnable = prompt.text[: len(prompt.text) - prompt.picked]
        for pin in sorted(prompt.pins, key=lambda pin: pin.offset):
            ends = self._spelled(pin, pinnable) if pin.offset >= position else []
            if ends:
                self._add_text(tokens, prompt, position, pin.offset)
                tokens.ids += pin.ids[: len(ends)]
                tokens.ends += ends
                position, tokens.pinned = ends[-1], len(tokens.ids)
        self._add_text(tokens, prompt, position, len(pinnable))
        if prompt.picked:
            self._add_text(tokens, prompt, len(pinnable), len(prompt.text))
        bos = api.llama_vocab_bos(self.vocab)
        if api.llama_vocab_get_add_bos(self.vocab) and tokens.ids[:1] != [bos]:
            tokens.ids.insert(0, bos)
            tokens.ends.insert(0, 0)
            tokens.pinned += 1
        return tokens

    def _piece(self, token: int) -> bytes:
        size = 64
        while True:
            room = ctypes.create_string_buffer(size)
            length = api.llama_token_to_piece(self.vocab, token, room, size, 0, True)
            if length >= 0:
                return room.raw[:length]
            size = -length

    def _spelled(self, pin: Pin, text: str) -> list[int]:
        """The ends of as many pinned tokens as spell the text."""
        decoder, position, whole = utf8_decoder(), pin.offset, 0
        ends: list[int] = []
        for token in pin.ids:
            if not 0 <= token < self.size:
                break
            chars = decoder.decode(self.piece(token))
            if not text.startswith(chars, position):
                break
            position += len(chars)
            ends.append(position)
            if not decoder.getstate()[0]:
                whole = len(ends)
        else:  # A reply can end inside a character; the text then has a stand-in for it.
            rest = decoder.decode(b"", final=True)
            if rest and text.startswith(rest, position):
                return [*ends[:-1], position + len(rest)]
        return ends[:whole]

    def _add_text(self, tokens: Tokens, prompt: Prompt, start: int, end: int) -> None:
        text, cuts = prompt.text, prompt.cuts
        inner = cuts[bisect_right(cuts, start) : bisect_left(cuts, end)]
        for position, stop in pairwise([start, *inner, end]):
            ids = self.encode(text[position:stop], inside=position > 0)
            decoder = utf8_decoder()
            # What lies beyond the context is only counted: this loop would hold up other threads.
            placed = ids[: max(0, self._context - len(tokens.ids))]
            for token in placed:
                chars = decoder.decode(self.piece(token))
                if not text.startswith(chars, position):  # A space was added, or some dropped.
                    chars = chars.lstrip()
                    position = max(position, text.find(chars, position, position + len(chars) + 8))
                position = min(stop, position + len(chars))
                tokens.ends.append(position)
            tokens.ends += [stop] * (len(ids) - len(placed))
            tokens.ids += ids

    def _encode_inside(self, text: str) -> list[int]:
        """SentencePiece puts a space before any text; in mid-prompt there must be none."""
        if self._adds_space:
            anchor, ids = self._encode("\n"), self._encode("\n" + text)
            if ids[: len(anchor)] == anchor:
                return ids[len(anchor) :]
        return self._encode(text)
