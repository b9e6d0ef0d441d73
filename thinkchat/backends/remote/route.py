"""What the raw and the chat route have in common."""

from typing import Protocol

from thinkchat.backends.events import TextEvent
from thinkchat.backends.remote.chunks import Chunk
from thinkchat.backends.remote.data import Json
from thinkchat.backends.remote.faults import ServerFault
from thinkchat.errors import Unsupported
from thinkchat.messages import Transcript
from thinkchat.records import Record
from thinkchat.reply import SentPrompt, Usage
from thinkchat.request import Request


class Unrenderable(Unsupported):
    """The template fails here on this conversation. The server may still manage."""


class Reader(Protocol):
    """Turns the chunks of one reply into text events, with the prefill left out."""

    @property
    def thinking(self) -> bool: ...

    @property
    def overrun(self) -> bool:
        """The turn is over, though the server goes on."""

    @property
    def applied(self) -> bool | None: ...

    def feed(self, chunk: Chunk) -> list[TextEvent]: ...

    def finish(self, complete: bool, at_limit: bool = False) -> list[TextEvent]:
        """Give up the text that was held back."""

    def transcript(self) -> Transcript | None: ...

    async def account(self, cached: int | None) -> SentPrompt:
        """The prompt, with what is known of it now that the reply is over."""


class HttpCall(Record, frozen=True):
    """A request that is ready to be sent. `joiner` stands inside the markers that it quotes."""

    path: str
    body: Json
    prompt: SentPrompt
    reader: Reader
    usage: Usage
    notices: tuple[str, ...]
    alternatives: int | None = None
    joiner: str = ""


class Route(Protocol):
    name: str

    async def prepare(self, request: Request) -> HttpCall:
        """Raises Unsupported if another route should be tried. A CannotPrefill gives no remedy."""

    def adapt(self, call: HttpCall, fault: ServerFault) -> bool:
        """Learn from a refusal. True if the same request is now worth preparing again."""
