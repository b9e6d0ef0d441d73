"""`thinkchat launch`: a coding agent on the model, with a `serve` that runs or one of its own."""

import json
import os
import signal
import sys
from collections.abc import Sequence
from contextlib import closing, redirect_stderr, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from thinkchat.cli import console, options
from thinkchat.cli.serve import PORT, choices_for, make_service, served
from thinkchat.core.settings import Source
from thinkchat.serve.agents import AGENTS, Agent, LaunchTarget
from thinkchat.support.errors import ThinkchatError
from thinkchat.support.files import explaining, private_folder

if TYPE_CHECKING:
    from thinkchat.serve.service import Service

_HOST, _MODEL = "127.0.0.1", "local"  # To a name that they know, agents send other prompts.
_PATIENCE_S = 300  # A server may have to load its model again.
_CONTEXT_STEP = 4096


@click.command("launch")
@click.argument("name", metavar="AGENT", type=click.Choice(list(AGENTS)))
@click.argument("arguments", nargs=-1, metavar="[-- ARGS]")
@click.option("--port", type=click.IntRange(1, 65535), default=PORT, show_default=True,
              metavar="N", help="Where to look for a running `serve`.")  # fmt: skip
@served
def launch_command(name: str, arguments: tuple[str, ...], port: int, **values: Any) -> None:
    """Run a coding agent on the model: claude, codex, opencode, pi, qwen or aider.

    It uses your running `serve`. If there is none, or with any option but --port and --preset, it
    serves the model itself, with --keep-cache. The agent's own configuration is not changed.
    """
    import asyncio
    import shutil

    from thinkchat.serve.app import KEY_VARIABLE

    agent, key = AGENTS[name], os.environ.get(KEY_VARIABLE, "").strip()
    if not (program := shutil.which(name)):
        raise ThinkchatError(f"{agent.title} is not on the PATH. Install it with: {agent.install}")
    run = _Run(agent, program, arguments, key)
    choices = choices_for(values)
    if values["preset"] and values["preset"] not in choices.library.presets:  # An agent's own -p.
        console.note(f"Arguments for {agent.title} go after `--`.")
    has_options = any(options.is_given(values[option]) for option in values.keys() - {"preset"})
    if card := None if has_options else _running_model(port, key):
        preset, url = choices.preset().name, f"http://{_HOST}:{port}/v1"
        context = run.checked(card.get("context_length"), f"`serve` on port {port}", "Restart it")
        console.note(f"{agent.title} uses {card['id']} at {url}, with a context of {context:,}.")
        sys.exit(asyncio.run(run.against(url, context, f"{_MODEL}@{preset}" if preset else _MODEL)))
    console.fetch_default_if_needed(source := choices.defaults.source)
    if not source.remote:
        source = source.replace(ctx=_context_for(run, source, values["ctx"]))
        choices.defaults = choices.defaults.replace(source=source)
    service = make_service(choices, values["after_tool"], keep_cache=True)
    sys.exit(asyncio.run(_serve_for(run, name, service)))


def _running_model(port: int, key: str) -> dict[str, Any] | None:
    """Its entry in the list of models, if this user's own `serve` listens on the port."""
    from http.client import HTTPConnection, HTTPException

    from thinkchat.serve.clients import Peer

    failures = OSError, HTTPException, ValueError, LookupError, TypeError
    with suppress(*failures), closing(HTTPConnection(_HOST, port, timeout=2)) as http:
        http.connect()
        http.auto_open, link = 0, http.sock  # Only this connection's far end will be known.
        http.request("GET", "/health")
        http.getresponse().read(1000)
        if Peer(link.getpeername(), link.getsockname()).name:
            console.note(f"The server on port {port} is not this account's, so it is not used.")
            return None
        link.settimeout(_PATIENCE_S)
        http.request("GET", "/v1/models", headers={"authorization": f"Bearer {key or 'none'}"})
        answer = json.load(http.getresponse())
        if "error" in answer:
            console.note(f"The server on port {port} is not used: {answer['error']['message']}")
        elif (card := answer["data"][0])["owned_by"] == "thinkchat":
            return dict(card)
    return None


