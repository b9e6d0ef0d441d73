"""The one-row bars: the header, the status line and the footer."""

from collections.abc import Sequence

from textual.content import Content
from textual.geometry import Size
from textual.widget import Widget

from thinkchat.backends.events import Progress
from thinkchat.core import figures
from thinkchat.core.reply import Reply
from thinkchat.tui.host import host, link, safe

_BAR_CELLS, _LEAST_ROOM, _NARROW = 12, 8, 90


class TextBar(Widget):
    """Text at the left and at the right. Changing it never lays the screen out again."""

    ALLOW_SELECT = False

    def __init__(self, classes: str = "") -> None:
        super().__init__(classes=classes)
        self.auto_links = False
        self._sides = Content(), Content()

    def show(self, left: Content, right: Content | None = None) -> None:
        sides = left, right or Content()
        if not all(new.is_same(old) for new, old in zip(sides, self._sides, strict=True)):
            self._sides = sides
            self.refresh()

    def get_content_height(self, container: Size, viewport: Size, width: int) -> int:
        return 1

    def render(self) -> Content:
        (left, right), width = self._sides, self.size.width
        right = right.truncate(max(width // 2, width - left.cell_length - 2), ellipsis=True)
        gap = "  " if right else ""
        room = width - right.cell_length - len(gap)
        return left.truncate(room, ellipsis=True, pad=True) + gap + right


class FigureBar(TextBar):
    """Figures, which come before the text at the right. Unknown ones give way if room is short."""

    def __init__(self) -> None:
        super().__init__("status")
        self._figures: list[Content] = []

    def fill(
        self, parts: Sequence[Content], right: Content | None = None, begun: bool = True
    ) -> None:
        """Before a reply has `begun`, there is nothing to be unknown."""
        self._figures = [part for part in parts if begun or _is_known(part)]
        self.show(Content("  ").join(self._figures), right)

    def render(self) -> Content:
        (left, right), width = self._sides, self.size.width
        if width < _NARROW or left.cell_length + right.cell_length + 2 > width:
            left = Content("  ").join(part for part in self._figures if _is_known(part))
        if (room := width - left.cell_length - 2) < min(right.cell_length, _LEAST_ROOM):
            return left.truncate(width, ellipsis=True)
        right = right.truncate(room, ellipsis=True)
        return left.truncate(width - right.cell_length, pad=True) + right


def _is_known(figure: Content) -> bool:
    return figures.UNKNOWN not in figure.plain or any(map(str.isdigit, figure.plain))


class KeyBar(TextBar):
    """As many keys as fit, and always the last. Each is an action and its label."""

    def __init__(self) -> None:
        super().__init__()
        self._keys: list[Content] = []

    def offer(self, *offers: tuple[str, str]) -> None:
        actions = host(self).keymap.actions
        self._keys = [
            link(safe(f"{actions[name].label} ", "bold $accent") + label, name)
            for name, label in offers
        ]
        self.show(Content("   ").join(self._keys))

    def render(self) -> Content:
        keys = self._keys[:]
        while (row := Content("   ").join(keys)).cell_length > self.size.width and keys[2:]:
            del keys[-2]
        return row.truncate(self.size.width, ellipsis=True)


def _figure(label: str, value: str, colour: str = "foreground") -> Content:
    return safe(f"{label} ") + safe(value, f"${colour}")


def _count(reply: Reply, name: str, colour: str = "foreground") -> Content:
    return _figure(name, figures.count(reply.usage, name), colour)


def cached_figure(reply: Reply) -> Content:
    warmed = f" ({reply.usage.warmed:,} warmed)" if reply.usage.warmed else ""
    return _count(reply, "cached", "cached") + warmed


def token_figures(reply: Reply) -> list[Content]:
    tinted = (_count(reply, name, name) for name in ("evaluated", "prefill", "reasoning"))
    parts = [cached_figure(reply), *tinted, _count(reply, "answer")]
    if reply.usage.probed:
        parts.append(_figure("probes", figures.count(reply.usage, "probed")))
    return parts


def pace_figures(reply: Reply, context: int | None = None) -> list[Content]:
    gain = figures.draft_gain(reply)
    return [
        _figure("reuse", figures.percent(reply.usage.reuse), "cached"),
        _figure("first token", figures.seconds(reply.timing.first_token_s)),
        safe(figures.speed(reply), "$foreground") + (f" tok/s ({gain})" if gain else " tok/s"),
        _figure("context", figures.context(reply, context)),
    ]


def meter(share: float, cells: int, colour: str) -> Content:
    filled = max(0, min(cells, round(cells * share)))
    return safe("━" * filled, colour) + safe("━" * (cells - filled), "$panel")


def progress_bar(label: str, progress: Progress) -> Content:
    bar = meter(progress.done / max(1, progress.total), _BAR_CELLS, "$evaluated")
    return safe(f"{label} ", "$evaluated") + bar + f" {progress.done:,}/{progress.total:,}"


def reply_figures(reply: Reply) -> Content:
    """The short form, for half a screen."""
    cached = _count(reply, "cached", "cached")
    cached += safe(f"/{figures.count(reply.usage, 'prompt')}", "$cached")
    parts = _count(reply, "reasoning", "reasoning"), _count(reply, "answer"), cached
    return Content("  ").join(parts)
