"""What `make` installs, and which engine it chooses, with stand-ins for the tools."""

import tomllib

import pytest

from scripts import setup_env
from tests.support.chatting import thinkchat
from thinkchat.engine.install.variant import REQUIREMENT, VERSION, Stamps, Variant, write
from thinkchat.support.errors import ThinkchatError

PROJECT = (setup_env.ROOT / "pyproject.toml").read_text()


@pytest.fixture(autouse=True)
def tools(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("CUDA_HOME", str(tmp_path / "none"))
    for name in ("CMAKE_ARGS", "CUDACXX", "THINKCHAT_PREBUILT"):
        monkeypatch.delenv(name, raising=False)

    def install(name, output=""):
        (tmp_path / name).write_text(f"#!/bin/sh\necho '{output}'\n")
        (tmp_path / name).chmod(0o755)

    return install


def put_engine(prefix, version=VERSION):
    (prefix / f"lib/python3.11/site-packages/llama_cpp_python-{version}.dist-info").mkdir(
        parents=True
    )


@pytest.fixture
def make(tmp_path, monkeypatch):
    """Returns the commands that a set-up would run, each as one line."""
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin/pip").touch()
    monkeypatch.setattr(setup_env, "VENV", tmp_path)

    def set_up(light=False, dev=False, tools=False):
        commands = []
        monkeypatch.setattr(setup_env, "run", lambda words, _: commands.append(" ".join(words)))
        setup_env.set_up_venv(PROJECT, light, dev)
        if tools:
            setup_env.add_tools(PROJECT)
        return commands

    return set_up


def test_a_plain_pip_install_brings_the_engine_that_would_be_built():
    assert REQUIREMENT in tomllib.loads(PROJECT)["project"]["dependencies"]


def test_make_run_leaves_the_engine_out_and_make_setup_adds_it(make):
    libraries, project = make(light=True)
    assert "textual" in libraries and "llama" not in libraries
    assert project.endswith("--no-deps --editable .")
    assert make(light=True) == []
    engine, tools = make(dev=True)
    assert engine.endswith("-m thinkchat.cli.preparing") and tools.endswith(".[dev]")


def test_the_quick_tests_get_their_tools_and_nothing_that_compiles(make):
    commands = make(light=True, tools=True)
    assert "pytest" in commands[-1]
    assert not any("llama" in command or "preparing" in command for command in commands)
    assert make(light=True, tools=True) == make(light=True) == []


@pytest.mark.parametrize("flags", ["", "-DGGML_VULKAN=ON -DGGML_NATIVE=OFF"])
def test_an_update_of_the_project_keeps_the_engine(make, tmp_path, flags):
    put_engine(tmp_path)
    (tmp_path / "engine.stamp").write_text(f"{REQUIREMENT} {flags}")
    (tmp_path / "project.stamp").write_text("0123 dev")
    (update,) = make(dev=True)
    assert update.endswith("--editable .[dev]")
    assert make() == make(light=True) == []
    assert not Stamps(tmp_path).due.exists()


def test_another_version_is_replaced_with_the_flags_that_were_chosen(tmp_path):
    put_engine(tmp_path, "0.3.1")
    (tmp_path / "engine.stamp").write_text("llama-cpp-python==0.3.1 -DGGML_VULKAN=ON")
    assert Stamps(tmp_path).renew()
    assert Stamps(tmp_path).choose() == Variant("-DGGML_VULKAN=ON")


def test_a_choice_waits_until_the_engine_is_needed(make, tmp_path, monkeypatch, tools):
    tools("nvidia-smi", "GPU 0: Test")
    tools("nvcc")
    monkeypatch.setenv("CMAKE_ARGS", "-DGGML_CUDA=OFF")
    make(light=True)
    monkeypatch.delenv("CMAKE_ARGS")
    make(light=True)
    assert Stamps(tmp_path).choose() == Variant("-DGGML_CUDA=OFF")


@pytest.mark.parametrize(
    ("name", "value", "chosen"),
    [
        ("THINKCHAT_PREBUILT", "", Variant(prebuilt="cuda")),
        ("THINKCHAT_PREBUILT", " CU125 ", Variant(prebuilt="cu125")),
        ("THINKCHAT_PREBUILT", "off", Variant()),
        ("CMAKE_ARGS", "-DGGML_VULKAN=ON", Variant("-DGGML_VULKAN=ON")),
    ],
)
def test_a_prebuilt_engine_stays_until_another_choice(tmp_path, monkeypatch, name, value, chosen):
    stamps = Stamps(tmp_path)
    put_engine(tmp_path)
    write(stamps.installed, Variant(prebuilt="cuda"))
    monkeypatch.setenv(name, value)
    assert (stamps.renew(), stamps.choose()) == (bool(value), chosen)


def test_an_unknown_kind_of_wheel_is_refused(tmp_path, monkeypatch):
    monkeypatch.setenv("THINKCHAT_PREBUILT", "yes")
    with pytest.raises(ThinkchatError, match="must be cuda, metal, cpu"):
        Stamps(tmp_path).choose()


@pytest.mark.engine
def test_doctor_notices_a_gpu_that_the_build_does_not_use(tools):
    if "none found" not in thinkchat("doctor").stdout:
        pytest.skip("this machine has a GPU")
    tools("nvidia-smi", "Test RTX")
    report = thinkchat("doctor", status=1).stdout
    assert "Test RTX is not used" in report
    assert "-DGGML_CUDA=ON" in report
    assert "--no-cache-dir" in report
