"""A GGUF's metadata, read quickly and without trusting any count in the file.

gguf.GGUFReader builds an array object for each token, which takes many seconds.
"""

import mmap
import re
import struct
from collections import defaultdict
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import pairwise
from math import prod
from pathlib import Path
from typing import Any

from thinkchat.core.settings import Sampling, overlay
from thinkchat.models import ollama
from thinkchat.models.names import parts_of
from thinkchat.support import records
from thinkchat.support.errors import ThinkchatError
from thinkchat.support.files import explaining
from thinkchat.support.records import Record

EXPERTS = r"ffn_(up|down|gate|gate_up)_(ch)?exps"
# Every so many layers one sees the whole context. These files do not say so themselves.
_FULL_LAYER_EVERY = {"gemma2": 2, "gpt-oss": 2, "cohere2": 4, "gemma3n": 5, "gemma3": 6}
_STRING, _ARRAY = 8, 9
_SCALARS = {
    kind: struct.Struct(f"<{code}") for kind, code in enumerate("BbHhIif?--Qqd") if code != "-"
}
_U32, _U64 = _SCALARS[4], _SCALARS[10]
# Each limit is several times what the largest published models need.
_MAX_KEYS = 10_000
_MAX_TENSORS = 100_000
_MAX_STRINGS = 5_000_000
_MAX_TEXT = 4_000_000
_MAX_LAYERS = 1024
# A vision projector, and the draft models that llama.cpp runs only beside another model.
_HELPERS = ("clip", "dflash", "eagle3", "gemma4-assistant")
_SAMPLING_KEYS = {
    "temperature": "temp",
    "top_p": "top_p",
    "top_k": "top_k",
    "min_p": "min_p",
    "repeat_penalty": "penalty_repeat",
}
# Tensor type: values in a block, and the block's bytes. Importing gguf for it would load numpy.
BLOCK_SIZES = {
    0: (1, 4), 1: (1, 2), 2: (32, 18), 3: (32, 20), 6: (32, 22), 7: (32, 24), 8: (32, 34),
    10: (256, 84), 11: (256, 110), 12: (256, 144), 13: (256, 176), 14: (256, 210),
    15: (256, 292), 16: (256, 66), 17: (256, 74), 18: (256, 98), 19: (256, 50), 20: (32, 18),
    21: (256, 110), 22: (256, 82), 23: (256, 136), 24: (1, 1), 25: (1, 2), 26: (1, 4),
    27: (1, 8), 28: (1, 8), 29: (256, 56), 30: (1, 2), 34: (256, 54), 35: (256, 66),
    39: (32, 17), 40: (64, 36), 41: (128, 18), 42: (64, 18), 43: (1, 1),
}  # fmt: skip


class Layer(Record, frozen=True):
    weights: int  # Bytes, without the experts.
    experts: int
    cached: int  # Values that each token leaves in the KV cache.
    window: int  # How many tokens it keeps; 0 for all.
    state: int  # Bytes of recurrent state, for each lane.


class Shape(Record, frozen=True):
    """What sizes its memory: `output` is the last matrix, `widest` a row of activations."""

    layers: tuple[Layer, ...] = ()
    weights: int = 0
    output: int = 0
    vocabulary: int = 0
    widest: int = 0

    @property
    def has_state(self) -> bool:
        """Whether any layer is recurrent."""
        return any(layer.state for layer in self.layers)


@dataclass(frozen=True)
class Header:
    """What a GGUF says of its model. Missing texts are empty, and a missing template is None."""

    architecture: str
    name: str
    chat_template: str | None
    bos_token: str
    eos_token: str
    block_count: int | None
    context_length: int | None
    sampling: Sampling
    writes_text: bool = True  # Unlike a projector, an adapter, or a draft or embedding model.
    pad_token: str = ""
    needs_ollama: bool = False  # Ollama rewrites it while loading, and llama.cpp cannot load it.
    has_mtp: bool = False  # A layer that drafts, by multi-token prediction.
    shape: Shape = field(default=Shape(), compare=False)


class _TruncatedError(Exception):
    pass


class _DamagedError(Exception):
    pass


class _Strings(Record, frozen=True):
    """Where an array of strings lies. Only the items that are asked for get decoded."""

    start: int
    size: int


