"""Commands that make the model write."""

from collections.abc import Awaitable, Callable

from thinkchat.chat import resuming
from thinkchat.chat.live import LiveReply
from thinkchat.chat.tool_loop import for_later_steps
from thinkchat.chat.workspace import Workspace
from thinkchat.core.node import Node
from thinkchat.core.prefill import BASELINE, Preset
from thinkchat.generate.presets import PresetLibrary
from thinkchat.store.conversations import Outgoing, Typed
from thinkchat.support.errors import ThinkchatError
from thinkchat.tui.commands.drafting import Drafting
from thinkchat.tui.host import Commands, Host
from thinkchat.tui.keys import Action
from thinkchat.tui.widgets.composer import Composer
from thinkchat.tui.widgets.message_list import MessageList


class Writing:
    def __init__(
        self,
        app: Host,
        workspace: Workspace,
        composer: Composer,
        messages: MessageList,
        library: PresetLibrary,
        drafting: Drafting,
    ) -> None:
        self._attaching, self._slash = drafting.attaching, drafting.slash
        self._shell = drafting.shell
        self._app, self._workspace, self._library = app, workspace, library
        self._composer, self._messages = composer, messages
        self.commands: Commands = {
            "take_back": self.take_back,
            "answer_now": self.answer_now,
            "let_go_on": self.let_go_on,
            "resume": self.resume,
            "think_more": lambda: self._resume(resuming.reopened(messages.chosen_reply)),
            "regenerate": self.regenerate,
            "edit": self.edit,
            "compare": self.compare,
            "compare_turn": self.compare_turn,
        }

    def _with_preset(self, use: Callable[[Preset], object]) -> Awaitable[None] | None:
        """At once, before any key that follows, unless the preset has {{fields}} to ask for."""
        composer = self._composer

        async def ask_first() -> None:
            from thinkchat.tui.screens.presets import ask_fields

            preset = composer.preset
            if fields := await ask_fields(self._app, preset):
                composer.fields = fields
                use(preset.filled(fields))

        if not (filled := composer.filled):
            return ask_first()
        use(filled)
        return None

    def _outgoing(self, preset: Preset) -> Outgoing:
        typed = self._composer.editor.typed
        if self._composer.editor.is_command:
            raise ThinkchatError("This is a shell command. Run it, or put a space before it.")
        if self._shell.running:
            raise ThinkchatError("Not sent yet: the command is still running.")
        try:
            return Outgoing(typed, typed.text, preset, self._attaching.to_send(typed))
        except ThinkchatError:
            self._composer.post_message(Composer.Edited())  # The files are looked at again.
            raise

    def _used(self, message: bool) -> None:
        """Empty the editors of what has been sent."""
        self._composer.spend(message)
        self._workspace.typed(self._composer.draft)
        self._workspace.current.keep_draft()

    def send(self) -> Awaitable[None] | None:
        def submit(preset: Preset) -> None:
            self._workspace.submit(self._outgoing(preset))
            self._used(message=True)

        composer, session = self._composer, self._workspace.current
        if composer.editor.is_command:
            self._shell.submit()
        elif command := self._slash.read(composer.editor.value):
            self._do(*command)
        elif composer.editor.value.strip() or composer.editor.outputs:
            return self._with_preset(submit)
        elif session.waiting_call():
            self._app.do("decide")
        elif session.draft.queue:
            self._workspace.submit()
            session.keep_draft()
        elif composer.draft.prefill and not composer.sticky.value:
            key = self._app.keymap.actions["regenerate"].label
            again = f", or redo the last reply with {key}" if session.leaf else ""
            self._app.notify(f"A prefill goes with a message: write one{again}.")
        return None

    def _do(self, action: Action, argument: str) -> None:
        editor = self._composer.editor
        typed, editor.typed = editor.typed, Typed(outputs=editor.outputs)

        def put_back() -> None:
            editor.typed = typed.followed_by(editor.typed)

        self._app.do(action.name, *filter(None, [argument]), on_failure=put_back)

    def take_back(self) -> None:
        self._composer.take_back(self._workspace.take_back())

    def answer_now(self) -> None:
        if live := self._workspace.current.live:
            live[0].answer_now()
        elif resuming.continued(reply := self._messages.chosen_reply).closed:
            raise ThinkchatError("This reply's reasoning is already over.")
        else:
            self._resume(resuming.for_answer_now(reply)).answer_now()

    def let_go_on(self) -> None:
        if live := self._workspace.current.live:
            live[0].let_go_on()
            return
        node = self._messages.chosen_reply
        if not (node.reply and node.reply.looping):
            raise ThinkchatError("This reply was not ended for repeating itself.")
        wrapped_up = node.reply.reasoning_end == "loop" and node.reply.finish != "length"
        start = resuming.unwrapped(node) if wrapped_up else resuming.continued(node)
        self._resume(start).let_go_on()

    def resume(self) -> None:
        """A reply that has made its calls is over, so the model goes on with the next step."""
        node, workspace = self._messages.chosen.node, self._workspace
        if (waiting := workspace.current.waiting_call()) and node.id >= waiting.node.id:
            self._app.do("decide")
        elif node.calls or node.results:
            preset = for_later_steps(workspace.current.preset or BASELINE)
            workspace.answer(workspace.current.end_of_step(node), [preset])
            self._composer.editor.focus()
        else:
            self._resume(resuming.continued(self._messages.chosen_reply))

    def _resume(self, start: resuming.Start) -> LiveReply:
        reply = self._workspace.resume(start)
        self._composer.editor.focus()
        return reply

    def _question(self) -> Node:
        self._workspace.current.require_idle()
        return self._workspace.current.question_of(self._messages.chosen.node)

    def regenerate(self) -> Awaitable[None] | None:
        question = self._question()

        def answer(preset: Preset) -> None:
            self._workspace.answer(question, [preset])
            # After a failure, the question was put back into the editor.
            editor = self._composer.editor
            same_outputs = set(editor.outputs) <= set(question.attachments)
            self._used(message=editor.value == question.typed and same_outputs)

        return self._with_preset(answer)

    async def edit(self) -> None:
        from thinkchat.tui.screens.edit import EditQuestion

        self._workspace.current.require_idle()
        node = self._messages.chosen.node
        if node.role == "tool":
            raise ThinkchatError("A tool's result cannot be edited. Select a message or a reply.")
        if node.role == "user":
            if text := await self._app.push_screen_wait(EditQuestion(node)):
                self._app.attempt(lambda: self._send_instead(node, text))
        else:
            await self.edit_reply(node, node)

    async def edit_reply(self, node: Node, offered: Node) -> None:
        """The editor starts with `offered`, which may be a part of the reply."""
        from thinkchat.tui.screens.edit import EditReply
        from thinkchat.tui.screens.presets import save_as_preset

        question = "".join(asked.visible for asked in self._workspace.store.path(node.parent, 1))
        if edit := await self._app.push_screen_wait(EditReply(offered, question)):
            if edit.action == "preset":
                await save_as_preset(self._app, self._library, Preset(prefill=edit.kept))
            elif edit.action == "continue":
                self._resume(resuming.edited(node, edit.whole, edit.kept))
            else:
                self._workspace.rewrite(resuming.edited(node, edit.whole, edit.kept))

    def _send_instead(self, question: Node, text: str) -> Awaitable[None] | None:
        def send(preset: Preset) -> None:
            self._workspace.send(text, [preset], question, question.attachments)
            self._used(message=False)

        return self._with_preset(send)

    def compare(self) -> Awaitable[None] | None:
        def send(preset: Preset) -> None:
            presets, sent = self._sides(preset), self._outgoing(preset)
            self._show(self._workspace.send(sent.text, presets, None, sent.attachments), presets)
            self._used(message=True)

        if self._composer.editor.value.strip() or self._composer.editor.outputs:
            return self._with_preset(send)
        if not self._workspace.current.leaf:
            raise ThinkchatError("Write a message first: it is sent with and without the prefill.")
        return self.compare_turn()

    def compare_turn(self) -> Awaitable[None] | None:
        question, own = self._question(), resuming.preset_of(self._messages.chosen.node)

        def answer(preset: Preset) -> None:
            presets = self._sides(preset, own)
            self._show(self._workspace.answer(question, presets), presets)
            self._used(message=False)

        return self._with_preset(answer)

    def _sides(self, *candidates: Preset) -> list[Preset]:
        primed = next((preset for preset in candidates if preset.primes), None)
        return [BASELINE, primed or self._library.get("skip")]

    def _show(self, replies: list[LiveReply], presets: list[Preset]) -> None:
        from thinkchat.tui.screens.compare import CompareScreen

        self._app.push_screen(CompareScreen(self._workspace, self._library, replies, presets))
