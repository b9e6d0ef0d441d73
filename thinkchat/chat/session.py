"""One conversation that is open in a workspace: its branches, its draft and its live replies."""

import asyncio
import contextlib
import random
import sys
import threading
import time
from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import takewhile
from typing import TYPE_CHECKING, Any

from thinkchat.chat.window import for_prompt, nearest_cut, windowed
from thinkchat.core.messages import Message, Reasoning, ToolCall, ToolResult
from thinkchat.core.node import MessageState, Node
from thinkchat.core.prefill import Preset
from thinkchat.core.reply import Reply, SentPrompt
from thinkchat.core.request import Request, Tools
from thinkchat.core.settings import Sampling, Settings, Source, overlay
from thinkchat.store.conversations import Conversation, Draft, Store
from thinkchat.store.deleting import PROMPT_CHANGED, Pruned, prune, restore
from thinkchat.support.errors import ThinkchatError
from thinkchat.support.records import Record
from thinkchat.support.text import one_line

# What only a reply needs is imported late, to keep the launch quick.
if TYPE_CHECKING:
    from thinkchat.backends.pool import Pool
    from thinkchat.chat.live import LiveReply
    from thinkchat.chat.resuming import Start
    from thinkchat.generate.misses import PreviousPrompt

_RECENT = 40  # Messages.


class Busy(ThinkchatError):
    def __init__(self) -> None:
        super().__init__("Another window or command is writing a reply here. Wait for it.")


class WaitingCall(Record, frozen=True):
    """The next call of the reply `node` that has been neither run nor refused."""

    node: Node
    reply: Reply

    @property
    def call(self) -> ToolCall:
        return self.node.calls[-self.reply.waiting]


