from contextlib import ExitStack

import pytest

from tests.support.scripted_server import ScriptedServer
from thinkchat.backends.remote.backend import RemoteBackend
from thinkchat.core.config import Config, Profile
from thinkchat.core.settings import Source


@pytest.fixture(autouse=True)
def no_key(monkeypatch):
    monkeypatch.delenv("THINKCHAT_API_KEY", raising=False)


@pytest.fixture
def serve():
    with ExitStack() as stack:
        yield lambda routes, tls=None: stack.enter_context(ScriptedServer(routes, tls))


@pytest.fixture
async def connect():
    """Makes backends from the fields of a Source, and of a Profile where one is given."""
    made = []

    def connect(url=None, profile=None, **source):
        config = Config(profiles={"p": Profile(**profile)} if profile else {})
        made.append(RemoteBackend(Source(url=url, profile=profile and "p", **source), config))
        return made[-1]

    yield connect
    for backend in made:
        await backend.close()


@pytest.fixture
def scripted(serve, connect):
    """A scripted server, and a backend whose profile points at it."""

    def scripted(routes, **profile):
        server = serve(routes)
        return server, connect(profile={"url": server.url, **profile})

    return scripted
