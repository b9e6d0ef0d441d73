"""The real command and the real pip, in an environment that has no engine yet."""

import json
import os
import signal

import pytest

from tests.models.hub import Hub
from tests.models.samples import weights_repo
from tests.support.chatting import flags, scripted_model
from tests.support.no_engine import NoEngine
from tests.support.other_programs import isolate, put
from tests.support.terminal import Terminal, wait_for
from thinkchat.engine.install import installer
from thinkchat.engine.install.variant import Stamps, Variant
from thinkchat.models import catalogue
from thinkchat.support.errors import ThinkchatError


@pytest.fixture
def bare(tmp_path, monkeypatch):
    isolate(monkeypatch, tmp_path / "user")
    environment = NoEngine(tmp_path / "a folder")
    for name in list(os.environ):
        if name.startswith(("PIP_", "CMAKE_", "CXX", "CUDACXX", "VULKAN_", "THINKCHAT_PREBUILT")):
            monkeypatch.delenv(name)
    for name, value in environment.variables.items():
        monkeypatch.setenv(name, value)
    yield environment
    environment.close()


@pytest.fixture
def hub(monkeypatch):
    """It has the default model only as weights, which have to be quantised."""
    with Hub() as server:
        template = {"chat_template": "{% for it in messages %}{{ it.content }}\n{% endfor %}"}
        server.repos[catalogue.DEFAULT_WEIGHTS_REPO] = weights_repo(tokenizer_config=template)
        monkeypatch.setenv("HF_ENDPOINT", server.url)
        yield server
        server.shutdown()


def ask(bare, model):
    output, errors = bare.run("ask", "Hi", "--json", "--max-tokens", 1, *flags(model))
    assert json.loads(output)["usage"]["generated"] == 1
    return errors


def test_a_server_needs_no_engine_and_no_compiler(bare):
    with scripted_model(lambda _: ["Hm.", "\n</think>\n\n", "Hello."]) as server:
        assert bare.run("ask", "Hi", "--url", server.url)[0] == "Hello.\n"
    assert not bare.has_engine


def test_missing_tools_are_named_in_one_message(bare, hybrid, monkeypatch):
    monkeypatch.setenv("CMAKE_ARGS", "-DGGML_CUDA=on")
    (message,) = bare.run("ask", "Hi", *flags(hybrid), status=1)[1].splitlines()
    assert all(it in message for it in ("C++ compiler", "nvcc", "THINKCHAT_PREBUILT", "--url"))
    monkeypatch.delenv("CMAKE_ARGS")
    assert Stamps(bare.prefix).choose() == Variant()


def test_a_wrong_model_is_refused_before_the_build(bare, tmp_path):
    bare.add_tool("c++")
    errors = bare.run("ask", "Hi", "--model", put(tmp_path / "m.gguf", b"not one"), status=1)[1]
    assert "not a GGUF" in errors
    assert not bare.builds


def test_the_model_is_downloaded_and_converted_while_the_engine_builds(bare, hub):
    bare.add_tool("c++")
    bare.hold.touch()
    question = "ask", "Hi", "--max-tokens", 1, "--threads", 1, "--json"
    with bare.start(*question) as process:
        awaited = {"Building the engine: 1 of 4 steps", "Converting"}
        awaited.add("Waiting for the engine, to quantise with it")
        while awaited and (line := process.stderr.readline()):
            awaited.discard(line.strip())
        assert not (awaited or bare.has_engine)
        bare.hold.unlink()
        output, errors = process.communicate()
    assert json.loads(output)["usage"]["generated"] == 1, errors
    assert catalogue.pulled_default().name == "SmolLM3-3B-Q4_0.gguf"
    assert "engine" not in bare.run(*question)[1]
    assert [flags for _, flags in bare.builds] == [Variant().cmake_args]


def test_a_pull_that_quantises_nothing_builds_nothing(bare, hub):
    bare.run("models", "pull", "--quant", "F16")
    assert not bare.has_engine


