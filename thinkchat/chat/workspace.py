"""All the conversations that a window or a command has open, and the replies being written."""

import asyncio
import contextlib
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from thinkchat.backends.pool import Pool
from thinkchat.backends.protocol import Capabilities
from thinkchat.chat.session import Busy, Session
from thinkchat.chat.tool_loop import ToolLoop
from thinkchat.chat.warmup import Warmup
from thinkchat.core.config import Config
from thinkchat.core.messages import Attachment, Message
from thinkchat.core.node import Node
from thinkchat.core.prefill import Preset
from thinkchat.core.settings import Settings
from thinkchat.engine.snapshots import delete_snapshots, keep_only
from thinkchat.store.conversations import Conversation, Draft, Outgoing, Store
from thinkchat.store.deleting import Pruned, erase_deleted
from thinkchat.support.errors import ThinkchatError
from thinkchat.support.records import Record
from thinkchat.support.text import counted, well_formed
from thinkchat.tools.config import PROJECT_FILE
from thinkchat.tools.toolbox import Toolbox

if TYPE_CHECKING:
    from thinkchat.chat.live import LiveReply
    from thinkchat.chat.resuming import Start
    from thinkchat.core.logprobs import TokenSpan

_LOOK_EVERY_S, _TRY_EVERY_S = 0.5, 0.2


class Switched(Record, frozen=True):
    """Another conversation is the current one.

    `showing` is a message to bring into view, and `query` the search that found it.
    """

    showing: int | None = None
    query: str = ""


class BranchChanged(Record, frozen=True):
    """The current branch of this conversation has other messages, or its replies have ended."""

    session: Session
    showing: int | None = None


class Returned(Record, frozen=True):
    """This message got no reply at all, so the user may want it back."""

    session: Session
    message: Outgoing


class LineReturned(Record, frozen=True):
    """A reply ended before the user's line could join its thought, so that is in the draft."""

    session: Session
    line: str


class ListChanged(Record, frozen=True):
    """A title, the order of the conversations, or which of them are writing."""


class StatusChanged(Record, frozen=True):
    """The model's readiness, or the queue."""


class Problem(Record, frozen=True):
    text: str
    grave: bool = False


Change = Switched | BranchChanged | Returned | LineReturned | ListChanged | StatusChanged | Problem


def erase(store: Store, closing: bool = False) -> None:
    """Erase what was deleted for good. A window that is `closing` gives up its own undo."""
    if not store.lasting:
        return
    with contextlib.suppress(ThinkchatError):
        keep_only(store.ids)
    erase_deleted(store, closing)


def open_store() -> Store:
    """The user's store, without what windows that were killed had deleted."""
    erase(store := Store())
    return store


