"""Token healing: a prefill that ends inside a token goes on as the model would have written it.

Its last tokens are taken off the prompt, and the model may then only choose tokens that spell the
same text.
"""

from collections import deque

from thinkchat.engine.tokenizer import Tokenizer, Tokens
from thinkchat.prompt.builder import Prompt

_FURTHEST_BACK = 6


class Healing:
    """`kept` tokens of the prompt stay, which spell its text up to `offset`."""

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
