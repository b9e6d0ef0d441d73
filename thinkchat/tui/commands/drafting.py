"""Commands on the message that is being written, on its prefill and on the budget."""

import asyncio
from collections.abc import Awaitable, Sequence

from textual.app import SuspendNotSupported
from textual.content import Content

from thinkchat.chat.attachments import MENTION, Attaching, attached
from thinkchat.chat.workspace import Workspace
from thinkchat.core.config import remember
from thinkchat.core.prefill import BASELINE
from thinkchat.generate.presets import PresetLibrary
from thinkchat.models import catalogue
from thinkchat.store.conversations import Typed
from thinkchat.support.errors import ThinkchatError
from thinkchat.support.text import counted, one_line
from thinkchat.tui.desktop import edit_externally
from thinkchat.tui.host import Commands, Host, link, safe
from thinkchat.tui.keys import SlashCommands, SlashOffer
from thinkchat.tui.screens.dialog import ask_line
from thinkchat.tui.widgets.composer import Composer
from thinkchat.tui.widgets.messages import Line

_MOST_SUGGESTIONS, _MOST_OFFERS, _MOST_CHIPS = 8, 7, 4
_PAUSE_S = 0.1  # Files are read only when the typing pauses.
_ROWS_IN_USE = 8  # By the bars, the editors and a line of the conversation.


def _command_menu(offers: Sequence[SlashOffer], highlighted: int, room: int) -> Content:
    """The offers around the highlighted one, within the `room` rows that the window can spare."""
    most = max(1, min(_MOST_OFFERS, room - 1))
    first = max(0, highlighted - most + 1)
    column = max(len(offer.label) for offer in offers)
    rows = [
        safe(f"{'›' if at == highlighted else ' '} {offer.label:{column}}  ", "$accent")
        + safe(offer.detail, "$foreground" if at == highlighted else "")
        for at, offer in enumerate(offers)
    ][first : first + most]
    if more := len(offers) - len(rows):
        rows.append(safe(f"  ↑↓ {more} more"))
    return Content("\n").join(rows)


def _path_suggestions(typed: int, mentions: list[str]) -> Content:
    longer = [mention for mention in mentions if len(mention) > typed][:_MOST_SUGGESTIONS]
    names = []
    for mention in longer:
        name = mention.strip('@"').rstrip("/").rpartition("/")[2]
        names.append(f"{name}/" if mention.endswith("/") else name)
    return safe("tab ", "$accent") + safe("  ".join(names)) if names else Content()


def _attachment_rows(
    attaching: Attaching, detached: Sequence[str], problems: bool, room: int
) -> list[Content]:
    """A row for each mention that attaches anything, and with `problems` for those that do not."""
    mentions = attaching.mentions
    rows = [_chip(attaching, at, detached) for at, mention in enumerate(mentions) if mention.files]
    if len(rows) > (most := max(1, min(_MOST_CHIPS, room))):
        files = attached(mentions, detached)
        names = [one_line(mention.name, 40) for mention in mentions if mention.files][most - 1 :]
        total = f"+ {len(files)} files in all, {attaching.size_of(files)}: {', '.join(names)}"
        rows[most - 1 :] = [link(safe(total, "$success"), "attachments")]
    notes = [safe(mention.refusal, "$error") for mention in mentions if mention.refusal]
    notes += [safe(mention.hint, "$warning") for mention in mentions if mention.hint]
    return rows + notes[:2] if problems else rows


def _chip(attaching: Attaching, index: int, detached: Sequence[str]) -> Content:
    mention = attaching.mentions[index]
    name, files = one_line(mention.name, 40), attached([mention], detached)
    if not files:
        return link(safe(f"− {name} is not attached"), "attachments")
    facts = attaching.size_of(files)
    if len(mention.files) > 1 or mention.left_out:
        facts = f"{counted(len(files), 'file')}, {facts}"
        if left_out := mention.left_out + len(mention.files) - len(files):
            facts += f", {left_out} left out"
    chip = link(safe(f"+ {name} ({facts})", "$success"), "attachments")
    return chip + " " + link(safe("✕", "$primary"), "detach", str(index))


