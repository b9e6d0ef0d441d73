"""Getting a model from the hub: a ready-made GGUF, or weights that are converted here.

Nothing is printed. An exception raised by `report` cancels the pull and reaches the caller;
what was downloaded stays for the next try.
"""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from thinkchat.errors import ThinkchatError
from thinkchat.files import private_folder
from thinkchat.models import catalogue, hub, ready_made
from thinkchat.models.header import read_header
from thinkchat.models.names import parse_repo
from thinkchat.models.progress import PullProgress, Report
from thinkchat.text import size_label


def pull(repo: str, quant: str | None, report: Report) -> Path:
    repo, quant = parse_repo(repo, quant)
    if path := catalogue.pulled(repo, quant):
        return path
    report(PullProgress(f"Looking up {repo}"))
    return _pull(hub.look_up(repo, report), quant, report)


def pull_default(report: Report) -> Path:
    if path := catalogue.pulled_default():
        return path
    report(PullProgress(f"Looking up {catalogue.DEFAULT_GGUF_REPO}"))
    with suppress(hub.NotServedError):
        repository = hub.look_up(catalogue.DEFAULT_GGUF_REPO, report)
        offers = ready_made.offers_in(repository)
        if quant := next((label for label in ready_made.FOUR_BITS if label in offers), None):
            return _pull(repository, quant, report)
    return pull(catalogue.DEFAULT_WEIGHTS_REPO, "Q4_0", report)


def _pull(repository: hub.Repository, quant: str | None, report: Report) -> Path:
    offers = ready_made.offers_in(repository)
    has_weights = any(path.endswith(".safetensors") for path in repository.files)
    if not offers and not has_weights:
        raise ThinkchatError(f"{repository.id} holds neither a GGUF model nor safetensors weights.")
    with _workspace(repository, report) as folder:
        if path := catalogue.pulled(repository.id, quant):  # Another process was first.
            return path
        if not offers or (has_weights and quant and quant not in offers):
            return _convert(repository, quant, folder, report)
        return _fetch(repository, ready_made.choose(repository.id, offers, quant), folder, report)


def _fetch(
    repository: hub.Repository, offer: ready_made.Offer, folder: Path, report: Report
) -> Path:
    _require_space(folder, hub.bytes_missing(offer.files, folder))
    hub.download(repository, offer.files, folder, "Downloading", report)
    return _install(repository.id, offer.quant, [folder / f.path for f in offer.files], folder)


def _convert(repository: hub.Repository, quant: str | None, folder: Path, report: Report) -> Path:
    from thinkchat.models.convert import recipe  # Brings in numpy and gguf.

    try:
        steps = recipe.prepare(repository, quant, folder, report)
        _require_space(folder, hub.bytes_missing(steps.weights, folder) + steps.scratch_bytes)
        hub.download(
            repository, steps.weights, folder, "Downloading the weights to convert", report
        )
        result = recipe.carry_out(steps, folder, report)
    except recipe.UnconvertibleError:
        shutil.rmtree(folder)  # There is nothing to resume.
        raise
    return _install(repository.id, steps.quant, [result], folder)


def _install(repo: str, quant: str, files: list[Path], folder: Path) -> Path:
    try:
        if not read_header(files[0]).writes_text:
            raise ThinkchatError(
                f"{files[0].name} writes no text by itself: it is a projector, an adapter, a "
                "draft model or an embedding model."
            )
    except ThinkchatError as error:
        shutil.rmtree(folder)
        reason = str(error).replace(f"{files[0].parent}{os.sep}", "")
        raise ThinkchatError(f"{repo} gave an unusable model: {reason}") from None
    bundle, destination = folder / ".bundle", catalogue.models_folder() / repo / quant
    shutil.rmtree(bundle, ignore_errors=True)
    bundle.mkdir()
    for file in files:
        with file.open("rb+") as handle:
            os.fsync(handle.fileno())  # Or a power cut could leave a finished name on no data.
        file.replace(bundle / file.name)
    private_folder(destination.parent)
    bundle.replace(destination)
    shutil.rmtree(folder)
    return destination / files[0].name


@contextmanager
def _workspace(repository: hub.Repository, report: Report) -> Iterator[Path]:
    """The folder for this commit's unfinished files, held by one process at a time."""
    partial = catalogue.partial_folder(repository.id)
    lock = FileLock(private_folder(partial.parent) / f"{partial.name}.lock")
    try:
        while not lock.is_locked:
            try:
                lock.acquire(timeout=0.2)
            except Timeout:
                report(PullProgress("Waiting for another pull of this model"))
        for older in partial.glob("*"):
            if older.name != repository.revision:
                shutil.rmtree(older, ignore_errors=True)
        yield private_folder(partial / repository.revision)
    except OSError as error:
        raise ThinkchatError(
            f"Cannot store the model in {catalogue.models_folder()}: {error.strerror or error}."
        ) from None
    finally:
        if lock.is_locked:
            for folder in (partial / repository.revision, partial):
                with suppress(OSError):  # Only an empty folder goes.
                    folder.rmdir()
            lock.release()


def _require_space(folder: Path, needed: int) -> None:
    free = shutil.disk_usage(folder).free
    if needed > free:
        raise ThinkchatError(
            f"This model needs {size_label(needed)} of free space, and the disk of "
            f"{catalogue.models_folder()} has {size_label(free)}. "
            "Free some, or point THINKCHAT_HOME at another disk."
        )
