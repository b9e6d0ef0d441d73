"""The server's tokenizer, where it lends one, and what it makes of a template's markers."""

import asyncio
from collections.abc import Iterable
from itertools import pairwise

from thinkchat.backends.remote.kinds import Tokenizing
from thinkchat.backends.remote.server import Server
from thinkchat.backends.remote.stream import Json, at, text_at
from thinkchat.support.records import Record

_AT_ONCE = 4
_CONTROL, _USER_DEFINED = 3, 4  # GGUF's types of token.


class Special(Record, frozen=True):
    """A marker that is one token."""

    id: int
    control: bool = False


class ServerTokenizer:
    """Asks the server for ids. Every method gives None if it turns out to lack the route."""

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
        ids = await self._without_bos(text)
        return None if ids is None else len(ids)

    async def specials(self, markers: Iterable[str]) -> dict[str, Special] | None:
        """Those of the markers that are one token."""
        found = {}
        for marker in markers:
            if (ids := await self._without_bos(marker)) is None:
                return None
            if len(ids) == 1:
                found[marker] = Special(ids[0], await self._spells_nothing(ids))
        return found

    async def _spells_nothing(self, ids: list[int]) -> bool:
        path = self._how.output_path
        reply = path and await self._server.probe(path, {"tokens": ids}, slow=True)
        return bool(path) and not text_at(reply, "text")

    async def _without_bos(self, text: str) -> list[int] | None:
        ids = await self._encode(text, False)
        return ids and ids[0 if self._how.special_field else await self.bos_count() or 0 :]

    async def decode(self, ids: list[int]) -> str | None:
        if not self._how.decode_path:
            return None
        body = {"tokens": ids, "skip_special_tokens": False}
        reply = await self._server.probe(self._how.decode_path, body)
        return text_at(reply, "content", "prompt", "text") or None

    async def _encode(self, text: str, bos: bool) -> list[int] | None:
        body: Json = {self._how.text_field: text}
        if self._how.special_field:
            body[self._how.special_field] = bos
        async with self._turns:
            # Slow, since some servers finish another client's request first.
            ids = at(await self._server.probe(self._how.path, body, slow=True), self._how.ids_field)
        return ids if isinstance(ids, list) and all(type(token) is int for token in ids) else None


async def ollama_specials(server: Server) -> dict[str, Special] | None:
    """Ollama lends no tokenizer, but lists the whole vocabulary of a GGUF."""
    shown = at(await server.probe("{root}/api/show", {"verbose": True}), "model_info")
    table = shown if isinstance(shown, dict) else {}
    tokens, types = table.get("tokenizer.ggml.tokens"), table.get("tokenizer.ggml.token_type")
    if not (tokens and isinstance(tokens, list) and types and isinstance(types, list)):
        return None
    return {
        str(text): Special(number, kind == _CONTROL)
        for number, (text, kind) in enumerate(zip(tokens, types, strict=False))
        if kind in (_CONTROL, _USER_DEFINED)
    }
