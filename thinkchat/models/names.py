"""How repositories, quantisations and the parts of a split GGUF are spelt."""

import re
from pathlib import Path

from thinkchat.support.errors import ThinkchatError
from thinkchat.support.text import one_line

_WORD = r"[A-Za-z0-9_][A-Za-z0-9_.-]{0,95}"
_REPO = re.compile(rf"(?:(?:https?://)?(?:huggingface|hf)\.co/)?({_WORD}/{_WORD})/?(?::(.+))?")
_QUANT = re.compile(
    r"(?<![A-Z0-9])(?:UD-)?(?:[IT]?Q\d(?:_[A-Z0-9]{1,3}(?![A-Z0-9]))*|BF16|FP?(?:16|32)"
    r"|(?:MX|NV)FP4|F8_E4M3)(?![A-Z0-9])"
)
_PART = re.compile(r"(.*)-(\d{5})-of-(\d{5})\.gguf", re.IGNORECASE)
DRAFTS = "(mtp|dflash|eagle3|dspark)-"  # How the name of a draft model starts.


def parse_repo(text: str, quant: str | None) -> tuple[str, str | None]:
    """Read `owner/name`, `owner/name:quant` or the address of the repository's page."""
    match = _REPO.fullmatch(text.strip())
    if not match:
        raise ThinkchatError(
            f"{one_line(text)!r} is not a repository. Write it as OWNER/NAME, "
            "such as HuggingFaceTB/SmolLM3-3B."
        )
    quants = {label.upper() for label in (quant, match[2]) if label}
    if len(quants) > 1:
        raise ThinkchatError(f"Choose one quantisation, not {' and '.join(sorted(quants))}.")
    return match[1], next(iter(quants), None)


def quant_in(file_name: str) -> str | None:
    found: list[str] = _QUANT.findall(file_name.upper())
    return found[-1].replace("FP16", "F16").replace("FP32", "F32") if found else None


def whole_name(file_name: str) -> str:
    """A GGUF's name without its part number and its extension."""
    match = _PART.fullmatch(file_name)
    return match[1] if match else file_name[: -len(".gguf")]


def part_names(file_name: str) -> list[str]:
    """All the files of the model that this file belongs to, the first part first."""
    match = _PART.fullmatch(file_name)
    if not match or not 1 <= int(match[2]) <= int(match[3]):
        return [file_name]
    start, end = file_name[: match.start(2)], file_name[match.end(2) :]
    return [f"{start}{number:05}{end}" for number in range(1, int(match[3]) + 1)]


def parts_of(path: Path) -> list[Path]:
    return [path.with_name(name) for name in part_names(path.name)]
