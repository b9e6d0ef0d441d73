"""Where a new reply starts when it goes on from an earlier one, and who wrote that text."""

import re
from difflib import SequenceMatcher
from itertools import accumulate, pairwise
from typing import TypeVar

from thinkchat.core.figures import Range
from thinkchat.core.logprobs import TokenSpan, unpacked
from thinkchat.core.messages import Message, Reasoning, Text, ToolCall, Written
from thinkchat.core.node import Node
from thinkchat.core.prefill import BASELINE, Prefill, Preset
from thinkchat.core.reply import ReasoningEnd, Reply
from thinkchat.generate.rules import sentence_ends, spaced
from thinkchat.support.records import Record
from thinkchat.support.text import common_prefix, well_formed

THINK_MORE = "\n\nWait. Before I answer, I should go over that again:"
THINK_AFRESH = "Okay, let me think this through."
_ANSWER_ROOM = 512  # Tokens; in a small context, a quarter of it.
_SHORTEST_MATCH = 12  # Characters. A shorter match inside an edit is taken for chance.
_Part = TypeVar("_Part", bound=Written)


class Start(Record, frozen=True):
    """The beginning of a reply, taken from the reply `origin`."""

    origin: Node
    thought: Reasoning
    answer: Text
    closed: bool
    picked: str = ""  # The end of it, where that is an alternative token.
    calls: tuple[ToolCall, ...] = ()  # They stay only if the model adds nothing.

    @property
    def message(self) -> Message:
        return Message.assistant(self.answer, self.thought, self.origin.message.transcript)

    @property
    def prefill(self) -> Prefill:
        return Prefill(self.thought.text, self.closed, self.answer.text)

    @property
    def facts(self) -> Reply:
        """What the new reply takes over: the preset, how the reasoning ended, and what is known
        of the text that stays."""
        old = self.origin.reply or Reply(closed=True)
        end: ReasoningEnd | None = None
        if self.closed:
            end = old.reasoning_end if old.closed else "prefill"
        closed_by_user = self.closed and (end == "prefill" or old.prefill.closed)
        own = Prefill(self.thought.text_by("user"), closed_by_user, self.answer.text_by("user"))
        same_thought = self.closed and self.thought.text == self.origin.reasoning
        thought = common_prefix(self.thought.text, self.origin.reasoning)
        answer = common_prefix(self.answer.text, self.origin.content) if same_thought else 0
        return Reply(
            probes=tuple(probe for probe in old.probes if probe.offset <= thought),
            fired=tuple(one for one in old.fired if one.offset + one.length <= thought),
            logprobs=unpacked(old.logprobs).before(*self._before_pick(thought, answer)).packed(),
            prefill=own,
            preset=old.preset,
            reasoning_end=end,
        )

    def _before_pick(self, thought: int, answer: int) -> tuple[int, int]:
        """A picked token may begin with the text of the one that it replaces."""
        if self.closed:
            return thought, min(answer, len(self.answer.text) - len(self.picked))
        return min(thought, len(self.thought.text) - len(self.picked)), answer

    @property
    def as_finished(self) -> Node:
        """A reply of its own, to which the model adds nothing."""
        old = self.origin.reply or Reply()
        reply = self.facts.replace(
            finish="stop" if self.closed else "cancelled",
            closed=self.closed,
            settings=old.settings,
            context=old.context,
            dropped=old.dropped,
        )
        return Node(
            "assistant", (*self.message.parts, *self.calls), reply, parent=self.origin.parent
        )


def continued(node: Node) -> Start:
    """Go on from the last character."""
    return Start(node, node.thought, node.body, node.reply.closed if node.reply else True)


