"""Random-weight GGUFs under 1 MB, one for each kind of cache.

Their vocabulary is the 256 bytes, two merges and the chat markers, so one character is about one
token. What they write is noise, with invalid UTF-8.
"""

from collections.abc import Sequence
from itertools import pairwise

import gguf
import numpy as np

EMBD, FF, HEADS, HEAD, LAYERS = 64, 128, 2, 32, 4
STATE, GROUPS, V_HEADS, CONV = 16, 2, 4, 4
KEY, VALUE = STATE * GROUPS, STATE * V_HEADS

EVERY_LAYER = {"ffn_gate": (FF, EMBD), "ffn_up": (FF, EMBD), "ffn_down": (EMBD, FF)}
ATTENTION = {
    "attn_q": (2 * HEAD * HEADS, EMBD),
    "attn_k": (HEAD * HEADS, EMBD),
    "attn_v": (HEAD * HEADS, EMBD),
    "attn_output": (EMBD, HEAD * HEADS),
}
RECURRENT = {
    "attn_qkv": (2 * KEY + VALUE, EMBD),
    "attn_gate": (VALUE, EMBD),
    "ssm_conv1d": (2 * KEY + VALUE, CONV),
    "ssm_beta": (V_HEADS, EMBD),
    "ssm_alpha": (V_HEADS, EMBD),
    "ssm_out": (EMBD, VALUE),
}


def add_shape(writer: gguf.GGUFWriter, layers: int) -> None:
    writer.add_context_length(32768)
    writer.add_embedding_length(EMBD)
    writer.add_block_count(layers)
    writer.add_feed_forward_length(FF)
    writer.add_head_count(HEADS)
    writer.add_head_count_kv(HEADS)
    writer.add_key_length(HEAD)
    writer.add_value_length(HEAD)
    writer.add_layer_norm_rms_eps(1e-6)


def add_recurrent_shape(writer: gguf.GGUFWriter) -> None:
    writer.add_rope_dimension_count(16)
    writer.add_rope_dimension_sections([3, 3, 2, 0])
    writer.add_ssm_conv_kernel(CONV)
    writer.add_ssm_state_size(STATE)
    writer.add_ssm_group_count(GROUPS)
    writer.add_ssm_time_step_rank(V_HEADS)
    writer.add_ssm_inner_size(VALUE)


def add_vocabulary(
    writer: gguf.GGUFWriter, phrases: Sequence[str] = (), controls: Sequence[str] = ()
) -> list[str]:
    printable = {*range(33, 127), *range(161, 173), *range(174, 256)}
    spare = iter(range(256, 512))
    plain = [chr(b if b in printable else next(spare)) for b in range(256)] + ["th", "the"]
    kinds = dict.fromkeys(plain, gguf.TokenType.NORMAL)
    kinds |= dict.fromkeys(["<|im_start|>", "<|im_end|>"], gguf.TokenType.CONTROL)
    kinds |= dict.fromkeys(["<think>", "</think>", *phrases], gguf.TokenType.USER_DEFINED)
    kinds |= dict.fromkeys(controls, gguf.TokenType.CONTROL)
    tokens = list(kinds)
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("qwen2")
    writer.add_token_list(tokens)
    writer.add_token_types([int(kind) for kind in kinds.values()])
    writer.add_token_merges(["t h", "th e"])
    writer.add_bos_token_id(tokens.index("<|im_start|>"))
    writer.add_eos_token_id(tokens.index("<|im_end|>"))
    writer.add_add_bos_token(False)
    return tokens


def add_sentencepiece_vocabulary(writer: gguf.GGUFWriter) -> int:
    """Unlike the other, it adds a BOS token, and a space before any text."""
    kinds = dict.fromkeys(["<unk>", "<s>", "<|im_start|>", "<|im_end|>"], gguf.TokenType.CONTROL)
    kinds |= dict.fromkeys(["<think>", "</think>"], gguf.TokenType.USER_DEFINED)
    kinds |= dict.fromkeys([f"<0x{byte:02X}>" for byte in range(256)], gguf.TokenType.BYTE)
    kinds |= dict.fromkeys(["▁", "t", "h", "th"], gguf.TokenType.NORMAL)
    writer.add_tokenizer_model("llama")
    writer.add_token_list(list(kinds))
    writer.add_token_types([int(kind) for kind in kinds.values()])
    writer.add_token_scores([0.0] * len(kinds))
    writer.add_bos_token_id(1)
    writer.add_eos_token_id(3)
    return len(kinds)


