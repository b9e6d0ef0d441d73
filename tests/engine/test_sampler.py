"""Sampling from a few contenders chooses what llama.cpp's chain does from the whole vocabulary."""

import numpy as np
import pytest

from tests.support.sized_models import write_sized
from thinkchat.core.settings import Sampling
from thinkchat.engine.native import Model, api
from thinkchat.engine.sampler import Sampler, highest


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    path = write_sized(tmp_path_factory.mktemp("sized"), "experts", 1, 256, 9001)
    model = Model(str(path), 256, threads=1, lanes=1)
    model.decode([(0, 0, 300)], outputs=[0])
    return model


@pytest.mark.parametrize(
    "values",
    [
        {},
        {"temperature": 0.8, "top_k": 40, "top_p": 0.95, "min_p": 0.05},
        {"temperature": 1.5, "top_k": 0, "top_p": 0.9},
        {"temperature": 1.0, "top_k": 5000},
    ],
)
def test_the_same_tokens_as_from_all_logits(model, values):
    dice, prompt = np.random.default_rng(0), [400, 9000 - 5, 500]
    ours, whole = (Sampler(model, Sampling(seed=1, **values), prompt, 3) for _ in range(2))
    favoured = dice.standard_normal(model.vocabulary_size)
    for _ in range(100):
        model.logits()[:] = favoured + 0.1 * dice.standard_normal(model.vocabulary_size)
        assert ours.sample(-1) == api.llama_sampler_sample(whole._chain, model.handle, -1)


def greedy_run(model, logits, prompt, reply_start, count, **penalties):
    sampler, written = Sampler(model, Sampling(**penalties), prompt, reply_start), []
    model.logits()[:] = logits
    for _ in range(count):
        written.append(sampler.sample(-1))
        sampler.accept(written[-1])
    return written


def test_the_repeat_penalty_is_that_of_llama_cpp(model):
    logits = np.random.default_rng(0).standard_normal(model.vocabulary_size) - 3
    prompt = [int(np.argmax(logits))]
    ours = greedy_run(model, logits, prompt, 1, 100, repeat_penalty=3.0)
    chain = api.llama_sampler_chain_init(api.llama_sampler_chain_default_params())
    penalties = api.llama_sampler_init_penalties(model.vocabulary_size, 64, 3.0, 0, 0)
    api.llama_sampler_accept(penalties, prompt[0])
    api.llama_sampler_chain_add(chain, penalties)
    api.llama_sampler_chain_add(chain, api.llama_sampler_init_greedy())
    assert ours == [api.llama_sampler_sample(chain, model.handle, -1) for _ in range(100)]


def test_presence_covers_the_whole_reply_and_none_of_the_prompt(model):
    logits = np.full(model.vocabulary_size, -9.0)
    logits[1000:1300] = np.linspace(1, 0, 300)
    written = greedy_run(model, logits, [1000, 1001, 1002], 2, 200, presence_penalty=2.0)
    assert written == [1000, 1001, *range(1003, 1201)]


def test_frequency_counts_every_use_however_long_ago(model):
    logits = np.full(model.vocabulary_size, -999.0)
    logits[[1000, 1001]] = 0.05, 0
    written = greedy_run(model, logits, [1000] * 150, 50, 102, frequency_penalty=0.1)
    assert written == [1001] * 100 + [1000, 1001]


@pytest.mark.parametrize("count", [1, 40, 2048, 3000])
@pytest.mark.parametrize("order", [np.sort, np.random.default_rng(0).permutation])
def test_the_highest_are_all_there(count, order):
    logits = order(np.random.default_rng(1).standard_normal(10_001)).astype(np.float32)
    assert set(np.argsort(-logits)[:count]) <= set(highest(logits, count))


def test_a_token_that_the_model_bans_is_only_ever_retyped(model):
    def greedy(allowed=None):
        model.logits().fill(0)
        model.logits()[[65, 66, 700]] = 8, 9, 1
        return Sampler(model, Sampling(), [], 0).sample(-1, allowed)

    assert {65, 66} <= set(model.banned)
    assert greedy() == greedy(np.ones(model.vocabulary_size, bool)) == greedy([700, 66]) == 700
    assert greedy([65, 66, 700]) == 65
