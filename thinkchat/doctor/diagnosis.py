"""The checks behind `thinkchat doctor`. One that fails does not hide the others."""

import asyncio
import platform
import re
from collections.abc import AsyncGenerator, Iterator
from contextlib import aclosing, suppress
from dataclasses import dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Protocol

from thinkchat.backends.embedded import model_path, model_template
from thinkchat.backends.pool import make_backend
from thinkchat.backends.protocol import Capabilities
from thinkchat.backends.remote.connection import Connection
from thinkchat.backends.remote.endpoint import Endpoint, resolve
from thinkchat.backends.remote.kinds import KINDS
from thinkchat.backends.remote.server import recognise
from thinkchat.backends.remote.stream import text_at
from thinkchat.core.config import Config, config_path, folder
from thinkchat.core.settings import Sampling, Settings, Source, given
from thinkchat.doctor.live import CheckResult, findings
from thinkchat.engine.fit import Fit
from thinkchat.engine.install import build
from thinkchat.engine.install.installer import engine_due
from thinkchat.engine.resident import memory_for
from thinkchat.generate.presets import PresetLibrary
from thinkchat.models.catalogue import default_installed
from thinkchat.models.header import read_header
from thinkchat.models.names import parts_of
from thinkchat.prompt.derive import derive_dialect
from thinkchat.prompt.dialect import Dialect
from thinkchat.store.conversations import Store, store_path
from thinkchat.support.errors import ThinkchatError
from thinkchat.support.text import counted, one_line, size_label

# For each kind of server that tells its version: the path, and the key in what it answers.
_VERSIONS = {
    "llama-server": ("{root}/props", "build_info"),
    "ollama": ("{root}/api/version", "version"),
    "vllm": ("{root}/version", "version"),
}


@dataclass(frozen=True)
class Observation:
    """One line of the report on the setup."""

    topic: str
    text: str
    problem: bool = False


class Configured(Protocol):
    """The user's choices. They are read late, since a config that cannot be read is a finding."""

    @property
    def config(self) -> Config: ...
    @property
    def defaults(self) -> Settings: ...


