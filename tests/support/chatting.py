"""Sessions, commands and scripted replies for tests above the backends."""

import contextlib
import json
import os
import subprocess
import sys

from tests.backends.remote.support import RAW, decode, llama_routes
from tests.support.scripted_server import ScriptedServer, raw_stream
from tests.support.templates import THINKING
from thinkchat.chat.preset import BASELINE
from thinkchat.chat.session import Session
from thinkchat.config import load_config
from thinkchat.store.conversations import Store
from thinkchat.turn import Sampling, Settings, Source

COMMAND = (
    [os.environ["THINKCHAT_UNDER_TEST"]]
    if "THINKCHAT_UNDER_TEST" in os.environ
    else [sys.executable, "-m", "thinkchat"]
)


def embedded(model, **options):
    return Source(str(model), template=str(THINKING), threads=1, **{"ctx": 1024} | options)


def flags(model):
    return ["--model", str(model), "--template", str(THINKING), "--threads", "1", "--ctx", "1024"]


def thinkchat(*arguments, stdin="", status=0, cwd=None):
    done = subprocess.run(
        [*COMMAND, *map(str, arguments)],
        input=stdin,
        capture_output=True,
        text=True,
        cwd=cwd,
        timeout=300,
    )
    assert done.returncode == status, done.stderr
    assert "Traceback" not in done.stderr
    return done


def as_json(*arguments, **options):
    return json.loads(thinkchat(*arguments, "--json", **options).stdout)


def new_session(source, history="template", **sampling):
    settings = Settings(history=history, sampling=Sampling(**{"seed": 1} | sampling), source=source)
    return Session(Store(), load_config(), settings)


@contextlib.asynccontextmanager
async def session_on(source, **options):
    session = new_session(source, **options)
    try:
        yield session
    finally:
        await session.close()
        session.store.close()


async def say(session, text, preset=BASELINE, **options):
    (turn,) = session.send(text, [preset], **options)
    await turn.run()
    return turn.message


def scripted_model(reply):
    """A llama-server whose completion of a prompt is `reply(prompt)`: chunks, or a response."""

    def complete(received):
        prompt = received.body["prompt"]
        result = reply(prompt if isinstance(prompt, str) else decode(prompt))
        return raw_stream(*result) if isinstance(result, list) else result

    return ScriptedServer(llama_routes() | {RAW: complete})


def thinks_then_answers(thought, answer):
    def reply(prompt):
        closed = "</think>" in prompt.rpartition("assistant\n")[2]
        return [answer] if closed else [thought, "\n</think>\n\n", answer]

    return reply
