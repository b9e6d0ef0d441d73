"""A user's message, a model's reply and a tool's result, as the conversation shows them."""

from collections.abc import Collection

from textual import events
from textual.app import ComposeResult
from textual.content import Content
from textual.geometry import Offset
from textual.widget import Widget
from textual.widgets import Static

from thinkchat.core import figures
from thinkchat.core.figures import Mark, marks_of
from thinkchat.core.logprobs import unpacked
from thinkchat.core.messages import Attached, Attachment, Image, Origin, Part, ToolCall, ToolResult
from thinkchat.core.node import MessageState, Node
from thinkchat.core.reply import Reply
from thinkchat.support.text import clipped, counted, one_line
from thinkchat.tui.host import host, link, safe
from thinkchat.tui.render.painter import Tint, TokenTints, author_tints, span_under
from thinkchat.tui.widgets.text_view import TextView, ThoughtView

_FOLD_ABOVE_CHARS, _FOLD_ABOVE_LINES = 1200, 14
_LONGEST_SHOWN = 200_000
_PROBES_SHOWN, _FITS_BESIDE = 4, 40


def _is_long(text: str) -> bool:
    return len(text) > _FOLD_ABOVE_CHARS or text.count("\n") > _FOLD_ABOVE_LINES


def _marks(text: str, query: str) -> tuple[Tint, ...]:
    if not query:
        return ()
    from thinkchat.store.search import marks

    return tuple((*span, "found") for span in marks(text, query))


def _show_plain(view: TextView, text: str, folded: bool | None, query: str) -> list[Content]:
    """Show a text, or only its start. Returns the link to the rest, if there is any."""
    shown = text[:_LONGEST_SHOWN]
    if _is_long(text) and folded is not False:
        shown = "\n".join(text[:_FOLD_ABOVE_CHARS].split("\n")[:_FOLD_ABOVE_LINES])
    view.show(shown, _marks(shown, query))
    hidden = len(text) - len(shown)
    return [link(safe(f"… {hidden:,} more characters"), "fold")] if hidden else []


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


class PartView(Widget):
    """A call, a result or an attachment: one line, which unfolds to its plain text."""

    DEFAULT_CSS = """
    PartView { height: auto; }
    PartView .heading { text-wrap: nowrap; text-overflow: ellipsis; }
    PartView TextView { border-left: solid $accent 50%; padding-left: 1; }
    """

    def __init__(self, part: ToolCall | ToolResult | Attachment) -> None:
        super().__init__()
        self.part, self.is_open = part, False
        self.text = "" if isinstance(part, Image) else _text_of(part)
        self.title, self.warning, self.sought = Content(), "", ""
        self._heading, self._view = Line("heading"), TextView("plain")

    @property
    def hides(self) -> bool:
        """Whether its one line leaves some of it out."""
        return not self.is_open and (len(self.text) > _FITS_BESIDE or "\n" in self.text.strip())

    def compose(self) -> ComposeResult:
        yield from (self._heading, self._view)

    def on_click(self, event: events.Click) -> None:
        if self._heading.region.contains_point(event.screen_offset):
            self.is_open = not self.is_open
            self.draw()

    def draw(self) -> None:
        text, is_open = self.text, self.is_open and bool(self.text)
        facts = [self.title, safe(self.warning, "$warning")]
        if (lines := text.strip().count("\n") + 1) > 1:
            facts.insert(1, safe(counted(lines, "line")))
        if not (is_open or isinstance(self.part, Attachment)):
            facts.append(safe(one_line(text, 200)))
        mark = "▾ " if is_open else "▸ " if text else "  "
        self._heading.show(Content(mark) + Content(" · ").join(filter(None, facts)))
        shown = clipped(text, _LONGEST_SHOWN) if is_open else ""
        self._view.display = is_open
        self._view.show(shown, _marks(shown, self.sought))


