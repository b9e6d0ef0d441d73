"""A generation whose reply is kept in the store while it streams."""

import asyncio
from dataclasses import replace
from typing import TYPE_CHECKING

from thinkchat.errors import ThinkchatError
from thinkchat.store.conversations import Store
from thinkchat.turn import Message

if TYPE_CHECKING:
    from thinkchat.chat.generation import Generation

SAVE_EVERY_S = 0.5


class Turn:
    """`stored` is the reply's row, written before the prompt is sent."""

    def __init__(self, store: Store, question: Message, stored: Message, generation: "Generation"):
        self.question = question
        self.generation = generation
        self.unsaved: str | None = None  # Why the reply could not be stored.
        self._store = store
        self._stored = stored

    @property
    def message(self) -> Message:
        row = self._stored
        return replace(self.generation.message, id=row.id, parent=row.parent, created=row.created)

    async def run(self) -> None:
        running = asyncio.create_task(self.generation.run())
        try:
            saved = self._stored
            while (await asyncio.wait([running], timeout=SAVE_EVERY_S))[1]:
                message = self.message
                if (message.reasoning, message.content) != (saved.reasoning, saved.content):
                    await asyncio.to_thread(self._save)
                    saved = message
            running.result()
            await asyncio.to_thread(self._save)
        except BaseException:
            running.cancel()
            await asyncio.wait([running])
            self._save()
            raise

    def _save(self) -> None:
        """The reply goes on streaming when the disk is full, so that it can at least be read."""
        try:
            with self._store.database.writing():
                generation = self.generation
                self._store.update(self.message, generation.prompt if generation.done else None)
            self.unsaved = None
        except ThinkchatError as error:
            self.unsaved = f"The reply was not saved. {error}"


async def run_together(turns: list[Turn], lanes: int) -> None:
    """All at once if the backend has the lanes for it, else in turn."""
    if len(turns) > lanes:
        for turn in turns:
            await turn.run()
        return
    for turn in turns:
        turn.generation.shared = len(turns) > 1
    await asyncio.gather(*(turn.run() for turn in turns))
