"""Every action and its keys. One list feeds the keyboard, slash commands, palette and help."""

import difflib
import re
from collections.abc import Callable, Iterable, Mapping

from textual.keys import Keys

from thinkchat.core.config import config_path
from thinkchat.support.errors import ThinkchatError
from thinkchat.support.records import Record
from thinkchat.tui.internals import character_to_key

_COMMAND = re.compile(r"(/[A-Za-z]*)(?:\s+(.*))?", re.DOTALL)
_SHORT = {"ctrl+": "^", "escape": "esc", "left": "←", "right": "→"}
_ARROWS = {"up": "↑", "down": "↓"}


class Action(Record, frozen=True):
    """Something that the user can do: by its keys within `scope`, or from the palette."""

    name: str
    keys: tuple[str, ...]
    title: str
    scope: str
    usage: str = ""  # As a slash command, such as "/model [NAME]".

    @property
    def slash(self) -> str:
        return self.usage.partition(" ")[0]

    @property
    def argument(self) -> str:
        return self.usage.partition(" ")[2]

    @property
    def label(self) -> str:
        key = _ARROWS.get(self.keys[0], self.keys[0]) if self.keys else ""
        return re.sub("|".join(map(re.escape, _SHORT)), lambda name: _SHORT[name[0]], key)


