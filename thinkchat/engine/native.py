"""The calls into llama.cpp's low-level API. Only the engine's process imports this."""

import ctypes
import os
import sys
from collections.abc import Iterable, Sequence
from typing import Any, Protocol

import llama_cpp
import numpy as np
from llama_cpp._ggml import libggml
from numpy.typing import NDArray

from thinkchat.core.settings import CacheType
from thinkchat.engine.devices import cores, default_threads
from thinkchat.engine.fit import GPU_OUTPUTS, LARGE_BATCH, USUAL_BATCH, default_lanes
from thinkchat.models.header import EXPERTS
from thinkchat.support.errors import ThinkchatError

api: Any = llama_cpp
Entry = tuple[int, int, int]  # A lane, a position and a token.
_LOG_WARNING, _LOG_ERROR = 3, 4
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


def take_error() -> str:
    """The first error that llama.cpp has logged since this was last asked, if any."""
    reason = _errors[0][:300] if _errors else ""
    _errors.clear()
    return reason


def _failure(action: str) -> ThinkchatError:
    return ThinkchatError(f"The engine could not {action} ({take_error() or 'no reason given'}).")


def evaluate(
    handle: Any, batch: Any, entries: Sequence[Entry], outputs: Iterable[int], on_gpu: bool = False
) -> None:
    """Run a context on the entries, with logits for the rows in `outputs`."""
    batch.n_tokens = len(entries)
    tokens, positions, wanted = batch.token, batch.pos, batch.logits
    counts, lanes = batch.n_seq_id, batch.seq_id
    for row, (lane, position, token) in enumerate(entries):
        tokens[row], positions[row], wanted[row] = token, position, False
        counts[row], lanes[row][0] = 1, lane
    for row in outputs:
        wanted[row] = True
    _errors.clear()
    status = api.llama_decode(handle, batch)
    api.llama_synchronize(handle)
    if status == 1:
        raise NoRoom
    if status or (on_gpu and _errors):  # Metal only logs its failures.
        raise _failure("evaluate the prompt")


class Follower(Protocol):
    """Hears of each change to the lanes, so as to keep a cache of its own in step."""

    def evaluated(self, entries: Sequence[Entry]) -> None: ...

    def removed(self, lane: int, start: int) -> None: ...

    def forked(self, source: int, target: int) -> None: ...


class _Override(ctypes.Structure):
    """llama_model_tensor_buft_override, which the binding leaves out."""

    _fields_ = (("pattern", ctypes.c_char_p), ("buffer_type", ctypes.c_void_p))


def _experts_on_cpu(layers: int) -> ctypes.Array[_Override]:
    libggml.ggml_backend_cpu_buffer_type.restype = ctypes.c_void_p
    pattern = rf"blk\.({'|'.join(map(str, range(layers)))})\.{EXPERTS}".encode()
    override = _Override(pattern, libggml.ggml_backend_cpu_buffer_type())
    return (_Override * 2)(override)  # The empty one ends the list.


