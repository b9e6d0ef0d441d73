"""Rendering made-up turns through a template, to see how it spells them."""

import time
from collections.abc import Mapping
from typing import Any

from thinkchat.errors import ThinkchatError
from thinkchat.openai import assistant_message
from thinkchat.prompt.template import Template, TemplateRejects

ASK, NEXT, THOUGHT, ANSWER = "Qzask", "Qznext", "Qzthought", "Qzanswer"
_CALL = {"id": "call00001", "type": "function", "function": {"name": "f", "arguments": {"x": 1}}}


def user(text: str) -> dict[str, Any]:
    return {"role": "user", "content": text}


class Trials:
    """Texts here start after the first user message, which is where turns differ.

    `prompt` is a whole first prompt, and `on` its end.
    """

    def __init__(self, template: Template, variables: Mapping[str, Any], deadline: float) -> None:
        self.template, self.variables, self._deadline = template, dict(variables), deadline
        self._check_time()
        self.prompt = template.render([user(ASK)], variables=variables)
        self.on = self.prompt.rpartition(ASK)[2]

    def _check_time(self) -> None:
        if time.monotonic() > self._deadline:
            raise ThinkchatError(f"{self.template.name} is too slow to render.")

    def render(self, *messages: dict[str, Any], variables: Mapping[str, Any] | None = None) -> str:
        """Empty if the template rejects them."""
        self._check_time()
        generate = not messages or messages[-1]["role"] == "user"
        variables = self.variables if variables is None else variables
        try:
            text = self.template.render(
                [user(ASK), *messages], generate=generate, variables=variables
            )
        except TemplateRejects:
            return ""
        return text.partition(ASK)[2]

    def reply(self, field: str, thought: str = THOUGHT) -> str:
        return self.render(assistant_message(ANSWER, thought, field))

    def call(self, field: str, thought: str = THOUGHT) -> str:
        return self.render(assistant_message("", thought, field) | {"tool_calls": [_CALL]})

    def past_reply(self, field: str | None) -> str:
        """One with no reasoning, and the next question."""
        return self.render(assistant_message(ANSWER, "", field), user(NEXT))

    def separator(self, field: str | None) -> str:
        """What stands between an answer and the next question."""
        return self.past_reply(field).partition(ANSWER)[2].partition(NEXT)[0]