def test_an_interrupt_ends_the_build_and_a_failure_names_its_cause(bare, hybrid, home):
    bare.add_tool("c++")
    bare.hold.touch()
    with bare.start("ask", "Hi", *flags(hybrid)) as process:
        ((builder, _),) = wait_for(lambda: bare.builds)
        process.send_signal(signal.SIGINT)
        assert process.wait(60) == 130
    wait_for(lambda: has_ended(builder))
    bare.hold.replace(bare.fail)
    message = bare.run("ask", "Hi", *flags(hybrid), status=1)[1].splitlines()[-1]
    log = home / "cache/engine-install.log"
    assert "error: the disk is full" in message and str(log) in message
    assert "[1/4]" in log.read_text()


def has_ended(pid):
    try:
        os.kill(pid, 0)
    except ProcessLookupError:
        return True
    return False


def test_the_prebuilt_wheel_needs_no_compiler(bare, hybrid, monkeypatch):
    bare.offer_prebuilt("cpu")
    monkeypatch.setenv("THINKCHAT_PREBUILT", "CPU")
    assert "Fetching the prebuilt engine (cpu)" in ask(bare, hybrid)
    assert not bare.builds
    monkeypatch.delenv("THINKCHAT_PREBUILT")
    assert not Stamps(bare.prefix).renew()


@pytest.mark.parametrize(("offered", "said"), [(False, "No prebuilt"), (True, "does not load")])
def test_a_wheel_that_is_absent_or_does_not_load_gives_way_to_the_build(
    bare, hybrid, monkeypatch, offered, said
):
    bare.add_tool("c++")
    if offered:
        bare.offer_prebuilt("metal", loads=False)
    monkeypatch.setenv("THINKCHAT_PREBUILT", "metal")
    assert ask(bare, hybrid).count(said) == 1
    assert len(bare.builds) == 1
    assert Stamps(bare.prefix).present() == Variant()


def test_a_gpu_that_appears_gets_its_build_and_never_the_cached_one(bare, hybrid):
    bare.add_tool("c++")
    bare.add_tool("nvidia-smi", "GPU 0: Test")
    assert "no CUDA toolkit" in ask(bare, hybrid)
    bare.add_tool("nvcc")
    assert Stamps(bare.prefix).renew()  # As `make run` does.
    ask(bare, hybrid)
    assert ["-DGGML_CUDA=ON" in flags for _, flags in bare.builds] == [False, True]
    assert not Stamps(bare.prefix).renew()


def test_the_chat_builds_the_engine_for_a_model_on_disk(bare, hybrid):
    bare.add_tool("c++")
    bare.hold.touch()
    with Terminal("--threads", 1, "--max-tokens", 2, command=bare.command) as terminal:
        terminal.expect("A model on this machine needs the engine")
        terminal.type("pick\r")
        terminal.expect("Tab completes")
        terminal.type(f"{hybrid}\r")
        terminal.expect("building the engine")
        terminal.type("Hello\r")
        bare.hold.unlink()
        terminal.expect("token limit")
        terminal.quit()


def test_the_download_dialog_shows_the_build_beside_the_model(bare, hub):
    bare.add_tool("c++")
    bare.hold.touch()
    with Terminal("--threads", 1, command=bare.command) as terminal:
        terminal.expect("Download SmolLM3")
        terminal.type("download\r")
        terminal.expect("Building the engine: 1 of 4 steps")
        terminal.expect("Waiting for the engine")
        bare.hold.unlink()
        terminal.expect("SmolLM3-3B-Q4_0")
        terminal.quit()


def test_a_toolkit_without_cublas_is_named_before_the_build(tmp_path, monkeypatch):
    for name in ("bin/nvcc", "include/cuda_runtime.h"):
        (tmp_path / name).parent.mkdir()
        (tmp_path / name).touch(0o755)
    monkeypatch.setenv("CUDACXX", str(tmp_path / "bin/nvcc"))
    monkeypatch.setattr("ctypes.util.find_library", lambda name: None)
    with pytest.raises(ThinkchatError, match="cuBLAS"):
        installer._require_tools(Variant("-DGGML_CUDA=ON"))
    (tmp_path / "include/cublas_v2.h").touch()
    assert not installer._lacks_cublas()
