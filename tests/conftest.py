import os
from functools import partial

import pytest
from hypothesis import settings

from tests.support.chatting import embedded
from tests.support.servers import llama_server
from tests.support.templates import THINKING
from tests.support.tiny_models import write_dense, write_hybrid, write_sliding
from thinkchat.core.settings import Source
from thinkchat.store.conversations import Store

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")
os.environ["THINKCHAT_KEEP_ALIVE_S"] = "0"  # No engine is to outlive its test.


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    """An empty THINKCHAT_HOME, so that no test sees the user's files."""
    monkeypatch.setenv("THINKCHAT_HOME", str(tmp_path / "home"))
    return tmp_path / "home"


@pytest.fixture(scope="session")
def smollm2():
    """SmolLM2-135M as a GGUF, pulled by the product itself and kept between runs."""
    from tests.support.models import pull_smollm2

    return pull_smollm2()


def tiny_model(name, write):
    @pytest.fixture(scope="session", name=name)
    def fixture(tmp_path_factory):
        path = tmp_path_factory.mktemp("models") / f"tiny-{name}.gguf"
        write(str(path), THINKING.read_text())
        return path

    return fixture


dense = tiny_model("dense", write_dense)
hybrid = tiny_model("hybrid", write_hybrid)
headed = tiny_model("headed", partial(write_hybrid, letters=True, mtp=True))
sliding = tiny_model("sliding", write_sliding)


@pytest.fixture
def store(home):
    store = Store()
    yield store
    store.close()


@pytest.fixture(scope="module", params=["embedded", "raw", "chat"])
def source(request, smollm2):
    """SmolLM2 by each route."""
    if request.param == "embedded":
        yield embedded(smollm2)
        return
    with llama_server("9222", smollm2, THINKING) as url:
        yield Source(url=url, route=request.param)
