"""Installing the engine with pip when it is first needed: the makers' wheel, or a build."""

import asyncio
import atexit
import contextlib
import ctypes.util
import importlib.util
import os
import re
import shlex
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable
from concurrent import futures
from pathlib import Path

from filelock import FileLock, Timeout

from thinkchat.core.config import folder
from thinkchat.engine.install import variant as variants
from thinkchat.engine.install.build import inspect_build
from thinkchat.engine.install.variant import (
    PACKAGE,
    PREBUILT_VARIABLE,
    REQUIREMENT,
    Stamps,
    Variant,
)
from thinkchat.models.progress import PullProgress, Report
from thinkchat.support.errors import ThinkchatError
from thinkchat.support.files import private_folder
from thinkchat.support.text import one_line

INDEX_VARIABLE = "THINKCHAT_WHEEL_INDEX"
_MAKERS_INDEX = "https://abetlen.github.io/llama-cpp-python/whl"
_CUDA_WHEELS = {"11": "cu118", "12": "cu124", "13": "cu130"}
# Ninja writes "[3/74]" before each step, and Make "[  4%]".
_STEP = re.compile(r"\s*\[(?:(\d+)/(\d+)|\s*(\d+)%)\]")
_CAUSE = re.compile(r"\s*(ERROR:|CMake Error|\S+ (fatal )?error: )")
_LOOK_EVERY_S = 0.2
_STOP_PATIENCE_S = 5


class PipError(ThinkchatError):
    """Its message is the first line in which pip or a tool said what went wrong."""


