"""A chat template, rendered in the sandbox process."""

import hashlib
import json
import re
import signal
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import date
from functools import cached_property
from pathlib import Path
from typing import Any

from thinkchat.core.settings import Source, template_args_table
from thinkchat.support.child import Child, Json, Sandbox
from thinkchat.support.errors import ThinkchatError
from thinkchat.support.files import MB, read_text, user_path
from thinkchat.support.text import one_line, size_label, well_formed

SIZE_LIMIT = MB
RENDER_LIMIT_S = 3
_EFFORTS = "minimal", "low", "medium", "high", "xhigh", "max"


class TemplateRejects(ThinkchatError):
    """The template runs, but not on this conversation. Other errors mean that it is unusable."""


def fingerprint(text: str) -> str:
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()[:12]


_sandbox = Sandbox("thinkchat.prompt.sandbox", width=4)


def _run(job: Json) -> Json:
    result = _sandbox.run(job | {"seconds": RENDER_LIMIT_S})
    if not isinstance(result, Child):
        return result
    if result.died_of(signal.SIGALRM):
        return {"limit": f"takes more than {RENDER_LIMIT_S} seconds to render"}
    return {"limit": f"crashed its sandbox ({result.cause_of_death()})"}


@dataclass(frozen=True)
class Template:
    """A model's Jinja source and special tokens. `markers` and `arguments` are the user's."""

    source: str = field(repr=False)
    name: str = "The chat template"
    bos: str = ""
    eos: str = ""
    markers: tuple[str, str] | None = None
    arguments: str | None = None
    pad: str = ""

    def __post_init__(self) -> None:
        if len(self.source) > SIZE_LIMIT:
            raise ThinkchatError(f"{self.name} is over the limit of {size_label(SIZE_LIMIT)}.")

    @classmethod
    def from_file(cls, path: str | Path, bos: str = "", eos: str = "") -> "Template":
        path = user_path(str(path))
        return cls(read_text(path, SIZE_LIMIT), f"The template {path.name}", bos, eos)

    def configured(self, source: Source) -> "Template":
        """With the markers and arguments that the user named."""
        return replace(self, markers=source.markers, arguments=source.template_args)

    @cached_property
    def fingerprint(self) -> str:
        named = [self.markers, self.variables]
        return fingerprint(self.source + (json.dumps(named, sort_keys=True) if any(named) else ""))

    @cached_property
    def variables(self) -> dict[str, Any]:
        """The user's arguments."""
        return template_args_table(self.arguments)

    @cached_property
    def _words(self) -> set[str]:
        return set(re.findall(r"\w+", self.source))

    def unused_notice(self, more: Iterable[str] = ()) -> str | None:
        """Of the user's arguments, and `more`, that it never names: they are likely misspelt."""
        given = dict.fromkeys([*self.variables, *more])
        unused = one_line(" or ".join(name for name in given if name not in self._words), 200)
        return f"{self.name} has no variable named {unused}." if unused else None

    def effort_variables(self, effort: str | None) -> dict[str, str]:
        """The variable for a reasoning effort, at the nearest level that this template knows."""
        if effort not in _EFFORTS or "reasoning_effort" not in self._words:
            return {}
        named = [level for level in _EFFORTS if re.search(f"[\"']{level}[\"']", self.source)]
        known = named if len(named) > 1 else ["low", "medium", "high"]  # One is only its default.
        wanted = _EFFORTS.index(effort)
        nearest = min(reversed(known), key=lambda level: abs(_EFFORTS.index(level) - wanted))
        return {"reasoning_effort": nearest}

    def switches(self) -> list[tuple[str, str | bool]]:
        """The variables that its conditions test, each with the values that may matter."""
        result = _run({"source": self.source})
        return [(name, value) for name, value in result.get("switches", ())]

    def render(
        self,
        messages: Sequence[Mapping[str, Any]],
        *,
        generate: bool = True,
        day: date | None = None,
        variables: Mapping[str, Any] | None = None,
    ) -> str:
        """The text of these messages. `variables` go over the user's, and `day` may have a time.

        Leave `tools` out when there are none: None and [] both upset some templates.
        """
        tokens = {"bos_token": self.bos, "eos_token": self.eos}
        tokens |= {"pad_token": self.pad} if self.pad else {}
        chat = {"messages": list(messages), "add_generation_prompt": generate}
        values = {**tokens, **self.variables, **chat, **(variables or {})}
        today = (day or date.today()).isoformat()
        result = _run({"source": self.source, "day": today, "variables": values})
        if "limit" in result:
            raise ThinkchatError(f"{self.name} {result['limit']}.")
        if "error" in result:
            raise TemplateRejects(f"{self.name} rejects this conversation: {result['error']}")
        return well_formed(result["text"])
