"""Running a `!command`, whose output then waits above the editor for the next message."""

from collections.abc import Callable

from thinkchat.chat.session import Session
from thinkchat.chat.shell import ShellCommand, heading
from thinkchat.chat.workspace import Workspace
from thinkchat.core.messages import Attached
from thinkchat.store.conversations import Typed
from thinkchat.support.errors import ThinkchatError
from thinkchat.tui.host import Host
from thinkchat.tui.screens.dialog import Confirm
from thinkchat.tui.widgets.composer import Composer

_PASTED = "This was pasted, or came faster than anyone types."


class Shell:
    """`redraw` is called when the `running` command has more output, and when it ends."""

    def __init__(
        self, app: Host, workspace: Workspace, composer: Composer, redraw: Callable[[], None]
    ) -> None:
        self.running: ShellCommand | None = None
        self._app, self._workspace = app, workspace
        self._composer, self._redraw = composer, redraw
        self.last = ""

    def submit(self) -> None:
        """Run what the editor holds. `!!` is the last command again."""
        editor = self._composer.editor
        line = editor.value[1:].strip()
        if self.running:
            raise ThinkchatError("A command is running. Wait for it, or stop it first.")
        if not (line := self.last if line == "!" else line):
            raise ThinkchatError("Type a command after the !, or put a space before it to send it.")
        if editor.is_all_typed:
            self._start(line)
        else:
            self._app.attempt(lambda: self._confirm(line))

    async def _confirm(self, line: str) -> None:
        if await self._app.push_screen_wait(Confirm("Run this command?", _PASTED, line, "Run")):
            self._start(line)

    def _start(self, line: str) -> None:
        editor = self._composer.editor
        editor.typed = Typed(outputs=editor.outputs)
        self.running, self.last = ShellCommand(line), line
        command, session = self.running, self._workspace.current
        self._app.attempt(lambda: self._run(command, session))

    async def _run(self, command: ShellCommand, session: Session) -> None:
        self._redraw()
        try:
            output = await command.run(self._redraw)
        except ThinkchatError:
            self.running = None
            self._redraw()
            raise
        self.running = None

        def joined(outputs: tuple[Attached, ...]) -> tuple[Attached, ...]:
            earlier = f"{heading(command.line)} ("
            return *(old for old in outputs if not old.name.startswith(earlier)), output

        if session is self._workspace.current:
            self._composer.carry(joined(self._composer.editor.outputs))
        else:
            typed = session.draft.typed
            session.draft = session.draft.replace(
                typed=typed.replace(outputs=joined(typed.outputs))
            )
            session.keep_draft()
        self._redraw()
