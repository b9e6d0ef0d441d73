"""What must work away from the checkout. `.ci/check-install` runs this against the wheel."""

import re

from tests.support.chatting import as_json, flags, thinkchat
from tests.support.terminal import Terminal
from thinkchat.config import config_path
from thinkchat.files import write_text


def test_the_tui_runs_with_a_shipped_theme_and_preset(smollm2, tmp_path):
    write_text(config_path(), 'theme = "paper"')
    options = (
        "--preset",
        "skip",
        "--answer",
        "The capital of France is",
        "--temperature",
        0,
        "--max-tokens",
        2,
    )
    with Terminal(*flags(smollm2), *options, cwd=tmp_path) as terminal:
        terminal.expect("Write a message")
        terminal.type("Capital of France?\r")
        terminal.expect("France is Paris.")
        terminal.quit()
    assert "theme must be" not in terminal.output


def test_ask_and_the_shipped_case_sets(hybrid, tmp_path):
    options = *flags(hybrid), "--max-tokens", 1
    assert as_json("ask", "Hi", "-p", "plan", *options, cwd=tmp_path)["usage"]["generated"] == 1
    assert as_json("compare", "--cases", "coding", *options, cwd=tmp_path)["summary"]["pairs"] == 10
    assert len(as_json("sweep", "--cases", "word-problems", *options, cwd=tmp_path)["lengths"]) == 4


def test_version_and_completion(monkeypatch, tmp_path):
    assert re.fullmatch(r"thinkchat \d+\.\d+\.\d+\n", thinkchat("--version", cwd=tmp_path).stdout)
    monkeypatch.setenv("_THINKCHAT_COMPLETE", "bash_complete")
    monkeypatch.setenv("COMP_WORDS", "thinkchat ask --preset sk")
    monkeypatch.setenv("COMP_CWORD", "3")
    assert thinkchat(cwd=tmp_path).stdout.split() == ["plain,skip", "plain,skip-empty"]
