"""The known ids come from the `tokenizers` library, the continuations from reference.py."""

from contextlib import closing

import gguf
import numpy as np
import pytest
from llama_cpp import Llama

from tests.models import reference
from tests.models.samples import CONFIG, SENTENCEPIECE, random_weights, weights_repo
from thinkchat.core.settings import Sampling
from thinkchat.models import catalogue
from thinkchat.models.header import read_header
from thinkchat.models.pull import pull
from thinkchat.support.errors import ThinkchatError

REPO = "acme/Tiny"
SCALED = {"factor": 4.0, "original_max_position_embeddings": 64}
LLAMA3 = {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0} | SCALED


def convert(hub, files, quant="F16", report=lambda progress: None):
    hub.repos[REPO] = files
    return pull(REPO, quant, report)


def load(path, **options):
    return closing(
        Llama(str(path), n_ctx=64, n_threads=1, n_threads_batch=1, verbose=False, **options)
    )


@pytest.fixture(scope="module")
def real(smollm2):
    with load(smollm2) as model:
        yield model


@pytest.mark.parametrize(
    ("text", "ids"),
    [
        ("Hello, world!", [19556, 28, 905, 17]),
        ("It's 2048 or 3.14", [1589, 506, 216, 34, 32, 36, 40, 355, 216, 35, 30, 33, 36]),
        ("def f():\n    return 1\n\n", [1604, 275, 3734, 472, 1003, 216, 33, 1116]),
        ("naïve 日本 🙂", [3546, 46494, 17097, 241, 115, 40993, 47526]),
        ("<|im_start|>user\nHi<|im_end|>", [1, 4093, 198, 26843, 2]),
    ],
)
def test_known_token_ids(real, text, ids):
    assert real.tokenize(text.encode(), special=True) == ids


def test_known_greedy_continuation(real):
    prompt = "<|im_start|>user\nWhat is the capital of France?<|im_end|>\n<|im_start|>assistant\n"
    reply = real.create_completion(prompt, max_tokens=7, temperature=0)
    assert reply["choices"][0]["text"] == "The capital of France is Paris."


def test_sentencepiece_token_ids(hub):
    with load(convert(hub, weights_repo()), vocab_only=True) as model:
        assert model.tokenize(b"hello hell") == [1, 266, 268, 270]
        assert model.tokenize("ell oé\n".encode()) == [1, 259, 260, 270, 264, 198, 172, 13]


@pytest.mark.parametrize(
    ("changes", "kind"),
    [
        ({}, "BF16"),
        ({"tie_word_embeddings": False}, "F16"),
        ({"head_dim": 32}, "F32"),
        ({"model_type": "smollm3"}, "BF16"),
        ({"rope_scaling": LLAMA3}, "BF16"),
        ({"rope_scaling": {"rope_type": "linear", "factor": 4.0}}, "BF16"),
        ({"rope_scaling": {"rope_type": "yarn"} | SCALED}, "BF16"),
        ({"rope_parameters": {"rope_type": "default", "rope_theta": 50.0}}, "BF16"),
    ],
    ids=str,
)
def test_the_gguf_computes_what_the_weights_define(hub, changes, kind):
    config, ids = CONFIG | changes, list(range(5, 280, 7))
    with load(convert(hub, weights_repo(config, kind)), logits_all=True) as model:
        model.eval(ids)
        scores = model.scores[len(ids) - 1]
    expected = reference.logits(config, random_weights(config), ids)
    np.testing.assert_allclose(scores, expected, atol=0.05)


@pytest.mark.parametrize(("asked", "got"), [(None, "Q8_0"), ("q4_0", "Q4_0")])
def test_quantises_in_silence_and_keeps_only_the_result(hub, capfd, asked, got):
    seen = []
    path = convert(hub, weights_repo(), asked, seen.append)
    types = {tensor.name: tensor.tensor_type.name for tensor in gguf.GGUFReader(path).tensors}
    assert types["blk.1.attn_q.weight"] == got
    assert any(each.stage == "Quantising" and 0 < each.done < each.total for each in seen)
    files = catalogue.models_folder().rglob("*")
    assert [file for file in files if file.is_file() and file.suffix != ".lock"] == [path]
    assert capfd.readouterr() == ("", "")


