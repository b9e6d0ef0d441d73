"""A user's message and a model's reply, as the transcript shows them."""

from textual import events
from textual.app import ComposeResult
from textual.content import Content
from textual.widget import Widget
from textual.widgets import Static

from thinkchat.chat import figures
from thinkchat.tui.host import link, safe
from thinkchat.tui.render.painter import Tint
from thinkchat.tui.widgets.text_view import TextView
from thinkchat.turn import Message, Reply

_FOLD_ABOVE_CHARS, _FOLD_ABOVE_LINES = 1200, 14
_LONGEST_SHOWN = 200_000


def _is_long(text: str) -> bool:
    return len(text) > _FOLD_ABOVE_CHARS or text.count("\n") > _FOLD_ABOVE_LINES


class Line(Static):
    """A line that takes no room while it is empty."""

    def __init__(self, classes: str = "") -> None:
        super().__init__(classes=classes, markup=False)
        self.auto_links = False
        self.display = False
        self._shown = Content()

    def show(self, content: Content) -> None:
        if not content.is_same(self._shown):
            self._shown = content
            self.update(content)
            self.display = bool(content)


class MessageView(Widget):
    """`branch` is this message's place among its siblings, and how many there are."""

    def __init__(self, message: Message, branch: tuple[int, int] = (1, 1)) -> None:
        super().__init__()
        self.message = message
        self.folded: bool | None = None  # None until the user chooses.
        self._branch = branch
        self._footer = Line("figures")

    def toggle_fold(self) -> None:
        self.folded = not self._is_folded()
        self.redraw()

    def _is_folded(self) -> bool:
        raise NotImplementedError

    def redraw(self) -> None:
        raise NotImplementedError

    def _branches(self) -> list[Content]:
        place, count = self._branch
        arrows = (
            link(safe("‹ ", "$primary"), "previous_branch"),
            link(safe(" ›", "$primary"), "next_branch"),
        )
        return [arrows[0] + f"{place}/{count}" + arrows[1]] if count > 1 else []


class QuestionView(MessageView):
    def compose(self) -> ComposeResult:
        self._text = TextView("plain")
        self.redraw()
        yield from (self._text, self._footer)

    def _is_folded(self) -> bool:
        return _is_long(self.message.content) if self.folded is None else self.folded

    def redraw(self) -> None:
        text = shown = self.message.content
        if self._is_folded():
            shown = "\n".join(text[:_FOLD_ABOVE_CHARS].split("\n")[:_FOLD_ABOVE_LINES])
        self._text.show(shown[:_LONGEST_SHOWN])
        hidden = len(text) - len(self._text.text)
        more = [link(safe(f"… {hidden:,} more characters"), "fold")] if hidden else []
        self._footer.show(Content(" · ").join([*self._branches(), *more]))


class ReplyView(MessageView):
    """With `bare`, it offers no actions: in the compare pane the screen has its own."""

    def __init__(
        self, message: Message, branch: tuple[int, int] = (1, 1), bare: bool = False
    ) -> None:
        super().__init__(message, branch)
        self.live = False
        self._bare = bare
        self._heading, self._notes = Line("heading"), Line("notes")
        self.reasoning, self.answer = TextView("plain", "reasoning"), TextView("markdown", "answer")

    def compose(self) -> ComposeResult:
        self.redraw()
        yield from (self._heading, self.reasoning, self.answer, self._notes, self._footer)

    def on_click(self, event: events.Click) -> None:
        if event.widget is self._heading:
            self.toggle_fold()

    def follow(self, message: Message, live: bool) -> None:
        self.message, self.live = message, live
        self.redraw()

    def _is_folded(self) -> bool:
        message = self.message
        return (
            bool(message.content) and _is_long(message.reasoning)
            if self.folded is None
            else self.folded
        )

    def redraw(self) -> None:
        message, folded = self.message, self._is_folded()
        reply = message.reply or Reply(finish="stop", closed=True)
        self._heading.show(self._heading_text(reply, folded))
        self.reasoning.display = bool(message.reasoning.strip()) and not folded
        written: list[Tint] = [(0, len(reply.prefill.reasoning), "prefill")]
        written += [(*reply.wrap_up, "prefill")] if reply.wrap_up else []
        self.reasoning.show(message.reasoning, tuple(written))
        self.answer.display = bool(message.content)
        self.answer.show(message.content, ((0, len(reply.prefill.answer), "prefill"),))
        self._notes.show(Content("\n").join(self._note_lines(reply)))
        self._footer.show(Content() if self.live else self._footer_text())

    def _heading_text(self, reply: Reply, folded: bool) -> Content:
        thinking = self.live and not reply.closed
        if not (self.message.reasoning or reply.prefill or thinking):
            return Content()
        name = "Thinking…" if thinking else "Reasoning"
        if reply.prefill.closed and self.message.reasoning == reply.prefill.reasoning:
            name = (
                "Reasoning prefilled" if len(reply.prefill.reasoning) > 80 else "Reasoning skipped"
            )
        parts = [safe(f"{'▸' if folded else '▾'} {name}")]
        if reply.usage.reasoning:
            parts.append(safe(f"{figures.count(reply.usage, 'reasoning')} tokens"))
        if reply.prefill:
            parts.append(safe(reply.preset or reply.prefill.kind, "$prefill"))
        if reply.wrap_up:
            parts.append(safe("wrapped up", "$prefill"))
        return Content(" · ").join(parts)

    def _offers(self, *offers: tuple[str, str], gap: str = " ") -> Content:
        links = [link(safe(f"[{label}]", "$primary"), action) for label, action in offers]
        return Content() if self._bare else Content(gap) + Content(" ").join(links)

    def _note_lines(self, reply: Reply) -> list[Content]:
        lines = [safe(notice, "$warning") for notice in reply.notices]
        hurry = [] if reply.closed else [("answer now", "answer_now")]
        if reply.looping and not reply.closed:
            lines.append(
                safe("The reasoning is repeating itself.", "$warning") + self._offers(*hurry)
            )
        if not self.live and (ending := figures.ending(self.message)):
            wrote = self.message.reasoning or self.message.content
            offers = [("continue", "resume"), *hurry] if wrote else [("try again", "regenerate")]
            lines.append(
                safe(ending, "$error" if reply.error else "$warning")
                + self._offers(*offers, gap="\n" if reply.error else " ")
            )
        if reply.miss and not reply.miss.hidden:
            lines.append(
                safe(figures.miss_summary(reply.miss), "$muted") + self._offers(("why", "inspect"))
            )
        return lines

    def _footer_text(self) -> Content:
        if self._bare:
            return Content()
        reply = self.message.reply
        facts = [safe(figures.summary(reply))] if reply and reply.usage.generated else []
        actions = ("edit", "edit"), ("retry", "regenerate"), ("copy", "copy_answer")
        links = Content("  ").join(
            link(safe(label, "$primary 70%"), name) for label, name in actions
        )
        return Content(" · ").join([*self._branches(), *facts, links])
