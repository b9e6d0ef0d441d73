"""Actions that choose the model and its settings."""

import asyncio
import importlib
from dataclasses import replace

from thinkchat import records
from thinkchat.config import remember
from thinkchat.errors import ThinkchatError
from thinkchat.models import catalogue
from thinkchat.text import size_label
from thinkchat.tui.handlers.base import Handler
from thinkchat.tui.screens.form import ask_line
from thinkchat.tui.screens.picker import Choice, Picker, pick_gguf
from thinkchat.turn import Source

_DOWNLOAD, _FILE, _URL = "download", "file", "url"
_WELCOME = "Welcome to thinkchat. Which model do you want to chat with?"


class Backends(Handler):
    async def start(self) -> None:
        source = self.session.settings.source
        if source.remote or source.model or catalogue.default_installed():
            await self.connect()
            await asyncio.to_thread(self._prepare_first_reply)
            return
        self.runner.failure, self.runner.connecting = "No model yet.", False
        self.screen.draw_status()
        if chosen := await self._choose(_WELCOME, []):
            remember(model=chosen.model, url=chosen.url)
            await self._use(chosen)

    def _prepare_first_reply(self) -> None:
        importlib.import_module("thinkchat.chat.generation")
        self.app.painter.prepare()

    async def connect(self) -> None:
        for notice in await self.runner.connect():
            self.app.notify(notice, severity="warning")
        self.runner.warm(self.composer.editor.value)

    async def do_model(self) -> None:
        self.runner.require_idle()
        source = self.session.settings.source
        choices: list[Choice[Source | str]] = []
        if source.remote:
            choices += await self._served(source)
        choices += [
            Choice(self._local(each.name), each.name, size_label(each.size))
            for each in catalogue.installed()
        ]
        choices += [
            Choice(Source(profile=name), f"Profile {name}", profile.url)
            for name, profile in self.session.config.profiles.items()
        ]
        if chosen := await self._choose("Model", choices):
            await self._use(chosen)

    def _local(self, model: str) -> Source:
        current = self.session.settings.source
        return Source(model, gpu_layers=current.gpu_layers, threads=current.threads)

    async def _served(self, server: Source) -> list[Choice[Source | str]]:
        try:
            names = await self.session.models_of(server)
        except ThinkchatError as error:
            self.app.notify(str(error), severity="warning")
            return []
        return [
            Choice(replace(server, model=name), name, server.profile or server.url or "")
            for name in names
        ]

    async def _choose(self, title: str, choices: list[Choice[Source | str]]) -> Source | None:
        if not catalogue.pulled_default():
            label = f"Download {catalogue.DEFAULT_LABEL}"
            choices = [*choices, Choice(_DOWNLOAD, label, catalogue.default_download_note())]
        choices += [
            Choice(_FILE, "Pick a GGUF file…", "A model that is already on this machine"),
            Choice(
                _URL, "Enter a server URL…", "llama-server, Ollama, LM Studio, vLLM and the like"
            ),
        ]
        while choice := await self.app.push_screen_wait(Picker(title, choices)):
            if source := await self._resolve(choice):
                return source
        return None

    async def _resolve(self, choice: Source | str) -> Source | None:
        if choice in (_DOWNLOAD, _FILE):
            from thinkchat.tui.screens.download import DownloadScreen

            picking = (
                pick_gguf(self.app)
                if choice == _FILE
                else self.app.push_screen_wait(DownloadScreen())
            )
            return self._local(str(path)) if (path := await picking) else None
        if isinstance(choice, str):
            url = await ask_line(self.app, "Server", "Base URL", hint="http://localhost:8080")
            if not url:
                return None
            try:
                await self.session.models_of(choice := Source(url=url))
            except ThinkchatError as error:
                self.app.notify(str(error), severity="error")
                return None
        if choice.model or len(served := await self._served(choice)) < 2:
            return choice
        picked = await self.app.push_screen_wait(Picker("Model", served))
        return picked if isinstance(picked, Source) else None

    async def _use(self, source: Source) -> None:
        self.session.configure(replace(self.session.settings, source=source))
        self.session.defaults = replace(self.session.defaults, source=source)
        await self.connect()

    async def do_settings(self) -> None:
        from thinkchat.tui.screens.settings import settings_form

        self.runner.require_idle()
        form = settings_form(self.session.settings, self.session.configure)
        if await self.app.push_screen_wait(form):
            await self.connect()

    def do_make_default(self) -> None:
        self.session.defaults = settings = self.session.settings
        values = records.dump(settings.source) | records.dump(settings.sampling)
        remember(system=settings.system or None, history=settings.history, **values)
        self.app.notify("New conversations will start with these settings.")

    def do_toggle_warm_up(self) -> None:
        config = self.session.config = replace(
            self.session.config, warm_up=not self.session.config.warm_up
        )
        self.runner.warm(self.composer.editor.value)
        remember(warm_up=config.warm_up)
        self.app.notify(f"Warm-up is {'on' if config.warm_up else 'off'}.")
