"""The attached files and outputs, one by one, with what the model will be given of each."""

from textual.app import ComposeResult
from textual.containers import VerticalScroll
from textual.widgets import Label, OptionList
from textual.widgets.option_list import Option

from thinkchat.chat.attaching import Attaching
from thinkchat.chat.attachments import attached
from thinkchat.core.messages import Attached
from thinkchat.support.text import clipped, one_line
from thinkchat.tui.host import bindings, safe
from thinkchat.tui.screens.dialog import Dialog
from thinkchat.tui.widgets.text_view import TextView

_LONGEST_PREVIEW = 50_000


class AttachmentScreen(Dialog[tuple[str, ...]]):
    """Closes with the names of the files that the user has removed."""

    AUTO_FOCUS = "OptionList"

    BINDINGS = bindings({"pageup": "turn(-1)", "pagedown": "turn(1)"}, priority=True)

    def __init__(
        self, attaching: Attaching, detached: tuple[str, ...], outputs: tuple[Attached, ...]
    ) -> None:
        super().__init__("Attachments", "wide attachments")
        self._attaching, self._detached = attaching, set(detached)
        self._files = [*outputs[::-1], *attached(attaching.mentions)]
        self._preview = TextView("plain")
        self._scroller = VerticalScroll(self._preview)
        self._total, self._list = Label(classes="note"), OptionList(compact=True)

    def body(self) -> ComposeResult:
        yield from (self._total, self._list, self._scroller)

    def on_mount(self) -> None:
        self._draw(0)

    def _draw(self, highlighted: int) -> None:
        size_of = self._attaching.size_of
        kept = [file for file in self._files if file.name not in self._detached]
        self._total.update(safe(f"{size_of(kept)}. Enter removes or puts back; PageDown reads on."))
        self._list.set_options(
            Option(
                safe(
                    f"[{' ' if file.name in self._detached else 'x'}] {one_line(file.name, 200)}  "
                )
                + safe(size_of([file]), "$muted")
            )
            for file in self._files
        )
        self._list.highlighted = highlighted

    def on_option_list_option_highlighted(self, event: OptionList.OptionHighlighted) -> None:
        file = self._files[event.option_index]
        text = file.content if isinstance(file, Attached) else "An image."
        self._preview.show(clipped(text, _LONGEST_PREVIEW))
        self._scroller.scroll_home(animate=False)

    def action_turn(self, pages: int) -> None:
        self._scroller.scroll_relative(y=pages * self._scroller.size.height, animate=False)

    def on_option_list_option_selected(self, event: OptionList.OptionSelected) -> None:
        self._detached ^= {self._files[event.option_index].name}
        self._draw(event.option_index)

    def action_close(self) -> None:
        self.finish(tuple(sorted(self._detached)))
