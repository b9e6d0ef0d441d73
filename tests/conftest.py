import pytest
from hypothesis import settings

from tests.support.templates import THINKING
from tests.support.tiny_models import write_hybrid, write_sliding
from thinkchat.store.conversations import Store

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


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


@pytest.fixture(scope="session")
def hybrid(tmp_path_factory):
    path = tmp_path_factory.mktemp("models") / "tiny-hybrid.gguf"
    write_hybrid(str(path), THINKING.read_text())
    return path


@pytest.fixture(scope="session")
def sliding(tmp_path_factory):
    path = tmp_path_factory.mktemp("models") / "tiny-sliding.gguf"
    write_sliding(str(path), THINKING.read_text())
    return path


@pytest.fixture
def store(home):
    store = Store()
    yield store
    store.close()
