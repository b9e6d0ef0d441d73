"""Real servers on loopback, with one thread and a small context. Each context yields the URL."""

import importlib.util
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import httpx
import pytest

INSTALLED = Path.home() / ".cache" / "thinkchat-tests" / "servers"
LLAMA_BUILDS = (8646, 9222)
START_LIMIT_S = 120


def _missing(what, installer=".ci/install-servers"):
    reason = f"{what} is not installed: run {installer}"
    if os.environ.get("CI"):
        pytest.fail(reason)
    pytest.skip(reason)


def _program(folder, name):
    path = INSTALLED / folder / "bin" / name
    if not path.exists():
        _missing(folder)
    return path


def llama_program(build):
    return _program(f"llama-{build}", "llama-server")


def free_port():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return listener.getsockname()[1]


def _answers(url):
    try:
        return httpx.get(url, trust_env=False, verify=False).is_success
    except httpx.TransportError:
        return False


def _listens(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


@contextmanager
def started(command, port, ready_path, **variables):
    url = f"http://127.0.0.1:{port}"
    # The user's own settings for these programs must not reach them.
    own = ("LLAMA_", "OLLAMA_")
    inherited = {name: value for name, value in os.environ.items() if not name.startswith(own)}
    with tempfile.TemporaryFile() as log:
        process = subprocess.Popen(
            list(map(str, command)),
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            env=inherited | {"OMP_NUM_THREADS": "1", "MKL_NUM_THREADS": "1"} | variables,
            start_new_session=True,
        )
        try:
            deadline = time.monotonic() + START_LIMIT_S
            while not (_answers(url + ready_path) if ready_path else _listens(port)):
                if process.poll() is not None or time.monotonic() > deadline:
                    log.seek(0)
                    said = log.read().decode(errors="replace")
                    pytest.fail(f"{command[0]} did not start:\n{said}")
                time.sleep(0.1)
            yield url, process
        finally:
            with suppress(ProcessLookupError):  # The whole group: Ollama has a runner process.
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()


@contextmanager
def running(command, port, ready_path, **variables):
    with started(command, port, ready_path, **variables) as (url, _):
        yield url


@contextmanager
def llama_server(build, gguf, template=None, *extra_args):
    """An argument in `extra_args` overrides the same one given here."""
    port = free_port()
    command = [llama_program(build), "--jinja", "--no-warmup"]
    command += ["--host", "127.0.0.1", "--port", port, "--threads", 1, "--ctx-size", 1024]
    command += ["--model", gguf] if gguf else []  # Without a model it is a router.
    command += ["--chat-template-file", template] if template else []
    with running([*command, *extra_args], port, "/health") as url:
        yield url


@contextmanager
def llama_cpp_python_server(gguf, ctx=512):
    if not importlib.util.find_spec("uvicorn"):
        _missing("llama-cpp-python[server], from the dev extra,")
    port = free_port()
    command = [sys.executable, "-m", "llama_cpp.server", "--model", gguf, "--n_ctx", ctx]
    command += ["--n_threads", 1, "--n_threads_batch", 1, "--logits_all", "false"]
    with running(command, port, "/v1/models", HOST="127.0.0.1", PORT=str(port)) as url:
        yield url


@contextmanager
def ollama_server(gguf, store=None, ctx=512, **go_templates):
    """Serves the GGUF under each keyword's name, with that Go template, or None for its own."""
    program, port = _program("ollama", "ollama"), free_port()
    with tempfile.TemporaryDirectory() as home:
        variables = {"HOME": home, "OLLAMA_HOST": f"127.0.0.1:{port}", "OLLAMA_NO_CLOUD": "1"}
        variables |= {"OLLAMA_MODELS": str(store)} if store else {}
        with running([program, "serve"], port, "/", **variables) as url:
            for name, template in go_templates.items():
                recipe = Path(home) / "Modelfile"
                given = "" if template is None else f'TEMPLATE """{template}"""\n'
                recipe.write_text(
                    f"FROM {gguf}\n{given}PARAMETER num_thread 1\nPARAMETER num_ctx {ctx}\n"
                    'PARAMETER stop "<|im_end|>"\n'  # As the models of its library have.
                )
                command = [program, "create", name, "--file", recipe]
                subprocess.run(command, env=os.environ | variables, check=True, capture_output=True)
            yield url
