"""What `run` reports, besides the events of the backend."""

from thinkchat.backends import events as backend
from thinkchat.backends.protocol import Capabilities
from thinkchat.core.reply import FinishReason, Probe, ReasoningEnd
from thinkchat.support.errors import ThinkchatError
from thinkchat.support.records import Record


class Opened(Record, frozen=True):
    """The backend is ready. A reply's times count from here."""

    capabilities: Capabilities


class Spliced(Record, frozen=True):
    """thinkchat has added this text to the reasoning, and closed it."""

    text: str
    cause: ReasoningEnd


class Looping(Record, frozen=True):
    """The reply has begun to repeat itself, or with `now` false, no longer does."""

    now: bool = True


class Probed(Record, frozen=True):
    """`probe` is None if it was stopped. `exact`: its tokens were counted, not estimated."""

    probe: Probe | None
    tokens: int
    exact: bool = True


class Ended(Record, frozen=True):
    """The last event."""

    finish: FinishReason
    error: ThinkchatError | None = None


Event = backend.Event | Opened | Spliced | Looping | Probed | Ended
