import pytest

from tests.backends.remote.support import RAW, llama_routes
from tests.support.scripted_server import ScriptedServer, raw_stream
from tests.support.serving import TOOLS_TEMPLATE, serving


@pytest.fixture(scope="module")
def both():
    routes = llama_routes(TOOLS_TEMPLATE.read_text())
    with ScriptedServer(routes) as upstream, serving("--url", upstream.url) as served:
        yield upstream, served


@pytest.fixture
def upstream(both):
    """A scripted llama-server, whose prompts can be read."""
    both[0].routes[RAW] = raw_stream("ok")
    both[0].received.clear()
    return both[0]


@pytest.fixture
def served(both, upstream):
    return both[1]
