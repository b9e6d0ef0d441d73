"""What a generation reports, besides the events of the backend."""

from thinkchat.backends import events as backend
from thinkchat.backends.protocol import Capabilities
from thinkchat.core.logprobs import Side
from thinkchat.core.messages import Author, Part
from thinkchat.core.reply import FinishReason, Firing, Probe, ReasoningEnd
from thinkchat.generate.questions import Question
from thinkchat.support.errors import ThinkchatError
from thinkchat.support.records import Record


class Opened(Record, frozen=True):
    """The backend is ready. A reply's times count from here."""

    capabilities: Capabilities


class PartStarted(Record, frozen=True):
    """A part begins, once the one before has ended. It holds its prefill; a call comes whole."""

    part: Part


class PartDelta(Record, frozen=True):
    """More text for the part that has started."""

    side: Side
    text: str


class PartEnded(Record, frozen=True):
    """The part is over. `was_reasoning`: it came as the answer, until a marker showed otherwise."""

    was_reasoning: bool = False


class Spliced(Record, frozen=True):
    """This text has joined the reasoning, which a `cause` closes. `answer` starts the answer."""

    text: str
    cause: ReasoningEnd | None = None
    author: Author = "thinkchat"
    answer: str = ""
    fired: Firing | None = None


class Suspended(Record, frozen=True):
    """The user has paused the thought, or with `now` false, it goes on."""

    now: bool = True


class Looping(Record, frozen=True):
    """The reply has begun to repeat itself, or with `now` false, no longer does."""

    now: bool = True


class Probed(Record, frozen=True):
    """A probe has cost so many tokens, `exact` or estimated. `probe` is None if it was stopped.

    `question` is what has become known of the kind of answer that is wanted.
    """

    probe: Probe | None
    tokens: int
    exact: bool = True
    question: Question | None = None


class Ended(Record, frozen=True):
    """The last event."""

    finish: FinishReason
    error: ThinkchatError | None = None


PartEvent = PartStarted | PartDelta | PartEnded
Event = backend.Event | PartEvent | Opened | Spliced | Suspended | Looping | Probed | Ended
