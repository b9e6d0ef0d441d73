"""Deciding on a tool call, on a project's MCP servers, and on what each tool may do."""

from typing import Literal

from textual import events
from textual.app import ComposeResult
from textual.containers import Horizontal, VerticalScroll
from textual.timer import Timer
from textual.widgets import Label, OptionList
from textual.widgets.option_list import Option

from thinkchat.chat.session import WaitingCall
from thinkchat.chat.tool_loop import arguments_of
from thinkchat.support.text import one_line
from thinkchat.tools.config import Permission
from thinkchat.tools.toolbox import Tool, Toolbox
from thinkchat.tui.host import bindings, host, safe
from thinkchat.tui.render.painter import Tint
from thinkchat.tui.screens.dialog import Dialog, button
from thinkchat.tui.widgets.text_view import TextView

Decision = Literal["once", "always", "refuse", "correct"]
DEAF_S = 0.7  # A key that comes sooner was meant for the editor.
_CHOICES: dict[str, tuple[Decision, str]] = {
    "y": ("once", "Allow once"),
    "a": ("always", "Always allow"),
    "n": ("refuse", "Refuse"),
    "t": ("correct", "Correct the thought"),
}
_COLOURS = {"ask": "$primary", "always": "$warning", "off": "$muted"}


class CallScreen(Dialog[Decision]):
    """It takes no decision just after it has opened `by_itself`, or while the user is typing."""

    AUTO_FOCUS = "VerticalScroll"
    BINDINGS = bindings({key: f"decide('{choice}')" for key, (choice, _) in _CHOICES.items()})

    def __init__(self, waiting: WaitingCall, tool: Tool | None, by_itself: bool) -> None:
        super().__init__(f"Run {one_line(waiting.call.name)}?", "reading")
        self._waiting, self._tool = waiting, tool
        self._by_itself = by_itself
        self._waking: Timer | None = None

    def body(self) -> ComposeResult:
        tool, calls = self._tool, len(self._waiting.node.calls)
        about = "No running MCP server has this tool."
        if tool:
            about = f"{tool.server.entry.name}: {one_line(tool.function['description'], 130)}"
        place = f"Call {calls - self._waiting.reply.waiting + 1} of {calls} · " if calls > 1 else ""
        yield Label(safe(place + about), classes="note lead")
        text, tints = "", list[Tint]()
        for key, value in arguments_of(self._waiting.call.arguments):
            tints.append((len(text), len(text) + len(key) + 1, "accent"))
            text += f"{key}:\n{value}\n" if "\n" in value else f"{key}: {value}\n"
        arguments = TextView("plain")
        arguments.show(text.removesuffix("\n") or "It has no arguments.", tuple(tints))
        yield VerticalScroll(arguments)
        buttons = (
            button(f"{key} {label}", f"screen.decide('{choice}')", choice == "once")
            for key, (choice, label) in _CHOICES.items()
        )
        yield Horizontal(*buttons, classes="buttons")

    def on_mount(self) -> None:
        if self._by_itself:
            self._stop_listening()

    def on_key(self, event: events.Key) -> None:
        if event.is_printable and (event.key not in _CHOICES or self.has_class("deaf")):
            event.stop().prevent_default()
            self._stop_listening()

    def _stop_listening(self) -> None:
        if self._waking:
            self._waking.stop()
        self.add_class("deaf")
        self._waking = self.set_timer(DEAF_S, lambda: self.remove_class("deaf"))

    def action_decide(self, decision: Decision) -> None:
        if not self.has_class("deaf"):
            self.finish(decision)


class ToolsScreen(Dialog[None]):
    AUTO_FOCUS = "OptionList"
    BINDINGS = bindings({"a": "always", "x": "all_off"})

    def __init__(self, toolbox: Toolbox) -> None:
        super().__init__("Tools", "picker tools")
        self._toolbox, self._tools = toolbox, list(toolbox.tools.values())
        self._list = OptionList(compact=True)

    def body(self) -> ComposeResult:
        yield self._list
        buttons = button("x All off", "screen.all_off"), button("a Always allow", "screen.always")
        yield Horizontal(
            *buttons, button("enter Ask or off", "screen.switch", True), classes="buttons"
        )

    def on_mount(self) -> None:
        self._list.set_options(map(self._row, self._tools))
        self._list.highlighted = 0

    def _row(self, tool: Tool) -> Option:
        permission = self._toolbox.permission(tool)
        width = max(len(other.name) for other in self._tools)
        about = one_line(f"{tool.server.entry.name}: {tool.function['description']}", 100)
        state = safe(f"{permission:8}", _COLOURS[permission])
        return Option(state + safe(f"{tool.name:{width}}  ") + safe(about, "$muted"))

    def _permit(self, index: int, permission: Permission) -> None:
        with host(self).toasting():
            self._toolbox.permit(self._tools[index], permission)
        self._list.replace_option_prompt_at_index(index, self._row(self._tools[index]).prompt)

    def action_switch(self) -> None:
        index = self._list.highlighted or 0
        self._permit(
            index, "off" if self._toolbox.permission(self._tools[index]) == "ask" else "ask"
        )

    on_option_list_option_selected = action_switch

    def action_always(self) -> None:
        self._permit(self._list.highlighted or 0, "always")

    def action_all_off(self) -> None:
        for index in range(len(self._tools)):
            self._permit(index, "off")
