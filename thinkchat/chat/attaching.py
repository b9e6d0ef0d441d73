"""The attachments of a draft, as the user has been shown them."""

import asyncio
import contextlib
from collections.abc import Sequence

from thinkchat.chat.attachments import Attachment, Mention, attached, mentions, with_attachments
from thinkchat.chat.workspace import Workspace
from thinkchat.errors import ThinkchatError
from thinkchat.store.drafts import Typed
from thinkchat.text import CHARS_PER_TOKEN

_LONGEST_COUNT_S = 1.0  # What is not counted by then gets an estimate.


class Attaching:
    def __init__(self, workspace: Workspace) -> None:
        self.mentions: list[Mention] = []
        self._workspace = workspace
        self._tokens: dict[Attachment, int | None] = {}

    async def look(self, typed: Typed) -> None:
        """Read and count what the draft names. The caller then shows `mentions`."""
        found = await asyncio.to_thread(mentions, typed)
        tokens = {file: self._tokens.get(file) for file in attached(found)}
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_LONGEST_COUNT_S):
                for file in [file for file, count in tokens.items() if count is None]:
                    tokens[file] = await self._workspace.count_privately(file.text)
        self.mentions, self._tokens = found, tokens

    def size_of(self, files: Sequence[Attachment]) -> str:
        counts = [self._tokens.get(file) for file in files]
        total = sum(
            len(file.text) / CHARS_PER_TOKEN if count is None else count
            for file, count in zip(files, counts, strict=True)
        )
        return f"{'~' * (None in counts)}{total:,.0f} token{'s' * (round(total) != 1)}"

    def text_to_send(self, typed: Typed) -> str:
        """Refuses a file that was never shown, as when a terminal delivers a paste as keys."""
        found = mentions(typed)
        if refusal := next((each.refusal for each in found if each.refusal), None):
            raise ThinkchatError(refusal)
        files, seen = attached(found, typed.detached), attached(self.mentions)
        if not {file.name for file in files} <= {file.name for file in seen}:
            raise ThinkchatError("Not sent yet: check the attached files, then send it again.")
        return with_attachments(typed.text, files)
