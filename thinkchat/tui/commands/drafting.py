"""Commands on the message that is being written, on its prefill and on the budget."""

import asyncio
from collections.abc import Awaitable, Sequence
from pathlib import Path

from textual.app import SuspendNotSupported
from textual.content import Content

from thinkchat.chat.attaching import Attaching
from thinkchat.chat.attachments import MENTION, Mention, attached, mention_of
from thinkchat.chat.workspace import Workspace
from thinkchat.core.config import remember
from thinkchat.core.messages import Attached
from thinkchat.core.prefill import BASELINE
from thinkchat.generate.presets import PresetLibrary
from thinkchat.models import catalogue
from thinkchat.store.conversations import Typed
from thinkchat.support.errors import ThinkchatError
from thinkchat.support.files import short_name
from thinkchat.support.text import counted, one_line
from thinkchat.tui.commands.shell import Shell
from thinkchat.tui.desktop import edit_externally
from thinkchat.tui.host import Commands, Host, link, safe
from thinkchat.tui.keys import SlashCommands, SlashOffer
from thinkchat.tui.screens.dialog import ask_line
from thinkchat.tui.widgets.composer import Composer
from thinkchat.tui.widgets.messages import Line

_MOST_SUGGESTIONS, _MOST_OFFERS, _MOST_CHIPS = 8, 7, 4
_MOST_PROBLEMS, _MOST_OUTPUT_ROWS = 3, 9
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


def _attachment_rows(attaching: Attaching, detached: Sequence[str], room: int) -> list[Content]:
    """A row for each mention that attaches anything."""
    mentions = attaching.mentions
    rows = [_chip(attaching, at, detached) for at, mention in enumerate(mentions) if mention.files]
    if len(rows) > (most := max(1, min(_MOST_CHIPS, room))):
        files = attached(mentions, detached)
        names = [one_line(mention.name, 40) for mention in mentions if mention.files][most - 1 :]
        total = f"+ {len(files)} files in all, {attaching.size_of(files)}: {', '.join(names)}"
        rows[most - 1 :] = [link(safe(total, "$success"), "attachments")]
    slow = [one_line(mention.name, 40) for mention in mentions if mention.reading]
    return [*rows, safe(f"Reading {', '.join(slow)}…", "$evaluated")] if slow else rows


def _problems(mentions: Sequence[Mention]) -> Content:
    """One message for all that cannot be attached."""
    notes = [safe(mention.refusal, "$error") for mention in mentions if mention.refusal]
    notes += [safe(mention.hint, "$warning") for mention in mentions if mention.hint]
    more = [safe(f"And {len(notes) - _MOST_PROBLEMS} more.")] if notes[_MOST_PROBLEMS:] else []
    return Content(" ").join([*notes[:_MOST_PROBLEMS], *more])


def _last_lines(output: str, most: int) -> list[Content]:
    lines = [line for line in output.split("\n") if line.strip()][-most:] if most > 0 else []
    return [safe("│ ", "$panel") + safe(line[:300].expandtabs()) for line in lines]


def _output_rows(attaching: Attaching, outputs: Sequence[Attached], room: int) -> list[Content]:
    """A row for each of the last commands, and the end of the newest one's output."""
    rows = []
    for at, output in list(enumerate(outputs))[-_MOST_CHIPS:]:
        colour = "$success" if output.name.endswith("(exit status 0)") else "$warning"
        label = f"+ {one_line(output.name, 90)} · {attaching.size_of([output])}"
        remove = link(safe("✕", "$primary"), "drop_output", str(at))
        rows.append(link(safe(label, colour), "attachments") + " " + remove)
    return rows + _last_lines(outputs[-1].content, room - len(rows)) if outputs else []


