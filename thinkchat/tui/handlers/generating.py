"""Actions that make the model write."""

from collections.abc import Awaitable

from thinkchat.chat.attachments import attachments, with_attachments
from thinkchat.chat.preset import BASELINE, Preset
from thinkchat.chat.session import came_to_nothing, continuation, reopened
from thinkchat.chat.turns import Turn
from thinkchat.errors import ThinkchatError
from thinkchat.store.conversations import Draft
from thinkchat.tui.handlers.base import Handler
from thinkchat.tui.widgets.messages import ReplyView
from thinkchat.turn import Message, Prefill


class Generating(Handler):
    def do_send(self) -> Awaitable[None] | None:
        """The draft is taken at once, before any key that follows Enter."""
        self.runner.require_idle()
        if not self.composer.editor.value.strip():
            if self.composer.preset.prefill and not self.composer.sticky.value:
                key = self.app.keymap.actions["regenerate"].label
                again = f", or redo the last reply with {key}" if self.transcript.views else ""
                self.app.notify(f"A prefill goes with a message: write one{again}.")
            return None
        if self.composer.chosen.blanks and self.composer.preset.blanks:
            return self._send_filled()
        sent = self.composer.editor.value, self.composer.preset
        return self._run(self._commit([self.composer.preset])[0], sent)

    async def _send_filled(self) -> None:
        sent = self.composer.editor.value, self.composer.preset
        if preset := await self.screen.handlers.drafts.current_preset():
            await self._run(self._commit([preset])[0], sent)

    def _commit(self, presets: list[Preset]) -> list[Turn]:
        text, was_new = self.composer.editor.value, not self.session.saved
        self.screen.save_draft()
        turns = self.session.send(with_attachments(text, attachments(text)), presets)
        self.composer.editor.value = ""
        self._spend_prefill()
        self.session.store.keep_draft("" if was_new else self.session.conversation.id, Draft())
        return turns

    def _spend_prefill(self) -> None:
        if not self.composer.sticky.value:
            self.composer.preset = BASELINE

    def _run(self, turn: Turn, sent: tuple[str, Preset] | None = None) -> Awaitable[None]:
        self.runner.start([turn])
        return self._follow(turn, sent)

    async def _follow(self, turn: Turn, sent: tuple[str, Preset] | None) -> None:
        def draw() -> None:
            for view in self.transcript.views[-1:]:
                if isinstance(view, ReplyView) and view.message.id == turn.message.id:
                    view.follow(turn.message, live=not turn.generation.done)
            self.screen.draw_status()

        self.composer.editor.focus()
        try:
            with self.app.batch_update():
                await self.screen.show_conversation()
                draw()
        finally:
            await self.runner.follow(draw)
        self.screen.last_reply = turn.generation.reply
        if came_to_nothing(turn.message):
            self.runner.failure = None  # The reply says it: once is enough.
            if sent and not self.composer.editor.value:
                self.composer.editor.value, self.composer.preset = sent
        draw()
        if turn.unsaved:
            self.app.notify(turn.unsaved, severity="error")
        if turn.generation.reply.model:
            await self.screen.handlers.backends.connect()

    def do_newline(self) -> None:
        focused = self.screen.focused
        getattr(focused, "do_newline", self.composer.editor.do_newline)()

    def do_stop(self) -> None:
        if self.runner.turns:
            self.runner.stop()
        else:
            self.screen.handlers.conversations.back_to_editor()

    def do_answer_now(self) -> Awaitable[None] | None:
        if self.runner.turns:
            self.runner.turns[0].generation.answer_now()
            return None
        prefill = continuation(self.reply)
        if prefill.closed:
            raise ThinkchatError("This reply's reasoning is already over.")
        return self._resume(self.reply, prefill, budget=0)

    def do_resume(self) -> Awaitable[None]:
        return self._resume(self.reply, continuation(self.reply))

    def do_think_more(self) -> Awaitable[None]:
        return self._resume(self.reply, reopened(self.reply))

    def _resume(
        self, reply: Message, prefill: Prefill, budget: int | None = None
    ) -> Awaitable[None]:
        self.runner.require_idle()
        return self._run(self.session.resume(reply, prefill, budget))

    async def do_regenerate(self) -> None:
        question = self.question
        if preset := await self.screen.handlers.drafts.current_preset():
            turn = self.session.answer(question, [preset])[0]
            self._spend_prefill()
            if self.composer.editor.value == question.content:  # Put back after a failure.
                self.composer.editor.value = ""
            await self._run(turn)

    async def do_edit(self) -> None:
        from thinkchat.tui.screens.edit import EditQuestion, EditReply

        self.runner.require_idle()
        message = self.view.message
        if message.role == "user":
            text = await self.app.push_screen_wait(EditQuestion(message))
            if text and (preset := await self.screen.handlers.drafts.current_preset()):
                turn = self.session.send(text, [preset], editing=message)[0]
                self._spend_prefill()
                await self._run(turn)
        elif edit := await self.app.push_screen_wait(EditReply(message)):
            if edit.action == "continue":
                await self._resume(message, edit.prefill)
            elif edit.action == "preset":
                await self.screen.handlers.drafts.save_as_preset(Preset(prefill=edit.prefill))
            else:
                self.session.rewrite(message, edit.prefill.reasoning, edit.prefill.answer)
                await self.screen.show_conversation()

    async def do_compare(self) -> None:
        if not self.composer.editor.value.strip():
            if not self.transcript.views:
                raise ThinkchatError("Write a message first: it is sent as baseline and as primed.")
            await self.do_compare_turn()
        elif presets := await self._sides(BASELINE):
            await self._compare(self._commit(presets), presets)

    async def do_compare_turn(self) -> None:
        question, reply = self.question, self.view.message.reply
        own = Preset(reply.preset or "", prefill=reply.prefill) if reply else BASELINE
        if presets := await self._sides(own):
            turns = self.session.answer(question, presets)
            self._spend_prefill()
            await self._compare(turns, presets)

    async def _sides(self, fallback: Preset) -> list[Preset] | None:
        preset = await self.screen.handlers.drafts.current_preset()
        if not preset:
            return None
        primed = (each for each in (preset, fallback) if each.prefill or each.budget is not None)
        return [BASELINE, next(primed, None) or self.screen.library.get("skip")]

    async def _compare(self, turns: list[Turn], presets: list[Preset]) -> None:
        from thinkchat.tui.screens.compare import CompareScreen

        pane = CompareScreen(self.session, self.runner, self.screen.library, turns, presets)
        if kept := await self.app.push_screen_wait(pane):
            self.session.switch_to(kept)
        self.composer.editor.focus()
        await self.screen.show_conversation()