class Session:
    """An open conversation. A new one reaches the store with its first message.

    `send`, `answer` and `resume` commit new replies, which the workspace then has written.
    """

    def __init__(
        self,
        store: Store,
        conversation: Conversation,
        saved: bool,
        own: Source,
        tools: Callable[[], Tools | None],
    ) -> None:
        self.store, self.conversation, self.saved = store, conversation, saved
        self.own_source = own  # For an imported conversation, whose file must not choose a server.
        self.live: list[LiveReply] = []
        self.writing: asyncio.Task[None] | None = None  # Has the replies written, or a call run.
        self.schema: dict[str, Any] | None = None  # That every answer must match.
        self.fleeting = False  # As in `Request`.
        self.calling: ToolCall | None = None  # It is running, until it ends or is `halted`.
        self.halted = asyncio.Event()
        self.preset: Preset | None = None  # Of the turn, for its later steps.
        self.rounds = 0  # Of calls, since the user last started a reply.
        self.tools = tools
        self.unsaved: list[LiveReply] = []  # Finished, but the disk was full.
        self.engaged = not saved  # Until then it is only being read, which needs no model.
        self._kept_draft, self._keeping_draft = Draft(), threading.Lock()

    @property
    def id(self) -> str:
        return self.conversation.id

    @property
    def settings(self) -> Settings:
        settings = self.conversation.settings
        return settings.replace(source=self.own_source) if self.conversation.imported else settings

    @cached_property
    def draft(self) -> Draft:
        """This window's own, which starts as whatever closed windows have left."""
        try:
            self._kept_draft = self.store.adopt_draft(self.id, new=not self.saved)
        except ThinkchatError:  # On a full disk it stays in the store, for a later window.
            self._kept_draft = Draft(budget=self.store.draft(self.id).budget)
        return self._kept_draft

    @property
    def budget(self) -> int | None:
        """For each reply that has none of its own."""
        # A command must not adopt the draft that a window has left.
        return (self.draft if "draft" in vars(self) else self.store.draft(self.id)).budget

    def set_draft(self, typed: Draft) -> bool:
        """Take what the editors hold, and say whether it is new. The queue stays as it is."""
        before = self.draft
        self.draft = typed.replace(queue=before.queue)
        return self.draft != before

    def keep_draft(self) -> None:
        """Store the draft. Any thread may: an older draft never lands after a newer one."""
        with self._keeping_draft:
            if (draft := vars(self).get("draft", self._kept_draft)) != self._kept_draft:
                self.store.keep_draft(self.id, draft)
                self._kept_draft = draft

    def unsaved_texts(self) -> list[str]:
        """All that was written here and that the store has refused."""
        texts = [
            text for reply in self.unsaved for text in (reply.node.reasoning, reply.node.content)
        ]
        if (draft := vars(self).get("draft", self._kept_draft)) != self._kept_draft:
            texts += [message.typed.text for message in draft.queue]
            texts += [draft.typed.text, draft.prefill.reasoning, draft.prefill.answer, draft.line]
        return list(filter(None, texts))

    @property
    def is_deleted(self) -> bool:
        return self.saved and not self.store.conversation(self.id)

    @property
    def working(self) -> bool:
        return bool(self.live or self.calling)

    @property
    def busy(self) -> bool:
        """A reply is being written or a call is running, here or in another process."""
        return self.working or self.store.written_elsewhere(self.conversation.leaf)

    @property
    def thinking(self) -> "LiveReply | None":
        """The reply whose thought is being written, unless two are compared."""
        if len(self.live) == 1 and not (self.live[0].so_far.closed or self.live[0].so_far.done):
            return self.live[0]
        return None

    def require_idle(self) -> None:
        if self.live:
            raise ThinkchatError("A reply is being written. Wait for it, or stop it first.")
        if self.calling:
            raise ThinkchatError("A tool is running. Wait for it, or stop it first.")

    async def settle(self) -> None:
        """Wait until no reply is being written here."""
        while self.writing and not self.writing.done():
            await asyncio.shield(self.writing)

    def change(self, **values: object) -> None:
        if self.saved:
            self.store.change(self.id, **values)
        self.conversation = self.conversation.replace(**values)

    def catch_up(self) -> None:
        """Take over what another process has changed. Only a new turn moves the current branch."""
        if self.saved and not self.working and (stored := self.store.conversation(self.id)):
            has_new_turn = stored.updated != self.conversation.updated
            self.conversation = stored if has_new_turn else stored.replace(leaf=self.leaf)

    def save_unsaved(self) -> str | None:
        """Try again to store the finished replies. Returns why one is still not stored."""
        for reply in self.unsaved:
            reply.save()
        self.unsaved = [reply for reply in self.unsaved if reply.unsaved]
        return self.unsaved[0].unsaved if self.unsaved else None

    @property
    def leaf(self) -> int | None:
        return self.conversation.leaf

    def _in_memory(self, message: int) -> "LiveReply | None":
        return next((reply for reply in (*self.live, *self.unsaved) if reply.id == message), None)

    def shown(self, nodes: Sequence[Node]) -> list[MessageState]:
        shown = []
        for node in nodes:
            siblings, reply = self.siblings(node), self._in_memory(node.id)
            branch = bisect_left(siblings, node.id) + 1, len(siblings)
            if reply:
                shown.append(replace(reply.shown, branch=branch))
            else:
                live = self.store.written_elsewhere(node.id)
                caller = self._reply_up_to(node.parent) if node.results else None
                live |= bool(self.calling) and node.id == self.leaf
                shown.append(MessageState(node, branch, live, None, caller.calls if caller else ()))
        return shown

    def _results_after(self, node: Node) -> list[Node]:
        """The tools' messages that follow this one on the current branch."""
        later = self.following(node.id, sys.maxsize) if node.calls or node.results else []
        if later and later[0].parent != node.id:  # It is on another branch.
            return []
        return list(takewhile(lambda following: following.role == "tool", later))

    def end_of_step(self, node: Node) -> Node:
        """Where the model goes on after a call or a result: past the results of that step."""
        return [node, *self._results_after(node)][-1]

    def waiting_call(self) -> WaitingCall | None:
        node = None if self.working else self._reply_up_to(self.leaf)
        if node and node.reply and 0 < node.reply.waiting <= len(node.calls):
            return WaitingCall(node, node.reply)
        return None

    def decide(self, waiting: WaitingCall, result: str, live: bool = False) -> Node:
        """Commit a result, which ends the call's wait. If it is `live`, another will replace it."""
        with self._turn():
            if self.waiting_call() != waiting:
                raise ThinkchatError("This call is no longer waiting.")
            reply = waiting.reply.replace(waiting=waiting.reply.waiting - 1)
            self.store.update(waiting.node.replace(reply=reply))
            node = Node("tool", (ToolResult(waiting.call.id, result),), parent=self.leaf)
            node = self.store.add(self.id, node, live)
            self.change(leaf=node.id, updated=time.time())
        return node

    def prompt_of(self, message: int) -> SentPrompt | None:
        reply = self._in_memory(message)
        return reply.so_far.prompt if reply else self.store.prompts.get(message)

    def siblings(self, node: Node) -> list[int]:
        return self.store.children(self.id, node.parent)

    def page(self, size: int, around: int | None = None) -> list[Node]:
        """The end of the current branch, or the part of it that holds `around`."""
        tail = self.store.path(self.leaf, size)
        if around is None or any(node.id == around for node in tail):
            return tail
        return self.store.path(around, size // 2) + self.following(around, size // 2)

    def last_thought(self) -> Reasoning:
        """The latest on this branch of which the model wrote any."""
        thoughts = (shown.node.thought for shown in self.shown(self.page(_RECENT))[::-1])
        return next((thought for thought in thoughts if thought.text_by("model")), Reasoning())

    def following(self, message: int, size: int) -> list[Node]:
        """What comes after a message on the current branch."""
        branch = [] if message == self.leaf else self.store.path_ids(self.leaf)
        ids = [later for later in branch if later > message][:size]
        return self.store.path(ids[-1], len(ids)) if ids else []

    def switch_to(self, message: int) -> None:
        """Make a branch that holds this message the current one."""
        if message not in self.store.path_ids(self.leaf):
            self.require_idle()
            self.preset = None
            self.change(leaf=self.store.newest_leaf(self.id, message))

    def delete(self, node: Node, whole_branch: bool) -> Pruned:
        """Delete a message. Without `whole_branch`, what follows it stays."""
        with self._turn(alone=True):
            if not self.store.path(node.id, 1):
                raise ThinkchatError("That message is already deleted.")
            pruned, leaf = prune(self.store, self.id, node, whole_branch), self.leaf
            if leaf in pruned.ids:
                others = self.siblings(pruned.top)
                leaf = self.store.newest_leaf(self.id, others[-1]) if others else pruned.top.parent
            self.change(leaf=leaf, updated=time.time(), title=pruned.titles[1])
        return pruned

    def undo(self, pruned: Pruned) -> None:
        with self._turn(alone=True):
            restore(self.store, pruned)
            self.switch_to(pruned.top.id)
            self.change(updated=time.time())
        self.catch_up()

    def retract(self, reply: "LiveReply", before: Conversation | None) -> None:
        """Take back a turn that was refused. `before` is the stored conversation without it."""
        with self.store.database.writing():
            self.catch_up()
            untouched = self.leaf == reply.id  # Or another command has gone on since.
            prune(self.store, self.id, reply.question, whole_branch=True)
            if untouched and before:
                self.change(leaf=before.leaf, updated=before.updated, settings=before.settings)
                self.change(imported=before.imported)
            elif untouched:
                self.store.hide(self.id)
                self.saved = False

    def question_of(self, node: Node) -> Node:
        """What a reply answers, or a new one would: a user's message, or a step of a tool loop."""
        if node.role != "assistant":
            return self.end_of_step(node)
        question = self.store.message(node.parent) if node.parent else None
        if not question or (question.role == "assistant" and not question.calls):
            raise ThinkchatError("This reply follows no message of yours.")
        return question

    def next_parent(self) -> int | None:
        """Where a new message goes. A turn that failed at once is left aside, as a branch."""
        tail = self.store.path(self.leaf, 2)
        if len(tail) == 2 and tail[0].role == "user" and tail[1].failed_at_once:
            others = map(self.store.message, reversed(self.siblings(tail[1])))
            return next((node.id for node in others if not node.failed_at_once), tail[0].parent)
        return self.leaf

    def send(
        self, message: Message, presets: Sequence[Preset], editing: Node | None = None
    ) -> list["LiveReply"]:
        """Commit a message, and a reply for each preset."""
        with self._turn():
            parent = editing.parent if editing else self.next_parent()
            if not self.conversation.title:
                self.change(title=one_line(message.typed) or one_line(message.content))
            if not self.saved:
                self.store.create(self.conversation)
            question = self.store.add(self.id, Node.of(message, parent=parent))
            replies = self.answer(question, presets)
        self.saved = True
        return replies

    def answer(self, question: Node, presets: Sequence[Preset]) -> list["LiveReply"]:
        """New replies to a stored message, as branches. Several get one sampling and one seed."""
        with self._turn():
            request = self.request_for(question)
            if len(presets) > 1:
                alike = overlay(Sampling(seed=random.randrange(2**31)), request.settings.sampling)
                request = request.replace(settings=request.settings.replace(sampling=alike))
                presets = [preset.replace(sampling=Sampling()) for preset in presets]
            planned = [(request.replace(prefill=one.prefill), Reply.under(one)) for one in presets]
            self.preset = presets[0] if len(presets) == 1 else None
            return self._commit(question, planned)

    def resume(self, start: "Start") -> "LiveReply":
        """Go on from a reply, or from an edit of it, as a new branch."""
        with self._turn():
            question = self.question_of(start.origin)
            request = self.request_for(question).replace(
                prefill=start.prefill, resumes=start.message, picked=start.picked
            )
            return self._commit(question, [(request, start.facts)])[0]

    def rewrite(self, start: "Start") -> None:
        """Keep an edited reply as a new branch, without generating. Its results come along."""
        old, node = start.origin, start.as_finished
        with self._turn():
            if (node.reasoning, node.content) != (old.reasoning, old.content):
                results = self._results_after(old) if node.calls else []
                leaf = self.store.add(self.id, node).id
                for result in results:
                    leaf = self.store.add(self.id, result.replace(parent=leaf)).id
                self.change(leaf=leaf)

    @contextlib.contextmanager
    def _turn(self, alone: bool = False) -> Iterator[None]:
        """A transaction in which no other process writes on this branch; with `alone`, on any."""
        self.require_idle()
        if problem := self.save_unsaved():
            raise ThinkchatError(problem)
        before = self.conversation
        try:
            with self.store.database.writing():
                self.catch_up()
                if self.busy or (alone and self.store.any_written_elsewhere(self.id)):
                    raise Busy
                yield
        except ThinkchatError:
            self.conversation = before
            raise

    def history(self, leaf: int | None) -> list[Node]:
        return self.store.history(leaf, self.settings.history == "exact" or bool(self.tools()))

    def request_for(self, question: Node) -> Request:
        if not (history := self.history(question.id)):
            raise ThinkchatError("This message was deleted in another window.")
        messages = for_prompt(history)
        if not messages or messages[-1].role == "assistant":
            raise ThinkchatError("The call of this result is gone, so there is nothing to answer.")
        request = Request(messages, self.settings, conversation=self.id)
        return request.replace(tools=self.tools(), schema=self.schema, fleeting=self.fleeting)

    def _commit(self, question: Node, planned: list[tuple[Request, Reply]]) -> list["LiveReply"]:
        from thinkchat.chat.live import LiveReply, TurnContext

        before = self._reply_up_to(question.id if question.calls else question.parent)
        largest = max((request for request, _ in planned), key=_prefill_size)
        earlier = self._earlier(question, before.id if before else None)
        precedent = TurnContext(question, before.reply if before else None, earlier, largest)
        replies = [
            LiveReply(
                self.store, _with_sampling(request, facts.preset), facts, precedent, self.budget
            )
            for request, facts in planned
        ]
        self.rounds = 0
        values = {"leaf": replies[-1].id, "updated": time.time()}
        # Writing to a conversation that another window has deleted brings it back.
        self.store.change(self.id, deleted=None, **values)
        self.conversation = self.conversation.replace(**values)
        return replies

    def _reply_up_to(self, message: int | None) -> Node | None:
        """This message, or the one before it that is no tool's."""
        while (found := self.store.path(message, 1)) and found[0].role == "tool":
            message = found[0].parent
        return found[0] if found else None

    def _earlier(self, question: Node, last: int | None) -> "PreviousPrompt | None":
        """What the cache last saw: this question redone, the one it edits, or the last turn."""
        from thinkchat.generate.misses import PreviousPrompt

        store = self.store
        asked = [question.id, *reversed(self.siblings(question))]
        replies = [reply for key in asked for reply in reversed(store.children(self.id, key))]
        for candidate in [*replies, last]:
            if candidate and (prompt := store.prompts.get(candidate)):
                node = store.message(candidate)
                if node.reply and PROMPT_CHANGED in node.reply.notices:
                    return None  # It is no longer what the cache saw.
                if node.reply and not node.failed_at_once:
                    return PreviousPrompt(node.reply, prompt, candidate != last, node.unanswered)
        return None

    async def probe(self, pool: "Pool", node: Node, report: Callable[[Node], None]) -> None:
        """Probe a finished thought afresh. Each probe is stored and reported as it comes."""
        from thinkchat.generate.probes import probe_finished

        reply = (node.reply or Reply("stop", closed=True)).replace(probes=())
        request = self.request_for(self.question_of(node))
        source = request.settings.source
        request = await windowed(pool.backend(source), request, nearest_cut(request, reply.dropped))
        message, cue = node.message, reply.preset.cue
        async with (
            pool.permit(source, lambda: None) as permit,
            contextlib.aclosing(probe_finished(permit.backend, request, message, cue)) as results,
        ):
            async for result in results:
                probes = (*reply.probes, *filter(None, [result.probe]))
                usage = reply.usage.with_probed(result.tokens, result.exact)
                reply = reply.replace(probes=probes, usage=usage)
                with self.store.database.writing():
                    node = self.store.message(node.id)  # A deletion may have changed its record.
                    record = (node.reply or reply).replace(probes=probes, usage=usage)
                    self.store.update(node := node.replace(reply=record))
                report(node)

    def upcoming(self, draft: Message) -> tuple[Request, Reply | None]:
        """The request that sending `draft` would make, less its prefill; and the reply before."""
        parent = self.next_parent()
        messages = for_prompt([*self.history(parent), Node.of(draft)])
        last = self._reply_up_to(parent)
        owner = None if self.is_deleted else self.id  # An engine saves what has an owner.
        request = Request(messages, self.settings, conversation=owner, tools=self.tools())
        return request, last.reply if last else None


def _prefill_size(request: Request) -> int:
    prefill = request.prefill
    return len(prefill.reasoning) + len(prefill.answer) + prefill.closed


def _with_sampling(request: Request, preset: Preset) -> Request:
    sampling = overlay(request.settings.sampling, preset.sampling)
    return request.replace(settings=request.settings.replace(sampling=sampling))
