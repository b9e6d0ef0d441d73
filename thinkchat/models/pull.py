"""Getting a model from the hub: a ready-made GGUF, or weights that are converted here.

Nothing is printed. An exception raised by `report` cancels the pull and reaches the caller;
what was downloaded stays for the next try.
"""

import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from thinkchat.models import catalogue, hub
from thinkchat.models.header import read_header
from thinkchat.models.hub import RemoteFile, Repository
from thinkchat.models.names import DRAFTS, parse_repo, part_names, quant_in, whole_name
from thinkchat.models.progress import PullProgress, Report
from thinkchat.support.errors import ThinkchatError
from thinkchat.support.files import private_folder
from thinkchat.support.text import one_line, size_label


def _with_dynamic(labels: str) -> tuple[str, ...]:
    """Each label, and then unsloth's variant of it."""
    return tuple(start + label for label in labels.split() for start in ("", "UD-"))


_FOUR_BITS = _with_dynamic("Q4_0 Q4_K_M Q4_K_XL Q4_K_L Q4_K_S Q4_K IQ4_NL IQ4_XS Q4_1 MXFP4 NVFP4")
# More bits come before fewer, since quality falls off quickly below four.
_PREFERRED = _FOUR_BITS + _with_dynamic(
    "Q5_K_M Q5_K_XL Q5_K_L Q5_K_S Q5_K Q5_0 Q5_1 Q6_K Q6_K_L Q6_K_XL Q8_0 Q8_K_XL F8_E4M3 "
    "Q3_K_XL Q3_K_L Q3_K_M IQ3_M Q3_K_S IQ3_S IQ3_XS IQ3_XXS Q2_K_XL Q2_K_L Q2_K IQ2_M"
)
# Fewer than a billion parameters, at 8.5 bits each.
_SMALL_Q8_BYTES = 1_062_500_000
# Vision projectors, importance matrices and draft models.
_NOT_A_MODEL = re.compile(rf"mmproj|(^|[-_./])imatrix\.gguf$|(^|/){DRAFTS}[^/]*$", re.IGNORECASE)
# Further into a name, these words also stand for how a whole model was made.
_DOUBTFUL = re.compile(f"imatrix|{DRAFTS}")
_Offers = dict[str, list[RemoteFile]]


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
        offers = _offers_in(repository)
        if quant := next((label for label in _FOUR_BITS if label in offers), None):
            return _pull(repository, quant, report)
    return pull(catalogue.DEFAULT_WEIGHTS_REPO, "Q4_0", report)


def _pull(repository: Repository, quant: str | None, report: Report) -> Path:
    offers = _offers_in(repository)
    has_weights = any(path.endswith(".safetensors") for path in repository.files)
    if not offers and not has_weights:
        raise ThinkchatError(f"{repository.id} holds neither a GGUF model nor safetensors weights.")
    with _workspace(repository, report) as folder:
        if path := catalogue.pulled(repository.id, quant):  # Another process was first.
            return path
        if not offers or (has_weights and quant and quant not in offers):
            return _convert(repository, quant, folder, report)
        quant = _choose(repository.id, offers, quant)
        _require_space(folder, hub.bytes_missing(offers[quant], folder))
        hub.download(repository, offers[quant], folder, "Downloading", report)
        files = [folder / file.path for file in offers[quant]]
        return _install(repository.id, quant, files, folder)


def _offers_in(repository: Repository) -> _Offers:
    """The complete models by label: the quantisation, or the file's name where that is taken."""
    offers: _Offers = {}
    ggufs = (path for path in repository.files if path.endswith(".gguf"))
    paths = [path for path in ggufs if not _NOT_A_MODEL.search(path)]
    plain = [path for path in paths if not _DOUBTFUL.search(Path(path).name)]
    for path in sorted(plain or paths, key=lambda path: (len(path), path)):
        parts = part_names(path)
        if path != parts[0] or not all(part in repository.files for part in parts):
            continue
        label = quant_in(whole_name(path))
        if label is None or label in offers:
            label = re.sub(r"[^A-Z0-9_.-]+", "-", whole_name(path).upper())
        offers.setdefault(label, [repository.files[part] for part in parts])
    return offers


def _choose(repo: str, offers: _Offers, quant: str | None) -> str:
    if quant is not None and quant not in offers:
        raise ThinkchatError(f"{repo} has no {quant} file. It has: {', '.join(sorted(offers))}.")
    sizes = {label: sum(file.size for file in files) for label, files in offers.items()}
    small = "Q8_0" in sizes and sizes["Q8_0"] < _SMALL_Q8_BYTES
    preferred = next((label for label in _PREFERRED if label in offers), None)
    return quant or ("Q8_0" if small else preferred) or min(sizes, key=sizes.__getitem__)


def _convert(repository: Repository, quant: str | None, folder: Path, report: Report) -> Path:
    from thinkchat.models.convert.architecture import UnsupportedError  # Brings in numpy and gguf.
    from thinkchat.models.convert.recipe import Conversion

    try:
        conversion = Conversion(repository, quant, folder, report)
        weights = conversion.weights
        _require_space(folder, hub.bytes_missing(weights, folder) + conversion.scratch_bytes)
        hub.download(repository, weights, folder, "Downloading the weights to convert", report)
        return _install(repository.id, conversion.quant, [conversion.run()], folder)
    except UnsupportedError as error:
        shutil.rmtree(folder)  # There is nothing to resume.
        raise ThinkchatError(
            f"{repository.id} cannot be converted: {one_line(str(error), 160)}. "
            "Pull a GGUF repository of this model instead."
        ) from None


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
def _workspace(repository: Repository, report: Report) -> Iterator[Path]:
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
