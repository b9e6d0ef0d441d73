"""An environment that lacks the engine, and a local package index to install it from.

The index serves the real engine, repacked from the environment that runs the tests. Its source
distribution stands in for the compiler: it prints steps as Ninja does, and hands over that wheel.
"""

import io
import os
import subprocess
import sys
import sysconfig
import tarfile
import threading
import venv
import zipfile
from contextlib import contextmanager
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from importlib.metadata import distribution
from pathlib import Path

from thinkchat.engine.install.variant import PACKAGE, VERSION

ROOT = Path(__file__).parents[2]
STEM = f"llama_cpp_python-{VERSION}"
WHEEL = f"{STEM}-py3-none-any.whl"
_PROJECT = '[build-system]\nrequires = []\nbuild-backend = "backend"\nbackend-path = ["."]\n'
_BACKEND = """
import os, shutil, sys, time, zipfile
from pathlib import Path

control, wheel = Path({control!r}), Path({wheel!r})

def prepare_metadata_for_build_wheel(folder, config_settings=None):
    zipfile.ZipFile(wheel).extract("{stem}.dist-info/METADATA", folder)
    return "{stem}.dist-info"

def build_wheel(folder, config_settings=None, metadata_directory=None):
    with (control / "builds").open("a") as builds:
        print(os.getpid(), os.environ["CMAKE_ARGS"], file=builds)
    print("[1/4] cc ggml.c", flush=True)
    while (control / "hold").exists():
        time.sleep(0.05)
    if (control / "fail").exists():
        sys.exit("ops.cpp:1:1: error: the disk is full")
    print("[4/4] c++ -o libllama.so", flush=True)
    return Path(shutil.copy(wheel, folder)).name
"""


def write_wheel(folder, loads=True):
    installed, path = distribution(PACKAGE), folder / WHEEL
    folder.mkdir(parents=True, exist_ok=True)
    with zipfile.ZipFile(path, "w") as wheel:
        for file in installed.files:
            is_library = file.parts[:2] == ("llama_cpp", "lib")
            if file.parts[0] == "llama_cpp" and file.suffix != ".pyc" and (loads or not is_library):
                wheel.write(file.locate(), str(file))
        wheel.writestr(f"{STEM}.dist-info/METADATA", installed.read_text("METADATA"))
        tags = "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n"
        wheel.writestr(f"{STEM}.dist-info/WHEEL", tags)
        wheel.writestr(f"{STEM}.dist-info/RECORD", "")
    return path


class _Quiet(SimpleHTTPRequestHandler):
    def log_message(self, *arguments):
        """Keeps standard error for the product."""


class NoEngine:
    """`hold` and `fail` are files that make the build wait, or fail, while they exist."""

    def __init__(self, folder):
        self.prefix, self.tools, self.index = folder / "venv", folder / "tools", folder / "index"
        self.hold, self.fail, self._builds = folder / "hold", folder / "fail", folder / "builds"
        self.command = [str(self.prefix / "bin/python"), "-m", "thinkchat"]
        self.tools.mkdir(parents=True)
        self._make_environment(folder / "libraries")
        self._write_source(folder)
        handler = partial(_Quiet, directory=self.index)
        self._server = ThreadingHTTPServer(("127.0.0.1", 0), handler)
        threading.Thread(target=self._server.serve_forever, args=(0.01,), daemon=True).start()
        url = f"http://127.0.0.1:{self._server.server_port}"
        self.variables = {
            "PATH": str(self.tools),
            "CUDA_HOME": str(folder / "none"),
            "PIP_CONFIG_FILE": os.devnull,
            "PIP_INDEX_URL": f"{url}/simple",
            "PIP_CACHE_DIR": str(folder / "pip"),
            "PIP_DISABLE_PIP_VERSION_CHECK": "1",
            "THINKCHAT_WHEEL_INDEX": f"{url}/whl",
        }

    def _make_environment(self, libraries):
        venv.create(self.prefix, symlinks=True)
        libraries.mkdir()
        for each in Path(sysconfig.get_path("purelib")).iterdir():
            if not each.name.startswith("llama_cpp"):
                (libraries / each.name).symlink_to(each)
        own = self.prefix / "lib/python{}.{}/site-packages".format(*sys.version_info)
        (own / "shared.pth").write_text(f"{libraries}\n{ROOT}\n")

    def _write_source(self, folder):
        wheel, project = write_wheel(folder / "built"), self.index / "simple" / PACKAGE
        backend = _BACKEND.format(control=str(folder), wheel=str(wheel), stem=STEM)
        project.mkdir(parents=True)
        with tarfile.open(project / f"{STEM}.tar.gz", "w:gz") as source:
            for name, text in {"pyproject.toml": _PROJECT, "backend.py": backend}.items():
                member = tarfile.TarInfo(f"{STEM}/{name}")
                member.size = len(text.encode())
                source.addfile(member, io.BytesIO(text.encode()))

    def offer_prebuilt(self, name, loads=True):
        write_wheel(self.index / "whl" / name / PACKAGE, loads)

    def add_tool(self, name, output=""):
        (self.tools / name).write_text(f"#!/bin/sh\necho '{output}'\n")
        (self.tools / name).chmod(0o755)

    @property
    def builds(self):
        """For each build so far, its process id and its CMAKE_ARGS."""
        lines = self._builds.read_text().splitlines() if self._builds.exists() else []
        return [(int(pid), flags) for pid, flags in (line.split(" ", 1) for line in lines)]

    @property
    def has_engine(self):
        return any(self.prefix.glob("lib/*/site-packages/llama_cpp/lib/libllama.*"))

    @contextmanager
    def start(self, *arguments):
        """A command that outlives the block is killed, or a failed test would wait for it."""
        pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        with subprocess.Popen([*self.command, *map(str, arguments)], text=True, **pipes) as process:
            try:
                yield process
            finally:
                process.kill()

    def run(self, *arguments, status=0):
        """Returns standard output and standard error."""
        with self.start(*arguments) as process:
            output, errors = process.communicate(timeout=300)
        assert process.returncode == status and "Traceback" not in errors, errors
        return output, errors

    def close(self):
        self.hold.unlink(missing_ok=True)
        self._server.shutdown()
        self._server.server_close()
