"""A reply that is being written, and is kept in the store as it grows."""

import asyncio

from thinkchat.backends.events import Notice
from thinkchat.backends.pool import Pool
from thinkchat.backends.protocol import Backend
from thinkchat.chat.window import fit_window, windowed
from thinkchat.core.node import MessageState, Node
from thinkchat.core.reply import Reply
from thinkchat.core.request import Request
from thinkchat.generate.events import Ended, Event
from thinkchat.generate.generation import Generation
from thinkchat.generate.misses import PreviousPrompt
from thinkchat.store.conversations import Store
from thinkchat.support.errors import ThinkchatError
from thinkchat.support.records import Record

SAVE_EVERY_S = 0.5


class TurnContext(Record, frozen=True):
    """What the replies to one question share.

    `last` is the reply before the question, whose window they keep. `largest` is the request
    with the longest prefill: all take its window, so that they see the same history.
    """

    question: Node
    last: Reply | None
    earlier: PreviousPrompt | None
    largest: Request


class LiveReply:
    """A generation with its row in the store, which making one adds.

    `budget` is the conversation's, and applies where the reply's preset sets none.
    """

    def __init__(
        self,
        store: Store,
        request: Request,
        facts: Reply,
        precedent: TurnContext,
        budget: int | None,
    ) -> None:
        self.request, self.question = request, precedent.question
        self.revision = 0  # Goes up with every event.
        self.unsaved: str | None = None  # Why the reply could not be stored.
        self._store, self._precedent = store, precedent
        preset = facts.preset
        if preset.budget is None:
            preset = preset.replace(budget=budget)
        self.generation = Generation(request, facts, preset, earlier=precedent.earlier)
        self.generation.listeners.append(self._count)
        self.so_far = self.generation.so_far
        self._writing: asyncio.Task[None] | None = None
        self._begun = self._abandoned = False
        assert request.conversation
        row = self.so_far.node.replace(parent=self.question.id)
        self._row = store.add(request.conversation, row, live=True)

    @property
    def id(self) -> int:
        return self._row.id

    @property
    def node(self) -> Node:
        row, node = self._row, self.so_far.node
        if self.request.tools and self.so_far.done and node.reply and node.reply.finish == "stop":
            node = node.replace(reply=node.reply.replace(waiting=len(node.calls)))
        return node.replace(id=row.id, parent=row.parent, created=row.created)

    @property
    def shown(self) -> MessageState:
        so_far = self.so_far
        return MessageState(
            self.node, live=not so_far.done, logprobs=so_far.logprobs, paused=so_far.paused
        )

    def stop(self) -> None:
        """What was written is kept."""
        self.generation.stop()
        if not self._begun:
            self.abandon()

    def abandon(self) -> None:
        """Stop without waiting for the backend."""
        self._abandoned = True
        if self._writing:
            self._writing.cancel()

    def answer_now(self) -> None:
        self.generation.answer_now()

    def let_go_on(self) -> None:
        self.generation.let_go_on()

    async def write(self, pool: Pool, interactive: bool) -> None:
        """`interactive`: keys are to be answered meanwhile."""
        self.generation.interactive = interactive
        self._writing = writing = asyncio.create_task(self.generation.write(pool, self._fit))
        if self._abandoned:
            writing.cancel()
        saved = self._row
        while (await asyncio.wait([writing], timeout=SAVE_EVERY_S))[1]:
            node = self.node
            if node.parts != saved.parts:
                await asyncio.to_thread(self._save, saved := node, False)
        if not writing.cancelled():
            writing.result()
        elif not self.so_far.done:  # It was cancelled before its first step.
            self.generation.report(Ended("cancelled"))
        self.generation.listeners.clear()  # A cycle would keep the history until a collection.
        await asyncio.to_thread(self.save)

    async def _fit(self, backend: Backend, context: int | None) -> Request:
        """The request, without the oldest messages that the context has no room for."""
        precedent = self._precedent
        before, dropped = await fit_window(backend, context, precedent.largest, precedent.last)
        self.so_far.note(dropped=dropped)
        # A command has no earlier screen that said so.
        if dropped > before or (dropped and not self.generation.interactive):
            self.generation.report(
                Notice(
                    f"The conversation outgrew the context: its oldest {dropped} messages are no "
                    "longer given to the model. They stay in the store."
                )
            )
        request = await windowed(backend, self.request, dropped)
        if self.request.tools and not request.tools:
            self.generation.report(Notice("This model's template takes no tools, so it got none."))
        self._begun = True
        return request

    def _count(self, event: Event) -> None:
        self.revision += 1

    def save(self) -> None:
        """Store the finished reply. If that fails, `unsaved` says why."""
        self._save(self.node, True)

    def _save(self, node: Node, done: bool) -> None:
        """The reply goes on streaming when the disk is full, so that it can at least be read."""
        try:
            with self._store.database.writing():
                self._store.update(node, live=not done)
                if done and self.so_far.prompt:
                    self._store.prompts.keep(node.id, self.so_far.prompt)
            self.unsaved = None
        except ThinkchatError as error:
            self.unsaved = f"The reply was not saved. {error}"
