import hashlib
import json
import os

import httpx
import numpy as np
import platformdirs
import pytest

from tests.models.samples import gguf_bytes
from tests.support.other_programs import hub_model, isolate, ollama_model, put
from tests.support.servers import ollama_server
from thinkchat.backends.embedded import EmbeddedBackend
from thinkchat.core.config import Config
from thinkchat.core.settings import Source
from thinkchat.engine.devices import Memory
from thinkchat.engine.fit import verdict_on
from thinkchat.models import catalogue, ollama
from thinkchat.models.elsewhere import found_models
from thinkchat.support.errors import ThinkchatError

LIBRARY = "registry.ollama.ai/library"


@pytest.fixture(autouse=True)
def user(tmp_path, monkeypatch):
    return isolate(monkeypatch, tmp_path / "user")


def names():
    return [model.name for model in found_models()]


def test_each_program_is_found_in_its_usual_place(user, monkeypatch):
    monkeypatch.delenv("OLLAMA_MODELS")
    monkeypatch.setattr(ollama, "_SERVICE_STORE", user / "service")
    monkeypatch.setattr("sys.platform", "linux")
    store, hub = user / ".ollama/models", user / ".cache/huggingface/hub"
    paths = [
        ollama_model(store, "hf.co/org/repo/Q4_0", gguf_bytes("a")),
        ollama_model(store, f"{LIBRARY}/qwen3/0.6b", gguf_bytes("b")),
        ollama_model(user / "service", "registry.ollama.ai/ann/own/latest", gguf_bytes("c")),
        put(user / ".lmstudio/models/org/Phi-GGUF/phi-Q4_0.gguf", gguf_bytes("d")),
        put(user / ".cache/lm-studio/models/org/old/model.gguf", gguf_bytes("e")),
        put(user / ".cache/llama.cpp/org_repo_file.gguf", gguf_bytes("f")),
        hub_model(hub, "org/Big-GGUF", "Q8_0/Big-Q8_0.gguf", gguf_bytes("g")),
    ]
    assert [(model.program, model.name) for model in found_models()] == [
        ("Ollama", "hf.co/org/repo:Q4_0"),
        ("Ollama", "qwen3:0.6b"),
        ("Ollama", "ann/own:latest"),
        ("LM Studio", "org/phi-Q4_0"),
        ("LM Studio", "org/old/model"),
        ("llama.cpp", "org_repo_file"),
        ("HF cache", "org/Big-Q8_0"),
    ]
    assert [model.path for model in found_models()] == paths


@pytest.mark.parametrize(
    ("variable", "below"),
    [
        ("HF_HUB_CACHE", ""),
        ("HUGGINGFACE_HUB_CACHE", ""),
        ("HF_HOME", "hub"),
        ("XDG_CACHE_HOME", "huggingface/hub"),
        ("LLAMA_CACHE", ""),
    ],
)
def test_a_variable_moves_the_cache(user, monkeypatch, variable, below):
    hub_model(user / "moved" / below, "org/m", "m.gguf", gguf_bytes())
    assert not names()
    monkeypatch.setenv(variable, "~/moved")
    assert names() == ["org/m"]


def test_lm_studio_moves_its_home_and_its_models(user):
    put(user / ".lmstudio-home-pointer", f"{user}/studio\n".encode())
    put(user / "studio/settings.json", json.dumps({"downloadsFolder": f"{user}/disk"}).encode())
    put(user / "disk/org/a/a.gguf", gguf_bytes("a"))
    put(user / "studio/models/org/b/b.gguf", gguf_bytes("b"))
    settings = platformdirs.user_config_path("LM Studio") / "settings.json"
    put(settings, json.dumps({"downloadsFolder": f"{user}/other"}).encode())
    put(user / "other/org/c/c.gguf", gguf_bytes("c"))
    assert names() == ["org/a", "org/c", "org/b"]


