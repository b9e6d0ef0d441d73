"""Builds the engine and llama-server from one source, checks the logits, and races the two.

    python -m benchmarks.same_source [STEP ...] [WORK ...] [MODEL ...]

WORK and MODEL are for the step `peer`.

It builds for CUDA where there is an NVIDIA GPU, or with CMAKE_ARGS, and leaves .venv alone. On a
machine with no network, put llama-cpp-python's source archive into .cache/same-source first.
"""

import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
FOLDER = ROOT / ".cache" / "same-source"
BUILT = FOLDER / "build" / "bin"
SERVER = BUILT / "llama-server"
_LEFT_OUT = "BUILD_TESTS", "BUILD_EXAMPLES", "BUILD_APP", "USE_PREBUILT_UI", "OPENSSL"
_STEPS = {
    "logits": ["pytest", "-q", "tests/engine"],
    "peer": ["benchmarks.peer"],
    "fitting": ["benchmarks.fitting"],
}


def _run(*command: object, env: dict[str, str] | None = None) -> None:
    subprocess.run(list(map(str, command)), check=True, env=env)


def _source() -> Path:
    if not any(FOLDER.glob("llama_cpp_python-*")):
        pin = re.findall(r'"(llama-cpp-python==[^"]+)"', Path("pyproject.toml").read_text())[0]
        pip = sys.executable, "-m", "pip", "download", "--quiet", "--no-deps"
        _run(*pip, "--no-binary", "llama-cpp-python", "--dest", FOLDER, pin)
    if not any(FOLDER.glob("llama_cpp_python-*/")):
        _run("tar", "-xf", next(FOLDER.glob("llama_cpp_python-*.tar.*")), "-C", FOLDER)
    return next(FOLDER.glob("llama_cpp_python-*/"))


def build() -> Path:
    """Returns the folder from which `llama_cpp` imports with this build."""
    source = _source()
    if not SERVER.exists():
        cuda = (
            "-DGGML_CUDA=ON -DCMAKE_CUDA_ARCHITECTURES=native" if shutil.which("nvidia-smi") else ""
        )
        flags = [f"-DLLAMA_{name}=OFF" for name in _LEFT_OUT]
        flags += ["-DCMAKE_BUILD_TYPE=Release", "-DCMAKE_BUILD_RPATH_USE_ORIGIN=ON"]
        flags += [
            f"-DCMAKE_PROJECT_llama.cpp_INCLUDE={ROOT}/thinkchat/engine/install/kernels.cmake"
        ]
        flags += shlex.split(os.environ.get("CMAKE_ARGS", cuda))
        _run("cmake", "-S", source / "vendor" / "llama.cpp", "-B", BUILT.parent, *flags)
        _run("cmake", "--build", BUILT.parent, "-j", os.cpu_count(), "--target", "llama-server")
    (link := source / "llama_cpp" / "lib").unlink(missing_ok=True)
    link.symlink_to(BUILT)
    (packages := FOLDER / "packages").mkdir(exist_ok=True)
    (link := packages / "llama_cpp").unlink(missing_ok=True)
    link.symlink_to(source / "llama_cpp")
    return packages


def main(names: list[str]) -> None:
    rest = [name for name in names if name not in ("build", *_STEPS)]
    if rest and "peer" not in names:
        sys.exit(f"No step {', '.join(rest)}. There are: build, {', '.join(_STEPS)}.")
    paths = filter(None, [str(build()), os.environ.get("PYTHONPATH")])
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join(paths),
        "SAME_SOURCE_SERVER": str(SERVER),
    }
    for step in filter(_STEPS.__contains__, names or _STEPS):
        _run(
            sys.executable, "-m", *_STEPS[step], *(rest if step == "peer" else ()), env=environment
        )


if __name__ == "__main__":
    main(sys.argv[1:])
