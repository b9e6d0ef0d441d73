"""Commands that act outside the chat: on a file, and through a tool."""

import asyncio

from thinkchat.chat import resuming
from thinkchat.chat.applying import Change, Outdated, proposals
from thinkchat.chat.session import WaitingCall
from thinkchat.chat.workspace import Workspace
from thinkchat.support.errors import ThinkchatError
from thinkchat.support.files import short_name
from thinkchat.support.text import counted, one_line
from thinkchat.tools.config import PROJECT_FILE, user_file
from thinkchat.tui.commands.steering import Intervening
from thinkchat.tui.host import Commands, Host
from thinkchat.tui.screens.dialog import Confirm
from thinkchat.tui.screens.picker import Choice, Picker
from thinkchat.tui.widgets.composer import Composer
from thinkchat.tui.widgets.message_list import MessageList


class Applying:
    def __init__(
        self, app: Host, workspace: Workspace, composer: Composer, messages: MessageList
    ) -> None:
        self._app, self._workspace = app, workspace
        self._composer, self._messages = composer, messages
        self._written: list[Change] = []
        self.commands: Commands = {"apply": self.apply, "unapply": self.undo}

    async def apply(self, name: str = "") -> None:
        from thinkchat.tui.screens.applying import ApplyScreen

        node, store = self._messages.chosen_reply, self._workspace.store
        files = store.attached_files(self._workspace.current.id, node.parent)
        if not (found := await asyncio.to_thread(proposals, node, files)):
            raise ThinkchatError("This reply has no code block.")
        choices = [
            Choice(
                at, one_line(one.code, 50), one.name or counted(one.code.count("\n") + 1, "line")
            )
            for at, one in enumerate(found)
        ]
        picker = Picker("Write which code block?", choices)
        if (chosen := await self._app.push_screen_wait(picker) if found[1:] else 0) is None:
            return
        proposal = found[chosen].replace(name=name or found[chosen].name)
        if change := await self._app.push_screen_wait(ApplyScreen(proposal)):
            self._written.append(change)
            self._composer.editor.focus()
            undo = self._app.keymap.actions["unapply"].slash
            self._app.notify(f"Wrote {short_name(change.path)}. {undo} puts it back.", timeout=8)

    def undo(self) -> None:
        if not self._written:
            raise ThinkchatError("No file has been written from this window.")
        change = self._written.pop()
        try:
            change.undone.write()
        except ThinkchatError as error:
            if not isinstance(error, Outdated):  # That would bar the way to the earlier writes.
                self._written.append(change)
            raise
        self._app.clear_notifications()
        what = "Removed" if change.before is None else "Put back"
        self._app.notify(f"{what} {short_name(change.path)}.")


class Calling:
    def __init__(self, app: Host, workspace: Workspace, intervening: Intervening) -> None:
        self._app, self._workspace, self._intervening = app, workspace, intervening
        self._seen: WaitingCall | None = None
        self.commands: Commands = {"decide": self.decide, "tools": self.review}

    def offer(self) -> None:
        """Bring a waiting call up, once. After that, the user does."""
        if (waiting := self._workspace.current.waiting_call()) not in (None, self._seen):
            self._seen = waiting
            self._app.attempt(lambda: self.decide(by_itself=True))

    async def decide(self, by_itself: bool = False) -> None:
        from thinkchat.tui.screens.calls import CallScreen

        workspace, session = self._workspace, self._workspace.current
        if not (waiting := session.waiting_call()):
            raise ThinkchatError("No call is waiting.")
        self._seen, tool = waiting, workspace.toolbox.find(waiting.call.name)
        decision = await self._app.push_screen_wait(CallScreen(waiting, tool, by_itself))
        if decision == "refuse":
            workspace.tool_loop.refuse(session, waiting)
        elif decision == "correct":
            self._intervening.point_at(waiting.node.id, resuming.places(waiting.node)[-1])
        elif decision:
            workspace.tool_loop.allow(session, waiting, always=decision == "always")

    async def review(self) -> None:
        from thinkchat.tui.screens.calls import ToolsScreen

        workspace, toolbox = self._workspace, self._workspace.toolbox
        if toolbox.untrusted:
            servers = "\n\n".join(f"{one.name}\n{one.described}" for one in toolbox.untrusted)
            why = "These would run with your rights, whenever you start thinkchat in this folder."
            if await self._app.push_screen_wait(
                Confirm(f"Trust {PROJECT_FILE}?", why, servers, "Trust")
            ):
                toolbox.trust()
                workspace.start_tools()
                self._app.clear_notifications()
                self._app.notify(
                    "Trusted. Once the servers have started, /tools lists their tools."
                )
                return
        elif not toolbox.tools:
            how = f"Name MCP servers in {user_file()}, or start with --mcp FILE."
            starting = "The MCP servers are still starting."
            raise ThinkchatError(starting if toolbox.starting else f"There are no tools. {how}")
        if toolbox.tools:
            await self._app.push_screen_wait(ToolsScreen(toolbox))
            workspace.prepare()
