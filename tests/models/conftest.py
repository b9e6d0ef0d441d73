import pytest

from tests.models.hub import Hub


@pytest.fixture
def hub(monkeypatch):
    server = Hub()
    monkeypatch.setenv("HF_ENDPOINT", server.url)
    monkeypatch.setattr("thinkchat.models.hub.RETRY_PAUSES_S", (0, 0))
    yield server
    server.shutdown()
    server.server_close()
