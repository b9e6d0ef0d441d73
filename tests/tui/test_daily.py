"""The source key, deleting, the search view, and windows of any size."""

import pytest
from textual.notifications import Notification
from textual.widgets._toast import Toast

from tests.tui.driver import scripted

MATHS = [r"So $x^2$ and 17*23*2.", "\n</think>\n\n", r"**It** is \(\frac{a+1}{2}\) in __init__.py."]


@pytest.mark.parametrize("key", ["enter", "ctrl+s"])
async def test_one_key_shows_the_source_and_copying_gives_it(key):
    async with scripted(lambda _: MATHS) as app:
        await app.type("Is 2*3*4 $x^2$?")
        await app.press(key)
        await app.settle()
        await app.see("Is 2*3*4 $x^2$?", "So x² and 17*23*2.", "It is (a + 1)/2 in __init__.py.")
        await app.press("f6")
        await app.see(MATHS[0], MATHS[2])
        await app.press("f6")
        await app.see("It is (a + 1)/2")
        if key == "enter":
            await app.press("up", "y")
            assert app.app.clipboard == MATHS[2]


async def test_deleting_a_message_or_a_branch_can_be_undone():
    async with scripted() as app:
        for text in ("Apple", "Banana", "Cherry"):
            await app.send(text)
        whole = app.path
        await app.press(*["up"] * 4, "d")
        await app.until(lambda: "Banana" not in app.text)
        assert [node.id for node in app.path] == [node.id for node in whole[:2] + whole[3:]]
        await app.press("x")
        await app.see("Deleted 3 messages")
        assert "Cherry" not in app.text
        await app.press("up", "x")
        await app.see("You write into the model's thought")
        for _ in range(3):
            await app.press("escape")
            await app.send("/undo")
        await app.see("Banana")
        assert app.path == whole


async def test_two_deletions_in_one_burst_delete_once():
    async with scripted() as app:
        await app.send("Apple")
        whole = app.path
        await app.press("up")
        for _ in range(2):
            app.app.do("delete_message")
        await app.press("u")
        await app.see("Brought back", "Reply.")
        assert app.path == whole


async def test_deleting_by_command_leaves_the_keys_with_the_editor():
    async with scripted() as app:
        await app.send("Apple")
        for command in ("/delete", "/undo"):
            await app.send(command)
            await app.keys("dux")
            assert app.composer.editor.value == "dux"
            app.composer.editor.value = ""
        assert len(app.path) == 2


async def test_search_shows_the_context_and_jumps_to_the_word():
    thought = "\n".join([*["before"] * 80, "with some Öl in the pan", *["after"] * 80])
    async with scripted(lambda _: [thought, "\n</think>\n\n", "Fry it."]) as app:
        await app.send("Über das Kochen")
        first = app.session.id
        await app.press("ctrl+n", "ctrl+f")
        await app.type("öL")
        await app.see("Über das Kochen · reasoning", "before with some Öl in the pan after")
        await app.press("enter")
        await app.until(lambda: len(app.app.screen_stack) == 1)
        await app.see("with some Öl in the pan")
        assert app.session.id == first
        assert app.style_of("Öl").reverse
        await app.press("ctrl+n", "ctrl+f")
        await app.type("kochen")
        await app.press("enter")
        await app.until(lambda: app.chat.messages.selected)
        assert app.chat.messages.chosen.node.role == "user"


async def test_at_80_by_24_six_rows_are_not_conversation():
    async with scripted(size=(80, 24)) as app:
        await app.send("Hello")
        assert app.chat.messages.outer_size.height >= 18
        await app.press("tab")
        await app.see("Start of the answer", "closed")


async def test_any_size_works():
    async with scripted(size=(41, 12)) as app:
        await app.send("Hello")
        await app.see("Reply.")
        await app.type("Still 界 here")
        for size in [(1, 1), (2, 50), (9, 3), (20, 8), (38, 24), (41, 40), (300, 2), (80, 24)]:
            await app.pilot.resize_terminal(*size)
            for key in ("f1", "f2", "f3", "f4", "f8", "ctrl+f", "ctrl+l", "ctrl+p"):
                await app.press(key, "escape")
        await app.see("Reply.", "Still 界 here")


async def test_a_toast_whose_time_is_up_before_it_shows_goes_away():
    async with scripted() as ui:
        toast = Toast(Notification("Late", timeout=1, raised_at=0))
        timer = toast.set_timer(-0.5, pause=True)
        timer.stop()
        assert not timer._skip  # If it skipped, this test would hang instead of failing.
        await ui.app.screen.mount(toast)
        await ui.until(lambda: not toast.is_attached)


async def test_a_one_shot_timer_fires_even_if_its_time_has_passed():
    async with scripted() as ui:
        fired = []
        ui.app.screen.set_timer(1e-9, lambda: fired.append(True))
        await ui.until(lambda: fired)
        assert fired == [True]
