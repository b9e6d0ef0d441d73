"""What a backend reports while it generates. Text events never repeat the prefill."""

from typing import Literal

from thinkchat.core.logprobs import Token
from thinkchat.core.messages import ToolCall, Transcript
from thinkchat.core.reply import SentPrompt, Usage
from thinkchat.support.records import Record


class Notice(Record, frozen=True):
    text: str


class Prompted(Record, frozen=True):
    """The prompt is on its way. Sent again when the route changes or more is known of it."""

    prompt: SentPrompt
    route: str


class Waiting(Record, frozen=True):
    """Nothing happens until another reply has ended."""


class Progress(Record, frozen=True):
    """Prompt tokens read so far, out of those that were not cached."""

    done: int
    total: int


class Sampled(Record, frozen=True):
    """Tokens with their probabilities, before the events for their text."""

    tokens: tuple[Token, ...]


class Transcribed(Record, frozen=True):
    """The reply so far, so that a probe can use the very tokens that the cache holds."""

    transcript: Transcript


class ReasoningDelta(Record, frozen=True):
    text: str


class Closed(Record, frozen=True):
    """The reasoning is over, or there will be none.

    `guessed`: the prompt left a block open and no marker has closed it, so Rethought may follow.
    """

    guessed: bool = False


class AnswerDelta(Record, frozen=True):
    text: str


class Called(Record, frozen=True):
    """The model has finished writing a tool call."""

    call: ToolCall


class Withheld(Record, frozen=True):
    """Raw text that is held back, since it is or may be part of a tool call."""

    text: str


class Forming(Record, frozen=True):
    """The call that is being written, or None once it has turned out broken.

    If the call becomes whole, its arguments start with these. They are never whole JSON.
    """

    call: ToolCall | None


class Miscalled(Record, frozen=True):
    """The model began a tool call that has no reading, or two. `text` is what it wrote of it."""

    text: str
    problem: str


class Rethought(Record, frozen=True):
    """The answer text so far was reasoning, as a closing marker has now shown."""


class Counted(Record, frozen=True):
    """The running totals of this request, after the text that they count.

    A generation adds `context_used`, which the totals of several passes no longer show.
    """

    usage: Usage
    context_used: int | None = None


class Finished(Record, frozen=True):
    """The last event. `applied`: whether the prefill took effect, or None if that is unknown.

    Drafts have saved `saved_s`. It is `shared` if another program used the engine meanwhile.
    """

    reason: Literal["stop", "length", "cancelled"]
    applied: bool | None = None
    transcript: Transcript | None = None
    tokens_per_s: float | None = None
    saved_s: float = 0.0
    shared: bool = False
    stop_string: str | None = None  # That of the request's which ended the answer.


TextEvent = (
    ReasoningDelta | Closed | AnswerDelta | Withheld | Forming | Called | Miscalled | Rethought
)
Event = (
    Notice | Prompted | Waiting | Progress | Sampled | Transcribed | TextEvent | Counted | Finished
)
