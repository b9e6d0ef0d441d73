"""The tool loop, on a scripted model. The server is one that fails on request."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from tests.backends.remote.support import RAW, decode
from tests.support.chatting import COMMAND, as_json, say, thinkchat, until
from tests.support.tools import (
    FAULTY,
    call,
    calling_model,
    calls_made,
    servers_file,
    stepping,
    with_tools,
)
from thinkchat.chat import resuming, tool_loop
from thinkchat.core.prefill import BASELINE, Prefill, Preset, Rule
from thinkchat.store.export import as_json as exported
from thinkchat.store.importing import import_file
from thinkchat.support.errors import ThinkchatError
from thinkchat.tools import server as mcp_server
from thinkchat.tools.config import read_servers
from thinkchat.tools.toolbox import Toolbox


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def acts(*hows):
    return calling_model(stepping(*(call("act", how=how) for how in hows), "Done."))


def results(workspace):
    path = workspace.store.path(workspace.current.leaf)
    return [result.content for node in path for result in node.results]


def prompts(server):
    sent = [body["prompt"] for body in server.bodies(RAW)]
    return [prompt if isinstance(prompt, str) else decode(prompt) for prompt in sent]


async def decide(workspace, how="allow", **options):
    session = workspace.current
    getattr(workspace.tool_loop, how)(session, session.waiting_call(), **options)
    await session.settle()


async def test_each_call_waits_to_be_allowed_once_refused_or_always_allowed():
    with acts("one", "two", "three", "four") as server:
        async with with_tools(server) as workspace:
            await say(workspace, "Go.")
            assert calls_made() == []
            await decide(workspace)
            await decide(workspace, "refuse")
            assert calls_made() == ["one"]
            await decide(workspace, always=True)
            assert results(workspace) == ["did one", tool_loop.REFUSED, "did three", "did four"]
            assert workspace.store.message(workspace.current.leaf).content == "Done."
        async with with_tools(server) as later:
            await say(later, "Go.")
            assert len(results(later)) == 4
        unattended = as_json("ask", "Go.", "--url", server.url, "--mcp", "servers.json")
    assert {made["result"] for made in unattended["calls"]} == {tool_loop.REFUSED}
    assert len(calls_made()) == 7


async def test_the_calls_of_one_reply_run_in_order_and_an_unknown_tool_is_answered():
    both = "\n".join([call("act", how="a"), call("nothing"), call("act", how="fail")])
    with calling_model(stepping(both, "Done.")) as server:
        async with with_tools(server, allowed=["act"]) as workspace:
            await say(workspace, "Go.")
            first, second, third = results(workspace)
    assert (first, second) == ("did a", tool_loop.NO_TOOL)
    assert third.startswith(mcp_server.FAILED) and len(prompts(server)) == 2


async def test_a_corrected_thought_is_a_branch_in_which_the_first_call_never_runs():
    def reply(prompt):
        if "did gently" in prompt:
            return ["Good.\n</think>\n\nDone."]
        how = "gently" if "Be gentle." in prompt else "roughly"
        return [" I need a tool.", "\n</think>\n\n", call("act", how=how)]

    with calling_model(reply) as server:
        async with with_tools(server) as workspace:
            node = await say(workspace, "Go.")
            workspace.resume(resuming.redirected(node, resuming.places(node)[-1][0], "Be gentle."))
            await workspace.current.settle()
            await decide(workspace)
    assert calls_made() == ["gently"] and prompts(server)[-1].count("Be gentle.") == 1


async def test_a_call_runs_once_whatever_two_windows_deleting_or_importing_do(tmp_path):
    with acts("one") as server:
        async with with_tools(server) as first, with_tools(server) as second:
            await say(first, "Go.")
            Path("copy.json").write_text(exported(first.store, first.current.conversation))
            second.open(second.store.find())
            waiting = second.current.waiting_call()
            await decide(first)
            with pytest.raises(ThinkchatError, match="no longer waiting"):
                second.tool_loop.allow(second.current, waiting)
            first.delete_message(first.store.path(first.current.leaf)[2], whole_branch=True)
            assert first.current.waiting_call() is None
            first.open(import_file(first.store, Path("copy.json")).conversations[0])
            assert first.current.waiting_call() is None
    assert calls_made() == ["one"]


async def test_after_a_crash_a_begun_call_is_not_run_again_and_the_next_still_waits():
    both = call("act", how="hang") + "\n" + call("act", how="second")
    with calling_model(stepping(both, "Done.")) as server:
        options = "--url", server.url, "--mcp", servers_file(), "--allow-tool", "act"
        asking = subprocess.Popen([*COMMAND, "ask", "Go.", *options], stdin=subprocess.DEVNULL)
        await until(calls_made)
        asking.kill()
        asking.wait()
        os.kill(int(Path("calls.log").read_text().split()[1]), signal.SIGKILL)
        async with with_tools(server, allowed=["act"]) as workspace:
            workspace.open(workspace.store.find())
            assert results(workspace) == [tool_loop.BEGUN] and calls_made() == ["hang"]
            await decide(workspace)
            assert workspace.store.message(workspace.current.leaf).content == "Done."
    assert calls_made() == ["hang", "second"]


@pytest.mark.parametrize(("how", "told"), [("die", "stopped during"), ("hang", "did not answer")])
async def test_a_server_that_dies_or_hangs_gives_one_message_and_starts_again(how, told, capfd):
    with acts(how, "again") as server:
        async with with_tools(server, allowed=["act"], tool_timeout_s=3) as workspace:
            await say(workspace, "Go.")
            (problem,) = workspace.problems
            assert told in problem and results(workspace) == [tool_loop.BEGUN]
            workspace.answer(workspace.store.message(workspace.current.leaf), [BASELINE])
            await workspace.current.settle()
            assert results(workspace)[1:] == ["did again"] and len(workspace.problems) == 1
    assert calls_made() == [how, "again"] and capfd.readouterr().err == ""


async def test_a_running_call_can_be_stopped():
    with acts("hang") as server:
        async with with_tools(server, allowed=["act"]) as workspace:
            workspace.send("Go.", [BASELINE])
            await until(calls_made)
            workspace.stop()
            await workspace.current.settle()
            assert results(workspace) == [tool_loop.STOPPED] and len(prompts(server)) == 1


async def test_a_stop_that_comes_as_the_reply_ends_leaves_even_an_allowed_call_waiting():
    with acts("one") as server:
        async with with_tools(server, allowed=["act"]) as workspace:
            (reply,) = workspace.send("Go.", [BASELINE])
            reply.generation.listeners.append(lambda _: reply.so_far.done and workspace.stop())
            await workspace.current.settle()
            assert workspace.current.waiting_call() and calls_made() == []


async def test_rounds_and_results_are_bounded():
    with calling_model(stepping(call("act", how="flood"))) as server:
        async with with_tools(server, allowed=["act"], tool_rounds=3) as workspace:
            await say(workspace, "Go.")
            assert workspace.problems == ["The model was stopped after 3 rounds of calls."]
            assert [(len(text) < 20_100, text[-3:]) for text in results(workspace)] == [
                (True, "end")
            ] * 3


@pytest.mark.parametrize(("name", "times"), [("careful", 3), ("", 1)])
async def test_rules_and_a_named_presets_words_are_on_every_step(name, times):
    preset = Preset(
        name, prefill=Prefill("Careful. "), rules=(Rule("need", write="want", close=True),)
    )
    with acts("one", "two") as server:
        async with with_tools(server, allowed=["act"]) as workspace:
            await say(workspace, "Go.", preset)
            thoughts = [
                node.reasoning for node in workspace.store.path(workspace.current.leaf)[1::2]
            ]
    assert [thought.count("want") for thought in thoughts] == [1, 1, 1]
    assert "".join(thoughts).count("Careful.") == times


async def test_comparing_a_step_runs_no_call_until_one_side_is_kept_and_allowed():
    with acts("one", "two") as server:
        async with with_tools(server, allowed=["act"]) as workspace:
            await say(workspace, "Go.")
            result = workspace.store.path(workspace.current.leaf)[2]
            left, _ = workspace.answer(result, [BASELINE, Preset(prefill=Prefill(closed=True))])
            await workspace.current.settle()
            workspace.switch_to(left.id)
            assert calls_made() == ["one", "two"]
            await decide(workspace)
    assert calls_made() == ["one", "two", "two"]


async def test_a_server_gets_its_own_variables_and_none_of_the_users_keys(monkeypatch):
    monkeypatch.setenv("OTHER_KEY", "sk-1")
    monkeypatch.setenv("MINE", "yes")
    file = servers_file(a=FAULTY | {"env": {"GIVEN": "${MINE}"}}, b=FAULTY)
    with calling_model(stepping(call("a__act", how="environment"), "Done.")) as server:
        async with with_tools(server, file, allowed=["act"]) as workspace:
            await say(workspace, "Go.")
            assert workspace.toolbox.offered.names == ["a__act", "b__act"]
            assert results(workspace) == ["GIVEN=yes OTHER_KEY=None"]


async def test_each_server_that_does_not_start_gives_one_message(monkeypatch):
    monkeypatch.setattr(mcp_server, "START_LIMIT_S", 5)
    file = servers_file(
        absent={"command": "no-such-program"},
        broken={"command": sys.executable, "args": ["-c", "import no_such_module"]},
        silent={"command": "sleep", "args": ["1000"]},
        keyless={"command": "true", "env": {"KEY": "${NO_SUCH_KEY}"}},
    )
    toolbox = Toolbox(read_servers(file))
    problems = await toolbox.start()
    await toolbox.close()
    causes = "no-such-program: No such file", "no_such_module", "no answer in 5", "NO_SUCH_KEY"
    assert [cause in problem for cause, problem in zip(causes, problems, strict=True)] == [True] * 4


def test_ask_runs_only_the_tools_that_it_names_and_prints_only_the_answer():
    with calling_model(stepping("First this.\n" + call("act", how="one"), "Done.")) as server:
        ask = "ask", "Go.", "--url", server.url
        refused = thinkchat(*ask, "--mcp", servers_file())
        assert calls_made() == [] and "add --allow-tool act" in refused.stderr
        allowed = thinkchat(*ask, "--mcp", servers_file(), "--allow-tool", "act")
        assert allowed.stdout == "Done.\n" and "→ did one" in allowed.stderr
        mistyped = thinkchat(*ask, "--mcp", servers_file(), "--allow-tool", "akt", status=1)
        assert "No MCP server has a tool akt" in mistyped.stderr
        Path(".mcp.json").write_text(json.dumps({"mcpServers": {"faulty": FAULTY}}))
        assert "not trusted" in thinkchat(*ask, "--allow-tool", "act", status=1).stderr
    assert calls_made() == ["one"]
