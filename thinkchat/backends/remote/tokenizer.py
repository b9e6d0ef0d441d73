"""The server's tokenizer, where it lends one."""

import asyncio
from collections.abc import Iterable
from itertools import pairwise

from thinkchat.backends.remote.data import Json, at, text_at
from thinkchat.backends.remote.kinds import Tokenizing
from thinkchat.backends.remote.probe import Server

_AT_ONCE = 4


class ServerTokenizer:
    """Every method gives None if the server turns out not to have the route."""

    def __init__(self, server: Server, tokenizing: Tokenizing) -> None:
        self._server, self._how = server, tokenizing
        self._turns = asyncio.Semaphore(_AT_ONCE)
        self._bos_count: int | None = None
        # The parts of the last prompt: it is measured before it is sent, and the next repeats it.
        self._recent: dict[tuple[str, bool], list[int]] = {}

    async def bos_count(self) -> int | None:
        """How many tokens the server puts before a text."""
        if self._bos_count is None and (ids := await self._encode("", True)) is not None:
            self._bos_count = len(ids)
        return self._bos_count

    async def encode(self, text: str, cuts: Iterable[int], bos: bool) -> list[int] | None:
        """Tokenised in parts, so that no token spans a cut."""
        edges = pairwise([0, *cuts, len(text)])
        parts = [(text[start:end], bos and not start) for start, end in edges]
        known = {part: self._recent[part] for part in parts if part in self._recent}
        missing = list(set(parts) - set(known))
        results = await asyncio.gather(*(self._encode(*part) for part in missing))
        for part, ids in zip(missing, results, strict=True):
            if ids is None:
                return None
            known[part] = ids
        self._recent = known
        return [token for part in parts for token in known[part]]

    async def count(self, text: str) -> int | None:
        ids = await self._encode(text, False)
        if ids is None:
            return None
        return len(ids) - (0 if self._how.special_field else await self.bos_count() or 0)

    async def decode(self, ids: list[int]) -> str | None:
        if not self._how.decode_path:
            return None
        body = {"model": self._server.model, "tokens": ids, "skip_special_tokens": False}
        reply = await self._server.connection.probe(self._server.path(self._how.decode_path), body)
        return text_at(reply, "content", "prompt", "text") or None

    async def _encode(self, text: str, bos: bool) -> list[int] | None:
        body: Json = {"model": self._server.model, self._how.text_field: text}
        if self._how.special_field:
            body[self._how.special_field] = bos
        async with self._turns:
            # Slow, since some servers finish another client's request first.
            path = self._server.path(self._how.path)
            ids = at(
                await self._server.connection.probe(path, body, slow=True), self._how.ids_field
            )
        return ids if isinstance(ids, list) and all(type(each) is int for each in ids) else None
