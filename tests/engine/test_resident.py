"""One engine for all commands: who starts it, who shares it, and when it goes."""

import asyncio
import json
import os
import random
import shutil
import signal
import stat
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from unittest.mock import Mock

import psutil
import pytest

from tests.backends.remote.support import request, run
from tests.support.chatting import WORTH_A_SNAPSHOT, as_json, embedded, flags, thinkchat
from tests.support.serving import on_engine
from tests.support.templates import PLAIN
from tests.support.terminal import wait_for
from thinkchat.backends import events
from thinkchat.backends.embedded import EmbeddedBackend
from thinkchat.core.config import Config, remember
from thinkchat.core.prefill import Prefill
from thinkchat.engine import client, devices, resident
from thinkchat.engine.snapshots import snapshot_folder
from thinkchat.support.errors import ThinkchatError

SHORT = "--max-tokens", 3, "--seed", 1


def engines(home):
    """The pids of this home's engine processes, whether or not they listen."""
    found = []
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            is_engine = "worker" in "".join(process.cmdline()[-1:])
            if is_engine and process.environ().get("THINKCHAT_HOME") == str(home):
                found.append(process.pid)
    return found


@pytest.fixture(autouse=True)
def staying(home, monkeypatch):
    monkeypatch.delenv("THINKCHAT_KEEP_ALIVE_S")
    yield
    for engine in resident.residents():
        engine.stop()
    wait_for(lambda: not engines(home))


@pytest.fixture
async def backend():
    made = []

    def make(model, config=None, **options):
        made.append(EmbeddedBackend(embedded(model).replace(**options), config or Config()))
        return made[-1]

    yield make
    for each in made:
        await each.close()


def endless(**more):
    asked = request(Prefill(closed=True), "Go on.")
    return asked.replace(logit_bias={ord("A"): 100}, **more)


async def writing(backend, asked):
    """A reply that has begun."""
    stream = backend.generate(asked, asyncio.Event())
    while not isinstance(await anext(stream), events.AnswerDelta):
        pass
    return stream


def test_a_second_command_attaches_whatever_its_template(hybrid, home):
    first = as_json("ask", "Hello there, how are you?", *flags(hybrid), *SHORT)
    (listed,) = as_json("ps")
    again = as_json("ask", "Hello there, how are you?", *flags(hybrid), *SHORT)
    thinkchat("ask", WORTH_A_SNAPSHOT, *flags(hybrid), "--template", PLAIN, *SHORT)
    assert first["usage"]["cached"] == 0 and again["usage"]["cached"] > 20
    assert engines(home) == [listed["pid"]]
    assert (listed["model"], listed["clients"], listed["busy_lanes"]) == (str(hybrid), [], 0)
    assert 200 < listed["leaves_in_s"] <= 300 and listed["ram_bytes"] > 10**6
    assert "tiny-hybrid" in thinkchat("ps").stdout
    assert 'No engine matches "other"' in thinkchat("stop", "other", status=1).stderr
    assert "Stopped tiny-hybrid" in thinkchat("stop", "hybrid").stderr
    assert not engines(home) and "No engine" in thinkchat("ps").stderr
    assert as_json("ask", "And?", "--continue", *SHORT)["usage"]["cached"] > 5


def test_a_wrong_setting_is_named_and_costs_no_engine(hybrid, home, tmp_path, monkeypatch):
    asked = "ask", "Hello", *flags(hybrid), *SHORT
    thinkchat(*asked)
    before, junk = engines(home), tmp_path / "junk.gguf"
    junk.write_text("junk")
    for draft in "of", junk:
        assert "--draft takes auto, off" in thinkchat(*asked, "--draft", draft, status=1).stderr
    monkeypatch.setenv("THINKCHAT_KEEP_ALIVE_S", "5m")
    assert "whole number of seconds" in thinkchat(*asked, status=1).stderr
    assert engines(home) == before


@pytest.mark.parametrize("drafter", ["head", "model"])
def test_a_command_gets_its_drafts_and_the_same_reply(headed, drafter):
    asked = "ask", "Hello", *flags(headed), "--close", "--max-tokens", 80, "--temperature", 0
    drafted = as_json(*asked, *(("--draft", headed) if drafter == "model" else ()))
    plain = as_json(*asked, "--draft", "off")
    assert drafted["usage"]["drafted"] > 0 == plain["usage"]["drafted"]
    assert drafted["answer"][:20] == plain["answer"][:20] and drafted["notices"] == []


