import json

import pytest
from click.testing import CliRunner

from tests.support.templates import CORPUS, OWN, THINKING, needs_corpus
from thinkchat.cli.template import drift_command as command
from thinkchat.drift import requestlog
from thinkchat.support.errors import ThinkchatError

LOG = OWN / "requests.jsonl"
ASK = {"role": "user", "content": "Why?"}
NEXT = {"role": "user", "content": "And then?"}
ANSWER = {"role": "assistant", "content": "Because."}
THOUGHTFUL = ANSWER | {"reasoning_content": "Let me see."}


def run(*arguments):
    return CliRunner().invoke(command, list(map(str, arguments)), catch_exceptions=False).stdout


def findings(*arguments):
    return json.loads(run(*arguments, "--json"))["requests"]


def causes(*arguments):
    return [each["miss"] and each["miss"]["cause"] for each in findings(*arguments)]


@pytest.fixture
def log(tmp_path):
    def write(*entries):
        lines = (entry if isinstance(entry, str) else json.dumps(entry) for entry in entries)
        (tmp_path / "log.jsonl").write_text("\n".join(lines) + "\n")
        return tmp_path / "log.jsonl"

    return write


def test_without_a_template_only_the_clients_changes_show():
    assert causes(LOG) == [None, None, None, "date changed"]
    assert "Add --template" in run(LOG)


def test_with_a_template_its_drift_shows_too():
    assert causes(LOG, "--template", THINKING) == [None, None, "reasoning stripped", "date changed"]


@pytest.mark.parametrize(
    "published", [False, pytest.param(True, marks=needs_corpus)], ids=["own", "GLM-4.7"]
)
def test_the_thinking_object_reaches_the_template(log, tmp_path, published):
    template = CORPUS / "GLM-4.7-Flash.jinja" if published else tmp_path / "keeping.jinja"
    if not published:
        template.write_text(
            "{% for m in messages %}<|{{ m.role }}|>"
            "{% if m.reasoning_content and (loop.last or clear_thinking is false) %}"
            "<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}{% endfor %}"
            "{% if add_generation_prompt %}<|assistant|>{% endif %}"
        )

    def second_cause(*options, **fields):
        first = {"messages": [ASK], "response": {"choices": [{"message": THOUGHTFUL}]}}
        path = log(first | fields, {"messages": [ASK, THOUGHTFUL, NEXT]} | fields)
        return causes(path, "--template", template, *options)[1]

    assert second_cause(thinking={"type": "enabled"}) == "reasoning stripped"
    assert second_cause(thinking={"clear_thinking": False}) is None
    server_default = "--template-arg=clear_thinking=false"
    assert second_cause(server_default) is None
    assert second_cause(server_default, thinking={"clear_thinking": True}) == "reasoning stripped"


@pytest.mark.parametrize(
    ("fields", "variables"),
    [
        ({"thinking": {"type": "disabled"}}, {"enable_thinking": False, "thinking": False}),
        ({"think": True}, {"enable_thinking": True, "thinking": True}),
        ({"reasoning": {"effort": "low"}}, {"reasoning_effort": "low"}),
        ({"thinking": ["?"], "reasoning": 3}, {}),
        (
            {"enable_thinking": False, "chat_template_kwargs": {"enable_thinking": True}},
            {"enable_thinking": True, "thinking": False},
        ),
    ],
)
def test_the_thinking_fields_of_other_apis(log, fields, variables):
    (request,) = requestlog.RequestLog(log({"messages": [ASK]} | fields))
    assert request.variables == variables


def test_each_request_has_a_fingerprint_and_losses_are_marked_as_estimates():
    report = json.loads(run(LOG, "--template", THINKING, "--json"))
    requests = report["requests"]
    assert len({each["fingerprint"] for each in requests}) == 4
    assert requests[1]["reused"] == requests[0]["size"]
    assert requests[2]["reused"] + requests[2]["lost"] == requests[1]["size"]
    assert requests[2]["miss"]["estimated"] is report["summary"]["estimated"] is True
    assert report["summary"]["characters_lost"] == requests[2]["lost"] + requests[3]["lost"]
    text = run(LOG, "--template", THINKING)
    assert all(each["fingerprint"] in text for each in requests)
    assert "date changed (message 1)" in text
    assert f"about {report['summary']['tokens_lost']}, estimated" in text


@pytest.mark.parametrize(
    ("changed", "cause", "message"),
    [
        ([ASK, ANSWER, NEXT], "reasoning stripped", 2),
        ([ASK | {"content": "How?"}, THOUGHTFUL, NEXT], "message edited", 1),
        ([ASK, THOUGHTFUL, NEXT | {"content": "And then? "}], "whitespace added", 3),
        ([{"role": "system", "content": "Be brief."}, ASK], "system text changed", 1),
        ([ASK], "reply regenerated", None),
    ],
)
def test_changes_by_the_client(log, changed, cause, message):
    second = findings(log({"messages": [ASK, THOUGHTFUL, NEXT]}, {"messages": changed}))[1]
    assert (second["miss"]["cause"], second["message"]) == (cause, message)


