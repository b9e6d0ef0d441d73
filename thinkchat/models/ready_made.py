"""Choosing among the GGUF files of a repository."""

import re
from dataclasses import dataclass

from thinkchat.errors import ThinkchatError
from thinkchat.models.hub import RemoteFile, Repository
from thinkchat.models.names import DRAFTS, part_names, quant_in, whole_name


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
