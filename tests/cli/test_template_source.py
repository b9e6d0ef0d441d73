"""`template` and `drift` with the template of a running server."""

import json

import pytest
from click.testing import CliRunner

from tests.support.scripted_server import ScriptedServer, error, model_list
from tests.support.servers import LLAMA_BUILDS, free_port, llama_server
from tests.support.templates import OWN, PLAIN, THINKING
from thinkchat.cli.main import cli
from thinkchat.core.config import config_path

LOG = OWN / "requests.jsonl"


def run(*arguments):
    return CliRunner().invoke(cli, list(map(str, arguments)), catch_exceptions=False)


def report(*arguments):
    return json.loads(run(*arguments, "--json").stdout)


@pytest.mark.parametrize("build", LLAMA_BUILDS)
def test_check_fix_and_restart_a_real_llama_server(build, dense, tmp_path, monkeypatch):
    with llama_server(build, dense) as url:
        found = report("template", "check", "--url", url)
        assert found["scenarios"] == report("template", "check", dense)["scenarios"]
        assert run("template", "check", "--url", f"{url}/v1", "--strict").exit_code == 1
        assert report("drift", LOG, "--url", url) == report("drift", LOG, "--template", dense)
        fixed = run("template", "fix", "--url", url)
    assert fixed.stderr.startswith(f"The template of llama-server at {url[7:]}: not stable")

    monkeypatch.chdir(tmp_path)
    (tmp_path / "fixed.jinja").write_text(fixed.stdout)
    (options,) = (line.split() for line in fixed.stderr.splitlines() if line.startswith("    --"))
    with llama_server(build, dense, None, *options) as url:
        assert run("template", "check", "--url", url, "--strict").exit_code == 0
        again = run("template", "fix", "--url", url).stderr
    assert "needs no patch" in again
    assert "fixed.jinja" not in again


@pytest.mark.parametrize("build", LLAMA_BUILDS)
def test_the_servers_own_bos_and_eos_are_used(build, sliding, tmp_path):
    path = tmp_path / "tokens.jinja"
    path.write_text("{{ '[' ~ eos_token ~ bos_token ~ eos_token ~ ']' }}" + PLAIN.read_text())
    log = tmp_path / "log.jsonl"
    chats = ([{"role": "user", "content": text}] for text in "ab")
    log.write_text("".join(json.dumps({"messages": chat}) + "\n" for chat in chats))
    with llama_server(build, sliding, path) as url:
        _, second = report("drift", log, "--url", url, "--one-conversation")["requests"]
    assert second["miss"]["before"].startswith("[<|im_end|><s><|im_end|>]")


@pytest.mark.parametrize("build", LLAMA_BUILDS)
def test_a_router_gives_the_template_of_the_named_model(build, dense, hybrid, tmp_path):
    (tmp_path / "models").mkdir()
    for model in (dense, hybrid):
        (tmp_path / "models" / model.name).symlink_to(model)
    with llama_server(build, None, None, "--models-dir", tmp_path / "models") as url:
        assert "Choose a model with --model" in run("template", "check", "--url", url).stderr
        wrong = run("template", "check", "--url", url, "--model", "absent").stderr
        assert "has no model absent" in wrong
        assert report("template", "check", "--url", url, "-m", dense.stem)["stable"] is False


def test_a_profile_gives_its_key_and_the_servers_template_is_checked(monkeypatch):
    def props(received):
        if received.headers.get("authorization") != "Bearer sesame":
            return error(401, "No key")
        return {"chat_template": THINKING.read_text()}

    routes = {"/v1/models": model_list("m", owned_by="tabbyAPI"), "/props": props}
    with ScriptedServer(routes) as server:
        config_path().parent.mkdir(parents=True)
        config_path().write_text(
            f'[profiles.box]\nurl = "{server.url}"\napi_key_env = "BOX_KEY"\ntemplate = "{PLAIN}"\n'
        )
        monkeypatch.setenv("BOX_KEY", "sesame")
        result = run("template", "fix", "--profile", "box")
        assert "Set THINKCHAT_API_KEY" in run("template", "fix", "--url", server.url).stderr
    assert result.stdout == run("template", "fix", THINKING).stdout
    assert "set it as the model's chat template in TabbyAPI" in result.stderr


@pytest.mark.parametrize(
    "routes",
    [
        {"/v1/models": model_list("m")},
        {
            "/v1/models": model_list("m"),
            "/api/version": {"version": "1"},
            "/api/show": {"template": "{{ .Prompt }}"},
        },
        {
            "/v1/models": model_list("m", owned_by="vllm"),
            "/tokenize": {"tokens": [1]},
            "/detokenize": {"prompt": "Hello"},
        },
    ],
    ids=["generic", "go-template", "only-applies-it"],
)
def test_a_server_that_does_not_give_its_template(routes):
    with ScriptedServer(routes) as server:
        result = run("template", "fix", "--url", server.url)
    assert (result.exit_code, result.stdout) == (1, "")
    assert "does not give a Jinja chat template for m. Name the model's GGUF" in result.stderr
    assert not server.bodies("/api/chat"), "this would load the model"


def test_a_server_that_does_not_run():
    result = run("template", "check", "--url", f"http://127.0.0.1:{free_port()}")
    assert result.exit_code == 1
    assert "Cannot connect" in result.stderr


@pytest.mark.parametrize(
    ("arguments", "problem"),
    [
        (["template", "check"], "Name a template"),
        (["template", "fix"], "Name a template"),
        (
            ["template", "check", PLAIN, "--url", f"127.0.0.1:{free_port()}"],
            "FILE and --url each name",
        ),
        (["template", "fix", PLAIN, "--profile", "box"], "FILE and --profile each name"),
        (["template", "check", "--model", "m"], "--model goes with --url"),
        (["drift", LOG, "--template", PLAIN, "--profile", "box"], "--template and --profile"),
    ],
)
def test_wrong_usage(arguments, problem):
    result = run(*arguments)
    assert result.exit_code == 2
    assert problem in result.stderr
