"""Speculative decoding: guessing a reply's next tokens, so that one step can check several.

Each token is still sampled from the model's own logits, by the request's own sampler. A draft only
saves the step for a token that it had guessed, and so cannot change the reply's distribution.
A longer step costs more, by a factor that depends on the device. So each step takes the draft that
promises most tokens for its measured cost, or none.
"""

import time
from collections import defaultdict, deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from operator import mul
from statistics import median_low
from typing import Protocol

# With the token before them, they fill the kernels' rows. From 64, a CPU has faster attention.
SIZES = 1, 2, 3, 7, 15, 31, 63
_WORTHWHILE = 1.08  # The least promised gain. Less is within the error of the estimates.
_SHORTEST_MATCH, _LONGEST_MATCH = 2, 32
# That a match of 2, 4, 8, 16 or 32 tokens goes on, until this reply has shown better.
_USUAL_CHANCES = 0.2, 0.4, 0.65, 0.85, 0.95
_MODEL_CHANCE, _MODEL_DEPTH = 0.75, 7
_PLAIN_STEPS, _PLAIN_EVERY, _FORGET_AFTER = 3, 64, 2000  # All in steps.


class Chance:
    """How often a guess is right. Recent guesses count most."""

    def __init__(self, usual: float) -> None:
        self.value = self._usual = usual
        self._weight = 4.0

    def add(self, right: bool) -> None:
        self._weight = min(self._weight + 1, 32)
        self.value += (right - self.value) / self._weight

    def fade(self) -> None:
        """A guesser that is not asked cannot show that it has got better."""
        self.value += (self._usual - self.value) * 0.003


def _as_text(tokens: Iterable[int]) -> str:
    """A character for each token, since Python searches text fastest."""
    return "".join(map(chr, tokens))


class Lookup:
    """Guesses that the reply goes on as its last tokens did before, there or in a sibling.

    Each guess is scored against what the model then writes, whether or not it was drafted.
    """

    def __init__(self, siblings: Iterable[list[int]] = ()) -> None:
        self._siblings = list(map(_as_text, siblings))
        self._text, self._guess, self._matched = "", "", 0
        self._chances = list(map(Chance, _USUAL_CHANCES))

    def _chance(self, offset: int) -> Chance:
        return self._chances[min(self._matched + offset, _LONGEST_MATCH).bit_length() - 2]

    def guess(self, ids: list[int]) -> tuple[list[int], list[float]]:
        """The tokens, each with its chance if those before it are right."""
        written = _as_text(ids[len(self._text) :])
        for offset, (guessed, real) in enumerate(zip(self._guess, written, strict=False)):
            self._chance(offset).add(guessed == real)
            if guessed != real:
                break
        self._text += written
        self._guess, self._matched = "", _SHORTEST_MATCH - 1
        for source in *self._siblings, self._text:
            self._search(source)
        chances = [self._chance(offset).value for offset in range(len(self._guess))]
        return list(map(ord, self._guess)), chances

    def _search(self, source: str) -> None:
        """Takes the last of the longest matches, if that is longer than the one at hand."""
        text, longest = self._text, min(_LONGEST_MATCH, len(self._text))
        while (size := self._matched + 1) <= longest:
            if (start := source.rfind(text[-size:], 0, len(source) - 1)) < 0:
                return
            end = start + size
            while size < min(longest, end) and source[end - size - 1] == text[-size - 1]:
                size += 1
            self._guess, self._matched = source[end : end + SIZES[-1]], size


class Drafter(Protocol):
    """A model that guesses tokens."""

    def catch_up(self, lane: int, ids: list[int], scope: str) -> bool:
        """Reads some of what it has missed. True once it can draft."""

    def draft(self, lane: int, ids: list[int], count: int) -> list[int]: ...


