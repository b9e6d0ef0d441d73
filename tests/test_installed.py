"""What must work away from the checkout. `.ci/check-install` runs this against the wheel."""

import json
import re

from tests.support import documents as made
from tests.support.chatting import as_json, flags, scripted_model, thinkchat, thinks_then_answers
from tests.support.serving import on_engine
from tests.support.templates import THINKING
from tests.support.terminal import Terminal
from tests.support.tools import call, calling_model, servers_file, stepping
from thinkchat.core.config import config_path
from thinkchat.support.files import write_text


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


def test_serve_answers_the_sdk(smollm2, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with on_engine(smollm2, "--preset", "skip", "--answer", "The capital of France is") as served:
        assert "Paris" in served.ask(max_tokens=2, temperature=0).choices[0].message.content


def test_tune_reports_a_winner_and_the_baseline(hybrid, tmp_path):
    cases = (json.dumps({"prompt": f"What is {n} + 1?", "answer": str(n + 1)}) for n in (1, 2))
    (tmp_path / "sums.jsonl").write_text("\n".join(cases))
    options = "--cases", "sums.jsonl", "--max-tokens", 4, *flags(hybrid)
    results = as_json("tune", *options, cwd=tmp_path)
    assert results["best"]["name"] in {each["name"] for each in results["candidates"]}
    assert results["baseline"]["mean_tokens"] > 0


def test_a_remote_model_answers_in_the_tui_and_to_ask(tmp_path):
    """The light install is checked with this, since it has no engine."""
    with scripted_model(thinks_then_answers("Hm.", "From afar.")) as server:
        assert thinkchat("ask", "Hi", "--url", server.url, cwd=tmp_path).stdout == "From afar.\n"
        with Terminal("--url", server.url, cwd=tmp_path) as terminal:
            terminal.expect("Write a message")
            terminal.type("Hi\r")
            terminal.expect("From afar.")
            terminal.quit()


def test_version_and_completion(monkeypatch, tmp_path):
    assert re.fullmatch(r"thinkchat \d+\.\d+\.\d+\n", thinkchat("--version", cwd=tmp_path).stdout)
    monkeypatch.setenv("_THINKCHAT_COMPLETE", "bash_complete")
    monkeypatch.setenv("COMP_WORDS", "thinkchat ask --preset sk")
    monkeypatch.setenv("COMP_CWORD", "3")
    assert thinkchat(cwd=tmp_path).stdout.split() == ["plain,skip", "plain,skip-empty"]


def test_documents_and_tools_work_with_a_remote_model(tmp_path):
    made.write_invoice(tmp_path / "a.pdf")
    made.write_notes(tmp_path / "b.docx")
    made.write_page(tmp_path / "c.html")
    made.write_picture(tmp_path / "d.png")
    files = [word for name in ("a.pdf", "b.docx", "c.html", "d.png") for word in ("-f", name)]
    prompt = thinkchat("prompt", *files, "--template", THINKING, cwd=tmp_path).stdout
    assert all(text in prompt for text in ("Invoice 2041", "Minutes", "Opening hours", "[image"))
    tools = "--mcp", servers_file(tmp_path / "servers.json"), "--allow-tool", "act"
    with calling_model(stepping(call("act", how="this"), "Done.")) as server:
        turn = as_json("ask", "Go.", "--url", server.url, *tools, "--no-save", cwd=tmp_path)
    assert (turn["calls"][0]["result"], turn["answer"]) == ("did this", "Done.")


def test_a_command_runs_and_a_remote_models_code_is_written(tmp_path):
    with (
        scripted_model(thinks_then_answers("Hm.", "```\nx = 42\n```")) as server,
        Terminal("--url", server.url, cwd=tmp_path) as terminal,
    ):
        terminal.expect("Write a message")
        terminal.type("!echo $((6 * 7))\r")
        terminal.expect("Run this command?")
        terminal.type("\x13")
        terminal.expect("exit status 0")
        terminal.type("\r")
        terminal.expect("retry")
        terminal.type("/apply new.py\r")
        terminal.expect("a new file")
        terminal.type("\r")
        terminal.expect("Wrote new.py")
        terminal.quit()
    assert (tmp_path / "new.py").read_text() == "x = 42\n"