class Model:
    """A loaded model with one cache, whose cells the lanes (llama.cpp's sequences) share.

    `lane_bytes` is what a lane takes even while it is empty: a recurrent state, or a window.
    A model that `uploads` has weights on the CPU, which go to the GPU for each batch of a prompt.
    A recurrent one keeps `rollback` more states for each lane, to take so long a draft back.
    """

    def __init__(
        self,
        path: str,
        context: int,
        gpu_layers: int = 0,
        threads: int | None = None,
        lanes: int | None = None,
        *,
        cpu_experts: int = 0,
        batch: int = USUAL_BATCH,
        split: Sequence[int] = (),
        kv_cache: CacheType | None = None,
        plain_kernels: bool = False,
        rollback: int = 0,
        mtp: bool = False,
    ) -> None:
        self.follower: Follower | None = None
        self._rolled_back: set[int] = set()
        self._contexts: list[Any] = []  # Besides its own.
        api.llama_backend_init()
        options = api.llama_model_default_params()
        options.n_gpu_layers, options.use_extra_bufts = gpu_layers, not plain_kernels
        options.load_mtp = mtp
        if cpu_experts:
            self._overrides = _experts_on_cpu(cpu_experts)
            options.tensor_buft_overrides = ctypes.addressof(self._overrides)
        if split:
            self._split = (ctypes.c_float * api.llama_max_devices())(*split)
            options.tensor_split = self._split
        self._model = api.llama_model_load_from_file(os.fsencode(path), options)
        if not self._model:
            raise _failure(f"load {path}")
        self.threads, self.on_gpu = threads or default_threads(), gpu_layers > 0
        self.takes_all_cores = not self.on_gpu and self.threads >= cores()
        partial = cpu_experts > 0 or gpu_layers <= api.llama_model_n_layer(self._model)
        self.uploads, self._micro_batch = self.on_gpu and partial, batch
        if split and not self.uploads:  # The GPUs then work on several micro-batches at once.
            batch, self._micro_batch = LARGE_BATCH, USUAL_BATCH
        self._batch = api.llama_batch_init(batch, 0, 1)
        self.context, self._batch_limit, self._kv_cache = context, batch, kv_cache or "f16"
        self.vocab = api.llama_model_get_vocab(self._model)
        self.vocabulary_size: int = api.llama_vocab_n_tokens(self.vocab)
        count = ctypes.c_int32()
        banned = api.llama_vocab_get_suppress_tokens(self.vocab, ctypes.byref(count))
        self.banned = np.array(banned[: count.value], np.intp)
        self.width: int = api.llama_model_n_embd_out(self._model)
        self.window: int = api.llama_model_n_swa(self._model)
        self.recurrent = bool(
            api.llama_model_is_recurrent(self._model) or api.llama_model_is_hybrid(self._model)
        )
        self.lane_bytes = self._weigh_lane() if self.recurrent or self.window else 0
        self.lanes = lanes or default_lanes(api.llama_model_size(self._model), self.lane_bytes)
        self._make_cache(context, self.lanes, rollback)
        self.longest_draft: int = min(self.max_outputs, self.max_batch) - 1
        if self.recurrent:  # It is 0 for an architecture that cannot roll back.
            self.longest_draft = api.llama_n_rs_seq(self.handle)
        self._try_out()

    def _try_out(self) -> None:
        """Page the weights in, and meet a lack of memory or a broken kernel before any reply.

        A GPU has other kernels for full batches, and Metal tells of a failure a step late.
        """
        size = min(self.max_batch, max(self.context, 256) - 1) if self.on_gpu else 2
        self.decode([(0, position, 0) for position in range(size)], outputs=[size - 1])
        if self.on_gpu:
            self.decode([(0, size, 0)], outputs=[0])
        self.remove(0)

    @property
    def is_stretched(self) -> bool:
        """Whether the context is longer than the first one trained for. That can change RoPE."""
        architecture = self._metadata("general.architecture")
        trained = self._metadata(f"{architecture}.rope.scaling.original_context_length")
        return trained.isdigit() and api.llama_n_ctx(self.handle) > int(trained)

    def _metadata(self, key: str) -> str:
        value = ctypes.create_string_buffer(256)
        api.llama_model_meta_val_str(self._model, key.encode(), value, len(value))
        return value.value.decode(errors="replace")

    def _make_cache(self, context: int, lanes: int, rollback: int = 0) -> None:
        self._settings = settings = api.llama_context_default_params()
        settings.n_ctx = max(context, 256)
        self.max_batch = min(self._batch_limit, settings.n_ctx)
        settings.n_batch, settings.n_ubatch = self.max_batch, min(self.max_batch, self._micro_batch)
        # Room for the logits of a whole batch would take up to 2 GB of a GPU.
        outputs = max(lanes, GPU_OUTPUTS) if self.on_gpu else self.max_batch
        settings.n_outputs_max = self.max_outputs = outputs
        settings.type_k = settings.type_v = getattr(api, f"GGML_TYPE_{self._kv_cache.upper()}")
        settings.n_seq_max, settings.n_rs_seq = lanes, rollback
        settings.kv_unified = True
        settings.swa_full = False  # Checkpoints cost far less than a full-length window cache.
        settings.n_threads = settings.n_threads_batch = self.threads
        settings.offload_kqv = settings.op_offload = self.on_gpu
        self.handle = api.llama_init_from_model(self._model, settings)
        if not self.handle:
            remedy = "a smaller --ctx" if self._kv_cache == "f16" else "--kv-cache f16"
            raise _failure(f"make a cache for {self.context:,} tokens; try {remedy}")
        self._memory = api.llama_get_memory(self.handle)

    def make_head(self, batch: int) -> Any:
        """A second context, which runs the model's MTP layer."""
        settings = type(self._settings).from_buffer_copy(self._settings)
        settings.ctx_type, settings.ctx_other = api.LLAMA_CONTEXT_TYPE_MTP, self.handle
        settings.n_ctx = max(settings.n_ctx, 2 * batch)
        settings.n_batch = settings.n_ubatch = batch
        settings.n_rs_seq, settings.n_outputs_max = 0, self.lanes
        if not (handle := api.llama_init_from_model(self._model, settings)):
            raise _failure("run the model's MTP head")
        self._contexts.append(handle)
        return handle

    def use_threads(self, count: int) -> None:
        for handle in self.handle, *self._contexts:
            api.llama_set_n_threads(handle, count, count)

    def _weigh_lane(self) -> int:
        """Measured in a tiny cache, since every architecture sizes its state in its own way."""
        self._make_cache(0, 1)
        sizes = []
        for position in range(2):
            self.decode([(0, position, 0)], outputs=[0])
            sizes.append(self.state_size(0, partial=True))
        api.llama_free(self.handle)
        return sizes[0] + (sizes[1] - sizes[0]) * min(self.window, self.context)

    def decode(self, entries: Sequence[Entry], outputs: Iterable[int]) -> None:
        """Evaluate the entries, with logits for the rows in `outputs`."""
        evaluate(self.handle, self._batch, entries, outputs, self.on_gpu)
        if self._rolled_back:
            self._rolled_back.difference_update(lane for lane, _, _ in entries)
        if self.follower:
            self.follower.evaluated(entries)

    def logits(self, row: int = -1) -> NDArray[np.float32]:
        """The engine's own memory, which the next batch overwrites."""
        start = api.llama_get_logits_ith(self.handle, row)
        return np.ctypeslib.as_array(start, (self.vocabulary_size,))

    def can_cut(self, lane: int, position: int) -> bool:
        """Whether the state at `position` is still there, with no checkpoint."""
        if self.recurrent:
            return False
        oldest: int = api.llama_memory_seq_pos_min(self._memory, lane)
        return not self.window or oldest <= max(0, position - self.window)

    def remove(self, lane: int, start: int = -1) -> bool:
        if self.follower:
            self.follower.removed(lane, start)
        if start <= 0:
            self._rolled_back.discard(lane)
        return bool(api.llama_memory_seq_rm(self._memory, lane, start, -1))

    def take_back(self, lane: int, start: int) -> None:
        """Remove the end of the last batch, which was a draft."""
        if not self.remove(lane, start):
            raise _failure("take a draft back")
        if self.recurrent:
            self._rolled_back.add(lane)

    def fork(self, source: int, target: int) -> None:
        if source in self._rolled_back:
            # Until its next step llama.cpp only notes the rollback, and a copy would lack the note.
            self.restore(source, self.save(source, partial=True), partial=True)
            self._rolled_back.remove(source)
        self.remove(target)
        api.llama_memory_seq_cp(self._memory, source, target, -1, -1)
        if self.follower:
            self.follower.forked(source, target)

    def copy_window(self, lane: int) -> bool:
        """Give a fork its own window, as expired cells are reused only if one lane holds them.

        If there is no room for that, the lane must be emptied.
        """
        return not self.window or self.restore(lane, self.save(lane, partial=True), partial=True)

    def state_size(self, lane: int, *, partial: bool) -> int:
        return int(api.llama_state_seq_get_size_ext(self.handle, lane, int(partial)))

    def save(self, lane: int, *, partial: bool) -> bytearray:
        """A lane's state. `partial`: only the recurrent or windowed part, which cannot be cut."""
        size = self.state_size(lane, partial=partial)
        state = bytearray(size)
        buffer = (ctypes.c_uint8 * size).from_buffer(state)
        api.llama_state_seq_get_data_ext(self.handle, buffer, size, lane, int(partial))
        return state

    def restore(self, lane: int, state: bytearray, *, partial: bool) -> bool:
        buffer = (ctypes.c_uint8 * len(state)).from_buffer(state)
        read = api.llama_state_seq_set_data_ext(self.handle, buffer, len(state), lane, int(partial))
        _errors.clear()
        return bool(read)