def test_the_newer_manifests_of_ollama_come_first_and_can_list_variants(user):
    store = user / ".ollama/models"

    def entry(data, **fields):
        digest = hashlib.sha256(data).hexdigest()
        put(store / "blobs" / f"sha256-{digest}", data)
        return {"digest": f"sha256:{digest}", **fields}

    def manifest(*names):
        kind = "application/vnd.ollama.image.model"
        return {"layers": [entry(gguf_bytes(name), mediaType=kind) for name in names]}

    variants = [
        {"digest": "sha256:" + "0" * 64, "runner": "mlx"},
        manifest("ggml") | {"runner": "ggml"},
        entry(json.dumps(manifest("llamacpp")).encode(), runner="llamacpp"),
    ]
    for name, document in {
        "host%3A5000/ann/m/v1": manifest("own"),
        "ollama.com/library/m/latest": {"manifests": variants},
        "ollama.com/library/split/latest": manifest("1", "2"),
    }.items():
        put(store / "manifests-v2" / name, json.dumps(document).encode())
    ollama_model(store, f"{LIBRARY}/m/latest", gguf_bytes("old"))
    assert names() == ["host:5000/ann/m:v1", "m:latest"]
    assert found_models()[1].path.read_bytes() == gguf_bytes("llamacpp")


def test_a_real_ollama_lists_the_same_name(user, dense):
    with ollama_server(dense, store=user / ".ollama/models", tiny="{{ .Prompt }}") as url:
        listed = httpx.get(url + "/api/tags", trust_env=False).json()["models"]
    assert names() == [model["name"] for model in listed] == ["tiny:latest"]


def test_only_whole_chat_models_are_listed(user):
    folder = user / ".lmstudio/models/org/m"
    files = {
        "mmproj.gguf": gguf_bytes(architecture="clip"),
        "draft.gguf": gguf_bytes(architecture="eagle3"),
        "mtp-m-Q4_0.gguf": gguf_bytes("draft"),
        "lora.gguf": gguf_bytes(describe=lambda writer: writer.add_type("adapter")),
        "embed.gguf": gguf_bytes(describe=lambda writer: writer.add_causal_attention(False)),
        "cut.gguf": gguf_bytes()[:-100],
        "empty.gguf": b"",
        "m.gguf.part": gguf_bytes(),
        "half-00001-of-00002.gguf": gguf_bytes("half"),
        "m-00001-of-00002.gguf": gguf_bytes("1"),
        "m-00002-of-00002.gguf": gguf_bytes("2"),
    }
    for name, data in files.items():
        put(folder / name, data)
    (folder / "gone.gguf").symlink_to("nowhere")
    (folder / "circle").symlink_to(folder)
    os.mkfifo(folder / "pipe.gguf")
    store = user / ".ollama/models"
    ollama_model(store, f"{LIBRARY}/eyes/latest", gguf_bytes("eyes"), "projector")
    blob = ollama_model(store, f"{LIBRARY}/coming/latest", gguf_bytes("coming"))
    blob.rename(f"{blob}-partial")
    (model,) = found_models()
    assert (model.name, model.size) == ("org/m", 2 * len(gguf_bytes("1")))


def test_copies_and_older_revisions_are_listed_once(user):
    store, hub = user / ".ollama/models", user / ".cache/huggingface/hub"
    for tag in ("8b", "latest"):
        ollama_model(store, f"{LIBRARY}/m/{tag}", gguf_bytes("a"))
    put(user / ".lmstudio/models/org/m/copy.gguf", gguf_bytes("a"))
    put(catalogue.models_folder() / "own.gguf", gguf_bytes("own"))
    put(user / ".lmstudio/models/org/m/own.gguf", gguf_bytes("own"))
    hub_model(hub, "org/m", "m.gguf", gguf_bytes("old"), "a" * 40)
    newest = hub_model(hub, "org/m", "m.gguf", gguf_bytes("new"))
    assert names() == ["m:8b", "org/m"]
    assert found_models()[1].path == newest


