"""What each layer of a model takes in memory, worked out from its GGUF's header."""

import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass

EXPERTS = r"ffn_(up|down|gate|gate_up)_(ch)?exps"
# Every so many layers one sees the whole context. These files do not say so themselves.
_FULL_LAYER_EVERY = {"gemma2": 2, "gpt-oss": 2, "cohere2": 4, "gemma3n": 5, "gemma3": 6}


@dataclass(frozen=True)
class Layer:
    weights: int  # Bytes, without the experts.
    experts: int
    cached: int  # Values that each token leaves in the KV cache.
    window: int  # How many tokens it keeps; 0 for all.
    state: int  # Bytes of recurrent state, for each lane.


@dataclass(frozen=True)
class Shape:
    """`output` is the bytes of the last matrix, and `widest` the longest row of activations."""

    layers: tuple[Layer, ...] = ()
    weights: int = 0
    output: int = 0
    vocabulary: int = 0
    widest: int = 0


def shape_of(keys: Mapping[str, object], tensors: Mapping[str, int], vocabulary: int) -> Shape:
    """`keys` are the architecture's own, without its name. `tensors` gives each one's bytes."""
    blocks: dict[int, dict[str, int]] = defaultdict(dict)
    for name, size in tensors.items():
        if match := re.fullmatch(r"blk\.(\d{1,4})\.(.+)", name):
            blocks[int(match[1])][match[2]] = size
    width = _number(keys, "embedding_length")
    return Shape(
        layers=tuple(_layer(keys, index, blocks[index]) for index in sorted(blocks)),
        weights=sum(tensors.values()),
        output=tensors.get("output.weight") or tensors.get("token_embd.weight", 0),
        vocabulary=vocabulary,
        widest=max(_number(keys, "feed_forward_length"), 4 * width),
    )


def _number(keys: Mapping[str, object], key: str, layer: int = 0) -> int:
    """A key has one value for all layers, or one for each."""
    value = keys.get(key)
    if isinstance(value, tuple):
        value = value[layer] if layer < len(value) else None
    return int(value) if isinstance(value, int) and value > 0 else 0


def _has_window(keys: Mapping[str, object], layer: int) -> bool:
    pattern = "attention.sliding_window_pattern"
    if isinstance(keys.get(pattern), tuple):
        return bool(_number(keys, pattern, layer))
    every = _number(keys, pattern) or _FULL_LAYER_EVERY.get(
        str(keys.get("general.architecture")), 1
    )
    return (layer + 1) % every != 0


def _layer(keys: Mapping[str, object], index: int, tensors: dict[str, int]) -> Layer:
    def number(key: str) -> int:
        return _number(keys, key, index)

    parts = {name.partition(".")[0] for name in tensors}
    recurrent = "ssm_conv1d" in parts
    attends = parts & {"attn_k", "attn_kv_a_mqa"} or ("attn_qkv" in parts and not recurrent)
    window = number("attention.sliding_window") * _has_window(keys, index)
    heads = number("attention.head_count")
    key, value = (
        (window and number(f"attention.{kind}_length_swa"))
        or number(f"attention.{kind}_length")
        or number("embedding_length") // max(1, heads)
        for kind in ("key", "value")
    )
    if number("attention.key_length_mla"):
        value = 0  # Latent attention reads its values out of the keys.
    inner, size = number("ssm.inner_size"), number("ssm.state_size")
    convolved = (number("ssm.conv_kernel") - 1) * (inner + 2 * number("ssm.group_count") * size)
    experts = sum(each for name, each in tensors.items() if re.match(EXPERTS, name))
    return Layer(
        weights=sum(tensors.values()) - experts,
        experts=experts,
        cached=(number("attention.head_count_kv") or heads) * (key + value) if attends else 0,
        window=window,
        state=4 * (convolved + inner * size) if recurrent else 0,
    )
