"""Runs at once, resuming, progress, and what many cases cost."""

import cProfile
import json
import pstats
import shutil
import signal
import subprocess
import threading
from collections import Counter
from unittest import mock

import pytest

from tests.backends.remote.support import RAW
from tests.lab.support import case_file, prompts, roomy, sums, thinker, turn_of
from tests.support.chatting import COMMAND, as_json, flags, leaning_model, thinkchat
from tests.support.nodes import plain_node
from tests.support.scripted_server import HANG, error, sse
from tests.support.servers import llama_server
from tests.support.templates import THINKING
from thinkchat.backends import events, pool
from thinkchat.backends.protocol import Capabilities
from thinkchat.core.config import Config, config_path
from thinkchat.core.prefill import Preset
from thinkchat.core.reply import Reply, Usage
from thinkchat.core.settings import Sampling, Settings, Source
from thinkchat.generate.presets import PresetLibrary
from thinkchat.judge.checks import Case
from thinkchat.lab import schedule
from thinkchat.lab.experiment import Experiment, Plan, Run, open_experiment, saved_experiments
from thinkchat.lab.kinds import results_of
from thinkchat.lab.runner import Runner, fitting
from thinkchat.lab.schedule import Schedule
from thinkchat.support.files import write_text


@pytest.mark.parametrize("options, count", [((), 4), (("--parallel", 6), 6)])
def test_a_servers_slots_are_filled_and_the_times_marked(tmp_path, options, count):
    together, model = threading.Barrier(count, timeout=60), thinker()

    def reply(prompt):
        together.wait()
        return model(prompt)

    with roomy(reply) as server:
        cases = "--cases", sums(tmp_path, count), "--repeats", 2, "--seed", 7
        done = thinkchat("compare", *cases, "--url", server.url, *options)
        # The arms of a case share a seed, and no other case or repeat has it.
        seeds = Counter(body["seed"] for body in server.bodies(RAW))
        assert list(seeds.values()) == [3] * 2 * count
    assert "Seconds (shared)" in done.stdout
    assert "--parallel 1" in " ".join(done.stdout.split())
    assert " left" in done.stderr


@pytest.mark.parametrize(
    "place, lanes, limit, presets, count",
    [
        ("CPU", 16, None, [], 8),
        ("CPU", 16, 500, [], 16),
        ("CPU", 16, 2200, [], 4),
        ("RTX 4090", 16, 2200, [], 7),
        ("CPU", 16, 500, [Preset(exit_when_sure=0.8)], 12),
        ("CPU", 3, 500, [], 3),
        ("CPU", 16, 30_000, [], 1),
    ],
)
def test_the_default_fits_the_device(place, lanes, limit, presets, count):
    settings = Settings(sampling=Sampling(max_tokens=limit))
    plan = Plan("compare", "", "", settings, (Case("Hi"),), tuple(presets))
    assert fitting(plan, Capabilities("m", place, "embedded", 16384, lanes=lanes)) == count


def test_an_interrupt_among_parallel_runs_loses_none_that_finished(tmp_path):
    stalls, model = [True], thinker()

    def reply(prompt):
        return sse(HANG) if "is 7 " in prompt and stalls and stalls.pop() else model(prompt)

    with roomy(reply) as server:
        arguments = ["compare", "--cases", str(sums(tmp_path, 8)), "--url", server.url]
        running = subprocess.Popen(
            [*COMMAND, *arguments], stdout=subprocess.DEVNULL, stderr=subprocess.PIPE
        )
        assert any(line.startswith(b"[14/16]") for line in running.stderr)
        running.send_signal(signal.SIGINT)
        running.communicate(timeout=60)
        assert running.returncode == 130
        server.received.clear()
        assert "Resuming: 14 of 16" in thinkchat(*arguments, "--parallel", 1).stderr
        assert ["is 7 " in each for each in prompts(server)] == [True, True]


def test_a_server_that_is_down_ends_the_run_and_long_prompts_do_not(tmp_path):
    def picky(prompt):
        long = any(f"is {n} " in prompt for n in range(5))
        return error(400, "the prompt is too long") if long else thinker()(prompt)

    arguments = "compare", "--cases", sums(tmp_path, 30), "--limit"
    with roomy(picky) as server:
        assert "10 of 16" in thinkchat(*arguments, 8, "--url", server.url, status=1).stderr
    with roomy(lambda _: error(500, "broken")) as server:
        assert "to resume" in thinkchat(*arguments, 30, "--url", server.url, status=1).stderr
        assert not any("is 29 " in each for each in prompts(server))


