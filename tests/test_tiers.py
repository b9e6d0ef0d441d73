"""The test run itself, tried on a small project of its own."""

import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
pytestmark = pytest.mark.slow


@pytest.fixture
def run(tmp_path):
    def run(files, *options, ci="", before=None):
        project = tmp_path / "project"
        for name, text in {"pytest.ini": "", **files}.items():
            (project / name).parent.mkdir(parents=True, exist_ok=True)
            (project / name).write_text(text)
        variables = {"PYTHONPATH": str(ROOT), "CI": ci, "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
        return subprocess.run(
            [sys.executable, "-m", "pytest", "-p", "tests.support.tiers", "-q", *options],
            cwd=project,
            env=os.environ | variables,
            preexec_fn=before,
            capture_output=True,
            text=True,
        ).stdout

    return run


def test_the_quick_tier_neither_imports_the_engine_nor_takes_a_model(run):
    tests = """
import pytest
def test_plain(): pass
def test_by_fixture(smollm2): pass
@pytest.mark.parametrize("model", ["dense"])
def test_by_name(model): pass
@pytest.mark.slow
def test_marked(): pass
"""
    files = {"tests/test_some.py": tests, "tests/engine/test_native.py": "import not_installed"}
    assert "1 passed, 3 deselected" in run(files, "--quick")


@pytest.mark.parametrize(
    ("ci", "has_folder", "result"),
    [("true", True, "1 failed, 1 skipped"), ("", True, "2 skipped"), ("true", False, "2 skipped")],
)
def test_ci_fails_on_a_skip_for_a_folder_that_is_there(run, tmp_path, ci, has_folder, result):
    tests = """
import pytest
def test_corpus(): pytest.skip("needs ../shared/gsm8k")
def test_gpu(): pytest.skip("there is no GPU")
"""
    if has_folder:
        (tmp_path / "shared").mkdir()
    assert result in run({"test_some.py": tests}, ci=ci)


def test_a_child_can_be_interrupted_when_the_run_is_a_background_job(run):
    tests = """
import signal, subprocess
def test_interrupt():
    assert subprocess.run(["sh", "-c", "kill -INT $$"]).returncode == -signal.SIGINT
"""
    said = run({"test_some.py": tests}, before=lambda: signal.signal(signal.SIGINT, signal.SIG_IGN))
    assert "1 passed" in said
