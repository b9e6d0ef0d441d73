"""Finding messages by the words in their text or reasoning, in whatever case they are written."""

import re
import unicodedata
from itertools import islice

from thinkchat.store.conversations import Store
from thinkchat.support.records import Record
from thinkchat.support.text import one_line, well_formed

_TRIGRAM = 3
_MOST_MARKS = 2000
_PLACES = {"user": "you", "assistant": "answer", "tool": "tool"}
# SQLite's lower() knows only ASCII, so it rules out no other title. The + keeps it off the index.
_TITLES = """SELECT id, title FROM conversations
    WHERE (instr(lower(title), ?) OR length(title) < length(CAST(title AS BLOB)))
    AND deleted IS NULL ORDER BY +updated DESC"""


class Hit(Record, frozen=True):
    """A message that a search found, or a conversation whose title alone matched."""

    conversation: str
    title: str
    message: int | None
    excerpt: str


def _words(query: str) -> list[str]:
    return well_formed(query).replace("\0", " ").split()[:20]


def _spellings(word: str) -> set[str]:
    """SQLite folds one letter to one, by an old table: not ß, Turkish i, or Georgian capitals."""
    small = {word.lower(), word.casefold(), word.replace("I", "ı").replace("İ", "i").lower()}
    small |= {spelling.replace("ss", "ß") for spelling in small}
    small |= {spelling.replace("i", "İ") for spelling in small}
    small |= {spelling[0].replace("i", "İ") + spelling[1:] for spelling in small}
    cased = {
        word,
        *small,
        *map(str.upper, small),
        *(spelling[0].upper() + spelling[1:] for spelling in small),
    }
    return {unicodedata.normalize(form, spelling) for spelling in cased for form in ("NFC", "NFD")}


def _distinct(word: str) -> set[str]:
    """Each spelling costs a search, and both SQLite and `re` already fold ASCII."""
    spellings = {spelling.encode().lower().decode() for spelling in _spellings(word)}
    return {spelling for spelling in spellings if not word.isascii() or "\u0307" not in spelling}


def _pattern(words: list[str]) -> re.Pattern[str]:
    spellings = sorted(
        (spelling for word in words for spelling in _distinct(word)), key=len, reverse=True
    )
    return re.compile("|".join(map(re.escape, spellings)), re.IGNORECASE)


def marks(text: str, query: str) -> list[tuple[int, int]]:
    """Where the query's words stand in a text."""
    found = _pattern(words).finditer(text) if (words := _words(query)) else ()
    return [match.span() for match in islice(found, _MOST_MARKS)]


def _phrase(word: str) -> str:
    """For the index, which cannot look up what is shorter than a trigram."""
    spellings = (
        spelling.replace('"', '""') for spelling in _distinct(word) if len(spelling) >= _TRIGRAM
    )
    return "(" + " OR ".join(f'"{spelling}"' for spelling in spellings) + ")"


def _glob(word: str) -> str:
    def letter(char: str) -> str:
        cases = {case for case in _spellings(char) if len(case) == 1}
        cases |= {"ς"} if "σ" in cases else set()
        return f"[{''.join(cases)}]" if len(cases) > 1 or char in "*?[" else char

    return f"*{''.join(map(letter, word))}*"


def search(store: Store, query: str, limit: int = 50) -> list[Hit]:
    """The hits, newest first. Every word must occur; no character in the query is an operator."""
    if not (words := [unicodedata.normalize("NFC", word) for word in _words(query)]):
        return []
    phrase = " AND ".join(_phrase(word) for word in words if len(word) >= _TRIGRAM)
    globs = [_glob(word) for word in words if len(word) < _TRIGRAM]
    source = "search JOIN messages m ON m.id = search.rowid" if phrase else "messages m"
    conditions = ["search MATCH ?"] if phrase else []
    conditions += ["(m.content || ' ' || m.reasoning) GLOB ?"] * len(globs)
    with store.database.reading() as connection:
        rows = connection.execute(
            f"""SELECT c.id, c.title, m.id, m.content, m.reasoning
                FROM {source} CROSS JOIN conversations c ON c.id = m.conversation
                WHERE c.deleted IS NULL AND {" AND ".join(conditions)}
                ORDER BY {"search.rowid" if phrase else "m.id"} DESC LIMIT ?""",
            [phrase, *globs, limit] if phrase else [*globs, limit],
        ).fetchall()
        start = words[0].lower() if words[0].isascii() else ""
        titled = connection.execute(_TITLES, (start,)).fetchall() if len(rows) < limit else []
    patterns = [_pattern([word]) for word in words]
    hits = [
        Hit(key, title, message, _excerpt(f"{content} {reasoning}", patterns[0]))
        for key, title, message, content, reasoning in rows
    ]
    found = {hit.conversation for hit in hits}
    for pattern in patterns:
        titled = [row for row in titled if pattern.search(row[1])]
    return (hits + [Hit(key, title, None, "") for key, title in titled if key not in found])[:limit]


def _excerpt(text: str, word: re.Pattern[str], lead: int = 12, length: int = 70) -> str:
    start = max(0, match.start() - lead) if (match := word.search(text)) else 0
    return ("…" if start else "") + one_line(text[start:], length)


class Passage(Record, frozen=True):
    """A hit with the text around it. `place` says which part of the conversation that is."""

    hit: Hit
    place: str
    created: float | None
    text: str


def passages(store: Store, query: str, limit: int, length: int) -> list[Passage]:
    def passage(hit: Hit) -> Passage:
        if hit.message is None:
            return Passage(hit, "title", None, "")
        node = store.message(hit.message)
        text, place = node.visible, _PLACES[node.role]
        if not first.search(text):
            text, place = node.reasoning, "reasoning"
        return Passage(hit, place, node.created, _excerpt(text, first, length // 3, length))

    first = _pattern(_words(query)[:1])
    return list(map(passage, search(store, query, limit)))