def _context_for(run: "_Run", source: Source, given: int | None) -> int:
    """The agent's usual one, or as near to it as the model's training and the memory allow."""
    from thinkchat.backends.embedded import model_path
    from thinkchat.engine import resident
    from thinkchat.engine.fit import Fit
    from thinkchat.models.header import read_header

    agent, arguments, path = run.agent, run.arguments, model_path(source)
    least, header = agent.least_with(arguments), read_header(path)
    trained, why = header.context_length or agent.usual, f"{path.name} was trained for"
    if given:
        if given < least:
            agent.check(arguments, trained, why, "Use another model or agent.")
        agent.check(arguments, given, "--ctx is", "Raise it, or leave it out.")
        if given > (header.context_length or given):
            console.note(f"{why} {trained:,} tokens, so its replies may fall apart past that.")
        return given
    for engine in resident.statuses():  # One that is in use cannot be loaded again.
        if engine.clients and engine.model == str(path.resolve()) and engine.context:
            limit = f"the model's engine, which is in use by {engine.users}, has"
            agent.check(arguments, engine.context, limit, "End that, or run `thinkchat stop`.")
            return engine.context
    most = max(source.ctx or 0, min(agent.usual, trained))
    agent.check(arguments, most, why, "Use another model or agent.")
    memory = resident.memory_for(path)
    smallest = Fit(header, source.replace(ctx=least), memory)
    if smallest.lacking_bytes():
        raise ThinkchatError(
            f"{agent.title} needs a context of {least:,} tokens, with which {path.name} "
            f"{smallest.verdict()}. --kv-cache q8_0 halves what a token takes."
        )
    # The verdict changes where the memory runs out, or where a layer would leave the GPU.
    sizes = range(most, least, -_CONTEXT_STEP)
    fits = ((size, Fit(header, source.replace(ctx=size), memory)) for size in sizes)
    return next((size for size, fit in fits if fit.verdict() == smallest.verdict()), least)


async def _serve_for(run: "_Run", name: str, service: "Service") -> int:
    """Serves while the agent runs. The terminal is the agent's, so the log goes to a file."""
    from thinkchat.engine.snapshots import kept_folder
    from thinkchat.serve import app

    access, status = app.Access(run.key), 0
    try:
        capabilities = await service.pool.open(service.defaults.settings.source)
        context = run.checked(capabilities.context, capabilities.place, "Run this")
        if capabilities.builder and not service.defaults.settings.source.remote:
            run.agent.check_tools(capabilities.builder.template)
        log = private_folder(kept_folder()) / f"launch-{name}.log"
        console.note(
            f"{run.agent.title} uses {capabilities.model} on {capabilities.place}, with a context "
            f"of {context:,}. The log is {log}."
        )
        for notice in capabilities.notices:
            console.note(notice)

        async def run_agent() -> None:
            nonlocal status
            status = await run.against(app.base_url(listener), context)

        with explaining(f"write {log}"):
            log.unlink(missing_ok=True)
            log.touch(0o600)
        with app.bind(_HOST, 0, access) as listener, log.open("a") as file, redirect_stderr(file):
            await app.serve(service, listener, access, run_agent)
    finally:
        await service.pool.close()
    return status


@dataclass(frozen=True)
class _Run:
    """One run of an installed agent, with the user's own arguments."""

    agent: Agent
    program: str
    arguments: Sequence[str]
    key: str

    def checked(self, context: int | None, server: str, rerun: str) -> int:
        if not context:
            raise ThinkchatError(f"The context of {server} is unknown. {rerun} with --ctx.")
        remedy = f"Start it with a larger one, such as --ctx {self.agent.usual}."
        self.agent.check(self.arguments, context, f"{server} has", remedy)
        return context

    async def against(self, url: str, context: int, model: str = _MODEL) -> int:
        """Returns the agent's exit status, as a shell would give it."""
        import asyncio
        import subprocess
        import tempfile

        with tempfile.TemporaryDirectory(prefix="thinkchat-") as folder:
            # The same key each time, since it is a part of the client's scope in the cache.
            to = LaunchTarget(url, self.key or "thinkchat", model, context, Path(folder))
            first, environment = self.agent.command(to)
            with explaining(f"run {self.program}"):
                child = subprocess.Popen([self.program, *first, *self.arguments], env=environment)
            loop = asyncio.get_running_loop()
            for number in signal.SIGINT, signal.SIGQUIT:  # The terminal sends it these itself.
                loop.add_signal_handler(number, lambda: None)
            for number in signal.SIGTERM, signal.SIGHUP:
                loop.add_signal_handler(number, _pass_on, child.pid, number)
            child.returncode = status = await asyncio.to_thread(_wait_for, child.pid)
            for number in signal.SIGTERM, signal.SIGHUP:
                loop.remove_signal_handler(number)
        return status if status >= 0 else 128 - status


def _pass_on(pid: int, number: int) -> None:
    with suppress(ProcessLookupError):
        os.kill(pid, number)


def _wait_for(pid: int) -> int:
    import psutil

    while os.WIFSTOPPED(status := os.waitpid(pid, os.WUNTRACED)[1]):
        # At Ctrl+Z an agent may stop only itself, and the shell would go on waiting for this.
        if psutil.Process(pid).status() == psutil.STATUS_STOPPED:
            os.kill(os.getpid(), signal.SIGTSTP)
    return os.waitstatus_to_exitcode(status)
