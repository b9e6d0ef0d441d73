"""Listing a hub repository and downloading its files.

huggingface_hub supplies the address, the token and the HTTP session. Its own download function
cannot resume, so it gets only the files of over 50 GB, which the hub does not serve by plain HTTP.
That runs in a child process, because it logs to the terminal and cannot be cancelled.
"""

import hashlib
import os
import queue
import re
import shutil
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from huggingface_hub import constants, get_session, hf_hub_download, hf_hub_url
from huggingface_hub.errors import OfflineModeIsEnabled

# They are public, but in a lazy __all__ that mypy cannot read.
from huggingface_hub.utils import (  # type: ignore[attr-defined]
    build_hf_headers,
    httpx,
    parse_ratelimit_headers,
)

from thinkchat.models.progress import PullProgress, Report
from thinkchat.support.child import Child, Json, Parent
from thinkchat.support.errors import ThinkchatError
from thinkchat.support.records import Record
from thinkchat.support.text import one_line

_POLL_S = 0.5
RETRY_PAUSES_S = (0.5, 2.0, 5.0)
_LONGEST_WAIT_S = 330  # The hub counts requests in windows of five minutes.
_MAX_PAGES = 100
_STEP = 1 << 20


class NotServedError(ThinkchatError):
    """The hub answered, but will not hand this out."""


class _PassingError(Exception):
    """A fault that another try may not meet."""


class _RateLimitedError(_PassingError):
    def __init__(self, headers: httpx.Headers) -> None:
        limit, after = parse_ratelimit_headers(headers), headers.get("retry-after", "")
        asked = int(after) if re.fullmatch("[0-9]{1,9}", after) else None
        self.seconds = limit.reset_in_seconds if limit and not limit.remaining else asked

    def wait(self, pauses: list[float], report: Report) -> None:
        """Waits as long as the hub asks. This uses up one of `pauses`, and raises with none."""
        if not pauses or (self.seconds or 0) > _LONGEST_WAIT_S:
            when = f"in {self.seconds} seconds" if self.seconds else "later"
            raise ThinkchatError(
                f"The hub is limiting requests (HTTP 429). Pull again {when}; what has arrived is "
                "kept. A token in HF_TOKEN raises the limit."
            ) from None
        unasked = 10 * pauses.pop(0)
        seconds = unasked if self.seconds is None else self.seconds
        end = time.monotonic() + seconds
        while (left := end - time.monotonic()) > 0:
            report(PullProgress(f"The hub is limiting requests: waiting {seconds:.0f} s"))
            time.sleep(min(left, 0.2))


class RemoteFile(Record, frozen=True):
    path: str
    size: int
    sha256: str | None


class Repository(Record, frozen=True):
    """A repository's files at one commit, so that resumed and split ones cannot mix versions."""

    id: str
    revision: str
    files: dict[str, RemoteFile]


def look_up(repo: str, report: Report) -> Repository:
    api = f"{_endpoint()}/api/models/{repo}"
    try:
        revision = _get(api, repo, report).json()["sha"]
        if not re.fullmatch("[0-9a-f]{7,64}", revision):
            raise ValueError(revision)
        files: list[RemoteFile] = []
        url = f"{api}/tree/{revision}?recursive=true"
        for _ in range(_MAX_PAGES):
            page = _get(url, repo, report)
            files += [_remote_file(entry) for entry in page.json() if entry["type"] == "file"]
            url = page.links.get("next", {}).get("url", "")
            if not url.startswith(f"{_endpoint()}/"):  # The token goes to the hub alone.
                break
    except (ValueError, KeyError, TypeError, AttributeError):
        raise ThinkchatError(f"{_endpoint()} did not answer like a model hub.") from None
    # Paths become local paths, so none may lead out of its folder.
    safe = (file for file in files if not re.search(r"(^|/)\.{0,2}(/|$)|[\\:\0]", file.path))
    return Repository(repo, revision, {file.path: file for file in safe})


def bytes_missing(files: list[RemoteFile], folder: Path) -> int:
    return sum(file.size - min(file.size, _bytes_held(folder / file.path)) for file in files)


def download(
    repository: Repository, files: list[RemoteFile], folder: Path, stage: str, report: Report
) -> None:
    """Bring `files` into `folder`, going on from whatever an earlier run left there."""
    total, finished = sum(file.size for file in files), 0

    def advance(done: int) -> None:
        report(PullProgress(stage, finished + done, total))

    for file in files:
        target = folder / file.path
        if not target.exists():
            target.parent.mkdir(parents=True, exist_ok=True)
            _complete(repository, file, _partial(target), advance, report)
            _partial(target).replace(target)
        advance(file.size)
        finished += file.size


