"""A preset: a named prefill, with what goes along with it."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Annotated

from thinkchat.errors import ThinkchatError
from thinkchat.turn import Between, Prefill, Sampling

WRAP_UP = "That is enough thinking. I will give my answer now."
_FIELD = re.compile(r"\{\{([^\W\d]\w*)\}\}")


@dataclass(frozen=True)
class Preset:
    """With no name, it is what the user has typed into the prefill editor or the flags."""

    name: str = ""
    description: str = ""
    prefill: Prefill = field(default_factory=Prefill)
    budget: Annotated[int, Between(0)] | None = None
    wrap_up: str = WRAP_UP
    sampling: Sampling = field(default_factory=Sampling)

    @property
    def label(self) -> str:
        if not (self.name or self.prefill) and self.budget is not None:
            return f"budget {self.budget}"
        return self.name or self.prefill.kind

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
        return replace(self, prefill=prefill, wrap_up=fill(self.wrap_up))


BASELINE = Preset()
