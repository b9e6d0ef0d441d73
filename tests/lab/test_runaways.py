"""Experiments with no token limit, on models that would not stop."""

import pytest

from tests.lab.support import roomy, sums, thinker, turn_of
from tests.support.chatting import as_json, thinkchat
from tests.support.scripted_server import HANG
from thinkchat.core.messages import Message
from thinkchat.core.reply import Reply, Usage
from thinkchat.core.request import Request
from thinkchat.core.settings import Settings
from thinkchat.generate.reply_builder import ReplyBuilder
from thinkchat.lab.experiment import Experiment, Plan
from thinkchat.lab.schedule import ExperimentProgress

RAMBLING = [f"w{n} " for n in range(6000)]


def derailed(words):
    """A model that goes on from "Wait" with these words, and never ends that part of its reply."""
    sound = thinker(lambda _: 0)
    return lambda prompt: [*words, HANG] if turn_of(prompt).endswith("Wait") else sound(prompt)


def tuned(tmp_path, server, *options):
    arguments = "--cases", sums(tmp_path, 2), "--url", server.url, "--parallel", 1, *options
    results = as_json("tune", *arguments)
    row = next(row for row in results["candidates"] if "Wait" in str(row["preset"]["prefill"]))
    run = next(run for run in results["runs"] if run["candidate"] == row["name"])
    return row, run["result"], arguments


def test_a_thought_that_would_not_end_is_wrapped_up_and_answers(tmp_path):
    with roomy(derailed(RAMBLING)) as server:
        row, reply, arguments = tuned(tmp_path, server, "--think", "Wait")
        text = " ".join(thinkchat("tune", *arguments).stdout.split())
    assert (row["accuracy"], row["at_limit"], reply["finish"]) == (1, 1, "stop")
    assert reply["usage"]["reasoning"] in range(2048, 2100)
    assert [each for each in reply["notices"] if "wrapped up" in each] == [
        "The reasoning was wrapped up, since it took over twice the baseline's tokens."
    ]
    assert "The guard against endless replies wrapped up 1 thought." in text


@pytest.mark.parametrize(
    "command, options", [("sweep", ["--budgets", "0,none"]), ("compare", ["--preset", "skip"])]
)
def test_a_baseline_that_loops_is_wrapped_up_and_answers(tmp_path, command, options):
    def model(prompt):
        thinking = "</think>" not in turn_of(prompt)
        return ["but is it so? "] * 1000 if thinking else ["It is 1000."]

    with roomy(model) as server:
        results = thinkchat(
            command, "--cases", sums(tmp_path, 1), "--url", server.url, *options, "--json"
        ).stdout
    assert '"reasoning_end": "loop"' in results
    assert "The reasoning was repeating itself, so it was wrapped up." in results


@pytest.mark.parametrize("limit", [(), ("--max-tokens", 5000)])
def test_a_loop_counts_as_a_thought_at_its_limit(tmp_path, limit):
    with roomy(derailed(["but is it so? "] * 6000)) as server:
        row, reply, arguments = tuned(tmp_path, server, "--think", "Wait", *limit)
        text = " ".join(thinkchat("tune", *arguments).stdout.split())
    assert (reply["reasoning_end"], row["at_limit"]) == ("loop", 1)
    assert f"guard against {'loops' if limit else 'endless replies'} wrapped up 1 thought." in text


def test_an_answer_that_would_not_end_is_cut_off_and_wrong(tmp_path):
    with roomy(derailed(RAMBLING)) as server:
        row, reply, _ = tuned(tmp_path, server, "--answer", "Wait")
    assert (row["accuracy"], row["cut_off"], reply["finish"]) == (0, 1, "length")
    assert 2048 + 512 <= reply["usage"]["generated"] < 2600


def test_a_limit_of_the_users_takes_the_place_of_the_guard(tmp_path):
    with roomy(derailed(RAMBLING)) as server:
        _, reply, _ = tuned(tmp_path, server, "--think", "Wait", "--max-tokens", 3000)
    assert 3000 <= reply["usage"]["reasoning"] < 3050


def test_the_progress_names_a_long_reply():
    progress = ExperimentProgress(Experiment.create(Plan("tune", "", "", Settings(), ())))
    so_far = ReplyBuilder(Request((Message.user("Hi"),), Settings()), Reply())
    progress.writing.add(so_far)
    assert "1 writing ·" in str(progress)
    so_far.usage = Usage(generated=5200)
    assert "1 writing, one at 5,200 tokens ·" in str(progress)
