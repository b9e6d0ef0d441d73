import asyncio
import os
import signal
import sys

import pytest

from tests.backends.remote.support import request, run
from tests.support.templates import PLAIN, THINKING
from tests.support.terminal import wait_for
from thinkchat.backends import events
from thinkchat.backends.embedded import EmbeddedBackend
from thinkchat.core.config import Config
from thinkchat.core.prefill import Prefill
from thinkchat.core.settings import Source
from thinkchat.engine import client

LONG = "A long prompt, which takes many batches to read. " * 40


@pytest.fixture
async def engine():
    made = []

    def make(model, template=THINKING, **options):
        options = {"ctx": 1024, "threads": 1} | options
        source = Source(str(model), template=str(template), **options)
        made.append(EmbeddedBackend(source, Config()))
        return made[-1]

    yield make
    for backend in made:
        await backend.close()


async def test_an_answer_prefill_is_continued(engine, smollm2):
    asked = request(
        Prefill(answer="The capital of France is"),
        "Capital of France?",
        temperature=0,
        max_tokens=2,
    )
    turn = await run(engine(smollm2), asked)
    assert turn.texts == ("", " Paris.")
    assert (turn.finished.reason, turn.finished.applied, turn.usage.generated) == (
        "length",
        True,
        2,
    )
    progress = turn.all(events.Progress)[-1]
    assert progress.done == progress.total == turn.usage.prompt


async def test_a_seed_repeats_across_processes(engine, smollm2):
    asked = [request(text="Tell a story.", seed=seed, max_tokens=24) for seed in (7, 7, 8)]
    texts = [(await run(engine(smollm2), each)).texts for each in asked]
    assert texts[0] == texts[1] != texts[2]


async def test_stop_in_mid_prompt(engine, smollm2):
    backend, stop, seen = engine(smollm2), asyncio.Event(), []
    async for event in backend.generate(request(text=LONG), stop):
        seen.append(event)
        if isinstance(event, events.Progress) and event.done:
            stop.set()
    progress = [each for each in seen if isinstance(each, events.Progress)][-1]
    assert seen[-1].reason == "cancelled"
    assert progress.done < progress.total


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (None, "no model file"),
        (b"hello", "not a GGUF"),
        (slice(-5000), "cut short|truncated|incomplete"),
    ],
)
async def test_a_bad_model_file_is_named(engine, hybrid, tmp_path, content, cause):
    path = tmp_path / "bad.gguf"
    if content:
        path.write_bytes(hybrid.read_bytes()[content] if isinstance(content, slice) else content)
    error = (await run(engine(path))).error
    assert "bad.gguf" in error
    assert any(each in error for each in cause.split("|"))


async def test_a_model_that_the_engine_refuses(engine, hybrid, tmp_path):
    path = tmp_path / "odd.gguf"
    path.write_bytes(hybrid.read_bytes().replace(b"qwen35", b"qwen99"))
    assert "unknown model architecture" in (await run(engine(path))).error


async def test_a_prompt_longer_than_the_context(engine, hybrid):
    backend = engine(hybrid, ctx=128)
    assert "context holds 128" in (await run(backend, request(text=LONG))).error
    turn = await run(backend, request(Prefill(answer="x" * 90), temperature=0))
    assert turn.usage.prompt + turn.usage.generated == 128
    assert "context is full" in turn.notices


async def test_a_dead_engine_is_reported_and_restarted(engine, smollm2):
    backend, seen = engine(smollm2), []
    with pytest.raises(Exception, match="engine process died"):
        async for event in backend.generate(request(text=LONG), asyncio.Event()):
            if not seen:
                os.kill(backend.process.pid, signal.SIGKILL)
            seen.append(event)
    assert (await run(backend, request(max_tokens=1))).usage.generated == 1


