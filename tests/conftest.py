import pytest
from hypothesis import settings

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
