import sys

import pytest
from click.testing import CliRunner

from tests.models.samples import gguf_bytes
from thinkchat.cli.models import models_command as command
from thinkchat.cli.preparing import pull_with_progress
from thinkchat.models import catalogue
from thinkchat.support.errors import ThinkchatError

REPO, FILE = "acme/Tiny", "tiny-Q4_0.gguf"


def run(*arguments):
    return CliRunner().invoke(command, arguments, catch_exceptions=False)


@pytest.fixture(autouse=True)
def served(hub):
    hub.repos[REPO] = hub.repos[catalogue.DEFAULT_GGUF_REPO] = {FILE: gguf_bytes()}


def test_pull_list_and_remove():
    pulled = run("pull", REPO, "--quant", "q4_0")
    path = catalogue.resolve("tiny")
    assert pulled.stdout == f"{path}\n"
    assert pulled.stderr == f"Looking up {REPO}\nDownloading\n"
    assert run("list").stdout.split() == ["acme/Tiny:Q4_0", "4", "kB", str(path)]
    run("rm", "tiny")
    assert "No models yet" in run("list").stderr


def test_no_repository_means_the_default():
    assert run("pull").stdout == f"{catalogue.pulled_default()}\n"


def test_an_unfinished_pull_is_listed_and_can_be_discarded(hub):
    hub.faults[FILE] = ["cut", 500, 500]
    with pytest.raises(ThinkchatError, match="broke off"):
        run("pull", REPO)
    assert f"Unfinished: {REPO} (2 kB)" in run("list").stderr
    run("rm", REPO)
    assert "Unfinished" not in run("list").stderr


def test_a_terminal_gets_bars(capsys, monkeypatch):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    pull_with_progress(REPO)
    output = capsys.readouterr()
    assert output.out == ""
    assert "4 kB of 4 kB" in output.err