def _chip(attaching: Attaching, index: int, detached: Sequence[str]) -> Content:
    mention = attaching.mentions[index]
    name, files = one_line(mention.name, 40), attached([mention], detached)
    if not files:
        return link(safe(f"− {name} is not attached"), "attachments")
    facts = attaching.size_of(files)
    if mention.note:
        facts = f"{mention.note}, {facts}" if isinstance(files[0], Attached) else mention.note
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
        problems: Line,
        library: PresetLibrary,
    ) -> None:
        arguments = {"presets": lambda: [*library.presets, "off"], "model": self._model_names}
        self.slash = SlashCommands(app.keymap, arguments)
        self.attaching = Attaching(workspace)
        self._app, self._workspace = app, workspace
        self._composer, self._editor, self._hint = composer, composer.editor, hint
        self._problems = problems
        self.shell = Shell(app, workspace, composer, self.draw)
        self.commands: Commands = {
            "newline": composer.new_line,
            "prefill": composer.next_field,
            "attachments": self.review,
            "detach": self.detach,
            "drop_output": self.drop_output,
            "reattach": self.reattach,
            "unfold_pastes": composer.editor.unfold,
            "external_editor": self.edit_externally,
        }

    def _model_names(self) -> list[str]:
        return [*(model.name for model in catalogue.installed()), *self._workspace.config.profiles]

    async def show_hints(self) -> None:
        editor, attaching = self._editor, self.attaching
        if editor.offers[0] or editor.is_command:
            attaching.mentions = []
            self.draw()
            return
        await asyncio.sleep(_PAUSE_S if editor.text else 0)
        while True:
            await attaching.look(editor.typed)
            self.draw()
            if not any(mention.reading for mention in attaching.mentions):
                break
            await asyncio.sleep(_PAUSE_S)
        names = {file.name for file in attached(attaching.mentions)}
        editor.detached = tuple(name for name in editor.detached if name in names)

    def draw(self) -> None:
        editor, attaching, room = self._editor, self.attaching, self._app.size.height - _ROWS_IN_USE
        offers, highlighted = editor.offers
        suggestions = _path_suggestions(*editor.path_completions())
        problems = _problems(attaching.mentions)
        if problems and attaching.refused == editor.typed:
            self._problems.show(safe("Not sent. ", "bold") + problems)
        else:
            self._problems.show(Content() if suggestions else problems)
        if offers:
            self._hint.show(_command_menu(offers, highlighted, room))
            return
        rows = [self._outdated_row(), *self._shell_rows(min(_MOST_OUTPUT_ROWS, room // 3))]
        rows += _attachment_rows(attaching, editor.detached, room)
        self._hint.show(Content("\n").join(filter(None, [*rows, suggestions])))

    def _key(self, action: str) -> Content:
        found = self._app.keymap.actions[action]
        return safe(f"{found.label or found.slash} ", "bold $accent")

    def _outdated_row(self) -> Content:
        if not (outdated := self.attaching.outdated):
            return Content()
        names = ", ".join(short_name(Path(origin.path)) for origin in outdated)
        told = safe(f"Changed on disk: {one_line(names, 40)}  ", "$warning")
        return told + link(self._key("reattach") + "attach again", "reattach")

    def _shell_rows(self, room: int) -> list[Content]:
        if command := self.shell.running:
            told = safe(f"Running {one_line(command.line, 50)}…  ", "$evaluated")
            return [told + self._key("stop") + "stop", *_last_lines(command.output, room - 1)]
        rows = _output_rows(self.attaching, self._editor.outputs, room)
        if self._editor.is_command:
            again = self.shell.last and self._editor.text.strip() == "!!"
            what = f"{one_line(self.shell.last, 40)} again" if again else "this in your shell"
            rows.append(self._key("send") + safe(f"runs {what}, and attaches the output"))
        return rows

    def reattach(self) -> None:
        self.attaching.look_for_changes()
        if not (outdated := self.attaching.outdated):
            raise ThinkchatError("No attached file has changed.")
        typed = self._editor.typed
        gap = " " if typed.text[-1:].strip() else ""
        again = "".join(f"{mention_of(origin)} " for origin in outdated)
        self._editor.typed = typed.replace(text=typed.text + gap + again)
        self._editor.focus()

    async def review(self) -> None:
        from thinkchat.tui.screens.attachments import AttachmentScreen

        editor = self._editor
        if not (attached(self.attaching.mentions) or editor.outputs):
            raise ThinkchatError("Nothing is attached. Type @ and a path in the message.")
        screen = AttachmentScreen(self.attaching, editor.detached, editor.outputs)
        removed = await self._app.push_screen_wait(screen) or ()
        self._composer.detach(removed)
        self._composer.carry(tuple(one for one in editor.outputs if one.name not in removed))

    def drop_output(self, index: str) -> None:
        outputs = self._editor.outputs
        self._composer.carry(outputs[: int(index)] + outputs[int(index) + 1 :])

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
        self._library.reload()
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
