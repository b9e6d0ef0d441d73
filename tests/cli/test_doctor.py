import json
import subprocess
import threading

import pytest
from click.testing import CliRunner

from tests.backends.remote.support import CHAT, RAW
from tests.doctor.test_live import able, dropped, raw_server
from tests.support.chatting import COMMAND, as_json, flags, thinkchat
from tests.support.scripted_server import ScriptedServer, chat_stream, model_list
from thinkchat.cli.main import cli
from thinkchat.core.config import config_path
from thinkchat.doctor.live import CHECKS
from thinkchat.engine.devices import Memory
from thinkchat.support.errors import ThinkchatError
from thinkchat.support.files import write_text

KEY = "sk-a1/B2c3d4e5f6g7h8"


def doctor(*arguments):
    return CliRunner().invoke(cli, ["doctor", *map(str, arguments)], catch_exceptions=False)


def test_the_report_as_json(hybrid):
    report = as_json("doctor", *flags(hybrid))
    texts = {each["topic"]: each["text"] for each in report["setup"] if not each["problem"]}
    assert (report["live"], report["problems"], texts["route"]) == (None, 0, "embedded")
    assert "Python 3." in texts["thinkchat"]
    assert texts["memory"].startswith("fits ")


def test_live_stores_nothing(hybrid, home):
    report = json.loads(doctor("--live", "--json", *flags(hybrid)).stdout)
    assert [each["check"] for each in report["live"]] == list(CHECKS)
    assert report["live"][0]["replies"][0]["route"] == "embedded"
    files = {path.name: path.stat().st_size for path in home.rglob("*") if path.is_file()}
    assert files == {"starting.lock": 0}


def test_a_failure_is_marked_with_its_remedy():
    with raw_server(passed=dropped) as server:
        server.routes["/props"] |= {"build_info": "b1234"}
        report = thinkchat("doctor", "--live", "--url", server.url, status=1).stdout
    assert "version b1234" in report
    assert "\n! steer      fails" in report
    assert "try --route chat" in report


def test_a_line_appears_before_the_next_check_ends():
    first_line_seen = threading.Event()

    def model(prompt):
        assert "6204" in prompt or first_line_seen.wait(120)
        return able(prompt)

    with raw_server(model) as server:
        command = [*COMMAND, "doctor", "--live", "--url", server.url]
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
            next(line for line in process.stdout if line.startswith("  reply"))
            assert len(server.bodies(RAW)) <= 2
            first_line_seen.set()
            assert "tools      works" in process.stdout.read()
    assert process.returncode == 0


@pytest.mark.parametrize("form", [[], ["--json"]])
def test_neither_a_key_nor_the_home_folder_is_shown(form, monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("THINKCHAT_API_KEY", KEY)

    def echo(received):
        return chat_stream(
            "So, this is what you have sent to me: ", received.headers["authorization"]
        )

    with ScriptedServer({"/v1/models": model_list("m"), CHAT: echo}) as server:
        report = doctor("--live", "--url", server.url, *form).output
    assert "~/home/config/config.toml" in report
    assert "what you have sent" in report
    assert str(tmp_path) not in report
    assert KEY[:5] not in report


@pytest.mark.parametrize(
    "text",
    [
        f'[profiles.a]\nurl = "localhost:1"\nheaders = "Authorization: Bearer {KEY}"',
        f'url = "http://localhost:1/v1?api_key={KEY}"',
    ],
)
def test_a_key_in_a_wrong_config_is_not_shown(text):
    write_text(config_path(), text)
    done = doctor("--live")
    assert (done.exit_code, "! config" in done.output, KEY[:5] in done.output) == (1, True, False)


def test_an_unproven_dialect_is_a_problem(hybrid):
    done = doctor(*flags(hybrid), "--markers", "[a]", "[/a]")
    assert done.exit_code == 1
    assert "! dialect" in done.output


def test_an_engine_that_is_not_installed_yet_is_no_problem(monkeypatch):
    monkeypatch.setattr("thinkchat.doctor.diagnosis.engine_due", lambda: True)
    with raw_server() as server:
        done = doctor("--live", "--url", server.url)
    assert (done.exit_code, "a server needs none" in done.output) == (0, True)


def test_a_broken_engine_is_a_problem_only_where_it_is_needed(monkeypatch, hybrid):
    def broken():
        raise ThinkchatError("The engine does not load.")

    monkeypatch.setattr("thinkchat.engine.install.build.inspect_build", broken)
    assert "! engine" in doctor(*flags(hybrid)).output
    with raw_server() as server:
        assert doctor("--url", server.url).exit_code == 0


def test_a_model_that_cannot_fit_is_a_problem(hybrid, monkeypatch):
    monkeypatch.setattr("thinkchat.doctor.diagnosis.memory_for", lambda path: Memory(0))
    result = doctor("--json", *flags(hybrid))
    problems = [each["topic"] for each in json.loads(result.stdout)["setup"] if each["problem"]]
    assert (problems, result.exit_code) == (["memory"], 1)
