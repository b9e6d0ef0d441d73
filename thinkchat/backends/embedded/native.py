"""The calls into llama.cpp's low-level API. Only the engine's process imports this."""

import ctypes
import os
import sys
from collections.abc import Sequence
from typing import Any

import llama_cpp
import numpy as np
from numpy.typing import NDArray

from thinkchat.errors import ThinkchatError
from thinkchat.turn import Sampling

api: Any = llama_cpp
LANES = 2
MAX_BATCH = 512
_LOG_WARNING, _LOG_ERROR = 3, 4
_RANDOM_SEED = 0xFFFFFFFF
_PENALTY_WINDOW = 64
_errors: list[str] = []


class NoRoom(Exception):
    """The cache has no free cells for this batch. Nothing was changed."""


def _log(level: int, text: bytes, _: object) -> None:
    if level in (_LOG_WARNING, _LOG_ERROR):
        line = text.decode(errors="replace").strip()
        print(line, file=sys.stderr, flush=True)
        if level == _LOG_ERROR and len(_errors) < 5:
            _errors.append(line)


_log_callback = api.llama_log_callback(_log)
api.llama_log_set(_log_callback, None)


def _failure(action: str) -> ThinkchatError:
    reason = _errors[0][:300] if _errors else "no reason given"
    _errors.clear()
    return ThinkchatError(f"The engine could not {action} ({reason}).")


def _default_threads() -> int:
    cores = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    # Beyond a few, half are usually second threads of a core, which only slow decoding down.
    return cores if cores <= 4 else max(4, cores // 2)


class Model:
    """A loaded model with one cache, whose cells the lanes (llama.cpp's sequences) share."""

    def __init__(self, path: str, context: int, gpu_layers: int = 0, threads: int | None = None):
        api.llama_backend_init()
        options = api.llama_model_default_params()
        options.n_gpu_layers = gpu_layers
        self._model = api.llama_model_load_from_file(os.fsencode(path), options)
        if not self._model:
            raise _failure(f"load {path}")
        settings = api.llama_context_default_params()
        settings.n_ctx = max(context, 256)
        settings.n_batch = settings.n_ubatch = self.max_batch = min(MAX_BATCH, settings.n_ctx)
        settings.n_seq_max = LANES
        settings.kv_unified = True
        settings.swa_full = False  # Checkpoints cost far less than a full-length window cache.
        settings.n_threads = settings.n_threads_batch = threads or _default_threads()
        settings.offload_kqv = settings.op_offload = gpu_layers > 0
        self.handle = api.llama_init_from_model(self._model, settings)
        if not self.handle:
            raise _failure(f"make room for a context of {context} tokens; try a smaller --ctx")
        self.context = context
        self.vocab = api.llama_model_get_vocab(self._model)
        self.window: int = api.llama_model_n_swa(self._model)
        self.recurrent = bool(
            api.llama_model_is_recurrent(self._model) or api.llama_model_is_hybrid(self._model)
        )
        self._memory = api.llama_get_memory(self.handle)
        self._batch = api.llama_batch_init(self.max_batch, 0, 1)
        # Page the weights in, and meet a lack of GPU memory now, not in the first reply.
        self.decode([(0, 0, 0)], outputs=1)
        self.remove(0)

    def decode(self, entries: Sequence[tuple[int, int, int]], outputs: int) -> None:
        """Evaluate (lane, position, token) entries; the last `outputs` of them get logits."""
        batch = self._batch
        batch.n_tokens = len(entries)
        for row, (lane, position, token) in enumerate(entries):
            batch.token[row], batch.pos[row] = token, position
            batch.n_seq_id[row], batch.seq_id[row][0] = 1, lane
            batch.logits[row] = row >= len(entries) - outputs
        status = api.llama_decode(self.handle, batch)
        api.llama_synchronize(self.handle)
        if status == 1:
            raise NoRoom
        if status:
            raise _failure("evaluate the prompt")

    def logits(self, row: int = -1) -> NDArray[np.float32]:
        size = api.llama_vocab_n_tokens(self.vocab)
        return np.ctypeslib.as_array(api.llama_get_logits_ith(self.handle, row), (size,)).copy()

    def can_cut(self, lane: int, position: int) -> bool:
        """Whether the state at `position` is still there, with no checkpoint."""
        if self.recurrent:
            return False
        oldest: int = api.llama_memory_seq_pos_min(self._memory, lane)
        return not self.window or oldest <= max(0, position - self.window)

    def remove(self, lane: int, start: int = -1) -> bool:
        return bool(api.llama_memory_seq_rm(self._memory, lane, start, -1))

    def fork(self, source: int, target: int) -> None:
        self.remove(target)
        api.llama_memory_seq_cp(self._memory, source, target, -1, -1)

    def save(self, lane: int, *, partial: bool) -> bytearray:
        """`partial`: only the recurrent or sliding-window state, which cannot be cut back."""
        size = api.llama_state_seq_get_size_ext(self.handle, lane, int(partial))
        state = bytearray(size)
        buffer = (ctypes.c_uint8 * size).from_buffer(state)
        api.llama_state_seq_get_data_ext(self.handle, buffer, size, lane, int(partial))
        return state

    def restore(self, lane: int, state: bytearray, *, partial: bool) -> bool:
        buffer = (ctypes.c_uint8 * len(state)).from_buffer(state)
        read = api.llama_state_seq_set_data_ext(self.handle, buffer, len(state), lane, int(partial))
        _errors.clear()
        return bool(read)


class Sampler:
    def __init__(self, model: Model, sampling: Sampling, prompt: Sequence[int]) -> None:
        self._model = model
        self._chain = api.llama_sampler_chain_init(api.llama_sampler_chain_default_params())
        stages = []
        if sampling.repeat_penalty not in (None, 1.0):
            size = api.llama_vocab_n_tokens(model.vocab)
            penalty = size, _PENALTY_WINDOW, sampling.repeat_penalty, 0.0, 0.0
            stages.append(api.llama_sampler_init_penalties(*penalty))
            for token in prompt[-_PENALTY_WINDOW:]:
                api.llama_sampler_accept(stages[0], token)
        if sampling.temperature:
            stages += [
                api.llama_sampler_init_top_k(sampling.top_k or 0),
                api.llama_sampler_init_top_p(1.0 if sampling.top_p is None else sampling.top_p, 1),
                api.llama_sampler_init_min_p(sampling.min_p or 0.0, 1),
                api.llama_sampler_init_temp(sampling.temperature),
                api.llama_sampler_init_dist(
                    _RANDOM_SEED if sampling.seed is None else sampling.seed
                ),
            ]
        else:
            stages.append(api.llama_sampler_init_greedy())
        for stage in stages:
            api.llama_sampler_chain_add(self._chain, stage)

    def sample(self, row: int) -> int:
        token: int = api.llama_sampler_sample(self._chain, self._model.handle, row)
        return token

    def close(self) -> None:
        api.llama_sampler_free(self._chain)
