"""Choosing the next token from a row of logits."""

import ctypes
from collections import deque
from collections.abc import Iterable, Sequence

import numpy as np
from numpy.typing import NDArray

from thinkchat.core.settings import Sampling
from thinkchat.engine.native import Model, api

_RANDOM_SEED = 0xFFFFFFFF
_REPEAT_WINDOW = 64
_GROUPS = 2048
_CANDIDATE = np.dtype([("id", np.int32), ("logit", np.float32), ("p", np.float32)])


def highest(logits: NDArray[np.float32], count: int) -> NDArray[np.intp]:
    """The `count` likeliest tokens and a few more, in the vocabulary's order; all of them for 0.

    Sorting a large vocabulary takes as long as a GPU's whole step. But the best of `count` groups
    are so many tokens, so the least of those is a floor.
    """
    if 0 < count <= _GROUPS < len(logits):
        best = logits[: len(logits) - len(logits) % _GROUPS].reshape(-1, _GROUPS).max(axis=0)
        if len(above := np.flatnonzero(logits >= np.partition(best, -count)[-count])) >= count:
            return above
    return np.arange(len(logits))


class Sampler:
    """llama.cpp's own chain, given only the tokens that it could choose.

    The reply starts at `reply_start` of the prompt's tokens. Presence and frequency penalties
    count all of it, as OpenAI's do. The repeat penalty is llama.cpp's, which sees the last tokens.
    """

    def __init__(
        self,
        model: Model,
        sampling: Sampling,
        prompt: Sequence[int],
        reply_start: int,
        bias: Iterable[tuple[int, float]] = (),
    ) -> None:
        self._model, self._sampling = model, sampling
        self._chain = api.llama_sampler_chain_init(api.llama_sampler_chain_default_params())
        self._contenders = (sampling.top_k or 0) if sampling.temperature else 1
        self._recent = deque(prompt, maxlen=_REPEAT_WINDOW)
        self._penalties: NDArray[np.float32] | None = None
        if sampling.presence_penalty or sampling.frequency_penalty:
            self._penalties = np.zeros(model.vocabulary_size, np.float32)
        self._bias = dict(bias)
        self._written: set[int] = set()
        for token in prompt[reply_start:]:
            self._penalise(token)
        if sampling.temperature:
            seed = _RANDOM_SEED if sampling.seed is None else sampling.seed
            stages = [
                api.llama_sampler_init_top_k(sampling.top_k or 0),
                api.llama_sampler_init_top_p(1.0 if sampling.top_p is None else sampling.top_p, 1),
                api.llama_sampler_init_min_p(sampling.min_p or 0.0, 1),
                api.llama_sampler_init_temp(sampling.temperature),
                api.llama_sampler_init_dist(seed),
            ]
        else:
            stages = [api.llama_sampler_init_greedy()]
        for stage in stages:
            api.llama_sampler_chain_add(self._chain, stage)

    def sample(self, row: int, allowed: list[int] | NDArray[np.bool_] | None = None) -> int:
        """The first of a list of `allowed` tokens is the prompt's own: no ban or bias applies."""
        logits, banned = self._penalised(self._model.logits(row)), self._model.banned
        if self._bias:
            own = allowed[0] if isinstance(allowed, list) else None
            bias = {token: by for token, by in self._bias.items() if token != own}
            logits = logits.copy()
            logits[list(bias)] += list(bias.values())
        if allowed is not None:
            kept = logits[allowed]
            logits = np.full_like(logits, -np.inf)
            logits[allowed] = kept
        logits[np.setdiff1d(banned, allowed[:1]) if isinstance(allowed, list) else banned] = -np.inf
        ids = highest(logits, self._contenders)
        candidates = np.zeros(len(ids), _CANDIDATE)
        candidates["id"], candidates["logit"] = ids, logits[ids]
        data = ctypes.cast(candidates.ctypes.data, api.llama_token_data_p)
        choice = api.llama_token_data_array(data, len(ids), -1, False)
        api.llama_sampler_apply(self._chain, ctypes.byref(choice))
        return int(choice.data[choice.selected].id)

    def accept(self, token: int) -> None:
        self._recent.append(token)
        self._penalise(token)

    def _penalise(self, token: int) -> None:
        if self._penalties is not None:
            self._penalties[token] += self._sampling.frequency_penalty or 0
            if token not in self._written:
                self._written.add(token)
                self._penalties[token] += self._sampling.presence_penalty or 0

    def _penalised(self, logits: NDArray[np.float32]) -> NDArray[np.float32]:
        """The model's own row is left as it is, for its probabilities and for a second draw."""
        if (factor := self._sampling.repeat_penalty or 1) != 1:
            logits, recent = logits.copy(), list(self._recent)
            seen = logits[recent]
            logits[recent] = np.where(seen > 0, seen / factor, seen * factor)
        return logits if self._penalties is None else logits - self._penalties

    def close(self) -> None:
        api.llama_sampler_free(self._chain)


class Softmax:
    """The model's own distribution: take it before `sample` rules any token out."""

    def __init__(self, logits: NDArray[np.float32], alternatives: int) -> None:
        near = highest(logits, max(1, alternatives))
        best = near[np.argsort(-logits[near], kind="stable")]
        self._logits, peak = logits, logits[best[0]]
        self._total = float(peak + np.log(np.exp(logits - peak).sum()))
        self.top = [(int(token), self.logprob(token)) for token in best[:alternatives]]

    def logprob(self, token: int) -> float:
        return float(self._logits[token]) - self._total
