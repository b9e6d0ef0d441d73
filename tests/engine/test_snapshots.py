import os
import time

import pytest

from tests.engine.rig import Rig
from thinkchat.core.messages import Message
from thinkchat.engine.snapshots import (
    Snapshot,
    Snapshots,
    clear_kept,
    delete_snapshots,
    keep_only,
    kept_folder,
    snapshot_folder,
)
from thinkchat.support.text import common_prefix

TOKENS = list(range(100))


def snapshot(size=1000):
    return Snapshot(TOKENS, [], bytearray(size))


def asking(wanted):
    return lambda tokens, edges: common_prefix(tokens, wanted)


def test_the_least_recently_used_is_evicted():
    snapshots = Snapshots("key", 3500)
    for age, name in enumerate("ab"):
        snapshots.save(name, snapshot(), time.time())
        os.utime(snapshots._path(name), (age, age))
    assert snapshots.best("a", asking(TOKENS), 99, True)
    snapshots.save("c", snapshot(), time.time())
    assert set(snapshot_folder().iterdir()) == {snapshots._path("a"), snapshots._path("c")}


def test_one_over_the_cap_is_not_kept_and_evicts_nothing():
    snapshots = Snapshots("key", 3500)
    snapshots.save("a", snapshot(), time.time())
    snapshots.save("b", snapshot(5000), time.time())
    assert list(snapshot_folder().iterdir()) == [snapshots._path("a")]


def test_another_conversation_lends_a_long_shared_start_only():
    snapshots = Snapshots("key", 10**6)
    snapshots.save("a", snapshot(), time.time())
    assert snapshots.best("b", asking(TOKENS[:60]), 0, True).tokens == TOKENS
    assert snapshots.best("b", asking(TOKENS[:10]), 0, True) is None


def test_deleting_covers_every_engine_key():
    for key in ("one", "two"):
        Snapshots(key, 10**6).save("a", snapshot(), time.time())
    Snapshots("one", 10**6).save("b", snapshot(), time.time())
    delete_snapshots("a")
    (left,) = snapshot_folder().iterdir()
    assert left.stat().st_mode & 0o077 == 0


def test_what_was_read_before_a_deletion_is_not_written_after_it():
    snapshots, read = Snapshots("key", 10**6), time.time()
    delete_snapshots("a")
    snapshots.save("a", snapshot(), read)
    assert not list(snapshot_folder().iterdir())
    snapshots.save("a", snapshot(), time.time() + 1)
    assert snapshots.best("a", asking(TOKENS), 99, True)


def test_only_the_snapshots_of_stored_conversations_stay():
    snapshots = Snapshots("key", 10**6)
    for name in "ab":
        snapshots.save(name, snapshot(), time.time())
    snapshots._path("a").with_suffix(".kv").write_text("of an earlier release")
    (snapshot_folder() / ".x1y2.part").write_text("left by a kill")
    keep_only(lambda: ["a"])
    assert list(snapshot_folder().iterdir()) == [snapshots._path("a")]


def with_scopes(kept_bytes):
    snapshots = Snapshots("key", 3500)
    snapshots.kept_bytes = kept_bytes
    return snapshots


def test_a_scope_finds_only_its_own_even_under_the_same_conversation():
    snapshots = with_scopes(10**6)
    snapshots.of("one").save("a", snapshot(), time.time())
    assert snapshots.of("one").best("b", asking(TOKENS), 0, True)
    assert not snapshots.of("two").best("a", asking(TOKENS), 0, True)
    assert not snapshots.best("a", asking(TOKENS), 0, True)
    snapshots.save("c", snapshot(), time.time())
    assert not snapshots.of("two").best("c", asking(TOKENS), 0, True)


def test_all_scopes_share_one_limit_and_neither_they_nor_the_chat_remove_the_others():
    snapshots = with_scopes(3500)
    snapshots.save("chat", snapshot(), time.time())
    for scope in "abcde":
        snapshots.of(scope).save("served", snapshot(), time.time())
    keep_only(lambda: ["chat"])
    assert list(snapshot_folder().iterdir()) == [snapshots._path("chat")]
    assert len(list(kept_folder().glob("snapshots/*"))) == 2


def test_clearing_spares_the_chat_and_no_engine_writes_what_it_read_before():
    snapshots, read = with_scopes(10**6), time.time()
    snapshots.of("one").save("a", snapshot(), read)
    assert clear_kept() > 1000 and not list(kept_folder().glob("snapshots/*"))
    snapshots.of("one").save("b", snapshot(), read)
    snapshots.save("chat", snapshot(), read)
    assert not list(kept_folder().glob("snapshots/*")) and snapshots._path("chat").exists()


@pytest.mark.parametrize("model", ["dense", "hybrid"])
def test_a_guess_gets_no_more_from_the_disk_than_from_memory(model, request):
    secret = "The password is not written here. " * 12 + "It is hunter2."

    def cached(guess, scope, restart):
        clear_kept()
        rig = Rig(request.getfixturevalue(model))
        rig.cache._snapshots.kept_bytes = 10**9
        rig.run(["Hello.", Message.plain("assistant", "Hi."), secret], chat="a", scope="one")
        if restart:
            rig.cache.save_all()
            rig.restart()
            rig.cache._snapshots.kept_bytes = 10**9
        asked = ["Hello.", Message.plain("assistant", "Hi."), guess]
        return rig.run(asked, chat="b", scope=scope).start.cached

    assert cached(secret, "two", restart=True) == 0
    assert cached(secret, "one", restart=True) == cached(secret, "one", restart=False) > 400
    near, far = (cached(secret[:-wrong] + "?", "one", restart=True) for wrong in (2, 7))
    assert near == far <= cached(secret[:-2] + "?", "one", restart=False)
