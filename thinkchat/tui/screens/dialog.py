"""The frame that all dialogs share, and the dialog of labelled fields."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import Literal, TypeVar

from textual.app import ComposeResult
from textual.containers import Horizontal, Vertical, VerticalScroll
from textual.screen import ModalScreen
from textual.widgets import Button, Label, Select

from thinkchat.support.errors import ThinkchatError
from thinkchat.support.records import Record
from thinkchat.tui.host import Host, bindings, safe
from thinkchat.tui.widgets.editors import ExactArea, LineInput
from thinkchat.tui.widgets.messages import Line
from thinkchat.tui.widgets.text_view import TextView

T = TypeVar("T")


def button(label: str, action: str, primary: bool = False) -> Button:
    variant = "primary" if primary else "default"
    return Button(safe(label), variant, compact=True, action=action)  # type: ignore[arg-type]


class Dialog(ModalScreen[T | None]):
    """A framed modal screen. Escape, or a click on its label, closes it with None."""

    BINDINGS = bindings({"escape": "close"})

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


class Confirm(Dialog[bool]):
    """Shows all of a text before it is acted on. Enter agrees to nothing: it may be pasted too."""

    AUTO_FOCUS = "VerticalScroll"
    BINDINGS = bindings({"ctrl+s": "agree"})

    def __init__(self, title: str, why: str, text: str, verb: str) -> None:
        super().__init__(title, "reading")
        self._why, self._verb, self._text = why, verb, TextView("plain")
        self._text.show(text)

    def body(self) -> ComposeResult:
        yield from (Label(safe(self._why), classes="note lead"), VerticalScroll(self._text))
        yield Horizontal(button(f"^s {self._verb}", "screen.agree", True), classes="buttons")

    def action_agree(self) -> None:
        self.finish(True)


class Field(Record, frozen=True):
    key: str
    label: str
    value: str = ""
    hint: str = ""
    kind: Literal["line", "text"] = "line"
    choices: Sequence[str] = ()


def number(text: str) -> object:
    """A field's number; None if empty. Other text is passed on, for the record's check to name."""
    for kind in (int, float):
        with suppress(ValueError):
            return kind(text)
    return text.strip() or None


def shown(value: object) -> str:
    return "" if value is None else str(value)


class Form(Dialog[T]):
    """Labelled fields. `accept` turns their values into the result, or raises an error to show."""

    AUTO_FOCUS = "LineInput, ExactArea"
    BINDINGS = bindings({"ctrl+s": "submit"})
    # Or keys that arrive together with these would still go to the old field.
    BINDINGS += bindings({"tab": "app.focus_next", "shift+tab": "app.focus_previous"}, True)

    def __init__(
        self,
        title: str,
        fields: Sequence[Field],
        accept: Callable[[dict[str, str]], T],
        verb: str = "Save",
    ) -> None:
        super().__init__(title, "form")
        self._fields, self._accept, self._verb = fields, accept, verb
        self.inputs = {field.key: _input(field) for field in fields}
        self.error = Line("failure")

    def body(self) -> ComposeResult:
        with VerticalScroll(can_focus=False):
            yield from (row for _, row in self.rows())
        yield self.error
        yield Horizontal(button(f"^s {self._verb}", "screen.submit", True), classes="buttons")

    def rows(self) -> Iterator[tuple[str, Horizontal]]:
        for field in self._fields:
            label, box = Label(safe(field.label)), self.inputs[field.key]
            yield field.key, Horizontal(label, box, classes="field")

    @property
    def values(self) -> dict[str, str]:
        return {key: str(box.value) for key, box in self.inputs.items()}

    def on_input_submitted(self) -> None:
        self.action_submit()

    def action_submit(self) -> None:
        try:
            self.finish(self._accept(self.values))
        except ThinkchatError as error:
            self.error.show(safe(str(error)))


def _input(field: Field) -> LineInput | ExactArea | Select[str]:
    if field.choices:
        options = [(safe(choice), choice) for choice in field.choices]
        return Select(options, value=field.value, allow_blank=False, compact=True)
    if field.kind == "text":
        return ExactArea(field.value, placeholder=field.hint, compact=True)
    return LineInput(field.value, placeholder=field.hint, compact=True)


async def ask_line(
    app: Host, title: str, label: str, value: str = "", hint: str = ""
) -> str | None:
    field = Field("line", label, value, hint)
    form = Form(title, [field], lambda values: values["line"].strip(), "OK")
    return await app.push_screen_wait(form)
