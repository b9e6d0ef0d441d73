"""How one model spells its reasoning."""

from dataclasses import dataclass

from thinkchat.errors import ThinkchatError
from thinkchat.prefill import Prefill

# Thinking is on for every arm: an off switch can rewrite the start of the prompt, and with it
# throw the cache away. A skip is a prefill in the tail instead.
THINKING_ON = {"enable_thinking": True, "thinking": True}
# Variables with which some templates keep old reasoning, and the value that keeps it.
KEEP_SWITCHES: dict[str, bool | str] = {
    "preserve_thinking": True,
    "preserved_thinking": True,
    "keep_past_thinking": True,
    "clear_thinking": False,
    "drop_thinking": False,
    "truncate_history_thinking": False,
    "think_render_option": "all",
}
REASONING_FIELDS = ("reasoning_content", "thinking", "reasoning", "parts", "blocks")


@dataclass(frozen=True)
class Dialect:
    """After the assistant header a turn is: opening, reasoning, closing, answer, ending, stop."""

    opening: str = ""
    closing: str = ""
    close: str = ""  # The marker within `closing`; empty for a model that does not reason.
    opened: str = ""  # As much of `opening` as the generation prompt writes itself.
    empty: str = ""  # The template's own spelling of a block with nothing in it.
    direct: str = ""  # What leads to an answer that has no block before it.
    ending: str = ""
    stop: str = ""
    field: str | None = None  # Where the template takes past reasoning; None if it has no place.
    unproven: str | None = None  # Why a reply does not parse back, in a sentence with the remedy.

    @property
    def reasons(self) -> bool:
        return bool(self.close)

    @property
    def open(self) -> str:
        return self.opening.strip()

    @property
    def answer_opener(self) -> str:
        return self.closing.partition(self.close)[2].strip() if self.close else self.direct.strip()

    def spell(self, prefill: Prefill) -> str:
        """The start of the turn, from the end of the assistant header."""
        if not self.reasons:
            if prefill.reasoning:
                raise ThinkchatError(
                    "This model's chat template has no reasoning block, so its reasoning cannot "
                    "be prefilled. Prefill only the answer, or give a reasoning template with "
                    "--template."
                )
            return self.direct + prefill.answer if prefill.answer else ""
        if not prefill:
            return self.opened
        if not prefill.closed:
            return self.opening + prefill.reasoning
        if not prefill.reasoning:
            return (self.empty or self.opening + self.closing) + prefill.answer
        return self.opening + prefill.reasoning + self.closing + prefill.answer


THINK_TAGS = Dialect(opening="<think>\n", closing="\n</think>\n\n", close="</think>")


def read_tags(prefill: Prefill) -> Prefill:
    """Read literal think tags, typed as the reasoning or at the start of the answer, as fields."""
    if not prefill.reasoning and prefill.answer.lstrip().startswith("<think>"):
        return read_tags(Prefill(reasoning=prefill.answer))
    text = prefill.reasoning
    if text.lstrip().startswith("<think>"):
        text = text.lstrip().removeprefix("<think>").removeprefix("\n")
    elif not text.rstrip().endswith("</think>"):
        return prefill  # A tag in mid-thought is being talked about.
    reasoning, tag, answer = text.partition("</think>")
    if not tag:
        return Prefill(text, prefill.closed, prefill.answer)
    answer = answer.lstrip("\n") if answer.strip() else ""
    return Prefill(reasoning.removesuffix("\n"), True, answer + prefill.answer)
