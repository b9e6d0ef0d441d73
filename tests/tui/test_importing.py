"""Importing from inside the window."""

import asyncio
import json
import threading
from contextlib import closing
from pathlib import Path

import pytest

from tests.tui.driver import scripted
from thinkchat.store import importing
from thinkchat.store.conversations import Store
from thinkchat.store.importing import import_file


def chat(title, updated, **more):
    messages = [{"role": "user", "content": f"About {title}", **more}]
    return {"id": title, "title": title, "updated_at": updated, "chat": {"messages": messages}}


EXPORT = json.dumps([chat("Owls", 10), chat("Bees", 30, files=[{}]), chat("Cats", 20)])


@pytest.fixture
def gate(monkeypatch):
    """Holds the import at its first report."""
    gate = threading.Event()

    def held(store, path, report, **options):
        def waiting(done, total):
            report(1000, 2000)
            gate.wait(90)
            report(done, total)

        return import_file(store, path, waiting, **options)

    monkeypatch.setattr(importing, "import_file", held)
    yield gate
    gate.set()


async def start(ui, file: Path, text):
    file.write_text(text)
    await ui.command("import")
    await ui.type(str(file))
    await ui.press("enter")


async def test_keys_work_meanwhile_and_the_newest_opens(tmp_path, gate):
    async with scripted(size=(200, 50)) as ui:
        await start(ui, tmp_path / "export.json", EXPORT)
        await ui.see("Importing", "1 kB of 2 kB")
        await ui.press("h", "i")
        assert ui.composer.editor.value == "hi"
        gate.set()
        await ui.see("3 new", "Left out 1 image or attached file.", "About Bees", "Owls", "Cats")
        assert "Importing" not in ui.text


async def test_a_damaged_file_says_why_and_lists_what_was_stored(tmp_path):
    async with scripted(size=(200, 50)) as ui:
        await start(ui, tmp_path / "export.json", EXPORT[:-20])
        await ui.see("Unterminated", "Owls", "Bees")
        assert not ui.session.saved


async def test_quitting_stops_the_import(tmp_path, gate):
    async with scripted() as ui:
        await start(ui, tmp_path / "export.json", EXPORT)
        await ui.see("1 kB of 2 kB")
    gate.set()
    await asyncio.get_running_loop().shutdown_default_executor()
    with closing(Store()) as store:
        assert not store.conversations()
