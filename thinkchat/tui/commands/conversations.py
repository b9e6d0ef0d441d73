"""Commands on whole conversations."""

import asyncio
import contextlib
from collections.abc import Awaitable
from pathlib import Path

from thinkchat.chat.workspace import Workspace
from thinkchat.store.conversations import Conversation, Store
from thinkchat.support.errors import ThinkchatError
from thinkchat.support.files import new_file, user_path, write_text
from thinkchat.support.text import size_label, well_formed
from thinkchat.tui.host import Commands, Host, safe
from thinkchat.tui.screens.dialog import Field, Form, ask_line
from thinkchat.tui.widgets.bars import TextBar
from thinkchat.tui.widgets.sidebar import Sidebar


class Conversations:
    def __init__(self, app: Host, workspace: Workspace, sidebar: Sidebar) -> None:
        self._app, self._workspace, self._sidebar = app, workspace, sidebar
        self.commands: Commands = {
            "new": self.new,
            "rename": self.rename,
            "pin": self.pin,
            "delete": self.delete,
            "undelete": self.undelete,
            "system": self.set_system,
            "export": self.export,
            "import_file": self.import_file,
        }

    @property
    def _target(self) -> Conversation:
        """The one under the sidebar's cursor, or else the open one."""
        key = self._sidebar.highlighted if self._sidebar.has_focus_within else None
        if not (key or self._workspace.current.saved):
            raise ThinkchatError("This conversation has no message yet.")
        return self._workspace.store.find(key or self._workspace.current.id)

    def new(self) -> None:
        self._sidebar.screen.set_focus(None)  # Or the list would keep it.
        self._workspace.new()

    async def rename(self, title: str | None = None) -> None:
        target = self._target
        if title := title or await ask_line(self._app, "Rename", "Title", target.title):
            self._workspace.change(target.id, title=title)

    def pin(self) -> None:
        target = self._target
        self._workspace.change(target.id, pinned=not target.pinned)

    async def delete(self) -> None:
        target, key = self._target, self._app.keymap.actions["undelete"].label
        await self._workspace.delete(target.id)
        self._app.notify(f"Deleted “{target.title}”. Press {key} in the list to undo.", timeout=8)

    def undelete(self) -> None:
        self._app.notify(f"Brought back “{self._workspace.undelete().title}”.")

    def set_system(self, text: str | None = None) -> Awaitable[None] | None:
        settings = self._workspace.current.settings

        async def ask() -> None:
            field = Field("text", "Text", settings.system, "the template's own", "text")
            form = Form("System prompt", [field], lambda values: self.set_system(values["text"]))
            await self._app.push_screen_wait(form)

        if text is None:
            return ask()
        self._workspace.configure(settings.replace(system=well_formed(text)))
        self._app.notify(f"The system prompt is {'set' if text else 'cleared'}.")
        return None

    async def export(self, name: str = "") -> None:
        from thinkchat.store.export import EXPORTERS

        target = self._target

        def write(values: dict[str, str]) -> Path:
            if not (exporter := EXPORTERS.get(Path(values["path"].strip()).suffix[1:].lower())):
                raise ThinkchatError("The name must end in .md or .json.")
            write_text(path := new_file(values["path"]), exporter(self._workspace.store, target))
            return path

        field = Field("path", "File (.md or .json)", f"thinkchat-{target.id}.md")
        form = Form("Export", [field], write, "Export")
        if path := write({"path": name}) if name else await self._app.push_screen_wait(form):
            self._app.notify(f"Wrote {path}.")

    async def import_file(self, name: str | None = None) -> None:
        from thinkchat.store.importing import Imported, import_file

        name = name or await ask_line(self._app, "Import", "File (.json, .jsonl or .zip)")
        if not name:
            return
        bar, amount, abandoned = TextBar("strip"), "", False

        def report(done: int, total: int) -> None:
            nonlocal amount
            if abandoned:  # Or quitting would wait for the whole file.
                raise asyncio.CancelledError
            amount = f"{size_label(done)} of {size_label(total)}"

        def read() -> Imported:
            # With the window's own connection, each of its reads would wait for the import.
            with contextlib.closing(Store(self._workspace.store.database.path)) as store:
                return import_file(store, user_path(name), report, gently=True)

        await self._sidebar.screen.mount(bar, after=0)
        reading = asyncio.create_task(asyncio.to_thread(read))
        try:
            while not reading.done():
                bar.show(safe(f"Importing {name}"), safe(amount))
                await asyncio.wait([reading], timeout=0.2)
        finally:
            abandoned = True
            reading.cancel()
        await bar.remove()
        self._sidebar.post_message(Sidebar.Outdated())  # A failure can leave some stored, too.
        result = reading.result()
        self._workspace.current.catch_up()
        self._workspace.open(max(result.conversations, key=lambda added: added.updated))
        self._app.notify("\n".join([f"Imported: {result.summary}", *result.left_out]), timeout=12)
