"""`serve --keep-cache`: what outlasts a restart, for whom, and how it is cleared."""

import sqlite3
from contextlib import closing

import pytest

from tests.backends.remote.support import RAW
from tests.support.chatting import WORTH_A_SNAPSHOT, flags, thinkchat
from tests.support.scripted_server import raw_stream
from tests.support.serving import (
    THOUGHT_AND_CALL,
    TOOLS_TEMPLATE,
    WEATHER,
    as_an_agent_returns,
    on_engine,
    prompts,
    serving,
    system,
    user,
)
from tests.support.tiny_models import write_hybrid
from thinkchat.engine.snapshots import clear_kept, kept_folder, snapshot_folder
from thinkchat.serve.kept import KeptCache

START = system("You plan trips with great care. " * 30), user("Plan my trip. " * 20)


@pytest.fixture(scope="module")
def caller(tmp_path_factory):
    path = tmp_path_factory.mktemp("models") / "caller.gguf"
    write_hybrid(str(path), TOOLS_TEMPLATE.read_text(), recites=THOUGHT_AND_CALL)
    return path


def started(model, home, *options, **variables):
    return on_engine(model, "--temperature", 0, *options, ctx=8192, home=home, **variables)


def step(served, *messages, **extra):
    return served.ask(*messages, tools=[WEATHER], max_tokens=20, extra=extra)


def cached(reply):
    return reply.usage.prompt_tokens_details.cached_tokens


def kept_files():
    return [path for path in kept_folder().rglob("*") if path.is_file()]


@pytest.mark.engine
def test_a_restart_loses_nothing_and_lends_nothing_to_another_client(caller, hybrid, home):
    with started(caller, home, "--keep-cache") as served:
        first = step(served, *START)
    thinkchat("ask", WORTH_A_SNAPSHOT, *flags(hybrid), "--max-tokens", 2)
    chats = list(snapshot_folder().iterdir())
    later = *START, *as_an_agent_returns(first.choices[0].message, "Sunny")
    with started(caller, home, "--keep-cache") as served:
        assert cached(step(served, *later, cache_salt="another")) == 0
        assert cached(step(served, *later)) >= first.usage.total_tokens - 2
    with started(caller, home, "--keep-cache") as served:
        assert cached(step(served, START[0], user("Another trip."))) > len(START[0]["content"])
    assert all(
        path.stat().st_mode & 0o077 == 0 for path in [kept_folder(), *kept_folder().rglob("*")]
    )
    assert "Cleared" in thinkchat("serve", "--clear-cache").stderr
    assert not kept_files() and list(snapshot_folder().iterdir()) == chats != []


@pytest.mark.engine
def test_without_the_option_nothing_is_stored_even_on_an_engine_that_keeps_anothers(caller, home):
    with started(caller, home, "--keep-cache") as keeping, started(caller, home) as plain:
        step(keeping, user("Keep this."))
        step(plain, *START)
    assert len(list(kept_folder().glob("snapshots/*"))) == 1
    assert b"Keep this." in (replies := (kept_folder() / "replies.db").read_bytes())
    assert b"Plan my trip" not in replies and not list(snapshot_folder().glob("*"))
    with started(caller, home, "--keep-cache") as served:
        assert cached(step(served, *START)) == 0


@pytest.mark.engine
def test_an_engine_that_outlives_the_clearing_does_not_write_it_again(caller, home):
    with started(caller, home, "--keep-cache") as served:
        step(served, *START)
        clear_kept()
    assert not kept_files()


@pytest.mark.slow
def test_replies_outlast_a_kill_in_front_of_a_server(upstream, home):
    upstream.routes[RAW] = raw_stream(*THOUGHT_AND_CALL)
    with serving("--url", upstream.url, "--keep-cache", home=home) as served:
        first = step(served, *START)
        served.process.kill()
    with serving("--url", upstream.url, "--keep-cache", home=home) as served:
        step(served, *START, *as_an_agent_returns(first.choices[0].message, "Sunny"))
    before, after = prompts(upstream)
    assert after.startswith(before + "".join(THOUGHT_AND_CALL))


def texts(size=10, name="texts", kind=str):
    return KeptCache(name, kind, size, len)


def rows():
    with closing(sqlite3.connect(kept_folder() / "replies.db")) as database:
        return database.execute("SELECT count(*) FROM entries").fetchone()[0]


def test_the_file_holds_what_the_memory_does_and_no_more():
    cache = texts()
    for number in range(20):
        cache[bytes([number])] = "four"
    assert dict(texts()) == dict(cache) == {b"\x12": "four", b"\x13": "four"} and rows() == 2
    assert not texts(name="others")
    assert dict(texts(size=5)) == {b"\x13": "four"} and rows() == 1


def test_entries_of_another_version_are_dropped():
    texts()["key"] = "text"
    assert not texts(kind=tuple[int, ...]) and rows() == 0


def test_a_damaged_file_is_replaced_and_a_cleared_one_is_written_again(capsys):
    cache = texts()
    (kept_folder() / "replies.db").write_bytes(b"no database" * 100)
    cache["lost"] = "a"
    assert "cannot be kept" in capsys.readouterr().err and cache["lost"] == "a"
    cache["cleared"] = "b"
    clear_kept()
    cache["kept"] = "c"
    assert dict(texts()) == {"kept": "c"}


def test_a_folder_that_cannot_be_made_fails_no_request(capsys):
    kept_folder().parent.mkdir(parents=True)
    kept_folder().write_text("a file")
    cache = texts()
    cache["key"] = "text"
    assert cache["key"] == "text" and "cannot be kept" in capsys.readouterr().err
