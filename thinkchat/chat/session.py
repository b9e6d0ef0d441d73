"""One open conversation and its backend: all that a chat can do, with no interface."""

import asyncio
import contextlib
import random
import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from thinkchat.backends.events import Progress
from thinkchat.backends.factory import make_backend
from thinkchat.backends.protocol import Backend
from thinkchat.chat.preset import Preset
from thinkchat.chat.turns import Turn
from thinkchat.chat.window import messages_to_drop, without_oldest
from thinkchat.config import Config
from thinkchat.errors import ThinkchatError
from thinkchat.store.conversations import Conversation, Store
from thinkchat.text import one_line, well_formed
from thinkchat.turn import Message, Prefill, Request, Sampling, Settings, Source, overlay

# What only a turn or a deletion needs is imported late, to keep the launch quick.
if TYPE_CHECKING:
    from thinkchat.chat.misses import Earlier

THINK_MORE = "\n\nWait. Before I answer, I should go over that again:"


def came_to_nothing(message: Message) -> bool:
    """True for a reply that failed before the model wrote anything."""
    reply = message.reply
    if not reply or reply.finish != "error":
        return False
    return (message.reasoning, message.content) == (reply.prefill.reasoning, reply.prefill.answer)


def continuation(message: Message) -> Prefill:
    """The prefill that goes on from the last character of a reply."""
    closed = message.reply.closed if message.reply else True
    return Prefill(message.reasoning, closed, message.content)


def reopened(message: Message) -> Prefill:
    wrap_up = message.reply.wrap_up if message.reply else None
    thought = message.reasoning[: wrap_up[0] if wrap_up else None].rstrip()
    return Prefill(thought + THINK_MORE if thought else "Let me think this through:")


def _delete_snapshots(conversation: str) -> None:
    from thinkchat.backends.embedded.snapshots import delete_snapshots

    delete_snapshots(conversation)