@pytest.mark.parametrize("crashing", ["fast", "all"])
async def test_a_build_whose_kernels_crash(engine, hybrid, monkeypatch, crashing):
    monkeypatch.setattr(client, "WORKER", "tests.engine.misbuilt_worker")
    monkeypatch.setenv("CRASHING_KERNELS", crashing)
    backend = engine(hybrid)
    turn = await run(backend, request(max_tokens=2))
    if crashing == "all":
        assert "cannot run on this processor. Build it again with: CMAKE_ARGS=" in turn.error
    else:
        (notice,) = (await backend.open()).notices
        assert (turn.usage.generated, "runs without them" in notice) == (2, True)


async def test_a_plain_template_takes_only_an_answer(engine, hybrid):
    backend = engine(hybrid, PLAIN)
    assert "no reasoning block" in (await run(backend, request(Prefill("Hm")))).error
    turn = await run(backend, request(Prefill(answer="Hm"), max_tokens=3))
    assert turn.prompted.prompt.text.endswith("assistant\nHm")


@pytest.mark.parametrize(
    ("fits", "wanted", "place", "notice"),
    [
        (5, None, "Test GPU", None),
        (2, None, "Test GPU (2/5 layers)", "2 of 5 layers"),
        (0, None, "CPU", "0 of 5 layers"),
        (5, 3, "Test GPU (3/5 layers)", None),
    ],
)
async def test_layers_step_down_until_they_fit(
    engine, hybrid, monkeypatch, fits, wanted, place, notice
):
    monkeypatch.setattr(client, "WORKER", "tests.engine.small_gpu_worker")
    monkeypatch.setenv("LAYERS_THAT_FIT", str(fits))
    backend = engine(hybrid, gpu_layers=wanted)
    capabilities = await backend.open()
    assert capabilities.place == place
    assert [notice in each for each in capabilities.notices] == [True] * bool(notice)
    assert (await run(backend, request(max_tokens=1))).usage.generated == 1


async def test_a_failure_that_is_not_about_memory_is_told_at_once(engine, hybrid, monkeypatch):
    monkeypatch.setattr(client, "WORKER", "tests.engine.small_gpu_worker")
    monkeypatch.setenv("LAYERS_THAT_FIT", "4")
    monkeypatch.setenv("GPU_ERROR", "no kernel image")
    with pytest.raises(Exception, match=r"CUDA error: no kernel image; ggml.*--gpu-layers 0"):
        await engine(hybrid).open()


async def test_an_engine_that_ran_out_of_memory_restarts_lighter(engine, hybrid, monkeypatch):
    monkeypatch.setattr(client, "WORKER", "tests.engine.small_gpu_worker")
    monkeypatch.setenv("LAYERS_THAT_FIT", "5")
    backend, places = engine(hybrid, draft="off"), []
    for death in (signal.SIGKILL, signal.SIGUSR1, signal.SIGKILL):
        places.append((await backend.open()).place)
        os.kill(backend.process.pid, death)
        await asyncio.to_thread(wait_for, lambda: not backend.process.alive)
    assert places == ["Test GPU", "Test GPU", "Test GPU (4/5 layers)"]


async def test_a_gpu_that_tells_its_free_memory_is_not_tried_in_vain(engine, hybrid, monkeypatch):
    monkeypatch.setattr(client, "WORKER", "tests.engine.small_gpu_worker")
    monkeypatch.setenv("LAYERS_THAT_FIT", "5")
    monkeypatch.setenv("GPU_FREE", "1000")
    capabilities = await engine(hybrid).open()
    assert capabilities.place == "CPU"
    assert "0 of 5 layers" in capabilities.notices[0]


@pytest.mark.skipif(sys.platform != "linux", reason="counts the cores as Linux does")
@pytest.mark.parametrize("spare", [0, 1])
async def test_the_engine_says_whether_it_leaves_a_core_free(engine, smollm2, spare):
    if not (threads := len(os.sched_getaffinity(0)) - spare):
        pytest.skip("there is only one core")
    capabilities = await engine(smollm2, threads=threads, gpu_layers=0).open()
    assert capabilities.takes_all_cores == (not spare)
