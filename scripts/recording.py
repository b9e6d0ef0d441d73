"""Records screenshots/steering.gif: a real thought that is corrected as it runs.

    python -m scripts.recording SmolLM3-3B [THREADS]

The frames are the real app's, and are timed as if the model wrote 10 tokens a second. Needs what
screenshots.py does, and ImageMagick.
"""

import asyncio
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from unittest import mock

from textual.events import Key

from scripts import screenshots
from thinkchat.chat.workspace import Workspace
from thinkchat.core.config import Config
from thinkchat.core.settings import Sampling, Settings, Source
from thinkchat.models import catalogue
from thinkchat.store.conversations import Store
from thinkchat.tui.app import ThinkchatApp

QUESTION = "Remove the duplicates from a Python list xs. Just the one line."
WRONG_TURN, LINE = " set", "No, the order must stay."
_HUNDREDTHS_A_TOKEN, _TOKENS_A_FRAME, _KEYS_A_FRAME = 10, 2, 3
_TOKENS_AFTER_LINE = 70


class Recording:
    """Frames, each with the hundredths of a second for which it stands."""

    def __init__(self, app: ThinkchatApp) -> None:
        self.frames: list[tuple[str, int]] = []
        self._app = app

    async def hold(self, hundredths: int) -> None:
        await asyncio.sleep(0.6)  # The app's longest time between frames.
        self.frames.append((self._app.export_screenshot(), hundredths))

    def press(self, *keys: str) -> None:
        for key in keys:
            self._app.post_message(Key(key, key if len(key) == 1 else None))

    async def follow(self, until: Callable[[], object]) -> None:
        """Film the reply, for one frame at least."""
        session = self._app.workspace.current
        for so_far in [live.so_far for live in session.live]:
            while True:
                before = so_far.usage.generated or 0
                while (so_far.usage.generated or 0) < before + _TOKENS_A_FRAME and not so_far.done:
                    await asyncio.sleep(0.05)
                await self.hold(0)
                written = (so_far.usage.generated or 0) - before
                self.frames[-1] = self.frames[-1][0], max(1, written) * _HUNDREDTHS_A_TOKEN
                if until() or so_far.done:
                    break


async def record(source: Source) -> list[tuple[str, int]]:
    settings = Settings(sampling=Sampling(seed=1, max_tokens=300), source=source)
    app = ThinkchatApp(workspace := Workspace(Store(), Config(), settings))
    await workspace.pool.open(source)
    async with app.run_test(size=(92, 24)):
        film = Recording(app)
        app.chat.composer.editor.value = QUESTION
        await film.hold(100)
        app.do("send")
        (live,) = workspace.current.live
        await film.follow(lambda: WRONG_TURN in live.node.reasoning)
        film.press("tab")
        for start in range(0, len(LINE), _KEYS_A_FRAME):
            await film.follow(lambda: True)
            film.press(*LINE[start : start + _KEYS_A_FRAME])
        await film.follow(lambda: True)
        film.press("enter")
        await film.follow(lambda: LINE in live.node.reasoning)
        enough = (live.so_far.usage.generated or 0) + _TOKENS_AFTER_LINE
        await film.follow(lambda: (live.so_far.usage.generated or 0) >= enough)
        if workspace.current.thinking:
            film.press("ctrl+g")
        await film.follow(lambda: False)
        await film.hold(400)
        print(live.node.reasoning, live.node.content, sep="\n\n")
    return film.frames


def main(model: str, threads: str = "") -> None:
    os.environ.pop("NO_COLOR", None)
    with tempfile.TemporaryDirectory() as scratch:
        path = catalogue.resolve(model)
        os.environ["THINKCHAT_HOME"] = scratch
        frames = asyncio.run(record(Source(str(path), ctx=4096, threads=int(threads or 0) or None)))
        timed: list[str | Path] = []
        with mock.patch.object(screenshots, "FOLDER", Path(scratch)):
            for number, (svg, hundredths) in enumerate(frames):
                screenshots.save(str(number), svg)
                timed += ["-delay", str(hundredths), Path(scratch) / f"{number}.png"]
        shrunk = "-background #0f111a -alpha remove +dither +remap -layers Optimize"
        target = screenshots.FOLDER / "steering.gif"
        subprocess.run(["convert", *timed, *shrunk.split(), target], check=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
