import json
import signal
import subprocess
import sys

import pytest

from tests.support.chatting import (
    COMMAND,
    as_json,
    flags,
    say,
    scripted_model,
    thinkchat,
    thinks_then_answers,
    workspace_on,
)
from tests.support.scripted_server import (
    HANG,
    ScriptedServer,
    chat_stream,
    completion,
    error,
    model_list,
    sse,
)
from tests.support.templates import PLAIN, THINKING
from tests.support.terminal import Terminal
from thinkchat.core.config import config_path
from thinkchat.core.settings import Source
from thinkchat.prompt.template import fingerprint
from thinkchat.support.files import write_text


def test_a_real_turn_and_its_follow_up_in_a_new_process(smollm2):
    first = as_json(
        "ask",
        "Capital of France?",
        *flags(smollm2),
        "--system",
        "Answer briefly. " * 130,  # A shorter turn gets no snapshot.
        "--think",
        "Easy.",
        "--answer",
        "The capital of France is",
        "--temperature",
        0,
        "--max-tokens",
        2,
        "--history",
        "exact",
    )
    assert (first["reasoning"], first["answer"], first["finish"]) == (
        "Easy.",
        "The capital of France is Paris.",
        "length",
    )
    assert first["prefill"] == {
        "reasoning": "Easy.",
        "closed": True,
        "answer": "The capital of France is",
        "route": "embedded",
        "applied": True,
    }
    assert [first["usage"][key] for key in ("cached", "generated", "reasoning")] == [0, 2, 0]
    assert 0 < first["usage"]["prefill"] < first["usage"]["prompt"]
    assert 0 < first["timing"]["first_token_s"] < first["timing"]["wall_s"]

    follow_up = "And Spain?", "--continue", "--answer", "The capital of Spain is"
    prompt = thinkchat("prompt", *follow_up).stdout
    second = as_json("ask", *follow_up)
    assert (second["conversation"], second["answer"]) == (
        first["conversation"],
        "The capital of Spain is Madrid.",
    )
    assert second["usage"]["cached"] == first["usage"]["prompt"] + 1
    assert second["cache"] == {"fingerprint": fingerprint(prompt), "miss": None}


def test_the_answer_and_the_reasoning_go_apart_and_piped_input_joins():
    with scripted_model(thinks_then_answers("plan", "ls\x1b[0m")) as server:
        done = thinkchat("ask", "Explain:", "--url", server.url, stdin="piped\n")
    assert (done.stdout, done.stderr) == ("ls\x1b[0m\n", "plan\n")
    assert "Explain:\n\npiped\n" in thinkchat("export").stdout


def test_a_terminal_gets_no_control_characters():
    model = scripted_model(thinks_then_answers("a\x1b]0;x\x07", "b\x1b[2Jc"))
    with model as server, Terminal("ask", "Hi", "--url", server.url) as terminal:
        terminal.expect("b␛[2Jc")
    assert "a␛]0;x␇" in terminal.output


def test_ctrl_c_keeps_the_partial_reply():
    with scripted_model(lambda _: sse(completion("half"), 0.5, HANG)) as server:
        command = [*COMMAND, "ask", "Hi", "--url", server.url, "--json"]
        running = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE)
        assert server.hanging.wait(60)
        running.send_signal(signal.SIGINT)
        result = json.loads(running.communicate(timeout=60)[0])
        assert server.left.wait(60)
    assert (running.returncode, result["finish"], result["reasoning"]) == (130, "cancelled", "half")


def test_a_failure_is_one_message_and_still_one_json_object():
    done = thinkchat("ask", "Hi", "--model", "/nowhere/m.gguf", "--json", status=1)
    assert done.stderr == "thinkchat: There is no model file at /nowhere/m.gguf.\n"
    assert json.loads(done.stdout)["finish"] == "error"
    assert json.loads(done.stdout)["usage"]["cached"] is None


def test_a_server_that_cannot_prefill_chats_but_refuses_one():
    with ScriptedServer(
        {"/v1/models": model_list("m"), "/v1/chat/completions": chat_stream("plan</think>ls")}
    ) as server:
        result = as_json("ask", "Hi", "--url", server.url)
        refused = thinkchat("ask", "Hi", "--url", server.url, "--preset", "skip", status=1)
        assert len(server.bodies("/v1/chat/completions")) == 1
    assert (result["reasoning"], result["answer"], result["usage"]["cached"]) == (
        "plan",
        "ls",
        None,
    )
    assert "--template" in refused.stderr
    assert not refused.stdout


def test_thinking_again_after_a_skip_is_said():
    with scripted_model(lambda _: ["<think>\nmore\n</think>\n\nls"]) as server:
        done = thinkchat("ask", "Hi", "--url", server.url, "--close", "--json")
    assert json.loads(done.stdout)["prefill"]["applied"] is False
    assert "did not take effect" in done.stderr


