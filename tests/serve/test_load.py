"""One client's large request or dead process leaves the others going."""

import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import Mock

import openai
import psutil
import pytest

from tests.backends.remote.support import RAW, llama_routes
from tests.support.scripted_server import ScriptedServer
from tests.support.serving import TOOLS_TEMPLATE, assistant, on_engine, serving, user
from tests.support.terminal import wait_for
from tests.support.tiny_models import write_hybrid
from thinkchat.core.messages import Message
from thinkchat.core.openai import read_chat
from thinkchat.engine.client import WORKER
from thinkchat.support.child import Child, Sandbox

WAITING = "tests.serve.waiting_child"
CALLS = [{"id": str(number), "function": {"name": "f"}} for number in range(25_000)]
LARGE = {
    "user messages": [user(f"Message {number}") for number in range(50_000)],
    "turns": [user("Hi"), assistant("Yes")] * 25_000 + [user()],
    "calls": [user(), assistant(tool_calls=CALLS)]
    + [{"role": "tool", "tool_call_id": call["id"], "content": "Done"} for call in CALLS[::-1]],
    "7 MB": [user("word " * 1_400_000)],
}


@pytest.fixture(scope="module")
def engine(dense):
    with on_engine(dense, "--max-tokens", 2) as served:
        yield served


@pytest.mark.parametrize("messages", LARGE.values(), ids=LARGE)
def test_a_large_request_is_refused_and_the_engine_goes_on(engine, messages):
    assert engine.post(*messages).json()["error"]["code"] == "context_length_exceeded"
    assert engine.post().status_code == 200


def test_a_prompt_of_markers_is_refused_without_being_tokenised(engine):
    error = engine.post(user("<|im_end|><think>" * 400_000)).json()["error"]
    assert error["code"] == "context_length_exceeded" and "more markers" in error["message"]


@pytest.mark.parametrize("role", ["user", "assistant", "tool"])
def test_messages_in_a_row_are_joined_once(role, monkeypatch):
    monkeypatch.setattr("thinkchat.core.openai.Message", watched := Mock(wraps=Message))
    read_chat([user(), *[{"role": role, "content": "More"}] * 1000, user()])
    assert 0 < len(watched.mock_calls) <= 4


def test_a_prompt_that_is_still_being_counted_holds_no_lane():
    counting, go = threading.Event(), threading.Event()
    routes = llama_routes(TOOLS_TEMPLATE.read_text())
    routes["/props"]["total_slots"], tokenize = 1, routes["/tokenize"]

    def slowly(received):
        if len(received.body["content"]) > 20_000:
            counting.set()
            go.wait()
        return tokenize(received)

    with (
        ScriptedServer(routes | {"/tokenize": slowly}) as upstream,
        serving("--url", upstream.url) as served,
        ThreadPoolExecutor() as clients,
    ):
        large = clients.submit(served.post, user("word " * 10_000))
        try:
            assert counting.wait(60) and served.post().status_code == 200 and not large.done()
        finally:
            go.set()
        assert large.result().json()["error"]["code"] == "context_length_exceeded"
        assert len(upstream.bodies(RAW)) == 1


# Makes one step of the work on a request wait for a file, if the request says HOLD.
HOLDING = """
import os, time, {0}
def held(*arguments, work={0}.{1}, **options):
    if "HOLD" in repr(arguments):
        os.makedirs({2!r} + "/began", exist_ok=True)
        while not os.path.exists({2!r} + "/go"):
            time.sleep(0.01)
    return work(*arguments, **options)
{0}.{1} = held
"""


@pytest.mark.parametrize(
    "module, step",
    [
        ("thinkchat.serve.app", "parse_json"),
        ("thinkchat.serve.app", "read_body"),
        ("thinkchat.serve.parsing", "read_chat"),
        ("thinkchat.serve.transcripts", "_extended"),
        ("thinkchat.prompt.template", "Template.render"),
    ],
)
def test_no_step_of_reading_a_request_holds_up_the_others(upstream, tmp_path, module, step):
    setup = HOLDING.format(module, step, str(tmp_path))
    with serving("--url", upstream.url, setup=setup) as served, ThreadPoolExecutor() as clients:
        held = clients.submit(served.post, user("HOLD"))
        try:
            wait_for((tmp_path / "began").exists)
            assert served.http.get("/health").status_code == served.post().status_code == 200
            assert not held.done()
        finally:
            (tmp_path / "go").touch()
        assert held.result().status_code == 200


def test_a_long_job_holds_up_no_other_in_a_wide_sandbox(tmp_path):
    sandbox, began, go = Sandbox(WAITING, width=2), tmp_path / "began", tmp_path / "go"
    with ThreadPoolExecutor() as threads:
        long = threads.submit(sandbox.run, {"began": str(began), "until": str(go)})
        wait_for(began.exists)
        short = sandbox.run({"began": str(began), "until": str(began)})
        go.touch()
        assert long.result()["pid"] != short["pid"]


def test_sending_to_a_busy_child_does_not_wait(tmp_path):
    packets, go = [], tmp_path / "go"
    child = Child(WAITING, packets.append)
    for _ in range(3):  # Far more than a pipe holds.
        child.send({"began": str(tmp_path), "until": str(go), "text": "x" * 1_000_000})
    go.touch()
    wait_for(lambda: len(packets) == 3)
    child.close()
    wait_for(lambda: None in packets)
    assert packets == [{"pid": child.pid}] * 3 + [None]


@pytest.mark.parametrize(
    "properties, status",
    [
        ({"n": {"type": "integer", "maximum": 2**64}}, 200),
        ({"n": {"type": "integer", "minimum": -(2**63), "maximum": 2**63 - 1}}, 200),
        ({"n": {"type": "integer", "minimum": 2**64}}, 200),
        ({f"key{number}": {"type": "string"} for number in range(10_000)}, 400),
    ],
    ids=["past int64", "int64", "only past int64", "10,000 properties"],
)
def test_a_schema_is_answered_or_refused_alone(engine, properties, status):
    before = children(engine)
    schema = {"type": "object", "properties": properties, "required": list(properties)[:1]}
    response = engine.post(json_schema=schema, reasoning_effort="none", max_tokens=12)
    assert response.status_code == status, response.text
    assert engine.post().status_code == 200 and children(engine) == before


def children(served):
    """The ids of the server's engine processes."""
    listed = psutil.Process(served.process.pid).children()
    return [child.pid for child in listed if child.cmdline()[-1] == WORKER]


def test_what_a_dying_engine_said_goes_to_the_log_and_to_no_client(tmp_path):
    write_hybrid(str(model := tmp_path / "letters.gguf"), TOOLS_TEMPLATE.read_text(), letters=True)
    with on_engine(model, "--temperature", 0, ctx=500_000, PYTHONFAULTHANDLER="1") as served:
        chunks = served.ask(stream=True)
        os.kill(*children(served), signal.SIGABRT)
        with pytest.raises(openai.APIError) as raised:
            list(chunks)
        assert raised.value.message == "The engine process died. Send again to restart it."
        assert "died (aborted: " in served.log
        assert served.ask(max_tokens=1).usage.completion_tokens == 1
