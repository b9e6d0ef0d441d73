"""What the keys do."""

from textual.app import ComposeResult
from textual.containers import VerticalScroll
from textual.content import Content
from textual.widgets import Static

from thinkchat.tui.host import host, safe
from thinkchat.tui.keys import SCOPES, Action
from thinkchat.tui.screens.dialog import Dialog

_IDEA = (
    "A prefill is the start of the model's turn, written by you. Leave the reasoning open to steer "
    "it, close it to skip it, or start the answer. Tab moves from the message to the prefill; "
    "Up in an empty editor selects a message. Type / for commands, @ to attach files, and ! to "
    "run a shell command."
)
_KEY_CELLS = 10


class _Rows(Static):
    """A row for each action, whose words wrap beside its key and not under it."""

    def __init__(self, actions: list[Action]) -> None:
        super().__init__(" ")
        self._listed = actions

    def on_resize(self) -> None:
        self.update(
            Content("\n").join(row for action in self._listed for row in self._rows(action))
        )

    def _rows(self, action: Action) -> list[Content]:
        key = action.keys[0] if action.keys else action.slash or "(palette)"
        usage = safe(f"  {action.usage}" if action.keys and action.usage else "", "$accent")
        said, name = safe(action.title) + usage, safe(action.name, "$muted")
        lead, gap = safe(f"{key:>{_KEY_CELLS}}  ", "$accent"), " " * (_KEY_CELLS + 2)
        if lead.cell_length + said.cell_length + 2 + name.cell_length <= self.size.width:
            return [lead + said + "  " + name]
        return [lead + said, gap + name]


class HelpScreen(Dialog[None]):
    def __init__(self) -> None:
        super().__init__("Help", "wide")

    def body(self) -> ComposeResult:
        actions = host(self).keymap.actions.values()
        with VerticalScroll():
            yield Static(safe(_IDEA))
            for scope, heading in SCOPES.items():
                yield Static(safe(f"\n{heading}", "bold $primary"))
                listed = (action for action in actions if action.scope == scope)
                yield _Rows(sorted(listed, key=lambda action: not action.keys))
            yield Static(
                safe("\nThe grey names rebind keys, under [keys] in config.toml.", "$muted")
            )