def _folding(node: Node) -> tuple[ToolCall | ToolResult | Attachment, ...]:
    return *node.calls, *node.results, *node.attachments


def _text_of(part: ToolCall | ToolResult | Attached) -> str:
    return part.arguments if isinstance(part, ToolCall) else part.content


def _title(part: Part, shown: MessageState, query: str) -> Content:
    label, name = "", ""
    if isinstance(part, ToolCall):
        label, name = "Call ", part.name
    elif isinstance(part, ToolResult):
        names = {call.id: call.name for call in shown.answers}
        label = "Running " if shown.live else "Result of "
        name = names.get(part.call, "a call that is gone: the model does not see it")
    elif isinstance(part, Attachment):
        label, name = "Image " if isinstance(part, Image) else "", part.name
    title = safe(one_line(name, 200), "bold $accent")
    for start, end, _ in _marks(title.plain, query):
        title = title.stylize("reverse", start, end)
    return safe(label) + title


class MessageView(Widget):
    def __init__(self, shown: MessageState) -> None:
        super().__init__()
        self.shown = shown
        self.folded: bool | None = None  # None until the user chooses.
        self.as_source = False
        self._query = ""
        self._footer = self._after_parts = Line("figures")
        self._tools = list(map(PartView, _folding(self.node)))

    @property
    def node(self) -> Node:
        return self.shown.node

    def show(self, shown: MessageState) -> None:
        if shown != self.shown:
            self.shown = shown
            self._follow_parts()
            self.redraw()

    def _follow_parts(self) -> None:
        """A reply gains calls as it is written, and a result replaces what stood in for it."""
        if (parts := _folding(self.node)) != tuple(view.part for view in self._tools):
            self.remove_children(self._tools)
            self._tools = list(map(PartView, parts))
            if self.is_attached and self.children:
                self.mount_all(self._tools, before=self._after_parts)

    def toggle_fold(self) -> None:
        self.folded = not (self._is_folded() or any(view.hides for view in self._tools))
        for view in self._tools:
            view.is_open = not self.folded
        self.redraw()

    def mark_changed(self, changed: Collection[Origin]) -> None:
        for view in self._tools:
            is_changed = isinstance(view.part, Attachment) and view.part.origin in changed
            if (warning := "changed on disk" if is_changed else "") != view.warning:
                view.warning = warning
                view.draw()

    def toggle_source(self) -> None:
        self.as_source = not self.as_source
        self.redraw()

    def mark(self, query: str) -> None:
        """Highlight the words of a search, and unfold the text that has them."""
        if query != self._query:
            self._query = query
            if self._marks(self.node.reasoning or self.node.typed):
                self.folded = False
            for view in self._tools:
                view.is_open |= bool(self._marks(view.text))
            self.redraw()

    def _marks(self, text: str) -> tuple[Tint, ...]:
        return _marks(text, self._query)

    def first_mark(self) -> tuple[TextView, int] | None:
        """The text that holds it, and its row there. The answer comes before the reasoning."""
        for view in reversed(self.query(TextView)):
            if found := self._marks(view.text):
                return view, view.row_of(found[0][1])
        return None

    def _is_folded(self) -> bool:
        return _is_long(self.node.typed) if self.folded is None else self.folded

    def redraw(self) -> None:
        for view in self._tools:
            view.title, view.sought = _title(view.part, self.shown, self._query), self._query
            if isinstance(view.part, ToolResult):
                view.text = "" if self.shown.live else view.part.content
            view.draw()

    def _branches(self) -> list[Content]:
        place, count = self.shown.branch
        arrows = (
            link(safe("‹ ", "$primary"), "previous_branch"),
            link(safe(" ›", "$primary"), "next_branch"),
        )
        return [arrows[0] + f"{place}/{count}" + arrows[1]] if count > 1 else []


