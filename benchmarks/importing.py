"""`thinkchat import` of a large zip in ChatGPT's shape, and of the same zip again."""

import json
import os
import subprocess
import time
import zipfile
from pathlib import Path

from benchmarks.common import scratch_home, words
from tests.support.chatting import COMMAND

CONVERSATIONS, MESSAGES, WORDS = 2000, 20, 450


def conversation(number: int) -> dict[str, object]:
    def node(at: int) -> dict[str, object]:
        text = "".join(words(WORDS, seed=number * MESSAGES + at))
        content = {"content_type": "text", "parts": [text]}
        message = {"author": {"role": ("user", "assistant")[at % 2]}, "content": content}
        return {"parent": str(at - 1), "message": message}

    mapping = {str(at): node(at) for at in range(MESSAGES)}
    return {"id": str(number), "title": f"Chat {number}", "mapping": mapping}


def write_export(path: Path) -> int:
    """Returns the size of its JSON. It is streamed, since a child's peak memory starts at ours."""
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        with archive.open("conversations.json", "w") as file:
            for number in range(CONVERSATIONS):
                file.write((b"," if number else b"[") + json.dumps(conversation(number)).encode())
            file.write(b"]")
        return archive.getinfo("conversations.json").file_size


def main() -> None:
    with scratch_home() as home:
        size = write_export(export := home / "export.zip")
        print(f"{CONVERSATIONS:,} conversations in {size / 1e6:.0f} MB of JSON", flush=True)
        for name in ("First", "Second"):
            began = time.perf_counter()
            process = subprocess.Popen([*COMMAND, "import", export], stdout=subprocess.DEVNULL)
            _, status, usage = os.wait4(process.pid, 0)
            seconds = time.perf_counter() - began
            assert status == 0
            stored = sum(each.stat().st_size for each in home.rglob("*")) - export.stat().st_size
            print(
                f"{name} import: {seconds:.0f} s, at most {usage.ru_maxrss / 1000:.0f} MB of"
                f" memory, and {stored / 1e6:.0f} MB stored",
                flush=True,
            )
