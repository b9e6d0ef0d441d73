"""Small model files, built in memory."""

import json
import tempfile
from pathlib import Path

import gguf
import numpy as np

CONFIG = {
    "model_type": "llama",
    "vocab_size": 288,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 256,
    "rms_norm_eps": 1e-5,
    "rope_theta": 1000.0,
    "tie_word_embeddings": True,
    "eos_token_id": 2,
}
_MERGES = ["l l", "h e", "▁ he", "ll o", "▁he llo", "e l", "▁ o"]
_PIECES = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *"▁ehlo"]
# Ids run against the merge order, so that a converter which ranks by id gets this wrong.
_PIECES += [merge.replace(" ", "") for merge in reversed(_MERGES)]
SENTENCEPIECE = {
    "added_tokens": [
        {"id": index, "content": text, "special": True} for index, text in enumerate(_PIECES[:3])
    ],
    "normalizer": {
        "type": "Sequence",
        "normalizers": [
            {"type": "Prepend", "prepend": "▁"},
            {"type": "Replace", "pattern": {"String": " "}, "content": "▁"},
        ],
    },
    "model": {
        "type": "BPE",
        "byte_fallback": True,
        "vocab": {text: index for index, text in enumerate(_PIECES)},
        "merges": _MERGES,
    },
}


def gguf_bytes(name="sample", values=1024, describe=lambda writer: None, architecture="llama"):
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / "sample.gguf"
        writer = gguf.GGUFWriter(path, architecture)
        writer.add_name(name)
        describe(writer)
        writer.add_tensor("weight", np.arange(values, dtype=np.float32))
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
        return path.read_bytes()


def random_weights(config):
    """Values that bfloat16 holds exactly, so that every stored type means the same network."""
    width, inner = config["hidden_size"], config["intermediate_size"]
    head = config.get("head_dim", width // config["num_attention_heads"])
    queries, keys = head * config["num_attention_heads"], head * config["num_key_value_heads"]
    shapes = {"model.embed_tokens": (config["vocab_size"], width), "model.norm": (width,)}
    if not config["tie_word_embeddings"]:
        shapes["lm_head"] = shapes["model.embed_tokens"]
    block = {
        "input_layernorm": (width,),
        "post_attention_layernorm": (width,),
        "self_attn.q_proj": (queries, width),
        "self_attn.k_proj": (keys, width),
        "self_attn.v_proj": (keys, width),
        "self_attn.o_proj": (width, queries),
        "mlp.gate_proj": (inner, width),
        "mlp.up_proj": (inner, width),
        "mlp.down_proj": (width, inner),
    }
    for layer in range(config["num_hidden_layers"]):
        shapes |= {f"model.layers.{layer}.{name}": shape for name, shape in block.items()}
    random = np.random.default_rng(0)
    return {
        f"{name}.weight": (random.integers(-16, 17, shape) / 64 + (len(shape) == 1)).astype("<f4")
        for name, shape in shapes.items()
    }


def safetensors_bytes(weights, kind="BF16"):
    entries, data = {"__metadata__": {"format": "pt"}}, b""
    for name, values in weights.items():
        stored = {"F32": values, "F16": values.astype("<f2"), "BF16": values.view("<u2")[..., 1::2]}
        offsets = [len(data), len(data) + stored[kind].nbytes]
        entries[name] = {"dtype": kind, "shape": values.shape, "data_offsets": offsets}
        data += stored[kind].tobytes()
    header = json.dumps(entries).encode()
    return len(header).to_bytes(8, "little") + header + data


def weights_repo(config=CONFIG, kind="BF16", **settings):
    """A repository in two shards. Each keyword adds or replaces a JSON file."""
    weights = random_weights(CONFIG | config)
    shard_of = {name: f"model-{index % 2}.safetensors" for index, name in enumerate(weights)}
    tables = {
        "config": CONFIG | config,
        "tokenizer": SENTENCEPIECE,
        "tokenizer_config": {"bos_token": {"content": "<s>"}, "add_bos_token": True},
        "model.safetensors.index": {"weight_map": shard_of},
    }
    files = {
        f"{name}.json": json.dumps(each).encode() for name, each in (tables | settings).items()
    }
    for shard in sorted(set(shard_of.values())):
        own = {name: values for name, values in weights.items() if shard_of[name] == shard}
        files[shard] = safetensors_bytes(own, kind)
    return files
