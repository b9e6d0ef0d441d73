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


class Rule(Record, frozen=True, omit_defaults=True):
    """Where the model writes a match of `when` in its thought, `write` takes that place.

    It waits for `after` reasoning tokens, and fires at most `times` times. With `close`, the
    thought then ends. With no `when`, it fires at a sentence's end, every `after` tokens.
    """

    when: str = ""
    after: Annotated[int, Meta(ge=0)] = 0
    times: Annotated[int, Meta(ge=1, le=1000)] | None = None
    write: str = ""
    close: bool = False


class Preset(Record, frozen=True):
    """A prefill with its budget and sampling. With no name, it is what the user has typed.

    With `exit_when_sure`, the reasoning ends when a probe, which appends `cue`, is that confident
    and the last `agree` probes give one answer; or else when the last `settle` probes do.
    With `json`, the answer is one JSON object or array.

    Each label of `form` starts a line of the thought. The words in `avoid` do not occur in it, or
    are `avoid_by` logits less likely. `answer_after` starts the answer after a finished thought.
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
    form: tuple[str, ...] = ()
    avoid: tuple[str, ...] = ()
    avoid_by: Annotated[float, Meta(ge=0, le=100)] | None = None
    answer_after: str = ""
    rules: tuple[Rule, ...] = ()

    @property
    def steers(self) -> bool:
        """Whether it changes a reply while that is written, other than by ending the thought."""
        return bool(self.rules or self.form or self.avoid or self.answer_after)

    @property
    def label(self) -> str:
        if not (self.name or self.prefill) and self.budget is not None:
            return f"budget {self.budget}"
        if not (self.name or self.prefill) and self.exit_when_sure is not None:
            return f"sure at {self.exit_when_sure:g}"
        return self.name or self.kind

    @property
    def kind(self) -> str:
        if self.prefill:
            return self.prefill.kind
        if self.steers:
            return "rules"
        return "baseline" if self.exit_when_sure is None else "auto"

    @property
    def primes(self) -> bool:
        """Whether a reply with it differs from the baseline."""
        ends_early = self.budget is not None or self.exit_when_sure is not None
        return bool(self.prefill) or ends_early or self.json or self.steers

    @property
    def blanks(self) -> list[str]:
        """The names of its {{fields}}."""
        texts = [self.prefill.reasoning, self.prefill.answer, self.wrap_up, self.answer_after]
        texts += [*self.form, *self.avoid, *(rule.write for rule in self.rules)]
        return list(dict.fromkeys(name for text in texts for name in _FIELD.findall(text)))

    def filled(self, values: Mapping[str, str]) -> "Preset":
        if missing := [name for name in self.blanks if name not in values]:
            raise ThinkchatError(
                f"The preset {self.name} needs a value: add --field {missing[0]}=TEXT."
            )

        def fill(text: str) -> str:
            return _FIELD.sub(lambda match: values[match[1]], text)

        old = self.prefill
        return self.replace(
            prefill=Prefill(fill(old.reasoning), old.closed, fill(old.answer)),
            wrap_up=fill(self.wrap_up),
            form=tuple(map(fill, self.form)),
            avoid=tuple(map(fill, self.avoid)),
            answer_after=fill(self.answer_after),
            rules=tuple(rule.replace(write=fill(rule.write)) for rule in self.rules),
        )


BASELINE = Preset()
