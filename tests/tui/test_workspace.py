"""Several conversations at once, the queue, and other processes, as the user sees them."""

import ast
import asyncio
import threading
from pathlib import Path

from textual import events

import thinkchat.tui
from tests.backends.remote.support import RAW
from tests.support.chatting import embedded, say, workspace_on
from tests.support.chatting import thinkchat as command
from tests.support.scripted_server import completion, sse
from tests.support.servers import llama_server
from tests.support.templates import THINKING
from tests.tui.driver import running, scripted
from thinkchat.core.config import config_path
from thinkchat.core.prefill import Prefill, Preset
from thinkchat.core.settings import Source
from thinkchat.generate.policies import TURN_CLOSING
from thinkchat.support.files import write_text

COUNTING = Preset(prefill=Prefill("1, 2, 3, 4, 5, 6, 7,"))


async def test_two_conversations_write_at_once_and_the_list_shows_it(smollm2):
    async with running(embedded(smollm2), temperature=0) as ui:
        for text in ("Count to 500.", "Count to 600."):
            await ui.press("ctrl+n")
            ui.composer.preset = COUNTING
            await ui.type(text)
            await ui.press("enter")
            await ui.see("9, 10")
        await ui.see("1 more writing")
        await ui.press("ctrl+l")
        await ui.see("● Count to 500.", "● Count to 600.")
        await ui.press("down", "enter")
        await ui.see("≡ Count to 500.", "Thinking…")
        await ui.press("escape")
        await ui.see("Stopped.")
        await ui.press("ctrl+l")
        await ui.until(lambda: "● Count to 600." in ui.text and "● Count to 500." not in ui.text)


async def test_a_message_is_queued_taken_back_and_sent():
    gate = threading.Event()
    async with scripted(lambda prompt: gate.wait(60) and ["</think>", "Reply."]) as ui:
        for text in ("One", "Two", "Thre"):
            await ui.type(text)
            await ui.press("enter")
        await ui.see("2 queued", "sent when the reply ends", "Thre")
        await ui.press("up")
        await ui.see("1 queued")
        await ui.press("e", "enter")
        gate.set()
        await ui.until(lambda: ui.text.count("Reply.") == 3)
        assert [each.content for each in ui.path[::2]] == ["One", "Two", "Three"]
        assert "queued" not in ui.text


async def test_reading_a_conversation_loads_no_model_until_a_key_is_typed(hybrid, dense):
    async with workspace_on(embedded(dense), max_tokens=2) as earlier:
        await say(earlier, "An old question")
    async with running(embedded(hybrid)) as ui:
        await ui.until(lambda: ui.workspace.capabilities)
        await ui.press("ctrl+l", "enter", "up", "up", "escape")
        await ui.see("An old question", "tiny-dense")
        await ui.pilot.pause()
        assert (ui.workspace.capabilities, ui.workspace.warmup.working) == (None, False)
        await ui.press("x")
        await ui.until(lambda: ui.workspace.capabilities)
        assert ui.workspace.capabilities.model == "tiny-dense"


async def test_two_compare_keys_in_one_burst_make_one_comparison():
    async with scripted() as ui:
        await ui.type("Hi")
        for _ in range(2):
            ui.app.post_message(events.Key("ctrl+s", None))
        await ui.see("Compare  Hi", "Reply.")
        await ui.settle()
        assert (len(ui.app.screen_stack), len(ui.session.store.tree(ui.session.id))) == (2, 3)


async def test_warm_up_that_was_off_at_launch_can_be_turned_on(smollm2):
    write_text(config_path(), "warm_up = false")
    with llama_server("9222", smollm2, THINKING) as url:
        async with running(Source(url=url), temperature=0, max_tokens=4) as ui:
            await ui.send("Name a river.")
            await ui.send("And a lake.")
            assert not ui.path[-1].reply.usage.warmed
            await ui.command("warm-up")
            await ui.until(lambda: ui.workspace.config.warm_up and not ui.workspace.warmup.working)
            await ui.send("And a sea.")
            assert ui.path[-1].reply.usage.warmed > 0


async def test_a_turn_from_the_command_line_appears():
    async with scripted() as ui:
        await ui.send("One")
        await asyncio.to_thread(command, "ask", "--conversation", ui.session.id[:6], "From a shell")
        await ui.until(lambda: "From a shell" in ui.text and ui.text.count("Reply.") == 2)
        assert "Interrupted" not in ui.text


async def test_each_author_keeps_a_look_of_their_own_through_continuing():
    replies = iter([sse(completion(" modelled"), 60), [" further"], ["Answered."]])
    async with scripted(lambda prompt: next(replies) if "typed" in prompt else [""]) as ui:
        ui.composer.preset = Preset(prefill=Prefill("typed"))
        await ui.type("Hi")
        await ui.press("enter")
        await ui.see("modelled")
        await ui.press("escape")
        await ui.click_on("[continue]")
        await ui.see("Answered.", "closed by thinkchat")
        typed, earlier, later, ours = map(
            ui.style_of, ("typed", "modelled", "further", TURN_CLOSING[:10])
        )
        assert earlier == later
        assert len({each.bgcolor for each in (typed, earlier, ours)}) == 3
        assert len([body for body in ui.server.bodies(RAW) if "typed" in str(body)]) == 3


def test_only_one_module_imports_textuals_private_parts():
    def names(node):
        if isinstance(node, ast.ImportFrom) and node.module.startswith("textual"):
            return [*node.module.split("."), *(alias.name for alias in node.names)]
        return []

    users = {
        path.name
        for path in Path(thinkchat.tui.__file__).parent.rglob("*.py")
        for node in ast.walk(ast.parse(path.read_text()))
        if any(name.startswith("_") for name in names(node))
    }
    assert users == {"internals.py"}