class Costs:
    """What a step with a draft of each size costs, in plain steps."""

    def __init__(self) -> None:
        self._plain: deque[float] = deque(maxlen=5)
        self._ratios = defaultdict[int, deque[float]](lambda: deque(maxlen=5))
        self._steps, self._last = 0, dict[int, int]()

    @property
    def plain_s(self) -> float:
        return median_low(self._plain)

    @property
    def are_current(self) -> bool:
        return len(self._plain) >= _PLAIN_STEPS and self._steps - self._last[0] < _PLAIN_EVERY

    def restart(self) -> None:
        """Another text has another length, and so another pace."""
        self._plain.clear()

    def add(self, size: int, seconds: float) -> None:
        self._steps += 1
        self._last[size] = self._steps
        if size:
            self._ratios[size].append(seconds / self.plain_s)
        else:
            self._plain.append(seconds)

    def by_size(self) -> dict[int, float]:
        """One that is not known is taken to be cheap, so that it is tried when it might pay."""
        costs, slope = {}, 0.1
        for size in SIZES:
            ratios = self._ratios[size]
            if self._steps - self._last.get(size, 0) > _FORGET_AFTER:
                ratios.clear()
            if len(ratios) < 2:  # The first step of a size also builds its graph.
                costs[size] = 1 + slope * size
            else:
                costs[size] = max(1, median_low(ratios))
                slope = 0.6 * (costs[size] - 1) / size
        return costs


@dataclass
class Drafting:
    """One reply's side of it. `saved_s` is what its drafts have gained, or lost."""

    lookup: Lookup = field(default_factory=Lookup)
    drafted: int = 0
    accepted: int = 0
    saved_s: float = 0.0


class Drafts:
    """Chooses each step's draft, of at most `longest` tokens, and learns from its fate."""

    def __init__(self, longest: int, drafter: Drafter | None = None) -> None:
        self._longest, self._drafter = longest, drafter
        self.costs = Costs()
        self._reply: Drafting | None = None
        self._chances = [Chance(_MODEL_CHANCE) for _ in range(_MODEL_DEPTH)]
        self._token_costs: deque[float] = deque(maxlen=5)  # The drafter's, in plain steps.
        self._unasked = 0
        self._by_model, self._drafting_s = False, 0.0

    def propose(
        self, reply: Drafting, lane: int, ids: list[int], room: int, scope: str
    ) -> list[int]:
        """At most `room` tokens to follow `ids`. Call `learn` after their step."""
        if reply is not self._reply:
            self._reply = reply
            self.costs.restart()
        began = time.perf_counter()
        self._by_model = False
        draft = self._choose(reply.lookup, lane, ids, min(room, self._longest), scope)
        self._drafting_s = time.perf_counter() - began
        return draft

    def _choose(
        self, lookup: Lookup, lane: int, ids: list[int], room: int, scope: str
    ) -> list[int]:
        guess, chances = lookup.guess(ids)
        if not (self.costs.are_current and (guess or self._drafter)):
            return []
        gain, size = self._best(chances[:room], 0)
        if not self._drafter:
            return guess[:size]
        chances = [chance.value for chance in self._chances]
        self._unasked += 1
        if self._unasked > _FORGET_AFTER:
            self._token_costs.clear()
        if len(self._token_costs) < 2:  # A short try. The first also reads the prompt.
            model_gain, depth = self._best(chances[: min(room, 2)], 0)
        else:
            model_gain, depth = self._best(chances[:room], median_low(self._token_costs))
        for chance in self._chances[depth:]:
            chance.fade()
        if model_gain <= gain or not self._drafter.catch_up(lane, ids, scope):
            return guess[:size]
        began, self._by_model, self._unasked = time.perf_counter(), True, 0
        draft = self._drafter.draft(lane, ids, depth)
        self._token_costs.append((time.perf_counter() - began) / depth / self.costs.plain_s)
        return draft

    def _best(self, chances: Sequence[float], token_cost: float) -> tuple[float, int]:
        """The greatest gain that is promised, and the size that promises it."""
        expected = list(accumulate(accumulate(chances, mul), initial=1.0))
        gains = (
            (expected[size] / (cost + size * token_cost), size)
            for size, cost in self.costs.by_size().items()
            if size <= len(chances)
        )
        return max([(_WORTHWHILE, 0), *gains])

    def learn(self, reply: Drafting, size: int, accepted: int, seconds: float) -> None:
        """The step took so long, and the first `accepted` tokens of its draft were right."""
        self.costs.add(size, seconds)
        reply.drafted, reply.accepted = reply.drafted + size, reply.accepted + accepted
        saved_s = (1 + accepted) * self.costs.plain_s - seconds if size else 0
        reply.saved_s += saved_s - self._drafting_s
        if self._by_model:
            for depth, chance in enumerate(self._chances[: min(size, accepted + 1)]):
                chance.add(depth < accepted)
