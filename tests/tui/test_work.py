"""A day's work in the chat: commands, files, documents and tools."""

import asyncio
import contextlib
from pathlib import Path

import pytest
from textual import events

from tests.support import documents as made
from tests.support.chatting import scripted_model, thinks_then_answers
from tests.support.scripted_server import ScriptedServer, chat_stream, model_list
from tests.support.templates import PLAIN
from tests.support.tools import FAULTY, call, calling_model, calls_made, servers_file, stepping
from tests.tui.driver import running, scripted
from thinkchat.core.settings import Source
from thinkchat.tools.config import user_file

BUGGY = "def mean(values):\n    return sum(values) / (len(values) - 1)\n\n\nprint(mean([4]))\n"
FIX = "It divides wrongly.\n```python\ndef mean(values):\n    return sum(values) / len(values)\n```"


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    (tmp_path / "work").mkdir()
    monkeypatch.chdir(tmp_path / "work")
    monkeypatch.setenv("SHELL", "/bin/sh")
    Path("stats.py").write_text(BUGGY)


async def run(driver, line):
    await driver.keys(f"!{line}")
    await asyncio.sleep(0.15)
    await driver.press("enter")


async def attach(driver, text, *shown):
    await driver.keys(text)
    await driver.see(*shown)
    await driver.press("enter")
    await driver.settle()


async def test_a_bug_is_found_fixed_and_rerun_without_leaving_the_chat():
    async with scripted(thinks_then_answers("Hm.", FIX)) as driver:
        await run(driver, "python3 stats.py")
        await driver.see("(exit status 1)", "ZeroDivisionError")
        await attach(driver, "Fix @stats.py ", "+ stats.py")
        assert "ZeroDivisionError" in driver.path[0].content and BUGGY in driver.path[0].content
        await driver.press("up", "w")
        await driver.see("stats.py, in place: +1 −1", "+    return sum(values) / len(values)")
        assert Path("stats.py").read_text() == BUGGY
        await driver.press("enter")
        await run(driver, "!")
        await driver.see("(exit status 0)", "│ 4.0")
        await driver.send("/unapply")
        assert Path("stats.py").read_text() == BUGGY and driver.composer.editor.outputs


async def test_an_edit_made_while_the_diff_is_open_gives_a_new_diff():
    async with scripted(thinks_then_answers("Hm.", FIX)) as driver:
        await driver.send("Fix it.")
        await driver.send("/apply stats.py")
        await driver.see("+1 −1")
        Path("stats.py").write_text(mine := BUGGY.replace("- 1", "- 2"))
        await driver.press("enter")
        await driver.see("nothing was written", "(len(values) - 2)")
        assert Path("stats.py").read_text() == mine


async def test_pasted_text_and_the_models_words_never_run():
    async with scripted(thinks_then_answers("!touch ran", "!touch ran")) as driver:
        await driver.send("!touch ran")
        assert [node.content for node in driver.path] == ["!touch ran"] * 2
        await driver.keys("!")
        await asyncio.sleep(0.15)
        await driver.send("touch ran")
        await driver.see("Run this command?")
        await driver.press("enter", "y", "escape", "ctrl+u")
        for key, character in [
            *zip(["exclamation_mark", *"ls"], "!ls", strict=True),
            ("enter", "\r"),
        ]:
            driver.app.post_message(events.Key(key, character))
        await driver.see("Run this command?")
        assert not Path("ran").exists() and not driver.composer.editor.outputs
        await driver.press("ctrl+s")
        await driver.see("Output of `ls`")


async def test_comparing_sends_no_command_and_retrying_keeps_the_output_that_waits():
    async with scripted() as driver:
        await run(driver, "echo one")
        await attach(driver, "", "│ one")
        await run(driver, "echo two")
        await driver.see("│ two")
        await driver.press("ctrl+r")
        await driver.settle()
        await driver.keys("!echo key")
        await driver.press("ctrl+s")
        await driver.see("This is a shell command", "│ two")
        assert len(driver.session.store.tree(driver.session.id)) == 3


async def test_a_command_is_stopped_by_escape_and_its_output_is_in_the_draft():
    async with scripted() as driver:
        await run(driver, "echo begun; sleep 1000")
        await driver.see("Running echo", "│ begun")
        await driver.press("escape")
        await driver.see("stopped by the user")
    async with scripted() as driver:
        await driver.see("stopped by the user")
        await driver.press("enter")
        await driver.settle()
        assert driver.path[0].attachments[0].content == "begun"


async def test_attachments_are_one_line_each_and_a_changed_one_is_attached_again_by_one_key():
    made.write_invoice("invoice.pdf")
    made.write_notes("notes.docx")
    async with scripted(size=(80, 24)) as driver:
        await attach(driver, "@stats.py @invoice.pdf @notes.docx ", "3 pages", "as text")
        await driver.see("▸ stats.py · 5 lines", "▸ invoice.pdf", "▸ notes.docx")
        assert "def mean" not in driver.text and "Invoice 2041" in driver.path[0].content
        await driver.until(lambda: not driver.chat.hint.display)
        await driver.pilot.pause()
        await driver.click_on("▸ stats.py")
        await driver.press("pageup")
        await driver.see("def mean")
        Path("stats.py").write_text("fixed = True\n")
        await driver.see("5 lines · changed on disk", "Changed on disk: stats.py")
        await driver.press("alt+a")
        await attach(driver, "", "+ stats.py")
        assert driver.path[2].attachments[0].content == "fixed = True"
        await driver.until(lambda: "Changed on disk:" not in driver.text)


