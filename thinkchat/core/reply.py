"""How a reply came about, and what it cost."""

from typing import Literal, Self

from thinkchat.core.messages import Transcript
from thinkchat.core.prefill import BASELINE, Prefill, Preset
from thinkchat.core.settings import Settings
from thinkchat.support.records import Record

# "interrupted" is what a reply is stored as while it streams, so a crash leaves it marked.
FinishReason = Literal["stop", "length", "cancelled", "error", "interrupted"]
ReasoningEnd = Literal["model", "turn", "prefill", "budget", "user", "sure", "loop", "rule"]


class Usage(Record, frozen=True):
    """Token counts. None is unknown; `estimated` names the counts that are not exact.

    `prefill` counts what the user wrote. `carried` counts the rest of a reply that is continued.
    `probed` counts the cues of probes and what they wrote. Of the `drafted` tokens, the `accepted`
    needed no step of their own.
    """

    prompt: int | None = None
    cached: int | None = None
    prefill: int | None = None
    generated: int | None = None
    reasoning: int | None = None
    warmed: int | None = None
    estimated: tuple[str, ...] = ()
    carried: int = 0
    probed: int = 0
    drafted: int | None = None
    accepted: int | None = None

    def with_probed(self, tokens: int, exact: bool) -> Self:
        estimated = self.estimated if exact else tuple(sorted({*self.estimated, "probed"}))
        return self.replace(probed=self.probed + tokens, estimated=estimated) if tokens else self

    def followed_by(self, later: "Usage") -> Self:
        """The totals after another pass. The prompt's figures stay those of the first."""

        def total(first: int | None, second: int | None) -> int | None:
            return None if second is None else (first or 0) + second

        inexact = {"generated", "reasoning"} & set(later.estimated)
        return self.replace(
            generated=total(self.generated, later.generated),
            reasoning=total(self.reasoning, later.reasoning),
            drafted=total(self.drafted, later.drafted),
            accepted=total(self.accepted, later.accepted),
            estimated=tuple(sorted({*self.estimated, *inexact})),
        )

    @property
    def evaluated(self) -> int | None:
        return None if self.prompt is None or self.cached is None else self.prompt - self.cached

    @property
    def answer(self) -> int | None:
        if self.generated is None or self.reasoning is None:
            return None
        return self.generated - self.reasoning

    @property
    def reuse(self) -> float | None:
        return self.cached / self.prompt if self.prompt and self.cached is not None else None


class Timing(Record, frozen=True):
    """`draft_gain` is how many times as fast drafts made the writing."""

    first_token_s: float | None = None
    wall_s: float | None = None
    tokens_per_s: float | None = None
    shared: bool = False
    draft_gain: float | None = None


class SentPrompt(Record, frozen=True):
    """What the model was given, and what it added. Offsets count characters.

    On a chat route the server renders the prompt: `text` then only lists the messages, and
    `exact` is false.
    """

    text: str
    prefill_start: int
    cached_end: int | None = None
    exact: bool = True
    generated: str = ""


class Miss(Record, frozen=True):
    """Why a prompt did not extend the one before. `hidden`: this turn did not wait for it."""

    cause: str
    explanation: str
    offset: int
    before: str
    was: str
    now: str
    tokens_lost: int | None = None
    estimated: bool = False
    hidden: bool = False


class Probe(Record, frozen=True):
    """What the model would have answered after `at` tokens of its thought, or `offset` characters.

    There is no `answer` if it had no short one. `confidence` is the geometric mean of the
    probabilities of the answer's tokens.
    """

    at: int
    offset: int
    answer: str | None = None
    confidence: float | None = None


class Firing(Record, frozen=True):
    """A place where the preset steered the thought. `number` counts its rules or labels from 0.

    The model's `replaced` text was dropped, and `length` characters at `offset` took its place.
    That was after `at` reasoning tokens.
    """

    kind: Literal["rule", "form", "avoid"]
    number: int = 0
    replaced: str = ""
    offset: int = 0
    length: int = 0
    at: int = 0


class Reply(Record, frozen=True):
    """How an assistant message came about.

    `prefill` is what the user wrote of it, and `preset` has the other rules, which continuing it
    follows too. `dropped` counts the messages that were left out of its prompt. Its last
    `waiting` calls have been neither run nor refused.
    """

    finish: FinishReason = "interrupted"
    error: str | None = None
    closed: bool = False
    prefill: Prefill = Prefill()
    preset: Preset = BASELINE
    applied: bool | None = None
    looping: bool = False
    model: str | None = None
    route: str | None = None
    settings: Settings | None = None
    context: int | None = None
    context_used: int | None = None
    dropped: int = 0
    usage: Usage = Usage()
    timing: Timing = Timing()
    fingerprint: str | None = None
    miss: Miss | None = None
    notices: tuple[str, ...] = ()
    transcript: Transcript | None = None
    reasoning_end: ReasoningEnd | None = None
    probes: tuple[Probe, ...] = ()
    logprobs: str | None = None  # As `Logprobs.packed` gives them.
    fired: tuple[Firing, ...] = ()
    waiting: int = 0

    @property
    def is_probed(self) -> bool:
        exits = self.preset.exit_when_sure is not None
        return exits or bool(self.settings and self.settings.probes)

    @classmethod
    def under(cls, preset: Preset) -> Self:
        """What is known of a reply before it starts."""
        # The text stands once, or a reply that goes on from an edit would keep what was cut out.
        return cls(prefill=preset.prefill, preset=preset.replace(prefill=Prefill()))
