"""What the generation path needs from an engine or a server."""

import asyncio
from collections.abc import AsyncGenerator, Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Protocol

from thinkchat.backends.events import Event, Progress
from thinkchat.core.request import Request
from thinkchat.support.errors import Unsupported

if TYPE_CHECKING:
    from thinkchat.engine.devices import Memory
    from thinkchat.prompt.builder import PromptBuilder
    from thinkchat.prompt.dialect import Dialect

CONTEXT_FULL = "The context is full. Raise --ctx for longer replies."


class CannotPrefill(Unsupported):
    """No route would keep this prefill."""


class CannotSee(Unsupported):
    """The model takes no images, or none beside this prefill."""


@dataclass(frozen=True)
class Capabilities:
    """What an open backend can do. `builder` is None where the server renders the prompt."""

    model: str
    place: str  # The device, or the server's software and host.
    route: str
    context: int | None = None
    builder: "PromptBuilder | None" = None
    no_prefill: str | None = None  # Why a prefill is refused, with the remedy.
    no_probes: str | None = None  # The same for probes, where a prefill would work.
    no_images: str | None = None  # Why the model cannot see them, where that is known.
    lanes: int = 1  # Requests that can run at once.
    lane_bytes: int = 0  # What each takes of the memory, even while it is idle.
    takes_all_cores: bool = False  # Then any other work on this machine slows the model.
    memory: "Memory | None" = None  # What was free before the model was loaded.
    enforces_schemas: bool = False
    takes_schemas: bool = False  # A raw route does, for a pass that starts with the answer.
    waits: bool = False  # From a request's `reasoning_limit` on, it writes no token ahead.
    warms: bool = False
    warms_draft: bool = False
    notices: tuple[str, ...] = ()
    revision: str = ""  # What a server tells of its model's file and default sampling.

    @property
    def dialect(self) -> "Dialect | None":
        return self.builder.dialect if self.builder else None

    @property
    def may_think_unannounced(self) -> bool:
        """Whether only a closing marker might show that a reply began with reasoning."""
        if not (dialect := self.dialect):  # The server's prompt may have opened a block.
            return True
        return not (dialect.opened or dialect.off) and (dialect.reasons or bool(dialect.unproven))


class Backend(Protocol):
    """An engine or a server. A method that fails raises ThinkchatError, and leaves it usable."""

    async def open(self) -> Capabilities:
        """Load or probe on the first call, and again after a failure. Safe to call at once."""

    def generate(self, request: Request, stop: asyncio.Event) -> AsyncGenerator[Event, None]:
        """Ends with Finished, soon after `stop` is set, too. A warm-up yields to it."""

    async def warm(self, request: Request, report: Callable[[Progress], None]) -> None:
        """Read ahead the part of this prompt that is settled. Cancel the task to stop.

        The last message is the draft, which may be empty.
        """

    async def measure(self, request: Request) -> int | None:
        """The prompt's length in tokens, if it can be counted."""

    async def count_tokens(self, text: str) -> int | None: ...

    async def token_to_bias(self, text: str) -> int | None:
        """The id of a text that is one token, if a request's `logit_bias` takes effect here."""

    async def models(self) -> list[str]:
        """The names that `Source.model` can take here."""

    async def forget(self, conversation: str) -> None:
        """Drop what is held for a deleted conversation."""

    async def close(self) -> None: ...
