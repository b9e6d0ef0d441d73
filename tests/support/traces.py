"""Searching all that thinkchat keeps for a rare letter, since the index hides whole words."""

import contextlib
import json
import sqlite3
import subprocess
import tempfile
import zlib
from pathlib import Path

from thinkchat.engine.snapshots import snapshot_folder

LETTER = "𐐷"  # Four bytes, which no number or compressed text spells by chance.


def traces(home, letter=LETTER):
    """The files that hold the letter: as it is, escaped in JSON, or in a compressed prompt."""
    spellings = letter.encode(), json.dumps(letter).strip('"').encode()
    with tempfile.TemporaryDirectory() as scratch:
        # Another process copies them: closing a file here would drop this one's SQLite locks.
        copy = Path(scratch, "home")
        subprocess.run(["cp", "-R", home, copy], check=True)
        contents = {path.name: path.read_bytes() for path in copy.rglob("*") if path.is_file()}
        with contextlib.closing(sqlite3.connect(copy / "data" / "conversations.db")) as connection:
            rows = connection.execute("SELECT compressed FROM prompts").fetchall()
    contents["prompts"] = b"".join(zlib.decompress(row[0]) for row in rows)
    return [name for name, data in contents.items() if any(word in data for word in spellings)]


def snapshot_texts(model):
    """What the token ids of each snapshot spell."""
    from tests.engine.rig import loaded
    from thinkchat.engine.tokenizer import Tokenizer

    piece, texts = Tokenizer(loaded(model, 64, 1)).piece, []
    for path in snapshot_folder().glob("*"):
        with path.open("rb") as file:
            tokens = json.loads(file.readline())["tokens"]
        texts.append(b"".join(map(piece, tokens)).decode(errors="replace"))
    return texts
