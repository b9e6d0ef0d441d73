"""How the engine gets built, with stand-ins for the GPU's tools."""

import pytest

from scripts import setup_env
from tests.support.chatting import thinkchat

PROJECT = '"llama-cpp-python==1.2.3",'


@pytest.fixture
def tools(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("CUDA_HOME", str(tmp_path / "none"))
    monkeypatch.delenv("CMAKE_ARGS", raising=False)

    def install(name, output=""):
        (tmp_path / name).write_text(f"#!/bin/sh\necho '{output}'\n")
        (tmp_path / name).chmod(0o755)

    return install


def test_a_gpu_build_replaces_the_cpu_one_and_never_comes_from_the_cache(
    tools, tmp_path, monkeypatch, capsys
):
    runs = []
    monkeypatch.setattr(setup_env, "VENV", tmp_path)
    monkeypatch.setattr(setup_env, "run", lambda command, _, **env: runs.append((command, env)))
    tools("nvidia-smi", "GPU 0: Test")
    setup_env.install_engine(PROJECT)
    assert "not the CUDA toolkit" in (said := capsys.readouterr().out)
    assert "takes minutes" in said
    tools("nvcc")
    setup_env.install_engine(PROJECT)
    setup_env.install_engine(PROJECT)
    (cpu, cpu_env), (gpu, gpu_env) = runs
    assert "--no-cache-dir" not in cpu
    assert "CUDA" not in cpu_env["CMAKE_ARGS"]
    assert {"--no-cache-dir", "--force-reinstall"} <= set(gpu)
    assert "-DGGML_CUDA=ON" in gpu_env["CMAKE_ARGS"]


def test_doctor_notices_a_gpu_that_the_build_does_not_use(tools):
    if "none found" not in thinkchat("doctor").stdout:
        pytest.skip("this machine has a GPU")
    tools("nvidia-smi", "Test RTX")
    report = thinkchat("doctor", status=1).stdout
    assert "Test RTX is not used" in report
    assert "-DGGML_CUDA=ON" in report
    assert "--no-cache-dir" in report
