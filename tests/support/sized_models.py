"""Q4_0 GGUFs of real models' sizes, with random weights: written in seconds, with no download.

A token costs them what it costs the real ones, but they write noise and never end a turn.
"""

import itertools
import string
from pathlib import Path

import gguf
import numpy as np

from tests.support.templates import THINKING


class _Writer(gguf.GGUFWriter):
    def __init__(self, path: Path, architecture: str) -> None:
        super().__init__(path, architecture)
        self.dice = np.random.default_rng(0)

    def vocabulary(self, size: int) -> None:
        """Bytes, then words of up to four letters. One word in a hundred ends a paragraph."""
        printable = {*range(33, 127), *range(161, 173), *range(174, 256)}
        spare = iter(range(256, 512))
        single = [chr(b if b in printable else next(spare)) for b in range(256)]
        markers = {"<|im_start|>": 3, "<|im_end|>": 3, "<think>": 4, "</think>": 4}
        letters = itertools.chain.from_iterable(
            itertools.product(string.ascii_lowercase, repeat=n) for n in range(1, 5)
        )
        count = size - 256 - len(markers)
        words = ["Ġ" + "".join(each) for each in itertools.islice(letters, count - count // 100)]
        tokens = [*single, *words, *(word + ".ĊĊ" for word in words[: count // 100]), *markers]
        self.add_tokenizer_model("gpt2")
        self.add_tokenizer_pre("qwen2")
        self.add_token_list(tokens)
        self.add_token_types([markers.get(token, 1) for token in tokens])
        self.add_token_merges([f"{word[:-1]} {word[-1]}" for word in words])
        self.add_bos_token_id(size - 4)
        self.add_eos_token_id(size - 3)
        self.add_add_bos_token(False)
        self.add_array("tokenizer.ggml.suppress_tokens", [*range(256), *range(size - 4, size)])

    def matrix(self, name: str, *shape: int) -> None:
        count = int(np.prod(shape)) // 32
        blocks = np.frombuffer(self.dice.bytes(count * 18), np.uint8).reshape(-1, 18).copy()
        signs = self.dice.choice(np.array([-1, 1], np.float16), count)
        blocks[:, :2] = (signs * np.float16(0.25 / shape[-1] ** 0.5)).view(np.uint8).reshape(-1, 2)
        data = blocks.reshape(*shape[:-1], -1)
        self.add_tensor(name + ".weight", data, raw_dtype=gguf.GGMLQuantizationType.Q4_0)

    def constant(self, name: str, shape: int | tuple[int, int], value: float = 1.0) -> None:
        self.add_tensor(name, np.full(shape, value, np.float32))

    def begin(
        self, layers: int, width: int, heads: int, head: int, words: int, kv: int | list[int] = 0
    ) -> list[str]:
        """What every kind has. Returns the start of each layer's names."""
        self.add_context_length(65536)
        self.add_embedding_length(width)
        self.add_block_count(layers)
        self.add_head_count(heads)
        self.add_head_count_kv(kv or min(heads, 4))
        self.add_key_length(head)
        self.add_value_length(head)
        self.add_layer_norm_rms_eps(1e-6)
        self.vocabulary(words)
        self.matrix("token_embd", words, width)
        self.matrix("output", words, width)
        self.constant("output_norm.weight", width)
        blocks = [f"blk.{layer}." for layer in range(layers)]
        for block in blocks:
            self.constant(block + "attn_norm.weight", width)
        return blocks

    def feed_forward(self, blocks: list[str], width: int, inner: int, *experts: int) -> None:
        self.add_feed_forward_length(inner)
        suffix = "_exps" if experts else ""
        for block in blocks:
            self.matrix(f"{block}ffn_gate{suffix}", *experts, inner, width)
            self.matrix(f"{block}ffn_up{suffix}", *experts, inner, width)
            self.matrix(f"{block}ffn_down{suffix}", *experts, width, inner)

    def attention(self, block: str, width: int, queries: int, keys: int, outputs: int) -> None:
        self.matrix(block + "attn_q", queries, width)
        self.matrix(block + "attn_k", keys, width)
        self.matrix(block + "attn_v", keys, width)
        self.matrix(block + "attn_output", width, outputs)

    def head_norms(self, block: str, head: int) -> None:
        self.constant(block + "attn_q_norm.weight", head)
        self.constant(block + "attn_k_norm.weight", head)


def _dense(out: _Writer, layers: int = 36) -> None:
    """SmolLM3-3B's shape."""
    out.feed_forward(blocks := out.begin(layers, 2048, 16, 128, 128256), 2048, 11008)
    for block in blocks:
        out.constant(block + "ffn_norm.weight", 2048)
        out.attention(block, 2048, 2048, 512, 2048)


def _wordy(out: _Writer, layers: int = 1) -> None:
    """Next to no model, with as large a vocabulary as any."""
    out.feed_forward(blocks := out.begin(layers, 32, 1, 32, 250000), 32, 64)
    for block in blocks:
        out.constant(block + "ffn_norm.weight", 32)
        out.attention(block, 32, 32, 32, 32)


def _hybrid(
    out: _Writer,
    layers: int = 32,
    words: int = 248320,
    width: int = 4096,
    inner: int = 12288,
    heads: int = 32,
    mtp: bool = False,
) -> None:
    """About Qwen3.5-9B's shape."""
    state, groups = 128, 16
    mixed = (2 * groups + heads) * state
    out.feed_forward(blocks := out.begin(layers + mtp, width, heads // 2, 256, words), width, inner)
    if mtp:
        out.add_nextn_predict_layers(1)
        out.matrix(blocks[-1] + "nextn.eh_proj", width, 2 * width)
        out.constant(blocks[-1] + "nextn.enorm.weight", width)
        out.constant(blocks[-1] + "nextn.hnorm.weight", width)
    out.add_rope_dimension_count(64)
    out.add_rope_dimension_sections([11, 11, 10, 0])
    out.add_ssm_conv_kernel(4)
    out.add_ssm_state_size(state)
    out.add_ssm_group_count(groups)
    out.add_ssm_time_step_rank(heads)
    out.add_ssm_inner_size(heads * state)
    for layer, block in enumerate(blocks):
        out.constant(block + "post_attention_norm.weight", width)
        if layer % 4 == 3 or layer == layers:
            out.attention(block, width, heads * 256, 1024, heads * 128)
            out.head_norms(block, 256)
            continue
        out.matrix(block + "attn_qkv", mixed, width)
        out.matrix(block + "attn_gate", heads * state, width)
        out.matrix(block + "ssm_beta", heads, width)
        out.matrix(block + "ssm_alpha", heads, width)
        out.matrix(block + "ssm_out", width, heads * state)
        out.constant(block + "ssm_conv1d.weight", (mixed, 4), 0.25)
        out.constant(block + "ssm_norm.weight", state)
        out.constant(block + "ssm_dt.bias", heads, 0.0)
        out.constant(block + "ssm_a", heads, -0.05)


def _large_hybrid(out: _Writer, layers: int = 64, words: int = 248320) -> None:
    """Qwen3.5-27B's shape, with its MTP head."""
    _hybrid(out, layers, words, width=5120, inner=17408, heads=48, mtp=True)


def _gemma(out: _Writer, layers: int = 18, words: int = 262144) -> None:
    """Gemma 4 31B's shape, with 18 of its 60 layers. Five in six have a window."""
    width, sliding = 5376, [(layer + 1) % 6 != 0 for layer in range(layers)]
    kv = [16 if slides else 4 for slides in sliding]
    out.feed_forward(blocks := out.begin(layers, width, 32, 512, words, kv), width, 21504)
    out.add_sliding_window(1024)
    out.add_sliding_window_pattern(sliding)
    for key in "attention.key_length", "attention.value_length", "rope.dimension_count":
        out.add_uint32(f"gemma4.{key}_swa", 256)
    out.add_uint32("gemma4.embedding_length_per_layer_input", 0)
    out.constant("rope_freqs.weight", 256)
    for block, slides, heads in zip(blocks, sliding, kv, strict=True):
        head = 256 if slides else 512
        out.attention(block, width, 32 * head, heads * head, 32 * head)
        out.head_norms(block, head)
        for norm in "post_attention_norm", "ffn_norm", "post_ffw_norm":
            out.constant(f"{block}{norm}.weight", width)


def _gpt_oss(out: _Writer, layers: int = 8, words: int = 201088) -> None:
    """gpt-oss-20b's shape, with 8 of its 24 layers. Every other one has a window."""
    width, experts = 2880, 32
    out.feed_forward(blocks := out.begin(layers, width, 64, 64, words, 8), width, width, experts)
    out.add_sliding_window(128)
    out.add_expert_count(experts)
    out.add_expert_used_count(4)
    out.add_expert_feed_forward_length(width)
    for block in blocks:
        out.attention(block, width, 4096, 512, 4096)
        out.matrix(block + "ffn_gate_inp", experts, width)
        out.constant(block + "post_attention_norm.weight", width)
        out.constant(block + "attn_sinks.weight", 64, 0.0)
        biases = {"attn_output": width, "ffn_gate_inp": experts}
        biases |= {f"ffn_{part}_exps": (experts, width) for part in ("gate", "up", "down")}
        for name, shape in biases.items():
            out.constant(f"{block}{name}.bias", shape, 0.0)


def _experts(out: _Writer, layers: int = 12, width: int = 2048, words: int = 151936) -> None:
    """A quarter of the layers of Qwen3-30B-A3B."""
    experts, inner = width // 16, width * 3 // 8
    out.feed_forward(blocks := out.begin(layers, width, 32, 128, words), width, inner, experts)
    out.add_expert_count(experts)
    out.add_expert_used_count(8)
    out.add_expert_feed_forward_length(inner)
    for block in blocks:
        out.constant(block + "ffn_norm.weight", width)
        out.matrix(block + "ffn_gate_inp", experts, width)
        out.attention(block, width, 4096, 512, 4096)
        out.head_norms(block, 128)


KINDS = {
    "dense": ("smollm3", _dense),
    "wordy": ("qwen2", _wordy),
    "hybrid": ("qwen35", _hybrid),
    "hybrid-27b": ("qwen35", _large_hybrid),
    "gemma-4": ("gemma4", _gemma),
    "gpt-oss": ("gpt-oss", _gpt_oss),
    "experts": ("qwen3moe", _experts),
}


def write_sized(folder: Path, kind: str, *sizes: int) -> Path:
    """The first of `sizes` cuts the model to so many layers, and the next its vocabulary.

    A file that is there is kept.
    """
    path = folder / ("-".join(["random", kind, *map(str, sizes)]) + ".gguf")
    if not path.exists():
        architecture, fill = KINDS[kind]
        out = _Writer(unfinished := path.with_suffix(".part"), architecture)
        fill(out, *sizes)
        out.add_chat_template(THINKING.read_text())
        out.write_header_to_file()
        out.write_kv_data_to_file()
        out.write_tensors_to_file()
        out.close()
        unfinished.rename(path)
    return path
