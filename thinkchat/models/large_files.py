"""Files that are too large for plain HTTP, which only the hub's own client can fetch.

It runs in a child process, because it logs to the terminal and cannot be cancelled.
"""

import queue
import shutil
import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from huggingface_hub import hf_hub_download

from thinkchat.child import Child, Json, Parent
from thinkchat.errors import ThinkchatError
from thinkchat.text import one_line

_POLL_S = 0.5


def fetch(
    endpoint: str, repo: str, revision: str, path: str, target: Path, advance: Callable[[int], None]
) -> None:
    """The client cannot resume, so nothing is kept of a download that ends early."""
    scratch = target.with_name(".large")
    shutil.rmtree(scratch, ignore_errors=True)
    results: queue.SimpleQueue[Json | None] = queue.SimpleQueue()
    child = Child(__name__, results.put)
    try:
        where = {"endpoint": endpoint, "repo_id": repo, "revision": revision, "filename": path}
        child.send(where | {"local_dir": str(scratch)})
        while True:
            advance(_bytes_in(scratch))
            with suppress(queue.Empty):
                result = results.get(timeout=_POLL_S) or {"error": child.cause_of_death()}
                break
        if "error" in result:
            raise ThinkchatError(
                f"The hub's client could not fetch {path}: {one_line(result['error'], 200)}"
            )
        (scratch / path).replace(target)
    finally:
        child.close()
        shutil.rmtree(scratch, ignore_errors=True)


def _bytes_in(folder: Path) -> int:
    sizes = [0]
    for path in folder.rglob("*"):
        with suppress(FileNotFoundError):  # It has been given its final name meanwhile.
            sizes += [path.stat().st_size] if path.is_file() else []
    return max(sizes)


def main() -> None:
    parent = Parent()

    def download(order: Json) -> None:
        try:
            hf_hub_download(**order, library_name="thinkchat")
        except Exception as error:  # Its native part raises what it likes.
            parent.send({"error": str(error) or type(error).__name__})
        else:
            parent.send({"done": True})

    for order in parent:  # This ends, and the download with it, when the parent is gone.
        threading.Thread(target=download, args=(order,), daemon=True).start()
