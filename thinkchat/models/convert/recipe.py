"""The steps of a conversion. All that can be refused is refused before the weights come."""

import re
import shutil
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import gguf

from thinkchat.models import hub
from thinkchat.models.convert.architecture import Architecture, UnsupportedError, write_gguf
from thinkchat.models.convert.vocabulary import Vocabulary
from thinkchat.models.progress import PullProgress, Report
from thinkchat.support.errors import ThinkchatError
from thinkchat.support.files import MB, parse_json, read_text
from thinkchat.support.text import one_line

# Rough bits a weight, on the high side: they size the disk-space check.
BITS = {
    "Q2_K": 3.6, "Q3_K_S": 4.0, "Q3_K_M": 4.4, "Q3_K_L": 4.7, "Q4_0": 5.0, "Q4_1": 5.4,
    "Q4_K_S": 5.1, "Q4_K_M": 5.3, "Q5_0": 5.9, "Q5_1": 6.3, "Q5_K_S": 5.9, "Q5_K_M": 6.0,
    "Q6_K": 6.7, "Q8_0": 8.6,
}  # fmt: skip
WORKER = Path(__file__).with_name("quantise_worker.py")
_TENSOR_LINE = re.compile(r"\[\s*(\d+)/\s*(\d+)\]")
_SMALL_MODEL = 1_000_000_000
_MAX_SETTINGS_FILE = 100 * MB
_SCRATCH = ".scratch"
# What JSON of an unexpected shape raises in the code that reads it.
_MALFORMED = (ValueError, LookupError, TypeError, AttributeError, ArithmeticError)


def quantise(source: Path, target: Path, quant: str, report: Report) -> None:
    total, last_line = source.stat().st_size, ""
    report(PullProgress("Quantising", 0, total, needs_engine="now"))
    # -P keeps the worker's neighbours from shadowing the modules that it imports.
    command = [sys.executable, "-P", str(WORKER), str(source), str(target), quant]
    with subprocess.Popen(
        command,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        encoding="utf-8",
        errors="replace",
        start_new_session=True,  # Ctrl-C is for the parent to act on.
    ) as worker:
        assert worker.stdout is not None
        try:
            for line in worker.stdout:
                if tensor := _TENSOR_LINE.match(line):
                    done = total * (int(tensor[1]) - 1) // int(tensor[2])
                    report(PullProgress("Quantising", done, total))
                if line.strip():
                    last_line = line
            status = worker.wait()
        finally:
            worker.kill()
    if status != 0:
        reason = one_line(last_line, 200) or "no message"
        raise ThinkchatError(f"Quantising to {quant} failed (status {status}): {reason}")
    report(PullProgress("Quantising", total, total))


class UnconvertibleError(ThinkchatError):
    """Trying again would not help."""


@dataclass(frozen=True)
class Recipe:
    repo: str
    quant: str
    architecture: Architecture
    metadata: gguf.GGUFWriter
    weights: list[hub.RemoteFile]

    @property
    def scratch_bytes(self) -> int:
        """Room for the 16-bit GGUF and, beside it, the quantised one."""
        return int(self.architecture.parameters * (16 + BITS.get(self.quant, 0)) / 8) + 20 * MB


@dataclass(frozen=True)
class _Settings:
    """The repository's small files, each downloaded when it is first read."""

    repository: hub.Repository
    folder: Path
    report: Report

    def text(self, name: str) -> str:
        if (file := self.repository.files.get(name)) is None:
            return ""
        if file.size > _MAX_SETTINGS_FILE:
            raise UnsupportedError(f"its {name} is too large")
        hub.download(self.repository, [file], self.folder, "Reading the settings", self.report)
        return read_text(self.folder / name, _MAX_SETTINGS_FILE)

    def table(self, name: str, required: bool = False) -> dict[str, Any]:
        if required and name not in self.repository.files:
            raise UnsupportedError(f"it has no {name}")
        return dict(parse_json(self.text(name) or "{}", name))


