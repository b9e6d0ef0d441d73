"""Commands that choose the model and its settings."""

import asyncio
import gc
import importlib
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import TYPE_CHECKING

from thinkchat.chat.workspace import Workspace
from thinkchat.core.config import remember
from thinkchat.core.settings import Source
from thinkchat.models import catalogue
from thinkchat.support import records
from thinkchat.support.errors import ThinkchatError
from thinkchat.support.text import size_label
from thinkchat.tui.host import Commands, Host
from thinkchat.tui.screens.dialog import ask_line
from thinkchat.tui.screens.picker import Choice, Picker, pick_gguf

if TYPE_CHECKING:
    from thinkchat.engine.devices import Memory

_WELCOME = "Welcome to thinkchat. Which model do you want to chat with?"
_NO_ENGINE = (
    "A model on this machine needs the engine. It is installed when you choose one, which takes "
    "minutes, once. A server needs no engine."
)
_PROFILE = "Profile "
_Asking = Callable[[], Awaitable[Source | None]]
_Choices = list[Choice[Source | _Asking]]


def _called(name: str, choices: _Choices) -> _Choices:
    return [choice for choice in choices if choice.label.removeprefix(_PROFILE) == name]


def _containing(name: str, choices: _Choices) -> _Choices:
    part = name.casefold()
    return [choice for choice in choices if part in choice.label.removeprefix(_PROFILE).casefold()]


