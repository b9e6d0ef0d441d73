"""Commands on the message that is being written, and the hints above it."""

import asyncio

from textual.app import SuspendNotSupported
from textual.content import Content

from thinkchat.chat.attaching import Attaching
from thinkchat.chat.attachments import MENTION, attached
from thinkchat.chat.workspace import Workspace
from thinkchat.errors import ThinkchatError
from thinkchat.generate.library import Library
from thinkchat.models import catalogue
from thinkchat.store.drafts import Typed
from thinkchat.tui import hints
from thinkchat.tui.host import Commands, Host
from thinkchat.tui.slash import SlashCommands
from thinkchat.tui.widgets.composer import Composer
from thinkchat.tui.widgets.messages import Line

_PAUSE_S = 0.1  # Files are read only when the typing pauses.
_ROWS_IN_USE = 8  # By the bars, the editors and a line of the conversation.


class Drafting:
    def __init__(
        self, app: Host, workspace: Workspace, composer: Composer, hint: Line, library: Library
    ) -> None:
        arguments = {"presets": lambda: [*library.presets, "off"], "model": self._model_names}
        self.slash = SlashCommands(app.keymap, arguments)
        self.attaching = Attaching(workspace)
        self._app, self._workspace = app, workspace
        self._composer, self._editor, self._hint = composer, composer.editor, hint
        self.commands: Commands = {
            "newline": composer.new_line,
            "attachments": self.review,
            "detach": self.detach,
            "unfold_pastes": composer.editor.unfold,
            "external_editor": self.edit_externally,
        }

    def _model_names(self) -> list[str]:
        return [*(each.name for each in catalogue.installed()), *self._workspace.config.profiles]

    async def show_hints(self) -> None:
        editor, room = self._editor, self._app.size.height - _ROWS_IN_USE
        offers, highlighted = editor.offers
        if offers:
            self.attaching.mentions = []
            self._hint.show(hints.command_menu(offers, highlighted, room))
            return
        await asyncio.sleep(_PAUSE_S * bool(editor.text))
        await self.attaching.look(editor.typed)
        names = {file.name for file in attached(self.attaching.mentions)}
        editor.detached = tuple(each for each in editor.detached if each in names)
        suggestions = hints.path_suggestions(*editor.path_completions())
        rows = hints.attachment_rows(self.attaching, editor.detached, not suggestions, room)
        self._hint.show(Content("\n").join(filter(None, [*rows, suggestions])))

    async def review(self) -> None:
        from thinkchat.tui.screens.attachments import AttachmentScreen

        if not attached(self.attaching.mentions):
            raise ThinkchatError("Nothing is attached. Type @ and a path in the message.")
        screen = AttachmentScreen(self.attaching, self._editor.detached)
        detached = await self._app.push_screen_wait(screen)
        self._composer.detach(detached or ())

    def detach(self, mention: str) -> None:
        files = attached(self.attaching.mentions[int(mention) :][:1])
        self._composer.detach((*self._editor.detached, *(file.name for file in files)))

    def edit_externally(self) -> None:
        from thinkchat.tui.desktop import edit_externally

        if self._workspace.writing:  # The event loop stands still while the editor is open.
            raise ThinkchatError("A reply is being written. Wait for it, or stop it first.")
        before, failure = self._editor.typed, None
        try:
            with self._app.suspend():
                try:  # Textual does not take the terminal back after an exception.
                    self._editor.typed = _edited(before, edit_externally(before.text))
                except ThinkchatError as error:
                    failure = error
        except SuspendNotSupported:
            failure = ThinkchatError("This terminal cannot be handed over to an editor.")
        if failure:
            raise failure


def _edited(before: Typed, text: str) -> Typed:
    """An @path that was pasted before still attaches nothing."""
    offsets = set(before.pasted)
    inert = {each[0] for each in MENTION.finditer(before.text) if each.start() in offsets}
    pasted = tuple(each.start() for each in MENTION.finditer(text) if each[0] in inert)
    return before.replace(text=text, pasted=pasted, held=())
