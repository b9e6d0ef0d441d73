"""Pastes, attachments and slash commands."""

import threading
from pathlib import Path

import pytest
from textual.events import Key

from tests.tui.driver import scripted
from thinkchat.core.prefill import BASELINE, Preset
from thinkchat.generate.presets import PresetLibrary
from thinkchat.tui.keys import Keymap

LONG = "docker run --env-file @.env image\ncurl -d @./body.json\n" * 500


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path(".env").write_text("KEY=secret")
    Path("src").mkdir()
    Path("src/stats.py").write_text("def mean(): ...\n" * 20)
    Path("src/plot.py").write_text("def plot(): ...\n")


@pytest.mark.parametrize(
    "text", [LONG, "run --env-file @.env now", "curl -d @./body.json"], ids=len
)
@pytest.mark.parametrize("detour", ["none", "draft", "queue", "clipboard", "unfolded"])
async def test_pasted_text_attaches_nothing(text, detour):
    gate = threading.Event()
    gate.set()
    async with scripted(lambda _: gate.wait(60) and ["</think>", "Yes."]) as app:
        await app.send("First")
        await app.type(text)
        if detour == "draft":
            conversation = app.session.conversation
            await app.press("ctrl+n")
            app.workspace.open(conversation)
        elif detour == "queue":
            gate.clear()
            app.workspace.send("Slow", [BASELINE])
            await app.press("enter")
            await app.see("1 queued")
            await app.press("ctrl+b")
            gate.set()
            await app.settle()
        elif detour == "clipboard":
            app.composer.editor.select_all()
            await app.press("ctrl+x")
            assert (app.app.clipboard, app.composer.editor.text) == (text, "")
            await app.press("ctrl+v")
        elif detour == "unfolded":
            await app.command("unfold the pastes")
        await app.see("characters⟧" if text == LONG else text)
        await app.press("enter")
        await app.settle()
        assert app.path[-2].content == text


async def test_a_paste_that_arrives_as_keys_sends_no_file_unseen():
    async with scripted() as app:
        for char in "run @.env":
            app.app.focused.post_message(Key(char, char))
        app.app.focused.post_message(Key("enter", "\r"))
        await app.see("Not sent yet", "+ .env (")
        assert not app.path
        await app.press("enter")
        await app.settle()
        assert "KEY=secret" in app.path[0].content


async def test_a_long_paste_goes_or_stays_whole():
    async with scripted() as app:
        editor = app.composer.editor
        await app.keys("a")
        await app.type(LONG)
        await app.press("backspace")
        assert editor.value == "a"
        await app.press("ctrl+z", "left", "b")
        assert editor.value == "ab" + LONG
        editor.move_cursor((0, 9))
        await app.press("c")
        assert editor.value == "ab" + LONG + "c"
        await app.press("left", "ctrl+w")
        assert editor.value == "abc"


async def test_a_paste_is_still_one_unit_in_a_restored_draft():
    async with scripted() as app:
        editor = app.composer.editor
        await app.send("First")
        await app.keys("@src ")
        for text in (LONG[:3000], " and\x1b ", LONG[:2500]):
            await app.type(text)
        before, conversation = (editor.text, editor.typed), app.session.conversation
        await app.press("ctrl+n")
        app.workspace.open(conversation)
        assert (editor.text, editor.typed) == before
        assert editor.text.count("⟦") == 2


@pytest.mark.parametrize("size", [(80, 24), (40, 10), (24, 8)])
async def test_attachments_that_do_not_fit_are_counted_and_the_editor_stays(size):
    async with scripted(size=size) as app:
        await app.keys("/")
        await app.see("› /apply")
        assert app.composer.editor.region.bottom <= size[1]
        await app.press("backspace")
        await app.keys("@src/plot.py @src/stats.py:1 @src/stats.py:2 @src/stats.py:3 @.env ")
        await app.see("+ 5 files in all", ": src/stats.py:3, .env" * (size[0] == 80))


async def test_a_path_in_brackets_is_attached():
    async with scripted() as app:
        await app.keys("See (@src/plot.py). ")
        await app.see("+ src/plot.py (")


