"""Whether what is chosen from the header loads at once and reads a long prompt, on a real GPU.

Ballast takes the GPU's memory, all but so many GB. The models' weights are random.
"""

import asyncio
import ctypes
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from llama_cpp._ggml import libggml as ggml

from benchmarks.common import scratch_home
from benchmarks.peer import prompt
from benchmarks.same_source import FOLDER
from tests.support.sized_models import write_sized
from thinkchat.backends.embedded import EmbeddedBackend
from thinkchat.core.config import Config
from thinkchat.core.messages import Message
from thinkchat.core.reply import Reply
from thinkchat.core.request import Request
from thinkchat.core.settings import Sampling, Settings, Source
from thinkchat.engine.devices import free_memory, measure_memory
from thinkchat.engine.fit import Fit
from thinkchat.generate.generation import Generation
from thinkchat.models.header import read_header

GB = 10**9
TRIALS: list[tuple[str, float, Any]] = [
    ("dense", 24, None),
    ("dense", 4, None),
    ("dense", 4, "q8_0"),
    ("dense", 3, None),
    ("hybrid", 24, None),
    ("hybrid", 8, None),
    ("hybrid", 6, None),
    ("hybrid-27b", 24, None),
    ("gemma-4", 8, None),
    ("gpt-oss", 4, None),
    ("experts", 8, None),
    ("experts", 4, None),
]


@contextmanager
def only_free(size: float) -> Iterator[None]:
    for call in ("dev_by_type", "dev_buffer_type", "buft_alloc_buffer"):
        getattr(ggml, f"ggml_backend_{call}").restype = ctypes.c_void_p
    kind = ggml.ggml_backend_dev_buffer_type(ctypes.c_void_p(ggml.ggml_backend_dev_by_type(1)))
    spare = ctypes.c_size_t(max(1, int(measure_memory().gpu_free - size)))
    ballast = ggml.ggml_backend_buft_alloc_buffer(ctypes.c_void_p(kind), spare)
    yield
    ggml.ggml_backend_buffer_free(ctypes.c_void_p(ballast))


async def trial(source: Source) -> str:
    fit = Fit(read_header(FOLDER / source.model), source, memory := free_memory())
    chosen, backend = fit.choose(), EmbeddedBackend(source, Config())
    request = Request((Message.user(prompt(4000)),), Settings(sampling=Sampling(max_tokens=32)))
    generation, before = Generation(request, Reply()), measure_memory().gpu_free
    await generation.write(backend)
    so_far = generation.so_far
    # The engine's process took some before it asked.
    taken = memory.gpu_free - measure_memory().gpu_free
    await backend.close()
    assert not so_far.reply.error, so_far.reply.error
    loaded = so_far.capabilities.place, so_far.capabilities.context
    first = "as chosen" if loaded == (fit.place(chosen), chosen.context) else "AFTER STEPPING DOWN"
    return (
        f"{before / GB:.1f} GB free: {loaded[0]}, {loaded[1]:,} tokens, {first}; estimated "
        f"{fit.gpu_bytes(chosen) / GB:.2f} GB, took {taken / GB:.2f} GB; "
        f"{so_far.reply.timing.tokens_per_s:.0f} tokens/s"
    )


def main() -> None:
    if not measure_memory().gpu_free:
        print("Skipped: there is no GPU.")
        return
    for kind, free, cache in TRIALS:
        source = Source(str(write_sized(FOLDER, kind)), kv_cache=cache)
        with scratch_home(), only_free(free * GB):
            print(f"{kind}, {cache or 'f16'} cache, {asyncio.run(trial(source))}", flush=True)


if __name__ == "__main__":
    main()
