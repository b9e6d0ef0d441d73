"""What a policy is, and what it can tell a generation."""

from collections.abc import Callable
from typing import Any

from thinkchat.backends.events import Notice
from thinkchat.backends.protocol import Backend
from thinkchat.core.reply import FinishReason, ReasoningEnd
from thinkchat.core.request import Request
from thinkchat.generate.events import Event, Looping, Probed
from thinkchat.generate.reply_builder import ReplyBuilder
from thinkchat.support.records import Record

CLOSING_TOKENS = 16  # More than the markers that close a reasoning take.


class Stop(Record, frozen=True):
    """End the reply. With a `notice`, that is thinkchat's doing, and `finish` is its reason."""

    finish: FinishReason | None = None
    notice: str = ""


class Splice(Record, frozen=True):
    """Add this line to the reasoning, close it, and let the model answer. `notice` says why."""

    line: str
    cause: ReasoningEnd
    notice: str = ""


class Restart(Record, frozen=True):
    """End this pass, and go on in another."""


class Pause(Record, frozen=True):
    """End this pass, leave the backend to the policies, and then go on from the same point."""


Command = Stop | Restart | Splice | Pause  # Each outranks those after it.
# None is to go on. So is an event, which is reported.
Verdict = Command | Looping | Probed | Notice | None


class Policy:
    """Watches a reply as it is written, and says whether to go on.

    The first event is Opened, once all are prepared. Between events, `say` gives a verdict.
    """

    reasoning_limit: int | None = None  # It will end the reasoning after so many tokens.
    probes = False  # It will go back to the ends of paragraphs.
    schema: dict[str, Any] | None = None  # The backend is to hold the answer to it.
    say: Callable[[Verdict], None] | None = None

    async def prepare(self, backend: Backend, request: Request) -> None:
        """Raises if it cannot work on this backend."""

    def watch(self, event: Event, reply: ReplyBuilder) -> Verdict:
        raise NotImplementedError

    async def during_pause(self) -> None:
        pass

    async def finish(self) -> None:
        """The reply is over: report what is still under way."""

    def abandon(self) -> None:
        """The generation has ended, perhaps early: drop what is still under way."""
