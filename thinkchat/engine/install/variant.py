"""Which variant of the engine an environment has, and which one it is to get.

`scripts/setup_env.py` imports this before anything is installed: use only the standard library.
"""

import os
import re
import shlex
import shutil
import subprocess
from dataclasses import dataclass
from pathlib import Path

from thinkchat.support.errors import ThinkchatError

PACKAGE, VERSION = "llama-cpp-python", "0.3.38"
REQUIREMENT = f"{PACKAGE}=={VERSION}"
PREBUILT_VARIABLE = "THINKCHAT_PREBUILT"
CUDA_FLAGS, CPU_FLAGS = "-DGGML_CUDA=ON", "-DGGML_CUDA=OFF"
_PREBUILT_NAMES = re.compile(r"cpu|metal|cuda|vulkan|cu\d+|rocm\d+")
_TRIM = Path(__file__).with_name("trim.cmake")


@dataclass(frozen=True)
class Variant:
    """A build with these CMake flags; or, before that, the makers' wheel of this name."""

    flags: str = ""
    prebuilt: str = ""

    @property
    def cmake_args(self) -> str:
        trim = shlex.quote(f"-DCMAKE_PROJECT_llama.cpp_INCLUDE={_TRIM}")
        return f"-DLLAVA_BUILD=OFF {trim} {self.flags}".strip()

    def turns_on(self, backend: str) -> bool:
        return bool(re.search(rf"GGML_{backend}(:BOOL)?=(on|1|true|yes)\b", self.flags, re.I))


class Stamps:
    """Two files in an environment: the variant that it has, and the one that is due."""

    def __init__(self, prefix: Path) -> None:
        self._prefix = prefix
        self.installed, self.due = prefix / "engine.stamp", prefix / "engine.due"

    def present(self) -> Variant | None:
        """The installed variant. None unless it is of the version that thinkchat needs."""
        name = f"{PACKAGE.replace('-', '_')}-{VERSION}[.+]*"
        found = any(self._prefix.glob(f"lib*/python*/site-packages/{name}"))
        return (_read(self.installed) or Variant()) if found else None

    def choose(self) -> Variant:
        """What the user once chose stays until they choose something else."""
        before = _read(self.due) or _read(self.installed) or Variant()
        flags = os.environ.get("CMAKE_ARGS", "").strip()
        prebuilt = _asked_prebuilt()
        if prebuilt is None:
            prebuilt = "" if flags else before.prebuilt
        flags = flags or before.flags
        if not flags and prebuilt != "cpu" and nvcc() and nvidia_gpu():
            flags = CUDA_FLAGS
        return Variant(flags, prebuilt)

    def renew(self) -> bool:
        """Mark the chosen variant as due unless it is present, and say whether it is due."""
        chosen, present = self.choose(), self.present()
        same = present and chosen.prebuilt == present.prebuilt
        if present and same and (chosen.prebuilt or chosen.flags == present.flags):
            self.due.unlink(missing_ok=True)
            return False
        write(self.due, chosen)
        return True


def write(stamp: Path, variant: Variant) -> None:
    stamp.write_text(f"{REQUIREMENT} {' '.join(variant.flags.splitlines())}\n{variant.prebuilt}")


def _read(stamp: Path) -> Variant | None:
    if not stamp.exists():
        return None
    build, _, prebuilt = stamp.read_text().partition("\n")
    return Variant(build.partition(" ")[2].strip(), prebuilt.strip())


def _asked_prebuilt() -> str | None:
    name = os.environ.get(PREBUILT_VARIABLE, "").strip().lower()
    if name == "off":
        return ""
    if name and not _PREBUILT_NAMES.fullmatch(name):
        raise ThinkchatError(
            f"{PREBUILT_VARIABLE} must be cuda, metal, cpu, off, or the name of one of the "
            f"makers' indexes, such as cu125 or vulkan. It is {name!r}."
        )
    return name or None


def nvcc() -> str | None:
    toolkit = Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"), "bin")
    return shutil.which(os.environ.get("CUDACXX") or "nvcc") or shutil.which("nvcc", path=toolkit)


def nvidia_gpu() -> str:
    """The first one's name, or nothing."""
    if not shutil.which("nvidia-smi"):
        return ""
    query = ["nvidia-smi", "--query-gpu=name", "--format=csv,noheader"]
    listing = subprocess.run(query, capture_output=True, text=True, check=False)
    return "" if listing.returncode else listing.stdout.strip().partition("\n")[0]