class _Reader:
    def __init__(self, data: mmap.mmap) -> None:
        self.data = data
        self.position = 4
        self.strings_left = _MAX_STRINGS
        self.text_left = 16 * _MAX_TEXT
        self.tensors: dict[str, int] = {}  # The bytes of each.

    def skip(self, size: int) -> int:
        start = self.position
        self.position += size
        if self.position > len(self.data):
            raise _TruncatedError
        return start

    def number(self, layout: struct.Struct) -> Any:
        return layout.unpack_from(self.data, self.skip(layout.size))[0]

    def text(self) -> str | None:
        """None for a text too long to be of use, such as a whole embedded tokenizer."""
        size = self.number(_U64)
        start = self.skip(size)
        if size > _MAX_TEXT:
            return None
        self.text_left -= size
        if self.text_left < 0:
            raise _DamagedError("its metadata is too large")
        return self.data[start : start + size].decode(errors="replace")

    def skip_strings(self, count: int) -> None:
        position, data, unpack = self.position, self.data, _U64.unpack_from
        try:
            for _ in range(count):
                position += 8 + unpack(data, position)[0]
        except (struct.error, OverflowError):
            raise _TruncatedError from None
        self.skip(position - self.position)

    def value(self) -> object:
        kind = self.number(_U32)
        if kind == _STRING:
            return self.text()
        if kind != _ARRAY:
            return self.number(_scalar(kind))
        kind, count = self.number(_U32), self.number(_U64)
        if kind != _STRING:
            layout = _scalar(kind)
            start = self.skip(layout.size * count)
            if count > _MAX_LAYERS:
                return None
            return tuple(
                number for (number,) in layout.iter_unpack(self.data[start : self.position])
            )
        self.strings_left -= count
        if self.strings_left < 0:
            raise _DamagedError(f"it claims a list of {count} texts")
        strings = _Strings(self.position, count)
        self.skip_strings(count)
        return strings

    def metadata(self) -> dict[str | None, object]:
        """Read the key-value pairs, and check that every tensor lies inside the file."""
        version = self.number(_U32)
        if version not in (2, 3):
            raise _DamagedError(f"its format version is {version}, not 2 or 3")
        tensors, keys = self.number(_U64), self.number(_U64)
        if tensors > _MAX_TENSORS or keys > _MAX_KEYS:
            raise _DamagedError(f"it claims {tensors} tensors and {keys} keys")
        values = {self.text(): self.value() for _ in range(keys)}
        if places := sorted(self.tensor() for _ in range(tensors)):
            alignment = _positive(values.get("general.alignment")) or 32
            self.skip(-self.position % alignment)
            last = len(self.data) - self.position, 0, ""
            self.skip(max(end for _, end, _ in places))
            self.tensors = {own[2]: then[0] - own[0] for own, then in pairwise([*places, last])}
        return values

    def tensor(self) -> tuple[int, int, str]:
        """Where it starts and ends, and its name."""
        name = self.text() or ""
        rank = self.number(_U32)
        if rank > 4:
            raise _DamagedError(f"it claims a tensor of {rank} dimensions")
        count = prod(self.number(_U64) for _ in range(rank))
        # A type newer than the table is left for the engine to judge.
        block, size = BLOCK_SIZES.get(self.number(_U32), (1, 0))
        start = self.number(_U64)
        return start, start + count // block * size, name

    def item(self, strings: object, index: object) -> str:
        if not (isinstance(strings, _Strings) and type(index) is int and 0 <= index < strings.size):
            return ""
        self.position = strings.start
        self.skip_strings(index)
        return self.text() or ""


def read_header(path: Path) -> Header:
    """The header of a whole, well-formed model; of a split one, all parts are checked."""
    first, *others = parts_of(path) if path.name else [path]
    header, keys, tensors = _read_file(first)
    for part in others:
        tensors |= _read_file(part)[2]
    if not header.architecture:
        raise ThinkchatError(f"{path} is a GGUF file, but not a model: it names no architecture.")
    prefix, tokens = f"{header.architecture}.", keys.get("tokenizer.ggml.tokens")
    own = {key.removeprefix(prefix): value for key, value in keys.items() if key}
    vocabulary = tokens.size if isinstance(tokens, _Strings) else 0
    needs_ollama = ollama.is_blob(path) and ollama.has_own_layout(header.architecture, own, tensors)
    has_mtp = any(".nextn.eh_proj." in name for name in tensors)
    shape = shape_of(own, tensors, vocabulary)
    return replace(header, shape=shape, needs_ollama=needs_ollama, has_mtp=has_mtp)


