import os
import time

from thinkchat.engine.snapshots import (
    Snapshot,
    Snapshots,
    delete_snapshots,
    keep_only,
    snapshot_folder,
)

TOKENS = list(range(100))


def snapshot(size=1000):
    return Snapshot(TOKENS, [], bytearray(size))


def test_the_least_recently_used_is_evicted():
    snapshots = Snapshots("key", 3500)
    for age, name in enumerate("ab"):
        snapshots.save(name, snapshot(), time.time())
        os.utime(snapshots._path(name), (age, age))
    assert snapshots.best("a", TOKENS, 99, True)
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
    assert snapshots.best("b", TOKENS[:60], 0, True).tokens == TOKENS
    assert snapshots.best("b", TOKENS[:10], 0, True) is None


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
    assert snapshots.best("a", TOKENS, 99, True)


def test_only_the_snapshots_of_stored_conversations_stay():
    snapshots = Snapshots("key", 10**6)
    for name in "ab":
        snapshots.save(name, snapshot(), time.time())
    snapshots._path("a").with_suffix(".kv").write_text("of an earlier release")
    (snapshot_folder() / ".x1y2.part").write_text("left by a kill")
    keep_only(lambda: ["a"])
    assert list(snapshot_folder().iterdir()) == [snapshots._path("a")]
