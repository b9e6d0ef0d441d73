"""Actions on the draft and its prefill."""

import asyncio
import contextlib

from textual.app import SuspendNotSupported
from textual.content import Content

from thinkchat.chat.attachments import attachments
from thinkchat.chat.preset import BASELINE, Preset
from thinkchat.chat.window import CHARS_PER_TOKEN
from thinkchat.errors import ThinkchatError
from thinkchat.tui.handlers.base import Handler
from thinkchat.tui.host import safe

_MOST_SUGGESTIONS = 8


class Drafts(Handler):
    _typed = BASELINE

    async def current_preset(self) -> Preset | None:
        """The prefill editor's preset, its {{fields}} asked for; None if the user backs out."""
        from thinkchat.tui.screens.preset_form import fill_blanks

        self.runner.require_idle()
        preset = self.composer.preset
        return await fill_blanks(self.app, preset) if self.composer.chosen.blanks else preset

    def do_cycle_preset(self) -> None:
        presets = [BASELINE, *self.screen.library.presets.values()]
        names = [each.name for each in presets]
        current = self.composer.chosen.name
        index = names.index(current) if current in names else 0
        typed = self.composer.preset
        if typed.prefill and not typed.name:  # What was typed by hand stays in the cycle.
            self._typed = typed
        following = presets[(index + 1) % len(presets)]
        if following is BASELINE:
            following, self._typed = self._typed, BASELINE
        self.composer.preset = following

    async def do_presets(self) -> None:
        from thinkchat.tui.screens.presets import PresetScreen

        builder = self.runner.capabilities.builder if self.runner.capabilities else None
        screen = PresetScreen(self.screen.library, builder, self.composer.chosen.name)
        if preset := await self.app.push_screen_wait(screen):
            self.composer.preset = preset
        self.composer.editor.focus()

    def do_toggle_closed(self) -> None:
        self.composer.closed.toggle()

    def do_toggle_sticky(self) -> None:
        self.composer.sticky.toggle()

    def do_clear_prefill(self) -> None:
        self.composer.preset = BASELINE

    async def do_save_prefill(self) -> None:
        if saved := await self.save_as_preset(self.composer.preset):
            self.composer.preset = saved

    async def save_as_preset(self, preset: Preset) -> Preset | None:
        from thinkchat.tui.screens.preset_form import preset_form

        saved = await self.app.push_screen_wait(preset_form(self.screen.library, preset))
        if saved:
            self.app.notify(f"Saved the preset {saved.name}.")
        return saved

    def do_external_editor(self) -> None:
        from thinkchat.tui.desktop import edit_externally

        self.runner.require_idle()
        editor, failure = self.composer.editor, None
        try:
            with self.app.suspend():
                try:  # Textual does not take the terminal back after an exception.
                    editor.value = edit_externally(editor.value)
                except ThinkchatError as error:
                    failure = error
        except SuspendNotSupported:
            failure = ThinkchatError("This terminal cannot be handed over to an editor.")
        if failure:
            raise failure

    def hint_at_attachments(self) -> None:
        self.screen.run_worker(self._hint, group="hint", exclusive=True)  # type: ignore[arg-type]

    async def _hint(self) -> None:
        await asyncio.sleep(0.1)
        editor, parts, problem = self.composer.editor, [], None
        try:
            files = await asyncio.to_thread(attachments, editor.value)
        except ThinkchatError as error:
            files, problem = [], safe(str(error), "$error")
        for file in files:
            parts.append(
                safe(f"+ {file.name} ({await self._tokens(file.text)} tokens)", "$success")
            )
        typed, suggestions = editor.completions()
        suggestions = [each for each in suggestions if len(each) > typed][:_MOST_SUGGESTIONS]
        if suggestions:
            names = (
                each.strip('@"').rstrip("/").rpartition("/")[2] + "/" * each.endswith("/")
                for each in suggestions
            )
            parts.append(safe("tab ", "$accent") + safe("  ".join(names)))
        elif problem:
            parts.append(problem)
        self.screen.hint.show(Content("  ").join(parts))

    async def _tokens(self, text: str) -> str:
        count = None
        # A file is not sent to a server, even to be counted, before the user sends it.
        if self.runner.connected and not self.session.settings.source.remote:
            with contextlib.suppress(ThinkchatError):
                count = await self.session.backend.count_tokens(text)
        return f"~{len(text) / CHARS_PER_TOKEN:,.0f}" if count is None else f"{count:,}"
