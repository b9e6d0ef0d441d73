"""Actions on whole conversations."""

import asyncio
from collections.abc import Callable
from pathlib import Path

from thinkchat.errors import ThinkchatError
from thinkchat.files import new_file, user_path, write_text
from thinkchat.store.conversations import Conversation, Draft
from thinkchat.store.export import EXPORTERS
from thinkchat.store.importing import import_file
from thinkchat.store.search import Hit
from thinkchat.tui.handlers.base import Handler
from thinkchat.tui.screens.form import Field, Form, ask_line

_SIDEBAR_STAYS_FROM = 120


class Conversations(Handler):
    def back_to_editor(self) -> None:
        if self.app.size.width < _SIDEBAR_STAYS_FROM:
            self.screen.sidebar.display = False
        self.transcript.select(None)
        self.composer.editor.focus()

    async def _switch(self, change: Callable[[], object], select: int | None = None) -> None:
        self.runner.require_idle()
        self.screen.save_draft()
        kept = self.composer.preset if self.composer.sticky.value else None
        change()
        self.screen.restore_draft()
        if kept and self.composer.draft == Draft():
            self.composer.preset, self.composer.sticky.value = kept, True
        await self.screen.show_conversation(select)
        self.app.attempt(self.screen.handlers.backends.connect)

    async def do_new(self) -> None:
        await self._switch(self.session.new)
        self.back_to_editor()

    async def open_hit(self, hit: Hit) -> None:
        conversation = self.session.store.find(hit.conversation)
        self.back_to_editor()
        await self._switch(lambda: self.session.open(conversation, hit.message), hit.message)
        if hit.message:
            self.transcript.focus(scroll_visible=False)

    def do_sidebar(self) -> None:
        sidebar = self.screen.sidebar
        sidebar.display = not sidebar.has_focus_within
        sidebar.search.value = ""
        sidebar.reload()
        (sidebar.list if sidebar.display else self.composer.editor).focus()

    def do_search(self) -> None:
        self.screen.sidebar.display = True
        self.screen.sidebar.reload()
        self.screen.sidebar.search.focus()

    @property
    def _target(self) -> Conversation:
        """The one under the sidebar's cursor, or else the open one."""
        sidebar = self.screen.sidebar
        key = sidebar.highlighted if sidebar.has_focus_within else None
        if not (key or self.session.saved):
            raise ThinkchatError("This conversation has no message yet.")
        return self.session.store.find(key or self.session.conversation.id)

    def _change(self, conversation: Conversation, **values: object) -> None:
        if conversation.id == self.session.conversation.id:
            self.session.change(**values)
        else:
            self.session.store.change(conversation.id, **values)
        self.screen.sidebar.reload()
        self.screen.draw_status()

    async def do_rename(self) -> None:
        target = self._target
        if title := await ask_line(self.app, "Rename", "Title", target.title):
            self._change(target, title=title)

    def do_pin(self) -> None:
        self._change(self._target, pinned=not self._target.pinned)

    async def do_delete(self) -> None:
        target = self._target
        if target.id == self.session.conversation.id:
            await self._switch(self.session.new)
        await self.session.delete(target.id)
        self.screen.sidebar.reload()
        key = self.app.keymap.actions["undelete"].label
        self.app.notify(f"Deleted “{target.title}”. Press {key} in the list to undo.", timeout=8)

    def do_undelete(self) -> None:
        self.app.notify(f"Brought back “{self.session.undelete().title}”.")
        self.screen.sidebar.reload()

    async def do_export(self) -> None:
        target = self._target

        def write(values: dict[str, str]) -> Path:
            path = new_file(values["path"])
            if path.suffix[1:].lower() not in EXPORTERS:
                raise ThinkchatError("The name must end in .md or .json.")
            write_text(path, EXPORTERS[path.suffix[1:].lower()](self.session.store, target))
            return path

        field = Field("path", "File (.md or .json)", f"thinkchat-{target.id}.md")
        if path := await self.app.push_screen_wait(Form("Export", [field], write, "Export")):
            self.app.notify(f"Wrote {path}.")

    async def do_import_file(self) -> None:
        if name := await ask_line(self.app, "Import", "JSON file"):
            conversation = await asyncio.to_thread(import_file, self.session.store, user_path(name))
            await self._switch(lambda: self.session.open(conversation))
