import os
from pathlib import Path

import pytest

from thinkchat.chat import attachments
from thinkchat.chat.attachments import (
    MOST_FILES,
    SIZE_LIMIT,
    attached,
    completions,
    mentions,
)
from thinkchat.core.messages import Message
from thinkchat.store.conversations import Typed

TREE = {
    "a.md": "```\ncode\n```\n",
    ".env": "KEY=secret",
    ".gitignore": "*.log\r\nbuild/\r\n!keep.log\r\n",
    ".git/info/exclude": "private.py",
    "src/stats.py": "one\ntwo\nthree\nfour\nfive\n",
    "src/private.py": "mine",
    "src/.env": "KEY=secret",
    "src/debug.log": "noise",
    "src/keep.log": "wanted",
    "src/logo.ico": "\x89PNG\0\0",
    "src/build/out.py": "built",
    "src/deep/.gitignore": "/local.py",
    "src/deep/local.py": "local",
    "src/deep/more.py": "more",
    "app/[id].tsx": "page",
}
FIT = ["src/deep/more.py", "src/keep.log", "src/stats.py"]


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, text in TREE.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text)
    Path("my notes.txt").write_text("é\nü", encoding="utf-16")
    Path("src/link.py").symlink_to("../.env")
    Path("src/loop").symlink_to("..")
    os.mkfifo("src/pipe.py")


def only(text):
    (mention,) = mentions(Typed(text))
    return mention


def test_brackets_that_are_no_range_are_text_in_a_mention_and_in_an_ignore_file():
    assert "There is no file" in only("@app/[user-id]/pa").hint
    Path("src/.ignore").write_text("[user-id]\n!\nstats.py")
    assert [file.name for file in only("@src").files] == FIT[:2]


def test_files_are_fenced_and_other_mentions_stay_text():
    draft = 'See @a.md, @"my notes.txt" and @property for me@a.md, and @a.md again'
    expected = "\n\na.md:\n````\n```\ncode\n```\n````\n\nmy notes.txt:\n```\né\nü\n```"
    found = mentions(Typed(draft))
    assert len(found) == 2
    assert Message.user(draft, *attached(found)).content == draft + expected


@pytest.mark.parametrize(
    ("text", "names"),
    [
        ("@src", FIT),
        ("@src/", FIT),
        ("What is in @src?", FIT),
        ("@src/*.py", ["src/stats.py"]),
        ("@src/**/*.py.", ["src/deep/more.py", "src/stats.py"]),
        ("@*/*/m?re.py", ["src/deep/more.py"]),
        ("@app/[id].tsx", ["app/[id].tsx"]),
        ("@.env @src/debug.log", [".env", "src/debug.log"]),
        ("@src @src/stats.py", FIT),
    ],
)
def test_folders_and_globs_leave_out_what_is_ignored_hidden_binary_or_linked(text, names):
    assert [file.name for file in attached(mentions(Typed(text)))] == names


def test_the_rules_of_the_repository_hold_in_its_folders(monkeypatch):
    monkeypatch.chdir("src")
    assert [file.name for file in only("@*.log").files] == ["keep.log"]
    assert only("@*.log").left_out == 1


@pytest.mark.parametrize(
    ("text", "name", "lines"),
    [
        ("@src/stats.py:1-4", "src/stats.py, lines 1-4", "one\ntwo\nthree\nfour"),
        ("@src/stats.py:2,", "src/stats.py, line 2", "two"),
        ("@src/stats.py:4-", "src/stats.py, lines 4-5", "four\nfive"),
        ("@src/stats.py:5-99", "src/stats.py, line 5", "five"),
        ('@"my notes.txt":2', "my notes.txt, line 2", "ü"),
    ],
)
def test_lines(text, name, lines):
    assert [(file.name, file.content) for file in only(text).files] == [(name, lines)]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("@src/logo.ico", "binary"),
        ("@large", "limit of 2 MB"),
        ("@src/pipe.py", "not a regular file"),
        ("@src/stats.py:9-12", "its lines are 1-5"),
        ("@src/stats.py:4-2", "ends before it starts"),
        ("@./missing.txt", "no such file"),
        ("@many", f"over {MOST_FILES} files"),
    ],
)
def test_refusals(text, cause):
    Path("large").write_bytes(b"x" * (SIZE_LIMIT + 1))
    Path("many").mkdir()
    for number in range(MOST_FILES + 1):
        Path(f"many/{number}").touch()
    assert cause in only(text).refusal


def test_a_huge_tree_is_not_walked_to_its_end(monkeypatch):
    monkeypatch.setattr(attachments, "_MOST_LOOKED_AT", 5)
    assert "over 5 files" in only("@src").refusal


@pytest.mark.parametrize(
    ("text", "hint"),
    [
        ("@src/stat.py", "Did you mean src/stats.py?"),
        ("@src/stat.py:1-4", "Did you mean src/stats.py?"),
        ("@nowhere/at/all", "There is no file nowhere/at/all"),
        ("@src/*.rs", "matches no file"),
        ("@src/build", "ignored, hidden or not text"),
    ],
)
def test_a_path_that_gives_nothing_gets_a_hint(text, hint):
    mention = only(text)
    assert hint in mention.hint
    assert not (mention.files or mention.refusal)


def test_a_pasted_sign_attaches_nothing_and_a_removed_file_is_not_sent():
    assert mentions(Typed("@.env @./missing", pasted=(0, 6))) == []
    found = mentions(Typed("@src"))
    assert [file.name for file in attached(found, ["src/keep.log"])] == FIT[::2]


def test_completion():
    assert completions("read @my") == (3, ['@"my notes.txt"'])
    assert completions("read @src/de") == (7, ["@src/debug.log", "@src/deep/"])
    assert completions("read my") == (0, [])