@pytest.mark.parametrize(
    "broken",
    [
        b"",
        b"\xff\xfe\0",
        b"[]",
        b"[" * 5000,
        b'{"layers": null, "downloadsFolder": 3}',
        b'{"layers": [3], "downloadsFolder": "/\\u0000"}',
        b'{"layers": [{"mediaType": "application/vnd.ollama.image.model", "digest": "../x"}]}',
    ],
    ids=range(7),
)
def test_a_broken_manifest_or_setting_hides_nothing_else(user, broken):
    store = user / ".ollama/models"
    ollama_model(store, f"{LIBRARY}/good/latest", gguf_bytes("a"))
    put(user / ".lmstudio/models/org/b/b.gguf", gguf_bytes("b"))
    put(store / "manifests" / LIBRARY / "bad/latest", broken)
    os.mkfifo(store / "manifests" / LIBRARY / "bad/pipe")
    put(user / ".lmstudio/settings.json", broken)
    put(user / ".lmstudio-home-pointer", broken)
    assert names() == ["good:latest", "org/b"]


def test_neither_listing_nor_removing_changes_their_folders(user):
    def state():
        return {path: path.stat().st_mtime_ns for path in user.rglob("*")}

    blob = ollama_model(user / ".ollama/models", f"{LIBRARY}/m/latest", gguf_bytes("a"))
    file = put(user / ".lmstudio/models/org/b/b.gguf", gguf_bytes("b"))
    before = state()
    for name in [*names(), str(blob), str(file)]:
        with pytest.raises(ThinkchatError, match="No model is called"):
            catalogue.remove(name)
    catalogue.models_folder().mkdir(parents=True)
    (catalogue.models_folder() / "studio").symlink_to(user / ".lmstudio/models")
    with pytest.raises(ThinkchatError, match="linked folder"):
        catalogue.remove("studio/org:b")
    assert state() == before


@pytest.mark.parametrize(
    ("architecture", "tensor", "needs_ollama"),
    [
        ("gptoss", "blk.0.attn_out.weight", True),
        ("gemma4", "v.blk.0.attn_q.weight", True),
        ("qwen35", "mtp.fc.weight", True),
        ("qwen3next", "blk.0.ssm_dt", True),
        ("gemma3", "output_norm.weight", True),
        ("lfm2", "output_norm.weight", True),
        ("gpt-oss", "blk.0.attn_output.weight", False),
        ("qwen35", "blk.0.attn_gate.weight", False),
        ("qwen3next", "blk.0.ssm_dt.bias", False),
        ("lfm2", "token_embd_norm.weight", False),
    ],
)
async def test_a_blob_that_only_ollama_can_load_says_so(user, architecture, tensor, needs_ollama):
    def describe(writer):
        writer.add_tensor(tensor, np.zeros(8, np.float32))

    data = gguf_bytes(describe=describe, architecture=architecture)
    source = Source(str(ollama_model(user / ".ollama/models", f"{LIBRARY}/m/latest", data)))
    verdict = verdict_on(source, Memory(10**10), None)
    assert verdict == ("needs Ollama" if needs_ollama else "fits in memory")
    if needs_ollama:
        with pytest.raises(ThinkchatError, match="m:latest needs Ollama"):
            await EmbeddedBackend(source, Config()).open()


def test_a_blob_goes_by_its_manifest_or_else_by_its_own_name(user):
    store = user / ".ollama/models"
    blob = ollama_model(store, f"{LIBRARY}/qwen3/0.6b", gguf_bytes())
    assert catalogue.shown_name(blob, "Qwen3") == "qwen3:0.6b"
    (store / "manifests" / LIBRARY / "qwen3/0.6b").unlink()
    assert catalogue.shown_name(blob, "Qwen3") == "Qwen3"
