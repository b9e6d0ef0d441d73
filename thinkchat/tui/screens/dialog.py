"""The frame that all dialogs share."""

from typing import ClassVar, TypeVar

from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.containers import Vertical
from textual.screen import ModalScreen
from textual.widgets import Button

from thinkchat.tui.host import safe

T = TypeVar("T")


def button(label: str, action: str, primary: bool = False) -> Button:
    variant = "primary" if primary else "default"
    return Button(safe(label), variant, compact=True, action=action)  # type: ignore[arg-type]


class Dialog(ModalScreen[T | None]):
    """Escape, or a click on its label, closes it with None."""

    BINDINGS: ClassVar[list[BindingType]] = [Binding("escape", "close", show=False)]

    def __init__(self, title: str, classes: str = "") -> None:
        super().__init__()
        self.frame = Vertical(classes=f"dialog {classes}")
        self.frame.border_title = safe(title)
        self.frame.border_subtitle = "[@click=screen.close]esc ✕[/]"

    def compose(self) -> ComposeResult:
        with self.frame:
            yield from self.body()

    def body(self) -> ComposeResult:
        raise NotImplementedError

    def action_close(self) -> None:
        self.finish(None)

    def finish(self, result: T | None) -> None:
        if self.is_active:  # A second key can arrive while the first is closing the dialog.
            self.dismiss(result)
