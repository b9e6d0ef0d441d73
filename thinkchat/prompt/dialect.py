"""How one model spells its reasoning."""

import re
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from thinkchat.core.prefill import Prefill
from thinkchat.support.errors import Unsupported

BRACKETED = r"<+[^<>\n]{1,60}>+|\[+[^\[\]\n]{1,60}\]+|◁[^▷\n]{1,60}▷"
WORD = re.compile(rf"{BRACKETED}|[^\s<\[◁]+|\S")
# One marker of several tokens, such as <|close|>think<|sep|>.
COMPOUND = rf"(?:{BRACKETED})[\w:.-]{{1,30}}(?:{BRACKETED})"
_LAST_COMPOUND = re.compile(rf"(?:{COMPOUND})\s*\Z")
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
STRUCTURED_FIELDS = ("parts", "blocks")  # These stand within `content`.
REASONING_FIELDS = ("reasoning_content", "thinking", "reasoning", *STRUCTURED_FIELDS)
NAME_THE_MARKERS = "name its markers with --markers OPEN CLOSE, or `markers` in the config file"
LONGEST_HEADER = 120
ASK, THOUGHT, ANSWER = "Qzask", "Qzthought", "Qzanswer"  # For samples: no template holds them.


def is_marker(word: str) -> bool:
    return len(word) > 2 and not word[0].isalnum() and any(char.isalpha() for char in word)


def last_word(text: str, elsewhere: str = "") -> str:
    """With the whitespace after it. One that also stands `elsewhere` may end a longer marker."""
    text = text[-200:]
    words = list(WORD.finditer(text))
    if not words:
        return ""
    longer = words[-1][0] in elsewhere and _LAST_COMPOUND.search(text)
    return text[(longer or words[-1]).start() :]


def squashed(text: str) -> str:
    return "".join(text.split())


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
    switch: tuple[str, str | bool] | None = None  # A variable without which it does not think.
    off: bool = False  # With the user's arguments alone, the prompt rules reasoning out.

    @property
    def reasons(self) -> bool:
        return bool(self.close)

    @property
    def open(self) -> str:
        return self.opening.strip()

    @property
    def answer_opener(self) -> str:
        return self.closing.partition(self.close)[2].strip() if self.close else self.direct.strip()

    @property
    def close_is_unique(self) -> bool:
        """Whether the closing marker ends only reasoning, and not any message."""
        return self.reasons and self.close not in (self.stop, self.ending.strip(), self.open)

    @cached_property
    def restart(self) -> str:
        """What starts each message, for a model that writes its answer as a message of its own."""
        opener, direct = self.answer_opener, self.direct.strip()
        return opener.removesuffix(direct) if direct and opener.endswith(direct) else ""

    @cached_property
    def header_end(self) -> str:
        """The marker that ends the header of each such message, whatever its channel."""
        last = last_word(self.open) if self.restart else ""
        return last if self.answer_opener.endswith(last) else ""

    @property
    def thinking_on(self) -> dict[str, Any]:
        return THINKING_ON | dict([self.switch] if self.switch else [])

    def ruled_out(self, prompt: str) -> str | None:
        """The end of a generation prompt that leaves no room for reasoning; None if it does."""
        if not self.reasons:
            return None
        end = prompt[-2 * LONGEST_HEADER :]
        opening, close, opener = map(re.escape, (self.open, self.close, self.answer_opener))
        tails = [rf"{opening}\s*{close}\s*(?:{opener})?"] if self.open else []
        if self.close_is_unique:
            tails.append(rf"{close}\s*(?:{opener})?")
        if self.opened and not self.open.endswith(self.answer_opener):
            tails.append(opener)
        if tails and (match := re.search(rf"(?:{'|'.join(tails)})\s*\Z", end)):
            return match[0]
        return None if end.rstrip().endswith(self.opened.rstrip()) else ""

    def header(self, prompt: str) -> str:
        """A generation prompt, up to the end of the assistant header."""
        return prompt.removesuffix(self.ruled_out(prompt) or self.opened)

    def spell(self, prefill: Prefill) -> str:
        """The start of the turn, from the end of the assistant header."""
        if not self.reasons:
            if prefill.reasoning:
                raise Unsupported(
                    self.unproven
                    or "This model's chat template has no reasoning block, so its reasoning cannot "
                    f"be prefilled. Prefill only the answer. If the model does reason, "
                    f"{NAME_THE_MARKERS}, or give another template with --template."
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


def between(opening: str, closing: str) -> Dialect:
    """The dialect of two markers. Whitespace around them is part of its spelling."""
    # Those that lead to an answer have more to them than two markers.
    same = (known for known in KNOWN if (known.open, known.close) == (opening, closing))
    same = (known for known in same if known.direct)
    return next(same, None) or Dialect(opening, closing, closing.strip())


# What a reply may start with, whatever its template says. Tags that a user may well ask for in an
# answer, such as <reasoning>, are left out.
KNOWN = (
    THINK_TAGS,
    Dialect(
        "<|channel|>analysis<|message|>",
        "<|end|><|start|>assistant<|channel|>final<|message|>",
        "<|end|>",
        direct="<|channel|>final<|message|>",
        ending="<|return|>",
        stop="<|end|>",
    ),
    Dialect(
        "<|START_THINKING|>",
        "<|END_THINKING|><|START_RESPONSE|>",
        "<|END_THINKING|>",
        direct="<|START_RESPONSE|>",
        ending="<|END_RESPONSE|>",
    ),
    Dialect(
        "<|open|>think<|sep|>",
        "<|close|>think<|sep|><|open|>response<|sep|>",
        "<|close|>think<|sep|>",
        direct="<|open|>response<|sep|>",
        ending="<|close|>response<|sep|>",
    ),
    *(
        Dialect(f"{opening}\n", f"\n{close}", close)
        for opening, close in (
            ("<|channel>thought", "<channel|>"),
            ("[THINK]", "[/THINK]"),
            ("◁think▷", "◁/think▷"),
            ("<seed:think>", "</seed:think>"),
            ("<mm:think>", "</mm:think>"),
            ("<think:opensource>", "</think:opensource>"),
            ("<thought>", "</thought>"),
            ("<|inner_prefix|>", "<|inner_suffix|>"),
            ("<|begin_of_thought|>", "<|end_of_thought|>"),
        )
    ),
)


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
