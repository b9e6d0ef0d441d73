"""Ollama's store: a manifest HOST/OWNER/NAME/TAG lists layers, which lie in blobs/ by digest."""

import json
import os
import re
from collections.abc import Collection, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from thinkchat.support.errors import ThinkchatError
from thinkchat.support.files import MB, read_text, user_path

_SERVICE_STORE = Path("/usr/share/ollama/.ollama/models")  # Of the installer for Linux.
_TREES = ("manifests-v2", "manifests")  # Ollama looks for a name in this order.
_OWN_HOSTS = ("ollama.com", "registry.ollama.ai")
_WEIGHTS = "application/vnd.ollama.image.model"
_DIGEST = re.compile(r"sha256[:-]([0-9a-f]{64})")
_BROKEN = (OSError, ThinkchatError, ValueError, TypeError, KeyError, AttributeError, RecursionError)
# What Ollama's llama/compat rewrites while it loads a file, and llama.cpp alone refuses.
_OWN_ARCHITECTURES = (
    "gptoss", "olmo3", "glm4moelite", "nemotron_h_omni", "qwen25vl", "deepseekocr", "glmocr",
    "mllama",
)  # fmt: skip
_OWN_TENSOR = re.compile(  # Vision, audio and draft weights in the same file, and other names.
    r"(v|a|mm|mtp|model\.vision_tower)\.|blk\.\d+\.(ssm_dt$|attn_g\.|ffn_latent_in\.)"
)


def stores() -> list[Path]:
    if chosen := os.environ.get("OLLAMA_MODELS", "").strip().strip("\"'"):
        return [user_path(chosen)]
    return [user_path("~/.ollama/models"), _SERVICE_STORE]


def models_in(store: Path) -> Iterator[tuple[str, Path]]:
    """Each name as `ollama list` spells it, with the blob of its weights."""
    for tree in _TREES:
        with suppress(OSError):
            for manifest in sorted(store.glob(f"{tree}/*/*/*/*")):
                for blob in _weights(store, manifest):
                    yield _name(*manifest.parts[-4:]), blob


def is_blob(path: Path) -> bool:
    return bool(_DIGEST.fullmatch(path.name))


def has_own_layout(architecture: str, keys: Collection[str], tensors: Collection[str]) -> bool:
    """Whether only Ollama can load a model with these keys, less their prefix, and tensors."""
    return (
        architecture in _OWN_ARCHITECTURES
        or any(map(_OWN_TENSOR.match, tensors))
        or (architecture == "gemma3" and "attention.layer_norm_rms_epsilon" not in keys)
        or (architecture == "lfm2" and "token_embd_norm.weight" not in tensors)
    )


def name_of(blob: Path) -> str | None:
    found = (name for name, path in models_in(blob.parent.parent) if path.name == blob.name)
    return next(found, None)


def _name(host: str, owner: str, name: str, tag: str) -> str:
    if host not in _OWN_HOSTS:
        return f"{host.replace('%3A', ':')}/{owner}/{name}:{tag}"
    return f"{name}:{tag}" if owner == "library" else f"{owner}/{name}:{tag}"


def _weights(store: Path, manifest: Path) -> Iterator[Path]:
    """A manifest's blobs. It can list a variant for each runner, of which few are downloaded."""
    with suppress(*_BROKEN):
        document = _document(manifest)
        variants = document.get("manifests") or [document]
        for variant in sorted(variants, key=lambda listed: listed.get("runner") != "llamacpp"):
            with suppress(*_BROKEN):
                layers = variant.get("layers") or _document(_blob(store, variant))["layers"]
                # A cloud model has none, and llama.cpp finds the parts of a split one by name.
                (weights,) = (layer for layer in layers if layer["mediaType"] == _WEIGHTS)
                yield _blob(store, weights)


def _document(path: Path) -> Any:
    return json.loads(read_text(path, MB)) if path.is_file() else {}  # A pipe would block.


def _blob(store: Path, entry: dict[str, str]) -> Path:
    if not (match := _DIGEST.fullmatch(entry["digest"])):
        raise ValueError("not a digest")
    return store / "blobs" / f"sha256-{match[1]}"
