"""Regenerates screenshots/ from the real app, replaying the SmolLM3 replies in screenshots/replay.

The plot is drawn from the raw results in benchmarks/results. Names limit it to those pictures.
Needs rsvg-convert and the font DejaVu Sans Mono (Debian: librsvg2-bin, fonts-dejavu-core).
"""

import asyncio
import io
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Awaitable, Callable
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

from rich.console import Console
from rich.terminal_theme import MONOKAI
from textual.pilot import Pilot

from thinkchat.backends.protocol import Capabilities
from thinkchat.chat.workspace import Workspace
from thinkchat.core.config import Config, folder
from thinkchat.core.node import MessageState, Node
from thinkchat.core.prefill import BASELINE
from thinkchat.core.settings import Settings, Source
from thinkchat.lab.kinds.lock_in import LockInSummary
from thinkchat.lab.report import drawing
from thinkchat.prompt.dialect import Dialect
from thinkchat.store.conversations import Store
from thinkchat.store.importing import import_file
from thinkchat.support import records
from thinkchat.tui.app import ThinkchatApp
from thinkchat.tui.screens.compare import CompareScreen

FOLDER = Path(__file__).parent.parent / "screenshots"
REPLAY = FOLDER / "replay"
RESULTS = FOLDER.parent / "benchmarks" / "results"
CELL = 12.2  # Pixels, in Rich's SVG.
SMOLLM3 = Dialect(opening="<think>\n", closing="\n</think>\n", close="</think>")
Scene = Callable[[ThinkchatApp, Pilot[None]], Awaitable[object]]


def replayed(question: Node, node: Node) -> SimpleNamespace:
    """A finished reply, with the figures that were measured when it ran."""
    so_far = SimpleNamespace(reply=node.reply, progress=None, waiting=False, done=True)
    so_far.capabilities = None
    return SimpleNamespace(question=question, node=node, shown=MessageState(node), so_far=so_far)


def pressing(*keys: str) -> Scene:
    async def scene(app: ThinkchatApp, pilot: Pilot[None]) -> None:
        for key in keys:
            await pilot.press(key)
            await pilot.pause(0.3)

    return scene


async def next_steer(app: ThinkchatApp, pilot: Pilot[None]) -> None:
    app.chat.composer.preset = app.chat.library.get("skip")
    app.chat.composer.editor.value = "And if the bat cost 30 dollars more?"


async def comparing(app: ThinkchatApp, pilot: Pilot[None]) -> None:
    question, *replies = app.workspace.store.tree(app.workspace.current.id)
    sides, library = [replayed(question, each) for each in replies], app.chat.library
    presets = [BASELINE, library.get("skip")]
    await app.push_screen(CompareScreen(app.workspace, library, sides, presets))


async def shoot(
    name: str, conversation: str, scene: Scene, size: tuple[int, int], theme: str = "midnight"
) -> None:
    workspace = Workspace(Store(), Config(theme=theme), Settings(source=Source("SmolLM3-3B")))
    imported = {
        path.stem: import_file(workspace.store, path).conversations[0]
        for path in sorted(REPLAY.glob("*.json"))
    }
    workspace.open(imported[conversation])
    shutil.copytree(REPLAY / "experiments", folder("data") / "experiments")
    reply = workspace.store.path(workspace.current.leaf)[-1].reply
    backend = mock.AsyncMock()
    builder = SimpleNamespace(dialect=SMOLLM3)
    backend.open.return_value = Capabilities(
        reply.model, "CPU", reply.route, reply.context, builder
    )
    with mock.patch("thinkchat.backends.pool.make_backend", return_value=backend):
        await workspace.pool.open(workspace.current.settings.source)
        app = ThinkchatApp(workspace)
        async with app.run_test(size=size) as pilot:
            await pilot.pause(0.5)
            await scene(app, pilot)
            await pilot.pause(0.7)
            save(name, app.export_screenshot())


def with_estimates(data: dict) -> dict:
    """Puts each interval of an export back beside its value."""
    intervals = data.pop("intervals", {})
    return data | {key: {"value": data[key], "interval": ends} for key, ends in intervals.items()}


def draw_lock_in(name: str) -> None:
    first = (RESULTS / f"{name}.jsonl").read_text().partition("\n")[0]
    data = json.loads(first, object_hook=with_estimates)
    fields = LockInSummary.__struct_fields__
    summary = records.load(LockInSummary, {key: data[key] for key in fields})
    console = Console(record=True, width=90, file=io.StringIO(), highlight=False)
    console.print(drawing.draw_plot(summary.plot(), console.width))
    save(name, console.export_svg(title="SmolLM3-3B on GSM8K: lock-in", theme=MONOKAI))


def cell_by_cell(run: re.Match[str]) -> str:
    """Braille comes from a font of another width, so each cell is placed by itself."""
    start, left, rest, cells = run.groups()
    return "".join(
        f'{start}x="{float(left) + CELL * place:.1f}"{rest}>{cell}</text>'
        for place, cell in enumerate(re.findall("&[^;]+;|.", cells))
    )


def save(name: str, svg: str) -> None:
    svg = re.sub(r'(<text [^>]*?)x="([\d.]+)"([^>]*)>([^<]*[⠀-⣿][^<]*)</text>', cell_by_cell, svg)
    # Rich lays cells out for Fira Code; at this size DejaVu's characters are just as wide.
    svg = re.sub(r"@font-face \{.*?\}", "", svg, flags=re.DOTALL).replace(
        "Fira Code", "DejaVu Sans Mono"
    )
    svg = svg.replace("font-size: 20px", "font-size: 20.27px").replace(
        "<svg ", '<svg xml:space="preserve" ', 1
    )
    subprocess.run(["rsvg-convert", "-o", FOLDER / f"{name}.png"], input=svg.encode(), check=True)
    print(f"screenshots/{name}.png")


SHOTS = [
    ("chat", "steered", next_steer, (104, 38)),
    ("presets", "steered", pressing("f2", *["down"] * 5), (112, 28)),
    ("compare", "compared", comparing, (120, 24)),
    ("inspector", "follow-up", pressing("f3"), (104, 36)),
    ("sweep", "steered", pressing("f9", "s", "w", "enter"), (120, 36)),
    ("maths", "maths", pressing(), (100, 48)),
    ("leanings", "probed", pressing("ctrl+o", "pageup"), (112, 52)),
    ("tokens", "tinted", pressing("up", "o", "n", "n"), (104, 18)),
    ("light", "follow-up", pressing("ctrl+l"), (124, 36), "paper"),
]

if __name__ == "__main__":
    os.environ.pop("NO_COLOR", None)
    wanted = sys.argv[1:]
    if not wanted or "gsm8k-lock-in" in wanted:
        draw_lock_in("gsm8k-lock-in")
    for shot in (each for each in SHOTS if not wanted or each[0] in wanted):
        with tempfile.TemporaryDirectory() as home:
            os.environ["THINKCHAT_HOME"] = home
            asyncio.run(shoot(*shot))
