"""The models on this machine, each in a folder models/OWNER/NAME/QUANT, and browsing for others.

A model's folder appears by one rename, once all its files are complete. Until then they lie
under models/.partial.
"""

import os
import shlex
import shutil
from contextlib import suppress
from pathlib import Path

from thinkchat.core import config
from thinkchat.models import ollama
from thinkchat.models.names import parts_of, whole_name
from thinkchat.support.errors import ThinkchatError
from thinkchat.support.files import explaining, user_path
from thinkchat.support.records import Record

DEFAULT_LABEL = "SmolLM3-3B (4-bit)"
DEFAULT_DOWNLOAD_NOTE = (
    "About 1.9 GB. If the hub does not serve the ready-made file, 6.2 GB of weights are "
    "downloaded and converted instead, which needs 15 GB of free space for a while."
)
DEFAULT_GGUF_REPO = "ggml-org/SmolLM3-3B-GGUF"
DEFAULT_WEIGHTS_REPO = "HuggingFaceTB/SmolLM3-3B"


class StoredModel(Record, frozen=True):
    """A model, or a pull's leftovers. Its name is OWNER/NAME:QUANT, or that of a file put here."""

    name: str
    path: Path
    size: int

    @property
    def repo(self) -> str:
        return self.name.partition(":")[0]

    @property
    def quant(self) -> str:
        return self.name.partition(":")[2]


def models_folder() -> Path:
    return config.folder("data") / "models"


def partial_folder(repo: str) -> Path:
    return models_folder() / ".partial" / repo.replace("/", "--")


def installed() -> list[StoredModel]:
    root = models_folder()
    models = []
    for path in [*root.glob("*.gguf"), *root.glob("[!.]*/*/*/*.gguf")]:
        parts = parts_of(path)
        if path != parts[0] or not path.is_file():
            continue
        folders = path.relative_to(root).parts[:-1]
        name = "{}/{}:{}".format(*folders) if folders else whole_name(path.name)
        size = sum(part.stat().st_size for part in parts if part.is_file())
        models.append(StoredModel(name, path, size))
    return sorted(models, key=lambda model: model.name.lower())


def unfinished() -> list[StoredModel]:
    pulls = []
    for folder in sorted(models_folder().glob(".partial/*--*")):
        if folder.is_dir():
            size = sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())
            pulls.append(StoredModel(folder.name.replace("--", "/", 1), folder, size))
    return pulls


def pulled(repo: str, quant: str | None = None) -> Path | None:
    """This repository's model; with no `quant`, the one that was pulled last."""
    models = (model for model in installed() if model.repo.lower() == repo.lower())
    return _newest([model for model in models if quant in (None, model.quant)])


def pulled_default() -> Path | None:
    return pulled(DEFAULT_GGUF_REPO) or pulled(DEFAULT_WEIGHTS_REPO)


def default_installed() -> Path | None:
    """The model to run when none is named: the default one, or else the one pulled last."""
    return pulled_default() or _newest(installed())


def resolve(name_or_path: str) -> Path:
    path = Path(name_or_path)
    with suppress(OSError, RuntimeError, ValueError):  # A name need not be a valid path.
        path = path.expanduser()
        if path.is_file():
            return path.absolute()
    if matches := _matching(name_or_path):
        return _only(matches, name_or_path).path
    if name_or_path.lower().endswith(".gguf") or name_or_path.startswith(("/", ".", "~")):
        raise ThinkchatError(f"There is no model file at {path}.")
    raise _not_installed(name_or_path)


def shown_name(path: Path, own_name: str) -> str:
    """What to call a model. `own_name`, from inside the file, is for a blob with no manifest."""
    if ollama.is_blob(path):
        return ollama.name_of(path) or own_name or "Ollama model"
    return whole_name(path.name) if path.suffix.lower() == ".gguf" else path.name


def remove(name: str) -> None:
    """Delete a model, or what an interrupted pull left. Files elsewhere are never touched."""
    matches = _matching(name)
    leftovers = [pull for pull in unfinished() if name.lower() in _spellings(pull.repo)]
    with explaining(f"remove {name}"):
        if matches:
            _delete(_only(matches, name))
        elif leftovers:
            shutil.rmtree(leftovers[0].path)
        else:
            raise _not_installed(name)