def prepare(repository: hub.Repository, quant: str | None, folder: Path, report: Report) -> Recipe:
    if quant not in (None, "F16", *BITS):
        raise ThinkchatError(f"Cannot convert to {quant}. Choose from: {', '.join(BITS)}, F16.")
    shutil.rmtree(folder / _SCRATCH, ignore_errors=True)
    settings = _Settings(repository, folder, report)
    with _refusing(repository.id, *_MALFORMED):
        config = settings.table("config.json", required=True)
        architecture = Architecture(config)
        architecture.rope_divisors()  # Any missing key shows now, not after the download.
        weights = _weight_files(settings)
        metadata = _metadata(settings, config, architecture)
    quant = quant or ("Q8_0" if architecture.parameters < _SMALL_MODEL else "Q4_0")
    if quant != "F16":
        report(PullProgress(f"The weights will be converted to {quant}", needs_engine="later"))
    return Recipe(repository.id, quant, architecture, metadata, weights)


def carry_out(recipe: Recipe, folder: Path, report: Report) -> Path:
    """Turn the downloaded weights into a GGUF inside `folder`."""
    scratch = folder / _SCRATCH
    scratch.mkdir()
    result = scratch / f"{recipe.repo.partition('/')[2]}-{recipe.quant}.gguf"
    sources = [folder / file.path for file in recipe.weights]
    try:
        with _refusing(recipe.repo):
            if recipe.quant == "F16":
                half = gguf.GGMLQuantizationType.F16
                write_gguf(recipe.metadata, recipe.architecture, sources, result, half, report)
            else:
                unquantised = scratch / "unquantised.gguf"
                write_gguf(recipe.metadata, recipe.architecture, sources, unquantised, None, report)
                quantise(unquantised, result, recipe.quant, report)
    except BaseException:
        shutil.rmtree(scratch)  # Unlike a download, this cannot be resumed.
        raise
    return result


@contextmanager
def _refusing(repo: str, *malformed: type[Exception]) -> Iterator[None]:
    try:
        yield
    except UnsupportedError as error:
        raise _refusal(repo, str(error)) from None
    except malformed as error:
        raise _refusal(repo, f"its settings are malformed ({error!r})") from None


def _refusal(repo: str, reason: str) -> UnconvertibleError:
    return UnconvertibleError(
        f"{repo} cannot be converted: {one_line(reason, 160)}. "
        "Pull a GGUF repository of this model instead."
    )


def _weight_files(settings: _Settings) -> list[hub.RemoteFile]:
    index = settings.table("model.safetensors.index.json")
    names = sorted(set(index["weight_map"].values())) if index else ["model.safetensors"]
    if missing := [name for name in names if name not in settings.repository.files]:
        raise UnsupportedError(f"it has no {missing[0]}")
    return [settings.repository.files[name] for name in names]


def _metadata(
    settings: _Settings, config: dict[str, Any], architecture: Architecture
) -> gguf.GGUFWriter:
    tokenizer = settings.table("tokenizer.json", required=True)
    tokenizer_config = settings.table("tokenizer_config.json")
    generation = settings.table("generation_config.json")
    writer = gguf.GGUFWriter(None, architecture.name)
    writer.add_name(settings.repository.id.partition("/")[2])
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_F16)  # Quantising overwrites it.
    architecture.describe(writer)
    size = architecture.vocabulary_size
    Vocabulary(tokenizer, tokenizer_config, config | generation, size).describe(writer)
    template = settings.text("chat_template.jinja") or tokenizer_config.get("chat_template")
    if isinstance(template, list):
        template = {each["name"]: each["template"] for each in template}.get("default")
    if isinstance(template, str):
        writer.add_chat_template(template)
    _describe_sampling(writer, generation)
    return writer


def _describe_sampling(writer: gguf.GGUFWriter, generation: dict[str, Any]) -> None:
    for key, add in (
        ("temperature", writer.add_sampling_temp),
        ("top_p", writer.add_sampling_top_p),
        ("min_p", writer.add_sampling_min_p),
        ("repetition_penalty", writer.add_sampling_penalty_repeat),
    ):
        if isinstance(value := generation.get(key), int | float) and 0 <= value <= 100:
            add(float(value))
    if isinstance(top_k := generation.get("top_k"), int) and 0 <= top_k < 2**31:
        writer.add_sampling_top_k(top_k)