SCOPES = {
    "editor": "In the editors",
    "line": "While you steer a thought",
    "chat": "Anywhere in the chat",
    "message": "On a selected message",
    "sidebar": "In the list of conversations",
    "compare": "In the compare pane",
    "presets": "In the preset library",
    "app": "Everywhere",
}
_ACTIONS: dict[str, list[tuple[str, ...]]] = {
    "editor": [
        ("send", "enter", "Send the message"),
        ("newline", "ctrl+j,shift+enter", "Start a new line"),
        ("prefill", "tab", "Move to the prefill, and on through its fields"),
    ],
    "line": [
        ("previous_sentence", "up", "Pick the previous sentence, to go on from there"),
        ("next_sentence", "down", "Pick the next sentence"),
    ],
    "chat": [
        ("stop", "escape", "Stop the reply, the call or the command"),
        ("cycle_preset", "ctrl+t", "Next preset"),
        ("presets", "f2", "Presets: pick, search and edit", "/preset [NAME]"),
        ("toggle_sticky", "ctrl+k", "Keep the prefill for every message, or not", "/keep"),
        ("pause", "ctrl+space,f10", "Pause the thought, or let it go on", "/pause"),
        ("answer_now", "ctrl+g", "Answer now: wrap the reasoning up"),
        ("let_go_on", "", "Let a reply that repeats itself go on", "/proceed"),
        ("compare", "ctrl+s", "Compare: send with and without the prefill"),
        ("regenerate", "ctrl+r", "Regenerate the reply with the current prefill", "/retry"),
        ("take_back", "ctrl+b", "Take the last queued message back"),
        ("fold", "ctrl+o", "Fold or unfold the reasoning, calls and files"),
        ("select", "ctrl+up,alt+up", "Select a message"),
        ("scroll_up", "pageup", "Scroll up"),
        ("scroll_down", "pagedown", "Scroll down"),
        ("new", "ctrl+n", "New conversation", "/new"),
        ("sidebar", "ctrl+l", "Show or hide the list of conversations"),
        ("search", "ctrl+f", "Search all conversations", "/search [WORDS]"),
        ("inspect", "f3", "Inspect the prompt and the cache", "/inspect"),
        ("leanings", "f5", "List the probes: what it would have answered", "/leanings"),
        ("settings", "f4", "Settings of this conversation", "/settings"),
        ("model", "f8", "Choose a model or a server", "/model [NAME]"),
        ("experiments", "f9", "Experiments: start one, or open its results", "/experiments"),
        ("external_editor", "f12", "Compose in $EDITOR"),
        ("attachments", "f7", "List the attached files, and remove some"),
        ("reattach", "alt+a,f11", "Attach the changed files again", "/reattach"),
        ("tools", "", "List the MCP tools, or trust a project's", "/tools"),
        ("decide", "", "Decide on the tool call that waits"),
        ("unfold_pastes", "", "Unfold the pastes in the message"),
        ("system", "", "Set this conversation's system prompt", "/system [TEXT]"),
        ("budget", "", "Limit the reasoning in this conversation", "/budget [TOKENS|off]"),
        ("toggle_probes", "", "Probe each thought, or stop doing so", "/probes [on|off]"),
        ("logprobs", "", "Keep token probabilities, or stop doing so", "/logprobs [N|off]"),
        ("toggle_closed", "", "Prefill: close or open the reasoning"),
        ("clear_prefill", "", "Prefill: clear"),
        ("save_prefill", "", "Prefill: save as a preset"),
        ("default_preset", "", "Prefill: make this preset the default", "/default"),
        ("tune", "", "Experiment: find the best prefill for cases", "/tune [FILE]"),
        ("sweep_budgets", "", "Experiment: accuracy against the budget"),
        ("sweep_lock_in", "", "Experiment: lock-in on flawed steps"),
        ("compare_cases", "", "Experiment: compare presets on many cases"),
        ("export", "", "Export this conversation", "/export [FILE]"),
        ("import_file", "", "Import conversations", "/import [FILE]"),
        ("make_default", "", "Make this conversation's settings the default"),
        ("toggle_warm_up", "", "Turn warm-up off or on"),
        ("theme", "", "Change the theme", "/theme [NAME]"),
    ],
    "message": [
        ("previous_message", "up", "Select the previous message"),
        ("next_message", "down", "Select the next message"),
        ("previous_branch", "left", "Previous branch"),
        ("next_branch", "right", "Next branch"),
        ("edit", "e,enter", "Edit the message or the thought, as a new branch"),
        ("pick_sentence", "g", "Go on from a sentence, in your own words", "/steer"),
        ("resume", "c", "Continue the reply", "/continue"),
        ("think_more", "m", "Think more: reopen the reasoning"),
        ("compare_turn", "v", "Compare this turn", "/compare"),
        ("tokens", "o", "Other tokens: see them, and go on with one", "/tokens"),
        ("save_thought", "s", "Save the reasoning, or a selection, as a preset"),
        ("save_case", "a", "Add this turn to a set of cases for experiments", "/case [NAME]"),
        ("copy_answer", "y", "Copy the answer", "/copy"),
        ("copy_reasoning", "t", "Copy the reasoning"),
        ("copy_code", "k", "Copy a code block"),
        ("apply", "w", "Write a code block to a file, after its diff", "/apply [FILE]"),
        ("unapply", "z", "Undo the last write to a file", "/unapply"),
        ("copy_prompt", "p", "Copy the raw prompt"),
        ("delete_message", "d,delete", "Delete the message", "/delete"),
        ("delete_branch", "x", "Delete the message and all that follows it"),
        ("undo", "u", "Bring back the deleted messages", "/undo"),
    ],
    "sidebar": [
        ("rename", "r", "Rename the conversation", "/rename [TITLE]"),
        ("pin", "p", "Pin or unpin the conversation"),
        ("delete", "d,delete", "Delete the conversation"),
        ("undelete", "u", "Bring back the deleted conversation"),
    ],
    "compare": [
        ("keep_left", "1", "Keep the first reply"),
        ("keep_right", "2", "Keep the second reply"),
        ("diff", "d", "Show or hide the word diff"),
        ("rerun", "r", "Run both again"),
        ("hurry", "ctrl+g", "Answer now, on both sides"),
        ("leave", "escape", "Stop, or go back"),
    ],
    "presets": [
        ("new_preset", "ctrl+n", "New preset"),
        ("edit_preset", "ctrl+o", "Edit the preset"),
        ("copy_preset", "ctrl+r", "Duplicate the preset"),
        ("delete_preset", "f8", "Delete the preset"),
    ],
    "app": [
        ("help", "f1", "Help", "/help"),
        ("source", "f6", "Show or hide the message's source", "/source"),
        ("palette", "ctrl+p", "All commands"),
        ("quit", "ctrl+q", "Quit", "/quit"),
    ],
}
# Scopes whose keys are live at the same time must not share one.
_BESIDE = [{"chat", scope} for scope in ("editor", "line", "message", "sidebar")]
_BESIDE.append({"editor", "line"})
_KEY = re.compile(r"((?:(?:ctrl|alt|shift|super)\+)*)(.+)")
_NAMED = {key.value for key in Keys}


