"""`thinkchat launch`, with a small program in the agent's place. Real ones have their own tests."""

import json
import os
import signal
import subprocess
import sys
from dataclasses import replace
from urllib.parse import urlsplit

import pytest

from tests.backends.remote.support import llama_routes
from tests.support.chatting import COMMAND, thinkchat
from tests.support.scripted_server import ScriptedServer, model_list
from tests.support.servers import free_port
from tests.support.serving import TOOLS_TEMPLATE, prompts, serving
from tests.support.templates import PLAIN
from thinkchat.cli import launch
from thinkchat.core.settings import Source
from thinkchat.engine import resident
from thinkchat.engine.devices import Memory
from thinkchat.engine.fit import Fit
from thinkchat.models import header
from thinkchat.serve.agents import AGENTS, LaunchTarget
from thinkchat.serve.clients import Peer
from thinkchat.support.errors import ThinkchatError

pytestmark = pytest.mark.slow
AGENT = """
import json, os, signal, sys, urllib.request
def ask():
    body = {"model": os.environ["ANTHROPIC_MODEL"], "max_tokens": 3}
    body["messages"] = [{"role": "user", "content": "Hello"}]
    headers = {"content-type": "application/json", "x-api-key": os.environ["ANTHROPIC_AUTH_TOKEN"]}
    url = os.environ["ANTHROPIC_BASE_URL"] + "/v1/chat/completions"
    urllib.request.urlopen(urllib.request.Request(url, json.dumps(body).encode(), headers)).read()
if "wait" in sys.argv:
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
    print("ready", flush=True)
    signal.sigwait([signal.SIGINT])
    ask()
    print("answered", flush=True)
    signal.pause()
ask()
print(json.dumps({"arguments": sys.argv[1:], **os.environ}))
sys.exit(7)
"""


@pytest.fixture(autouse=True)
def claude(tmp_path, monkeypatch):
    (program := tmp_path / "bin" / "claude").parent.mkdir()
    program.write_text(f"#!{sys.executable}\n{AGENT}")
    program.chmod(0o700)
    monkeypatch.setenv("PATH", str(program.parent))


@pytest.fixture
def model():
    routes = llama_routes(TOOLS_TEMPLATE.read_text())
    routes["/props"]["default_generation_settings"]["n_ctx"] = 50_000
    with ScriptedServer(routes) as server:
        yield server


def launched(*arguments):
    return json.loads(thinkchat("launch", "claude", *arguments, status=7).stdout)


def port_of(served):
    return urlsplit(served.url).port


def test_it_serves_for_the_run_and_passes_arguments_and_the_status_on(model, home, monkeypatch):
    monkeypatch.setenv("ANTHROPIC_API_KEY", "the user's")
    got = launched("--url", model.url, "--preset", "skip", "--", "-p", "--model", "two words")
    assert got["arguments"][2:] == ["-p", "--model", "two words"]
    assert (got["CLAUDE_CODE_MAX_CONTEXT_TOKENS"], got["ANTHROPIC_API_KEY"]) == ("50000", "")
    assert prompts(model)[0].endswith("</think>\n\n")
    assert not os.path.lexists(got["arguments"][1])
    assert "started" in (home / "cache/serve/launch-claude.log").read_text()
    assert (home / "cache/serve/replies.db").exists()


def test_it_uses_a_running_serve_with_its_key_and_a_preset(model, home, monkeypatch):
    with serving("--url", model.url, THINKCHAT_SERVE_KEY="chosen") as served:
        monkeypatch.setenv("THINKCHAT_SERVE_KEY", "chosen")
        got = launched("--port", port_of(served), "--preset", "skip")
        assert got["ANTHROPIC_BASE_URL"] + "/v1" == served.url
        assert prompts(model)[0].endswith("</think>\n\n") and not (home / "cache/serve").exists()
        other = launched("--port", port_of(served), "--url", model.url)
        assert other["ANTHROPIC_BASE_URL"] != got["ANTHROPIC_BASE_URL"]
        assert launch._running_model(port_of(served), "wrong") is None


def test_a_running_serve_that_is_too_small_is_named(served):
    said = thinkchat("launch", "claude", "--port", port_of(served), status=1).stderr
    assert "needs a context of 40,960" in said and f"port {port_of(served)} has 2,048" in said


def test_neither_another_program_nor_another_accounts_serve_is_used(monkeypatch):
    assert launch._running_model(free_port(), "") is None
    with ScriptedServer({"/health": {}, "/v1/models": model_list("m", owned_by="x")}) as server:
        assert launch._running_model(server.port, "") is None
        server.routes["/v1/models"] = model_list("m", owned_by="thinkchat")
        assert launch._running_model(server.port, "")["id"] == "m"
        server.received.clear()
        monkeypatch.setattr(Peer, "_listed_account", lambda _: os.getuid() + 1)
        assert launch._running_model(server.port, "the key") is None
        assert "the key" not in repr(server.received)


