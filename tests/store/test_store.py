import sqlite3
import subprocess
import sys
from contextlib import closing

import pytest

from tests.support.nodes import plain_node
from tests.support.tool_loops import ANSWER, QUESTION, imported
from thinkchat.core.reply import Reply
from thinkchat.store import schema
from thinkchat.store.conversations import Conversation, Store, store_path
from thinkchat.store.deleting import prune, restore
from thinkchat.store.search import marks, search
from thinkchat.support.errors import ThinkchatError


def filled(store, *texts, title="Title"):
    conversation, parent = Conversation(title=title), None
    store.create(conversation)
    for text in texts:
        parent = store.add(
            conversation.id, plain_node("user", text, "hidden 思考过程", parent=parent)
        ).id
    return conversation.id, parent


def test_a_path_follows_one_branch(store):
    conversation, leaf = filled(store, "a", "b", "c")
    other = store.add(conversation, plain_node("user", "B", parent=store.path(leaf)[0].id))
    assert [each.content for each in store.path(leaf, 2)] == ["b", "c"]
    assert [each.content for each in store.path(other.id)] == ["a", "B"]
    assert store.newest_leaf(conversation, other.parent) == other.id


@pytest.mark.parametrize(
    ("query", "found"),
    [
        ("TIDAL moon", 1),
        ("ida", 1),
        ("思考", 2),
        ("hidden", 2),
        ('"C++" (', 1),
        ("moon OR sun", 0),
        ("itle", 1),
        ("%", 0),
    ],
)
def test_search_covers_text_reasoning_and_titles(store, query, found):
    filled(store, "The moon is tidal", 'Learn "C++" (now)')
    assert len(search(store, query)) == found


@pytest.mark.parametrize(
    "spellings",
    [
        ("Öl", "öl", "ÖL"),
        ("Да", "да", "ДА"),
        ("Über", "über", "ÜBER", "u\u0308ber"),
        ("ΟΔΟΣ", "οδος", "Οδος"),
        ("ως", "ΩΣ"),
        ("Straße", "STRASSE", "strasse"),
        ("İstanbul", "istanbul", "İSTANBUL"),
        ("ISPARTA", "ısparta"),
        ("ᲡᲐᲮᲚᲘ", "სახლი"),
        ("𞤀𞤁𞤂", "𞤢𞤣𞤤"),
        ("[A", "[a"),
    ],
    ids=lambda each: each[0],
)
def test_search_ignores_case_in_every_script(store, spellings):
    for each in spellings:
        filled(store, f"Before {each} after")
        store.create(Conversation(title=each))
    for query in spellings:
        hits = search(store, query)
        assert sorted(hit.message is None for hit in hits) == sorted([False, True] * len(spellings))
        assert [marks(f"- {each}", query) for each in spellings] == [
            [(2, 2 + len(each))] for each in spellings
        ]


def test_search_follows_updates_and_deletions(store):
    conversation, leaf = filled(store, "before")
    store.update(plain_node("assistant", "afterwards", reply=Reply(), id=leaf))
    assert (len(search(store, "before")), len(search(store, "afterwards"))) == (0, 1)
    store.hide(conversation)
    assert not search(store, "afterwards")
    store.purge(own=True)
    assert not store.tree(conversation)


def test_files_are_private(store):
    filled(store, "a")
    for path in [store_path().parent, *store_path().parent.iterdir()]:
        assert path.stat().st_mode & 0o077 == 0


@pytest.mark.parametrize(
    ("statement", "cause"),
    [
        ("PRAGMA user_version=99", "newer thinkchat"),
        ("CREATE TABLE t (x)", "another program"),
        (None, "damaged"),
    ],
)
def test_a_store_that_is_not_ours_is_refused_untouched(tmp_path, statement, cause):
    path = tmp_path / "store.db"
    if statement:
        with closing(sqlite3.connect(path)) as connection:
            connection.execute(statement)
    else:
        path.write_bytes(b"not a database" * 100)
    before = path.read_bytes()
    with pytest.raises(ThinkchatError, match=cause):
        Store(path)
    assert path.read_bytes() == before


def test_a_full_disk_gives_a_message_and_loses_nothing(store):
    conversation, leaf = filled(store, "kept")
    with store.database.reading() as connection:
        connection.execute("PRAGMA max_page_count=1")  # SQLite stops at the current size.
    with pytest.raises(ThinkchatError, match="disk is full"):
        store.add(conversation, plain_node("user", "x" * 10**6))
    assert store.message(leaf).content == "kept"


def test_a_migration_runs_once_and_a_failed_one_changes_nothing(store):
    _, leaf = filled(store, "kept")
    statements = ["CREATE TABLE later (x)", "NOT SQL"]
    try:
        schema.MIGRATIONS.append(lambda connection: list(map(connection.execute, statements)))
        with pytest.raises(ThinkchatError):
            Store()
        statements.pop()
        assert [Store().message(leaf).content for _ in range(2)] == ["kept", "kept"]
    finally:
        schema.MIGRATIONS.pop()


def test_processes_share_a_new_store():
    script = (
        "from thinkchat.store.conversations import *\n"
        "store, new = Store(), Conversation(); store.create(new)\n"
        "for n in range(40): store.add(new.id, Node('user'))"
    )
    writers = [subprocess.Popen([sys.executable, "-c", script]) for _ in range(4)]
    assert [writer.wait() for writer in writers] == [0] * 4
    store = Store()
    assert [len(store.tree(each.id)) for each in store.conversations()] == [40] * 4


def test_the_remembered_branch_follows_every_change(store):
    conversation, other = imported(store, *[QUESTION, ANSWER] * 4), Store()
    leaf = conversation.leaf
    nodes = store.history(leaf, False)

    def check(leaf=leaf):
        assert store.history(leaf, False) == other.path(leaf, replies=False)

    for writer in store, other:
        pruned = prune(writer, conversation.id, nodes[1], whole_branch=False)
        check()
        restore(writer, pruned)
        check()
        writer.update(nodes[2].replace(parts=plain_node("user", str(writer)).parts))
        check()
    check(nodes[4].id)
    check()
    with pytest.raises(KeyError), store.database.writing():
        store.history(store.add(conversation.id, nodes[0].replace(parent=leaf)).id, False)
        raise KeyError
    for node in nodes[3:6]:
        leaf = store.add(conversation.id, node.replace(parent=leaf)).id
    check(leaf)
    other.close()
