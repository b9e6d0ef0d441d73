"""A reply that is being written, and is kept in the store as it grows."""

import asyncio
import contextlib
import time
from collections.abc import Callable
from dataclasses import dataclass

from thinkchat.backends.events import Notice, Waiting
from thinkchat.backends.pool import Permit, Pool
from thinkchat.chat.window import fit_window
from thinkchat.core.node import MessageState, Node
from thinkchat.core.reply import Reply
from thinkchat.core.request import Request
from thinkchat.generate.events import Ended, Event, Opened
from thinkchat.generate.loops import EndLoops
from thinkchat.generate.misses import PreviousPrompt, explain_miss
from thinkchat.generate.policies import Controls, policies_for
from thinkchat.generate.reply_builder import ReplyBuilder
from thinkchat.generate.run import run
from thinkchat.store.conversations import Store
from thinkchat.support.errors import ThinkchatError

SAVE_EVERY_S = 0.5
# A real pause: with sleep(0), the threads that read keys and draw would never get the GIL.
_LONGEST_BURST_S, _PAUSE_S = 0.003, 0.001


@dataclass(frozen=True)
class TurnContext:
    """What the replies to one question share.

    `last` is the reply before the question, whose window they keep. `largest` is the request
    with the longest prefill: all take its window, so that they see the same history.
    """

    question: Node
    last: Reply | None
    earlier: PreviousPrompt | None
    largest: Request


class LiveReply:
    """Making one adds its row to the store. `listener` hears each event once it is folded.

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
        self.so_far = ReplyBuilder(request, facts)
        self.listener: Callable[[Event], None] | None = None
        self.revision = 0  # Goes up with every event.
        self.unsaved: str | None = None  # Why the reply could not be stored.
        self._store, self._precedent = store, precedent
        preset = facts.preset
        if preset.budget is None:
            preset = preset.replace(budget=budget)
        self._controls = Controls(preset.wrap_up)
        self._policies = [self._controls, *policies_for(preset, request)]
        self._writing: asyncio.Task[Ended] | None = None
        self._slot: Permit | None = None
        self._begun = self._abandoned = False
        assert request.conversation
        row = self.so_far.node.replace(parent=self.question.id)
        self._row = store.add(request.conversation, row, live=True)

    @property
    def id(self) -> int:
        return self._row.id

    @property
    def node(self) -> Node:
        row = self._row
        return self.so_far.node.replace(id=row.id, parent=row.parent, created=row.created)

    @property
    def shown(self) -> MessageState:
        return MessageState(self.node, live=not self.so_far.done, logprobs=self.so_far.logprobs)

    def stop(self) -> None:
        """What was written is kept."""
        self._controls.stop()
        if not self._begun:
            self.abandon()

    def abandon(self) -> None:
        """Stop without waiting for the backend."""
        self._abandoned = True
        if self._writing:
            self._writing.cancel()

    def answer_now(self) -> None:
        """End the reasoning with the wrap-up line, and let the model answer."""
        if self.so_far.capabilities and self.so_far.capabilities.no_prefill:
            raise ThinkchatError(self.so_far.capabilities.no_prefill)
        self._controls.answer_now()

    def let_go_on(self) -> None:
        """Let it repeat itself for as long as it likes."""
        for policy in self._policies:
            if isinstance(policy, EndLoops):
                policy.tolerated = True

    async def write(self, pool: Pool, interactive: bool) -> None:
        """`interactive`: keys are to be answered meanwhile."""
        self._writing = writing = asyncio.create_task(self._generate(pool, interactive))
        if self._abandoned:
            writing.cancel()
        saved = self._row
        while (await asyncio.wait([writing], timeout=SAVE_EVERY_S))[1]:
            node = self.node
            if node.parts != saved.parts:
                await asyncio.to_thread(self._save, saved := node, False)
        ending = Ended("cancelled") if writing.cancelled() else writing.result()
        self._add(ending)
        await asyncio.to_thread(self.save)

    async def _generate(self, pool: Pool, interactive: bool) -> Ended:
        try:
            source = self.request.settings.source
            async with pool.slot(source, lambda: self._add(Waiting())) as self._slot:
                return await self._follow_run(self._slot, interactive)
        except ThinkchatError as error:
            return Ended("error", error)

    async def _follow_run(self, slot: Permit, interactive: bool) -> Ended:
        self._add(Opened(slot.capabilities))
        dropped = await self._fit(slot, interactive)
        request = self.request.replace(messages=self.request.messages[dropped:])
        self._begun, paused, ending = True, time.perf_counter(), Ended("cancelled")
        async with contextlib.aclosing(run(slot.backend, request, self._policies)) as events:
            async for event in events:
                if isinstance(event, Ended):
                    ending = event
                else:
                    self._add(event)
                # Events that have piled up come without a pause, in which no key would be seen.
                if interactive and time.perf_counter() - paused > _LONGEST_BURST_S:
                    await asyncio.sleep(_PAUSE_S)
                    paused = time.perf_counter()
        so_far, earlier = self.so_far, self._precedent.earlier
        if earlier and so_far.prompt and not ending.error:
            with contextlib.suppress(ThinkchatError):  # The reply is whole without this.
                dialect = slot.capabilities.dialect
                so_far.note(
                    miss=await explain_miss(
                        slot.backend, dialect, earlier, so_far.reply, so_far.prompt
                    )
                )
        return ending

    async def _fit(self, slot: Permit, interactive: bool) -> int:
        """How many of the oldest messages to leave out."""
        precedent, context = self._precedent, slot.capabilities.context
        before, dropped = await fit_window(slot.backend, context, precedent.largest, precedent.last)
        self.so_far.note(dropped=dropped)
        if dropped > before or (dropped and not interactive):  # A command has no earlier screen.
            self._add(
                Notice(
                    f"The conversation outgrew the context: its oldest {dropped} messages are no "
                    "longer given to the model. They stay in the store."
                )
            )
        return dropped

    def _add(self, event: Event) -> None:
        self.so_far.shared = bool(self._slot and self._slot.shared)
        self.so_far.add(event)
        self.revision += 1
        if self.listener:
            self.listener(event)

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
