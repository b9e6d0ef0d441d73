"""Asks for one letter over and over, and prints each reply or error as a line."""

import asyncio
import json
import sys

from tests.backends.remote.support import request, run
from tests.support.chatting import embedded
from thinkchat.backends import events
from thinkchat.backends.embedded import EmbeddedBackend
from thinkchat.core.config import Config
from thinkchat.core.prefill import Prefill


async def main(model, letter):
    backend = EmbeddedBackend(embedded(model), Config())
    asked = request(Prefill(closed=True), f"Say {letter}.", max_tokens=60)
    while True:
        turn = await run(backend, asked.replace(logit_bias={ord(letter): 100}))
        text = "".join(delta.text for delta in turn.all(events.AnswerDelta))
        print(json.dumps({"error": turn.error, "text": text}), flush=True)
        await asyncio.sleep(0.02)


asyncio.run(main(*sys.argv[1:]))