def test_it_leaves_after_keep_alive_s_and_saves_its_cache(hybrid, home):
    remember(keep_alive_s=1)
    thinkchat("ask", WORTH_A_SNAPSHOT, *flags(hybrid), *SHORT)
    wait_for(lambda: not engines(home))
    assert list(snapshot_folder().iterdir()) and not list(
        resident.engines_folder().glob("*.socket")
    )


def test_it_leaves_and_writes_nothing_once_its_home_is_deleted(hybrid, home):
    thinkchat("ask", "Hello", *flags(hybrid), *SHORT)
    shutil.rmtree(home)
    wait_for(lambda: not engines(home))
    assert not home.exists()


async def test_its_socket_is_the_users_alone_however_deep_the_home(
    backend, dense, home, monkeypatch
):
    monkeypatch.setenv("THINKCHAT_HOME", str(home / ("deep" * 30)))
    folder = resident.engines_folder()
    folder.mkdir(mode=0o777, parents=True)
    await (one := backend(dense)).open()
    await (other := backend(dense)).open()
    assert one.process.pid == other.process.pid
    modes = [stat.S_IMODE(path.stat().st_mode) for path in (folder, *folder.glob("*.socket"))]
    assert modes == [0o700, 0o600]


async def test_a_cache_folder_that_cannot_be_written_gives_a_private_engine(backend, dense, home):
    home.mkdir()
    (home / "cache").write_text("")
    own = backend(dense)
    assert (await run(own, request(max_tokens=2))).usage.generated == 2
    await own.close()
    assert not engines(home)


def test_commands_that_start_at_once_get_one_engine(dense, home):
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda word: thinkchat("ask", word, *flags(dense), *SHORT), "abcd"))
    assert len(engines(home)) == 1


async def test_other_options_replace_an_idle_engine_and_never_a_busy_one(backend, dense, home):
    await (first := backend(dense)).open()
    pid = first.process.pid
    with pytest.raises(ThinkchatError, match=rf"in use by .*{os.getpid()}.*--ctx 2048"):
        await backend(dense, ctx=2048).open()
    modest = backend(dense, ctx=512)
    assert "without --ctx 512" in (await modest.open()).notices[0]
    easy = backend(dense, ctx=None, threads=None)
    assert (await easy.open()).notices == ()
    assert (await run(first, request(max_tokens=2))).usage.generated == 2
    for attached in first, modest, easy:
        assert attached.process.pid == pid
        await attached.close()
    assert (await backend(dense, ctx=2048).open()).context == 2048
    assert len(engines(home)) == 1 and pid not in engines(home)


@pytest.mark.parametrize("changed", ["code", "model"])
async def test_an_engine_of_another_version_is_never_used(
    backend, dense, tmp_path, monkeypatch, changed
):
    model = Path(shutil.copy(dense, tmp_path))
    await (old := backend(model)).open()
    pid = old.process.pid
    if changed == "code":
        monkeypatch.setattr(resident, "_code_version", lambda: "newer")
    else:
        os.utime(model, (1, 1))
    with pytest.raises(ThinkchatError, match="another version"):
        await backend(model).open()
    await old.close()
    await (new := backend(model)).open()
    assert new.process.pid != pid


async def test_another_model_takes_an_idle_ones_place_only_if_memory_is_short(
    backend, dense, hybrid, sliding, home, monkeypatch
):
    await (idle := backend(dense)).open()
    await idle.close()
    await (busy := backend(hybrid)).open()
    assert len(engines(home)) == 2
    monkeypatch.setattr(client, "WORKER", "tests.engine.small_gpu_worker")
    monkeypatch.setenv("LAYERS_THAT_FIT", "9")
    monkeypatch.setenv("GPU_FREE", "1000")
    notices = (await (last := backend(sliding)).open()).notices
    assert "tiny-hybrid.gguf is in use by" in notices[-1]
    assert set(engines(home)) == {busy.process.pid, last.process.pid}
    await last.close()
    monkeypatch.setenv("CPU_FREE", "1000")
    with pytest.raises(ThinkchatError, match=r"more memory, and tiny-hybrid\.gguf is in use"):
        await backend(dense).open()


async def test_stop_tells_a_client_and_the_next_request_starts_another(backend, dense):
    own = backend(dense, ctx=100_000)
    stream = await writing(own, endless())
    assert "in use by" in (await asyncio.to_thread(thinkchat, "stop")).stderr
    with pytest.raises(ThinkchatError, match="was stopped"):
        async for _ in stream:
            pass
    assert (await run(own, request(max_tokens=2))).usage.generated == 2


