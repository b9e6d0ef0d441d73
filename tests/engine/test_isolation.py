"""No request ends or stalls another."""

import asyncio
import json

import gguf
import pytest

from tests.backends.remote.support import request, run
from tests.engine import fragile_worker
from tests.engine.rig import Rig
from tests.support.templates import THINKING
from tests.support.tiny_models import write_dense
from thinkchat.backends.embedded import EmbeddedBackend
from thinkchat.core.config import Config
from thinkchat.core.prefill import Prefill
from thinkchat.core.settings import Source
from thinkchat.engine import client, tokenizer

SHORT = request(temperature=0, max_tokens=3)


@pytest.fixture
async def engine(tmp_path, monkeypatch):
    """Its tokeniser's pattern is one of those that llama.cpp matches by recursion."""
    add = gguf.GGUFWriter.add_tokenizer_pre
    monkeypatch.setattr(gguf.GGUFWriter, "add_tokenizer_pre", lambda self, _: add(self, "tekken"))
    monkeypatch.setattr(client, "WORKER", fragile_worker.__name__)
    write_dense(str(path := tmp_path / "tiny.gguf"), THINKING.read_text())
    backend = EmbeddedBackend(Source(str(path), ctx=1024, threads=1), Config())
    await backend.open()
    first = backend.process
    yield backend
    assert (await run(backend, SHORT)).usage.generated == 3
    assert backend.process is first
    await backend.close()


def with_schema(schema):
    return request(Prefill(closed=True), seed=1, max_tokens=60).replace(schema=schema)


@pytest.mark.parametrize("kind", ["integer", "number"])
async def test_bounds_of_64_bits_and_beyond_hold_to_the_last_digit(engine, kind):
    for low, high in [(-(2**63), 2**63 - 1), (0, 2**64)]:
        asked = with_schema({"type": kind, "minimum": low, "maximum": high})
        for number in (low, high):
            turn = await run(engine, asked.replace(prefill=Prefill(answer=str(number))))
            assert turn.error is None
        for number in (low - 1, high + 1):
            assert (await run(engine, asked.replace(prefill=Prefill(answer=str(number))))).error
        assert low <= json.loads((await run(engine, asked)).answer) <= high


async def test_a_schema_that_cannot_be_enforced_is_refused(engine):
    turn = await run(engine, with_schema({"type": "integer", "minimum": 2**200}))
    assert "cannot be enforced" in turn.error
    properties = {f"key{number}": {"type": "string"} for number in range(10_000)}
    turn = await run(engine, with_schema({"type": "object", "properties": properties}))
    assert "10,000 properties, and the limit is 5,000" in turn.error


async def test_a_panic_fails_only_its_own_request(engine):
    seeds = fragile_worker.PANICS_WHEN_PREPARED, fragile_worker.PANICS_WHEN_SAMPLED
    asked = [*(request(seed=seed) for seed in seeds), SHORT]
    prepared, sampled, sound = await asyncio.gather(*(run(engine, one) for one in asked))
    assert "Panic: while prepared" in prepared.error
    assert "Panic: while sampled" in sampled.error
    assert sound.usage.generated == 3


async def test_others_go_on_while_one_is_prepared_and_it_can_be_stopped(engine):
    stop = asyncio.Event()
    slow = asyncio.create_task(run(engine, request(seed=fragile_worker.NEVER_READY), stop))
    for _ in range(2):
        assert (await run(engine, SHORT)).usage.generated == 3
    stop.set()
    assert (await slow).finished.reason == "cancelled"


async def test_one_endless_word_is_counted_and_refused(engine):
    assert await engine.count_tokens("a" * 1_000_000) == 1_000_000
    assert "the context holds 1,024" in (await run(engine, request(text="a" * 1_000_000))).error


@pytest.mark.parametrize("model", ["smollm2", "sliding"])
@pytest.mark.parametrize("text", ["It is so,  then.\n\n", "x=1\n", "<|im_start|>1<think>"])
def test_a_long_text_is_tokenised_in_pieces_as_it_is_whole(request, monkeypatch, model, text):
    own = Rig(request.getfixturevalue(model)).tokenizer
    whole = own.encode(text * 40)
    monkeypatch.setattr(tokenizer, "_LONGEST_TEXT", 50)
    assert own.encode(text * 40) == whole
