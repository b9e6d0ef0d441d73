"""However the app is asked to end, it saves and gives the terminal back."""

import os
import pty
import signal
import subprocess
import termios
from contextlib import suppress
from functools import partial

import pytest

from tests.support.chatting import COMMAND, scripted_model
from tests.support.scripted_server import HANG
from tests.support.terminal import Terminal, wait_for

MODES = {
    "\x1b[?1049h": "\x1b[?1049l",
    "\x1b[?1000h": "\x1b[?1000l",
    "\x1b[?1003h": "\x1b[?1003l",
    "\x1b[?1006h": "\x1b[?1006l",
    "\x1b[?2004h": "\x1b[?2004l",
    "\x1b[?25l": "\x1b[?25h",
    "\x1b[>29u": "\x1b[<u",
}


def unending_reply():
    return scripted_model(lambda _: ["Half a thought ", HANG])


def assert_restored(terminal, number):
    assert terminal.process.wait(60) == 128 + number, terminal.output[-3000:]
    terminal.expect("\x1b[?1004l")
    for on, off in MODES.items():
        assert terminal.output.rindex(off) > terminal.output.rindex(on)
    assert termios.tcgetattr(terminal._master)[3] & termios.ECHO
    assert "Traceback" not in terminal.output


def assert_saved(store):
    (conversation,) = store.conversations()
    _, reply = store.tree(conversation.id)
    assert "Half a thought" in reply.reasoning + reply.content
    assert store.draft(conversation.id).typed.text == "unsent"


@pytest.mark.parametrize("name", ["SIGTERM", "SIGHUP", "SIGINT", "SIGQUIT"])
def test_a_signal_saves_and_restores(store, name):
    with unending_reply() as server, Terminal("--url", server.url) as terminal:
        terminal.expect("Write a message")
        terminal.type("hello\r")
        terminal.expect("Half a thought")
        terminal.type("unsent")
        terminal.expect("unsent")
        terminal.process.send_signal(signal.Signals[name])
        assert_restored(terminal, signal.Signals[name])
    assert_saved(store)


def test_a_signal_during_launch():
    with unending_reply() as server, Terminal("--url", server.url) as terminal:
        terminal.expect("\x1b[?1049h")
        terminal.process.terminate()
        assert_restored(terminal, signal.SIGTERM)


@pytest.mark.parametrize("signalled", [True, False])
def test_closing_the_window_saves(store, signalled):
    master, slave = pty.openpty()
    os.set_blocking(master, False)
    shown = bytearray()

    def has_shown(text):
        with suppress(BlockingIOError):
            shown.extend(os.read(master, 65536))
        return text in shown

    with unending_reply() as server:
        streams = dict.fromkeys(["stdin", "stdout", "stderr"], slave)
        process = subprocess.Popen([*COMMAND, "--url", server.url], **streams)
        try:
            for awaited, keys in ((b"a message", b"hello\r"), (b"Half", b"unsent")):
                wait_for(partial(has_shown, awaited))
                os.write(master, keys)
            wait_for(partial(has_shown, b"unsent"))
            os.close(master)
            if signalled:
                process.send_signal(signal.SIGHUP)
            assert process.wait(30) == 128 + signal.SIGHUP
        finally:
            process.kill()
            process.wait()
            os.close(slave)
    assert_saved(store)


def test_an_interrupt_in_the_external_editor_is_not_for_the_app(monkeypatch):
    monkeypatch.setenv("VISUAL", """sh -c 'kill -INT $PPID; echo edited > "$0"'""")
    with unending_reply() as server, Terminal("--url", server.url) as terminal:
        terminal.expect("Write a message")
        terminal.type("\x1b[24~")
        terminal.expect("edited")
        terminal.quit()


def test_a_signal_waits_for_the_external_editor_and_keeps_its_text(monkeypatch):
    monkeypatch.setenv("VISUAL", """sh -c 'kill -TERM $PPID; echo edited > "$0"'""")
    with unending_reply() as server:
        with Terminal("--url", server.url) as terminal:
            terminal.expect("Write a message")
            terminal.type("\x1b[24~")
            assert terminal.process.wait(60) == 128 + signal.SIGTERM
        with Terminal("--url", server.url) as terminal:
            terminal.expect("edited")
