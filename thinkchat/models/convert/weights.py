"""Copying tensors from safetensors files into a GGUF, one in memory at a time.

The safetensors package cannot hand bfloat16 to numpy, so the simple format is read here.
"""

import json
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type
from numpy.typing import NDArray

from thinkchat.models.convert.architecture import Architecture, TensorPlan, UnsupportedError
from thinkchat.models.progress import PullProgress, Report

_MAX_HEADER = 100_000_000
# numpy has no bfloat16: those values travel as their bits.
_NUMPY_TYPES: dict[Type, np.dtype[Any]] = {
    Type.F32: np.dtype("<f4"),
    Type.F16: np.dtype("<f2"),
    Type.BF16: np.dtype("<u2"),
}


@dataclass(frozen=True)
class _Stored:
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


def _source_of(plan: TensorPlan, stored: dict[str, _Stored]) -> _Stored:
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


def _converted(plan: TensorPlan, source: _Stored, kind: Type) -> NDArray[Any]:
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
