"""The exact prompt of a turn, what was cached of it, and why the rest was not."""

from collections.abc import Callable

from textual.app import ComposeResult
from textual.containers import Horizontal, VerticalScroll
from textual.content import Content

from thinkchat.backends.protocol import Capabilities
from thinkchat.core import figures
from thinkchat.core.node import Node
from thinkchat.core.reply import Miss, Reply, SentPrompt
from thinkchat.support.text import size_label
from thinkchat.tui.host import bindings, host, safe
from thinkchat.tui.render.painter import Tint
from thinkchat.tui.screens.dialog import Dialog, button
from thinkchat.tui.widgets.bars import token_figures
from thinkchat.tui.widgets.messages import Line
from thinkchat.tui.widgets.text_view import TextView

_LEVELS = "▁▂▃▄▅▆▇█"
_CHARTED = 8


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
            token_figures(reply),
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
