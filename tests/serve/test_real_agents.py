"""Real coding agents through `launch`, on a scripted model, with only loopback in reach.

Claude Code and Codex always run. The others do once `.ci/install-agents NAME` has installed them.
Each user is set up for a hosted model, at a decoy that is also their proxy.
"""

import json
import os
import re
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest

from tests.backends.remote.support import RAW, decode, llama_routes
from tests.support.chatting import COMMAND
from tests.support.scripted_server import ScriptedServer, raw_stream
from tests.support.servers import INSTALLED
from tests.support.serving import TOOLS_TEMPLATE, prompts

PROGRAMS = Path(os.environ.get("THINKCHAT_TEST_AGENTS") or INSTALLED.parent / "agents" / "bin")
USERS_KEY = "made-up-key-of-the-user"
TASKS = "Make the file alpha.", "Make the file beta."


@dataclass
class Case:
    """The arguments of each turn, the shell tool, and the user's files, with DECOY for its URL."""

    first: list
    second: list
    tool: tuple | None
    files: dict


CLAUDE = "--allowedTools=Bash", "-p"
CODEX = "exec", "--skip-git-repo-check", "-c", 'sandbox_mode="workspace-write"'
QWEN = "--approval-mode", "yolo", "-p"
AIDER = "--yes-always", "--no-git", "--restore-chat-history", "--message"
HOSTED = {"baseUrl": "DECOY/v1", "apiKey": USERS_KEY}
CASES = {
    "claude": Case(
        [*CLAUDE],
        ["-c", *CLAUDE],
        ("Bash", "command"),
        {
            ".claude/settings.json": {
                "model": "opus",
                "env": {"ANTHROPIC_BASE_URL": "DECOY", "ANTHROPIC_API_KEY": USERS_KEY},
            }
        },
    ),
    "codex": Case(
        [*CODEX],
        [*CODEX, "resume", "--last"],
        ("exec_command", "cmd"),
        {
            ".codex/config.toml": 'model = "hosted"\nmodel_provider = "hosted"\n'
            '[model_providers.hosted]\nname = "hosted"\nbase_url = "DECOY/v1"\n'
            'env_key = "OPENAI_API_KEY"\nrequest_max_retries = 0\nstream_max_retries = 0\n'
        },
    ),
    "opencode": Case(
        ["run"],
        ["run", "-c"],
        ("bash", "command"),
        {
            ".config/opencode/opencode.json": {
                "$schema": "https://opencode.ai/config.json",
                "model": "openai/gpt-4o",
                "small_model": "openai/gpt-4o",
                "provider": {"openai": {"options": {"baseURL": "DECOY/v1"}}},
            }
        },
    ),
    "pi": Case(
        ["-p"],
        ["-c", "-p"],
        ("bash", "command"),
        {
            ".pi/agent/settings.json": {"defaultProvider": "openai", "defaultModel": "gpt-4o"},
            ".pi/agent/models.json": {"providers": {"openai": HOSTED}},
        },
    ),
    "qwen": Case(
        [*QWEN],
        ["-c", *QWEN],
        ("run_shell_command", "command"),
        {
            ".qwen/settings.json": {
                "$version": 4,
                "model": {"name": "hosted"},
                "fastModel": "hosted",
                "modelProviders": {"openai": [{"id": "hosted", "baseUrl": "DECOY/v1"}]},
            }
        },
    ),
    "aider": Case(
        [*AIDER],
        [*AIDER],
        None,
        {
            ".aider.conf.yml": "model: gpt-4o\nweak-model: gpt-4o\nopenai-api-base: DECOY/v1\n",
            ".env": f"OPENAI_API_BASE=DECOY/v1\nOPENAI_API_KEY={USERS_KEY}\n",
        },
    ),
}


def reply_to(prompt, tool):
    """Makes the file that was last asked for, and then says so."""
    *_, task = re.finditer(r"Make the file (\w+)\.", prompt)
    name, since = task[1], prompt[task.end() :]
    if not tool:
        answer = f"{name}\n```\n<<<<<<< SEARCH\n=======\nmade\n>>>>>>> REPLACE\n```\nMade {name}."
    elif "<tool_response>" in since or f'"{tool[0]}"' not in prompt:
        answer = f"Made {name}."
    else:
        call = {"name": tool[0], "arguments": {tool[1]: f"echo made > {name}"}}
        answer = f"<tool_call>\n{json.dumps(call)}\n</tool_call>"
    thought = [f"I think of {name}.", "\n</think>\n\n"] if prompt.endswith("<think>\n") else []
    return raw_stream(*thought, answer)