class Keymap:
    """The actions with their keys, as changed by `rebound`, the config's [keys] table."""

    def __init__(self, rebound: dict[str, str]) -> None:
        self.actions = {
            name: Action(name, tuple(filter(None, keys.split(","))), title, scope, *usage)
            for scope, entries in _ACTIONS.items()
            for name, keys, title, *usage in entries
        }
        for name, keys in rebound.items():
            if name not in self.actions:
                close = difflib.get_close_matches(name, self.actions, 1)
                hint = f" (did you mean {close[0]}?)" if close else ""
                raise _wrong(name, f"is not an action{hint}")
            parsed = tuple(_parse(name, key.strip()) for key in keys.split(",") if key.strip())
            self.actions[name] = self.actions[name].replace(keys=parsed)
        for name in rebound:
            self._claim_keys(self.actions[name], rebound)

    def _claim_keys(self, action: Action, rebound: dict[str, str]) -> None:
        """The user's choice takes a key away from the action that had it by default."""
        for other in list(self.actions.values()):
            scopes, shared = {action.scope, other.scope}, set(other.keys) & set(action.keys)
            meet = "app" in scopes or len(scopes) == 1 or scopes in _BESIDE
            if not (meet and shared) or other.name == action.name:
                continue
            if other.name in rebound:
                raise _wrong(action.name, f"has the key {min(shared)}, as keys.{other.name} does")
            kept = tuple(key for key in other.keys if key not in shared)
            self.actions[other.name] = other.replace(keys=kept)

    def find(self, key: str, *scopes: str) -> str | None:
        key = "ctrl+space" if key == "ctrl+@" else key  # As a terminal without kitty's keys has it.
        live = (action for action in self.actions.values() if action.scope in scopes)
        return next((action.name for action in live if key in action.keys), None)


def _wrong(name: str, problem: str) -> ThinkchatError:
    return ThinkchatError(f"{config_path()}: keys.{name} {problem}.")


def _parse(name: str, key: str) -> str:
    match = _KEY.fullmatch(key if len(key) == 1 else key.lower())
    if not match or (len(match[2]) > 1 and match[2] not in _NAMED):
        raise _wrong(name, f'has the unknown key "{key}"; write keys like ctrl+t, f5 or alt+up')
    held = sorted(set(filter(None, match[1].split("+"))))  # The order in which a key names them.
    return "+".join([*held, character_to_key(match[2]) if len(match[2]) == 1 else match[2]])


class SlashOffer(Record, frozen=True):
    """A completion, which puts `text` into the editor. Enter takes an `implied` one unasked."""

    text: str
    label: str
    detail: str = ""
    implied: bool = False


class SlashCommands:
    """Reads and completes slash commands. `arguments` gives the values that some can take."""

    def __init__(
        self, keymap: Keymap, arguments: Mapping[str, Callable[[], Iterable[str]]]
    ) -> None:
        self._actions = {action.slash: action for action in keymap.actions.values() if action.slash}
        self._arguments = arguments

    def read(self, text: str) -> tuple[Action, str] | None:
        """The action and its argument; None for a message, such as "/etc/hosts is empty"."""
        if not (match := _COMMAND.fullmatch(text.rstrip())):
            return None
        action, argument = self._actions.get(match[1].lower()), match[2] or ""
        if action:
            return (action, argument) if action.argument or not argument else None
        close = difflib.get_close_matches(match[1].lower(), self._actions, 1, 0.8)
        # More words than one make it a sentence, such as "/models returns 404".
        if close and len(argument.split()) <= bool(self._actions[close[0]].argument):
            raise ThinkchatError(
                f"There is no command {match[1]}. Did you mean {close[0]}? "
                "To send it as text, put a space before it."
            )
        return None

    def offers(self, text: str) -> list[SlashOffer]:
        if not (match := _COMMAND.fullmatch(text)):
            return []
        name, argument = match[1].lower(), match[2]
        if argument is None:
            return [
                SlashOffer(
                    f"{slash} " if action.argument else slash, action.usage, action.title, True
                )
                for slash, action in sorted(self._actions.items())
                if slash.startswith(name)
            ]
        action = self._actions.get(name)
        values = self._arguments[action.name]() if action and action.name in self._arguments else ()
        fitting = [value for value in values if value.casefold().startswith(argument.casefold())]
        implied = bool(argument) and argument not in fitting
        return [SlashOffer(f"{name} {value}", value, implied=implied) for value in fitting]