def test_reordered_tools(log):
    tools = [{"type": "function", "function": {"name": name}} for name in ("read", "write")]
    path = log({"messages": [ASK], "tools": tools}, {"messages": [ASK], "tools": tools[::-1]})
    assert causes(path) == [None, "tools changed"]


def test_arguments_and_content_parts_are_compared_as_a_server_reads_them(log):
    def request(question, arguments):
        call = {"function": {"name": "f", "arguments": arguments}}
        return {
            "messages": [ASK | {"content": question}, {"role": "assistant", "tool_calls": [call]}]
        }

    path = log(
        request("Why?", '{"a":1}'),
        request([{"type": "text", "text": "Why?"}], {"a": 1}),
        request("Why?", '{"a": 2}'),
    )
    assert causes(path) == [None, None, "message edited"]


@pytest.mark.parametrize("options", [(), ("--template", OWN / "channels.jinja")])
def test_a_logged_response_counts_as_cached(log, options):
    first = {"request": {"messages": [ASK]}, "response": {"choices": [{"message": THOUGHTFUL}]}}
    assert causes(log(first, {"messages": [ASK, THOUGHTFUL, NEXT]}), *options) == [None, None]
    dropped = log(first, {"messages": [ASK, ANSWER, NEXT]})
    assert causes(dropped, *options) == [None, "reasoning stripped"]


def test_a_logged_tool_call_counts_as_cached(log):
    second = json.loads(LOG.read_text().splitlines()[1])
    *before, call, _ = second["messages"]
    first = {"messages": before, "response": {"choices": [{"message": call}]}}
    one, two = findings(log(first, second), "--template", THINKING)
    assert two["miss"] is None
    assert two["reused"] > one["size"] + len(call["reasoning_content"])


def test_template_variables_and_timestamps_reach_the_template(log):
    off = {"chat_template_kwargs": {"enable_thinking": False}}
    path = log({"messages": [ASK]} | off, {"messages": [ASK, ANSWER, NEXT]} | off)
    assert causes(path, "--template", THINKING) == [None, "empty think block removed"]
    days = ("2025-03-14T23:59:00", 1742000000)
    path = log(*({"timestamp": day, "body": json.dumps({"messages": [ASK]})} for day in days))
    assert causes(path, "--template", OWN / "channels.jinja") == [None, "date changed"]


def test_a_block_that_the_log_does_not_show_is_not_called_empty(log):
    path = log({"messages": [ASK]}, {"messages": [ASK, THOUGHTFUL, NEXT]})
    assert causes(path, "--template", THINKING) == [None, "reasoning stripped"]


@pytest.mark.parametrize(
    ("line", "problem"),
    [
        ('{"messages": [', "not valid JSON"),
        ("{", "indented JSON"),
        ("[1]", "not a chat request"),
        ({"prompt": "Hi"}, "not a chat request"),
        ({"messages": []}, "is empty"),
        ({"messages": [ASK, "Hi"]}, 'message 2 has no "role"'),
        ({"messages": [ASK | {"content": 5}]}, "neither text nor a list"),
        ({"messages": [ANSWER | {"tool_calls": ["f"]}]}, "not a list of function calls"),
        ({"messages": [ASK], "tools": "all"}, "must be a list"),
        pytest.param("[" * 200 + "]" * 200, "nested more than 100", id="deep"),
        pytest.param("[" * 200_000, "nested too deeply", id="bottomless"),
    ],
)
def test_a_bad_line_is_named(log, line, problem):
    with pytest.raises(ThinkchatError, match=f"line 3: .*{problem}"):
        run(log({"messages": [ASK]}, "", line))


def test_a_request_that_the_template_rejects_is_named(log, tmp_path):
    (tmp_path / "t.jinja").write_text(
        "{{ raise_exception('No!') if tools }}" + THINKING.read_text()
    )
    path = log({"messages": [ASK]}, {"messages": [ASK], "tools": [{}]})
    with pytest.raises(ThinkchatError, match=r"line 2: .*No!"):
        run(path, "--template", tmp_path / "t.jinja")


def test_an_empty_log(log):
    with pytest.raises(ThinkchatError, match="holds no requests"):
        run(log(""))


