import json
import struct

import pytest
from click.testing import CliRunner

from tests.support.chatting import as_json, scripted_model, thinkchat
from tests.support.templates import CORPUS, EXPECTED, OWN, PLAIN, THINKING
from thinkchat.cli.template import template_command as command
from thinkchat.core.prefill import Prefill
from thinkchat.prompt.derive import derive_dialect
from thinkchat.prompt.template import Template
from thinkchat.support.errors import ThinkchatError

SMOLLM3 = [name for name in EXPECTED if "SmolLM3" in name]


def run(*arguments):
    return CliRunner().invoke(command, list(map(str, arguments)), catch_exceptions=False)


def write_gguf(path, **texts):
    def string(text):
        return struct.pack("<Q", len(text.encode())) + text.encode()

    keys = {"general.architecture": "llama"} | {f"tokenizer.{k}": v for k, v in texts.items()}
    pairs = [string(key) + struct.pack("<I", 8) + string(value) for key, value in keys.items()]
    path.write_bytes(b"GGUF" + struct.pack("<IQQ", 3, 0, len(pairs)) + b"".join(pairs) + bytes(32))
    return path


def test_check_names_each_drift_and_exits_zero():
    result = run("check", THINKING)
    assert result.exit_code == 0
    assert "not stable" in result.stdout
    assert "reasoning stripped (thinking, " in result.stdout
    assert "empty think block removed (plain, skipped" in result.stdout
    assert r'was   "<think>\nThis is step 1.' in result.stdout


def test_check_says_what_our_own_chat_loses_on_a_stable_template():
    arguments = "check", PLAIN, "--markers", "<think>", "</think>"
    report = json.loads(run(*arguments, "--json").stdout)
    assert (report["stable"], report["reasoning"]) == (True, True)
    assert report["chat"] == {"template": "reasoning stripped", "exact": None}
    assert "no field for reasoning, so the chat leaves old reasoning out. --history exact" in (
        run(*arguments).stdout
    )
    assert "own chat keeps the cache" in run("check", OWN / "channels.jinja").stdout


@pytest.mark.parametrize("history", ["template", "exact"])
@pytest.mark.parametrize("name", ["channels.jinja", "thinking.jinja", *SMOLLM3])
def test_check_agrees_with_the_chat(name, history):
    path = CORPUS / name if name in SMOLLM3 else OWN / name
    dialect = derive_dialect(Template.from_file(path))
    turn = dialect.spell(Prefill("Hm.", answer="Yes.")).removeprefix(dialect.opened)
    with scripted_model(lambda prompt: [turn + dialect.ending]) as server:
        options = "--url", server.url, "--template", path, "--history", history
        as_json("ask", "One", *options)
        miss = as_json("ask", "Two", "--continue")["cache"]["miss"]
    report = json.loads(run("check", path, "--json").stdout)
    assert report["chat"][history] == (miss and miss["cause"])


@pytest.mark.parametrize("name", ["compound.jinja", "switched.jinja"])
def test_check_on_markers_of_several_tokens_and_on_a_switch(name):
    report = json.loads(run("check", OWN / name, "--json").stdout)
    assert (report["stable"], report["chat"]["template"]) == (True, None)


def test_check_reports_a_failed_proof(tmp_path):
    source = PLAIN.read_text().replace("turn.content", "turn.content ~ turn.reasoning_content")
    (path := tmp_path / "late.jinja").write_text(source)
    assert "not in a block before the answer" in run("check", path).stdout


def test_prompt_takes_markers_and_arguments():
    named = thinkchat("prompt", "Hi", "--template", PLAIN, "--markers", "[A]", "[B]", "--close")
    assert named.stdout.endswith("assistant\n[A][B]")
    low = thinkchat(
        "prompt", "Hi", "--template", OWN / "switched.jinja", "--template-arg=depth=low"
    )
    assert low.stdout == "<|head|>Depth: low<|over|><|user|>Hi<|over|><|assistant|><mull>"


def test_check_as_json():
    report = json.loads(run("check", THINKING, "--json").stdout)
    scenarios = {each["name"]: each for each in report["scenarios"]}
    assert report["stable"] is False
    assert [scenarios[name]["status"] for name in ("thinking", "dropped", "date")] == [
        "drifts",
        "warning",
        "extends",
    ]
    (drift,) = scenarios["tools"]["drifts"]
    assert (drift["cause"], drift["after"]) == ("reasoning stripped", "user")
    assert drift["characters_lost"] > 12_000
    assert json.loads(run("check", PLAIN, "--json").stdout)["stable"] is True


def test_strict_fails_only_on_drift():
    assert run("check", PLAIN, "--strict").exit_code == 0
    with pytest.raises(ThinkchatError, match="drifts"):
        run("check", THINKING, "--strict")


def test_fix_prints_the_template_alone_and_it_passes_the_check(tmp_path):
    result = run("fix", THINKING)
    condition = "loop.index0 > scan.last_query_index"
    assert result.stdout == THINKING.read_text().replace(condition, "true")
    assert "For the model: Old reasoning stays" in result.stderr
    assert "After the patch: stable" in result.stderr
    (tmp_path / "fixed.jinja").write_text(result.stdout)
    assert json.loads(run("check", tmp_path / "fixed.jinja", "--json").stdout)["stable"]


def test_the_one_line_patch_says_what_still_drifts():
    result = run("fix", THINKING, "--patch", "one-line")
    assert "last_query_index and reasoning_content" in result.stdout
    assert "After the patch: not stable. It drifts in: plain, thinking" in result.stderr


def test_a_stable_template_is_printed_unchanged():
    result = run("fix", PLAIN)
    assert result.stdout == PLAIN.read_text()
    assert "needs no patch" in result.stderr


def test_fix_refuses_where_it_knows_no_patch():
    with pytest.raises(ThinkchatError, match=r"text moved.*no known patch"):
        run("fix", OWN / "moving_system.jinja")


@pytest.mark.parametrize("name", ["model.gguf", "blob-without-suffix"])
def test_a_gguf_gives_the_same_as_its_template(name, tmp_path):
    model = write_gguf(tmp_path / name, chat_template=THINKING.read_text())
    assert run("check", model, "--json").stdout == run("check", THINKING, "--json").stdout
    assert run("fix", model).stdout == run("fix", THINKING).stdout


def test_files_that_hold_no_template(tmp_path):
    (tmp_path / "binary").write_bytes(b"\x89PNG\0\0\0\xff")
    (tmp_path / "empty").touch()
    causes = {
        write_gguf(tmp_path / "bare.gguf"): "has no chat template",
        tmp_path / "missing.jinja": "Cannot read",
        tmp_path / "binary": "binary file",
        tmp_path / "empty": "not a chat template",
        tmp_path: "Cannot read",
    }
    for path, cause in causes.items():
        with pytest.raises(ThinkchatError, match=cause):
            run("check", path)


def test_a_template_cannot_drive_the_terminal(tmp_path):
    path = tmp_path / "loud.jinja"
    path.write_text("{{ raise_exception('\x1b]0;title\x07') if tools }}" + PLAIN.read_text())
    output = run("check", path).stdout
    assert "␛]0;title␇" in output
    assert "\x1b" not in output


def test_an_installed_model_is_checked_by_its_name(home):
    folder = home / "data/models/owner/Small/Q4_0"
    folder.mkdir(parents=True)
    write_gguf(folder / "Small-Q4_0.gguf", chat_template=THINKING.read_text())
    assert run("check", "Small").output.startswith("The template of Small-Q4_0.gguf")