class Installer:
    """Runs pip. `report` hears the progress, and `note` what to tell. `stop` is thread-safe."""

    def __init__(self, report: Report, note: Callable[[str], None]) -> None:
        self._report, self._note = report, note
        self._stamps, self._log = Stamps(Path(sys.prefix)), folder("cache") / "engine-install.log"
        self._process: subprocess.Popen[str] | None = None
        self._stopped = False

    def run(self) -> None:
        try:
            with self._alone():
                if engine_due():
                    self._install(self._stamps.choose())
        except OSError as error:
            raise ThinkchatError(f"Cannot install the engine in {sys.prefix}: {error}.") from None

    def stop(self) -> None:
        self._stopped = True
        if self._process and self._process.poll() is None:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self._process.pid, signal.SIGTERM)

    def _alone(self) -> contextlib.AbstractContextManager[object]:
        lock = FileLock(Path(sys.prefix, "engine.lock"))
        while True:
            with contextlib.suppress(Timeout):
                return lock.acquire(timeout=0.2)
            self._check_stopped()
            self._report(PullProgress("Waiting for another process to install the engine"))

    def _install(self, chosen: Variant) -> None:
        stamps = self._stamps
        if not importlib.util.find_spec("pip"):
            raise ThinkchatError(
                f"The engine is not installed, and {sys.prefix} has no pip to install it with. "
                f"Add {REQUIREMENT} to that environment."
            )
        variants.write(stamps.due, chosen)  # An installation that is cut short is done again.
        private_folder(self._log.parent)
        self._log.write_text("")
        try:
            if not (chosen.prebuilt and self._take_wheel(chosen.prebuilt)):
                chosen = Variant(chosen.flags)
                if stamps.present() != chosen:
                    self._build(chosen)
        except ThinkchatError:
            stamps.due.unlink()  # A choice that fails is not kept.
            raise
        variants.write(stamps.installed, chosen)
        stamps.due.unlink()

    def _take_wheel(self, name: str) -> bool:
        root = os.environ.get(INDEX_VARIABLE, "").strip().rstrip("/") or _MAKERS_INDEX
        index = f"{root}/{_cuda_wheel() if name == 'cuda' else name}"
        self._report(PullProgress(f"Fetching the prebuilt engine ({name})"))
        try:
            self._pip_install("--only-binary", PACKAGE, "--extra-index-url", index, "--retries=1")
        except PipError:
            self._note(f"No prebuilt {REQUIREMENT} could be had for {name}, so a build is used.")
            return False
        try:
            inspect_build()
        except ThinkchatError as error:
            self._note(f"The prebuilt engine is of no use here, so a build is used: {error}")
            self._pip("uninstall", "--yes", PACKAGE)
            return False
        return True

    def _build(self, chosen: Variant) -> None:
        _require_tools(chosen)
        if not chosen.flags and variants.nvidia_gpu():
            self._note("An NVIDIA GPU is here, but no CUDA toolkit: the engine will use the CPU.")
        self._report(PullProgress("Preparing to build the engine, which takes minutes"))
        # pip's wheel cache ignores build flags, and would hand back a CPU build.
        uncached = ["--no-cache-dir", "--no-binary", PACKAGE] if chosen.flags else []
        environment = {"CMAKE_ARGS": chosen.cmake_args}
        if chosen.turns_on("CUDA") and (nvcc := variants.nvcc()):
            environment["CUDACXX"] = nvcc
        try:
            self._pip_install("--verbose", *uncached, **environment)
        except PipError as error:
            cpu = f" For the CPU only, set CMAKE_ARGS={variants.CPU_FLAGS}."
            message = f"The engine could not be built ({error}). The whole log is in {self._log}."
            for_cpu = chosen.flags in ("", variants.CPU_FLAGS)
            raise ThinkchatError(message if for_cpu else message + cpu) from None

    def _pip_install(self, *options: str, **environment: str) -> None:
        # Forcing would also replace libraries that this process has loaded.
        replacing = ["--force-reinstall", "--no-deps"] if self._stamps.present() else []
        self._pip("install", *options, *replacing, REQUIREMENT, **environment)

    def _pip(self, *arguments: str, **environment: str) -> None:
        self._check_stopped()
        cause = ""
        with (
            tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch,
            self._log.open("a", encoding="utf-8", buffering=1) as log,
            subprocess.Popen(
                [sys.executable, "-P", "-m", "pip", "--no-input", *arguments],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                encoding="utf-8",
                errors="replace",
                env=os.environ | {"TMPDIR": scratch, "NINJA_STATUS": "[%f/%t] "} | environment,
                start_new_session=True,  # So that `stop` reaches the compilers too.
            ) as self._process,
        ):
            assert self._process.stdout
            for line in self._process.stdout:
                log.write(line)
                if self._stopped:
                    self.stop()
                elif step := _STEP.match(line):
                    done, total = int(step[1] or step[3]), int(step[2] or 100)
                    self._report(PullProgress("Building the engine", done, total, "steps"))
                elif not cause and _CAUSE.match(line):
                    cause = one_line(line, 200)
                elif cause.startswith("CMake Error") and cause.endswith(":"):  # The reason follows.
                    cause = one_line(f"{cause} {line}", 400)
        self._check_stopped()
        if status := self._process.returncode:
            raise PipError(cause or f"pip ended with status {status}")

    def _check_stopped(self) -> None:
        if self._stopped:
            raise InterruptedError("it was stopped")


def _cuda_wheel() -> str:
    """The wheel for the cuBLAS that is installed, which it needs."""
    major = (ctypes.util.find_library("cublas") or "").rpartition(".")[2]
    return _CUDA_WHEELS.get(major, _CUDA_WHEELS["12"])


def _require_tools(chosen: Variant) -> None:
    """CMake and Ninja need no check: pip fetches them."""
    missing = []
    named = "CMAKE_CXX_COMPILER" in chosen.flags or "CMAKE_TOOLCHAIN_FILE" in chosen.flags
    compilers = [os.environ["CXX"]] if os.environ.get("CXX") else ["c++", "g++", "clang++"]
    if not named and not any(map(_runs, compilers)):
        mac = sys.platform == "darwin"
        how = "xcode-select --install" if mac else "on Debian: sudo apt install build-essential"
        missing.append(f"a C++ compiler ({how})")
    if chosen.turns_on("CUDA") and "CMAKE_CUDA_COMPILER" not in chosen.flags:
        missing += [] if variants.nvcc() else ["the CUDA toolkit's nvcc"]
        missing += ["the CUDA toolkit's cuBLAS"] if _lacks_cublas() else []
    if chosen.turns_on("VULKAN") and not (os.environ.get("VULKAN_SDK") or _runs("glslc")):
        missing.append("the Vulkan SDK's glslc")
    if missing:
        wheel = f"set {PREBUILT_VARIABLE} to cpu, cuda or metal for a prebuilt engine, "
        raise ThinkchatError(
            f"Building the engine needs {' and '.join(missing)}. Install what is missing, "
            f"{'' if os.environ.get(PREBUILT_VARIABLE) else wheel}or use a server with --url."
        )