def two_turns(name):
    """Runs inside the namespace, and returns what is to be checked."""
    case, home = CASES[name], Path.home()
    routes = llama_routes(TOOLS_TEMPLATE.read_text())
    routes["/props"]["default_generation_settings"]["n_ctx"] = 200_000  # A token is a character.

    def answer(received):
        prompt = received.body["prompt"]
        return reply_to(prompt if isinstance(prompt, str) else decode(prompt), case.tool)

    with ScriptedServer(routes | {RAW: answer}) as model, ScriptedServer({}) as decoy:
        files = {}
        for path, content in case.files.items():
            text = content if isinstance(content, str) else json.dumps(content)
            (home / path).parent.mkdir(parents=True, exist_ok=True)
            (home / path).write_text(files.setdefault(path, text.replace("DECOY", decoy.url)))
        users = dict.fromkeys(["OPENAI_API_KEY", "ANTHROPIC_API_KEY"], USERS_KEY)
        users |= dict.fromkeys(["OPENAI_BASE_URL", "ANTHROPIC_BASE_URL", "http_proxy"], decoy.url)
        said = []
        for arguments, task in zip([case.first, case.second], TASKS, strict=True):
            done = subprocess.run(
                [*COMMAND, "launch", name, "--url", model.url, "--", *arguments, task],
                env=os.environ | users | {"HTTP_PROXY": decoy.url},
                stdin=subprocess.DEVNULL,
                capture_output=True,
                text=True,
                timeout=240,
            )
            assert done.returncode == 0, done.stdout + done.stderr
            said.append(done.stdout)
        return {
            "said": said,
            "prompts": prompts(model),
            "leaked": [received.path for received in decoy.received],
            "changed": [path for path in files if (home / path).read_text() != files[path]],
        }


@pytest.mark.parametrize(
    "name", [name for name in CASES if name in ("claude", "codex") or (PROGRAMS / name).exists()]
)
def test_an_agent_works_for_two_turns_and_reaches_only_serve(name, tmp_path):
    bwrap = shutil.which("bwrap") or shutil.which("bwrap", path=INSTALLED / "bubblewrap" / "bin")
    if not (bwrap and (PROGRAMS / name).exists()):
        absent = pytest.fail if os.environ.get("CI") else pytest.skip
        absent(f"{name} or bwrap is not installed: run .ci/install-agents and .ci/install-servers")
    home = tmp_path / "user"
    for folder in "project", "tmp":
        (home / folder).mkdir(parents=True)
    clean = {"HOME": home, "TMPDIR": home / "tmp", "THINKCHAT_HOME": tmp_path / "thinkchat"}
    clean |= {"PATH": f"{PROGRAMS}:/usr/bin:/bin", "LANG": "C.UTF-8", "SHELL": "/bin/bash"}
    clean |= {"PYTHONPATH": Path(__file__).parents[2], "npm_config_offline": "true"}
    apart = "--dev-bind", "/", "/", "--unshare-net", "--unshare-pid", "--proc", "/proc"
    done = subprocess.run(
        [bwrap, *apart, "--die-with-parent", sys.executable, "-m", __name__, name],
        cwd=home / "project",
        env={variable: str(value) for variable, value in clean.items()},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    run = json.loads(done.stdout)
    for file, said in zip(["alpha", "beta"], run["said"], strict=True):
        assert (home / "project" / file).read_text() == "made\n"
        assert f"Made {file}." in said
    assert not run["leaked"] and not run["changed"]
    assert not list(home.glob("tmp/thinkchat-*"))
    if tool := CASES[name].tool:
        steps = [prompt for prompt in run["prompts"] if f'"{tool[0]}"' in prompt]
        assert len(steps) == 4
        assert steps[1].startswith(steps[0]) and steps[3].startswith(steps[2])
        # Each turn had a server of its own, and the second knew the replies of the first.
        assert steps[3].count("I think of alpha.") == 2


if __name__ == "__main__":
    print(json.dumps(two_turns(sys.argv[1])))