class Models:
    def __init__(self, app: Host, workspace: Workspace) -> None:
        self._app, self._workspace = app, workspace
        self.commands: Commands = {
            "model": self.choose_model,
            "settings": self.edit_settings,
            "make_default": self.make_default,
            "toggle_warm_up": self.toggle_warm_up,
        }

    async def start(self) -> None:
        """At launch: load the model, or ask for one."""
        source = self._workspace.current.settings.source
        self._workspace.wake()
        if source.remote or source.model or catalogue.default_installed():
            await asyncio.to_thread(self._prepare_first_reply)
            if not self._app.is_headless:
                gc.freeze()  # As at launch, for what has been imported since.
        elif self._workspace.current.engaged:
            await self._welcome()

    async def _welcome(self) -> None:
        with self._workspace.warmup.mute_errors():
            if chosen := await self._choose(_WELCOME, await self._known()):
                remember(model=chosen.model, url=chosen.url, profile=chosen.profile)
                self._use(chosen)

    def _prepare_first_reply(self) -> None:
        importlib.import_module("thinkchat.chat.live")
        for name in ("conversations", "drafting", "viewing", "writing"):
            importlib.import_module(f"thinkchat.tui.commands.{name}")
        self._app.painter.prepare()

    async def choose_model(self, name: str = "") -> None:
        """A `name` that means one model, profile, file or server needs no picker."""
        name = name.strip()
        if name.lower().startswith(("http://", "https://")):
            chosen = await self._connect(name)
        elif not (chosen := await self._file(name)):
            chosen = await self._listed(name, await self._known())
        if chosen:
            self._use(chosen)

    async def _file(self, name: str) -> Source | None:
        if not (path := catalogue.named_file(Path.cwd(), name)):
            return None
        from thinkchat.models.header import read_header

        await asyncio.to_thread(read_header, path)  # A bad file must not replace a working model.
        return self._local(str(path))

    async def _listed(self, name: str, choices: _Choices) -> Source | None:
        matches = _called(name, choices)
        if name and not matches:
            everything = choices + await asyncio.to_thread(self._found)
            matches = _called(name, everything) or _containing(name, everything)
        if len(matches) != 1:
            return await self._choose("Model", choices, name)
        source = matches[0].value
        assert isinstance(source, Source)
        return await self._with_model(source)

    async def _known(self) -> _Choices:
        source = self._workspace.current.settings.source
        choices = await self._served(source) if source.remote else []
        for model in catalogue.installed():
            choices.append(Choice(self._local(model.name), model.name, size_label(model.size)))
        for name, profile in self._workspace.config.profiles.items():
            choices.append(Choice(Source(profile=name), _PROFILE + name, profile.url))
        return choices

    def _local(self, model: str) -> Source:
        current = self._workspace.current.settings.source
        return Source(model, gpu_layers=current.gpu_layers, threads=current.threads)

    def _found(self) -> _Choices:
        from thinkchat.models.elsewhere import found_models

        return [
            Choice(
                self._local(str(gguf.path)), gguf.name, f"{gguf.program}, {size_label(gguf.size)}"
            )
            for gguf in found_models()
        ]

    def _with_verdicts(self, choices: _Choices, memory: "Memory | None") -> _Choices:
        """Adds to each model on this machine whether it fits."""
        from thinkchat.engine.fit import verdict_on
        from thinkchat.engine.resident import memory_for

        judged: _Choices = []
        for choice in choices:
            if isinstance(source := choice.value, Source) and source.model and not source.remote:
                memory = memory or memory_for()
                if verdict := verdict_on(source, memory, self._workspace.config.lanes):
                    choice = choice.replace(detail=f"{choice.detail}, {verdict}")
            judged.append(choice)
        return judged

    async def _served(self, server: Source) -> _Choices:
        try:
            names = await self._workspace.pool.models_of(server)
        except ThinkchatError as error:
            self._app.notify(str(error), severity="warning")
            return []
        place = server.profile or server.url or ""
        return [Choice(server.with_model(name), name, place) for name in names]

    async def _choose(self, title: str, choices: _Choices, query: str = "") -> Source | None:
        from thinkchat.engine.install.installer import engine_due

        servers = "llama-server, Ollama, LM Studio, vLLM and the like"
        others: _Choices = [
            Choice(self._browse, "Pick a GGUF file…", "A model that is already on this machine"),
            Choice(self._ask_for_server, "Enter a server URL…", servers),
        ]
        if not catalogue.pulled_default():
            label = f"Download {catalogue.DEFAULT_LABEL}"
            others.insert(0, Choice(self._download, label, catalogue.DEFAULT_DOWNLOAD_NOTE))
        note = _NO_ENGINE if engine_due() else ""
        before_loading = self._workspace.pool.memory()

        def fuller() -> _Choices:
            models = choices + self._found()
            # Without the engine, there is no telling which GPU it will use.
            return (models if note else self._with_verdicts(models, before_loading)) + others

        while choice := await self._app.push_screen_wait(
            Picker(title, choices + others, fuller=fuller, query=query, note=note)
        ):
            with self._app.toasting():
                asking = self._with_model(choice) if isinstance(choice, Source) else choice()
                if source := await asking:
                    return source
        return None

    async def _browse(self) -> Source | None:
        with self._workspace.warmup.mute_errors():
            return self._local(str(path)) if (path := await pick_gguf(self._app)) else None

    async def _download(self) -> Source | None:
        from thinkchat.tui.screens.settings import DownloadScreen

        with self._workspace.warmup.mute_errors():
            path = await self._app.push_screen_wait(DownloadScreen())
            return self._local(str(path)) if path else None

    async def _ask_for_server(self) -> Source | None:
        """A URL that fails is offered again, to be corrected."""
        url: str | None = ""
        hint = "http://localhost:8080, or http://localhost:11434"
        while url := await ask_line(self._app, "Server", "Base URL", url or "", hint):
            with self._app.toasting():
                return await self._connect(url)
        return None

    async def _connect(self, url: str) -> Source | None:
        await self._workspace.pool.models_of(server := Source(url=url))
        return await self._with_model(server)

    async def _with_model(self, source: Source) -> Source | None:
        """Asks which one, of a server that has several."""
        profile = self._workspace.config.profiles.get(source.profile or "")
        named = source.model or (profile and profile.model)
        if named or len(served := await self._served(source)) < 2:
            return source
        picked = await self._app.push_screen_wait(Picker("Model", served))
        return picked if isinstance(picked, Source) else None

    def _use(self, source: Source) -> None:
        workspace = self._workspace
        workspace.configure(workspace.current.settings.replace(source=source))
        workspace.defaults = workspace.defaults.replace(source=source)

    async def edit_settings(self) -> None:
        from thinkchat.tui.screens.settings import settings_form

        form = settings_form(self._workspace.current.settings, self._workspace.configure)
        await self._app.push_screen_wait(form)

    def make_default(self) -> None:
        self._workspace.defaults = settings = self._workspace.current.settings
        values = records.dump(settings.source) | records.dump(settings.sampling)
        values |= {"probes": settings.probes or None, "logprobs": settings.logprobs}
        remember(system=settings.system or None, history=settings.history, **values)
        self._app.notify("New conversations will start with these settings.")

    def toggle_warm_up(self) -> None:
        workspace = self._workspace
        workspace.config = workspace.config.replace(warm_up=not workspace.config.warm_up)
        workspace.prepare()
        remember(warm_up=workspace.config.warm_up)
        self._app.notify(f"Warm-up is {'on' if workspace.config.warm_up else 'off'}.")
