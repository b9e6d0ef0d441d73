"""All that is known of how one template does tools."""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass

from thinkchat.errors import Unsupported
from thinkchat.openai import Json
from thinkchat.prompt.calls.convention import Convention
from thinkchat.prompt.calls.format import CallFormat
from thinkchat.prompt.calls.markup import ID
from thinkchat.request import Tools


@dataclass(frozen=True)
class Calling:
    convention: Convention
    form: CallFormat
    lead: str  # From a user's text to the opening of calls that have nothing before them.
    example: str = ""  # A call, for a template that has no place for tools.

    def system(self, system: str, tools: Sequence[Json]) -> str:
        if not tools or self.convention.listing != "system":
            return system
        listed = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
        guide = f"You can call these functions:\n{listed}\n\nWrite a call so:\n{self.example}"
        return f"{system}\n\n{guide}" if system else guide

    def cut_calls(self, turn: str) -> str:
        """Only the calls, from what a template writes after the user's text."""
        return turn.removeprefix(self.lead).partition(self.form.stop)[0].rstrip()

    def forced_start(self, tools: Tools, after_text: bool, earlier_calls: int) -> str:
        """The start of a call, after which the model can only go on with it."""
        form = self.form
        name = tools.choices[0] if len(tools.choices) == 1 else ""
        start = form.lead(after_text) + form.before_name.replace(ID, str(earlier_calls)) + name
        if name and any(other != name and other.startswith(name) for other in tools.names):
            start += re.split(ID, form.after_name)[0].rstrip(" ")  # Or it may write the longer one.
        if not start.strip():
            raise Unsupported(
                "This model's calls begin with the function's name, so it cannot be made to call "
                "just any function. Name one in tool_choice."
            )
        return start
