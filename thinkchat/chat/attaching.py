"""What the next message will carry, and which of the files sent before have changed since."""

import asyncio
import contextlib
from collections.abc import Sequence

from thinkchat.chat.attachments import Mention, attached, has_changed, mentions
from thinkchat.chat.workspace import Workspace
from thinkchat.core import figures
from thinkchat.core.messages import Attached, Attachment, Image, Origin
from thinkchat.store.conversations import Typed
from thinkchat.support.errors import Shown, ThinkchatError
from thinkchat.support.text import CHARS_PER_TOKEN, counted

_LONGEST_COUNT_S = 1.0  # What is not counted by then gets an estimate.


class Attaching:
    """The files that the draft names, with their sizes in tokens.

    `changed` are those of the conversation that differ on disk now.
    """

    def __init__(self, workspace: Workspace) -> None:
        self.mentions: list[Mention] = []
        self.refused: Typed | None = None  # The last draft that could not be sent.
        self.changed: frozenset[Origin] = frozenset()
        self._workspace = workspace
        self._tokens: dict[Attached, int | None] = {}
        self._sent: tuple[object, list[Origin]] = None, []

    def _mentions(self, typed: Typed) -> list[Mention]:
        """Where the model is known to be blind, an image is refused."""
        capabilities, found = self._workspace.capabilities, mentions(typed)
        if not (blind := capabilities and capabilities.no_images):
            return found
        return [
            Mention(mention.name, refusal=f"Cannot attach {mention.name}. {blind}")
            if any(isinstance(file, Image) for file in mention.files)
            else mention
            for mention in found
        ]

    async def look(self, typed: Typed) -> None:
        """Read and count what the draft names. The caller then shows `mentions`."""
        found = await asyncio.to_thread(self._mentions, typed)
        texts = [file for file in (*attached(found), *typed.outputs) if isinstance(file, Attached)]
        tokens = {file: self._tokens.get(file) for file in texts}
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_LONGEST_COUNT_S):
                for file in [file for file, count in tokens.items() if count is None]:
                    tokens[file] = await self._workspace.count_privately(file.content)
        self.mentions, self._tokens = found, tokens

    def size_of(self, files: Sequence[Attachment]) -> str:
        counts = {file: self._tokens.get(file) for file in files if isinstance(file, Attached)}
        total = sum(
            len(file.content) / CHARS_PER_TOKEN if count is None else count
            for file, count in counts.items()
        )
        size = figures.tokens(figures.about(f"{total:,.0f}", None in counts.values()))
        images = len(files) - len(counts)
        sizes = [size] if counts or not images else []
        return ", ".join([*sizes, counted(images, "image")] if images else sizes)

    def to_send(self, typed: Typed) -> tuple[Attachment, ...]:
        """Refuses a file that was never shown, as when a terminal delivers a paste as keys."""
        found = self._mentions(typed)
        if refusal := next((mention.refusal for mention in found if mention.refusal), None):
            self.refused = typed
            raise Shown(refusal)
        if slow := next((mention.name for mention in found if mention.reading), None):
            raise ThinkchatError(f"Not sent yet: {slow} is still being read.")
        files, seen = attached(found, typed.detached), attached(self.mentions)
        if not {file.name for file in files} <= {file.name for file in seen}:
            raise ThinkchatError("Not sent yet: check the attached files, then send it again.")
        return *files, *typed.outputs

    def look_for_changes(self) -> None:
        """Bring `changed` up to date. Only a file whose times have moved is read."""
        session = self._workspace.current
        if self._sent[0] != (state := (session.id, session.leaf, session.conversation.updated)):
            files = session.store.attached_files(session.id, session.leaf)
            self._sent = state, [file.origin for file in files if file.origin]
        self.changed = frozenset(filter(has_changed, self._sent[1]))

    @property
    def outdated(self) -> list[Origin]:
        """The changed files of which neither a later message nor the draft has a newer copy."""
        drafted = filter(None, (file.origin for file in attached(self.mentions)))
        latest = {(origin.path, origin.span): origin for origin in (*self._sent[1], *drafted)}
        return [origin for origin in latest.values() if origin in self.changed]