class Session:
    """A new conversation reaches the store with its first message."""

    def __init__(self, store: Store, config: Config, defaults: Settings) -> None:
        self.store = store
        self.config = config
        self.defaults = defaults
        self.conversation = Conversation(settings=defaults)
        self.saved = False
        self._backend: tuple[Source, Backend] | None = None
        self._retired: list[asyncio.Task[None]] = []
        self._deleted: list[str] = []

    @property
    def settings(self) -> Settings:
        settings = self.conversation.settings
        # A file from elsewhere must not decide which server is contacted.
        return (
            replace(settings, source=self.defaults.source)
            if self.conversation.imported
            else settings
        )

    @property
    def backend(self) -> Backend:
        source = self.settings.source
        if self._backend and self._backend[0] != source:
            self._retired.append(asyncio.create_task(self._backend[1].close()))
            self._backend = None
        self._backend = self._backend or (source, make_backend(source, self.config))
        return self._backend[1]

    async def models_of(self, server: Source) -> list[str]:
        backend = make_backend(server, self.config)
        try:
            return await backend.models()
        finally:
            await backend.close()

    async def close(self) -> None:
        await asyncio.gather(*self._retired, *([self._backend[1].close()] if self._backend else []))
        with contextlib.suppress(ThinkchatError):
            self.store.purge(self._deleted)
        for conversation in self._deleted:
            _delete_snapshots(conversation)

    def new(self) -> None:
        today = Settings().day
        self.conversation, self.saved = (
            Conversation(settings=replace(self.defaults, day=today)),
            False,
        )

    def open(self, conversation: Conversation, showing: int | None = None) -> None:
        """`showing`: a message whose branch is to be the current one."""
        self.conversation, self.saved = conversation, True
        if showing and showing not in {each.id for each in self._history(conversation.leaf)}:
            self.switch_to(showing)

    def change(self, **values: object) -> None:
        if self.saved:
            self.store.change(self.conversation.id, **values)
        self.conversation = replace(self.conversation, **values)  # type: ignore[arg-type]

    def configure(self, settings: Settings) -> None:
        make_backend(settings.source, self.config)  # A URL with a password is refused, not stored.
        self.change(settings=settings, imported=False)

    async def delete(self, conversation: str) -> None:
        """It can be brought back until the session closes."""
        self.store.change(conversation, deleted=time.time())
        self._deleted.append(conversation)
        _delete_snapshots(conversation)
        if self._backend:
            await self._backend[1].forget(conversation)

    def undelete(self) -> Conversation:
        if not self._deleted:
            raise ThinkchatError("There is no deleted conversation to bring back.")
        self.store.change(self._deleted[-1], deleted=None)
        return self.store.find(self._deleted.pop())

    def siblings(self, message: Message) -> list[int]:
        return self.store.children(self.conversation.id, message.parent)

    def page(self, size: int, around: int | None = None) -> list[Message]:
        """The end of the current branch, or the part of it that holds `around`."""
        tail = self.store.path(self.conversation.leaf, size)
        if around is None or any(each.id == around for each in tail):
            return tail
        return self.store.path(around, size // 2) + self.following(around, size // 2)

    def following(self, message: int, size: int) -> list[Message]:
        """What comes after a message on the current branch."""
        leaf = self.conversation.leaf
        later = [] if message == leaf else self.store.path(leaf, replies=False)
        ids = [each.id for each in later if each.id > message][:size]
        return self.store.path(ids[-1], len(ids)) if ids else []

    def switch_to(self, message: int) -> None:
        self.change(leaf=self.store.newest_leaf(self.conversation.id, message))

    def next_parent(self) -> int | None:
        """Where a new message goes. A turn that came to nothing is left aside, as a branch."""
        tail = self.store.path(self.conversation.leaf, 2)
        if len(tail) == 2 and came_to_nothing(tail[1]):
            others = map(self.store.message, reversed(self.siblings(tail[1])))
            return next((each.id for each in others if not came_to_nothing(each)), tail[0].parent)
        return self.conversation.leaf

    def send(
        self, text: str, presets: Sequence[Preset], editing: Message | None = None
    ) -> list[Turn]:
        """Commit a message and a reply for each preset. Nothing runs until the turns are run."""
        text, conversation = well_formed(text), self.conversation
        parent = editing.parent if editing else self.next_parent()
        try:
            with self.store.database.writing():
                if not self.saved:
                    self.conversation = replace(
                        conversation, title=conversation.title or one_line(text)
                    )
                    self.store.create(self.conversation)
                question = self.store.add(conversation.id, Message("user", text, parent=parent))
                turns = self.answer(question, presets)
        except ThinkchatError:
            self.conversation = conversation
            raise
        self.saved = True
        return turns

    def answer(
        self, question: Message, presets: Sequence[Preset], resumes: Message | None = None
    ) -> list[Turn]:
        """New replies to a stored message, as branches. Several get one sampling and one seed."""
        from thinkchat.chat.generation import Generation

        settings = self.settings
        if len(presets) == 1:
            sampling = overlay(settings.sampling, presets[0].sampling)
        else:
            sampling = overlay(Sampling(seed=random.randrange(2**31)), settings.sampling)
        request = Request(
            tuple(self._history(question.id)),
            replace(settings, sampling=sampling),
            resumes=resumes.reply.transcript if resumes and resumes.reply else None,
            conversation=self.conversation.id,
        )
        last = self.store.message(question.parent).reply if question.parent else None
        earlier, turns = self._earlier(question), []
        with self.store.database.writing():
            for preset in presets:
                generation = Generation(self.backend, request, preset, earlier, last)
                row = self.store.add(
                    self.conversation.id, replace(generation.message, parent=question.id)
                )
                turns.append(Turn(self.store, question, row, generation))
            values = {"leaf": turns[-1].message.id, "updated": time.time()}
            # Writing to a conversation that another window has deleted brings it back.
            self.store.change(self.conversation.id, deleted=None, **values)
        self.conversation = replace(self.conversation, **values)  # type: ignore[arg-type]
        return turns

    def resume(self, message: Message, prefill: Prefill, budget: int | None = None) -> Turn:
        """Go on from a reply, or from an edit of it, as a new branch."""
        if message.parent is None:
            raise ThinkchatError("This reply follows no message, so it cannot be continued.")
        question = self.store.message(message.parent)
        return self.answer(question, [Preset(prefill=prefill, budget=budget)], message)[0]

    def rewrite(self, message: Message, reasoning: str, answer: str) -> None:
        """Keep an edited reply as a new branch, without generating."""
        if (reasoning, answer) != (message.reasoning, message.content):
            edited = Message("assistant", answer, reasoning, parent=message.parent)
            self.change(leaf=self.store.add(self.conversation.id, edited).id)

    def _history(self, leaf: int | None) -> list[Message]:
        return self.store.path(leaf, replies=self.settings.history == "exact")

    def _earlier(self, question: Message) -> "Earlier | None":
        """What the cache last saw: this question redone, the one it edits, or the last turn."""
        from thinkchat.chat.misses import Earlier

        store, conversation = self.store, self.conversation.id
        asked = [question.id, *reversed(self.siblings(question))]
        replies = [each for one in asked for each in reversed(store.children(conversation, one))]
        for candidate in [*replies, question.parent]:
            if candidate and (prompt := store.prompt(candidate)):
                message = store.message(candidate)
                if message.reply and not came_to_nothing(message):
                    return Earlier(message.reply, prompt, candidate != question.parent)
        return None

    def upcoming(self, draft: str, context: int | None = None) -> Request:
        """The request that sending `draft` would make, less its prefill."""
        parent, settings = self.next_parent(), self.settings
        history = self._history(parent)
        last = self.store.message(parent).reply if parent else None
        messages = (*history, Message("user", well_formed(draft)))
        request = Request(messages, settings, conversation=self.conversation.id)
        return without_oldest(
            request, last.dropped if last and context in (None, last.context) else 0
        )

    async def warm(self, draft: str, report: Callable[[Progress], None]) -> None:
        """Read ahead what the next prompt is known to hold. Cancel to stop."""
        backend = self.backend
        capabilities = await asyncio.shield(backend.open())
        if self.config.warm_up and capabilities.warms:
            request = await asyncio.to_thread(self.upcoming, draft, capabilities.context)
            with contextlib.suppress(ThinkchatError):  # A real request will say what is wrong.
                if context := capabilities.context:
                    request = without_oldest(
                        request, await messages_to_drop(backend, context, request, 0)
                    )
                await backend.warm(request, report)