async def test_a_key_reaches_neither_the_store_nor_an_error(home, monkeypatch):
    monkeypatch.setenv("MY_KEY", "sk-very-secret")
    with ScriptedServer({"/v1/chat/completions": error(401, "bad key sk-very-secret")}) as server:
        write_text(
            config_path(),
            f'[profiles.p]\nurl = "{server.url}"\nmodel = "m"\napi_key_env = "MY_KEY"',
        )
        done = thinkchat("ask", "Hi", "--profile", "p", status=1)
        assert server.received[-1].headers["authorization"] == "Bearer sk-very-secret"
        async with workspace_on(Source(profile="p")) as chat:  # Which keeps a turn that failed.
            assert "bad key" in (await say(chat, "Hi")).reply.error
    thinkchat("ask", "Hi", "--url", "http://me:sk-very-secret@127.0.0.1:1", status=1)
    assert "very-secret" not in done.stderr + thinkchat("export", "--format", "json").stdout
    stored = [path for path in (home / "data").rglob("*") if path.is_file()]
    assert not any(b"very-secret" in path.read_bytes() for path in stored)


def test_with_no_model_the_default_is_fetched(monkeypatch):
    with ScriptedServer({}) as hub:
        monkeypatch.setenv("HF_ENDPOINT", hub.url)
        done = thinkchat("ask", "Hi", status=1)
    assert "fetching SmolLM3-3B" in done.stderr
    assert any("HuggingFaceTB/SmolLM3-3B" in each.path for each in hub.received)


@pytest.mark.parametrize(
    ("options", "tail"),
    [
        ([], ""),
        (["--think", "Step 1:"], "Step 1:"),
        (["--think", "<think>\nNo.\n</think>\n\n"], "No.\n</think>\n\n"),
        (["--preset", "skip", "--answer", "{"], "No deliberation needed.\n</think>\n\n{"),
        (
            ["--preset", "audience", "--field", "reader=a=b"],
            "Okay, the reader is a=b, so I must choose my words and the amount of detail for them."
            " What they need from me is",
        ),
    ],
)
def test_prompt_needs_only_a_template(options, tail):
    text = thinkchat("prompt", "Hi", "--template", THINKING, *options).stdout
    assert text == f"<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n<think>\n{tail}"


@pytest.mark.parametrize(
    ("arguments", "status", "cause"),
    [
        (["ask"], 2, "Give a prompt"),
        (["ask", "Hi", "--budget", "-1"], 2, "--budget"),
        (["--seed", "1", "ask", "Hi"], 2, "after the command"),
        (["ask", "Hi", "--preset", "nope"], 1, "There is no preset nope"),
        (["ask", "Hi", "--continue"], 1, "no conversations"),
        (["prompt", "Hi", "--template", PLAIN, "--think", "x"], 1, "no reasoning block"),
        ([], 1, "needs a terminal"),
    ],
)
def test_wrong_use(arguments, status, cause):
    assert cause in thinkchat(*arguments, status=status).stderr


def test_ask_imports_neither_the_interface_nor_the_engine():
    script = "import sys, thinkchat.cli.main, thinkchat.cli.streaming; print(*sys.modules)"
    loaded = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, check=True
    ).stdout.split()
    assert not {"textual", "rich", "llama_cpp", "numpy", "jinja2", "huggingface_hub"} & set(loaded)


def test_a_steer_that_ends_the_turn_still_prints_an_answer(smollm2):
    steer = "--think", "Hello", "--temperature", 0, "--max-tokens", 12
    done = thinkchat("ask", "Say hello.", *flags(smollm2), *steer)
    assert done.stdout.strip()
    assert done.stderr.startswith("Hello")  # The mark that follows differs by processor.
    assert "thinkchat closed it" in done.stderr


def test_no_answer_is_said():
    with scripted_model(lambda _: [""]) as server:
        for options in ([], ["--close"], ["--json"]):
            assert "gave no answer" in thinkchat("ask", "Hi", "--url", server.url, *options).stderr


def test_any_conversation_can_be_continued():
    with scripted_model(thinks_then_answers("hm", "Yes.")) as server:
        first = as_json("ask", "One", "--url", server.url)["conversation"]
        as_json("ask", "Other", "--url", server.url)
        assert "One<|im_end|>" in thinkchat("prompt", "Two", "--conversation", first[:8]).stdout
        assert as_json("ask", "Two", "--conversation", first)["conversation"] == first


@pytest.mark.parametrize("arguments", [["export"], ["ask", "Hi", "--conversation"]])
def test_an_id_that_is_not_utf_8_names_no_conversation(arguments):
    assert "No conversation has an id" in thinkchat(*arguments, "\udce9", status=1).stderr