class QuestionView(MessageView):
    def __init__(self, shown: MessageState) -> None:
        super().__init__(shown)
        self._text = TextView("plain")

    def compose(self) -> ComposeResult:
        self.redraw()
        yield from (self._text, *self._tools, self._footer)

    def toggle_source(self) -> None:
        """It is always shown as its source, so there is only the folded part to add."""
        self.folded = False
        self.redraw()

    def redraw(self) -> None:
        super().redraw()
        self._text.display = bool(self.node.typed or not self._tools)
        more = _show_plain(self._text, self.node.typed, self.folded, self._query)
        self._footer.show(Content(" · ").join([*self._branches(), *more]))


class ResultView(MessageView):
    def compose(self) -> ComposeResult:
        self.redraw()
        yield from (*self._tools, self._footer)


class ReplyView(MessageView):
    """With `bare`, it offers no actions: in the compare pane the screen has its own."""

    def __init__(self, shown: MessageState, bare: bool = False) -> None:
        super().__init__(shown)
        self._bare = bare
        self._heading, self._notes = Line("heading"), Line("notes")
        self._after_parts = self._notes
        self.reasoning, self.answer = ThoughtView(), TextView("markdown", "answer")
        self._probes, self._token_tints = Line("probes"), TokenTints()

    def compose(self) -> ComposeResult:
        self.redraw()
        yield from (self._heading, self.reasoning, self._probes)
        yield from (self.answer, *self._tools, self._notes, self._footer)

    def on_click(self, event: events.Click) -> None:
        if event.widget is self._heading:
            self.toggle_fold()
        elif self._bare or self.screen.get_selected_text():
            return
        elif (mark := event.style.meta.get("mark")) is not None:
            host(self).do("leanings", str(mark))
        elif (span := span_under(event.style)) is not None and not self.reasoning.point:
            host(self).do("tokens", str(span))
        elif self.reasoning.region.contains_point(event.screen_offset):
            self._pick_sentence(event.screen_offset - self.reasoning.content_region.offset)

    def _pick_sentence(self, cell: Offset) -> None:
        from thinkchat.chat.resuming import places

        if (offset := self.reasoning.start_under(cell, places(self.node))) is not None:
            host(self).do("pick_sentence", str(self.node.id), str(offset))

    def point_at(self, place: tuple[int, int] | None) -> None:
        self.folded = False
        self.reasoning.point_at(place)
        self.redraw()

    def _is_folded(self) -> bool:
        if self.folded is None:
            return bool(self.node.content or self._tools) and _is_long(self.node.reasoning)
        return self.folded

    def redraw(self) -> None:
        super().redraw()
        message, folded = self.node, self._is_folded()
        reply = message.reply or Reply(finish="stop", closed=True)
        self._heading.show(self._heading_text(reply, folded))
        self.reasoning.display = bool(message.reasoning.strip()) and not folded
        self.reasoning.draw_as("plain" if self.as_source else "thought")
        self.answer.draw_as("plain" if self.as_source else "markdown")
        thought_tints = author_tints(message.thought) + self._marks(message.reasoning)
        answer_tints = author_tints(message.body) + self._marks(message.content)
        if (logprobs := self.shown.logprobs or unpacked(reply.logprobs)).spans:
            thought_tints += self._token_tints.of(logprobs, "reasoning")
            answer_tints += self._token_tints.of(logprobs, "answer")
        self.reasoning.show(message.reasoning, thought_tints)
        marks, thinking = marks_of(reply), self.shown.live and not reply.closed
        preset = reply.preset
        expected = thinking and bool(reply.is_probed or preset.rules or preset.avoid or preset.form)
        self.reasoning.show_marks(marks, reply.fired, expected)
        self._probes.show(self._probes_text(marks, thinking) if marks else Content())
        self.answer.display = bool(message.content)
        self.answer.show(message.content, answer_tints)
        self._notes.show(Content("\n").join(self._note_lines(reply)))
        self._footer.show(Content() if self.shown.live else self._footer_text())

    def _heading_text(self, reply: Reply, folded: bool) -> Content:
        thinking = self.shown.live and not reply.closed
        if not (self.node.reasoning or reply.prefill or thinking):
            return Content()
        name = "Paused" if self.shown.paused else "Thinking…" if thinking else "Reasoning"
        if reply.prefill.closed and self.node.reasoning == reply.prefill.reasoning:
            name = (
                "Reasoning prefilled" if len(reply.prefill.reasoning) > 80 else "Reasoning skipped"
            )
        parts = [safe(f"{'▸' if folded else '▾'} {name}")]
        if reply.usage.reasoning:
            parts.append(safe(figures.tokens(figures.count(reply.usage, "reasoning"))))
        label = reply.preset.name or (reply.prefill.kind if reply.prefill else "")
        if label and (name, label) != ("Reasoning skipped", "skip"):
            parts.append(safe(label, "$prefill"))
        if fired := sum(firing.kind != "form" for firing in reply.fired):
            parts.append(safe(f"rules fired {fired}×", "$accent"))
        if self.node.wrapped_up or reply.reasoning_end == "turn":
            ending = "closed by thinkchat" if reply.reasoning_end == "turn" else "wrapped up"
            parts.append(safe(ending, "$accent"))
        return Content(" · ").join(parts)

    def _probes_text(self, marks: list[Mark], thinking: bool) -> Content:
        """Once the thought is over, its answer may differ, so no value is put forward."""
        last, changes = marks[-1], [mark.answer for mark in marks if mark.changed]
        values = ["…", *changes[-_PROBES_SHOWN:]] if len(changes) > _PROBES_SHOWN else changes
        if not last.probe.answer:
            said = safe(f"The probes found no short answer{' so far' if thinking else ''}")
        elif thinking:
            said = safe("Probes so far: " + "".join(f"{value} → " for value in values[:-1]))
            said += safe(last.answer, "bold $accent") + f" · {last.confidence}"
        else:
            said = safe(f"Probes on the way: {' → '.join(values)}")
        return said + self._offers(("list", "leanings"))

    def _offers(self, *offers: tuple[str, str], gap: str = " ") -> Content:
        links = [link(safe(f"[{label}]", "$primary"), action) for label, action in offers]
        return Content() if self._bare else Content(gap) + Content(" ").join(links)

    def _note_lines(self, reply: Reply) -> list[Content]:
        lines = [
            safe(text, "$muted" if text.startswith("auto ") else "$warning")
            for text in reply.notices
        ]
        if self.as_source:
            lines.append(safe("Shown as its source.", "$muted") + self._offers(("back", "source")))
        hurry = [] if reply.closed else [("answer now", "answer_now")]
        go_on = "let it go on", "let_go_on"
        if reply.reasoning_end == "loop" and not self.shown.live:
            lines.append(self._offers(go_on, gap=""))
        elif reply.looping and self.shown.live and reply.reasoning_end != "loop":
            warning = "The reply is repeating itself, and will soon be ended."
            lines.append(safe(warning, "$warning") + self._offers(*hurry, go_on))
        if not self.shown.live and (ending := figures.ending(self.node)):
            # Going on from a closed thought that got no answer would get none again.
            silent = reply.finish == "stop" and reply.closed
            wrote = (self.node.reasoning or self.node.content) and not silent
            offers = [("continue", "resume"), *hurry] if wrote else [("try again", "regenerate")]
            if reply.looping and reply.finish == "length":
                offers[0] = go_on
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
        reply = self.node.reply
        facts = [safe(figures.summary(reply))] if reply and reply.usage.generated else []
        actions = ("edit", "edit"), ("retry", "regenerate"), ("copy", "copy_answer")
        links = Content("  ").join(
            link(safe(label, "$primary 70%"), name) for label, name in actions
        )
        return Content(" · ").join([*self._branches(), *facts, links])
