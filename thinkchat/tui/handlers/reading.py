"""Actions that move through the conversation, look into it and copy from it."""

from textual.widget import Widget

from thinkchat.chat.preset import Preset
from thinkchat.errors import ThinkchatError
from thinkchat.text import one_line
from thinkchat.tui.handlers.base import Handler
from thinkchat.tui.render.blocks import code_blocks
from thinkchat.tui.screens.picker import Choice, Picker
from thinkchat.turn import Prefill


class Reading(Handler):
    def do_select(self) -> None:
        if self.transcript.views:
            self.transcript.focus()

    def do_previous_message(self) -> None:
        self.transcript.focus()
        self.transcript.step(-1)

    def do_next_message(self) -> None:
        if not self.transcript.step(1):
            self.screen.handlers.conversations.back_to_editor()

    @property
    def _scrolled(self) -> Widget:
        conversations = self.screen.sidebar.list
        return conversations if conversations.has_focus else self.transcript

    def do_scroll_up(self) -> None:
        self._scrolled.scroll_page_up(animate=False)

    def do_scroll_down(self) -> None:
        self._scrolled.scroll_page_down(animate=False)

    def do_fold(self) -> None:
        self.view.toggle_fold()

    async def do_previous_branch(self) -> None:
        await self._flip(-1)

    async def do_next_branch(self) -> None:
        await self._flip(1)

    async def _flip(self, by: int) -> None:
        self.runner.require_idle()
        message = self.view.message
        siblings = self.session.siblings(message)
        if len(siblings) > 1:
            other = siblings[(siblings.index(message.id) + by) % len(siblings)]
            self.session.switch_to(other)
            await self.screen.show_conversation(other if self.transcript.has_focus else None)

    def _copy(self, text: str, name: str) -> None:
        if not text:
            raise ThinkchatError(f"There is no {name} to copy.")
        self.app.copy_to_clipboard(text)
        self.app.notify(f"Copied the {name}.")

    def do_copy_answer(self) -> None:
        message = self.view.message
        self._copy(message.content, "answer" if message.role == "assistant" else "message")

    def do_copy_reasoning(self) -> None:
        self._copy(self.reply.reasoning, "reasoning")

    def do_copy_prompt(self) -> None:
        prompt = self.session.store.prompt(self.reply.id)
        self._copy(prompt.text if prompt else "", "prompt")

    async def do_copy_code(self) -> None:
        blocks = code_blocks(self.view.message.content) or [""]
        choices = [
            Choice(code, one_line(code), f"{code.count(chr(10)) + 1} lines") for code in blocks
        ]
        code = (
            await self.app.push_screen_wait(Picker("Copy a code block", choices))
            if blocks[1:]
            else blocks[0]
        )
        if code is not None:
            self._copy(code, "code block")

    async def do_save_thought(self) -> None:
        text = self.screen.get_selected_text() or self.reply.reasoning
        await self.screen.handlers.drafts.save_as_preset(Preset(prefill=Prefill(text)))

    def do_inspect(self) -> None:
        from thinkchat.tui.screens.inspector import Inspector

        selected = self.view.message.id
        replies = [each for each in self.session.page(200, selected) if each.reply]
        live = {turn.message.id: turn for turn in self.runner.turns}
        if not replies:
            raise ThinkchatError("No prompt has been sent in this conversation yet.")
        self.app.push_screen(
            Inspector(
                [live[each.id].message if each.id in live else each for each in replies],
                selected,
                lambda key: (
                    live[key].generation.prompt if key in live else self.session.store.prompt(key)
                ),
            )
        )

    async def do_experiments(self) -> None:
        from thinkchat.tui.screens.results import browse_experiments

        await browse_experiments(self.app)