async def test_three_refused_attachments_give_one_message():
    for name in "abc":
        Path(f"{name}.bin").write_bytes(b"\x89ELF\0\0")
    async with scripted(size=(80, 24)) as driver:
        await attach(driver, "@a.bin @b.bin @c.bin ", "c.bin is a binary")
        await driver.press("enter", "enter")
        await driver.see("Not sent.")
        assert driver.text.count("Cannot attach a.bin") == 1 and not driver.app.standing_notices


async def test_at_80_by_24_the_figures_that_exist_are_whole_and_a_replys_keys_can_be_found():
    usage = {"prompt_tokens": 12_345, "completion_tokens": 2}
    routes = {"/v1/models": model_list("m", context_length=131_072)}
    routes["/v1/chat/completions"] = chat_stream("Hello.", usage=usage)
    with ScriptedServer(routes) as server:
        async with running(Source(url=server.url), size=(80, 24)) as driver:
            await driver.see("/131,072")
            assert "evaluated" not in driver.text and "first token" not in driver.text
            await driver.send("Hi")
            await driver.see("context 12,347/131,072")
            await driver.press("up")
            assert all(key in driver.rows[-1] for key in ("y copy", "m think more", "o tokens"))
            await driver.press("ctrl+l")
            await driver.see(f":{driver.path[-1].created // 60 % 60:02.0f} Hi")


@contextlib.asynccontextmanager
async def calling(*steps, **options):
    with calling_model(stepping(*steps, "Done.")) as server:
        async with running(Source(url=server.url), **options) as driver:
            yield driver


async def decide(driver, key):
    await driver.see("Run act?")
    await driver.until(lambda: not driver.app.screen.has_class("deaf"))
    await driver.press(key)


async def test_a_call_shows_all_its_arguments_waits_for_any_window_and_folds_away():
    servers_file(user_file())
    long = "\n".join(f"line {number}" for number in range(8)) + "\x1b[2J"
    async with calling(call("act", how=long), call("act", how="second")) as driver:
        await driver.until(lambda: driver.workspace.toolbox.offered)
        await driver.send("Go.")
        await driver.see("Run act?", "line 0", "line 7␛[2J")
        await driver.press("enter", "escape")
        await driver.see("act waits for you")
        async with running(driver.session.settings.source) as later:
            later.workspace.open(later.workspace.store.find())
            await decide(later, "y")
            await later.see("how: second")
            await decide(later, "n")
            await later.see("Done.", "▸ Result of act · 8 lines · did line 0")
    assert calls_made()[0] == "line" and "second" not in calls_made()


async def test_the_fourth_choice_goes_back_into_the_thought():
    servers_file(user_file())
    async with calling(call("act", how="rashly")) as driver:
        await driver.until(lambda: driver.workspace.toolbox.offered)
        await driver.send("Go.")
        await decide(driver, "t")
        await driver.see("At the end of the thought")
        await driver.send("Look first.")
        await driver.see("Run act?")
        assert driver.path[1].thought.text_by("user").strip() == "Look first."
        assert len(driver.session.siblings(driver.path[1])) == 2 and calls_made() == []


async def test_a_sentence_typed_into_the_dialog_decides_nothing():
    servers_file(user_file())
    async with calling(call("act", how="rashly")) as driver:
        await driver.until(lambda: driver.workspace.toolbox.offered)
        await driver.send("Go.")
        await decide(driver, "up")
        for letter in "Okay":
            driver.app.post_message(events.Key(letter, letter))
        await driver.pilot.pause()
        assert "Run act?" in driver.text and driver.session.waiting_call()


async def test_a_projects_servers_start_once_the_user_has_seen_and_trusted_them():
    servers_file(".mcp.json", faulty=FAULTY | {"env": {"GIVEN": "${HOME}"}})
    async with calling(call("act", how="once")) as driver:
        await driver.see(".mcp.json names 1 MCP server")
        assert not driver.workspace.toolbox.starting
        await driver.send("/tools")
        await driver.see("Trust .mcp.json?", "faulty_mcp.py", "with GIVEN=${HOME}")
        await driver.press("ctrl+s")
        await driver.send("Go.")
        await decide(driver, "a")
        await driver.see("Done.")
        await driver.send("/tools")
        await driver.see("always  act")
        await driver.press("enter")
        await driver.see("ask     act")
        await driver.press("x")
        assert driver.workspace.toolbox.offered is None


async def test_a_model_that_takes_no_tools_still_chats():
    servers_file(user_file())
    with scripted_model(thinks_then_answers("Hm.", "Plain.")) as server:
        server.routes["/props"]["chat_template"] = PLAIN.read_text()
        async with running(Source(url=server.url)) as driver:
            await driver.until(lambda: driver.workspace.toolbox.offered)
            await driver.send("Go.")
            await driver.see("Plain.", "takes no tools")