@pytest.mark.parametrize(
    ("limit", "problem"),
    [
        ("LOG_LIMIT", "larger than"),
        ("LINE_LIMIT", "line 1: longer"),
        ("REQUEST_LIMIT", "more than 3"),
    ],
)
def test_sizes_are_bounded(limit, problem, monkeypatch):
    monkeypatch.setattr(requestlog, limit, 3)
    with pytest.raises(ThinkchatError, match=problem):
        run(LOG)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_log_saved_on_windows(encoding, tmp_path):
    (tmp_path / "log").write_bytes(LOG.read_text().replace("\n", "\r\n").encode(encoding))
    assert findings(tmp_path / "log") == findings(LOG)


def test_a_log_cannot_drive_the_terminal(log):
    path = log({"messages": [ASK]}, {"messages": [ASK | {"content": "\x1b[2J\x9b\u202e\u2028"}]})
    output = run(path, "--one-conversation")
    assert "[2J" in output
    assert not set(output) & set("\x1b\x9b\u202e\u2028")


@pytest.mark.parametrize("options", [(), ("--template", OWN / "plain.jinja")])
def test_interleaved_conversations(log, options):
    def request(system, *messages):
        return {"messages": [{"role": "developer", "content": system}, *messages]}

    today, tomorrow = (f"You are an agent. Today is 2025-03-{day}." for day in (14, 15))
    other = {"role": "user", "content": [{"type": "text", "text": "List the files."}]}
    path = log(
        request("Write a title.", ASK),
        request(today, ASK),
        request(today, other),
        request(today, ASK, ANSWER, NEXT),
        request(tomorrow, other, ANSWER, NEXT),
    )
    report = json.loads(run(path, *options, "--json"))
    requests = report["requests"]
    assert [each["compared_with"] for each in requests] == [None, None, None, 2, 3]
    assert [each["conversation"] for each in requests] == [1, 2, 3, 2, 3]
    assert [each["reused"] for each in requests[:4]] == [0, 0, 0, requests[1]["size"]]
    assert causes(path, *options) == [None, None, None, None, "date changed"]
    assert (report["summary"]["conversations"], report["summary"]["misses"]) == (3, 1)
    assert [line.partition("characters  ")[2] for line in run(path, *options).split("\n")[:5]] == [
        "first request",
        "new conversation",
        "new conversation",
        "extends line 2",
        "date changed (message 1), against line 3",
    ]


def test_an_edit_that_leaves_nothing_to_go_by_needs_the_flag(log):
    path = log({"messages": [ASK]}, {"messages": [NEXT]})
    assert causes(path) == [None, None]
    assert causes(path, "--one-conversation") == [None, "message edited"]


def test_a_developer_message_is_system_text_to_a_template_without_that_role(log):
    roles = ("system", "developer")
    path = log(*({"messages": [{"role": role, "content": "Be brief."}, ASK]} for role in roles))
    assert causes(path, "--template", THINKING) == [None, None]


@pytest.mark.parametrize("options", [(), ("--template", OWN / "channels.jinja")])
@pytest.mark.parametrize(
    "start",
    [
        {"reasoning_content": "Let me"},
        {"content": "<think>Let me"},
        {"reasoning_content": "Let me see.", "content": "Bec"},
    ],
)
def test_a_last_assistant_message_is_a_prefill(log, start, options):
    prefilled = {"messages": [ASK, {"role": "assistant"} | start]}
    follow_up = {"messages": [ASK, THOUGHTFUL, NEXT]}
    assert causes(log(prefilled, follow_up), *options) == [None, None]
    other = {"messages": [ASK, {"role": "assistant", "reasoning_content": "First,"}]}
    assert causes(log(prefilled, other), *options) == [None, "prefill changed"]


@pytest.mark.parametrize("options", [(), ("--template", OWN / "plain.jinja")])
@pytest.mark.parametrize("reply", ["Because.", "ause."])
def test_a_logged_response_may_repeat_the_prefill_or_not(log, reply, options):
    first = {
        "messages": [ASK, ANSWER | {"content": "Bec"}],
        "response": {"choices": [{"message": ANSWER | {"content": reply}}]},
    }
    one, two = findings(log(first, {"messages": [ASK, ANSWER, NEXT]}), *options)
    assert two["miss"] is None
    assert two["reused"] >= one["size"] + len("ause.")


@pytest.mark.parametrize("tail", [b'{"messages": [{"ro', '{"model": "café'.encode()[:-1], b"{"])
def test_a_last_line_that_was_cut_off_is_left_out(tail, tmp_path):
    (tmp_path / "log").write_bytes(LOG.read_bytes() + tail)
    result = CliRunner().invoke(command, [str(tmp_path / "log")], catch_exceptions=False)
    assert result.stdout == run(LOG)
    assert "line 5: the last line is cut off" in result.stderr


def test_a_whole_last_line_needs_no_line_break(tmp_path):
    (tmp_path / "log").write_bytes(LOG.read_bytes().rstrip())
    assert findings(tmp_path / "log") == findings(LOG)