def _complete(
    repository: Repository,
    file: RemoteFile,
    partial: Path,
    advance: Callable[[int], None],
    report: Report,
) -> None:
    partial.touch()
    name = Path(file.path).name
    if file.size > constants.MAX_HTTP_DOWNLOAD_SIZE and partial.stat().st_size < file.size:
        _fetch_large(repository, file.path, partial, advance)
    pauses, furthest = list(RETRY_PAUSES_S), partial.stat().st_size
    while (held := partial.stat().st_size) < file.size:
        advance(held)
        try:
            _append(repository, file, partial, advance)
        except _RateLimitedError as limit:
            limit.wait(pauses, report)
        except _PassingError as error:
            if partial.stat().st_size > furthest:
                pauses, furthest = list(RETRY_PAUSES_S), partial.stat().st_size
            if not pauses:
                raise ThinkchatError(
                    f"The download of {name} broke off ({error}). Pull again to resume it."
                ) from None
            time.sleep(pauses.pop(0))
    if held > file.size or file.sha256 not in (None, _sha256(partial, lambda: advance(held))):
        partial.unlink()
        raise ThinkchatError(f"{name} arrived damaged and was discarded. Pull again.")


def _append(
    repository: Repository, file: RemoteFile, partial: Path, advance: Callable[[int], None]
) -> None:
    url = hf_hub_url(repository.id, file.path, revision=repository.revision, endpoint=_endpoint())
    held = reported = partial.stat().st_size
    headers = {"Accept-Encoding": "identity"} | ({"Range": f"bytes={held}-"} if held else {})
    with _stream(url, repository.id, headers) as response, partial.open("ab") as output:
        if response.status_code != httpx.codes.PARTIAL_CONTENT:
            held = reported = output.truncate(0)
        for chunk in response.iter_bytes():
            held += output.write(chunk)
            if held > file.size:
                return
            if held - reported >= min(_STEP, file.size // 100):
                advance(reported := held)
    if held < file.size:
        raise _PassingError("the file ended early")


def _sha256(path: Path, keep_alive: Callable[[], None]) -> str:
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while block := file.read(32 * _STEP):
            digest.update(block)
            keep_alive()
    return digest.hexdigest()


def _get(url: str, repo: str, report: Report) -> httpx.Response:
    pauses = list(RETRY_PAUSES_S)
    while True:
        try:
            with _stream(url, repo, {}) as response:
                response.read()
                return response
        except _RateLimitedError as limit:
            limit.wait(pauses, report)
        except _PassingError as error:
            raise ThinkchatError(
                f"Cannot reach the model hub at {_endpoint()} ({error}). Check the connection."
            ) from None


@contextmanager
def _stream(url: str, repo: str, headers: dict[str, str]) -> Iterator[httpx.Response]:
    timeout = max(30, constants.HF_HUB_DOWNLOAD_TIMEOUT)
    headers = build_hf_headers(library_name="thinkchat") | headers
    try:
        with get_session().stream("GET", url, headers=headers, timeout=timeout) as response:
            status = response.status_code
            if status == httpx.codes.TOO_MANY_REQUESTS:
                raise _RateLimitedError(response.headers)
            if status == httpx.codes.REQUEST_TIMEOUT or status >= 500:
                raise _PassingError(f"HTTP {status}")
            if not response.is_success:
                raise NotServedError(
                    f"The hub does not serve {repo} (HTTP {status}). Check the name; a gated or "
                    "private repository needs a token in HF_TOKEN."
                )
            yield response
    except OfflineModeIsEnabled:
        raise ThinkchatError(f"Cannot pull {repo} while HF_HUB_OFFLINE is set.") from None
    except (httpx.HTTPError, httpx.InvalidURL) as error:
        raise _PassingError(str(error) or type(error).__name__) from None


def _remote_file(entry: dict[str, Any]) -> RemoteFile:
    return RemoteFile(str(entry["path"]), int(entry["size"]), (entry.get("lfs") or {}).get("oid"))


def _endpoint() -> str:
    return os.environ.get("HF_ENDPOINT", "").rstrip("/") or constants.ENDPOINT


def _partial(target: Path) -> Path:
    return target.with_name(f"{target.name}.part")


def _bytes_held(target: Path) -> int:
    return next((path.stat().st_size for path in (target, _partial(target)) if path.exists()), 0)


def _fetch_large(
    repository: Repository, path: str, target: Path, advance: Callable[[int], None]
) -> None:
    """Has the hub's client get a file. Nothing is kept of a download that ends early."""
    scratch = target.with_name(".large")
    shutil.rmtree(scratch, ignore_errors=True)
    results: queue.SimpleQueue[Json | None] = queue.SimpleQueue()
    child = Child(__name__, results.put)
    try:
        where = {"endpoint": _endpoint(), "repo_id": repository.id, "revision": repository.revision}
        child.send(where | {"filename": path, "local_dir": str(scratch)})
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

    def download(job: Json) -> None:
        try:
            hf_hub_download(**job, library_name="thinkchat")
        except Exception as error:  # Its native part raises what it likes.
            parent.send({"error": str(error) or type(error).__name__})
        else:
            parent.send({"done": True})

    for job in parent:  # This ends, and the download with it, when the parent is gone.
        threading.Thread(target=download, args=(job,), daemon=True).start()
