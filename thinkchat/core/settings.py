"""What a conversation is held with: the model, its sampling and the system text."""

import json
from collections.abc import Mapping
from datetime import date
from typing import Annotated, Any, Literal, Self, TypeVar

import msgspec
from msgspec import Meta, field, structs

from thinkchat.support.records import Record, RecordError

HistoryMode = Literal["template", "exact"]
CacheType = Literal["f16", "q8_0", "q4_0"]
_MODEL_SPECIFIC = ("markers", "template_args", "kv_cache", "draft")
SEEDS, MOST_ALTERNATIVES = 2**32 - 1, 20
Alternatives = Annotated[int, Meta(ge=0, le=MOST_ALTERNATIVES)]


class Sampling(Record, frozen=True):
    """How tokens are picked. None leaves a value to the model's or the server's default."""

    temperature: Annotated[float, Meta(ge=0, le=100)] | None = None
    top_p: Annotated[float, Meta(ge=0, le=1)] | None = None
    top_k: Annotated[int, Meta(ge=0, le=2**31 - 1)] | None = None
    min_p: Annotated[float, Meta(ge=0, le=1)] | None = None
    repeat_penalty: Annotated[float, Meta(ge=0.01, le=100)] | None = None
    seed: Annotated[int, Meta(ge=0, le=SEEDS - 1)] | None = None
    max_tokens: Annotated[int, Meta(ge=1)] | None = None
    presence_penalty: Annotated[float, Meta(ge=-2, le=2)] | None = None
    frequency_penalty: Annotated[float, Meta(ge=-2, le=2)] | None = None


class Source(Record, frozen=True):
    """Which model answers: a GGUF run here, or a server when `url` or `profile` is set.

    `markers` open and close the reasoning. `template_args` is a JSON object, kept as text so that
    a source can be a dictionary's key. `draft` is auto, off or a draft model.
    """

    model: str | None = None
    url: str | None = None
    profile: str | None = None
    template: str | None = None
    route: str | None = None
    ctx: Annotated[int, Meta(ge=16, le=2**31 - 1)] | None = None
    gpu_layers: Annotated[int, Meta(ge=-1, le=100_000)] | None = None
    threads: Annotated[int, Meta(ge=1, le=512)] | None = None
    kv_cache: CacheType | None = None
    markers: tuple[str, str] | None = None
    template_args: str | None = None
    draft: str | None = None

    @property
    def draft_model(self) -> str | None:
        return None if self.draft in ("auto", "off") else self.draft

    @property
    def remote(self) -> bool:
        return bool(self.url or self.profile)

    @property
    def model_specific(self) -> list[str]:
        """The names of the values that are set, and would be wrong for another model."""
        own = self.replace(draft=self.draft_model)
        return [name for name in _MODEL_SPECIFIC if getattr(own, name) is not None]

    def for_another_model(self) -> Self:
        return self.replace(**dict.fromkeys(self.model_specific))

    def with_model(self, name: str) -> Self:
        """One of the same server's models."""
        kept = self if self.model in (None, name) else self.for_another_model()
        return kept.replace(model=name)


def checked_markers(value: object) -> tuple[str, str]:
    match value:
        case [str(opening), str(closing)] if opening.strip() and closing.strip():
            return opening, closing
    example = '["<think>", "</think>"]'
    raise RecordError(f"must be an opening and a closing marker, such as {example}", "markers")


def template_args_text(arguments: object) -> str | None:
    """`Source.template_args` for a table, or for one that is written as JSON.

    Only the names are sorted: a template may write an inner table out in its order.
    """
    try:
        table = msgspec.json.decode(arguments) if isinstance(arguments, str) else arguments
        if isinstance(table, Mapping):
            ordered = msgspec.to_builtins({name: table[name] for name in sorted(table)})
            return json.dumps(ordered, ensure_ascii=False, allow_nan=False) if table else None
    except (msgspec.DecodeError, ValueError, RecursionError):
        pass
    raise RecordError("must be a table of values that JSON can hold", "template_args")


def template_args_table(*layers: str | None) -> dict[str, Any]:
    """The arguments in these texts. A later one's value replaces an earlier one's."""
    return {name: value for text in layers for name, value in json.loads(text or "{}").items()}


class Settings(Record, frozen=True):
    """The settings of one conversation. The date is fixed, or the cache would break at midnight.

    With `logprobs`, each token's probability is kept, and so many alternatives to it.
    """

    system: str = ""
    history: HistoryMode = "template"
    sampling: Sampling = Sampling()
    source: Source = Source()
    day: date = field(default_factory=date.today)
    probes: bool = False
    logprobs: Alternatives | None = None


_Layer = TypeVar("_Layer", Sampling, Source)


def given(layer: Sampling | Source) -> dict[str, object]:
    """The values that are set."""
    return {name: value for name, value in structs.asdict(layer).items() if value is not None}


def overlay(base: _Layer, changes: _Layer) -> _Layer:
    """`base`, with every value that `changes` sets."""
    return base.replace(**given(changes))
