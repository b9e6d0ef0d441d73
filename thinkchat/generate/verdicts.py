"""What a policy is, and what it can tell a generation."""

from collections.abc import Callable
from typing import Any

from thinkchat.backends.events import Notice
from thinkchat.backends.protocol import Backend
from thinkchat.core.messages import Author
from thinkchat.core.reply import FinishReason, Firing, ReasoningEnd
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
    """Go back to the end of what was passed on, add this line to the reasoning, and go on.

    With a `cause`, the reasoning is then closed, and `notice` says why. `answer` starts the answer.
    The line is a paragraph of its own if it closes the reasoning, unless a rule has `fired`.
    """

    line: str
    cause: ReasoningEnd | None = None
    notice: str = ""
    author: Author = "thinkchat"
    answer: str = ""
    fired: Firing | None = None


class Restart(Record, frozen=True):
    """End this pass, and go on in another."""


class Pause(Record, frozen=True):
    """End this pass, leave the backend to the policies, and then go on from the same point."""


Command = Stop | Restart | Splice | Pause  # No splice is lost, unless the reply stops.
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

    def shape(self, request: Request) -> Request:
        """The request for the pass that begins now."""
        return request

    def watch(self, event: Event, reply: ReplyBuilder) -> Verdict:
        raise NotImplementedError

    async def during_pause(self) -> None:
        """A pass is over, and the thought will go on in another."""

    async def finish(self) -> None:
        """The reply is over: report what is still under way."""

    def abandon(self) -> None:
        """The generation has ended, perhaps early: drop what is still under way."""
