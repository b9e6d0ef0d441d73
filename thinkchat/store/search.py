"""Finding messages by the words in their text or reasoning."""

from dataclasses import dataclass

from thinkchat.store.conversations import Store
from thinkchat.text import one_line

_TRIGRAM = 3


@dataclass(frozen=True)
class Hit:
    """`message` is None where only the title matched."""

    conversation: str
    title: str
    message: int | None
    excerpt: str


def search(store: Store, query: str, limit: int = 50) -> list[Hit]:
    """Newest first. Every word must occur; no character in the query is an operator."""
    words = query.replace("\0", " ").split()[:20]
    if not words:
        return []
    indexed = [word for word in words if len(word) >= _TRIGRAM]
    short = [word.lower() for word in words if len(word) < _TRIGRAM]
    phrase = " ".join('"' + word.replace('"', '""') + '"' for word in indexed)
    source = "search JOIN messages m ON m.id = search.rowid" if indexed else "messages m"
    conditions = ["search MATCH ?"] * bool(indexed)
    conditions += ["instr(lower(m.content || ' ' || m.reasoning), ?)"] * len(short)
    in_title = " AND ".join(["instr(lower(title), lower(?))"] * len(words))
    with store.database.reading() as connection:
        rows = connection.execute(
            f"""SELECT c.id, c.title, m.id, m.content, m.reasoning
                FROM {source} CROSS JOIN conversations c ON c.id = m.conversation
                WHERE c.deleted IS NULL AND {" AND ".join(conditions)}
                ORDER BY {"search.rowid" if indexed else "m.id"} DESC LIMIT ?""",
            [*[phrase] * bool(indexed), *short, limit],
        ).fetchall()
        titled = connection.execute(
            f"SELECT id, title FROM conversations WHERE deleted IS NULL AND {in_title} LIMIT ?",
            [*words, limit],
        ).fetchall()
    hits = [Hit(row[0], row[1], row[2], _excerpt(f"{row[3]} {row[4]}", words[0])) for row in rows]
    found = {hit.conversation for hit in hits}
    return (hits + [Hit(key, title, None, "") for key, title in titled if key not in found])[:limit]


def _excerpt(text: str, word: str) -> str:
    start = max(0, text.lower().find(word.lower()) - 12)
    return ("…" if start else "") + one_line(text[start:], 70)