class Drafting:
    def __init__(
        self,
        app: Host,
        workspace: Workspace,
        composer: Composer,
        hint: Line,
        library: PresetLibrary,
    ) -> None:
        arguments = {"presets": lambda: [*library.presets, "off"], "model": self._model_names}
        self.slash = SlashCommands(app.keymap, arguments)
        self.attaching = Attaching(workspace)
        self._app, self._workspace = app, workspace
        self._composer, self._editor, self._hint = composer, composer.editor, hint
        self.commands: Commands = {
            "newline": composer.new_line,
            "prefill": composer.next_field,
            "attachments": self.review,
            "detach": self.detach,
            "unfold_pastes": composer.editor.unfold,
            "external_editor": self.edit_externally,
        }

    def _model_names(self) -> list[str]:
        return [*(model.name for model in catalogue.installed()), *self._workspace.config.profiles]

    async def show_hints(self) -> None:
        editor, room = self._editor, self._app.size.height - _ROWS_IN_USE
        offers, highlighted = editor.offers
        if offers:
            self.attaching.mentions = []
            self._hint.show(_command_menu(offers, highlighted, room))
            return
        await asyncio.sleep(_PAUSE_S if editor.text else 0)
        await self.attaching.look(editor.typed)
        names = {file.name for file in attached(self.attaching.mentions)}
        editor.detached = tuple(name for name in editor.detached if name in names)
        suggestions = _path_suggestions(*editor.path_completions())
        rows = _attachment_rows(self.attaching, editor.detached, not suggestions, room)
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
    inert = {found[0] for found in MENTION.finditer(before.text) if found.start() in offsets}
    pasted = tuple(found.start() for found in MENTION.finditer(text) if found[0] in inert)
    return before.replace(text=text, pasted=pasted, held=())


class Prefilling:
    def __init__(
        self, app: Host, workspace: Workspace, composer: Composer, library: PresetLibrary
    ) -> None:
        self._app, self._workspace = app, workspace
        self._composer, self._library = composer, library
        self._typed = BASELINE
        self.commands: Commands = {
            "cycle_preset": self.cycle_preset,
            "presets": self.pick_preset,
            "toggle_closed": composer.closed.toggle,
            "toggle_sticky": composer.sticky.toggle,
            "clear_prefill": self.clear,
            "save_prefill": self.save,
            "default_preset": self.make_default,
            "budget": self.set_budget,
        }

    def cycle_preset(self) -> None:
        presets = [BASELINE, *self._library.presets.values()]
        names = [preset.name for preset in presets]
        current = self._composer.chosen.name
        index = names.index(current) if current in names else 0
        typed = self._composer.preset
        if typed.prefill and not typed.name:  # What was typed by hand stays in the cycle.
            self._typed = typed
        following = presets[(index + 1) % len(presets)]
        if following is BASELINE:
            following, self._typed = self._typed, BASELINE
        self._composer.preset = following

    def pick_preset(self, name: str = "") -> Awaitable[None] | None:
        if not name:
            return self._browse()
        off = name == "off" and name not in self._library.presets
        self._composer.preset = BASELINE if off else self._library.get(name)
        return None

    def set_budget(self, tokens: str = "") -> Awaitable[None] | None:
        async def ask() -> None:
            now = "off" if self._composer.budget is None else str(self._composer.budget)
            if answer := await ask_line(self._app, "Thinking budget", "Tokens, or off", now):
                self.set_budget(answer)

        if not tokens:
            return ask()
        if not (tokens.isdecimal() and len(tokens) < 10) and tokens.lower() not in ("off", "none"):
            raise ThinkchatError("A budget is a number of tokens, such as 200, or off.")
        self._composer.budget = int(tokens) if tokens.isdecimal() else None
        self._workspace.typed(self._composer.draft)
        return None

    async def _browse(self) -> None:
        from thinkchat.tui.screens.presets import PresetScreen

        capabilities = self._workspace.capabilities
        builder = capabilities.builder if capabilities else None
        screen = PresetScreen(self._library, builder, self._composer.chosen.name)
        preset, composer = await self._app.push_screen_wait(screen), self._composer
        if default := composer.default.name:  # It may have been edited, or deleted.
            in_use = composer.preset == composer.default
            composer.default = self._library.presets.get(default, BASELINE)
            if in_use and not preset and composer.preset != composer.default:
                preset = composer.default
        if preset:
            composer.preset = preset
        composer.editor.focus()

    def clear(self) -> None:
        self._composer.preset = BASELINE

    def make_default(self) -> None:
        preset, workspace = self._composer.preset, self._workspace
        if preset != self._library.presets.get(preset.name, BASELINE):
            raise ThinkchatError("Save this prefill as a preset first.")
        remember(preset=preset.name or None)
        workspace.config = workspace.config.replace(preset=preset.name)
        self._composer.default = preset
        workspace.typed(self._composer.draft)
        self._app.notify(f"The default prefill is now {preset.name or 'none'}.")

    async def save(self) -> None:
        from thinkchat.tui.screens.presets import save_as_preset

        if saved := await save_as_preset(self._app, self._library, self._composer.preset):
            self._composer.preset = saved
