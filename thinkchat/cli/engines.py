"""`thinkchat ps` and `thinkchat stop`: the engines that stay loaded between commands."""

import json
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from thinkchat.cli.console import note, write
from thinkchat.core.figures import UNKNOWN
from thinkchat.support import records
from thinkchat.support.errors import ThinkchatError
from thinkchat.support.text import size_label

if TYPE_CHECKING:
    from thinkchat.engine.resident import EngineStatus

_NONE_RUNNING = "No engine is running."
_SHOWN = "pid", "model", "place", "context", "lanes", "busy_lanes", "clients", "leaves_in_s"


def _name(status: "EngineStatus") -> str:
    from thinkchat.models.catalogue import shown_name

    return shown_name(Path(status.model), "") if status.model else UNKNOWN


def _facts(status: "EngineStatus") -> dict[str, Any]:
    import psutil

    try:
        ram = psutil.Process(status.pid).memory_info().rss
    except psutil.Error:
        ram = None
    facts = {key: records.dump(getattr(status, key)) for key in _SHOWN}
    return facts | {"ram_bytes": ram, "gpu_bytes": status.gpu_bytes}


def _cells(status: "EngineStatus") -> list[str]:
    ram = _facts(status)["ram_bytes"]
    memory = size_label(ram) if ram else UNKNOWN
    if status.gpu_bytes:
        memory += f" + ~{size_label(status.gpu_bytes)} on the GPU"
    if not status.version:
        return [UNKNOWN, str(status.pid), UNKNOWN, memory, UNKNOWN, UNKNOWN, "it does not answer"]
    idle = "none" if status.leaves_in_s is None else f"none; leaves in {status.leaves_in_s:.0f} s"
    lanes = f"{status.busy_lanes} of {status.lanes} busy"
    clients = ", ".join(map(str, status.clients)) or idle
    figures = memory, f"{status.context:,}", lanes
    return [_name(status), str(status.pid), status.place, *figures, clients]


@click.command("ps")
@click.option("--json", "as_json", is_flag=True, help="Print a JSON list.")
def ps_command(as_json: bool) -> None:
    """List the loaded models, with their memory, lanes and clients."""
    from thinkchat.engine.resident import statuses

    found = statuses()
    if as_json:
        click.echo(json.dumps(list(map(_facts, found)), indent=2))
    elif found:
        rows = [["MODEL", "PID", "DEVICE", "MEMORY", "CONTEXT", "LANES", "CLIENTS"]]
        rows += map(_cells, found)
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        write("".join("  ".join(map(str.ljust, row, widths)).rstrip() + "\n" for row in rows))
    else:
        note(_NONE_RUNNING)


@click.command("stop")
@click.argument("model", required=False)
def stop_command(model: str | None) -> None:
    """End the engine of MODEL, or all engines. MODEL may be a path, a part of a name, or a pid.

    Replies that are being written are cut off. A chat or a server starts its engine again when it
    is next needed.
    """
    from thinkchat.engine.resident import residents

    def is_meant(status: "EngineStatus") -> bool:
        if model is None or model.isdecimal():
            return model in (None, str(status.pid))
        is_file = str(Path(model).expanduser().resolve()) == status.model
        return is_file or model.rpartition("/")[2].lower() in _name(status).lower()

    engines = [engine for engine in residents() if is_meant(engine.status)]
    if model is not None and not engines:
        raise ThinkchatError(f'No engine matches "{model}". `thinkchat ps` lists them.')
    for engine in engines:
        engine.stop()
        used = f", which was in use by {engine.status.users}" if engine.status.clients else ""
        note(f"Stopped {_name(engine.status)} (pid {engine.status.pid}){used}.")
    if not engines:
        note(_NONE_RUNNING)
