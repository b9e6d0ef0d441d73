"""What the user has written and not yet sent."""

from thinkchat.core.prefill import Prefill, Preset
from thinkchat.support.records import Record


class Typed(Record, frozen=True):
    """A message in the editor.

    `pasted` is the offset of each @ that was pasted, and so attaches nothing. `detached` names
    the files that the user has removed from its attachments. `held` is the start and the end of
    each paste that is shown as a placeholder.
    """

    text: str = ""
    pasted: tuple[int, ...] = ()
    detached: tuple[str, ...] = ()
    held: tuple[tuple[int, int], ...] = ()

    def followed_by(self, other: "Typed") -> "Typed":
        text = f"{self.text}\n\n" if self.text and other.text else self.text
        pasted = (*self.pasted, *(len(text) + offset for offset in other.pasted))
        held = (*self.held, *((len(text) + start, len(text) + end) for start, end in other.held))
        return Typed(text + other.text, pasted, self.detached + other.detached, held)


class Outgoing(Record, frozen=True):
    """A message that is ready to be sent. `text` is what was typed, with its attachments."""

    typed: Typed
    text: str
    preset: Preset


class Draft(Record, frozen=True):
    """What is in the editors, and the messages that wait for a reply to end."""

    typed: Typed = Typed()
    prefill: Prefill = Prefill()
    preset: str | None = None
    sticky: bool = False
    queue: tuple[Outgoing, ...] = ()
    budget: int | None = None  # For every reply whose preset sets none.

    def joined_with(self, later: "Draft") -> "Draft":
        """All that was written in two windows, under the later one's choices."""
        same = later.typed.text == self.typed.text
        old, new = self.prefill, later.prefill
        reasoning, answer = (
            "\n\n".join(dict.fromkeys(filter(None, texts)))
            for texts in ((old.reasoning, new.reasoning), (old.answer, new.answer))
        )
        return later.replace(
            typed=later.typed if same else self.typed.followed_by(later.typed),
            prefill=Prefill(reasoning, old.closed or new.closed, answer),
            preset=later.preset or self.preset,
            queue=self.queue + later.queue,
        )
