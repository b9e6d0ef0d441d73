"""Random keys, pastes, clicks and resizes while replies stream.

For a long run: THINKCHAT_RANDOM_SEEDS=40 THINKCHAT_RANDOM_STEPS=600 make test ARGS="-k random_use"
"""

import asyncio
import os
import random
import time
from pathlib import Path

import pytest
from textual import events
from textual.geometry import Size

from tests.support.chatting import configure, sampled
from tests.tui.driver import scripted
from thinkchat.core.prefill import CUE, Preset, Rule
from thinkchat.tui.keys import Keymap

SEEDS = int(os.environ.get("THINKCHAT_RANDOM_SEEDS", "3"))
STEPS = int(os.environ.get("THINKCHAT_RANDOM_STEPS", "250"))
ACTIONS = Keymap({}).actions.values()
KEYS = [key for each in ACTIONS for key in each.keys] + ["enter", "escape", "up"] * 8
KEYS += ["tab", "shift+tab", "backspace", "home", "end", "ctrl+z", "ctrl+w", "ctrl+c", "@", "/"]
KEYS += ["ctrl+@", "ctrl+space", "tab", "tab", "g", "down"]
PASTES = ["Hello", "a\nb", "界 \x1b[31m [bold] \u202e", "@notes.txt", "x " * 15_000, "17*23", "200"]
COMMANDS = [each.slash for each in ACTIONS if each.slash]
PIECES = [
    "word ",
    "\n\n",
    "$x^2$ ",
    r"\[\frac{1}{2}\]",
    "```py\nx",
    "\n```\n",
    "| a | b |\n|-|-|\n",
]
PIECES += ["- item\n", "界", "**", r"\boxed{"]


def replies(seed):
    chance = random.Random(seed)

    def reply(prompt):
        thought, answer = (chance.choices(PIECES, k=chance.randrange(40)) for _ in range(2))
        texts = [*thought, "\n</think>\n\n", *answer]
        texts = [chance.choice(PIECES), "}"] if prompt.endswith(CUE) else texts
        tokens = (
            sampled(each, 1 - chance.random(), (chance.choice(PIECES), 0.1)) for each in texts
        )
        return [part for each in tokens for part in (each, 0.01)]

    return reply


def post(app, event):
    """As the driver does: with no wait for the event before it."""
    event.set_sender(app)
    app.post_message(event)


def act(app, chance):
    roll = chance.random()
    if roll < 0.62:
        key = chance.choice(KEYS)
        post(app, events.Key(key, key if len(key) == 1 else None))
    elif roll < 0.78:
        post(app, events.Paste(chance.choice(PASTES)))
    elif roll < 0.86 and app.chat.composer.editor.has_focus and app.screen is app.chat:
        app.chat.composer.editor.value = chance.choice([*COMMANDS, *["Hello"] * 20])
        post(app, events.Key("enter", "\r"))
    elif roll < 0.88 and app.chat.composer.is_steering and app.screen is app.chat:
        app.chat.set_focus(app.chat.composer.line)
        app.chat.composer.line.value = chance.choice(PASTES)
        post(app, events.Key("enter", "\r"))
    elif roll < 0.94:
        x, y = chance.randrange(app.size.width), chance.randrange(1, max(2, app.size.height))
        for kind in (events.MouseDown, events.MouseUp):
            post(app, kind(None, x, y, 0, 0, 1, False, False, False, x, y))
    else:
        size = Size(chance.choice([1, 7, 25, 41, 80, 160]), chance.choice([1, 4, 12, 24, 50]))
        app._driver._size = size
        post(app, events.Resize(size, size))


@pytest.mark.parametrize("seed", range(SEEDS))
async def test_random_use_crashes_nothing(seed, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("thinkchat.tui.desktop.copy_locally", lambda text: None)
    Path("notes.txt").write_text("Notes.")
    chance = random.Random(seed)
    async with scripted(replies(seed)) as driver:
        app = driver.app
        app.commands = app.commands | {"quit": lambda: None}
        # These two could turn the chat to a download, or to a server that is not the test's own.
        app.chat.commands.update(model=lambda *_: None, settings=lambda: None)
        if seed % 2:
            monkeypatch.setattr("thinkchat.generate.probes._GAP", 1)
            monkeypatch.setattr("thinkchat.generate.probes.SHARE_WHEN_WATCHING", 100)
            configure(driver.workspace, probes=True, logprobs=2)
        if seed % 3 == 2:
            rules = Rule("word word", write="other"), Rule(after=9, times=2, write="So")
            driver.composer.preset = Preset(rules=rules, avoid=("item",))
            await driver.press("ctrl+k")
        await driver.send("Hello")
        for _ in range(STEPS):
            act(app, chance)
            if chance.random() < 0.7:  # The rest come in bursts.
                await asyncio.sleep(chance.choice([0.005, 0.03, 0.1]))
            assert app._exception is None
        await driver.pilot.resize_terminal(110, 36)
        deadline = time.monotonic() + 60
        while len(app.screen_stack) > 1 or driver.session.live:
            assert time.monotonic() < deadline, driver.text
            await driver.press("escape")
        await driver.press("ctrl+n")
        await driver.see("New conversation")
        driver.workspace.store.database.verify()


async def test_the_mouse_may_meet_a_message_that_was_just_removed():
    async with scripted() as driver:
        app = driver.app
        await driver.send("Hello")
        y = next(y for y, row in enumerate(driver.rows) if "Reply." in row)
        x = driver.rows[y].index("Reply.")

        def mouse(kind):
            return app.on_event(kind(None, x, y, 0, 0, 1, False, False, False, x, y))

        with app.batch_update():  # No layout yet.
            widget, _ = app.get_widget_at(x, y)
            await widget.remove()
            assert app.get_widget_at(x, y)[0] is widget
            await mouse(events.MouseDown)
        await mouse(events.MouseUp)
        await driver.send("Again")
        await driver.see("Again")


@pytest.mark.parametrize(("command", "row"), [("/search Reply", "Reply."), ("/theme", "light")])
async def test_a_list_may_have_no_room_for_its_text(command, row):
    async with scripted() as driver:
        await driver.send("Hello")
        await driver.type(command)
        await driver.press("enter")
        for size in [*((width, 24) for width in range(9, 0, -1)), (80, 1), (80, 4)]:
            await driver.pilot.resize_terminal(*size)
            await driver.press("pagedown", "pageup")
        await driver.pilot.resize_terminal(110, 36)
        await driver.see(row, "esc ✕")
