"""Choosing a model by a name, a path or a URL."""

import threading
from functools import partial

import pytest

from tests.models.samples import gguf_bytes
from tests.support.chatting import scripted_model
from tests.support.other_programs import ollama_model, put
from tests.tui.driver import scripted
from thinkchat.backends.pool import Pool
from thinkchat.core.config import Config, Profile
from thinkchat.core.settings import Source
from thinkchat.engine import resident
from thinkchat.engine.devices import Memory
from thinkchat.models import elsewhere
from thinkchat.tui.commands.models import Models
from thinkchat.tui.screens.picker import Picker


@pytest.fixture
def blobs(user):
    return {
        tag: ollama_model(
            user / ".ollama/models", f"ollama.com/library/qwen/{tag}", gguf_bytes(tag)
        )
        for tag in ("8b", "8b-Coder")
    }


def choose(driver, name):
    driver.app.attempt(partial(Models(driver.app, driver.workspace).choose_model, name))


async def test_a_name_that_means_one_model_needs_no_picker(user, blobs):
    file = put(user / "my models/m.gguf", gguf_bytes())
    with scripted_model(lambda _: ["ok"]) as other:
        async with scripted() as driver:
            workspace = driver.workspace
            workspace.config = workspace.config.replace(profiles={"work": Profile(other.url)})
            for name, source in {
                "qwen:8b": Source(str(blobs["8b"])),
                "coder": Source(str(blobs["8b-Coder"])),
                " ~/my models/m.gguf ": Source(str(file)),
                "work": Source(profile="work"),
                other.url: Source(url=other.url),
            }.items():
                choose(driver, name)
                await driver.until(lambda source=source: driver.session.settings.source == source)
                assert driver.app.screen is driver.chat


async def test_any_other_name_filters_the_picker(blobs):
    async with scripted() as driver:
        choose(driver, "QWEN")
        await driver.see("QWEN", "qwen:8b ", "qwen:8b-Coder")
        assert "Pick a GGUF" not in driver.text
        await driver.press("down", "enter")
        await driver.until(lambda: driver.session.settings.source.model == str(blobs["8b-Coder"]))
        choose(driver, "no such thing")
        await driver.see("no such thing", "Nothing matches")


@pytest.mark.parametrize(
    ("memory", "verdict"),
    [
        (Memory(10**10), "fits in memory"),
        (Memory(10**10, ("GPU",), 10**10), "fits on the GPU"),
        (Memory(0), "more memory"),
    ],
)
async def test_the_picker_says_what_fits(user, dense, monkeypatch, memory, verdict):
    put(user / ".cache/llama.cpp/tiny.gguf", dense.read_bytes())
    monkeypatch.setattr(resident, "free_memory", lambda: memory)
    async with scripted() as driver:
        choose(driver, "")
        await driver.see("tiny", verdict)


async def test_the_memory_of_the_loaded_model_counts_as_free(dense):
    pool = Pool(Config())
    assert pool.memory() is None
    await pool.open(Source(str(dense)))
    assert pool.memory().cpu_free > 0
    await pool.close()
    assert pool.memory() is None


async def test_enter_waits_for_a_slow_search(blobs, monkeypatch):
    done, found = threading.Event(), elsewhere.found_models()
    monkeypatch.setattr(elsewhere, "found_models", lambda: done.wait(60) and found)
    async with scripted() as driver:
        choose(driver, "")
        await driver.see("Pick a GGUF")
        await driver.type("coder")
        await driver.see("Looking…")
        await driver.press("enter")
        done.set()
        await driver.until(lambda: driver.session.settings.source.model == str(blobs["8b-Coder"]))


async def test_a_bad_file_or_url_leaves_the_model_as_it_was(user):
    put(user / "bad.gguf", b"not a model")
    async with scripted() as driver:
        before = driver.session.settings.source
        for count, name in enumerate(["~/bad.gguf", "http://"], 1):
            choose(driver, name)
            await driver.until(lambda count=count: len(driver.app._notifications) == count)
        file_error, url_error = (each.message for each in driver.app._notifications)
        assert "bad.gguf is not a GGUF" in file_error
        assert "http://" in url_error
        assert driver.session.settings.source == before
        assert not isinstance(driver.app.screen, Picker)
