"""The models that write drafts: a small one that the user names, and a model's own MTP head.

Both take their likeliest token. Whatever goes wrong with their state costs only speed.
"""

from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from itertools import groupby
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from thinkchat.engine.drafts import SIZES
from thinkchat.engine.native import Entry, Model, NoRoom, api, evaluate
from thinkchat.support.errors import ThinkchatError
from thinkchat.support.text import common_prefix

Hidden = NDArray[np.float32]
_CATCH_UP_ON_CPU = 64  # Tokens in one step, during which Stop must wait.
_PADDING = 256  # By so many unused tokens the vocabularies of one family may differ.
_HEAD_BATCH = 256


def _spelling(model: Model, size: int) -> list[bytes]:
    """A sample of the vocabulary."""
    return [api.llama_vocab_get_text(model.vocab, token) for token in range(5, size, 37)]


class DraftModel:
    """A small model with the same vocabulary, which follows one reply at a time.

    One that cannot be cut back drafts in a fork, and starts again if the text is not what it read.
    """

    def __init__(self, path: str, target: Model) -> None:
        layers, lanes = 999 if target.on_gpu else 0, 2
        self.model = model = Model(path, target.context, layers, target.threads, lanes)
        sizes = model.vocabulary_size, target.vocabulary_size
        self._shared = min(sizes)
        sample = self._shared - min(_PADDING, self._shared // 8)
        if max(sizes) - min(sizes) > _PADDING or _spelling(model, sample) != _spelling(
            target, sample
        ):
            raise ThinkchatError(
                f"{path} has another vocabulary, so it cannot draft for this model. "
                "Give --draft a small model of the same family."
            )
        self._forks = bool(model.recurrent or model.window)
        self._read: list[int] = []
        self._scope = ""

    def catch_up(self, lane: int, ids: list[int], scope: str) -> bool:
        kept = min(common_prefix(self._read, ids), len(ids) - 1) if scope == self._scope else 0
        if kept < len(self._read):
            kept = kept if self.model.can_cut(0, kept) else 0
            self.model.remove(0, kept)
            del self._read[kept:]
        self._scope = scope
        most = self.model.max_batch if self.model.on_gpu else _CATCH_UP_ON_CPU
        if len(ids) - kept <= most:
            return True
        self._evaluate(0, kept, ids[kept : kept + most])
        self._read += ids[kept : kept + most]
        return False

    def draft(self, lane: int, ids: list[int], count: int) -> list[int]:
        model, scratch = self.model, int(self._forks)
        draft = [self._evaluate(0, len(self._read), ids[len(self._read) :])]
        self._read += ids[len(self._read) :]
        if scratch and count > 1:
            model.fork(0, scratch)
        with suppress(NoRoom):
            while len(draft) < count:
                draft.append(self._evaluate(scratch, len(ids) + len(draft) - 1, draft[-1:]))
        model.remove(scratch, -1 if scratch else len(ids))
        return draft

    def _evaluate(self, lane: int, start: int, tokens: list[int]) -> int:
        """The likeliest token after these."""
        known = (token if token < self._shared else 0 for token in tokens)
        entries = [(lane, at, token) for at, token in enumerate(known, start)]
        self.model.decode(entries, [len(entries) - 1])
        return int(self.model.logits()[: self._shared].argmax())


class _Row(NamedTuple):
    """The head reads each token beside the hidden state of the one before it."""

    position: int
    token: int
    hidden: Hidden


class MtpHead:
    """A model's own layer for multi-token prediction, with a cache that mirrors the lanes.

    It reads what the model has evaluated only when it must draft, or when a batch is full. After
    text that it has not seen, such as a snapshot's, it goes on without that.
    """

    def __init__(self, target: Model) -> None:
        self._target, self._width = target, target.width
        self._handle = target.make_head(_HEAD_BATCH + 1)
        self._memory = api.llama_get_memory(self._handle)
        self._batch = api.llama_batch_init(_HEAD_BATCH + 1, self._width, 1)
        self._batch.token = self._tokens = (api.llama_token * (_HEAD_BATCH + 1))()
        self._inputs = np.ctypeslib.as_array(self._batch.embd, (_HEAD_BATCH + 1, self._width))
        self._unread = defaultdict[int, list[_Row]](list)
        self._latest: dict[int, tuple[int, Hidden]] = {}  # Hidden states, and where they start.
        api.llama_set_embeddings_nextn(target.handle, True, False)
        api.llama_set_embeddings_nextn(self._handle, True, True)
        self.draft(0, [0], 1)  # A head that cannot run fails here, and not in a reply.
        target.follower = self

    def evaluated(self, entries: Sequence[Entry]) -> None:
        start = api.llama_get_embeddings_nextn(self._target.handle)
        states, row = np.ctypeslib.as_array(start, (len(entries), self._width)), 0
        for lane, run in groupby(entries, key=lambda entry: entry[0]):
            _, positions, tokens = zip(*run, strict=True)
            own, row = states[row : row + len(tokens)].copy(), row + len(tokens)
            before = self._hidden_before(lane, positions[0]), *own[:-1]
            self._unread[lane] += map(_Row, positions, tokens, before)
            last = own[-SIZES[-1] - 1 :].copy()
            self._latest[lane] = positions[-1] + 1 - len(last), last
            self._read(lane, leaving=_HEAD_BATCH)

    def removed(self, lane: int, start: int) -> None:
        self._unread[lane] = [row for row in self._unread[lane] if row.position < start]
        first, states = self._latest.pop(lane, (0, np.empty(0, np.float32)))
        if start > first:
            self._latest[lane] = first, states[: start - first]
        if api.llama_memory_seq_pos_max(self._memory, lane) >= start:
            api.llama_memory_seq_rm(self._memory, lane, start, -1)

    def forked(self, source: int, target: int) -> None:
        api.llama_memory_seq_cp(self._memory, source, target, -1, -1)
        self._unread[target] = self._unread[source][:]
        if source in self._latest:
            self._latest[target] = self._latest[source]

    def catch_up(self, lane: int, ids: list[int], scope: str) -> bool:
        return True

    def draft(self, lane: int, ids: list[int], count: int) -> list[int]:
        position, draft = len(ids) - 1, list[int]()
        # Apart from the draft: of a longer batch, llama.cpp returns the first row's hidden state.
        self._read(lane, leaving=0)
        row = _Row(position, ids[-1], self._hidden_before(lane, position))
        while len(draft) < count and self._decode(lane, [row], wanted=True):
            logits = api.llama_get_logits_ith(self._handle, -1)
            draft.append(
                int(np.ctypeslib.as_array(logits, (self._target.vocabulary_size,)).argmax())
            )
            start = api.llama_get_embeddings_nextn_ith(self._handle, -1)
            hidden = np.ctypeslib.as_array(start, (self._width,))
            row = _Row(position + len(draft), draft[-1], hidden)
        api.llama_memory_seq_rm(self._memory, lane, position, -1)
        return draft

    def _hidden_before(self, lane: int, position: int) -> Hidden:
        first, states = self._latest.get(lane, (0, ()))
        if 0 <= (row := position - 1 - first) < len(states):
            return np.asarray(states[row])
        return np.zeros(self._width, np.float32)

    def _read(self, lane: int, leaving: int) -> None:
        unread = self._unread[lane]
        while len(unread) > leaving:
            self._decode(lane, unread[:_HEAD_BATCH])
            del unread[:_HEAD_BATCH]

    def _decode(self, lane: int, rows: list[_Row], wanted: bool = False) -> bool:
        """False if its cache was full, which is then emptied."""
        if api.llama_memory_seq_pos_max(self._memory, lane) != rows[0].position - 1:
            api.llama_memory_seq_rm(self._memory, lane, -1, -1)
        self._inputs[: len(rows)] = [row.hidden for row in rows]
        entries = [(lane, row.position, row.token) for row in rows]
        try:
            evaluate(self._handle, self._batch, entries, [len(rows) - 1] if wanted else [])
        except NoRoom:
            api.llama_memory_clear(self._memory, False)
            return False
        return True
