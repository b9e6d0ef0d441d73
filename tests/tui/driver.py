"""The real app under Textual's pilot."""

import asyncio
import contextlib
import time

from textual.events import Paste

from tests.support.chatting import new_workspace, scripted_model
from thinkchat.core.settings import Source
from thinkchat.tui.app import ThinkchatApp

PATIENCE_S = 90


class Driver:
    def __init__(self, app, pilot):
        self.app, self.pilot, self.workspace = app, pilot, app.workspace
        self.chat, self.composer = app.chat, app.chat.composer
        self.click = pilot.click

    @property
    def session(self):
        return self.workspace.current

    @property
    def rows(self):
        return [strip.text for strip in self.app.screen._compositor.render_strips()]

    @property
    def text(self):
        return "\n".join(self.rows)

    @property
    def path(self):
        return self.session.store.path(self.session.conversation.leaf)

    def style_of(self, word):
        strips = self.app.screen._compositor.render_strips()
        return next(segment.style for strip in strips for segment in strip if word in segment.text)

    async def until(self, condition):
        deadline = time.monotonic() + PATIENCE_S
        while not condition():
            assert self.app._exception is None
            assert time.monotonic() < deadline, self.text
            await asyncio.sleep(0.02)

    async def see(self, *texts):
        await self.until(lambda: all(text in self.text for text in texts))

    async def press(self, *keys):
        for key in keys:
            await self.pilot.press(key)
            await self.pilot.pause()

    async def type(self, text):
        self.app.focused.post_message(Paste(text))
        await self.pilot.pause()

    async def keys(self, text):
        """Typed, where `type` pastes."""
        await self.pilot.press(*text)
        await self.pilot.pause()

    async def settle(self):
        await self.pilot.pause()
        await self.until(lambda: not self.session.live)
        await self.pilot.pause()

    async def send(self, text):
        await self.type(text)
        await self.press("enter")
        await self.settle()

    async def command(self, words):
        await self.press("ctrl+p")
        await self.see("Commands")
        await self.type(words)
        await self.press("enter")

    async def click_on(self, text):
        await self.see(text)
        y, row = [(y, row) for y, row in enumerate(self.rows) if text in row][-1]
        await self.click(offset=(row.index(text), y))
        await self.pilot.pause()


@contextlib.asynccontextmanager
async def running(source, size=(110, 36), **options):
    app = ThinkchatApp(new_workspace(source, **options))
    async with app.run_test(size=size, notifications=True) as pilot:
        await pilot.pause()
        yield Driver(app, pilot)
    app.workspace.store.close()


@contextlib.asynccontextmanager
async def scripted(reply=lambda _: ["thought", "\n</think>\n\n", "Reply."], **options):
    with scripted_model(reply) as server:
        async with running(Source(url=server.url, ctx=10**6), **options) as driver:
            driver.server = server
            await driver.until(lambda: driver.workspace.capabilities)
            yield driver
