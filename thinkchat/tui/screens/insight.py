"""Looking inside a reply: its exact prompt and cache, its probes, and its tokens."""

from collections.abc import Awaitable, Callable
from typing import Literal

from rich.cells import set_cell_size
from textual import events
from textual.app import ComposeResult
from textual.containers import Horizontal, VerticalScroll
from textual.content import Content
from textual.geometry import Region
from textual.widgets import OptionList

from thinkchat.backends.protocol import Capabilities
from thinkchat.core import figures
from thinkchat.core.figures import Mark, marks_of
from thinkchat.core.logprobs import Candidate, Logprobs, TokenSpan
from thinkchat.core.node import Node
from thinkchat.core.reply import Miss, Reply, SentPrompt
from thinkchat.support.records import Record
from thinkchat.support.text import one_line, size_label, visible
from thinkchat.tui.host import bindings, host, safe
from thinkchat.tui.render.painter import BELOW, SHOWN_WHITESPACE, Tint, TokenTints, span_under
from thinkchat.tui.screens.dialog import Dialog, button
from thinkchat.tui.widgets import bars
from thinkchat.tui.widgets.bars import token_figures
from thinkchat.tui.widgets.messages import Line
from thinkchat.tui.widgets.text_view import TextView, TokenText

_LEVELS = "▁▂▃▄▅▆▇█"
_CHARTED = 8
Probing = Callable[[Callable[[Node], None]], Awaitable[None]]
_DIVIDER = "\n\n"
_PAGE, _LABEL = 10, 14
_KEYS = "←→↑↓ move   n p next, previous doubt   1-9 go on with that one   tab list"


