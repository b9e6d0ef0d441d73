"""Getting a model from the hub: a ready-made GGUF, or weights that are converted here.

Nothing is printed. An exception raised by `report` cancels the pull and reaches the caller;
what was downloaded stays for the next try.
"""

import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock, Timeout

from thinkchat.models import catalogue, hub
from thinkchat.models.header import read_header
from thinkchat.models.hub import RemoteFile, Repository
from thinkchat.models.names import DRAFTS, parse_repo, part_names, quant_in, whole_name
from thinkchat.models.progress import PullProgress, Report
from thinkchat.support.errors import ThinkchatError
from thinkchat.support.files import private_folder
from thinkchat.support.text import size_label


def _with_dynamic(labels: str) -> tuple[str, ...]:
    """Each label, and then unsloth's variant of it."""
    return tuple(start + label for label in labels.split() for start in ("", "UD-"))


FOUR_BITS = _with_dynamic("Q4_0 Q4_K_M Q4_K_XL Q4_K_L Q4_K_S Q4_K IQ4_NL IQ4_XS Q4_1 MXFP4 NVFP4")
# More bits come before fewer, since quality falls off quickly below four.
_PREFERRED = FOUR_BITS + _with_dynamic(
    "Q5_K_M Q5_K_XL Q5_K_L Q5_K_S Q5_K Q5_0 Q5_1 Q6_K Q6_K_L Q6_K_XL Q8_0 Q8_K_XL F8_E4M3 "
    "Q3_K_XL Q3_K_L Q3_K_M IQ3_M Q3_K_S IQ3_S IQ3_XS IQ3_XXS Q2_K_XL Q2_K_L Q2_K IQ2_M"
)
# Fewer than a billion parameters, at 8.5 bits each.
_SMALL_Q8_BYTES = 1_062_500_000
_NOT_A_MODEL = re.compile(rf"mmproj|(^|[-_./])imatrix\.gguf$|(^|/){DRAFTS}[^/]*$", re.IGNORECASE)
# Further into a name, these words also stand for how a whole model was made.
_DOUBTFUL = re.compile(f"imatrix|{DRAFTS}")


@dataclass(frozen=True)
class Offer:
    quant: str
    files: list[RemoteFile]

    @property
    def size(self) -> int:
        return sum(file.size for file in self.files)


def offers_in(repository: Repository) -> dict[str, Offer]:
    """The complete models by label: the quantisation, or the file's name where that is taken."""
    offers: dict[str, Offer] = {}
    paths = [it for it in repository.files if it.endswith(".gguf") and not _NOT_A_MODEL.search(it)]
    plain = [path for path in paths if not _DOUBTFUL.search(repository.files[path].name)]
    for path in sorted(plain or paths, key=lambda path: (len(path), path)):
        parts = part_names(path)
        if path != parts[0] or not all(part in repository.files for part in parts):
            continue
        label = quant_in(whole_name(path))
        if label is None or label in offers:
            label = re.sub(r"[^A-Z0-9_.-]+", "-", whole_name(path).upper())
        offers.setdefault(label, Offer(label, [repository.files[part] for part in parts]))
    return offers


def choose(repo: str, offers: dict[str, Offer], quant: str | None) -> Offer:
    if quant is not None:
        if quant not in offers:
            raise ThinkchatError(
                f"{repo} has no {quant} file. It has: {', '.join(sorted(offers))}."
            )
        return offers[quant]
    if "Q8_0" in offers and offers["Q8_0"].size < _SMALL_Q8_BYTES:
        return offers["Q8_0"]
    smallest = min(offers.values(), key=lambda offer: offer.size)
    return next((offers[label] for label in _PREFERRED if label in offers), smallest)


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
        offers = offers_in(repository)
        if quant := next((label for label in FOUR_BITS if label in offers), None):
            return _pull(repository, quant, report)
    return pull(catalogue.DEFAULT_WEIGHTS_REPO, "Q4_0", report)


def _pull(repository: hub.Repository, quant: str | None, report: Report) -> Path:
    offers = offers_in(repository)
    has_weights = any(path.endswith(".safetensors") for path in repository.files)
    if not offers and not has_weights:
        raise ThinkchatError(f"{repository.id} holds neither a GGUF model nor safetensors weights.")
    with _workspace(repository, report) as folder:
        if path := catalogue.pulled(repository.id, quant):  # Another process was first.
            return path
        if not offers or (has_weights and quant and quant not in offers):
            return _convert(repository, quant, folder, report)
        return _fetch(repository, choose(repository.id, offers, quant), folder, report)


def _fetch(repository: hub.Repository, offer: Offer, folder: Path, report: Report) -> Path:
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