class Workspace:
    """The open sessions. Actions apply to the `current` one, and `listener` hears of changes."""

    def __init__(
        self, store: Store, config: Config, defaults: Settings, toolbox: Toolbox | None = None
    ) -> None:
        self.store, self.config, self.defaults = store, config, defaults
        self.toolbox = toolbox or Toolbox()
        self.tool_loop = ToolLoop(self.toolbox, config, self._step, self._loop_moved)
        self._starting_tools: asyncio.Task[None] | None = None
        self.listener: Callable[[Change], None] = lambda change: None
        self.pool = Pool(config)
        self.warmup = Warmup(self.pool, lambda: self._tell(StatusChanged()), self.prepare)
        self._sessions: dict[str, Session] = {}
        self.current = self._new_session()
        self._watcher: asyncio.Task[None] | None = None
        self._behind_others: set[Session] = set()  # Their queues wait for a process or for tools.
        self._deleted: list[str] = []
        self._pruned: list[Pruned] = []
        self._told: set[str] = set()
        self._provisional: tuple[LiveReply, Conversation | None] | None = None

    def _tell(self, *news: Change) -> None:
        for change in news:
            self.listener(change)

    @property
    def capabilities(self) -> Capabilities | None:
        """None while the current conversation's model is not loaded."""
        return self.pool.capabilities(self.current.settings.source)

    @property
    def writing(self) -> set[str]:
        """The conversations that have a live reply."""
        return {key for key, session in self._sessions.items() if session.working}

    # Conversations

    def _new_session(self) -> Session:
        conversation = Conversation(settings=self.defaults.replace(day=Settings().day))
        return self._sessions.setdefault(conversation.id, self._session(conversation, saved=False))

    def _session(self, conversation: Conversation, saved: bool) -> Session:
        own = self.defaults.source
        return Session(self.store, conversation, saved, own, lambda: self.toolbox.offered)

    def new(self) -> None:
        """There is one new conversation at a time, so that its draft is found again."""
        unsent = next((session for session in self._sessions.values() if not session.saved), None)
        if unsent:
            unsent.change(settings=self.defaults.replace(day=Settings().day))
        self._switch(unsent or self._new_session())

    def open(self, conversation: Conversation, showing: int | None = None, query: str = "") -> None:
        """Make it the current one, on the branch of the message `showing`, which `query` found."""
        session = self._sessions.get(conversation.id)
        if not session or not (session.working or session.unsaved or session is self.current):
            session = session or self._session(conversation, saved=True)
            session.conversation, session.engaged = conversation, False
        session.own_source, self._sessions[conversation.id] = self.defaults.source, session
        if showing:
            session.switch_to(showing)
        self._switch(session, showing, query)

    def _switch(self, session: Session, showing: int | None = None, query: str = "") -> None:
        self.current = session
        self.warmup.rest()
        self._tell(Switched(showing, query))
        self.prepare()

    def change(self, conversation: str, **values: object) -> None:
        if session := self._sessions.get(conversation):
            session.change(**values)
        else:
            self.store.change(conversation, **values)
        self._tell(ListChanged())

    def configure(self, settings: Settings) -> None:
        self.pool.backend(settings.source)  # A URL with a password is refused, not stored.
        if settings.source != self.current.settings.source:
            self.pool.unload_all_but(settings.source)
        self.current.change(settings=settings, imported=False)
        self.current.engaged = True
        self.warmup.rest()
        self.prepare()
        self._tell(StatusChanged())

    def switch_to(self, message: int, select: bool = False) -> None:
        self.current.switch_to(message)
        self._branch_changed(self.current, message if select else None)

    def rewrite(self, start: "Start") -> None:
        self.current.rewrite(start)
        self._branch_changed(self.current)

    def _branch_changed(self, session: Session, showing: int | None = None) -> None:
        self._tell(BranchChanged(session, showing), ListChanged())
        self.prepare()

    async def delete(self, conversation: str) -> None:
        """It can be brought back until the workspace closes."""
        self.store.hide(conversation)
        delete_snapshots(conversation)
        self._deleted.append(conversation)
        if session := self._sessions.get(conversation):
            self.stop(session)
        if session is self.current:
            self.new()
        self._tell(ListChanged())
        await self.pool.forget(conversation)

    def undelete(self) -> Conversation:
        if not self._deleted:
            raise ThinkchatError("There is no deleted conversation to bring back.")
        self.store.change(self._deleted[-1], deleted=None)
        self._tell(ListChanged())
        return self.store.find(self._deleted.pop())

    def delete_message(self, node: Node, whole_branch: bool, select: bool = False) -> int:
        """Delete, and say how many messages went. They can come back until the workspace closes."""
        delete_snapshots(self.current.id)  # Before, in case of a kill; after, for other windows.
        self._pruned.append(pruned := self.current.delete(node, whole_branch))
        delete_snapshots(self.current.id)
        path = self.store.path_ids(self.current.leaf)
        after = [message for message in path if message > node.id]
        self._branch_changed(self.current, next(iter(after or path[-1:]), None) if select else None)
        return len(pruned.ids)

    def undo(self, select: bool = False) -> None:
        """Bring back what was last deleted from the current conversation."""
        own = [pruned for pruned in self._pruned if pruned.conversation == self.current.id]
        if not own:
            raise ThinkchatError("No message has been deleted from this conversation.")
        self.current.undo(own[-1])
        self._pruned.remove(own[-1])
        self._branch_changed(self.current, own[-1].top.id if select else None)

    # Replies

    def _usable(self, session: Session) -> Session:
        """The session, unless it has a source that must not be stored, as a URL with a password."""
        self.pool.backend(session.settings.source)
        return session

    def submit(self, message: Outgoing | None = None) -> None:
        """Queue a message, and send the first in the queue unless a reply is being written."""
        session = self.current
        session.catch_up()
        before = session.draft
        if message:
            session.draft = before.replace(queue=(*before.queue, message))
        try:
            self._send_queued(session)
        except ThinkchatError:
            session.draft = before
            raise
        self._tell(StatusChanged())

    def take_back(self) -> Outgoing:
        """The newest message in the queue."""
        session = self.current
        if not (queue := session.draft.queue):
            raise ThinkchatError("No message is waiting.")
        session.draft = session.draft.replace(queue=queue[:-1])
        self._tell(StatusChanged())
        return queue[-1]

    def _send_queued(self, session: Session) -> None:
        self._behind_others.discard(session)
        if session.working or not (queue := session.draft.queue):
            return
        if self.toolbox.starting:
            self._behind_others.add(session)
            return
        try:
            replies = self._usable(session).send(queue[0].message, [queue[0].preset])
        except Busy:
            self._behind_others.add(session)
            return
        self._start(session, replies, queue[0])
        session.draft = session.draft.replace(queue=queue[1:])

    async def send_in_turn(
        self, message: Message, preset: Preset, on_wait: Callable[[], None]
    ) -> "LiveReply":
        """Send for a command, once no other process writes here, with the settings it was given.

        Those are stored with the turn, and `close` takes both back if the turn is refused.
        """
        session, waited = self.current, False
        own, before = session.conversation, self.store.conversation(session.id)
        adjusted = before is not None and own.settings != before.settings
        while True:
            with contextlib.suppress(Busy), self.store.database.writing():
                before = self.store.conversation(session.id)
                if adjusted:
                    session.change(settings=own.settings, imported=False)
                replies = self._usable(session).send(message, [preset])
                break
            if not waited:
                on_wait()
            waited = True
            await asyncio.sleep(_TRY_EVERY_S)
        self._provisional = replies[0], before
        return self._start(session, replies)[0]

    def send(
        self,
        text: str,
        presets: Sequence[Preset],
        editing: Node | None = None,
        attachments: Sequence[Attachment] = (),
    ) -> list["LiveReply"]:
        message = Message.user(well_formed(text), *attachments)
        return self._start(self.current, self._usable(self.current).send(message, presets, editing))

    def answer(self, question: Node, presets: Sequence[Preset]) -> list["LiveReply"]:
        return self._start(self.current, self.current.answer(question, presets))

    def resume(self, start: "Start") -> "LiveReply":
        return self._start(self.current, [self.current.resume(start)])[0]

    async def branch(self, node: Node, span: "TokenSpan", token: str) -> None:
        """Go on with another token in that place, or end the reply if that is what it does."""
        from thinkchat.chat.resuming import branched
        from thinkchat.prompt.dialect import THINK_TAGS

        session = self.current
        dialect = (await self.pool.open(session.settings.source)).dialect or THINK_TAGS
        if session is not self.current:
            return
        closes, ends = token == dialect.close, token in ("", dialect.stop)
        start = branched(node, span, "" if closes or ends else token, closes or ends)
        (self.rewrite if ends and span.side == "answer" else self.resume)(start)

    async def probe(self, message: int, report: Callable[[Node], None]) -> None:
        """Probe a finished thought of the current conversation."""
        session = self.current
        session.require_idle()
        if self.store.written_elsewhere(message):
            raise ThinkchatError("Another window or command is still writing this reply.")
        self.warmup.rest()
        try:
            await session.probe(self.pool, self.store.message(message), report)
        finally:
            self._branch_changed(session)

    def stop(self, session: Session | None = None) -> None:
        session = session or self.current
        session.halted.set()
        for reply in session.live:
            reply.stop()

    def _step(self, session: Session, result: Node, preset: Preset) -> None:
        self._start(session, session.answer(result, [preset]))

    def _loop_moved(self, session: Session, problem: str) -> None:
        if problem:
            self._tell(Problem(problem, grave=True))
        self._branch_changed(session)

    def start_tools(self) -> None:
        """Start the MCP servers that are due. Messages wait in their queues meanwhile."""

        async def start(before: asyncio.Task[None] | None) -> None:
            if before:
                await before
            try:
                self._tell(*map(Problem, await self.toolbox.start()))
            except ThinkchatError as error:
                self._tell(Problem(str(error), grave=True))
            self._branch_changed(self.current)

        if self.toolbox.starting:
            self._starting_tools = asyncio.create_task(start(self._starting_tools))

    def _start(
        self, session: Session, replies: list["LiveReply"], sent: Outgoing | None = None
    ) -> list["LiveReply"]:
        session.live, session.engaged = replies, True
        session.halted.clear()
        if session is self.current:
            self.warmup.rest()
        session.writing = asyncio.create_task(self._write(session, sent))
        self._tell(BranchChanged(session), ListChanged())
        return replies

    async def _write(self, session: Session, sent: Outgoing | None) -> None:
        replies, interactive = session.live, bool(self._watcher)
        try:
            await asyncio.gather(*(reply.write(self.pool, interactive) for reply in replies))
        finally:
            session.live = []
        session.unsaved += [reply for reply in replies if reply.unsaved]
        for problem in {reply.unsaved for reply in replies if reply.unsaved}:
            self._tell(Problem(problem, grave=True))
        last, line = replies[-1].node, "\n".join(replies[-1].generation.pending)
        if line:
            draft = session.draft
            session.draft = draft.replace(line="\n".join(filter(None, [line, draft.line])))
            self._tell(LineReturned(session, line))
        if last.failed_at_once:
            if session is self.current:
                self.warmup.give_up(session.settings.source)
            if sent:
                self._tell(Returned(session, sent))
        elif len(replies) == 1 and last.reply and last.reply.waiting:
            try:
                if not session.halted.is_set():
                    self.tool_loop.go_on(session)
            except ThinkchatError as error:
                self._tell(Problem(str(error), grave=True))
        # After a stop, a failure or a comparison, the user decides what becomes of the queue.
        elif len(replies) == 1 and replies[0].so_far.reply.finish in ("stop", "length"):
            self._go_on_with_queue(session)
        self._branch_changed(session)

    def _go_on_with_queue(self, session: Session) -> None:
        try:
            if self._watcher and session.draft.queue:
                self._send_queued(session)
                session.keep_draft()
        except ThinkchatError as error:
            self._tell(Problem(str(error), grave=True))

    # What only a window needs

    def wake(self) -> None:
        """From now on, get ready for each message, and follow what other processes store."""
        if not self._watcher:
            self._watcher = asyncio.create_task(self._watch())
            self.start_tools()
        self.prepare()

    def find_tools(self) -> None:
        """Offer those of the user's own servers, and of the project's once they are trusted."""
        self._tell(*map(Problem, self.toolbox.find_servers()))
        if untrusted := self.toolbox.untrusted:
            servers = counted(len(untrusted), "MCP server")
            self._tell(Problem(f"{PROJECT_FILE} names {servers}. Type /tools to look and decide."))

    def typed(self, draft: Draft) -> None:
        """The editors of the current conversation hold this."""
        self.current.engaged |= self.current.set_draft(draft)
        self.prepare()

    async def count_privately(self, text: str) -> int | None:
        """A file is not sent to a server, even to be counted, before the user sends it."""
        source = self.current.settings.source
        if self.capabilities and not source.remote:
            with contextlib.suppress(ThinkchatError):
                return await self.pool.backend(source).count_tokens(text)
        return None

    def prepare(self) -> None:
        if not (self._watcher and self.current.engaged) or self.current.working:
            return
        self.warmup.prepare(self.current, self.config.warm_up and not self.toolbox.starting)
        for notice in self.capabilities.notices if self.capabilities else ():
            if notice not in self._told:
                self._told.add(notice)
                self._tell(Problem(notice))

    async def _watch(self) -> None:
        seen = read = None
        while True:
            with contextlib.suppress(ThinkchatError):  # Whatever the user does next will say it.
                for session in list(self._sessions.values()):
                    session.save_unsaved()
                state = self.store.database.revision(), self.current.busy
                if seen and seen != state and not self.current.working:
                    self.current.catch_up()
                    self._start_afresh_if_erased(self.current)
                    self._tell(BranchChanged(self.current), ListChanged())
                    self.prepare()
                if seen != state:
                    await self._forget(lambda session: session.is_deleted)
                seen = state
                for session in list(self._behind_others):
                    session.catch_up()
                    self._go_on_with_queue(session)
                # Once the user types, the branch is read, so that Enter need not wait for that.
                if (current := self.current) is not read and current.draft.typed.text:
                    read = current
                    await asyncio.to_thread(current.history, current.leaf)
            await asyncio.sleep(_LOOK_EVERY_S)

    def _start_afresh_if_erased(self, session: Session) -> None:
        """A conversation that can no longer be brought back leaves the screen. Its draft stays."""
        if session.saved and not session.unsaved and not self.store.exists(session.id):
            session.saved = False
            session.conversation = Conversation(session.id, settings=session.settings)
            self._pruned = [pruned for pruned in self._pruned if pruned.conversation != session.id]
            delete_snapshots(session.id)
            self._tell(Problem("This conversation was deleted in another window."))

    async def _forget(self, is_gone: Callable[[Session], bool]) -> None:
        """Keep the engines from saving conversations that the store does not have."""
        for session in list(filter(is_gone, self._sessions.values())):
            await self.pool.forget(session.id)

    def unsaved_texts(self) -> list[str]:
        """What is lost when this process ends: the replies and drafts that the store refused."""
        return [text for session in self._sessions.values() for text in session.unsaved_texts()]

    async def close(self) -> None:
        if self._watcher:
            self._watcher.cancel()
        self._watcher, self.listener = None, lambda change: None
        self.warmup.rest()
        if self._starting_tools:
            self._starting_tools.cancel()
        for session in self._sessions.values():
            session.halted.set()
            for reply in session.live:
                reply.abandon()
        for session in self._sessions.values():
            await session.settle()
            session.save_unsaved()
            with contextlib.suppress(ThinkchatError):
                session.keep_draft()
        lasting = self.store.lasting
        with contextlib.suppress(ThinkchatError):
            if self._provisional and self._provisional[0].node.failed_at_once:
                self.current.retract(*self._provisional)
                if lasting:
                    delete_snapshots(self.current.id)
            await self._forget(
                lambda session: session.is_deleted or not (session.saved and lasting)
            )
        await asyncio.gather(self.pool.close(), self.toolbox.close())
        erase(self.store, closing=True)
