"""Commands that look into the conversation and its replies, copy from it and delete from it."""

from collections.abc import Awaitable, Callable
from functools import cached_property, partial
from typing import TYPE_CHECKING

from thinkchat.chat import resuming
from thinkchat.chat.workspace import Workspace
from thinkchat.core.logprobs import unpacked
from thinkchat.core.node import Node
from thinkchat.core.prefill import Prefill, Preset
from thinkchat.core.settings import MOST_ALTERNATIVES, Settings
from thinkchat.generate.presets import PresetLibrary
from thinkchat.support import records
from thinkchat.support.errors import ThinkchatError
from thinkchat.support.fences import code_blocks
from thinkchat.support.text import counted, one_line
from thinkchat.tui.host import Commands, Host
from thinkchat.tui.screens.dialog import number
from thinkchat.tui.screens.picker import Choice, Picker
from thinkchat.tui.widgets.composer import Composer
from thinkchat.tui.widgets.message_list import MessageList

if TYPE_CHECKING:
    from thinkchat.tui.commands.experiments import Experimenting

ALTERNATIVES = 5


class Viewing:
    def __init__(
        self,
        app: Host,
        workspace: Workspace,
        composer: Composer,
        messages: MessageList,
        library: PresetLibrary,
        edit_reply: Callable[[Node, Node], Awaitable[None]],
    ) -> None:
        self._app, self._workspace = app, workspace
        self._composer, self._edit_reply = composer, edit_reply
        self._messages, self._library = messages, library
        self._last_query = ""
        self.commands: Commands = {
            "fold": lambda: messages.chosen.toggle_fold(),
            "source": lambda: messages.chosen.toggle_source(),
            "search": self.search,
            "delete_message": partial(self.delete, whole_branch=False),
            "delete_branch": partial(self.delete, whole_branch=True),
            "undo": self.undo,
            "previous_branch": partial(self.flip, -1),
            "next_branch": partial(self.flip, 1),
            "copy_answer": self.copy_answer,
            "copy_reasoning": lambda: self._copy(messages.chosen_reply.reasoning, "reasoning"),
            "copy_prompt": self.copy_prompt,
            "copy_code": self.copy_code,
            "save_thought": self.save_thought,
            "inspect": self.inspect,
            "toggle_probes": self.toggle_probes,
            "logprobs": self.set_logprobs,
            "leanings": self.list_probes,
            "tokens": self.tokens,
            "save_case": lambda name="": self._experimenting.save_case(messages.chosen.node, name),
            "experiments": lambda: self._experimenting.browse(),
            "tune": lambda cases="": self._experimenting.start("tune", cases),
            "sweep_budgets": lambda: self._experimenting.start("budgets"),
            "sweep_lock_in": lambda: self._experimenting.start("lock-in"),
            "compare_cases": lambda: self._experimenting.start("compare"),
        }

    def flip(self, by: int) -> None:
        node = self._messages.chosen.node
        siblings = self._workspace.current.siblings(node)
        if len(siblings) > 1 and node.id in siblings:
            other = siblings[(siblings.index(node.id) + by) % len(siblings)]
            self._workspace.switch_to(other, select=self._messages.has_focus)

    async def search(self, query: str = "") -> None:
        from thinkchat.tui.screens.picker import SearchScreen

        workspace = self._workspace
        screen = SearchScreen(workspace.store, query or self._last_query)
        hit = await self._app.push_screen_wait(screen)
        self._last_query = screen.words.value
        if hit:
            workspace.open(workspace.store.find(hit.conversation), hit.message, self._last_query)

    def delete(self, whole_branch: bool) -> None:
        messages = self._messages
        count = self._workspace.delete_message(
            messages.chosen.node, whole_branch, messages.has_focus
        )
        what = f"{count} messages" if count > 1 else "the message"
        action = self._app.keymap.actions["undo"]
        how = f"{action.label} or {action.slash}" if action.keys else action.slash
        self._app.notify(f"Deleted {what}. Undo with {how}.", timeout=8)

    def undo(self) -> None:
        self._workspace.undo(select=self._messages.has_focus)
        self._app.clear_notifications()
        self._app.notify("Brought back what was deleted.")

    def _copy(self, text: str, name: str) -> None:
        if not text:
            raise ThinkchatError(f"There is no {name} to copy.")
        self._app.copy_to_clipboard(text)
        self._app.notify(f"Copied the {name}.")

    def copy_answer(self) -> None:
        node = self._messages.chosen.node
        name = {"user": "message", "assistant": "answer", "tool": "result"}[node.role]
        self._copy(node.content or node.visible.removeprefix("\n"), name)

    def copy_prompt(self) -> None:
        prompt = self._workspace.current.prompt_of(self._messages.chosen_reply.id)
        self._copy(prompt.text if prompt else "", "prompt")

    async def copy_code(self) -> None:
        blocks = [block.code for block in code_blocks(self._messages.chosen.node.content)] or [""]
        choices = [
            Choice(code, one_line(code), counted(code.count("\n") + 1, "line")) for code in blocks
        ]
        code = (
            await self._app.push_screen_wait(Picker("Copy a code block", choices))
            if blocks[1:]
            else blocks[0]
        )
        if code is not None:
            self._copy(code, "code block")

    async def save_thought(self) -> None:
        from thinkchat.tui.screens.presets import save_as_preset

        messages = self._messages
        text = messages.screen.get_selected_text() or messages.chosen_reply.reasoning
        await save_as_preset(self._app, self._library, Preset(prefill=Prefill(text)))

    def inspect(self) -> None:
        from thinkchat.tui.screens.insight import Inspector

        session, selected = self._workspace.current, self._messages.chosen.node.id
        shown = session.shown([node for node in session.page(200, selected) if node.reply])
        if not shown:
            raise ThinkchatError("No prompt has been sent in this conversation yet.")
        replies = [state.node for state in shown]
        capabilities = self._workspace.capabilities
        self._app.push_screen(Inspector(replies, selected, session.prompt_of, capabilities))

    @cached_property
    def _experimenting(self) -> "Experimenting":
        from thinkchat.tui.commands.experiments import Experimenting

        return Experimenting(self._app, self._workspace, self._library)

    def toggle_probes(self, wish: str = "") -> None:
        if wish.lower() not in ("", "on", "off"):
            raise ThinkchatError("Give on or off.")
        settings = self._workspace.current.settings
        on = wish.lower() == "on" if wish else not settings.probes
        self._workspace.configure(settings.replace(probes=on))
        self._app.notify(f"Probes are {'on' if on else 'off'} from the next reply.")

    def set_logprobs(self, count: str = "") -> None:
        settings = self._workspace.current.settings
        off = count.lower() == "off" if count else settings.logprobs is not None
        count = "" if count.lower() == "on" else count
        try:
            given = {"logprobs": None if off else number(count or str(ALTERNATIVES))}
            value = records.load(Settings, given).logprobs
        except records.RecordError:
            problem = f"Give a number of alternatives up to {MOST_ALTERNATIVES}, or off."
            raise ThinkchatError(problem) from None
        self._workspace.configure(settings.replace(logprobs=value))
        self._app.notify(f"Token probabilities are {'off' if off else 'on'} from the next reply.")

    async def _stopped(self, node: Node) -> Node:
        """The reply as it is stored, once no reply is being written here."""
        session = self._workspace.current
        self._workspace.stop()
        await session.settle()
        return session.shown([session.store.message(node.id)])[0].node

    async def list_probes(self, index: str = "") -> None:
        from thinkchat.tui.screens.insight import ProbeScreen

        node, workspace = self._messages.chosen_reply, self._workspace
        if not node.reasoning.strip():
            raise ThinkchatError("This reply has no reasoning to probe.")

        async def probing(report: Callable[[Node], None]) -> None:
            await workspace.probe(node.id, report)

        screen = ProbeScreen(node, int(index) if index.isdecimal() else None, probing)
        if not (chosen := await self._app.push_screen_wait(screen)):
            return
        start = resuming.cut_at(await self._stopped(node), chosen.offset)
        if chosen.action == "answer":
            workspace.resume(start).answer_now()
            self._composer.editor.focus()
        elif node.id == workspace.current.leaf:
            self._edit_as_prefill(start.prefill)
        else:  # The prefill editor belongs to the last turn.
            await self._edit_reply(start.origin, start.as_finished)

    def _edit_as_prefill(self, prefill: Prefill) -> None:
        editor = self._composer.reasoning
        self._composer.preset = Preset(prefill=prefill)
        editor.focus().move_cursor(editor.document.end)
        key = self._app.keymap.actions["regenerate"]
        self._app.notify(f"Write the next step. {key.label or key.slash} goes on from it.")

    async def tokens(self, index: str = "") -> None:
        from thinkchat.tui.screens.insight import TokenScreen

        node, shown = self._messages.chosen_reply, self._messages.chosen.shown
        every = shown.logprobs or unpacked(node.reply and node.reply.logprobs)
        logprobs = every.before(len(node.reasoning) + 1, len(node.content) + 1)
        if not logprobs.spans:
            how = self._app.keymap.actions["logprobs"].slash
            raise ThinkchatError(f"This reply has no probabilities. Type {how}, and regenerate it.")
        screen = TokenScreen(node, logprobs, int(index) if index.isdecimal() else 0)
        if pick := await self._app.push_screen_wait(screen):
            await self._workspace.branch(await self._stopped(node), pick.span, pick.token)
            self._composer.editor.focus()
