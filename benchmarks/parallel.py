"""16 lanes of the default model, beside 16 slots of a llama-server that is built for this."""

from benchmarks import same_source
from thinkchat.models.catalogue import default_installed


def main() -> None:
    same_source.main(["peer", "lanes", str(default_installed() or "dense")])
