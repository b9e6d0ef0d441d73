"""What the keys do."""

from textual.app import ComposeResult
from textual.containers import VerticalScroll
from textual.content import Content
from textual.widgets import Static

from thinkchat.tui.host import host, safe
from thinkchat.tui.keys import SCOPES
from thinkchat.tui.screens.dialog import Dialog

_IDEA = (
    "A prefill is the start of the model's turn, written by you. Leave the reasoning open to steer "
    "it, close it to skip it, or start the answer. Tab moves from the message to the prefill; "
    "Up in an empty editor selects a message. Type / for commands, and @ to attach files."
)


class HelpScreen(Dialog[None]):
    def __init__(self) -> None:
        super().__init__("Help", "wide")

    def body(self) -> ComposeResult:
        lines = [safe(_IDEA)]
        actions = host(self).keymap.actions.values()
        for scope, heading in SCOPES.items():
            lines.append(safe(f"\n{heading}", "bold $primary"))
            listed = (action for action in actions if action.scope == scope)
            for action in sorted(listed, key=lambda action: not action.keys):
                key = action.keys[0] if action.keys else action.slash or "(palette)"
                lines.append(
                    safe(f"{key:>10}  ", "$accent")
                    + action.title
                    + safe(f"  {action.usage}" if action.keys and action.usage else "", "$accent")
                    + safe(f"  {action.name}", "$muted")
                )
        lines.append(safe("\nThe grey names rebind keys, under [keys] in config.toml.", "$muted"))
        yield VerticalScroll(Static(Content("\n").join(lines)))
