"""A thought under five rules that never fire, beside the same thought under none.

Uses the model that `thinkchat` would, which is SmolLM3-3B once that is pulled.
"""

import asyncio

from benchmarks.common import medians, report, scratch_home
from thinkchat.backends.pool import make_backend
from thinkchat.core.config import Config
from thinkchat.core.messages import Message
from thinkchat.core.prefill import BASELINE, Prefill, Preset, Rule
from thinkchat.core.reply import Reply
from thinkchat.core.request import Request
from thinkchat.core.settings import Sampling, Settings, Source
from thinkchat.generate.generation import Generation
from thinkchat.models.catalogue import default_installed

# Each starts as ordinary words do, so that text is searched and held back all the time.
PATTERNS = (
    r"\bthe zebra\b",
    r"(?i)\b(?:wait|but|hmm),? a zebra",
    r"\w+ zebras\b",
    r"^[^.\n]*zebra",
    r"(?<=[.!?] )Let me .* a zebra",
)
IDLE = Preset(rules=tuple(Rule(pattern, write="So") for pattern in PATTERNS))
REQUEST = Request(
    (Message.user("Explain in detail how a hash table works."),),
    Settings(sampling=Sampling(seed=1, max_tokens=64)),
    Prefill("Okay"),
)


def main() -> None:
    if not (path := default_installed()):
        print("Skipped: there is no model. Run `thinkchat models pull` first.")
        return
    with scratch_home(), asyncio.Runner() as runner:
        backend = make_backend(Source(str(path), ctx=4096), Config(snapshot_mb=0))

        def speed(preset: Preset) -> float:
            generation = Generation(REQUEST, Reply.under(preset))
            runner.run(generation.write(backend))
            reply = generation.so_far.reply
            assert not (reply.error or reply.fired or reply.closed), reply
            # By the parent's clock, since the engine's own would not show the searches.
            seconds = reply.timing.wall_s - reply.timing.first_token_s
            return (reply.usage.generated - 1) / seconds

        try:
            speed(IDLE)  # Neither side is to pay for loading.
            ruled, plain = medians(lambda: speed(IDLE), lambda: speed(BASELINE), runs=21)
        finally:
            runner.run(backend.close())
    report("Five rules that never fire, beside none", ruled, plain, "tokens/s", at_least=0.98)