def test_the_way_to_resume_a_fresh_run_leaves_that_option_out(tmp_path):
    with roomy(lambda _: error(500, "broken")) as server:
        arguments = "compare", "--cases", sums(tmp_path, 2), "--url", server.url, "--fresh"
        assert "without --fresh to resume" in thinkchat(*arguments, status=1).stderr


def leave_unfinished():
    path = saved_experiments()[0]
    path.write_text(path.read_text().rpartition("\n")[0])


@pytest.mark.parametrize("what", ["chat template", "server", None])
def test_a_changed_template_or_server_starts_a_new_run(tmp_path, what):
    template = shutil.copy(THINKING, tmp_path / "chat.jinja")
    arguments = "compare", "--cases", sums(tmp_path, 2), "--profile", "p", "--template", template
    with roomy(thinker()) as first, roomy(thinker()) as second:
        write_text(config_path(), f'[profiles.p]\nurl = "{first.url}"')
        thinkchat(*arguments)
        leave_unfinished()
        if what == "server":
            write_text(config_path(), f'[profiles.p]\nurl = "{second.url}"')
        elif what:
            template.write_text("Be kind. " + template.read_text())
        said = thinkchat(*arguments).stderr
    assert (f"The {what} changed" if what else "Resuming: 3 of 4") in said
    assert [open_experiment(path).done for path in saved_experiments()] == ([4, 3] if what else [4])


def test_a_changed_gguf_starts_a_new_run(dense, tmp_path):
    model = shutil.copy(dense, tmp_path / "model.gguf")
    arguments = "compare", "Hi", *flags(model), "--max-tokens", 2
    thinkchat(*arguments)
    leave_unfinished()
    model.touch()
    assert "Resuming" in thinkchat(*arguments).stderr
    leave_unfinished()
    model.write_bytes(model.read_bytes()[:-64] + bytes(63) + b"\1")
    assert "The model's file changed" in thinkchat(*arguments).stderr


def test_the_engine_gets_the_lanes_and_each_run_its_own_seed(dense, tmp_path):
    write_text(config_path(), "lanes = 1")
    arguments = "compare", "--cases", sums(tmp_path, 4), *flags(dense), "--max-tokens", 8
    alone, together = (
        as_json(*arguments, "--repeats", 2, "--fresh", "--parallel", n)["pairs"] for n in (1, 8)
    )

    def replies(pairs, key):
        return [key(pair[side]) for pair in pairs for side in ("baseline", "primed")]

    assert set(replies(alone, lambda it: it["timing"]["shared"])) == {False}
    assert set(replies(together, lambda it: it["timing"]["shared"])) == {True}
    texts = [
        replies(pairs, lambda it: it["reasoning"] + it["answer"]) for pairs in (alone, together)
    ]
    assert texts[0] == texts[1]
    assert texts[0][0] != texts[0][2]


def test_a_server_whose_slots_share_a_small_context_gets_fewer_at_once(smollm2, tmp_path):
    cases = case_file(tmp_path, [{"prompt": f"{n}: " + "count on, " * 12} for n in range(4)])
    options = "--max-tokens", 30, "--temperature", 0, "--think", "1, 2, 3, 4, 5, 6,"
    small = "--parallel", 4, "--kv-unified", "--ctx-size", 256
    with llama_server("9222", smollm2, THINKING, *small) as url:
        done = thinkchat("compare", "--cases", cases, "--url", url, *options, "--json")
    assert "context" in done.stderr
    assert json.loads(done.stdout)["done"] == 8


def test_the_time_left_weighs_each_arm_by_its_tokens(monkeypatch):
    clock = [0]
    monkeypatch.setattr(schedule.time, "monotonic", lambda: clock[0])
    watched = schedule.ExperimentProgress(Experiment(None, None))
    watched.take_up(Schedule([], [(0, 0, 0), (0, 0, 1), (1, 0, 0), (2, 0, 0)], 0))
    assert watched.time_left == "time left unknown"
    for arm, tokens in enumerate((990, 10)):
        watched.saved(
            Run(0, 0, arm, plain_node("assistant", "", reply=Reply(usage=Usage(generated=tokens))))
        )
    clock[0] = 100
    assert (watched.place, watched.seconds_left) == ("2/4", 198)
    assert watched.time_left == "about 3 min left"