class Inspector(Dialog[None]):
    BINDINGS = bindings({"left": "step(-1)", "right": "step(1)"}, True) + bindings({"c": "copy"})

    def __init__(
        self,
        replies: list[Node],
        selected: int,
        prompt_of: Callable[[int], SentPrompt | None],
        capabilities: Capabilities | None,
    ) -> None:
        super().__init__("Prompt inspector", "wide inspector")
        self._replies, self._prompt_of = replies, prompt_of
        self._lanes = ""
        if capabilities and capabilities.lane_bytes:
            self._lanes = f"  {capabilities.lanes} lanes of {size_label(capabilities.lane_bytes)}"
        later = (at for at, node in enumerate(replies) if node.id >= selected)
        self._index = next(later, len(replies) - 1)
        self._facts, self._miss, self.text = Line("facts"), Line("miss"), TextView("raw")
        self._scroller = VerticalScroll(self.text)

    def body(self) -> ComposeResult:
        yield from (self._facts, self._miss, self._scroller)
        yield Horizontal(
            button("← Earlier", "screen.step(-1)"),
            button("→ Later", "screen.step(1)"),
            button("c Copy", "screen.copy"),
            classes="buttons",
        )

    def on_mount(self) -> None:
        host(self).attempt(self._draw)

    def action_step(self, by: int) -> None:
        self._index = max(0, min(len(self._replies) - 1, self._index + by))
        host(self).attempt(self._draw)

    def action_copy(self) -> None:
        self.app.copy_to_clipboard(self.text.text)
        self.app.notify("Copied the prompt.")

    def _draw(self) -> None:
        message = self._replies[self._index]
        reply, prompt = message.reply or Reply(), self._prompt_of(message.id)
        route, mark = reply.route or figures.UNKNOWN, reply.fingerprint or figures.UNKNOWN
        facts = f"route {route}  fingerprint {mark}{self._lanes}"
        lines = [
            safe(f"Turn {self._index + 1} of {len(self._replies)}  ", "bold $foreground")
            + safe(facts),
            Content("  ").join(token_figures(reply)),
            safe("reuse per turn  ") + self._chart(),
        ]
        if not prompt:
            lines.append(safe("No prompt was recorded for this reply.", "$warning"))
        elif not prompt.exact:
            lines.append(
                safe("The server renders the prompt; these are the messages sent.", "$warning")
            )
        elif prompt.cached_end is None:
            lines.append(safe("The server does not say where its cache ended.", "$warning"))
        self._facts.show(Content("\n").join(lines))
        self._miss.show(_explained(reply.miss) if reply.miss else Content())
        self.text.show(prompt.text if prompt else "", _tints(prompt) if prompt else ())
        self._scroller.anchor()

    def _chart(self) -> Content:
        bars, first = [], max(0, min(self._index - _CHARTED // 2, len(self._replies) - _CHARTED))
        for index, message in enumerate(self._replies[first : first + _CHARTED], first):
            reuse = message.reply.usage.reuse if message.reply else None
            bar = "" if reuse is None else _LEVELS[max(0, min(7, int(reuse * 8)))] * 2
            style = "bold $primary" if index == self._index else "$cached 70%"
            bars.append(safe(bar + figures.percent(reuse), style))
        return Content(" ").join(bars)


def _tints(prompt: SentPrompt) -> tuple[Tint, ...]:
    prefill = prompt.prefill_start, len(prompt.text), "prefill"
    if prompt.cached_end is None:
        return (prefill,)
    end = prompt.cached_end
    return (0, end, "cached"), (end, len(prompt.text), "evaluated"), prefill


def _explained(miss: Miss) -> Content:
    lines = [safe(figures.miss_summary(miss), "bold $warning"), safe(miss.explanation)]
    before = miss.before[-20:].replace("\n", "↵")
    for label, text, colour in (("was", miss.was, "$error"), ("now", miss.now, "$success")):
        if miss.was != miss.now:
            shown = safe(text[:44].replace("\n", "↵"), colour)
            lines.append(safe(f"{label}  …{before}", "$muted") + shown)
    lines[0] += safe(f" At character {miss.offset:,}.", "$muted")
    return Content("\n").join(lines)


class FromMark(Record, frozen=True):
    action: Literal["answer", "edit"]
    offset: int


def _row(mark: Mark) -> Content:
    colour = "bold $accent" if mark.changed else "$foreground" if mark.probe.answer else "$muted"
    answer = set_cell_size(one_line(mark.answer, 24), 24)
    return (
        safe(f"token {mark.probe.at:>5,}  ", "$muted")
        + safe(f"{'◆' if mark.changed else '·'} {answer}", colour)
        + safe(f" {mark.confidence:>4} ")
        + bars.meter(mark.probe.confidence or 0, 12, "$accent")
    )


class ProbeScreen(Dialog[FromMark]):
    """A thought's probes. `probing` makes new ones, at once if there are none."""

    AUTO_FOCUS = "OptionList"
    BINDINGS = bindings({"a": "leave('answer')", "e": "leave('edit')", "r": "probe"})

    def __init__(self, node: Node, index: int | None, probing: Probing) -> None:
        super().__init__("Probes: what the model would have answered", "wide probe-list")
        self._node, self._first, self._probing = node, index, probing
        self._marks: list[Mark] = []
        self.list, self._state = OptionList(compact=True), Line("note")
        self._passage = TextView("thought")
        self._scroller = VerticalScroll(self._passage)

    def body(self) -> ComposeResult:
        yield from (self.list, self._state, self._scroller)
        yield Horizontal(
            button("a Answer from here", "screen.leave('answer')", True),
            button("e Edit from here", "screen.leave('edit')"),
            button("r Probe again", "screen.probe"),
            classes="buttons",
        )

    def on_mount(self) -> None:
        self._show(self._node)
        changes = [at for at, mark in enumerate(self._marks) if mark.changed]
        self.list.highlighted = max(changes, default=0) if self._first is None else self._first
        if not self._marks:
            self.action_probe()

    def _show(self, node: Node) -> None:
        self._node, self._marks = node, marks_of(node.reply or Reply())
        highlighted = self.list.highlighted
        self.list.set_options(map(_row, self._marks))
        self.list.highlighted = highlighted or 0

    def action_probe(self) -> None:
        async def probe() -> None:
            self._state.show(safe("Probing…", "$evaluated"))
            with host(self).toasting():
                await self._probing(self._show)
            too_short = "There is no probe. They are made between the paragraphs of a thought."
            self._state.show(safe("" if self._marks else too_short))

        self.run_worker(probe(), exclusive=True)

    def on_option_list_option_highlighted(self, event: OptionList.OptionHighlighted) -> None:
        """Shows what the model thought since the probe before."""
        offsets = [0, *(mark.probe.offset for mark in self._marks)][event.option_index :]
        if len(offsets) > 1:
            self._passage.show(self._node.reasoning[offsets[0] : offsets[1]].strip())
            self._scroller.anchor()

    def action_leave(self, action: Literal["answer", "edit"]) -> None:
        if self._marks and (index := self.list.highlighted) is not None:
            self.finish(FromMark(action, self._marks[index].probe.offset))


class Pick(Record, frozen=True):
    span: TokenSpan
    token: str


def _label(text: str) -> str:
    return visible(text.translate(SHOWN_WHITESPACE)) or "(end of turn)"


def _percent(probability: float) -> str:
    return "<0.1%" if probability < 0.001 else f"{probability:.1%}"


class _Scroller(VerticalScroll, inherit_bindings=False):
    BINDINGS = bindings(
        {
            "left": "screen.step(-1)",
            "right": "screen.step(1)",
            "up": "screen.climb(-1)",
            "down": "screen.climb(1)",
            "pageup": f"screen.climb(-{_PAGE})",
            "pagedown": f"screen.climb({_PAGE})",
            "home": "screen.step(-9999999)",
            "end": "screen.step(9999999)",
            "enter,tab": "screen.to_list",
        }
    )


class TokenScreen(Dialog[Pick]):
    AUTO_FOCUS = "_Scroller"
    BINDINGS = bindings({"n": "doubt(1)", "p": "doubt(-1)"})
    BINDINGS += bindings({str(at + 1): f"pick({at})" for at in range(9)})

    def __init__(self, node: Node, logprobs: Logprobs, cursor: int) -> None:
        super().__init__("Tokens: coloured under 50%, underlined under 20%", "wide tokens")
        self._logprobs, self.text = logprobs, TokenText()
        lead = node.reasoning + _DIVIDER if node.reasoning else ""
        self._starts = {"reasoning": 0, "answer": len(lead)}
        tints, shift = TokenTints(), len(lead)
        thought, answer = tints.of(logprobs, "reasoning"), tints.of(logprobs, "answer")
        thought = tuple((low, min(high, len(node.reasoning)), name) for low, high, name in thought)
        answer = tuple((low + shift, high + shift, name) for low, high, name in answer)
        self.text.show(lead + node.content, thought + answer)
        self.text.cursor = cursor
        self._scroller, self._chosen = _Scroller(self.text), Line("chosen")
        self.alternatives, self._keys = OptionList(compact=True), Line("note")

    def body(self) -> ComposeResult:
        yield self._chosen
        yield Horizontal(self._scroller, self.alternatives)
        yield self._keys

    def on_mount(self) -> None:
        self._keys.show(safe(_KEYS))
        self.call_after_refresh(self._move_to, self.text.cursor)

    @property
    def _span(self) -> TokenSpan:
        return self._logprobs.spans[self.text.cursor]

    @property
    def _top(self) -> tuple[Candidate, ...]:
        return self._logprobs.at(self._span)[0].top

    def _place(self) -> tuple[int, int]:
        return self.text.place_of_cursor(self._starts[self._span.side] + self._span.start)

    def _move_to(self, index: int) -> None:
        self.text.cursor = max(0, min(index, len(self._logprobs.spans) - 1))
        self.text.refresh()
        around = Region(0, max(0, self._place()[1] - 1), 1, 3)
        self.call_after_refresh(self._scroller.scroll_to_region, around, animate=False)
        tokens = self._logprobs.at(self._span)
        written = _label(b"".join(token.raw for token in tokens).decode(errors="replace"))
        facts = f"  {_percent(self._logprobs.probability(self._span))}, in the {self._span.side}"
        if len(tokens) > 1:
            facts += f", as {len(tokens)} tokens"
        self._chosen.show(safe(written, "bold $primary") + safe(facts))
        rows = [self._row(at, top, top.raw == tokens[0].raw) for at, top in enumerate(self._top)]
        self.alternatives.set_options(rows)

    def _row(self, index: int, candidate: Candidate, sampled: bool) -> Content:
        colour = "$primary" if sampled else "$foreground" if candidate.whole else "$muted"
        return (
            safe(f"{index + 1 if index < 9 else ' '} ", "$accent")
            + safe(set_cell_size(_label(candidate.text), _LABEL), colour)
            + safe(f" {_percent(candidate.probability):>6} ")
            + bars.meter(candidate.probability, 6, "$primary")
        )

    def action_step(self, by: int) -> None:
        self._move_to(self.text.cursor + by)

    def action_climb(self, by: int) -> None:
        column, row = self._place()
        span = self.text.span_near(column, row + by, by)
        if span is not None and (span > self.text.cursor) == (by > 0):
            self._move_to(span)

    def action_doubt(self, by: int) -> None:
        logprobs, cursor = self._logprobs, self.text.cursor
        ahead = range(cursor + by, len(logprobs.spans) if by > 0 else -1, by)
        unsure = (at for at in ahead if logprobs.probability(logprobs.spans[at]) < BELOW[0])
        self._move_to(next(unsure, cursor))

    def action_to_list(self) -> None:
        self.alternatives.focus().action_first()

    def action_pick(self, index: int) -> None:
        if index >= len(self._top):
            return
        if self._top[index].whole:
            self.finish(Pick(self._span, self._top[index].text))
        else:
            self.app.notify("That token is only a part of a character.", severity="warning")

    def on_option_list_option_selected(self, event: OptionList.OptionSelected) -> None:
        self.action_pick(event.option_index)

    def on_click(self, event: events.Click) -> None:
        if (span := span_under(event.style)) is not None:
            self._move_to(span)