class Diagnosis:
    """Looks at the setup, and then runs the live checks on what it found."""

    def __init__(self, choices: Configured) -> None:
        self._choices = choices
        self._source: Source | None = None  # None while the config cannot be read.
        self._endpoint: Endpoint | None = None
        self._hosted = False

    def discreet(self, text: str) -> str:
        """Without keys, and without the home folder, which holds the user's name."""
        text = self._endpoint.scrub(text) if self._endpoint else text
        for home in {Path.home(), Path.home().resolve()} - {Path("/")}:
            text = re.sub(rf"{re.escape(str(home))}(?![\w-])", "~", text)
        return text

    def observations(self) -> Iterator[Observation]:
        python = f"Python {platform.python_version()}, {platform.platform(terse=True)}"
        yield Observation("thinkchat", f"{version('thinkchat')} on {python}")
        checks = {
            "config": self._config(),
            "folders": _folders(),
            "store": _store(),
            "presets": _presets(),
            "engine": self._engine(),
            "model": self._model(),
        }
        for topic, check in checks.items():
            try:
                yield from check
            except (ThinkchatError, OSError) as error:
                yield Observation(topic, str(error), problem=True)

    @property
    def runnable_source(self) -> Source | None:
        """What the live checks will run, unless a model would have to be fetched for it."""
        return (
            self._source if self._source and (self._source.model or default_installed()) else None
        )

    async def live_findings(self) -> AsyncGenerator[CheckResult, None]:
        """After `observations`. There are none without a config that can be read."""
        if not self._source:
            return
        backend = make_backend(self._source, self._choices.config.replace(snapshot_mb=0))
        try:
            async with aclosing(findings(backend, self._choices.defaults, self._hosted)) as stream:
                async for finding in stream:
                    yield finding
        finally:
            await backend.close()

    def _config(self) -> Iterator[Observation]:
        path = config_path()
        yield Observation("config", f"{path}{'' if path.exists() else ' (none yet)'}")
        source = self._choices.defaults.source
        make_backend(source, self._choices.config)  # Refuses a URL that holds a key.
        self._source = source

    def _engine(self) -> Iterator[Observation]:
        needed = bool(self._source and not self._source.remote)
        if engine_due():
            when = "installed when a model is first run here" if needed else "a server needs none"
            yield Observation("engine", f"not installed yet; {when}")
            return
        try:
            engine = build.inspect_build()
        except ThinkchatError as error:
            if needed:
                raise
            yield Observation("engine", f"a server needs none. {error}")
            return
        yield Observation("engine", f"llama-cpp-python {engine.version}; {engine.features}")
        if engine.gpus:
            yield Observation("GPU", ", ".join(engine.gpus))
        elif unused := build.machine_gpu():
            advice = f"{unused.name} is not used by this build. With {unused.needs} installed, run:"
            command = build.rebuild_command(unused, engine.version)
            yield Observation("GPU", f"{advice}\n{command}", needed)
        else:
            yield Observation("GPU", "none found; the CPU is used")

    def _model(self) -> Iterator[Observation]:
        if not (source := self._source):
            return
        if source.remote:
            yield from self._server(source)
        elif source.model or default_installed():
            yield from _model_file(source, self._choices.config.lanes)
        else:
            yield Observation("model", "none yet; `thinkchat models pull` fetches the default")

    def _server(self, source: Source) -> Iterator[Observation]:
        self._endpoint = resolve(source, self._choices.config)
        server = asyncio.run(self._open(source))
        release = asyncio.run(self._identify(self._endpoint))
        yield Observation("server", f"{server.place}; version {release or 'unknown'}")
        yield Observation("model", f"{server.model}; context {server.context or 'unknown'}")
        yield Observation("route", server.route)
        yield Observation("prefill", server.no_prefill or "available")
        yield from (Observation("notice", notice) for notice in server.notices)
        if server.dialect:
            yield from _dialect(server.dialect)
        elif server.route == "raw":
            yield Observation("dialect", "unknown until the server has loaded the model")
        else:
            yield Observation("dialect", "unknown: the server applies the template")

    async def _open(self, source: Source) -> Capabilities:
        backend = make_backend(source, self._choices.config)
        try:
            return await backend.open()
        finally:
            await backend.close()

    async def _identify(self, endpoint: Endpoint) -> str:
        """Notes whether the server is a hosted API. Returns its version, if it tells that."""
        connection = Connection(endpoint)
        try:
            server, _ = await recognise(connection)
            self._hosted = bool(server.kind.hosts)
            for name, (path, key) in _VERSIONS.items():
                if server.kind.label == KINDS[name].label:
                    with suppress(ThinkchatError):
                        told = text_at(await connection.probe(server.path(path)), key)
                        return one_line(endpoint.scrub(told))
            return ""
        finally:
            await connection.close()


def _folders() -> Iterator[Observation]:
    yield Observation("data", str(folder("data")))
    yield Observation("cache", str(folder("cache")))


def _store() -> Iterator[Observation]:
    if store_path().exists():
        store = Store()
        store.database.verify()
        yield Observation("store", counted(len(store.conversations()), "conversation"))


def _presets() -> Iterator[Observation]:
    library = PresetLibrary()
    yield Observation("presets", f"{len(library.presets)} loaded")
    yield from (Observation("presets", problem, True) for problem in library.problems)


def _model_file(source: Source, lanes: int | None) -> Iterator[Observation]:
    path = model_path(source)
    header = read_header(path)
    size = sum(part.stat().st_size for part in parts_of(path) if part.exists())
    facts = f"{header.architecture}, {size_label(size)}"
    yield Observation("model", f"{path} ({facts}, trained context {header.context_length})")
    if not engine_due():
        fit = Fit(header, source, memory_for(path), lanes)
        yield Observation("memory", fit.explanation(), problem=bool(fit.lacking_bytes()))
    yield Observation("sampling", _recommended(header.sampling))
    yield Observation("route", "embedded")
    yield from _dialect(derive_dialect(model_template(source, path, header)))


def _recommended(sampling: Sampling) -> str:
    values = ", ".join(f"{name} {value}" for name, value in given(sampling).items())
    return f"the model's file recommends {values or 'nothing'}"


def _dialect(dialect: Dialect) -> Iterator[Observation]:
    if dialect.reasons:
        opener = "the template" if dialect.opened else "the model"
        text = f"{dialect.opening!r} … {dialect.closing!r}, opened by {opener}"
    else:
        text = "plain: no reasoning block, so only the answer can be prefilled"
    yield Observation("dialect", text)
    if dialect.unproven:
        yield Observation("dialect", dialect.unproven, problem=True)
