"""The exact prompt of each reply, kept as its difference from an earlier one.

Every prompt repeats the conversation so far: kept whole, they would grow with its square.
"""

import json
import zlib
from collections.abc import Callable, Iterable, Iterator

from cachetools import LRUCache

from thinkchat.core.reply import SentPrompt
from thinkchat.store.database import Database
from thinkchat.support import records
from thinkchat.support.text import common_prefix

_REMEMBERED = 4
_Row = tuple[bytes, int | None, int | None]  # Compressed, its base, and what it keeps of that.


class Difference(records.Record, frozen=True):
    """The first `kept` characters of the prompt of the message `base`, and then `rest`."""

    base: int | None
    kept: int
    rest: str


def assemble(chain: Iterable[Difference]) -> str:
    """The text of the first difference, which the others follow as base after base."""
    pieces, wanted = [], None
    for link in chain:
        pieces.append(link.rest[: None if wanted is None else max(0, wanted - link.kept)])
        wanted = link.kept if wanted is None else min(wanted, link.kept)
        if not wanted:
            break
    return "".join(reversed(pieces))


class PromptReader:
    """Puts prompts together from the rows that `row` finds, in the store or in a copy."""

    def __init__(self, row: Callable[[int], _Row | None]) -> None:
        self._row = row
        self._recent: LRUCache[int, str] = LRUCache(_REMEMBERED)  # Or each would walk the chain.

    def get(self, message: int) -> SentPrompt | None:
        found = self.stored(message)
        return found[0].replace(text=self.text(message)) if found else None

    def stored(self, message: int) -> tuple[SentPrompt, Difference] | None:
        """The prompt without its text, and the difference that gives the text."""
        if not (row := self._row(message)):
            return None
        prompt = records.load(SentPrompt, json.loads(zlib.decompress(row[0])))
        return prompt.replace(text=""), Difference(row[1], row[2] or 0, prompt.text)

    def text(self, message: int) -> str:
        def chain(at: int | None) -> Iterator[Difference]:
            while at and at not in self._recent and (found := self.stored(at)):
                yield found[1]
                at = found[1].base
            yield Difference(None, 0, self._recent.get(at or 0, ""))

        self._recent[message] = text = assemble(chain(message))
        return text


class Prompts(PromptReader):
    """The prompts in the store."""

    def __init__(self, database: Database) -> None:
        query = "SELECT compressed, base, kept FROM prompts WHERE message = ?"
        super().__init__(lambda message: next(iter(database.rows(query, message)), None))
        self._database, self._epoch = database, (0, 0)

    def stored(self, message: int) -> tuple[SentPrompt, Difference] | None:
        with self._database.reading():  # It reports a row that is damaged.
            return super().stored(message)

    def text(self, message: int) -> str:
        with self._database.steady():
            if (epoch := self._database.epoch()) != self._epoch:
                self._recent.clear()  # A deleted message may have been cut out of them.
                self._epoch = epoch
            return super().text(message)

    def copy(self, conversation: str) -> PromptReader:
        """A conversation's prompts in memory, as they are before the stored ones change."""
        query = """SELECT message, compressed, base, kept FROM prompts
            JOIN messages ON id = message WHERE conversation = ?"""
        rows = {row[0]: row[1:] for row in self._database.rows(query, conversation)}
        return PromptReader(rows.get)

    def drop(self, conversation: str, first: int) -> None:
        """Delete the prompts from this message on, so that they can be kept again, in order."""
        with self._database.writing() as connection:
            connection.execute(
                "DELETE FROM prompts WHERE message IN "
                "(SELECT id FROM messages WHERE conversation = ? AND id >= ?)",
                (conversation, first),
            )
            self._database.outdate()

    def keep(self, message: int, prompt: SentPrompt) -> None:
        """Its text must not change once it is kept, since later prompts build on it."""
        with self._database.writing() as connection:
            shared = [(common_prefix(self.text(at), prompt.text), at) for at in self._near(message)]
            kept, base = max(shared, default=(0, 0))
            data = json.dumps(records.dump(prompt.replace(text=prompt.text[kept:])))
            connection.execute(
                "INSERT INTO prompts VALUES (?1, ?2, ?3, ?4) "
                "ON CONFLICT DO UPDATE SET compressed = ?2, base = ?3, kept = ?4",
                (message, zlib.compress(data.encode(), 1), base if kept else None, kept),
            )

    def _near(self, message: int) -> set[int]:
        """The earlier prompts to compare with: the last one above it, and the last one beside."""
        above = """
            WITH RECURSIVE line(step) AS (
                SELECT parent FROM messages WHERE id = ?1 UNION ALL
                SELECT parent FROM messages JOIN line ON id = step
                WHERE step NOT IN (SELECT message FROM prompts)
            )
            SELECT max(message) FROM prompts JOIN line ON message = step"""
        beside = """
            SELECT max(message) FROM messages own
            JOIN messages other ON other.conversation = own.conversation
                AND other.parent IS own.parent AND other.id < own.id
            JOIN prompts ON message = other.id WHERE own.id = ?1"""
        found = (self._database.column(query, message)[0] for query in (above, beside))
        return set(filter(None, found))
