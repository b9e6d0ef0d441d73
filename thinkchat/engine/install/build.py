"""What the installed engine was built for, and how to build it for this machine's GPU."""

import platform
import shlex
import sys
from dataclasses import asdict, dataclass
from pathlib import Path

from thinkchat.engine.devices import usable_gpus
from thinkchat.engine.install.variant import VERSION, Variant, nvidia_gpu
from thinkchat.support.child import Child, Parent, first_packet
from thinkchat.support.errors import ThinkchatError

_AMD_VENDOR = "0x1002"


@dataclass(frozen=True)
class Build:
    version: str
    features: str
    gpus: list[str]


@dataclass(frozen=True)
class Gpu:
    name: str
    backend: str
    needs: str


def inspect_build() -> Build:
    """In a child process, since a broken build can abort on import."""
    if isinstance(said := first_packet(__name__), Child):
        raise ThinkchatError(f"llama-cpp-python does not load ({said.cause_of_death()}).")
    return Build(**said)


def machine_gpu() -> Gpu | None:
    if name := nvidia_gpu():
        return Gpu(name, "CUDA", "the CUDA toolkit")
    if (platform.system(), platform.machine()) == ("Darwin", "arm64"):
        return Gpu("The Apple GPU", "METAL", "Xcode's command-line tools")
    vendors = Path("/sys/class/drm").glob("renderD*/device/vendor")
    if any(vendor.read_text().strip() == _AMD_VENDOR for vendor in vendors):
        return Gpu("An AMD GPU", "VULKAN", "the Vulkan SDK")
    return None


def rebuild_command(gpu: Gpu | None, version: str = VERSION) -> str:
    # Without --no-cache-dir, pip would hand back the wheel that it built before.
    flags = Variant(f"-DGGML_{gpu.backend}=ON" if gpu else "").cmake_args
    return (
        f"CMAKE_ARGS={shlex.quote(flags)} {shlex.quote(sys.executable)} "
        f"-m pip install --force-reinstall --no-deps --no-cache-dir llama-cpp-python=={version}"
    )


def main() -> None:
    parent = Parent()
    import llama_cpp

    features = llama_cpp.llama_print_system_info().decode().replace(" = 1", "").replace(" |", "")
    parent.send(asdict(Build(llama_cpp.__version__, features.strip(), usable_gpus())))