def _delete(model: StoredModel) -> None:
    if not model.path.parent.resolve().is_relative_to(models_folder().resolve()):
        raise ThinkchatError(
            f"{model.name} lies in a linked folder, {model.path.parent.resolve()}. "
            "Delete it there, or remove the link."
        )
    for part in parts_of(model.path):
        part.unlink(missing_ok=True)
    with suppress(OSError):  # The first folder that still holds something ends this.
        for folder in model.path.relative_to(models_folder()).parents[:-1]:
            (models_folder() / folder).rmdir()


def _newest(models: list[StoredModel]) -> Path | None:
    paths = (model.path for model in models)
    return max(paths, key=lambda path: path.stat().st_mtime, default=None)


def _spellings(name: str) -> set[str]:
    return {name.lower(), name.lower().rpartition("/")[2]}


def _matching(name: str) -> list[StoredModel]:
    models = installed()
    if exact := [model for model in models if name in (model.name, str(model.path))]:
        return exact
    return [
        model
        for model in models
        if name.lower() in _spellings(model.name) | _spellings(model.repo)
        or name.lower() in (model.path.name.lower(), whole_name(model.path.name).lower())
    ]


def _only(matches: list[StoredModel], name: str) -> StoredModel:
    if len(matches) > 1:
        names = ", ".join(model.name for model in matches)
        raise ThinkchatError(f"{name} fits several models. Name one of: {names}.")
    return matches[0]


def _not_installed(name: str) -> ThinkchatError:
    names = ", ".join(model.name for model in installed()) or "none"
    repo = name if name.count("/") == 1 else "OWNER/NAME"
    return ThinkchatError(
        f"No model is called {name} (installed: {names}). "
        f"Get one with `thinkchat models pull {repo}`."
    )


def entries(place: Path, typed: str) -> list[tuple[str, Path]]:
    """What a typed path may lead to, the best first. A folder's name ends in a slash."""
    parent, slash, start = _meant(place, typed).rpartition("/")
    folder = place / user_path(parent + slash)
    ranked = []
    with suppress(OSError, ValueError):
        for path in folder.iterdir():
            name, is_folder = path.name, os.path.isdir(path)  # noqa: PTH112 (never raises)
            # A file of any name is taken when it is spelt out, as Ollama's have no suffix.
            offered = is_folder or name.lower().endswith(".gguf") or name == start
            hidden = name.startswith(".") and not start.startswith(".")
            if offered and not hidden and start.casefold() in name.casefold():
                rank = name != start, not _starts(name, start), is_folder, name.casefold()
                ranked.append((rank, f"{name}/" if is_folder else name, path))
        if start in ("", ".."):
            ranked.append(((not start, False, True, ""), "../", folder.resolve().parent))
    return [(name, path) for _, name, path in sorted(ranked)]


def completed(place: Path, typed: str, chosen: str | None = None) -> str:
    """`typed`, as far as its entries agree; where that adds nothing, up to the `chosen` name."""
    typed = _meant(place, typed)
    start = typed.rpartition("/")[2]
    names = [name for name, _ in entries(place, typed) if name != "../" and _starts(name, start)]
    shared = os.path.commonprefix(names)  # noqa: RUF071 (by character is meant)
    return typed.removesuffix(start) + (shared if len(shared) > len(start) else chosen or start)


def named_file(place: Path, typed: str) -> Path | None:
    """The file that `typed` spells out. A bare word is a model's name, whatever lies in `place`."""
    typed = _meant(place, typed)
    path = place / user_path(typed)
    is_path = "/" in typed or typed.lower().endswith(".gguf")
    return path if is_path and os.path.isfile(path) else None  # noqa: PTH113 (never raises)


def _meant(place: Path, typed: str) -> str:
    """The path as it is meant: terminals quote that of a file that is dropped on them."""
    with suppress(ValueError):
        (unquoted,) = shlex.split(typed)
        if os.path.isfile(place / user_path(unquoted)):  # noqa: PTH113 (pathlib's can raise)
            return unquoted
    return "~/" if typed == "~" else typed


def _starts(name: str, start: str) -> bool:
    return name.casefold().startswith(start.casefold())