class _Weights:
    """Each token of `chain` drowns out the context, and is followed by the next."""

    def __init__(
        self,
        writer: gguf.GGUFWriter,
        vocabulary: int,
        letters: bool = False,
        chain: Sequence[int] = (),
    ) -> None:
        self.writer, self.rng = writer, np.random.default_rng(0)
        embedding, output = 0.2 * self.rng.standard_normal((2, vocabulary, EMBD))
        if letters:
            output[: ord("A")] = output[ord("Z") + 1 :] = 0
        for axis, (token, following) in enumerate(pairwise(chain)):
            embedding[token, axis], output[following, axis] = 1000, 10
        writer.add_tensor("token_embd.weight", embedding.astype(np.float32))
        writer.add_tensor("output.weight", output.astype(np.float32))
        self.constant("output_norm.weight", EMBD)

    def noise(self, prefix: str, shapes: dict[str, tuple[int, int]]) -> None:
        for name, shape in shapes.items():
            values = 0.2 * self.rng.standard_normal(shape)
            self.writer.add_tensor(f"{prefix}{name}.weight", values.astype(np.float32))

    def constant(self, name: str, size: int, value: float = 1.0) -> None:
        self.writer.add_tensor(name, np.full(size, value, np.float32))

    def layer(self, block: str, attention: dict[str, tuple[int, int]] | None) -> None:
        self.constant(block + "attn_norm.weight", EMBD)
        self.constant(block + "post_attention_norm.weight", EMBD)
        self.noise(block, EVERY_LAYER)
        if attention:
            self.noise(block, attention)
            self.constant(block + "attn_q_norm.weight", HEAD)
            self.constant(block + "attn_k_norm.weight", HEAD)
        else:
            self.noise(block, RECURRENT)
            self.constant(block + "ssm_norm.weight", STATE)
            self.constant(block + "ssm_dt.bias", V_HEADS, 0.0)
            # A slow decay, so that a stale state changes the logits and a test can see it.
            self.constant(block + "ssm_a", V_HEADS, -0.05)


def _finish(writer: gguf.GGUFWriter, template: str) -> None:
    writer.add_chat_template(template)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def write_hybrid(
    path: str, template: str, letters: bool = False, recites: Sequence[str] = (), mtp: bool = False
) -> None:
    """Qwen3.5's architecture: three recurrent layers to one of attention.

    With `letters`, greedy sampling writes only A to Z: llama-server's chat route fails on noise.
    After a newline it writes the phrases of `recites`, each as one token, and ends its turn.
    With `mtp`, it has a head for drafts, whose guesses are as random.
    """
    writer = gguf.GGUFWriter(path, "qwen35")
    add_shape(writer, LAYERS + mtp)
    add_recurrent_shape(writer)
    tokens = add_vocabulary(writer, recites)
    chain = [ord("\n"), *map(tokens.index, [*recites, "<|im_end|>"])] if recites else []
    weights = _Weights(writer, len(tokens), letters, chain)
    for layer in range(LAYERS):
        weights.layer(f"blk.{layer}.", ATTENTION if layer % 4 == 3 else None)
    if mtp:
        writer.add_nextn_predict_layers(1)
        weights.layer(block := f"blk.{LAYERS}.", ATTENTION)
        weights.noise(block, {"nextn.eh_proj": (EMBD, 2 * EMBD)})
        weights.constant(block + "nextn.enorm.weight", EMBD)
        weights.constant(block + "nextn.hnorm.weight", EMBD)
    _finish(writer, template)


def write_sliding(path: str, template: str) -> None:
    """Gemma 3's architecture: five layers with a window of 32 tokens to one that sees all."""
    writer = gguf.GGUFWriter(path, "gemma3")
    add_shape(writer, 6)
    writer.add_sliding_window(32)
    weights = _Weights(writer, add_sentencepiece_vocabulary(writer))
    for block in (f"blk.{layer}." for layer in range(6)):
        weights.layer(block, ATTENTION | {"attn_q": (HEAD * HEADS, EMBD)})
        weights.constant(block + "ffn_norm.weight", EMBD)
        weights.constant(block + "post_ffw_norm.weight", EMBD)
    _finish(writer, template)


def write_dense(
    path: str, template: str, recites: Sequence[str] = (), controls: Sequence[str] = ()
) -> None:
    """Llama's architecture, whose cache can be cut back anywhere, and which every server loads.

    It `recites` as the hybrid does. The phrases in `controls` are control tokens.
    """
    writer = gguf.GGUFWriter(path, "llama")
    add_shape(writer, 2)
    tokens = add_vocabulary(writer, recites, controls)
    chain = [ord("\n"), *map(tokens.index, [*recites, "<|im_end|>"])] if recites else []
    weights = _Weights(writer, len(tokens), chain=chain)
    for block in (f"blk.{layer}." for layer in range(2)):
        weights.noise(block, EVERY_LAYER | ATTENTION | {"attn_q": (HEAD * HEADS, EMBD)})
        weights.constant(block + "attn_norm.weight", EMBD, 0.5)
        weights.constant(block + "ffn_norm.weight", EMBD)
    _finish(writer, template)
