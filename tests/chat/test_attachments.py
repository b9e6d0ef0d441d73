from pathlib import Path

import pytest

from thinkchat.chat.attachments import SIZE_LIMIT, attachments, completions, with_attachments
from thinkchat.errors import ThinkchatError


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("a.md").write_text("```\ncode\n```\n")
    Path("my notes.txt").write_text("é", encoding="utf-16")


def test_files_are_fenced_and_other_mentions_stay_text():
    draft = 'See @a.md, @"my notes.txt" and @property for me@a.md'
    expected = "\n\na.md:\n````\n```\ncode\n```\n````\n\nmy notes.txt:\n```\né\n```"
    assert with_attachments(draft, attachments(draft)) == draft + expected


@pytest.mark.parametrize(
    ("content", "cause"),
    [(b"\0\1\2\0\0", "binary"), (b"x" * (SIZE_LIMIT + 1), "limit of 2 MB")],
    ids=["binary", "large"],
)
def test_refusals(content, cause):
    Path("file").write_bytes(content)
    with pytest.raises(ThinkchatError, match=cause):
        attachments("@file")


def test_a_mistyped_path_is_not_sent_in_silence():
    with pytest.raises(ThinkchatError, match="no such file"):
        attachments("@./missing.txt")


def test_completion():
    assert completions("read @my") == (3, ['@"my notes.txt"'])
    assert completions("read my") == (0, [])
