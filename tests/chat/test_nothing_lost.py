"""Drafts, prompts and files survive a second window or command, and a full disk."""

import json
import resource
import subprocess
import sys
import threading
from subprocess import DEVNULL, PIPE

import pytest
from markdown_it import MarkdownIt

from tests.chat.test_workspace import outgoing
from tests.store.test_store import filled
from tests.support.chatting import (
    COMMAND,
    as_json,
    flags,
    say,
    scripted_model,
    thinkchat,
    thinks_then_answers,
    until,
    workspace_on,
)
from tests.support.terminal import Terminal
from tests.support.traces import LETTER, snapshot_texts, traces
from thinkchat.core.prefill import Prefill
from thinkchat.core.settings import Source
from thinkchat.store.conversations import Draft, Typed
from thinkchat.store.export import as_markdown


@pytest.fixture
def server():
    with scripted_model(thinks_then_answers("Hm.", "Yes.")) as server:
        yield Source(url=server.url, ctx=10**6)


def write(workspace, draft):
    workspace.typed(draft)
    workspace.current.keep_draft()


async def test_two_windows_on_one_conversation_each_keep_their_draft(server):
    async with workspace_on(server) as first, workspace_on(server) as second:
        await say(first, "Hello")
        write(first, Draft(Typed("Mine"), Prefill("Think."), budget=9))
        second.open(second.store.find())
        assert second.current.draft == Draft(budget=9)
        write(second, Draft(Typed("Theirs")))
        second.submit(outgoing("Theirs"))
        write(second, Draft())
        second.submit(outgoing("Queued"))
        write(second, Draft(Typed("Next"), Prefill("Plan.")))
    async with workspace_on(server) as later, workspace_on(server) as beside:
        for workspace in later, beside:
            workspace.open(workspace.store.find())
        queue = (outgoing("Queued"),)
        assert later.current.draft == Draft(
            Typed("Mine\n\nNext"), Prefill("Think.\n\nPlan."), queue=queue
        )
        assert beside.current.draft == Draft()  # Or both would send the queue.


async def test_a_draft_outlives_its_conversation_if_another_window_deletes_that(server):
    async with workspace_on(server) as first:
        await say(first, "Hello")
        write(first, Draft(Typed("Mine")))
        async with workspace_on(server) as second:
            await second.delete(first.current.id)
    async with workspace_on(server) as later:
        assert later.current.draft.typed.text == "Mine"


async def test_a_window_whose_conversation_was_erased_goes_on_with_a_new_one(server, home):
    async with workspace_on(server) as first:
        first.wake()
        await say(first, LETTER)
        write(first, Draft(Typed("Mine")))
        async with workspace_on(server) as second:
            await second.delete(first.current.id)
        await until(lambda: not first.current.saved)
        assert (first.current.page(9), first.current.draft.typed.text) == ([], "Mine")
        await say(first, "Mine")
        assert first.store.find().title == "Mine"
    assert traces(home) == []


def test_commands_that_continue_at_once_run_each_in_turn(store):
    gate = threading.Event()
    gate.set()
    with scripted_model(lambda _: gate.wait(120) and ["</think>", "Yes."]) as server:
        thinkchat("ask", "Hello", "--url", server.url)
        gate.clear()
        commands = [
            subprocess.Popen(
                [*COMMAND, "ask", "-c", f"No. {seed}", "--seed", str(seed)],
                stdin=DEVNULL,
                stdout=PIPE,
                stderr=PIPE,
            )
            for seed in range(4)
        ]
        waiting = threading.Semaphore(0)
        for command in commands:
            threading.Thread(
                target=lambda stream: stream.readline() and waiting.release(), args=[command.stderr]
            ).start()
        assert all(waiting.acquire(timeout=120) for _ in range(3))
        gate.set()
        assert [command.wait(120) for command in commands] == [0] * 4
    path = store.path(store.find().leaf)[2:]
    turns = zip(path[::2], path[1::2], strict=True)
    seeds = {question.content: reply.reply.settings.sampling.seed for question, reply in turns}
    assert seeds == {f"No. {seed}": seed for seed in range(4)}


def test_an_ask_that_is_refused_saves_nothing(hybrid, store, home):
    too_long = f"{LETTER} " * 2000
    assert as_json("ask", too_long, *flags(hybrid), status=1)["conversation"] is None
    assert (store.conversations(), traces(home), snapshot_texts(hybrid)) == ([], [], [])
    thinkchat("ask", "Hello", *flags(hybrid), "--max-tokens", 1)
    before = thinkchat("export", "--format", "json").stdout
    thinkchat("ask", "-c", too_long, "--system", LETTER, status=1)
    thinkchat("ask", "-c", LETTER, "--model", home / "missing.gguf", status=1)
    assert json.loads(thinkchat("export", "--format", "json").stdout) == json.loads(before)
    assert traces(home) == []


@pytest.mark.parametrize("name", ["/dev/stdout", "/dev/fd/1", "link"])
def test_an_export_to_standard_output_is_appended(store, tmp_path, name):
    filled(store, "Hello")
    (tmp_path / "link").symlink_to("/dev/stdout")
    (notes := tmp_path / "notes.md").write_text("Earlier notes\n")
    with notes.open("a") as file:
        subprocess.run([*COMMAND, "export", "-o", name], stdout=file, cwd=tmp_path, check=True)
    assert notes.read_text() == "Earlier notes\n# Title\n"


@pytest.mark.parametrize(
    "text",
    [
        "```python\nx = 1",
        "````\n```\nx\n```\n",
        "~~~\n```",
        "1. Run\n   ```\n   x",
        "> ```\n> x",
        "<!-- a note",
        "<PRE>\nx\n\ny",
        "<?php\necho 1;",
        "<!DOCTYPE html",
        "```\nwhole\n```",
    ],
)
def test_each_turn_of_a_markdown_export_has_its_heading(store, text):
    conversation, leaf = filled(store, text, text, "Last")
    store.change(conversation, leaf=leaf, settings=store.find().settings.replace(system=text))
    exported = as_markdown(store, store.find())
    assert MarkdownIt().render(exported).count("<h2>User</h2>") == 3
    assert exported.count(text) == 3


@pytest.mark.skipif(sys.platform != "linux", reason="limits a process that is running")
def test_quitting_on_a_full_disk_prints_what_was_not_saved():
    def model(prompt):
        resource.prlimit(terminal.process.pid, resource.RLIMIT_FSIZE, (0, 0))
        return ["A thought.", "</think>", "A dear answer."]

    with scripted_model(model) as server, Terminal("--url", server.url) as terminal:
        terminal.expect("Write a message")
        terminal.type("Hello\r")
        terminal.expect("The reply was not saved")
        terminal.type("unsent")
        terminal.expect("unsent")
        terminal.type("\x11")
        assert terminal.process.wait(60) == 1
        terminal.expect("could not be saved")
    printed = terminal.output.rpartition("\x1b[?1049l")[2]
    assert all(text in printed for text in ("A thought.", "A dear answer.", "unsent"))
