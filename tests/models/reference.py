"""The network as its safetensors define it, in plain numpy: no GGUF, no llama.cpp."""

import numpy as np


def logits(config, weights, ids):
    """Scores for the token that follows `ids`."""

    def linear(name, values):
        return values @ weights[f"{name}.weight"].T

    def norm(name, values):
        mean_square = np.mean(values**2, axis=-1, keepdims=True)
        return values / np.sqrt(mean_square + config["rms_norm_eps"]) * weights[f"{name}.weight"]

    heads = config["num_attention_heads"]
    size = config.get("head_dim", config["hidden_size"] // heads)
    future = np.triu(np.full((len(ids), len(ids)), -np.inf, np.float32), 1)
    state = weights["model.embed_tokens.weight"][ids]
    for layer in range(config["num_hidden_layers"]):
        at = f"model.layers.{layer}"
        normed = norm(f"{at}.input_layernorm", state)
        q, k, v = (
            linear(f"{at}.self_attn.{name}_proj", normed).reshape(len(ids), -1, size).swapaxes(0, 1)
            for name in "qkv"
        )
        if config["model_type"] == "llama" or (layer + 1) % 4:
            q, k = _rotated(config, q), _rotated(config, k)
        k, v = (np.repeat(each, heads // len(each), axis=0) for each in (k, v))
        scores = q @ k.swapaxes(1, 2) / size**0.5 + future
        shares = np.exp(scores - scores.max(axis=-1, keepdims=True))
        mixed = (shares / shares.sum(axis=-1, keepdims=True)) @ v
        state = state + linear(f"{at}.self_attn.o_proj", mixed.swapaxes(0, 1).reshape(len(ids), -1))
        normed = norm(f"{at}.post_attention_layernorm", state)
        gate = linear(f"{at}.mlp.gate_proj", normed)
        inner = gate / (1 + np.exp(-gate)) * linear(f"{at}.mlp.up_proj", normed)
        state = state + linear(f"{at}.mlp.down_proj", inner)
    output = "model.embed_tokens" if config["tie_word_embeddings"] else "lm_head"
    return linear(output, norm("model.norm", state[-1]))


def _rotated(config, values):
    _, length, size = values.shape
    rope = config.get("rope_scaling") or config.get("rope_parameters") or {}
    base = rope.get("rope_theta", config["rope_theta"])
    speeds = [_scaled(rope, base, pair, size) for pair in range(size // 2)]
    angles = np.outer(np.arange(length), speeds).astype(np.float32)
    first, second = np.split(values, 2, axis=-1)
    cos, sin = np.cos(angles), np.sin(angles)
    gain = float(1 + 0.1 * np.log(rope["factor"])) if rope.get("rope_type") == "yarn" else 1
    return gain * np.concatenate([first * cos - second * sin, second * cos + first * sin], axis=-1)


def _scaled(rope, base, pair, size):
    speed = base ** (-2 * pair / size)
    original = rope.get("original_max_position_embeddings")
    match rope.get("rope_type"):
        case "linear":
            kept = 0
        case "llama3":
            low, high = rope["low_freq_factor"], rope["high_freq_factor"]
            kept = np.clip((original * speed / (2 * np.pi) - low) / (high - low), 0, 1)
        case "yarn":
            fast, slow = (
                size / 2 * np.log(original / (2 * np.pi * turns)) / np.log(base)
                for turns in (32, 1)
            )
            start, end = max(np.floor(fast), 0), np.ceil(slow)
            kept = 1 - np.clip((pair - start) / (end - start), 0, 1)
        case _:
            return speed
    return speed * (kept + (1 - kept) / rope["factor"])
