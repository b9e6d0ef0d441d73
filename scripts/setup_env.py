"""Creates .venv for the Makefile, with the engine built for this machine. Quick when up to date.

Runs on whatever `python3` is, so it needs only the standard library and checks the version itself.
"""

import hashlib
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
VENV = ROOT / ".venv"
PIP = [str(VENV / "bin" / "python"), "-m", "pip", "install", "--quiet"]
NEEDED = (3, 11)
BASE_FLAGS = "-DLLAVA_BUILD=OFF"
CUDA_FLAGS = "-DGGML_CUDA=ON"


def cuda_compiler():
    """The path of nvcc, if there is one and an NVIDIA GPU to build for."""
    if not shutil.which("nvidia-smi"):
        return None
    listing = subprocess.run(["nvidia-smi", "-L"], capture_output=True, text=True, check=False)
    if listing.returncode or "GPU" not in listing.stdout:
        return None
    toolkit = Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"), "bin")
    nvcc = shutil.which("nvcc") or shutil.which("nvcc", path=str(toolkit))
    if not nvcc:
        print("An NVIDIA GPU is here, but not the CUDA toolkit: the engine will use the CPU.")
    return nvcc


def engine_install(requirement, flags, nvcc):
    """The pip command, and what it adds to the environment."""
    command = [*PIP, "--no-deps", "--force-reinstall", requirement]
    if flags:
        # pip's wheel cache ignores build flags, and would hand back a CPU build.
        command += ["--no-cache-dir", "--no-binary", "llama-cpp-python"]
    environment = {"CMAKE_ARGS": f"{BASE_FLAGS} {flags}".strip()}
    return command, {**environment, "CUDACXX": nvcc} if nvcc else environment


def read(stamp):
    return stamp.read_text() if stamp.exists() else ""


def run(command, failure, **environment):
    if subprocess.run(command, cwd=ROOT, env={**os.environ, **environment}, check=False).returncode:
        sys.exit(failure)


def install_engine(project):
    requirement = re.search(r'"(llama-cpp-python==[^"]+)"', project).group(1)
    stamp = VENV / "engine.stamp"
    built, _, built_flags = read(stamp).partition(" ")
    nvcc = cuda_compiler()
    # Flags that the user once chose stay until they choose others.
    flags = os.environ.get("CMAKE_ARGS") or built_flags or (CUDA_FLAGS if nvcc else "")
    if (built, built_flags) == (requirement, flags):
        return
    print(f"Building llama.cpp ({flags or 'for the CPU'}). The first build takes minutes:")
    print("about ten on two cores, and longer for CUDA.", flush=True)
    command, environment = engine_install(requirement, flags, nvcc)
    advice = " For the CPU only: CMAKE_ARGS=-DGGML_CUDA=OFF make run" if flags else ""
    run(command, f"The build failed. It needs a C++ compiler.{advice}", **environment)
    stamp.write_text(f"{requirement} {flags}")


def main(dev):
    if sys.version_info < NEEDED:
        sys.exit("thinkchat needs Python 3.11 or later. Name one: make run PYTHON=python3.12")
    if not (VENV / "bin" / "pip").exists():
        run([sys.executable, "-m", "venv", str(VENV)], "Cannot create the environment .venv.")
    project = (ROOT / "pyproject.toml").read_text()
    install_engine(project)
    stamp, digest = VENV / "project.stamp", hashlib.sha256(project.encode()).hexdigest()
    if read(stamp) not in (digest + " dev", digest + " dev" * dev):
        print("Installing thinkchat and its dependencies.", flush=True)
        run([*PIP, "--editable", ".[dev]" if dev else "."], "The installation failed.")
        stamp.write_text(digest + " dev" * dev)


if __name__ == "__main__":
    main(dev="--dev" in sys.argv)