@pytest.mark.parametrize("stated", ["T", [{"name": "default", "template": "T"}], None])
def test_template_and_sampling_defaults_travel_along(hub, stated):
    files = weights_repo(
        tokenizer_config={"chat_template": stated, "bos_token": "<s>"},
        generation_config={"temperature": 0.6, "top_p": 0.95, "top_k": 20},
    )
    header = read_header(convert(hub, files | ({} if stated else {"chat_template.jinja": b"T"})))
    assert (header.chat_template, header.bos_token, header.eos_token) == ("T", "<s>", "</s>")
    assert header.sampling == Sampling(temperature=0.6, top_p=0.95, top_k=20)


@pytest.mark.parametrize(
    ("config", "tokenizer", "message"),
    [
        ({"model_type": "gpt2"}, {}, "architecture is gpt2"),
        ({"quantization_config": {"bits": 4}}, {}, "already quantised"),
        ({"attention_bias": True}, {}, "attention_bias"),
        ({"rope_scaling": {"rope_type": "dynamic"}}, {}, "rope scaling"),
        ({"rope_scaling": {"rope_type": "llama3"}}, {}, "malformed"),
        ({"max_position_embeddings": "long"}, {}, "max_position_embeddings"),
        ({"model_type": "smollm3", "no_rope_layers": [0, 1, 1, 1]}, {}, "every fourth"),
        ({"vocab_size": 100}, {}, "more tokens"),
        ({}, {"model": {"type": "Unigram"}}, "Unigram"),
        ({}, {"normalizer": {"type": "Lowercase"}}, "neither"),
        ({}, {"pre_tokenizer": {"type": "ByteLevel"}}, "unknown way"),
    ],
)
def test_refusals_come_before_the_weights(hub, config, tokenizer, message):
    with pytest.raises(ThinkchatError, match=message):
        convert(hub, weights_repo(config, tokenizer=SENTENCEPIECE | tokenizer))
    assert all(path.endswith(".json") for path in hub.downloaded())
    assert catalogue.unfinished() == []


def test_an_unknown_quantisation_lists_the_known_ones(hub):
    with pytest.raises(ThinkchatError, match="Q4_K_M"):
        convert(hub, weights_repo(), "Q9")
    assert hub.downloads == []


@pytest.mark.parametrize(("length", "message"), [(20, "not a safetensors"), (-2, "truncated")])
def test_damaged_weights(hub, length, message):
    files = weights_repo()
    files["model-1.safetensors"] = files["model-1.safetensors"][:length]
    with pytest.raises(ThinkchatError, match=message):
        convert(hub, files)
    assert catalogue.installed() == catalogue.unfinished() == []


@pytest.mark.parametrize("stage", ["Converting", "Quantising"])
def test_an_interrupted_conversion_keeps_only_the_download(hub, stage):
    def interrupt(progress):
        if progress.stage == stage and progress.done:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        convert(hub, weights_repo(), "Q8_0", interrupt)
    assert list(catalogue.models_folder().rglob("*.gguf")) == []
    hub.downloads.clear()
    assert convert(hub, weights_repo(), "Q8_0").exists()
    assert hub.downloads == []


def test_a_dying_quantiser_is_one_message(hub, monkeypatch, tmp_path):
    worker = tmp_path / "worker.py"
    worker.write_text("import os; print('no memory', flush=True); os.kill(os.getpid(), 9)")
    monkeypatch.setattr("thinkchat.models.convert.recipe.WORKER", worker)
    with pytest.raises(ThinkchatError, match=r"Quantising to Q8_0 failed.*no memory"):
        convert(hub, weights_repo(), "Q8_0")
    assert catalogue.installed() == []
