import asyncio
from pathlib import Path

import psutil
import pytest

from tests.support.chatting import until
from thinkchat.chat import shell
from thinkchat.chat.shell import ShellCommand


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("SHELL", "/bin/sh")


async def run(line):
    return await ShellCommand(line).run(lambda: None)


def is_gone(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


async def test_both_streams_and_the_status_are_attached(tmp_path):
    output = await run(line := "pwd; echo oops >&2; cat; exit 3")
    assert output.name == f"Output of `{line}` (exit status 3)"
    assert output.content == f"{tmp_path}\noops"


async def test_colours_progress_and_binary_bytes_become_plain_text():
    output = await run(r"printf '\033[31mred\033[0m\r\n1%%\r100%%\n\377\000```\n'")
    assert output.content == "red\n100%\n\ufffd\ufffd```"


async def test_long_output_keeps_its_start_and_end_and_endless_output_is_stopped(monkeypatch):
    text = (await run("seq 200000")).content
    assert text.startswith("1\n2\n") and text.endswith("\n200000")
    assert "characters left out" in text and len(text) < shell.HEAD + shell.TAIL + 100
    monkeypatch.setattr(shell, "ENDLESS", 10**6)
    assert (await run("yes")).name.endswith("(stopped after 1 MB of output)")


@pytest.mark.parametrize("how", ["stop", "cancel"])
async def test_stopping_ends_its_children_even_if_they_ignore_the_signal(how):
    command = ShellCommand("trap '' INT TERM; sleep 1000 & echo $!; wait")
    running = asyncio.create_task(command.run(lambda: None))
    await until(lambda: command.output)
    command.stop() if how == "stop" else running.cancel()
    await asyncio.wait([running])
    await until(lambda: is_gone(int(command.output)))
    assert running.cancelled() or running.result().name.endswith("(stopped by the user)")


async def test_a_job_in_the_background_does_not_hold_the_command_up():
    output = await run("(while [ ! -e done ]; do sleep 0.05; done) & echo started")
    Path("done").touch()
    assert output.content == "started"
