"""Rendering messages with all that surrounds them: the system text, the tools and the date."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import date
from typing import Any, NamedTuple

from thinkchat.errors import ThinkchatError
from thinkchat.messages import Message
from thinkchat.openai import Json, write_messages
from thinkchat.prompt.calls.calling import Calling
from thinkchat.prompt.calls.tidy import spelled_out
from thinkchat.prompt.dialect import Dialect
from thinkchat.prompt.markers import escapes
from thinkchat.prompt.template import Template


class Head(NamedTuple):
    """A prompt up to the end of the assistant header, and what the template writes after that."""

    text: str
    tail: str
    closed: bool  # The template rules reasoning out, as it does for /no_think.


@dataclass(frozen=True)
class Frame:
    """`calling` is None for a request that has neither tools nor calls."""

    template: Template
    dialect: Dialect
    system: str
    day: date | None
    variables: Mapping[str, Any]
    calling: Calling | None = None
    tools: Sequence[Json] = ()
    sentinels: Sequence[str] = ()

    def render(self, messages: Sequence[Message]) -> str:
        if not self.calling:
            chat = write_messages(self.system, messages, self.dialect.field)
            return self.template.render(chat, day=self.day, variables=self.variables)
        try:
            text = self._with_tools(self.calling, messages, self.tools)
        except ThinkchatError:  # Some recurse without end on a type that they do not know.
            if not self.tools:
                raise
            text = self._with_tools(self.calling, messages, list(map(spelled_out, self.tools)))
        for sentinel in self.sentinels:  # Templates print tools and arguments as JSON or Python.
            for escaped in escapes(sentinel):
                text = text.replace(escaped, sentinel)
        return text

    def _with_tools(
        self, calling: Calling, messages: Sequence[Message], tools: Sequence[Json]
    ) -> str:
        convention = calling.convention
        chat = convention.write(calling.system(self.system, tools), messages, self.dialect.field)
        variables = {**self.variables, **convention.variables(tools)}
        return self.template.render(chat, day=self.day, variables=variables)

    def head(self, prompt: str) -> Head:
        """After a tool result, a model that reasons only once has no room for it either."""
        if (tail := self.dialect.ruled_out(prompt)) is not None:
            return Head(prompt.removesuffix(tail), tail, True)
        return Head(prompt.removesuffix(self.dialect.opened), self.dialect.opened, False)