def test_ctrl_c_is_the_agents_and_a_termination_ends_both(model):
    command = [*COMMAND, "launch", "claude", "--url", model.url, "--", "wait"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, process_group=0) as process:
        try:
            assert process.stdout.readline() == "ready\n"
            os.killpg(process.pid, signal.SIGINT)
            assert process.stdout.readline() == "answered\n"
        finally:
            process.terminate()
    assert process.returncode == 128 + signal.SIGTERM


def test_a_missing_agent_is_named_with_its_install_command():
    assert "npm install -g @openai/codex" in thinkchat("launch", "codex", status=1).stderr
    assert "claude" in thinkchat("launch", "clod", status=2).stderr


@pytest.mark.parametrize("name", AGENTS)
def test_no_key_is_an_argument_and_no_proxy_stands_before_serve(name, tmp_path, monkeypatch):
    monkeypatch.setenv("no_proxy", "example.com")
    to = LaunchTarget("http://127.0.0.1:1/v1", "secret", "local", 54321, tmp_path)
    arguments, environment = AGENTS[name].command(to)
    assert "secret" not in " ".join(arguments)
    assert environment["no_proxy"] == environment["NO_PROXY"] == "example.com,127.0.0.1"


def test_an_administrators_settings_for_qwen_code_stay_in_force(tmp_path, monkeypatch):
    (policy := tmp_path / "policy.json").write_text('{"ui": {"theme": "x"}, "tools": {"a": 1}}')
    monkeypatch.setenv("QWEN_CODE_SYSTEM_SETTINGS_PATH", str(policy))
    AGENTS["qwen"].command(LaunchTarget("http://127.0.0.1:1/v1", "key", "local", 65536, tmp_path))
    settings = json.loads((tmp_path / "settings.json").read_text())
    assert settings["tools"] == {"a": 1} and len(settings["ui"]) == 2


@pytest.fixture
def context_for(dense, monkeypatch):
    """The context for Claude Code, with memory for just so many tokens."""
    own, source = header.read_header(dense), Source(str(dense))

    def pick(trained, room=10**6, given=None, arguments=()):
        read = replace(own, context_length=trained)
        needed = Fit(read, source.replace(ctx=room), Memory(cpu_free=0)).lacking_bytes()
        monkeypatch.setattr(header, "read_header", lambda _: read)
        monkeypatch.setattr(resident, "memory_for", lambda _: Memory(cpu_free=needed))
        return launch._context_for(launch._Run(AGENTS["claude"], "", arguments, ""), source, given)

    return pick


def test_the_context_is_the_usual_one_or_what_training_and_memory_allow(context_for):
    assert context_for(262_144) == 65_536
    assert context_for(40_960) == 40_960
    assert context_for(262_144, room=50_000) == 49_152
    assert context_for(32_768, arguments=["--bare"]) == 32_768
    assert context_for(32_768, given=100_000) == 100_000


@pytest.mark.parametrize(
    "limits, reason",
    [
        ({"trained": 32_768}, "trained for 32,768.*With `-- --bare`, it needs 24,576"),
        ({"trained": 65_536, "room": 20_000}, "needs .* more memory"),
        ({"trained": 65_536, "given": 8192}, "--ctx is 8,192"),
        ({"trained": 8192, "given": 16_384}, "trained for 8,192. Use another model"),
    ],
)
def test_a_model_that_is_too_small_is_refused_with_the_reason(context_for, limits, reason):
    with pytest.raises(ThinkchatError, match=reason):
        context_for(**limits)


def test_a_template_without_tools_is_refused_before_the_agent_starts(hybrid):
    options = "--model", hybrid, "--threads", 1, "--ctx", 41_000, "--template", PLAIN
    refused = thinkchat("launch", "claude", *options, status=1)
    assert "Claude Code needs tools" in refused.stderr and not refused.stdout
    assert "may fall apart past that" in refused.stderr


def test_an_agents_own_p_gets_a_hint(model):
    refused = thinkchat("launch", "claude", "--url", model.url, "-p", "Fix it", status=1)
    assert "go after `--`" in refused.stderr


def test_an_engine_that_is_in_use_is_shared_at_its_own_context(hybrid):
    model = "--model", hybrid, "--threads", 1
    with serving(*model, "--ctx", 41_000, home=os.environ["THINKCHAT_HOME"]):
        assert launched(*model)["CLAUDE_CODE_MAX_CONTEXT_TOKENS"] == "41000"
