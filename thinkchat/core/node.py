"""A message with its place in a conversation: as it is stored, and as it stands now."""

from dataclasses import dataclass
from typing import Self

from thinkchat.core.logprobs import Logprobs
from thinkchat.core.messages import BaseMessage, Message, ToolCall
from thinkchat.core.reply import Reply


class Node(BaseMessage, frozen=True):
    """A message with its place in a conversation's tree, and how it came about."""

    reply: Reply | None = None
    id: int = 0
    parent: int | None = None
    created: float = 0.0

    @classmethod
    def of(cls, message: Message, reply: Reply | None = None, parent: int | None = None) -> Self:
        return cls(message.role, message.parts, reply, parent=parent)

    @property
    def message(self) -> Message:
        return Message(self.role, self.parts, self.reply.transcript if self.reply else None)

    @property
    def wrapped_up(self) -> bool:
        """True if the wrap-up line ended the thought. With no known cause, the spans tell."""
        if not self.reply:
            return False
        if self.reply.reasoning_end is None and self.reply.closed:
            return any(span.author == "thinkchat" for span in self.thought.spans[-1:])
        return self.reply.reasoning_end in ("budget", "user", "sure", "loop", "rule")

    @property
    def unanswered(self) -> bool:
        """True for a reply with no answer, which would be a blank turn in a prompt."""
        return self.role == "assistant" and not (self.content.strip() or self.calls)

    @property
    def failed_at_once(self) -> bool:
        """True for a reply that failed before the model wrote anything."""
        if not self.reply or self.reply.finish != "error":
            return False
        return not (self.thought.text_by("model") or self.body.text_by("model") or self.calls)


@dataclass(frozen=True)
class MessageState:
    """A message as the screen shows it.

    `branch` is its place among its siblings, and their number. `answers` has the calls that its
    results belong to.
    """

    node: Node
    branch: tuple[int, int] = (1, 1)
    live: bool = False
    logprobs: Logprobs | None = None  # The node holds them only once the reply is over.
    answers: tuple[ToolCall, ...] = ()
    paused: bool = False
