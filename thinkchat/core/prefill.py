"""The start of the model's turn, and presets, which name one."""

import re
from collections.abc import Mapping
from typing import Annotated

from msgspec import Meta, structs

from thinkchat.core.settings import Sampling
from thinkchat.support.errors import ThinkchatError
from thinkchat.support.records import Record

WRAP_UP = "That is enough thinking. I will give my answer now."
CUE = "**Final Answer**\n\\boxed{"
Confidence = Annotated[float, Meta(ge=0, le=1)]
Agreeing = Annotated[int, Meta(ge=1, le=10)]
_FIELD = re.compile(r"\{\{([^\W\d]\w*)\}\}")


class Prefill(Record, frozen=True):
    """The start of the model's turn, in a form that belongs to no model."""

    reasoning: str = ""
    closed: bool = False
    answer: str = ""

    def __post_init__(self) -> None:
        if self.answer:
            structs.force_setattr(self, "closed", True)

    def __bool__(self) -> bool:
        return bool(self.reasoning or self.closed)

    @property
    def kind(self) -> str:
        if self.answer:
            return "answer start"
        return "skip" if self.closed else "steer" if self.reasoning else "baseline"

    @property
    def open_text(self) -> str:
        """The text that the model goes on from. None is left after a closing marker."""
        return self.answer if self.closed else self.reasoning


class Preset(Record, frozen=True):
    """A prefill with its budget and sampling. With no name, it is what the user has typed.

    With `exit_when_sure`, the reasoning ends when a probe, which appends `cue`, is that confident
    and the last `agree` probes give one answer; or else when the last `settle` probes do.
    With `json`, the answer is one JSON object or array.
    """

    name: str = ""
    description: str = ""
    prefill: Prefill = Prefill()
    budget: Annotated[int, Meta(ge=0)] | None = None
    wrap_up: str = WRAP_UP
    sampling: Sampling = Sampling()
    exit_when_sure: Confidence | None = None
    cue: Annotated[str, Meta(min_length=1)] = CUE
    agree: Agreeing = 1
    settle: Agreeing | None = None
    json: bool = False

    @property
    def label(self) -> str:
        if not (self.name or self.prefill) and self.budget is not None:
            return f"budget {self.budget}"
        if not (self.name or self.prefill) and self.exit_when_sure is not None:
            return f"sure at {self.exit_when_sure:g}"
        return self.name or self.prefill.kind

    @property
    def kind(self) -> str:
        stops = self.exit_when_sure is not None and not self.prefill
        return "early exit" if stops else self.prefill.kind

    @property
    def primes(self) -> bool:
        """Whether a reply with it differs from the baseline."""
        ends_early = self.budget is not None or self.exit_when_sure is not None
        return bool(self.prefill) or ends_early or self.json

    @property
    def blanks(self) -> list[str]:
        """The names of its {{fields}}."""
        texts = self.prefill.reasoning, self.prefill.answer, self.wrap_up
        return list(dict.fromkeys(name for text in texts for name in _FIELD.findall(text)))

    def filled(self, values: Mapping[str, str]) -> "Preset":
        if missing := [name for name in self.blanks if name not in values]:
            raise ThinkchatError(
                f"The preset {self.name} needs a value: add --field {missing[0]}=TEXT."
            )

        def fill(text: str) -> str:
            return _FIELD.sub(lambda match: values[match[1]], text)

        old = self.prefill
        prefill = Prefill(fill(old.reasoning), old.closed, fill(old.answer))
        return self.replace(prefill=prefill, wrap_up=fill(self.wrap_up))


BASELINE = Preset()
