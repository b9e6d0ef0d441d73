"""A network's sizes and tensors, from config.json, and copying those tensors into a GGUF.

The safetensors package cannot hand bfloat16 to numpy, so the simple format is read here.
"""

import json
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type
from numpy.typing import NDArray

from thinkchat.models.progress import PullProgress, Report
from thinkchat.support.records import Record

_SUPPORTED = ("llama", "smollm3")
_MAX_LAYERS = 512  # llama.cpp's own limit.
_MAX_HEADER = 100_000_000
# numpy has no bfloat16: those values travel as their bits.
_NUMPY_TYPES: dict[Type, np.dtype[Any]] = {
    Type.F32: np.dtype("<f4"),
    Type.F16: np.dtype("<f2"),
    Type.BF16: np.dtype("<u2"),
}


class UnsupportedError(Exception):
    """Its text completes "The model cannot be converted: …"."""


class _TensorPlan(Record, frozen=True):
    """A tensor to copy. `rotary_heads` is set for Q and K, whose rows have to be reordered."""

    source: str
    target: str
    shape: tuple[int, ...]
    rotary_heads: int | None = None


class Architecture:
    def __init__(self, config: dict[str, Any]) -> None:
        _check_supported(config)
        self.name: str = config["model_type"]
        self.vocabulary_size = _count(config, "vocab_size")
        self.width = _count(config, "hidden_size")
        self.feed_forward = _count(config, "intermediate_size")
        self.layers = _count(config, "num_hidden_layers", limit=_MAX_LAYERS)
        self.heads = _count(config, "num_attention_heads")
        self.kv_heads = _count(config, "num_key_value_heads", self.heads)
        self.head_size = _count(config, "head_dim", self.width // self.heads, limit=4096)
        self.context = _count(config, "max_position_embeddings", 2048, limit=2**31 - 1)
        self.epsilon = float(config.get("rms_norm_eps", 1e-6))
        self.tied = bool(config.get("tie_word_embeddings", self.name == "smollm3"))
        # Transformers 5 keeps under rope_parameters what earlier versions spread over two keys.
        self.rope: dict[str, Any] = (
            config.get("rope_scaling") or config.get("rope_parameters") or {}
        )
        self.rope_base = float(self.rope.get("rope_theta") or config.get("rope_theta", 10_000))
        self.rope_kind = self.rope.get("rope_type") or self.rope.get("type") or "default"
        self._check_rope(config)

    def _check_rope(self, config: dict[str, Any]) -> None:
        kinds = ["default", "linear", "yarn", *(["llama3"] if self.name == "llama" else [])]
        tuned = {"attention_factor", "mscale", "beta_fast", "beta_slow"} & set(self.rope)
        if self.rope_kind not in kinds or tuned:
            raise UnsupportedError(f"its rope scaling ({self.rope_kind}) is not supported")
        if self.head_size % 2 or config.get("partial_rotary_factor", 1) != 1:
            raise UnsupportedError("it rotates only a part of each attention head")
        if self.name == "smollm3":
            # llama.cpp has this pattern built in; a GGUF cannot state another.
            expected = [int(layer % 4 != 3) for layer in range(self.layers)]
            stated = (config.get("no_rope_layers") or expected)[: self.layers]
            if stated != expected or config.get("no_rope_layer_interval", 4) != 4:
                raise UnsupportedError("its layers without rope are not every fourth one")

    @property
    def parameters(self) -> int:
        return sum(math.prod(tensor.shape) for tensor in self.tensors())

    def tensors(self) -> Iterator[_TensorPlan]:
        width, inner, words = self.width, self.feed_forward, self.vocabulary_size
        queries, keys = self.heads * self.head_size, self.kv_heads * self.head_size
        yield _TensorPlan("model.embed_tokens.weight", "token_embd.weight", (words, width))
        yield _TensorPlan("model.norm.weight", "output_norm.weight", (width,))
        if not self.tied:
            yield _TensorPlan("lm_head.weight", "output.weight", (words, width))
        block: list[tuple[str, str, tuple[int, ...], int | None]] = [
            ("input_layernorm", "attn_norm", (width,), None),
            ("self_attn.q_proj", "attn_q", (queries, width), self.heads),
            ("self_attn.k_proj", "attn_k", (keys, width), self.kv_heads),
            ("self_attn.v_proj", "attn_v", (keys, width), None),
            ("self_attn.o_proj", "attn_output", (width, queries), None),
            ("post_attention_layernorm", "ffn_norm", (width,), None),
            ("mlp.gate_proj", "ffn_gate", (inner, width), None),
            ("mlp.up_proj", "ffn_up", (inner, width), None),
            ("mlp.down_proj", "ffn_down", (width, inner), None),
        ]
        for layer in range(self.layers):
            for source, target, shape, heads in block:
                names = f"model.layers.{layer}.{source}.weight", f"blk.{layer}.{target}.weight"
                yield _TensorPlan(*names, shape, heads)

    def rope_divisors(self) -> NDArray[np.float32] | None:
        """Llama 3 scaling: by how much each rotary frequency is slowed."""
        if self.rope_kind != "llama3":
            return None
        frequencies = self.rope_base ** -(np.arange(0, self.head_size, 2) / self.head_size)
        turns = self.rope["original_max_position_embeddings"] * frequencies / (2 * math.pi)
        # Frequencies that turned often in the original context stay; slow ones are scaled fully.
        edges = [self.rope["low_freq_factor"], self.rope["high_freq_factor"]]
        speeds = np.interp(turns, edges, [1 / self.rope["factor"], 1])
        return np.asarray(1 / speeds, dtype=np.float32)

    def describe(self, writer: gguf.GGUFWriter) -> None:
        writer.add_vocab_size(self.vocabulary_size)
        writer.add_context_length(self.context)
        writer.add_embedding_length(self.width)
        writer.add_feed_forward_length(self.feed_forward)
        writer.add_block_count(self.layers)
        writer.add_head_count(self.heads)
        writer.add_head_count_kv(self.kv_heads)
        writer.add_key_length(self.head_size)
        writer.add_value_length(self.head_size)
        writer.add_layer_norm_rms_eps(self.epsilon)
        writer.add_rope_dimension_count(self.head_size)
        writer.add_rope_freq_base(self.rope_base)
        if self.rope_kind in ("linear", "yarn"):
            writer.add_rope_scaling_type(gguf.RopeScalingType(self.rope_kind))
            writer.add_rope_scaling_factor(float(self.rope["factor"]))
        if self.rope_kind == "yarn":
            original = _count(self.rope, "original_max_position_embeddings", self.context)
            writer.add_rope_scaling_orig_ctx_len(original)


def _check_supported(config: dict[str, Any]) -> None:
    if config.get("model_type") not in _SUPPORTED:
        raise UnsupportedError(
            f"its architecture is {config.get('model_type') or 'not stated'}, "
            f"and only {' and '.join(_SUPPORTED)} are converted"
        )
    if not all(name.endswith("ForCausalLM") for name in config.get("architectures") or []):
        raise UnsupportedError("it is not a model that generates text")
    if config.get("quantization_config"):
        raise UnsupportedError("its weights are already quantised in another format")
    for key in ("attention_bias", "mlp_bias", "use_sliding_window", "rope_interleaved"):
        if config.get(key):
            raise UnsupportedError(f"it uses {key}")
    if config.get("hidden_act", "silu") != "silu":
        raise UnsupportedError(f"its activation is {config['hidden_act']}, not silu")


def _count(config: dict[str, Any], key: str, default: int = 0, limit: int = 2**22) -> int:
    value = config.get(key) or default
    if type(value) is not int or not 0 < value <= limit:
        raise UnsupportedError(f"its config.json has no usable {key}")
    return value


class _Stored(Record, frozen=True):
    path: Path
    offset: int
    kind: str
    shape: tuple[int, ...]


def write_gguf(
    writer: gguf.GGUFWriter,
    architecture: Architecture,
    sources: list[Path],
    target: Path,
    matrix_type: Type | None,
    report: Report,
) -> None:
    """Write the metadata in `writer`, then the weights. No `matrix_type`: keep 16-bit types."""
    stored = {name: tensor for path in sources for name, tensor in _contents(path).items()}
    jobs = []
    for plan in architecture.tensors():
        source = _source_of(plan, stored)
        kept = Type.BF16 if source.kind == "BF16" else Type.F16
        kind = Type.F32 if len(plan.shape) == 1 else kept if matrix_type is None else matrix_type
        size = math.prod(plan.shape) * _NUMPY_TYPES[kind].itemsize
        writer.add_tensor_info(plan.target, plan.shape, _NUMPY_TYPES[kind], size, kind)
        jobs.append((plan, source, kind, size))
    divisors = architecture.rope_divisors()
    if divisors is not None:
        writer.add_tensor_info("rope_freqs.weight", divisors.shape, divisors.dtype, divisors.nbytes)
    done, total = 0, sum(job[-1] for job in jobs)
    try:
        writer.write_header_to_file(target)
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        for plan, source, kind, size in jobs:
            report(PullProgress("Converting", done, total))
            writer.write_tensor_data(_converted(plan, source, kind))
            done += size
        if divisors is not None:
            writer.write_tensor_data(divisors)
    finally:
        writer.close()
    report(PullProgress("Converting", total, total))


def _contents(path: Path) -> dict[str, _Stored]:
    try:
        with path.open("rb") as file:
            length = int.from_bytes(file.read(8), "little")
            entries = json.loads(file.read(min(length, _MAX_HEADER)))
        return {
            name: _Stored(
                path, 8 + length + entry["data_offsets"][0], entry["dtype"], tuple(entry["shape"])
            )
            for name, entry in entries.items()
            if name != "__metadata__"
        }
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        raise UnsupportedError(f"{path.name} is not a safetensors file") from None


def _source_of(plan: _TensorPlan, stored: dict[str, _Stored]) -> _Stored:
    source = stored.get(plan.source)
    if source is None and plan.target == "token_embd.weight":
        source = stored.get("lm_head.weight")  # Of a tied pair, either may be the one saved.
    if source is None or source.shape != plan.shape:
        raise UnsupportedError(f"it has no tensor {plan.source} of the shape {plan.shape}")
    if source.kind not in ("F32", "F16", "BF16"):
        raise UnsupportedError(f"its weights are of the type {source.kind}")
    size = math.prod(plan.shape) * _NUMPY_TYPES[Type[source.kind]].itemsize
    if not 0 <= source.offset <= source.path.stat().st_size - size:
        raise UnsupportedError(f"{source.path.name} is truncated")
    return source


def _converted(plan: _TensorPlan, source: _Stored, kind: Type) -> NDArray[Any]:
    stored_as = Type[source.kind]
    count = math.prod(plan.shape)
    values: NDArray[Any] = np.fromfile(
        source.path, _NUMPY_TYPES[stored_as], count, offset=source.offset
    )
    if plan.rotary_heads:
        # Transformers pairs row i of a head with row i + half; llama.cpp pairs neighbours.
        halves = values.reshape(plan.rotary_heads, 2, -1, plan.shape[1])
        values = halves.transpose(0, 2, 1, 3).ravel()
    if kind == stored_as:
        return values
    if stored_as == Type.BF16:
        values = np.left_shift(values, 16, dtype=np.uint32).view(np.float32)
    return values.astype(_NUMPY_TYPES[kind], copy=False)