def test_long_replies_under_way_do_not_pay_for_runs_that_have_not_begun(monkeypatch):
    clock = [0]
    monkeypatch.setattr(schedule.time, "monotonic", lambda: clock[0])
    watched = schedule.ExperimentProgress(Experiment(None, None))
    watched.take_up(Schedule([], [(case, 0, 0) for case in range(5)], 0))
    watched.saved(
        Run(0, 0, 0, plain_node("assistant", "", reply=Reply(usage=Usage(generated=100))))
    )
    watched.writing.add(mock.Mock(usage=Usage(generated=400)))
    clock[0] = 50
    # 200 tokens for the long one, and 350 for each of three more, at 10 tokens a second.
    assert watched.seconds_left == 125


class Instant:
    async def open(self):
        return Capabilities("m", "CPU", "embedded", lanes=4)

    async def generate(self, request, stop):
        for event in events.AnswerDelta("It is 4."), events.Counted(Usage(generated=3)):
            yield event
        yield events.Finished("stop")


@pytest.mark.parametrize("kind, few", [("compare", 100), ("sweep", 40)])
async def test_ten_times_the_cases_take_ten_times_the_calls(kind, few, monkeypatch):
    monkeypatch.setattr(pool, "make_backend", lambda *_: Instant())
    monkeypatch.setattr("os.fsync", lambda _: None)
    presets = (PresetLibrary().get("skip"),) * (kind == "compare")

    async def calls(count):
        cases = tuple(Case(f"{count} {n}", "4", None, ("One.",), "5") for n in range(count))
        plan = Plan(kind, "", "", Settings(source=Source("m")), cases, presets)
        with cProfile.Profile() as profile:
            runner = Runner(
                pool.Pool(Config()), Experiment.create(plan), lambda _: str(runner.progress)
            )
            await runner.run()
            assert results_of(runner.experiment).done == 2 * count
        return pstats.Stats(profile).total_calls

    await calls(2)
    assert await calls(10 * few) < 10.5 * await calls(few)


def test_a_comparison_that_overlaps_writes_each_thought_once(tmp_path):
    write_text(config_path().parent / "presets" / "short.toml", "budget = 50")
    presets = "--preset", "short", "--preset", "skip"
    found = {}
    for parallel in 1, 2:
        with roomy(thinker()) as server:
            options = "--url", server.url, "--parallel", parallel, "--fresh"
            report = as_json("compare", "--cases", sums(tmp_path, 2), *presets, *options)
            thoughts = sum("</think>" not in turn_of(prompt) for prompt in prompts(server))
        replies = [
            (pair["primed"]["reasoning"], pair["primed"]["answer"], pair["outcome"])
            for pair in report["pairs"]
        ]
        found[thoughts] = replies
    assert list(found) == [4, 2]
    assert found[2] == found[4]


@pytest.mark.parametrize("parallel", [1, 2])
def test_a_comparison_charges_auto_for_its_probes(tmp_path, parallel):
    with roomy(leaning_model(["7", "9", "9"], waits=0)) as server:
        options = "--preset", "auto", "--url", server.url, "--parallel", parallel
        report = as_json("compare", "--cases", sums(tmp_path, 2), *options)
    costs = []
    for pair in report["pairs"]:
        baseline, auto = pair["baseline"]["usage"], pair["primed"]["usage"]
        costs.append(auto["generated"] + auto["probed"])
        assert auto["probed"] > 0
        assert pair["tokens_saved"] == baseline["generated"] - costs[-1]
    ranks = {rank["preset"]: rank["mean_tokens"] for rank in report["ranking"]}
    assert ranks == {"auto": sum(costs) / 2, "baseline": baseline["generated"]}


def test_a_comparison_says_which_thoughts_the_limit_wrapped_up(tmp_path):
    with roomy(thinker()) as server:
        options = "--budget", 20, "--max-tokens", 50, "--wrap-up", "--url", server.url
        arguments = "compare", "--cases", sums(tmp_path, 2), *options
        report, ranking = thinkchat(*arguments).stdout, as_json(*arguments)["ranking"]
    assert "Thoughts that a limit or a guard wrapped up: 2 of baseline." in report
    assert sorted(rank["at_limit"] for rank in ranking) == [0, 2]