def for_answer_now(node: Node) -> Start:
    """For an answer at once. A thought that has filled the context gives up its end for it."""
    start, reply = continued(node), node.reply or Reply()
    thought, tokens = start.thought, (reply.usage.reasoning or 0) + reply.usage.carried
    if reply.context and reply.context_used and tokens:
        excess = reply.context_used + min(_ANSWER_ROOM, reply.context // 4) - reply.context
        if excess > 0:
            kept = len(thought.text) * max(0, tokens - excess) // tokens
            thought = thought.between(0, kept)
    return Start(node, thought, start.answer, closed=False)


def cut_at(node: Node, offset: int) -> Start:
    """Go on from there, with the thought left open."""
    return Start(node, node.thought.between(0, offset), Text(), closed=False)


def places(node: Node) -> list[Range]:
    """Where the user can take over: each sentence of the thought, and last of all its end."""
    text = (unwrapped(node) if continued(node).closed else continued(node)).thought.text
    bounds = pairwise([0, *sentence_ends(text), len(text)])
    return [
        *((low, high) for low, high in bounds if text[low:high].strip()),
        (len(text), len(text)),
    ]


def redirected(node: Node, offset: int, words: str) -> Start:
    """Go on from there with the user's words."""
    kept = node.thought.between(0, offset)
    line = Reasoning.by("user", spaced(kept.text, well_formed(words)))
    return Start(node, kept + line, Text(), closed=False)


def branched(node: Node, span: TokenSpan, token: str, closes: bool) -> Start:
    """Go on from another token in that place. If it `closes`, the reasoning ends there."""
    if span.side == "answer":
        answer = node.body.between(0, span.start) + Text.by("user", token)
        return Start(node, node.thought, answer, True, token)
    thought = node.thought.between(0, span.start) + Reasoning.by("user", token)
    return Start(node, thought, Text(), closes, token)


def unwrapped(node: Node) -> Start:
    """Open the thought again, less any line of thinkchat's that closed it."""
    thought = node.thought
    closing = sum(span.length for span in thought.spans[-1:] if span.author == "thinkchat")
    return cut_at(node, len(thought.text[: len(thought.text) - closing].rstrip()))


def reopened(node: Node) -> Start:
    """Add a line that asks for a second look, in place of any that closed the thought."""
    thought = unwrapped(node).thought
    line = Reasoning.by("thinkchat", THINK_MORE if thought.text else THINK_AFRESH)
    return Start(node, thought + line, Text(), closed=False)


def edited(node: Node, whole: Prefill, kept: Prefill) -> Start:
    """Go on from the start, `kept`, of the reply as the user has changed it, `whole`."""
    thought = revised(node.thought, whole.reasoning).between(0, len(kept.reasoning))
    answer = revised(node.body, whole.answer).between(0, len(kept.answer))
    return Start(node, thought, answer, kept.closed, calls=node.calls)


def revised(old: _Part, text: str) -> _Part:
    """What stayed keeps its author, and what is new is the user's."""
    head = common_prefix(old.text, text)
    tail = common_prefix(old.text[head:][::-1], text[head:][::-1])
    was, now = (
        re.findall(r"\s+|\S+", version[head : len(version) - tail]) for version in (old.text, text)
    )
    was_at, now_at = (list(accumulate(map(len, pieces), initial=head)) for pieces in (was, now))
    result = old.between(0, head)
    for old_index, new_index, words in SequenceMatcher(None, was, now).get_matching_blocks():
        start, end = was_at[old_index], was_at[old_index + words]
        if end - start >= _SHORTEST_MATCH:
            result += old.by("user", text[len(result.text) : now_at[new_index]])
            result += old.between(start, end)
    result += old.by("user", text[len(result.text) : len(text) - tail])
    return result + old.between(len(old.text) - tail, len(old.text))


def preset_of(node: Node) -> Preset:
    """What the user gave a reply: its preset, and its text up to the last that they wrote."""

    def until_last(part: Text | Reasoning) -> str:
        return part.text[: max((end for _, end, who in part.ranges() if who == "user"), default=0)]

    if not (reply := node.reply):
        return BASELINE
    answer = until_last(node.body)
    thought = node.reasoning if answer else until_last(node.thought)
    return reply.preset.replace(prefill=Prefill(thought, reply.prefill.closed, answer))
