"""Small inputs, changed where the stock ones fall short."""

from textual.content import Content
from textual.widgets import Checkbox, Input

from thinkchat.text import visible


class LineInput(Input):
    """Lets no control character reach the screen."""

    def on_mount(self) -> None:
        self.cursor_blink = False

    def validate_value(self, value: str) -> str:
        return visible(value).replace("\n", " ").replace("\t", " ")


class Tick(Checkbox):
    """Textual's box always holds an X and tells its state by colour alone."""

    def __init__(self, label: str, value: bool = False, tooltip: str | None = None) -> None:
        super().__init__(label, value, tooltip=tooltip, compact=True)

    @property
    def _button(self) -> Content:
        return Content("[x]" if self.value else "[ ]")