def test_an_engine_that_hangs_is_named_and_can_be_stopped(dense, home, monkeypatch):
    thinkchat("ask", "Hello", *flags(dense), *SHORT)
    os.kill(*engines(home), signal.SIGSTOP)
    monkeypatch.setattr(resident, "_ANSWER_PATIENCE_S", 0.2)
    with pytest.raises(ThinkchatError, match="does not answer"):
        asyncio.run(EmbeddedBackend(embedded(dense), Config()).open())
    assert resident.residents()[0].stop() and not engines(home)


async def test_replies_of_two_clients_at_once_are_marked_as_shared(backend, dense):
    one, other = backend(dense, ctx=100_000), backend(dense, ctx=100_000)
    assert not (await run(other, request(max_tokens=2))).finished.shared
    stream = await writing(one, endless())
    assert (await run(other, request(max_tokens=2))).finished.shared
    await stream.aclose()


def test_serve_and_ask_share_an_engine_and_only_asks_cache_reaches_the_disk(hybrid, home):
    with on_engine(hybrid, home=home) as served:
        served.post({"role": "user", "content": "A client's text. " * 9}, max_tokens=2)
        served.post({"role": "user", "content": "And another. " * 9}, max_tokens=2)
        thinkchat("ask", WORTH_A_SNAPSHOT, "--model", hybrid, *SHORT)
        (listed,) = as_json("ps")
        assert listed["clients"] == [{"name": "serve", "pid": served.process.pid}]
        thinkchat("stop")
        assert len(list(snapshot_folder().iterdir())) == 1
        assert served.post(max_tokens=2).status_code == 200


class Client:
    def __init__(self, model, letter, folder):
        self.letter, self.log = letter, folder / f"{letter}-{os.urandom(4).hex()}"
        command = [sys.executable, "-m", "tests.engine.busy_client", model, letter]
        with self.log.open("w") as log:
            self.process = subprocess.Popen(command, stdout=log, cwd=Path(__file__).parents[2])

    @property
    def lines(self):
        return list(map(json.loads, self.log.read_text().split("\n")[:-1]))

    @property
    def replies(self):
        assert self.process.poll() is None
        return sum(not line["error"] for line in self.lines)

    def kill(self):
        self.process.kill()
        self.process.wait()


def test_clients_and_engines_are_killed_at_random(hybrid, home, tmp_path):
    dice = random.Random(1)
    live = [Client(hybrid, letter, tmp_path) for letter in "ABC"]
    everyone = live[:]
    try:
        for _ in range(14):
            if dice.random() < 0.5:  # In mid-reply; or else while one or the other is starting.
                for own, done in [(own, own.replies) for own in live]:
                    wait_for(lambda own=own, done=done: own.replies > done)
            if dice.random() < 0.5:
                with suppress(ProcessLookupError):
                    os.kill(wait_for(lambda: engines(home))[0], signal.SIGKILL)
            else:
                (victim := live.pop(dice.randrange(len(live)))).kill()
                live.append(Client(hybrid, victim.letter, tmp_path))
                everyone.append(live[-1])
        for own, done in [(own, own.replies) for own in live]:
            wait_for(lambda own=own, done=done: own.replies > done)
        assert len(engines(home)) == 1
    finally:
        for own in live:
            own.kill()
    wait_for(
        lambda: [(status.clients, status.busy_lanes) for status in resident.statuses()] == [((), 0)]
    )
    lines = [(own.letter, line) for own in everyone for line in own.lines]
    assert any(line["error"] for _, line in lines)
    for letter, line in lines:
        assert "died" in line["error"] if line["error"] else line["text"] == letter * 60
        assert set(line["text"]) <= {letter}


@pytest.mark.parametrize(
    "cores, most, taken, threads",
    [(2, 2, 0.1, 2), (2, 2, 0.7, 1), (2, 2, 2, 1), (16, 8, 5, 8), (16, 16, 3, 13)],
)
def test_the_engine_leaves_other_programs_the_cores_that_they_use(
    monkeypatch, cores, most, taken, threads
):
    now = [0.0]
    monkeypatch.setattr(devices, "cores", lambda: cores)
    monkeypatch.setattr(
        devices, "time", Mock(monotonic=lambda: now[0], process_time=lambda: now[0])
    )
    monkeypatch.setattr(devices, "_busy_s", lambda: now[0] + taken * min(now[0], 1))
    spare, counts = devices.SpareCores(most), []
    for now[0] in 0, 1, 2:
        counts.append(spare.count())
    assert counts == [most, threads, most]