def _lacks_cublas() -> bool:
    """Whether nvcc's toolkit has the runtime's headers and not cuBLAS, as a minimal one does."""
    if not (nvcc := variants.nvcc()):
        return False
    headers = {path.name for path in Path(nvcc).resolve().parents[1].glob("include/*")}
    in_toolkit = "cublas_v2.h" in headers or "cuda_runtime.h" not in headers
    return not (in_toolkit or ctypes.util.find_library("cublas"))


def _runs(command: str) -> bool:
    """A Mac has stubs under the compilers' names, so being on the path is not enough."""
    try:
        asked = subprocess.run([*shlex.split(command), "--version"], capture_output=True)
    except (OSError, ValueError):
        return False
    return asked.returncode == 0


def engine_due() -> bool:
    """Whether it is missing, or `make` has found that another variant is wanted."""
    spec = importlib.util.find_spec("llama_cpp")
    return not (spec and spec.origin) or Stamps(Path(sys.prefix)).due.exists()


class Installation:
    """This process's installation of the engine. Anyone may start it or wait for it.

    It goes on when they stop waiting, and ends with the process. The listeners are called on its
    thread.
    """

    def __init__(self) -> None:
        self.progress: PullProgress | None = None  # While it runs.
        self.notes: list[str] = []  # Those that `on_note` has not shown.
        self.on_progress: Report = lambda progress: None
        self.on_note: Callable[[str], None] = self.notes.append
        self._outcome: futures.Future[None] | None = None
        self._starting = threading.Lock()

    def start(self) -> futures.Future[None]:
        """Joins one that is under way. It is done at once if no engine is due."""
        with self._starting:
            if not self._outcome or self._outcome.done():
                self._outcome = outcome = futures.Future[None]()
                outcome.set_running_or_notify_cancel()
                if engine_due():
                    self.progress = PullProgress("Preparing the engine")
                    threading.Thread(target=self._run, args=(outcome,), daemon=True).start()
                else:
                    outcome.set_result(None)
            return self._outcome

    def finish(self) -> None:
        """Wait for the one that was started, and raise its failure."""
        if self._outcome:
            self._outcome.result()

    def _run(self, outcome: futures.Future[None]) -> None:
        installer = Installer(self._report, self.on_note)
        atexit.register(threading.current_thread().join, _STOP_PATIENCE_S)
        atexit.register(installer.stop)  # The last to be registered runs first.
        try:
            installer.run()
            importlib.invalidate_caches()
        except Exception as error:
            self.progress = None
            outcome.set_exception(error)
        else:
            self.progress = None
            outcome.set_result(None)

    def _report(self, progress: PullProgress) -> None:
        self.progress = progress
        self.on_progress(progress)


installation = Installation()


async def engine_ready() -> list[str]:
    """Returns, with notices for the user, once the engine's process can be started."""
    await asyncio.wrap_future(installation.start())
    return installation.notes


def beside_engine(report: Report, start_now: bool) -> Report:
    """The report for a pull that runs beside the installation, and ends if that fails.

    Without `start_now`, the engine is installed only if the pull asks for it.
    """
    outcome = installation.start() if start_now else None

    def relay(progress: PullProgress) -> None:
        nonlocal outcome
        if progress.needs_engine:
            outcome = outcome or installation.start()
        while outcome and progress.needs_engine == "now" and not outcome.done():
            report(PullProgress("Waiting for the engine, to quantise with it"))
            futures.wait([outcome], _LOOK_EVERY_S)
        if outcome and outcome.done():
            outcome.result()
        report(progress)

    return relay
