"""Value types that all layers share."""

from dataclasses import dataclass, field, fields, replace
from datetime import date
from typing import Annotated, Literal, TypeVar

# Where an OpenAI-style message may hold its reasoning.
REASONING_KEYS = "reasoning_content", "reasoning", "thinking"
Role = Literal["user", "assistant"]
HistoryMode = Literal["template", "exact"]
# "interrupted" is what a reply is stored as while it streams, so a crash leaves it marked.
FinishReason = Literal["stop", "length", "cancelled", "error", "interrupted"]


@dataclass(frozen=True)
class Between:
    """The range of a number, checked wherever a record is read."""

    low: float
    high: float = float("inf")


@dataclass(frozen=True)
class Prefill:
    """The start of the model's turn, in a form that belongs to no model."""

    reasoning: str = ""
    closed: bool = False
    answer: str = ""

    def __post_init__(self) -> None:
        if self.answer:
            object.__setattr__(self, "closed", True)

    def __bool__(self) -> bool:
        return bool(self.reasoning or self.closed)

    @property
    def kind(self) -> str:
        if self.answer:
            return "answer start"
        return "skip" if self.closed else "steer" if self.reasoning else "baseline"


@dataclass(frozen=True)
class Sampling:
    """None leaves a value to the model's or the server's default."""

    temperature: Annotated[float, Between(0, 100)] | None = None
    top_p: Annotated[float, Between(0, 1)] | None = None
    top_k: Annotated[int, Between(0, 2**31 - 1)] | None = None
    min_p: Annotated[float, Between(0, 1)] | None = None
    repeat_penalty: Annotated[float, Between(0.01, 100)] | None = None
    seed: Annotated[int, Between(0, 2**32 - 2)] | None = None
    max_tokens: Annotated[int, Between(1)] | None = None


@dataclass(frozen=True)
class Source:
    """Which model answers: a GGUF run here, or a server when `url` or `profile` is set."""

    model: str | None = None
    url: str | None = None
    profile: str | None = None
    template: str | None = None
    route: str | None = None
    ctx: Annotated[int, Between(16, 2**31 - 1)] | None = None
    gpu_layers: Annotated[int, Between(-1, 100_000)] | None = None
    threads: Annotated[int, Between(1, 512)] | None = None

    @property
    def remote(self) -> bool:
        return bool(self.url or self.profile)


@dataclass(frozen=True)
class Settings:
    """What a conversation is held with. The date is fixed, or the cache would break at midnight."""

    system: str = ""
    history: HistoryMode = "template"
    sampling: Sampling = Sampling()
    source: Source = Source()
    day: date = field(default_factory=date.today)


@dataclass(frozen=True)
class Usage:
    """Token counts. None is unknown; `estimated` names the counts that are not exact."""

    prompt: int | None = None
    cached: int | None = None
    prefill: int | None = None
    generated: int | None = None
    reasoning: int | None = None
    warmed: int | None = None
    estimated: tuple[str, ...] = ()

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


@dataclass(frozen=True)
class Timing:
    first_token_s: float | None = None
    wall_s: float | None = None
    tokens_per_s: float | None = None
    shared: bool = False


@dataclass(frozen=True)
class Pin:
    """Token ids to use from `offset` on, for as long as they spell the text there.

    Generated text does not always tokenise back to the ids that it came from.
    """

    offset: int
    ids: tuple[int, ...]


@dataclass(frozen=True)
class Transcript:
    """A reply as the model saw and wrote it, from the end of the assistant header.

    `cuts` are offsets that no token may span; `template` is the fingerprint of the template
    whose spelling this is.
    """

    text: str
    template: str
    cuts: tuple[int, ...] = ()
    pins: tuple[Pin, ...] = ()


@dataclass(frozen=True)
class SentPrompt:
    """What the model was given, and what it added. Offsets count characters.

    On a chat route the server renders the prompt: `text` then only lists the messages, and
    `exact` is false.
    """

    text: str
    prefill_start: int
    cached_end: int | None = None
    exact: bool = True
    generated: str = ""


@dataclass(frozen=True)
class Miss:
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


@dataclass(frozen=True)
class Reply:
    """How an assistant message came about. `dropped` counts messages left out of its prompt."""

    finish: FinishReason = "interrupted"
    error: str | None = None
    closed: bool = False
    prefill: Prefill = Prefill()
    preset: str | None = None
    applied: bool | None = None
    wrap_up: tuple[int, int] | None = None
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


@dataclass(frozen=True)
class Message:
    """One node of a conversation. `content` and `reasoning` each include their prefill."""

    role: Role
    content: str
    reasoning: str = ""
    reply: Reply | None = None
    id: int = 0
    parent: int | None = None
    created: float = 0.0


@dataclass(frozen=True)
class Request:
    """One stretch of generation. `messages` ends with the user's message.

    `resumes` is the reply that the prefill was cut from, whose token ids are used again.
    """

    messages: tuple[Message, ...]
    settings: Settings = field(default_factory=Settings)
    prefill: Prefill = Prefill()
    budget: int | None = None
    resumes: Transcript | None = None
    conversation: str | None = None


_Record = TypeVar("_Record", Sampling, Source)


def overlay(base: _Record, changes: _Record) -> _Record:
    """`base`, with every value that `changes` sets."""
    values = {item.name: getattr(changes, item.name) for item in fields(changes)}
    return replace(base, **{name: value for name, value in values.items() if value is not None})
