"""Choosing a backend, importing only the one that is needed."""

from thinkchat.backends.protocol import Backend
from thinkchat.config import Config
from thinkchat.turn import Source


def make_backend(source: Source, config: Config) -> Backend:
    if source.remote:
        from thinkchat.backends.remote.backend import RemoteBackend

        return RemoteBackend(source, config)
    from thinkchat.backends.embedded.backend import EmbeddedBackend

    return EmbeddedBackend(source, config)
