"""The attached files, one by one."""

from textual.app import ComposeResult
from textual.widgets import Label, OptionList
from textual.widgets.option_list import Option

from thinkchat.chat.attachments import Attaching, attached
from thinkchat.tui.host import safe
from thinkchat.tui.screens.dialog import Dialog


class AttachmentScreen(Dialog[tuple[str, ...]]):
    """Closes with the names of the files that the user has removed."""

    AUTO_FOCUS = "OptionList"

    def __init__(self, attaching: Attaching, detached: tuple[str, ...]) -> None:
        super().__init__("Attachments", "picker")
        self._attaching, self._detached = attaching, set(detached)
        self._files = attached(attaching.mentions)
        self._total, self._list = Label(), OptionList(compact=True)

    def body(self) -> ComposeResult:
        yield from (self._total, self._list)

    def on_mount(self) -> None:
        self._draw(0)

    def _draw(self, highlighted: int) -> None:
        size_of = self._attaching.size_of
        kept = [file for file in self._files if file.name not in self._detached]
        self._total.update(safe(f"{size_of(kept)}. Enter removes a file, or puts it back."))
        self._list.set_options(
            Option(
                safe(f"[{' ' if file.name in self._detached else 'x'}] {file.name}  ")
                + safe(size_of([file]), "$muted")
            )
            for file in self._files
        )
        self._list.highlighted = highlighted

    def on_option_list_option_selected(self, event: OptionList.OptionSelected) -> None:
        self._detached ^= {self._files[event.option_index].name}
        self._draw(event.option_index)

    def action_close(self) -> None:
        self.finish(tuple(sorted(self._detached)))