def _read_file(path: Path) -> tuple[Header, dict[str | None, object], dict[str, int]]:
    """One file's header, with all its keys and the bytes of its tensors."""
    try:
        with explaining(f"read {path}"):
            if not path.exists():
                raise ThinkchatError(f"There is no model file at {path}.")
            if not path.is_file():
                raise ThinkchatError(f"{path} is not a file. A model is a .gguf file.")
            with path.open("rb") as file:
                if file.read(4) != b"GGUF":
                    raise ThinkchatError(f"{path} is not a GGUF model file.")
                with mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
                    reader = _Reader(data)
                    values = reader.metadata()
                    return _header(reader, values), values, reader.tensors
    except _TruncatedError:
        raise ThinkchatError(f"{path} is truncated. Download the model again.") from None
    except _DamagedError as error:
        raise ThinkchatError(f"{path} is a damaged or unsupported GGUF file: {error}.") from None


def _header(reader: _Reader, values: dict[str | None, object]) -> Header:
    architecture = _text(values.get("general.architecture"))
    tokens = values.get("tokenizer.ggml.tokens")
    return Header(
        architecture=architecture,
        name=_text(values.get("general.name")),
        chat_template=_text(values.get("tokenizer.chat_template")) or None,
        bos_token=reader.item(tokens, values.get("tokenizer.ggml.bos_token_id")),
        eos_token=reader.item(tokens, values.get("tokenizer.ggml.eos_token_id")),
        block_count=_positive(values.get(f"{architecture}.block_count")),
        context_length=_positive(values.get(f"{architecture}.context_length")),
        sampling=_sampling(values),
        writes_text=_writes_text(values, architecture),
        pad_token=reader.item(tokens, values.get("tokenizer.ggml.padding_token_id")),
    )


def _writes_text(values: dict[str | None, object], architecture: str) -> bool:
    return not (
        architecture in _HELPERS
        or values.get("general.type") in ("adapter", "mmproj", "projector")
        or _positive(values.get(f"{architecture}.pooling_type"))
        or values.get(f"{architecture}.attention.causal") is False
    )


def _sampling(values: dict[str | None, object]) -> Sampling:
    sampling = Sampling()
    for name, key in _SAMPLING_KEYS.items():
        value = values.get(f"general.sampling.{key}")
        if isinstance(value, float):
            value = round(value, 6)  # Stored in 32 bits, 0.6 comes back as 0.6000000238.
        with suppress(records.RecordError):  # A senseless default is no reason to refuse the model.
            sampling = overlay(sampling, records.load(Sampling, {name: value}))
    return sampling


def _scalar(kind: int) -> struct.Struct:
    if kind not in _SCALARS:
        raise _DamagedError(f"it has a value of the unknown type {kind}")
    return _SCALARS[kind]


def _text(value: object) -> str:
    return value if isinstance(value, str) else ""


def _positive(value: object) -> int | None:
    return value if type(value) is int and value > 0 else None


def shape_of(keys: Mapping[str, object], tensors: Mapping[str, int], vocabulary: int) -> Shape:
    """Measures a model by its keys, less the architecture's name, and each tensor's bytes."""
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
    """A key's value for a layer: a file has one for all layers, or one for each."""
    value = keys.get(key)
    if isinstance(value, tuple):
        value = value[layer] if layer < len(value) else None
    return int(value) if isinstance(value, int) and value > 0 else 0


def _has_window(keys: Mapping[str, object], layer: int) -> bool:
    pattern = "attention.sliding_window_pattern"
    if isinstance(keys.get(pattern), tuple):
        return bool(_number(keys, pattern, layer))
    usual = _FULL_LAYER_EVERY.get(str(keys.get("general.architecture")), 1)
    return (layer + 1) % (_number(keys, pattern) or usual) != 0


def _layer(keys: Mapping[str, object], index: int, tensors: dict[str, int]) -> Layer:
    def number(key: str) -> int:
        return _number(keys, key, index)

    parts = {name.partition(".")[0] for name in tensors}
    recurrent = "ssm_conv1d" in parts
    attends = parts & {"attn_k", "attn_kv_a_mqa"} or ("attn_qkv" in parts and not recurrent)
    window = number("attention.sliding_window") if _has_window(keys, index) else 0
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
    experts = sum(held for name, held in tensors.items() if re.match(EXPERTS, name))
    return Layer(
        weights=sum(tensors.values()) - experts,
        experts=experts,
        cached=(number("attention.head_count_kv") or heads) * (key + value) if attends else 0,
        window=window,
        state=4 * (convolved + inner * size) if recurrent else 0,
    )
