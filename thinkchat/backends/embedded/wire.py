"""What the parent asks of the engine's process."""

from dataclasses import dataclass

from thinkchat.prompt.builder import Prompt
from thinkchat.prompt.dialect import Dialect
from thinkchat.turn import Sampling


@dataclass(frozen=True)
class Load:
    path: str
    context: int
    gpu_layers: int
    threads: int | None
    checkpoint_bytes: int
    snapshot_bytes: int


@dataclass(frozen=True)
class Order:
    """A generation; or, with `warm_until`, only the reading of the prompt up to that offset."""

    prompt: Prompt
    dialect: Dialect
    sampling: Sampling
    budget: int | None = None
    conversation: str | None = None
    warm_until: int | None = None