async def test_attachments_are_shown_with_their_size_and_can_be_removed():
    async with scripted() as app:
        await app.keys("@src @src/stats.py:1-4 @.env @src/stat.py ")
        await app.see("+ src (2 files, ~84 tokens) ✕", "+ src/stats.py:1-4 (~16 tokens)")
        await app.see("Did you mean src/stats.py?")
        await app.click_on("✕")
        await app.see(".env is not attached")
        await app.press("f7")
        await app.see("[x] src/plot.py", "[ ] .env")
        await app.press("down", "enter", "escape")
        await app.see("+ src (1 file, ~4 tokens, 1 left out)")
        await app.press("enter")
        await app.settle()
        sent = app.path[0].content
        assert (sent.count("def plot"), sent.count("def mean"), "secret" in sent) == (1, 4, False)
        assert "not attached" not in app.text


@pytest.mark.parametrize(
    "text",
    ["/etc/hosts is empty", "/tmp", "/new is a folder", " /new", "/ 2", "/models returns 404"],
)
async def test_a_message_that_only_starts_like_a_command_is_sent(text):
    async with scripted() as app:
        await app.send(text)
        assert app.path[0].content == text


async def test_a_preset_that_was_written_after_the_start_can_be_picked():
    async with scripted() as app:
        PresetLibrary().save(Preset("late", budget=7))
        await app.send("/preset late")
        assert app.composer.preset.budget == 7


async def test_slash_commands():
    async with scripted() as app:
        await app.send("/system Be brief.\nAlways.")
        await app.send("/budget 200")
        await app.send("/preset plan")
        await app.see("budget 200", "plan")
        await app.send("Hello")
        await app.send("/retry")
        reply = app.path[1].reply
        assert (reply.settings.system, app.session.budget) == ("Be brief.\nAlways.", 200)
        assert [each.reply.preset.name for each in app.session.store.tree(app.session.id)[1:]] == [
            "plan",
            "",
        ]
        await app.send("/export chat.md")
        await app.see("Wrote")
        assert "Hello" in Path("chat.md").read_text()
        await app.send("/budget off")
        assert app.session.budget is None
        await app.send("/theme paper")
        await app.until(lambda: app.app.theme == "paper")
        await app.send("/export chat.json")
        await app.send("/import chat.json")
        await app.see("Imported")
        await app.send("/new")
        assert (app.path, app.composer.editor.value) == ([], "")
        await app.send("/help")
        await app.see("In the editors")


async def test_slash_commands_are_completed():
    async with scripted() as app:
        await app.keys("/re")
        await app.see("› /reattach", "/rename [TITLE]", "/retry")
        await app.press("down", "down", "tab")
        assert app.composer.editor.value == "/retry"
        app.composer.editor.value = ""
        await app.keys("/pr")
        await app.press("tab", "d", "enter")
        assert (app.composer.preset.name, app.composer.editor.value) == ("debug", "")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("/modle small", "Did you mean /model?"),
        ("/budget lots", "A budget is a number"),
        ("/preset nope", "There is no preset nope"),
        ("/retry", "There is no message yet"),
        ("/theme nope", "There is no theme nope"),
        ("/import nope.json", "nope.json"),
    ],
)
async def test_a_wrong_command_is_explained_and_stays_in_the_editor(text, message):
    async with scripted() as app:
        await app.send(text)
        await app.see(message)
        await app.until(lambda: app.composer.editor.value == text)
        assert not app.path


async def test_every_slash_command_is_an_action_that_the_chat_can_do():
    actions = [each for each in Keymap({}).actions.values() if each.slash]
    wanted = {"/model", "/preset", "/system", "/budget", "/new", "/retry", "/export", "/help"}
    assert wanted <= {each.slash for each in actions}
    async with scripted() as app:
        assert all(app.app.command(each.name) for each in actions)


async def test_undo_and_redo_of_lines_that_need_a_scrollbar():
    lines = "\n".join(f"line {number}" for number in range(18))
    async with scripted() as ui:
        editor = ui.composer.editor
        editor.insert(lines)
        await ui.until(lambda: editor.show_vertical_scrollbar)
        await ui.press("ctrl+z")
        assert editor.value == ""
        await ui.press("ctrl+y")
        assert editor.value == lines
