"""What a backend reports while it generates. Text events never repeat the prefill."""

from dataclasses import dataclass
from typing import Literal

from thinkchat.prompt.splitter import Piece
from thinkchat.turn import SentPrompt, Transcript, Usage


@dataclass(frozen=True)
class Notice:
    text: str


@dataclass(frozen=True)
class Prompted:
    """The prompt is on its way. Sent again when the route changes or more is known of it."""

    prompt: SentPrompt
    route: str


@dataclass(frozen=True)
class Progress:
    """Prompt tokens read so far, out of those that were not cached."""

    done: int
    total: int


@dataclass(frozen=True)
class Reasoning:
    text: str


@dataclass(frozen=True)
class Closed:
    """The reasoning is over, or there will be none."""


@dataclass(frozen=True)
class Answer:
    text: str


@dataclass(frozen=True)
class Rethought:
    """The answer text so far was reasoning: the server's prompt had opened the block."""


@dataclass(frozen=True)
class Counted:
    """The running totals of this request, after the text that they count."""

    usage: Usage


@dataclass(frozen=True)
class Finished:
    """The last event. `applied`: whether the prefill took effect, or None if that is unknown."""

    reason: Literal["stop", "length", "cancelled", "budget"]
    applied: bool | None = None
    transcript: Transcript | None = None
    tokens_per_s: float | None = None


Event = Notice | Prompted | Progress | Reasoning | Closed | Answer | Rethought | Counted | Finished


def text_event(piece: Piece) -> Reasoning | Closed | Answer:
    kind, text = piece
    return Closed() if kind == "closed" else Answer(text) if kind == "answer" else Reasoning(text)
