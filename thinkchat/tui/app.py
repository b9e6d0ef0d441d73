"""The application: global keys, the chat and the command palette."""

import contextlib
import gc
from collections.abc import Iterator
from typing import Any

from textual.screen import Screen

from thinkchat.chat.workspace import Workspace
from thinkchat.core.config import remember
from thinkchat.core.prefill import BASELINE, Preset
from thinkchat.support.errors import ThinkchatError
from thinkchat.tui.chat import ChatScreen
from thinkchat.tui.host import Host, bindings


class ThinkchatApp(Host, inherit_bindings=False):
    BINDINGS = bindings({"ctrl+c": "interrupt"})

    def __init__(self, workspace: Workspace, preset: Preset = BASELINE) -> None:
        super().__init__(workspace.config)
        self.workspace = workspace
        self._first_preset = preset
        self.commands = {
            "quit": self.exit,
            "palette": self._pick_command,
            "help": self._show_help,
            "theme": self._pick_theme,
        }
        for action in self.keymap.actions.values():
            for key in action.keys if action.scope == "app" else ():
                self.bind_first(key, f"do('{action.name}')")

    def get_default_screen(self) -> Screen[Any]:
        self.chat = ChatScreen(self.workspace, self._first_preset)
        return self.chat

    @contextlib.contextmanager
    def suspend(self) -> Iterator[None]:
        with self.ending.lending_keyboard(), super().suspend():
            yield
        # After a signal, the app ends before the composer reports what was written meanwhile.
        self.workspace.typed(self.chat.composer.draft)

    def on_ready(self) -> None:
        if not self.is_headless:
            gc.freeze()  # Collections that walk all that was imported show as stalls.
            gc.set_threshold(2000, 2)  # So do rare ones that find many frames' garbage.
            gc.enable()

    async def on_unmount(self) -> None:
        await self.workspace.close()

    def action_interrupt(self) -> None:
        if command := self.chat.drafting.shell.running:
            command.stop()
        elif self.workspace.current.working:
            self.workspace.stop()
        else:
            self.notify(f"{self.keymap.actions['quit'].label} quits.")

    async def _pick_command(self) -> None:
        from thinkchat.tui.screens.picker import Choice, Picker

        choices = [
            Choice(action.name, action.title, f"{action.label} {action.slash}".strip())
            for action in self.keymap.actions.values()
            if action.name != "palette" and self.command(action.name)
        ]
        chosen = await self.push_screen_wait(Picker("Commands", choices))
        self.do(chosen or "")

    def _show_help(self) -> None:
        from thinkchat.tui.screens.help import HelpScreen

        if not isinstance(self.screen, HelpScreen):
            self.push_screen(HelpScreen())

    async def _pick_theme(self, name: str = "") -> None:
        from thinkchat.tui.screens.picker import Choice, Picker

        if name and name not in self.schemes:
            raise ThinkchatError(f"There is no theme {name}. There are: {', '.join(self.schemes)}.")
        before = self.theme
        shades = {key: "dark" if scheme.dark else "light" for key, scheme in self.schemes.items()}
        choices = [Choice(key, key, shade) for key, shade in shades.items()]
        chosen: str | None = name
        if not name:
            picker = Picker("Theme", choices, before, preview=self.use_theme)
            chosen = await self.push_screen_wait(picker)
        self.use_theme(chosen or before)
        if chosen:
            self.workspace.config = self.workspace.config.replace(theme=chosen)
            remember(theme=chosen)
