"""The steps of a conversion. All that can be refused is refused before the weights come."""

import re
import shutil
import subprocess
import sys
from functools import partial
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
_BITS = {
    "Q2_K": 3.6, "Q3_K_S": 4.0, "Q3_K_M": 4.4, "Q3_K_L": 4.7, "Q4_0": 5.0, "Q4_1": 5.4,
    "Q4_K_S": 5.1, "Q4_K_M": 5.3, "Q5_0": 5.9, "Q5_1": 6.3, "Q5_K_S": 5.9, "Q5_K_M": 6.0,
    "Q6_K": 6.7, "Q8_0": 8.6,
}  # fmt: skip
WORKER = Path(__file__).with_name("quantise_worker.py")
_TENSOR_LINE = re.compile(r"\[\s*(\d+)/\s*(\d+)\]")
_SMALL_MODEL = 1_000_000_000
_MAX_SETTINGS_FILE = 100 * MB
# What JSON of an unexpected shape raises in the code that reads it.
_MALFORMED = (ValueError, LookupError, TypeError, AttributeError, ArithmeticError)


class Conversion:
    """One repository's weights, on their way to a GGUF. `UnsupportedError` is final."""

    def __init__(
        self, repository: hub.Repository, quant: str | None, folder: Path, report: Report
    ) -> None:
        if quant not in (None, "F16", *_BITS):
            raise ThinkchatError(
                f"Cannot convert to {quant}. Choose from: {', '.join(_BITS)}, F16."
            )
        self._repository, self._folder, self._report = repository, folder, report
        self._name, self._scratch = repository.id.partition("/")[2], folder / ".scratch"
        shutil.rmtree(self._scratch, ignore_errors=True)
        try:
            config = self._table("config.json", required=True)
            self._architecture = Architecture(config)
            self._architecture.rope_divisors()  # Any missing key shows now, not after the download.
            self.weights = self._weight_files()
            self._metadata = self._read_metadata(config)
        except _MALFORMED as error:
            raise UnsupportedError(f"its settings are malformed ({error!r})") from None
        parameters = self._architecture.parameters
        self.quant = quant = quant or ("Q8_0" if parameters < _SMALL_MODEL else "Q4_0")
        # Room for the 16-bit GGUF and, beside it, the quantised one.
        self.scratch_bytes = int(parameters * (16 + _BITS.get(quant, 0)) / 8) + 20 * MB
        if quant != "F16":
            report(PullProgress(f"The weights will be converted to {quant}", needs_engine="later"))

    def run(self) -> Path:
        """Turn the downloaded weights into a GGUF inside the folder."""
        self._scratch.mkdir()
        result = self._scratch / f"{self._name}-{self.quant}.gguf"
        sources = [self._folder / file.path for file in self.weights]
        write = partial(write_gguf, self._metadata, self._architecture, sources)
        try:
            if self.quant == "F16":
                write(result, gguf.GGMLQuantizationType.F16, self._report)
            else:
                unquantised = self._scratch / "unquantised.gguf"
                write(unquantised, None, self._report)
                _quantise(unquantised, result, self.quant, self._report)
        except BaseException:
            shutil.rmtree(self._scratch)  # Unlike a download, this cannot be resumed.
            raise
        return result

    def _text(self, name: str) -> str:
        """One of the small files, which is downloaded when it is first read."""
        if (file := self._repository.files.get(name)) is None:
            return ""
        if file.size > _MAX_SETTINGS_FILE:
            raise UnsupportedError(f"its {name} is too large")
        hub.download(self._repository, [file], self._folder, "Reading the settings", self._report)
        return read_text(self._folder / name, _MAX_SETTINGS_FILE)

    def _table(self, name: str, required: bool = False) -> dict[str, Any]:
        if required and name not in self._repository.files:
            raise UnsupportedError(f"it has no {name}")
        return dict(parse_json(self._text(name) or "{}", name))

    def _weight_files(self) -> list[hub.RemoteFile]:
        index = self._table("model.safetensors.index.json")
        names = sorted(set(index["weight_map"].values())) if index else ["model.safetensors"]
        if missing := [name for name in names if name not in self._repository.files]:
            raise UnsupportedError(f"it has no {missing[0]}")
        return [self._repository.files[name] for name in names]

    def _read_metadata(self, config: dict[str, Any]) -> gguf.GGUFWriter:
        tokenizer = self._table("tokenizer.json", required=True)
        tokenizer_config = self._table("tokenizer_config.json")
        generation = self._table("generation_config.json")
        writer = gguf.GGUFWriter(None, self._architecture.name)
        writer.add_name(self._name)
        writer.add_file_type(gguf.LlamaFileType.MOSTLY_F16)  # Quantising overwrites it.
        self._architecture.describe(writer)
        size = self._architecture.vocabulary_size
        Vocabulary(tokenizer, tokenizer_config, config | generation, size).describe(writer)
        template = self._text("chat_template.jinja") or tokenizer_config.get("chat_template")
        if isinstance(template, list):
            template = {named["name"]: named["template"] for named in template}.get("default")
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


def _quantise(source: Path, target: Path, quant: str, report: Report) -> None:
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
