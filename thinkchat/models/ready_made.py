"""Choosing among the GGUF files of a repository."""

import re
from dataclasses import dataclass

from thinkchat.errors import ThinkchatError
from thinkchat.models.hub import RemoteFile, Repository
from thinkchat.models.names import part_names, quant_in, whole_name

FOUR_BITS = ("Q4_0", "Q4_K_M", "Q4_K_S", "IQ4_NL", "IQ4_XS", "Q4_1", "MXFP4")
_PREFERRED = (*FOUR_BITS, "Q5_K_M", "Q5_K_S", "Q5_0", "Q6_K", "Q8_0")
# Fewer than a billion parameters, at 8.5 bits each.
_SMALL_Q8_BYTES = 1_062_500_000
_NOT_A_MODEL = re.compile(r"mmproj|(^|[-_.])imatrix(\.gguf)$", re.IGNORECASE)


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
    for path in sorted(repository.files, key=lambda path: (len(path), path)):
        if not path.endswith(".gguf") or _NOT_A_MODEL.search(path):
            continue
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
