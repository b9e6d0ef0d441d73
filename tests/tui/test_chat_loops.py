"""A thought that repeats itself, in the chat."""

import threading

from tests.tui.driver import scripted
from thinkchat.core.prefill import WRAP_UP

ROUND = "Round and round we go again. "


async def test_a_loop_is_wrapped_up_and_can_go_on_afterwards():
    def reply(prompt):
        if WRAP_UP in prompt:
            return ["Wrapped."]
        return [*[ROUND] * 60, "\n</think>\n\n", "By itself."] if ROUND in prompt else [ROUND] * 60

    async with scripted(reply) as ui:
        await ui.send("Hi")
        await ui.see("Wrapped.", "was repeating itself, so it was wrapped up", "[let it go on]")
        await ui.click_on("[let it go on]")
        await ui.see("By itself.", "2/2")
        assert WRAP_UP not in ui.path[-1].reasoning


async def test_the_user_can_let_a_loop_go_on_before_it_is_ended():
    allowed = threading.Event()
    chunks = [*[ROUND] * 35, allowed, *[ROUND] * 90, "\n</think>\n\n", "By itself."]
    async with scripted(lambda _: chunks) as ui:
        await ui.type("Hi")
        await ui.press("enter")
        await ui.see("repeating itself, and will soon be ended")
        await ui.type("/proceed")
        await ui.press("enter")
        allowed.set()
        await ui.see("By itself.")
        assert "repeating itself" not in ui.text
